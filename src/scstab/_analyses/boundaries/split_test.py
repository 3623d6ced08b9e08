"""The split test: whether two disjoint sets of genes order the cells of two clusters alike.

The null hypothesis is one population, in which genes are independent given the covariates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.ndimage import median_filter
from scipy.special import chdtrc, fdtrc

MAX_CELLS_PER_CLUSTER = 200
MAX_GENES, MIN_GENES = 250, 20
SPLIT_COUNT, COMPONENT_COUNT = 5, 3

_MIN_DETECTED_CELLS, _MIN_DETECTED_SHARE = 3, 0.02
_TREND_WINDOW = 51
_MIN_DEGREES_OF_FREEDOM = 10
_MIN_CELLS_FOR_KNOTS = 60
_MIN_CELLS_PER_LEVEL = 5
_MAX_STANDARD_SCORE = 4
_SPARE_VECTOR_COUNT, _ITERATION_COUNT = 2, 3
_MEDIAN_FACTOR = SPLIT_COUNT / (SPLIT_COUNT // 2 + 1)
"""The k-th smallest of n p-values, times n / k, is a p-value under any dependence."""


class ClusterExpression(NamedTuple):
    """The log-normalised expression of some cells of one cluster, with its sums by gene."""

    values: sparse.csc_matrix
    gene_sums: np.ndarray
    """Three rows: the number of nonzero values, their sum, and the sum of their squares."""
    depths: np.ndarray
    """Per cell, a monotone function of the sequencing depth."""

    @classmethod
    def from_matrix(
        cls, matrix: np.ndarray | sparse.spmatrix, depths: np.ndarray
    ) -> ClusterExpression:
        values = sparse.csc_matrix(matrix, dtype=np.float32, copy=True)
        values.eliminate_zeros()
        gene_count = values.shape[1]
        genes = np.repeat(np.arange(gene_count), np.diff(values.indptr))
        weights = None, values.data, np.square(values.data, dtype=float)
        sums = np.array([np.bincount(genes, weight, gene_count) for weight in weights])
        return cls(values, sums, depths)

    @property
    def cell_count(self) -> int:
        return len(self.depths)


class SplitTest(NamedTuple):
    """Both are NaN if there are too few cells or genes."""

    replication: float = np.nan
    p: float = np.nan


def estimate_depths(values: sparse.csr_matrix, *, is_scaled: bool = False) -> np.ndarray:
    """Return each cell's log depth up to a constant, from log-normalised or scaled ``values``.

    A cell's smallest value is one count over its size factor. Where scaling hides that, or there
    was no size factor, it is the number of detected genes, which also reflects the cell's type.
    """
    counts = np.diff(values.indptr)
    smallest = np.minimum.reduceat(values.data, values.indptr[:-1][counts > 0])
    if is_scaled or not values.nnz or np.median(smallest) == smallest.min():
        return np.log1p(counts)
    depths = np.full(len(counts), np.nan)
    depths[counts > 0] = -np.log(np.expm1(smallest, dtype=float))
    return depths


def run_split_test(
    first: ClusterExpression,
    second: ClusterExpression,
    covariates: Sequence[np.ndarray] = (),
    seed: int = 0,
) -> SplitTest:
    """Test whether the split between two clusters replicates in disjoint halves of the genes.

    In each half, the labels are projected on the 3 leading principal components. With ``r`` the
    correlation of the two projections and ``d`` the residual degrees of freedom, ``z = r sqrt(d)``.
    Whichever directions the labels chose, ``z`` is at most the largest singular value of a 3 × 3
    standard normal matrix, whose tail is under ``3 P(χ²₅ > z²)``. Each half's components must also
    predict the labels, by an F-test: otherwise random labels would inherit any real variation.

    Each of ``covariates`` has one value per cell of ``first`` and then of ``second``: a float, or
    an integer code for a category.
    """
    genes = _select_variable_genes(first, second)
    if len(genes) < MIN_GENES:
        return SplitTest()
    values = np.vstack([cluster.values[:, genes].toarray() for cluster in (first, second)])
    basis = _build_covariate_basis([np.r_[first.depths, second.depths], *covariates])
    freedom = len(basis) - basis.shape[1]
    if freedom < _MIN_DEGREES_OF_FREEDOM:
        return SplitTest()
    labels = np.repeat([0.0, 1.0], [first.cell_count, second.cell_count])
    labels -= basis @ (basis.T @ labels)
    if labels @ labels < 1e-6:  # the covariates determine the labels
        return SplitTest(0.0, 1.0)

    components = _compute_half_components(_standardize(values, basis), np.random.default_rng(seed))
    projections = np.matvec(components, np.vecmat(labels, components))
    norms = np.linalg.norm(projections, axis=-1) + 1e-12
    replications = np.vecdot(*projections) / norms.prod(axis=0)
    z_scores = np.sqrt(freedom) * replications

    explained = np.minimum(norms.min(axis=0) ** 2 / (labels @ labels), 1 - 1e-9)
    residual_freedom = freedom - COMPONENT_COUNT
    f_ratios = explained / (1 - explained) * residual_freedom / COMPONENT_COUNT
    p_values = np.maximum(
        bound_singular_value_tail(z_scores), fdtrc(COMPONENT_COUNT, residual_freedom, f_ratios)
    )
    return SplitTest(np.median(replications), min(1.0, _MEDIAN_FACTOR * np.median(p_values)))


def bound_singular_value_tail(z_scores: np.ndarray) -> np.ndarray:
    """Bound the chance that a 3 × 3 standard normal matrix has a singular value over each score."""
    return 3 * chdtrc(5, np.maximum(z_scores, 0) ** 2)


def rank_differing_genes(
    first: ClusterExpression, second: ClusterExpression, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to ``count`` genes that are higher in each cluster, by standardised difference."""
    (first_mean, first_variance), (second_mean, second_variance) = (
        _compute_moments(cluster.gene_sums, cluster.cell_count) for cluster in (first, second)
    )
    variances = first_variance + second_variance
    # The added constant keeps genes that are detected in a few cells from leading.
    effects = (first_mean - second_mean) / np.sqrt(variances + variances.mean() + 1e-12)
    order = np.argsort(effects)
    higher, lower = order[::-1][:count], order[:count]
    return higher[effects[higher] > 0], lower[effects[lower] < 0]


