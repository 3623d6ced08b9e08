"""Find a result's entry in ``.uns``, and read it in the current format."""

from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from anndata import AnnData

from .._core.arrays import compute_digest, load_into_memory
from .._core.messages import emit_warning, quote_names
from .._core.staleness import Staleness
from .._core.states import ResultType
from .fingerprints import check_staleness
from .layout import list_result_keys
from .migrations import migrate_entry
from .schema import BOOKKEEPING_PARAMS, REQUIRED_KEYS, format_default_key, format_snc_key
from .slots import check_anndata, get_recorded_params, read_codes, read_setting

_TOOL_NAMES = {ResultType.SWEEP: "resolution_sweep"}
"""The tool of each type of result, unless it has the name of the type."""


class IncompleteResultError(ValueError):
    """Too much of a result has been removed to read it."""

    def __init__(self, key: str) -> None:
        super().__init__(
            f"Parts of the result {key!r} have been removed. Run the scstab.tl tool again."
        )


class StoredEntry(NamedTuple):
    key: str
    entry: dict[str, Any]
    staleness: Staleness


def read_entry(adata: AnnData, key: str) -> dict[str, Any]:
    """Return ``uns[key]`` in the current format.

    ``anndata.concat(uns_merge=...)`` drops any key whose values differ, and any empty dictionary.
    """
    entry = load_into_memory(adata.uns[key])
    try:
        entry = migrate_entry(adata, key, entry)
        for path in REQUIRED_KEYS[entry["params"]["kind"]]:
            reduce(getitem, path.split("/"), entry)
    except KeyError as error:
        raise IncompleteResultError(key) from error
    return entry


def open_entry(adata: AnnData, key: str | None, result_type: ResultType) -> StoredEntry:
    """Read a result other than a stability result, and warn if it is stale."""
    key = find_result_key(adata, key, [result_type])
    entry = read_entry(adata, key)
    staleness = check_staleness(adata, entry["params"]["fingerprints"])
    warn_if_stale(staleness, key)
    return StoredEntry(key, entry, staleness)


def warn_if_stale(staleness: Staleness, key: str) -> None:
    for message in staleness.format_warnings(key):
        emit_warning(message)


def read_user_params(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the entry's parameters without those that only the store uses."""
    params = entry["params"]
    return {name: read_setting(params, name) for name in params if name not in BOOKKEEPING_PARAMS}


def find_result_key(
    adata: AnnData, key: str | None, result_types: Sequence[ResultType] = (ResultType.STABILITY,)
) -> str:
    """Resolve ``key``: a result's key, the name of what it scored, or ``None`` for the only one.

    ``None`` and names select among the first of ``result_types`` that has a match.
    """
    check_anndata(adata)
    all_keys = [stored for kind in result_types for stored in list_result_keys(adata, kind)]
    if key in all_keys:
        return str(key)
    for result_type in result_types:
        keys = list_matching_keys(adata, key, result_type)
        if key is not None and format_default_key(key) in keys:
            return format_default_key(key)
        if len(keys) == 1:
            return keys[0]
        if keys:
            raise ValueError(f"There are several results. Pass key=, one of {quote_names(keys)}.")
    if all_keys:
        raise ValueError(
            f"There is no result for {key!r}. Pass key=, one of {quote_names(all_keys)}."
        )
    tools = " or ".join(f"scstab.tl.{_TOOL_NAMES.get(kind, kind)}" for kind in result_types)
    raise ValueError(f"This AnnData has no {' or '.join(result_types)} result. Run {tools} first.")


def list_matching_keys(adata: AnnData, key: str | None, result_type: ResultType) -> list[str]:
    """Return the result ``key``, or those that scored that name, or else its partition."""
    keys = list_result_keys(adata, result_type)
    if key is None or key in keys:
        return keys if key is None else [key]
    params = {name: get_recorded_params(adata, name) for name in keys}
    named = [
        name
        for name in params
        if name == format_snc_key(key) or read_setting(params[name], "reference") == key
    ]
    if named or (codes := read_codes(adata, key)) is None:
        return named
    scored = {name: read_setting(params[name].get("fingerprints", {}), "scored") for name in params}
    return [name for name in params if scored[name] == compute_digest(codes)]
