"""State how a reference was made."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arguments import Seed, validate_list, validate_string
from .._execute.controls import SLOW_ENGINE_SEED_COUNT
from .._execute.engines import EngineChoice, select_engine, validate_engine
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels, restrict_labels
from .._io.commit import check_writable_adata, save_references
from .._io.references import encode_saved_reference, load_current_reference
from .._reference.context import (
    InferenceContext,
    StatedRecipe,
    validate_restriction,
    validate_stated_parameters,
)
from .._reference.functions import check_user_functions
from .._reference.inputs import ClusteringInputs
from .._reference.recover import ResolvedRecipe, recover_recipe
from .._reference.steps import infer_steps
from .._runs.reference import Reference
from .._runs.runs import list_control_seeds, make_unchanged_run
from ..stages import Function
from ..stages._clustering import build_clustering
from ..stages._harmony import encode_batches
from ._labels import StepSource, list_stated_sources, resolve_reference_name, resolve_steps
from ._preprocessing import prepare_subclusterers, resolve_preprocessing
from ._statement import (
    STATEABLE_PARAMETERS,
    PipelineChoice,
    recover_stated_recipe,
    resolve_stated_pipeline,
    select_engine_function,
    use_standard_pipeline,
    validate_pipeline,
)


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
    parameters = validate_stated_parameters(**{key: arguments[key] for key in STATEABLE_PARAMETERS})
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
        resolved = recover_stated_recipe(inputs, name, labels, statement, engine)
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
