"""Check stages that no replay can confirm, on the runs of their control."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from .._core.arrays import sample_evenly
from .._core.labels import Labels
from .._core.messages import emit_warning, format_count, quote_names
from .._core.recipe import make_parameters
from .._core.states import Reproduction, Source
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
from .messages import format_agreement, format_fit_warning
from .statistics import LabelledGraph, RerunStatistics, compute_required_ari

_MIN_JACCARD, _MIN_CONTROL_RATE = 0.75, 0.8
_SAMPLED_CELL_COUNT, _COORDINATE_TOLERANCE = 300, 1e-3
_SEED_ERROR_FACTOR = 1.25
"""Coordinates within this multiple of the error between two seeds differ by their seed alone."""
_MIN_EXCESS_SHARE = 0.02
"""The share of the cells by which the lost clusters must exceed what one seed loses to the rest."""


class Fit(NamedTuple):
    reproduced: Reproduction
    ari: float
    n_clusters: int
    """The last two describe the first rerun."""


def check_user_functions(
    reference: Reference,
    runs: list[Run],
    engine: Engine,
    dataset: Dataset,
    progress: ProgressBar | None = None,
    *,
    warned_of: str | None = None,
) -> tuple[list[np.ndarray], Fit | None]:
    """Return the partitions of ``runs`` and their fit, and warn unless they reproduce the labels.

    There is no fit if ``embed`` returns the reference's coordinates, which are already checked.
    ``warned_of`` is a ``Reproduction`` that was already reported, and needs no second warning.
    """
    name, labels, arguments = reference.name, reference.labels, []
    partitions = list(execute_runs(runs, engine, dataset, progress).values())
    if preprocessing := runs[0].preprocessing:
        names = [f"embed={stage.function_name}" for stage in list_functions(preprocessing)]
        arguments += names or ["the rerun pipeline"]
    if engine.is_user_function:
        arguments.append(f"engine={engine.name}")
        table, expected = ContingencyTable(labels.codes, partitions[0]), Reproduction.EXACTLY
        reproduced = assess_reruns(labels, partitions).reproduced
    else:
        coordinates = np.ascontiguousarray(compute_run_coordinates(runs[0], dataset))
        stored = dataset.compute_coordinates(make_unchanged_run(dataset.recipe))
        if compute_distance_error(coordinates, stored) < _COORDINATE_TOLERANCE:
            return partitions, None
        graph = LabelledGraph(labels, dataset.with_coordinates(coordinates))
        reruns = RerunStatistics(graph, make_parameters(Source.STATED, **graph.dataset.recipe))
        is_accepted = reruns.passes_agreement_test() and (
            reruns.is_same_partition or reruns.passes_misfit_test()
        )
        table, expected = reruns.tables[0], Reproduction.APPROXIMATELY
        reproduced = expected if is_accepted else Reproduction.NO
    rerun, agreement = " and ".join(arguments), format_agreement(labels, table)
    if engine.is_user_function and reproduced == Reproduction.NO and not reference.is_stated:
        raise ValueError(
            f"{rerun} does not reproduce {name!r} without any perturbation ({agreement}), so every "
            "score would measure the difference between two clusterers. To accept that, call "
            f"scstab.tl.set_reference(adata, {name!r}, engine=...)."
        )
    if reproduced not in (expected, warned_of):
        emit_warning(format_fit_warning(name, f"{rerun} ({agreement})", reproduced))
    return partitions, Fit(reproduced, table.ari(), table.n_clusters)


def assess_reruns(labels: Labels, reruns: list[np.ndarray]) -> Fit:
    """Test ``labels`` by ARI alone, against the reruns of a function of unknown objective."""
    tables = [ContingencyTable(labels.codes, rerun) for rerun in reruns]
    first, median_ari = tables[0], np.median([table.ari() for table in tables])
    reproduced = Reproduction.NO
    if first.is_identical and first.coverage == 1:
        reproduced = Reproduction.EXACTLY
    elif first.coverage >= 0.5 and median_ari >= compute_required_ari(reruns):
        reproduced = Reproduction.APPROXIMATELY
    return Fit(reproduced, first.ari(), first.n_clusters)


def find_refit_failure(reference: Reference, preprocessing: Pipeline, dataset: Dataset) -> str:
    """Return how ``preprocessing`` fails to reproduce the clusters on all cells, if it does.

    It fails if no seed of it recovers clusters that the seeds on the stored coordinates do, and
    those hold more cells than any of its own partitions loses to its other seeds.
    """
    root = reference.root
    codes, clustering = root.labels.codes, build_clustering(root.parameters)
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
    is_lost = _compute_recovery(codes, refits) == 0
    is_lost &= _compute_recovery(codes, controls) >= _MIN_CONTROL_RATE
    seed_share = 0.0
    for own in refits:
        recovery = _compute_recovery(own, [other for other in refits if other is not own])
        seed_share = max(seed_share, (recovery == 0)[own[own >= 0]].mean())
    if is_lost[codes[codes >= 0]].mean() <= seed_share + _MIN_EXCESS_SHARE:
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


def compute_distance_error(coordinates: np.ndarray, expected_coordinates: np.ndarray) -> float:
    """Return the relative error of the distances among a sample of the rows of ``coordinates``."""
    rows = sample_evenly(np.arange(len(coordinates)), _SAMPLED_CELL_COUNT)
    expected = pdist(expected_coordinates[rows])
    return float(np.abs(pdist(coordinates[rows]) - expected).sum() / (expected.sum() or 1))
