"""Store a search with its partitions, and read a sweep's partitions."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import load_dense, load_into_memory
from .._core.messages import quote_names
from .._core.names import reserve_unique_name
from .._core.states import ResultType
from .._io.commit import check_slots_free, commit_result
from .._io.entries import read_entry
from .._io.fingerprints import compute_fingerprints
from .._io.layout import list_result_slots
from .._io.ownership import list_managed_columns, read_column_snapshots
from .._io.references import encode_saved_reference, fingerprint_inputs
from .._io.schema import format_partitions_key
from .._runs.reference import Reference
from .execution import SearchOptions


def check_inputs_not_replaced(
    adata: AnnData, key: str, result_type: ResultType, columns: Iterable[str]
) -> None:
    """Raise if a new result cannot be stored under ``key``, or would remove one of ``columns``."""
    check_slots_free(adata, key, result_type)
    if replaced := set(columns).intersection(list_managed_columns(adata, key)):
        raise ValueError(
            f"{quote_names(sorted(replaced), 3)} belongs to the result {key!r}, which this call "
            "would replace. Choose another key_added=."
        )


def reserve_columns(adata: AnnData, key: str, names: Iterable[str]) -> list[str]:
    """Return a variant of each of ``names`` that overwrites no user-owned column."""
    columns = set(adata.obs.columns).difference(list_managed_columns(adata, key))
    taken = {str(name).casefold() for name in columns}
    return [reserve_unique_name(name, taken) for name in names]


def reserve_representation(adata: AnnData, name: str, coordinates: np.ndarray) -> str:
    """Return ``name`` if that ``.obsm`` entry equals ``coordinates``, and else a free variant."""
    if name in adata.obsm and np.array_equal(load_dense(adata.obsm[name]), coordinates):
        return name
    return reserve_unique_name(name, {taken.casefold() for taken in adata.obsm})


def save_search(
    options: SearchOptions,
    result_type: ResultType,
    entry: dict[str, Any],
    fingerprints: Mapping[str, Any],
    partitions: Mapping[str, Reference],
    *,
    in_obs: bool = True,
    coordinates: Mapping[str, np.ndarray] | None = None,
) -> AnnData | None:
    """Replace the stored search, and save ``partitions`` by column with their recipes.

    ``coordinates`` were computed for the partitions. They become user-owned, since a column that
    outlives the search still needs them.
    """
    adata, key, copy = options.adata, options.key_added, options.copy
    params = {name: value for name, value in entry["params"].items() if value is not None}
    added = {}
    if coordinates:
        added = compute_fingerprints(AnnData(obsm=coordinates), representations=coordinates)
    records, cached_inputs = {}, {}
    for reference in partitions.values():
        # Partitions that differ only in these parameters read the same inputs.
        sources = str(reference.parameters | dict.fromkeys(("resolution", "random_state")))
        if sources not in cached_inputs:
            cached_inputs[sources] = fingerprint_inputs(adata, reference) | added
        records[reference.name] = encode_saved_reference(adata, reference, cached_inputs[sources])
    obs = {name: reference.labels.to_categorical() for name, reference in partitions.items()}
    obsm = {}
    if not in_obs:
        obs, obsm = {}, {format_partitions_key(key): pd.DataFrame(obs, adata.obs_names)}
    values = entry | {"params": params}, fingerprints, obs, obsm, records
    return commit_result(adata, key, result_type, *values, unmanaged_obsm=coordinates, copy=copy)


def read_sweep_partitions(adata: AnnData, key: str) -> pd.DataFrame:
    """Return the partitions as they were scored, under the names in the table's ``column``."""
    names = list(read_entry(adata, key)["table"].index)
    slot = format_partitions_key(key)
    if slot in list_result_slots(adata, key)["obsm"] and slot in adata.obsm:
        return load_into_memory(adata.obsm[slot]).set_axis(names, axis=1).copy()
    snapshots = read_column_snapshots(adata, key)
    if missing := [name for name in names if name not in snapshots]:
        raise ValueError(
            f"The sweep's {quote_names(missing, 3)} has been removed or edited. Run "
            "scstab.tl.resolution_sweep again."
        )
    return pd.DataFrame({name: snapshots[name].array for name in names}, adata.obs_names, copy=True)
