"""Every kind of graph: built as its library builds it, identified when stored, and perturbed."""

from dataclasses import replace
from functools import cache

import anndata
import igraph
import numpy as np
import pytest
import scanpy as sc
from anndata.acc import A
from scipy import sparse
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsTransformer, kneighbors_graph
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_partition,
    ignore_library_warnings,
    is_same_partition,
    make_adata,
    make_gaussian_groups,
    read_dataset,
    run_tool,
    write_and_read,
)

import scstab
from scstab import Recipe
from scstab._core.recipe import build_recipe
from scstab._execute.engines import FAST_ENGINE
from scstab._execute.fast import get_full_graph, prepare_graph
from scstab._execute.runner import execute_runs
from scstab._input.clustering import read_clustering_inputs
from scstab._input.dataset import make_dataset
from scstab._kernels.graph import graph_from_sparse
from scstab._kernels.leiden import join_singletons, run_leiden
from scstab._reference.graphs import list_stored_graphs
from scstab._runs.runs import make_unchanged_run
from scstab.stages._graphs import build_from_search, build_graph, search_for_graph

N_PCS = 7
SEARCH = {"use": A.obsm["X_pca"], "n_pcs": N_PCS}
BBKNN = Recipe(method="bbknn", n_neighbors=12, graph_batch="donor", n_batches=3)


def make_unclustered_cells():
    generator = np.random.default_rng(0)
    coordinates, truth = make_gaussian_groups([150, 120, 80, 50], 3.5, 12)
    donors = generator.choice(3, len(truth), p=[0.5, 0.3, 0.2])
    coordinates[:, 5] += donors
    adata = make_adata(coordinates, truth=truth.astype(str), donor=np.array(list("ABC"))[donors])
    adata.obsm["X_scVI"] = generator.normal(size=(len(truth), 5))
    return adata


def compute_snn(coordinates, k, prune):
    """Return Seurat's SNN graph by brute force over all pairs of neighbourhoods."""
    distances = np.linalg.norm(coordinates[:, None] - coordinates, axis=2)
    sets = [set(row[:k].tolist()) for row in np.argsort(distances, axis=1)]
    weights = np.array([[len(a & b) / len(a | b) for b in sets] for a in sets])
    return sparse.csr_matrix(np.where(weights >= prune, weights, 0))


def add_snn(adata, k=20, prune=1 / 15):
    coordinates = adata.obsm["X_pca"][:, :N_PCS]
    adata.obsp["RNA_nn"] = kneighbors_graph(coordinates, k, include_self=True)
    adata.obsp["RNA_snn"] = compute_snn(coordinates, k, prune)
    return "RNA_snn"


def add_phenograph(adata):
    phenograph = pytest.importorskip("phenograph")
    # These are the steps of phenograph.cluster, which would also start a pool of processes.
    _, indices = phenograph.core.find_neighbors(adata.obsm["X_pca"][:, :N_PCS], k=30, n_jobs=1)
    graph = phenograph.core.neighbor_graph(phenograph.core.jaccard_kernel, {"idx": indices})
    adata.obsp["pheno_jaccard_ig"] = sparse.tril((graph + graph.T) / 2, -1).tocsr()
    return "pheno_jaccard_ig"


def add_scanpy_bbknn(adata, **options):
    sc.pp.bbknn(adata, 4, batch=A.obs["donor"], **SEARCH, **options)


def add_package_bbknn(adata, **options):
    options = {"computation": "cKDTree"} | options
    bbknn = pytest.importorskip("bbknn")
    bbknn.bbknn(adata, batch_key="donor", neighbors_within_batch=4, n_pcs=N_PCS, **options)


def add_knn(adata, **options):
    add_neighbors(adata, **SEARCH, **options)


