"""Resolve the recipe of a tool call's reference: load a saved one, or recover it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.labels import LabelOrigin, Labels, encode_labels
from .._core.messages import emit_warning
from .._core.recipe import NEIGHBOR_PARAMETERS, Parameter
from .._core.states import Reproduction, Source
from .._execute.dataset import Dataset
from .._execute.engines import EngineChoice
from .._runs.reference import Reference, make_step
from ..metrics._contingency import ContingencyTable
from . import messages
from .candidates import diagnose_candidate
from .context import (
    InferenceContext,
    StatedRecipe,
    complete_neighbor_parameters,
    get_default_neighbor_parameters,
)
from .inputs import ClusteringInputs
from .records import (
    list_default_columns,
    list_identical_columns,
    make_several_clusterings_error,
    read_records,
    read_settings,
)
from .selection import (
    Selection,
    can_replay,
    iterate_guesses,
    replay_recorded_partition,
    select_candidate,
)
from .steps import StepLabels, are_explained, assume_source, build_named_reference
from .thresholds import THRESHOLDS


class ResolvedRecipe(NamedTuple):
    reference: Reference
    dataset: Dataset
    reruns: Mapping[int, np.ndarray]
    """The kernels' partitions for the unchanged recipe on the reference's graph, by seed."""


def find_default_reference(inputs: ClusteringInputs) -> str:
    """Return the only clustering. Identical columns count as one unless their records conflict."""
    columns = list_default_columns(inputs)
    settings = {setting for column in columns for setting in read_settings(inputs, column)}
    if len(settings) < 2 or columns[0] in inputs.stated_references:
        return columns[0]
    labels = inputs.read_labels(columns[0])
    assert labels is not None
    confirmed, _ = _evaluate_columns(InferenceContext(inputs, columns[0], labels), columns, "fast")
    if _list_conflicting_columns(confirmed):
        raise make_several_clusterings_error(list(confirmed))
    return next(iter(confirmed), columns[0])


def resolve_recipe(
    inputs: ClusteringInputs,
    name: str,
    labels: Labels,
    saved: Reference | None,
    engine: EngineChoice,
    *,
    allows_steps: bool = False,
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
    context = InferenceContext(inputs, name, labels, statement, allows_steps=allows_steps)
    return recover_recipe(context, engine)


def load_saved_recipe(inputs: ClusteringInputs, reference: Reference) -> ResolvedRecipe:
    dataset = inputs.make_dataset(reference.recipe, reference.clustered_mask)
    return ResolvedRecipe(reference, dataset, {})


def recover_recipe(context: InferenceContext, engine: EngineChoice) -> ResolvedRecipe:
    """Return a confirmed recipe, warn about a fitted one, or raise if none fits."""
    inputs, name = context.inputs, context.name
    messages.reject_subclusters(context)
    confirmed, selections = _evaluate_columns(context, [name], engine)
    # Only clusters that every rerun reproduces can be identical under two different records.
    if confirmed and confirmed[name].reference.ari >= THRESHOLDS.same_partition_ari:
        return confirmed[name]
    confirmed |= _load_equivalent_recipes(context)
    columns = list_identical_columns(inputs, name, context.labels)
    other_confirmed, other_selections = _evaluate_columns(
        context, [column for column in columns if column not in confirmed], engine
    )
    if confirmed := confirmed | other_confirmed:
        return _select_confirmed(confirmed)
    if not (selections := selections + other_selections):
        if not context.labels.is_numbered():
            messages.reject_annotation(context)  # Named labels are rejected without a search.
        selections = list(iterate_guesses(context, engine))
    for selection in selections:
        if resolved := _reconstruct_clustering(context, selection, engine):
            return resolved
    best = min(selections, key=lambda selection: not selection.is_accepted, default=None)
    if best is None or (context.requires_fit and not best.is_accepted):
        messages.reject_annotation(context)
        raise messages.make_not_reproduced_error(context, best and best.candidate)
    if warning := messages.format_selection_warning(context, best):
        emit_warning(warning)
    return _build_resolved_recipe(context, best, engine)


def _reconstruct_clustering(
    context: InferenceContext, selection: Selection, engine: EngineChoice
) -> ResolvedRecipe | None:
    """Return the labels as names of a recorded clustering whose column they have overwritten."""
    stored, inputs, name, labels = selection.stored, context.inputs, context.name, context.labels
    if not context.allows_steps or context.restrict_to or stored is None:
        return None
    if stored.parameters["resolution"].source == Source.ASSUMED or stored.matches_modularity:
        return None
    if (codes := replay_recorded_partition(stored, engine)) is not None:
        origin, clusters = LabelOrigin("replayed"), encode_labels(codes)
        is_renamed = ContingencyTable(labels.codes, codes).is_identical
        if is_renamed or not are_explained(labels, [StepLabels(name, clusters)]):
            return None
        source = InferenceContext(inputs, name, clusters)
        source_selection = select_candidate(source, [stored.record], engine)
        assert source_selection is not None
    elif (
        not labels.is_numbered()
        and diagnose_candidate(stored) != (True, None)
        and stored.statistics.merges_rerun_clusters()
    ):
        origin, source = LabelOrigin("rerun"), context
        clusters = encode_labels(next(iter(stored.statistics.reruns.values())))
        source_selection = Selection(stored.with_assumed_graph(), Reproduction.APPROXIMATELY)
    else:
        return None
    root = _build_resolved_recipe(source, source_selection, engine)
    steps = [make_step(replace(root.reference, labels=clusters))]
    reference = build_named_reference(name, labels, steps, origin, is_stated=context.is_stated)
    messages.warn_about_origin(reference)
    return root._replace(reference=reference)


def _evaluate_columns(
    context: InferenceContext, columns: list[str], engine: EngineChoice
) -> tuple[dict[str, ResolvedRecipe], list[Selection]]:
    """Return the recipes that need no warning, by column, and the selection of every column."""
    confirmed, selections = {}, []
    for column in columns:
        if selection := select_candidate(context, read_records(context.inputs, column), engine):
            selections.append(selection)
            if not messages.format_selection_warning(context, selection):
                confirmed[column] = _build_resolved_recipe(context, selection, engine)
    return confirmed, selections


def _load_equivalent_recipes(context: InferenceContext) -> dict[str, ResolvedRecipe]:
    """Return the usable recipes that are saved for the same partition under other names."""
    recipes = {}
    for saved in context.inputs.load_equivalent_references(context.name, context.labels):
        agrees = all(saved.recipe[name] == value for name, (value, _) in context.stated.items())
        is_clustering = not saved.steps and saved.recipe.algorithm != "custom"
        if agrees and is_clustering and saved.reproduced != Reproduction.NO:
            parameters = saved.parameters | context.stated
            reference = replace(
                saved, name=context.name, parameters=parameters, is_stated=context.is_stated
            )
            recipes[saved.name] = load_saved_recipe(context.inputs, reference)
    return recipes


def _select_confirmed(confirmed: Mapping[str, ResolvedRecipe]) -> ResolvedRecipe:
    """Return the first recipe, preferring exact ones, and warn if others contradict it."""
    confirmed = {
        column: resolved
        for column, resolved in confirmed.items()
        if resolved.reference.reproduced == Reproduction.EXACTLY
    } or confirmed
    first = next(iter(confirmed.values()))
    reference = assume_source(first.reference, _list_conflicting_columns(confirmed))
    messages.warn_about_origin(reference)
    return first._replace(reference=reference)


def _list_conflicting_columns(confirmed: Mapping[str, ResolvedRecipe]) -> list[str]:
    """Return the columns whose algorithm or resolution differs from that of the first."""
    recipes = {column: resolved.reference.recipe for column, resolved in confirmed.items()}
    settings = {column: (recipe.algorithm, recipe.resolution) for column, recipe in recipes.items()}
    return [column for column in settings if settings[column] != next(iter(settings.values()))]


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
            confirmed, _ = _evaluate_columns(InferenceContext(inputs, name, labels), [name], "auto")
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
