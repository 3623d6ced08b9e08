"""Unusual but valid AnnData objects. Unusual recipes are tested in tests/reference."""

import tracemalloc
from functools import partial

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from natsort import natsorted
from support import (
    KEY,
    NO_PROGRESS,
    TOOLS,
    add_leiden,
    add_neighbors,
    draw_all_plots,
    get_params,
    get_partition,
    ignore_library_warnings,
    make_adata,
    make_cells,
    make_gaussian_groups,
    read_all_tables,
    run_tool,
    to_plain_values,
    write_and_read,
)

import scstab
from scstab import get
from scstab._core.labels import encode_labels

RELABELLED = {
    "integers": lambda labels: labels.astype(int) * 10 - 1,
    "strings": lambda labels: labels.astype(str).astype(object),
    "floats": lambda labels: labels.astype(float),
    "renamed": lambda labels: labels.cat.rename_categories(lambda name: f"type {9 - int(name)}"),
    "reordered": lambda labels: labels.cat.reorder_categories(
        labels.cat.categories[::-1], ordered=True
    ),
    "unused": lambda labels: labels.cat.set_categories(["none", *labels.cat.categories]),
}


def read_scores(adata):
    return (
        to_plain_values(adata.obsm[KEY]),
        to_plain_values(adata.obsm[f"{KEY}_ecs"]),
        to_plain_values(adata.uns[KEY]["runs"]),
    )


@pytest.mark.parametrize("kind", RELABELLED)
def test_scores_ignore_label_dtype_and_names(adata, scored, kind):
    adata.obs["leiden"] = RELABELLED[kind](adata.obs["leiden"])
    run_tool("stability", adata)
    assert read_scores(adata) == read_scores(scored)
    for cells in (adata, scored):
        scstab.tl.compare(cells, partitions="truth")
        run_tool("leave_out", cells)
    assert sorted(get.clusters(adata)["jaccard_min"]) == sorted(get.clusters(scored)["jaccard_min"])
    assert len(scstab.pl.embedding(adata, run="n_pcs_5", show=False)) == 2


@pytest.mark.parametrize("names", [["10", "2", "02", "0", "100"], ["10", "2", "-1", "2,1", "b"]])
def test_labels_without_categories_are_in_natural_order(names):
    assert encode_labels(np.array(names)).order == natsorted(names)


def test_boolean_labels_are_replayed():
    adata = make_cells(sizes=(100, 100), distance=8, resolution=0.2)
    adata.obs["leiden"] = adata.obs["leiden"] == "0"
    run_tool("stability", adata)
    assert get_params(adata)["reproduced"] == "exactly"
    assert set(get.clusters(adata).index.get_level_values("cluster")) == {"True", "False"}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("missing", [np.nan, None, pd.NA], ids=str)
def test_missing_labels_score_nan(adata, missing, tool):
    fully_labelled, unlabelled = run_tool(tool, adata, copy=True), np.arange(400) % 9 == 0
    adata.obs["leiden"] = adata.obs["leiden"].astype(object).mask(unlabelled, missing)
    run_tool(tool, adata)
    assert get_params(adata)["reproduced"] == "exactly"
    assert list(adata.obs[KEY].isna()) == list(unlabelled)
    run = get.runs(adata).index[0]
    assert get_partition(adata, run).equals(get_partition(fully_labelled, run))
    assert len(get.pairs(adata)) == fully_labelled.obs["leiden"].nunique()


