"""Store a grid search, with the partition of one of its rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis.sweep.grid_search import RowPartition
from .._analysis.sweep.subject import build_reference
from .._core.arrays import load_dense
from .._core.messages import emit_warning
from .._core.names import reserve_unique_name
from .._core.recipe import Parameter
from .._core.states import ResultType, Source
from .._execute.copies import copy_adata
from .commit import commit_result
from .fingerprints import compute_fingerprints
from .references import encode_saved_reference
from .sweeps import list_taken_columns


def save_grid_search(
    adata: AnnData,
    key: str,
    table: pd.DataFrame,
    params: Mapping[str, Any],
    partition: RowPartition | None,
    *,
    copy: bool,
) -> AnnData | None:
    """Replace the stored search. ``params["recipe"]`` has the parameters that all rows share."""
    adata = copy_adata(adata, None) if copy else adata
    params = {name: value for name, value in params.items() if value is not None}
    fingerprints = compute_fingerprints(
        adata,
        labels=[params.get("batch"), params.get("annotation"), params["recipe"].get("graph_batch")],
        representations=table["use_rep"],
    )
    obs, references = {}, {}
    if partition is not None:
        column, use_rep = _reserve_column(adata, key), _store_coordinates(adata, partition)
        values = {
            **params["recipe"],
            "use_rep": use_rep,
            "n_pcs": partition.setting.n_pcs,
            "n_neighbors": partition.setting.n_neighbors,
        }
        parameters = {name: Parameter(value, Source.RECORDED) for name, value in values.items()}
        reference = build_reference(
            column, partition.clustering, parameters, is_exact=partition.rerun.is_identical
        )
        obs[column] = reference.labels.to_categorical()
        # The user asked for this clustering, so tools find it without being given its name.
        reference = replace(reference, ari=partition.rerun.ari(), is_stated=True)
        references[column] = encode_saved_reference(adata, reference)
        params |= {"row": partition.row, "column": column, "row_use_rep": use_rep}
    entry = {"table": table, "params": params}
    commit_result(
        adata, key, ResultType.GRID_SEARCH, entry, fingerprints, obs, {}, references, copy=False
    )
    return adata if copy else None


def _reserve_column(adata: AnnData, key: str) -> str:
    column = reserve_unique_name(key, list_taken_columns(adata, key))
    if column != key:
        emit_warning(
            f"obs[{key!r}] was written, edited or scored by you, so it is left as it is. The new "
            f"labels are in obs[{column!r}]."
        )
    return column


def _store_coordinates(adata: AnnData, partition: RowPartition) -> str:
    """Return the row's key in ``.obsm``, after adding coordinates that were computed for it.

    They are user-owned, since a column that outlives the search still needs them for its recipe.
    """
    use_rep, n_top_genes = partition.setting.use_rep, partition.setting.n_top_genes
    if n_top_genes is None:
        return use_rep
    name = f"{use_rep}_{n_top_genes}_genes"
    if name not in adata.obsm or not np.array_equal(
        load_dense(adata.obsm[name]), partition.coordinates
    ):
        name = reserve_unique_name(name, {taken.casefold() for taken in adata.obsm})
        adata.obsm[name] = partition.coordinates
    return name
