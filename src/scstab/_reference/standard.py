"""Choose the standard clustering against which labels of another origin are scored."""

from dataclasses import replace

import numpy as np

from .._core.labels import LabelOrigin, encode_labels
from .._core.recipe import Parameter, Parameters, build_recipe
from .._core.states import Reproduction, Source
from .._runs.reference import Reference, make_step
from ..metrics._contingency import ContingencyTable, map_to_majority
from .context import InferenceContext, complete_neighbor_parameters
from .records import SCANPY, mark_assumed
from .recover import ResolvedRecipe
from .search import list_searchable_representations
from .statistics import LabelledGraph, RerunStatistics
from .steps import build_named_reference

STANDARD_STEP = "standard"
_RESOLUTIONS = (0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 8.0)
_COMPARISON_RESOLUTION = 2.0
"""The resolution at which several representations are compared."""
_JACCARD_TIE = 0.02


def list_standard_graphs(context: InferenceContext) -> list[Parameters]:
    """Return the parameters of the stored graph, or else defaults on each usable representation."""
    inputs, stated = context.inputs, context.stated
    for graph in context.graphs:
        if not graph.fixed_reason:
            return [{name: value for name, value in graph.parameters.items() if name != "obsp"}]
    return [
        complete_neighbor_parameters(inputs, {"use_rep": Parameter(name, Source.ASSUMED)} | stated)
        for name in list_searchable_representations(inputs, context.labels, stated)
    ]


def fit_standard_recipe(context: InferenceContext) -> ResolvedRecipe:
    """Return Leiden at the lowest resolution whose named clusters are about the closest."""
    defaults, stated = SCANPY.get_defaults("leiden"), context.stated
    options = [mark_assumed(graph) | defaults | stated for graph in list_standard_graphs(context)]
    graphs = [_create_graph(context, parameters) for parameters in options]
    index = 0
    if len(options) > 1:
        index = int(
            np.argmax([_score_resolution(graph, _COMPARISON_RESOLUTION) for graph in graphs])
        )
        options[index]["use_rep"] = Parameter(options[index]["use_rep"].value, Source.FITTED)
    parameters, graph = options[index], graphs[index]
    if "resolution" not in stated:
        scores = np.array([_score_resolution(graph, value) for value in _RESOLUTIONS])
        lowest = _RESOLUTIONS[int(np.argmax(scores >= scores.max() - _JACCARD_TIE))]
        parameters["resolution"] = Parameter(lowest, Source.FITTED)

    recipe = build_recipe(parameters)
    reruns = RerunStatistics(graph, recipe).reruns
    clusters = next(iter(reruns.values()))
    ari = ContingencyTable(
        context.labels.codes, map_to_majority(context.labels.codes, clusters)
    ).ari()
    root = Reference(STANDARD_STEP, encode_labels(clusters), parameters, Reproduction.NO, ari)
    reference = build_named_reference(
        context.name, context.labels, [make_step(root)], LabelOrigin("standard"), is_stated=True
    )
    return ResolvedRecipe(reference, graph.dataset.with_recipe(recipe), reruns)


def _create_graph(context: InferenceContext, parameters: Parameters) -> LabelledGraph:
    recipe, all_cells = build_recipe(parameters), np.ones(context.inputs.n_cells, bool)
    return LabelledGraph(context.labels, recipe, context.inputs.make_dataset(recipe, all_cells))


def _score_resolution(graph: LabelledGraph, resolution: float) -> float:
    """Return the mean Jaccard index of the labels with the named clusters of two reruns."""
    recipe, codes = replace(graph.dataset.recipe, resolution=resolution), graph.labels.codes
    reruns = graph.get_reruns([replace(recipe, random_state=seed) for seed in (0, 1)])
    jaccard = []
    for clusters in reruns:
        table = ContingencyTable(codes, map_to_majority(codes, clusters))
        is_own = table.rows == table.columns
        jaccard.append(table.best_jaccard()[table.rows[is_own]].sum() / len(graph.labels.names))
    return float(np.mean(jaccard))