def test_special_characters_are_saved_and_drawn_literally(adata, tmp_path):
    names = ["a/b", "a_b", "A/B", "$x^$ & $y_$", "<b>", "=1 + β", ".."]
    adata.obs["leiden"] = adata.obs["leiden"].cat.rename_categories(lambda name: names[int(name)])
    adata.obs["the donor"] = np.array(names)[np.arange(400) % 7]
    run_tool("leave_out", adata, groupby="the donor")
    scstab.tl.compare(
        adata,
        partitions=pd.DataFrame(dict.fromkeys(names, adata.obs["the donor"])),
        name="$a^$ b",
    )
    for suffix in (".h5ad", ".zarr"):
        reloaded = write_and_read(adata.copy(), tmp_path / f"cells{suffix}")
        assert to_plain_values(reloaded) == to_plain_values(adata), suffix
        assert list(get.runs(reloaded)["value"][:14].sort_values()) == sorted(names * 2)
        assert len({run.casefold() for run in get.runs(reloaded).index}) == 34
    dollar_texts = [
        text for text in draw_all_plots(reloaded) if "$" in text.get_text() and text.get_visible()
    ]
    assert dollar_texts
    assert not any(text.get_parse_math() for text in dollar_texts)


def test_duplicate_obs_names_are_matched_by_position(adata, scored):
    with ignore_library_warnings():
        adata.obs_names = ["same"] * 400
    run_tool("stability", adata)
    np.testing.assert_array_equal(adata.obsm[KEY], scored.obsm[KEY])
    run_tool("leave_out", adata, embed=lambda cells: cells.obsm["X_pca"])
    scstab.tl.compare(adata, partitions="truth")
    scstab.tl.snc(adata, local=True)
    scstab.tl.resolution_sweep(adata, resolutions=[1], **NO_PROGRESS)
    assert len(read_all_tables(adata)["cells"]) == 400
    assert draw_all_plots(adata)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_identical_cells_get_valid_scores(metric):
    coordinates = make_gaussian_groups([150, 150], 6)[0]
    coordinates = np.vstack(
        [coordinates, np.repeat(coordinates[:1], 300, axis=0), np.zeros((50, 10))]
    )
    adata = add_leiden(
        add_neighbors(
            make_adata(coordinates, donor=np.arange(650) % 3), use=A.obsm["X_pca"], metric=metric
        )
    )
    run_tool("stability", adata)
    run_tool("leave_out", adata)
    scstab.tl.snc(adata, basis="pca")
    scstab.tl.resolution_sweep(adata, resolutions=[0.5], **NO_PROGRESS)
    assert len(get.summary(adata)) == 5
    assert adata.obs[KEY].between(0, 1).all()
    assert 0 <= adata.uns["snc_pca"]["steadiness"] <= 1


@pytest.mark.parametrize(("resolution", "n_clusters"), [(0.001, 1), (10_000, 400)])
def test_one_cluster_or_all_singletons_score_one(resolution, n_clusters, tmp_path):
    adata = make_cells(resolution=resolution)
    assert adata.obs["leiden"].nunique() == n_clusters
    run_tool("stability", adata)
    tables = read_all_tables(adata)
    assert set(tables["summary"]["ari_min"]) == set(adata.obs[KEY]) == {1}
    assert tables["disagreement"]["share_of_cells"].isna().all()
    scstab.report(adata, tmp_path / "report.html")


def test_cluster_absent_from_subsample_scores_nan():
    adata = add_leiden(
        add_neighbors(
            make_adata(make_gaussian_groups([200, 200, 5], 40)[0]),
            use=A.obsm["X_pca"],
            n_neighbors=5,
        ),
        resolution=0.1,
    )
    rare_cluster = adata.obs["leiden"].iloc[-1]
    scstab.tl.subsample(adata, fraction=0.2, n_runs=15, **NO_PROGRESS)
    rows = adata.uns[KEY]["clusters"].query("cluster == @rare_cluster")
    absent = rows[rows["size"] == 0]
    assert len(absent)
    assert absent["jaccard"].isna().all()
    assert list(get.clusters(adata).loc[(rare_cluster, "subsample"), ["n_absent", "size"]]) == [
        len(absent),
        5,
    ]
    assert get.clusters(adata).loc[(rare_cluster, "subsample"), "jaccard_min"] > 0


