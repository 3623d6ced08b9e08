"""Leiden's refinement and aggregation: clusters split into parts, and each part becomes a node."""

import numpy as np

from .compile import step, subkernel
from .graph import Graph, get_edge_range
from .nodes import NODE, sum_inner_weights
from .random import draw_uniform
from .visiting import draw_visit_order, get_next_node, sort_by_label

_RANDOMNESS = np.float32(0.02 / 2**32)
"""Refinement chooses at random among gains within 0.02, by a 32-bit random number."""
_CLOSED = np.uint32(2**32 - 1)
_SIGN_BIT, _INDEX_MASK = 2**31, 2**32 - 1
_PART = np.dtype([("strength", "f4"), ("to_rest", "f4"), ("open_to", "u4"), ("links", "f4")])
"""One record per part, so that a single cache line holds all of its fields."""


@subkernel
def refine_partition(
    graph: Graph, strengths: np.ndarray, nodes: np.ndarray, penalty: float, state: np.ndarray
) -> np.ndarray:
    """Within each cluster, merge single nodes into parts that are well connected to the rest.

    The weight inside a part is subtracted from its members' leads, so that their sum is the lead of
    the part.
    """
    n = len(nodes)
    totals, table, to_rest = (
        np.zeros(n, np.float64),
        np.zeros(n, _PART),
        sum_inner_weights(graph, nodes),
    )
    parts, adjacent_parts = np.empty(n, np.uint32), np.empty(n, np.uint32)
    for node in range(n):
        totals[nodes[node]["cluster"]] += strengths[node]
    for node in range(n):
        parts[node] = node
        _add_to_part(
            table[node], strengths[node], to_rest[node], nodes[node]["cluster"], totals, penalty
        )
    adjacent_links = np.empty(n, np.float32)
    order, merged = draw_visit_order(n, state), np.zeros(n, np.uint8)
    for position in range(n):
        node = get_next_node(graph, order, position, table, parts)
        if merged[node] or table[node]["open_to"] == _CLOSED:
            continue
        best, links = _find_best_part(
            graph, node, parts, table, penalty, adjacent_parts, adjacent_links, state
        )
        if best != node:
            parts[node], merged[node], merged[best] = best, 1, 1
            strength, weight_change = table[node]["strength"], table[node]["to_rest"] - 2 * links
            nodes[node]["lead"] -= 2 * links
            _add_to_part(
                table[best], strength, weight_change, table[node]["open_to"], totals, penalty
            )
    return parts


@step
def _add_to_part(
    part: np.void, strength: float, to_rest: float, cluster: int, totals: np.ndarray, penalty: float
) -> None:
    """Update a part, which accepts nodes only while it is well connected to its cluster."""
    part["strength"] += strength
    part["to_rest"] += to_rest
    expected = penalty * part["strength"] * (totals[cluster] - part["strength"])
    part["open_to"] = cluster if part["to_rest"] >= expected else _CLOSED


@step
def _find_best_part(
    graph: Graph,
    node: int,
    parts: np.ndarray,
    table: np.ndarray,
    penalty: float,
    adjacent_parts: np.ndarray,
    adjacent_links: np.ndarray,
    state: np.ndarray,
) -> tuple[int, np.float32]:
    """Return the open part with the highest gain (or ``node``) and the node's weight to it.

    A part's first edge takes its ``links``, so its other edges have no gain. Gains are compared by
    their bits, with the sign set for a rejected part, because LLVM would otherwise emit branches.
    """
    first, stop = get_edge_range(graph, node)
    for edge in range(first, stop):
        part_index = adjacent_parts[edge - first] = parts[graph.targets[edge]]
        table[part_index]["links"] += graph.weights[edge]
    salt = np.uint32(draw_uniform(state) * 2**32) | np.uint32(1)
    cluster, cost = table[node]["open_to"], np.float32(penalty * table[node]["strength"])
    best_key = np.int64(0)
    for index in range(stop - first):
        part_index = adjacent_parts[index]
        part = table[part_index]
        adjacent_links[index], part["links"] = part["links"], 0
        gain = adjacent_links[index] - cost * part["strength"]
        noise = _RANDOMNESS * np.float32(np.uint32(part_index * salt + salt))
        sign = ((_get_bits(gain) - 1) | -np.int64(part["open_to"] != cluster)) & _SIGN_BIT
        best_key = max(best_key, (_get_bits(gain + noise) | sign) << 32 | np.int64(index))
    if best_key == 0:
        return node, np.float32(0)
    return adjacent_parts[best_key & _INDEX_MASK], adjacent_links[best_key & _INDEX_MASK]


@step
def _get_bits(value: np.float32) -> np.int64:
    return np.int64(np.float32(value).view(np.uint32))


@subkernel
def renumber_labels(labels: np.ndarray) -> int:
    """Number the labels from 0 in place, and return how many there are."""
    largest = 0
    for label in labels:
        largest = max(largest, label)
    numbers, count = np.zeros(largest + 1, np.uint32), 0
    for node in range(len(labels)):
        if numbers[labels[node]] == 0:
            count += 1
            numbers[labels[node]] = count
        labels[node] = numbers[labels[node]] - 1
    return count


@subkernel
def aggregate_nodes(
    strengths: np.ndarray, nodes: np.ndarray, parts: np.ndarray, n_parts: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the strength and the node of each part, which starts in its members' cluster."""
    coarse_nodes = np.zeros(n_parts, NODE)
    part_strengths, clusters = np.zeros(n_parts, np.float64), np.empty(n_parts, np.uint32)
    for node in range(len(nodes)):
        part_strengths[parts[node]] += strengths[node]
        coarse_nodes[parts[node]]["lead"] += nodes[node]["lead"]
        clusters[parts[node]] = nodes[node]["cluster"]
    renumber_labels(clusters)
    for part in range(n_parts):
        coarse_nodes[part]["cluster"] = clusters[part]
    return part_strengths, coarse_nodes


@subkernel
def aggregate_edges(graph: Graph, parts: np.ndarray, n_parts: int, coarse: Graph) -> None:
    """Write the graph of the parts to the start of the arrays of ``coarse``."""
    members, ends = sort_by_label(parts, n_parts)
    links = np.zeros(n_parts, np.float32)
    first, n_edges = 0, np.uint64(0)
    for part in range(n_parts):
        n_listed = n_edges
        for position in range(first, ends[part]):
            for edge in range(
                *get_edge_range(graph, get_next_node(graph, members, position, parts, parts))
            ):
                target = coarse.targets[n_listed] = parts[graph.targets[edge]]
                links[target] += graph.weights[edge]
                n_listed += np.uint64(target != part)
        links[part] = 0  # the edges inside the part are not listed
        for edge in range(n_edges, n_listed):
            target = coarse.targets[edge]
            weight, links[target] = links[target], 0
            coarse.targets[n_edges], coarse.weights[n_edges] = target, weight
            n_edges += np.uint64(weight > 0)
        coarse.starts[part + 1], first = n_edges, ends[part]
