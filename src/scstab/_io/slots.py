"""Read single entries of an AnnData, whether it is in memory, a view, backed or lazy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._core.arrays import load_into_memory
from .._core.labels import encode_labels


class ExpressionSource(NamedTuple):
    """A matrix of cells × genes: a layer, ``.raw`` or ``.X``."""

    layer: str | None
    use_raw: bool

    def __str__(self) -> str:
        return ".raw" if self.use_raw else ".X" if self.layer is None else f"layers[{self.layer!r}]"

    @property
    def slot(self) -> str:
        """Its name in an ``Input`` stage."""
        return "raw.X" if self.use_raw else "X" if self.layer is None else f"layers.{self.layer}"


def check_anndata(adata: object) -> None:
    if type(adata).__name__ == "MuData":
        raise TypeError(
            "scstab works on an AnnData, not on a MuData. Pass one modality, mdata['rna'], or "
            "convert a joint clustering: anndata.AnnData(obs=mdata.obs, obsp=dict(mdata.obsp), "
            "uns=dict(mdata.uns))."
        )
    if not isinstance(adata, AnnData):
        raise TypeError(f"adata must be an AnnData, not {type(adata).__name__}.")


def read_column(adata: AnnData, name: str) -> pd.Series:
    if isinstance(adata.obs, pd.DataFrame):
        return adata.obs[name]
    return adata.obs[[name]].to_memory()[name]


def read_codes(adata: AnnData, name: str) -> np.ndarray | None:
    """Return the label codes of an ``.obs`` column, or ``None`` if there is no such column."""
    return encode_labels(read_column(adata, name)).codes if name in adata.obs.columns else None


def read_adjacency(adata: AnnData, key: str) -> sparse.csr_matrix:
    return sparse.csr_matrix(load_into_memory(adata.obsp[key]))


def has_matrix(adata: AnnData) -> bool:
    return adata.n_vars > 0 and ("X" in adata.file if adata.isbacked else adata.X is not None)


def list_matrices(adata: AnnData) -> dict[ExpressionSource, Any]:
    """Return each matrix of cells × genes, not yet loaded."""
    matrices = {ExpressionSource(name, False): adata.layers[name] for name in adata.layers if name}
    if adata.raw is not None:
        matrices[ExpressionSource(None, True)] = adata.raw.X
    if has_matrix(adata):
        matrices[ExpressionSource(None, False)] = adata.X
    return matrices


def find_representation(adata: AnnData, use_rep: str) -> Any:
    """Return an ``.obsm`` entry, or ``.X`` for ``"X"``, unloaded. ``None`` if it does not exist."""
    if use_rep in adata.obsm:
        return adata.obsm[use_rep]
    return adata.X if use_rep == "X" and has_matrix(adata) else None


def read_setting(record: Mapping[str, Any], name: str) -> Any:
    """Return one recorded value as a Python scalar. Old files store 10 as ``array([10])``."""
    value = load_into_memory(record.get(name))
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return value.decode() if isinstance(value, bytes) else value


def get_recorded_params(adata: AnnData, key: str) -> Mapping[str, Any]:
    """Return ``uns[key]["params"]``, or an empty mapping."""
    entry = adata.uns.get(key)
    params = entry.get("params") if isinstance(entry, Mapping) else None
    return params if isinstance(params, Mapping) else {}
