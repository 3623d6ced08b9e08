"""Which clusters are adjacent, and whether a density minimum separates them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import xlogy

from ..._core.errors import UnsupportedError
from ..._core.labels import Labels
from ..._core.states import Separation
from ..._input.geometry import ClusteredGeometry
from ..._kernels.principal_components import compute_pca

MAX_DENSITY_RATIO = 0.6
MAX_BOUNDARY_CLUSTERS = 500

_MIN_CONNECTIVITY, _MIN_BORDER_SHARE = 0.01, 0.1
_MIN_Z_SCORE, _MIN_Z_SCORE_OF_ALL_BORDER_CELLS = 3, 3.5
_MIN_CELLS_TO_FIT, _MIN_CELLS_TO_DISMISS = 5, 15
_MAX_DIMENSIONS = 100
PAIR_COLUMNS = ("first", "second", "connectivity", "n_between", "n_side")


def build_pair_mask(labels: Labels, pairs: pd.DataFrame) -> np.ndarray:
    """Return clusters × clusters, by code: whether two clusters are a row of ``pairs``."""
    mask = np.zeros((len(labels.names),) * 2, bool)
    mask[pairs["first"], pairs["second"]] = True
    return mask | mask.T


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


def measure_boundaries(
    labels: Labels, geometry: ClusteredGeometry, max_density_ratio: float = MAX_DENSITY_RATIO
) -> pd.DataFrame:
    sizes = np.array(list(labels.count_cells().values()))
    return judge_separation(count_pairs(labels, geometry), sizes, max_density_ratio)


def count_pairs(labels: Labels, geometry: ClusteredGeometry) -> pd.DataFrame:
    """Return the ``PAIR_COLUMNS`` of each pair of adjacent clusters."""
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
        minimum = _count_between(
            moments[first],
            moments[second],
            coordinates[cells[is_third_party]],
            border_counts[is_third_party] == 2,
        )
        rows.append((first, second, connectivity[first, second], *minimum))
    dtypes = dict.fromkeys(PAIR_COLUMNS, int) | {"connectivity": float}
    return pd.DataFrame(rows, columns=PAIR_COLUMNS).astype(dtypes)


def judge_separation(
    pairs: pd.DataFrame, sizes: np.ndarray, max_density_ratio: float
) -> pd.DataFrame:
    """Add the ``verdict``, and the three values that decide it. ``sizes`` is by code."""
    minimum = DensityMinimum(pairs["n_between"].to_numpy(), pairs["n_side"].to_numpy())
    is_small = np.minimum(sizes[pairs["first"]], sizes[pairs["second"]]) < _MIN_CELLS_TO_DISMISS
    has_power = minimum._replace(middle=0).z_score > _MIN_Z_SCORE
    conditions = {
        Separation.SEPARATED: (minimum.z_score > _MIN_Z_SCORE)
        & (minimum.upper_ratio < max_density_ratio),
        Separation.NOT_SEPARATED: has_power & ~(is_small & (minimum.ratio < max_density_ratio)),
    }
    verdicts = np.select(list(conditions.values()), list(conditions), Separation.TOO_FEW_CELLS)
    return pairs.assign(
        density_ratio=minimum.ratio,
        density_ratio_upper=minimum.upper_ratio,
        density_z=minimum.z_score,
        verdict=pd.array(verdicts, "str"),
    )


def find_density_groups(labels: Labels, pairs: pd.DataFrame) -> np.ndarray:
    """Return each cluster's connected component, over the adjacent pairs that are not separated."""
    adjacency = build_pair_mask(labels, pairs[pairs["verdict"] == Separation.NOT_SEPARATED])
    return connected_components(adjacency, directed=False)[1]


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


def _count_between(
    first: ClusterMoments,
    second: ClusterMoments,
    border_coordinates: np.ndarray,
    borders_both: np.ndarray,
) -> DensityMinimum:
    """Return the deeper significant minimum of two counts, or else that of the first count.

    ``border_coordinates`` are other clusters' cells next to either. The first count includes those
    in ``borders_both``, or a third cluster between the two would look like empty space. Beside two
    small clusters they can hide a real minimum, so a second count includes all border cells.
    """
    sizes = len(first.residuals), len(second.residuals)
    if min(sizes) < _MIN_CELLS_TO_FIT:
        return DensityMinimum(0, 0)
    if np.array_equal(first.mean, second.mean):
        return DensityMinimum(sum(sizes), sum(sizes))
    positions = project_on_discriminant(first, second, border_coordinates)
    minima = (
        find_density_minimum(positions[np.r_[np.ones(sum(sizes), bool), borders_both]]),
        find_density_minimum(positions),
    )
    thresholds = _MIN_Z_SCORE, _MIN_Z_SCORE_OF_ALL_BORDER_CELLS
    significant = [item for item, z in zip(minima, thresholds, strict=True) if item.z_score > z]
    return min(significant, key=lambda minimum: minimum.upper_ratio, default=minima[0])


