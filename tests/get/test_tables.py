"""The tables and sentences, on data with a planted answer and against brute force."""

import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from sklearn.metrics import adjusted_rand_score, jaccard_score, rand_score
from support import (
    KEY,
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_partition,
    make_adata,
    make_gaussian_groups,
    run_tool,
    with_expression,
)

import scstab
from scstab import get


def cluster_coordinates(coordinates, **options):
    return add_leiden(add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"]), **options)


def find_majority_cluster(adata, cells):
    return adata.obs["leiden"][cells].mode()[0]


def compare_label_strings(reference, **runs):
    """A result of hand-made partitions, given as strings."""
    adata = make_adata(np.zeros((len(reference), 2)), leiden=list(reference))
    table = pd.DataFrame({name: list(labels) for name, labels in runs.items()}, adata.obs_names)
    scstab.tl.compare(adata, partitions=table.replace(".", None))
    return adata


def test_summary_reports_range_and_worst_run():
    adata = compare_label_strings("a" * 25, **{f"run{number}": "a" * 25 for number in range(5)})
    adata.uns[KEY]["runs"][["rand", "ari"]] = np.repeat([0.92, 0.88, 0.91, 0.67, 0.89], 2).reshape(
        5, 2
    )
    row = get.summary(adata).loc["custom"]
    assert list(row[["rand_mean", "rand_median", "rand_min", "rand_max"]]) == pytest.approx(
        [0.854, 0.89, 0.67, 0.92]
    )
    assert row["worst_run"] == "custom_run3"


def test_outcomes_of_constructed_partitions():
    adata = compare_label_strings(
        "aaaaaabbbbbbccccddddddddddee", run="00011122222222223333332222.."
    )
    table = get.clusters(adata).droplevel("perturbation")
    assert list(table["failure_mode"].fillna("")) == ["split", "merged", "merged", "shifted", ""]
    assert list(table["partner"]) == ["", "c", "b", "b", ""]
    assert list(table["jaccard_min"].iloc[:4]) == pytest.approx([1 / 2, 6 / 14, 4 / 14, 6 / 10])
    assert np.isnan(table.loc["e", "jaccard_min"])
    assert list(get.clusters(adata, min_jaccard=0.5)["recovery_rate"][:4]) == [1, 0, 0, 1]


def test_cluster_absent_from_every_run_has_no_rate():
    table = get.clusters(compare_label_strings("aaabbbccc", run="000111..."), by="cluster")
    assert table["n_runs"].to_dict() == {"a": 1, "b": 1, "c": 0}
    assert table.loc["c", ["recovery_rate", "failure_mode", "worst_perturbation"]].isna().all()


def test_halves_of_one_population_merge_at_low_resolution():
    coordinates, truth = make_gaussian_groups([400, 150, 150], 10)
    coordinates[truth == 0, 9] *= 2.5
    adata = cluster_coordinates(coordinates, resolution=0.6)
    halves = list(adata.obs["leiden"][truth == 0].unique())
    assert len(halves) == 2
    scstab.tl.resolution(adata, resolutions=[0.05, 0.1], **NO_PROGRESS)
    table = get.clusters(adata).droplevel("perturbation")
    assert list(table.loc[halves, "failure_mode"]) == ["merged"] * 2
    assert list(table.loc[halves, "partner"]) == halves[::-1]
    assert set(table.drop(halves)["recovery_rate"]) == {1}
    assert get.pairs(adata).loc[halves[0], halves[1]] == 0
    adata.obs["cell_type"] = truth
    assert set(get.clusters(adata, annotation="cell_type")["jaccard_min"]) == {1}
    assert len(get.flow(adata, annotation="cell_type")) == 3


def test_cause_is_perturbation_that_removes_separating_dimension():
    coordinates, truth = make_gaussian_groups([200, 100, 100], 0)
    coordinates[truth == 0, 0] += 15
    coordinates[truth == 1, 9] += 7
    adata = cluster_coordinates(coordinates, resolution=0.2)
    first, second = (
        find_majority_cluster(adata, truth == 1),
        find_majority_cluster(adata, truth == 2),
    )
    run_tool("stability", adata)
    table = get.clusters(adata)
    blamed = table[table["cause"] == "perturbation"]
    assert set(blamed.index) == {(first, "representation"), (second, "representation")}
    assert list(blamed.loc[(first, "representation"), ["failure_mode", "partner", "merged"]]) == [
        "merged",
        second,
        1,
    ]
    row = get.clusters(adata, by="cluster").loc[first]
    assert list(row[["n_recovered", "n_runs", "reproducible"]]) == [26, 28, True]
    assert list(row[["worst_perturbation", "worst_n_recovered", "worst_n_runs"]]) == [
        "representation",
        0,
        2,
    ]


def test_absorbed_rare_population_shows_in_ecs_and_jaccard_only():
    coordinates, _ = make_gaussian_groups([150] * 6, 12)
    rare = coordinates[:12] * 0.5 + 6 * np.eye(10)[0] + 7 * np.eye(10)[9]
    adata = cluster_coordinates(np.vstack([coordinates, rare]), resolution=0.5)
    small, host = adata.obs["leiden"].iloc[-1], adata.obs["leiden"].iloc[0]
    assert small != host
    scstab.tl.resolution(adata, resolutions=[0.005, 0.01], **NO_PROGRESS)
    table = get.clusters(adata).droplevel("perturbation")
    assert list(table.loc[small, ["failure_mode", "partner", "size"]]) == ["merged", host, 12]
    assert set(table.drop(small)["recovery_rate"]) == {1}
    cells = get.cells(adata).iloc[-12:]
    assert cells["rand"].min() > 0.8 > 0.1 > cells["ecs"].max()
    assert get.disagreement(adata, score="ecs").loc["resolution", "share_of_cells"] < 0.02


def test_continuum_fails_by_seed_with_spread_disagreement():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 3000)
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) + np.random.default_rng(1).normal(
        0, 0.1, (3000, 2)
    )
    continuum, overlapping = (
        cluster_coordinates(ring),
        cluster_coordinates(make_gaussian_groups([500] * 3, 4)[0], resolution=0.3),
    )
    for adata in (continuum, overlapping):
        scstab.tl.subsample(adata, **NO_PROGRESS)
    spread, concentrated = (
        get.disagreement(adata).loc["subsample"] for adata in (continuum, overlapping)
    )
    assert spread["share_of_cells"] > 0.25
    assert concentrated["share_of_cells"] < spread["share_of_cells"] / 1.5
    assert concentrated["share_on_boundary"] > concentrated["boundary_cells"]
    table = get.clusters(continuum).droplevel("perturbation")
    rates = table["recovery_rate"]
    no_better_in_control = table[(table["control_recovery_rate"] <= rates) & (rates < 1)]
    assert len(no_better_in_control) >= 3
    assert set(no_better_in_control["cause"]) == {"seed"}


