"""Load, validate, sample and digest arrays of any kind."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata.experimental.backed import Dataset2D
from fast_array_utils import types
from scipy import sparse

from .messages import format_count

TABLE_TYPES = (pd.DataFrame, Dataset2D)
"""A table in memory, and a lazy one."""
_ORDERED_NAMES = re.compile("pca|harmony|lsi|svd|diffmap|spectral", re.IGNORECASE)


def load_into_memory(value: Any) -> Any:
    """Load a backed, lazy or Dask value, or each value of a mapping. Return others unchanged."""
    match value:
        case Dataset2D():  # which is a Mapping too
            return value.to_memory()
        case Mapping():
            return {key: load_into_memory(item) for key, item in value.items()}
        case types.DaskArray():
            return value.compute()
        case types.H5Dataset() | types.ZarrArray():
            return value[...]
    return value.to_memory() if isinstance(value, types.CSDataset) else value


def load_dense(values: Any) -> np.ndarray:
    values = load_into_memory(values)
    return values.toarray() if sparse.issparse(values) else np.asarray(values)


def validate_coordinates(values: np.ndarray, source: str) -> np.ndarray:
    """Return ``values`` as contiguous float32. ``source`` names them in the error."""
    coordinates = np.ascontiguousarray(values, dtype=np.float32)
    if invalid_count := int((~np.isfinite(coordinates).all(axis=1)).sum()):
        raise ValueError(
            f"{source} has NaN or infinity for {format_count(invalid_count, 'cell')}. Compute it "
            "again, or drop those cells."
        )
    return coordinates


def has_ordered_columns(name: str, coordinates: np.ndarray) -> bool:
    """Return whether the columns are ordered by importance, as principal components are."""
    return bool(_ORDERED_NAMES.search(name) or (np.diff(coordinates.var(axis=0)) <= 0).all())


def sample_evenly(values: np.ndarray, size: int) -> np.ndarray:
    return values[:: max(1, len(values) // size)]


def sample_edges(matrix: sparse.csr_matrix, size: int) -> np.ndarray:
    """Return indices into ``matrix.data``. A fixed stride could hit one rank of every row."""
    return np.random.default_rng(0).choice(matrix.nnz, min(size, matrix.nnz), replace=False)


def get_row_indices(matrix: sparse.csr_matrix, row: int) -> np.ndarray:
    return matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]]


def compute_digest(*parts: np.ndarray | str) -> str:
    """Return a short hash. Cast arrays first, since saving and loading may change their dtype."""
    state = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        state.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data)
    return state.hexdigest()[:16]
