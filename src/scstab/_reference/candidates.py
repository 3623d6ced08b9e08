"""List the recipes that may have produced the labels, diagnose each, and fit its resolution."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from .._core.recipe import Parameter, Parameters, Recipe, build_recipe
from .._core.states import Source
from .._runs.runs import list_seed_variants
from ..metrics._contingency import ContingencyTable
from .context import InferenceContext
from .inputs import StoredGraph
from .records import Record, mark_assumed
from .statistics import LabelledGraph, RerunStatistics, identify_modularity_weighting
from .thresholds import THRESHOLDS

_CELLS_PER_ROUNDING_ERROR = 5_000
_RANKING_PSEUDOCOUNT = 10
_RESOLUTION_GRID = [
    float(f"{mantissa}e{exponent}")
    for exponent in range(-3, 2)
    for mantissa in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
]


@dataclass(frozen=True)
class Candidate:
    record: Record
    graph: StoredGraph
    parameters: Parameters
    labelled_graph: LabelledGraph
    matches_modularity: bool | None = None
    """Whether the labels have the recorded modularity on this graph; ``None`` if unknown."""
    replay_failed: bool = False
    """Whether a replay that should have been exact returned other labels."""

    @cached_property
    def recipe(self) -> Recipe:
        return build_recipe(self.parameters)

    @cached_property
    def statistics(self) -> RerunStatistics:
        return RerunStatistics(self.labelled_graph, self.recipe)

    @property
    def is_scanpy_knn(self) -> bool:
        return not self.graph.fixed_reason and self.recipe.method in ("umap", "gauss", "jaccard")

    @property
    def is_confirmed(self) -> bool:
        """Whether the recorded modularity ties the labels to this graph and these parameters.

        scanpy records it under any quality function, so CPM is identified by its resolution.
        """
        recorded = build_recipe(self.record.parameters)
        return bool(
            self.matches_modularity
            and all(self.recipe[name] == recorded[name] for name in ("algorithm", "resolution"))
            and not self.labelled_graph.connections.gains_by_joining(
                THRESHOLDS.other_objective_ratio * recorded.resolution
            )
        )

    @property
    def may_be_unmodified(self) -> bool:
        """Whether this is scanpy's record, and neither modularity nor subsetting contradicts it."""
        is_contradicted = self.matches_modularity is False or self.graph.lost_share > 0
        return self.record.is_from_scanpy and not is_contradicted

    def with_parameters(self, parameters: Parameters) -> Candidate:
        return replace(self, parameters=self.parameters | parameters)

    def with_assumed_graph(self) -> Candidate:
        return self.with_assumed(self.graph.parameters)

    def with_assumed(self, names: Iterable[str]) -> Candidate:
        return self.with_parameters(mark_assumed({name: self.parameters[name] for name in names}))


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


class Diagnosis(NamedTuple):
    is_accepted: bool
    """Whether the labels resemble reruns of the recipe."""
    modification: Modification | None

    @property
    def contradicts_record(self) -> bool:
        return self.modification in (Modification.REPLAY_MISMATCH, Modification.RECORD_MISMATCH)


def list_candidates(context: InferenceContext, records: list[Record]) -> list[Candidate]:
    """Return each record on each stored graph, with and without weights, likeliest first."""
    ranked = []
    for graph, record in product(context.graphs, records):
        parameters = graph.parameters | context.merge_parameters(record)
        recipe, default = build_recipe(parameters), parameters["use_weights"]
        matches, weighting = None, None
        labelled_graph = context.get_labelled_graph(recipe)
        if record.modularity is not None and labelled_graph.is_fully_labelled:
            weighting = identify_modularity_weighting(
                labelled_graph.dataset.get_adjacency(),
                context.labels.codes,
                record.parameters["resolution"].value,
                record.modularity,
            )
            if weighting or (record.is_from_scanpy and not graph.fixed_reason):
                matches = weighting is not None
        weightings = [default]
        is_known = recipe.algorithm in record.convention.always_weighted
        if default.source != Source.STATED and not is_known:
            values = [True] if weighting == "weighted" else [default.value, not default.value]
            weightings = [Parameter(value, Source.INFERRED) for value in values]
        for use_weights in weightings:
            variant = parameters | {"use_weights": use_weights}
            labelled_graph = context.get_labelled_graph(build_recipe(variant))
            candidate = Candidate(record, graph, variant, labelled_graph, matches)
            ranked.append((_rank_candidate(candidate, default.value), candidate))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]