_SHRINKAGE = 0.1
_BIN_WIDTH = 0.025
_BINS_BETWEEN_MEANS, _BINS_OUTSIDE = 40, 40
_WINDOW_BINS = (12, 16, 24)
"""0.3 to 0.6 of the distance between the means. Narrower ones detect sampling noise."""


class ClusterMoments(NamedTuple):
    mean: np.ndarray
    residuals: np.ndarray
    scatter: np.ndarray

    @classmethod
    def fit(cls, coordinates: np.ndarray) -> ClusterMoments:
        mean = coordinates.mean(axis=0, dtype=np.float64).astype(coordinates.dtype)
        residuals = coordinates - mean
        return cls(mean, residuals, residuals.T @ residuals)


class DensityMinimum(NamedTuple):
    """The cell counts of two windows of equal width, or arrays of such counts."""

    middle: Any
    side: Any
    """The smaller of the highest counts on the left and on the right."""

    @property
    def ratio(self) -> Any:
        return self.middle / np.where(self.side, self.side, np.nan)

    @property
    def upper_ratio(self) -> Any:
        """The ratio plus one standard error, since the lowest of many windows is biased low."""
        return self.ratio * np.exp(np.sqrt(1 / (self.middle + 0.5) + 1 / (self.side + 0.5)))

    @property
    def z_score(self) -> Any:
        """The signed root deviance of two Poisson counts, which is also valid for zero."""
        middle, side, total = self.middle, self.side, self.middle + self.side
        deviance = 2 * (xlogy(side, side) + xlogy(middle, middle) - xlogy(total, total / 2))
        return np.sign(side - middle) * np.sqrt(np.maximum(deviance, 0))


def project_on_discriminant(
    first: ClusterMoments, second: ClusterMoments, other_coordinates: np.ndarray
) -> np.ndarray:
    """Return positions on the shrunken linear discriminant, with the two means at 0 and 1.

    Each cell of the two clusters is projected on the discriminant fitted without it. Otherwise any
    two sets of cells would look separated in many dimensions.
    """
    scatter, shift = first.scatter + second.scatter, second.mean - first.mean
    ridge = _SHRINKAGE * np.trace(scatter) / len(shift) + 1e-6 * (shift @ shift)
    precision = np.linalg.inv(scatter + ridge * np.eye(len(shift), dtype=shift.dtype))
    return np.concatenate(
        [
            _project_leave_one_out(first.residuals, shift, precision),
            1 - _project_leave_one_out(second.residuals, -shift, precision),
            (other_coordinates - first.mean) @ (precision @ shift) / (shift @ precision @ shift),
        ]
    )


def _project_leave_one_out(
    residuals: np.ndarray, shift: np.ndarray, precision: np.ndarray
) -> np.ndarray:
    """Remove each cell from its cluster's mean and from the scatter, by Sherman-Morrison."""
    mean_step = 1 / (len(residuals) - 1)
    whitened = residuals @ precision
    leverage, projection = np.einsum("ij,ij->i", whitened, residuals), whitened @ shift
    adjusted = projection + mean_step * leverage
    inflation = (1 + mean_step) / (1 - (1 + mean_step) * leverage)
    distance = shift @ precision @ shift + mean_step * (projection + adjusted)
    distance += inflation * adjusted**2
    return (1 + mean_step) * adjusted * (1 + inflation * leverage) / distance


def find_density_minimum(positions: np.ndarray) -> DensityMinimum:
    """Return the window between the means whose count is most significantly below both sides'."""
    bin_count = _BINS_BETWEEN_MEANS + 2 * _BINS_OUTSIDE
    edges = (np.arange(bin_count + 1) - _BINS_OUTSIDE) * _BIN_WIDTH
    cumulative_counts = np.searchsorted(np.sort(positions), edges)
    candidates = []
    for width in _WINDOW_BINS:
        counts = cumulative_counts[width:] - cumulative_counts[:-width]
        starts = _BINS_OUTSIDE + np.arange(_BINS_BETWEEN_MEANS - width + 1)
        left = np.maximum.accumulate(counts)[starts - width]
        right = np.maximum.accumulate(counts[::-1])[::-1][starts + width]
        candidates.append([counts[starts], np.minimum(left, right)])
    middle, side = np.concatenate(candidates, axis=1)
    best = DensityMinimum(middle, side).z_score.argmax()
    return DensityMinimum(int(middle[best]), int(side[best]))
