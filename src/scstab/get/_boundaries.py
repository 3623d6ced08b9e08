"""The evidence for each boundary between adjacent clusters."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from anndata import AnnData

from .._analyses.boundaries.analysis import BoundaryAnalysis
from .._analyses.boundaries.density import MAX_DENSITY_RATIO
from .._analyses.boundaries.evidence import TABLE_COLUMNS, open_table
from .._core.arguments import validate_proportion
from .._core.states import ResultType
from .._input.accessors import SlotKey, accept_accessors
from .._io.entries import find_result_key
from .._io.layout import list_result_keys
from .._summary.result import ResultSummary, open_result
from ._metadata import add_stale_flag, attach_metadata


@accept_accessors
def boundaries(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    max_density_ratio: float = MAX_DENSITY_RATIO,
    annotation: SlotKey | None = None,
    sample: SlotKey | None = None,
    qc: SlotKey | Iterable[SlotKey] | None = None,
) -> pd.DataFrame:
    """Is each cluster real? The evidence for each pair of adjacent clusters.

    It reads the tests of :func:`scstab.tl.boundaries` or :func:`scstab.tl.stability`. For any other
    result, and for an ``annotation``, it runs them.

    Parameters
    ----------
    adata, key
        The cells, and a result's key or the name of its labels.
    max_density_ratio
        The ``density_ratio_upper`` under which a pair can be separated.
    annotation
        An ``.obs`` column. Its labels are taken in place of the clusters.
    sample, qc
        For a stability result: repeat the tests with these, as in :func:`scstab.tl.boundaries`.

    Returns
    -------
    ``cluster``, ``other``
        The two clusters. Pairs that are not listed share few edges of the graph, or none.
    ``evidence``
        ``"distinct"``: the split replicates, and a density minimum separates the pair.
        ``"continuous"``: it replicates, with no minimum. ``"technical"``: it replicates, but not
        once ``explained_by`` is adjusted for. ``"unsupported"``: it does not replicate.
        ``"undetermined"``: there are too few cells to tell, or there is no expression.
    ``replication``, ``p``, ``q``
        The correlation between two halves of the genes along the split, its p-value, and that
        adjusted over all pairs. A split replicates if ``q`` is under 0.05. All three are adjusted
        for depth, the samples, and any QC column that separates the pair.
    ``explained_by``
        The column that explains a technical split.
    ``genes``, ``other_genes``
        The genes that are most clearly higher in ``cluster`` and in ``other``. They describe the
        split, and are not tested. Empty if it is unsupported.
    ``connectivity``
        The weight of the edges between them, as a share of the lighter one's edges.
    ``mixed``
        The share of the runs that put most of both in one cluster. NaN without runs.
    ``density_ratio``
        The density between them over that on the lower side: 0 is empty, and 1 or more is no dip.
    ``density_ratio_upper``, ``density_z``
        That ratio plus one standard error, and the z-score of the dip.
    ``verdict``
        ``"separated"`` if ``density_ratio_upper`` is under ``max_density_ratio`` and ``density_z``
        is over 3. Otherwise ``"not separated"`` or ``"too few cells"``.

    Raises
    ------
    ValueError
        If the graph rests on no stored coordinates, or either has changed since the runs.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.boundaries(adata, "donor")
    >>> scstab.get.boundaries(adata)[["cluster", "other", "evidence"]]
      cluster other     evidence
    0       A     B  unsupported
    1       A     C  unsupported
    2       B     C  unsupported
    """
    max_density_ratio = validate_proportion("max_density_ratio", max_density_ratio)
    attrs: dict[str, Any] = {"max_density_ratio": max_density_ratio, "annotation": annotation}
    types = (
        [ResultType.STABILITY, ResultType.BOUNDARIES]
        if annotation is None
        else [ResultType.STABILITY]
    )
    key = find_result_key(adata, key, types)
    if key in list_result_keys(adata, ResultType.BOUNDARIES):
        if sample is not None or qc is not None:
            raise ValueError(
                f"{key!r} was tested without runs, and cannot be tested again here. Pass sample= "
                "and qc= to scstab.tl.boundaries."
            )
        table, staleness = open_table(adata, key, max_density_ratio)
        return add_stale_flag(table[TABLE_COLUMNS], staleness, attrs)
    result = open_result(adata, key, annotation=annotation)
    options = {BoundaryAnalysis.name: max_density_ratio}
    analysis = ResultSummary(adata, result, sample=sample, qc=qc, options=options).boundaries
    analysis.require_pairs()
    return attach_metadata(analysis.build_table().reset_index(), result, **attrs)
