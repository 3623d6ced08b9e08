"""Perturb any stage of the pipeline, or any of its parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from anndata import AnnData

from .._core.arguments import Seed, validate_string
from .._core.messages import format_count, join_words, quote_names
from .._core.names import slugify
from .._core.states import PerturbationKind
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._input.representations import (
    get_representation,
)
from .._runs.runs import Plan, Run, check_run_count, derive_seed
from ..stages import Function, Naming, Stage, Subcluster
from ..stages._pipeline import Pipeline
from ._docs import with_shared_docs
from ._options import Options, validate_name
from ._perturb import run_tool
from ._planning import PlanningContext
from ._statement import PipelineChoice

_MAX_LISTED_VALUES = 3


@accept_accessors
@with_shared_docs
def vary(
    adata: AnnData,
    changes: Mapping[str, Any],
    reference: SlotKey | None = None,
    *,
    pipeline: PipelineChoice = None,
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Rerun the pipeline on all cells with one stage changed, and score each run.

    Each key of ``changes`` is a perturbation of that name, with a run for each of its values. Here
    ``name`` is a prefix of each perturbation's name.

    Parameters
    ----------
    adata
        The clustered cells.
    changes
        Lists of values. A key is ``"stage.parameter"``, or the name of a stage, whose values are
        stages, or ``None`` to omit it. :func:`scstab.get.pipeline` prints the names.
    reference
        The ``.obs`` column to score. It may be left out when there is exactly one clustering.
    {pipeline}
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> changes = {"pca.n_comps": [3, 5], "scale": [scstab.stages.Scale(max_value=10)]}
    >>> scstab.tl.vary(adata, changes, progress=False)
    >>> scstab.get.summary(adata)["changed"].tolist()
    ['n_comps of PCA, from 10 to 3 and 5', 'scaling, from omitted to Scale(max_value=10.0)']
    """
    options = Options(
        name, engine, key_added, store, random_state, n_jobs, progress, copy, pipeline
    )
    values_by_key = validate_changes(changes)
    check_run_count(sum(map(len, values_by_key.values())))

    def create_plans(context: PlanningContext) -> list[Plan]:
        if context.engine in ("auto", "exact"):  # a replay knows only the options of sc.tl.leiden
            context.engine = "fast"
        return [_plan_change(context, key, values) for key, values in values_by_key.items()]

    return run_tool(adata, reference, create_plans, options, prefix=True)


def validate_changes(changes: Any) -> dict[str, list[Any]]:
    if not isinstance(changes, Mapping) or not changes:
        raise ValueError(
            f"changes must map stages or their parameters to lists of values, not {changes!r:.60}. "
            "For example: {'harmony.theta': [1, 8], 'regress_out': [None]}."
        )
    values_by_key = {}
    for key, values in changes.items():
        validate_name(validate_string("A key of changes", key))
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        values_by_key[key] = list(values) if is_list else []
        if not values_by_key[key]:
            raise ValueError(
                f"changes[{key!r}] must be a list with a value for each run, not {values!r:.60}. "
                "For one run, pass a list of one value."
            )
    return values_by_key


