"""tl.markers and get.markers."""

import re
import tracemalloc
from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from claims import GENE_COUNT, add_remnant_runs, find_cluster, find_match, make_planted_cells
from legibility import assert_legible, words
from scipy import sparse, stats
from support import (
    KEY,
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    ignore_library_warnings,
    read_dataset,
    write_and_read,
)

import scstab
from scstab._analyses.markers.analysis import Markers
from scstab._analyses.markers.ranking import (
    MarkerTest,
    compute_cluster_scores,
    compute_gene_scores,
    sort_genes,
)
from scstab._analyses.runs import match_reference, match_run
from scstab._input.expression import read_genes
from scstab._io.slots import ExpressionSource
from scstab._summary.result import open_analysis, open_result

METHODS = ["wilcoxon", "t-test", "t-test_overestim_var"]


@pytest.fixture
def cells():
    return make_planted_cells()


def rank_genes(adata, groupby="leiden", **options):
    with ignore_library_warnings():
        sc.tl.rank_genes_groups(adata, groupby, **options)
    return adata.uns[options.get("key_added", "rank_genes_groups")]


def compute_scanpy_scores(adata, labels, **options):
    """Return scanpy's scores as genes × clusters, on the labelled cells alone."""
    present = labels.notna().to_numpy()
    obs = labels[present].cat.remove_unused_categories().to_frame("run")
    record = rank_genes(anndata.AnnData(adata.X[present], obs, adata.var[[]]), "run", **options)
    names = record["names"]
    return pd.DataFrame(
        {group: pd.Series(record["scores"][group], names[group]) for group in names.dtype.names}
    ).loc[adata.var_names]


def compute_marker_table(adata, **options):
    scstab.tl.markers(adata, **options)
    return scstab.get.markers(adata)


