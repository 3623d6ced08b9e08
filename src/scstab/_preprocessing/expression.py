"""Expression values with their normalisation and logarithm, and the inversion of those steps."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import sparse

from .._kernels.sparse_rows import ScaledRows
from .._kernels.thinning import sample_binomial
from ..stages._cells import Thinning

MEDIAN: Literal["median"] = "median"
"""The ``target_sum`` that scanpy calls ``None``: the median of the cells' total counts."""

_RELATIVE_TOLERANCE = 1e-4
_SAMPLED_CELL_COUNT = 200


@dataclass(frozen=True, eq=False)
class Expression:
    """Cells × genes on a linear scale, and the steps that turn them into the input of scaling."""

    matrix: sparse.csr_matrix
    """It may share memory with the user's matrix, so it is never modified."""
    is_counts: bool = False
    target_sum: float | Literal["median"] | None = None
    """The total to which each cell is normalised, or ``None`` for no such step."""
    cell_factors: np.ndarray | None = None
    """Each cell's multiplier, if the stored normalisation gave the cells no common total."""
    log_base: float | None = None
    """The base of ``log1p``, or ``None`` for no logarithm."""

    @cached_property
    def totals(self) -> np.ndarray:
        return _sum_rows(self.matrix)

    def select_counts(self, rows: np.ndarray) -> ScaledRows:
        return ScaledRows(self.matrix, rows, np.ones(len(rows)))

    def normalize(self, rows: np.ndarray) -> ScaledRows:
        """Return the normalised values of ``rows``, before the logarithm."""
        if self.cell_factors is not None:
            return ScaledRows(self.matrix, rows, self.cell_factors[rows])
        if self.target_sum is None:
            return self.select_counts(rows)
        totals = self.totals[rows]
        target_sum = compute_median_total(totals) if self.target_sum == MEDIAN else self.target_sum
        return ScaledRows(self.matrix, rows, target_sum / np.maximum(totals, 1))

    def compute_values(self, rows: np.ndarray, gene_mask: np.ndarray) -> sparse.csr_matrix:
        """Return a log-normalised copy. Totals include the genes outside ``gene_mask``."""
        values = self.normalize(rows).extract_columns(gene_mask)
        if self.log_base is not None:
            np.log1p(values.data, out=values.data)
            values.data /= np.float32(np.log(self.log_base))
        return values

    def thin(self, thinning: Thinning) -> Expression:
        thinned = replace(self, matrix=thin_matrix(self.matrix, thinning))
        if self.cell_factors is None:
            return thinned
        depth_ratios = self.totals / np.maximum(thinned.totals, 1)
        return replace(thinned, cell_factors=self.cell_factors * depth_ratios)


def compute_median_total(totals: np.ndarray) -> float:
    return float(np.median(totals[totals > 0])) if totals.any() else 1.0


def thin_matrix(counts: Any, thinning: Thinning) -> Any:
    """Return a copy that keeps each molecule with probability ``thinning.fraction``."""
    thinned = counts.copy()
    if thinning.fraction == 1:
        return thinned
    generator = np.random.default_rng(thinning.seed)
    if sparse.issparse(thinned):
        thinned.data = sample_binomial(thinned.data, thinning.fraction, generator)
        thinned.eliminate_zeros()
    else:
        thinned[counts > 0] = sample_binomial(counts[counts > 0], thinning.fraction, generator)
    return thinned


def invert_log_normalization(
    log_values: sparse.csr_matrix,
    recorded_base: float,
    stored_counts: Iterable[sparse.csr_matrix],
    rows: np.ndarray,
) -> Expression:
    """Return the expression that gives ``log_values``, from counts if those can be determined.

    The counts are the first of ``stored_counts`` that is proportional to the normalised values in
    a sample of the cells. Without one, each cell's smallest value is tested as that of a single
    molecule. ``target_sum`` is the median only if it equals that of the cells in ``rows``.
    """
    log_base = _infer_log_base(log_values, recorded_base)
    counts = next(
        (matrix for matrix in stored_counts if _is_proportional(matrix, log_values, log_base)), None
    )
    if counts is None:
        normalized = _exponentiate(log_values, log_base)
        if (counts := _recover_counts(normalized)) is None:
            return Expression(normalized, log_base=log_base)
    expression = Expression(counts, is_counts=True, log_base=log_base)
    # Each cell's values are one multiple of its counts, which its largest entries determine.
    largest_values = np.expm1(_reduce_rows(np.maximum, log_values) * np.log(log_base))
    largest_counts = _reduce_rows(np.maximum, counts)
    normalized_totals = expression.totals * largest_values / np.maximum(largest_counts, 1)
    has_counts = expression.totals > 0
    if _is_close(normalized_totals, expression.totals):
        return expression
    target_sum = compute_median_total(normalized_totals)
    if _is_close(normalized_totals[has_counts], target_sum):
        return replace(expression, target_sum=round_target_sum(target_sum, expression.totals[rows]))
    return replace(expression, cell_factors=normalized_totals / np.maximum(expression.totals, 1))