def _rank_candidate(candidate: Candidate, default_use_weights: bool) -> tuple[bool, float, bool]:
    """Return a sort key. It is rounded, so that near ties keep the order of graphs and records."""
    recipe, misfit = candidate.recipe, candidate.statistics.misfit
    cost = misfit.n_moved / (misfit.n_boundary + _RANKING_PSEUDOCOUNT)
    if candidate.labelled_graph.connections.gains_by_joining(recipe.resolution):
        cost += THRESHOLDS.unusual_recipe_penalty
    if recipe.use_weights != default_use_weights and recipe.algorithm == "leiden":
        cost += THRESHOLDS.unusual_recipe_penalty
    elif recipe.use_weights != default_use_weights:
        cost += THRESHOLDS.unusual_louvain_weights_penalty
    return not candidate.matches_modularity, round(cost, 2), candidate.matches_modularity is False


def diagnose_candidate(candidate: Candidate) -> Diagnosis:
    """Test ``candidate`` against its reruns. A fitted recipe must pass more than a recorded one."""
    if candidate.is_confirmed:
        return Diagnosis(True, None)
    statistics = candidate.statistics
    is_recorded = candidate.parameters["resolution"].source not in (Source.FITTED, Source.ASSUMED)
    # Removing cells changes the resolution that reproduces the clusters, but not their origin.
    if candidate.recipe.obsp is not None and (is_recorded or candidate.graph.lost_share):
        is_accepted = statistics.is_same_partition or (
            statistics.passes_misfit_test()
            and (statistics.passes_cluster_tests() or statistics.passes_agreement_test())
        )
    else:
        is_accepted = statistics.passes_join_test() and (
            statistics.is_same_partition
            or (
                statistics.passes_misfit_test(is_fitted=True) and statistics.passes_agreement_test()
            )
        )
    return Diagnosis(is_accepted, _detect_modification(candidate))


def _detect_modification(candidate: Candidate) -> Modification | None:
    record, statistics = candidate.record, candidate.statistics
    if candidate.graph.lost_share:
        return Modification.CELLS_REMOVED
    if candidate.matches_modularity:
        return None
    if candidate.replay_failed:
        return Modification.REPLAY_MISMATCH
    if record.is_from_scanpy and candidate.recipe.obsp is not None:
        is_fitted = candidate.parameters["resolution"].source == Source.FITTED
        recorded = candidate.with_parameters(record.parameters) if is_fitted else candidate
        if candidate.matches_modularity is False or is_unreachable(recorded):
            return Modification.RECORD_MISMATCH
    if record.is_from_scanpy and _has_missing_number(candidate):
        return Modification.MISSING_NUMBER
    has_moved_cells = statistics.is_informative and not statistics.passes_misfit_test()
    if has_moved_cells or not statistics.passes_cluster_tests():
        return Modification.LABELS_EDITED
    return None


def is_unreachable(candidate: Candidate) -> bool:
    """Return whether no igraph or leidenalg run of the recipe can end in the labels."""
    graph, recipe = candidate.labelled_graph, candidate.recipe
    if not candidate.is_scanpy_knn or not graph.is_fully_labelled:
        return False
    # Only leidenalg, which numbers clusters by size, converges in every version.
    has_converged = recipe.n_iterations < 0 and graph.labels.is_ordered_by_size()
    tolerance = len(graph.labelled_mask) // _CELLS_PER_ROUNDING_ERROR
    return graph.connections.gains_by_joining(recipe.resolution) or (
        has_converged and candidate.statistics.misfit.n_moved > tolerance
    )


def _has_missing_number(candidate: Candidate) -> bool:
    labels = candidate.labelled_graph.labels
    numbers = [int(name) for name in labels.names if name.isdecimal()]
    cluster_count, highest = len(labels.names), max(numbers, default=0)
    if not cluster_count <= highest < 2 * cluster_count or (labels.codes < 0).any():
        return False
    may_count_from_one = highest == cluster_count and 0 not in numbers
    return (
        not may_count_from_one or candidate.statistics.split_gain > THRESHOLDS.modularity_tolerance
    )