@cache
def load_log_normalised(name):
    adata = read_dataset(name)
    with ignore_library_warnings():
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        sc.pp.highly_variable_genes(adata, n_top_genes=min(500, adata.n_vars))
        sc.pp.pca(adata, n_comps=15)
    add_leiden(add_neighbors(adata))
    scstab.tl.subsample(adata, n_runs=1, engine="fast", **NO_PROGRESS)
    scstab.tl.resolution(adata, resolutions=0.6, engine="fast", **NO_PROGRESS)
    return adata


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["pbmc3k", "paul15", "rnamix"])
def test_scores_equal_scanpy_on_real_data(name, method):
    adata = load_log_normalised(name)
    result, genes = open_result(adata, None), read_genes(adata, ExpressionSource(None, False))
    sort_genes(genes, 2)
    reference, runs = adata.obs["leiden"], scstab.get.partitions(adata)
    assert runs.shape[1] == 2
    # A gene's score does not depend on other genes, and scanpy takes seconds for all of them.
    compared_genes = slice(None, None, 1 + adata.n_vars // 3000)
    subset = anndata.AnnData(adata.X[:, compared_genes], var=adata.var.iloc[compared_genes])
    for run, labels in {"": reference, **runs}.items():
        partition = match_run(result, run) if run else match_reference(result.labels)
        (scores,) = compute_cluster_scores(genes, [partition], MarkerTest(method))
        expected = compute_scanpy_scores(subset, labels, method=method)
        for code, cluster in enumerate(result.labels.names):
            expected_scores = expected[find_match(reference, labels, cluster)]
            np.testing.assert_allclose(
                scores[code][compared_genes], expected_scores, rtol=2e-4, atol=2e-4
            )


@pytest.mark.parametrize("seed", range(20))
def test_scores_equal_scipy_with_ties_negative_values_and_missing_cells(seed):
    generator = np.random.default_rng(seed)
    values = generator.integers(-2, 4, (40, 12)) * (
        generator.random((40, 12)) < np.linspace(0, 1, 12)
    )
    codes = generator.permutation(np.arange(40) % 5 - 1)
    genes = sparse.csc_matrix(values.astype(float))
    sort_genes(genes, 1)
    inside, rest = values[codes == 2], values[(codes >= 0) & (codes != 2)]
    with ignore_library_warnings():
        ranks = stats.rankdata(np.vstack([inside, rest]), axis=0)
        plain = stats.ranksums(inside, rest).statistic
        expected = {
            MarkerTest("wilcoxon"): plain,
            MarkerTest("wilcoxon", True): plain
            / np.sqrt([stats.tiecorrect(column) for column in ranks.T]),
            MarkerTest("t-test"): stats.ttest_ind(inside, rest, equal_var=False).statistic,
        }
    for test, expected_scores in expected.items():
        (scores,) = compute_gene_scores(genes, [codes], [np.array([2, 0, 2])], test)
        np.testing.assert_allclose(scores[[0, 2]], [np.nan_to_num(expected_scores)] * 2, atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_table_equals_loop_over_scanpy(cells, method):
    table = compute_marker_table(cells, method=method, n_genes=6, within=8)
    reference, runs = cells.obs["leiden"], scstab.get.partitions(cells, controls=True)
    perturbed_runs = list(scstab.get.partitions(cells))
    scores = {
        run: compute_scanpy_scores(cells, labels, method=method) for run, labels in runs.items()
    }
    for cluster, top in compute_scanpy_scores(cells, reference, method=method).items():
        top, rows = top[top > 0].nlargest(6), table.loc[cluster]
        assert list(rows.index) == list(top.index)
        assert list(rows["rank"]) == list(range(1, len(top) + 1))
        match_scores = pd.DataFrame(
            {run: scores[run][find_match(reference, runs[run], cluster)] for run in runs}
        )
        ranks = match_scores.rank(ascending=False, method="min").loc[top.index]
        kept = (ranks <= 8) & (match_scores.loc[top.index] > 0)
        assert list(rows["n_kept"]) == list(kept[perturbed_runs].sum(axis=1))
        assert list(rows["control_kept"]) == list(kept.drop(columns=perturbed_runs).mean(axis=1))
        assert list(rows["rank_median"]) == list(ranks[perturbed_runs].median(axis=1))
        assert list(rows["rank_worst"]) == list(ranks[perturbed_runs].max(axis=1))
        assert list(rows["worst_run"]) == list(ranks[perturbed_runs].idxmax(axis=1))


def test_planted_marker_is_always_kept_but_boundary_marker_is_not(cells):
    table = compute_marker_table(cells, n_genes=8, within=10)
    row = table.loc[find_cluster(cells, "enriched"), "planted"]
    assert list(row[["rank", "n_runs", "n_kept", "n_not_recovered", "control_kept"]]) == [
        1,
        10,
        10,
        0,
        1,
    ]
    bands = table.loc[find_cluster(cells, "continuum")].filter(like="band", axis=0)
    assert bands["n_kept"].min() < 10


def test_groupings_sum_to_pooled_table(cells):
    table = compute_marker_table(cells)
    counts = ["n_runs", "n_absent", "n_not_recovered", "n_kept"]
    parts = scstab.get.markers(cells, by="perturbation")
    assert parts.groupby(["cluster", "gene"], sort=False)[counts].sum().equals(table[counts])
    runs = scstab.get.markers(cells, by="run").query("perturbation in ['subsample', 'resolution']")
    assert list(runs.groupby(["cluster", "gene"], sort=False)["kept"].sum()) == list(
        table["n_kept"]
    )
    clusters = scstab.get.clusters(cells, by="cluster")
    failure_counts = (clusters["n_runs"] - clusters["n_recovered"]).to_dict()
    assert table["n_not_recovered"].groupby("cluster").first().to_dict() == failure_counts


def test_cluster_with_under_two_cells_counts_as_absent(cells):
    enriched = find_cluster(cells, "enriched")
    add_remnant_runs(cells, enriched)
    scstab.tl.markers(cells)
    row = scstab.get.markers(cells, by="perturbation").loc[enriched, "planted", "remnant"]
    assert list(row[["n_runs", "n_absent", "n_kept", "rank_worst"]]) == [1, 2, 1, 1]
    assert np.isnan(row["control_kept"])


@pytest.mark.parametrize("annotation", [None, "kind"])
def test_absorbed_cluster_is_tested_and_counts_as_not_recovered(cells, annotation):
    enriched, other = find_cluster(cells, "enriched"), find_cluster(cells, "other")
    joined = cells.obs["leiden"].where(cells.obs["leiden"] != other, enriched)
    scstab.tl.compare(cells, "leiden", partitions=joined.rename("joined"), name="joined")
    scstab.tl.markers(cells, annotation=annotation)
    rows = scstab.get.markers(cells, by="perturbation").xs("joined", level="perturbation")
    row = rows.loc["other" if annotation else other].iloc[0]
    assert list(row[["n_runs", "n_absent", "n_not_recovered"]]) == [1, 0, 1]


def test_annotation_label_without_a_cluster_has_its_true_markers(cells):
    is_rare = (cells.obs["kind"] == "other") & (cells.obs["donor"] == "0")
    cells.obs["subtype"] = cells.obs["kind"].mask(is_rare, "rare").astype("category")
    rows = compute_marker_table(cells, annotation="subtype").loc["rare"]
    expected = compute_scanpy_scores(cells, cells.obs["subtype"], method="wilcoxon")["rare"]
    np.testing.assert_allclose(rows["score"], expected.nlargest(10), rtol=1e-5)
    assert set(rows["n_not_recovered"]) == {10}


def test_methods_name_the_cells_that_a_subcluster_is_compared_with(cells, log):
    scstab.tl.markers(cells)
    assert "against all other cells)" in scstab.get.methods(cells)
    cells.obs["partial"] = cells.obs["leiden"].where(cells.obs["kind"] != "other")
    scstab.tl.markers(cells, annotation="partial")
    assert "against the other labelled cells)" in scstab.get.methods(cells)

    restriction = ("leiden", [parent := find_cluster(cells, "continuum")])
    add_leiden(cells, resolution=0.3, restrict_to=restriction)
    sc.tl.rank_genes_groups(cells, "leiden_R", method="wilcoxon")
    scstab.tl.set_reference(cells, "leiden_R", restrict_to=restriction)
    scstab.tl.seed(cells, "leiden_R", n_runs=2, progress=False)
    scstab.tl.markers(cells, "leiden_R")
    expected = f"against the other cells in the parent cluster {parent} of 'leiden')"
    assert expected in scstab.get.methods(cells, "leiden_R")
    assert "so their ranks differ" in log.text


def test_marker_sentence_has_the_counts_of_the_table(cells):
    add_remnant_runs(cells, find_cluster(cells, "enriched"))
    table = compute_marker_table(cells, n_genes=8, within=10)
    is_always_kept = table["n_kept"] == table["n_runs"]
    (sentence,) = open_analysis(cells, None, Markers)[1].format_findings("<{}>".format)
    assert re.findall(r"\d+", sentence)[:3] == [str(len(table)), str(is_always_kept.sum()), "10"]
    by_cluster = is_always_kept.groupby("cluster", sort=False)
    worst = by_cluster.mean().idxmin()
    assert f"<{worst}> ({by_cluster.sum()[worst]}/{by_cluster.size()[worst]})" in sentence
    assert len(sentence.split()) < 45


def test_annotation_is_tested_in_place_of_clusters(cells):
    table = compute_marker_table(cells, annotation="kind")
    expected = compute_scanpy_scores(
        cells, cells.obs["kind"].astype("category"), method="wilcoxon"
    )["continuum"]
    np.testing.assert_allclose(table.loc["continuum", "score"], expected.nlargest(10), rtol=1e-5)
    assert not table["n_not_recovered"].any()
    cells.obs["kind"] = cells.obs["kind"].str.upper()
    assert scstab.get.markers(cells).loc["ENRICHED"].index[0] == "planted"


@pytest.mark.parametrize(
    "form", ["dense", "csc", "float64", "raw", "layer", "backed", "backed dense"]
)
def test_table_is_independent_of_matrix_storage(cells, form, tmp_path):
    expected, options = compute_marker_table(cells.copy(), n_jobs=1), {}
    original = cells.X.copy()
    if "dense" in form:
        cells.X = cells.X.toarray()
    elif form in ("csc", "float64"):
        cells.X = cells.X.tocsc() if form == "csc" else cells.X.astype(float)
    elif form == "raw":
        cells.raw = cells
        cells = cells[:, :3].copy()
    elif form == "layer":
        cells.layers["log"], cells.X, options = cells.X, None, {"layer": "log"}
    if "backed" in form:
        write_and_read(cells, tmp_path / "cells.h5ad")
        cells = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    pd.testing.assert_frame_equal(compute_marker_table(cells, **options), expected)
    if form == "csc":
        np.testing.assert_array_equal(cells.X.indices, original.tocsc().indices)


def test_sparse_matrix_is_never_densified(cells):
    wide = sparse.hstack([cells.X, sparse.csr_matrix((cells.n_obs, 50_000))], "csr", np.float32)
    adata = anndata.AnnData(wide, cells.obs[["leiden", "kind"]])
    scstab.tl.compare(adata, "leiden", partitions="kind")
    scstab.tl.markers(adata)
    tracemalloc.start()
    scstab.tl.markers(adata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < np.prod(wide.shape) * 4 / 5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "wilcoxon", "tie_correct": True},
        {"method": "wilcoxon", "n_genes": 4, "groups": ["0", "1"]},
        {"method": "wilcoxon", "mask": np.arange(GENE_COUNT) % 2 == 1},
        {"use": A.layers["squared"]},
        {"method": "t-test_overestim_var", "key_added": "custom"},
    ],
)
def test_recorded_test_sets_the_defaults(cells, options):
    cells.layers["squared"] = cells.X.power(2)
    cells.obs["twin"] = cells.obs["leiden"]
    record = rank_genes(cells, "twin", **options)
    table = compute_marker_table(cells, n_genes=3).loc["0"]
    assert list(table.index) == list(record["names"]["0"][: len(table)])
    np.testing.assert_allclose(table["score"], record["scores"]["0"][: len(table)], rtol=1e-4)


