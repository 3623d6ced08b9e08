"""Which clusters are adjacent, and whether a density minimum separates them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._core.errors import UnsupportedError
from .._core.labels import Labels
from .._core.states import Separation
from .._kernels.principal_components import compute_pca
from .density import ClusterMoments, DensityMinimum, find_density_minimum, project_on_discriminant

MAX_DENSITY_RATIO = 0.6
MAX_BOUNDARY_CLUSTERS = 500

_MIN_CONNECTIVITY, _MIN_BORDER_SHARE = 0.01, 0.1
_MIN_Z_SCORE, _MIN_Z_SCORE_OF_ALL_BORDER_CELLS = 3, 3.5
_MIN_CELLS_TO_FIT, _MIN_CELLS_TO_DISMISS = 5, 15
_MAX_DIMENSIONS = 100
PAIR_COLUMNS = ("first", "second", "connectivity", "n_between", "n_side")


class ClusteredGeometry(NamedTuple):
    """The input of the reference's clustering."""

    coordinates: np.ndarray
    """Euclidean, whatever the recipe's metric."""
    graph: sparse.csr_matrix


class Boundaries(NamedTuple):
    table: pd.DataFrame
    """One row per pair of adjacent clusters, with the codes ``first`` and ``second``."""

    def build_adjacency(self, labels: Labels, *verdicts: Separation) -> np.ndarray:
        """Return clusters × clusters, by code: whether the pair has one of ``verdicts``."""
        return build_pair_mask(labels, self.table[self.table["verdict"].isin(verdicts)])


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
) -> Boundaries:
    sizes = np.array(list(labels.count_cells().values()))
    return Boundaries(judge_separation(count_pairs(labels, geometry), sizes, max_density_ratio))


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
