import json
from itertools import combinations

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.manifold import trustworthiness
from support import (
    KEY,
    NO_PROGRESS,
    assert_rejected,
    get_data_path,
    load_clustered_dataset,
    make_adata,
    make_gaussian_groups,
    to_plain_values,
)

import scstab
from scstab import metrics
from scstab._kernels import shared_neighbors
from scstab._kernels.random import create_random_state
from scstab._kernels.similarity import compute_max_difference
from scstab.metrics._snc import compute_snc, prepare_coordinates

MEASURES = ("steadiness", "cohesiveness")
FIXTURES = ("blobs_large", "blobs_pca", "blobs_random", "duplicates", "swissroll")


def load_fixture(name):
    return [np.loadtxt(get_data_path(f"snc/{name}.{side}.csv"), delimiter=",") for side in "XY"]


def score_seeds(representations, n_seeds=12, **options):
    results = [
        metrics.snc(*representations, random_state=seed, **options) for seed in range(n_seeds)
    ]
    return np.array([(result.steadiness, result.cohesiveness) for result in results])


def compute_dense_similarity(coordinates):
    n, k = len(coordinates), int(np.sqrt(len(coordinates)))
    nearest = np.argsort(cdist(coordinates, coordinates), axis=1)[:, 1 : k + 1]
    weights = np.zeros((n, n))
    np.put_along_axis(weights, nearest, k + 1.0 - np.arange(k), axis=1)
    similarity = weights @ weights.T
    return nearest, similarity / similarity.max()


def compute_dense_measure(walked, opposite, splits):
    """Steps 4 to 6 with N × N matrices, on given groups. Returns the score and the local scores."""
    walk_similarity, split_similarity = (
        compute_dense_similarity(walked)[1],
        compute_dense_similarity(opposite)[1],
    )
    largest = (1 / (split_similarity + 0.1) - 1 / (walk_similarity + 0.1)).max()
    total, local, drawn = np.zeros(2), np.zeros((len(walked), 2)), np.zeros(len(walked), bool)
    for split in splits:
        drawn[np.concatenate(split)] = True
        for a, b in combinations(split, 2):
            difference = 1 / (split_similarity[np.ix_(a, b)].mean() + 0.1) - 1 / (
                walk_similarity[np.ix_(a, b)].mean() + 0.1
            )
            if difference > 1e-12:
                part = len(a) * len(b) * np.array([difference / largest, 1])
                total += part
                local[np.r_[a, b]] += part
    return 1 - total[0] / total[1], np.where(drawn, 1 - local[:, 0] / local[:, 1].clip(1), np.nan)


def draw_dense_splits(walked, opposite, n_draws, generator):
    """Steps 2 and 3, with numpy's generator and scikit-learn's k-means."""
    nearest, similarity = compute_dense_similarity(walked)
    n_steps = int(0.3 * len(walked))
    while n_draws:
        queue = [generator.integers(len(walked))]
        for point in queue:
            accepted = generator.random(nearest.shape[1]) < similarity[point, nearest[point]]
            queue += list(nearest[point][accepted][: n_steps + 1 - len(queue)])
        if len(members := np.unique(queue)) > 1:
            n_groups = max(2, int(np.sqrt(len(members))))
            labels = KMeans(n_groups, random_state=n_draws).fit_predict(opposite[members])
            yield [members[labels == label] for label in range(n_groups)]
            n_draws -= 1


@pytest.fixture(scope="module")
def representations():
    coordinates = make_gaussian_groups([100, 80, 70], 4, 8)[0].astype(np.float32)
    return coordinates, coordinates[:, :2].copy()


@pytest.mark.parametrize("measure_index", range(2), ids=MEASURES)
def test_factorised_scores_equal_dense_scores_on_same_draws(representations, measure_index):
    walked, opposite = representations[::-1] if measure_index == 0 else representations
    first, second = (prepare_coordinates(values, "euclidean", 1) for values in (walked, opposite))
    nearest, similarity = compute_dense_similarity(walked)
    np.testing.assert_allclose(
        first.similarity.edge_similarities[first.similarity.positions],
        np.take_along_axis(similarity, nearest, 1),
        atol=1e-6,
    )
    splits = []
    for draw in range(30):
        state = create_random_state(0, measure_index, draw)
        members = shared_neighbors.draw_cluster(first.similarity, 75, state)
        labels = shared_neighbors.measure_cluster(
            members, first.similarity, second.similarity, second.coordinates, state
        )[0]
        splits.append([members[labels == label] for label in np.unique(labels)])
    score, local = compute_dense_measure(walked, opposite, splits)
    result = metrics.snc(*representations, n_draws=30, local=True)
    assert getattr(result, MEASURES[measure_index]) == pytest.approx(score, abs=1e-6)
    np.testing.assert_allclose(
        getattr(result, f"local_{MEASURES[measure_index]}").scores, local, atol=1e-6
    )


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("distortion", ["none", "slight", "flattened", "shuffled"])
def test_max_difference_equals_dense_maximum(distortion, n_jobs, monkeypatch):
    monkeypatch.setattr("scstab._kernels.similarity._BLOCKS_PER_TASK", 2)
    generator = np.random.default_rng(0)
    coordinates = make_gaussian_groups([300, 150, 50], 4, 8)[0].astype(np.float32)
    other = {
        "none": coordinates,
        "slight": coordinates + generator.normal(0, 0.02, coordinates.shape).astype(np.float32),
        "flattened": coordinates[:, :2],
        "shuffled": generator.permutation(coordinates),
    }[distortion]
    for near, far in ((coordinates, other), (other, coordinates)):
        dense = 1 / (compute_dense_similarity(far)[1] + 0.1) - 1 / (
            compute_dense_similarity(near)[1] + 0.1
        )
        both = (
            prepare_coordinates(values, "euclidean", n_jobs).similarity for values in (near, far)
        )
        assert compute_max_difference(*both, n_jobs) == pytest.approx(dense.max(), abs=1e-9)


