"""Weighted neighbour graphs, as scanpy builds them (McInnes et al. 2018).

``keep`` selects as numpy does: it is a mask, or indices in the order of the result.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .compile import kernel, prefetch, step
from .memberships import compute_memberships
from .neighbors import Neighbors, search_neighbors


class Graph(NamedTuple):
    """Symmetric CSR with positive weights. Unsigned indices spare numba a bounds check."""

    starts: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    loops: np.ndarray
    """The diagonal. It counts in the strength of a node, but is not among the edges."""

    @classmethod
    def allocate(cls, n_nodes: int, max_edges: int) -> Graph:
        """Return arrays for a kernel to fill, plus one spare slot. numpy requests huge pages."""
        targets, weights = (np.empty(max_edges + 1, dtype) for dtype in (np.uint32, np.float32))
        return cls(
            np.zeros(n_nodes + 1, np.uint32), targets, weights, np.zeros(n_nodes, np.float32)
        )

    @property
    def n_nodes(self) -> int:
        return len(self.starts) - 1

    def truncate_edges(self) -> Graph:
        n_edges = self.starts[-1]
        return self._replace(targets=self.targets[:n_edges], weights=self.weights[:n_edges])

    def to_sparse(self) -> sparse.csr_matrix:
        return sparse.csr_matrix((self.weights, self.targets, self.starts), (self.n_nodes,) * 2)

    def drop_weights(self) -> Graph:
        return self._replace(weights=np.ones_like(self.weights), loops=np.sign(self.loops))


@step
def get_edge_range(graph: Graph, node: int) -> tuple[np.uint64, np.uint64]:
    return np.uint64(graph.starts[node]), np.uint64(graph.starts[node + 1])


def graph_from_sparse(adjacency: sparse.csr_matrix) -> Graph:
    """Return any adjacency matrix as an undirected graph."""
    # Not astype, which sorts the indices of the caller's matrix in place.
    arrays = (adjacency.data.astype(np.float32, copy=False), adjacency.indices, adjacency.indptr)
    adjacency = sparse.csr_matrix(arrays, adjacency.shape)
    both = adjacency + adjacency.T
    both.data /= 2
    graph = Graph(
        both.indptr.astype(np.uint32), both.indices.astype(np.uint32), both.data, both.diagonal()
    )
    return induce_subgraph(graph, np.ones(graph.n_nodes, bool))


def induce_subgraph(graph: Graph, keep: np.ndarray) -> Graph:
    """Return the subgraph induced by ``keep``."""
    kept, positions = _index_selection(graph.n_nodes, keep)
    subgraph = Graph.allocate(len(kept), len(graph.targets))
    _fill_subgraph(graph, kept, positions, subgraph)
    subgraph.loops[:] = graph.loops[kept]
    return subgraph.truncate_edges()


def _index_selection(n: int, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the selected nodes, and each node's index among them or -1."""
    kept, positions = np.arange(n, dtype=np.uint32)[keep], np.full(n, -1, np.int32)
    positions[kept] = np.arange(len(kept), dtype=np.int32)
    return kept, positions


@kernel
def _fill_subgraph(graph: Graph, kept: np.ndarray, positions: np.ndarray, subgraph: Graph) -> None:
    n_edges = 0
    for position in range(len(kept)):
        for edge in range(*get_edge_range(graph, kept[position])):
            target, weight = positions[graph.targets[edge]], graph.weights[edge]
            subgraph.targets[n_edges], subgraph.weights[n_edges] = np.uint32(target), weight
            n_edges += int((target >= 0) & (target != position) & (weight > 0))
        subgraph.starts[position + 1] = n_edges


