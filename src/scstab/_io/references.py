"""Store and load checked recipes, in ``uns["scstab_references"]``."""

from collections.abc import Iterable, Mapping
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
from . import schema
from .fingerprints import Fingerprints, check_staleness, compute_fingerprints
from .migrations import migrate_reference
from .schema import REFERENCES_KEY, decode_fields, encode_fields, escape_key
from .slots import find_representation, get_recorded_params, read_column, read_setting


def encode_reference(reference: Reference) -> dict[str, Any]:
    record = encode_fields(reference, schema.REFERENCE_FIELDS)
    record |= encode_fields(reference.preprocessing, schema.PREPROCESSING_FIELDS)
    if reference.parameters:
        rows = {escape_key(name): row for name, row in reference.list_recipe_rows().items()}
        record["recipe"] = {name: row.value for name, row in rows.items()}
        record["recipe_source"] = {name: row.source for name, row in rows.items()}
        record["pipeline"] = encode_pipeline(reference.root.pipeline)
    if reference.origin != LabelOrigin():
        record["origin"] = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in encode_fields(reference.origin, schema.ORIGIN_FIELDS).items()
            if value
        }
    if reference.restrict_to is not None:
        column, categories = reference.restrict_to
        record["restrict_to"] = {"key": column, "categories": categories}
    if reference.steps:
        record["steps"] = {
            str(index): encode_reference(step.reference)
            | encode_fields(step, schema.STEP_FIELDS)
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
    settings = {key: read_setting(record, key) for key in record}
    fields = decode_fields(settings, schema.REFERENCE_FIELDS)
    if restriction := record.get("restrict_to"):
        fields["restrict_to"] = restriction["key"], list(map(str, restriction["categories"]))
    pipeline = decode_pipeline(settings.get("pipeline", "{}"))
    fields["preprocessing"] = Preprocessing(
        pipeline.preprocessing, **decode_fields(settings, schema.PREPROCESSING_FIELDS)
    )
    if any(isinstance(stage, UnavailableStage) for stage in pipeline.clustering.values()):
        fields["custom_clustering"] = pipeline.clustering
    origin = decode_fields(record.get("origin", {}), schema.ORIGIN_FIELDS)
    for key, value in origin.items():
        origin[key] = tuple(map(str, value)) if np.ndim(value) else read_setting(origin, key)
    fields["origin"] = LabelOrigin(**origin)
    step_records = record.get("steps", {})
    steps = tuple(_decode_step(step_records[key], labels) for key in sorted(step_records, key=int))
    return Reference(name, labels, parameters, steps=steps, **fields)


def _decode_step(record: Mapping[str, Any], final_labels: Labels) -> Step:
    """A result's record lacks the step's own labels, so ``final_labels`` stand in for them."""
    labels = final_labels
    if "codes" in record:
        names = list(map(str, record["names"]))
        labels = encode_labels(pd.Categorical.from_codes(record["codes"], names))
    fields = {attribute: read_setting(record, key) for key, attribute in schema.STEP_FIELDS.items()}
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
    params, keys = get_recorded_params(adata, name), ("resolution", "random_state", "n_iterations")
    return str([read_setting(params, key) for key in keys])


def _read_saved_record(adata: AnnData, name: str) -> dict[str, Any]:
    record = load_into_memory(adata.uns.get(REFERENCES_KEY, {}).get(escape_key(name), {}))
    is_complete = {"labels_fingerprint", "reproduced"} <= record.keys()
    return migrate_reference(adata, name, record) if is_complete else {}


def load_reference(adata: AnnData, name: str, labels: Labels) -> Reference | None:
    """Return what was saved for ``labels`` under ``name``, even if its inputs have changed."""
    return _match_record(adata, name, labels, _read_saved_record(adata, name))


def load_current_reference(adata: AnnData, name: str, labels: Labels) -> Reference | None:
    """Return what was saved for ``labels`` under ``name``, unless its inputs have changed."""
    record = _read_saved_record(adata, name)
    if (saved := _match_record(adata, name, labels, record)) is None:
        return None
    recipes = [stored.recipe for stored in saved.list_stored_references()]
    is_input_missing = not set(saved.list_columns()) <= set(adata.obs.columns) or any(
        (recipe.obsp and recipe.obsp not in adata.obsp)
        or (recipe.use_rep and find_representation(adata, recipe.use_rep) is None)
        for recipe in recipes
    )
    is_reclustered = record.get("recorded") not in (None, _format_clustering_record(adata, name))
    is_stale = saved.is_affected_by(check_staleness(adata, record["fingerprints"]))
    return None if is_input_missing or is_reclustered or is_stale else saved


def load_equivalent_references(adata: AnnData, name: str, labels: Labels) -> list[Reference]:
    """Return the current references that are saved for the same partition under other names."""
    digest = compute_digest(labels.codes)
    return [
        reference
        for key, record in adata.uns.get(REFERENCES_KEY, {}).items()
        if key != escape_key(name) and read_setting(record, "labels_fingerprint") == digest
        if (reference := load_current_reference(adata, key, labels))
    ]


def load_stated_steps(adata: AnnData, name: str, labels: Labels) -> tuple[Step, ...]:
    """Return the steps that were stated for ``name``, even if its labels or cells have changed."""
    if not (record := _read_saved_record(adata, name)):
        return ()
    saved = decode_reference(name, labels, record)
    is_certain = saved.origin.clustering == "stored" and not saved.origin.alternatives
    return saved.steps if saved.is_stated and is_certain else ()


def _match_record(
    adata: AnnData, name: str, labels: Labels, record: Mapping[str, Any]
) -> Reference | None:
    """Return the reference of ``record`` if ``labels``, or the part that it scored, are its own."""
    steps = record.get("steps", {}).values()
    if not record or any(len(step.get("codes", ())) != adata.n_obs for step in steps):
        return None
    saved = decode_reference(name, labels, record)
    if saved.restrict_to is None:
        options = [exclude_edited_cells(saved).labels if saved.origin.edited_cell_count else labels]
    else:
        (column, categories), codes = saved.restrict_to, record["restrict_to"].get("codes", [])
        options = [labels.restrict(np.isin(labels.codes, codes))]
        if column in adata.obs.columns:
            parent = encode_labels(read_column(adata, column))
            options.append(labels.restrict(parent.isin(categories)))
    for option in options:
        if compute_digest(option.codes) == record["labels_fingerprint"]:
            return replace(saved, labels=option)
    return None
