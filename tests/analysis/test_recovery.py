"""The one definition of recovery, against brute force on `get.partitions`."""

import numpy as np
import pandas as pd
import pytest
from support import NO_PROGRESS, make_adata, make_cells, with_expression

import scstab
from scstab import get


def name_by_majority(partition, labels):
    """Rename each cluster by its most frequent label, or the earliest of several that tie."""
    counts = pd.crosstab(partition, labels)
    counts = counts[[label for label in labels.dropna().unique() if label in counts]]
    return partition.astype(object).map(counts.idxmax(axis=1))


def compute_best_jaccard(members, partition):
    members = members & partition.notna()
    overlaps = (
        (members & (partition == cluster)).sum() / (members | (partition == cluster)).sum()
        for cluster in partition[members].unique()
    )
    return max(overlaps, default=np.nan)


def assert_matches_brute_force(table, labels, partitions, perturbations, min_jaccard, min_recovery):
    assert set(table.index) == set(labels.dropna())
    for label, row in table.iterrows():
        jaccard = partitions[labels.notna()].apply(
            lambda partition, label=label: compute_best_jaccard(labels.dropna() == label, partition)
        )
        is_recovered = jaccard.dropna() >= min_jaccard
        assert (row["n_recovered"], row["n_runs"]) == (is_recovered.sum(), len(is_recovered))
        assert row["recovery_rate"] == pytest.approx(is_recovered.mean())
        assert row["reproducible"] == (is_recovered.mean() >= min_recovery)
        by_perturbation = is_recovered.groupby(perturbations).agg(["mean", "sum", "size"])
        if is_recovered.all():
            assert row[["worst_perturbation", "worst_n_recovered", "worst_n_runs"]].isna().all()
        else:
            worst = by_perturbation.loc[row["worst_perturbation"]]
            assert worst["mean"] == by_perturbation["mean"].min()
            assert (row["worst_n_recovered"], row["worst_n_runs"]) == (worst["sum"], worst["size"])


@pytest.mark.parametrize("seed", range(4))
def test_recovery_equals_brute_force_for_clusters_annotations_and_groups(seed):
    generator = np.random.default_rng(seed)
    adata = make_cells(distance=generator.uniform(2.5, 4), resolution=generator.uniform(1, 2.5))
    scstab.tl.resolution(adata, **NO_PROGRESS)
    scstab.tl.subsample(adata, n_runs=5, random_state=seed, **NO_PROGRESS)
    scstab.tl.leave_out(adata, groupby="truth", **NO_PROGRESS)
    adata = with_expression(adata)
    thresholds = {"min_jaccard": generator.uniform(0.6, 0.9), "min_recovery": [0.8, 0.6][seed % 2]}
    partitions, perturbations = get.partitions(adata), get.runs(adata)["perturbation"]

    clusters = get.clusters(adata, by="cluster", **thresholds)
    assert_matches_brute_force(
        clusters, adata.obs["leiden"], partitions, perturbations, **thresholds
    )

    groups = adata.obs["group"] = get.merged(adata, **thresholds)
    adata.obs["partial"] = adata.obs["truth"].mask(generator.random(adata.n_obs) < 0.2)
    for column in ("partial", "group"):
        labels = adata.obs[column]
        table = get.clusters(adata, by="cluster", annotation=column, **thresholds)
        named = partitions.apply(name_by_majority, labels=labels)
        assert_matches_brute_force(table, labels, named, perturbations, **thresholds)
    assert set(groups.attrs["not_reproducible"]) == set(table.index[~table["reproducible"]])
    expected_rates = table["recovery_rate"][clusters["group"]]
    np.testing.assert_allclose(clusters["group_recovery_rate"], expected_rates)


def compare_partitions(reference_sizes, **runs):
    """Score runs given as lists of cluster sizes, against clusters A, B, C of consecutive cells."""
    labels = np.repeat(list("ABC")[: len(reference_sizes)], reference_sizes)
    columns = {name: np.repeat(range(len(sizes)), sizes) for name, sizes in runs.items()}
    adata = make_adata(np.zeros((len(labels), 2)), reference=labels, **columns)
    scstab.tl.compare(adata, "reference", partitions=list(runs))
    return adata


@pytest.mark.parametrize(
    ("run_sizes", "cluster", "failure_mode", "partner"),
    [
        ([100, 200], "C", "merged", "B"),
        ([100, 135, 65], "C", "shifted", "B"),
        ([50, 50, 160, 40], "A", "split", ""),
        ([40, 220, 40], "A", "merged", "B"),
        ([60, 200, 40], "A", "shifted", "B"),
    ],
)
def test_merged_requires_most_of_both_clusters(run_sizes, cluster, failure_mode, partner):
    row = get.clusters(compare_partitions([100, 160, 40], run=run_sizes), by="cluster").loc[cluster]
    assert (row["failure_mode"], row["partner"], row["n_like_this"]) == (failure_mode, partner, 1)


