"""Which clusters to merge."""

from typing import Literal

import pandas as pd
from anndata import AnnData

from .._analyses.boundaries.analysis import BoundaryAnalysis
from .._analyses.boundaries.density import MAX_DENSITY_RATIO
from .._analyses.boundaries.merging import MIN_COCLUSTERING, merge_by_density
from .._core.arguments import validate_choice, validate_proportion
from .._core.messages import emit_warning
from .._core.states import Reproduction
from .._input.accessors import SlotKey, accept_accessors
from .._results.recovery import MIN_JACCARD, MIN_RECOVERY, RecoveryThresholds
from .._summary.result import ResultSummary, open_result
from ._metadata import describe_result


@accept_accessors
def merged(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    by: Literal["evidence", "runs", "gaps"] = "evidence",
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    min_coclustering: float = MIN_COCLUSTERING,
    max_density_ratio: float = MAX_DENSITY_RATIO,
) -> pd.Series:
    """Which clusters belong together? Each cell's group, with names like ``3+7``.

    Store it in ``.obs``, and pass that column as ``annotation=`` to read the runs by group.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    by
        ``"runs"`` joins two groups if one is not reproducible and the runs cluster them together,
        which also joins real cell types. ``"evidence"`` makes only those of its joins that cross
        unsupported boundaries, so it joins nothing without expression.
        ``"gaps"`` joins all adjacent clusters that :func:`boundaries` finds not separated.
    min_jaccard, min_recovery
        As in :func:`clusters`.
    min_coclustering
        How often a pair of cells from the two groups must share a cluster, relative to the pairs
        within the groups.
    max_density_ratio
        As in :func:`boundaries`, for ``by="gaps"``.

    Returns
    -------
    A categorical. Except with ``by="gaps"``, ``attrs["joins"]`` lists each join with that
    ``coclustering`` ratio and the two recovery rates, and ``attrs["not_reproducible"]`` names the
    groups that remain so.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.subsample(adata, progress=False)
    >>> adata.obs["merged"] = scstab.get.merged(adata)
    >>> adata.obs["merged"].nunique()
    4
    """
    validate_choice("by", by, ("evidence", "runs", "gaps"))
    thresholds = RecoveryThresholds(min_jaccard, min_recovery)
    validate_proportion("max_density_ratio", max_density_ratio)
    result = open_result(adata, key)
    attrs = describe_result(result) | {"by": by}
    options = {BoundaryAnalysis.name: max_density_ratio}
    analysis = ResultSummary(adata, result, thresholds, options=options).boundaries
    if by == "gaps":
        groups = merge_by_density(result.labels, analysis.require_pairs())
        attrs["max_density_ratio"] = max_density_ratio
    else:
        merging = analysis.merge_clusters(by, min_coclustering)
        if by == "evidence" and analysis.is_untested:
            emit_warning(
                "No split could be tested in the genes, so no clusters are joined. For the "
                "grouping that the runs reproduce, pass by='runs'."
            )
        if result.get_reproduction(result.counted_perturbations[0]) == Reproduction.NO:
            emit_warning(
                f"The recipe does not reproduce {result.reference_name!r}, so these groups are "
                "what its runs recover. That two clusters are joined says nothing against them."
            )
        groups = merging.to_categorical()
        attrs |= {
            "min_jaccard": min_jaccard,
            "min_recovery": min_recovery,
            "min_coclustering": min_coclustering,
            "joins": merging.joins.to_dict("records"),
            "not_reproducible": list(merging.groups.index[~merging.groups["reproducible"]]),
        }
    stale = result.staleness.short_message
    column = pd.Series(groups, adata.obs_names, name=f"merged ({stale})" if stale else "merged")
    column.attrs = attrs | {"stale": stale}
    return column
