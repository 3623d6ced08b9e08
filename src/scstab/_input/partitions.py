"""Read partitions that were made elsewhere, and align them with the cells."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arguments import validate_list, validate_string
from .._core.labels import Labels, encode_labels, is_continuous
from .._core.messages import quote_names
from .._runs.runs import check_run_count
from .columns import read_labels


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
