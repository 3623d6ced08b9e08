"""Resolve ``pipeline=``: check a stated pipeline against the object, or set up the standard one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from .._core.errors import NextCallError, ToolCall
from .._core.labels import Labels
from .._core.messages import join_words
from .._core.recipe import Parameter, Recipe
from .._core.states import Reproduction, Source
from .._execute.copies import copy_adata
from .._execute.engines import EngineChoice
from .._inference.stored import iterate_inputs, load_cells
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels
from .._input.preprocessing import read_stored_data
from .._io.commit import restore_on_error, save_coordinates, save_references
from .._io.references import encode_saved_reference, load_current_reference
from .._reference.context import InferenceContext, StatedRecipe, validate_stated_parameters
from .._reference.inputs import ClusteringInputs
from .._reference.recover import (
    ResolvedRecipe,
    build_custom_reference,
    fit_standard_recipe,
    list_standard_graphs,
    load_saved_recipe,
    recover_recipe,
)
from .._runs.reference import Preprocessing, Reference, format_subcluster_name
from .._runs.runs import list_functions
from ..stages import (
    PCA,
    Cluster,
    Function,
    Naming,
    Neighbors,
    Normalize,
    Scale,
    SelectGenes,
    Stage,
    Subcluster,
    Transform,
)
from ..stages._pipeline import Pipeline
from ._labels import resolve_published_reference
from ._preprocessing import add_fingerprint, check_available, check_stated_preprocessing

type PipelineChoice = Pipeline | Literal["standard"] | None

STANDARD_COORDINATES = "X_pca_standard"
_GENE_COUNT, _COMPONENT_COUNT = 2_000, 30
_LIBRARY_PARAMETERS = (
    *("neighbors_random_state", "self_loops", "approximate_graph"),
    *("directed", "edges_twice", "seeding"),
)
"""These describe how a library ran, which users do not know, so their default states nothing."""
STATEABLE_PARAMETERS = (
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

    def recover_with(values: dict[str, Any]) -> ResolvedRecipe:
        stated = {key: value for key, value in values.items() if key in STATEABLE_PARAMETERS}
        statement = StatedRecipe(validate_stated_parameters(**stated))
        return recover_stated_recipe(
            inputs, name, read_labels(adata, name, "reference"), statement, engine
        )

    try:
        resolved = resolve_published_reference(adata, name, engine, inputs)
    except NextCallError:
        if not (stated := _list_stated_values(pipeline.values())):
            raise
        resolved = recover_with(stated)
    if resolved.reference.is_standard and "naming" not in pipeline:
        resolved = recover_with({})
    differences, contradiction = _compare_clustering(pipeline, resolved.reference)
    if differences:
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
        resolved = recover_with(stated | differences)
    reference, dataset, _ = resolved
    preprocessing = check_stated_preprocessing(adata, reference, dataset, pipeline.preprocessing)
    if contradiction:  # raised only now, since an earlier stage may differ too
        raise ValueError(contradiction)
    own = (key for key in pipeline.clustering if not isinstance(pipeline[key], Subcluster | Naming))
    custom = pipeline.select(own if list_functions(pipeline.clustering) else ())
    reference = replace(reference, preprocessing=preprocessing, custom_clustering=custom)
    return resolved._replace(reference=_state_steps(reference, pipeline))


def recover_stated_recipe(
    inputs: ClusteringInputs,
    name: str,
    labels: Labels,
    statement: StatedRecipe,
    engine: EngineChoice,
) -> ResolvedRecipe:
    """Return the recipe of one clustering. That of an engine function is not yet checked."""
    if callable(engine):
        return load_saved_recipe(inputs, build_custom_reference(inputs, name, labels, statement))
    return recover_recipe(InferenceContext(inputs, name, labels, statement), engine)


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
            if source in _CONFIRMED_SOURCES or name not in STATEABLE_PARAMETERS:
                return {}, (
                    f"The stage {key!r} contradicts the stored values: it has {name}={value!r}, "
                    f"but {reference.root.name!r} has {reference.recipe[name]!r} ({source}). To "
                    "see what another value changes, use scstab.tl.vary."
                )
            differences[name] = value
    return differences, ""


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
            index, stages = indices[key], stage.pipeline.preprocessing
            steps[index] = steps[index].replace_preprocessing(
                Preprocessing(stages, is_stated=bool(stages))
            )
            found = replace(found, pipeline=stages | found.pipeline.clustering)
        if stage != found:
            raise ValueError(
                f"The stage {key!r} contradicts the stored values: the steps of {reference.name!r} "
                f"have {found!r} there. State other steps with scstab.tl.set_reference(adata, "
                f"{reference.name!r}, steps=[...])."
            )
    return replace(reference, steps=tuple(steps))


@contextmanager
def use_standard_pipeline(
    adata: AnnData, name: str, statement: StatedRecipe | None, n_jobs: int | None, copy: bool
) -> Iterator[AnnData]:
    """Yield ``adata``, or its copy, with the standard pipeline saved as that of ``name``.

    Without a ``statement``, one that is already saved is kept. An error undoes every change.
    """
    labels = read_labels(adata, name, "reference")
    saved = load_current_reference(adata, name, labels) if statement is None else None
    if saved and not saved.is_standard and saved.reproduced != Reproduction.NO:
        raise NextCallError(
            f"{name!r} has a saved pipeline of its own, and later calls would use the standard "
            "one in its place. To replace it:",
            ToolCall("set_reference", name, {"pipeline": "standard"}),
        )

    def create_context() -> InferenceContext:
        return InferenceContext(read_clustering_inputs(adata, n_jobs), name, labels, statement)

    adata = copy_adata(adata, None) if copy else adata
    with restore_on_error(adata):
        if not (saved and saved.is_standard):
            context, preprocessing = create_context(), Preprocessing()
            graphs = list_standard_graphs(context)
            if all(graph["use_rep"].value == STANDARD_COORDINATES for graph in graphs):
                preprocessing = _save_standard_coordinates(adata, name)
                context = create_context()
            reference = replace(fit_standard_recipe(context).reference, preprocessing=preprocessing)
            save_references(adata, {name: encode_saved_reference(adata, reference)}, copy=False)
        yield adata


def _save_standard_coordinates(adata: AnnData, name: str) -> Preprocessing:
    """Apply and return the stages that the least processed matrix still needs."""
    stored = read_stored_data(adata)
    if (source := next(iterate_inputs(stored), None)) is None:
        raise ValueError(
            f"pipeline='standard' has nothing to cluster for {name!r}: the object has neither "
            "expression nor a representation. Store one in .obsm."
        )
    matrix = stored.matrices[source.slot]
    gene_count = len(matrix.var_names)
    stages: list[Stage] = []
    if source.counts or matrix.is_counts:
        stages += [Normalize(1e4), Transform()]
    if matrix.sample is not None:  # Values with a negative entry are scaled already.
        stages += [SelectGenes(_GENE_COUNT)] if gene_count > _GENE_COUNT else []
        stages.append(Scale(10))
    stages.append(PCA(min(_COMPONENT_COUNT, gene_count - 1, adata.n_obs - 1)))
    pipeline = Pipeline(input=source, **{stage.name: _mark_assumed(stage) for stage in stages})
    coordinates = pipeline.apply(load_cells(stored, pipeline)).coordinates
    save_coordinates(adata, STANDARD_COORDINATES, np.asarray(coordinates))
    return add_fingerprint(adata, Preprocessing(pipeline))


def _mark_assumed(stage: Stage) -> Stage:
    names = [name for name, value in stage.parameters.items() if value not in (None, ())]
    return replace(stage, sources=dict.fromkeys(names, Source.ASSUMED))
