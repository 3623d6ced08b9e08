"""Shared-neighbour similarity ``S = W Wᵀ`` over its largest entry, with no N × N matrix.

``W[i, t-th neighbour of i] = k + 1 - t``, so only the neighbour lists are held. The points are
renumbered so that each *block* of sixteen lies close together and shares most of its neighbours.
Its rows of ``S`` are computed at once, one to a lane, and cost little more than one row. ``S`` is
symmetric, so a block omits the columns before its own.
"""

from typing import NamedTuple

import numpy as np

from .._core.threads import run_in_threads, split_range
from .compile import kernel, step, subkernel
from .graph import filter_neighbors, transpose_neighbors
from .lanes import LANES, allocate_aligned_rows, broadcast, compare_less_equal, load, store
from .neighbors import Neighbors

ALPHA = 0.1
"""Two points, or groups, lie ``1 / (S + ALPHA)`` apart."""

_BLOCKS_PER_TASK = 64


class Similarity(NamedTuple):
    """Every field but ``positions`` is indexed by position, and neighbours are positions too."""

    points: np.ndarray
    positions: np.ndarray
    """The inverse of ``points``."""
    indices: np.ndarray
    transposed: tuple[np.ndarray, np.ndarray, np.ndarray]
    edge_similarities: np.ndarray
    """``S`` between each point and each of its neighbours."""
    block_maxima: np.ndarray
    """Each block's highest ``S`` with another point of its own or a later block."""

    def permute(self, permutation: np.ndarray) -> Similarity:
        """Return the similarity of ``coordinates[permutation]``."""
        positions = self.positions[permutation]
        return self._replace(points=np.argsort(positions), positions=positions)


