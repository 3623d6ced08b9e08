"""Steadiness and Cohesiveness of an embedding."""

import pandas as pd
from anndata import AnnData

from .._input.accessors import SlotKey, accept_accessors
from .._io.entries import read_user_params
from .._summary.result import build_snc_table, open_snc
from ._metadata import add_stale_flag


@accept_accessors
def snc(adata: AnnData, key: SlotKey | None = None) -> pd.DataFrame:
    """Steadiness and Cohesiveness of an embedding, above its two baselines.

    Parameters
    ----------
    adata, key
        The cells, and a key such as ``"snc_umap"`` or its basis, if there are several.

    Returns
    -------
    Rows for the embedding, for the first two principal components and for the embedding
    with its cells ``shuffled``. ``.attrs`` has the settings.
    """
    stored = open_snc(adata, key)
    attrs = {"key": stored.key, "sampled": bool(stored.entry["sampled"])}
    return add_stale_flag(
        build_snc_table(stored), stored.staleness, read_user_params(stored.entry) | attrs
    )
