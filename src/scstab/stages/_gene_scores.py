"""The statistics of ``sc.pp.highly_variable_genes``, computed from column sums.

scanpy's function copies the matrix and is not thread-safe. Tests compare the two gene for gene.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._core.arrays import load_dense
from .._core.errors import UnsupportedError
from .._core.libraries import LIBRARY_LOCK
from .._core.threads import split_range
from ._expression import Expression
from ._normalization import compute_pearson_residuals, invert_values, transform_values

DISPERSION_FLAVORS = ("seurat", "cell_ranger")
COUNT_FLAVORS = ("seurat_v3", "seurat_v3_paper", "pearson_residuals")

_SEURAT_BIN_COUNT = 20
_LOESS_SPANS = (0.3, 0.6, 1.0)
"""scanpy's span, then wider ones for a small batch, whose tied means make the fit singular."""
_NORMAL_MAD = 0.6744897501960817
_PEARSON_THETA = 100
_ENTRIES_PER_BLOCK = 4_000_000


class GeneStatistics(NamedTuple):
    """Arrays of batches × genes."""

    means: np.ndarray
    scores: np.ndarray
    """The normalised dispersions or variances."""


def compute_statistics(
    values: Expression,
    flavor: str,
    batch_codes: np.ndarray | None,
    log_base: float | None,
    *,
    filter_unexpressed_genes: bool,
) -> GeneStatistics:
    """Return the mean and the score of each gene in each batch."""
    if flavor == "seurat":
        values = _invert_logarithm(values, log_base)
    if not values.is_linear:
        values = Expression.from_matrix(values.copy_values())
    batches = [values]
    if batch_codes is not None:
        batches = [values.select_rows(batch_codes == code) for code in np.unique(batch_codes)]
    statistics = []
    for batch in batches:
        means, variances = batch.compute_moments()
        scores = np.zeros(len(means))
        if flavor == "pearson_residuals":  # scanpy takes every batch's bound from the first
            scores = _compute_residual_variances(batch, np.sqrt(len(batches[0].rows)))
        elif flavor in COUNT_FLAVORS:
            scores = _standardize_variances(batch, means, variances)
        # Within a batch, scanpy always omits the unexpressed genes and gives them a score of 0.
        elif (
            is_scored := (means != 0) | (not filter_unexpressed_genes and batch_codes is None)
        ).any():
            means[is_scored], scores[is_scored] = _normalize_dispersions(
                means[is_scored], variances[is_scored], flavor
            )
        statistics.append((means, scores))
    return GeneStatistics(*map(np.array, zip(*statistics, strict=True)))


def _invert_logarithm(values: Expression, base: float | None) -> Expression:
    """Return ``expm1`` of the values, which cancels a pending ``log1p``."""
    pending = values.function
    is_transform = isinstance(pending, partial) and pending.func is transform_values
    if is_transform and pending.args == ("log1p", base) and values.offset is None:  # type: ignore[union-attr]
        return replace(values, function=None)
    return values.map_entries(partial(invert_values, "log1p", base))


def _compute_residual_variances(counts: Expression, clip: float) -> np.ndarray:
    (cell_count, gene_count), totals, variances = counts.shape, counts.sum_rows(), []
    matrix = counts.copy_entries()
    matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsc()
    for start, stop in split_range(gene_count, max(1, _ENTRIES_PER_BLOCK // cell_count)):
        block = Expression.from_matrix(load_dense(matrix[:, start:stop]))
        residuals = compute_pearson_residuals(totals, _PEARSON_THETA, clip, block)
        variances.append(residuals.var(axis=0, dtype=float))
    return np.concatenate(variances)


def _normalize_dispersions(
    means: np.ndarray, variances: np.ndarray, flavor: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means on the flavor's scale, and the dispersions standardised in bins of those."""
    means = np.where(means == 0, 1e-12, means)
    dispersions = variances / means
    if flavor == "seurat":
        means, dispersions = np.log1p(means), np.log(np.where(variances > 0, dispersions, np.nan))
        edges = np.linspace(means.min(), means.max(), _SEURAT_BIN_COUNT + 1)[1:-1]
    else:
        edges = np.percentile(means, np.arange(10, 105, 5))
    bins = np.where(np.isnan(dispersions), -1, np.searchsorted(edges, means))
    scores = np.full(len(means), np.nan)
    for bin_index in np.flatnonzero(np.bincount(bins + 1)[1:]):
        genes = np.flatnonzero(bins == bin_index)
        values = dispersions[genes]
        if flavor == "cell_ranger":
            center = np.median(values)
            spread = np.median(np.abs(values - center)) / _NORMAL_MAD
        else:
            center, spread = (values.mean(), values.std(ddof=1)) if len(values) > 1 else (0, values)
        with np.errstate(divide="ignore", invalid="ignore"):
            scores[genes] = (values - center) / spread
    return means, scores


def _standardize_variances(
    counts: Expression, means: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return the variances of the clipped counts, relative to a loess fit on the means."""
    cell_count, is_variable = len(counts.rows), variances > 0
    if not is_variable.any():
        return np.zeros(len(means))
    expected_variances = np.ones(len(means))
    log_means, log_variances = np.log10(means[is_variable]), np.log10(variances[is_variable])
    expected_variances[is_variable] = 10 ** _fit_loess(log_means, log_variances, cell_count)
    sums, squares = counts.sum_columns(means + np.sqrt(expected_variances * cell_count))
    deviations = cell_count * np.square(means) + squares - 2 * sums * means
    return 1 / ((cell_count - 1) * expected_variances) * deviations


def _fit_loess(log_means: np.ndarray, log_variances: np.ndarray, cell_count: int) -> np.ndarray:
    from skmisc.loess import loess

    for span in _LOESS_SPANS:
        with LIBRARY_LOCK, suppress(ValueError):  # the Fortran code has global state
            model = loess(log_means, log_variances, span=span, degree=2)
            model.fit()
            return np.array(model.outputs.fitted_values)
    raise UnsupportedError(
        f"The loess fit of the gene selection failed on a batch of {cell_count:,} cells. Pass a "
        "larger fraction, or embed='fixed' to keep the stored coordinates."
    )


def select_highest(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the mask of the ``count`` highest scores, including ties with the last."""
    highest = np.sort(scores[~np.isnan(scores)])[-count:]
    return scores >= highest.min(initial=np.inf)


def average_batches(scores: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(scores, axis=0) / (~np.isnan(scores)).sum(axis=0)


def order_by_rank(scores: np.ndarray, count: int, flavor: str) -> np.ndarray:
    ranks = np.ma.masked_greater_equal(np.argsort(np.argsort(-scores, axis=1), axis=1), count)
    median_ranks = np.ma.median(ranks.astype(float), axis=0).filled(np.inf)
    batch_counts = ranks.count(axis=0)
    if flavor == "seurat_v3":
        return np.lexsort((-batch_counts, median_ranks))
    return np.lexsort((median_ranks, -batch_counts))
