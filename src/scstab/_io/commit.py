"""Write a result atomically, and only to slots that are free or that it still manages."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import load_into_memory
from .._core.messages import emit_warning, ignore_duplicate_names, quote_names
from .._execute.copies import copy_adata
from .fingerprints import Fingerprints
from .layout import SlotNames, get_result_types, list_result_slots
from .ownership import (
    compute_column_digest,
    have_equal_values,
    list_managed_columns,
    list_reference_columns,
    mark_user_owned,
    read_column_snapshots,
)
from .schema import FORMAT_VERSION, REFERENCES_KEY, SLOTS, escape_key, format_snapshot_key
from .slots import check_anndata, read_setting

_MAX_OBS_COLUMNS = 3_900  # write_h5ad fails slightly above this, after overwriting the file
_VERSIONED_PACKAGES = ("scstab", "scanpy", "anndata", "igraph", "numba", "numpy")
_read_version = cache(version)


def check_writable_adata(adata: AnnData, copy: bool) -> None:
    check_anndata(adata)
    if adata.isbacked and (copy or adata.is_view):
        problem = (
            "copy=True cannot copy a backed AnnData" if copy else "This is a view of a backed file"
        )
        raise ValueError(
            f"{problem}. Write to the whole object in place, which leaves the file as it is, or "
            "load it first with adata.to_memory()."
        )


def validate_key(parameter: str, key: object) -> None:
    if not isinstance(key, str) or not key.strip(". ") or "/" in key or "\\" in key:
        raise ValueError(
            f"{parameter} must be text without a slash, or it cannot be saved: {key!r}."
        )


def check_slots_free(
    adata: AnnData, key: str, result_type: str, obs: Iterable[str] = (), obsm: Iterable[str] = ()
) -> None:
    """Raise if writing ``obs`` and ``obsm`` under ``key`` would overwrite any other data."""
    replaceable: SlotNames = {}
    if get_result_types(adata).get(key) == result_type:
        replaceable = list_result_slots(adata, key)
        replaceable["obs"] += read_column_snapshots(adata, key)
    requested = {"obs": set(obs), "obsm": {*obsm, format_snapshot_key(key)}, "uns": {key}}
    existing = {"obs": adata.obs.columns, "obsm": adata.obsm.keys(), "uns": adata.uns.keys()}
    for slot, names in requested.items():
        if occupied := sorted(names.intersection(existing[slot]) - set(replaceable.get(slot, ()))):
            raise ValueError(
                f"{quote_names(occupied, 3)} in .{slot} was not written by this result, and scstab "
                "will not overwrite it. Choose another key_added= or name=, or remove it."
            )
    if len(requested["obs"].union(existing["obs"])) > _MAX_OBS_COLUMNS:
        raise ValueError(
            f".obs would have more than {_MAX_OBS_COLUMNS:,} columns, the limit for write_h5ad. "
            "Pass store='obsm', ask for fewer runs, or remove a result with scstab.tl.clear."
        )


def commit_result(
    adata: AnnData,
    key: str,
    result_type: str,
    entry: dict[str, Any],
    fingerprints: Fingerprints,
    obs: Mapping[str, Any],
    obsm: Mapping[str, Any] | None = None,
    references: Mapping[str, Any] | None = None,
    *,
    unmanaged_obsm: Mapping[str, Any] | None = None,
    copy: bool,
) -> AnnData | None:
    """Replace the result under ``key``. Return the copy if ``copy`` is set, and else ``None``.

    ``unmanaged_obsm`` is written in the same transaction, but is not removed with the result.
    """
    obsm = dict(obsm or {})
    check_slots_free(adata, key, result_type, obs, obsm)
    removed = _list_removable_slots(adata, key)
    user_owned = set(obs).intersection(adata.obs.columns).difference(removed["obs"])
    if obs:
        snapshots = pd.DataFrame(obs, adata.obs_names, copy=True)
        obsm[format_snapshot_key(key)] = mark_user_owned(snapshots, user_owned)
        _warn_of_user_owned_columns(adata, key, snapshots[sorted(user_owned)])
    obs = {name: values for name, values in obs.items() if name not in user_owned}

    bookkeeping = {
        "kind": result_type,
        "format_version": FORMAT_VERSION,
        "fingerprints": fingerprints,
        "slots": _drop_empty_lists({"obs": list(obs), "obsm": list(obsm), "uns": [key]}),
        # The first element keeps the list from being empty, which would be saved as floats.
        "digests": ["", *(compute_column_digest(name, values) for name, values in obs.items())],
        "versions": {package: _read_version(package) for package in _VERSIONED_PACKAGES},
    }
    uns = {key: {**entry, "params": entry["params"] | bookkeeping}}
    uns |= _update_references(adata, removed["obs"], references or {})
    obsm.update(unmanaged_obsm or {})
    return _replace_slots(adata, removed, {"obs": obs, "obsm": obsm, "uns": uns}, copy)


def amend_result(
    adata: AnnData, key: str, parts: Mapping[str, Any], *, copy: bool
) -> AnnData | None:
    """Add ``parts`` to ``uns[key]``, and leave the rest of the result unchanged."""
    return _replace_slots(adata, {}, {"uns": {key: {**adata.uns[key], **parts}}}, copy)


def save_references(adata: AnnData, references: Mapping[str, Any], *, copy: bool) -> AnnData | None:
    return _replace_slots(adata, {}, {"uns": _update_references(adata, [], references)}, copy)


def save_coordinates(adata: AnnData, key: str, coordinates: np.ndarray) -> None:
    _replace_slots(adata, {}, {"obsm": {key: coordinates}}, copy=False)


@contextmanager
def restore_on_error(adata: AnnData) -> Iterator[None]:
    """Restore the slots that scstab writes after any exception, Ctrl-C included."""
    backup = adata.obs, dict(adata.obsm), dict(adata.uns)
    try:
        yield
    except BaseException:
        if not adata.is_view:  # A write turns a view into an actual object.
            adata.obs, adata.obsm, adata.uns = backup
        raise


def remove_results(
    adata: AnnData, keys: Iterable[str], *, recipes: bool, copy: bool
) -> AnnData | None:
    """Remove the results ``keys`` and, if ``recipes`` is set, all saved references."""
    results = [_list_removable_slots(adata, key) for key in keys]
    removed = {slot: [name for result in results for name in result[slot]] for slot in SLOTS}
    if recipes:
        removed["uns"].append(REFERENCES_KEY)
    uns = {} if recipes else _update_references(adata, removed["obs"], {})
    return _replace_slots(adata, removed, {"uns": uns}, copy)


def _drop_empty_lists(slots: SlotNames) -> SlotNames:
    return {slot: names for slot, names in slots.items() if names}


def _list_removable_slots(adata: AnnData, key: str) -> SlotNames:
    return list_result_slots(adata, key) | {"obs": list_managed_columns(adata, key)}


def _warn_of_user_owned_columns(adata: AnnData, key: str, columns: pd.DataFrame) -> None:
    snapshots = {} if columns.empty else read_column_snapshots(adata, key)
    stale_columns = [
        name
        for name, values in columns.items()
        if name not in snapshots or not have_equal_values(snapshots[name], values)
    ]
    if stale_columns:
        emit_warning(
            f"{quote_names(stale_columns, 3)} in .obs has been edited, renamed or scored, so it is "
            "left as it is. scstab.get reads the new values."
        )


def _update_references(
    adata: AnnData, removed_columns: list[str], added: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a new dictionary for ``.uns``, since a view shares nested ones with its parent."""
    if not added and REFERENCES_KEY not in adata.uns:
        return {}
    saved = adata.uns.get(REFERENCES_KEY, {})
    records = {name: record for name, record in saved.items() if name not in removed_columns}
    return {REFERENCES_KEY: records | {escape_key(name): record for name, record in added.items()}}


