from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score, rand_score

from scstab import metrics

approx = pytest.approx


def test_scores_of_two_swapped_cells():
    scores = metrics.agreement(list("aaaabbbb"), list("xxxyxyyy"))
    assert (scores.rand, scores.ari) == approx((4 / 7, 1 / 8))
    assert scores.cell_stability == approx(np.array([5, 5, 5, 1, 1, 5, 5, 5]) / 7)


def test_scores_of_one_moved_cell():
    scores = metrics.agreement(list("aaabbb"), list("xxyyyy"))
    assert (scores.rand, *scores.cell_stability[[2, 0]]) == approx((2 / 3, 0, 4 / 5))


@pytest.mark.parametrize(
    ("reference", "other", "rand", "ari"),
    [
        ("011021", "011022", 0.8, 4 / 9),
        ("000111", "010122", 2 / 3, 8 / 33),
        ("0011", "0101", 1 / 3, -0.5),
        ("1112223333", "1111222222", 0.711111, 0.403669),
    ],
)
def test_rand_and_ari_match_published_values(reference, other, rand, ari):
    scores = metrics.agreement(list(reference), list(other))
    assert scores.rand == approx(rand, abs=1e-6)
    assert scores.ari == approx(ari, abs=1e-6)


def test_ecs_matches_published_values():
    assert metrics.ecs(list("001122"), list("011122")) == approx([1 / 2, 1 / 3, 2 / 3, 2 / 3, 1, 1])


def test_only_ecs_detects_merged_small_cluster():
    reference = np.repeat([0, 1, 2], [50, 950, 9000])
    scores = metrics.agreement(reference, reference // 2)
    assert (scores.cell_stability[0], scores.ecs[0]) == approx((0.905, 0.05), abs=1e-4)


def make_random_partitions(seed):
    generator = np.random.default_rng(seed)
    n = generator.integers(8, 40)
    labels = [generator.integers(0, generator.integers(1, 9), n).astype(float) for _ in range(2)]
    for partition in labels:
        partition[3:][generator.random(n - 3) < 0.15] = np.nan
    return labels


@pytest.mark.parametrize("seed", range(30))
def test_scores_match_brute_force(seed):
    reference, other = make_random_partitions(seed)
    common = np.flatnonzero(~np.isnan(reference + other))
    scores = metrics.agreement(reference, other)
    assert np.flatnonzero(~np.isnan(scores.cell_stability)).tolist() == common.tolist()
    for i in common:
        kept = [(reference[i] == reference[j]) == (other[i] == other[j]) for j in common if j != i]
        a, b = ({j for j in common if labels[j] == labels[i]} for labels in (reference, other))
        assert scores.cell_stability[i] == approx(np.mean(kept))
        assert scores.ecs[i] == approx(len(a & b) / max(len(a), len(b)))
        candidates = [{j for j in common if other[j] == label} for label in other[common]]
        best = max(len(a & cells) / len(a | cells) for cells in candidates)
        assert scores.best_jaccard[reference[i]] == approx(best)
    assert scores.rand == approx(np.nanmean(scores.cell_stability))
    assert scores.rand == approx(rand_score(reference[common], other[common]))
    assert scores.ari == approx(adjusted_rand_score(reference[common], other[common]))


@pytest.mark.parametrize("seed", range(15))
def test_pair_matrix_matches_brute_force(seed):
    reference, other = make_random_partitions(seed)
    pairs = list(combinations(np.flatnonzero(~np.isnan(reference + other)), 2))
    chance = np.mean([other[i] == other[j] for i, j in pairs])
    plain, adjusted = (
        metrics.pair_matrix(reference, other, adjusted=flag) for flag in (False, True)
    )
    for a in plain.index:
        for b in plain.columns:
            together = [
                other[i] == other[j] for i, j in pairs if {reference[i], reference[j]} == {a, b}
            ]
            if not together:
                assert np.isnan(plain.loc[a, b])
                continue
            share = np.mean(together)
            assert plain.loc[a, b] == approx(share if a == b else 1 - share)
            if 0 < chance < 1:
                expected = (share - chance) / (1 - chance) if a == b else 1 - share / chance
                assert adjusted.loc[a, b] == approx(expected)


@pytest.mark.parametrize("seed", range(20))
def test_scores_are_invariant_to_renaming_and_reordering(seed):
    reference, other = make_random_partitions(seed)
    generator = np.random.default_rng(seed)
    order, names = generator.permutation(len(reference)), generator.permutation(list("abcdefghi"))
    renamed = [
        pd.Categorical(
            pd.Series(labels[order]).map(dict(enumerate(names))), generator.permutation(names)
        )
        for labels in (reference, other)
    ]
    before, after = metrics.agreement(reference, other), metrics.agreement(*renamed)
    assert (before.rand, before.ari) == (after.rand, after.ari)
    np.testing.assert_array_equal(before.cell_stability[order], after.cell_stability)
    np.testing.assert_array_equal(before.ecs[order], after.ecs)
    new_names = list(names[before.best_jaccard.index.astype(int)])
    np.testing.assert_array_equal(before.best_jaccard, after.best_jaccard[new_names])
    np.testing.assert_array_equal(
        metrics.pair_matrix(reference, other, adjusted=True),
        metrics.pair_matrix(*renamed, adjusted=True).loc[new_names, new_names],
    )


def test_million_cells_match_scikit_learn():
    generator = np.random.default_rng(0)
    reference = generator.integers(0, 3, 1_000_000)
    other = np.where(
        generator.random(1_000_000) < 0.7, reference, generator.integers(0, 30, 1_000_000)
    )
    scores = metrics.agreement(reference, other)
    assert scores.ari == approx(adjusted_rand_score(reference, other), rel=1e-12)
    assert scores.rand == approx(rand_score(reference, other), rel=1e-12)


@pytest.mark.parametrize("labels", [np.zeros(5), np.arange(5), np.arange(300_000), [7]])
def test_identical_degenerate_partitions_score_one(labels):
    scores = metrics.agreement(labels, labels)
    assert (scores.ari, scores.rand, scores.ecs.min(), scores.best_jaccard.min()) == (1, 1, 1, 1)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_missing_labels_are_excluded(missing):
    scores = metrics.agreement(["a", "a", "b", missing, missing], [1, 1, 2, 3, 4])
    assert (scores.n_cells, scores.ari) == (3, 1)
    assert np.isnan(scores.ecs[3:]).all()


@pytest.mark.parametrize(
    ("reference", "other", "cause"),
    [
        ([1, 2], [1], "2 and 1 cells"),
        ([1, None], [None, 1], "No cell"),
        (np.zeros((2, 2)), [1, 2], "one-dimensional"),
    ],
)
def test_invalid_labels_are_rejected(reference, other, cause):
    with pytest.raises(ValueError, match=cause):
        metrics.rand(reference, other)


def test_pair_matrix_rejects_too_many_clusters():
    with pytest.raises(ValueError, match="limited to 2,000"):
        metrics.pair_matrix(np.arange(100_000), np.arange(100_000))
