"""Test each cluster's share between conditions, in the reference and in every run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._core.messages import emit_warning, format_count
from ..._core.threads import split_range
from ..._input.design import Design, ModelMatrices
from ..._results.result import Result
from ..runs import MatchedPartition, adjust_p_values, match_reference, match_run, select_contrasts
from .quasibinomial import compute_fold_interval, fit_quasibinomial, predict_mean_shares

DEFAULT_TEST = "quasibinomial"
_MAX_BATCH_ENTRIES = 2_000_000
_MAX_NET_CHANGE = 0.25
"""Two adjacent clusters offset each other below this value of ``_compute_net_changes``."""

type Test = str | Callable[[pd.DataFrame, pd.DataFrame], Any]


class ShareComparison(NamedTuple):
    """The test of one samples × clusters table. An untested cluster has NaN."""

    mean_shares: np.ndarray
    """Clusters × ``Design.groups``, from the fitted model."""
    p: np.ndarray

    @property
    def q(self) -> np.ndarray:
        return adjust_p_values(self.p)


class Outcomes(NamedTuple):
    """Partitions × reference clusters, with NaN where the matched cluster could not be tested."""

    log2_fold: np.ndarray
    p: np.ndarray
    q: np.ndarray


def rerun_composition(
    result: Result,
    design: Design,
    test: Test,
    alpha: float,
    get_adjacency: Callable[[], np.ndarray],
) -> tuple[pd.DataFrame, Outcomes]:
    """Return the reference's table and the runs' outcomes. ``get_adjacency`` is called lazily."""
    if not callable(test) and test != DEFAULT_TEST:
        raise ValueError(
            f"test must be {DEFAULT_TEST!r} or a function (counts, samples) -> p-values, not "
            f"{test!r}. Omit test= to use {DEFAULT_TEST!r}."
        )
    labels, order = result.labels, result.labels.get_ordered_codes()
    tables, cluster_names, matches = [], [], []
    for run in (None, *result.runs.index):
        partition = match_reference(labels) if run is None else match_run(result, run)
        tables.append(_count_cells(partition, design))
        cluster_names.append(partition.names)
        matches.append(partition.matches[order])
    comparisons = compare_shares(tables, design)
    counts = tables[0][:, order]
    if callable(test):
        comparisons = [
            comparison._replace(p=_call_user_test(test, table, names, design, comparison))
            for table, names, comparison in zip(tables, cluster_names, comparisons, strict=True)
        ]
    elif not (comparisons[0].p < alpha).any():
        _warn_if_alpha_is_unreachable(counts.sum(axis=1), design, alpha)

    mean_shares = comparisons[0].mean_shares[order]
    contrasts = select_contrasts(mean_shares)
    outcomes = np.stack(
        [_select_outcomes(*pair, contrasts) for pair in zip(comparisons, matches, strict=True)], 1
    )
    reference = _build_reference_table(counts, design, Outcomes(*outcomes[:, 0]), contrasts)
    reference.index = pd.Index(labels.order, dtype=object, name="cluster")

    net_changes = _compute_net_changes(mean_shares)
    is_significant = (reference["q"] < alpha).to_numpy()
    is_offset = np.outer(is_significant, is_significant) & (net_changes < _MAX_NET_CHANGE)
    if is_offset.any():
        is_offset &= get_adjacency()[np.ix_(order, order)]
    partners = np.where(is_offset.any(axis=1), np.where(is_offset, net_changes, 1).argmin(1), -1)
    reference["offset_by"] = pd.Categorical.from_codes(partners, labels.order).astype("str")
    return reference, Outcomes(*outcomes[:, 1:])


def compare_shares(tables: Sequence[np.ndarray], design: Design) -> list[ShareComparison]:
    """Test every column of each samples × clusters table of cell counts.

    All tables with cells in the same samples share a design matrix, and are fitted together.
    """
    widths = [table.shape[1] for table in tables]
    counts = np.hstack(tables).T
    table_totals = np.array([table.sum(axis=1) for table in tables], float)
    totals = np.repeat(table_totals, widths, axis=0)
    sample_masks, mask_indices = np.unique(table_totals > 0, axis=0, return_inverse=True)
    mean_shares = np.full((len(counts), len(design.groups)), np.nan)
    p = np.full(len(counts), np.nan)
    for mask_index, sample_mask in enumerate(sample_masks):
        samples = design.select_samples(sample_mask)
        if (matrices := design.build_matrices(samples)) is None:
            continue
        has_mask = np.repeat(mask_indices == mask_index, widths)
        clusters = np.flatnonzero(has_mask & counts[:, samples].any(axis=1))
        batch_size = max(1, _MAX_BATCH_ENTRIES // matrices.full.size)
        for start, stop in split_range(len(clusters), batch_size):
            batch = clusters[start:stop]
            batch_totals = totals[np.ix_(batch, samples)]
            shares = counts[np.ix_(batch, samples)] / batch_totals
            fit = fit_quasibinomial(shares, batch_totals, matrices)
            p[batch] = fit.p
            mean_shares[batch] = predict_mean_shares(
                fit.coefficients, matrices.nuisance, design.group_rows
            )
    splits = np.cumsum(widths)[:-1]
    return list(
        map(ShareComparison, np.split(mean_shares, splits), np.split(p, splits), strict=True)
    )


def _count_cells(partition: MatchedPartition, design: Design) -> np.ndarray:
    """Return the cell counts, as samples × the partition's clusters."""
    shape = (len(design.samples) + 1, len(partition.names) + 1)
    bins = (design.codes.astype(np.int64) + 1) * shape[1] + partition.codes + 1
    return np.bincount(bins, minlength=shape[0] * shape[1]).reshape(shape)[1:, 1:]


