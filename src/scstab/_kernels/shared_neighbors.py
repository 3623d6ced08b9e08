"""The draws of Steadiness and Cohesiveness (Jeon et al. 2022). W and S are as in ``similarity``."""

import math

import numpy as np

from .coarsening import renumber_labels
from .compile import kernel, prefetch, subkernel
from .kmeans import run_kmeans
from .lanes import LANES, allocate_aligned_rows, broadcast, load, store
from .random import draw_uniform
from .similarity import ALPHA, Similarity, compute_max_entry
from .visiting import sort_by_label


@kernel
def draw_cluster(similarity: Similarity, n_steps: int, state: np.ndarray) -> np.ndarray:
    """Walk breadth first from a random point. Some edge must have a similarity above 0."""
    indices, similarities = similarity.indices, similarity.edge_similarities
    n_points, k = indices.shape
    queue, members = np.empty(n_steps + 1, np.uint32), np.empty(n_steps + 1, np.int64)
    head = tail = 0
    while tail < 2:
        queue[0], head, tail = similarity.positions[int(draw_uniform(state) * n_points)], 0, 1
        while head < tail <= n_steps:
            point, head = queue[head], head + 1
            for edge in range(k):
                queue[tail] = indices[point, edge]
                tail += draw_uniform(state) < similarities[point, edge]
                if tail > n_steps:
                    break
    is_member, n_members = np.zeros(n_points, np.uint8), 0
    for position in range(tail):
        members[n_members] = similarity.points[queue[position]]
        n_members += is_member[queue[position]] == 0
        is_member[queue[position]] = 1
    return members[:n_members]


@kernel
def measure_cluster(
    members: np.ndarray,
    walk_similarity: Similarity,
    split_similarity: Similarity,
    split_coordinates: np.ndarray,
    state: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split a drawn cluster in the opposite representation, and sum its distorted pairs of groups.

    Return each member's group, and for each group the summed ``weight * difference`` and the summed
    weight of the pairs that are farther apart there. This is one call, because threads would lose
    more time to the GIL than its steps take.
    """
    n_groups = max(2, int(math.sqrt(len(members))))
    groups = run_kmeans(split_coordinates, members, n_groups, state)
    order, ends = sort_by_label(groups, n_groups)
    walk_sums = _sum_group_similarities(walk_similarity, members, order, ends)
    split_sums = _sum_group_similarities(split_similarity, members, order, ends)
    k = walk_similarity.indices.shape[1]
    differences, weights = _sum_distorted_pairs(walk_sums, split_sums, ends, k)
    return groups, differences, weights


@subkernel
def _sum_distorted_pairs(
    walk_sums: np.ndarray, split_sums: np.ndarray, ends: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    n_groups, largest = len(ends), compute_max_entry(k)
    differences, weights = np.zeros(n_groups, np.float64), np.zeros(n_groups, np.float64)
    for a in range(n_groups):
        size = np.int64(ends[a]) - (np.int64(ends[a - 1]) if a else 0)
        for b in range(a + 1, n_groups):
            weight = size * (np.int64(ends[b]) - np.int64(ends[b - 1]))
            if walk_sums[a, b] > split_sums[a, b]:
                near, far = (
                    walk_sums[a, b] / (weight * largest),
                    split_sums[a, b] / (weight * largest),
                )
                for group in (a, b):
                    differences[group] += weight * (1 / (far + ALPHA) - 1 / (near + ALPHA))
                    weights[group] += weight
    return differences, weights


@subkernel
def _sum_group_similarities(
    similarity: Similarity, members: np.ndarray, order: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Return ``W Wᵀ`` summed between each two groups, above the diagonal.

    That is the product of their summed rows of W, of which sixteen at a time are made dense.
    """
    n_groups = len(ends)
    starts, columns, values, n_columns = _sum_group_rows(similarity, members, order, ends)
    dense, width = allocate_aligned_rows(n_columns), -(-n_groups // LANES)
    products = np.zeros((n_groups, width * LANES), np.float32)
    for tile in range(width):
        first, stop = tile * LANES, min((tile + 1) * LANES, n_groups)
        for group in range(first, stop):
            for entry in range(starts[group], starts[group + 1]):
                dense[columns[entry], group - first] = values[entry]
        for group in range(stop - 1):
            even_sum = odd_sum = broadcast(0.0)  # independent, so that the additions are pipelined
            for entry in range(starts[group], starts[group + 1]):
                term = broadcast(values[entry]) * load(dense, columns[entry])
                even_sum, odd_sum = odd_sum, even_sum + term
            store(products, group * width + tile, even_sum + odd_sum)
        for column in range(n_columns):
            store(dense, column, broadcast(0.0))
    return products


@subkernel
def _sum_group_rows(
    similarity: Similarity, members: np.ndarray, order: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return the groups' summed rows of W as CSR arrays, with only the used columns numbered."""
    (n_points, k), n_groups = similarity.indices.shape, len(ends)
    starts, columns = np.zeros(n_groups + 1, np.uint32), np.empty(len(members) * k, np.uint32)
    values, row = np.empty(len(members) * k, np.float32), np.zeros(n_points, np.uint32)
    first, n_entries = 0, np.uint64(0)
    for group in range(n_groups):
        for position in range(first, ends[group]):
            upcoming = members[order[min(position + 1, len(order) - 1)]]
            prefetch(similarity.indices, similarity.positions[upcoming] * k)
            neighbors = similarity.indices[similarity.positions[members[order[position]]]]
            for rank in range(k):
                column = columns[n_entries] = neighbors[rank]
                total = row[column]
                row[column], n_entries = total + (k + 1 - rank), n_entries + np.uint64(total == 0)
        for entry in range(np.uint64(starts[group]), n_entries):
            values[entry], row[columns[entry]] = row[columns[entry]], 0
        starts[group + 1], first = n_entries, ends[group]
    return starts, columns, values, renumber_labels(columns[:n_entries])
