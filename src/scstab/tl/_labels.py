"""Resolve labels to the clusterings behind them, each with a checked recipe.

``_reference`` does not read the AnnData itself. A tool passes the same ``inputs`` to each call, so
that the object is read, and its graphs are identified, only once.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from anndata import AnnData

from .._core.errors import NextCallError
from .._core.labels import LabelOrigin, Labels
from .._core.recipe import Restriction
from .._core.states import Source
from .._execute.engines import EngineChoice
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels, restrict_labels
from .._input.steps import align_second_object, read_subset_labels, record_second_object
from .._io.references import load_current_reference, load_stated_steps
from .._io.slots import read_codes
from .._reference.context import InferenceContext, StatedRecipe
from .._reference.inputs import ClusteringInputs
from .._reference.messages import warn_about_origin
from .._reference.recover import (
    ResolvedRecipe,
    find_default_reference,
    load_saved_recipe,
    recover_recipe,
    resolve_recipe,
)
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
from .._runs.reference import Reference, Step, make_step
from ..metrics._contingency import ContingencyTable

type StepSource = str | tuple[AnnData, str] | Step
"""A column, a column of a second object, or what was saved of such an object."""


def resolve_reference_name(
    adata: AnnData, reference: str | None, inputs: ClusteringInputs | None = None
) -> str:
    if reference is not None:
        return reference
    return find_default_reference(inputs or read_clustering_inputs(adata))


def resolve_reference(
    adata: AnnData,
    name: str,
    engine: EngineChoice,
    n_jobs: int | None,
    restrict_to: Restriction | None = None,
) -> ResolvedRecipe:
    """Return the checked recipe of one clustering. ``restrict_to`` is as in ``set_reference``."""
    labels, inputs = read_labels(adata, name, "reference"), read_clustering_inputs(adata, n_jobs)
    saved = load_current_reference(adata, name, labels)
    _reject_steps(saved)
    if restrict_to is not None and (saved is None or saved.restrict_to != restrict_to):
        labels = restrict_labels(adata, labels, restrict_to)
        statement = StatedRecipe({}, restrict_to=restrict_to)
        return recover_recipe(InferenceContext(inputs, name, labels, statement), engine)
    return resolve_recipe(inputs, name, labels, saved, engine)


def _reject_steps(saved: Reference | None) -> None:
    if saved is not None and saved.steps:
        raise ValueError(
            f"{saved.name!r} is not one clustering: each label stands for one or several clusters "
            f"or subclusters. Pass the column of a single step, such as {saved.root.name!r}."
        )


def resolve_published_reference(
    adata: AnnData, name: str, engine: EngineChoice, inputs: ClusteringInputs
) -> ResolvedRecipe:
    """Return the checked reference, through its saved or inferred steps if it has any."""
    labels = read_labels(adata, name, "reference")
    saved = load_current_reference(adata, name, labels)
    if saved and saved.steps and not any(_is_restated(adata, step) for step in saved.steps):
        return load_saved_recipe(inputs, saved)
    if saved is None or saved.steps:
        if sources := list_stated_sources(adata, name, labels):
            return resolve_steps(adata, name, sources, engine, inputs, is_stated=True)
        # A function's own labels may be as near another clustering as edited ones are.
        if sources := [
            step.name for step in infer_steps(inputs, name, labels, is_exact=callable(engine))
        ]:
            return resolve_steps(adata, name, sources, engine, inputs, is_inferred=True)
    _reject_steps(saved)
    reference, dataset, reruns = resolve_recipe(
        inputs, name, labels, saved, engine, allows_steps=True
    )
    if saved and saved.recipe.use_rep == reference.recipe.use_rep:  # after a new replay
        reference = replace(reference, preprocessing=saved.preprocessing)
    return ResolvedRecipe(reference, dataset, reruns)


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
    states_stages = preprocessing.is_stated or bool(preprocessing.list_stated_batches())
    return (states_stages and preprocessing != known) or any(
        parameter.source == Source.STATED and parameter != step.reference.parameters.get(name)
        for name, parameter in stated.parameters.items()
    )


def list_stated_sources(adata: AnnData, name: str, labels: Labels) -> Sequence[StepSource]:
    """Return the steps that were stated for ``name`` and still apply, after any edit.

    Steps with a second object cannot be inferred again, so those are never dropped silently.
    """
    steps = load_stated_steps(adata, name, labels)
    sources = [step if step.is_separate else step.reference.name for step in steps]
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
        _reject_steps(saved)
    saved = None if saved and saved.is_standard else saved
    root = resolve_recipe(inputs, first.name, first.labels, saved, engine, allows_steps=True)
    steps = list(root.reference.steps) or [make_step(root.reference)]
    for index, source in enumerate(sources[1:], 1):
        try:
            if isinstance(source, Step):
                steps.append(source)
            elif isinstance(source, str):
                steps.append(_resolve_restricted_step(adata, step_labels[index], inputs))
            else:
                steps.append(_resolve_separate_step(adata, source[0], step_labels[index], inputs))
        except ValueError as error:
            title = _format_step(index, step_labels[index].name)
            location = "" if isinstance(source, str) else " in its own object"
            raise ValueError(f"{title} cannot be rerun{location}. {error}") from error
    others = list_alternative_sources(inputs, name, labels, step_labels) if is_inferred else []
    origin = LabelOrigin(root.reference.origin.clustering, tuple(others))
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
