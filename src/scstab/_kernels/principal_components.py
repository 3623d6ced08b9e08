"""Principal components of a dense or sparse matrix. This is the package's only PCA.

The leading eigenvectors come from the block Lanczos iteration with thick restarts. A block is
sixteen vectors, which one pass over a sparse matrix multiplies, in float32, in the time of one.
Where float32 cannot resolve them, ARPACK finds them in float64.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from .._core.threads import SERIAL_BLAS, split_range
from .compile import kernel
from .lanes import LANES, allocate_aligned_rows, broadcast, load, store
from .sparse_rows import select_all_rows

type Matrix = np.ndarray | sparse.csr_matrix
type Operator = Callable[[np.ndarray], np.ndarray]
"""Multiplies a block of ``LANES`` columns by a symmetric matrix."""

_RESIDUAL_TOLERANCE = 1e-3
"""The largest residual norm of an eigenvector, relative to its eigenvalue."""
_ROUNDING_ERROR = 1e-7
"""Relative to the largest eigenvalue."""
_MIN_EIGENVALUE_RATIO = 3e-5
"""Below this share of the largest eigenvalue, the rounding error far exceeds the tolerance."""
_MAX_RESTARTS = 100
_MIN_NORM_RATIO = 0.03
_SPARE_VECTOR_COUNT, _BLOCKS_PER_RESTART = 32, 4
_MAX_DIRECT_COLUMNS = 256
"""Up to this column count, a full eigendecomposition is faster than the iteration."""
_MAX_GRAM_COLUMNS = 2048
_ROWS_PER_BLOCK = 2048


def compute_principal_axes(
    matrix: Matrix, n_components: int | None = None, center: np.ndarray | None = None
) -> np.ndarray:
    """Return ``n_components`` axes (by default all) as columns, by decreasing variance.

    ``center`` is subtracted from each row implicitly. It defaults to the column means.
    """
    column_count = matrix.shape[1]
    n_components = min(n_components or column_count, column_count)
    center = compute_column_means(matrix) if center is None else center
    if column_count <= max(_MAX_DIRECT_COLUMNS, 4 * n_components):
        axes = np.linalg.eigh(_compute_gram(matrix, center))[1][:, ::-1][:, :n_components]
    else:
        operator = create_gram_operator(matrix, center)
        with SERIAL_BLAS:  # its rounding could otherwise depend on the number of threads
            found = find_leading_eigenvectors(operator, column_count, n_components)
            axes = _find_axes_with_arpack(matrix, center, n_components) if found is None else found
    return np.ascontiguousarray(axes, np.float32)


def compute_pca(matrix: Matrix, n_components: int, center: np.ndarray | None = None) -> np.ndarray:
    """Return the coordinates of each row on the axes of :func:`compute_principal_axes`."""
    center = compute_column_means(matrix) if center is None else center
    return project_rows(matrix, compute_principal_axes(matrix, n_components, center), center)


def project_rows(matrix: Matrix, axes: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return ``(matrix - center) @ axes`` without densifying ``matrix``."""
    return np.asarray(matrix @ axes.astype(matrix.dtype) - center @ axes, np.float32)


def compute_column_means(matrix: Matrix) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        return matrix.mean(axis=0, dtype=np.float64)
    return select_all_rows(matrix).sum_columns()[0] / matrix.shape[0]


