"""Decide which ``.obs`` columns scstab manages, and which are user-owned.

A column is managed while it equals its snapshot in ``.obsm`` and has not been scored as a
reference. The snapshot follows the cells through subsetting and concatenation, unlike a digest.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import compute_digest, load_into_memory
from .._core.states import ResultType
from .layout import find_orphaned_keys, list_result_keys, list_result_slots
from .migrations import list_intact_partitions, list_unedited_columns
from .schema import USER_OWNED_SUFFIX, format_default_key, format_snapshot_key
from .slots import get_recorded_params, read_column, read_setting


def mark_user_owned(snapshots: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Mark the columns ``names`` in the snapshot table itself, which outlasts ``.uns``."""
    return snapshots.rename(columns={name: name + USER_OWNED_SUFFIX for name in names})


def read_column_snapshots(adata: AnnData, key: str) -> dict[str, pd.Series]:
    """Return the ``.obs`` columns of ``key`` as they were written, ignoring later edits."""
    if (snapshot_key := format_snapshot_key(key)) in adata.obsm:
        snapshots = load_into_memory(adata.obsm[snapshot_key])
        return {name.removesuffix(USER_OWNED_SUFFIX): values for name, values in snapshots.items()}
    names = [*_list_unchanged_columns(adata, key), *list_intact_partitions(adata, key)]
    return {name: read_column(adata, name) for name in names}


def list_managed_columns(adata: AnnData, key: str) -> list[str]:
    """Return the ``.obs`` columns of ``key`` that may be removed or overwritten."""
    references = list_reference_columns(adata)
    return [name for name in _list_unchanged_columns(adata, key) if name not in references]


def list_user_owned_columns(adata: AnnData, key: str) -> set[str]:
    """Return the ``.obs`` columns that ``key`` wrote and the user has since edited or scored."""
    written = {*list_result_slots(adata, key)["obs"], *read_column_snapshots(adata, key)}
    return written.intersection(adata.obs.columns).difference(list_managed_columns(adata, key))


def list_reference_columns(adata: AnnData) -> set[str]:
    """Return the name of every column that a stability result scored."""
    keys, orphans = list_result_keys(adata, ResultType.STABILITY), find_orphaned_keys(adata)
    recorded = {read_setting(get_recorded_params(adata, key), "reference") for key in keys}
    return recorded | {
        name for name in adata.obs.columns if format_default_key(str(name)) in orphans
    }


def _list_unchanged_columns(adata: AnnData, key: str) -> list[str]:
    names = [name for name in list_result_slots(adata, key)["obs"] if name in adata.obs.columns]
    obs = {name: read_column(adata, name) for name in names}
    if (snapshot_key := format_snapshot_key(key)) in adata.obsm:
        snapshots = load_into_memory(adata.obsm[snapshot_key])
        names = [name for name in names if name in snapshots]
        return [name for name in names if have_equal_values(obs[name], snapshots[name])]
    # Users clear .obsm to shrink a file. The digests still apply while the cells are unchanged.
    if "digests" in (params := get_recorded_params(adata, key)):
        digests = set(load_into_memory(params["digests"]))
        return [name for name in names if compute_column_digest(name, obs[name]) in digests]
    return list_unedited_columns(adata, key, names) if names else []


def have_equal_values(first: pd.Series, second: pd.Series) -> bool:
    is_identical = first.array.equals(second.array)  # much faster than the digests
    return is_identical or compute_column_digest("", first) == compute_column_digest("", second)


def compute_column_digest(name: str, values: Any) -> str:
    """Digest the values, ignoring what saving and subsetting do to dtypes and categories."""
    if values.dtype.kind == "f":
        return compute_digest(name, np.nan_to_num(np.asarray(values, np.float32), nan=-1))
    labels = pd.Categorical(values)
    checksums = [zlib.crc32(str(category).encode()) for category in labels.categories]
    return compute_digest(name, np.array([*checksums, 1], np.uint32).take(labels.codes))