def _call_user_test(
    test: Callable[..., Any],
    counts: np.ndarray,
    cluster_names: list[str],
    design: Design,
    comparison: ShareComparison,
) -> np.ndarray:
    """Return the p-values of ``test`` for the clusters that ``comparison`` could fit."""
    table = pd.DataFrame(counts, design.samples.index, cluster_names)
    p, is_fitted = np.full(table.shape[1], np.nan), ~np.isnan(comparison.mean_shares[:, 0])
    if not is_fitted.any():
        return p
    samples = design.select_samples(counts.any(axis=1))
    clusters = table.columns[is_fitted]
    returned = test(table.iloc[samples, is_fitted], design.samples.iloc[samples])
    if isinstance(returned, pd.Series | dict) and set(returned.keys()) == set(clusters):
        returned = [returned[name] for name in clusters]
    values = np.asarray(returned)
    is_numeric = values.shape == clusters.shape and values.dtype.kind in "fiu"
    if not is_numeric or ((values < 0) | (values > 1)).any():
        raise ValueError(
            f"test must return one p-value between 0 and 1, or NaN, for each of the "
            f"{len(clusters)} columns of its counts, but it returned {returned!r:.80}."
        )
    p[is_fitted] = values
    return p


def _warn_if_alpha_is_unreachable(totals: np.ndarray, design: Design, alpha: float) -> None:
    """Test a cluster with every cell of the last condition, and no other cell."""
    is_last_group = design.encode_columns([design.condition])[:, -1] > 0.5
    extreme = np.column_stack([totals * is_last_group, totals * ~is_last_group])
    separation_p = compare_shares([extreme], design)[0].p[0]
    scored = f"{format_count(int((totals > 0).sum()), 'sample')} with {totals.sum():,} scored cells"
    if np.isnan(separation_p):
        raise ValueError(
            f"condition={design.condition!r} cannot be tested on the {scored}: too few replicates "
            "have cells in the scored clusters. Pass other groups=, or fewer covariates=."
        )
    if separation_p >= alpha:
        emit_warning(
            f"The design has too little power for alpha={alpha:g}: on {scored}, even complete "
            f"separation of the conditions gives p={separation_p:.2g}. It needs more samples or "
            "cells, or fewer covariates=."
        )


