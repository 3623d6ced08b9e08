"""Nearest-neighbour search, exact or at a set recall."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._core.threads import map_in_threads, run_in_threads, split_range
from .buckets import Buckets, scan_buckets
from .distance import to_contiguous_float32, to_tiles
from .kmeans import assign_to_centres, update_centres
from .lanes import LANES

EXACT_UP_TO = 25_000
"""The number of queries above which the search is approximate, unless ``exact`` is set."""

_TARGET_RECALL = 0.985
_CALIBRATION_POINTS = 600
_QUERIES_PER_TASK = 1024
_EUCLIDEAN = ("euclidean", "l2", "sqeuclidean")
_ANGULAR = ("cosine", "correlation", "angular")
"""Annoy's ``"angular"`` is the Euclidean distance between unit vectors."""


class Neighbors(NamedTuple):
    """One row per query, nearest first."""

    indices: np.ndarray
    distances: np.ndarray


def to_euclidean(coordinates: np.ndarray, metric: str) -> np.ndarray:
    """Return coordinates whose Euclidean distances rank as ``metric`` does, if there are any."""
    if metric not in _ANGULAR:
        return coordinates
    if metric == "correlation":
        coordinates = coordinates - coordinates.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(coordinates, axis=1, keepdims=True)
    # An all-zero row has no direction. An extra axis puts it at distance 1 from all other rows.
    return np.hstack(
        [coordinates / np.where(lengths > 0, lengths, 1), lengths == 0], dtype=np.float32
    )


def search_neighbors(
    coordinates: np.ndarray,
    k: int,
    *,
    metric: str = "euclidean",
    queries: np.ndarray | None = None,
    candidates: np.ndarray | None = None,
    include_self: bool = False,
    exact: bool = False,
    n_jobs: int | None = 1,
) -> Neighbors:
    """Return the ``k`` nearest of the rows ``candidates`` for each row in ``queries``.

    Both default to every row. A query is its own neighbour only with ``include_self``.
    """
    queries = np.arange(len(coordinates)) if queries is None else queries
    candidates = np.arange(len(coordinates)) if candidates is None else candidates.astype(np.int64)
    if metric not in _EUCLIDEAN + _ANGULAR:
        return _search_with_sklearn(coordinates, k, metric, queries, candidates, include_self)
    coordinates = to_contiguous_float32(to_euclidean(coordinates, metric))
    buckets, point_buckets = _fill_buckets(coordinates, candidates, len(queries), n_jobs)
    search = partial(_search_buckets, coordinates, k=k, include_self=include_self, n_jobs=n_jobs)
    excess_limit = np.inf
    if not exact and len(queries) > EXACT_UP_TO:
        excess_limit = _calibrate_excess_limit(search, coordinates, buckets, point_buckets)
    neighbors = search(buckets, point_buckets, queries, excess_limit)
    if metric in ("cosine", "correlation"):
        np.multiply(neighbors.distances, 0.5, out=neighbors.distances)
    elif metric != "sqeuclidean":
        np.sqrt(neighbors.distances, out=neighbors.distances)
    return neighbors


def _search_with_sklearn(
    coordinates: np.ndarray,
    k: int,
    metric: str,
    queries: np.ndarray,
    candidates: np.ndarray,
    include_self: bool,
) -> Neighbors:
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=k if include_self else k + 1, metric=metric)
    distances, positions = index.fit(coordinates[candidates]).kneighbors(coordinates[queries])
    indices = candidates[positions]
    if not include_self:
        is_other = indices != queries[:, None]
        is_other[is_other.all(axis=1), -1] = False  # many duplicates may displace the query
        indices, distances = indices[is_other].reshape(-1, k), distances[is_other].reshape(-1, k)
    return Neighbors(indices.astype(np.uint32), distances.astype(np.float32))