def _compute_moments(gene_sums: np.ndarray, cell_count: int) -> tuple[np.ndarray, np.ndarray]:
    means = gene_sums[1] / cell_count
    return means, np.maximum(gene_sums[2] / cell_count - means**2, 0)


def _select_variable_genes(first: ClusterExpression, second: ClusterExpression) -> np.ndarray:
    """Return the genes whose variance most exceeds that of genes with a similar mean.

    The labels have no part in it, so the selected genes stay independent under the null.
    """
    sums, cell_count = first.gene_sums + second.gene_sums, first.cell_count + second.cell_count
    means, variances = _compute_moments(sums, cell_count)
    is_detected = sums[0] >= max(_MIN_DETECTED_CELLS, _MIN_DETECTED_SHARE * cell_count)
    genes = np.flatnonzero(is_detected & (variances > 1e-8 * means**2))
    if len(genes) <= MAX_GENES:
        return genes
    genes = genes[np.argsort(means[genes])]
    excess = variances[genes] - median_filter(variances[genes], _TREND_WINDOW, mode="nearest")
    return np.sort(genes[np.argpartition(excess, -MAX_GENES)[-MAX_GENES:]])


def _build_covariate_basis(covariates: Sequence[np.ndarray]) -> np.ndarray:
    """Return orthonormal columns that span 1, linear splines, and indicators."""
    columns = [np.ones(len(covariates[0]))]
    for values in covariates:
        if values.dtype.kind != "f":
            levels, counts = np.unique(values, return_counts=True)
            columns += [values == level for level in levels[counts >= _MIN_CELLS_PER_LEVEL]]
        elif (is_known := np.isfinite(values)).any():
            shares = [0, 1 / 3, 2 / 3] if len(values) >= _MIN_CELLS_FOR_KNOTS else [0]
            knots = np.quantile(values[is_known], shares)
            columns += [is_known, *np.where(is_known, np.maximum(values - knots[:, None], 0), 0)]
    design = np.array(columns, float)
    design /= np.linalg.norm(design, axis=1, keepdims=True) + 1e-12
    eigenvalues, vectors = np.linalg.eigh(design @ design.T)
    is_independent = eigenvalues > 1e-9
    return design.T @ (vectors[:, is_independent] / np.sqrt(eigenvalues[is_independent]))


def _standardize(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return residuals in which every gene, and then every cell, has the same weight.

    Selecting two clusters correlates the few genes that defined them, so no gene may dominate a
    component. The halves would also be correlated by noisy cells, and by the shift of all genes
    when one abundant gene changes a cell's total.
    """
    basis = basis.astype(np.float32)
    residuals = values - basis @ (basis.T @ values)
    residuals /= np.sqrt(np.einsum("ij,ij->j", residuals, residuals) / len(values)) + 1e-6
    residuals.clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE, out=residuals)
    residuals -= residuals.mean(axis=1, keepdims=True)
    residuals /= np.sqrt(np.einsum("ij,ij->i", residuals, residuals))[:, None] + 1e-6
    return residuals - basis @ (basis.T @ residuals)


def _compute_half_components(residuals: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return halves × splits × cells × components, with orthonormal components.

    They come from subspace iteration. It need not converge: the test only requires that a half's
    components depend on that half alone.
    """
    gene_count, vector_count = residuals.shape[1], COMPONENT_COUNT + _SPARE_VECTOR_COUNT
    orders = generator.permuted(np.tile(np.arange(gene_count), (SPLIT_COUNT, 1)), axis=1)
    halves = np.concatenate(np.split(orders[:, : gene_count // 2 * 2], 2, axis=1))
    covariance = residuals.T @ residuals
    blocks = np.array([covariance[half].take(half, axis=1) for half in halves])
    axes = generator.standard_normal((*halves.shape, vector_count), np.float32)
    for _ in range(_ITERATION_COUNT):
        axes = np.linalg.qr(blocks @ (blocks @ axes)).Q
    axes = axes @ np.linalg.eigh(axes.mT @ blocks @ axes).eigenvectors[..., -COMPONENT_COUNT:]
    loadings = np.zeros((gene_count, len(halves), COMPONENT_COUNT), np.float32)
    loadings[halves, np.arange(len(halves))[:, None]] = axes
    scores = (residuals @ loadings.reshape(gene_count, -1)).astype(float)
    scores /= np.linalg.norm(scores, axis=0) + 1e-12
    return scores.reshape(-1, 2, SPLIT_COUNT, COMPONENT_COUNT).transpose(1, 2, 0, 3)
