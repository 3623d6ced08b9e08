"""Score settings by the agreement of their partition with those of the same subsamples."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._core.states import PerturbationKind
from .._execute.runner import ProgressBar
from .._results.recovery import RecoveryThresholds, summarize_recovery
from ..metrics._contingency import ContingencyTable
from .execution import Clustering, Search, Setting, round_resolution

SEED_COUNT = 3
"""Seeds per setting. A single seed may give a rare partition that no subsample reproduces."""

_MAX_BATCH_LABELS, _MIN_BATCH_SIZE = 200_000_000, 16
"""The labels of one batch are in memory together. Each batch builds the subsamples' graphs."""
_RESOLUTION_RATIO = 1.2
_INITIAL_EXPONENTS, _EXPONENTS_PER_STEP, _MAX_EXPONENT = range(-8, 0), 4, 40


class ScoredClustering(NamedTuple):
    clustering: Clustering
    aris: np.ndarray
    """The ARI with each subsample's partition."""
    jaccard: np.ndarray
    """Subsamples × clusters, NaN where a subsample has no cell of the cluster."""

    def summarize_clusters(self, thresholds: RecoveryThresholds) -> pd.DataFrame:
        """Return each cluster's ``size`` and the columns of ``summarize_recovery``."""
        perturbations = [PerturbationKind.SUBSAMPLE.value] * len(self.jaccard)
        table = summarize_recovery(self.jaccard, perturbations, thresholds)
        table.insert(0, "size", np.bincount(self.clustering.partition.astype(int) + 1)[1:])
        return table.drop(columns=["worst_n_recovered", "worst_n_runs"])


def compute_reproducible_share(clusters: pd.DataFrame) -> float:
    """Return the share of cells in reproducible clusters."""
    return float(np.average(clusters["reproducible"], weights=clusters["size"]))


def score_settings(
    search: Search,
    settings: Sequence[Setting],
    cluster_counts: Sequence[int] = (),
    progress: ProgressBar | None = None,
) -> Iterator[ScoredClustering]:
    """Yield, for each setting, the partition with the highest mean ARI with the subsamples.

    The setting of a user's clustering has only that partition. Any other has one for each seed,
    and those with one of ``cluster_counts`` are preferred.
    """
    labels_per_setting = len(search.dataset.clustered_mask) * (search.options.n_runs + SEED_COUNT)
    batch_size = max(_MIN_BATCH_SIZE, _MAX_BATCH_LABELS // labels_per_setting)
    for batch in batched(settings, batch_size, strict=False):
        alternatives = {
            setting: [clustering._replace(setting=setting)]
            for setting in batch
            if (clustering := search.get_user_clustering(setting))
        }
        remaining = [setting for setting in batch if setting not in alternatives]
        for seeded in search.cluster(remaining, _draw_seeds(search)):
            preferred = [entry for entry in seeded if entry.n_clusters in cluster_counts]
            alternatives[seeded[0].setting] = preferred or seeded
        ordered = [alternatives[setting] for setting in batch]
        reruns = search.rerun_on_subsamples([entries[0] for entries in ordered], progress)
        yield from map(select_most_typical, ordered, reruns, strict=True)


def select_most_typical(
    clusterings: Sequence[Clustering], reruns: Sequence[np.ndarray]
) -> ScoredClustering:
    """Return the clustering with the highest mean ARI against ``reruns``."""
    distinct = {clustering.partition.tobytes(): clustering for clustering in clusterings}
    tables = [
        [ContingencyTable(clustering.partition, rerun).drop_cell_index() for rerun in reruns]
        for clustering in distinct.values()
    ]
    aris = np.array([[table.ari() for table in row] for row in tables])
    best = int(aris.mean(axis=1).argmax())
    jaccard = np.array([table.best_jaccard() for table in tables[best]])
    return ScoredClustering(list(distinct.values())[best], aris[best], jaccard)


def _draw_seeds(search: Search) -> list[int]:
    generator = np.random.default_rng(search.options.random_state)
    return generator.integers(2**31, size=SEED_COUNT).tolist()


def count_clusters(
    search: Search, graph: Setting, resolutions: Sequence[float]
) -> dict[float, int]:
    """Return the number of clusters at each resolution, under the first seed."""
    rows = search.cluster(graph.expand_resolutions(resolutions), _draw_seeds(search)[:1])
    return {clustering.setting.resolution: clustering.n_clusters for (clustering,) in rows}


def bracket_cluster_counts(search: Search, graph: Setting, fewest: int, most: int) -> pd.Series:
    """Return cluster counts at geometric resolutions, from below ``fewest`` to above ``most``.

    The index is the resolution, ascending. Its range is bounded, so either end may fall short.
    """
    counts: dict[float, int] = {}
    exponents = list(_INITIAL_EXPONENTS)
    low, high = exponents[0], exponents[-1]
    while exponents:
        resolutions = [round_resolution(_RESOLUTION_RATIO**power, 3) for power in exponents]
        counts |= count_clusters(search, graph, resolutions)
        exponents = []
        if counts[min(counts)] >= fewest and low > -_MAX_EXPONENT:
            low -= _EXPONENTS_PER_STEP
            exponents += range(low, low + _EXPONENTS_PER_STEP)
        if counts[max(counts)] <= most and high < _MAX_EXPONENT:
            high += _EXPONENTS_PER_STEP
            exponents += range(high, high - _EXPONENTS_PER_STEP, -1)
    return pd.Series(counts).sort_index()
