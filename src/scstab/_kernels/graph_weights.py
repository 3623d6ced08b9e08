"""Edge weights other than UMAP's: shared neighbours, a Gaussian kernel, and bbknn's trimming."""

import numpy as np
from scipy import sparse

from .compile import kernel
from .graph import Graph, graph_from_sparse, induce_subgraph, transpose_neighbors
from .neighbors import Neighbors


def compute_jaccard[Count: (int, np.ndarray)](n_shared: Count, k: int) -> np.ndarray:
    """Return the Jaccard index of two sets of ``k`` cells with ``n_shared`` in common."""
    return np.divide(n_shared, 2 * k - n_shared)


def build_snn_graph(neighbors: Neighbors, prune: float) -> Graph:
    """Return Seurat's graph: the Jaccard index of any two neighbourhoods that reaches ``prune``.

    A neighbourhood includes the cell itself, so the diagonal is 1.
    """
    n_cells = len(neighbors.indices)
    members = np.column_stack([np.arange(n_cells, dtype=np.uint32), neighbors.indices])
    k = members.shape[1]
    weights = compute_jaccard(np.arange(k + 1), k)
    min_shared = max(1, int(np.searchsorted(weights, prune)))
    ends, sources, _ = transpose_neighbors(members, np.zeros(members.shape, np.float32))
    starts = np.r_[np.uint32(0), ends]
    # A cell in d neighbourhoods is shared by d² pairs, and an edge takes min_shared of those.
    max_edges = int(np.square(np.diff(starts), dtype=np.int64).sum()) // min_shared
    graph = Graph.allocate(n_cells, max_edges)
    _fill_snn_edges(members, starts, sources, weights.astype(np.float32), min_shared, graph)
    graph.loops[:] = 1
    return graph.truncate_edges()


@kernel
def _fill_snn_edges(
    members: np.ndarray,
    starts: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    min_shared: int,
    graph: Graph,
) -> None:
    n_cells, k = members.shape
    counts, reached = np.zeros(n_cells, np.uint32), np.empty(n_cells + 1, np.uint32)
    n_edges = np.uint64(0)
    for cell in range(n_cells):
        n_reached = np.uint64(0)
        for rank in range(k):
            shared = members[cell, rank]
            for entry in range(np.uint64(starts[shared]), np.uint64(starts[shared + 1])):
                other = reached[n_reached] = sources[entry]
                n_reached += np.uint64(counts[other] == 0)
                counts[other] += 1
        counts[cell] = 0
        for position in range(n_reached):
            other = reached[position]
            graph.targets[n_edges], graph.weights[n_edges] = other, weights[counts[other]]
            n_edges += np.uint64(counts[other] >= min_shared)
            counts[other] = 0
        graph.starts[cell + 1] = n_edges


def build_jaccard_graph(neighbors: Neighbors) -> Graph:
    """Return PhenoGraph's and scanpy's graph: the Jaccard index along each directed kNN edge.

    A neighbourhood excludes the cell itself. The two directions of an edge are averaged.
    """
    indices = neighbors.indices
    weights = compute_jaccard(_count_shared_neighbors(indices), indices.shape[1])
    return graph_from_sparse(_to_adjacency(indices, weights))


@kernel
def _count_shared_neighbors(indices: np.ndarray) -> np.ndarray:
    n_cells, k = indices.shape
    counts, is_neighbor = np.empty((n_cells, k), np.int32), np.zeros(n_cells, np.uint8)
    for cell in range(n_cells):
        for rank in range(k):
            is_neighbor[indices[cell, rank]] = 1
        for rank in range(k):
            neighbor, count = indices[cell, rank], 0
            for other_rank in range(k):
                count += is_neighbor[indices[neighbor, other_rank]]
            counts[cell, rank] = count
        for rank in range(k):
            is_neighbor[indices[cell, rank]] = 0
    return counts


def compute_gauss_weights(
    squared_distances: np.ndarray, source_variances: np.ndarray, target_variances: np.ndarray
) -> np.ndarray:
    """Return scanpy's Gaussian kernel, or 1 between duplicates whose variances are both 0."""
    total = source_variances + target_variances
    with np.errstate(invalid="ignore", divide="ignore"):
        scale = np.sqrt(2 * np.sqrt(source_variances * target_variances) / total)
        return np.where(
            total > 0, scale * np.exp(-squared_distances / total), squared_distances == 0
        )


def build_gauss_graph(neighbors: Neighbors, *, self_loops: bool) -> Graph:
    """Return scanpy's Gaussian graph on the union of the directed kNN edges.

    ``self_loops`` gives the variant that scanpy builds with a transformer. Its rows have the cell
    itself and one more neighbour. The entries with the lowest and the highest index are left out
    of the bandwidth, and their edges are not symmetrised.
    """
    indices, squared = neighbors.indices, np.square(neighbors.distances, dtype=np.float64)
    columns = slice(None)
    if self_loops:
        indices = np.column_stack([np.arange(len(indices)), indices])
        order, columns = indices.argsort(axis=1), slice(1, -1)
        squared = np.take_along_axis(np.pad(squared, ((0, 0), (1, 0))), order, axis=1)
        indices = np.take_along_axis(indices, order, axis=1)
    variances = np.median(squared[:, columns], axis=1)
    weights = compute_gauss_weights(squared, variances[:, None], variances[indices])
    reverse_edges = _to_adjacency(indices[:, columns], weights[:, columns]).T
    return graph_from_sparse(_to_adjacency(indices, weights).maximum(reverse_edges))


def _to_adjacency(indices: np.ndarray, weights: np.ndarray) -> sparse.csr_matrix:
    n_cells, k = indices.shape
    arrays = (weights.astype(np.float32).ravel(), indices.flatten(), np.arange(n_cells + 1) * k)
    return sparse.csr_matrix(arrays, (n_cells, n_cells))


def trim_graph(graph: Graph, trim: int) -> Graph:
    """Remove each edge below the ``trim``-th largest weight of either end, as bbknn does."""
    degrees, cutoffs = np.diff(graph.starts), np.zeros(graph.n_nodes, np.float32)
    for node in np.flatnonzero(degrees > trim):
        row = graph.weights[graph.starts[node] : graph.starts[node + 1]]
        cutoffs[node] = np.partition(row, -trim)[-trim]
    if not cutoffs.any():
        return graph
    is_kept = graph.weights >= np.maximum(np.repeat(cutoffs, degrees), cutoffs[graph.targets])
    all_nodes = np.ones(graph.n_nodes, bool)
    return induce_subgraph(graph._replace(weights=graph.weights * is_kept), all_nodes)
