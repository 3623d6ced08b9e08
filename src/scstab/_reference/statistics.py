"""Statistics that compare labels with the reruns of a recipe."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from .._core.labels import Labels
from .._core.recipe import Recipe
from .._core.states import Reproduction
from .._execute.dataset import Dataset
from .._execute.engines import FAST_ENGINE
from .._execute.fast import get_full_graph, prepare_graph
from .._execute.runner import execute_runs
from .._kernels.misfit import ClusterConnections, Misfit
from .._runs.runs import list_seed_variants, make_unchanged_run
from ..metrics._contingency import ContingencyTable, map_to_majority
from .thresholds import THRESHOLDS

type Weighting = Literal["weighted", "unweighted"]


class Fit(NamedTuple):
    reproduced: Reproduction
    ari: float
    n_clusters: int
    """The number of clusters in the rerun."""


def summarize_fit(table: ContingencyTable, reproduced: Reproduction) -> Fit:
    return Fit(reproduced, table.ari(), table.n_clusters)


class LabelledGraph:
    """The labels on the graph of ``recipe``, whose resolution and seed are ignored."""

    def __init__(self, labels: Labels, recipe: Recipe, dataset: Dataset) -> None:
        self.labels, self.dataset, self._recipe = labels, dataset, recipe
        self.labelled_mask = labels.codes >= 0
        self.is_fully_labelled = bool(self.labelled_mask[dataset.clustered_mask].all())
        self._reruns: dict[Recipe, np.ndarray] = {}

    @cached_property
    def connections(self) -> ClusterConnections:
        run = make_unchanged_run(self._recipe)
        graph = prepare_graph(run, get_full_graph(run, self.dataset), self.labelled_mask)
        # Cells that lost their label after clustering still count in the total strength.
        fraction = self.labelled_mask.sum() / self.dataset.clustered_mask.sum()
        return ClusterConnections(graph, self.labels.codes[self.labelled_mask], fraction)

    def get_reruns(self, recipes: list[Recipe]) -> list[np.ndarray]:
        """Return the partition of each recipe, running only those that are not cached."""
        runs = {key: make_unchanged_run(key) for key in recipes if key not in self._reruns}
        if runs:
            partitions = execute_runs([*runs.values()], FAST_ENGINE, self.dataset)
            self._reruns.update({recipe: partitions[run] for recipe, run in runs.items()})
        return [self._reruns[recipe] for recipe in recipes]


@dataclass(frozen=True)
class RerunStatistics:
    """The labels against reruns of ``recipe``. Each statistic is computed on first use."""

    graph: LabelledGraph
    recipe: Recipe
    names_clusters: bool = False
    """Whether the clusters of each rerun first take their majority label."""

    @cached_property
    def reruns(self) -> dict[int, np.ndarray]:
        """The partitions by seed, which the seed control reuses."""
        recipes = list_seed_variants(self.recipe)[: THRESHOLDS.rerun_count]
        partitions = self.graph.get_reruns(recipes)
        if self.names_clusters:
            partitions = [map_to_majority(self.graph.labels.codes, codes) for codes in partitions]
        return dict(zip((recipe.random_state for recipe in recipes), partitions, strict=True))

    @cached_property
    def tables(self) -> list[ContingencyTable]:
        return [ContingencyTable(self.graph.labels.codes, codes) for codes in self.reruns.values()]

    @cached_property
    def median_ari(self) -> float:
        return float(np.median([table.ari() for table in self.tables]))

    @cached_property
    def misfit(self) -> Misfit:
        return self.graph.connections.compute_misfit(self.recipe.resolution)

    @cached_property
    def rerun_misfit(self) -> Misfit:
        """The misfit of all reruns, pooled."""
        connections, mask = self.graph.connections, self.graph.labelled_mask
        misfits = [
            connections.with_labels(codes[mask]).compute_misfit(self.recipe.resolution)
            for codes in self.reruns.values()
        ]
        return Misfit(*map(sum, zip(*misfits, strict=True)))

    @cached_property
    def split_gain(self) -> float:
        """The highest modularity gain from splitting a cluster as some rerun splits it."""
        connections, mask = self.graph.connections, self.graph.labelled_mask
        return max(
            connections.compute_split_gain(codes[mask], self.recipe.resolution)
            for codes in self.reruns.values()
        )

    @property
    def is_informative(self) -> bool:
        """Whether there are enough boundary cells for the misfit to identify a graph."""
        return self.misfit.n_boundary >= THRESHOLDS.min_boundary_cells

    @property
    def is_same_partition(self) -> bool:
        return self.median_ari >= THRESHOLDS.same_partition_ari

    @property
    def are_reruns_finer(self) -> bool:
        cluster_counts = [table.n_clusters for table in self.tables]
        return bool(np.median(cluster_counts) > len(self.graph.labels.names))

    def passes_misfit_test(self, *, is_fitted: bool = False) -> bool:
        if is_fitted:
            limits = (THRESHOLDS.weak_z_score, THRESHOLDS.fitted_misfit_margin)
        else:
            limits = (THRESHOLDS.z_score, THRESHOLDS.recorded_misfit_margin)
        return not self.misfit.exceeds(self.rerun_misfit, *limits)

    def passes_join_test(self) -> bool:
        limit = THRESHOLDS.max_join_ratio * self.recipe.resolution
        return self.graph.connections.min_resolution <= limit

    def passes_cluster_tests(self) -> bool:
        """Return whether no clusters gain by joining or splitting, which the misfit cannot show."""
        return self.passes_join_test() and self.split_gain <= THRESHOLDS.max_split_gain * (
            1 if self.are_reruns_finer else 2
        )

    def merges_rerun_clusters(self) -> bool:
        """Return whether the reruns split the labels, and resemble them once they are named."""
        named = replace(self, names_clusters=True)
        return (
            self.are_reruns_finer
            and self.split_gain > THRESHOLDS.min_merge_loss
            and named.passes_misfit_test()
            and named.passes_agreement_test()
        )

    def passes_agreement_test(self) -> bool:
        return bool(self.median_ari >= compute_required_ari(self.reruns.values()))


def compute_required_ari(reruns: Collection[np.ndarray]) -> float:
    """Return the median ARI with ``reruns`` that one more rerun would be expected to reach."""
    min_ari = min(ContingencyTable(*pair).ari() for pair in combinations(reruns, 2))
    return max(min_ari - THRESHOLDS.ari_margin, THRESHOLDS.min_ari)


def identify_modularity_weighting(
    adjacency: sparse.csr_matrix, codes: np.ndarray, resolution: float, expected: float
) -> Weighting | None:
    """Return the edges on which some flavor of ``sc.tl.leiden`` records ``expected``, if any.

    Flavors evaluate the modularity at ``resolution`` or at 1, and leidenalg always without weights.
    Cells with the code -1 are left out.
    """
    for weighting in ("weighted", "unweighted"):
        matrix = adjacency if weighting == "weighted" else adjacency.astype(bool)
        for weights in _aggregate_by_flavor(matrix, codes):
            total = weights.sum() or 1.0
            observed = weights.diagonal().sum() / total
            null = weights.sum(axis=0) @ weights.sum(axis=1) / total**2
            errors = observed - np.array([resolution, 1]) * null - expected
            if np.abs(errors).min() < THRESHOLDS.modularity_tolerance:
                return weighting
    return None


def _aggregate_by_flavor(
    adjacency: sparse.csr_matrix, codes: np.ndarray
) -> Iterator[sparse.sparray]:
    """Yield the weights between clusters for each way that scanpy converts ``adjacency``."""
    cells = np.flatnonzero(codes >= 0)
    membership = sparse.csr_array(
        (np.ones(len(cells)), (cells, codes[cells])), shape=(len(codes), codes.max() + 1)
    )

    def aggregate(matrix: sparse.sparray | sparse.spmatrix) -> sparse.sparray:
        return membership.T @ (matrix @ membership)

    directed = aggregate(adjacency)
    yield directed + directed.T  # igraph: one undirected edge for each stored entry.
    yield directed  # leidenalg.
    upper = aggregate(sparse.triu(adjacency, 1))
    yield upper + upper.T  # networkit: no self-loops.
    loops = aggregate(sparse.diags_array(adjacency.diagonal().astype(float)))
    yield upper + upper.T + 2 * loops  # The 2.0 preset: each undirected edge once.
