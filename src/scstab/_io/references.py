"""Store and load checked recipes, in ``uns["scstab_references"]``."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import compute_digest, load_into_memory
from .._core.labels import LabelOrigin, Labels, encode_labels
from .._core.recipe import Parameter
from .._core.states import Source
from .._reference.steps import exclude_edited_cells
from .._runs.reference import Preprocessing, Reference, Step
from ..stages._clustering import CLUSTERING_PARAMETERS
from ..stages._serialization import UnavailableStage, decode_pipeline, encode_pipeline
from .fingerprints import Fingerprints, check_staleness, compute_fingerprints
from .migrations import migrate_reference
from .schema import (
    ORIGIN_FIELDS,
    PREPROCESSING_FIELDS,
    REFERENCE_FIELDS,
    REFERENCES_KEY,
    STEP_FIELDS,
    decode_fields,
    encode_fields,
    escape_key,
)
from .slots import find_representation, get_recorded_params, read_column, read_setting


def encode_reference(reference: Reference) -> dict[str, Any]:
    record = encode_fields(reference, REFERENCE_FIELDS)
    record |= encode_fields(reference.preprocessing, PREPROCESSING_FIELDS)
    if reference.parameters:
        rows = {escape_key(name): row for name, row in reference.list_recipe_rows().items()}
        record["recipe"] = {name: row.value for name, row in rows.items()}
        record["recipe_source"] = {name: row.source for name, row in rows.items()}
        record["pipeline"] = encode_pipeline(reference.root.pipeline)
    if reference.origin != LabelOrigin():
        record["origin"] = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in encode_fields(reference.origin, ORIGIN_FIELDS).items()
            if value
        }
    if reference.restrict_to is not None:
        column, categories = reference.restrict_to
        record["restrict_to"] = {"key": column, "categories": categories}
    if reference.steps:
        record["steps"] = {
            str(index): encode_reference(step.reference)
            | encode_fields(step, STEP_FIELDS)
            | {"name": step.reference.name}
            for index, step in enumerate(reference.steps)
        }
    return record


def decode_reference(name: str, labels: Labels, record: Mapping[str, Any]) -> Reference:
    values = record.get("recipe", {})
    parameters = {
        parameter: Parameter(read_setting(values, parameter), Source(source))
        for parameter, source in record.get("recipe_source", {}).items()
        if parameter in values and parameter in CLUSTERING_PARAMETERS
    }
    restrict_to = None
    if restriction := record.get("restrict_to"):
        restrict_to = restriction["key"], list(map(str, restriction["categories"]))
    settings = {key: read_setting(record, key) for key in record}
    fields = decode_fields(settings, REFERENCE_FIELDS)
    pipeline = decode_pipeline(settings.get("pipeline", "{}"))
    fields["preprocessing"] = Preprocessing(
        pipeline.preprocessing, **decode_fields(settings, PREPROCESSING_FIELDS)
    )
    if any(isinstance(stage, UnavailableStage) for stage in pipeline.clustering.values()):
        fields["custom_clustering"] = pipeline.clustering
    origin = decode_fields(record.get("origin", {}), ORIGIN_FIELDS)
    for key, value in origin.items():
        origin[key] = tuple(map(str, value)) if np.ndim(value) else read_setting(origin, key)
    fields["origin"] = LabelOrigin(**origin)
    step_records = record.get("steps", {})
    steps = tuple(_decode_step(step_records[key], labels) for key in sorted(step_records, key=int))
    return Reference(name, labels, parameters, restrict_to=restrict_to, steps=steps, **fields)


def _decode_step(record: Mapping[str, Any], final_labels: Labels) -> Step:
    """A result's record lacks the step's own labels, so ``final_labels`` stand in for them."""
    labels = final_labels
    if "codes" in record:
        names = list(map(str, record["names"]))
        labels = encode_labels(pd.Categorical.from_codes(record["codes"], names))
    fields = decode_fields({key: read_setting(record, key) for key in STEP_FIELDS}, STEP_FIELDS)
    reference = decode_reference(record["name"], labels, record)
    return Step(reference, object_record=record.get("object"), **fields)


def encode_saved_reference(
    adata: AnnData, reference: Reference, fingerprints: Fingerprints | None = None
) -> dict[str, Any]:
    """Return the record of ``reference``. Pass the ``fingerprints`` of its inputs if known."""
    codes = reference.labels.codes
    record: dict[str, Any] = encode_reference(reference) | {
        "labels_fingerprint": compute_digest(codes),
        "recorded": _format_clustering_record(adata, reference.name),
        "fingerprints": fingerprints or fingerprint_inputs(adata, reference),
    }
    for step, step_record in zip(reference.steps, record.get("steps", {}).values(), strict=True):
        labels = step.reference.labels
        step_record |= {"codes": labels.to_categorical().codes, "names": labels.order}
        if step.object_record is not None:
            step_record["object"] = step.object_record
    if reference.restrict_to is not None:
        # Codes identify the subclusters after they or their parents are renamed.
        all_codes = encode_labels(read_column(adata, reference.name)).codes
        record["restrict_to"]["codes"] = np.unique(all_codes[codes >= 0])
    return record


def fingerprint_inputs(
    adata: AnnData, reference: Reference, *representations: str, columns: Iterable[str] = ()
) -> dict[str, Any]:
    """Return the fingerprints of what the recipe reads, ``representations`` and ``columns``."""
    recipes = [stored.recipe for stored in reference.list_stored_references()]
    return compute_fingerprints(
        adata,
        labels=[*reference.list_columns(), *columns],
        graphs=[recipe.obsp for recipe in recipes],
        representations=[*(recipe.use_rep for recipe in recipes), *representations],
    )


def _format_clustering_record(adata: AnnData, name: str) -> str:
    params = get_recorded_params(adata, name)
    return str(
        [read_setting(params, key) for key in ("resolution", "random_state", "n_iterations")]
    )


def _read_saved_record(adata: AnnData, name: str) -> dict[str, Any] | None:
    record = load_into_memory(adata.uns.get(REFERENCES_KEY, {}).get(escape_key(name), {}))
    if not {"labels_fingerprint", "reproduced"} <= record.keys():
        return None
    return migrate_reference(adata, name, record)


def load_reference(adata: AnnData, name: str, labels: Labels) -> Reference | None:
    """Return what was saved for ``labels`` under ``name``, even if its inputs have changed."""
    if (record := _read_saved_record(adata, name)) is None:
        return None
    if any(len(step.get("codes", ())) != adata.n_obs for step in record.get("steps", {}).values()):
        return None
    saved = decode_reference(name, labels, record)
    for candidate in _iterate_restricted_labels(adata, saved, record):
        if compute_digest(candidate.codes) == record["labels_fingerprint"]:
            return replace(saved, labels=candidate)
    return None


def load_stated_steps(adata: AnnData, name: str, labels: Labels) -> tuple[Step, ...]:
    """Return the steps that were stated for ``name``, even if its labels or cells have changed."""
    record = _read_saved_record(adata, name)
    saved = record and decode_reference(name, labels, record)
    if not (saved and saved.is_stated):
        return ()
    return (
        saved.steps if saved.origin.clustering == "stored" and not saved.origin.alternatives else ()
    )


def _iterate_restricted_labels(
    adata: AnnData, saved: Reference, record: Mapping[str, Any]
) -> Iterator[Labels]:
    """Yield the labels as they may have been scored: restricted by codes, then by parent names."""
    if saved.restrict_to is None:
        yield exclude_edited_cells(saved).labels if saved.origin.edited_cell_count else saved.labels
        return
    yield saved.labels.restrict(np.isin(saved.labels.codes, record["restrict_to"].get("codes", [])))
    column, categories = saved.restrict_to
    if column in adata.obs.columns:
        yield saved.labels.restrict(encode_labels(read_column(adata, column)).isin(categories))


def load_current_reference(adata: AnnData, name: str, labels: Labels) -> Reference | None:
    """Return what was saved for ``labels`` under ``name``, unless its inputs have changed."""
    saved, record = load_reference(adata, name, labels), _read_saved_record(adata, name)
    if saved is None or record is None:
        return None
    staleness = check_staleness(adata, record["fingerprints"])
    is_stale = saved.is_affected_by(staleness) or _is_input_missing(adata, saved)
    clustering_record = _format_clustering_record(adata, name)
    is_reclustered = record.get("recorded", clustering_record) != clustering_record
    return None if is_stale or is_reclustered else saved


def _is_input_missing(adata: AnnData, reference: Reference) -> bool:
    recipes = [stored.recipe for stored in reference.list_stored_references()]
    return not set(reference.list_columns()) <= set(adata.obs.columns) or any(
        (recipe.obsp and recipe.obsp not in adata.obsp)
        or (recipe.use_rep and find_representation(adata, recipe.use_rep) is None)
        for recipe in recipes
    )


def load_equivalent_references(adata: AnnData, name: str, labels: Labels) -> list[Reference]:
    """Return the current references that are saved for the same partition under other names."""
    digest = compute_digest(labels.codes)
    other_names = [
        other_name
        for other_name, record in adata.uns.get(REFERENCES_KEY, {}).items()
        if other_name != escape_key(name) and read_setting(record, "labels_fingerprint") == digest
    ]
    references = (load_current_reference(adata, other_name, labels) for other_name in other_names)
    return [reference for reference in references if reference is not None]
