"""Steadiness and Cohesiveness of two sets of coordinates."""

import math
from dataclasses import dataclass
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import (
    Seed,
    validate_integer,
    validate_positive,
    validate_proportion,
    validate_seed,
)
from .._core.threads import map_in_threads
from .._kernels import shared_neighbors
from .._kernels.distance import to_contiguous_float32
from .._kernels.neighbors import search_neighbors, to_euclidean
from .._kernels.random import create_random_state
from .._kernels.similarity import Similarity, compute_max_difference, compute_similarity

MIN_SNC_POINTS = 10
DEFAULT_DRAW_COUNT, LOCAL_DRAW_COUNT, WALK_RATIO = 150, 1000, 0.3
_DRAWS_PER_TASK = 15


@dataclass(frozen=True)
class LocalScores:
    """One of the two measures, point by point."""

    scores: np.ndarray
    """In [0, 1], high is good. 1 if drawn but never distorted, NaN if never drawn."""
    published: np.ndarray
    """1 minus the summed distortion over the largest point's. It mostly maps ``n_drawn``."""
    n_drawn: np.ndarray
    """The number of draws that contained the point."""
    coverage: float
    """The share of points drawn at least once."""
    split_half: float
    """Pearson's correlation between the scores from the odd and from the even draws."""


@dataclass(frozen=True)
class SNC:
    """What :func:`snc` returns."""

    steadiness: float
    """Low if groups seen in the other representation are not groups in the original."""
    cohesiveness: float
    """Low if groups of the original are split in the other representation."""
    n_draws: int
    """Draws per measure."""
    local_steadiness: LocalScores | None = None
    """With ``local=True``."""
    local_cohesiveness: LocalScores | None = None
    """With ``local=True``."""


class PreparedCoordinates(NamedTuple):
    """The values that depend on one representation only, for reuse across comparisons."""

    coordinates: np.ndarray
    similarity: Similarity

    def permute(self, permutation: np.ndarray) -> PreparedCoordinates:
        return PreparedCoordinates(
            self.coordinates[permutation], self.similarity.permute(permutation)
        )


def snc(
    original: ArrayLike,
    other: ArrayLike,
    *,
    n_draws: int | None = None,
    walk_ratio: float = WALK_RATIO,
    local: bool = False,
    metric: str = "euclidean",
    other_metric: str = "euclidean",
    random_state: Seed = 0,
    n_jobs: int | None = None,
) -> SNC:
    """Steadiness and Cohesiveness (Jeon et al. 2022) of two representations of the same points.

    Each draw takes a cluster by a random walk in one representation and splits it by k-means in the
    opposite one. Two groups lie ``1 / (mean shared-neighbour similarity + 0.1)`` apart, and are
    distorted by how much farther that is in the opposite representation, over the largest such
    difference between two points. A score is ``1 - sum(weight * distortion) / sum(weight)`` over
    the distorted pairs, each weighted by the product of its sizes. Steadiness walks in ``other``,
    cohesiveness in ``original``.

    Time grows with the square of the number of points, and memory with its power 1.5.

    Parameters
    ----------
    original, other
        Points × dimensions, the same points in the same order: 10 or more.
    n_draws
        Draws per measure. By default 150, or 1,000 with ``local=True``.
    walk_ratio
        The length of a walk, as a share of the number of points.
    local
        Also score each point, over the pairs of groups that it took part in.
    metric, other_metric
        The distance under which each representation's neighbours are found.
    random_state
        One seed gives one result, whatever ``n_jobs`` is.
    n_jobs
        Threads. By default one per usable core.

    Examples
    --------
    >>> coordinates = np.random.default_rng(0).normal(size=(200, 5))
    >>> snc(coordinates, coordinates).steadiness
    1.0
    >>> round(snc(coordinates, coordinates[:, :2]).steadiness, 1)
    0.6
    """
    n_draws = validate_snc_settings(n_draws, walk_ratio, local)
    random_state = validate_seed(random_state)
    first = _validate_coordinates("original", original)
    second = _validate_coordinates("other", other)
    if len(first) != len(second):
        raise ValueError(
            f"original has {len(first):,} rows and other has {len(second):,}. They must contain "
            "the same points in the same order."
        )
    return compute_snc(
        prepare_coordinates(first, metric, n_jobs),
        prepare_coordinates(second, other_metric, n_jobs),
        n_draws=n_draws,
        walk_ratio=walk_ratio,
        local=local,
        random_state=random_state,
        n_jobs=n_jobs,
    )


def validate_snc_settings(n_draws: int | None, walk_ratio: float, local: bool) -> int:
    """Return the number of draws."""
    validate_proportion("walk_ratio", validate_positive("walk_ratio", walk_ratio))
    if n_draws is None:
        return LOCAL_DRAW_COUNT if local else DEFAULT_DRAW_COUNT
    return validate_integer("n_draws", n_draws)


