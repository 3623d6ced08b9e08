"""Read and validate columns of ``.obs``."""

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import load_into_memory
from .._core.labels import Labels, encode_labels, is_continuous
from .._core.messages import quote_names
from .._core.recipe import Restriction
from .._core.states import ResultType
from .._io.layout import list_managed_slots
from .._io.slots import read_column


def read_labels(adata: AnnData, name: str, parameter: str) -> Labels:
    """Return a discrete ``.obs`` column. Errors name ``parameter``, the argument that chose it."""
    if not isinstance(name, str) or name not in adata.obs.columns:
        problem = "is not a column of .obs"
    elif is_continuous(values := read_column(adata, name)):
        problem = "is continuous, not a set of labels"
    elif not (labels := encode_labels(values)).names:
        problem = "has no labels: every value is missing"
    else:
        return labels
    choices = quote_names(list_label_columns(adata))
    raise ValueError(f"{parameter}={name!r} {problem}. Columns of labels: {choices}.")


def list_user_columns(adata: AnnData) -> list[str]:
    """Return the names of all columns except scstab's scores and runs. A sweep's are included."""
    managed = (
        list_managed_slots(adata, ResultType.STABILITY)["obs"]
        | list_managed_slots(adata, ResultType.SNC)["obs"]
    )
    return [name for name in adata.obs.columns if isinstance(name, str) and name not in managed]


def list_label_columns(adata: AnnData) -> list[str]:
    return [
        name for name in list_user_columns(adata) if not is_continuous(read_column(adata, name))
    ]


def restrict_labels(adata: AnnData, labels: Labels, restrict_to: Restriction | None) -> Labels:
    if restrict_to is None:
        return labels
    key, categories = restrict_to
    parent = read_labels(adata, key, "restrict_to")
    if unknown := [category for category in categories if category not in parent.names]:
        raise ValueError(
            f"restrict_to names {quote_names(unknown)}, but the categories of {key!r} are "
            f"{quote_names(parent.order)}."
        )
    return labels.restrict(parent.isin(categories))


def read_qc_column(adata: AnnData, name: str, parameter: str = "qc") -> np.ndarray | Labels:
    """Return numbers, with NaN where not finite, or else labels. Errors name ``parameter``."""
    if name not in adata.obs.columns:
        choices = quote_names(list_user_columns(adata))
        raise ValueError(f"{parameter}={name!r} is not a column of .obs. Choose from {choices}.")
    column = read_column(adata, name)
    if column.isna().all():
        return np.full(len(column), np.nan)
    if column.dtype.kind not in "fiu":
        return encode_labels(column)
    values = column.to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def read_user_obs(adata: AnnData) -> pd.DataFrame:
    managed = list_managed_slots(adata)["obs"]
    return load_into_memory(adata.obs).drop(columns=list(managed), errors="ignore")
