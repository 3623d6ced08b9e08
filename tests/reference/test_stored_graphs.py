"""Identify what a stored graph was built from."""

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from recipe_support import get_saved_recipe, recover_entry
from scipy import sparse
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_params,
    get_partition,
    make_adata,
    make_cells,
    make_gaussian_groups,
    run_tool,
)

import scstab
from scstab._input.clustering import read_clustering_inputs
from scstab._kernels.graph import build_umap_graph
from scstab._kernels.neighbors import Neighbors


@pytest.mark.parametrize("cell_count", [1200, 2400])
def test_graph_whose_rows_start_with_zero_length_is_identified(cell_count):
    """pynndescent's rows start with the cell itself, and round cell counts are common."""
    coordinates, _ = make_gaussian_groups([cell_count // 2] * 2, 4)
    adata = add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"])
    search = NearestNeighbors(n_neighbors=16).fit(coordinates)
    adata.obsp["distances"] = search.kneighbors_graph(coordinates, mode="distance")
    (graph,) = read_clustering_inputs(adata).stored_graphs
    assert (graph.fixed_reason, graph.parameters["use_rep"].value) == ("", "X_pca")


def make_unusual_graph(kind):
    adata = make_cells()
    recorded, graph = adata.uns["neighbors"]["params"], adata.obsp["connectivities"]
    if kind == "bbknn":
        recorded["bbknn"] = {"trim": 0}
    elif kind == "scanpy's bbknn":
        recorded |= {"batch": "donor", "neighbors_within_batch": 5, "trim": 150}
    elif kind == "layer":
        recorded["layer"] = "log"
        del adata.obsm["X_pca"]
    elif kind == "wnn":
        recorded["n_multineighbors"] = 200
    elif kind == "snn":
        del adata.uns["neighbors"], adata.obsp["distances"], adata.obsp["connectivities"]
        adata.obsp["RNA_snn"] = (graph @ graph).tocsr()
        return add_leiden(adata, use=A.obsp["RNA_snn"])
    elif kind == "spatial":
        graph.data[:] = 1
        del recorded["method"]
    elif kind == "blended":
        adata.obsp["connectivities"] = 0.8 * graph + 0.2 * graph[::-1][:, ::-1]
    elif kind == "overwritten":
        adata.obsm["X_pca"] = adata.obsm["X_pca"] * np.linspace(1, 2, 10)
    return add_leiden(adata)


@pytest.mark.parametrize(
    "kind", ["bbknn", "scanpy's bbknn", "layer", "wnn", "snn", "spatial", "blended", "overwritten"]
)
def test_unidentified_graph_is_not_rebuilt(kind):
    adata = make_unusual_graph(kind)
    for tool in ("representation", "subsample", "n_neighbors", "leave_out"):
        with assert_rejected(adata, "cannot be rebuilt.*rebuild_graph=False.*engine function"):
            run_tool(tool, adata)
    with assert_rejected(adata, "Pass use_rep="):
        scstab.tl.resolution_sweep(adata)
    with pytest.warns(
        UserWarning, match="Skipped representation, subsample and n_neighbors"
    ) as caught:
        scstab.tl.stability(adata, **NO_PROGRESS)
    assert len(caught) == 1
    assert list(scstab.get.summary(adata).index) == ["resolution", "subsample_graph"]
    assert set(get_params(adata)["skipped"]) == {"representation", "subsample", "n_neighbors"}


@pytest.mark.parametrize("has_batches", [True, False])
def test_unmarked_bbknn_graph_is_rebuilt_only_with_its_batches(adata, has_batches):
    """The batches are perfectly mixed, so most of its edges are those of a plain graph."""
    coordinates, per_batch = adata.obsm["X_pca"], 12 if has_batches else 3
    batches = np.arange(400) % (2 if has_batches else 4)
    searches = []
    for cells in (np.flatnonzero(batches == batch) for batch in set(batches)):
        lengths, nearest = (
            NearestNeighbors(n_neighbors=per_batch).fit(coordinates[cells]).kneighbors(coordinates)
        )
        searches.append((lengths, cells[nearest]))
    lengths, nearest = (np.hstack(arrays) for arrays in zip(*searches, strict=True))
    order = np.argsort(lengths)[:, 1:]
    lengths, nearest = (np.take_along_axis(array, order, 1) for array in (lengths, nearest))
    neighbors = Neighbors(nearest.astype("u4"), lengths.astype("f4"))
    adata.obsp["connectivities"] = build_umap_graph(neighbors).to_sparse()
    rows = np.arange(401) * nearest.shape[1]
    adata.obsp["distances"] = sparse.csr_matrix(
        (lengths.ravel(), nearest.ravel(), rows), (400, 400)
    )
    adata.uns["neighbors"]["params"] |= {"method": "rapids", "n_neighbors": nearest.shape[1] + 1}
    adata.obs["genes"] = [[cell] for cell in range(400)]
    if has_batches:
        adata.obs["plate"] = batches
    add_leiden(adata)
    if has_batches:
        run_tool("subsample", adata)
        _, recipe, _ = get_saved_recipe(adata)
        assert (recipe["method"], recipe["graph_batch"]) == ("bbknn", "plate")
    else:
        with pytest.raises(ValueError, match="do not lead to the nearest"):
            run_tool("subsample", adata)


def test_transformer_metric_overrides_recorded_euclidean(adata):
    add_leiden(add_neighbors(adata, use=A.obsm["X_pca"], metric="cosine"))
    adata.uns["neighbors"]["params"]["metric"] = "euclidean"
    scstab.tl.set_reference(adata)
    _, recipe, sources = get_saved_recipe(adata)
    assert (recipe["metric"], sources["metric"]) == ("cosine", "inferred")


@pytest.mark.parametrize(
    "search",
    [
        {"use_rep": "X_pca_harmony"},
        {"use_rep": "X_scVI", "metric": "cosine"},
        {"use_rep": "X_pca", "n_pcs": 7},
        {"use_rep": "X_pca", "n_pcs": 4, "metric": "manhattan"},
        {"use_rep": "X"},
        {"use_rep": "X_scVI", "metric": "correlation"},
        {"use_rep": "frame"},
    ],
    ids=str,
)
def test_representation_is_inferred_from_edge_lengths(search):
    coordinates = [
        np.random.default_rng(seed)
        .permutation(make_gaussian_groups([100, 100], 7)[0])
        .astype(np.float32)
        for seed in range(5)
    ]  # Each array has two groups, of different cells.
    adata = anndata.AnnData(sparse.csr_matrix(coordinates[0]))
    adata.obsm.update(
        zip(["X_pca", "X_pca_harmony", "X_scVI", "frame"], coordinates[1:], strict=True)
    )
    add_leiden(add_neighbors(adata, **search), resolution=0.3)
    adata.obsm["frame"] = pd.DataFrame(coordinates[4], adata.obs_names, list("abcdefghij"))
    for parameter in ("use_rep", "n_pcs"):
        adata.uns["neighbors"]["params"].pop(parameter, None)
    entry = recover_entry(adata)
    assert {parameter: entry["recipe"][parameter] for parameter in search} == search
    assert (entry["reproduced"], entry["recipe_source"]["use_rep"]) == ("exactly", "inferred")
    scstab.tl.stability(adata, **NO_PROGRESS)
    control = get_partition(adata, "control_00")
    assert adjusted_rand_score(control, adata.obs["leiden"]) > 0.9


def test_recorded_n_pcs_is_overridden_if_scanpy_ignored_it():
    adata = anndata.AnnData(make_gaussian_groups([100, 100], 4)[0].astype(np.float32))
    recipe = recover_entry(add_leiden(add_neighbors(adata, n_pcs=3)))["recipe"]
    assert (recipe["use_rep"], recipe["n_pcs"]) == ("X", 10)
