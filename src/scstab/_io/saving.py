"""Write a ``Result`` into the AnnData."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import compute_digest
from .._core.states import CELL_SCORES, ResultType, Store
from .._results.recovery import MIN_JACCARD
from .._results.result import Result
from .._results.resume import list_alternative_representations
from .._results.tables import compute_assignments
from .._runs.reference import Reference
from .commit import check_slots_free, commit_result
from .references import encode_reference, encode_saved_reference, fingerprint_inputs
from .schema import (
    ASSIGNMENT_COLUMNS,
    PERTURBATION_FIELDS,
    REFERENCE_PARTITION,
    encode_fields,
    format_column,
    format_partitions_key,
    format_reference_column,
    format_run_column,
    format_score_key,
    list_obsm_keys,
)
from .slots import get_recorded_params, read_setting

STORES = tuple(Store)


def resolve_store(adata: AnnData, key: str, store: str | None) -> str:
    """Return ``store``, or else the slot that ``key`` has used so far, or else ``"obs"``."""
    return store or read_setting(get_recorded_params(adata, key), "store") or Store.OBS


def check_result_slots_free(
    adata: AnnData, key: str, perturbations: Iterable[str], runs: Iterable[str], store: str | None
) -> None:
    """Raise, before any work, the error that ``save_result`` would raise for an occupied slot."""
    columns = [format_score_key(key, score) for score in CELL_SCORES]
    columns += [format_column(key, name) for name in (*perturbations, *ASSIGNMENT_COLUMNS)]
    if resolve_store(adata, key, store) == Store.OBS:
        columns += [format_reference_column(key), *(format_run_column(key, run) for run in runs)]
    check_slots_free(adata, key, ResultType.STABILITY, columns, list_obsm_keys(key))


def save_result(
    adata: AnnData,
    result: Result,
    added_perturbations: Collection[str],
    store: str | None,
    checked_reference: Reference | None,
    *,
    copy: bool,
) -> AnnData | None:
    """Replace the stored result. ``checked_reference`` is saved, so the next call can reuse it."""
    key, obs, partitions = result.key, _build_score_columns(result), dict(result.partitions)
    if (resolved_store := resolve_store(adata, key, store)) == Store.OBS:
        obs[format_reference_column(key)] = result.labels.to_categorical()
        requested_runs = result.list_runs(*(result.perturbations if store else added_perturbations))
        for run in result.list_runs(*result.perturbations):
            # A column that the user deleted is not written again.
            if (name := format_run_column(key, run)) in adata.obs.columns or run in requested_runs:
                obs[name] = partitions.pop(run)
    else:
        partitions[REFERENCE_PARTITION] = result.labels.to_categorical()
    obsm = {
        format_score_key(key, score): _build_score_table(result, score, adata.obs_names)
        for score in CELL_SCORES
    }
    if partitions:
        obsm[format_partitions_key(key)] = pd.DataFrame(partitions, adata.obs_names)

    alternatives = list_alternative_representations(result, *result.perturbations)
    columns = [column for info in result.perturbation_info.values() for column in info.columns]
    fingerprints = fingerprint_inputs(adata, result.reference, *alternatives, columns=columns)
    fingerprints["scored"] = compute_digest(result.labels.codes)
    references = {}
    if checked_reference is not None:
        record = encode_saved_reference(adata, checked_reference, fingerprints)
        references[checked_reference.name] = record
    entry = _build_entry(result, resolved_store)
    return commit_result(
        adata, key, ResultType.STABILITY, entry, fingerprints, obs, obsm, references, copy=copy
    )


def _build_score_columns(result: Result) -> dict[str, Any]:
    key, columns = result.key, {}
    for score in CELL_SCORES:
        means = {name: result.compute_cell_means(score, name) for name in result.perturbations}
        columns[format_score_key(key, score)] = np.fmin.reduce(list(means.values()))
        if score == "rand":
            columns |= {format_column(key, name): values for name, values in means.items()}
    assignments = compute_assignments(result)
    return columns | {format_column(key, name): assignments[name].values for name in assignments}


def _build_score_table(result: Result, score: str, obs_names: pd.Index) -> pd.DataFrame:
    scores_by_run = np.stack([result.get_cell_scores(score, run) for run in result.runs.index])
    return pd.DataFrame(scores_by_run.T, obs_names, list(result.runs.index), copy=False)


def _build_entry(result: Result, store: str) -> dict[str, Any]:
    params = {
        "reference": result.reference_name,
        **encode_reference(result.reference),
        "perturbations": {
            name: encode_fields(info, PERTURBATION_FIELDS)
            for name, info in result.perturbation_info.items()
        },
        "skipped": dict(result.skipped),
        "seed_control": result.seed_control,
        "n_cells": len(result.labels.codes),
        "sizes": np.array([result.sizes[name] for name in result.labels.order]),
        "min_jaccard": MIN_JACCARD,
        "store": store,
    }
    entry = {"runs": result.runs, "clusters": result.matches, "params": params}
    return {**result.analyses, **entry}
