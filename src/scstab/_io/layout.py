"""Find the results in an AnnData, and the slots that each one wrote."""

import re

from anndata import AnnData

from .._core.arrays import load_into_memory
from .._core.states import ResultType
from .schema import (
    RESOLUTION_SUFFIX,
    SLOTS,
    SNAPSHOT_PREFIX,
    USER_OWNED_SUFFIX,
    format_partitions_key,
    format_reference_column,
    format_score_key,
    format_snapshot_key,
    list_obsm_keys,
)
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


def find_orphaned_keys(adata: AnnData) -> dict[str, str]:
    """Return the type of each result whose ``.uns`` entry is lost, as after ``anndata.concat``."""
    tables = {name: table for name, table in adata.obsm.items() if hasattr(table, "columns")}
    types: dict[str, str] = {}
    for name, table in tables.items():
        ecs = tables.get(format_score_key(name, "ecs"))
        has_labels = (
            format_reference_column(name) in adata.obs.columns
            or format_snapshot_key(name) in tables
        )
        if ecs is not None and list(ecs.columns) == list(table.columns) and has_labels:
            types[name] = ResultType.STABILITY
        elif name.startswith(SNAPSHOT_PREFIX):
            key = name.removeprefix(SNAPSHOT_PREFIX)
            types.setdefault(key, _classify_snapshot(key, list(map(str, table.columns))))
        elif _has_sweep_partitions(adata, key := name.removesuffix(format_partitions_key(""))):
            types.setdefault(key, ResultType.SWEEP)
    stored_keys = list_result_keys(adata)
    return {key: result_type for key, result_type in types.items() if key not in stored_keys}


def _classify_snapshot(key: str, columns: list[str]) -> ResultType:
    if any(column.endswith("_steadiness") for column in columns):
        return ResultType.SNC
    is_named_by_key = columns in ([key], [key + USER_OWNED_SUFFIX])
    return ResultType.GRID_SEARCH if is_named_by_key else ResultType.SWEEP


def _has_sweep_partitions(adata: AnnData, key: str) -> bool:
    columns = getattr(adata.obsm.get(format_partitions_key(key)), "columns", ())
    pattern = re.compile(re.escape(key) + RESOLUTION_SUFFIX)
    return len(columns) > 0 and all(pattern.fullmatch(str(name)) for name in columns)


def get_result_types(adata: AnnData) -> dict[str, str]:
    """Return the type of every result by its key, orphans included."""
    types = {
        key: read_setting(get_recorded_params(adata, key), "kind")
        for key in list_result_keys(adata)
    }
    return types | find_orphaned_keys(adata)


def list_result_slots(adata: AnnData, key: str) -> SlotNames:
    """Return what the result under ``key`` wrote and still manages, or nothing if there is none."""
    if key in list_result_keys(adata):
        slots = load_into_memory(get_recorded_params(adata, key)["slots"])
        return {slot: list(map(str, slots.get(slot, ()))) for slot in SLOTS}
    result_type = find_orphaned_keys(adata).get(key)
    if result_type is None:
        return {slot: [] for slot in SLOTS}
    return _list_orphaned_slots(adata, key, result_type)


def _list_orphaned_slots(adata: AnnData, key: str, result_type: str) -> SlotNames:
    obsm = [format_snapshot_key(key)]
    if result_type == ResultType.STABILITY:
        obsm = list_obsm_keys(key)
    elif _has_sweep_partitions(adata, key):
        obsm.append(format_partitions_key(key))
    # Nothing records any more whether the user chose such a partition, so none is managed.
    obs = []
    if result_type not in (ResultType.SWEEP, ResultType.GRID_SEARCH):
        snapshot = adata.obsm.get(format_snapshot_key(key))
        written = getattr(snapshot, "columns", adata.obs.columns)
        obs = [
            name
            for name in adata.obs.columns
            if f"{name}_".startswith(f"{key}_") and name in written
        ]
    has_partial_entry = "format_version" in get_recorded_params(adata, key)
    return {"obs": obs, "obsm": obsm, "uns": [key] if has_partial_entry else []}


def list_managed_slots(adata: AnnData, result_type: str | None = None) -> dict[str, set[str]]:
    """Return the entries of all results of one ``ResultType``, by default of all."""
    results = [
        list_result_slots(adata, key)
        for key, stored_type in get_result_types(adata).items()
        if result_type in (None, stored_type)
    ]
    return {slot: {name for result in results for name in result[slot]} for slot in SLOTS}
