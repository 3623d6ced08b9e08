"""Which clusters are adjacent, and whether a density minimum separates them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._core.errors import UnsupportedError
from .._core.labels import Labels
from .._core.states import Separation
from .._kernels.principal_components import compute_pca
from ..metrics._contingency import ContingencyTable
from .density import ClusterMoments, find_density_minimum, project_on_discriminant
from .result import Result

MAX_DENSITY_RATIO = 0.6
MAX_BOUNDARY_CLUSTERS = 500

_MIN_CONNECTIVITY, _MIN_BORDER_SHARE = 0.01, 0.1
_MIN_Z_SCORE, _MIN_Z_SCORE_OF_ALL_BORDER_CELLS = 3, 3.5
_MIN_CELLS_TO_FIT, _MIN_CELLS_TO_DISMISS_MINIMUM = 5, 15
_MAX_DIMENSIONS = 100
_COLUMN_DTYPES = {
    **dict.fromkeys(("cluster", "other"), "str"),
    **dict.fromkeys(("connectivity", "mixed", "density_ratio"), "float"),
    "verdict": "str",
}


class ClusteredGeometry(NamedTuple):
    """The input of the reference's clustering."""

    coordinates: np.ndarray
    """Euclidean, whatever the recipe's metric."""
    graph: sparse.csr_matrix


def _build_table(rows: list[tuple]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(_COLUMN_DTYPES)).astype(_COLUMN_DTYPES)


@dataclass(frozen=True, eq=False)
class Boundaries:
    table: pd.DataFrame = field(default_factory=lambda: _build_table([]))
    """One row per pair of adjacent clusters."""
    unavailable: str = ""
    """Why they could not be measured, in which case the table is empty."""

    def require(self) -> Boundaries:
        """Return the boundaries, or raise if they could not be measured."""
        if self.unavailable:
            raise UnsupportedError(self.unavailable)
        return self

    def build_adjacency(self, labels: Labels, *verdicts: Separation) -> np.ndarray:
        """Return clusters × clusters, by code: whether the pair has one of ``verdicts``."""
        rows, names = self.table[self.table["verdict"].isin(verdicts)], pd.Index(labels.names)
        adjacency = np.zeros((len(names), len(names)), bool)
        adjacency[names.get_indexer(rows["cluster"]), names.get_indexer(rows["other"])] = True
        return adjacency | adjacency.T


def check_cluster_count(labels: Labels) -> None:
    if len(labels.names) > MAX_BOUNDARY_CLUSTERS:
        raise UnsupportedError(
            f"Boundaries and merging are limited to {MAX_BOUNDARY_CLUSTERS} clusters, and there "
            f"are {len(labels.names):,}. Score a coarser clustering."
        )


def build_indicator_matrix(codes: np.ndarray, code_count: int) -> sparse.csr_matrix:
    """Return the one-hot encoding of ``codes``, with an empty row for -1."""
    is_labelled = codes >= 0
    row_starts = np.r_[0, np.cumsum(is_labelled)]
    ones = np.ones(is_labelled.sum(), np.float32)
    return sparse.csr_matrix((ones, codes[is_labelled], row_starts), (len(codes), code_count))


def find_boundaries(
    result: Result, geometry: ClusteredGeometry, max_density_ratio: float = MAX_DENSITY_RATIO
) -> Boundaries:
    table = measure_boundaries(result.labels, geometry, max_density_ratio).table
    names = pd.Index(result.labels.names)
    pairs = np.column_stack([names.get_indexer(table[side]) for side in ("cluster", "other")])
    return Boundaries(table.assign(mixed=_compute_mixing_rates(result, pairs)))


def measure_boundaries(
    labels: Labels, geometry: ClusteredGeometry, max_density_ratio: float = MAX_DENSITY_RATIO
) -> Boundaries:
    """Return every column except ``mixed``, which needs runs and is left NaN."""
    coordinates = _limit_dimensions(geometry.coordinates)
    members = build_indicator_matrix(labels.codes, len(labels.names)).tocsc()
    weights_to_clusters = (geometry.graph @ members).tocsc()
    connectivity, is_adjacent = _compute_connectivity((members.T @ weights_to_clusters).toarray())
    moments = [ClusterMoments.fit(coordinates[cells]) for cells in _list_column_rows(members)]
    border_cells = [
        cells[labels.codes[cells] != code]
        for code, cells in enumerate(_list_column_rows(weights_to_clusters))
    ]

    order = labels.get_ordered_codes()
    rows = []
    for first, second in order[np.argwhere(np.triu(is_adjacent[np.ix_(order, order)], 1))]:
        cells, border_counts = np.unique(
            np.r_[border_cells[first], border_cells[second]], return_counts=True
        )
        is_third_party = ~np.isin(labels.codes[cells], (first, second))
        density_ratio, verdict = _assess_separation(
            moments[first],
            moments[second],
            coordinates[cells[is_third_party]],
            border_counts[is_third_party] == 2,
            max_density_ratio,
        )
        names = labels.names[first], labels.names[second]
        rows.append((*names, connectivity[first, second], np.nan, density_ratio, verdict.value))
    return Boundaries(_build_table(rows))