KINDS = {
    "umap": (add_knn, {}, Recipe()),
    "jaccard": (add_knn, {"method": "jaccard"}, Recipe(method="jaccard")),
    "gauss": (add_knn, {"method": "gauss"}, Recipe(method="gauss")),
    "gauss_loops": (
        add_knn,
        {"method": "gauss", "transformer": KNeighborsTransformer(n_neighbors=15)},
        Recipe(method="gauss", self_loops=True),
    ),
    "snn": (add_snn, {}, Recipe(method="snn", n_neighbors=20, prune=1 / 15)),
    "snn_unpruned": (add_snn, {"k": 12, "prune": 0}, Recipe(method="snn", n_neighbors=12, prune=0)),
    "snn_pruned": (
        add_snn,
        {"k": 30, "prune": 0.2},
        Recipe(method="snn", n_neighbors=30, prune=0.2),
    ),
    "phenograph": (add_phenograph, {}, Recipe(method="phenograph", n_neighbors=31)),
    "bbknn": (add_scanpy_bbknn, {}, BBKNN),
    "bbknn_trimmed": (add_scanpy_bbknn, {"trim": 10}, replace(BBKNN, trim=10)),
    "bbknn_cosine": (add_scanpy_bbknn, {"metric": "cosine"}, replace(BBKNN, metric="cosine")),
    "bbknn_manhattan": (
        add_scanpy_bbknn,
        {"metric": "manhattan"},
        replace(BBKNN, metric="manhattan"),
    ),
    "bbknn_package": (add_package_bbknn, {}, BBKNN),
    "bbknn_package_trimmed": (add_package_bbknn, {"trim": 10}, replace(BBKNN, trim=10)),
}


def add_graph(adata, kind, **extra_options):
    """Store the library's graph in ``adata``, and return the recipe that describes it."""
    add, options, recipe = KINDS[kind]
    with ignore_library_warnings():
        obsp = add(adata, **options | extra_options) or "connectivities"
    return replace(recipe, use_rep="X_pca", n_pcs=N_PCS, obsp=obsp)


@cache
def _make_graph_cells(kind):
    adata = make_unclustered_cells()
    return adata, add_graph(adata, kind)


def make_graph_cells(kind):
    adata, recipe = _make_graph_cells(kind)
    return adata.copy(), recipe


def make_clustered_cells(kind):
    adata, recipe = make_graph_cells(kind)
    return add_leiden(adata, use=A.obsp[recipe.obsp], resolution=0.6), recipe


def get_inputs(adata, recipe):
    batches = np.unique(adata.obs["donor"], return_inverse=True)[1] if recipe.graph_batch else None
    return adata.obsm["X_pca"][:, :N_PCS], batches


def assert_equals_stored_graph(graph, adata, recipe):
    stored = adata.obsp[recipe.obsp]
    expected = (stored + stored.T) / (1 if recipe.method == "phenograph" else 2)
    has_loops = recipe.self_loops or recipe.method == "snn"
    assert abs(graph.to_sparse() + sparse.diags(graph.loops * has_loops) - expected).max() < 2e-4


def identify_first_graph(adata):
    return list_stored_graphs(read_clustering_inputs(adata))[0]


@pytest.mark.parametrize("kind", KINDS)
def test_built_graph_equals_library_graph(kind):
    adata, recipe = make_graph_cells(kind)
    coordinates, batches = get_inputs(adata, recipe)
    assert_equals_stored_graph(build_graph(coordinates, recipe, batches, 2), adata, recipe)


@pytest.mark.parametrize("kind", KINDS)
def test_subset_of_deep_search_equals_library_graph_of_subset(kind):
    """Half of the cells is so few that the search is too shallow for some of them."""
    adata = make_unclustered_cells()
    cells = np.random.default_rng(0).permutation(adata.n_obs)[:200]
    subset = adata[cells].copy()
    recipe = add_graph(subset, kind)
    coordinates, batches = get_inputs(adata, recipe)
    depth = 8 if recipe.graph_batch else 2 * recipe.n_neighbors
    search = search_for_graph(coordinates, recipe, batches, depth, 1)
    graph = build_from_search(search, coordinates, recipe, batches, cells)
    assert_equals_stored_graph(graph, subset, recipe)


@pytest.mark.parametrize("kind", KINDS)
def test_stored_graph_is_identified(kind):
    adata, recipe = make_graph_cells(kind)
    graph = identify_first_graph(adata)
    assert (graph.fixed_reason, graph.lost_share) == ("", 0)
    assert build_recipe(graph.parameters) == recipe


@pytest.mark.parametrize("kind", ["umap", "jaccard", "gauss", "bbknn"])
def test_rapids_graph_is_identified_from_its_weights(kind):
    """rapids-singlecell records method="rapids" for every weighting, and no batch column."""
    adata, recipe = make_graph_cells(kind)
    params = adata.uns["neighbors"]["params"]
    params["method"] = "rapids"
    for name in ("batch", "neighbors_within_batch"):
        params.pop(name, None)
    assert build_recipe(identify_first_graph(adata).parameters) == recipe


