"""Read what a search starts from: the graph, the user's clusterings and the preprocessing."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from anndata import AnnData

from .._core.errors import UnsupportedError
from .._core.labels import Labels
from .._core.messages import logger
from .._core.recipe import GRAPH_PARAMETERS, Parameters, Recipe, Restriction
from .._core.states import Reproduction
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels, restrict_labels
from .._io.references import load_current_reference
from .._reference.context import complete_neighbor_parameters
from .._runs.reference import Preprocessing, Reference
from .._search.execution import (
    Clustering,
    Search,
    SearchOptions,
    Setting,
    add_user_value,
    create_search,
    round_resolution,
)
from .._search.opening import find_user_clustering
from ..stages._serialization import UnavailableStage
from ._labels import resolve_reference
from ._preprocessing import check_available, resolve_preprocessing

LEIDEN_PARAMETERS = {"algorithm": "leiden", "n_iterations": 2, "use_weights": True}
SWEEP_RESOLUTIONS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.2, 1.5, 2.0)


def resolve_parameters(adata: AnnData, stated: Parameters) -> dict[str, Any]:
    """Return the parameters of Leiden on a graph of the default graph's kind."""
    inputs, kind = read_clustering_inputs(adata), {}
    if inputs.stored_graphs:
        graph = inputs.stored_graphs[0]
        if graph.fixed_reason and "use_rep" not in stated:
            raise UnsupportedError(
                f"obsp[{graph.parameters['obsp'].value!r}] is not a plain kNN graph: "
                f"{graph.fixed_reason}. Pass use_rep= to sweep a plain kNN graph instead."
            )
        kind = {name: row for name, row in graph.parameters.items() if name in GRAPH_PARAMETERS}
    parameters = complete_neighbor_parameters(inputs, stated) | kind
    return LEIDEN_PARAMETERS | {name: parameter.value for name, parameter in parameters.items()}


def resolve_user_clustering(
    options: SearchOptions, parameters: Mapping[str, Any]
) -> list[Clustering]:
    """Return the user's clustering, if it is reproduced on all cells and a graph of this kind."""
    if (user := find_user_clustering(options.adata)) is None:
        return []
    try:
        # A warning means that the labels contradict their records, so the setting is a guess.
        with warnings.catch_warnings(action="error", category=UserWarning):
            reference = resolve_reference(
                options.adata, user.column, "auto", options.n_jobs
            ).reference
        clustering = Clustering.from_reference(reference)
    except (ValueError, UserWarning) as error:
        logger.info("The search does not score %r. %s", user.column, error)
        return []
    recipe, shared = reference.recipe, Recipe(**parameters)
    is_same_kind = all(recipe[name] == shared[name] for name in ("metric", *GRAPH_PARAMETERS))
    is_complete = (reference.labels.codes >= 0).all() and not reference.custom_clustering
    is_reproduced = reference.reproduced != Reproduction.NO
    return [clustering] if is_same_kind and is_complete and is_reproduced else []


def add_preprocessing(search: Search, settings: Sequence[Setting]) -> Search:
    """Return ``search`` with the preprocessing that ``settings`` need, or else raise."""
    embed, preprocessing = search.options.embed, {}
    if embed == "fixed" and settings[0].n_top_genes is None:
        return search
    widest = {item.use_rep: item for item in sorted(settings, key=lambda item: item.n_pcs)}
    for use_rep, setting in widest.items():
        resolved = _resolve_rerunnable_stages(search, _select_control_reference(search, setting))
        if embed == "standard" and not resolved.stages:
            raise ValueError(
                f"The preprocessing of {use_rep!r} cannot be rerun, because "
                f"{resolved.fixed_reason}. Pass embed='fixed'."
            )
        preprocessing[use_rep] = resolved
    search = replace(search, preprocessing=preprocessing)
    for setting in settings:
        search.build_preprocessing(setting)
    return search


def _resolve_rerunnable_stages(search: Search, reference: Reference) -> Preprocessing:
    if any(isinstance(item, UnavailableStage) for item in reference.preprocessing.stages.values()):
        return Preprocessing(fixed_reason="the stated pipeline has code that is not stored")
    dataset = search.dataset.with_recipe(reference.recipe)
    resolved = resolve_preprocessing(search.options.adata, reference, dataset)
    if resolved.failure:
        reason = f"the stated pipeline does not reproduce the labels: {resolved.failure}"
        return Preprocessing(fixed_reason=reason)
    return resolved