@pytest.mark.parametrize("key", ["rank_genes_groups", "custom"])
@pytest.mark.parametrize("has_mask_column", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_masked_and_truncated_record_is_followed(cells, method, has_mask_column, key):
    mask = np.arange(GENE_COUNT) % 2 == 1
    if has_mask_column:
        cells.var["unrelated"], cells.var["selected"] = ~mask, mask
    record = rank_genes(cells, method=method, mask=mask, n_genes=5, key_added=key)
    table = compute_marker_table(cells, n_genes=5)
    assert table.attrs["method"] == method
    assert (table.attrs["n_vars"] == mask.sum()) == has_mask_column
    for cluster in cells.obs["leiden"].cat.categories:
        expected = record["names"][cluster][record["scores"][cluster] > 0]
        assert list(table.loc[cluster].index) == list(expected)


def test_arguments_select_among_several_records(cells):
    rank_genes(cells, reference="1", method="t-test")
    rank_genes(cells, method="t-test_overestim_var", key_added="first")
    rank_genes(cells, method="wilcoxon", tie_correct=True, key_added="second")
    assert compute_marker_table(cells).attrs["method"] == "t-test_overestim_var"
    assert compute_marker_table(cells, method="wilcoxon").attrs["tie_correct"]


@pytest.mark.parametrize("change", ["renamed genes", "filtered table", "saved file"])
def test_record_is_recognised_after_harmless_change(cells, change, tmp_path):
    record = rank_genes(cells, method="wilcoxon", tie_correct=True, n_genes=12, key_added="custom")
    if change == "renamed genes":
        cells.var_names = cells.var_names.str.upper()
    elif change == "filtered table":
        record["names"]["0"][1:4] = np.nan
    else:
        cells = write_and_read(cells, tmp_path / "cells.h5ad")
    attrs = compute_marker_table(cells).attrs
    assert (attrs["tie_correct"], attrs["n_vars"]) == (True, GENE_COUNT)


def test_missing_result_error_names_both_tools(cells):
    unscored = scstab.tl.clear(cells, everything=True, copy=True)
    with assert_rejected(unscored, "scstab.tl.stability.*scstab.tl.markers"):
        scstab.get.markers(unscored)


def test_unrelated_record_is_ignored_and_stale_record_warns(cells):
    rank_genes(cells, "donor", method="t-test")
    assert compute_marker_table(cells).attrs["method"] == "wilcoxon"
    rank_genes(cells, method="t-test")
    cells.X = cells.X.power(2)
    with pytest.warns(UserWarning, match="do not reproduce its scores"):
        scstab.tl.markers(cells)


@pytest.mark.parametrize(
    "options", [{"method": "logreg"}, {"reference": "1"}, {"rankby_abs": True}]
)
def test_recorded_settings_that_cannot_be_repeated_are_rejected(cells, options):
    rank_genes(cells, **options)
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.*cannot repeat.*pass method="):
        scstab.tl.markers(cells)
    assert len(compute_marker_table(cells, method="t-test"))


def test_bad_input_is_rejected(cells, scored):
    with assert_rejected(scored, "needs expression.*log-normalised"):
        scstab.tl.markers(scored)
    with assert_rejected(cells, "no markers. Run scstab.tl.markers"):
        scstab.get.markers(cells)
    cells.layers["counts"], cells.layers["holes"] = cells.X.ceil(), cells.X * np.nan
    for options, cause in [
        ({"layer": "counts"}, "raw counts.*pass .*use_raw=False"),
        ({"layer": "holes"}, "NaN or infinity"),
        ({"layer": "spliced"}, r"no layers\['spliced'\]"),
        ({"use_raw": True}, r"no \.raw"),
        ({"layer": "counts", "use_raw": True}, "not both"),
        ({"method": "logreg"}, "'wilcoxon', 't-test'"),
        ({"n_genes": 10, "within": 5}, "10 or more"),
        ({"gene_symbols": "symbol"}, "not a column of .var"),
    ]:
        with assert_rejected(cells, cause):
            scstab.tl.markers(cells, **options)
    cells.X = cells.layers.pop("counts")
    del cells.layers["holes"]
    with assert_rejected(cells, "raw counts.*normalize_total"):
        scstab.tl.markers(cells)


def test_default_cutoffs_scale_with_gene_count(cells):
    for n_vars, expected in [(80, (10, 20)), (30, (3, 6)), (3, (1, 1))]:
        attrs = compute_marker_table(cells[:, :n_vars].copy()).attrs
        assert (attrs["n_genes"], attrs["within"]) == expected


@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
def test_markers_survive_odd_names_saving_and_renaming(cells, suffix, tmp_path):
    cells.var_names = ["a/b $x^$", "twin", "twin", "=1+1", "遺伝子", *cells.var_names[5:]]
    cells.obs["leiden"] = cells.obs["leiden"].cat.rename_categories(lambda name: f"<b>/{name}")
    with ignore_library_warnings():
        before = compute_marker_table(cells)
    assert before.index.is_unique
    loaded = write_and_read(cells, tmp_path / f"cells{suffix}")
    pd.testing.assert_frame_equal(scstab.get.markers(loaded), before)
    names = list(loaded.obs["leiden"].cat.categories)
    swapped = dict(zip(names, names[::-1], strict=True))
    loaded.obs["leiden"] = loaded.obs["leiden"].cat.rename_categories(swapped)
    pd.testing.assert_frame_equal(scstab.get.markers(loaded), before.rename(swapped, level=0))
    with ignore_library_warnings():
        scstab.tl.seed(loaded, n_runs=1, **NO_PROGRESS)
        reloaded = scstab.get.markers(write_and_read(loaded, tmp_path / "again.h5ad"))
    assert list(reloaded.index) == list(before.rename(swapped, level=0).index)


def test_gene_symbols_rename_genes_uniquely(cells):
    cells.var["symbol"] = ["SHARED", "SHARED", None, *cells.var_names[3:].str.upper()]
    enriched = find_cluster(cells, "enriched")
    assert compute_marker_table(cells).loc[enriched].index[0] == "planted"
    named = scstab.get.markers(cells, gene_symbols="symbol")
    assert named.loc[enriched].index[0] == "SHARED (planted)"
    assert {"band1", "BAND2"} <= set(named.index.get_level_values("gene"))
    assert compute_marker_table(cells, gene_symbols="symbol").equals(named)


def test_markers_become_stale_when_runs_change(cells):
    before = compute_marker_table(cells)
    scstab.tl.subsample(cells, n_runs=2, engine="fast", **NO_PROGRESS)
    with pytest.warns(UserWarning, match="stale.*scstab.tl.markers again"):
        after = scstab.get.markers(cells)
    assert after.drop(columns="stale").equals(before)
    with pytest.warns(UserWarning, match="stale"):
        assert "stale" in words(scstab.pl.markers(cells, clusters="0", show=False))
    assert set(compute_marker_table(cells)["n_runs"]) == {4}


def test_copy_leaves_input_unchanged_and_subset_warns(cells):
    copied = scstab.tl.markers(cells, copy=True)
    assert "markers" not in cells.uns[KEY]
    subset = copied[copied.obs["kind"] != "other"].copy()
    with pytest.warns(UserWarning, match="original cells"):
        assert scstab.get.markers(subset)["n_kept"].equals(scstab.get.markers(copied)["n_kept"])
    with pytest.warns(UserWarning, match="original cells"):
        assert find_cluster(cells, "other") not in compute_marker_table(subset).index


def test_plot_of_many_clusters_with_long_names_is_legible(cells):
    cells.obs["many"] = [
        f"a $long^$ name for the cells of group {n % 30}" for n in range(cells.n_obs)
    ]
    cells.var_names = "ENSG0000000000000_" + cells.var_names
    scstab.tl.compare(cells, "many", partitions="leiden")
    scstab.tl.markers(cells, "many")
    drawn = scstab.pl.markers(cells, "many", n_genes=2, show=False)
    assert_legible(drawn)
    assert "24 of 30 clusters" in words(drawn)


@pytest.mark.parametrize("method", METHODS)
def test_scaled_expression_is_read_as_sparse_and_gives_scanpys_scores(cells, method):
    values = sparse.csr_matrix(cells.X).toarray()
    values[np.random.default_rng(0).random(values.shape) < 0.6] = 0
    cells.X = stats.zscore(values)
    assert read_genes(cells, ExpressionSource(None, False)).nnz == np.count_nonzero(values)
    table = compute_marker_table(cells, method=method)
    expected = compute_scanpy_scores(cells, cells.obs["leiden"], method=method)
    scores = [expected.loc[gene, cluster] for cluster, gene in table.index]
    np.testing.assert_allclose(table["score"], scores, rtol=1e-3)
