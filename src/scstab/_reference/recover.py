"""Resolve the recipe of a tool call's reference: load a saved one, or recover it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.labels import Labels
from .._core.messages import emit_warning
from .._core.recipe import NEIGHBOR_PARAMETERS, Parameter
from .._core.states import Reproduction, Source
from .._execute.dataset import Dataset
from .._execute.engines import EngineChoice
from .._runs.reference import Reference
from . import messages
from .candidates import list_candidates
from .context import (
    InferenceContext,
    StatedRecipe,
    complete_neighbor_parameters,
    get_default_neighbor_parameters,
)
from .inputs import ClusteringInputs
from .records import (
    Record,
    guess_records,
    list_default_columns,
    list_identical_columns,
    read_records,
)
from .selection import Selection, can_replay, select_candidate
from .thresholds import THRESHOLDS


class ResolvedRecipe(NamedTuple):
    reference: Reference
    dataset: Dataset
    reruns: Mapping[int, np.ndarray]
    """The kernels' partitions for the unchanged recipe on the reference's graph, by seed."""


def find_default_reference(inputs: ClusteringInputs) -> str:
    """Return the only clustering. Identical columns count as one unless their records conflict."""
    columns = list_default_columns(inputs)
    records = {column: read_records(inputs, column) for column in columns}
    settings = {
        (record.parameters["algorithm"].value, record.parameters["resolution"].value)
        for column in columns
        for record in records[column]
    }
    if len(settings) < 2 or columns[0] in inputs.stated_references:
        return columns[0]
    labels = inputs.read_labels(columns[0])
    assert labels is not None
    confirmed, _ = _evaluate_records(
        InferenceContext(inputs, columns[0], labels, None), records, "fast"
    )
    references = {column: resolved.reference for column, resolved in confirmed.items()}
    messages.reject_ambiguous_records(None, references)
    return next(iter(confirmed), columns[0])


def resolve_recipe(
    inputs: ClusteringInputs,
    name: str,
    labels: Labels,
    saved: Reference | None,
    engine: EngineChoice,
) -> ResolvedRecipe:
    """Return ``saved``, an earlier result that is not stale, or else recover the recipe."""
    if callable(engine):
        return load_saved_recipe(inputs, saved or _find_function_recipe(inputs, name, labels))
    statement = None
    if saved is not None:
        if saved.recipe.algorithm == "custom":
            raise ValueError(
                f"{name!r} was set as the output of a function. Pass it again as engine=."
            )
        resolved = load_saved_recipe(inputs, saved)
        if saved.replay_tried or not can_replay(
            saved.labels, saved.recipe, resolved.dataset, engine
        ):
            return resolved
        if saved.is_stated:
            stated = {
                key: value
                for key, value in saved.parameters.items()
                if value.source == Source.STATED
            }
            labels, statement = saved.labels, StatedRecipe(stated, restrict_to=saved.restrict_to)
    return recover_recipe(InferenceContext(inputs, name, labels, statement), engine)


def load_saved_recipe(inputs: ClusteringInputs, reference: Reference) -> ResolvedRecipe:
    dataset = inputs.make_dataset(reference.recipe, reference.clustered_mask)
    return ResolvedRecipe(reference, dataset, {})


def recover_recipe(context: InferenceContext, engine: EngineChoice) -> ResolvedRecipe:
    """Return a confirmed recipe, warn about a fitted one, or raise if none fits."""
    inputs, name = context.inputs, context.name
    messages.reject_subclusters(context)
    confirmed, selections = _evaluate_records(context, {name: read_records(inputs, name)}, engine)
    # Only clusters that every rerun reproduces can be identical under two different records.
    if confirmed and confirmed[name].reference.ari >= THRESHOLDS.same_partition_ari:
        return confirmed[name]
    confirmed |= _load_equivalent_recipes(context)
    columns = list_identical_columns(inputs, name, context.labels)
    records = {
        column: read_records(inputs, column) for column in columns if column not in confirmed
    }
    other_confirmed, other_selections = _evaluate_records(context, records, engine)
    if confirmed := confirmed | other_confirmed:
        return _select_confirmed(context, confirmed)
    if not (selections := selections + other_selections):
        if not all(map(str.isdecimal, context.labels.names)):
            messages.reject_annotation(context)  # Named labels are rejected without a search.
        _, selections = _evaluate_records(context, {name: guess_records(inputs, name)}, engine)
    selection = min(
        selections, key=lambda selection: selection.reproduced == Reproduction.NO, default=None
    )
    if selection is None or (selection.reproduced == Reproduction.NO and context.requires_fit):
        messages.reject_annotation(context)
        if selection is None:
            raise messages.make_missing_data_error(context)
        raise messages.make_not_reproduced_error(context, selection.candidate)
    if warning := messages.format_selection_warning(context, selection):
        emit_warning(warning)
    return _build_resolved_recipe(context, selection, engine)


def _evaluate_records(
    context: InferenceContext, records_by_column: Mapping[str, list[Record]], engine: EngineChoice
) -> tuple[dict[str, ResolvedRecipe], list[Selection]]:
    """Return the recipes that need no warning, by column, and the selection of every column."""
    confirmed, selections = {}, []
    for column, records in records_by_column.items():
        candidates = list_candidates(context, records)
        if records and (selection := select_candidate(context, candidates, records[0], engine)):
            selections.append(selection)
            if not messages.format_selection_warning(context, selection):
                confirmed[column] = _build_resolved_recipe(context, selection, engine)
    return confirmed, selections


def _load_equivalent_recipes(context: InferenceContext) -> dict[str, ResolvedRecipe]:
    """Return the usable recipes that are saved for the same partition under other names."""
    recipes = {}
    for saved in context.inputs.load_equivalent_references(context.name, context.labels):
        agrees = all(saved.recipe[name] == value for name, (value, _) in context.stated.items())
        if agrees and saved.reproduced != Reproduction.NO and saved.recipe.algorithm != "custom":
            parameters = saved.parameters | context.stated
            reference = replace(
                saved, name=context.name, parameters=parameters, is_stated=context.is_stated
            )
            recipes[saved.name] = load_saved_recipe(context.inputs, reference)
    return recipes


def _select_confirmed(
    context: InferenceContext, confirmed: Mapping[str, ResolvedRecipe]
) -> ResolvedRecipe:
    references = {column: resolved.reference for column, resolved in confirmed.items()}
    exact = {
        column: reference
        for column, reference in references.items()
        if reference.reproduced == Reproduction.EXACTLY
    }
    messages.reject_ambiguous_records(context, exact or references)
    return confirmed[next(iter(exact or references))]


def _build_resolved_recipe(
    context: InferenceContext, selection: Selection, engine: EngineChoice
) -> ResolvedRecipe:
    candidate, is_exact = selection.candidate, selection.reproduced == Reproduction.EXACTLY
    dataset = candidate.labelled_graph.dataset.with_recipe(candidate.recipe)
    is_fitted = any(source == Source.FITTED for _, source in candidate.parameters.values())
    reference = Reference(
        context.name,
        context.labels,
        candidate.parameters,
        selection.reproduced,
        1.0 if is_exact else candidate.statistics.tables[0].ari(),
        fixed_graph_reason=candidate.graph.fixed_reason,
        is_induced_subgraph=candidate.graph.lost_share > 0,
        restrict_to=context.restrict_to,
        labelled_only=not dataset.clustered_mask.all(),
        is_stated=context.is_stated,
        replay_tried=is_exact
        or is_fitted
        or can_replay(context.labels, candidate.recipe, dataset, engine),
    )
    return ResolvedRecipe(reference, dataset, {} if is_exact else candidate.statistics.reruns)


def _find_function_recipe(inputs: ClusteringInputs, name: str, labels: Labels) -> Reference:
    """Return the recipe to pass to an ``engine`` function, which its seed control checks."""
    if name in inputs.clustering_records:
        with suppress(ValueError):
            context = InferenceContext(inputs, name, labels, None)
            confirmed, _ = _evaluate_records(context, {name: read_records(inputs, name)}, "auto")
            if confirmed:
                return confirmed[name].reference
    return build_custom_reference(inputs, name, labels, None)


def build_custom_reference(
    inputs: ClusteringInputs, name: str, labels: Labels, statement: StatedRecipe | None
) -> Reference:
    """Return the unchecked reference of labels that an ``engine`` function made."""
    stated, _, restrict_to = statement or StatedRecipe({})
    parameters = {"random_state": Parameter(0, Source.ASSUMED)}
    if name in inputs.clustering_records:
        parameters = read_records(inputs, name)[0].parameters
    if stated.keys() & set(NEIGHBOR_PARAMETERS):
        parameters = parameters | complete_neighbor_parameters(inputs, stated)
    else:
        parameters = parameters | get_default_neighbor_parameters(inputs)
    return Reference(
        name,
        labels,
        parameters | stated | {"algorithm": Parameter("custom", Source.STATED)},
        Reproduction.NO,
        restrict_to=restrict_to,
        labelled_only=restrict_to is not None,
        is_stated=statement is not None,
    )
