"""The tables of a resolution sweep, its rule, and two checks against a single population."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from .._analyses.boundaries.density import (
    MAX_BOUNDARY_CLUSTERS,
    build_pair_mask,
    measure_boundaries,
)
from .._core.states import PerturbationKind, Separation
from .._execute.runner import ProgressBar
from .._results.recovery import RecoveryThresholds
from ..metrics._contingency import ContingencyTable
from .execution import Clustering, Search, Setting
from .scoring import (
    ScoredClustering,
    bracket_cluster_counts,
    compute_reproducible_share,
    score_settings,
)

MIN_SHARE = 0.95
_HEADROOM_SHARE = 0.75
"""The null ARI of two distant groups can exceed 0.8, where a fixed margin is unreachable."""
_MAX_DENSITY_RATIO = 0.5
"""Stricter than for one boundary, since one separated pair at any resolution is enough."""
_NULL_DRAW_COUNT, _RUNS_PER_NULL, _MAX_NULL_CELLS = 3, 5, 10_000


class Rejection(StrEnum):
    """Why a resolution is not a candidate. The values are stored."""

    ONE_CLUSTER = "one cluster"
    NOT_REPRODUCIBLE = "not reproducible"
    NOT_SEPARATED = "not separated"
    TOO_MANY_CLUSTERS = "too many clusters"
    NEAR_NULL = "near the null"


class SweepRule(NamedTuple):
    min_share: float
    margin: float | None
    null: bool

    def format_sentence(self, thresholds: RecoveryThresholds) -> str:
        sentence = (
            f"A resolution passes if at least {100 * self.min_share:g}% of the cells are in "
            f"reproducible clusters (Jaccard index ≥ {thresholds.min_jaccard:g} in at least "
            f"{100 * thresholds.min_recovery:g}% of the subsamples)"
        )
        if not self.null:
            return f"{sentence}; with null=False, data without clusters may pass."
        sentence += " and a density minimum separates two of its clusters"
        if self.margin is not None:
            sentence += (
                f", provided that its median ARI exceeds the Gaussian null's by {self.margin:g} "
                f"(or by {_HEADROOM_SHARE:.0%} of the distance to 1, if that is less)"
            )
        return f"{sentence}."

    def find_rejections(self, table: pd.DataFrame) -> np.ndarray:
        """Return the first ``Rejection`` of each row, or an empty string if it passes."""
        conditions = {
            Rejection.ONE_CLUSTER: table["n_clusters"] < 2,
            Rejection.NOT_REPRODUCIBLE: table["share_reproducible"] < self.min_share,
        }
        if self.null:
            conditions[Rejection.NOT_SEPARATED] = table["n_separated"] == 0
            conditions[Rejection.TOO_MANY_CLUSTERS] = table["n_separated"].isna()
        if self.null and self.margin is not None:
            margin = np.minimum(self.margin, _HEADROOM_SHARE * (1 - table["null_ari"]))
            conditions[Rejection.NEAR_NULL] = ~(table["ari_median"] > table["null_ari"] + margin)
        return np.select(list(conditions.values()), list(conditions), "").astype(object)


def run_sweep(
    search: Search, settings: Sequence[Setting], rule: SweepRule
) -> tuple[list[Clustering], dict[str, Any]]:
    """Return the partition of each of the ascending ``settings``, and the values to store."""
    options = search.options
    with ProgressBar("sweep", len(settings) * options.n_runs, options.progress) as bar:
        scores = list(score_settings(search, settings, progress=bar))
    clusterings = [score.clustering for score in scores]
    clusters = [
        _tabulate_clusters(score, coarser, options.thresholds)
        for score, coarser in zip(scores, [None, *clusterings[:-1]], strict=True)
    ]
    table = pd.DataFrame(map(_summarize_resolution, scores, clusters, strict=True))
    if rule.null and (table["n_clusters"] > 1).any():
        _add_null_columns(table, search, clusterings, rule)
    reasons = rule.find_rejections(table)
    table = table.assign(passes=reasons == "", reason=reasons)
    # As a categorical with a fixed category, it can be saved even if every value is missing.
    dtypes = {"worst_perturbation": pd.CategoricalDtype([PerturbationKind.SUBSAMPLE.value])}
    return clusterings, {
        "table": table.astype({"not_reproducible": object, "reason": object}),
        "clusters": pd.concat(clusters, ignore_index=True).astype(dtypes),
        "branches": _tabulate_branches(clusterings),
        "finest_passing": float(table["resolution"][table["passes"]].max()),
        "rule": rule.format_sentence(options.thresholds),
    }


def _tabulate_clusters(
    score: ScoredClustering, coarser: Clustering | None, thresholds: RecoveryThresholds
) -> pd.DataFrame:
    clustering, table = score.clustering, score.summarize_clusters(thresholds)
    table.insert(0, "resolution", clustering.setting.resolution)
    table.insert(1, "cluster", pd.Series(clustering.names, dtype=object))
    table["jaccard_mean"] = np.ma.masked_invalid(score.jaccard).mean(axis=0).filled(0)
    overlap = coarser and ContingencyTable(clustering.partition, coarser.partition)
    return table.assign(jaccard_lower=overlap.best_jaccard() if overlap else np.nan)


def _summarize_resolution(score: ScoredClustering, clusters: pd.DataFrame) -> dict[str, Any]:
    return {
        "resolution": score.clustering.setting.resolution,
        "n_clusters": len(clusters),
        "n_reproducible": clusters["reproducible"].sum(),
        "share_reproducible": compute_reproducible_share(clusters),
        "n_separated": np.nan,
        "ari_min": score.aris.min(),
        "ari_median": np.median(score.aris),
        "ari_max": score.aris.max(),
        "null_ari_min": np.nan,
        "null_ari": np.nan,
        "jaccard_min": clusters["jaccard_mean"].min(),
        "not_reproducible": ", ".join(clusters["cluster"][~clusters["reproducible"]]),
    }


def _tabulate_branches(clusterings: list[Clustering]) -> pd.DataFrame:
    """Return how many cells each cluster shares with each ``parent`` at the previous resolution."""
    rows = []
    for coarse, fine in pairwise(clusterings):
        table = ContingencyTable(coarse.partition, fine.partition)
        parents, names = coarse.names, fine.names
        rows += [
            (fine.setting.resolution, names[cluster], parents[parent], count)
            for cluster, parent, count in zip(table.columns, table.rows, table.counts, strict=True)
        ]
    dtypes = {"resolution": float, "cluster": object, "parent": object, "n_cells": int}
    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)


def _add_null_columns(
    table: pd.DataFrame, search: Search, clusterings: list[Clustering], rule: SweepRule
) -> None:
    is_split = table["n_clusters"] > 1
    for row in table.index[is_split & (table["share_reproducible"] >= rule.min_share)]:
        table.loc[row, "n_separated"] = _count_separations(search, clusterings[row])
    null_aris, cluster_counts = [], table["n_clusters"][is_split].to_numpy()
    graph = clusterings[-1].setting
    with ProgressBar("null", _NULL_DRAW_COUNT, search.options.progress, unit="draw") as bar:
        for draw in range(_NULL_DRAW_COUNT):
            null_search = _draw_gaussian_null(search, graph, draw)
            null_aris.append(_compute_highest_aris(null_search, graph, cluster_counts))
            bar.update()
    table.loc[is_split, "null_ari_min"] = np.fmin.reduce(null_aris)
    table.loc[is_split, "null_ari"] = np.fmax.reduce(null_aris)


def _count_separations(search: Search, clustering: Clustering) -> float:
    """Return the separated pairs of adjacent clusters, plus all connected components but one."""
    if clustering.n_clusters > MAX_BOUNDARY_CLUSTERS:
        return np.nan
    labels = clustering.labels
    boundaries = measure_boundaries(labels, search.build_geometry(clustering), _MAX_DENSITY_RATIO)
    component_count, _ = connected_components(build_pair_mask(labels, boundaries))
    return (boundaries["verdict"] == Separation.SEPARATED).sum() + component_count - 1


def _draw_gaussian_null(search: Search, graph: Setting, draw: int) -> Search:
    """Return the search of a Gaussian sample with the clustered cells' mean and covariance."""
    generator = np.random.default_rng([search.options.random_state, draw])
    clustered = np.flatnonzero(search.dataset.clustered_mask)
    coordinates = search.get_coordinates(graph)[clustered, : graph.n_pcs]
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(coordinates, rowvar=False)))
    transform = (axes * np.sqrt(variances.clip(0))).T.astype(np.float32)
    noise = generator.standard_normal(coordinates[:_MAX_NULL_CELLS].shape, np.float32)
    # Each row takes the batch of one of these cells, which a bbknn graph needs.
    cells = clustered[np.linspace(0, len(clustered) - 1, len(noise)).astype(int)]
    sample = noise @ transform + coordinates.mean(axis=0)
    options = search.options._replace(n_runs=_RUNS_PER_NULL)
    return Search(options, search.parameters, search.dataset.with_coordinates(sample, cells))


def _compute_highest_aris(search: Search, graph: Setting, cluster_counts: np.ndarray) -> np.ndarray:
    """Return the highest median ARI at each of ``cluster_counts``, interpolated between counts."""
    counts = bracket_cluster_counts(search, graph, cluster_counts.min(), cluster_counts.max())
    if (counts := counts[counts > 1]).empty:
        return np.full(len(cluster_counts), np.nan)
    reached = np.unique(counts)
    below = reached[(np.searchsorted(reached, cluster_counts, side="right") - 1).clip(0)]
    above = reached[np.searchsorted(reached, cluster_counts).clip(max=len(reached) - 1)]
    settings = graph.expand_resolutions(counts.index[counts.isin([*below, *above])])
    scores = list(score_settings(search, settings, cluster_counts=range(2, _MAX_NULL_CELLS)))
    medians = pd.Series([np.median(score.aris) for score in scores])
    highest = medians.groupby([score.clustering.n_clusters for score in scores]).max()
    return np.interp(cluster_counts, highest.index, highest)