def test_permuted_preparation_equals_preparation_of_permuted_coordinates(representations):
    original, other = (prepare_coordinates(values, "euclidean", 1) for values in representations)
    permutation = np.random.default_rng(0).permutation(len(representations[1]))
    actual = compute_snc(original, other.permute(permutation), random_state=0, n_jobs=1)
    expected = metrics.snc(representations[0], representations[1][permutation])
    assert (actual.steadiness, actual.cohesiveness) == (expected.steadiness, expected.cohesiveness)


def test_scores_match_dense_version_with_independent_draws(representations):
    generator = np.random.default_rng(0)
    dense = [
        compute_dense_measure(*pair, draw_dense_splits(*pair, 400, generator))[0]
        for pair in (representations[::-1], representations)
    ]
    assert score_seeds(representations).mean(axis=0) == pytest.approx(dense, abs=0.015)


def test_scores_match_authors_implementation():
    expected = json.loads(get_data_path("snc/expected.json").read_text())["fixtures"]
    published = np.array(
        [[expected[name][measure]["mean"] for measure in MEASURES] for name in FIXTURES]
    )
    actual = np.array(
        [score_seeds(load_fixture(name), n_draws=100).mean(axis=0) for name in FIXTURES]
    )
    assert np.abs(actual - published).max() < 0.01
    clearly_above = published[:, None] - published > 0.01
    assert (actual[:, None] > actual)[clearly_above].all()


@pytest.mark.parametrize("name", FIXTURES)
def test_seed_variance_is_small_and_falls_with_draws(name):
    deviation = score_seeds(load_fixture(name)).std(axis=0)
    assert (deviation < 0.02).all()
    assert (score_seeds(load_fixture(name), n_draws=1500).std(axis=0) < deviation).all()


def test_split_group_lowers_cohesiveness_but_not_trustworthiness():
    original, other = load_fixture("group_split")
    assert trustworthiness(original, other, n_neighbors=10) > 0.97
    assert trustworthiness(other, original, n_neighbors=10) > 0.96
    assert score_seeds((original, other)).mean(axis=0) == pytest.approx([0.9, 0.31], abs=0.04)


def test_identical_coordinates_score_one(representations):
    result = metrics.snc(representations[0], representations[0], local=True, n_draws=20)
    assert (result.steadiness, result.cohesiveness, np.nanmin(result.local_steadiness.scores)) == (
        1,
        1,
        1,
    )
    assert np.array_equal(
        np.isnan(result.local_steadiness.scores), result.local_steadiness.n_drawn == 0
    )


def test_result_is_independent_of_thread_count(representations):
    one, two = (metrics.snc(*representations, local=True, n_jobs=n_jobs) for n_jobs in (1, 3))
    assert (one.steadiness, one.cohesiveness) == (two.steadiness, two.cohesiveness)
    np.testing.assert_array_equal(one.local_cohesiveness.scores, two.local_cohesiveness.scores)
    assert (
        metrics.snc(*representations, random_state=1).steadiness
        != metrics.snc(*representations).steadiness
    )


def test_local_scores_repeat_and_are_independent_of_draw_count():
    representations = [
        load_clustered_dataset("synovium_harmony").obsm[name]
        for name in ("X_pca_harmony", "X_umap")
    ]
    first, second = (
        metrics.snc(*representations, local=True, random_state=seed) for seed in (0, 1)
    )
    for measure in MEASURES:
        a, b = getattr(first, f"local_{measure}"), getattr(second, f"local_{measure}")
        drawn = (a.n_drawn > 0) & (b.n_drawn > 0)
        assert np.corrcoef(a.scores[drawn], b.scores[drawn])[0, 1] >= 0.9
        assert abs(np.corrcoef(a.scores[drawn], a.n_drawn[drawn])[0, 1]) < 0.35
    assert np.corrcoef(a.published, a.n_drawn)[0, 1] < -0.8


