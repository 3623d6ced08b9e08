import numpy as np
import pytest
from anndata.acc import A
from scipy.optimize import brentq
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import pairwise_distances
from support import (
    NO_PROGRESS,
    add_neighbors,
    get_partition,
    make_adata,
    make_cells,
    make_gaussian_groups,
    to_sparse,
)

import scstab
from scstab._execute import fast
from scstab._kernels.graph import (
    build_umap_graph,
    filter_neighbors,
    graph_from_sparse,
    induce_subgraph,
)
from scstab._kernels.leiden import compute_locality_order, run_leiden
from scstab._kernels.memberships import compute_memberships
from scstab._kernels.neighbors import EXACT_UP_TO, search_neighbors


def compute_exact_distances(coordinates, k, metric="euclidean", rows=slice(None)):
    distances = pairwise_distances(
        coordinates[rows].astype(float), coordinates.astype(float), metric=metric
    )
    return np.sort(distances, axis=1)[:, 1 : k + 1], distances


@pytest.mark.parametrize(
    "metric", ["euclidean", "sqeuclidean", "cosine", "correlation", "manhattan"]
)
@pytest.mark.parametrize(("n_points", "n_dimensions"), [(21, 3), (1500, 3), (1500, 37)])
def test_search_is_exact(metric, n_points, n_dimensions):
    coordinates = make_gaussian_groups([n_points // 3] * 3, 4, n_dimensions)[0].astype(np.float32)
    actual = search_neighbors(coordinates, 20, metric=metric, n_jobs=2)
    nearest, distances = compute_exact_distances(coordinates, 20, metric)
    np.testing.assert_allclose(actual.distances, nearest, rtol=1e-4, atol=1e-5)
    listed = np.take_along_axis(distances, actual.indices.astype(int), axis=1)
    np.testing.assert_allclose(listed, nearest, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_duplicates_have_zero_distance_and_query_is_excluded(metric):
    coordinates = np.repeat(make_gaussian_groups([4], 0)[0], 300, axis=0).astype(np.float32)
    actual = search_neighbors(coordinates, 10, metric=metric)
    assert not actual.distances.any()
    assert (actual.indices != np.arange(1200)[:, None]).all()
    assert np.isfinite(build_umap_graph(actual).weights).all()


def test_search_rejects_overflowing_distances():
    with np.errstate(all="ignore"), pytest.raises(ValueError, match="overflow"):
        search_neighbors(np.vstack([np.eye(20), np.full(20, 1e20)]).astype(np.float32), 3)


def test_approximate_search_reaches_recall_at_any_thread_count():
    coordinates = make_gaussian_groups([10_000] * 3, 3, 30)[0].astype(np.float32)
    assert len(coordinates) > EXACT_UP_TO
    actual = search_neighbors(coordinates, 29, n_jobs=2)
    nearest, _ = compute_exact_distances(coordinates, 29, rows=slice(None, None, 50))
    assert (actual.distances[::50] <= nearest[:, -1:] * 1.00001).mean() >= 0.98
    np.testing.assert_array_equal(
        actual.indices, search_neighbors(coordinates, 29, n_jobs=1).indices
    )


@pytest.mark.parametrize("fraction", [0.9, 0.5, 0.1])
def test_filtered_neighbors_equal_new_search(fraction):
    coordinates = make_gaussian_groups([800, 400], 3)[0].astype(np.float32)
    keep = np.random.default_rng(0).random(1200) < fraction
    filtered = filter_neighbors(
        search_neighbors(coordinates, 29), coordinates, "euclidean", keep, 14
    )
    _, distances = compute_exact_distances(coordinates[keep], 14)
    np.testing.assert_array_equal(filtered.indices, np.argsort(distances, axis=1)[:, 1:15])


@pytest.mark.parametrize(
    ("k", "metric"), [(15, "euclidean"), (5, "cosine"), (40, "euclidean"), (2, "euclidean")]
)
def test_umap_weights_match_scanpy(k, metric):
    adata = add_neighbors(
        make_adata(make_gaussian_groups([300, 200], 3)[0]),
        use=A.obsm["X_pca"],
        n_neighbors=k,
        metric=metric,
    )
    graph = build_umap_graph(search_neighbors(adata.obsm["X_pca"], k - 1, metric=metric))
    assert abs(to_sparse(graph) - adata.obsp["connectivities"]).max() < 1e-4


@pytest.mark.parametrize("seed", range(20))
def test_every_cluster_is_connected(seed):
    generator = np.random.default_rng(seed)
    graph = build_umap_graph(
        search_neighbors(
            generator.normal(size=(600, 4)).astype(np.float32), generator.integers(2, 8)
        )
    )
    graph = induce_subgraph(graph, generator.random(600) < 0.7)
    labels = run_leiden(
        graph, generator.uniform(0.05, 3), n_iterations=generator.integers(1, 3), seed=seed
    )
    adjacency = to_sparse(graph)
    for cluster in range(labels.max() + 1):
        assert connected_components(adjacency[labels == cluster][:, labels == cluster])[0] == 1


@pytest.mark.parametrize("seed", range(10))
def test_converged_leiden_leaves_no_improving_move(seed):
    """This fails if a node is skipped because its lead was overestimated."""
    generator = np.random.default_rng(seed)
    graph = build_umap_graph(
        search_neighbors(generator.normal(size=(800, 6)), generator.integers(3, 20))
    )
    resolution = generator.uniform(0.3, 5)
    labels = run_leiden(graph, resolution, n_iterations=-1, seed=seed)
    one_hot = np.eye(labels.max() + 2)[labels]  # the last cluster is empty
    links = to_sparse(graph) @ one_hot
    strengths = links.sum(axis=1, keepdims=True)
    totals = strengths.T @ one_hot - strengths * one_hot
    gains = links - resolution * strengths * totals / strengths.sum()
    assert (gains.max(axis=1) - (gains * one_hot).sum(axis=1)).max() < 1e-4


def test_memberships_solve_umap_equation():
    generator = np.random.default_rng(0)
    distances = np.sort(generator.lognormal(0, generator.uniform(0.05, 3, (150, 1)), (150, 14)))
    for row, actual in zip(
        distances, compute_memberships(distances.astype(np.float32)), strict=True
    ):
        excess = row - row[0]
        rate = brentq(lambda rate, x=excess: np.exp(-rate * x).sum() - np.log2(15), 0, 1e9)
        expected = np.exp(-min(rate, 1e3 * 15 / row.sum()) * excess)
        np.testing.assert_allclose(actual, expected, atol=3e-5)


def test_indices_reorder_graph_and_neighbors():
    coordinates = make_gaussian_groups([500, 300], 3)[0].astype(np.float32)
    keep, deep = np.random.default_rng(0).permutation(800)[:300], search_neighbors(coordinates, 29)
    adjacency = to_sparse(build_umap_graph(deep))
    assert (
        abs(
            to_sparse(induce_subgraph(graph_from_sparse(adjacency), keep))
            - adjacency[keep][:, keep]
        ).max()
        == 0
    )
    filtered = filter_neighbors(deep, coordinates, "euclidean", keep, 14)
    np.testing.assert_array_equal(filtered.indices, search_neighbors(coordinates[keep], 14).indices)


def test_locality_order_is_permutation_with_close_neighbors():
    coordinates = np.random.default_rng(0).uniform(size=(5000, 2))
    graph = induce_subgraph(
        build_umap_graph(search_neighbors(coordinates, 5)), np.arange(5000) % 3 > 0
    )  # isolates some nodes
    order = compute_locality_order(graph)
    np.testing.assert_array_equal(np.sort(order), np.arange(graph.n_nodes))
    edges = to_sparse(induce_subgraph(graph, order)).tocoo()
    assert np.quantile(abs(edges.row - edges.col), 0.8) < graph.n_nodes / 100


def test_locality_order_preserves_labels_and_run_independence(monkeypatch):
    monkeypatch.setattr(fast, "MAX_NODES_IN_CACHE", 0)
    settings = {"engine": "fast", "copy": True, **NO_PROGRESS}
    separated = make_cells(distance=12, resolution=0.3)
    separated.obs.loc[separated.obs["truth"] == "4", "leiden"] = np.nan
    scored = scstab.tl.stability(separated, snc=False, **settings)
    assert scstab.get.runs(scored)["ari"].min() == 1

    adata = make_cells(distance=2)
    adata.obsp = {}
    scstab.tl.set_reference(
        adata,
        "leiden",
        use_rep="X_pca",
        n_pcs=10,
        n_neighbors=15,
        metric="euclidean",
        engine="fast",
    )
    single_run = scstab.tl.resolution(adata, resolutions=[1.5], n_jobs=1, **settings)
    with_other_run = scstab.tl.resolution(adata, resolutions=[0.7, 1.5], n_jobs=3, **settings)
    assert get_partition(single_run, "resolution_1.5").equals(
        get_partition(with_other_run, "resolution_1.5")
    )
