"""Single passes over selected rows of a CSR matrix, which scipy would copy first."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .compile import kernel


class ScaledRows(NamedTuple):
    """The matrix ``matrix[rows] * factors[:, None]``, which is not materialised."""

    matrix: sparse.csr_matrix
    rows: np.ndarray
    factors: np.ndarray

    def sum_columns(self, limits: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's sum and sum of squares, with its values clipped at ``limits``."""
        sums = np.zeros(self.matrix.shape[1], complex)
        _sum_columns(*self._get_arrays(), limits, sums)
        return sums.real, sums.imag

    def extract_columns(self, column_mask: np.ndarray) -> sparse.csr_matrix:
        """Return a float32 copy of the columns in ``column_mask``."""
        new_columns = np.where(column_mask, np.cumsum(column_mask) - 1, -1).astype(np.int32)
        # The pages beyond the last kept entry are never written, so they take no memory.
        capacity = int(np.diff(self.matrix.indptr)[self.rows].sum())
        values, columns = np.empty(capacity, np.float32), np.empty(capacity, np.int32)
        starts = np.zeros(len(self.rows) + 1, np.int64)
        _extract_columns(*self._get_arrays(), new_columns, values, columns, starts)
        arrays = (values[: starts[-1]], columns[: starts[-1]], starts)
        return sparse.csr_matrix(arrays, shape=(len(self.rows), int(column_mask.sum())))

    def _get_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        starts = self.matrix.indptr.astype(np.uint64)
        return starts, _get_columns(self.matrix), self.matrix.data, self.rows, self.factors


def select_all_rows(matrix: sparse.csr_matrix) -> ScaledRows:
    return ScaledRows(matrix, np.arange(matrix.shape[0]), np.ones(matrix.shape[0]))


def transform_entries(
    matrix: sparse.csr_matrix, factors: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> sparse.csr_matrix:
    """Multiply the stored entries by their column's factor and clip them, in place.

    Each entry ``x`` becomes ``clip(x * factor, lower, upper) - clip(0, lower, upper)``, so that
    the implicit zeros need no change.
    """
    parameters = np.stack([factors, lower, upper, np.clip(0, lower, upper)], axis=1)
    _transform_entries(_get_columns(matrix), matrix.data, np.nan_to_num(parameters))
    return matrix


def _get_columns(matrix: sparse.csr_matrix) -> np.ndarray:
    return matrix.indices.astype(np.int32, copy=False).view(np.uint32)


@kernel
def _sum_columns(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    factors: np.ndarray,
    limits: np.ndarray | None,
    sums: np.ndarray,
) -> None:
    """A complex number holds the sum and the sum of squares, which one addition then updates."""
    for index, row in enumerate(rows):
        factor = factors[index]
        for entry in range(starts[row], starts[row + 1]):
            column, value = columns[entry], values[entry] * factor
            if limits is not None:
                value = min(value, limits[column])
            sums[column] += complex(value, value * value)


@kernel
def _extract_columns(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    factors: np.ndarray,
    new_columns: np.ndarray,
    output_values: np.ndarray,
    output_columns: np.ndarray,
    output_starts: np.ndarray,
) -> None:
    """Write every entry, and advance only past the kept ones, so that no branch is mispredicted."""
    position = np.uint64(0)
    for index, row in enumerate(rows):
        first = position
        for entry in range(starts[row], starts[row + 1]):
            column = new_columns[columns[entry]]
            output_values[position], output_columns[position] = values[entry], column
            position += np.uint64(column >= 0)
        for entry in range(first, position):
            output_values[entry] *= factors[index]
        output_starts[index + 1] = position


@kernel
def _transform_entries(columns: np.ndarray, values: np.ndarray, parameters: np.ndarray) -> None:
    for entry in range(len(columns)):
        column = columns[entry]
        value = max(values[entry] * parameters[column, 0], parameters[column, 1])
        values[entry] = min(value, parameters[column, 2]) - parameters[column, 3]
