"""The density between adjacent clusters."""

import pandas as pd
from anndata import AnnData

from .._analysis.boundaries import MAX_DENSITY_RATIO
from .._core.arguments import validate_proportion
from .._input.accessors import SlotKey, accept_accessors
from .._summary.opening import open_result
from .._summary.result import ResultSummary
from ._metadata import attach_metadata


@accept_accessors
def boundaries(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    max_density_ratio: float = MAX_DENSITY_RATIO,
    annotation: SlotKey | None = None,
) -> pd.DataFrame:
    """Separate populations, or parts of a continuum? One row per pair of adjacent clusters.

    The cells of the two clusters are counted along the line that best tells them apart, in the
    clustered representation. "Not separated" is not "no difference": most sorted T-cell types are
    not separated.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    max_density_ratio
        A pair is separated if its ``density_ratio`` is a standard error under this, and too low for
        counting noise.
    annotation
        An ``.obs`` column. Its labels are taken in place of the clusters.

    Returns
    -------
    ``cluster``, ``other``
        The two clusters. Pairs that are not listed share few edges of the graph, or none.
    ``connectivity``
        The weight of the edges between them, as a share of the lighter one's edges.
    ``mixed``
        The share of the runs that put most of both in one cluster.
    ``density_ratio``
        The density between them over that on the lower side: 0 is empty, and 1 or more is no dip.
    ``verdict``
        ``"separated"``, ``"not separated"`` or ``"too few cells"``.

    Raises
    ------
    ValueError
        If the graph rests on no stored coordinates, or either has changed since the runs.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.seed(adata, progress=False)
    >>> list(scstab.get.boundaries(adata))
    ['cluster', 'other', 'connectivity', 'mixed', 'density_ratio', 'verdict']
    """
    max_density_ratio = validate_proportion("max_density_ratio", max_density_ratio)
    result = open_result(adata, key, annotation=annotation)
    table = (
        ResultSummary(adata, result, max_density_ratio=max_density_ratio).boundaries.require().table
    )
    return attach_metadata(
        table, result, max_density_ratio=max_density_ratio, annotation=annotation
    )