def filter_neighbors(
    deep: Neighbors,
    coordinates: np.ndarray | None,
    metric: str,
    keep: np.ndarray,
    k: int,
    batch: np.ndarray | None = None,
) -> Neighbors:
    """Return the ``k`` nearest among the points in ``keep``, from a deeper search of all points.

    If ``deep`` searched within one batch, ``batch`` lists its kept points. As in ``deep``, they are
    then their own neighbours.
    """
    kept, positions = _index_selection(len(deep.indices), keep)
    neighbors = Neighbors(np.empty((len(kept), k), np.uint32), np.empty((len(kept), k), np.float32))
    incomplete = np.flatnonzero(_fill_filtered(deep, kept, positions, neighbors) < k)
    if len(incomplete):
        assert coordinates is not None
        indices, distances = search_neighbors(
            coordinates,
            k,
            metric=metric,
            queries=kept[incomplete],
            candidates=kept if batch is None else batch,
            include_self=batch is not None,
        )
        neighbors.indices[incomplete] = positions[indices]
        neighbors.distances[incomplete] = distances
    return neighbors


@kernel
def _fill_filtered(
    deep: Neighbors, kept: np.ndarray, positions: np.ndarray, neighbors: Neighbors
) -> np.ndarray:
    counts, depth = np.empty(len(kept), np.uint32), deep.indices.shape[1]
    for row in range(len(kept)):
        point, upcoming, count = kept[row], kept[min(row + 8, len(kept) - 1)], 0
        for offset in (0, 16):
            prefetch(deep.indices, upcoming * depth + offset)
            prefetch(deep.distances, upcoming * depth + offset)
        for rank in range(depth):
            neighbor = positions[deep.indices[point, rank]]
            neighbors.indices[row, count] = np.uint32(neighbor)
            neighbors.distances[row, count] = deep.distances[point, rank]
            count += int(neighbor >= 0)
            if count == neighbors.indices.shape[1]:
                break
        counts[row] = count
    return counts


def build_umap_graph(neighbors: Neighbors) -> Graph:
    """Return the fuzzy union of every point's memberships."""
    indices, outgoing = neighbors.indices, compute_memberships(neighbors.distances)
    graph = Graph.allocate(len(indices), 2 * indices.size)
    _fill_fuzzy_union(indices, outgoing, *transpose_neighbors(indices, outgoing), graph)
    return graph.truncate_edges()


@kernel
def _fill_fuzzy_union(
    indices: np.ndarray,
    outgoing: np.ndarray,
    ends: np.ndarray,
    sources: np.ndarray,
    incoming: np.ndarray,
    graph: Graph,
) -> None:
    """Weigh each edge ``a + b - a * b``, from the memberships in its two directions."""
    n_points, k = indices.shape
    unmatched = np.zeros(n_points, np.float32)
    n_edges = first = np.uint64(0)
    for point in range(n_points):
        for rank in range(k):
            unmatched[indices[point, rank]] = outgoing[point, rank]
        for edge in range(first, np.uint64(ends[point])):
            source, a, b = sources[edge], incoming[edge], unmatched[sources[edge]]
            graph.targets[n_edges], graph.weights[n_edges] = source, a + b - a * b
            n_edges += np.uint64(a + b > 0)
            unmatched[source] = 0
        for rank in range(k):
            target = indices[point, rank]
            graph.targets[n_edges], graph.weights[n_edges] = target, unmatched[target]
            n_edges += np.uint64(unmatched[target] > 0)
            unmatched[target] = 0
        graph.starts[point + 1], first = n_edges, np.uint64(ends[point])


def transpose_neighbors(
    indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the reverse neighbour lists: row ends, ascending sources, and their ``values``."""
    sources, incoming = np.empty(indices.size, np.uint32), np.empty(indices.size, np.float32)
    return _fill_transposed(indices, values, sources, incoming), sources, incoming


@kernel
def _fill_transposed(
    indices: np.ndarray, values: np.ndarray, sources: np.ndarray, incoming: np.ndarray
) -> np.ndarray:
    n_points, k = indices.shape
    ends = np.zeros(n_points, np.uint32)
    for point in range(n_points):
        for rank in range(k):
            ends[indices[point, rank]] += 1
    total = 0
    for point in range(n_points):
        ends[point], total = total, total + ends[point]
    for point in range(n_points):
        for rank in range(k):
            target = indices[point, rank]
            sources[ends[target]], incoming[ends[target]] = point, values[point, rank]
            ends[target] += 1
    return ends
