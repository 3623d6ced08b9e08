"""The tables of a resolution sweep, a grid search and the scores of an embedding."""

import pandas as pd
from anndata import AnnData

from .._core.arguments import validate_choice
from .._input.accessors import SlotKey, accept_accessors
from .._io.entries import read_user_params
from .._search.opening import open_grid_search, open_sweep
from .._summary.result import build_snc_table, open_snc
from ._metadata import add_stale_flag


@accept_accessors
def sweep(adata: AnnData, key: SlotKey | None = None, *, by: str = "resolution") -> pd.DataFrame:
    """Which resolution? One row for each, beside the null.

    Parameters
    ----------
    adata, key
        The cells, and the sweep's key if there are several.
    by
        ``"resolution"``, ``"cluster"`` or ``"branch"``.

    Returns
    -------
    ``by="resolution"``
        ``n_clusters``; ``n_reproducible``, ``share_reproducible`` (of the cells) and the names in
        ``not_reproducible``; ``n_separated``, the density minima between clusters, counted where
        ``min_share`` is met; the ARI over the subsamples; ``null_ari``, the highest median of the
        Gaussian nulls; whether it ``passes``, or the ``reason`` why not; whether it is your
        clustering, ``present``; and the ``column`` of its partition, in ``.obs`` or in
        :func:`partitions`.
    ``by="cluster"``
        ``name``, from your labels: ``3+5`` joins two, and ``3a`` is a part of one;
        ``size``; ``recovery_rate``, ``n_recovered``, ``n_runs``, ``reproducible`` and
        ``worst_perturbation`` as in :func:`clusters`; ``jaccard_mean`` over the subsamples; and
        ``jaccard_lower``, the best Jaccard index at the previous resolution.
    ``by="branch"``
        The ``n_cells`` that each cluster shares with a ``parent`` at the previous resolution.

    ``.attrs`` has the ``rule``, the ``candidates`` that pass it, ``finest_passing``, the column
    that the clusters are ``named_by``, and the ``answer`` in words.
    """
    validate_choice("by", by, ("resolution", "cluster", "branch"))
    summary = open_sweep(adata, key)
    tables = {"resolution": summary.table, "cluster": summary.clusters, "branch": summary.branches}
    names = ("candidates", "finest_passing", "rule", "answer", "named_by", "key")
    attrs = {name: getattr(summary, name) for name in names}
    return add_stale_flag(tables[by], summary.staleness, {**summary.settings, **attrs})


@accept_accessors
def grid_search(adata: AnnData, key: SlotKey | None = None) -> pd.DataFrame:
    """Which PCs, k and resolution? One row for each setting of :func:`scstab.tl.grid_search`.

    Compare rows only within a number of clusters, since coarse partitions are more stable.

    Parameters
    ----------
    adata, key
        The cells, and the search's key if there are several.

    Returns
    -------
    The index is what ``tl.grid_search(adata, row=...)`` takes. After the parameters come:

    ``n_clusters``
        The number of clusters on all cells.
    ``subsample_ari``
        The mean ARI with the same setting on the subsamples.
    ``centrality``
        The mean ARI with the other settings that differ by at most one cluster.
    ``share_reproducible``
        The share of the cells in reproducible clusters.
    ``batch_ami``, ``annotation_ami``
        The adjusted mutual information with those columns, if they were passed.
    ``selected``
        Whether it has the highest ``subsample_ari + centrality``, less any ``batch_ami``, for its
        number of clusters.
    ``present``
        Whether it is your clustering or, where the resolutions were searched, its graph.

    ``.attrs`` has the ``answer`` and the ``methods`` in words. Once a partition is written, it has
    its ``row``, its ``column``, and the ``scanpy_calls`` that make an equivalent clustering.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.grid_search(adata, n_pcs=[5, 10], n_neighbors=15, resolutions=0.3, progress=False)
    >>> scstab.get.grid_search(adata)[["n_pcs", "n_clusters"]].to_numpy().tolist()
    [[5, 4], [10, 4]]
    """
    summary = open_grid_search(adata, key)
    attrs = {name: getattr(summary, name) for name in ("answer", "methods", "scanpy_calls", "key")}
    settings = {name: value for name, value in summary.settings.items() if name != "recipe"}
    return add_stale_flag(summary.table, summary.staleness, settings | attrs)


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
    settings = read_user_params(stored.entry)
    return add_stale_flag(build_snc_table(stored), stored.staleness, settings | attrs)