def test_disagreement_equals_brute_force(scored):
    disagreement = 1 - scored.obs[f"{KEY}_subsample"].to_numpy(float)
    labels, graph = scored.obs["leiden"].to_numpy(), scored.obsp["connectivities"].toarray() > 0
    boundary = (graph & (labels[:, None] != labels)).any(axis=1)
    order = np.argsort(-disagreement)
    top_cells = order[
        : next(n for n in range(400) if disagreement[order[:n]].sum() >= disagreement.sum() / 2)
    ]
    expected = [
        len(top_cells) / 400,
        disagreement[top_cells] @ boundary[top_cells] / disagreement[top_cells].sum(),
        boundary.mean(),
    ]
    assert list(get.disagreement(scored).loc["subsample"][:3]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("score", "function"), [("ari", adjusted_rand_score), ("rand", rand_score)]
)
def test_between_runs_equals_scikit_learn_on_common_cells(scored, score, function):
    matrix = get.between_runs(scored, score=score)
    assert len(matrix) == 28
    for first, second in combinations(matrix.index[::4], 2):
        both = pd.concat(
            [get_partition(scored, first), get_partition(scored, second)], axis=1
        ).dropna()
        expected = function(both.iloc[:, 0], both.iloc[:, 1])
        assert matrix.loc[first, second] == matrix.loc[second, first] == pytest.approx(expected)


