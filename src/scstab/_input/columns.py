"""Read and validate columns of ``.obs``, and partitions that were made elsewhere."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arguments import validate_list, validate_string
from .._core.arrays import load_into_memory
from .._core.labels import Labels, encode_labels, is_continuous
from .._core.messages import quote_names
from .._core.recipe import Restriction
from .._core.states import ResultType
from .._io.layout import list_managed_slots
from .._io.slots import read_column
from .._runs.runs import check_run_count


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
    columns = list_user_columns(adata)
    choices = quote_names(key for key in columns if not is_continuous(read_column(adata, key)))
    raise ValueError(f"{parameter}={name!r} {problem}. Columns of labels: {choices}.")


def list_user_columns(adata: AnnData) -> list[str]:
    """Return the names of all columns except scstab's scores and runs. A sweep's are included."""
    managed = list_managed_slots(adata, ResultType.STABILITY, ResultType.SNC)["obs"]
    return [name for name in adata.obs.columns if isinstance(name, str) and name not in managed]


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
    """Return numbers, or else labels. Errors name ``parameter``."""
    if name not in adata.obs.columns:
        choices = quote_names(list_user_columns(adata))
        raise ValueError(f"{parameter}={name!r} is not a column of .obs. Choose from {choices}.")
    column = read_column(adata, name)
    if column.isna().all():
        return np.full(len(column), np.nan)
    return read_numbers(adata, name) if is_numeric(adata, name) else encode_labels(column)


def is_numeric(adata: AnnData, name: str) -> bool:
    is_column = isinstance(name, str) and name in adata.obs.columns
    return is_column and read_column(adata, name).dtype.kind in "fiu"


def read_numbers(adata: AnnData, name: str) -> np.ndarray:
    """Return a numeric column, with NaN where it is not finite."""
    numbers = read_column(adata, name).to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def read_user_obs(adata: AnnData) -> pd.DataFrame:
    managed = list_managed_slots(adata)["obs"]
    return load_into_memory(adata.obs).drop(columns=list(managed), errors="ignore")


def read_partitions(
    adata: AnnData, partitions: str | Iterable[str] | pd.Series | pd.DataFrame
) -> list[tuple[str, Labels]]:
    if isinstance(partitions, pd.Series):
        partitions = partitions.to_frame(
            "partition" if partitions.name is None else partitions.name
        )
    if not isinstance(partitions, pd.DataFrame):
        if isinstance(partitions, np.ndarray | pd.Categorical) and len(partitions) == adata.n_obs:
            raise TypeError(
                "partitions must be names of .obs columns, or a Series or DataFrame indexed by "
                "cell name. For an array, pass pd.Series(labels, index=adata.obs_names)."
            )
        names = validate_list(
            "partitions", [] if partitions is None else partitions, validate_string
        )
        check_run_count(len(names))
        return [(name, read_labels(adata, name, "partitions")) for name in names]
    if not len(partitions.columns):
        raise ValueError("partitions is empty. Give at least one column of labels.")
    check_run_count(len(partitions.columns))
    aligned = _align_cells(partitions, adata.obs_names)
    for title, values in aligned.items():
        if is_continuous(values):
            raise ValueError(f"The partition {title!r} is continuous, not a set of labels.")
    return [(str(title), encode_labels(values)) for title, values in aligned.items()]


def _align_cells(partitions: pd.DataFrame, cells: pd.Index) -> pd.DataFrame:
    names = partitions.index.astype(str)
    if names.equals(cells):
        return partitions
    examples = (
        f"The partitions name {quote_names(names[:3])}, and adata names {quote_names(cells[:3])}."
    )
    for side, index in (("partitions", names), ("adata", cells)):
        if index.has_duplicates:
            raise ValueError(
                f"Cannot align cells by name: {side} has duplicates, such as "
                f"{quote_names(index[index.duplicated()].unique()[:3])}. {examples} Make the names "
                "unique, or store the labels in .obs and pass the column's name."
            )
    if not names.isin(cells).any():
        raise ValueError(
            f"The partitions share no cell names with adata. {examples} Index them alike."
        )
    return partitions.set_axis(names).reindex(cells)
