"""The steps of every perturbation tool: validate its options, plan, run, and write once."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from anndata import AnnData

from .._core.arguments import validate_choice, validate_seed
from .._core.errors import UnsupportedError
from .._core.messages import emit_warning, join_words, logger, quote_names
from .._core.names import slugify
from .._core.states import Coordinates, ResultType, is_control
from .._core.threads import resolve_thread_count
from .._execute.dataset import Dataset
from .._execute.engines import EngineChoice, validate_engine
from .._execute.runner import ProgressBar
from .._input.clustering import read_clustering_inputs
from .._io.commit import check_slots_free, check_writable_adata, validate_key
from .._io.results import STORES, check_result_slots_free, read_previous_result, save_result
from .._io.schema import ASSIGNMENT_COLUMNS, format_default_key
from .._results.perturb import RunSettings, assign_unique_run_names, run_perturbations
from .._results.resume import select_reusable_runs
from .._runs.reference import Preprocessing, Reference
from .._runs.runs import Plan, list_functions
from ..stages import Function
from ..stages._pipeline import Pipeline
from ._analyses import add_boundaries
from ._labels import resolve_published_reference, resolve_reference_name
from ._preprocessing import check_available, prepare_subclusterers, resolve_preprocessing
from ._statement import (
    PipelineChoice,
    resolve_stated_pipeline,
    select_engine_function,
    use_standard_pipeline,
    validate_pipeline,
)

type Embed = Callable[[AnnData], Any] | Literal["auto", "standard", "fixed"] | None
type Planner = Callable[[PlanningContext], list[Plan]]

_RESERVED_NAMES = ("ecs", "reference", *ASSIGNMENT_COLUMNS)
_EMBED_NAMES = ("auto", "standard", "fixed")
EMBED_ADVICE = """Pass your own preprocessing as embed=, for example:
    def embed(adata):
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        return sc.pp.pca(adata.X)"""


class Options(NamedTuple):
    """The arguments that the perturbation tools share, under their public names."""

    adata: AnnData
    reference: str | None
    name: str | None
    engine: EngineChoice
    key_added: str | None
    store: str | None
    random_state: int
    n_jobs: int | None
    progress: bool
    copy: bool
    pipeline: PipelineChoice = None
    embed: Embed = "auto"
    snc: bool = False


def validate_options(arguments: Mapping[str, Any]) -> Options:
    """Return the shared options among ``arguments``, which are a tool's ``locals()``."""
    options = Options(**{name: arguments[name] for name in Options._fields if name in arguments})
    check_writable_adata(options.adata, options.copy)
    validate_pipeline(options.pipeline)
    validate_engine(options.engine)
    validate_store(options.store)
    resolve_thread_count(options.n_jobs)
    if options.name is not None:
        validate_name(options.name)
    embed = options.embed
    if not (embed is None or callable(embed) or (isinstance(embed, str) and embed in _EMBED_NAMES)):
        raise TypeError(
            "embed must be a function of an AnnData, 'auto', 'fixed' or 'standard', not "
            f"{embed!r:.60}."
        )
    if isinstance(options.pipeline, Pipeline) and callable(embed):
        raise ValueError("Both embed= and pipeline= state the preprocessing. Omit embed=.")
    return options._replace(random_state=validate_seed(options.random_state))


def validate_store(store: str | None) -> None:
    if store is not None:
        validate_choice("store", store, STORES)


def validate_name(name: str) -> None:
    validate_key("name", name)
    if name in _RESERVED_NAMES or name.startswith("run_") or is_control(name):
        raise ValueError(
            f"name={name!r} collides with a slot that scstab writes itself: "
            f"{quote_names(_RESERVED_NAMES)}, 'control', and names that start with 'control_' or "
            "'run_'. Choose another name=."
        )


def resolve_key(adata: AnnData, reference: str, key_added: str | None) -> str:
    key = format_default_key(str(reference)) if key_added is None else key_added
    validate_key("key_added", key)
    check_slots_free(adata, key, ResultType.STABILITY, [key], [key])
    return key