def _release_reference_columns(
    adata: AnnData, removed: SlotNames, uns: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return other results' snapshots and entries, with each scored column marked user-owned."""
    references = list_reference_columns(adata)
    references |= {
        read_setting(entry["params"], "reference") or ""
        for key, entry in uns.items()
        if key != REFERENCES_KEY
    }
    snapshots, entries = {}, {}
    for key in get_result_types(adata):
        slots, snapshot_key = list_result_slots(adata, key), format_snapshot_key(key)
        is_removed = key in removed["uns"] or snapshot_key in removed["obsm"]
        if is_removed or references.isdisjoint(slots["obs"]):
            continue
        if snapshot_key in adata.obsm:
            table = load_into_memory(adata.obsm[snapshot_key])
            snapshots[snapshot_key] = mark_user_owned(table, references)
        if key in adata.uns and key not in uns:
            slots["obs"] = [name for name in slots["obs"] if name not in references]
            params = {**adata.uns[key]["params"], "slots": _drop_empty_lists(slots)}
            entries[key] = {**adata.uns[key], "params": params}
    return snapshots, entries


def _replace_slots(
    adata: AnnData, removed: SlotNames, added: Mapping[str, Mapping[str, Any]], copy: bool
) -> AnnData | None:
    """Remove and add entries. Any exception, Ctrl-C included, restores the object."""
    adata = copy_adata(adata, None) if copy else adata
    removed = {slot: removed.get(slot, []) for slot in SLOTS}
    obs, obsm, uns = (added.get(slot, {}) for slot in SLOTS)
    snapshots, entries = _release_reference_columns(adata, removed, uns)
    obsm, uns = {**snapshots, **obsm}, _convert_enums({**entries, **uns})
    new_obs = load_into_memory(adata.obs).drop(columns=removed["obs"])
    if obs:
        new_obs = pd.concat([new_obs, pd.DataFrame(obs, index=new_obs.index)], axis=1)
    with restore_on_error(adata):
        with ignore_duplicate_names():
            adata.obs = new_obs  # first, because it turns a view into an actual object
        for slot, values in (("obsm", obsm), ("uns", uns)):
            mapping = getattr(adata, slot)
            for name in set(removed[slot]).intersection(mapping.keys()):
                del mapping[name]
            mapping.update(values)
    return adata if copy else None


def _convert_enums(value: Any) -> Any:
    """Replace each ``StrEnum`` in a nested dictionary by its value, which anndata can write."""
    if isinstance(value, dict):
        return {key: _convert_enums(item) for key, item in value.items()}
    return str(value) if isinstance(value, StrEnum) else value
