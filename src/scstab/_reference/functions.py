"""Check stages that no replay can confirm, on the runs of their control."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from .._core.labels import Labels
from .._core.messages import emit_warning, format_count, quote_names
from .._core.states import Reproduction
from .._execute.controls import SLOW_ENGINE_SEED_COUNT, ExecutionPath
from .._execute.dataset import Dataset
from .._execute.engines import FAST_ENGINE
from .._execute.preprocessing import compute_run_coordinates
from .._execute.runner import ProgressBar, execute_runs
from .._execute.task import Engine
from .._runs.reference import Reference
from .._runs.runs import Run, list_functions, make_unchanged_run
from ..metrics._contingency import ContingencyTable
from ..stages._clustering import build_clustering
from ..stages._pipeline import Pipeline
from .messages import format_fit_warning, make_function_error
from .statistics import Fit, LabelledGraph, RerunStatistics, compute_required_ari, summarize_fit
from .thresholds import THRESHOLDS

_MIN_JACCARD, _MIN_CONTROL_RATE = 0.75, 0.8
_SAMPLED_CELL_COUNT = 300
_SEED_ERROR_FACTOR = 1.25
"""Coordinates within this multiple of the error between two seeds differ by their seed alone."""
_MIN_EXCESS_SHARE = 0.02
"""The share of the cells by which the lost clusters must exceed what one seed loses to the rest."""


class FunctionCheck(NamedTuple):
    partitions: list[np.ndarray]
    fit: Fit | None
    """``None`` if ``embed`` returns the reference's coordinates, which are already checked."""


def check_user_functions(
    reference: Reference,
    runs: list[Run],
    engine: Engine,
    dataset: Dataset,
    progress: ProgressBar | None = None,
    *,
    warned_of: str | None = None,
) -> FunctionCheck:
    """Execute ``runs``, and warn if they do not reproduce ``reference``.

    ``warned_of`` is a ``Reproduction`` that was already reported, and needs no second warning.
    """
    partitions, arguments = list(execute_runs(runs, engine, dataset, progress).values()), []
    if preprocessing := runs[0].preprocessing:
        names = [f"embed={stage.function_name}" for stage in list_functions(preprocessing)]
        arguments += names or ["the rerun pipeline"]
    fit: Fit | None
    if engine.is_user_function:
        arguments.append(f"engine={engine.name}")
        fit, expected = assess_reruns(reference.labels, partitions), Reproduction.EXACTLY
        if fit.reproduced == Reproduction.NO and not reference.is_stated:
            raise make_function_error(reference, " and ".join(arguments), fit)
    else:
        coordinates = np.ascontiguousarray(compute_run_coordinates(runs[0], dataset))
        fit = assess_coordinates(reference.labels, coordinates, dataset)
        expected = Reproduction.APPROXIMATELY
    if fit is not None and fit.reproduced not in (expected, warned_of):
        emit_warning(
            format_fit_warning(reference.name, reference.labels, " and ".join(arguments), fit)
        )
    return FunctionCheck(partitions, fit)


def find_refit_failure(reference: Reference, preprocessing: Pipeline, dataset: Dataset) -> str:
    """Return how ``preprocessing`` fails to reproduce the clusters on all cells, if it does.

    It fails if no seed of it recovers clusters that the seeds on the stored coordinates do, and
    those hold more cells than any of its own partitions loses to its other seeds.
    """
    root = reference.root
    clustering = build_clustering(root.parameters)
    paths = (
        ExecutionPath(FAST_ENGINE, preprocessing | clustering, rebuild=True),
        ExecutionPath(FAST_ENGINE, clustering, rebuild=not root.rebuilds_stored_graph),
    )
    refit_runs, stored_runs = (path.list_control_runs()[:SLOW_ENGINE_SEED_COUNT] for path in paths)
    first, second, stored = (
        compute_run_coordinates(run, dataset) for run in (*refit_runs[:2], stored_runs[0])
    )
    seed_error = compute_distance_error(first, second)
    if compute_distance_error(first, stored) <= _SEED_ERROR_FACTOR * seed_error:
        return ""
    partitions = execute_runs([*refit_runs, *stored_runs], FAST_ENGINE, dataset)
    refits, controls = ([partitions[run] for run in runs] for runs in (refit_runs, stored_runs))
    codes = root.labels.codes
    is_lost = (_compute_recovery(codes, refits) == 0) & (
        _compute_recovery(codes, controls) >= _MIN_CONTROL_RATE
    )
    seed_shares = [
        (_compute_recovery(own, [other for other in refits if other is not own]) == 0)[
            own[own >= 0]
        ].mean()
        for own in refits
    ]
    if is_lost[codes[codes >= 0]].mean() <= max(seed_shares) + _MIN_EXCESS_SHARE:
        return ""
    names = [name for name in root.labels.order if is_lost[root.labels.names.index(name)]]
    return (
        f"on all cells, it loses {format_count(len(names), 'cluster')} of {root.name!r} "
        f"({quote_names(names, 3)}) that other seeds recover on the stored coordinates"
    )


def _compute_recovery(codes: np.ndarray, partitions: list[np.ndarray]) -> np.ndarray:
    """Return the share of ``partitions`` that recover each cluster of ``codes``."""
    jaccard = np.array([ContingencyTable(codes, other).best_jaccard() for other in partitions])
    return (jaccard >= _MIN_JACCARD).mean(axis=0)


def assess_reruns(labels: Labels, reruns: list[np.ndarray]) -> Fit:
    """Test ``labels`` by ARI alone, against the reruns of a function of unknown objective."""
    tables = [ContingencyTable(labels.codes, rerun) for rerun in reruns]
    first, median_ari = tables[0], np.median([table.ari() for table in tables])
    if first.is_identical and first.coverage == 1:
        return summarize_fit(first, Reproduction.EXACTLY)
    is_accepted = first.coverage >= 0.5 and median_ari >= compute_required_ari(reruns)
    return summarize_fit(first, Reproduction.APPROXIMATELY if is_accepted else Reproduction.NO)


def compute_distance_error(coordinates: np.ndarray, expected_coordinates: np.ndarray) -> float:
    """Return the relative error of the distances among a sample of the rows of ``coordinates``."""
    sample = slice(None, None, max(1, len(coordinates) // _SAMPLED_CELL_COUNT))
    expected = pdist(expected_coordinates[sample])
    return float(np.abs(pdist(coordinates[sample]) - expected).sum() / (expected.sum() or 1))


def assess_coordinates(labels: Labels, coordinates: np.ndarray, dataset: Dataset) -> Fit | None:
    """Test ``labels`` on ``coordinates``. Return ``None`` if those equal the reference's."""
    stored = dataset.compute_coordinates(make_unchanged_run(dataset.recipe))
    if compute_distance_error(coordinates, stored) < THRESHOLDS.coordinate_tolerance:
        return None
    dataset = dataset.with_coordinates(coordinates)
    statistics = RerunStatistics(LabelledGraph(labels, dataset.recipe, dataset), dataset.recipe)
    is_accepted = statistics.passes_agreement_test() and (
        statistics.is_same_partition or statistics.passes_misfit_test()
    )
    reproduced = Reproduction.APPROXIMATELY if is_accepted else Reproduction.NO
    return summarize_fit(statistics.tables[0], reproduced)