@dataclass
class PlanningContext:
    """A checked reference, whose preprocessing is resolved when a plan first needs it."""

    adata: AnnData
    reference: Reference
    dataset: Dataset
    engine: EngineChoice
    random_state: int
    used_preprocessing: Preprocessing = Preprocessing()  # noqa: RUF009
    """What this call's runs rerun, or why they do not."""

    def get_stored_pipeline(self, *, rebuild: bool) -> Pipeline:
        """Return the stages that start from the stored coordinates, or from the stored graph."""
        pipeline = self.reference.pipeline.clustering
        if not callable(self.engine):
            check_available(pipeline)
            if rebuild:  # a function builds its own graph, of any kind
                self.reference.get_rebuildable_recipe()
        elif not list_functions(pipeline):
            pipeline = replace(self.reference, custom_clustering=Pipeline()).pipeline.clustering
            pipeline = pipeline.replace(cluster=Function(self.engine, replaced=pipeline["cluster"]))
        return pipeline

    def get_pipeline(self, embed: Embed = "auto", *, is_required: bool = True) -> Pipeline:
        """Return the stages of the runs that change the cells or the preprocessing.

        Unless the runs require the preprocessing, ``"auto"`` omits it for an engine function.
        """
        clustering = self.get_stored_pipeline(rebuild=True)
        if embed in (None, "fixed"):
            return clustering
        is_optional = embed == "auto" and not (
            is_required or self.reference.preprocessing.is_stated
        )
        if callable(embed):
            if self.reference.recipe.use_rep is None:
                raise UnsupportedError(
                    "embed needs to know which .obsm entry it replaces. State it with "
                    "scstab.tl.set_reference(adata, reference, use_rep=..., engine=...)."
                )
            self.used_preprocessing = Preprocessing(Pipeline(input=Function(embed)), is_stated=True)
        elif is_optional and callable(self.engine):
            reason = (
                "an engine function may read any slot (embed='standard' reruns the preprocessing)"
            )
            self.used_preprocessing = Preprocessing(fixed_reason=reason)
        else:
            self.used_preprocessing = resolve_preprocessing(
                self.adata, self.reference, self.dataset
            )
            self.reference = replace(self.reference, preprocessing=self.used_preprocessing)
        if embed == "standard" and not self.used_preprocessing.stages:
            raise self.create_error("be rerun", EMBED_ADVICE)
        return self.used_preprocessing.stages | clustering

    def describe_reference(self) -> Reference:
        """Return the reference as the result describes it: with the stages that the runs use."""
        reference = replace(self.reference, preprocessing=self.used_preprocessing)
        if reference.recipe.algorithm != "custom":
            return reference
        clustering = self.get_stored_pipeline(rebuild=False)
        own_names = (name for name in clustering if name != "naming")
        return replace(reference, custom_clustering=clustering.select(own_names))

    def create_error(self, goal: str, advice: str) -> ValueError:
        reason = self.used_preprocessing.fixed_reason or "it started from other values"
        problem = f"The preprocessing of {self.reference.name!r} cannot {goal}"
        return ValueError(f"{problem}, because {reason}. {advice}")


def run_tool(
    options: Options,
    planner: Planner,
    *,
    counts: AnnData | None = None,
    prefix: bool = False,
    replay: bool = True,
    test_boundaries: bool = False,
) -> AnnData | None:
    """Plan, run, score and store.

    A user's function receives ``counts`` in place of the object. With ``prefix``, ``options.name``
    is a prefix of each plan's name instead of replacing it. Without ``replay``, no run is an exact
    replay unless the engine is scanpy.
    """
    adata, pipeline, copy = options.adata, options.pipeline, options.copy
    inputs = read_clustering_inputs(adata, options.n_jobs)
    name = resolve_reference_name(adata, options.reference, inputs)
    key = resolve_key(adata, name, options.key_added)
    with ProgressBar(key, None, options.progress) as progress, ExitStack() as stack:
        progress.set_postfix_str("checking the pipeline")
        if isinstance(pipeline, str):
            adata = stack.enter_context(
                use_standard_pipeline(adata, name, None, options.n_jobs, copy)
            )
            pipeline, copy, inputs = None, False, read_clustering_inputs(adata, options.n_jobs)
        previous = read_previous_result(adata, key)
        engine = select_engine_function(pipeline, options.engine)
        if pipeline is None:
            reference, dataset, reruns = resolve_published_reference(adata, name, engine, inputs)
        else:
            reference, dataset, reruns = resolve_stated_pipeline(
                adata, name, pipeline, engine, inputs
            )
        engine = _select_run_engine(reference, engine, replay=replay)
        later_steps = (step.reference.recipe.use_rep for step in reference.steps[1:])
        if reference.recipe.use_rep in later_steps:
            dataset = replace(dataset, keeps_subsets=True)
        if counts is not None:
            dataset = replace(dataset, read_adata=lambda _: counts)
        reference, subclusterers = prepare_subclusterers(adata, reference, dataset)

        context = PlanningContext(adata, reference, dataset, engine, options.random_state)
        plans = [_rename_plan(plan, options.name, prefix) for plan in planner(context)]
        names = [plan.name for plan in plans if plan.runs]
        is_rerun = any(plan.coordinates == Coordinates.RERUN for plan in plans)
        stored = select_reusable_runs(
            previous, key, context.describe_reference(), names, reruns_preprocessing=is_rerun
        )
        plans = assign_unique_run_names(plans, stored)
        run_names = (run.name for plan in plans for run in plan.runs)
        check_result_slots_free(adata, key, names, run_names, options.store)
        _report_skipped_plans(plans)

        settings = RunSettings(engine, options.random_state, options.snc, progress, subclusterers)
        result = run_perturbations(stored, plans, dataset, reruns, settings)
        if test_boundaries:
            result = add_boundaries(adata, result, options.random_state, options.n_jobs)
        is_checked = reference.is_stated or reference.recipe.algorithm != "custom"
        checked = context.reference if is_checked else None
        copied = save_result(adata, result, names, options.store, checked, copy=copy)
    return adata if adata is not options.adata else copied


def _select_run_engine(reference: Reference, engine: EngineChoice, *, replay: bool) -> EngineChoice:
    has_subclusters = len(reference.steps) > 1
    if engine in ("auto", "exact", "fast"):
        # A replay of the first of several steps would still need a control.
        return engine if replay and not has_subclusters else "fast"
    if has_subclusters:
        raise UnsupportedError(
            f"{reference.name!r} has subclustering steps, which only the kernels rerun. Pass "
            "engine='auto', or score each step's own column with your engine."
        )
    return engine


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
