"""List the recipes that may have produced the labels, test each, and fit its resolution."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import product

import numpy as np

from .._core.recipe import Parameters, Recipe, build_recipe, make_parameters, mark_assumed
from .._core.states import Source
from .._runs.runs import list_seed_variants
from ..metrics._contingency import ContingencyTable
from ..stages._graphs import SCANPY_GRAPH_METHODS
from .context import InferenceContext
from .inputs import StoredGraph
from .records import Record
from .statistics import (
    MAX_JOIN_RATIO,
    MODULARITY_TOLERANCE,
    Z_SCORE,
    RerunStatistics,
    identify_modularity_weighting,
)

MISFIT_PENALTY = 2
"""The ARI that is subtracted from a recipe's score for each unit of misfit."""
_UNUSUAL_RECIPE_PENALTY, _UNUSUAL_LOUVAIN_WEIGHTS_PENALTY = 0.05, 0.01
"""The first is for clusters that gain by joining, or for Leiden with its tool's other weighting."""
_OTHER_OBJECTIVE_RATIO = 10
"""If two clusters gain by joining at this multiple, the quality function was not modularity."""
_RESOLUTION_Z_SCORE = 3
"""The z-score at which the misfit of another resolution contradicts a recorded one."""
_ARI_TIE = 0.005
_CELLS_PER_ROUNDING_ERROR = 5_000
_RANKING_PSEUDOCOUNT = 10
_RESOLUTION_GRID = [
    float(f"{mantissa}e{exponent}")
    for exponent in range(-3, 2)
    for mantissa in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
]


class Modification(StrEnum):
    """Evidence that the object was modified after clustering. Each value is its warning."""

    CELLS_REMOVED = "Cells were removed after the graph was built."
    REPLAY_MISMATCH = (
        "A replay of its record returns other labels, as after running neighbors again, editing "
        "labels or reordering cells."
    )
    RECORD_MISMATCH = "scanpy's record does not match this graph and these labels."
    MISSING_NUMBER = "A cluster number is missing, as if the cluster had been merged or dropped."
    LABELS_EDITED = "Some cells or clusters differ from every rerun, as after manual edits."


