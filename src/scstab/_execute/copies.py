"""The copies of the AnnData that users' functions receive."""

import gc

import numpy as np
from anndata import AnnData

from .._core.messages import ignore_duplicate_names

_MIN_ENTRIES_TO_COLLECT = 1_000_000
"""With a smaller matrix, a garbage collection would take longer than most functions do."""


def copy_adata(adata: AnnData, cell_mask: np.ndarray | None) -> AnnData:
    with ignore_duplicate_names():
        return (adata if cell_mask is None else adata[cell_mask]).copy()


def copy_for_user_function(adata: AnnData, cell_mask: np.ndarray | None) -> AnnData:
    """Return a copy of the cells in ``cell_mask``, after freeing the copies of earlier runs."""
    gene_count = max(adata.n_vars, 0 if adata.raw is None else adata.raw.n_vars)
    if adata.n_obs * gene_count >= _MIN_ENTRIES_TO_COLLECT:
        # An AnnData and its .raw form a reference cycle, and the collector ignores their size.
        gc.collect()
    return copy_adata(adata, cell_mask)


def replace_coordinates(adata: AnnData, use_rep: str | None, coordinates: np.ndarray) -> AnnData:
    """Return ``adata`` with only ``coordinates``, so that a function cannot read stale ones."""
    if use_rep == "X":
        with ignore_duplicate_names():
            return AnnData(coordinates, obs=adata.obs)
    adata.obsm, adata.obsp = {str(use_rep): coordinates}, {}
    return adata