def round_target_sum(estimate: float, totals: np.ndarray) -> float | Literal["median"]:
    return MEDIAN if _is_close(estimate, compute_median_total(totals)) else round_estimate(estimate)


def round_estimate(estimate: float) -> float:
    """Return the number with the fewest digits that is within the error of ``estimate``."""
    candidates = (float(f"{estimate:.{digit_count}g}") for digit_count in range(1, 8))
    return next(value for value in candidates if _is_close(value, estimate))


def _infer_log_base(log_values: sparse.csr_matrix, recorded_base: float) -> float:
    """Return the base under which all cells have one total, or else ``recorded_base``."""
    from scipy.optimize import minimize_scalar

    sample = log_values[:_SAMPLED_CELL_COUNT].astype(np.float64)

    def compute_spread(base: float) -> float:
        totals = _sum_rows(_exponentiate(sample, base))
        return float(np.log(totals[totals > 0]).var()) if totals.any() else 0.0

    if compute_spread(recorded_base) < _RELATIVE_TOLERANCE**2:
        return recorded_base
    fit = minimize_scalar(compute_spread, bounds=(1.5, 12), options={"xatol": 1e-7})
    if fit.fun >= _RELATIVE_TOLERANCE**2:
        return recorded_base
    return np.e if _is_close(fit.x, np.e) else round_estimate(fit.x)


def _exponentiate(log_values: sparse.csr_matrix, base: float) -> sparse.csr_matrix:
    values = log_values.data * float(np.log(base))
    return _replace_entries(log_values, np.expm1(values, out=values))


def _is_proportional(counts: sparse.csr_matrix, log_values: sparse.csr_matrix, base: float) -> bool:
    if not np.array_equal(counts.indptr, log_values.indptr):
        return False
    counts = counts[:_SAMPLED_CELL_COUNT]
    normalized = _exponentiate(log_values[:_SAMPLED_CELL_COUNT], base)
    factors = _sum_rows(normalized) / np.maximum(_sum_rows(counts), 1)
    return _is_close(counts.data * np.repeat(factors, np.diff(counts.indptr)), normalized.data)


def _recover_counts(normalized: sparse.csr_matrix) -> sparse.csr_matrix | None:
    multiples = np.repeat(_reduce_rows(np.minimum, normalized), np.diff(normalized.indptr))
    np.divide(normalized.data, multiples, out=multiples)
    counts = np.rint(multiples)
    multiples /= counts
    is_integral = _is_close(np.array([multiples.min(), multiples.max()]), 1)
    return _replace_entries(normalized, counts) if is_integral else None


def _replace_entries(matrix: sparse.csr_matrix, values: np.ndarray) -> sparse.csr_matrix:
    return sparse.csr_matrix((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _sum_rows(matrix: sparse.csr_matrix) -> np.ndarray:
    return np.asarray(matrix.sum(axis=1), np.float64).ravel()


def _reduce_rows(operation: np.ufunc, matrix: sparse.csr_matrix) -> np.ndarray:
    """Reduce each row's stored entries, or return 0. scipy would sort the indices in place."""
    values, is_filled = np.zeros(matrix.shape[0], matrix.dtype), np.diff(matrix.indptr) > 0
    values[is_filled] = operation.reduceat(matrix.data, matrix.indptr[:-1][is_filled])
    return values


def _is_close(actual: np.ndarray | float, expected: np.ndarray | float) -> bool:
    return np.allclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=0)
