"""Resolve published labels to the clusterings behind them, each with a checked recipe."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from anndata import AnnData

from .._core.errors import NextCallError
from .._core.labels import LabelOrigin, Labels
from .._core.messages import ignore_duplicate_names
from .._core.recipe import Recipe
from .._core.states import Source
from .._execute.dataset import Dataset
from .._execute.engines import EngineChoice
from .._execute.subclusters import Subclusterer
from .._inference.preprocessing import check_preprocessing, infer_preprocessing
from .._input.columns import read_labels
from .._input.dataset import load_pipeline_cells
from .._input.preprocessing import read_stored_data
from .._input.representations import get_representation, list_representations, read_coordinates
from .._input.steps import (
    align_second_object,
    read_subset_labels,
    record_second_object,
    restore_second_object,
)
from .._io.fingerprints import digest_preprocessing_inputs
from .._io.references import load_current_reference, load_stated_steps
from .._io.slots import read_codes
from .._reference.context import InferenceContext, StatedRecipe
from .._reference.inputs import ClusteringInputs
from .._reference.messages import warn_about_origin
from .._reference.recover import ResolvedRecipe, load_saved_recipe, recover_recipe, resolve_recipe
from .._reference.steps import (
    StepLabels,
    are_explained,
    build_named_reference,
    check_steps,
    combine_steps,
    count_subclustering_calls,
    infer_steps,
    list_alternative_sources,
    restrict_to_subclusters,
)
from .._runs.reference import Preprocessing, Reference, Step, format_subcluster_name, make_step
from ..metrics._contingency import ContingencyTable
from ..stages import Input
from ..stages._pipeline import Pipeline
from ._preprocessing import add_fingerprint
from ._recipe import reject_steps, resolve_reference

type StepSource = str | tuple[AnnData, str] | Step
"""A column, a column of a second object, or what was saved of such an object."""


def resolve_published_reference(
    adata: AnnData, name: str, engine: EngineChoice, inputs: ClusteringInputs
) -> ResolvedRecipe:
    """Return the checked reference, through its saved or inferred steps if it has any."""
    labels = read_labels(adata, name, "reference")
    saved = load_current_reference(adata, name, labels)
    if saved and saved.steps and not any(_is_restated(adata, step) for step in saved.steps):
        return load_saved_recipe(inputs, saved)
    if saved is None or saved.steps:
        # A function's own labels may be as near another clustering as edited ones are.
        is_exact = callable(engine)
        sources, is_stated = find_step_sources(adata, name, labels, inputs, is_exact=is_exact)
        if sources:
            return resolve_steps(
                adata, name, sources, engine, inputs, is_stated=is_stated, is_inferred=not is_stated
            )
    reject_steps(name, saved)
    resolved = resolve_recipe(inputs, name, labels, saved, engine, allows_steps=True)
    if saved and saved.recipe.use_rep == resolved.reference.recipe.use_rep:  # after a new replay
        resolved = resolved._replace(
            reference=replace(resolved.reference, preprocessing=saved.preprocessing)
        )
    return resolved


def _load_stated_recipe(adata: AnnData, column: str) -> Reference | None:
    """Return the recipe that ``set_reference`` saved for ``column`` as one clustering."""
    if column not in adata.obs.columns:
        return None
    saved = load_current_reference(adata, column, read_labels(adata, column, "steps"))
    return saved if saved and saved.is_stated and not saved.steps else None


def _is_restated(adata: AnnData, step: Step) -> bool:
    stated = None if step.is_separate else _load_stated_recipe(adata, step.reference.name)
    if stated is None:
        return False
    preprocessing, known = stated.preprocessing, step.reference.preprocessing
    batch = preprocessing.stages.list_recipe_rows().get("batch")
    states_stages = preprocessing.is_stated or (batch is not None and batch.source == Source.STATED)
    return (states_stages and preprocessing != known) or any(
        parameter.source == Source.STATED and parameter != step.reference.parameters.get(name)
        for name, parameter in stated.parameters.items()
    )


def find_step_sources(
    adata: AnnData, name: str, labels: Labels, inputs: ClusteringInputs, *, is_exact: bool = False
) -> tuple[list[StepSource], bool]:
    """Return the stated steps of ``name``, or else inferred ones, and whether they are stated."""
    if sources := _list_stated_sources(adata, name, labels):
        return sources, True
    return [step.name for step in infer_steps(inputs, name, labels, is_exact=is_exact)], False


def _list_stated_sources(adata: AnnData, name: str, labels: Labels) -> list[StepSource]:
    """Return the steps that were stated for ``name`` and still apply, after any edit.

    Steps with a second object cannot be inferred again, so those are never dropped silently.
    """
    steps = load_stated_steps(adata, name, labels)
    sources: list[StepSource] = [
        step if step.is_separate else step.reference.name for step in steps
    ]
    if any(step.is_separate for step in steps):
        first = steps[0].reference
        codes, saved_codes = read_codes(adata, first.name), first.labels.codes
        is_aligned = codes is not None and len(codes) == len(saved_codes)
        if not (is_aligned and ContingencyTable(saved_codes, np.asarray(codes)).is_identical):
            raise ValueError(
                f"The steps of {name!r} were stated for other cells, or another {first.name!r}. "
                f"State them again: scstab.tl.set_reference(adata, {name!r}, steps=[...])."
            )
        return sources
    has_columns = bool(steps) and all(source in adata.obs.columns for source in sources)
    is_valid = has_columns and are_explained(labels, _read_step_labels(adata, sources))
    return sources if is_valid else []


def validate_steps(steps: Any) -> list[StepSource]:
    def is_step(source: object) -> bool:
        match source:
            case str() | (AnnData(), str()):
                return True
        return False

    match [steps] if isinstance(steps, str) else steps:
        case [str(first), *others] if all(map(is_step, others)):
            return [first, *others]
    raise ValueError(
        "steps must be a list of clusterings, parent first. The first is a column of .obs, and "
        "each other a column or (subset_adata, column), as in ['leiden', (t_cells, 'leiden')]."
    )


def resolve_steps(
    adata: AnnData,
    name: str,
    sources: Sequence[StepSource],
    engine: EngineChoice,
    inputs: ClusteringInputs,
    *,
    is_stated: bool = False,
    is_inferred: bool = False,
) -> ResolvedRecipe:
    """Check that ``sources`` explain the labels ``name``, and recover the recipe of each.

    ``is_stated`` says that the user called ``set_reference``, even if the steps ``is_inferred``.
    """
    labels, step_labels = read_labels(adata, name, "reference"), _read_step_labels(adata, sources)
    check_steps(name, labels, step_labels)
    first = step_labels[0]
    saved = load_current_reference(adata, first.name, first.labels)
    if saved and saved.origin.clustering == "stored":
        reject_steps(first.name, saved)
    saved = None if saved and saved.is_standard else saved
    root = resolve_recipe(inputs, first.name, first.labels, saved, engine, allows_steps=True)
    steps = list(root.reference.steps) or [make_step(root.reference)]
    for index, source in enumerate(sources[1:], 1):
        title = _format_step(index, step_labels[index].name)
        try:
            if isinstance(source, Step):
                steps.append(source)
            elif isinstance(source, str):
                steps.append(_resolve_restricted_step(adata, step_labels[index], inputs))
            else:
                steps.append(_resolve_separate_step(adata, source[0], step_labels[index], inputs))
        except ValueError as error:
            location = "" if isinstance(source, str) else " in its own object"
            raise ValueError(f"{title} cannot be rerun{location}. {error}") from error
    alternatives = (
        list_alternative_sources(inputs, name, labels, step_labels) if is_inferred else []
    )
    origin = LabelOrigin(root.reference.origin.clustering, tuple(alternatives))
    reference = build_named_reference(name, labels, steps, origin, is_stated=is_stated)
    warn_about_origin(reference)
    return root._replace(reference=reference)


def _format_step(index: int, column: str) -> str:
    return f"Step {index + 1}, {column!r},"


def _read_step_labels(adata: AnnData, sources: Sequence[StepSource]) -> list[StepLabels]:
    steps: list[StepLabels] = []
    for index, source in enumerate(sources):
        if isinstance(source, Step):
            column, labels = source.reference.name, source.reference.labels
        elif isinstance(source, str):
            column, labels = source, read_labels(adata, source, "steps")
            if steps:
                labels = restrict_to_subclusters(labels, combine_steps(steps))
        else:
            subset, column = source
            rows = align_second_object(adata, subset, _format_step(index, column))
            labels = read_subset_labels(subset, column, rows, adata.n_obs)
        steps.append(StepLabels(column, labels))
    return steps


def _resolve_restricted_step(adata: AnnData, step: StepLabels, inputs: ClusteringInputs) -> Step:
    if count_subclustering_calls(step.labels) > 1:
        raise ValueError(
            "It has the subclusters of several calls, and scanpy keeps only the last one's record. "
            "Write each call to a column of its own."
        )
    saved = _load_stated_recipe(adata, step.name)
    if saved and np.array_equal(saved.labels.codes, step.labels.codes):
        return make_step(replace(saved, restrict_to=None))
    statement = StatedRecipe({}, restrict_to=(step.name, step.labels.order))
    context = InferenceContext(inputs, step.name, step.labels, statement, requires_fit=True)
    try:
        reference = recover_recipe(context, "auto").reference
    except NextCallError as error:
        raise ValueError(
            "Its clusters do not come from a graph of this object. If they were made in an object "
            f"of their own, pass that: steps=[..., (subset_adata, {step.name!r})]."
        ) from error
    return make_step(replace(reference, restrict_to=None))


def _resolve_separate_step(
    adata: AnnData, subset: AnnData, step: StepLabels, inputs: ClusteringInputs
) -> Step:
    saved = _load_stated_recipe(subset, step.name)
    if count_subclustering_calls(step.labels) or (saved and saved.restrict_to):
        raise ValueError(
            "restrict_to= is rerun only within adata. Subcluster those cells in a third object, or "
            "score this column in the object that has it."
        )
    reference = resolve_reference(subset, step.name, "auto", inputs.n_jobs).reference
    recipe = reference.get_rebuildable_recipe()
    if recipe.graph_batch is not None:
        read_labels(adata, recipe.graph_batch, "graph_batch")
    rows = adata.obs_names.get_indexer(subset.obs_names)
    labelled = np.flatnonzero(step.labels.codes[rows] >= 0)
    record = record_second_object(subset, labelled[np.argsort(rows[labelled])], str(recipe.use_rep))
    parameters = {name: value for name, value in reference.parameters.items() if name != "obsp"}
    reference = replace(reference, labels=step.labels, parameters=parameters, restrict_to=None)
    return make_step(reference, record)


def prepare_subclusterers(
    adata: AnnData, reference: Reference, dataset: Dataset
) -> tuple[Reference, list[Subclusterer]]:
    """Return ``reference`` with each second object's preprocessing, and what reruns each step."""
    subclusterers = [
        _prepare_subclusterer(adata, format_subcluster_name(index), step, dataset)
        for index, step in enumerate(reference.steps[1:], 1)
    ]
    steps = (*reference.steps[:1], *(subclusterer.step for subclusterer in subclusterers))
    return replace(reference, steps=steps), subclusterers