def test_small_dataset_skips_unsupported_runs():
    adata = make_cells(sizes=(15, 15), distance=6)
    run_tool("stability", adata)
    assert list(get.runs(adata).filter(like="n_neighbors", axis=0).index) == ["n_neighbors_10"]
    assert "as there are 30 cells" in get_params(adata)["skipped"]["n_neighbors"]
    assert draw_all_plots(adata)
    smaller = make_cells(sizes=(8, 8), distance=6)
    with pytest.warns(UserWarning, match="Skipped subsample: A run would have 13 cells"):
        run_tool("stability", smaller)
    assert "subsample" in get_params(smaller)["skipped"]


def test_memory_is_linear_for_120_000_singletons():
    n = 120_000
    adata = make_adata(np.zeros((n, 1)), leiden=np.arange(n), paired=np.arange(n) // 2, one=0)
    tracemalloc.start()
    scstab.tl.compare(adata, partitions=["paired", "one"])
    table, between = get.clusters(adata), get.between_runs(adata, score="rand")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000 * n
    assert list(get.runs(adata)["rand"]) == pytest.approx([1 - 1 / (n - 1), 0])
    assert between.iloc[0, 1] == pytest.approx(1 / (n - 1))
    assert set(table["jaccard_max"]) == {0.5}
    with pytest.raises(ValueError, match="limited to"):
        get.pairs(adata)


EVERY_TOOL = [
    lambda adata: run_tool("stability", adata),
    lambda adata: run_tool("leave_out", adata),
    lambda adata: scstab.tl.set_reference(adata),
    lambda adata: scstab.tl.compare(adata, partitions="truth"),
    lambda adata: scstab.tl.snc(adata, local=True),
    lambda adata: scstab.tl.resolution_sweep(adata, resolutions=[1], null=False, **NO_PROGRESS),
]


@pytest.mark.parametrize("tool", [*EVERY_TOOL, scstab.tl.clear])
def test_scoring_view_leaves_parent_unchanged(scored, tool):
    before, view, expected = to_plain_values(scored), scored[:], scored.copy()
    tool(view), tool(expected)
    assert to_plain_values(view) == to_plain_values(expected)
    assert to_plain_values(scored) == before


@pytest.mark.parametrize("tool", EVERY_TOOL)
def test_array_dtype_order_and_writability_do_not_affect_result(adata, tool):
    expected = adata.copy()
    tool(expected)
    for name in ("X_pca", "X_umap"):
        adata.obsm[name] = np.asfortranarray(adata.obsm[name], np.float64)
    graph = adata.obsp["connectivities"] = adata.obsp["connectivities"].astype(np.float64)
    for array in (*adata.obsm.values(), graph.data, graph.indices, graph.indptr):
        array.flags.writeable = False
    tool(adata)
    assert to_plain_values(adata) == to_plain_values(expected)


@pytest.mark.parametrize("how", ["backed", "lazy h5ad", "lazy zarr"])
def test_backed_object_loads_x_only_where_expression_is_needed(counts, tmp_path, monkeypatch, how):
    counts.obs["truth"] = counts.obs["population"]
    path = tmp_path / ("cells.zarr" if "zarr" in how else "cells.h5ad")
    run_tool("seed", counts, name="earlier")
    write_and_read(counts, path)
    with ignore_library_warnings():
        adata = (
            anndata.read_h5ad(path, "r")
            if how == "backed"
            else anndata.experimental.read_lazy(path)
        )
    matrix_reads, matrix = [], adata.X
    if how == "backed":
        for method in ("__getitem__", "to_memory"):
            monkeypatch.setattr(type(adata.X), method, lambda *_: matrix_reads.append(True))
    else:
        adata.X = adata.X.map_blocks(matrix_reads.append, meta=adata.X._meta)
    assert to_plain_values(get.summary(adata)) == to_plain_values(get.summary(counts))
    refitting_tools = [
        lambda cells, tool=tool: run_tool(tool, cells, embed="fixed")
        for tool in ("subsample", "leave_out")
    ]
    sweep = partial(scstab.tl.resolution_sweep, resolutions=[1], null=False, **NO_PROGRESS)
    for tool in [*refitting_tools, partial(sweep, embed="fixed"), *EVERY_TOOL[2:-1]]:
        tool(adata), tool(counts)
    assert not matrix_reads
    assert read_scores(adata) == read_scores(counts)
    monkeypatch.undo()
    if how != "backed":
        adata.X = matrix
    scstab.report(adata, tmp_path / "report.html")  # its split test reads a sample of the cells
    run_tool("subsample", adata), run_tool("subsample", counts)
    assert "control_refit" in set(get.runs(adata)["perturbation"])
    assert read_scores(adata) == read_scores(counts)
    scstab.tl.thin_counts(adata, layer="counts", n_runs=1, **NO_PROGRESS)
    assert get.summary(adata).loc["thin_counts", "ari_min"] > 0.9
    if how == "backed":
        with pytest.raises(ValueError, match="copy=True cannot copy a backed"):
            run_tool("seed", adata, copy=True)
        adata.file.close()


@pytest.mark.parametrize("gene_count", [0, 5])
def test_backed_file_without_x_is_scored(adata, tmp_path, gene_count):
    slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "obsp", "uns")}
    var = pd.DataFrame(index=[f"gene{index}" for index in range(gene_count)])
    anndata.AnnData(obs=adata.obs, var=var, **slots).write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", "r")
    run_tool("subsample", backed), run_tool("subsample", adata)
    assert read_scores(backed) == read_scores(adata)
    backed.file.close()


