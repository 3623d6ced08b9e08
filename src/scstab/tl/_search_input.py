"""Read what a search starts from: the graph, the user's clusterings and the preprocessing."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._core.labels import Labels
from .._core.messages import logger
from .._core.recipe import Parameters, Restriction
from .._core.states import Reproduction
from .._input.columns import read_labels, restrict_labels
from .._io.references import load_current_reference
from .._runs.reference import Preprocessing, Reference
from .._search.execution import (
    LEIDEN_PARAMETERS,
    Clustering,
    Executor,
    create_executor,
    is_comparable,
)
from .._search.settings import (
    SWEEP_RESOLUTIONS,
    SearchOptions,
    Setting,
    add_user_value,
    find_user_clustering,
    round_resolution,
)
from ..stages._serialization import UnavailableStage
from ._preprocessing import check_available, resolve_preprocessing
from ._recipe import resolve_knn_parameters, resolve_reference


def resolve_parameters(adata: AnnData, stated: Parameters) -> dict[str, Any]:
    """Return the parameters of Leiden on a graph of the default graph's kind."""
    parameters = resolve_knn_parameters(adata, stated)
    return LEIDEN_PARAMETERS | {name: parameter.value for name, parameter in parameters.items()}


def resolve_user_clustering(
    adata: AnnData, parameters: Mapping[str, Any], options: SearchOptions
) -> Clustering | None:
    """Return the user's clustering, if its checked recipe has the graph kind of ``parameters``."""
    if (user := find_user_clustering(adata)) is None:
        return None
    try:
        # A warning means that the labels contradict their records, so the setting is a guess.
        with warnings.catch_warnings(action="error", category=UserWarning):
            reference = resolve_reference(adata, user.column, "auto", options.n_jobs).reference
        clustering = Clustering.from_reference(reference)
    except (ValueError, UserWarning) as error:
        logger.info("The search does not score %r. %s", user.column, error)
        return None
    return clustering if is_comparable(reference, parameters) else None


def add_preprocessing(
    adata: AnnData,
    executor: Executor,
    settings: Sequence[Setting],
    user_clusterings: Sequence[Clustering],
) -> Executor:
    """Return ``executor`` with the preprocessing of each representation, if it is needed."""
    embed, preprocessing = executor.options.embed, {}
    if embed == "fixed" and settings[0].n_top_genes is None:
        return executor
    widest = {item.use_rep: item for item in sorted(settings, key=lambda item: item.n_pcs)}
    for use_rep, setting in widest.items():
        reference = _select_control_reference(adata, executor, setting, user_clusterings)
        resolved = _resolve_rerunnable_stages(adata, reference, executor)
        if embed == "standard" and not resolved.stages:
            raise ValueError(
                f"The preprocessing of {use_rep!r} cannot be rerun, because "
                f"{resolved.fixed_reason}. Pass embed='fixed'."
            )
        preprocessing[use_rep] = resolved
    return executor.add_preprocessing(preprocessing, settings)


def _resolve_rerunnable_stages(
    adata: AnnData, reference: Reference, executor: Executor
) -> Preprocessing:
    if any(isinstance(item, UnavailableStage) for item in reference.preprocessing.stages.values()):
        return Preprocessing(fixed_reason="the stated pipeline has code that is not stored")
    resolved = resolve_preprocessing(
        adata, reference, executor.dataset.with_recipe(reference.recipe)
    )
    if resolved.failure:
        reason = f"the stated pipeline does not reproduce the labels: {resolved.failure}"
        return Preprocessing(fixed_reason=reason)
    return resolved