@pytest.mark.parametrize("measure", MEASURES)
def test_split_and_merged_groups_score_lowest(measure):
    truth = np.repeat(np.arange(5), 200)
    generator = np.random.default_rng(0)
    original = generator.normal(size=(1000, 2)) + 30 * truth[:, None]
    other = original.copy()
    if measure == "cohesiveness":
        damaged = truth == 0
        other[damaged & (generator.random(1000) < 0.5), 0] -= 60
    else:
        damaged = truth < 2
        other[truth == 1] -= 30
    scores = getattr(metrics.snc(original, other, local=True), f"local_{measure}").scores
    assert damaged[np.argsort(scores)[: damaged.sum()]].mean() > 0.95


def test_duplicate_points_give_defined_scores(representations):
    assert metrics.snc(np.zeros((50, 3)), np.ones((50, 2))).steadiness == 1
    result = metrics.snc(*(np.repeat(values[:5], 200, axis=0) for values in representations))
    assert 0 <= result.steadiness <= 1
    assert 0 <= result.cohesiveness <= 1


@pytest.mark.parametrize(
    ("original", "other", "options", "cause"),
    [
        (np.eye(5), np.eye(5), {}, "at least 10 points"),
        (np.eye(20), np.eye(21), {}, "20 rows and other has 21"),
        (np.eye(20), np.full((20, 2), np.nan), {}, "other has NaN or infinity in 20 rows"),
        (np.ones(20), np.eye(20), {}, "points × dimensions"),
        (np.eye(20), np.eye(20), {"walk_ratio": 30}, "between 0 and 1"),
        (np.eye(20), np.eye(20), {"n_draws": 0}, "n_draws"),
    ],
)
def test_invalid_input_is_rejected(original, other, options, cause):
    with pytest.raises(ValueError, match=cause):
        metrics.snc(original, other, **options)


def test_tool_stores_scores_and_baselines(adata):
    scstab.tl.snc(adata, local=True)
    direct, stored = (
        metrics.snc(adata.obsm["X_pca"], adata.obsm["X_umap"], local=True),
        adata.uns["snc_umap"],
    )
    assert (stored["steadiness"], stored["n_cells"], stored["sampled"]) == (
        direct.steadiness,
        400,
        False,
    )
    np.testing.assert_allclose(
        adata.obs["snc_umap_cohesiveness"], direct.local_cohesiveness.scores, atol=1e-6
    )
    assert stored["split_half"]["steadiness"] == direct.local_steadiness.split_half
    table = scstab.get.snc(adata)
    assert (
        table.loc["shuffled", list(MEASURES)] < table.loc["first two PCs", list(MEASURES)]
    ).all()
    scstab.tl.snc(adata)
    assert "snc_umap_steadiness" not in adata.obs


def test_new_embedding_makes_result_stale(adata):
    scstab.tl.snc(adata, n_draws=5)
    adata.obsm["X_umap"] = adata.obsm["X_pca"][:, 2:4]
    with pytest.warns(UserWarning, match="stale"):
        scstab.get.snc(adata)


def test_seeded_sample_is_used_above_max_cells(adata):
    first, second = (scstab.tl.snc(adata, max_cells=100, local=True, copy=True) for _ in range(2))
    assert (first.uns["snc_umap"]["n_cells"], first.uns["snc_umap"]["sampled"]) == (100, True)
    assert 50 < first.obs["snc_umap_steadiness"].count() <= 100
    assert to_plain_values(first) == to_plain_values(second)


def test_ambiguous_representation_requires_use_rep():
    adata = make_adata(make_gaussian_groups([50], 0)[0])
    adata.obsm["X_scVI"], adata.obsm["umap"] = adata.obsm["X_pca"] * 2, adata.obsm["X_pca"][:, :2]
    with assert_rejected(adata, "use_rep=.*X_scVI"):
        scstab.tl.snc(adata)
    scstab.tl.snc(adata, use_rep="X_scVI", basis="X_pca")
    assert adata.uns["snc_pca"]["steadiness"] == 1


def test_only_representation_runs_have_snc_under_their_metric(adata):
    scstab.tl.seed(adata, **NO_PROGRESS)
    scstab.tl.representation(adata, n_pcs=4, metric="cosine", **NO_PROGRESS)
    runs, coordinates = adata.uns[KEY]["runs"], adata.obsm["X_pca"]
    assert list(runs.dropna(subset=list(MEASURES)).index) == ["n_pcs_4", "metric_cosine"]
    assert (
        runs.loc["n_pcs_4", "steadiness"] == metrics.snc(coordinates, coordinates[:, :4]).steadiness
    )
    assert (
        runs.loc["metric_cosine", "cohesiveness"]
        == metrics.snc(coordinates, coordinates, other_metric="cosine").cohesiveness
    )
    assert (
        scstab.get.summary(adata).loc["representation", "steadiness_min"]
        == runs["steadiness"].min()
    )