def test_reproducible_is_monotone_in_recovery_rate():
    """One failed run of a small perturbation must not outweigh several failures of a large one."""
    adata = compare_partitions([100, 100, 100], split_a=[50, 50, 100, 100], same=[100, 100, 100])
    adata.obs["split_b"] = np.repeat(range(4), [100, 50, 50, 100])
    many = {f"run{index}": adata.obs["split_b" if index < 4 else "same"] for index in range(31)}
    scstab.tl.compare(adata, "reference", partitions=pd.DataFrame(many), name="many")
    table = get.clusters(adata, by="cluster")
    assert table["n_recovered"].to_dict() == {"B": 29, "A": 32, "C": 33}
    assert table["reproducible"].all()
    assert list(table.loc["A", ["worst_perturbation", "worst_n_runs"]]) == ["custom", 2]
    strict = get.clusters(adata, by="cluster", min_recovery=0.9)
    assert strict["reproducible"].to_dict() == {"B": False, "A": True, "C": True}


@pytest.mark.parametrize(
    ("recovered_count", "expected"), [(13, False), (14, True), (15, True), (17, True), (18, False)]
)
def test_borderline_is_within_two_runs_of_the_threshold(recovered_count, expected):
    runs = {f"run{index}": [50, 50] if index < recovered_count else [100] for index in range(20)}
    adata = compare_partitions([50, 50], **runs)
    assert set(get.clusters(adata, by="cluster")["borderline"]) == {expected}
    assert any(item.startswith("Borderline") for item in get.findings(adata)) == expected


def test_seed_runs_count_only_if_there_are_no_others(adata):
    scstab.tl.seed(adata, n_runs=4, **NO_PROGRESS)
    assert set(get.clusters(adata, by="cluster")["n_runs"]) == {4}
    scstab.tl.subsample(adata, n_runs=3, **NO_PROGRESS)
    table = get.clusters(adata, by="cluster")
    subsamples = get.clusters(adata).xs("subsample", level="perturbation").loc[table.index]
    assert table["recovery_rate"].equals(subsamples["recovery_rate"])
    assert table["control_recovery_rate"].equals(subsamples["control_recovery_rate"])


def test_seed_control_is_one_set_without_reference_seed(adata):
    scstab.tl.resolution_sweep(adata, resolutions=[3], n_runs=2, null=False, **NO_PROGRESS)
    scstab.tl.stability(adata, "resolution_sweep_3", snc=False, **NO_PROGRESS)
    controls = get.runs(adata).query("perturbation == 'control'")
    assert get.recipe(adata)["value"]["random_state"] not in set(controls["seed"])
    assert controls["ari"].max() < 1
    for by in ("cluster", "perturbation"):
        assert set(get.clusters(adata, by=by)["n_controls"]) == {len(controls)} == {20}


def test_confidence_and_alternative_equal_brute_force(scored):
    labels = scored.obs["leiden"]
    named = get.partitions(scored).apply(name_by_majority, labels=labels)
    is_same = named.eq(labels.astype(object), axis=0)
    cells = get.cells(scored)
    np.testing.assert_allclose(cells["confidence"], is_same.sum(axis=1) / named.count(axis=1), 1e-6)
    assert cells["alternative"].isna().equals(cells["confidence"] == 1)
    for cell, alternative in cells["alternative"].dropna().items():
        votes = named.loc[cell][~is_same.loc[cell]].value_counts()
        assert votes[alternative] == votes.max()
    assert cells["confidence"].equals(scored.obs["leiden_stability_confidence"])


def test_assignments_follow_cells_into_subset_and_new_names(scored):
    expected = get.cells(scored)[scored.obs["leiden"] == "0"]
    scored.obs["leiden"] = scored.obs["leiden"].cat.rename_categories("type {}".format)
    renamed = get.cells(scored)["alternative"][expected.index].dropna()
    assert list(renamed) == [f"type {name}" for name in expected["alternative"].dropna()]
    subset = scored[scored.obs["leiden"] == "type 0"].copy()
    assert get.cells(subset)["confidence"].equals(expected["confidence"])


def test_annotation_lists_every_label_with_true_size():
    adata = compare_partitions([100, 160, 40], same=[100, 160, 40])
    adata.obs["subtype"] = np.repeat(["A", "resting", "activated", "C"], [100, 100, 60, 40])
    table = get.clusters(adata, by="cluster", annotation="subtype")
    assert table["size"].to_dict() == adata.obs["subtype"].value_counts().to_dict()
    assert list(table.index[~table["reproducible"]]) == ["activated", "resting"]
    assert list(table.loc["activated", ["failure_mode", "partner"]]) == ["merged", "resting"]


def test_annotation_ignores_split_inside_label_in_cell_scores():
    adata = compare_partitions([100, 160, 40], split=[100, 80, 80, 40])
    assert get.cells(adata)["ecs"].min() == pytest.approx(0.5)
    assert get.cells(adata, annotation="reference")["ecs"].min() == 1
