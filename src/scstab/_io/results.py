"""Read a stability result from an AnnData into a ``Result``, and write one."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import compute_digest, load_into_memory
from .._core.labels import Labels, encode_labels
from .._core.staleness import Staleness
from .._core.states import CELL_SCORES, ResultType, Store
from .._results.recovery import MIN_JACCARD
from .._results.result import PerturbationInfo, Result
from .._results.resume import list_alternative_representations
from .._results.tables import compute_assignments
from .._runs.reference import Reference
from . import schema
from .commit import check_slots_free, commit_result
from .entries import IncompleteResultError, read_entry
from .fingerprints import Fingerprints, check_staleness
from .layout import list_result_keys
from .ownership import read_column_snapshots
from .references import (
    decode_reference,
    encode_reference,
    encode_saved_reference,
    fingerprint_inputs,
)
from .schema import format_column, format_reference_column, format_run_column, format_score_key
from .slots import get_recorded_params, read_column, read_setting

STORES = tuple(Store)


def read_previous_result(adata: AnnData, key: str) -> Result | None:
    """Return the result that a tool would add to, or ``None`` if there is no readable one."""
    if key not in list_result_keys(adata, ResultType.STABILITY):
        return None
    try:
        return read_result(adata, key)
    except IncompleteResultError:
        return None


def read_result(adata: AnnData, key: str) -> Result:
    entry, columns = read_entry(adata, key), _read_columns(adata, key)
    if format_reference_column(key) not in columns:
        raise IncompleteResultError(key)
    params, runs, matches = entry["params"], entry["runs"], entry["clusters"]
    scored = encode_labels(columns[format_reference_column(key)])
    staleness = check_staleness(adata, params["fingerprints"], scored=scored.codes)
    labels = _read_current_labels(adata, params, scored)
    if labels is None:
        labels = scored
        staleness = replace(staleness, labels=(params["reference"], *staleness.labels))
    current_names = _map_current_names(matches["cluster"].cat.categories, scored, labels)
    return Result(
        key,
        decode_reference(params["reference"], labels, params),
        runs,
        matches.assign(
            cluster=_rename_clusters(matches["cluster"], current_names, labels),
            partner=_rename_clusters(matches["partner"], current_names, labels),
        ),
        partitions={
            run: _to_partition(columns[name])
            for run in runs.index
            if (name := format_run_column(key, run)) in columns
        },
        scores=_read_cell_scores(adata, key),
        perturbation_info={
            name: PerturbationInfo(**schema.decode_fields(record, schema.PERTURBATION_FIELDS))
            for name, record in params["perturbations"].items()
        },
        skipped=params.get("skipped", {}),
        seed_control=params["seed_control"],
        analyses=_select_analyses(entry, labels),
        assignments=_read_assignments(key, columns, current_names, labels),
        sizes=dict(zip(current_names.values(), map(int, params["sizes"]), strict=True)),
        versions=params["versions"],
        staleness=staleness,
    )


def check_analysis_staleness(adata: AnnData, result: Result, stored: Fingerprints) -> Staleness:
    """Return what has changed since an analysis of the runs, or since the runs themselves."""
    analysis, runs = check_staleness(adata, stored, runs=result.runs_fingerprint), result.staleness
    return Staleness(
        runs.original_cell_count or analysis.original_cell_count,
        (*runs.labels, *analysis.labels),
        runs.graphs,
        (*runs.representations, *analysis.representations),
        analysis.runs,
    )


def _read_columns(adata: AnnData, key: str) -> dict[str, pd.Series]:
    """Return the per-cell columns under their ``.obs`` names, whichever slot stores them."""
    columns = read_column_snapshots(adata, key)
    partitions = load_into_memory(adata.obsm.get(schema.format_partitions_key(key), {}))
    for run, values in partitions.items():
        is_reference = run == schema.REFERENCE_PARTITION
        name = format_reference_column(key) if is_reference else format_run_column(key, run)
        columns[name] = values
    return columns


def _to_partition(values: pd.Series) -> pd.Categorical:
    """Give the categories scanpy's ``str`` dtype, which files of older releases lack."""
    partition = pd.Categorical(values)
    if partition.categories.dtype == "str":
        return partition
    return partition.rename_categories(partition.categories.astype("str"))