def _limit_dimensions(coordinates: np.ndarray) -> np.ndarray:
    """Project wide input on its principal axes, since each pair inverts a covariance matrix."""
    if coordinates.shape[1] <= 2 * _MAX_DIMENSIONS:
        return coordinates
    return compute_pca(coordinates, _MAX_DIMENSIONS)


def _list_column_rows(matrix: sparse.csc_matrix) -> list[np.ndarray]:
    return np.split(matrix.indices, matrix.indptr[1:-1])


def _compute_connectivity(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight between two clusters over the lighter one's, and a mask of adjacent pairs.

    That ratio falls as cells are added, so a pair is also adjacent if it accounts for
    ``_MIN_BORDER_SHARE`` of the weight that leaves either cluster.
    """
    weights = weights.astype(np.float64) + weights.T
    between = weights - np.diag(np.diag(weights))
    totals, borders = weights.sum(axis=0), between.sum(axis=0)
    connectivity = np.divide(
        between, np.minimum.outer(totals, totals), out=np.zeros_like(between), where=between > 0
    )
    shares_border = between > _MIN_BORDER_SHARE * np.minimum.outer(borders, borders)
    return connectivity, (connectivity > _MIN_CONNECTIVITY) | shares_border


def _compute_mixing_rates(result: Result, pairs: np.ndarray) -> np.ndarray:
    """Return, per pair, the share of runs in which both have their plurality in one cluster."""
    runs = result.list_runs(*result.rerun_perturbations)
    destinations = np.full((len(runs), len(result.labels.names)), -1)
    for row, run in enumerate(runs):
        table = ContingencyTable(result.get_partition(run).codes, result.labels.codes)
        destinations[row] = table.find_majority_rows()
    first, second = destinations[:, pairs[:, 0]], destinations[:, pairs[:, 1]]
    has_both = (first >= 0) & (second >= 0)
    with np.errstate(invalid="ignore"):
        return (has_both & (first == second)).sum(axis=0) / has_both.sum(axis=0)


def _assess_separation(
    first: ClusterMoments,
    second: ClusterMoments,
    border_coordinates: np.ndarray,
    borders_both: np.ndarray,
    max_density_ratio: float,
) -> tuple[float, Separation]:
    """Return the density ratio and the verdict for one pair.

    ``border_coordinates`` are other clusters' cells next to either. The first count includes those
    in ``borders_both``, or a third cluster between the two would look like empty space. Beside two
    small clusters they can hide a real minimum, so a second count includes all border cells.
    """
    sizes = len(first.residuals), len(second.residuals)
    if min(sizes) < _MIN_CELLS_TO_FIT:
        return np.nan, Separation.TOO_FEW_CELLS
    if np.array_equal(first.mean, second.mean):
        return 1, Separation.NOT_SEPARATED
    positions = project_on_discriminant(first, second, border_coordinates)
    minimum = find_density_minimum(positions[np.r_[np.ones(sum(sizes), bool), borders_both]])
    for candidate, min_z_score in (
        (minimum, _MIN_Z_SCORE),
        (find_density_minimum(positions), _MIN_Z_SCORE_OF_ALL_BORDER_CELLS),
    ):
        if candidate.z_score > min_z_score and candidate.upper_ratio < max_density_ratio:
            return candidate.ratio, Separation.SEPARATED
    has_power = minimum._replace(middle=0).z_score > _MIN_Z_SCORE
    is_ambiguous = min(sizes) < _MIN_CELLS_TO_DISMISS_MINIMUM and minimum.ratio < max_density_ratio
    if has_power and not is_ambiguous:
        return minimum.ratio, Separation.NOT_SEPARATED
    return minimum.ratio, Separation.TOO_FEW_CELLS
