"""Resolve the preprocessing of each step: load it, infer it, or check the one that is stated."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np
from anndata import AnnData

from .._core.messages import emit_warning, ignore_duplicate_names
from .._execute.dataset import Dataset
from .._execute.preprocessing import compute_run_coordinates
from .._execute.subclusters import Subclusterer
from .._inference.preprocessing import (
    check_leading_stages,
    check_preprocessing,
    infer_preprocessing,
)
from .._input.columns import read_labels
from .._input.dataset import load_pipeline_cells
from .._input.preprocessing import read_stored_data
from .._input.representations import get_representation, list_representations, read_coordinates
from .._input.steps import restore_second_object
from .._io.fingerprints import digest_preprocessing_inputs
from .._reference.functions import compute_distance_error, find_refit_failure
from .._runs.reference import Preprocessing, Reference, Step, format_subcluster_name
from .._runs.runs import list_functions, make_unchanged_run
from ..stages import Function, Input
from ..stages._clustering import build_clustering
from ..stages._pipeline import Pipeline
from ..stages._serialization import UnavailableStage

_MAX_REPLAY_ERROR = 1e-4
"""The relative error of float32 distances up to which a replay gives the stored coordinates."""


def check_available(pipeline: Pipeline) -> None:
    for stage in pipeline.values():
        if isinstance(stage, UnavailableStage):
            raise stage.create_error()


def check_columns(adata: AnnData, pipeline: Pipeline, parameter: str) -> None:
    """Raise if ``.obs`` lacks a column of the stages. The error names ``parameter``."""
    for column in pipeline.list_columns():
        if column not in adata.obs.columns:
            read_labels(adata, column, parameter)


def resolve_preprocessing(
    adata: AnnData, reference: Reference, dataset: Dataset, batch: Sequence[str] = ()
) -> Preprocessing:
    """Return the saved preprocessing while its inputs are unchanged, or else infer it.

    ``batch`` states Harmony's columns. Columns that were stated earlier are kept.
    """
    saved, recipe = reference.preprocessing, reference.recipe
    if saved.is_stated:
        check_available(saved.stages)
    if not batch and saved.fingerprint == digest_preprocessing_inputs(adata, saved):
        return saved
    if saved.is_stated:
        return check_stated_preprocessing(adata, reference, dataset, saved.stages)
    if recipe.use_rep is None:
        return Preprocessing(fixed_reason="the clustered representation is unknown")
    batch = batch or saved.list_stated_batches()
    assert dataset.read_stored_data is not None
    stages, reason, is_exact = infer_preprocessing(
        dataset.read_stored_data(), recipe.use_rep, recipe.n_pcs, batch=batch, n_jobs=dataset.n_jobs
    )
    preprocessing = Preprocessing(
        stages, reason, failure="" if is_exact else _find_failure(reference, stages, dataset)
    )
    if preprocessing.failure and not batch:
        reason = f"the nearest pipeline that scstab could fit is not yours: {preprocessing.failure}"
        preprocessing = Preprocessing(fixed_reason=reason)
    _warn_about_failure(reference, preprocessing.failure)
    return add_fingerprint(adata, preprocessing)


def check_stated_preprocessing(
    adata: AnnData, reference: Reference, dataset: Dataset, stages: Pipeline
) -> Preprocessing:
    """Return ``stages`` as the reference's, or raise at the first that contradicts ``adata``."""
    use_rep, n_pcs, n_jobs = reference.recipe.use_rep, reference.recipe.n_pcs, dataset.n_jobs
    check_columns(adata, stages, "pipeline")
    reason = failure = ""
    if not stages:
        reason = "the stated pipeline starts from the stored coordinates"
    elif list_functions(stages):  # the control checks the later stages, in every call
        _check_before_function(adata, reference, dataset, stages)
    elif use_rep is None:
        raise ValueError(
            "The pipeline does not say which .obsm entry its stages must reproduce. State it: "
            "pipeline.replace(neighbors=scstab.stages.Neighbors(use_rep=...))."
        )
    else:
        stored = read_stored_data(adata)
        if not isinstance(next(iter(stages.values())), Input):
            batch = stages["harmony"].list_columns() if "harmony" in stages else ()
            inferred = infer_preprocessing(stored, use_rep, batch=batch, n_jobs=n_jobs)
            stages = inferred.pipeline.replace(**stages)
        stages, reason, is_exact = check_preprocessing(stored, stages, use_rep, n_pcs, n_jobs)
        failure = "" if is_exact else _find_failure(reference, stages, dataset)
    _warn_about_failure(reference, failure)
    return add_fingerprint(adata, Preprocessing(stages, reason, is_stated=True, failure=failure))


def _check_before_function(
    adata: AnnData, reference: Reference, dataset: Dataset, stages: Pipeline
) -> None:
    """Raise at the first stage before a function that contradicts the stored values.

    Those values may serve another purpose, so a replay of all stages overrules them.
    """
    leading = stages.select(takewhile(lambda name: not isinstance(stages[name], Function), stages))
    use_rep = reference.recipe.use_rep
    try:
        if leading:
            check_leading_stages(read_stored_data(adata), leading, use_rep, dataset.n_jobs)
    except ValueError:
        clustering = build_clustering(reference.parameters)
        if use_rep is not None:
            replayed, stored = (
                compute_run_coordinates(make_unchanged_run(pipeline), dataset)
                for pipeline in (stages | clustering, clustering)
            )
            if compute_distance_error(replayed, stored) <= _MAX_REPLAY_ERROR:
                return
        raise


def add_fingerprint(adata: AnnData, preprocessing: Preprocessing) -> Preprocessing:
    return preprocessing._replace(fingerprint=digest_preprocessing_inputs(adata, preprocessing))


def _find_failure(reference: Reference, stages: Pipeline, dataset: Dataset) -> str:
    is_testable = not reference.fixed_graph_reason and reference.recipe.algorithm != "custom"
    return find_refit_failure(reference, stages, dataset) if stages and is_testable else ""


def _warn_about_failure(reference: Reference, failure: str) -> None:
    if failure:
        emit_warning(
            f"The stated pipeline does not reproduce {reference.name!r}: {failure}. The scores of "
            "the runs that rerun it include that difference. Check its settings against "
            "scstab.get.pipeline(adata)."
        )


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
    is_stored = use_rep in list_representations(adata)
    if is_stored and np.array_equal(read_coordinates(adata, use_rep)[rows], coordinates):
        step = step.replace_preprocessing(Preprocessing())  # it kept the inherited coordinates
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
        step = step.replace_preprocessing(preprocessing)
    load_cells = partial(load_pipeline_cells, adata, lambda: stored)
    dataset = replace(dataset, load_cells=load_cells, preprocessors={}, keeps_subsets=False)
    source = preprocessing.stages["input"]
    is_confined = isinstance(source, Input) and source.obsm_key is not None
    return Subclusterer(stage_name, step, dataset, width, is_confined=is_confined)
