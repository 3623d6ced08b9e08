"""Cluster under many recipes, and score each partition on the same subsamples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._core.recipe import Recipe
from ..._core.states import PerturbationKind
from ..._execute.dataset import Dataset
from ..._execute.engines import assign_engines
from ..._execute.runner import ProgressBar, execute_assigned
from ..._perturbations.subsample import draw_subsamples
from ..._runs.runs import Run
from ...metrics._contingency import ContingencyTable
from ..recovery import RecoveryThresholds, summarize_recovery

SEED_COUNT = 3
"""Seeds per setting. A single seed may give a rare partition that no subsample reproduces."""

_RESOLUTION_RATIO = 1.2
_INITIAL_EXPONENTS, _EXPONENTS_PER_STEP, _MAX_EXPONENT = range(-8, 0), 4, 40


class Clustering(NamedTuple):
    recipe: Recipe
    partition: np.ndarray
    """Each cell's index in ``names``, or -1."""
    names: Sequence[int | str]

    @property
    def n_clusters(self) -> int:
        return len(self.names)

    def count_cells(self) -> np.ndarray:
        return np.bincount(self.partition[self.partition >= 0])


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
        table.insert(0, "size", self.clustering.count_cells())
        return table.drop(columns=["worst_n_recovered", "worst_n_runs"])


def compute_reproducible_share(clusters: pd.DataFrame) -> float:
    """Return the share of cells in reproducible clusters."""
    return float(np.average(clusters["reproducible"], weights=clusters["size"]))


class Sampling(NamedTuple):
    n_runs: int
    fraction: float
    random_state: int


@dataclass(frozen=True)
class SubsampleScorer:
    """Runs recipes on one dataset, whose cached neighbour search serves all k and subsamples."""

    dataset: Dataset
    engine: str
    sampling: Sampling
    progress: ProgressBar | None = None

    def cluster(self, recipes: Sequence[Recipe]) -> list[Clustering]:
        """Return the clustering of all cells under each recipe."""
        return [
            Clustering(recipe, partition, range(int(partition.max()) + 1))
            for recipe, (partition,) in zip(recipes, self._execute(recipes, [None]), strict=True)
        ]

    def cluster_resolutions(
        self, recipe: Recipe, resolutions: Sequence[float], seed_count: int = SEED_COUNT
    ) -> list[list[Clustering]]:
        """Return, for each resolution, the clusterings under the first ``seed_count`` seeds."""
        generator = np.random.default_rng(self.sampling.random_state)
        seeds = generator.integers(2**31, size=SEED_COUNT).tolist()[:seed_count]
        clusterings = self.cluster(
            [
                replace(recipe, resolution=resolution, random_state=seed)
                for resolution in resolutions
                for seed in seeds
            ]
        )
        starts = range(0, len(clusterings), seed_count)
        return [clusterings[start : start + seed_count] for start in starts]

    def count_clusters(self, recipe: Recipe, resolutions: Sequence[float]) -> dict[float, int]:
        """Return the number of clusters at each resolution, under the first seed."""
        return {
            clustering.recipe.resolution: clustering.n_clusters
            for (clustering,) in self.cluster_resolutions(recipe, resolutions, 1)
        }

    def bracket_cluster_counts(self, recipe: Recipe, fewest: int, most: int) -> pd.Series:
        """Return cluster counts at geometric resolutions, from below ``fewest`` to above ``most``.

        The index is the resolution, ascending. Its range is bounded, so either end may fall short.
        """
        counts: dict[float, int] = {}
        exponents = list(_INITIAL_EXPONENTS)
        low, high = exponents[0], exponents[-1]
        while exponents:
            resolutions = [round_resolution(_RESOLUTION_RATIO**power) for power in exponents]
            counts |= self.count_clusters(recipe, resolutions)
            exponents = []
            if counts[min(counts)] >= fewest and low > -_MAX_EXPONENT:
                low -= _EXPONENTS_PER_STEP
                exponents += range(low, low + _EXPONENTS_PER_STEP)
            if counts[max(counts)] <= most and high < _MAX_EXPONENT:
                high += _EXPONENTS_PER_STEP
                exponents += range(high, high - _EXPONENTS_PER_STEP, -1)
        return pd.Series(counts).sort_index()

    def score(self, alternatives: Sequence[Sequence[Clustering]]) -> list[ScoredClustering]:
        """Return, of each setting's alternatives, the one with the highest mean subsample ARI.

        All settings share the subsamples, so each subsample's graph is built once.
        """
        n_runs, fraction, random_state = self.sampling
        masks = self.dataset.get_or_compute(
            ("subsamples", self.sampling),
            lambda: [*draw_subsamples(self.dataset.clustered_mask, fraction, n_runs, random_state)],
        )
        reruns = self._execute([clusterings[0].recipe for clusterings in alternatives], masks)
        return list(map(select_most_typical, alternatives, reruns, strict=True))

    def _execute(
        self, recipes: Sequence[Recipe], masks: Sequence[np.ndarray | None]
    ) -> list[list[np.ndarray]]:
        """Return the partitions, as recipes × masks."""
        runs = [[Run("", "", "", recipe, True, mask) for mask in masks] for recipe in recipes]
        assigned = assign_engines([run for row in runs for run in row], self.engine, False)
        partitions = execute_assigned(assigned, self.dataset, self.progress)
        return [[partitions[run] for run in row] for row in runs]


def round_resolution(resolution: float) -> float:
    return float(f"{resolution:.3g}")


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
