"""The kernels against scanpy: averaged over seeds, they differ by less than fixed margins.

benchmarks/equivalence.py has more seeds and larger data.
"""

import random

import igraph
import numpy as np
import pytest
from anndata.acc import A
from scipy import sparse
from sklearn.metrics import pairwise_distances
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    get_partition,
    is_same_partition,
    load_clustered_dataset,
    make_adata,
    make_gaussian_groups,
    read_dataset,
    to_sparse,
)

import scstab
from scstab._execute.scanpy_api import create_igraph_generator
from scstab._kernels.graph import build_umap_graph, graph_from_sparse
from scstab._kernels.leiden import run_leiden
from scstab._kernels.neighbors import EXACT_UP_TO, search_neighbors
from scstab._kernels.visiting import MAX_NODES_IN_CACHE

MARGINS = {
    "modularity": 0.003,
    "log of the number of clusters": 0.08,
    "ARI between seeds": 0.06,
    "ARI with scanpy": 0.05,
}
LARGE_CELL_COUNT = max(EXACT_UP_TO, MAX_NODES_IN_CACHE) + 1000
"""Here the search is approximate, and the cells are visited in sweeps through a local order."""


def compute_modularity(adjacency, labels):
    edges = adjacency.tocoo()
    inside = edges.data[labels[edges.row] == labels[edges.col]].sum(dtype=float)
    strengths = np.bincount(labels[edges.row], edges.data)
    return inside / strengths.sum() - np.square(strengths / strengths.sum()).sum()


def compute_mean_ari(first, second):
    """Compare each seed with the three before it."""
    first, second = ([labels.tolist() for labels in partitions] for partitions in (first, second))
    pairs = ((first[n], second[n - step]) for n in range(len(first)) for step in (1, 2, 3))
    return np.mean([igraph.compare_communities(*pair, "adjusted_rand") for pair in pairs])


def compute_measures(graph, partitions, scanpy_partitions):
    values = (
        np.mean([compute_modularity(graph, rerun) for rerun in partitions]),
        np.mean([np.log(rerun.max() + 1.0) for rerun in partitions]),
        compute_mean_ari(partitions, partitions),
        compute_mean_ari(partitions, scanpy_partitions),
    )
    return dict(zip(MARGINS, values, strict=True))


def find_exceeded_margins(actual, expected):
    differences = {name: actual[name] - expected[name] for name in MARGINS}
    return {name: value for name, value in differences.items() if abs(value) > MARGINS[name]}


def run_igraph_leiden(adjacency, generators):
    """Make the call of ``sc.tl.leiden`` with each random number generator, on one igraph object.

    scanpy adds each edge twice. One edge of twice the weight gives its labels in half the time.
    """
    edges, partitions = sparse.triu(2 * adjacency, format="coo"), []
    graph = igraph.Graph(adjacency.shape[0], np.column_stack([edges.row, edges.col]))
    try:
        for generator in generators:
            igraph.set_random_number_generator(generator)
            clustering = graph.community_leiden("modularity", edges.data.tolist(), n_iterations=2)
            partitions.append(np.array(clustering.membership))
    finally:
        igraph.set_random_number_generator(random)
    return partitions


def cluster_like_scanpy(adata):
    """scanpy's graph conversion and generator would take most of the time of each seed."""
    n_seeds = 40 if adata.n_obs < 10_000 else 12  # on few cells seeds differ more, and cost less
    return run_igraph_leiden(adata.obsp["connectivities"], map(random.Random, range(n_seeds)))


@pytest.mark.parametrize("seed", range(3))
def test_igraph_call_equals_scanpy_with_its_generator(seed):
    adata = add_neighbors(make_adata(make_overlapping_groups(3000)), use=A.obsm["X_pca"])
    add_leiden(adata, random_state=seed)
    generator = create_igraph_generator(scstab.Recipe(random_state=seed))
    (labels,) = run_igraph_leiden(adata.obsp["connectivities"], [generator])
    assert is_same_partition(labels, adata.obs["leiden"])


