"""The steps of every perturbation tool: read the object, plan, run, and write once."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from anndata import AnnData

from .._core.errors import UnsupportedError
from .._core.messages import emit_warning, join_words, logger
from .._core.names import slugify
from .._core.states import Coordinates
from .._execute.engines import EngineChoice
from .._execute.runner import ProgressBar
from .._execute.subclusters import Subclusterer
from .._input.clustering import read_clustering_inputs
from .._io.commit import check_writable_adata
from .._io.results import read_previous_result
from .._io.saving import check_result_slots_free, save_result
from .._reference.recover import ResolvedRecipe
from .._results.perturb import RunSettings, assign_unique_run_names, run_perturbations
from .._results.resume import select_reusable_runs
from .._runs.runs import Plan
from ._boundaries import add_boundaries
from ._options import Options, resolve_key
from ._planning import PlanningContext
from ._recipe import resolve_reference_name
from ._standard import use_standard_pipeline
from ._statement import resolve_stated_pipeline, select_engine_function
from ._steps import prepare_subclusterers, resolve_published_reference

type Planner = Callable[[PlanningContext], list[Plan]]


def run_tool(
    adata: AnnData,
    reference_name: str | None,
    planner: Planner,
    options: Options,
    *,
    snc: bool = False,
    counts: AnnData | None = None,
    prefix: bool = False,
    test_boundaries: bool = False,
) -> AnnData | None:
    """Plan, run, score and store.

    A user's function receives ``counts`` in place of ``adata``. With ``prefix``, ``options.name``
    is a prefix of each plan's name instead of replacing it.
    """
    check_writable_adata(adata, options.copy)
    inputs = read_clustering_inputs(adata, options.n_jobs)
    reference_name = resolve_reference_name(adata, reference_name, inputs)
    key = resolve_key(adata, reference_name, options.key_added)
    pipeline, target = options.pipeline, adata
    with ExitStack() as stack:
        progress = stack.enter_context(ProgressBar(key, None, options.progress))
        progress.set_postfix_str("checking the pipeline")
        if isinstance(pipeline, str):
            target = stack.enter_context(
                use_standard_pipeline(
                    adata, reference_name, None, options.n_jobs, copy=options.copy
                )
            )
            pipeline, inputs = None, read_clustering_inputs(target, options.n_jobs)
        previous = read_previous_result(target, key)
        engine = select_engine_function(pipeline, options.engine)
        if pipeline is None:
            resolved = resolve_published_reference(target, reference_name, engine, inputs)
        else:
            resolved = resolve_stated_pipeline(target, reference_name, pipeline, engine, inputs)
        context, subclusterers = _prepare_context(target, resolved, engine, options, counts)

        plans = [_rename_plan(plan, options.name, prefix) for plan in planner(context)]
        names = [plan.name for plan in plans if plan.runs]
        is_rerun = any(plan.coordinates == Coordinates.RERUN for plan in plans)
        stored = select_reusable_runs(
            previous, key, context.describe_reference(), names, reruns_preprocessing=is_rerun
        )
        plans = assign_unique_run_names(plans, stored)
        run_names = (run.name for plan in plans for run in plan.runs)
        check_result_slots_free(target, key, names, run_names, options.store)
        _report_skipped_plans(plans)

        settings = RunSettings(context.engine, options.random_state, snc, progress, subclusterers)
        result = run_perturbations(stored, plans, context.dataset, resolved.reruns, settings)
        if test_boundaries:
            result = add_boundaries(target, result, options.random_state, options.n_jobs)
        reference = context.reference
        checked = (
            reference if reference.is_stated or reference.recipe.algorithm != "custom" else None
        )
        copy = options.copy and target is adata
        copied = save_result(target, result, names, options.store, checked, copy=copy)
    return (copied if copy else target) if options.copy else None


def _prepare_context(
    adata: AnnData,
    resolved: ResolvedRecipe,
    engine: EngineChoice,
    options: Options,
    counts: AnnData | None,
) -> tuple[PlanningContext, list[Subclusterer]]:
    reference, dataset, _ = resolved
    if len(reference.steps) > 1:
        if callable(engine) or engine == "scanpy":
            raise UnsupportedError(
                f"{reference.name!r} has subclustering steps, which only the kernels rerun. Pass "
                "engine='auto', or score each step's own column with your engine."
            )
        engine = "fast"  # a replay of the first step would still need a control
        later_steps = (step.reference.recipe.use_rep for step in reference.steps[1:])
        dataset = replace(dataset, keeps_subsets=reference.recipe.use_rep in later_steps)
    if counts is not None:
        dataset = replace(dataset, read_adata=lambda _: counts)
    reference, subclusterers = prepare_subclusterers(adata, reference, dataset)
    return PlanningContext(adata, reference, dataset, engine, options.random_state), subclusterers


def _rename_plan(plan: Plan, name: str | None, prefix: bool) -> Plan:
    if name is None or (name == plan.name and not prefix):
        return plan
    runs = [replace(run, name=f"{slugify(name)}_{run.name}") for run in plan.runs]
    return replace(plan, name=f"{name}_{plan.name}" if prefix else name, runs=runs)


def _report_skipped_plans(plans: list[Plan]) -> None:
    names_by_reason: dict[str, list[str]] = {}
    for plan in plans:
        if plan.skipped and plan.runs:
            logger.warning("Skipping part of %r. %s", plan.name, plan.skipped)
        elif plan.skipped:
            names_by_reason.setdefault(plan.skipped, []).append(plan.name)
    message = " ".join(
        f"Skipped {join_words(names)}: {reason}" for reason, names in names_by_reason.items()
    )
    if not any(plan.runs for plan in plans):
        raise UnsupportedError(f"Nothing is left to run. {message}")
    if message:
        emit_warning(message)
