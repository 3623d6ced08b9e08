"""limma-voom with edgeR's gene filter and TMM factors, for all genes at once.

Every array of counts, expression or weights is samples × genes.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..._input.design import ModelMatrices

_MIN_COUNT, MIN_TOTAL_COUNT, _LARGE_GROUP_SIZE, _LARGE_GROUP_SHARE = 10, 15, 10, 0.7
_RATIO_TRIM, _ABUNDANCE_TRIM = 0.3, 0.05
_PRIOR_COUNT, _TREND_SPAN, _MIN_TREND, _LOWESS_FIT_COUNT = 0.5, 0.5, 1e-3, 4
_MAX_BATCH_ENTRIES = 4_000_000
_ROUNDING_ERROR = 1e-9


class VoomFit(NamedTuple):
    effects: np.ndarray
    """Genes × tested columns: the log2 fold changes over the first condition."""
    f: np.ndarray
    """The moderated F statistic. For one tested column, it is the square of the moderated t."""
    p: np.ndarray


def select_genes(counts: np.ndarray, matrices: ModelMatrices) -> np.ndarray:
    """Return the indices of the genes with enough counts (Chen, Lun and Smyth 2016).

    A gene needs ``_MIN_COUNT``, scaled to the median library, in as many samples as the smallest
    condition has. For a trend, that number is the inverse of the highest leverage.
    """
    basis = np.linalg.qr(np.column_stack([np.ones(len(counts)), matrices.tested])).Q
    group_size = 1 / (basis**2).sum(axis=1).max()
    group_size -= (1 - _LARGE_GROUP_SHARE) * max(group_size - _LARGE_GROUP_SIZE, 0)
    sizes = counts.sum(axis=1, keepdims=True)
    genes = np.flatnonzero(counts.sum(axis=0) >= MIN_TOTAL_COUNT)
    # In counts per million, so that a count of exactly the cutoff is rounded as edgeR rounds it.
    is_expressed = counts[:, genes] * (1e6 / sizes) >= _MIN_COUNT / np.median(sizes) * 1e6
    sample_counts = is_expressed.sum(axis=0)
    return genes[sample_counts >= group_size - _ROUNDING_ERROR]


def fit_voom(counts: np.ndarray, matrices: ModelMatrices, max_prior_df: float = np.inf) -> VoomFit:
    """Test ``matrices.tested`` for each gene (Law et al. 2014). No sample may be empty.

    The variance prior adds at most ``max_prior_df`` degrees of freedom to those of ``p``.
    """
    library_sizes = counts.sum(axis=1) * compute_tmm_factors(counts)
    log_sizes = np.log2(library_sizes + 2 * _PRIOR_COUNT)[:, None]
    expression = np.log2(counts + _PRIOR_COUNT) - log_sizes
    design = matrices.full
    residual_df, tested_count = len(design) - design.shape[1], matrices.tested.shape[1]
    weights = _compute_weights(expression, log_sizes, design)
    batch_count = -(-counts.shape[1] * design.shape[1] ** 2 // _MAX_BATCH_ENTRIES)
    batches = [
        _fit_weighted(expression[:, genes], weights[:, genes], design, tested_count)
        for genes in np.array_split(np.arange(counts.shape[1]), batch_count)
    ]
    effects, explained, residual = map(np.concatenate, zip(*batches, strict=True))
    variances, total_df = _moderate_variances(residual / residual_df, residual_df)
    f = explained / tested_count / variances
    df = min(total_df, residual_df + max_prior_df)
    return VoomFit(effects, f, special.fdtrc(tested_count, df, f))


def compute_tmm_factors(counts: np.ndarray) -> np.ndarray:
    """Return each sample's trimmed mean of M-values (Robinson and Oshlack 2010).

    The baseline is the sample whose upper quartile is closest to the mean one.
    """
    sizes = counts.sum(axis=1, keepdims=True)
    shares = counts / sizes
    quartiles = np.quantile(shares, 0.75, axis=1)
    if np.median(quartiles) > 0:
        baseline = np.abs(quartiles - quartiles.mean()).argmin()
    else:
        baseline = np.sqrt(counts).sum(axis=1).argmax()
    shares[counts == 0] = np.nan
    log_ratios, log_shares = np.log2(shares / shares[baseline]), np.log2(shares)
    variances = (1 - shares) / (shares * sizes)
    is_kept = _trim_rows(log_ratios, _RATIO_TRIM)
    is_kept &= _trim_rows(log_shares + log_shares[baseline], _ABUNDANCE_TRIM)
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = 1 / (variances + variances[baseline])
        means = (weights * log_ratios).sum(axis=1, where=is_kept) / weights.sum(1, where=is_kept)
    means = np.nan_to_num(means)
    return 2 ** (means - means.mean())


def _trim_rows(values: np.ndarray, share: float) -> np.ndarray:
    """Mask out NaN, and ``share`` of the rest at each end of a row. Ties have their mean rank."""
    ordered = np.sort(values, axis=1)
    value_counts = (~np.isnan(values)).sum(axis=1, keepdims=True)
    trimmed_counts = (share * value_counts).astype(int)
    is_kept = np.ones(values.shape, bool)
    for sign, positions in ((1, trimmed_counts), (-1, value_counts - 1 - trimmed_counts)):
        distances = sign * (values - np.take_along_axis(ordered, positions, axis=1))
        outside, tied = (
            mask.sum(axis=1, keepdims=True) for mask in (distances < 0, distances == 0)
        )
        is_kept &= (distances > 0) | (distances == 0) & (outside + (tied - 1) / 2 >= trimmed_counts)
    return is_kept


def _compute_weights(
    expression: np.ndarray, log_sizes: np.ndarray, design: np.ndarray
) -> np.ndarray:
    """Return the precision that the trend of variance on mean predicts for each fitted count."""
    basis = np.linalg.qr(design).Q
    fitted = basis @ (basis.T @ expression)
    variances = ((expression - fitted) ** 2).sum(axis=0) / (len(design) - design.shape[1])
    log_counts = expression.mean(axis=0) + log_sizes.mean()
    trend = np.interp(fitted + log_sizes, *fit_lowess(log_counts, variances**0.25))
    return 1 / np.square(np.square(np.maximum(trend, _MIN_TREND)))


def fit_lowess(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots of Cleveland's (1979) robust local linear regression, as R computes it.

    statsmodels gives the same curve, but takes longer than all the rest of the test.
    """
    order = np.argsort(x)
    x, y, extent = x[order], y[order], np.ptp(x)
    # Each knot is the last point within 1% of the range from the previous one, or else the next.
    successors = np.maximum(
        x.searchsorted(x + 0.01 * extent, "right") - 1, x.searchsorted(x, "right")
    )
    indices = [0]
    while x[indices[-1]] < x[-1]:
        indices.append(successors[indices[-1]])
    knots, size = x[indices], int(_TREND_SPAN * len(x))
    # A window of `size` points moves right while that brings its farthest point closer.
    starts = (x[:-size] + x[size:]).searchsorted(2 * knots)
    radii = np.maximum(knots - x[starts], x[starts + size - 1] - knots)
    kernel = np.minimum(np.abs(x - knots[:, None]) / np.maximum(radii, _ROUNDING_ERROR)[:, None], 1)
    kernel = 1 - kernel * kernel * kernel
    kernel *= kernel * kernel
    terms, robustness = np.array([np.ones(len(x)), x, y, x * x, x * y]), np.ones(len(x))
    for _ in range(_LOWESS_FIT_COUNT):
        sums = (terms * robustness) @ kernel.T
        mean_x, mean_y, mean_xx, mean_xy = sums[1:] / np.where(sums[0] > 0, sums[0], 1)
        spread = mean_xx - mean_x**2
        has_slope = spread > (1e-3 * extent) ** 2 + _ROUNDING_ERROR
        slopes = (mean_xy - mean_x * mean_y) / np.where(has_slope, spread, np.inf)
        fitted = np.where(sums[0] > 0, mean_y + slopes * (knots - mean_x), y[indices])
        residuals = np.abs(y - np.interp(x, knots, fitted))
        if (limit := 6 * np.median(residuals)) <= 1e-7 * residuals.mean():
            break
        robustness = (1 - np.minimum(residuals / limit, 1) ** 2) ** 2
    return knots, fitted


