"""The order in which Leiden's steps visit the nodes."""

import numpy as np

from .compile import kernel, prefetch, step, subkernel
from .graph import Graph
from .random import draw_uniform

MAX_NODES_IN_CACHE = 20_000
"""The number of nodes up to which their order in memory hardly affects the speed."""

_SWEEP_COUNT = 16


@subkernel
def draw_visit_order(n: int, state: np.ndarray) -> np.ndarray:
    """Return an order that visits each node in a random one of several sweeps through memory.

    Two nodes come in random order unless they share a sweep. Where neighbours lie close in memory,
    a sweep finds them in the cache.
    """
    n_sweeps = _SWEEP_COUNT if n > MAX_NODES_IN_CACHE else 4 * n + 1024
    sweeps = np.empty(n, np.uint32)
    for node in range(n):
        sweeps[node] = draw_uniform(state) * n_sweeps
    return sort_by_label(sweeps, n_sweeps)[0]


@step
def get_next_node(
    graph: Graph,
    order: np.ndarray,
    position: int,
    first_array: np.ndarray,
    second_array: np.ndarray,
) -> int:
    """Return ``order[position]``, and prefetch the edges and array entries of the next nodes."""
    last = len(order) - 1
    upcoming, later = order[min(position + 6, last)], order[min(position + 12, last)]
    prefetch(graph.starts, later)
    prefetch(first_array, upcoming)
    prefetch(second_array, upcoming)
    for offset in (0, 16, 32):
        prefetch(graph.targets, graph.starts[upcoming] + offset)
        prefetch(graph.weights, graph.starts[upcoming] + offset)
    return order[position]


@kernel
def sort_by_label(labels: np.ndarray, n_labels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes sorted by label, and the end index of each label."""
    ends = np.zeros(n_labels, np.uint32)
    for label in labels:
        ends[label] += 1
    total = 0
    for label in range(n_labels):
        ends[label], total = total, total + ends[label]
    members = np.empty(len(labels), np.uint32)
    for node in range(len(labels)):
        members[ends[labels[node]]] = node
        ends[labels[node]] += 1
    return members, ends