def _select_control_reference(
    adata: AnnData, executor: Executor, widest: Setting, user_clusterings: Sequence[Clustering]
) -> Reference:
    """Return a clustering of ``widest``'s coordinates, which a refit on all cells must reproduce.

    It has the preprocessing that is saved for the user's labels, and so any stated pipeline.
    """
    references = (
        clustering.reference
        for clustering in user_clusterings
        if clustering.setting.use_rep == widest.use_rep and clustering.setting.n_pcs >= widest.n_pcs
    )
    if (reference := next(references, None)) is None:
        setting = widest._replace(
            n_top_genes=None, n_neighbors=executor.parameters["n_neighbors"], resolution=1.0
        )
        ((clustering,),) = executor.cluster([setting], [0])
        reference = executor.build_reference(widest.use_rep, clustering, widest.use_rep)
    if (user := find_user_clustering(adata)) is None or reference.preprocessing.is_stated:
        return reference
    labels = read_labels(adata, user.label_column, "reference")
    saved = load_current_reference(adata, user.label_column, labels)
    if saved is None or saved.recipe.use_rep != widest.use_rep:
        return reference
    is_checked = saved.recipe["n_pcs"] >= widest.n_pcs
    unchecked = saved.preprocessing._replace(fingerprint="")
    return replace(reference, preprocessing=saved.preprocessing if is_checked else unchecked)


class SweepInput(NamedTuple):
    executor: Executor
    settings: list[Setting]
    """By ascending resolution."""
    user_clusterings: list[Clustering]
    restriction: Restriction | None
    has_user_partitions: bool = False
    """Whether the settings are those of ``partitions=``."""


def resolve_resolutions(
    adata: AnnData,
    resolutions: list[float],
    stated: Parameters,
    restriction: Restriction | None,
    options: SearchOptions,
) -> SweepInput:
    if len(rounded := set(map(round_resolution, resolutions))) < len(resolutions):
        raise ValueError("resolutions must differ within four significant digits, which name them.")
    parameters = resolve_parameters(adata, stated)
    graph = Setting(parameters["use_rep"], None, parameters["n_pcs"], parameters["n_neighbors"])
    all_cells = Labels(np.zeros(adata.n_obs, np.int32), ["all"], ["all"])
    clustered_mask = restrict_labels(adata, all_cells, restriction).codes >= 0
    executor = create_executor(adata, parameters, options, clustered_mask)
    recorded, user = None if restriction else find_user_clustering(adata), None
    if recorded and (not resolutions or round_resolution(recorded.resolution) in rounded):
        user = resolve_user_clustering(adata, parameters, options)
    if not resolutions:
        user_resolution = user.setting.resolution if user else recorded and recorded.resolution
        resolutions = add_user_value(SWEEP_RESOLUTIONS, round_resolution(user_resolution or 0))
    return SweepInput(
        executor, graph.expand_resolutions(resolutions), [user] if user else [], restriction
    )


def resolve_partitions(
    adata: AnnData, columns: list[str], restriction: Restriction | None, options: SearchOptions
) -> SweepInput:
    """Return the input for the user's columns, or raise if they cannot be compared."""
    resolve = partial(resolve_reference, engine=options.engine, n_jobs=options.n_jobs)
    references = [resolve(adata, name, restrict_to=restriction).reference for name in columns]
    for reference in references:
        check_available(reference.pipeline.clustering)
        if reference.reproduced == Reproduction.NO:
            raise ValueError(
                f"The recipe of {reference.name!r} does not reproduce it, so subsamples would not "
                "either. Remove it from partitions=, and score it with scstab.tl.subsample."
            )
        if not np.array_equal(reference.clustered_mask, references[0].clustered_mask):
            raise ValueError(
                f"{references[0].name!r} and {reference.name!r} are clusterings of different "
                "cells. Sweep them in separate calls, each with its key_added=."
            )
    clusterings = list(map(Clustering.from_reference, references))
    clusterings.sort(key=lambda clustering: clustering.setting.resolution)
    for coarse, fine in pairwise(clusterings):
        resolution = round_resolution(fine.setting.resolution)
        if round_resolution(coarse.setting.resolution) == resolution:
            raise ValueError(
                f"{coarse.name!r} and {fine.name!r} both have resolution {resolution:g}. Remove "
                "one from partitions=, or state its resolution with scstab.tl.set_reference."
            )
    settings, first = [clustering.setting for clustering in clusterings], references[0]
    finest = next(reference for reference in references if reference.name == clusterings[-1].name)
    parameters = {name: parameter.value for name, parameter in finest.parameters.items()}
    executor = create_executor(adata, parameters, options, first.clustered_mask)
    return SweepInput(executor, settings, clusterings, restriction or first.restrict_to, True)
