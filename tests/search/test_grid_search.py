"""The grid search: its scores, its selection, the partition that it writes, and its plot."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from legibility import assert_legible
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    ignore_library_warnings,
    make_adata,
    make_gaussian_groups,
    run_tool,
    to_plain_values,
    write_and_read,
)

import scstab
from scstab import get, pl
from scstab._execute import fast
from scstab._runs.subsamples import draw_subsamples
from scstab._search import storage

KEY = "grid_search"
SMALL_GRID = {"n_pcs": [5, 10], "n_neighbors": [10, 20], "n_runs": 3}


def run_search(adata, **options):
    scstab.tl.grid_search(adata, **NO_PROGRESS, **options)
    return get.grid_search(adata, options.get("key_added"))


def read_row(adata, row):
    return scstab.tl.grid_search(adata, row=row, copy=True).obs[KEY]


@pytest.fixture
def unclustered(adata):
    return make_adata(adata.obsm["X_pca"], truth=adata.obs["truth"].values)


def test_scores_equal_a_scanpy_loop(adata):
    table = run_search(
        adata, n_pcs=[4, 8], n_neighbors=[8, 20], resolutions=1.5, n_runs=2, engine="scanpy"
    )
    masks = list(draw_subsamples(np.ones(adata.n_obs), 0.8, 2, 0))
    subsample_seed = int(np.random.default_rng(0).integers(2**31))

    def cluster_with_scanpy(cells, row, seed):
        cells = add_neighbors(
            cells.copy(), n_pcs=row.n_pcs, n_neighbors=row.n_neighbors, use=A.obsm["X_pca"]
        )
        return add_leiden(cells, resolution=row.resolution, random_state=seed).obs["leiden"]

    assert len(table) == 4
    for row in table.itertuples():
        labels = cluster_with_scanpy(adata, row, row.random_state)
        reruns = [cluster_with_scanpy(adata[mask], row, subsample_seed) for mask in masks]
        aris = [adjusted_rand_score(labels[rerun.index], rerun) for rerun in reruns]
        is_reproducible = np.ones(labels.nunique(), bool)
        for rerun in reruns:
            shared = pd.crosstab(labels[rerun.index], rerun).to_numpy()
            union = shared.sum(axis=1, keepdims=True) + shared.sum(axis=0) - shared
            is_reproducible &= (shared / union).max(axis=1) >= 0.75
        assert row.n_clusters == labels.nunique()
        assert row.subsample_ari == pytest.approx(np.mean(aris))
        assert row.share_reproducible == pytest.approx(is_reproducible[labels.cat.codes].mean())


def test_centrality_ami_and_selection_equal_brute_force(adata):
    adata.obs["type"] = adata.obs["truth"].mask(np.arange(adata.n_obs) % 5 == 0)
    table = run_search(
        adata, resolutions=[0.001, 0.5, 1.5, 2.5], batch="donor", annotation="type", **SMALL_GRID
    )
    partitions, is_typed = [read_row(adata, row) for row in table.index], adata.obs["type"].notna()
    for row in table.itertuples():
        labels = partitions[row.Index]
        similar_rows = table.index[(table["n_clusters"] - row.n_clusters).abs() <= 1].drop(
            row.Index
        )
        aris = pd.Series([adjusted_rand_score(labels, partitions[other]) for other in similar_rows])
        assert row.n_clusters == labels.nunique()
        assert row.centrality == pytest.approx(aris.mean(), nan_ok=True)
        assert row.batch_ami == pytest.approx(
            adjusted_mutual_info_score(adata.obs["donor"], labels)
        )
        expected_ami = adjusted_mutual_info_score(adata.obs["type"][is_typed], labels[is_typed])
        assert row.annotation_ami == pytest.approx(expected_ami)
    assert 1 in set(table["n_clusters"])
    for count, rows in table.groupby("n_clusters"):
        scores = rows["subsample_ari"] + rows["centrality"].fillna(0) - rows["batch_ami"]
        assert list(scores[rows["selected"]]) == ([scores.max()] if count > 1 else [])


def test_one_search_serves_every_k_resolution_and_subsample(adata, monkeypatch):
    searched_shapes, search_for_graph = [], fast.search_for_graph

    def record_search(coordinates, *arguments):
        searched_shapes.append(coordinates.shape)
        return search_for_graph(coordinates, *arguments)

    monkeypatch.setattr(fast, "search_for_graph", record_search)
    run_search(adata, resolutions=[0.5, 1], **SMALL_GRID)
    assert searched_shapes == [(400, 5), (400, 10)]


def test_default_grid_needs_no_clustering():
    table = run_search(make_adata(make_gaussian_groups([40, 40], 6, 60)[0]), n_runs=1)
    assert len(table) == 120
    assert sorted(set(table["n_pcs"])) == [10, 20, 30, 50]
    assert not table["present"].any()


def test_default_grid_includes_and_marks_the_current_setting(adata):
    add_leiden(add_neighbors(adata, use=A.obsm["X_pca"], n_pcs=7, n_neighbors=12), resolution=0.7)
    table = run_search(adata, n_runs=1)
    present = table.loc[table["present"], ["n_pcs", "n_neighbors", "resolution"]]
    assert present.to_numpy().tolist() == [[7, 12, 0.7]]
    count = adata.obs["leiden"].nunique()
    assert f"your setting gave {count} clusters in row {present.index[0]} " in table.attrs["answer"]
    assert KEY not in adata.obs
    axes = pl.grid_search(adata, show=False)
    assert_legible(axes)
    _, selected_line, present_line = axes.lines
    assert list(selected_line.get_ydata()) == list(table["subsample_ari"][table["selected"]])
    assert list(present_line.get_ydata()) == list(table["subsample_ari"][table["present"]])


def test_present_row_is_the_user_partition_until_that_is_replaced(adata):
    add_leiden(adata, resolution=3, random_state=7)
    table = run_search(adata, n_pcs=[5, 10], n_neighbors=15, resolutions=3, n_runs=2)
    assert list(table["present"]) == [False, True]
    assert list(read_row(adata, 1)) == list(adata.obs["leiden"])
    add_leiden(adata, resolution=3, random_state=8)
    assert not get.grid_search(adata)["present"].any()


@pytest.mark.parametrize(("n_pcs", "advice"), [(10, "Keep your PCs and k:"), (2, "Prefer row")])
def test_answer_advises_on_the_user_pcs(n_pcs, advice):
    coordinates = make_gaussian_groups([80] * 5, 8)[0]
    coordinates[:, :2] = np.random.default_rng(0).normal(size=(400, 2))  # no group differs in these
    coordinates[:, 2:7] += 8 * np.repeat(np.eye(5, dtype=np.float32), 80, axis=0)
    adata = add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"], n_pcs=n_pcs)
    add_leiden(adata, resolution=0.3)
    table = run_search(adata, n_pcs=[2, 10], n_neighbors=15, n_clusters=5, n_runs=4)
    assert set(table["n_pcs"][table["present"]]) == {n_pcs}
    assert table["n_pcs"][table["selected"]].item() == 10
    assert advice in table.attrs["answer"]


@pytest.mark.parametrize("failing", ["encode_saved_reference", "commit_result"])
def test_failed_search_leaves_no_coordinates(counts, failing, monkeypatch):
    def raise_error(*arguments, **options):
        raise ValueError("injected")

    monkeypatch.setattr(storage, failing, raise_error)
    with assert_rejected(counts, "injected"):
        run_search(counts, n_top_genes=80, n_clusters=4, n_pcs=3, n_neighbors=15, n_runs=1)


def test_row_accepts_only_the_options_of_the_stored_search(adata):
    run_search(adata, resolutions=1, random_state=4, **SMALL_GRID)
    changes = {"n_runs": 7, "fraction": 0.5, "min_jaccard": 0.5, "min_recovery": 0.5}
    changes |= {"engine": "scanpy", "random_state": 5, "n_clusters": 5, "metric": "cosine"}
    for name, value in changes.items():
        with assert_rejected(adata, f"omit '{name}'"):
            scstab.tl.grid_search(adata, row=0, **{name: value})
    scstab.tl.grid_search(adata, row=0, n_runs=3, random_state=4)
    assert adata.obs[KEY].nunique() == get.grid_search(adata)["n_clusters"][0]


def test_unordered_representation_keeps_all_columns():
    coordinates = make_gaussian_groups([40, 40], 6, 12)[0] * np.arange(1, 13)
    table = run_search(make_adata(coordinates, "X_scVI"), resolutions=1, n_runs=1)
    assert set(table["n_pcs"]) == {12}


@pytest.mark.parametrize("n_clusters", [3, 5, 12, 40])
def test_n_clusters_writes_the_selected_partition_with_that_count(unclustered, n_clusters):
    table = run_search(unclustered, n_clusters=n_clusters, **SMALL_GRID)
    assert unclustered.obs[KEY].nunique() == n_clusters
    assert set(table["n_clusters"]) == {n_clusters}
    assert list(table.index[table["selected"]]) == [table.attrs["row"]]
    assert_legible(pl.grid_search(unclustered, show=False))


def test_written_partition_has_a_recipe_and_equivalent_scanpy_calls(unclustered, tmp_path):
    table = run_search(unclustered, n_clusters=5, metric="cosine", **SMALL_GRID)
    adata, row = write_and_read(unclustered, tmp_path / "cells.h5ad"), table.loc[table.attrs["row"]]
    assert to_plain_values(get.grid_search(adata)) == to_plain_values(table)
    run_tool("stability", adata, snc=False)
    run_tool("resolution", adata, KEY, resolutions=[row["resolution"]], name="same")
    recipe = get.recipe(adata)["value"]
    assert recipe["metric"] == "cosine"
    for name in ("use_rep", "n_pcs", "n_neighbors", "resolution"):
        assert recipe[name] == row[name]
    assert get.runs(adata).filter(like="same", axis=0)["ari"].tolist() == [1]
    with ignore_library_warnings():
        exec(table.attrs["scanpy_calls"], {"adata": adata, "sc": sc})
    assert adata.uns["neighbors"]["params"]["n_neighbors"] == row["n_neighbors"]
    assert adjusted_rand_score(adata.obs[KEY], adata.obs["leiden"]) > 0.9


@pytest.mark.parametrize("resolutions", [None, [0.1, 0.3]])
def test_unreachable_n_clusters_lists_the_counts_reached(resolutions):
    adata = make_adata(make_gaussian_groups([60] * 4, 20)[0])
    with assert_rejected(adata, "n_clusters=2. The nearest numbers reached are 4"):
        run_search(adata, n_clusters=2, resolutions=resolutions, **SMALL_GRID)


def test_batch_ami_distinguishes_integrated_representation(unclustered):
    batches = np.arange(unclustered.n_obs) % 2
    unclustered.obs["batch"] = pd.Categorical(batches)
    unclustered.obsm["X_pca_harmony"] = unclustered.obsm["X_pca"].copy()
    unclustered.obsm["X_pca"] = unclustered.obsm["X_pca"] + 10 * batches[:, None]
    options = {"use_rep": ["X_pca", "X_pca_harmony"], "batch": "batch", "annotation": "truth"}
    table = run_search(unclustered, resolutions=0.5, **options, **SMALL_GRID)
    means = table.groupby("use_rep")[["batch_ami", "annotation_ami"]].mean()
    assert means.loc["X_pca_harmony", "batch_ami"] < 0.02 < 0.3 < means.loc["X_pca", "batch_ami"]
    assert means["annotation_ami"].idxmax() == "X_pca_harmony"
    table = run_search(unclustered, n_clusters=5, **options, **SMALL_GRID)
    assert table["use_rep"].nunique() == 2
    assert table.attrs["row_use_rep"] == "X_pca_harmony"
    axes = pl.grid_search(unclustered, show=False)
    assert_legible(axes)
    assert len(axes) == 3


def test_n_top_genes_stores_the_coordinates_that_scanpy_computes(counts):
    options = {"n_pcs": 3, "n_neighbors": 15, "resolutions": 0.5, "n_runs": 2}
    table = run_search(counts, n_top_genes=[40, 80], **options)
    assert list(table["n_top_genes"]) == [40, 80]
    for _ in range(2):
        scstab.tl.grid_search(counts, row=1)
    assert [name for name in counts.obsm if "genes" in name] == ["X_pca_80_genes"]
    expected = counts.copy()
    with ignore_library_warnings():
        sc.pp.highly_variable_genes(expected, n_top_genes=80)
        sc.pp.pca(expected, n_comps=3)
    for actual, column in zip(
        counts.obsm["X_pca_80_genes"].T[:3], expected.obsm["X_pca"].T, strict=True
    ):
        assert abs(np.corrcoef(actual, column)[0, 1]) > 0.999
    run_tool("subsample", counts, KEY)
    assert get.recipe(counts).loc["use_rep", "value"] == "X_pca_80_genes"


@pytest.mark.parametrize("action", ["create", "edit", "score"])
def test_user_owned_column_is_never_overwritten(adata, action):
    if action == "create":
        adata.obs[KEY] = adata.obs["truth"]
    else:
        run_search(adata, n_clusters=5, **SMALL_GRID)
    if action == "edit":
        adata.obs[KEY] = adata.obs[KEY].cat.rename_categories({"0": "T cells"})
    elif action == "score":
        run_tool("seed", adata, KEY)
    before = adata.obs[KEY].copy()
    with pytest.warns(UserWarning, match="grid_search_2"):
        table = run_search(adata, n_clusters=7, **SMALL_GRID)
    assert adata.obs[table.attrs["column"]].nunique() == 7
    scstab.tl.clear(adata, KEY)
    assert list(adata.obs.filter(regex=r"^grid_search(_2)?$")) == [KEY]
    assert adata.obs[KEY].equals(before)


def test_clear_removes_everything_that_the_search_wrote(adata):
    before = to_plain_values(adata)
    run_search(adata, n_clusters=5, **SMALL_GRID)
    scstab.tl.grid_search(adata, row=0)
    scstab.tl.clear(adata, everything=True)
    assert to_plain_values(adata) == before


def test_search_runs_again_after_concatenation(adata):
    run_search(adata, n_clusters=5, **SMALL_GRID)
    joined = anndata.concat([adata[:200], adata[200:]])
    with pytest.warns(UserWarning, match="grid_search_2"):
        run_search(joined, n_clusters=6, **SMALL_GRID)
    assert joined.obs[[KEY, f"{KEY}_2"]].nunique().tolist() == [5, 6]


def test_row_is_refused_if_missing_or_stale(adata):
    with assert_rejected(adata, "Run scstab.tl.grid_search first"):
        scstab.tl.grid_search(adata, row=0)
    run_search(adata, resolutions=1, **SMALL_GRID)
    with assert_rejected(adata, "between 0 and 3"):
        scstab.tl.grid_search(adata, row=4)
    adata.obsm["X_pca"] = adata.obsm["X_pca"][::-1].copy()
    with assert_rejected(adata, "stale"):
        scstab.tl.grid_search(adata, row=0)
    with pytest.warns(UserWarning, match="X_pca"):
        assert "stale" in get.grid_search(adata).columns


def test_results_do_not_depend_on_n_jobs(adata):
    options = {"n_clusters": 6, "copy": True, **SMALL_GRID, **NO_PROGRESS}
    first, second = (scstab.tl.grid_search(adata, n_jobs=count, **options) for count in (1, 2))
    assert to_plain_values(first) == to_plain_values(second)
    assert KEY not in adata.uns


@pytest.mark.parametrize("options", [{"resolutions": [0.5, 1, 2]}, {"n_clusters": 9}])
def test_progress_bar_reaches_its_total(adata, options, capsys):
    scstab.tl.grid_search(adata, **options, **SMALL_GRID)
    assert "36/36" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({name: []}, f"{name} is empty")
            for name in ("use_rep", "n_pcs", "n_neighbors", "resolutions", "n_top_genes")
        ),
        ({"n_pcs": [5, 11]}, "between 1 and 10"),
        ({"use_rep": ["X_pca", "X_absent"]}, "no representation 'X_absent'"),
        ({"n_neighbors": [10, 321]}, "at most 320"),
        ({"n_neighbors": range(2, 100)}, "3,920 settings, and the limit is 1,000"),
        ({"n_runs": 5000}, "limit .* 1,000"),
        ({"n_clusters": 1}, "2 or more"),
        ({"n_clusters": 401}, "at most 400"),
        ({"n_top_genes": 100}, "no expression values"),
        ({"n_top_genes": 5}, "must exceed the largest n_pcs, 10"),
        ({"batch": "absent"}, "batch='absent' is not a column"),
        ({"key_added": "leiden"}, "key_added="),
        ({"row": 0, "engine": "nonsense"}, "engine must be one of"),
        ({"row": 0, "n_runs": -5}, "n_runs must be a whole number"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_search(adata, options, message, monkeypatch):
    monkeypatch.delattr(fast, "search_for_graph")
    with assert_rejected(adata, message):
        scstab.tl.grid_search(adata, **options)