def fit_resolution(candidate: Candidate) -> Candidate:
    """Return ``candidate``, with a fitted resolution if its own is unknown or contradicted."""
    source = candidate.parameters["resolution"].source
    if source == Source.STATED or candidate.is_confirmed:
        return candidate
    if source == Source.ASSUMED or not _is_consistent(candidate):
        return _refit_resolution(candidate)
    if not candidate.graph.lost_share or candidate.statistics.passes_agreement_test():
        return candidate
    # The same resolution divides fewer cells more finely, by splits that may each gain little.
    refitted = _refit_resolution(candidate)
    is_lower = refitted.recipe.resolution < candidate.recipe.resolution
    return refitted if is_lower and diagnose_candidate(refitted).is_accepted else candidate


def _is_consistent(candidate: Candidate) -> bool:
    statistics, connections = candidate.statistics, candidate.labelled_graph.connections
    if not statistics.passes_cluster_tests():
        return False
    # Louvain's own runs may have a lower misfit at another resolution, so reruns come first.
    if not statistics.misfit.exceeds(statistics.rerun_misfit, THRESHOLDS.z_score):
        return True
    return not any(
        statistics.misfit.exceeds(connections.compute_misfit(value), THRESHOLDS.resolution_z_score)
        for value in _RESOLUTION_GRID
        if value >= connections.min_resolution
    )


def _refit_resolution(candidate: Candidate) -> Candidate:
    current, values = candidate.parameters["resolution"], _list_best_resolutions(candidate)
    is_among_best = values[0] <= current.value <= values[-1]
    if is_among_best and (len(values) > 1 or current.source != Source.ASSUMED):
        return candidate
    fitted = {"resolution": Parameter(values[len(values) // 2], Source.FITTED)}
    return replace(candidate.with_parameters(fitted), replay_failed=False)


def _list_best_resolutions(candidate: Candidate) -> list[float]:
    """Return the grid values that tie for the best score, in ascending order.

    A bisection finds where the reruns' clusters become smaller than the labels'. The values around
    that point are scored by ARI, with penalties for misfit and for clusters that gain by joining.
    """
    graph, connections = candidate.labelled_graph, candidate.labelled_graph.connections
    n_iterations = 1 if candidate.recipe.n_iterations == 1 else 2
    recipe = replace(candidate.recipe, n_iterations=n_iterations, n_starts=1)

    def compare_reruns(values: list[float], seed_count: int) -> list[ContingencyTable]:
        recipes = [
            variant
            for value in values
            for variant in list_seed_variants(replace(recipe, resolution=value))[:seed_count]
        ]
        return [ContingencyTable(graph.labels.codes, codes) for codes in graph.get_reruns(recipes)]

    def is_finer(value: float) -> bool:
        (table,) = compare_reruns([value], 1)
        return np.square(table.column_sizes).sum() < np.square(table.row_sizes).sum()

    # No run ends below min_resolution, but another clusterer's labels may be closest there.
    grid = [value for value in _RESOLUTION_GRID if value >= connections.min_resolution / 8]
    grid = grid or _RESOLUTION_GRID[-1:]
    index = bisect_left(grid, True, key=is_finer)
    values = grid[max(index - 3, 0) : index + 2]
    mean_aris = np.reshape([table.ari() for table in compare_reruns(values, 2)], (-1, 2)).mean(
        axis=1
    )
    scores = {}
    for value, ari in zip(values, mean_aris, strict=True):
        scores[value] = ari - THRESHOLDS.misfit_penalty * connections.compute_misfit(value).fraction
        # The penalty doubles for a value that would fail the join test.
        for resolution in (value, THRESHOLDS.max_join_ratio * value):
            if connections.gains_by_joining(resolution):
                scores[value] -= THRESHOLDS.unusual_recipe_penalty
    return [value for value in values if scores[value] >= max(scores.values()) - THRESHOLDS.ari_tie]
