"""Join clusters into groups, by how the runs cluster them or by the density between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ..._core.arguments import validate_proportion
from ..._core.errors import UnsupportedError
from ..._core.labels import Labels
from ..._results.recovery import RecoveryThresholds, summarize_recovery
from ..._results.result import Result
from ...metrics._contingency import ContingencyTable
from .density import (
    build_indicator_matrix,
    build_pair_mask,
    check_cluster_count,
    find_density_groups,
)
from .evidence import ALPHA, Evidence

MIN_COCLUSTERING = 0.15
"""Low, because the runs divide an overclustered population elsewhere, which dilutes each pair."""
_JOIN_COLUMNS = ["group", "other", "coclustering", "recovery_rate", "other_recovery_rate"]


class MergeLevel(NamedTuple):
    """One grouping. Each array has an entry per cluster, by code."""

    groups: np.ndarray
    """The lowest code in the cluster's group."""
    recovery_rate: np.ndarray
    """The recovery rate of that group."""


class Merging(NamedTuple):
    labels: Labels
    levels: list[MergeLevel]
    """From the clusters to the final groups, with one join between consecutive levels."""
    joins: pd.DataFrame
    """One row per join, in order: both names, their ``coclustering`` and their recovery rates."""
    groups: pd.DataFrame
    """By final group: its ``clusters``, its ``size`` and the columns of ``summarize_recovery``."""
    thresholds: RecoveryThresholds

    def list_partners(self, name: str) -> list[str]:
        """Return the other clusters in the final group of the cluster ``name``."""
        clusters = next(names for names in self.groups["clusters"] if name in names)
        return [other for other in clusters if other != name]

    def to_categorical(self) -> pd.Categorical:
        return label_groups(self.labels, self.levels[-1].groups)


def name_groups(labels: Labels, groups: np.ndarray) -> dict[str, list[int]]:
    """Return the codes in each group, under a name such as ``3+7``, in the clusters' order."""
    codes_by_group: dict[int, list[int]] = {}
    for code in labels.get_ordered_codes():
        codes_by_group.setdefault(groups[code], []).append(code)
    codes_by_name: dict[str, list[int]] = {}
    for codes in codes_by_group.values():
        name = "+".join(labels.names[code] for code in codes)
        # Labels that contain a plus sign could give two groups the same name.
        while name in codes_by_name or (len(codes) > 1 and name in labels.names):
            name = f"({name})"
        codes_by_name[name] = codes
    return codes_by_name


def label_groups(labels: Labels, groups: np.ndarray) -> pd.Categorical:
    """Return the name of each cell's group."""
    codes_by_name, positions = name_groups(labels, groups), np.full(len(groups) + 1, -1)
    for position, codes in enumerate(codes_by_name.values()):
        positions[codes] = position
    return pd.Categorical.from_codes(
        positions[labels.codes], pd.Index([*codes_by_name], dtype="str")
    )


def merge_by_density(labels: Labels, pairs: pd.DataFrame) -> pd.Categorical:
    return label_groups(labels, find_density_groups(labels, pairs))


def compute_mixing_rates(result: Result, pairs: pd.DataFrame) -> np.ndarray:
    """Return, per pair, the share of runs in which both have their plurality in one cluster."""
    runs = result.counted_runs if result.rerun_perturbations else []
    destinations = np.full((len(runs), len(result.labels.names)), -1)
    for row, run in enumerate(runs):
        table = ContingencyTable(result.get_partition(run).codes, result.labels.codes)
        destinations[row] = table.find_majority_rows()
    first, second = destinations[:, pairs["first"]], destinations[:, pairs["second"]]
    has_both = (first >= 0) & (second >= 0)
    with np.errstate(invalid="ignore"):
        return (has_both & (first == second)).sum(axis=0) / has_both.sum(axis=0)


class _JoinConstraint(NamedTuple):
    """Masks of clusters × clusters, by code."""

    permitted: np.ndarray
    """A join of the runs needs one such pair between its two groups."""
    forbidden: np.ndarray
    """No join may have one."""
    required: np.ndarray
    """With one, the groups are joined whatever the runs show."""


class Merger:
    """Joins clusters, and scores each grouping from the contingency tables of the counted runs."""

    def __init__(
        self, result: Result, thresholds: RecoveryThresholds, min_coclustering: float
    ) -> None:
        check_cluster_count(result.labels)
        if not result.rerun_perturbations:
            raise UnsupportedError(
                "Merging needs reruns of the recipe, and this result has only external partitions. "
                "Run scstab.tl.stability first."
            )
        self._result, self._thresholds = result, thresholds
        self._min_coclustering = validate_proportion("min_coclustering", min_coclustering)
        tables = [
            ContingencyTable(result.labels.codes, result.get_partition(run).codes).to_sparse().T
            for run in result.counted_runs
        ]
        self._counts = sparse.vstack(tables, format="csr")
        """The clusters of all runs × the reference's clusters."""
        self._run_index = np.repeat(np.arange(len(tables)), [table.shape[0] for table in tables])
        self._sizes = np.array([table.sum(axis=0) for table in tables], float)
        """Runs × the reference's clusters: the cells that were compared."""
        self._coclustered_pairs = (self._counts.T.astype(float) @ self._counts).toarray()
        self.by_runs = self._join_groups()

    def join_across(
        self, pairs: pd.DataFrame, evidence: Sequence[Evidence], start: Merging | None = None
    ) -> Merging:
        """Join across ``evidence`` only: where the runs do, and throughout one population.

        One population is a group of ``find_density_groups`` in which no split replicates, neither
        of adjacent clusters nor of the whole group. There the runs may reproduce a division by
        depth, and a few small clusters are undetermined by chance.
        """
        labels, codes = self._result.labels, pairs[["first", "second"]].to_numpy(int).T
        group, other_group = find_density_groups(labels, pairs)[codes]
        replicates = (pairs["q"] < ALPHA) | (pairs["evidence"] == Evidence.TECHNICAL)
        replicates |= ~(pairs["p_halves"] >= ALPHA)
        is_inside = group == other_group
        is_one_population = is_inside & ~np.isin(group, group[is_inside & replicates])
        has_evidence = pairs["evidence"].isin(evidence)
        is_joined_by_runs = np.equal(*self.by_runs.levels[-1].groups[codes])
        constraint = _JoinConstraint(
            permitted=build_pair_mask(labels, pairs[has_evidence & is_joined_by_runs]),
            forbidden=build_pair_mask(labels, pairs[~has_evidence & ~is_one_population]),
            required=build_pair_mask(labels, pairs[has_evidence & is_one_population]),
        )
        return self._join_groups(constraint, start)

    def _join_groups(
        self, constraint: _JoinConstraint | None = None, start: Merging | None = None
    ) -> Merging:
        """Repeatedly join the two most co-clustered groups of which one is not reproducible."""
        result, labels = self._result, self._result.labels
        groups = np.arange(len(labels.names)) if start is None else start.levels[-1].groups
        perturbations = result.runs["perturbation"][result.counted_runs]
        levels, joins = [], []
        while True:
            members = build_indicator_matrix(groups, len(groups))
            jaccard, scores = self._compute_jaccard(members), self._compute_coclustering(members)
            recovery = summarize_recovery(jaccard, perturbations, self._thresholds)
            levels.append(MergeLevel(groups, recovery["recovery_rate"].to_numpy()[groups]))
            codes_by_name = name_groups(labels, groups)
            needs_join = ~recovery["reproducible"].to_numpy()
            is_joinable = (scores > 0) & (scores >= self._min_coclustering)
            is_joinable &= needs_join[:, None] | needs_join
            if constraint is not None:
                permitted, forbidden, required = (
                    members.T @ mask @ members > 0 for mask in constraint
                )
                is_joinable = (is_joinable & permitted | required) & ~forbidden
            names = {min(codes): name for name, codes in codes_by_name.items()}
            if not len(candidates := np.argwhere(np.triu(is_joinable, 1))):
                break
            first, second = candidates[scores[*candidates.T].argmax()]
            pair = [group for group in names if group in (first, second)]
            rates = recovery["recovery_rate"][pair]
            joins.append((*map(names.get, pair), scores[first, second], *rates))
            groups = np.where(groups == second, first, groups)

        clusters = [[labels.names[code] for code in codes] for codes in codes_by_name.values()]
        table = recovery.iloc[[*names]].set_axis(
            pd.Index([*codes_by_name], dtype="str", name="group")
        )
        table.insert(0, "clusters", clusters)
        table.insert(1, "size", [sum(result.sizes[name] for name in group) for group in clusters])
        join_table = pd.DataFrame(joins, columns=_JOIN_COLUMNS)
        return Merging(labels, levels, join_table, table, self._thresholds)

    def _compute_coclustering(self, members: sparse.csr_matrix) -> np.ndarray:
        """Return ``P(A, B) / sqrt(P(A, A) P(B, B))``, with P the share of co-clustered pairs."""
        sizes = self._sizes @ members
        with np.errstate(invalid="ignore"):
            shares = members.T @ self._coclustered_pairs @ members / (sizes.T @ sizes)
            return np.nan_to_num(shares / np.sqrt(np.outer(shares.diagonal(), shares.diagonal())))

    def _compute_jaccard(self, members: sparse.csr_matrix) -> np.ndarray:
        """Return runs × groups, after each run's clusters take the name of their majority group."""
        counts = (self._counts @ members.astype(int)).T.tocoo()
        table = ContingencyTable.from_counts(counts.row, counts.col, counts.data, counts.shape)
        majority = table.find_majority_rows()[counts.col]
        # One table for all runs, in which each run has its own copy of the groups.
        offsets, size = self._run_index[counts.col] * members.shape[1], self._sizes.size
        named = ContingencyTable.from_counts(
            offsets + counts.row, offsets + majority, counts.data, (size, size)
        )
        return named.best_jaccard().reshape(self._sizes.shape)
