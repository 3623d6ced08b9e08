"""Execute the runs of some plans and their controls, score them, and add them to a result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.labels import to_numbered_categorical
from .._core.messages import emit_warning
from .._core.names import reserve_unique_name
from .._core.states import Coordinates, Reproduction, get_worst_reproduction
from .._execute.controls import SLOW_ENGINE_SEED_COUNT, ExecutionPath, get_execution_path
from .._execute.dataset import Dataset
from .._execute.engines import (
    EngineChoice,
    assign_engines,
    is_exact_replay,
    should_replay,
)
from .._execute.runner import ProgressBar, execute_assigned
from .._execute.subclusters import Subclusterer, subcluster_runs
from .._execute.task import Engine
from .._reference.functions import assess_reruns, check_user_functions
from .._runs.reference import Reference
from .._runs.runs import Plan, Run, list_functions, make_unchanged_run
from .result import PerturbationInfo, Result, merge_results
from .scoring import RunOutput, check_total_run_count, relabel_by_majority, score_runs
from .snc import score_representations

_FIXED_FOR_FUNCTIONS = "all else that the function is given (the preprocessing was not rerun)"

type _Outcomes = dict[ExecutionPath | None, str]
"""The ``Reproduction`` of each path that was checked by itself."""


class RunSettings(NamedTuple):
    engine: EngineChoice
    random_state: int
    snc: bool
    progress: ProgressBar
    subclusterers: Sequence[Subclusterer] = ()
    """One for each step of the reference after the first."""


def assign_unique_run_names(plans: list[Plan], stored: Result) -> list[Plan]:
    """Return ``plans`` with run names that are unique among them and the runs of ``stored``."""
    check_total_run_count(sum(len(plan.runs) for plan in plans), stored)
    used_names = {run.casefold() for run in stored.runs.index}

    def rename_run(run: Run) -> Run:
        return replace(run, name=reserve_unique_name(run.name, used_names))

    return [replace(plan, runs=list(map(rename_run, plan.runs))) for plan in plans]


def run_perturbations(
    stored: Result,
    plans: list[Plan],
    dataset: Dataset,
    reruns: Mapping[int, np.ndarray],
    settings: RunSettings,
) -> Result:
    """Return ``stored`` with the runs of ``plans`` added.

    ``reruns`` are the partitions, by seed, that the kernels computed for the recipe's check.
    """
    reference = stored.reference.root
    engines, paths, reference_path = _route_runs(plans, stored.reference, dataset, settings.engine)
    controls = {
        path: _list_missing_controls(path, stored)
        for path in dict.fromkeys([*paths.values(), reference_path])
        if path is not None
    }
    run_count = (1 + len(settings.subclusterers)) * sum(map(len, [engines, *controls.values()]))
    for path in (path for path in controls if path.has_user_code):  # the runs of its check
        run_count += 1 + SLOW_ENGINE_SEED_COUNT * _is_checked_on_stored_coordinates(path)
    progress = settings.progress
    progress.set_postfix_str("", refresh=False)
    progress.reset(run_count)
    partitions, outcomes = _execute_all(engines, controls, reference, dataset, reruns, progress)
    root_partitions = partitions
    for subclusterer in settings.subclusterers:
        partitions = subcluster_runs(partitions, stored.reference.pipeline, subclusterer, progress)

    outputs: dict[str, RunOutput] = {}
    control_names: dict[ExecutionPath | None, str] = {None: ""}
    for path, runs in controls.items():
        control_partitions = [partitions[run] for run in runs]
        stored, name = _reserve_control_name(path, control_partitions, stored)
        control_names[path] = name
        outputs |= _build_control_outputs(name, path, runs, control_partitions, stored)
        if path.has_user_code:
            continue
        if path.pipeline.preprocessing and reference.preprocessing.failure:
            outcomes[path] = Reproduction.NO
        elif path.rebuild and not reference.rebuilds_stored_graph:
            outcomes[path] = _check_rebuilt_graph(
                stored, name, [root_partitions[run] for run in runs]
            )

    snc_scores = (
        score_representations(plans, dataset, settings.random_state) if settings.snc else {}
    )
    perturbation_info = {}
    for plan in (plan for plan in plans if plan.runs):
        run_paths = [paths.get(run) for run in plan.runs]
        perturbation_info[plan.name] = _describe_plan(plan, run_paths, outcomes)
        for run, run_path in zip(plan.runs, run_paths, strict=True):
            row = _build_run_row(plan.name, run, engines[run]) | snc_scores.get(run, {})
            outputs[run.name] = RunOutput(
                row | {"control": control_names[run_path]},
                to_numbered_categorical(partitions[run]),
                run.cell_mask,
            )
    result = replace(
        score_runs(stored.key, stored.reference, outputs, dataset.n_jobs),
        perturbation_info=perturbation_info,
        skipped={plan.name: plan.skipped for plan in plans if plan.skipped},
        seed_control=control_names[reference_path],
    )
    return merge_results(stored, result)


def _route_runs(
    plans: list[Plan], reference: Reference, dataset: Dataset, engine: EngineChoice
) -> tuple[dict[Run, Engine], dict[Run, ExecutionPath], ExecutionPath | None]:
    """Return each run's engine, the path of each but the exact replays, and the seed control's.

    Every call includes the last, so it is independent of the calls.
    """
    root = reference.root
    is_replayable = root.is_replayable and should_replay(
        engine, root.recipe, dataset.get_adjacency()
    )
    engines = assign_engines([run for plan in plans for run in plan.runs], engine, is_replayable)
    paths = {
        run: get_execution_path(run, plan.baseline, engine, root)
        for plan in plans
        for run in plan.runs
        if not is_exact_replay(run, engine, is_replayable)
    }
    if callable(engine):
        stored_paths = (path for path in paths.values() if not path.pipeline.preprocessing)
        reference_path = next(stored_paths, None)
    else:
        run = make_unchanged_run(reference.pipeline.clustering)
        reference_path = get_execution_path(run, run.pipeline, engine, root)
    return engines, paths, reference_path


def _list_missing_controls(path: ExecutionPath, stored: Result) -> list[Run]:
    runs = path.list_control_runs()
    if path.has_user_code:  # a function cannot be identified across calls
        return runs
    stored_runs = stored.list_runs(path.format_control_name(stored.reference))
    stored_seeds = set(stored.runs["seed"][stored_runs])
    return [run for run in runs if run.recipe.random_state not in stored_seeds]


def _is_checked_on_stored_coordinates(path: ExecutionPath) -> bool:
    """Another seed of the preprocessing would otherwise be attributed to an engine function."""
    return path.pipeline.is_random and not list_functions(path.pipeline.preprocessing)


def _execute_all(
    engines: Mapping[Run, Engine],
    controls: Mapping[ExecutionPath, list[Run]],
    reference: Reference,
    dataset: Dataset,
    reruns: Mapping[int, np.ndarray],
    progress: ProgressBar,
) -> tuple[dict[Run, np.ndarray], _Outcomes]:
    """Return every run's partition, and the outcome of checking each of the user's functions."""
    partitions: dict[Run, np.ndarray] = {}
    outcomes: _Outcomes = {}
    pending = dict(engines)
    for path, runs in controls.items():
        if path.has_user_code:
            # These come first, so that a function that does not reproduce the labels fails early.
            checked, outcomes[path] = _check_functions(path, runs, reference, dataset, progress)
            partitions |= checked
        elif path.repeats_reference_check:
            seeds = {run: run.recipe.random_state for run in runs}
            reused = {run: reruns[seed] for run, seed in seeds.items() if seed in reruns}
            partitions |= reused
            progress.update(len(reused))
        pending |= {run: path.engine for run in runs if run not in partitions}
    return partitions | execute_assigned(pending, dataset, progress), outcomes


def _check_functions(
    path: ExecutionPath,
    runs: list[Run],
    reference: Reference,
    dataset: Dataset,
    progress: ProgressBar,
) -> tuple[dict[Run, np.ndarray], str]:
    """Return the partitions of the control ``runs`` that the check computed, and its outcome."""
    if _is_checked_on_stored_coordinates(path):
        runs = [replace(run, pipeline=run.pipeline.clustering, thinning=None) for run in runs]
    own_seed = reference.recipe.random_state
    replay = replace(
        runs[0], pipeline=runs[0].pipeline.set_parameters("cluster", random_state=own_seed)
    )
    known_outcome = reference.reproduced if reference.is_stated else None
    (_, *partitions), fit = check_user_functions(
        reference, [replay, *runs], path.engine, dataset, progress, warned_of=known_outcome
    )
    return dict(zip(runs, partitions, strict=True)), fit.reproduced if fit else ""


def _check_rebuilt_graph(stored: Result, control: str, partitions: list[np.ndarray]) -> str:
    """Return ``"no"`` if the stored graph reproduces the labels and a rebuilt graph does not."""
    reference = stored.reference.root
    stored_partitions = [stored.get_partition(run).codes for run in stored.list_runs(control)]
    if stored.reference.steps and stored_partitions:  # those are labels, not the root's clusters
        served = (name for name in stored.perturbations if stored.controls[name] == control)
        return next((stored.perturbation_info[name].reproduced for name in served), "")
    fit = assess_reruns(reference.labels, (stored_partitions + partitions)[:SLOW_ENGINE_SEED_COUNT])
    if fit.reproduced != Reproduction.NO or reference.reproduced == Reproduction.NO:
        return ""
    if not stored_partitions:
        origin = (
            "is a subset of a larger graph"
            if reference.is_induced_subgraph
            else "came from an approximate search"
        )
        emit_warning(
            f"The graph of {reference.name!r} {origin}, and a rebuilt graph does not reproduce the "
            f"labels (ARI {fit.ari:.2f}, {fit.n_clusters} clusters against "
            f"{len(reference.labels.names)}). Runs that rebuild it include that difference. To "
            "avoid it, build an exact graph of these cells and cluster them again."
        )
    return Reproduction.NO


def _reserve_control_name(
    path: ExecutionPath, partitions: list[np.ndarray], stored: Result
) -> tuple[Result, str]:
    """Return ``stored`` without the control that this one replaces, and the control's name.

    The name is numbered if another function of the same name has it.
    """
    name = base_name = path.format_control_name(stored.reference)
    if not path.has_user_code:
        return stored, name
    number = 1
    while name in stored.controls.values() and not _matches_control(partitions, stored, name):
        number += 1
        name = f"{base_name}_{number}"
    other_names = [other for other in stored.runs["perturbation"].unique() if other != name]
    return stored.select_perturbations(other_names), name


def _matches_control(partitions: list[np.ndarray], stored: Result, control: str) -> bool:
    if stored.reference.steps:
        partitions = [relabel_by_majority(stored.labels, codes).codes for codes in partitions]
    pairs = zip(stored.list_runs(control), partitions, strict=False)
    return all(np.array_equal(stored.get_partition(run).codes, codes) for run, codes in pairs)


def _build_control_outputs(
    name: str, path: ExecutionPath, runs: list[Run], partitions: list[np.ndarray], stored: Result
) -> dict[str, RunOutput]:
    used_names = {run.casefold() for run in stored.runs.index}
    first_index = len(stored.list_runs(name))
    return {
        reserve_unique_name(f"{name}_{index:02}", used_names): RunOutput(
            _build_run_row(name, run, path.engine), to_numbered_categorical(codes)
        )
        for index, (run, codes) in enumerate(zip(runs, partitions, strict=True), first_index)
    }


def _describe_plan(
    plan: Plan, paths: list[ExecutionPath | None], outcomes: _Outcomes
) -> PerturbationInfo:
    is_function_only = plan.coordinates == Coordinates.STORED and all(
        path and path.engine.is_user_function for path in paths
    )
    plan_outcomes = {outcomes.get(path, "") for path in paths}
    return PerturbationInfo(
        plan.kind,
        plan.changed,
        _FIXED_FOR_FUNCTIONS if is_function_only else plan.held_fixed,
        get_worst_reproduction(plan_outcomes) if any(plan_outcomes) else "",
        plan.coordinates,
        sorted({column for run in plan.runs for column in run.pipeline.list_columns()}),
        sorted({key for run in plan.runs if (key := run.pipeline.obsm_key)}),
    )


def _build_run_row(perturbation: str, run: Run, engine: Engine) -> dict[str, object]:
    return {
        "perturbation": perturbation,
        "parameter": run.parameter,
        "value": run.value,
        "engine": f"function {engine.name}" if engine.is_user_function else engine.name,
        "seed": run.recipe.random_state,
    }
