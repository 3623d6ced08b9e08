"""Join clusters into groups, by how the runs cluster them or by the density between them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..._core.arguments import validate_proportion
from ..._core.errors import UnsupportedError
from ..._core.labels import Labels
from ..._core.states import Separation
from ..._results.recovery import RecoveryThresholds, summarize_recovery
from ..._results.result import Result
from ...metrics._contingency import ContingencyTable
from .density import build_indicator_matrix, build_pair_mask, check_cluster_count

MIN_COCLUSTERING = 0.15
"""Low, because the runs divide an overclustered population elsewhere, which dilutes each pair."""
_JOIN_COLUMNS = ["group", "other", "coclustering", "recovery_rate", "other_recovery_rate"]


class MergeLevel(NamedTuple):
    """One grouping. Each array has an entry per cluster, by code."""

    groups: np.ndarray
    """The lowest code in the cluster's group."""
    recovery_rate: np.ndarray
    """The recovery rate of that group."""


@dataclass(frozen=True, eq=False)
class Merging:
    labels: Labels
    levels: list[MergeLevel]
    """From the clusters to the final groups, with one join between consecutive levels."""
    joins: pd.DataFrame
    """One row per join, in order: both names, their ``coclustering`` and their recovery rates."""
    groups: pd.DataFrame
    """By final group: its ``clusters``, its ``size`` and the columns of ``summarize_recovery``."""
    thresholds: RecoveryThresholds

    def list_partners(self, code: int) -> np.ndarray:
        """Return the codes of the other clusters in the final group of ``code``, in order."""
        groups, codes = self.levels[-1].groups, self.labels.get_ordered_codes()
        return codes[(groups[codes] == groups[code]) & (codes != code)]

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


def find_density_groups(labels: Labels, pairs: pd.DataFrame) -> np.ndarray:
    """Return each cluster's connected component, over the adjacent pairs that are not separated."""
    adjacency = build_pair_mask(labels, pairs[pairs["verdict"] == Separation.NOT_SEPARATED])
    return connected_components(adjacency, directed=False)[1]


def merge_by_density(labels: Labels, pairs: pd.DataFrame) -> pd.Categorical:
    return label_groups(labels, find_density_groups(labels, pairs))


class JoinConstraint(NamedTuple):
    """Masks of clusters × clusters, by code."""

    permitted: np.ndarray
    """A join needs one such pair between its two groups."""
    forbidden: np.ndarray
    """It must have no such pair."""
    required: np.ndarray
    """With such a pair, it is made whatever the runs show."""


def join_clusters(
    overlaps: RunOverlaps,
    thresholds: RecoveryThresholds,
    min_coclustering: float = MIN_COCLUSTERING,
    constraint: JoinConstraint | None = None,
    groups: np.ndarray | None = None,
) -> Merging:
    """Repeatedly join the two most co-clustered groups of which one is not reproducible.

    ``groups`` is the grouping to start from, as in ``MergeLevel``.
    """
    validate_proportion("min_coclustering", min_coclustering)
    result, labels = overlaps.result, overlaps.result.labels
    groups = np.arange(len(labels.names)) if groups is None else groups
    perturbations = result.runs["perturbation"][result.counted_runs]
    levels, joins = [], []
    while True:
        members = build_indicator_matrix(groups, len(groups))
        recovery = summarize_recovery(overlaps.compute_jaccard(members), perturbations, thresholds)
        levels.append(MergeLevel(groups, recovery["recovery_rate"].to_numpy()[groups]))
        codes_by_name = name_groups(labels, groups)
        needs_join = ~recovery["reproducible"].to_numpy()
        scores = overlaps.compute_coclustering(members)
        is_joinable = (
            (needs_join[:, None] | needs_join) & (scores > 0) & (scores >= min_coclustering)
        )
        if constraint is not None:
            permitted, forbidden, required = (members.T @ mask @ members > 0 for mask in constraint)
            is_joinable = (is_joinable & permitted | required) & ~forbidden
        if not len(candidates := np.argwhere(np.triu(is_joinable, 1))):
            break
        first, second = candidates[scores[*candidates.T].argmax()]
        names = {min(codes): name for name, codes in codes_by_name.items()}
        pair = [group for group in names if group in (first, second)]
        rates = recovery["recovery_rate"][pair]
        joins.append((*map(names.get, pair), scores[first, second], *rates))
        groups = np.where(groups == second, first, groups)

    clusters = [[labels.names[code] for code in codes] for codes in codes_by_name.values()]
    table = recovery.iloc[[min(codes) for codes in codes_by_name.values()]]
    table = table.set_axis(pd.Index([*codes_by_name], dtype="str", name="group"))
    table.insert(0, "clusters", clusters)
    table.insert(1, "size", [sum(result.sizes[name] for name in names) for names in clusters])
    return Merging(labels, levels, pd.DataFrame(joins, columns=_JOIN_COLUMNS), table, thresholds)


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


class RunOverlaps:
    """The contingency tables of all counted runs, from which any grouping can be scored.

    ``members`` is the indicator matrix of the reference's clusters × their groups.
    """

    def __init__(self, result: Result) -> None:
        check_cluster_count(result.labels)
        if not result.rerun_perturbations:
            raise UnsupportedError(
                "Merging needs reruns of the recipe, and this result has only external partitions. "
                "Run scstab.tl.stability first."
            )
        self.result = result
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

    def compute_coclustering(self, members: sparse.csr_matrix) -> np.ndarray:
        """Return ``P(A, B) / sqrt(P(A, A) P(B, B))``, with P the share of co-clustered pairs."""
        sizes = self._sizes @ members
        with np.errstate(invalid="ignore"):
            shares = members.T @ self._coclustered_pairs @ members / (sizes.T @ sizes)
            return np.nan_to_num(shares / np.sqrt(np.outer(shares.diagonal(), shares.diagonal())))

    def compute_jaccard(self, members: sparse.csr_matrix) -> np.ndarray:
        """Return runs × groups, after each run's clusters take the name of their majority group."""
        counts = (self._counts @ members.astype(int)).tocoo()
        table = ContingencyTable.from_counts(
            counts.col, counts.row, counts.data, counts.shape[::-1]
        )
        shape = self._sizes.shape
        majority = table.find_majority_rows()[counts.row]
        # One table for all runs, in which each run has its own copy of the groups.
        offsets = self._run_index[counts.row] * shape[1]
        size = shape[0] * shape[1]
        named = ContingencyTable.from_counts(
            offsets + counts.col, offsets + majority, counts.data, (size, size)
        )
        return named.best_jaccard().reshape(shape)
