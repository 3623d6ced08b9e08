"""Read what an AnnData stores about its preprocessing."""

from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._core.arrays import load_dense, load_into_memory
from .._core.threads import split_range
from .._inference import stored
from .._io.slots import get_recorded_params, list_matrices, read_setting
from .columns import read_user_obs
from .representations import get_representation, list_obsm_representations

SAMPLED_CELL_COUNT = 200
"""The number of leading cells by which the values of a matrix are classified."""
ENTRIES_PER_BLOCK = 4_000_000


def read_stored_data(
    adata: AnnData, subset: AnnData | None = None, rows: np.ndarray | None = None
) -> stored.StoredData:
    """Return what ``adata``, or a ``subset`` of its cells, stores about its preprocessing.

    ``subset`` has the cells ``rows``. It supplies the coordinates, the loadings and scanpy's
    records, while the matrices and the ``.obs`` columns are always those of ``adata``.
    """
    records = adata if subset is None else subset
    var = load_into_memory(records.var)
    batch_counts, log_record = var.get("highly_variable_nbatches"), records.uns.get("log1p")
    names = list_obsm_representations(records)
    return stored.StoredData(
        cell_count=adata.n_obs,
        rows=np.arange(adata.n_obs) if rows is None else rows,
        widths={name: get_representation(records, name).shape[1] for name in names},
        read_coordinates=partial(_read_finite_coordinates, records),
        read_pca_record=partial(_read_record, records),
        matrices=_read_matrices(adata, records.var_names),
        read_gene_lists=cache(partial(_read_gene_lists, records, var)),
        read_obs=cache(partial(read_user_obs, adata)),
        uns=records.uns,
        log_base=None if log_record is None else float(read_setting(log_record, "base") or np.e),
        hvg_flavor=read_setting(records.uns.get("hvg", {}), "flavor"),
        hvg_batch_count=0 if batch_counts is None else int(batch_counts.fillna(0).max()),
        last_input={},
    )


def _read_record(adata: AnnData, key: str) -> stored.PCARecord:
    is_default_key = key == "X_pca" and key not in adata.uns
    uns_key, varm_key = ("pca", "PCs") if is_default_key else (key, key)
    params = get_recorded_params(adata, uns_key)
    variances = load_into_memory(adata.uns[uns_key].get("variance")) if params else None
    mask, loadings = read_setting(params, "mask_var"), adata.varm.get(varm_key)
    has_loadings = loadings is not None and loadings.shape[1:] >= adata.obsm[key].shape[1:]
    gene_list = f"var.{mask if isinstance(mask, str) else 'highly_variable'}"
    return stored.PCARecord(
        f"varm.{varm_key}" if has_loadings else gene_list,
        np.nan_to_num(load_dense(loadings).astype(float)) if has_loadings else None,
        None if variances is None else np.asarray(variances, float),
        read_setting(params, "zero_center"),
    )


def _read_gene_lists(adata: AnnData, var: pd.DataFrame) -> dict[str, np.ndarray]:
    lists = {
        f"var.{name}": column.isin([True]).to_numpy()
        for name, column in var.items()
        if (column.isin([True, False]) | column.isna()).all()
    }
    for key in adata.varm:
        if (values := load_dense(adata.varm[key])).ndim == 2 and values.dtype.kind == "f":
            lists[f"varm.{key}"] = np.nan_to_num(values).any(axis=1)
    return lists | {"var_names": np.ones(len(var), bool)}


def _read_matrices(adata: AnnData, var_names: pd.Index) -> dict[str, stored.StoredMatrix]:
    matrices = {}
    for source, values in list_matrices(adata).items():
        names = adata.raw.var_names if adata.raw and source.use_raw else adata.var_names
        sample = load_into_memory(values[:SAMPLED_CELL_COUNT])
        if sample.dtype.kind not in "fiu" or not np.isfinite(entries := _get_entries(sample)).all():
            continue
        is_signed = bool((entries < 0).any())
        read = load_dense if is_signed and not sparse.issparse(sample) else _read_sparse_matrix
        matrices[source.slot] = stored.StoredMatrix(
            names,
            _locate_genes(var_names, names),
            are_counts(entries),
            None if is_signed else _read_sparse_matrix(sample),
            cache(partial(read, values)),
        )
    return matrices


def _read_finite_coordinates(adata: AnnData, key: str) -> np.ndarray:
    """Return an entry of ``.obsm``. Missing values are 0, since unused entries may have them."""
    return np.nan_to_num(load_dense(adata.obsm[key]).astype(np.float32), posinf=0, neginf=0)


def _get_entries(matrix: Any) -> np.ndarray:
    return matrix.data if sparse.issparse(matrix) else np.asarray(matrix)


def are_counts(values: Any) -> bool:
    entries = _get_entries(load_into_memory(values))
    return bool(
        np.isfinite(entries).all() and (entries >= 0).all() and (entries == np.rint(entries)).all()
    )


def _locate_genes(names: pd.Index, matrix_names: pd.Index) -> np.ndarray:
    """Return the index of each of ``names`` in ``matrix_names``. Duplicates match in order."""
    if names.equals(matrix_names):
        return np.arange(len(names))
    if matrix_names.is_unique and names.is_unique:
        return matrix_names.get_indexer(names)
    return _number_duplicates(matrix_names).get_indexer(_number_duplicates(names))


def _number_duplicates(names: pd.Index) -> pd.MultiIndex:
    series = pd.Series(np.asarray(names, object))
    return pd.MultiIndex.from_arrays([series, series.groupby(series).cumcount()])


def _read_sparse_matrix(values: Any) -> sparse.csr_matrix:
    """Return canonical float32 CSR. It shares the memory of ``values`` if that is already so."""
    if not sparse.issparse(load_into_memory(values[:1])):
        bounds = split_range(values.shape[0], max(1, ENTRIES_PER_BLOCK // values.shape[1]))
        blocks = (load_dense(values[a:b]).astype(np.float32, copy=False) for a, b in bounds)
        return sparse.vstack(list(map(sparse.csr_matrix, blocks)), format="csr")
    matrix = sparse.csr_matrix(load_into_memory(values), dtype=np.float32)
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix
