"""Resolve a reference's preprocessing: load it, infer it, or check the one that a user states."""

from collections.abc import Sequence
from itertools import takewhile

from anndata import AnnData

from .._core.messages import emit_warning
from .._core.states import Source
from .._execute.dataset import Dataset
from .._execute.preprocessing import compute_run_coordinates
from .._inference.preprocessing import (
    check_leading_stages,
    check_preprocessing,
    infer_preprocessing,
)
from .._input.columns import read_labels
from .._input.preprocessing import read_stored_data
from .._io.fingerprints import digest_preprocessing_inputs
from .._reference.functions import compute_distance_error, find_refit_failure
from .._runs.reference import Preprocessing, Reference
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
    if not batch and (row := saved.stages.list_recipe_rows().get("batch")):
        batch = saved.stages["harmony"].list_columns() if row.source == Source.STATED else ()
    stages, reason, is_exact = infer_preprocessing(
        read_stored_data(adata), recipe.use_rep, recipe.n_pcs, batch=batch, n_jobs=dataset.n_jobs
    )
    preprocessing = Preprocessing(stages, reason)
    if stages and not is_exact and (failure := _find_failure(reference, stages, dataset)):
        if batch:
            preprocessing = _report_failure(reference, preprocessing, failure)
        else:
            reason = f"the nearest pipeline that scstab could fit is not yours: {failure}"
            preprocessing = Preprocessing(fixed_reason=reason)
    return add_fingerprint(adata, preprocessing)


def check_stated_preprocessing(
    adata: AnnData, reference: Reference, dataset: Dataset, stages: Pipeline
) -> Preprocessing:
    """Return ``stages`` as the reference's, or raise at the first that contradicts ``adata``."""
    recipe = reference.recipe
    if not stages:
        reason = "the stated pipeline starts from the stored coordinates"
        return add_fingerprint(adata, Preprocessing(fixed_reason=reason, is_stated=True))
    for column in stages.list_columns():
        if column not in adata.obs.columns:
            read_labels(adata, column, "pipeline")
    if list_functions(stages):  # no replay can confirm it, so its control is checked in every call
        _check_before_function(adata, reference, dataset, stages)
        return add_fingerprint(adata, Preprocessing(stages, is_stated=True))
    if recipe.use_rep is None:
        raise ValueError(
            "The pipeline does not say which .obsm entry its stages must reproduce. State it: "
            "pipeline.replace(neighbors=scstab.stages.Neighbors(use_rep=...))."
        )
    stored, n_jobs = read_stored_data(adata), dataset.n_jobs
    if not isinstance(next(iter(stages.values())), Input):
        batch = stages["harmony"].list_columns() if "harmony" in stages else ()
        inferred = infer_preprocessing(stored, recipe.use_rep, batch=batch, n_jobs=n_jobs)
        stages = inferred.pipeline.replace(**stages)
    checked = check_preprocessing(stored, stages, recipe.use_rep, recipe.n_pcs, n_jobs)
    preprocessing = Preprocessing(checked.pipeline, checked.fixed_reason, is_stated=True)
    if not checked.is_exact and (failure := _find_failure(reference, checked.pipeline, dataset)):
        preprocessing = _report_failure(reference, preprocessing, failure)
    return add_fingerprint(adata, preprocessing)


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
    return find_refit_failure(reference, stages, dataset) if is_testable else ""


def _report_failure(reference: Reference, stated: Preprocessing, failure: str) -> Preprocessing:
    emit_warning(
        f"The stated pipeline does not reproduce {reference.name!r}: {failure}. The scores of the "
        "runs that rerun it include that difference. Check its settings against "
        "scstab.get.pipeline(adata)."
    )
    return stated._replace(failure=failure)
