"""Squared Euclidean distances from three points at a time to many targets.

The targets are laid out in *tiles* of dimensions × 16 points. Three points against one tile fill
the vector registers, and each value read from memory serves three distances.
"""

import numpy as np

from .compile import kernel, step
from .lanes import LANES, broadcast, load, store

ROWS_PER_PASS = 3


def to_contiguous_float32(coordinates: np.ndarray) -> np.ndarray:
    """Return ``coordinates`` as the one array type that the kernels are compiled for."""
    return np.require(coordinates, np.float32, ["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])


@kernel
def to_tiles(coordinates: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``rows`` as tiles. Negative rows and the last tile's padding are set to infinity."""
    tiles = np.empty((-(-len(rows) // LANES), coordinates.shape[1], LANES), np.float32)
    for position in range(len(tiles) * LANES):
        row = rows[position] if position < len(rows) else -1
        for dimension in range(coordinates.shape[1]):
            value = coordinates[row, dimension] if row >= 0 else np.inf
            tiles[position // LANES, dimension, position % LANES] = value
    return tiles


@step
def fill_squared_distances(
    coordinates: np.ndarray, rows: np.ndarray, tiles: np.ndarray, out: np.ndarray
) -> None:
    """Fill the three rows of ``out`` for the first three ``rows``, repeating the last if needed.

    Differences are taken directly, so that duplicate points have a distance of exactly 0.
    """
    last, width, n_dimensions = len(rows) - 1, out.shape[1] // LANES, coordinates.shape[1]
    a, b, c = np.uint32(rows[0]), np.uint32(rows[min(1, last)]), np.uint32(rows[min(2, last)])
    for tile in range(len(tiles)):
        to_a = to_b = to_c = broadcast(0.0)
        for dimension in range(n_dimensions):
            others = load(tiles, tile * n_dimensions + dimension)
            from_a = others - broadcast(coordinates[a, dimension])
            from_b = others - broadcast(coordinates[b, dimension])
            from_c = others - broadcast(coordinates[c, dimension])
            to_a, to_b, to_c = (
                to_a + from_a * from_a,
                to_b + from_b * from_b,
                to_c + from_c * from_c,
            )
        store(out, tile, to_a)
        store(out, tile + width, to_b)
        store(out, tile + 2 * width, to_c)