def _read_cell_scores(adata: AnnData, key: str) -> dict[str, dict[str, np.ndarray]]:
    tables = {
        score: dict(load_into_memory(adata.obsm.get(format_score_key(key, score), {})).items())
        for score in CELL_SCORES
    }
    return {
        run: {score: table[run].to_numpy() for score, table in tables.items()}
        for run in tables[CELL_SCORES[0]]
        if all(run in table for table in tables.values())
    }


def _read_assignments(
    key: str, columns: Mapping[str, pd.Series], current_names: Mapping[str, str], labels: Labels
) -> pd.DataFrame | None:
    names = (format_column(key, name) for name in schema.ASSIGNMENT_COLUMNS)
    confidence, alternative = map(columns.get, names)
    if confidence is None or alternative is None:
        return None
    alternative = _rename_clusters(alternative.astype("category"), current_names, labels)
    return pd.DataFrame({"confidence": confidence.to_numpy(), "alternative": alternative})


def _select_analyses(entry: Mapping[str, Any], labels: Labels) -> dict[str, Mapping[str, Any]]:
    """Return the stored analyses, less those of a previous clustering."""
    digests = (entry["params"]["fingerprints"]["scored"], compute_digest(labels.codes))
    return {
        name: part
        for name, part in entry.items()
        if isinstance(part, Mapping) and schema.ANALYSIS_KEYS.issubset(part)
        if "annotation" in part["params"] or read_setting(part, "partition") in digests
    }


def _read_current_labels(
    adata: AnnData, params: Mapping[str, Any], scored: Labels
) -> Labels | None:
    """Return the reference column as it is now, or ``None`` if it is another partition."""
    if params["reference"] not in adata.obs.columns:
        return scored
    current = encode_labels(read_column(adata, params["reference"]))
    if "restrict_to" in params or "n_edited" in params.get("origin", {}):
        current = current.restrict(scored.codes >= 0)
    return current if np.array_equal(current.codes, scored.codes) else None


def _map_current_names(stored_names: pd.Index, scored: Labels, labels: Labels) -> dict[str, str]:
    """A cluster with no cells left keeps its name, unless another cluster has taken that name."""
    renamed, used_names = dict(zip(scored.names, labels.names, strict=True)), set(labels.names)
    return {
        name: renamed.get(name, f"{name} (removed)" if name in used_names else name)
        for name in stored_names
    }


def _rename_clusters(
    clusters: pd.Series, current_names: Mapping[str, str], labels: Labels
) -> pd.Categorical:
    """Apply ``current_names``, and order the categories as ``labels`` does, removed ones last."""
    names = dict.fromkeys(current_names.values())
    order = dict.fromkeys([*(name for name in labels.order if name in names), *names])
    renamed = clusters.array.rename_categories(current_names)
    return renamed.set_categories(pd.Index(list(order), dtype="str"))


def resolve_store(adata: AnnData, key: str, store: str | None) -> str:
    """Return ``store``, or else the slot that ``key`` has used so far, or else ``"obs"``."""
    return store or read_setting(get_recorded_params(adata, key), "store") or Store.OBS


def check_result_slots_free(
    adata: AnnData, key: str, perturbations: Iterable[str], runs: Iterable[str], store: str | None
) -> None:
    """Raise, before any work, the error that ``save_result`` would raise for an occupied slot."""
    columns = [format_score_key(key, score) for score in CELL_SCORES]
    columns += [format_column(key, name) for name in (*perturbations, *schema.ASSIGNMENT_COLUMNS)]
    if resolve_store(adata, key, store) == Store.OBS:
        columns += [format_reference_column(key), *(format_run_column(key, run) for run in runs)]
    check_slots_free(adata, key, ResultType.STABILITY, columns, schema.list_obsm_keys(key))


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
        partitions[schema.REFERENCE_PARTITION] = result.labels.to_categorical()
    obsm = {
        format_score_key(key, score): _build_score_table(result, score, adata.obs_names)
        for score in CELL_SCORES
    }
    if partitions:
        obsm[schema.format_partitions_key(key)] = pd.DataFrame(partitions, adata.obs_names)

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
            name: schema.encode_fields(info, schema.PERTURBATION_FIELDS)
            for name, info in result.perturbation_info.items()
        },
        "skipped": dict(result.skipped),
        "seed_control": result.seed_control,
        "n_cells": len(result.labels.codes),
        "sizes": np.array([result.sizes[name] for name in result.labels.order]),
        "min_jaccard": MIN_JACCARD,
        "store": store,
    }
    return {**result.analyses, "runs": result.runs, "clusters": result.matches, "params": params}