def _select_outcomes(
    comparison: ShareComparison, matches: np.ndarray, contrasts: np.ndarray
) -> np.ndarray:
    """Return the fields of ``Outcomes`` for the clusters ``matches``, in which -1 is no match."""
    is_tested = np.append(~np.isnan(comparison.p), False)[matches]
    clusters = matches[is_tested]
    denominators, numerators = comparison.mean_shares[clusters, contrasts[is_tested].T]
    with np.errstate(divide="ignore", invalid="ignore"):
        folds = np.where(
            np.isclose(numerators, denominators, 1e-7, 0), 1, numerators / denominators
        )
        outcomes = np.full((len(Outcomes._fields), len(matches)), np.nan)
        outcomes[:, is_tested] = np.log2(folds), comparison.p[clusters], comparison.q[clusters]
    return outcomes


def _build_reference_table(
    counts: np.ndarray, design: Design, outcomes: Outcomes, contrasts: np.ndarray
) -> pd.DataFrame:
    folds = outcomes.log2_fold
    lower, upper = _compute_intervals(counts, design, contrasts, ~np.isnan(folds)).T
    directed = np.where((folds < 0)[:, None], contrasts[:, ::-1], contrasts)
    directed[~(np.abs(folds) > 0)] = -1
    with np.errstate(invalid="ignore"):
        top_share = counts.max(axis=0) / counts.sum(axis=0)
    columns = {
        "log2_fold": folds,
        "log2_fold_lower": np.minimum(lower, folds),
        "log2_fold_upper": np.maximum(upper, folds),
        "p": outcomes.p,
        "q": outcomes.q,
        "higher_in": pd.Categorical.from_codes(directed[:, 1], design.groups).astype("str"),
        "lower_in": pd.Categorical.from_codes(directed[:, 0], design.groups).astype("str"),
        "top_sample": np.where(top_share > 0, design.samples.index[counts.argmax(axis=0)], ""),
        "top_sample_share": top_share,
    }
    return pd.DataFrame(columns)


def _compute_intervals(
    counts: np.ndarray, design: Design, contrasts: np.ndarray, is_tested: np.ndarray
) -> np.ndarray:
    """Return clusters × 2: the interval of each cluster's log2 fold change for its contrast."""
    intervals = np.full(contrasts.shape, np.nan)
    samples = design.select_samples(counts.any(axis=1))
    if (matrices := design.build_matrices(samples)) is None:
        return intervals
    totals = np.broadcast_to(counts[samples].sum(axis=1, dtype=float), counts[samples].T.shape)
    shares = counts[samples].T / totals
    indicators = np.column_stack([1 - matrices.tested.sum(axis=1), matrices.tested])
    for contrast in np.unique(contrasts[is_tested], axis=0):
        clusters = is_tested & (contrasts == contrast).all(axis=1)
        tested = np.column_stack([np.delete(indicators, contrast, 1), indicators[:, contrast[1]]])
        fit = fit_quasibinomial(shares[clusters], totals[clusters], matrices)
        intervals[clusters] = compute_fold_interval(
            shares[clusters],
            fit.weights,
            fit.critical_deviance,
            ModelMatrices(matrices.nuisance, tested),
        )
    return intervals


def _compute_net_changes(mean_shares: np.ndarray) -> np.ndarray:
    """Return clusters × clusters: the change of each pair's summed share over their total change.

    It is 0 if the two changes cancel, and 1 if they have the same direction. A test of the sum
    would instead depend on the design's power: it rejects a paired design's small net change.
    """
    from scipy.spatial.distance import cdist

    deviations = mean_shares - mean_shares.mean(axis=1, keepdims=True)
    changes = np.linalg.norm(deviations, axis=1)
    with np.errstate(invalid="ignore"):
        return cdist(deviations, -deviations) / np.add.outer(changes, changes)
