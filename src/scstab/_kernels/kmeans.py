"""K-means for thousands of small problems at once.

scikit-learn's holds the GIL for most of a small fit, and its sums depend on the thread count.
"""

import math

import numpy as np

from .compile import kernel, step, subkernel
from .distance import ROWS_PER_PASS, fill_squared_distances, to_tiles
from .lanes import LANES
from .random import draw_uniform

_MAX_ITERATIONS = 50


@subkernel
def run_kmeans(
    coordinates: np.ndarray, rows: np.ndarray, n_groups: int, state: np.ndarray
) -> np.ndarray:
    """Return the group of each of ``rows`` by Lloyd's algorithm. A group may be empty."""
    tiles = to_tiles(coordinates, rows)
    centres = _seed_centres(coordinates, rows, tiles, n_groups, state)
    for _ in range(_MAX_ITERATIONS):
        groups = assign_to_centres(tiles, centres)[: len(rows)]
        if update_centres(coordinates, rows, groups, centres) == 0:
            break
    return groups


@subkernel
def _seed_centres(
    coordinates: np.ndarray, rows: np.ndarray, tiles: np.ndarray, n_centres: int, state: np.ndarray
) -> np.ndarray:
    """Return greedy k-means++ centres: the first is random, each other the best of a few trials."""
    centres = np.empty((n_centres, coordinates.shape[1]), np.float32)
    nearest, cumulative = np.empty(len(rows), np.float32), np.empty(len(rows), np.float64)
    for point in range(len(rows)):
        nearest[point], cumulative[point] = np.inf, point + 1
    trials = np.empty(2 + int(math.log(n_centres)), rows.dtype)
    distances = np.empty((len(trials) + ROWS_PER_PASS, len(tiles) * LANES), np.float32)
    for centre in range(n_centres):
        n_trials = len(trials) if centre else 1
        for trial in range(n_trials):
            trials[trial] = rows[_bisect_right(cumulative, draw_uniform(state) * cumulative[-1])]
        for first in range(0, n_trials, ROWS_PER_PASS):
            fill_squared_distances(coordinates, trials[first:n_trials], tiles, distances[first:])
        best, total = _find_best_trial(distances[:n_trials], nearest), 0.0
        for point in range(len(rows)):
            nearest[point] = min(nearest[point], distances[best, point])
            total = cumulative[point] = total + nearest[point]
        for dimension in range(coordinates.shape[1]):
            centres[centre, dimension] = coordinates[trials[best], dimension]
    return centres


@step
def _find_best_trial(distances: np.ndarray, nearest: np.ndarray) -> int:
    """Return the trial with the lowest sum of distances to the nearest centre."""
    best, lowest_cost = 0, np.inf
    for trial in range(len(distances)):
        cost = 0.0
        for point in range(len(nearest)):
            cost += min(distances[trial, point], nearest[point])
        if cost < lowest_cost:
            best, lowest_cost = trial, cost
    return best


@step
def _bisect_right(ascending: np.ndarray, value: float) -> int:
    low, high = 0, len(ascending) - 1
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] > value:
            high = middle
        else:
            low = middle + 1
    return low


@kernel
def assign_to_centres(tiles: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the index of the nearest centre for each point of ``tiles``."""
    n_points, centre_indices = len(tiles) * LANES, np.empty(ROWS_PER_PASS, np.int64)
    groups, nearest = np.zeros(n_points, np.uint32), np.empty(n_points, np.float32)
    distances = np.empty((ROWS_PER_PASS, n_points), np.float32)
    for point in range(n_points):
        nearest[point] = np.inf
    for first in range(0, len(centres), ROWS_PER_PASS):
        for row in range(ROWS_PER_PASS):
            centre_indices[row] = min(first + row, len(centres) - 1)
        fill_squared_distances(centres, centre_indices, tiles, distances)
        for point in range(n_points):
            group, min_distance = groups[point], nearest[point]
            for row in range(ROWS_PER_PASS):
                group = np.uint32(first + row) if distances[row, point] < min_distance else group
                min_distance = min(min_distance, distances[row, point])
            groups[point], nearest[point] = group, min_distance
    return groups


@kernel
def update_centres(
    coordinates: np.ndarray, rows: np.ndarray, groups: np.ndarray, centres: np.ndarray
) -> float:
    """Put each centre at the mean of its rows, and return the summed squared shift."""
    sums = np.zeros(centres.shape, np.float64)
    sizes = np.zeros(len(centres), np.uint32)
    for position in range(len(rows)):
        row, group = rows[position], groups[position]
        sizes[group] += 1
        for dimension in range(coordinates.shape[1]):
            sums[group, dimension] += coordinates[row, dimension]
    shift = 0.0
    for group in range(len(centres)):
        if sizes[group]:
            for dimension in range(coordinates.shape[1]):
                mean = np.float32(sums[group, dimension] / sizes[group])
                shift += (mean - centres[group, dimension]) ** 2
                centres[group, dimension] = mean
    return shift
