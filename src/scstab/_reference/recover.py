"""Resolve the recipe of a reference: load a saved one, recover it, or fit the standard one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.errors import NextCallError, ToolCall
from .._core.labels import LabelOrigin, Labels, encode_labels
from .._core.messages import emit_warning, quote_names
from .._core.recipe import (
    NEIGHBOR_PARAMETERS,
    Parameters,
    build_recipe,
    make_parameters,
    mark_assumed,
)
from .._core.states import Reproduction, Source
from .._execute.dataset import Dataset
from .._execute.engines import EngineChoice
from .._runs.reference import Reference, make_step
from ..metrics._contingency import ContingencyTable, map_to_majority
from . import messages
from .context import (
    InferenceContext,
    StatedRecipe,
    complete_neighbor_parameters,
    get_default_neighbor_parameters,
)
from .inputs import ClusteringInputs
from .records import SCANPY, read_records, read_settings
from .search import list_searchable_representations
from .selection import (
    Selection,
    can_replay,
    iterate_guesses,
    replay_recorded_partition,
    select_candidate,
)
from .statistics import SAME_PARTITION_ARI, LabelledGraph, RerunStatistics
from .steps import StepLabels, are_explained, assume_source, build_named_reference

_STANDARD_RESOLUTIONS, _JACCARD_TIE = (0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 8.0), 0.02
_COMPARISON_RESOLUTION = 2.0
"""The resolution at which the standard pipeline compares several representations."""


class ResolvedRecipe(NamedTuple):
    reference: Reference
    dataset: Dataset
    reruns: Mapping[int, np.ndarray]
    """The kernels' partitions for the unchanged recipe on the reference's graph, by seed."""


def find_default_reference(inputs: ClusteringInputs) -> str:
    """Return the only clustering. Identical columns count as one unless their records conflict."""
    clusterings = inputs.clusterings or inputs.read_label_columns(
        name for name in inputs.columns if "clus" in name.lower()
    )
    if not (columns := list(clusterings)):
        raise ValueError(
            "Found no clustering in .obs. Run sc.tl.leiden first, or scstab.tl.resolution_sweep to "
            "choose a resolution, or name a column as the reference. Columns of labels: "
            f"{quote_names(inputs.read_label_columns(inputs.columns))}."
        )
    if _list_identical_columns(clusterings, clusterings[columns[0]]) == columns:
        stated, recorded = inputs.stated_references, inputs.clustering_records
        columns.sort(key=lambda name: (name not in stated, name not in recorded))
        if columns[0] in stated or len(read_settings(inputs, *columns)) < 2:
            return columns[0]
        context = InferenceContext(inputs, columns[0], clusterings[columns[0]])
        confirmed, _ = _evaluate_columns(context, columns, "fast")
        if not _list_conflicting_columns(confirmed):
            return next(iter(confirmed), columns[0])
        columns = list(confirmed)
    raise NextCallError(
        f"There are several clusterings: {quote_names(columns)}. Name one as the reference, as in:",
        ToolCall("stability", columns[0]),
    )


def _list_identical_columns(columns: Mapping[str, Labels], labels: Labels) -> list[str]:
    return [name for name, other in columns.items() if np.array_equal(other.codes, labels.codes)]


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
        loaded = load_saved_recipe(inputs, saved)
        if saved.replay_tried or not can_replay(saved.labels, saved.recipe, loaded.dataset, engine):
            return loaded
        if saved.is_stated:
            stated = {
                key: row for key, row in saved.parameters.items() if row.source == Source.STATED
            }
            labels, statement = saved.labels, StatedRecipe(stated, restrict_to=saved.restrict_to)
    context = InferenceContext(inputs, name, labels, statement, allows_steps=allows_steps)
    return recover_recipe(context, engine)


def load_saved_recipe(inputs: ClusteringInputs, reference: Reference) -> ResolvedRecipe:
    dataset = inputs.make_dataset(reference.recipe, reference.clustered_mask)
    return ResolvedRecipe(reference, dataset, {})


def recover_recipe(context: InferenceContext, engine: EngineChoice) -> ResolvedRecipe:
    """Return a confirmed recipe, warn about a fitted one, or raise if none fits."""
    name = context.name
    messages.reject_subclusters(context)
    confirmed, selections = _evaluate_columns(context, [name], engine)
    # Only clusters that every rerun reproduces can be identical under two different records.
    if confirmed and confirmed[name].reference.ari >= SAME_PARTITION_ARI:
        return confirmed[name]
    confirmed |= _load_equivalent_recipes(context)
    columns = _list_identical_columns(context.inputs.clusterings, context.labels)
    columns = [column for column in columns if column != name and column not in confirmed]
    other_confirmed, other_selections = _evaluate_columns(context, columns, engine)
    if confirmed := confirmed | other_confirmed:
        return _select_confirmed(confirmed)
    if not (selections := selections + other_selections):
        if not context.labels.is_numbered():
            messages.reject_annotation(context)  # Named labels are rejected without a search.
        selections = list(iterate_guesses(context, engine))
    for selection in selections:
        if resolved := _reconstruct_clustering(context, selection, engine):
            return resolved
    best = min(selections, key=lambda option: option.reproduced == Reproduction.NO, default=None)
    if best is None or (context.requires_fit and best.reproduced == Reproduction.NO):
        messages.reject_annotation(context)
        raise messages.make_not_reproduced_error(context, best and best.candidate)
    if warning := messages.format_selection_warning(context, best):
        emit_warning(warning)
    return _build_resolved_recipe(context, best, engine)


def _reconstruct_clustering(
    context: InferenceContext, selection: Selection, engine: EngineChoice
) -> ResolvedRecipe | None:
    """Return the labels as names of a recorded clustering whose column they have overwritten."""
    stored, name, labels = selection.stored, context.name, context.labels
    if not context.allows_steps or context.restrict_to or stored is None:
        return None
    if stored.resolution_source == Source.ASSUMED or stored.matches_modularity:
        return None
    if (codes := replay_recorded_partition(stored, engine)) is not None:
        origin, clusters = LabelOrigin("replayed"), encode_labels(codes)
        is_renamed = ContingencyTable(labels.codes, codes).is_identical
        if is_renamed or not are_explained(labels, [StepLabels(name, clusters)]):
            return None
        source = InferenceContext(context.inputs, name, clusters)
        source_selection = select_candidate(source, [stored.record], engine)
        assert source_selection is not None
    elif not (labels.is_numbered() or stored.is_unmodified) and stored.merges_rerun_clusters():
        origin, source = LabelOrigin("rerun"), context
        clusters = encode_labels(next(iter(stored.reruns.values())))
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
    dataset = candidate.graph.dataset.with_recipe(candidate.recipe)
    is_final = is_exact or any(row.source == Source.FITTED for row in candidate.parameters.values())
    reference = Reference(
        context.name,
        context.labels,
        candidate.parameters,
        selection.reproduced,
        1.0 if is_exact else candidate.tables[0].ari(),
        fixed_graph_reason=candidate.source.fixed_reason,
        is_induced_subgraph=candidate.source.lost_share > 0,
        restrict_to=context.restrict_to,
        labelled_only=not dataset.clustered_mask.all(),
        is_stated=context.is_stated,
        replay_tried=is_final or can_replay(context.labels, candidate.recipe, dataset, engine),
    )
    return ResolvedRecipe(reference, dataset, {} if is_exact else candidate.reruns)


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
    recorded = make_parameters(Source.ASSUMED, random_state=0)
    if name in inputs.clustering_records:
        recorded = read_records(inputs, name)[0].parameters
    if stated.keys() & set(NEIGHBOR_PARAMETERS):
        graph = complete_neighbor_parameters(inputs, stated)
    else:
        graph = get_default_neighbor_parameters(inputs)
    return Reference(
        name,
        labels,
        recorded | graph | stated | make_parameters(Source.STATED, algorithm="custom"),
        Reproduction.NO,
        restrict_to=restrict_to,
        labelled_only=restrict_to is not None,
        is_stated=statement is not None,
    )


def list_standard_graphs(context: InferenceContext) -> list[Parameters]:
    """Return the parameters of the stored graph, or else defaults on each usable representation."""
    if stored := [graph for graph in context.graphs if not graph.fixed_reason]:
        return [stored[0].build_parameters]
    names = list_searchable_representations(context)
    options = (make_parameters(Source.ASSUMED, use_rep=name) | context.stated for name in names)
    return [complete_neighbor_parameters(context.inputs, option) for option in options]


def fit_standard_recipe(context: InferenceContext) -> ResolvedRecipe:
    """Return Leiden at the lowest resolution whose named clusters are about the closest."""
    inputs, labels, options = context.inputs, context.labels, []
    for neighbors in list_standard_graphs(context):
        parameters = mark_assumed(neighbors) | SCANPY.get_defaults("leiden") | context.stated
        dataset = inputs.make_dataset(build_recipe(parameters), np.ones(inputs.n_cells, bool))
        options.append((LabelledGraph(labels, dataset), parameters))
    graph, parameters = options[0]
    if len(options) > 1:
        scores = [_score_resolution(graph, _COMPARISON_RESOLUTION) for graph, _ in options]
        graph, parameters = options[np.argmax(scores)]
        parameters |= make_parameters(Source.FITTED, use_rep=graph.dataset.recipe.use_rep)
    if "resolution" not in context.stated:
        scores = [_score_resolution(graph, value) for value in _STANDARD_RESOLUTIONS]
        lowest = _STANDARD_RESOLUTIONS[np.argmax(np.array(scores) >= max(scores) - _JACCARD_TIE)]
        parameters |= make_parameters(Source.FITTED, resolution=lowest)
    reruns = RerunStatistics(graph, parameters).reruns
    clusters = next(iter(reruns.values()))
    ari = ContingencyTable(labels.codes, map_to_majority(labels.codes, clusters)).ari()
    root = Reference("standard", encode_labels(clusters), parameters, Reproduction.NO, ari)
    steps, origin = [make_step(root)], LabelOrigin("standard")
    reference = build_named_reference(context.name, labels, steps, origin, is_stated=True)
    return ResolvedRecipe(reference, graph.dataset.with_recipe(root.recipe), reruns)


def _score_resolution(graph: LabelledGraph, resolution: float) -> float:
    """Return the mean Jaccard index of the labels with the named clusters of two reruns."""
    recipe, codes, jaccard = graph.dataset.recipe, graph.labels.codes, []
    recipes = [replace(recipe, resolution=resolution, random_state=seed) for seed in (0, 1)]
    for clusters in graph.get_reruns(recipes):
        table = ContingencyTable(codes, map_to_majority(codes, clusters))
        is_own = table.rows == table.columns
        jaccard.append(table.best_jaccard()[table.rows[is_own]].sum() / len(graph.labels.names))
    return float(np.mean(jaccard))