def _plan_change(context: PlanningContext, key: str, values: list[Any]) -> Plan:
    stage_name, _, parameter = key.partition(".")
    baseline = context.get_stored_pipeline(rebuild=stage_name == "neighbors")
    if stage_name not in baseline:
        baseline = context.get_pipeline("inferred")
        _check_rerun(context, baseline, stage_name, adds_stage=not parameter and None not in values)
    _check_effective(_find_stage(baseline, stage_name), key, values)
    seed = derive_seed(context.random_state)
    start, runs = baseline.reseed(seed), []
    if baseline.preprocessing and baseline.recipe.n_pcs == _get_width(context):
        # The reference clusters every column, however many the changed stages give.
        start = start.set_parameters("neighbors", n_pcs=None)
    for value in values:
        if parameter:
            varied = start.set_parameters(stage_name, **{parameter: value})
        else:
            varied = _replace_stage(start, stage_name, value)
        for column in varied.list_columns():
            if column not in context.adata.obs.columns:
                read_labels(context.adata, column, key)
        text = _format_value(varied, stage_name, parameter)
        rebuild = stage_name == "neighbors" or bool(varied.preprocessing)
        runs.append(Run(f"{slugify(key)}_{slugify(text)}", key, text, varied, rebuild, seed=seed))
    title = (baseline.get(stage_name) or runs[0].pipeline[stage_name]).title
    subject = f"{parameter} of {title}" if parameter else title
    original = _format_value(baseline, stage_name, parameter)
    changed = f"{subject}, from {original} to {join_words(run.value for run in runs)}"
    held_fixed = "the cells and the settings of every other stage"
    return Plan(PerturbationKind.VARY, key, changed, held_fixed, runs, baseline)


def _find_stage(pipeline: Pipeline, name: str) -> Stage | None:
    """Return the stage that has the parameters of ``name``, which a function may replace."""
    stage = pipeline.get(name)
    return (stage.replaced or stage) if isinstance(stage, Function) else stage


def _check_effective(stage: Stage | None, key: str, values: list[Any]) -> None:
    """Raise for a change that no run would make, and that would therefore count as recovered."""
    parameter = key.partition(".")[2]
    if isinstance(stage, Subcluster | Naming):
        raise ValueError(
            f"{key!r} defines the scored labels, so it cannot be varied. A change to an earlier "
            "stage reaches every step."
        )
    if stage is None or parameter not in stage.parameters:
        return
    effective = stage.list_effective_parameters()
    if parameter not in effective or (parameter == "algorithm" and "custom" in values):
        raise ValueError(
            f"No run would depend on this {key!r}, so it cannot be varied. Choose from "
            f"{quote_names(effective, 30)}."
        )


def _check_rerun(
    context: PlanningContext, pipeline: Pipeline, stage_name: str, *, adds_stage: bool
) -> None:
    """Raise unless the pipeline has the stage, or computes the coordinates that it would change."""
    if stage_name in pipeline or (adds_stage and pipeline.preprocessing):
        return
    reason = context.used_preprocessing.fixed_reason
    raise ValueError(
        f"The pipeline has no stage {stage_name!r}. It has {quote_names(pipeline, 30)}"
        + (f", and the rest is fixed because {reason}" if reason else "")
        + ". Correct scstab.get.pipeline(adata), and pass it as pipeline=."
    )


def _get_width(context: PlanningContext) -> int:
    return get_representation(context.adata, str(context.reference.recipe.use_rep)).shape[1]


def _replace_stage(pipeline: Pipeline, name: str, stage: Stage | None) -> Pipeline:
    if name not in ("neighbors", "cluster"):
        return pipeline.replace(**{name: stage})
    own = pipeline[name]
    if isinstance(stage, Function):
        return pipeline.replace(**{name: replace(stage, replaced=own)})
    if type(stage) is not type(own):
        raise ValueError(f"{name!r} must be a {type(own).__name__} or a Function, not {stage!r}.")
    assert stage is not None
    # A new stage does not know where the coordinates and the graph are stored.
    unset = {key: own.parameters[key] for key, value in stage.parameters.items() if value is None}
    return pipeline.replace(**{name: stage.replace(**unset)})


def _format_value(pipeline: Pipeline, stage_name: str, parameter: str) -> str:
    if (stage := _find_stage(pipeline, stage_name)) is None:
        return "omitted"
    if not parameter:
        return pipeline[stage_name].format_code()
    match stage.parameters[parameter]:
        case tuple(items) if 0 < len(items) <= _MAX_LISTED_VALUES:
            return " + ".join(map(str, items))
        case tuple(items):
            return format_count(len(items), "value")
        case float(number):
            return f"{number:.4g}"
        case value:
            return str(value)
