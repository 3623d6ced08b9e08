"""The steps of every perturbation tool: read the object, plan, run, and write once."""

from collections.abc import Callable
from dataclasses import replace

from anndata import AnnData

from .._analysis.perturb import RunSettings, assign_unique_run_names, run_perturbations
from .._analysis.resume import select_reusable_runs
from .._core.errors import UnsupportedError
from .._core.messages import emit_warning, join_words, logger
from .._core.names import slugify
from .._execute.embedded import CachingPipeline
from .._input.clustering import read_clustering_inputs
from .._io.commit import check_writable_adata
from .._io.results import read_previous_result
from .._io.saving import check_result_slots_free, save_result
from .._preprocessing.pipeline import Pipeline
from .._runs.reference import Reference
from .._runs.runs import Plan
from ._boundaries import add_boundaries
from ._options import Options, resolve_key
from ._recipe import resolve_reference_name
from ._steps import prepare_subclusterers, resolve_published_reference

type Planner = Callable[[Reference], list[Plan]]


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
    previous = read_previous_result(adata, key)
    reference, dataset, reruns = resolve_published_reference(
        adata, reference_name, options.engine, inputs
    )
    if counts is not None:
        dataset = replace(dataset, read_adata=lambda _: counts)
    subclusterers = prepare_subclusterers(adata, reference, dataset, options.engine)
    # A function builds its own graph, of any kind.
    plans = planner(
        replace(reference, fixed_graph_reason="") if callable(options.engine) else reference
    )
    plans = [_rename_plan(plan, options.name, prefix) for plan in plans]
    if any(subclusterer.shares_coordinates for subclusterer in subclusterers):
        plans = _cache_coordinates(plans)
    if reference.recipe.use_rep is None and any(run.embed for plan in plans for run in plan.runs):
        raise UnsupportedError(
            "embed needs to know which .obsm entry it replaces. State it with "
            "scstab.tl.set_reference(adata, reference, use_rep=..., engine=...)."
        )
    names = [plan.name for plan in plans if plan.runs]
    steps = (*reference.steps[:1], *(subclusterer.step for subclusterer in subclusterers))
    described = _add_preprocessing(replace(reference, steps=steps), plans)
    stored = select_reusable_runs(previous, key, described, names)
    plans = assign_unique_run_names(plans, stored)
    run_names = (run.name for plan in plans for run in plan.runs)
    check_result_slots_free(adata, key, names, run_names, options.store)
    _report_skipped_plans(plans)

    # The kernels make the later steps, so a replay of the first would still need a control.
    engine = "fast" if subclusterers else options.engine
    settings = RunSettings(engine, options.random_state, snc, options.progress, subclusterers)
    result = run_perturbations(stored, plans, dataset, reruns, settings)
    is_checked = reference.is_stated or reference.recipe.algorithm != "custom"
    checked = reference if is_checked else None
    copied = save_result(adata, result, names, options.store, checked, copy=options.copy)
    if test_boundaries:
        add_boundaries(
            adata if copied is None else copied, key, options.random_state, options.n_jobs
        )
    return copied


def _add_preprocessing(reference: Reference, plans: list[Plan]) -> Reference:
    """Return ``reference`` with the preprocessing that the plans inferred."""
    for plan in plans:
        if plan.preprocessing is not None:
            parameters, reason = plan.preprocessing
            reference = replace(
                reference,
                parameters=reference.parameters | parameters,
                fixed_preprocessing_reason=reason,
            )
    return reference


def _cache_coordinates(plans: list[Plan]) -> list[Plan]:
    """Return ``plans`` with pipelines that compute each run's coordinates once for all steps."""
    pipelines = {
        run.embed for plan in plans for run in plan.runs if isinstance(run.embed, Pipeline)
    }
    caching = {pipeline: CachingPipeline(**vars(pipeline)) for pipeline in pipelines}
    return [
        replace(
            plan, runs=[replace(run, embed=caching.get(run.embed, run.embed)) for run in plan.runs]
        )
        for plan in plans
    ]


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
