"""Read and validate the coordinates in ``.obsm`` and ``.X``."""

import re
from typing import Any

import numpy as np
from anndata import AnnData

from .._core.arrays import TABLE_TYPES, load_dense, validate_coordinates
from .._core.messages import quote_names
from .._io.layout import list_managed_slots
from .._io.slots import find_representation, has_matrix

MAX_DIRECT_VARIABLES = 50
"""With so few variables, ``sc.pp.neighbors`` searches ``.X``."""
_EMBEDDING_NAMES = re.compile("umap|tsne|draw_graph|spatial|phate|mde", re.IGNORECASE)


def get_representation(adata: AnnData, use_rep: str) -> Any:
    """Return a representation as it is stored, without loading it."""
    if (values := find_representation(adata, use_rep)) is None:
        choices = quote_names(list_representations(adata))
        raise ValueError(f"There is no representation {use_rep!r}. Choose from {choices}.")
    return values


def read_coordinates(adata: AnnData, use_rep: str, n_columns: int | None = None) -> np.ndarray:
    """Return the leading columns of a representation, checked, as float32 in C order."""
    check_n_pcs(adata, use_rep, n_columns or 0)
    return validate_coordinates(
        load_dense(get_representation(adata, use_rep))[:, :n_columns], _describe_slot(use_rep)
    )


def check_n_pcs(adata: AnnData, use_rep: str, n_pcs: int) -> None:
    if n_pcs > (width := get_representation(adata, use_rep).shape[1]):
        raise ValueError(
            f"n_pcs must be between 1 and {width}, the number of columns stored in "
            f"{_describe_slot(use_rep)}, not {n_pcs}."
        )


def _describe_slot(use_rep: str) -> str:
    return ".X" if use_rep == "X" else f"obsm[{use_rep!r}]"


def list_obsm_representations(adata: AnnData) -> list[str]:
    """Return the numeric ``.obsm`` entries, except scstab's own tables of scores."""
    managed = list_managed_slots(adata)["obsm"]
    return [name for name in adata.obsm if name not in managed and _is_numeric(adata.obsm[name])]


def _is_numeric(values: Any) -> bool:
    if len(getattr(values, "shape", ())) != 2:
        return False
    dtypes = dict(values.dtypes).values() if isinstance(values, TABLE_TYPES) else [values.dtype]
    return all(dtype.kind in "fiu" for dtype in dtypes)


def list_representations(adata: AnnData) -> list[str]:
    """Return every valid value of ``use_rep``."""
    names = list_obsm_representations(adata)
    return [*names, "X"] if has_matrix(adata) else names


def list_clustering_representations(adata: AnnData) -> list[str]:
    """Return the representations that cells may be clustered in, which excludes embeddings."""
    names = [name for name in list_obsm_representations(adata) if not _EMBEDDING_NAMES.search(name)]
    if not names and has_matrix(adata) and adata.n_vars <= MAX_DIRECT_VARIABLES:
        return ["X"]
    return names


def find_embedding_key(adata: AnnData, basis: str) -> str:
    for key in (basis, f"X_{basis}"):
        if key in adata.obsm:
            return key
    raise ValueError(
        f"There is no embedding {basis!r} in .obsm. Run sc.tl.umap, or pass basis= one of "
        f"{quote_names(list_obsm_representations(adata))}."
    )
