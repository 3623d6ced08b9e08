"""Neighbour search through buckets, each of which holds the points nearest to its centre.

A query's *excess* for a bucket is its squared distance to that centre minus that to the centre of
its own bucket. The bucket lies beyond the plane halfway between the two centres, at a distance of
the excess over twice the distance between the centres, so most buckets are never read. That search
is exact. A finite ``excess_limit`` also skips a bucket whose excess is above that multiple of the
current k-th squared distance.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .compile import kernel, step, subkernel
from .distance import ROWS_PER_PASS, fill_squared_distances, to_tiles
from .lanes import LANES, broadcast, compare_less_equal, find_lowest_bit, load

_TILES_PER_PASS = 16
_MAX_DISTANCE = np.finfo(np.float32).max
_INDEX_BITS = np.uint64(32)


class Buckets(NamedTuple):
    centres: np.ndarray
    starts: np.ndarray
    """Bucket b holds ``tiles[starts[b]:starts[b + 1]]``."""
    members: np.ndarray
    """The point in each lane of each tile, or -1."""
    tiles: np.ndarray


class _Candidates(NamedTuple):
    """For each query, the unordered points that may be among its k nearest."""

    k: int
    include_self: bool
    entries: np.ndarray
    """Distance and index in one integer: one comparison, and ties go to the lower index."""
    counts: np.ndarray
    radii: np.ndarray
    """The k-th distance at the last call of ``_keep_nearest``."""

    def select_queries(self, rows: slice) -> _Candidates:
        return self._replace(
            entries=self.entries[rows], counts=self.counts[rows], radii=self.radii[rows]
        )


def scan_buckets(
    coordinates: np.ndarray,
    queries: np.ndarray,
    buckets: Buckets,
    query_buckets: np.ndarray,
    k: int,
    excess_limit: float,
    include_self: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return indices and squared distances. Queries are sorted by bucket, and share its reads."""
    bucket_indices, starts = np.unique(query_buckets, return_index=True)
    offsets = buckets.centres - buckets.centres[bucket_indices, None]
    centre_distances = np.sqrt(np.einsum("qbd,qbd->qb", offsets, offsets))
    is_query_bucket = np.arange(len(buckets.centres)) == bucket_indices[:, None]
    orders = np.argsort(np.where(is_query_bucket, -1, centre_distances), kind="stable")
    candidates = _Candidates(
        int(k),
        include_self,
        np.empty((len(queries), 2 * k + _TILES_PER_PASS * LANES), np.uint64),
        np.zeros(len(queries), np.int64),
        np.full(len(queries), _MAX_DISTANCE),
    )
    limit = np.float32(min(excess_limit, float(_MAX_DISTANCE)))
    for span, order, distances in zip(
        pairwise([*starts, len(queries)]), orders, centre_distances, strict=True
    ):
        rows = slice(*span)
        selected = candidates.select_queries(rows)
        _scan_buckets(coordinates, queries[rows], buckets, order, distances, limit, selected)
    if (candidates.counts < k).any():
        raise ValueError("Distances between these coordinates overflow float32. Rescale them.")
    entries = np.sort(candidates.entries[:, :k], axis=1)
    return entries.astype(np.uint32), (entries >> _INDEX_BITS).astype(np.uint32).view(np.float32)


