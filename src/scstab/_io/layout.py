"""Find the results in an AnnData, and the slots that each one wrote."""

import re
from collections.abc import Collection

from anndata import AnnData

from .._core.arrays import TABLE_TYPES, load_into_memory
from .._core.states import ResultType
from . import schema
from .slots import get_recorded_params, read_setting

type SlotNames = dict[str, list[str]]
"""The names of some entries, by ``"obs"``, ``"obsm"`` and ``"uns"``."""


def list_result_keys(adata: AnnData, result_type: str | None = None) -> list[str]:
    """Return the keys of the results of one ``ResultType``, by default of all."""
    return [
        key
        for key in adata.uns
        if {"format_version", "kind", "slots"} <= set(params := get_recorded_params(adata, key))
        # Otherwise it is a copy that the user stored under another key.
        and key in load_into_memory(params["slots"].get("uns", ()))
        and result_type in (None, read_setting(params, "kind"))
    ]


def get_result_types(adata: AnnData) -> dict[str, str]:
    """Return the type of every result by its key, orphans included."""
    keys = list_result_keys(adata)
    types = {key: read_setting(get_recorded_params(adata, key), "kind") for key in keys}
    return types | find_orphaned_keys(adata)


def find_orphaned_keys(adata: AnnData) -> dict[str, str]:
    """Return the type of each result whose ``.uns`` entry is lost, as after ``anndata.concat``."""
    stored_keys = list_result_keys(adata)
    tables = {
        name: list(map(str, table.columns))
        for name, table in adata.obsm.items()
        if isinstance(table, TABLE_TYPES)
    }
    types: dict[str, str] = {}
    for name, columns in tables.items():
        has_labels = schema.format_snapshot_key(name) in tables or (
            schema.format_reference_column(name) in adata.obs.columns
        )
        if has_labels and tables.get(schema.format_score_key(name, "ecs")) == columns:
            types[name] = ResultType.STABILITY
        elif name.startswith(schema.SNAPSHOT_PREFIX):
            key = name.removeprefix(schema.SNAPSHOT_PREFIX)
            types.setdefault(key, _classify_snapshot(key, columns))
        elif _is_sweep_table(name, columns):
            types.setdefault(name.removesuffix(schema.PARTITIONS_SUFFIX), ResultType.SWEEP)
    return {key: result_type for key, result_type in types.items() if key not in stored_keys}


def _classify_snapshot(key: str, columns: list[str]) -> ResultType:
    if any(column.endswith("_steadiness") for column in columns):
        return ResultType.SNC
    is_named_by_key = columns in ([key], [key + schema.USER_OWNED_SUFFIX])
    return ResultType.GRID_SEARCH if is_named_by_key else ResultType.SWEEP


def _is_sweep_table(name: str, columns: Collection[str]) -> bool:
    if (key := name.removesuffix(schema.PARTITIONS_SUFFIX)) == name or not len(columns):
        return False
    pattern = re.compile(re.escape(key) + schema.RESOLUTION_SUFFIX)
    return all(pattern.fullmatch(str(column)) for column in columns)


def list_result_slots(adata: AnnData, key: str) -> SlotNames:
    """Return what the result under ``key`` wrote and still manages, or nothing if there is none."""
    params, slots = get_recorded_params(adata, key), {}
    if key in list_result_keys(adata):
        slots = load_into_memory(params["slots"])
    elif result_type := find_orphaned_keys(adata).get(key):
        snapshot_key, table_key = schema.format_snapshot_key(key), key + schema.PARTITIONS_SUFFIX
        slots = {"obsm": [snapshot_key], "uns": [key] if "format_version" in params else []}
        if result_type == ResultType.STABILITY:
            slots["obsm"] = schema.list_obsm_keys(key)
        elif _is_sweep_table(table_key, getattr(adata.obsm.get(table_key), "columns", ())):
            slots["obsm"].append(table_key)
        # Nothing records any more whether the user chose a search's partition, so none is managed.
        if result_type not in (ResultType.SWEEP, ResultType.GRID_SEARCH):
            written = getattr(adata.obsm.get(snapshot_key), "columns", adata.obs.columns)
            names = (name for name in adata.obs.columns if name in written)
            slots["obs"] = [name for name in names if f"{name}_".startswith(f"{key}_")]
    return {slot: list(map(str, slots.get(slot, ()))) for slot in schema.SLOTS}


def list_managed_slots(adata: AnnData, *result_types: str) -> dict[str, set[str]]:
    """Return the entries of all results of ``result_types``, by default of all."""
    results = [
        list_result_slots(adata, key)
        for key, result_type in get_result_types(adata).items()
        if not result_types or result_type in result_types
    ]
    return {slot: {name for result in results for name in result[slot]} for slot in schema.SLOTS}
