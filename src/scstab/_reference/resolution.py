"""Check a candidate's resolution, and fit another if the labels contradict it."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from .._core.recipe import Parameter
from .._core.states import Source
from .._perturbations.seed import list_seed_variants
from ..metrics._contingency import ContingencyTable
from .candidates import Candidate, diagnose_candidate, passes_cluster_tests
from .thresholds import THRESHOLDS

_RESOLUTION_GRID = [
    float(f"{mantissa}e{exponent}")
    for exponent in range(-3, 2)
    for mantissa in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
]


def fit_resolution(candidate: Candidate) -> Candidate:
    """Return ``candidate``, with a fitted resolution if its own is unknown or contradicted."""
    source = candidate.parameters["resolution"].source
    if source == Source.STATED:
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
    if not passes_cluster_tests(candidate):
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