def test_unrecorded_bbknn_graph_gets_finest_balanced_column():
    adata = make_unclustered_cells()
    adata.obs["condition"] = (np.arange(adata.n_obs) % 2).astype(str)
    adata.obs["donor"] = (np.arange(adata.n_obs) % 4).astype(str)
    add_graph(adata, "bbknn")
    adata.obs = adata.obs[["condition", "truth", "donor"]]
    adata.uns = {}
    recipe = build_recipe(identify_first_graph(adata).parameters)
    assert (recipe.graph_batch, recipe.n_batches, recipe.n_neighbors) == ("donor", 4, 16)


@pytest.mark.parametrize("metric", ["euclidean", "angular"])
def test_annoy_bbknn_graph_is_identified_as_approximate(metric):
    adata = make_unclustered_cells()
    recipe = add_graph(adata, "bbknn_package", computation="annoy", annoy_n_trees=1, metric=metric)
    expected = replace(recipe, metric=metric, approximate_graph=True)
    assert build_recipe(identify_first_graph(adata).parameters) == expected


@pytest.mark.parametrize("kind", ["snn", "bbknn"])
def test_subsetted_graph_is_identified_with_its_original_k(kind):
    adata, recipe = make_graph_cells(kind)
    graph = identify_first_graph(adata[np.random.default_rng(1).random(adata.n_obs) < 0.6].copy())
    assert build_recipe(graph.parameters) == recipe
    assert graph.lost_share == pytest.approx(0.4, abs=0.05)


@pytest.mark.parametrize("kind", ["snn", "phenograph", "bbknn"])
def test_graph_of_missing_coordinates_stays_fixed(kind):
    adata, _ = make_graph_cells(kind)
    adata.obsm["X_pca"] += np.random.default_rng(0).normal(0, 0.4, (adata.n_obs, 12))
    graph = identify_first_graph(adata)
    assert graph.fixed_reason
    assert "n_neighbors" not in graph.parameters


def test_edited_bbknn_batch_column_makes_result_stale():
    adata, _ = make_clustered_cells("bbknn")
    scstab.tl.subsample(adata, n_runs=2, engine="fast", **NO_PROGRESS)
    adata.obs["donor"] = np.roll(adata.obs["donor"].to_numpy(), 1)
    with pytest.warns(UserWarning, match="donor"):
        assert scstab.get.runs(adata).attrs["stale"]


def test_bbknn_graph_without_its_batch_column_stays_fixed():
    adata, _ = make_graph_cells("bbknn")
    del adata.obs["donor"]
    assert "balanced over no column" in identify_first_graph(adata).fixed_reason


@pytest.mark.parametrize("options", [{"set_op_mix_ratio": 0.8}, {"local_connectivity": 2}])
def test_bbknn_graph_with_unrecorded_weight_options_stays_fixed(options):
    adata = make_unclustered_cells()
    add_graph(adata, "bbknn_package", **options)
    assert "weights" in identify_first_graph(adata).fixed_reason


@pytest.mark.parametrize(
    ("name", "obsp", "k", "lost"),
    [("seuratdisk_pbmc_small", "distances", 30, 0), ("scconvert_pbmc_demo", "RNA_snn", 20, 0.82)],
)
def test_seurat_export_is_identified(name, obsp, k, lost):
    graph = identify_first_graph(read_dataset(f"foreign/{name}"))
    expected = Recipe(
        use_rep="X_pca", n_pcs=10, n_neighbors=k, method="snn", obsp=obsp, prune=1 / 15
    )
    assert build_recipe(graph.parameters) == expected
    assert graph.lost_share == pytest.approx(lost, abs=0.01)


@pytest.mark.parametrize("kind", ["jaccard", "gauss_loops", "snn", "phenograph", "bbknn"])
def test_all_tools_run_on_graph(kind, tmp_path):
    adata, recipe = make_clustered_cells(kind)
    scstab.tl.stability(adata, engine="fast", snc=False, **NO_PROGRESS)
    adata = write_and_read(adata, tmp_path / "scored.h5ad")
    run_tool("leave_out", adata, engine="fast")
    summary = scstab.get.summary(adata)
    assert {"subsample", "representation", "n_neighbors", "leave_out_donor"} <= set(summary.index)
    assert summary.loc["subsample", "ari_median"] > 0.8
    assert f"n_neighbors_{2 * recipe.n_neighbors}" in scstab.get.runs(adata).index
    assert len(scstab.get.boundaries(adata)) > 0


