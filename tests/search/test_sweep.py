"""The resolution sweep: its rule, its tables, its storage and its plot."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from legibility import assert_legible, words
from report_page import write_page
from sklearn.metrics import adjusted_rand_score
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_params,
    ignore_library_warnings,
    load_clustered_dataset,
    make_adata,
    make_cells,
    make_gaussian_groups,
    preprocess,
    read_dataset,
    run_tool,
    to_plain_values,
    write_and_read,
)

import scstab
from scstab import get, pl
from scstab._core.labels import encode_labels
from scstab._runs.subsamples import draw_subsamples
from scstab._search.execution import Clustering
from scstab._search.opening import find_majority_labels, name_clusters, open_sweep
from scstab._search.scoring import select_most_typical
from scstab._search.sweep import SweepRule

KEY = "resolution_sweep"
QUICK = {"null": False, "n_runs": 4}
STORED_FILES = sorted(Path(__file__).parents[1].glob("stored/v[12]*.h5ad"))


def run_sweep(adata, **options):
    """Return the labels at the finest passing resolution, or None."""
    scstab.tl.resolution_sweep(adata, **NO_PROGRESS, **options)
    table = get.sweep(adata, options.get("key_added"))
    column = table["column"].get(table.attrs["finest_passing"])
    return None if column is None else adata.obs.get(column)


def compute_best_jaccard(cell_mask, other_labels):
    masks = [other_labels == label for label in other_labels.unique()]
    return max((cell_mask & mask).sum() / (cell_mask | mask).sum() for mask in masks)


@pytest.mark.parametrize("seed", range(4))
def test_recovery_equals_brute_force_on_scanpy_subsamples(seed):
    generator = np.random.default_rng(seed)
    sizes = [*generator.integers(30, 80, 3), 2]
    adata = make_adata(make_gaussian_groups(sizes, generator.uniform(2, 4), seed=seed)[0])
    min_jaccard, min_recovery, min_share = generator.uniform(0.5, 0.9, 3)
    run_sweep(
        adata,
        resolutions=[0.7, 3],
        engine="scanpy",
        n_runs=4,
        fraction=0.7,
        null=False,
        min_jaccard=min_jaccard,
        min_recovery=min_recovery,
        min_share=min_share,
        random_state=seed,
    )
    masks = draw_subsamples(np.ones(adata.n_obs), 0.7, 4, seed)
    subsamples = [add_neighbors(adata[mask].copy(), use=A.obsm["X_pca"]) for mask in masks]
    leiden_seed = int(np.random.default_rng(seed).integers(2**31))

    for resolution, row in get.sweep(adata).iterrows():
        options = {"resolution": resolution, "random_state": leiden_seed}
        reruns = [add_leiden(subsample, **options).obs for subsample in subsamples]
        labels, clusters = adata.obs[row["column"]], get.sweep(adata, by="cluster").loc[resolution]
        failing = []
        for name, actual in clusters.iterrows():
            jaccard = np.array(
                [
                    compute_best_jaccard(cell_mask, obs["leiden"])
                    for obs in reruns
                    if (cell_mask := obs[row["column"]] == name).any()
                ]
            )
            is_recovered = jaccard >= min_jaccard
            assert (actual["n_recovered"], actual["n_runs"]) == (is_recovered.sum(), len(jaccard))
            assert actual["recovery_rate"] == pytest.approx(is_recovered.mean())
            assert actual["jaccard_mean"] == pytest.approx(jaccard.mean())
            assert actual["reproducible"] == (is_recovered.mean() >= min_recovery)
            assert (actual["worst_perturbation"] == "subsample") == (not is_recovered.all())
            if is_recovered.mean() < min_recovery:
                failing.append(name)
        share = 1 - labels.isin(failing).mean()
        assert row["share_reproducible"] == pytest.approx(share)
        assert row["not_reproducible"] == ", ".join(failing)
        assert row["passes"] == (share >= min_share and len(clusters) > 1)


def test_finds_five_cell_lines():
    adata = load_clustered_dataset("mixology_5cl")
    del adata.obs["leiden"]
    labels = run_sweep(adata)
    assert labels.nunique() == 5
    assert adjusted_rand_score(labels, adata.obs["cell_line"]) > 0.99


def test_advice_names_a_small_fragile_cluster_of_a_passing_clustering():
    adata = load_clustered_dataset("mixology_5cl")
    run_sweep(adata, resolutions=[1], null=False, embed="fixed")
    smallest = adata.obs["leiden"].value_counts().idxmin()
    answer = get.sweep(adata).attrs["answer"]
    assert answer.endswith(f"Keep it and report cluster {smallest} as not reproducible.")


def test_cluster_count_on_pbmc3k_is_similar_across_seeds():
    adata = load_clustered_dataset("pbmc3k")
    counts = [
        run_sweep(adata, null=False, embed="fixed", random_state=seed).nunique()
        for seed in range(10)
    ]
    assert np.median(counts) >= 6
    assert np.sum(abs(counts - np.median(counts)) <= 1) >= 9


def test_reproducible_partition_of_one_cell_line_is_rejected():
    adata = preprocess(read_dataset("k562")[:3000].copy())
    assert run_sweep(adata, use_rep="X_pca", resolutions=[0.3, 0.4, 0.5]) is None
    assert "not separated" in set(get.sweep(adata)["reason"])


def test_gaussian_data_rarely_passes():
    generator, passing_count = np.random.default_rng(2027), 0
    for _ in range(20):
        size = int(200 * 5 ** generator.random()), generator.choice([2, 3, 5, 10, 20, 50])
        scales = np.geomspace(generator.choice([1, 2, 4, 10]), 1, size[1])
        adata = make_adata(generator.normal(size=size) * scales)
        run_sweep(adata, null=False)
        # No other resolution can pass, and the null takes most of the time.
        if candidates := get.sweep(adata).attrs["candidates"]:
            passing_count += run_sweep(adata, resolutions=candidates) is not None
    assert passing_count <= 1


def test_null_rejects_elongated_gaussian():
    adata = make_adata(np.random.default_rng(3).normal(size=(600, 3)) * [10, 1, 1])
    assert run_sweep(adata, min_recovery=0.6, null=False) is not None
    assert "null=False" in get.sweep(adata).attrs["rule"]
    assert run_sweep(adata, min_recovery=0.6) is None
    table = get.sweep(adata)
    assert "no density minimum" in table.attrs["answer"]
    # The data is Gaussian, so the null must score as it does.
    assert (table["ari_median"] - table["null_ari"]).abs().median() < 0.1


@pytest.mark.parametrize("sizes", [[400, 400], [300, 200, 100, 50], [970, 30]])
@pytest.mark.parametrize("margin", [None, 0.2])
def test_separated_groups_pass(sizes, margin):
    coordinates, truth = make_gaussian_groups(sizes, 8)
    adata = make_adata(coordinates)
    labels = run_sweep(adata, resolutions=[0.1, 0.3, 1], margin=margin)
    assert adjusted_rand_score(labels, truth) == 1
    assert get.sweep(adata).loc[0.1, "n_separated"] == len(sizes) - 1


@pytest.mark.parametrize("margin", [None, 0.2])
def test_rule_passes_exactly_the_rows_that_meet_its_conditions(margin):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "n_clusters": generator.integers(1, 8, 200),
            "n_separated": generator.integers(0, 4, 200),
            "share_reproducible": generator.uniform(0.85, 1, 200),
            "ari_median": generator.uniform(0.8, 1, 200),
            "null_ari": generator.uniform(0.5, 1, 200),
        }
    )
    expected = [
        row.n_clusters > 1
        and row.n_separated > 0
        and row.share_reproducible >= 0.9
        and (margin is None or row.ari_median - row.null_ari > min(0.2, 0.75 * (1 - row.null_ari)))
        for row in table.itertuples()
    ]
    assert list(SweepRule(0.9, margin, True).find_rejections(table) == "") == expected


def test_singleton_clusters_are_rejected():
    adata = make_adata(make_gaussian_groups([300, 300], 8)[0])
    assert run_sweep(adata, resolutions=[1e6], n_runs=2) is None
    assert get.sweep(adata)["reason"].item() == "too many clusters"


def test_table_lists_reasons_and_candidates(adata):
    run_sweep(adata, resolutions=[3, 0.001, 0.6, 0.5], min_jaccard=0.7, null=False)
    table, clusters = get.sweep(adata), get.sweep(adata, by="cluster")
    assert list(table["reason"]) == ["one cluster", "", "", "not reproducible"]
    assert table.attrs["candidates"] == [0.5, 0.6]
    assert table.attrs["finest_passing"] == 0.6
    assert "2 of 4 resolutions pass, of which the finest is 0.6 (5 c" in table.attrs["answer"]
    assert np.allclose(clusters.loc[0.5, "jaccard_lower"], clusters.loc[0.5, "size"] / adata.n_obs)


def test_most_typical_of_the_seeds_partitions_is_kept():
    usual, rare = np.repeat([0, 1, 2], 10), np.repeat([0, 1], 15)
    clusterings = [Clustering(None, 0, codes) for codes in (rare, usual, rare)]
    score = select_most_typical(clusterings, [usual, rare, usual])
    assert score.clustering is clusterings[1]
    assert score.aris == pytest.approx([1, adjusted_rand_score(usual, rare), 1])
    assert score.jaccard.mean(axis=0) == pytest.approx([8 / 9, 3 / 4, 8 / 9])


def test_settings_come_from_the_stored_graph_and_are_logged(adata, log):
    add_neighbors(adata, use=A.obsm["X_pca"], n_pcs=6, n_neighbors=9, metric="cosine")
    run_sweep(adata, resolutions=[1], null=False)
    assert "use_rep='X_pca', n_pcs=6, metric='cosine', n_neighbors=9" in log.text


def test_sweep_partition_is_a_valid_reference(adata, tmp_path):
    run_sweep(adata, resolutions=[0.5, 2], null=False)
    adata = write_and_read(adata, tmp_path / "cells.h5ad")
    run_tool("resolution", adata, "resolution_sweep_2", resolutions=[2])
    key = "resolution_sweep_2_stability"
    assert get_params(adata, key)["recipe"]["resolution"] == 2
    assert get.runs(adata).loc["resolution_2", "ari"] == 1
    run_tool("seed", adata)
    assert get_params(adata)["reference"] == "leiden"


def test_scored_partition_is_kept_by_the_next_sweep(adata):
    run_sweep(adata, resolutions=[0.5, 2], null=False)
    chosen = adata.obs["resolution_sweep_0.5"].cat.rename_categories(lambda name: f"type {name}")
    adata.obs["resolution_sweep_0.5"] = adata.obs["chosen"] = chosen
    assert len(scstab.pl.sweep(adata, show=False)) == 2
    run_tool("seed", adata, "chosen")
    run_tool("seed", adata, "resolution_sweep_0.5")
    run_sweep(adata, resolutions=[1], null=False)
    assert adata.obs["resolution_sweep_0.5"].equals(chosen)
    assert "resolution_sweep_2" not in adata.obs
    run_tool("subsample", adata, "resolution_sweep_0.5")
    assert len(scstab.get.summary(adata, "resolution_sweep_0.5")) == 2


def test_results_do_not_depend_on_n_jobs(adata):
    one, two = (
        scstab.tl.resolution_sweep(adata, resolutions=[0.5, 2], n_jobs=n, copy=True, **NO_PROGRESS)
        for n in (1, 2)
    )
    assert to_plain_values(one) == to_plain_values(two)


def test_second_sweep_never_overwrites_user_owned_columns(adata):
    def sweep_again(cells, seed):
        before = cells.obs.copy()
        run_sweep(cells, resolutions=[2, 3, 4], use_rep="X_pca", random_state=seed, **QUICK)
        sizes = get.sweep(cells, by="cluster")["size"]
        columns = get.sweep(cells)["column"]
        for resolution, column in columns.items():
            assert cells.obs[column].value_counts().to_dict() == sizes[resolution].to_dict()
        assert before.drop(columns=columns, errors="ignore").equals(cells.obs.drop(columns=columns))
        return [column.removeprefix(f"{KEY}_") for column in columns]

    assert sweep_again(adata, 0) == ["2", "3", "4"]
    adata.obs[f"{KEY}_2"] = adata.obs[f"{KEY}_2"].cat.rename_categories({"0": "T cells"})
    run_tool("seed", adata, f"{KEY}_3")
    assert sweep_again(adata, 1) == sweep_again(adata, 2) == ["2_2", "3_2", "4"]
    assert sweep_again(anndata.concat([adata[:200], adata[200:]]), 3) == ["2_3", "3_3", "4_2"]


def test_partitions_can_be_kept_out_of_obs(adata, tmp_path):
    in_obs = scstab.tl.resolution_sweep(
        adata, resolutions=[0.5, 2], copy=True, **QUICK, **NO_PROGRESS
    )
    before = list(adata.obs)
    run_sweep(adata, resolutions=[1], **QUICK)
    run_sweep(adata, resolutions=[1], store="obsm", **QUICK)
    run_sweep(adata, resolutions=[0.5, 2], **QUICK)
    adata = write_and_read(adata, tmp_path / "cells.h5ad")
    assert list(adata.obs) == before
    assert to_plain_values(get.sweep(adata)) == to_plain_values(get.sweep(in_obs))
    for cells in (adata, in_obs):
        assert to_plain_values(get.partitions(cells, KEY)) == to_plain_values(
            in_obs.obs.filter(like=KEY)
        )
    adata.obs["chosen"] = adata.obsm[f"{KEY}_partitions"][f"{KEY}_2"]
    run_tool("seed", adata, "chosen")
    assert get.recipe(adata, "chosen").loc["resolution", "value"] == 2
    scstab.tl.clear(adata, KEY)
    assert f"{KEY}_partitions" not in adata.obsm


@pytest.fixture
def clustered(adata):
    for resolution in (0.6, 3):
        add_leiden(adata, resolution=resolution, out=A.obs[f"res_{resolution}"])
    adata.obs["res_0.6"] = adata.obs["res_0.6"].cat.rename_categories(lambda name: f"$t/{name}$")
    return adata


def test_user_partitions_score_as_in_a_scanpy_loop(clustered, tmp_path):
    before = clustered.obs.copy()
    run_sweep(clustered, partitions=["res_3", "res_0.6"], engine="scanpy", n_runs=2, null=False)
    adata = write_and_read(clustered, tmp_path / "cells.h5ad")
    assert to_plain_values(adata.obs) == to_plain_values(before)
    table = get.sweep(adata)
    assert table["column"].to_dict() == {0.6: "res_0.6", 3: "res_3"}
    masks = draw_subsamples(np.ones(adata.n_obs), 0.8, 2, 0)
    subsamples = [add_neighbors(adata[mask].copy(), use=A.obsm["X_pca"]) for mask in masks]
    for resolution, row in table.iterrows():
        reruns = [add_leiden(subsample, resolution=resolution).obs for subsample in subsamples]
        aris = [adjusted_rand_score(obs[row["column"]], obs["leiden"]) for obs in reruns]
        assert [row["ari_min"], row["ari_max"]] == pytest.approx(sorted(aris))
    shared = get.sweep(adata, by="branch").set_index(["parent", "cluster"])["n_cells"]
    assert shared.to_dict() == before.groupby(["res_0.6", "res_3"], observed=True).size().to_dict()


def test_reclustered_user_partition_makes_the_sweep_stale(clustered):
    assert run_sweep(clustered, partitions=["res_0.6", "res_3"], **QUICK).name == "res_0.6"
    add_leiden(clustered, resolution=2, out=A.obs["res_3"])
    with pytest.warns(UserWarning, match="res_3"):
        assert "stale" in get.sweep(clustered).attrs["answer"]
    with pytest.warns(UserWarning, match="res_3"):
        assert "stale" in words(pl.sweep(clustered, annotation="truth", show=False))


def test_incomparable_user_partitions_raise_or_warn(clustered):
    add_leiden(clustered, resolution=3, out=A.obs["again"], random_state=5)
    with assert_rejected(clustered, "both have resolution 3"):
        run_sweep(clustered, partitions=["res_3", "again"])
    add_neighbors(clustered, use=A.obsm["X_pca"], n_neighbors=8, key_added="few")
    add_leiden(clustered, resolution=2, out=A.obs["other"], neighbors_key="few")
    with pytest.warns(UserWarning, match="differ in 'n_neighbors'"):
        run_sweep(clustered, partitions=["res_3", "other"], **QUICK)
    assert "n_neighbors" not in get.sweep(clustered).attrs


@pytest.fixture
def nested():
    coordinates, truth = make_gaussian_groups([150, 100, 250], 8)
    coarse = pd.Categorical(np.where(truth < 2, "both", "one"))
    return add_neighbors(make_adata(coordinates, truth=truth, coarse=coarse), use=A.obsm["X_pca"])


def test_restrict_to_sweeps_only_the_chosen_clusters(nested, tmp_path):
    options, inside = {"resolutions": [0.2, 0.5, 2]}, nested.obs["coarse"] == "both"
    assert run_sweep(nested, restrict_to=("coarse", ["one"]), **options) is None
    labels = run_sweep(nested, restrict_to=("coarse", ["both"]), **options)
    assert labels.notna().equals(inside)
    assert adjusted_rand_score(labels[inside], nested.obs["truth"][inside]) == 1
    nested = write_and_read(nested, tmp_path / "cells.h5ad")
    assert "pass inside cluster both of coarse" in get.sweep(nested).attrs["answer"]
    run_tool("resolution", nested, f"{KEY}_2", resolutions=[2])
    assert get.runs(nested).loc["resolution_2", "ari"] == 1
    nested.obs["coarse"] = nested.obs["truth"]
    with pytest.warns(UserWarning, match="coarse"):
        get.sweep(nested)


def test_restrict_to_scores_user_subclusters(nested):
    within = ("coarse", ["both"])
    for resolution in (0.3, 2):
        add_leiden(
            nested, restrict_to=within, resolution=resolution, out=A.obs[f"sub_{resolution}"]
        )
    assert run_sweep(nested, partitions=["sub_0.3", "sub_2"], restrict_to=within).name == "sub_0.3"
    sizes = get.sweep(nested, by="cluster").loc[0.3, "size"]
    assert sizes.to_dict() == {"both,0": 150, "both,1": 100}


def test_sweep_refuses_to_replace_its_inputs(adata):
    run_sweep(adata, resolutions=[0.5], **QUICK)
    for options in ({"restrict_to": (f"{KEY}_0.5", ["0"])}, {"partitions": f"{KEY}_0.5"}):
        with assert_rejected(adata, "Choose another key_added="):
            run_sweep(adata, **options)
    for options in ({"restrict_to": (f"{KEY}_0.5", ["0"])}, {"partitions": f"{KEY}_0.5"}):
        run_sweep(adata, key_added="second", **options, **QUICK)
        assert f"{KEY}_0.5" in adata.obs


def test_present_row_is_the_user_partition_scored_as_in_a_scanpy_loop(adata):
    add_leiden(adata, resolution=2.5, random_state=7)
    run_sweep(adata, resolutions=[0.5, 2.5], engine="scanpy", n_runs=2, null=False)
    table = get.sweep(adata)
    assert list(table["present"]) == [False, True]
    assert list(adata.obs[f"{KEY}_2.5"]) == list(adata.obs["leiden"])
    clusters = get.sweep(adata, by="cluster").loc[2.5].set_index("name")
    assert clusters["size"].to_dict() == adata.obs["leiden"].value_counts().to_dict()
    aris = []
    for mask in draw_subsamples(np.ones(adata.n_obs), 0.8, 2, 0):
        subsample = add_neighbors(adata[mask].copy(), use=A.obsm["X_pca"])
        rerun = add_leiden(subsample, resolution=2.5, random_state=7).obs["leiden"]
        aris.append(adjusted_rand_score(adata.obs["leiden"][mask], rerun))
    assert list(table.loc[2.5, ["ari_min", "ari_max"]]) == pytest.approx(sorted(aris))
    assert "leiden: 2.5" in words(pl.sweep(adata, show=False))


def test_no_other_partition_is_marked_present(adata):
    def list_present():
        table = get.sweep(adata)
        return list(table.index[table["present"]])

    run_sweep(add_leiden(adata, resolution=2.2), **QUICK)
    assert list_present() == [2.2]
    add_leiden(adata, resolution=2)
    assert list_present() == []
    assert "'leiden' is not among the sweep's partitions" in get.sweep(adata).attrs["answer"]
    run_sweep(adata, resolutions=[0.3, 2], n_neighbors=8, **QUICK)
    assert list_present() == []
    run_tool("seed", adata, f"{KEY}_0.3")
    assert list_present() == [0.3]


def test_cluster_names_join_and_divide_the_user_labels():
    labels = encode_labels(np.repeat(["3", "5", "T", "9"], [4, 6, 5, 5]))
    partition = encode_labels([0] * 10 + [1, 1, 2, 2, 2] + [3, 3, 0, 2, 1])
    assert name_clusters(partition, labels) == {"0": "5+3", "1": "T b", "2": "T a", "3": "9a"}


def test_table_and_page_name_clusters_by_the_current_labels(adata, tmp_path):
    run_sweep(add_leiden(adata, resolution=0.6), resolutions=[0.001, 0.6, 3], **QUICK)
    adata.obs["leiden"] = adata.obs["leiden"].cat.rename_categories(lambda name: f"type{name}")
    table, clusters = get.sweep(adata), get.sweep(adata, by="cluster")
    assert set(clusters.loc[0.001, "name"].item().split("+")) == set(adata.obs["leiden"])
    for cluster, name in clusters.loc[3, "name"].items():
        members = adata.obs["leiden"][adata.obs[f"{KEY}_3"] == cluster]
        assert name.split()[0] in set(members.mode())
    failing = clusters.loc[3].query("not reproducible")["name"]
    assert len(failing) > 1
    assert table.loc[3, "not_reproducible"] == ", ".join(failing)
    assert "a: type0" in words(pl.sweep(adata, show=False))
    assert ", ".join(failing) in write_page(adata, tmp_path).select_one("#sweep-1").text


@pytest.mark.parametrize(
    ("resolution", "verdict", "advice"),
    [
        (0.5, "passes", "Keep it."),
        (3, "does not pass (not reproducible)", "Use resolution 0.5 (5 clusters), the nearest"),
    ],
)
def test_answer_compares_the_user_resolution_and_advises(adata, resolution, verdict, advice):
    run_sweep(add_leiden(adata, resolution=resolution), resolutions=[0.3, 0.5, 3], **QUICK)
    answer, count = get.sweep(adata).attrs["answer"], adata.obs["leiden"].nunique()
    assert f"'leiden' (resolution {resolution}, {count} clusters) {verdict}" in answer
    assert advice in answer


@pytest.mark.parametrize("path", STORED_FILES, ids=lambda path: path.stem)
def test_older_formats_keep_every_measured_value_and_report_no_recovery_rate(path):
    with ignore_library_warnings():
        adata = anndata.read_h5ad(path)
    stored, table, clusters = adata.uns[KEY], get.sweep(adata), get.sweep(adata, by="cluster")
    for actual, original in ((table, stored["table"]), (clusters, stored["clusters"])):
        columns = [to_plain_values(values) for _, values in actual.reset_index().items()]
        for name, values in original.drop(columns=["reason", "cluster"], errors="ignore").items():
            assert to_plain_values(values) in columns, name
    assert clusters[["recovery_rate", "n_recovered", "reproducible"]].isna().all(axis=None)
    assert table["share_reproducible"].isna().all()
    assert set(table["reason"]) <= {"", "near the null", "low mean Jaccard"}
    assert table.attrs["rule"] == stored["rule"]
    assert table.attrs["candidates"] == list(stored["table"].query("passes")["resolution"])
    assert_legible(pl.sweep(adata, annotation="truth", show=False))


def test_nodes_show_the_majority_label(adata):
    run_sweep(adata, resolutions=[0.5, 3], **QUICK)
    adata.obs["type"] = adata.obs["truth"].cat.rename_categories(lambda name: f"$type {name}$")
    summary = open_sweep(adata)
    labels = find_majority_labels(adata, summary, "type")
    for (resolution, cluster), label in zip(summary.clusters.index, labels, strict=True):
        members = adata.obs[summary.table.loc[resolution, "column"]] == cluster
        assert label in set(adata.obs["type"][members].mode())
    assert "a: $type 0$" in words(pl.sweep(adata, annotation="type", show=False))


def test_plot_names_every_resolution_and_cluster(adata):
    run_sweep(adata, resolutions=[0.001, 0.45, 2.5])
    axes = pl.sweep(adata, show=False)
    assert_legible(axes)
    assert [label.get_text() for label in axes[0].get_yticklabels()] == ["0.001", "0.45", "2.5"]
    names = [text.get_text() for text in axes[1].texts if text.get_transform() is axes[1].transData]
    assert names == list(get.sweep(adata, by="cluster")["name"])


@pytest.mark.parametrize("annotation", [None, "name"])
@pytest.mark.parametrize("resolutions", [[0.001], [0.5, 3, 8, 30]])
def test_plot_is_legible_with_one_cluster_and_with_75_long_names(annotation, resolutions):
    adata = make_cells()
    names = [f"a cell type with a very long name, number {n % 75}" for n in range(adata.n_obs)]
    adata.obs["name"] = names
    run_sweep(adata, resolutions=resolutions, **QUICK)
    assert_legible(pl.sweep(adata, annotation=annotation, show=False))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fraction": 80}, "between 0 and 1"),
        ({"resolutions": []}, "empty"),
        ({"resolutions": [-1]}, "positive"),
        ({"n_pcs": 11}, "between 1 and 10"),
        ({"min_share": 95}, "between 0 and 1"),
        ({"margin": 20}, "between 0 and 1"),
        ({"key_added": "leiden"}, "key_added="),
        ({"store": "uns"}, "'obs', 'obsm'"),
        ({"partitions": []}, "empty"),
        ({"partitions": ["absent"]}, "not a column"),
        ({"partitions": "leiden", "resolutions": [1]}, "omit 'resolutions'"),
        ({"restrict_to": "leiden"}, r"\(column, categories\)"),
        ({"restrict_to": ("leiden", ["T"])}, "the categories of 'leiden'"),
        ({"restrict_to": ("truth", ["4"]), "n_neighbors": 35}, "32 cells"),
    ],
)
def test_invalid_arguments_are_rejected(adata, options, cause):
    with assert_rejected(adata, cause):
        scstab.tl.resolution_sweep(adata, **options)