def _select_control_reference(search: Search, widest: Setting) -> Reference:
    """Return a clustering of ``widest``'s coordinates, which a refit on all cells must reproduce.

    It has the preprocessing that is saved for the user's labels, and so any stated pipeline.
    """
    references = (
        clustering.reference
        for clustering in search.user_clusterings
        if clustering.setting.use_rep == widest.use_rep and clustering.setting.n_pcs >= widest.n_pcs
    )
    if (reference := next(references, None)) is None:
        setting = Setting(widest.use_rep, None, widest.n_pcs, search.parameters["n_neighbors"])
        ((clustering,),) = search.cluster([setting], [0])
        reference = search.build_reference(widest.use_rep, clustering)
    adata = search.options.adata
    if (user := find_user_clustering(adata)) is None or reference.preprocessing.is_stated:
        return reference
    labels = read_labels(adata, user.label_column, "reference")
    saved = load_current_reference(adata, user.label_column, labels)
    if saved is None or saved.recipe.use_rep != widest.use_rep:
        return reference
    is_checked = saved.recipe["n_pcs"] >= widest.n_pcs
    unchecked = saved.preprocessing._replace(fingerprint="")
    return replace(reference, preprocessing=saved.preprocessing if is_checked else unchecked)


def resolve_resolutions(
    options: SearchOptions,
    resolutions: list[float],
    stated: Parameters,
    restriction: Restriction | None,
) -> tuple[Search, list[Setting]]:
    """Return a sweep of the ascending ``resolutions``, or of the default ones."""
    if len(rounded := set(map(round_resolution, resolutions))) < len(resolutions):
        raise ValueError("resolutions must differ within four significant digits, which name them.")
    adata, users = options.adata, []
    parameters = resolve_parameters(adata, stated)
    graph = Setting(parameters["use_rep"], None, parameters["n_pcs"], parameters["n_neighbors"])
    all_cells = Labels(np.zeros(adata.n_obs, np.int32), ["all"], ["all"])
    clustered_mask = restrict_labels(adata, all_cells, restriction).codes >= 0
    recorded = None if restriction else find_user_clustering(adata)
    if recorded and (not resolutions or round_resolution(recorded.resolution) in rounded):
        users = resolve_user_clustering(options, parameters)
    if not resolutions:
        user_resolution = users[0].setting.resolution if users else recorded and recorded.resolution
        resolutions = add_user_value(SWEEP_RESOLUTIONS, round_resolution(user_resolution or 0))
    search = create_search(options, parameters, users, clustered_mask)
    return search, graph.expand_resolutions(resolutions)


def resolve_partitions(
    options: SearchOptions, columns: list[str], restriction: Restriction | None
) -> tuple[Search, list[Setting], Restriction | None]:
    """Return a sweep of the user's columns, or raise if they cannot be compared."""
    references = {
        name: resolve_reference(
            options.adata, name, options.engine, options.n_jobs, restriction
        ).reference
        for name in columns
    }
    first = references[columns[0]]
    for name, reference in references.items():
        check_available(reference.pipeline.clustering)
        if reference.reproduced == Reproduction.NO:
            raise ValueError(
                f"The recipe of {name!r} does not reproduce it, so subsamples would not either. "
                "Remove it from partitions=, and score it with scstab.tl.subsample."
            )
        if not np.array_equal(reference.clustered_mask, first.clustered_mask):
            raise ValueError(
                f"{first.name!r} and {name!r} are clusterings of different cells. Sweep them in "
                "separate calls, each with its key_added=."
            )
    clusterings = list(map(Clustering.from_reference, references.values()))
    clusterings.sort(key=lambda clustering: clustering.setting.resolution)
    for coarse, fine in pairwise(clusterings):
        resolution = round_resolution(fine.setting.resolution)
        if round_resolution(coarse.setting.resolution) == resolution:
            raise ValueError(
                f"{coarse.name!r} and {fine.name!r} both have resolution {resolution:g}. Remove "
                "one from partitions=, or state its resolution with scstab.tl.set_reference."
            )
    finest = references[clusterings[-1].name]
    parameters = {name: parameter.value for name, parameter in finest.parameters.items()}
    search = create_search(options, parameters, clusterings, first.clustered_mask)
    settings = [clustering.setting for clustering in clusterings]
    return search, settings, restriction or first.restrict_to