@pytest.mark.parametrize("kind", ["snn", "bbknn"])
def test_sweep_builds_stored_kind_of_graph(kind):
    adata, recipe = make_clustered_cells(kind)
    scstab.tl.resolution_sweep(adata, resolutions=[0.3, 0.6], n_runs=3, **NO_PROGRESS)
    (column,) = adata.obs.filter(regex=r"_0\.6$")
    run_tool("seed", adata, column)
    values = scstab.get.recipe(adata)["value"]
    assert (values["method"], values["n_neighbors"]) == (kind, recipe.n_neighbors)
    assert adjusted_rand_score(adata.obs[column], adata.obs["leiden"]) > 0.9


@pytest.mark.parametrize("kind", ["gauss", "snn", "bbknn"])
def test_recomputed_coordinates_give_same_runs_as_equal_stored_ones(kind):
    adata, _ = make_clustered_cells(kind)
    stored = run_tool("subsample", adata, copy=True)
    run_tool("subsample", adata, embed=lambda cells: cells.obsm["X_pca"])
    assert get_partition(adata, "subsample_01").equals(get_partition(stored, "subsample_01"))


def test_scanpy_engine_equals_scanpy_on_bbknn_subsample():
    adata, _ = make_clustered_cells("bbknn")
    run_tool("subsample", adata, engine="scanpy")
    labels = get_partition(adata, "subsample_00").dropna()
    subset = make_unclustered_cells()[labels.index].copy()
    add_graph(subset, "bbknn")
    assert is_same_partition(labels, add_leiden(subset, resolution=0.6).obs["leiden"])


def test_subset_without_a_batch_equals_bbknn_on_remaining_batches():
    adata = make_unclustered_cells()
    cells = np.flatnonzero(adata.obs["donor"] != "B")
    subset = adata[cells].copy()
    recipe = add_graph(subset, "bbknn")
    coordinates, batches = get_inputs(adata, recipe)
    search = search_for_graph(coordinates, recipe, batches, 4, 1)
    graph = build_from_search(search, coordinates, recipe, batches, cells)
    assert_equals_stored_graph(graph, subset, recipe)


def test_batch_smaller_than_its_quota_gives_all_its_cells():
    from umap.umap_ import fuzzy_simplicial_set

    coordinates = make_gaussian_groups([62], 0)[0].astype(np.float32)
    distances = np.linalg.norm(coordinates[:, None] - coordinates, axis=2)
    indices = np.column_stack([np.argsort(distances[:, :60])[:, :4], np.tile([60, 61], (62, 1))])
    indices = np.take_along_axis(indices, np.take_along_axis(distances, indices, 1).argsort(), 1)
    with ignore_library_warnings():
        expected = fuzzy_simplicial_set(
            coordinates,
            6,
            None,
            None,
            knn_indices=indices,
            knn_dists=np.take_along_axis(distances, indices, 1),
        )[0]
    recipe = replace(BBKNN, n_neighbors=8, n_batches=2, trim=0)
    graph = build_graph(coordinates, recipe, np.repeat([0, 1], [60, 2]), 1)
    assert abs(graph.to_sparse() - expected).max() < 2e-4


@pytest.mark.parametrize("kind", ["jaccard", "gauss", "snn", "bbknn"])
def test_duplicate_cells_give_finite_symmetric_graph(kind):
    recipe = KINDS[kind][2]
    coordinates = np.repeat(make_gaussian_groups([4], 0)[0], 60, axis=0)
    batches = np.arange(240) % 3 if recipe.graph_batch else None
    graph = build_graph(coordinates, recipe, batches, 1).to_sparse()
    assert graph.nnz > 0
    assert np.isfinite(graph.data).all()
    assert (abs(graph - graph.T).max(), graph.diagonal().max()) == (0, 0)


def test_bbknn_rejects_n_neighbors_that_batches_cannot_share():
    adata, _ = make_clustered_cells("bbknn")
    with assert_rejected(adata, "multiples of 3 as n_neighbors, not 10"):
        run_tool("n_neighbors", adata, n_neighbors=[6, 10])


def test_unweighted_graph_counts_mutual_neighbors_twice():
    distances = kneighbors_graph(make_gaussian_groups([100], 0)[0], 8, mode="distance")
    adata = anndata.AnnData(shape=(100, 0), obsp={"distances": distances})
    run, keep = make_unchanged_run(Recipe(obsp="distances", use_weights=False)), np.ones(100, bool)
    dataset = make_dataset(adata, run.recipe, keep, 1)
    actual = prepare_graph(run, get_full_graph(run, dataset), keep).to_sparse()
    expected = igraph.Graph(
        100, list(zip(*distances.nonzero(), strict=True))
    ).get_adjacency_sparse()
    assert abs(2 * actual - expected).max() == 0