@pytest.mark.parametrize(
    "cells", [slice(None, None, -1), slice(0, 250)], ids=["reordered", "subset"]
)
def test_subset_or_reordered_cells_warn_and_keep_values(scored, cells):
    changed = scored[cells].copy()
    assert to_plain_values(get.cells(changed)) == to_plain_values(get.cells(scored).iloc[cells])
    for reader in (get.summary, get.clusters, get.runs):
        with pytest.warns(UserWarning, match="describes the original cells, 400"):
            assert to_plain_values(
                reader(changed).select_dtypes(float).sum().round(9)
            ) == to_plain_values(reader(scored).select_dtypes(float).sum().round(9))
    with pytest.warns(UserWarning, match="describes the original cells"):
        assert draw_all_plots(changed)


def test_tool_restarts_result_after_cluster_is_dropped(scored, log):
    subset = scored[scored.obs["leiden"] != "1"].copy()
    with pytest.warns(UserWarning, match="describes the original cells"):
        assert len(read_all_tables(subset)["clusters"]) == len(get.clusters(scored))
    scstab.tl.compare(subset, partitions="truth")
    assert list(subset.obsm[KEY]) == ["custom_truth"]
    assert "afresh, because the cells have changed" in log.text


def test_tool_restarts_result_after_reclustering(scored, log):
    add_leiden(scored, resolution=2.5)
    for reader in (get.summary, get.cells, get.methods):
        with pytest.warns(UserWarning, match="stale"):
            reader(scored)
    run_tool("seed", scored)
    assert list(get.summary(scored).index) == ["seed"]
    assert list(get.runs(scored).query("perturbation != 'control'").index) == ["seed_1", "seed_2"]
    assert not scored.obs.filter(like="subsample").shape[1]
    assert "afresh, because the reference has changed" in log.text


def test_renamed_clusters_keep_runs(scored):
    before = get.clusters(scored)
    scored.obs["leiden"] = scored.obs["leiden"].cat.rename_categories(lambda name: f"type {name}")
    for _ in range(2):
        after = get.clusters(scored)
        assert list(after["jaccard_min"]) == list(before["jaccard_min"])
        assert list(after["partner"]) == [name and f"type {name}" for name in before["partner"]]
        scstab.tl.resolution(scored, **NO_PROGRESS)


@pytest.mark.parametrize("name", ["chunks", "compute", "to_memory"])
def test_obs_column_named_like_lazy_array_method_is_plain_data(adata, scored, name):
    adata.obs[name] = np.arange(adata.n_obs) % 2
    adata.obsm["table"] = adata.obs[[name]].astype(str)
    run_tool("stability", adata)
    assert read_scores(adata) == read_scores(scored)
