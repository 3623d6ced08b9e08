"""Read the clusterings behind published labels, from this object or from one of their own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import load_dense, load_into_memory
from .._core.labels import Labels, encode_labels
from .._core.messages import format_count, quote_names
from .._io.slots import get_recorded_params, read_setting
from .columns import read_labels
from .representations import list_clustering_representations

_VAR_COLUMNS = ("highly_variable", "highly_variable_nbatches")


def align_second_object(adata: AnnData, subset: AnnData, step_title: str) -> np.ndarray:
    """Return the row in ``adata`` of each cell of ``subset``, matched by name."""
    for cells, owner in ((adata, "adata"), (subset, "its object")):
        if cells.obs_names.has_duplicates:
            duplicates = quote_names(cells.obs_names[cells.obs_names.duplicated()].unique(), 3)
            raise ValueError(
                f"{step_title} is matched by cell name, but {owner} has duplicates, such as "
                f"{duplicates}. Call obs_names_make_unique before you subset."
            )
    rows = adata.obs_names.get_indexer(subset.obs_names)
    if (rows < 0).any():
        raise ValueError(
            f"{step_title} has {format_count(int((rows < 0).sum()), 'cell')} that adata lacks, "
            f"such as {quote_names(subset.obs_names[rows < 0], 3)}; adata has names such as "
            f"{quote_names(adata.obs_names[:3])}. Give both objects the same obs_names."
        )
    return rows


def read_subset_labels(subset: AnnData, column: str, rows: np.ndarray, cell_count: int) -> Labels:
    """Return a column of ``subset`` for all cells, missing outside ``rows``."""
    categorical = read_labels(subset, column, "steps").to_categorical()
    codes = np.full(cell_count, -1)
    codes[rows] = categorical.codes
    return encode_labels(pd.Categorical.from_codes(codes, categorical.categories))


def record_second_object(subset: AnnData, order: np.ndarray, use_rep: str) -> dict[str, Any]:
    """Return the coordinates of the cells ``order``, and the records of how they were computed.

    The expression is not kept, since the runs read it from the scored object.
    """
    names = dict.fromkeys([use_rep, *list_clustering_representations(subset)])
    obsm = {
        name: load_dense(subset.X if name == "X" else subset.obsm[name])[order].astype(np.float32)
        for name in names
        if "/" not in name
    }
    uns: dict[str, Any] = {}
    var_columns = list(_VAR_COLUMNS)
    for key in ("pca", *obsm):
        params = get_recorded_params(subset, key)
        values = {name: read_setting(params, name) for name in ("zero_center", "mask_var")}
        if recorded := {name: value for name, value in values.items() if value is not None}:
            uns[key] = {"params": recorded}
        if isinstance(values["mask_var"], str):
            var_columns.append(values["mask_var"])
    for key, name in (("log1p", "base"), ("hvg", "flavor")):
        if (value := read_setting(subset.uns.get(key, {}), name)) is not None:
            uns[key] = {name: value}
    var = load_into_memory(subset.var)
    return {
        "var": var[var.columns.intersection(var_columns)].copy(),
        "obsm": obsm,
        "varm": {key: load_dense(subset.varm[key]) for key in ("PCs", *obsm) if key in subset.varm},
        "uns": uns,
    }


def restore_second_object(record: Mapping[str, Any]) -> AnnData:
    """Return the record of ``record_second_object`` as an AnnData without expression."""
    cell_count = len(next(iter(record["obsm"].values())))
    obs = pd.DataFrame(index=np.arange(cell_count).astype(str))
    slots: dict[str, Any] = {slot: dict(record.get(slot, {})) for slot in ("obsm", "varm", "uns")}
    return AnnData(obs=obs, var=record["var"].copy(), **slots)