@pytest.mark.parametrize(("loop_weight", "n_clusters"), [(0, 1), (4, 2)])
def test_self_loops_count_in_node_strengths(loop_weight, n_clusters):
    """Two cliques of 4 with a weak cut: loops raise the strengths, so that they stay apart."""
    adjacency = np.kron([[1, 0.5], [0.5, 1]], np.ones((4, 4)))
    np.fill_diagonal(adjacency, loop_weight)
    graph = graph_from_sparse(sparse.csr_matrix(adjacency))
    assert run_leiden(graph, 0.6, n_iterations=-1, seed=0).max() + 1 == n_clusters


def test_louvain_restarts_raise_modularity():
    adjacency = compute_snn(make_gaussian_groups([300], 0, 5)[0], 10, 1 / 15)
    graph = graph_from_sparse(sparse.tril(adjacency, -1).tocsr())
    scorer = igraph.Graph.Weighted_Adjacency(graph.to_sparse(), mode="undirected")
    modularities = np.array(
        [
            scorer.modularity(
                run_leiden(
                    graph, 0.8, n_iterations=10, seed=seed, refined=False, n_starts=n_starts
                ),
                "weight",
                resolution=0.8,
            )
            for n_starts in (1, 10)
            for seed in range(8)
        ]
    ).reshape(2, -1)
    assert (modularities[1] >= modularities[0] - 1e-9).all()
    assert modularities[1].mean() > modularities[0].mean() + 0.001


def test_singleton_joins_cluster_with_highest_mean_weight():
    """Node 6 has the higher sum to cluster 0 but the higher mean to 1. Node 7 is isolated."""
    adjacency = sparse.csr_matrix(([0.3, 0.3, 0.4], ([6, 6, 6], [0, 1, 4])), shape=(8, 8))
    clusters = join_singletons(graph_from_sparse(adjacency), np.array([0, 0, 0, 0, 1, 1, 2, 3]))
    assert clusters.tolist() == [0, 0, 0, 0, 1, 1, 1, 0]


def test_runs_of_one_graph_cluster_their_own_cluster_mask():
    adata, recipe = make_graph_cells("snn")
    dataset = make_dataset(adata, recipe, np.ones(adata.n_obs, bool), 1)
    cell_mask = np.arange(adata.n_obs) % 5 > 0
    masks = [(adata.obs["truth"] == group).to_numpy() for group in "01"]
    runs = [
        replace(make_unchanged_run(recipe), rebuild=True, cell_mask=cell_mask, cluster_mask=mask)
        for mask in masks
    ]
    together = execute_runs(runs, FAST_ENGINE, dataset)
    for run, mask in zip(runs, masks, strict=True):
        np.testing.assert_array_equal(together[run] >= 0, cell_mask & mask)
        np.testing.assert_array_equal(together[run], execute_runs([run], FAST_ENGINE, dataset)[run])


def test_single_use_dataset_searches_once_at_depth_of_recipe(monkeypatch):
    adata, recipe = make_graph_cells("umap")
    depths, recipe = [], replace(recipe, obsp=None, resolution=0.3)

    def record_depth(coordinates, recipe, batches, depth, n_jobs):
        depths.append(depth)
        return search_for_graph(coordinates, recipe, batches, depth, n_jobs)

    dataset = make_dataset(adata, recipe, np.ones(adata.n_obs, bool), 1)
    run = replace(make_unchanged_run(recipe), rebuild=True)
    expected = execute_runs([run], FAST_ENGINE, dataset)[run]
    monkeypatch.setattr("scstab._execute.fast.search_for_graph", record_depth)
    monkeypatch.setattr("scstab._execute.fast.MAX_NODES_IN_CACHE", 0)
    actual = execute_runs([run], FAST_ENGINE, replace(dataset, is_single_use=True))[run]
    assert depths == [14]
    assert adjusted_rand_score(actual, expected) > 0.95


@pytest.mark.parametrize("use_weights", [True, False])
def test_stored_graph_keeps_its_entry_order(use_weights):
    distances = kneighbors_graph(make_gaussian_groups([100], 0)[0], 8, mode="distance")
    adata = anndata.AnnData(shape=(100, 0), obsp={"distances": distances.copy()})
    run = make_unchanged_run(Recipe(obsp="distances", use_weights=use_weights))
    get_full_graph(run, make_dataset(adata, run.recipe, np.ones(100, bool), 1))
    np.testing.assert_array_equal(adata.obsp["distances"].indices, distances.indices)
