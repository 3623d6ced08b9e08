"""Check the pipeline that a user states against the object."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from anndata import AnnData

from .._core.errors import NextCallError, ToolCall
from .._core.messages import join_words
from .._core.recipe import Parameter, Recipe
from .._core.states import Source
from .._execute.engines import EngineChoice
from .._input.columns import read_labels
from .._reference.context import InferenceContext, StatedRecipe, validate_stated_parameters
from .._reference.inputs import ClusteringInputs
from .._reference.recover import (
    ResolvedRecipe,
    build_custom_reference,
    load_saved_recipe,
    recover_recipe,
)
from .._runs.reference import Preprocessing, Reference, format_subcluster_name
from .._runs.runs import list_functions
from ..stages import Cluster, Function, Naming, Neighbors, Stage, Subcluster
from ..stages._pipeline import Pipeline
from ._preprocessing import check_available, check_stated_preprocessing
from ._steps import resolve_published_reference

type PipelineChoice = Pipeline | Literal["standard"] | None

_LIBRARY_PARAMETERS = (
    *("neighbors_random_state", "self_loops", "approximate_graph"),
    *("directed", "edges_twice", "seeding"),
)
"""These describe how a library ran, which users do not know, so their default states nothing."""
_STATEABLE_PARAMETERS = (
    *("use_rep", "n_pcs", "n_neighbors", "metric", "obsp"),
    *("resolution", "algorithm", "flavor", "n_iterations", "use_weights", "random_state"),
)
_CONFIRMED_SOURCES = (Source.RECORDED, Source.INFERRED)


def validate_pipeline(pipeline: object) -> None:
    is_standard = isinstance(pipeline, str) and pipeline == "standard"
    if not (pipeline is None or is_standard or isinstance(pipeline, Pipeline)):
        raise TypeError(
            f"pipeline must be a scstab.Pipeline or 'standard', not {pipeline!r:.60}. Start from "
            "scstab.get.pipeline(adata)."
        )


def select_engine_function(pipeline: PipelineChoice, engine: EngineChoice) -> EngineChoice:
    """Return the last function of the pipeline's clustering, if it has one, or else ``engine``."""
    functions = list_functions(pipeline.clustering) if isinstance(pipeline, Pipeline) else []
    return functions[-1].function if functions else engine


def resolve_stated_pipeline(
    adata: AnnData, name: str, pipeline: Pipeline, engine: EngineChoice, inputs: ClusteringInputs
) -> ResolvedRecipe:
    """Return the reference ``name`` with ``pipeline``, or raise at the first stage that differs."""
    check_available(pipeline)
    for key, stage in pipeline.clustering.items():
        if not isinstance(stage, Neighbors | Cluster | Function | Subcluster | Naming):
            raise ValueError(f"The stage {key!r} follows the graph. Move it before 'neighbors'.")
    try:
        resolved = resolve_published_reference(adata, name, engine, inputs)
    except NextCallError:
        if not (stated := _list_stated_values(pipeline.values())):
            raise
        resolved = _recover_with(adata, name, stated, engine, inputs)
    if resolved.reference.is_standard and "naming" not in pipeline:
        resolved = _recover_with(adata, name, {}, engine, inputs)
    differences, contradiction = _compare_clustering(pipeline, resolved.reference)
    if differences and not contradiction:
        if resolved.reference.is_standard:
            raise NextCallError(
                f"{name!r} is scored against the standard pipeline. To change its clustering:",
                ToolCall("set_reference", name, {"pipeline": "standard", **differences}),
            )
        if resolved.reference.steps:
            raise ValueError(
                f"{name!r} has steps, and each has its own clustering. State "
                f"{join_words(differences)} with "
                f"scstab.tl.set_reference(adata, {resolved.reference.root.name!r}, ...)."
            )
        known = resolved.reference.parameters.items()
        stated = {key: value for key, (value, source) in known if source == Source.STATED}
        resolved = _recover_with(adata, name, stated | differences, engine, inputs)
    reference = resolved.reference
    preprocessing = check_stated_preprocessing(
        adata, reference, resolved.dataset, pipeline.preprocessing
    )
    if contradiction:
        raise ValueError(contradiction)
    custom = Pipeline()
    if list_functions(pipeline.clustering):
        custom = pipeline.select(
            key for key in pipeline.clustering if not isinstance(pipeline[key], Subcluster | Naming)
        )
    reference = replace(reference, preprocessing=preprocessing, custom_clustering=custom)
    return resolved._replace(reference=_state_steps(reference, pipeline))


def _list_stated_values(stages: Iterable[Stage | None]) -> dict[str, Any]:
    """Return the flat parameters that ``stages`` set."""
    defaults = Recipe()
    return {
        name: value
        for stage in stages
        if isinstance(stage, Neighbors | Cluster)
        for name, (value, _) in stage.list_recipe_rows().items()
        if name not in _LIBRARY_PARAMETERS or value != defaults[name]
    }


def _compare_clustering(pipeline: Pipeline, reference: Reference) -> tuple[dict[str, Any], str]:
    """Return the stated values that differ from the reference's, and the first contradiction."""
    differences = {}
    for key in ("neighbors", "cluster"):
        for name, value in _list_stated_values([pipeline.get(key)]).items():
            if value == reference.recipe[name]:
                continue
            source = reference.parameters.get(name, Parameter(None, Source.ASSUMED)).source
            if source in _CONFIRMED_SOURCES or name not in _STATEABLE_PARAMETERS:
                return {}, (
                    f"The stage {key!r} contradicts the stored values: it has {name}={value!r}, "
                    f"but {reference.root.name!r} has {reference.recipe[name]!r} ({source}). To "
                    "see what another value changes, use scstab.tl.vary."
                )
            differences[name] = value
    return differences, ""


def _recover_with(
    adata: AnnData,
    name: str,
    values: dict[str, Any],
    engine: EngineChoice,
    inputs: ClusteringInputs,
) -> ResolvedRecipe:
    stated = {key: value for key, value in values.items() if key in _STATEABLE_PARAMETERS}
    statement = StatedRecipe(validate_stated_parameters(**stated))
    labels = read_labels(adata, name, "reference")
    if callable(engine):
        return load_saved_recipe(inputs, build_custom_reference(inputs, name, labels, statement))
    return recover_recipe(InferenceContext(inputs, name, labels, statement), engine)


def _state_steps(reference: Reference, pipeline: Pipeline) -> Reference:
    """Return ``reference`` with the preprocessing that is stated for each second object."""
    steps, expected = list(reference.steps), reference.pipeline
    indices = {format_subcluster_name(index): index for index in range(1, len(steps))}
    omitted = [key for key in indices if key not in pipeline and "naming" in pipeline]
    for key in [*omitted, *pipeline]:
        if not isinstance(stage := pipeline.get(key), Subcluster | Naming | None):
            continue
        found = expected.get(key)
        if isinstance(stage, Subcluster) and isinstance(found, Subcluster) and found.separate:
            step, stages = steps[indices[key]], stage.pipeline.preprocessing
            preprocessing = Preprocessing(stages, is_stated=bool(stages))
            steps[indices[key]] = step._replace(
                reference=replace(step.reference, preprocessing=preprocessing)
            )
            found = replace(found, pipeline=stages | found.pipeline.clustering)
        if stage != found:
            raise ValueError(
                f"The stage {key!r} contradicts the stored values: the steps of {reference.name!r} "
                f"have {found!r} there. State other steps with scstab.tl.set_reference(adata, "
                f"{reference.name!r}, steps=[...])."
            )
    return replace(reference, steps=tuple(steps))