def _fit_weighted(
    expression: np.ndarray, weights: np.ndarray, design: np.ndarray, tested_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the last ``tested_count`` coefficients, their sum of squares, and the residual one.

    All three are in the Cholesky factor of the weighted cross-products of design and expression.
    """
    size = design.shape[1]
    centred = expression - expression.mean(axis=0)
    products = np.empty((expression.shape[1], size + 1, size + 1))
    outer_products = (design[:, :, None] * design[:, None]).reshape(len(design), -1)
    products[:, :size, :size] = (weights.T @ outer_products).reshape(-1, size, size)
    products[:, size, :size] = products[:, :size, size] = (weights * centred).T @ design
    # The offset keeps the matrix of a perfectly fitted gene positive definite.
    products[:, size, size] = 1 + (weights * centred**2).sum(axis=0) * (1 + 1e-12)
    factors, tested = np.linalg.cholesky(products), slice(size - tested_count, size)
    projections = factors[:, size, tested]
    effects = np.linalg.solve(factors[:, tested, tested].mT, projections[..., None])[..., 0]
    return effects, (projections**2).sum(axis=1), np.maximum(factors[:, size, size] ** 2 - 1, 0)


def _moderate_variances(variances: np.ndarray, df: int) -> tuple[np.ndarray, float]:
    """Return the posterior variances and their degrees of freedom (Smyth 2004).

    The prior is a scaled inverse chi-square, fitted to the moments of the log variances.
    """
    from scipy.optimize import brentq

    bounded = np.maximum(variances, 1e-5 * (np.median(variances) or 1))
    log_variances, pooled_df = np.log(bounded), df * len(variances)
    excess = log_variances.var(ddof=1) - _compute_trigamma(df / 2)
    if excess <= _ROUNDING_ERROR:
        return np.full_like(variances, bounded.mean()), pooled_df
    # 1/x < trigamma(x) < 1/x + 1/x² brackets the root.
    prior_df = 2 * brentq(lambda x: _compute_trigamma(x) - excess, 0.5 / excess, 2 + 2 / excess)
    prior = np.exp(log_variances.mean() - _compute_log_bias(df) + _compute_log_bias(prior_df))
    return (df * variances + prior_df * prior) / (df + prior_df), min(df + prior_df, pooled_df)


def _compute_trigamma(x: float) -> float:
    return special.zeta(2, x)


def _compute_log_bias(df: float) -> float:
    """Return the expected log of a chi-square variable over its ``df``."""
    return special.digamma(df / 2) - np.log(df / 2)
