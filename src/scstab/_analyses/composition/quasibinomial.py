"""Quasi-binomial regression of many clusters' shares on one design matrix.

Every array of shares, weights or linear predictors is clusters × samples.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..._input.design import ModelMatrices

CONFIDENCE_LEVEL = 0.95
MIN_SHARE = 1e-7
"""A fitted share below this is zero: its coefficient diverges to minus infinity."""

_MAX_ITERATIONS, _MAX_HALVINGS, _MAX_STEP = 60, 10, 4.0
_DEVIANCE_TOLERANCE, _MIN_VARIANCE = 1e-8, 1e-9
_MIN_DEGREES_OF_FREEDOM = 0.01
_CORRELATION_ITERATIONS = 2
_MAX_LOG_ODDS_RATIO = 20.0


class QuasiBinomialFit(NamedTuple):
    """The result of :func:`fit_quasibinomial`. Each array has one row per cluster."""

    p: np.ndarray
    weights: np.ndarray
    coefficients: np.ndarray
    """Those of ``ModelMatrices.full``."""
    critical_deviance: np.ndarray
    """The increase in deviance at which ``p`` would be ``1 - CONFIDENCE_LEVEL``."""


def fit_quasibinomial(
    shares: np.ndarray, totals: np.ndarray, matrices: ModelMatrices
) -> QuasiBinomialFit:
    """Test ``matrices.tested`` for each row of ``shares``, which are fractions of ``totals`` cells.

    ``p`` is that of an F test of the deviance. The dispersion is the larger of Pearson's estimate
    and a heteroscedasticity-robust one. The first alone is too small when a few samples dominate a
    cluster, and the second when a small group is nearly constant.
    """
    full, tested_count = matrices.full, matrices.tested.shape[1]
    weights = totals
    coefficients, deviance = _fit_logistic(shares, weights, full)
    for _ in range(_CORRELATION_ITERATIONS):
        weights = _update_weights(shares, totals, weights, coefficients, full)
        coefficients, deviance = _fit_logistic(shares, weights, full, start=coefficients)
    null_coefficients, null_deviance = _fit_logistic(shares, weights, matrices.nuisance)
    fitted = special.expit(coefficients @ full.T)
    null_fitted = special.expit(null_coefficients @ matrices.nuisance.T)
    explained_deviance = np.maximum(null_deviance - deviance, 0)

    basis = _compute_weighted_basis(full, weights * _compute_variance(null_fitted))
    null_basis, tested_basis = np.split(basis, [-tested_count], axis=2)
    # A pair without any cell of the cluster is fitted exactly, and adds no degree of freedom.
    null_df = ((1 - (null_basis**2).sum(axis=2)) * _is_interior(null_fitted)).sum(axis=1).round()
    residual_df = np.maximum(null_df - tested_count, _MIN_DEGREES_OF_FREEDOM)

    scale = tested_count * np.maximum(
        _estimate_pearson_dispersion(shares, totals, weights, fitted, full),
        _estimate_robust_dispersion(shares, weights, null_fitted, full, tested_basis),
    )
    p = special.fdtrc(tested_count, residual_df, explained_deviance / scale)
    critical_deviance = scale * special.fdtri(tested_count, residual_df, CONFIDENCE_LEVEL)
    return QuasiBinomialFit(
        np.where(null_df > 0, p, np.nan), weights, coefficients, critical_deviance
    )


def predict_mean_shares(
    coefficients: np.ndarray, nuisance: np.ndarray, condition_rows: np.ndarray
) -> np.ndarray:
    """Return clusters × ``condition_rows``: the mean fitted share if all samples had that row."""
    nuisance_coefficients, effects = np.split(coefficients, [nuisance.shape[1]], axis=1)
    log_odds = (nuisance_coefficients @ nuisance.T)[:, None] + (effects @ condition_rows.T)[
        ..., None
    ]
    mean_shares = special.expit(log_odds).mean(axis=2)
    return np.where(mean_shares < MIN_SHARE, 0, mean_shares)


def compute_fold_interval(
    shares: np.ndarray, weights: np.ndarray, critical_deviance: np.ndarray, matrices: ModelMatrices
) -> np.ndarray:
    """Return clusters × 2: the profile-likelihood interval of a log2 fold change.

    The fold change is that of the last tested column, from 0 to 1, with the other tested columns
    at 0. A bound that the deviance does not constrain is infinite.
    """
    from scipy.optimize.elementwise import find_root

    free_columns, contrast = matrices.full[:, :-1], matrices.full[:, -1]
    coefficients, deviance = _fit_logistic(shares, weights, matrices.full)
    clusters, sides = np.repeat(np.arange(len(shares)), 2), np.tile([-1, 1], len(shares))

    def fit_profile(effects: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _fit_logistic(shares[rows], weights[rows], free_columns, np.outer(effects, contrast))

    def compute_excess(effects: np.ndarray, rows: np.ndarray) -> np.ndarray:
        increase = np.maximum(fit_profile(effects, rows)[1] - deviance[rows], 0)
        return np.sqrt(increase / critical_deviance[rows]) - 1

    estimates = np.clip(coefficients[clusters, -1], -_MAX_LOG_ODDS_RATIO, _MAX_LOG_ODDS_RATIO)
    bracket = np.sort([estimates, sides * _MAX_LOG_ODDS_RATIO], axis=0)
    roots = find_root(compute_excess, bracket, args=(clusters,), tolerances={"xatol": 1e-4})
    effects = np.where(roots.success, roots.x, 0)
    nuisance_coefficients = fit_profile(effects, clusters)[0][:, : matrices.nuisance.shape[1]]
    log_odds = nuisance_coefficients @ matrices.nuisance.T
    folds = special.expit(log_odds + effects[:, None]).sum(1) / special.expit(log_odds).sum(1)
    return np.where(roots.success, np.log2(folds), sides * np.inf).reshape(-1, 2)


def _update_weights(
    shares: np.ndarray,
    totals: np.ndarray,
    weights: np.ndarray,
    coefficients: np.ndarray,
    matrix: np.ndarray,
) -> np.ndarray:
    """Return Williams' weights ``n / (1 + (n - 1) * rho)``, with one ``rho`` per cluster.

    The moment equation for ``rho`` is weighted by the squared weights. Unweighted, the residual
    of one sample with three cells would determine it.
    """
    fitted = special.expit(coefficients @ matrix.T)
    variance = _compute_variance(fitted)
    leverage = (_compute_weighted_basis(matrix, weights * variance) ** 2).sum(axis=2)
    excess = (shares - fitted) ** 2 / variance - (1 - leverage) / totals
    slope = (1 - leverage) * (1 - 1 / totals)
    precision = weights**2 * _is_interior(fitted)
    correlation = np.vecdot(precision, excess) / (np.vecdot(precision, slope) + MIN_SHARE)
    return totals / (1 + (totals - 1) * np.clip(correlation, 0, 1)[:, None])


def _estimate_pearson_dispersion(
    shares: np.ndarray,
    totals: np.ndarray,
    weights: np.ndarray,
    fitted: np.ndarray,
    matrix: np.ndarray,
) -> np.ndarray:
    """Return Pearson's statistic per degree of freedom, or that of binomial noise if it is larger.

    A sample in which no cell is expected has a residual near 0 at any dispersion. Each sample's
    degree of freedom is therefore multiplied by the Poisson probability of at least one cell.
    """
    variance = _compute_variance(fitted)
    leverage = (_compute_weighted_basis(matrix, weights * variance) ** 2).sum(axis=2)
    effective_df = np.vecdot(1 - leverage, 1 - np.exp(-totals * variance))
    pearson = (weights * (shares - fitted) ** 2 / variance).sum(axis=1)
    dispersion = pearson / np.maximum(effective_df, _MIN_DEGREES_OF_FREEDOM)
    return np.maximum(dispersion, (weights / totals).mean(axis=1))


def _estimate_robust_dispersion(
    shares: np.ndarray,
    weights: np.ndarray,
    null_fitted: np.ndarray,
    matrix: np.ndarray,
    tested_basis: np.ndarray,
) -> np.ndarray:
    """Return the HC2 variance of the null model's deviance residuals, along the observed effect.

    The residuals are centred by an unweighted fit on ``matrix``. A weighted one would explain the
    few pairs that dominate a cluster almost exactly, and so underestimate their variance.
    """
    divergence = special.rel_entr(shares, null_fitted)
    divergence += special.rel_entr(1 - shares, 1 - null_fitted)
    residuals = np.sign(shares - null_fitted) * np.sqrt(2 * weights * np.maximum(divergence, 0))
    basis = np.linalg.qr(matrix).Q
    centred, leverage = residuals - residuals @ basis @ basis.T, (basis**2).sum(axis=1)
    variances = centred**2 / np.maximum(1 - leverage, _MIN_VARIANCE)

    pearson_residuals = (shares - null_fitted) * np.sqrt(weights / _compute_variance(null_fitted))
    effect = np.matvec(tested_basis, np.vecmat(pearson_residuals, tested_basis))
    return np.average(variances, axis=1, weights=effect**2 + np.finfo(float).tiny)


def _fit_logistic(
    shares: np.ndarray,
    weights: np.ndarray,
    matrix: np.ndarray,
    offsets: np.ndarray | None = None,
    *,
    start: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's coefficients and deviance, by Newton's method with step halving.

    Without the initial coefficients ``start``, it starts from a fit of the empirical log odds.
    """
    offsets = np.zeros_like(shares) if offsets is None else offsets
    entropy = special.entr(shares) + special.entr(1 - shares)

    def compute_deviance(rows: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        log_odds = coefficients @ matrix.T + offsets[rows]
        # This equals np.logaddexp(0, log_odds), which is not vectorised and is slower.
        softplus = np.maximum(log_odds, 0) + np.log1p(np.exp(-np.abs(log_odds)))
        cross_entropy = softplus - shares[rows] * log_odds
        return 2 * np.vecdot(weights[rows], cross_entropy - entropy[rows])

    def solve_normal_equations(information: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        hessian = (matrix.T * information[:, None]) @ matrix
        return np.linalg.solve(hessian, (gradient @ matrix)[..., None])[..., 0]

    if start is None:
        smoothed = (weights * shares + 0.5) / (weights + 1)
        information = weights * _compute_variance(smoothed)
        start = solve_normal_equations(
            information, information * (special.logit(smoothed) - offsets)
        )
    coefficients, active = start.copy(), np.arange(len(shares))
    deviance = compute_deviance(active, coefficients)
    for _ in range(_MAX_ITERATIONS):
        fitted = special.expit(coefficients[active] @ matrix.T + offsets[active])
        steps = solve_normal_equations(
            weights[active] * _compute_variance(fitted), weights[active] * (shares[active] - fitted)
        )
        steps /= np.maximum(np.abs(steps @ matrix.T).max(axis=1, keepdims=True) / _MAX_STEP, 1)
        for _ in range(_MAX_HALVINGS):
            decrease = deviance[active] - compute_deviance(active, coefficients[active] + steps)
            if not (overshoots := decrease < -_DEVIANCE_TOLERANCE).any():
                break
            steps[overshoots] /= 2
        steps[overshoots], decrease[overshoots] = 0, 0
        coefficients[active] += steps
        deviance[active] -= decrease
        if not len(active := active[decrease > _DEVIANCE_TOLERANCE]):
            break
    return coefficients, deviance


def _compute_weighted_basis(matrix: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return clusters × samples × columns: the Q of each weighted design matrix."""
    return np.linalg.qr(np.sqrt(information)[..., None] * matrix).Q


def _compute_variance(fitted: np.ndarray) -> np.ndarray:
    return np.maximum(fitted * (1 - fitted), _MIN_VARIANCE)


def _is_interior(fitted: np.ndarray) -> np.ndarray:
    return np.minimum(fitted, 1 - fitted) > MIN_SHARE
