"""Cluster labels of any type, as integer codes."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from natsort import natsorted

_MAX_SPARSE_LABELS = 100
"""With more distinct integers than this, a column that skips many values is a measurement."""


class Labels(NamedTuple):
    codes: np.ndarray
    """One per cell, numbered by first appearance, so nothing depends on names. -1 is missing."""
    names: list[str]
    """One per code."""
    order: list[str]
    """The names in the order of tables and plots."""

    def restrict(self, cell_mask: np.ndarray) -> Labels:
        """Return the labels with every cell outside ``cell_mask`` missing."""
        codes = np.where(cell_mask, self.to_categorical().codes, -1)
        return encode_labels(pd.Categorical.from_codes(codes, self.order))

    def isin(self, names: Iterable[str]) -> np.ndarray:
        """Return a mask of the cells that have one of ``names``."""
        return np.append(pd.Index(self.names).isin(list(names)), False)[self.codes]

    def get_ordered_codes(self) -> np.ndarray:
        return pd.Index(self.names).get_indexer(self.order)

    def is_ordered_by_size(self) -> bool:
        return bool((np.diff(self.to_categorical().value_counts().to_numpy()) <= 0).all())

    def is_numbered(self) -> bool:
        return all(map(str.isdecimal, self.names))

    def count_cells(self) -> dict[str, int]:
        counts = np.bincount(self.codes + 1, minlength=len(self.names) + 1)[1:]
        return dict(zip(self.names, counts.tolist(), strict=True))

    def to_categorical(self) -> pd.Categorical:
        categories = pd.Index(self.order, dtype="str")
        positions = np.append(categories.get_indexer(self.names), -1)
        return pd.Categorical.from_codes(positions[self.codes], categories)


class LabelOrigin(NamedTuple):
    """What qualifies the statement that a reference's pipeline made its labels."""

    clustering: Literal["stored", "replayed", "rerun", "standard"] = "stored"
    """Where the clusters of the first step come from: a column, a verified replay or a mere rerun
    of an overwritten column's record, or the standard pipeline."""
    alternatives: tuple[str, ...] = ()
    """The other columns that explain the labels equally well."""
    edited_cell_count: int = 0
    """The number of cells that have no score, because the steps do not explain their label."""
    edited_labels: tuple[str, ...] = ()
    """The labels that have only such cells."""


def to_numbered_categorical(partition: np.ndarray) -> pd.Categorical:
    """Return cluster numbers as scanpy stores them, with NaN for -1."""
    dtype = _make_numbered_dtype(int(partition.max()) + 1)
    return pd.Categorical.from_codes(partition, dtype=dtype)


@lru_cache(maxsize=256)
def _make_numbered_dtype(cluster_count: int) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index(np.arange(cluster_count).astype(str), dtype="str"))


def select_lineage(partition: np.ndarray, cell_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the clusters of ``partition`` that have most cells in ``cell_mask``."""
    bins = partition.astype(np.int64) + 1
    is_selected = 2 * np.bincount(bins, cell_mask) > np.bincount(bins)
    return is_selected[bins] & (partition >= 0)


def overlay_partition(partition: np.ndarray, subclusters: np.ndarray) -> np.ndarray:
    """Return ``partition`` with each cell that has one of ``subclusters`` moved into it."""
    offset = int(partition.max()) + 1
    return np.where(subclusters >= 0, subclusters.astype(np.int32) + offset, partition)


def factorize_labels(values: Any) -> tuple[np.ndarray, Any]:
    """Return codes by first appearance, with -1 for missing values, and the value of each code."""
    if not hasattr(values, "dtype"):
        values = pd.Series(list(values), dtype=object)
    if values.ndim != 1:
        raise ValueError(f"Labels must be one-dimensional, one per cell, not {values.shape}.")
    return pd.factorize(values)


def encode_labels(values: Any) -> Labels:
    codes, uniques = factorize_labels(values)
    # 1 and "1" are the same label once they are saved.
    text_codes, names = pd.factorize(np.array(list(map(_format_label, uniques)), dtype=object))
    if len(names) < len(uniques):
        codes = np.append(text_codes, -1)[codes]
    if isinstance(uniques.dtype, pd.CategoricalDtype):
        order = list(dict.fromkeys(map(_format_label, uniques.sort_values())))
    elif all(map(str.isdecimal, names)):
        order = sorted(names, key=int)  # natsorted's order, without its slow parsing
    else:
        order = natsorted(names)
    return Labels(codes.astype(np.int32), list(names), order)


def _format_label(value: Any) -> str:
    # One missing label turns a column of integers into floats.
    is_integer = isinstance(value, (float, np.floating)) and value.is_integer()
    return str(int(value) if is_integer else value)


def is_continuous(values: pd.Series) -> bool:
    """Return whether a column contains measurements, which may be counts, rather than labels."""
    if not pd.api.types.is_numeric_dtype(values) or pd.api.types.is_bool_dtype(values):
        return False
    unique = values.dropna().unique().astype(float)
    is_sparse = len(unique) > _MAX_SPARSE_LABELS and np.ptp(unique) > 1.2 * len(unique)
    return bool(is_sparse or (unique != np.round(unique)).any())
