"""Statistics that compare labels with the reruns of a recipe."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Literal

import numpy as np
from scipy import sparse

from .._core.labels import Labels
from .._core.recipe import Parameters, Recipe, build_recipe
from .._execute.dataset import Dataset
from .._execute.engines import FAST_ENGINE
from .._execute.fast import get_full_graph, prepare_graph
from .._execute.runner import execute_runs
from .._kernels.misfit import ClusterConnections, Misfit
from .._runs.runs import list_seed_variants, make_unchanged_run
from ..metrics._contingency import ContingencyTable, map_to_majority

Z_SCORE, WEAK_Z_SCORE = 2, 1
"""The standard errors by which two misfits must differ. A fitted recipe is held to the second."""
MAX_JOIN_RATIO = 1.25
"""Two clusters may gain modularity by joining at up to this multiple of the resolution."""
SAME_PARTITION_ARI = 0.98
"""The median ARI at which reruns reproduce the labels, whatever the misfit."""
MODULARITY_TOLERANCE = 1e-6
_RERUN_COUNT = 4
_RECORDED_MISFIT_MARGIN, _FITTED_MISFIT_MARGIN = 0.15, 0.1
_MAX_SPLIT_GAIN = 0.01
"""The modularity that a cluster may gain by splitting; twice that if reruns are no finer."""
_MIN_MERGE_LOSS = 0.002
"""The gain above which named labels of a modified object are taken to merge clusters."""
_MIN_ARI, _ARI_MARGIN = 0.2, 0.1
_MIN_BOUNDARY_CELLS = 100


class LabelledGraph:
    """Labels on the graph of ``dataset``. It caches what all recipes of that graph share."""

    def __init__(self, labels: Labels, dataset: Dataset) -> None:
        self.labels, self.dataset = labels, dataset
        self.labelled_mask = labels.codes >= 0
        self.is_fully_labelled = bool(self.labelled_mask[dataset.clustered_mask].all())
        self._connections: dict[tuple[bool, bool], ClusterConnections] = {}
        self._reruns: dict[Recipe, np.ndarray] = {}

    def get_connections(self, recipe: Recipe) -> ClusterConnections:
        if (key := (recipe.use_weights, recipe.self_loops)) not in self._connections:
            run, mask = make_unchanged_run(recipe), self.labelled_mask
            graph = prepare_graph(run, get_full_graph(run, self.dataset), mask)
            # Cells that lost their label after clustering still count in the total strength.
            fraction = mask.sum() / self.dataset.clustered_mask.sum()
            self._connections[key] = ClusterConnections(graph, self.labels.codes[mask], fraction)
        return self._connections[key]

    def get_reruns(self, recipes: list[Recipe]) -> list[np.ndarray]:
        """Return the partition of each recipe, running only those that are not cached."""
        runs = {key: make_unchanged_run(key) for key in recipes if key not in self._reruns}
        if runs:
            partitions = execute_runs([*runs.values()], FAST_ENGINE, self.dataset)
            self._reruns.update({recipe: partitions[run] for recipe, run in runs.items()})
        return [self._reruns[recipe] for recipe in recipes]


@dataclass(frozen=True)
class RerunStatistics:
    """The labels against reruns of ``parameters``. Each statistic is computed on first use."""

    graph: LabelledGraph
    parameters: Parameters
    names_clusters: bool = field(default=False, kw_only=True)
    """Whether the clusters of each rerun first take their majority label."""

    @cached_property
    def recipe(self) -> Recipe:
        return build_recipe(self.parameters)

    @property
    def connections(self) -> ClusterConnections:
        return self.graph.get_connections(self.recipe)

    @cached_property
    def reruns(self) -> dict[int, np.ndarray]:
        """The partitions by seed, which the seed control reuses."""
        recipes = list_seed_variants(self.recipe)[:_RERUN_COUNT]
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
        return self.connections.compute_misfit(self.recipe.resolution)

    @cached_property
    def rerun_misfit(self) -> Misfit:
        """The misfit of all reruns, pooled."""
        mask = self.graph.labelled_mask
        misfits = [
            self.connections.with_labels(codes[mask]).compute_misfit(self.recipe.resolution)
            for codes in self.reruns.values()
        ]
        return Misfit(*map(sum, zip(*misfits, strict=True)))

    @cached_property
    def split_gain(self) -> float:
        """The highest modularity gain from splitting a cluster as some rerun splits it."""
        mask = self.graph.labelled_mask
        return max(
            self.connections.compute_split_gain(codes[mask], self.recipe.resolution)
            for codes in self.reruns.values()
        )

    @property
    def is_informative(self) -> bool:
        """Whether there are enough boundary cells for the misfit to identify a graph."""
        return self.misfit.n_boundary >= _MIN_BOUNDARY_CELLS

    @property
    def is_same_partition(self) -> bool:
        return self.median_ari >= SAME_PARTITION_ARI

    @property
    def are_reruns_finer(self) -> bool:
        cluster_counts = [table.n_clusters for table in self.tables]
        return bool(np.median(cluster_counts) > len(self.graph.labels.names))

    def passes_misfit_test(self, *, is_fitted: bool = False) -> bool:
        if is_fitted:
            return not self.misfit.exceeds(self.rerun_misfit, WEAK_Z_SCORE, _FITTED_MISFIT_MARGIN)
        return not self.misfit.exceeds(self.rerun_misfit, Z_SCORE, _RECORDED_MISFIT_MARGIN)

    def passes_join_test(self) -> bool:
        return self.connections.min_resolution <= MAX_JOIN_RATIO * self.recipe.resolution

    def passes_cluster_tests(self) -> bool:
        """Return whether no clusters gain by joining or splitting, which the misfit cannot show."""
        return self.passes_join_test() and (
            self.split_gain <= _MAX_SPLIT_GAIN * (1 if self.are_reruns_finer else 2)
        )

    def passes_agreement_test(self) -> bool:
        return bool(self.median_ari >= compute_required_ari(self.reruns.values()))

    def merges_rerun_clusters(self) -> bool:
        """Return whether the reruns split the labels, and resemble them once they are named."""
        if not (self.are_reruns_finer and self.split_gain > _MIN_MERGE_LOSS):
            return False
        named = replace(self, names_clusters=True)
        return named.passes_misfit_test() and named.passes_agreement_test()


def compute_required_ari(reruns: Collection[np.ndarray]) -> float:
    """Return the median ARI with ``reruns`` that one more rerun would be expected to reach."""
    min_ari = min(ContingencyTable(*pair).ari() for pair in combinations(reruns, 2))
    return max(min_ari - _ARI_MARGIN, _MIN_ARI)


def identify_modularity_weighting(
    adjacency: sparse.csr_matrix, codes: np.ndarray, resolution: float, expected: float
) -> Literal["weighted", "unweighted"] | None:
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
            if np.abs(errors).min() < MODULARITY_TOLERANCE:
                return weighting
    return None


def _aggregate_by_flavor(graph: sparse.csr_matrix, codes: np.ndarray) -> Iterator[sparse.sparray]:
    """Yield the weights between clusters for each way that scanpy converts ``graph``."""
    cells, shape = np.flatnonzero(codes >= 0), (len(codes), codes.max() + 1)
    membership = sparse.csr_array((np.ones(len(cells)), (cells, codes[cells])), shape)
    directed = membership.T @ (graph @ membership)
    yield directed + directed.T  # igraph: one undirected edge for each stored entry.
    yield directed  # leidenalg.
    upper = membership.T @ (sparse.triu(graph, 1) @ membership)
    yield upper + upper.T  # networkit: no self-loops.
    loops = sparse.diags_array(graph.diagonal() @ membership)
    yield upper + upper.T + 2 * loops  # The 2.0 preset: each undirected edge once.