@kernel
def _scan_buckets(
    coordinates: np.ndarray,
    queries: np.ndarray,
    buckets: Buckets,
    order: np.ndarray,
    centre_distances: np.ndarray,
    excess_limit: np.float32,
    candidates: _Candidates,
) -> None:
    query_tiles = to_tiles(coordinates, queries)
    width = len(query_tiles) * LANES
    to_centres, to_query_centre = (
        np.empty((ROWS_PER_PASS, width), np.float32),
        np.empty(width, np.float32),
    )
    margins, active_queries = np.ones(width, np.float32), np.empty(width, np.int64)
    rows, distances = (
        np.empty(width, np.int64),
        np.empty((ROWS_PER_PASS, _TILES_PER_PASS * LANES), np.float32),
    )
    for rank in range(len(order)):
        if rank % ROWS_PER_PASS == 0:
            fill_squared_distances(buckets.centres, order[rank:], query_tiles, to_centres)
        bucket, to_centre = order[rank], to_centres[rank % ROWS_PER_PASS]
        if rank == 0:
            for query in range(width):
                to_query_centre[query] = to_centre[query]
        _fill_margins(
            to_centre,
            to_query_centre,
            candidates.radii,
            centre_distances[bucket],
            excess_limit,
            margins,
        )
        n_active = _list_active_queries(margins, queries, active_queries, rows)
        for start in range(buckets.starts[bucket], buckets.starts[bucket + 1], _TILES_PER_PASS):
            stop = min(start + _TILES_PER_PASS, buckets.starts[bucket + 1])
            tiles, members = (
                buckets.tiles[start:stop],
                buckets.members[start * LANES : stop * LANES],
            )
            for position in range(n_active):
                row = position % ROWS_PER_PASS
                if row == 0:
                    fill_squared_distances(coordinates, rows[position:n_active], tiles, distances)
                _add_candidates(
                    candidates, active_queries[position], rows[position], distances[row], members
                )
    for query in range(len(queries)):
        if candidates.counts[query] > candidates.k:
            _keep_nearest(candidates, query)


@step
def _fill_margins(
    to_centre: np.ndarray,
    to_query_centre: np.ndarray,
    radii: np.ndarray,
    centre_distance: np.float32,
    excess_limit: np.float32,
    margins: np.ndarray,
) -> None:
    """Set a positive margin for each query that can skip the bucket, allowing for rounding."""
    for query in range(len(radii)):
        excess = to_centre[query] * np.float32(0.99999) - to_query_centre[query]
        to_plane = np.float32(2.002) * centre_distance * np.sqrt(radii[query])
        margins[query] = excess - min(to_plane, excess_limit * radii[query])


@step
def _list_active_queries(
    margins: np.ndarray, queries: np.ndarray, active_queries: np.ndarray, rows: np.ndarray
) -> int:
    """List the positions and rows of the queries that must read the bucket. Return their count."""
    count = 0
    for tile in range(len(margins) // LANES):
        bits = compare_less_equal(load(margins, tile), broadcast(0.0))
        while bits:
            query = tile * LANES + find_lowest_bit(bits)
            active_queries[count], rows[count] = query, queries[query]
            count, bits = count + 1, bits & (bits - 1)
    return count


@step
def _add_candidates(
    candidates: _Candidates, query: int, query_row: int, distances: np.ndarray, members: np.ndarray
) -> None:
    excluded = -1 if candidates.include_self else query_row
    count, radius = candidates.counts[query], broadcast(candidates.radii[query])
    for tile in range(len(members) // LANES):
        bits = compare_less_equal(load(distances, tile), radius)
        while bits:
            position, bits = np.uint64(tile * LANES + find_lowest_bit(bits)), bits & (bits - 1)
            distance = np.uint64(np.float32(distances[position]).view(np.uint32))
            candidates.entries[query, count] = distance << _INDEX_BITS | np.uint64(
                members[position]
            )
            count += int(members[position] != excluded)
    candidates.counts[query] = count
    if count > candidates.k + candidates.k // 4:
        _keep_nearest(candidates, query)


@subkernel
def _keep_nearest(candidates: _Candidates, query: int) -> None:
    """Keep the k smallest entries, by a branchless quickselect."""
    entries, last = candidates.entries[query], candidates.k - 1
    low, high = np.int64(0), candidates.counts[query] - 1
    while low < high:
        middle, split = (low + high) // 2, np.uint64(low)
        pivot, entries[middle] = entries[middle], entries[high]
        for position in range(np.uint64(low), np.uint64(high)):
            entry = entries[position]
            entries[position], entries[split] = entries[split], entry
            split += np.uint64(entry < pivot)
        entries[high], entries[split] = entries[split], pivot
        low = np.int64(split) + 1 if np.int64(split) <= last else low
        high = np.int64(split) - 1 if np.int64(split) >= last else high
    candidates.counts[query] = candidates.k
    candidates.radii[query] = np.uint32(entries[last] >> _INDEX_BITS).view(np.float32)
