"""UMAP's weights on each point's edges: ``exp(-rate * (distance - nearest))``.

The rate makes them sum to ``log2(k + 1)``. Points are fitted in blocks, one point to a column,
so that the inner loops become vector instructions.
"""

import math

import numpy as np

from .compile import kernel, step, subkernel

_BLOCK_SIZE = 64
_TOLERANCE = 2e-5
_MAX_STEPS = 64
_MAX_DISTANCE = np.finfo(np.float32).max


def compute_memberships(distances: np.ndarray) -> np.ndarray:
    """Return the weight of each entry. The rows of ``distances`` need not be sorted."""
    weights = np.empty(distances.shape, np.float32)
    _fill_memberships(distances, weights)
    return weights


@kernel
def _fill_memberships(distances: np.ndarray, weights: np.ndarray) -> None:
    n_points, k = distances.shape
    for start in range(0, n_points, _BLOCK_SIZE):
        width = min(_BLOCK_SIZE, n_points - start)
        excess, max_rates = np.empty((k, width), np.float32), np.empty(width, np.float64)
        for column in range(width):
            nearest, total = _MAX_DISTANCE, 0.0
            for rank in range(k):
                distance = distances[start + column, rank]
                nearest = min(nearest, distance if distance > 0 else _MAX_DISTANCE)
                total += distance
            for rank in range(k):
                excess[rank, column] = max(distances[start + column, rank] - nearest, np.float32(0))
            max_rates[column] = 1e3 * (k + 1) / total
        fitted = _fit_weights(excess, max_rates)
        for column in range(width):
            for rank in range(k):
                weights[start + column, rank] = fitted[rank, column]


@subkernel
def _fit_weights(excess: np.ndarray, max_rates: np.ndarray) -> np.ndarray:
    """Apply Newton's method to the log of each column's sum, which is convex in the rate."""
    k, width = excess.shape
    target = math.log2(k + 1)
    weights, rates = np.empty((k, width), np.float32), np.zeros(width, np.float32)
    for _ in range(_MAX_STEPS):
        totals, slopes = np.zeros(width, np.float32), np.zeros(width, np.float32)
        for rank in range(k):
            for column in range(width):
                weight = weights[rank, column] = _compute_decay(
                    excess[rank, column] * rates[column]
                )
                totals[column] += weight
                slopes[column] += weight * excess[rank, column]
        changed = False
        for column in range(width):
            total, slope, rate = totals[column], slopes[column], rates[column]
            if total - target > _TOLERANCE and slope > 0:
                newton_step = math.log(total / target) * float(total) / float(slope)
                rates[column] = min(rate + newton_step, max_rates[column])
                changed |= rates[column] != rate
        if not changed:
            break
    return weights


@step
def _compute_decay(x: np.float32) -> np.float32:
    """Return ``exp(-x)`` to 1e-6, as ``(1 / exp(x / 8)) ** 8``. libm's does not vectorise."""
    series = one = np.float32(1)
    for term in (7, 6, 5, 4, 3, 2, 1):
        series = one + series * (x * np.float32(1 / (8 * term)))
    weight = one / series
    for _ in range(3):
        weight *= weight
    return weight
