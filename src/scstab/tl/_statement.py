"""What a user states about a reference: its parameters, steps or pipeline, or the standard one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arguments import Seed, validate_list, validate_string
from .._core.errors import NextCallError, ToolCall
from .._core.labels import Labels
from .._core.messages import join_words
from .._core.recipe import Parameter, Recipe
from .._core.states import Reproduction, Source
from .._execute.controls import SLOW_ENGINE_SEED_COUNT
from .._execute.copies import copy_adata
from .._execute.engines import EngineChoice, select_engine, validate_engine
from .._inference.stored import iterate_inputs, load_cells
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels, restrict_labels
from .._input.preprocessing import read_stored_data
from .._io.commit import check_writable_adata, restore_on_error, save_coordinates, save_references
from .._io.references import encode_saved_reference, load_current_reference
from .._reference.context import (
    InferenceContext,
    StatedRecipe,
    validate_restriction,
    validate_stated_parameters,
)
from .._reference.functions import check_user_functions
from .._reference.inputs import ClusteringInputs
from .._reference.recover import (
    ResolvedRecipe,
    build_custom_reference,
    fit_standard_recipe,
    list_standard_graphs,
    load_saved_recipe,
    recover_recipe,
)
from .._reference.steps import infer_steps
from .._runs.reference import Preprocessing, Reference, format_subcluster_name
from .._runs.runs import list_control_seeds, list_functions, make_unchanged_run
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
from ..stages._clustering import build_clustering
from ..stages._harmony import encode_batches
from ..stages._pipeline import Pipeline
from ._labels import (
    StepSource,
    list_stated_sources,
    resolve_published_reference,
    resolve_reference_name,
    resolve_steps,
)
from ._preprocessing import (
    add_fingerprint,
    check_available,
    check_stated_preprocessing,
    prepare_subclusterers,
    resolve_preprocessing,
)

type PipelineChoice = Pipeline | Literal["standard"] | None

STANDARD_COORDINATES = "X_pca_standard"
_GENE_COUNT, _COMPONENT_COUNT = 2_000, 30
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


@accept_accessors
def set_reference(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    pipeline: PipelineChoice = None,
    steps: Iterable[SlotKey | tuple[AnnData, SlotKey]] | None = None,
    resolution: float | None = None,
    algorithm: str | None = None,
    neighbors_key: str | None = None,
    obsp: SlotKey | None = None,
    use_rep: SlotKey | None = None,
    n_pcs: int | None = None,
    n_neighbors: int | None = None,
    metric: str | None = None,
    batch: SlotKey | Iterable[SlotKey] | None = None,
    restrict_to: tuple[SlotKey, Iterable[str]] | None = None,
    flavor: str | None = None,
    n_iterations: int | None = None,
    use_weights: bool | None = None,
    random_state: Seed | None = None,
    engine: EngineChoice = "auto",
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Recover and check how a clustering was made, given the parameters that you state.

    The other tools do this automatically. Call it when their error asks for it, or to correct a
    fitted parameter. Stated parameters are fixed, and the others are read from the records or
    fitted from the labels. If no recipe reproduces the labels, this warns and saves the closest,
    with which the tools then run. It is valid until the labels, graph or coordinates change.

    Parameters
    ----------
    adata
        The clustered cells.
    reference
        The ``.obs`` column. It may be left out when there is exactly one clustering.
    pipeline
        The :class:`~scstab.Pipeline` that made the labels, in place of the parameters below. It is
        refused at the first stage that contradicts the stored values. ``"standard"`` is for labels
        that no clustering explains. It takes the parameters of the graph and the clusterer, and may
        add ``obsm["X_pca_standard"]``.
    steps
        For labels that were made by naming, merging and subclustering: the clusterings behind
        them, parent first. Each is an ``.obs`` column, or ``(subset_adata, column)`` for cells
        that were subclustered in an object of their own. That object is not needed afterwards. By
        default the steps are inferred from the columns of ``adata``. To state the parameters of a
        step, call this function on its column first.
    resolution
        As in ``sc.tl.leiden``.
    algorithm
        ``"leiden"`` or ``"louvain"``. Louvain is fitted only where it is recorded or named.
    neighbors_key, obsp
        The stored graph that was clustered. By default all are tried.
    use_rep, n_pcs, n_neighbors, metric
        As in ``sc.pp.neighbors``. If no stored graph matches, scstab builds one.
    batch
        The ``.obs`` column, or columns, by which Harmony corrected the clustered coordinates. By
        default it is found from the correction.
    restrict_to
        As in ``sc.tl.leiden``: ``(column, categories)``. The other cells are not scored.
    flavor, n_iterations, use_weights, random_state
        As in ``sc.tl.leiden``. A generator stands for the seed that it was created with.
    engine
        ``"auto"`` tries an exact replay while that is cheap, ``"exact"`` always and ``"fast"``
        never. A function is checked as the clusterer.
    n_jobs
        By default every usable core.
    copy
        Return a copy, and leave ``adata`` as it is.

    Returns
    -------
    ``None``, or the copy. It writes:

    ``uns["scstab_references"][reference]``
        ``recipe``, the ``recipe_source`` of each parameter, and ``reproduced``: ``"exactly"``,
        ``"approximately"`` or ``"no"``. With ``steps``, the same for each.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.set_reference(adata, "leiden")
    >>> adata.uns["scstab_references"]["leiden"]["reproduced"]
    'exactly'
    """
    arguments = locals() | {"random_state": _get_original_seed(random_state)}
    check_writable_adata(adata, copy)
    validate_engine(engine)
    validate_pipeline(pipeline)
    if neighbors_key is not None and obsp is not None:
        raise ValueError("Pass neighbors_key= or obsp=, not both.")
    parameters = validate_stated_parameters(
        **{key: arguments[key] for key in _STATEABLE_PARAMETERS}
    )
    statement = StatedRecipe(parameters, neighbors_key, validate_restriction(restrict_to))
    batch_names = validate_list("batch", batch, validate_string)
    inputs = read_clustering_inputs(adata, n_jobs)
    name = resolve_reference_name(adata, reference, inputs)
    if isinstance(pipeline, str):
        if steps is not None or batch_names or statement.restrict_to or callable(engine):
            raise ValueError(
                "pipeline='standard' takes only parameters of the graph and the clusterer. Omit "
                "steps=, batch=, restrict_to= and an engine function."
            )
        with use_standard_pipeline(adata, name, statement, n_jobs, copy) as target:
            return target if copy else None
    if pipeline is None:
        for column in batch_names:
            labels = read_labels(adata, column, "batch")
            encode_batches(pd.Series(labels.to_categorical(), name=column))
        checked = _resolve_statement(adata, name, statement, _validate_steps(steps), engine, inputs)
    elif statement != StatedRecipe({}) or steps is not None or batch_names:
        raise ValueError("pipeline= states every stage. Omit the other parameters.")
    else:
        engine = select_engine_function(pipeline, engine)
        checked, dataset, _ = resolve_stated_pipeline(adata, name, pipeline, engine, inputs)
        checked = replace(prepare_subclusterers(adata, checked, dataset)[0], is_stated=True)
    if batch_names:
        dataset = inputs.make_dataset(checked.recipe, checked.clustered_mask)
        preprocessing = resolve_preprocessing(adata, checked, dataset, batch_names)
        checked = replace(checked, preprocessing=preprocessing)
    return save_references(adata, {name: encode_saved_reference(adata, checked)}, copy=copy)


