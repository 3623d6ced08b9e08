"""A matrix of cells × genes whose pending operations keep sparse values sparse."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._kernels.principal_components import Matrix
from .._kernels.sparse_rows import ScaledRows
from .._kernels.thinning import sample_binomial


class Thinning(NamedTuple):
    """Keep each molecule with probability ``fraction``."""

    fraction: float
    seed: tuple[int, ...]


class Offset(NamedTuple):
    """The low-rank matrix ``design @ coefficients``."""

    design: np.ndarray
    coefficients: np.ndarray


@dataclass(frozen=True, eq=False)
class Expression:
    """The matrix ``function(matrix[rows][:, column_mask] * factors) + offset``, not evaluated."""

    matrix: Matrix
    """It may share memory with the user's matrix, so it is never modified."""
    rows: np.ndarray
    column_mask: np.ndarray
    factors: np.ndarray | None = None
    function: Callable[[np.ndarray], np.ndarray] | None = None
    """It maps 0 to 0, and may overwrite its argument."""
    column_function: Callable[[Expression], np.ndarray] | None = None
    """Instead of ``function``, a dense result for whichever columns are finally selected."""
    offset: Offset | None = None
    totals: np.ndarray | None = None
    """The row sums of ``matrix[:, column_mask]``, if they are known."""

    @classmethod
    def from_matrix(cls, matrix: Matrix, offset: Offset | None = None) -> Expression:
        row_count, column_count = matrix.shape
        return cls(matrix, np.arange(row_count), np.ones(column_count, bool), offset=offset)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), int(self.column_mask.sum())

    @property
    def is_linear(self) -> bool:
        """Whether only a selection and row factors are pending."""
        return self.function is None and self.column_function is None and self.offset is None

    def select_rows(self, row_mask: np.ndarray) -> Expression:
        if self.column_function is not None:
            return self.evaluate().select_rows(row_mask)
        return replace(
            self,
            rows=self.rows[row_mask],
            factors=None if self.factors is None else self.factors[row_mask],
            offset=self.offset and self.offset._replace(design=self.offset.design[row_mask]),
        )

    def select_columns(self, gene_mask: np.ndarray) -> Expression:
        column_mask, offset = self.column_mask.copy(), self.offset
        column_mask[self.column_mask] = gene_mask
        offset = offset and offset._replace(coefficients=offset.coefficients[:, gene_mask])
        return replace(self, column_mask=column_mask, offset=offset, totals=None)

    def scale_rows(self, factors: np.ndarray) -> Expression:
        linear = self._make_linear()
        return replace(linear, factors=factors * linear._get_factors())

    def map_entries(self, function: Callable[[np.ndarray], np.ndarray]) -> Expression:
        return replace(self._make_linear(), function=function)

    def map_columns(self, function: Callable[[Expression], np.ndarray]) -> Expression:
        return replace(self._make_linear(), column_function=function)

    def add_offset(self, offset: Offset) -> Expression:
        if self.offset is not None:
            designs, coefficients = zip(self.offset, offset, strict=True)
            offset = Offset(np.hstack(designs), np.vstack(coefficients))
        return replace(self, offset=offset)

    def evaluate(self) -> Expression:
        """Return the same values with no pending operation but the offset."""
        is_complete = self.shape == self.matrix.shape and self.matrix.dtype == np.float32
        if is_complete and self.factors is None and replace(self, offset=None).is_linear:
            return self
        return Expression.from_matrix(self.copy_entries(), self.offset)

    def copy_entries(self) -> Matrix:
        """Return a new float32 matrix of the values without the offset."""
        if self.column_function is not None:
            return self.column_function(replace(self, column_function=None, offset=None))
        if isinstance(self.matrix, np.ndarray):
            values = self.matrix[np.ix_(self.rows, self.column_mask)].astype(np.float32, copy=False)
            if self.factors is not None:
                values *= self.factors[:, None]
            return values if self.function is None else self.function(values)
        matrix = self._get_scaled_rows().extract_columns(self.column_mask)
        if self.function is not None:
            matrix.data = self.function(matrix.data)
        return matrix

    def copy_values(self) -> Matrix:
        """Return a new float32 matrix of the values. An offset makes it dense."""
        return self.copy_entries() if self.offset is None else self.copy_dense()

    def copy_dense(self) -> np.ndarray:
        entries = self.copy_entries()
        values = entries if isinstance(entries, np.ndarray) else entries.toarray()
        if self.offset is not None:
            values += np.matmul(*self.offset, dtype=np.float32)
        return values

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        """Return ``values @ vectors``."""
        product = self.evaluate().matrix @ vectors.astype(np.float32)
        if self.offset is None:
            return product
        return product + self.offset.design @ (self.offset.coefficients @ vectors)

    def multiply_transposed(self, vectors: np.ndarray) -> np.ndarray:
        """Return ``values.T @ vectors``."""
        product = self.evaluate().matrix.T @ vectors
        if self.offset is None:
            return product
        return product + self.offset.coefficients.T @ (self.offset.design.T @ vectors)

    def sum_rows(self) -> np.ndarray:
        linear = self._make_linear()
        totals = linear.totals
        if totals is None:
            totals = linear.matrix @ linear.column_mask.astype(np.float32)
        return totals[linear.rows] * linear._get_factors()

    def sum_columns(self, limits: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's sum and sum of squares, with its values clipped at ``limits``."""
        if self.offset is not None and limits is None:
            entries, (design, coefficients) = replace(self.evaluate(), offset=None), self.offset
            sums, squares = entries.sum_columns()
            products = 2 * entries.multiply_transposed(design).T + design.T @ design @ coefficients
            return sums + design.sum(0) @ coefficients, squares + (products * coefficients).sum(0)
        linear = self._make_linear()
        if isinstance(linear.matrix, np.ndarray):
            values = linear.evaluate().matrix
            values = values if limits is None else np.minimum(values, limits)
            return values.sum(axis=0, dtype=float), np.einsum(
                "ij,ij->j", values, values, dtype=float
            )
        all_limits = None
        if limits is not None:
            all_limits = np.zeros(len(linear.column_mask))
            all_limits[linear.column_mask] = limits
        sums, squares = linear._get_scaled_rows().sum_columns(all_limits)
        return sums[linear.column_mask], squares[linear.column_mask]

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's mean and its variance, with one degree of freedom removed."""
        sums, squares = self.sum_columns()
        means = sums / len(self.rows)
        deviations = squares - sums * means
        deviations[deviations <= 1e-12 * np.abs(squares)] = 0  # rounding in a constant column
        return means, deviations / max(1, len(self.rows) - 1)

    def _make_linear(self) -> Expression:
        return self if self.is_linear else Expression.from_matrix(self.copy_values())

    def _get_factors(self) -> np.ndarray:
        return np.ones(len(self.rows)) if self.factors is None else self.factors

    def _get_scaled_rows(self) -> ScaledRows:
        return ScaledRows(self.matrix, self.rows, self._get_factors())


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
