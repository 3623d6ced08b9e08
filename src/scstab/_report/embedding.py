"""The data of the interactive embedding, which ``embedding.js`` draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._results.tables import Destinations
from .._summary.result import ResultSummary
from ..pl._data import PlotCoordinates
from ..pl._style import SCORE_COLORMAP
from .tables import ClusterLinks

MAX_DRAWN_CELLS = 30_000
_MAX_CELLS_OVER_PERTURBATIONS = 180_000
"""Bounds the size of the page, which has one list of moved cells per perturbation."""
_MIN_CELLS_PER_CLUSTER, _GRID_SIZE, _SCORE_STEPS = 200, 9_999, 10


def sample_cells(summary: ResultSummary, embedding: PlotCoordinates | None) -> np.ndarray:
    """Return the indices of the cells to draw: a random sample that favours small clusters."""
    if embedding is None:
        return np.array([], int)
    result = summary.result
    limit = min(MAX_DRAWN_CELLS, _MAX_CELLS_OVER_PERTURBATIONS // len(result.perturbations))
    cells = np.flatnonzero(np.isfinite(embedding.coordinates).all(axis=1))
    cells = np.random.default_rng(0).permutation(cells)
    cells = cells[np.argsort(result.labels.codes[cells], kind="stable")]
    codes = result.labels.codes[cells]
    ranks = np.arange(len(cells)) - np.searchsorted(codes, codes)
    quota = min(_MIN_CELLS_PER_CLUSTER, limit // (2 * len(result.sizes)) + 1)
    priorities = np.random.default_rng(0).random(len(cells)) - (ranks < quota)
    return np.sort(cells[np.argsort(priorities)[:limit]])


def build_embedding_data(
    summary: ResultSummary,
    embedding: PlotCoordinates,
    cells: np.ndarray,
    destinations: Mapping[str, Destinations],
    links: ClusterLinks,
    colours: Mapping[str, str],
) -> dict[str, Any]:
    """Return plain lists, in which a cluster is its index in ``links`` and -1 is missing."""
    result = summary.result
    # The destination after the last label is a new cluster.
    indices = np.array([*map(links.indices.get, result.labels.names), len(links.indices), -1])
    scores = np.fmin.reduce(
        [result.compute_cell_means("ecs", name)[cells] for name in result.counted_perturbations]
    )
    x, y = _scale_to_grid(embedding.coordinates[cells]).T
    score_colours = SCORE_COLORMAP((np.arange(_SCORE_STEPS) + 0.5) / _SCORE_STEPS, bytes=True)
    return {
        "name": embedding.name,
        "noun": summary.noun,
        "gridSize": _GRID_SIZE,
        "clusters": [
            {"name": links.short_names[name], "colour": colours[name]} for name in links.indices
        ],
        "scoreColours": [f"#{bytes(colour[:3]).hex()}" for colour in score_colours],
        "x": x.tolist(),
        "y": y.tolist(),
        "cluster": indices[result.labels.codes[cells]].tolist(),
        "score": _to_percentages(scores),
        "confidence": _to_percentages(summary.assignments["confidence"].to_numpy()[cells]),
        "moves": [
            {key: column.tolist() for key, column in moved.items()}
            | {"destination": indices[moved["destination"]].tolist()}
            for moved in map(Destinations.find_moved_cells, destinations.values())
        ],
    }


def _scale_to_grid(coordinates: np.ndarray) -> np.ndarray:
    """Centre the coordinates on a square integer grid, with one scale for both axes."""
    centre = (coordinates.min(axis=0) + coordinates.max(axis=0)) / 2
    extent = np.ptp(coordinates, axis=0).max() or 1
    return np.rint(((coordinates - centre) / extent + 0.5) * _GRID_SIZE).astype(int)


def _to_percentages(values: np.ndarray) -> list[int]:
    """Round down, so that only a perfect score is 100."""
    return np.nan_to_num(np.floor(100 * values.astype(float) + 1e-4), nan=-1).astype(int).tolist()
