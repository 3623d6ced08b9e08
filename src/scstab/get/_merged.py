"""Which clusters to merge."""

import pandas as pd
from anndata import AnnData

from .._analysis.boundaries import MAX_DENSITY_RATIO
from .._analysis.merging import MIN_COCLUSTERING, merge_by_density, merge_by_runs
from .._analysis.outcomes import MIN_JACCARD
from .._analysis.recovery import MIN_RECOVERY, RecoveryThresholds
from .._core.arguments import validate_choice, validate_proportion
from .._core.messages import emit_warning
from .._core.states import Reproduction
from .._input.accessors import SlotKey, accept_accessors
from .._summary.opening import open_result
from .._summary.result import ResultSummary
from ._metadata import describe_result


@accept_accessors
def merged(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    by: str = "runs",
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
        ``"runs"`` joins two groups if one is not reproducible and the runs cluster them together.
        ``"gaps"`` joins all adjacent clusters that :func:`boundaries` finds not separated.
    min_jaccard, min_recovery
        As in :func:`clusters`.
    min_coclustering
        How often a pair of cells from the two groups must share a cluster, relative to the pairs
        within the groups. The default also joins similar cell types that the runs do not reproduce.
    max_density_ratio
        As in :func:`boundaries`, for ``by="gaps"``.

    Returns
    -------
    A categorical. With ``by="runs"``, ``attrs["joins"]`` lists each join with that ``coclustering``
    ratio and the two recovery rates. ``attrs["not_reproducible"]`` names the groups that remain so.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.subsample(adata, progress=False)
    >>> adata.obs["merged"] = scstab.get.merged(adata)
    >>> adata.obs["merged"].nunique()
    4
    """
    validate_choice("by", by, ("runs", "gaps"))
    thresholds = RecoveryThresholds(min_jaccard, min_recovery)
    validate_proportion("max_density_ratio", max_density_ratio)
    result = open_result(adata, key)
    attrs = describe_result(result) | {"by": by}
    if by == "gaps":
        summary = ResultSummary(adata, result, max_density_ratio=max_density_ratio)
        groups = merge_by_density(result.labels, summary.boundaries)
        attrs["max_density_ratio"] = max_density_ratio
    else:
        merging = merge_by_runs(result, thresholds, min_coclustering)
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