def _validate_steps(steps: Any) -> list[StepSource]:
    def is_step(source: object) -> bool:
        match source:
            case str() | (AnnData(), str()):
                return True
        return False

    match [steps] if isinstance(steps, str) else steps:
        case None:
            return []
        case [str(first), *others] if all(map(is_step, others)):
            return [first, *others]
    raise ValueError(
        "steps must be a list of clusterings, parent first. The first is a column of .obs, and "
        "each other a column or (subset_adata, column), as in ['leiden', (t_cells, 'leiden')]."
    )


def _resolve_statement(
    adata: AnnData,
    name: str,
    statement: StatedRecipe,
    sources: Sequence[StepSource],
    engine: EngineChoice,
    inputs: ClusteringInputs,
) -> Reference:
    labels = restrict_labels(adata, read_labels(adata, name, "reference"), statement.restrict_to)
    if statement != StatedRecipe({}) or callable(engine):
        saved = load_current_reference(adata, name, labels)
        if sources or (saved and any(step.is_separate for step in saved.steps)):
            raise ValueError(
                f"{name!r} takes no recipe parameters, because it has steps, and each step has its "
                "own. State them with set_reference on the column of that step."
            )
        resolved = _recover_stated_recipe(inputs, name, labels, statement, engine)
        return _check_function(resolved, engine) if callable(engine) else resolved.reference
    resolve = partial(resolve_steps, adata, name, engine=engine, inputs=inputs, is_stated=True)
    if sources := sources or list_stated_sources(adata, name, labels):
        return resolve(sources).reference
    if sources := [step.name for step in infer_steps(inputs, name, labels)]:
        return resolve(sources, is_inferred=True).reference
    context = InferenceContext(inputs, name, labels, statement, allows_steps=True)
    return recover_recipe(context, engine).reference


def _get_original_seed(random_state: Seed | None) -> int | None:
    """Return the seed of a generator, or ``None`` if it has no seed that a replay can use."""
    if not isinstance(random_state, np.random.Generator):
        return random_state
    sequence = random_state.bit_generator.seed_seq
    if not isinstance(sequence, np.random.SeedSequence) or sequence.spawn_key:
        return None
    seed = sequence.entropy
    return seed if isinstance(seed, int) and seed < 2**32 else None


def _check_function(custom: ResolvedRecipe, function: Callable[..., Any]) -> Reference:
    reference = custom.reference
    stages = build_clustering(reference.parameters)
    stages = stages.replace(cluster=Function(function, replaced=stages["cluster"]))
    seeds = [reference.recipe.random_state, *list_control_seeds(reference.recipe.random_state)]
    runs = [
        make_unchanged_run(stages.set_parameters("cluster", random_state=seed))
        for seed in seeds[:SLOW_ENGINE_SEED_COUNT]
    ]
    _, fit = check_user_functions(reference, runs, select_engine(runs[0], function), custom.dataset)
    assert fit is not None
    return replace(reference, reproduced=fit.reproduced, ari=fit.ari)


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
        stated = {key: value for key, value in values.items() if key in _STATEABLE_PARAMETERS}
        statement = StatedRecipe(validate_stated_parameters(**stated))
        return _recover_stated_recipe(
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


def _recover_stated_recipe(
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
            if source in _CONFIRMED_SOURCES or name not in _STATEABLE_PARAMETERS:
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