def compute_similarity(neighbors: Neighbors, n_jobs: int | None) -> Similarity:
    n_points, k = neighbors.indices.shape
    points, n_blocks = _order_in_blocks(neighbors.indices), -(-n_points // LANES)
    indices, values = filter_neighbors(neighbors, None, "", points, k)
    del neighbors
    values[:] = np.arange(k + 1, 1, -1)  # W, until it has been transposed
    transposed = transpose_neighbors(indices, values)
    similarity = Similarity(
        points, np.argsort(points), indices, transposed, values, np.zeros(n_blocks)
    )
    spans = split_range(n_blocks, _BLOCKS_PER_TASK)
    run_in_threads(lambda span: _fill_similarities(similarity, *span), spans, n_jobs)
    return similarity


def compute_max_difference(near: Similarity, far: Similarity, n_jobs: int | None) -> float:
    """Return the largest amount by which two points are farther apart in ``far`` than in ``near``.

    Only a pair that is similar enough in ``near`` can exceed the running maximum, so blocks are
    scanned by descending similarity and most are skipped. Which ones depends on the threads, but
    the result does not.
    """
    order, far_rows, maxima = np.argsort(-near.block_maxima), far.positions[near.points], [0.0]

    def scan_blocks(span: tuple[int, int]) -> None:
        blocks = order[slice(*span)]
        maxima.append(_scan_differences(near, far.indices, far_rows, blocks, max(maxima)))

    run_in_threads(scan_blocks, split_range(len(order), _BLOCKS_PER_TASK // 2), n_jobs)
    return max(maxima)


@step
def compute_max_entry(k: int) -> float:
    """Return the largest entry of ``W Wᵀ``: its diagonal, since all rows have the same weights."""
    return (k + 1) * (k + 2) * (2 * k + 3) / 6 - 1


@kernel
def _order_in_blocks(indices: np.ndarray) -> np.ndarray:
    """Fill each block with a seed point and its nearest unassigned neighbours.

    Its next unassigned neighbour seeds the next block, which then finds much of its data in the
    cache.
    """
    points, count = np.empty(len(indices), np.int64), 0
    is_assigned = np.zeros(len(indices), np.uint8)
    for first in range(len(indices)):
        seed_point = first
        while not is_assigned[seed_point]:
            points[count], is_assigned[seed_point], count = seed_point, 1, count + 1
            for neighbor in indices[seed_point]:
                if not is_assigned[neighbor]:
                    if count % LANES == 0:
                        seed_point = neighbor
                        break
                    points[count], is_assigned[neighbor], count = neighbor, 1, count + 1
    return points


@kernel
def _fill_similarities(similarity: Similarity, start: int, stop: int) -> None:
    (n_points, k), (ends, sources, incoming) = similarity.indices.shape, similarity.transposed
    weights, sums = allocate_aligned_rows(n_points), allocate_aligned_rows(n_points)
    largest, values = compute_max_entry(k), similarity.edge_similarities
    for block in range(start, stop):
        first, maximum = block * LANES, np.float32(0)
        reached = _add_rows(similarity, first, weights, sums)
        for point in range(first, min(first + LANES, n_points)):
            for rank in range(k):
                if similarity.indices[point, rank] >= first:
                    entry = sums[similarity.indices[point, rank], point - first]
                    values[point, rank] = entry / largest
            for edge in range(ends[point - 1] if point else np.uint32(0), ends[point]):
                if sources[edge] >= first:
                    entry = sums[sources[edge], point - first]
                    values[sources[edge], k + 1 - np.int64(incoming[edge])] = entry / largest
        for point in reached:
            if compare_less_equal(broadcast(maximum), load(sums, point)):
                for value in sums[point]:
                    maximum = max(maximum, value)
            store(sums, point, broadcast(0.0))
        similarity.block_maxima[block] = maximum / largest


@kernel
def _scan_differences(
    near: Similarity, far: np.ndarray, far_rows: np.ndarray, blocks: np.ndarray, best: float
) -> float:
    """``far_rows`` has the row of ``far`` for each position of ``near``."""
    if near.block_maxima[blocks[0]] < _compute_min_similarity(best):
        return best
    n_points, largest = len(far), compute_max_entry(far.shape[1])
    weights, sums = allocate_aligned_rows(n_points), allocate_aligned_rows(n_points)
    far_sums = np.empty(LANES, np.float32)
    for block in blocks:
        first = block * LANES
        reached = _add_rows(near, first, weights, sums)
        for point in range(first, min(first + LANES, n_points)):
            _set_weights(far[far_rows[point]], point - first, weights, 1)
        for point in reached:
            if compare_less_equal(
                broadcast(_compute_min_similarity(best) * largest), load(sums, point)
            ):
                far_lanes = _multiply_row(far[far_rows[point]], weights)
                if _may_exceed(load(sums, point), far_lanes, largest, best):
                    store(far_sums, 0, far_lanes)
                    for lane in range(len(far_sums)):
                        near_value = sums[point, lane] / largest
                        far_value = far_sums[lane] / largest
                        best = max(best, 1 / (far_value + ALPHA) - 1 / (near_value + ALPHA))
            store(sums, point, broadcast(0.0))
        for point in range(first, min(first + LANES, n_points)):
            _set_weights(far[far_rows[point]], point - first, weights, 0)
    return best


@step
def _may_exceed(near: np.ndarray, far: np.ndarray, largest: float, difference: float) -> int:
    """Return a mask of the lanes that may differ by over ``difference``, without dividing."""
    offset, limit = broadcast(ALPHA * largest), broadcast(0.999 * difference / largest)
    return compare_less_equal(limit * (far + offset) * (near + offset), near - far)


@step
def _compute_min_similarity(difference: float) -> float:
    """Return the lowest ``S`` that allows this ``difference``, with a margin for rounding."""
    return 1 / (1 / ALPHA - difference) - ALPHA - 1e-6


@step
def _set_weights(neighbors: np.ndarray, lane: int, weights: np.ndarray, factor: int) -> None:
    """Write one point's row of W, times ``factor``, to a column of ``weights``."""
    for rank in range(len(neighbors)):
        weights[neighbors[rank], lane] = factor * (len(neighbors) + 1 - rank)


@step
def _multiply_row(neighbors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return one point's row of W times ``weights``."""
    weight, one = broadcast(len(neighbors) + 1), broadcast(1.0)
    even_sum = odd_sum = broadcast(0.0)  # independent sums, so that the additions are pipelined
    for neighbor in neighbors:
        even_sum, odd_sum = odd_sum, even_sum + load(weights, neighbor) * weight
        weight = weight - one
    return even_sum + odd_sum


@subkernel
def _add_rows(
    similarity: Similarity, first: int, weights: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Write the rows of ``W Wᵀ`` from ``first``, without the diagonal, to the columns of ``sums``.

    Return the points from ``first`` on that share a neighbour with the block, and reset ``weights``
    to zero.
    """
    ends, sources, incoming = similarity.transposed
    is_reached, stop = np.zeros(len(ends), np.uint8), min(first + LANES, len(ends))
    for member in range(first, stop):
        _set_weights(similarity.indices[member], member - first, weights, 1)
    for member in range(first, stop):
        for shared in similarity.indices[member]:
            lanes = load(weights, shared)
            if compare_less_equal(broadcast(1.0), lanes):
                store(weights, shared, broadcast(0.0))
                start, edge = ends[shared - 1] if shared else np.uint32(0), ends[shared]
                while edge > start and sources[np.uint32(edge - 1)] >= first:
                    edge = np.uint32(edge - 1)
                    source = sources[edge]
                    store(sums, source, load(sums, source) + lanes * broadcast(incoming[edge]))
                    is_reached[source] = 1
    for member in range(first, stop):
        sums[member, member - first] = 0
    reached, count = np.empty(len(ends), np.uint32), np.uint64(0)
    for point in range(np.uint64(first), np.uint64(len(ends))):
        reached[count], count = point, count + np.uint64(is_reached[point])
    return reached[:count]
