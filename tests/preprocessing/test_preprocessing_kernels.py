"""PCA and binomial thinning, against numpy and scipy."""

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.spatial.distance import pdist

from scstab._kernels.principal_components import compute_pca, compute_principal_axes
from scstab._kernels.thinning import sample_binomial


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
@pytest.mark.parametrize("is_centered", [True, False])
@pytest.mark.parametrize(
    ("row_count", "column_count", "rank"),
    [(400, 300, 200), (12, 400, 12), (90, 11, 11), (80, 300, 3)],
)
def test_pca_equals_singular_value_decomposition(
    row_count, column_count, rank, is_centered, convert
):
    generator = np.random.default_rng(0)
    values = generator.poisson(0.3, (row_count, rank)) @ generator.poisson(
        0.3, (rank, column_count)
    )
    center = values.mean(axis=0) if is_centered else np.zeros(column_count)
    left_vectors, singular_values, _ = np.linalg.svd(values - center, full_matrices=False)
    actual = compute_pca(convert(values.astype(float)), 10, None if is_centered else center)
    expected = (left_vectors * singular_values)[:, :10]
    np.testing.assert_allclose(pdist(actual), pdist(expected), rtol=1e-4, atol=1e-4)
    norms = np.linalg.norm(actual, axis=0)
    np.testing.assert_allclose(norms, singular_values[:10], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_sparse_pca_explains_the_variance_of_the_leading_singular_values(seed):
    generator = np.random.default_rng(seed)
    shape, count = generator.integers([20, 260], [400, 900]), int(generator.integers(1, 60))
    matrix = sparse.csr_matrix(
        generator.poisson(generator.gamma(0.3, size=shape[1]), shape), dtype="f4"
    )
    values = matrix.toarray().astype(float)
    expected = np.pad(np.linalg.svdvals(values - values.mean(axis=0)), (0, count))[:count]
    actual = compute_pca(matrix, count).astype(float)
    np.testing.assert_allclose(
        actual.T @ actual, np.diag(expected**2), atol=1e-4 * expected[0] ** 2
    )


@pytest.mark.parametrize("leading_scale", [1, 30, 300])
def test_many_axes_of_a_flat_spectrum_stay_orthonormal(leading_scale):
    scales = np.r_[np.full(3, leading_scale), np.ones(997)]
    matrix = sparse.csr_matrix(sparse.random(8000, 1000, 0.02, rng=0).multiply(scales), dtype="f4")
    values = matrix.toarray() - matrix.mean(axis=0, dtype=float).A1
    axes = compute_principal_axes(matrix, 100)
    np.testing.assert_allclose(axes.T @ axes, np.eye(100), atol=1e-5)
    expected = np.linalg.eigvalsh(values.T @ values)[::-1][:100]
    np.testing.assert_allclose(np.square(values @ axes).sum(axis=0), expected, rtol=0.01)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
@pytest.mark.parametrize(("factor", "offset"), [(100, 0), (3e3, 0), (1e5, 0), (1, 1e5)])
def test_pca_is_accurate_beside_a_dominant_column_or_mean(convert, factor, offset):
    values = np.random.default_rng(0).normal(offset, size=(400, 300)).astype(np.float32)
    values[:, 0] *= factor
    centered = values - values.mean(axis=0, dtype=float)
    actual = np.linalg.norm(centered @ compute_principal_axes(convert(values), 30), axis=0)
    np.testing.assert_allclose(actual, np.linalg.svdvals(centered)[:30], rtol=1e-3)


@pytest.mark.parametrize("scale", [0, 1e-6, 1, 1e6])
def test_pca_finds_more_equal_eigenvalues_than_a_block_has(scale):
    matrix = sparse.csr_matrix(scale * np.diag(np.repeat([3, 1], [40, 360])), dtype="f4")
    actual = compute_pca(matrix, 40, np.zeros(400))
    np.testing.assert_allclose(np.linalg.norm(actual, axis=0), 3 * scale, rtol=1e-4)


@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.9])
def test_thinned_counts_follow_binomial_distribution(fraction):
    counts = np.array([0, 1, 2, 7, 63, 64, 5000])
    draws = sample_binomial(np.tile(counts, 50_000), fraction, np.random.default_rng(0))
    for count, values in zip(counts, draws.reshape(-1, len(counts)).T, strict=True):
        actual = np.bincount(values, minlength=count + 1).cumsum() / len(values)
        expected = stats.binom.cdf(np.arange(count + 1), count, fraction)
        np.testing.assert_allclose(actual, expected, atol=0.01)