def _get_csr_arrays(matrix: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the arrays with unsigned indices, for which numba omits its wraparound checks."""
    columns = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
    return matrix.indptr.astype(np.uint64), columns, matrix.data


def create_gram_operator(matrix: Matrix, center: np.ndarray) -> Operator:
    """Return the multiplication by ``(matrix - center).T @ (matrix - center)``."""
    if not isinstance(matrix, np.ndarray):
        return partial(_multiply_by_sparse_gram, *_get_csr_arrays(matrix), center)
    if matrix.shape[1] <= min(_MAX_GRAM_COLUMNS, 2 * len(matrix)):
        return partial(np.matmul, _compute_gram(matrix, center))
    centered = matrix - center.astype(np.result_type(matrix, np.float32))
    return lambda block: centered.T @ (centered @ block)


def _compute_gram(matrix: Matrix, center: np.ndarray) -> np.ndarray:
    row_count, column_count = matrix.shape
    if not isinstance(matrix, np.ndarray):
        multiply = create_gram_operator(matrix, center)
        starts = range(0, column_count, LANES)
        blocks = [multiply(np.eye(column_count, LANES, -start, np.float32)) for start in starts]
        return np.hstack(blocks, dtype=np.float64)[:, :column_count]
    gram = np.zeros((column_count, column_count))
    for start, stop in split_range(row_count, _ROWS_PER_BLOCK):
        rows = matrix[start:stop] - center.astype(np.result_type(matrix, np.float32))
        gram += rows.T @ rows
    return gram


@kernel
def _multiply_by_sparse_gram(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    center: np.ndarray,
    block: np.ndarray,
) -> np.ndarray:
    """Return ``(X - center).T @ ((X - center) @ block)``, in one pass over the matrix."""
    vectors, product = allocate_aligned_rows(len(block)), allocate_aligned_rows(len(block))
    offset = projection_sum = broadcast(0.0)
    for column in range(len(block)):
        store(vectors, column, load(block, column))
        offset = offset + broadcast(center[column]) * load(block, column)
    for row in range(len(starts) - 1):
        start, stop = starts[row], starts[row + 1]
        row_columns, row_values = columns[start:stop], values[start:stop]
        even_sum = odd_sum = broadcast(0.0)  # independent sums, so that the additions are pipelined
        for entry in range(len(row_columns)):
            term = broadcast(row_values[entry]) * load(vectors, row_columns[entry])
            even_sum, odd_sum = odd_sum, even_sum + term
        projection = even_sum + odd_sum - offset
        projection_sum = projection_sum + projection
        for entry in range(len(row_columns)):
            column = row_columns[entry]
            store(
                product, column, load(product, column) + broadcast(row_values[entry]) * projection
            )
    for column in range(len(block)):
        store(product, column, load(product, column) - broadcast(center[column]) * projection_sum)
    return product


def find_leading_eigenvectors(multiply: Operator, size: int, count: int) -> np.ndarray | None:
    """Extend a basis by a few blocks, shrink it to its leading Ritz vectors, and repeat.

    Return ``None`` if float32 cannot resolve the eigenvalues.
    """
    generator, kept_count = np.random.default_rng(0), count + _SPARE_VECTOR_COUNT
    capacity = kept_count + _BLOCKS_PER_RESTART * LANES
    basis, projected = np.empty((capacity, size), np.float32), np.zeros((capacity, capacity))
    # A first product separates any dominant direction, whose rounding errors would blur the others.
    residual, first_row = multiply(generator.standard_normal((size, LANES), np.float32)), 0
    for _ in range(_MAX_RESTARTS):
        for start in range(first_row, capacity - LANES + 1, LANES):
            stop, min_norm = start + LANES, _ROUNDING_ERROR * projected.max()
            block = _orthonormalize(residual, basis[:start], min_norm, generator)
            basis[start:stop], residual = block.T, multiply(block).astype(np.float32, copy=False)
            # One projection would let rounding errors grow with every block. The first needs only
            # the rows that exact arithmetic would.
            for low in (0 if start == first_row else start - LANES, 0):
                coefficients = basis[low:stop] @ residual
                residual -= basis[low:stop].T @ coefficients
                projected[low:stop, start:stop] += coefficients
        values, vectors = np.linalg.eigh(projected[:stop, :stop], "U")
        values, vectors = values[::-1][:kept_count], vectors[:, ::-1][:, :kept_count]
        vectors = vectors.astype(np.float32)
        errors = np.linalg.norm(residual.astype(float) @ vectors[start:stop, :count], axis=0)
        basis[:kept_count] = vectors.T @ basis[:stop]
        if (errors <= _RESIDUAL_TOLERANCE * values[:count] + _ROUNDING_ERROR * values[0]).all():
            is_resolved = values[count - 1] >= _MIN_EIGENVALUE_RATIO * values[0]
            return basis[:count].T if is_resolved else None
        projected, first_row = np.diag(np.pad(values, (0, capacity - kept_count))), kept_count
    return None


def _find_axes_with_arpack(matrix: Matrix, center: np.ndarray, count: int) -> np.ndarray:
    values, size = matrix.astype(np.float64), matrix.shape[1]

    def multiply(vector: np.ndarray) -> np.ndarray:
        projection = values @ vector - center @ vector
        return values.T @ projection - center * projection.sum()

    return eigsh(LinearOperator((size, size), multiply, dtype=float), count, rng=0)[1][:, ::-1]


def _orthonormalize(
    block: np.ndarray, basis: np.ndarray, min_norm: float, generator: np.random.Generator
) -> np.ndarray:
    """Return orthonormal columns that span ``block``, which is orthogonal to the rows of ``basis``.

    Directions with a norm up to ``min_norm`` are rounding errors, and random ones replace them.
    """
    block = block.astype(np.float64)  # the Gram matrix squares the range of the norms
    squared_norms, rotation = np.linalg.eigh(block.T @ block)
    is_lost = squared_norms <= max(min_norm**2, _ROUNDING_ERROR**2 * squared_norms[-1])
    block = block @ (rotation / np.sqrt(np.where(is_lost, 1, squared_norms)))
    # Normalising a short direction magnifies its rounding errors, so it is projected again.
    if not is_lost.any() and squared_norms[0] > _MIN_NORM_RATIO**2 * squared_norms[-1]:
        return block.astype(np.float32)
    block[:, is_lost] = generator.standard_normal((len(block), is_lost.sum()))
    return _orthonormalize(block - basis.T @ (basis @ block), basis, 0.0, generator)
