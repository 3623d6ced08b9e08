"""Leiden (Traag, Waltman and van Eck 2019) for modularity. Without refinement it is Louvain.

A node of strength s gains ``links - penalty * s * S`` by joining a cluster of strength S to which
its edges weigh ``links``, where ``penalty`` is the resolution over the summed strength.
"""

import numpy as np

from .coarsening import aggregate_edges, aggregate_nodes, refine_partition, renumber_labels
from .compile import kernel
from .graph import Graph
from .moving import CLUSTER, move_nodes
from .nodes import NODE, sum_inner_weights
from .random import create_random_state
from .visiting import sort_by_label

_MAX_ITERATIONS = 100


def run_leiden(
    graph: Graph,
    resolution: float,
    *,
    n_iterations: int,
    seed: int,
    refined: bool = True,
    n_starts: int = 1,
) -> np.ndarray:
    """Return cluster numbers, largest cluster first. ``n_iterations < 0`` runs to convergence.

    Of ``n_starts`` random starts, the first with the highest modularity is returned.
    """
    nodes, state = np.zeros(graph.n_nodes, NODE), create_random_state(seed)
    degrees = sum_inner_weights(graph, nodes).astype(np.float64)
    strengths = degrees + graph.loops
    penalty = resolution / (strengths.sum() or 1.0)
    table, buffers = np.zeros(graph.n_nodes, CLUSTER), _allocate_coarse_graphs(graph)

    def run_start() -> np.ndarray:
        clusters = np.arange(graph.n_nodes, dtype=np.uint32)
        for iteration in range(n_iterations if n_iterations >= 0 else _MAX_ITERATIONS):
            nodes["cluster"] = clusters
            nodes["lead"] = 2 * sum_inner_weights(graph, nodes) - degrees if iteration else -degrees
            clusters, n_moves = _run_iteration(
                graph, strengths, nodes, penalty, state, refined, table, *buffers
            )
            if n_moves == 0:
                break
        return clusters

    def compute_quality(clusters: np.ndarray) -> float:
        nodes["cluster"] = clusters
        expected = penalty * np.square(np.bincount(clusters, strengths)).sum()
        return float(sum_inner_weights(graph, nodes).sum(dtype=np.float64) - expected)

    starts = (run_start() for _ in range(n_starts))
    clusters = next(starts) if n_starts == 1 else max(starts, key=compute_quality)
    by_size = np.argsort(-np.bincount(clusters), kind="stable")
    return np.argsort(by_size).astype(np.int32).take(clusters)


def join_singletons(graph: Graph, clusters: np.ndarray) -> np.ndarray:
    """Move each one-node cluster to the cluster with the highest mean weight to it, as Seurat does.

    ``clusters`` must be numbered by descending size. Ties go to the lowest number.
    """
    clusters, sizes = clusters.copy(), np.bincount(clusters)
    n_targets = np.count_nonzero(sizes > 1)
    if n_targets == 0:
        return clusters
    for node in np.flatnonzero(clusters >= n_targets):
        edges = slice(graph.starts[node], graph.starts[node + 1])
        weights = np.bincount(clusters[graph.targets[edges]], graph.weights[edges], n_targets)
        clusters[node] = np.argmax(weights[:n_targets] / sizes[:n_targets])
        sizes[clusters[node]] += 1
    return clusters


def compute_locality_order(graph: Graph) -> np.ndarray:
    """Return the nodes in an order that keeps neighbours close, by recursive aggregation."""
    strengths, nodes = np.zeros(graph.n_nodes), np.zeros(graph.n_nodes, NODE)
    state, buffers = create_random_state(0), _allocate_coarse_graphs(graph)
    *levels, order = _list_refinements(graph, strengths, nodes, state, *buffers)
    for level in reversed(levels):
        order = sort_by_label(np.argsort(order).astype(np.uint32)[level], len(order))[0]
    return order


def _allocate_coarse_graphs(graph: Graph) -> list[Graph]:
    """Return two buffers, to which successive levels are written in turn."""
    return [Graph.allocate(graph.n_nodes, len(graph.targets)) for _ in range(2)]


@kernel
def _list_refinements(
    graph: Graph,
    strengths: np.ndarray,
    nodes: np.ndarray,
    state: np.ndarray,
    coarse: Graph,
    spare: Graph,
) -> list[np.ndarray]:
    """Return each level's parts without a penalty, up to the level at which none merge."""
    levels = [np.empty(0, np.uint32) for _ in range(0)]
    while True:
        parts = refine_partition(graph, strengths, nodes, 0.0, state)
        levels.append(parts)
        n_parts = renumber_labels(parts)
        if n_parts == len(nodes):
            return levels
        aggregate_edges(graph, parts, n_parts, coarse)
        strengths, nodes = aggregate_nodes(strengths, nodes, parts, n_parts)
        graph, coarse, spare = coarse, spare, coarse


@kernel
def _run_iteration(
    graph: Graph,
    strengths: np.ndarray,
    nodes: np.ndarray,
    penalty: float,
    state: np.ndarray,
    refined: bool,
    table: np.ndarray,
    coarse: Graph,
    spare: Graph,
) -> tuple[np.ndarray, int]:
    """Move, refine and aggregate until every cluster is one node. Refinement keeps it connected.

    All levels are one call, because threads lose more time to the GIL than a small level takes.
    """
    clusters, n_moves = np.empty(len(nodes), np.uint32), 0
    for node in range(len(nodes)):
        clusters[node] = node
    while True:
        n_moves += move_nodes(graph, strengths, nodes, penalty, state, table[: len(nodes)])
        if refined:
            parts = refine_partition(graph, strengths, nodes, penalty, state)
        else:
            parts = np.empty(len(nodes), np.uint32)
            for node in range(len(nodes)):
                parts[node], nodes[node]["lead"] = nodes[node]["cluster"], -strengths[node]
        n_parts = renumber_labels(parts)
        for node in range(len(clusters)):
            clusters[node] = parts[clusters[node]]
        if n_parts == len(nodes):
            return clusters, n_moves
        aggregate_edges(graph, parts, n_parts, coarse)
        strengths, nodes = aggregate_nodes(strengths, nodes, parts, n_parts)
        graph, coarse, spare = coarse, spare, coarse
