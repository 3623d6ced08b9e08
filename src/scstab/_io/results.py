"""Read a stored stability result into a ``Result``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import compute_digest, load_into_memory
from .._core.labels import Labels, encode_labels
from .._core.staleness import Staleness
from .._core.states import CELL_SCORES, ResultType
from .._results.result import PerturbationInfo, Result
from .entries import IncompleteResultError, read_entry
from .fingerprints import Fingerprints, check_staleness
from .layout import list_result_keys
from .ownership import read_column_snapshots
from .references import decode_reference
from .schema import (
    ANALYSIS_KEYS,
    ASSIGNMENT_COLUMNS,
    PERTURBATION_FIELDS,
    REFERENCE_PARTITION,
    decode_fields,
    format_column,
    format_partitions_key,
    format_reference_column,
    format_run_column,
    format_score_key,
)
from .slots import read_column, read_setting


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
            name: PerturbationInfo(**decode_fields(record, PERTURBATION_FIELDS))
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
    for run, values in load_into_memory(adata.obsm.get(format_partitions_key(key), {})).items():
        is_reference = run == REFERENCE_PARTITION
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
    confidence, alternative = (columns.get(format_column(key, name)) for name in ASSIGNMENT_COLUMNS)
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
        if isinstance(part, Mapping) and ANALYSIS_KEYS.keys() <= part.keys()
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