def test_pairs_equal_brute_force(scored):
    def count_pairs(run):
        cells = get_partition(scored, run).dropna()
        together = (cells.to_numpy()[:, None] == cells.to_numpy()) & ~np.eye(len(cells), dtype=bool)
        member = pd.get_dummies(scored.obs["leiden"][cells.index]).to_numpy(float)
        share = member.T @ together @ member / (member.T @ (1 - np.eye(len(cells))) @ member)
        return np.where(np.eye(len(share)), share, 1 - share)

    runs = get.runs(scored).query("perturbation != 'control'")
    by_type = {
        name: [count_pairs(run) for run in group.index]
        for name, group in runs.groupby("perturbation")
    }
    np.testing.assert_allclose(get.pairs(scored, run="subsample_03"), by_type["subsample"][3])
    np.testing.assert_allclose(
        get.pairs(scored, perturbation="resolution", statistic="min"),
        np.min(by_type["resolution"], axis=0),
    )
    np.testing.assert_allclose(
        get.pairs(scored),
        np.min([np.median(matrices, axis=0) for matrices in by_type.values()], axis=0),
    )


def test_annotation_scores_labels_against_majority_names(adata):
    scstab.tl.resolution(adata, resolutions=1, **NO_PROGRESS)
    named = pd.crosstab(adata.obs["leiden"], adata.obs["truth"]).idxmax(axis=1)[adata.obs["leiden"]]
    expected = jaccard_score(adata.obs["truth"], named, average=None)
    np.testing.assert_allclose(get.clusters(adata, annotation="truth")["jaccard_min"], expected)


def test_summary_has_reference_perturbation_and_control(scored):
    row, runs = get.summary(scored).loc["subsample"], get.runs(scored)
    assert list(row[["reference", "changed", "n_cells_min"]]) == [
        "leiden",
        "the cells, to a random 80%",
        320,
    ]
    assert row["control_ari_median"] == runs["ari"].filter(like="control").median()
    assert row["worst_run"] == runs["ari"].filter(like="subsample").idxmin()
    assert "stored coordinates" in row["held_fixed"]


def test_methods_follow_stored_runs(adata):
    run_tool("subsample", adata, fraction=0.5)
    first = get.methods(adata)
    run_tool("subsample", adata, fraction=0.7, n_runs=4, stratify="donor")
    run_tool("resolution", adata, resolutions=[2])
    second = get.methods(adata)
    assert re.search(r"random 50%, in 3 runs", first)
    assert re.search(r"random 70% of each donor, in 4 runs", second)
    assert "resolution, from 1 to 2" in second
    assert "50%" not in second


def test_text_makes_no_inferential_claim(scored):
    text = " ".join([*get.findings(scored, min_jaccard=0.6), get.methods(scored)])
    assert not re.search(
        r"\b(un)?stable\b|robust|significan|confidence|p-value|±", text, re.IGNORECASE
    )
    assert "0.6" in text


def test_key_is_required_with_several_results(scored):
    add_leiden(scored, resolution=0.3, out=A.obs["coarse"])
    run_tool("seed", scored, "coarse")
    with assert_rejected(scored, "several results.*'leiden_stability', 'coarse_stability'"):
        get.summary(scored)
    with assert_rejected(scored, "no result for 'louvain'"):
        get.cells(scored, "louvain")
    both = get.summary(scored, ["leiden", "coarse_stability"])
    assert list(both["n_runs"]) == [*get.summary(scored, "leiden")["n_runs"], 2]


def test_missing_result_names_required_tool(adata):
    for reader, tool in (
        (get.summary, "stability"),
        (get.sweep, "resolution_sweep"),
        (get.snc, "snc"),
        (get.partitions, "stability or scstab.tl.resolution_sweep"),
        (scstab.tl.clear, "snc"),
    ):
        with assert_rejected(adata, f"scstab.tl.{tool}"):
            reader(adata)


def test_result_is_found_by_column_with_same_partition(scored):
    scored.obs["seurat_clusters"] = scored.obs["leiden"].cat.rename_categories("c{}".format)
    assert get.summary(scored, "seurat_clusters").equals(get.summary(scored))


def test_subset_has_no_merged_groups_of_other_cells(adata):
    run_tool("subsample", add_leiden(adata, resolution=2.5), n_runs=10)
    adata = with_expression(adata)
    assert get.clusters(adata, by="cluster")["group"].str.contains("+", regex=False).any()
    with pytest.warns(UserWarning, match="describes the original cells"):
        table = get.clusters(adata[:200].copy(), by="cluster")
    assert set(table["group"]) == {""}