def assert_equivalent(coordinates):
    """Check the kernels' Leiden on scanpy's graph, and then on the kernels' graph."""
    adata = add_leiden(
        add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"], transformer="sklearn")
    )
    stored, scanpy_partitions = adata.obsp["connectivities"], cluster_like_scanpy(adata)
    expected = compute_measures(stored, scanpy_partitions, scanpy_partitions)
    rebuilt = to_sparse(build_umap_graph(search_neighbors(coordinates, 14, n_jobs=None)))
    stated = {
        "use_rep": "X_pca",
        "n_pcs": coordinates.shape[1],
        "n_neighbors": 15,
        "metric": "euclidean",
    }
    for path, graph in {"stored": stored, "rebuilt": rebuilt}.items():
        if path == "rebuilt":
            adata.obsp = {}
        scstab.tl.set_reference(adata, "leiden", engine="fast", **stated)
        scstab.tl.seed(adata, "leiden", n_runs=len(scanpy_partitions), engine="fast", **NO_PROGRESS)
        assert ("obsp" in scstab.get.recipe(adata).index) == (path == "stored")
        actual = [
            get_partition(adata, f"seed_{n + 1}").cat.codes.to_numpy()
            for n in range(len(scanpy_partitions))
        ]
        assert not find_exceeded_margins(
            compute_measures(graph, actual, scanpy_partitions), expected
        ), path


def make_overlapping_groups(n_cells):
    sizes = np.array([8, 5, 3, 2, 1, 1]) * n_cells // 20
    return (
        np.random.default_rng(0)
        .permutation(make_gaussian_groups(sizes, 2.5, 7)[0])
        .astype(np.float32)
    )


@pytest.mark.parametrize("n_cells", [3000, LARGE_CELL_COUNT])
def test_kernels_match_scanpy_on_generated_data(n_cells):
    assert_equivalent(make_overlapping_groups(n_cells))


@pytest.mark.parametrize("name", ["pbmc3k", "paul15"])
def test_kernels_match_scanpy_on_counts(name):
    assert_equivalent(load_clustered_dataset(name).obsm["X_pca"])


@pytest.mark.parametrize(
    ("name", "use_rep"), [("synovium_harmony", "X_pca_harmony"), ("melanoma_16k", "X_pca")]
)
def test_kernels_match_scanpy_on_published_coordinates(name, use_rep):
    assert_equivalent(read_dataset(name).obsm[use_rep])


def test_kernels_match_scanpy_on_cytometry():
    assert_equivalent(
        np.random.default_rng(0).permutation(read_dataset("cytof_160k").X)[:LARGE_CELL_COUNT]
    )


@pytest.fixture(scope="module")
def graph_and_partitions():
    adata = add_neighbors(make_adata(make_overlapping_groups(3000)), use=A.obsm["X_pca"])
    return adata.obsp["connectivities"], cluster_like_scanpy(adata)


@pytest.mark.parametrize(("resolution", "n_iterations"), [(1.4, 2), (1.0, 1)])
def test_margins_detect_other_recipe(graph_and_partitions, resolution, n_iterations):
    stored, scanpy_partitions = graph_and_partitions
    others = [
        run_leiden(graph_from_sparse(stored), resolution, n_iterations=n_iterations, seed=seed)
        for seed in range(len(scanpy_partitions))
    ]
    assert find_exceeded_margins(
        compute_measures(stored, others, scanpy_partitions),
        compute_measures(stored, scanpy_partitions, scanpy_partitions),
    )


def test_search_reaches_recall_on_160_000_cells():
    coordinates = read_dataset("cytof_160k").X
    neighbors = search_neighbors(coordinates, 29, n_jobs=None)
    rows = np.arange(0, len(coordinates), 200)
    radii = np.partition(pairwise_distances(coordinates[rows], coordinates), 29, axis=1)[:, 29:30]
    assert (neighbors.distances[rows] <= radii * 1.0001).mean() >= 0.98