def _validate_coordinates(name: str, values: ArrayLike) -> np.ndarray:
    coordinates = np.asarray(values, dtype=np.float64)
    if coordinates.ndim != 2 or not coordinates.shape[1]:
        raise ValueError(
            f"{name} must be points × dimensions, but its shape is {coordinates.shape}."
        )
    if n_nonfinite := np.count_nonzero(~np.isfinite(coordinates).all(axis=1)):
        raise ValueError(
            f"{name} has NaN or infinity in {n_nonfinite:,} rows. Drop those rows from both arrays."
        )
    return coordinates


def prepare_coordinates(
    coordinates: np.ndarray, metric: str, n_jobs: int | None
) -> PreparedCoordinates:
    if len(coordinates) < MIN_SNC_POINTS:
        raise ValueError(
            f"Steadiness and Cohesiveness need at least {MIN_SNC_POINTS} points, "
            f"not {len(coordinates)}."
        )
    k = math.isqrt(len(coordinates))
    similarity = compute_similarity(
        search_neighbors(coordinates, k, metric=metric, exact=True, n_jobs=n_jobs), n_jobs
    )
    if not similarity.edge_similarities.any():
        raise ValueError("No point shares a neighbour with its neighbours. Use more points.")
    return PreparedCoordinates(to_contiguous_float32(to_euclidean(coordinates, metric)), similarity)


def compute_snc(
    original: PreparedCoordinates,
    other: PreparedCoordinates,
    *,
    n_draws: int = DEFAULT_DRAW_COUNT,
    walk_ratio: float = WALK_RATIO,
    local: bool = False,
    random_state: int,
    n_jobs: int | None,
) -> SNC:
    n_points = len(original.coordinates)
    max_compression = compute_max_difference(other.similarity, original.similarity, n_jobs)
    max_stretch = compute_max_difference(original.similarity, other.similarity, n_jobs)
    n_steps = max(1, int(walk_ratio * n_points))
    seeds = [[(random_state, measure, draw) for draw in range(n_draws)] for measure in (0, 1)]
    steadiness, local_steadiness = _compute_measure(
        other, original, max_compression, n_steps, seeds[0], local, n_jobs
    )
    cohesiveness, local_cohesiveness = _compute_measure(
        original, other, max_stretch, n_steps, seeds[1], local, n_jobs
    )
    return SNC(steadiness, cohesiveness, n_draws, local_steadiness, local_cohesiveness)


def _compute_measure(
    walked: PreparedCoordinates,
    opposite: PreparedCoordinates,
    scale: float,
    n_steps: int,
    seeds: list[tuple[int, int, int]],
    local: bool,
    n_jobs: int | None,
) -> tuple[float, LocalScores | None]:
    def measure_batch(batch: tuple[tuple[int, int, int], ...]) -> list[tuple[np.ndarray, ...]]:
        return list(map(measure_draw, batch))

    def measure_draw(seed: tuple[int, int, int]) -> tuple[np.ndarray, ...]:
        state = create_random_state(*seed)
        members = shared_neighbors.draw_cluster(walked.similarity, n_steps, state)
        return members, *shared_neighbors.measure_cluster(
            members, walked.similarity, opposite.similarity, opposite.coordinates, state
        )

    # Odd and even draws are kept apart, for the split-half correlation.
    distortion, weight, n_drawn = np.zeros((3, 2, len(walked.coordinates)))
    total_distortion = total_weight = 0.0
    batches = map_in_threads(measure_batch, batched(seeds, _DRAWS_PER_TASK, strict=False), n_jobs)
    for draw_index, (members, groups, differences, weights) in enumerate(
        chain.from_iterable(batches)
    ):
        distortions = differences / (scale or 1.0)
        total_distortion += distortions.sum()
        total_weight += weights.sum()
        if local:
            distortion[draw_index % 2][members] += distortions[groups]
            weight[draw_index % 2][members] += weights[groups]
            n_drawn[draw_index % 2][members] += 1
    score = float(1 - total_distortion / total_weight) if total_weight else 1.0
    return score, _compute_local_scores(distortion, weight, n_drawn) if local else None


def _compute_local_scores(
    distortion: np.ndarray, weight: np.ndarray, n_drawn: np.ndarray
) -> LocalScores:
    # Rows: the even draws, the odd draws, all.
    distortion, weight, n_drawn = (
        np.vstack([halves, halves.sum(axis=0)]) for halves in (distortion, weight, n_drawn)
    )
    scores = np.where(n_drawn > 0, 1 - distortion / np.maximum(weight, 1), np.nan).clip(0, 1)
    halves = scores[:2, (n_drawn > 0).all(axis=0)]
    varies = halves.size > 0 and np.ptp(halves, axis=1).all()
    return LocalScores(
        scores=scores[2],
        published=1 - distortion[2] / (distortion[2].max() or 1.0),
        n_drawn=n_drawn[2].astype(np.int64),
        coverage=float((n_drawn[2] > 0).mean()),
        split_half=float(np.corrcoef(halves)[0, 1]) if varies else np.nan,
    )