def _fill_buckets(
    coordinates: np.ndarray, candidates: np.ndarray, n_queries: int, n_jobs: int | None
) -> tuple[Buckets, np.ndarray]:
    """Return buckets of ``candidates`` around k-means centres, and the bucket of every point."""
    size = min(n_queries, len(candidates))
    n_buckets = max(1, min(int(1.5 * size**0.5), size // 150))
    sample = np.random.default_rng(0).permutation(candidates)[: 40 * n_buckets]
    centres = coordinates[sample[:n_buckets]]
    point_buckets = np.zeros(len(coordinates), np.uint32)
    if n_buckets > 1:
        for _ in range(4):
            groups = _find_nearest_centres(coordinates, sample, centres, n_jobs)
            update_centres(coordinates, sample, groups, centres)
        all_rows = np.arange(len(coordinates))
        point_buckets = _find_nearest_centres(coordinates, all_rows, centres, n_jobs)
    candidate_buckets = point_buckets[candidates]
    sizes = np.bincount(candidate_buckets, minlength=n_buckets)
    padding = -sizes % LANES
    members = candidates[_argsort_buckets(candidate_buckets)]
    members = np.insert(members, np.repeat(np.cumsum(sizes), padding), -1)
    starts = np.r_[0, np.cumsum(sizes + padding)] // LANES
    return Buckets(centres, starts, members, to_tiles(coordinates, members)), point_buckets


def _argsort_buckets(point_buckets: np.ndarray) -> np.ndarray:
    """Sort in the smallest integer type, for which numpy uses radix sort."""
    return np.argsort(point_buckets.astype(np.min_scalar_type(point_buckets.max())), kind="stable")


def _find_nearest_centres(
    coordinates: np.ndarray, rows: np.ndarray, centres: np.ndarray, n_jobs: int | None
) -> np.ndarray:
    def assign_span(span: tuple[int, int]) -> np.ndarray:
        return assign_to_centres(to_tiles(coordinates, rows[slice(*span)]), centres)

    n_jobs = n_jobs if len(rows) > 20_000 else 1
    nearest = map_in_threads(assign_span, split_range(len(rows), 63 * LANES), n_jobs)
    return np.concatenate(list(nearest))[: len(rows)]


def _calibrate_excess_limit(
    search: Callable[..., Neighbors],
    coordinates: np.ndarray,
    buckets: Buckets,
    point_buckets: np.ndarray,
) -> float:
    """Return the ``excess_limit`` that reaches the target recall on a sample of queries."""
    sample = np.random.default_rng(0).choice(len(coordinates), _CALIBRATION_POINTS, replace=False)
    single_bucket = buckets._replace(centres=buckets.centres[:1], starts=buckets.starts[[0, -1]])
    exact = search(single_bucket, np.zeros_like(point_buckets), sample, np.inf)
    point, query_centres = coordinates[sample, None], buckets.centres[point_buckets[sample], None]
    neighbor_centres = buckets.centres[point_buckets[exact.indices]]
    excess = np.square(point - neighbor_centres).sum(axis=2) - np.square(point - query_centres).sum(
        axis=2
    )
    radius = exact.distances[:, -1:]
    ratios = np.divide(excess, radius, out=np.zeros_like(excess), where=radius > 0)
    return max(float(np.quantile(ratios, _TARGET_RECALL)), 0.05)


def _search_buckets(
    coordinates: np.ndarray,
    buckets: Buckets,
    point_buckets: np.ndarray,
    queries: np.ndarray,
    excess_limit: float,
    *,
    k: int,
    include_self: bool,
    n_jobs: int | None,
) -> Neighbors:
    neighbors = Neighbors(
        np.empty((len(queries), k), np.uint32), np.empty((len(queries), k), np.float32)
    )

    def search_rows(rows: np.ndarray) -> None:
        points = queries[rows].astype(np.int64)
        neighbors.indices[rows], neighbors.distances[rows] = scan_buckets(
            coordinates, points, buckets, point_buckets[points], k, excess_limit, include_self
        )

    order = _argsort_buckets(point_buckets[queries])
    run_in_threads(search_rows, np.array_split(order, -(-len(order) // _QUERIES_PER_TASK)), n_jobs)
    return neighbors