@dataclass(frozen=True)
class Candidate(RerunStatistics):
    """A recipe for the labels, with the record and the graph that its parameters come from."""

    record: Record
    source: StoredGraph
    matches_modularity: bool | None = None
    """Whether the labels have the recorded modularity on this graph; ``None`` if unknown."""
    replay_failed: bool = False
    """Whether a replay that should have been exact returned other labels."""

    def with_parameters(self, parameters: Parameters) -> Candidate:
        return replace(self, parameters=self.parameters | parameters)

    def with_assumed(self, names: Iterable[str]) -> Candidate:
        return self.with_parameters(mark_assumed({name: self.parameters[name] for name in names}))

    def with_assumed_graph(self) -> Candidate:
        return self.with_assumed(self.source.parameters)

    @property
    def resolution_source(self) -> Source:
        return self.parameters["resolution"].source

    @property
    def is_scanpy_knn(self) -> bool:
        return not self.source.fixed_reason and self.recipe.method in SCANPY_GRAPH_METHODS

    @cached_property
    def is_confirmed(self) -> bool:
        """Whether the recorded modularity ties the labels to this graph and these parameters.

        scanpy records it under any quality function, so CPM is identified by its resolution.
        """
        recorded = self.record.recipe
        return bool(
            self.matches_modularity
            and all(self.recipe[name] == recorded[name] for name in ("algorithm", "resolution"))
            and not self.connections.gains_by_joining(_OTHER_OBJECTIVE_RATIO * recorded.resolution)
        )

    @cached_property
    def is_accepted(self) -> bool:
        """Whether the labels resemble reruns. A fitted recipe must pass more than a record."""
        if self.is_confirmed:
            return True
        is_recorded = self.resolution_source not in (Source.FITTED, Source.ASSUMED)
        # Removing cells changes the resolution that reproduces the clusters, but not their origin.
        if self.recipe.obsp is not None and (is_recorded or self.source.lost_share):
            return self.is_same_partition or (
                self.passes_misfit_test()
                and (self.passes_cluster_tests() or self.passes_agreement_test())
            )
        return self.passes_join_test() and (
            self.is_same_partition
            or (self.passes_misfit_test(is_fitted=True) and self.passes_agreement_test())
        )

    @cached_property
    def modification(self) -> Modification | None:
        if self.source.lost_share and not self.is_confirmed:
            return Modification.CELLS_REMOVED
        if self.matches_modularity:
            return None
        if self.replay_failed:
            return Modification.REPLAY_MISMATCH
        if self.record.is_from_scanpy and self.recipe.obsp is not None:
            recorded = (
                self.record.recipe if self.resolution_source == Source.FITTED else self.recipe
            )
            if self.matches_modularity is False or self.is_unreachable(recorded):
                return Modification.RECORD_MISMATCH
        if self.record.is_from_scanpy and self._has_missing_number():
            return Modification.MISSING_NUMBER
        has_moved_cells = self.is_informative and not self.passes_misfit_test()
        if has_moved_cells or not self.passes_cluster_tests():
            return Modification.LABELS_EDITED
        return None

    @property
    def is_unmodified(self) -> bool:
        """Whether the labels fit, and nothing shows that the object changed after clustering."""
        return self.is_accepted and self.modification is None

    @property
    def contradicts_record(self) -> bool:
        return self.modification in (Modification.REPLAY_MISMATCH, Modification.RECORD_MISMATCH)

    def is_unreachable(self, recipe: Recipe) -> bool:
        """Return whether no igraph or leidenalg run of ``recipe`` can end in the labels."""
        labels, connections = self.graph.labels, self.connections
        if not self.is_scanpy_knn or not self.graph.is_fully_labelled:
            return False
        # Only leidenalg, which numbers clusters by size, converges in every version.
        has_converged = recipe.n_iterations < 0 and labels.is_ordered_by_size()
        tolerance = len(labels.codes) // _CELLS_PER_ROUNDING_ERROR
        return connections.gains_by_joining(recipe.resolution) or (
            has_converged and connections.compute_misfit(recipe.resolution).n_moved > tolerance
        )

    def _has_missing_number(self) -> bool:
        labels = self.graph.labels
        numbers = [int(name) for name in labels.names if name.isdecimal()]
        cluster_count, highest = len(labels.names), max(numbers, default=0)
        if not cluster_count <= highest < 2 * cluster_count or (labels.codes < 0).any():
            return False
        may_count_from_one = highest == cluster_count and 0 not in numbers
        return not may_count_from_one or self.split_gain > MODULARITY_TOLERANCE

    def fit_resolution(self) -> Candidate:
        """Return the candidate, with a fitted resolution if its own is unknown or contradicted."""
        if self.resolution_source == Source.STATED or self.is_confirmed:
            return self
        if self.resolution_source == Source.ASSUMED or not self._is_resolution_consistent():
            return self._refit_resolution()
        if not self.source.lost_share or self.passes_agreement_test():
            return self
        # The same resolution divides fewer cells more finely, by splits that may each gain little.
        refitted = self._refit_resolution()
        is_lower = refitted.recipe.resolution < self.recipe.resolution
        return refitted if is_lower and refitted.is_accepted else self

    def _is_resolution_consistent(self) -> bool:
        if not self.passes_cluster_tests():
            return False
        # Louvain's own runs may have a lower misfit at another resolution, so reruns come first.
        return not self.misfit.exceeds(self.rerun_misfit, Z_SCORE) or not any(
            self.misfit.exceeds(self.connections.compute_misfit(value), _RESOLUTION_Z_SCORE)
            for value in _RESOLUTION_GRID
            if value >= self.connections.min_resolution
        )

    def _refit_resolution(self) -> Candidate:
        """Take the median of the grid values that tie for the best score, unless its own ties.

        A bisection finds where the reruns' clusters become smaller than the labels'. The values
        around that point are scored by ARI, less penalties for misfit and for gains by joining.
        """
        connections = self.connections

        def is_finer(value: float) -> bool:
            (table,) = self._compare_reruns([value], 1)
            return np.square(table.column_sizes).sum() < np.square(table.row_sizes).sum()

        # No run ends below min_resolution, but another clusterer's labels may be closest there.
        grid = [value for value in _RESOLUTION_GRID if value >= connections.min_resolution / 8]
        grid = grid or _RESOLUTION_GRID[-1:]
        index = bisect_left(grid, True, key=is_finer)
        values, scores = grid[max(index - 3, 0) : index + 2], {}
        aris = np.reshape([table.ari() for table in self._compare_reruns(values, 2)], (-1, 2))
        for value, ari in zip(values, aris.mean(axis=1), strict=True):
            scores[value] = ari - MISFIT_PENALTY * connections.compute_misfit(value).fraction
            # The penalty doubles for a value that would fail the join test.
            join_count = sum(map(connections.gains_by_joining, (value, MAX_JOIN_RATIO * value)))
            scores[value] -= _UNUSUAL_RECIPE_PENALTY * join_count
        best = [value for value in values if scores[value] >= max(scores.values()) - _ARI_TIE]
        is_among_best = best[0] <= self.recipe.resolution <= best[-1]
        if is_among_best and (len(best) > 1 or self.resolution_source != Source.ASSUMED):
            return self
        fitted = make_parameters(Source.FITTED, resolution=best[len(best) // 2])
        return replace(self, parameters=self.parameters | fitted, replay_failed=False)

    def _compare_reruns(self, resolutions: list[float], seed_count: int) -> list[ContingencyTable]:
        """Compare the labels with short reruns, ``seed_count`` at each of ``resolutions``."""
        n_iterations = 1 if self.recipe.n_iterations == 1 else 2
        seeded = list_seed_variants(replace(self.recipe, n_iterations=n_iterations, n_starts=1))
        pairs = product(resolutions, seeded[:seed_count])
        reruns = self.graph.get_reruns(
            [replace(recipe, resolution=value) for value, recipe in pairs]
        )
        return [ContingencyTable(self.graph.labels.codes, codes) for codes in reruns]


def list_candidates(context: InferenceContext, records: list[Record]) -> list[Candidate]:
    """Return each record on each stored graph, with and without weights, likeliest first."""
    ranked = []
    for source, record in product(context.graphs, records):
        parameters = source.parameters | context.merge_parameters(record)
        recipe, matches, weighting = build_recipe(parameters), None, None
        graph = context.get_labelled_graph(recipe)
        if record.modularity is not None and graph.is_fully_labelled:
            adjacency, resolution = graph.dataset.get_adjacency(), record.recipe.resolution
            weighting = identify_modularity_weighting(
                adjacency, context.labels.codes, resolution, record.modularity
            )
            if weighting or (record.is_from_scanpy and not source.fixed_reason):
                matches = weighting is not None
        variants: list[Parameters] = [{}]
        is_fixed = recipe.algorithm in record.convention.always_weighted
        if not is_fixed and "use_weights" not in context.stated:
            values = (
                [True] if weighting == "weighted" else [recipe.use_weights, not recipe.use_weights]
            )
            variants = [make_parameters(Source.INFERRED, use_weights=value) for value in values]
        for variant in variants:
            candidate = Candidate(graph, parameters | variant, record, source, matches)
            ranked.append((_rank_candidate(candidate, recipe.use_weights), candidate))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]


def _rank_candidate(candidate: Candidate, default_use_weights: bool) -> tuple[bool, float, bool]:
    """Return a sort key. It is rounded, so that near ties keep the order of graphs and records."""
    recipe, misfit = candidate.recipe, candidate.misfit
    cost = misfit.n_moved / (misfit.n_boundary + _RANKING_PSEUDOCOUNT)
    if candidate.connections.gains_by_joining(recipe.resolution):
        cost += _UNUSUAL_RECIPE_PENALTY
    if recipe.use_weights != default_use_weights:
        is_leiden = recipe.algorithm == "leiden"
        cost += _UNUSUAL_RECIPE_PENALTY if is_leiden else _UNUSUAL_LOUVAIN_WEIGHTS_PENALTY
    return not candidate.matches_modularity, round(cost, 2), candidate.matches_modularity is False