def _prepare_subclusterer(
    adata: AnnData, stage_name: str, step: Step, root_dataset: Dataset
) -> Subclusterer:
    recipe = step.reference.recipe
    dataset, use_rep = root_dataset.with_recipe(recipe), str(recipe.use_rep)
    shares_name = recipe.use_rep == root_dataset.recipe.use_rep
    if step.object_record is None:
        width = get_representation(adata, use_rep).shape[1] if recipe.use_rep else 0
        return Subclusterer(stage_name, step, dataset, width, shares_coordinates=shares_name)

    with ignore_duplicate_names():
        subset = restore_second_object(step.object_record)
    rows = np.flatnonzero(step.reference.labels.codes >= 0)
    coordinates = np.asarray(subset.obsm[use_rep])
    width, preprocessing = coordinates.shape[1], step.reference.preprocessing
    if _equals_stored_coordinates(adata, recipe, rows, coordinates):
        step = step._replace(reference=replace(step.reference, preprocessing=Preprocessing()))
        return Subclusterer(stage_name, step, dataset, width, shares_coordinates=shares_name)

    stored, n_jobs = read_stored_data(adata, subset, rows), dataset.n_jobs
    if preprocessing.fingerprint != digest_preprocessing_inputs(adata, preprocessing):
        if preprocessing.is_stated:
            inference = check_preprocessing(stored, preprocessing.stages, use_rep, n_jobs=n_jobs)
        else:
            inference = infer_preprocessing(stored, use_rep, n_jobs=n_jobs)
        stages = inference.pipeline or Pipeline(input=Input(f"obsm.{use_rep}"))
        preprocessing = preprocessing._replace(stages=stages, fixed_reason=inference.fixed_reason)
        preprocessing = add_fingerprint(adata, preprocessing)
    step = step._replace(reference=replace(step.reference, preprocessing=preprocessing))
    load_cells = partial(load_pipeline_cells, adata, stored=stored)
    dataset = replace(dataset, load_cells=load_cells, preprocessors={}, keeps_subsets=False)
    source = preprocessing.stages["input"]
    is_confined = isinstance(source, Input) and source.obsm_key is not None
    return Subclusterer(stage_name, step, dataset, width, is_confined=is_confined)


def _equals_stored_coordinates(
    adata: AnnData, recipe: Recipe, rows: np.ndarray, coordinates: np.ndarray
) -> bool:
    """Return whether a second object kept the coordinates that it inherited from ``adata``."""
    if recipe.use_rep not in list_representations(adata):
        return False
    return np.array_equal(read_coordinates(adata, str(recipe.use_rep))[rows], coordinates)
