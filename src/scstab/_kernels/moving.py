"""Leiden's local moving: each node moves to the cluster with the highest modularity gain."""

import numpy as np

from .compile import step, subkernel
from .graph import Graph, get_edge_range
from .visiting import draw_visit_order, get_next_node

CLUSTER = np.dtype([("strength", "f8"), ("links", "f4"), ("size", "u4")])
"""One record per cluster, so that a single cache line holds all of its fields."""
_LEAD_PER_WEIGHT = np.array([1, -1, -2], np.float32)
"""For a neighbour in the cluster that a node joins, in a third one, and in the one it leaves."""


@subkernel
def move_nodes(
    graph: Graph,
    strengths: np.ndarray,
    nodes: np.ndarray,
    penalty: float,
    state: np.ndarray,
    table: np.ndarray,
) -> int:
    """Move each node to its best cluster, revisiting the neighbours of those that moved.

    ``table`` is a buffer with one ``CLUSTER`` per node.
    """
    n = len(nodes)
    queue, next_queue = draw_visit_order(n, state), np.empty(n, np.uint32)
    empty_clusters, adjacent_clusters, settled = (
        np.empty(n + 1, np.uint32),
        np.empty(n, np.uint32),
        np.zeros(n, np.uint8),
    )
    n_empty, n_queued, n_moves = (
        _fill_cluster_table(strengths, nodes, table, empty_clusters),
        np.uint32(n),
        0,
    )
    while n_queued:
        current_queue, n_queued = queue[:n_queued], np.uint32(0)
        for position in range(len(current_queue)):
            node = get_next_node(graph, current_queue, position, strengths, nodes)
            current, strength, settled[node] = nodes[node]["cluster"], strengths[node], 1
            cost = penalty * strength
            if nodes[node]["lead"] >= cost * (table[current]["strength"] - strength):
                continue
            best, gain = _find_best_cluster(graph, node, nodes, cost, table, adjacent_clusters)
            if gain < 0 and table[current]["size"] > 1:
                best, gain = empty_clusters[n_empty - 1], 0.0
            current_gain = table[current]["links"] - cost * (table[current]["strength"] - strength)
            # The tolerance keeps rounding errors from moving a node back and forth.
            if best == current or gain <= current_gain + 1e-6 * strength:
                _update_lead(graph, node, nodes, table, adjacent_clusters)
                continue
            n_empty -= table[best]["size"] == 0
            _add_to_cluster(table[best], strength, 1)
            _add_to_cluster(table[current], -strength, -1)
            empty_clusters[n_empty], n_moves = current, n_moves + 1
            n_empty += table[current]["size"] == 0
            n_queued = _move_node(
                graph, node, best, nodes, table, adjacent_clusters, settled, next_queue, n_queued
            )
        queue, next_queue = next_queue, queue
    return n_moves


@step
def _add_to_cluster(cluster: np.void, strength: float, size: int) -> None:
    cluster["strength"] += strength
    cluster["size"] = np.int64(cluster["size"]) + size


@step
def _fill_cluster_table(
    strengths: np.ndarray, nodes: np.ndarray, table: np.ndarray, empty_clusters: np.ndarray
) -> int:
    """Fill ``table``, push the empty clusters on ``empty_clusters``, and return their count."""
    for cluster in range(len(table)):
        table[cluster]["strength"], table[cluster]["size"] = 0, 0
    for node in range(len(nodes)):
        _add_to_cluster(table[nodes[node]["cluster"]], strengths[node], 1)
    n_empty = 0
    for cluster in range(len(table)):
        empty_clusters[n_empty] = cluster
        n_empty += table[cluster]["size"] == 0
    return n_empty


@step
def _find_best_cluster(
    graph: Graph,
    node: int,
    nodes: np.ndarray,
    cost: float,
    table: np.ndarray,
    adjacent_clusters: np.ndarray,
) -> tuple[int, float]:
    """Sum the node's edge weights by cluster, and return the best cluster with its gain.

    The cluster of each edge is written to ``adjacent_clusters``. The sums only grow, so the running
    maximum is the final maximum.
    """
    first, stop = get_edge_range(graph, node)
    best, best_gain = nodes[node]["cluster"], -np.inf
    for edge in range(first, stop):
        cluster_index = adjacent_clusters[edge - first] = nodes[graph.targets[edge]]["cluster"]
        cluster = table[cluster_index]
        cluster["links"] += graph.weights[edge]
        gain = cluster["links"] - cost * cluster["strength"]
        best, best_gain = cluster_index if gain > best_gain else best, max(gain, best_gain)
    return best, best_gain


@step
def _pop_links(cluster: np.void) -> np.float32:
    links, cluster["links"] = cluster["links"], 0
    return links


@step
def _update_lead(
    graph: Graph, node: int, nodes: np.ndarray, table: np.ndarray, adjacent_clusters: np.ndarray
) -> None:
    """Store the lead of a node that does not move, and reset all ``links`` to zero."""
    first, stop = get_edge_range(graph, node)
    inner_links, max_other_links = _pop_links(table[nodes[node]["cluster"]]), np.float32(0)
    for index in range(stop - first):
        max_other_links = max(max_other_links, _pop_links(table[adjacent_clusters[index]]))
    nodes[node]["lead"] = inner_links - max_other_links


@step
def _move_node(
    graph: Graph,
    node: int,
    destination: int,
    nodes: np.ndarray,
    table: np.ndarray,
    adjacent_clusters: np.ndarray,
    settled: np.ndarray,
    queue: np.ndarray,
    end: np.uint32,
) -> np.uint32:
    """Move the node, update its and its neighbours' leads, and queue those outside ``destination``.

    The queue is written unconditionally and ``end`` advanced conditionally, which avoids an
    unpredictable branch. A round's last node is never in the next round, so the extra write has a
    slot.
    """
    first, stop = get_edge_range(graph, node)
    origin, inner_links, max_other_links = (
        nodes[node]["cluster"],
        _pop_links(table[destination]),
        np.float32(0),
    )
    for edge in range(first, stop):
        neighbor, cluster, weight = (
            graph.targets[edge],
            adjacent_clusters[edge - first],
            graph.weights[edge],
        )
        max_other_links, outside = (
            max(max_other_links, _pop_links(table[cluster])),
            np.uint8(cluster != destination),
        )
        nodes[neighbor]["lead"] += weight * _LEAD_PER_WEIGHT[outside + np.uint8(cluster == origin)]
        unsettled = settled[neighbor] & outside
        queue[end], end = neighbor, np.uint32(end + unsettled)
        settled[neighbor] ^= unsettled
    nodes[node]["cluster"], nodes[node]["lead"] = destination, inner_links - max_other_links
    return end
