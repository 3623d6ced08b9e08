"""The result in sentences."""

from collections.abc import Iterable, Sequence

from anndata import AnnData

from .._analyses.composition.analysis import Composition, CompositionOptions
from .._analyses.composition.shares import DEFAULT_TEST, Test
from .._input.accessors import SlotKey, accept_accessors
from .._results.recovery import MARGIN, MIN_JACCARD, MIN_RECOVERY, RecoveryThresholds
from .._summary.findings import format_findings
from .._summary.methods import format_methods, format_results
from .._summary.result import ResultSummary, open_result


@accept_accessors
def findings(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    annotation: SlotKey | None = None,
    sample: SlotKey | None = None,
    qc: SlotKey | Iterable[SlotKey] | None = None,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    margin: float = MARGIN,
) -> list[str]:
    """The result in at most 8 items and 250 words.

    The first item names the clusters that are not reproducible, worst first, defines the terms, and
    says which steps were rerun. The next say which splits are real, which clusters to check, and
    which to merge. The parameters are those of :func:`clusters`, which has the details.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.subsample(adata, progress=False)
    >>> scstab.get.findings(adata)[0]
    "All 4 clusters of 'leiden' are reproducible: recovered in at least 80% of 20 runs..."
    """
    thresholds = RecoveryThresholds(min_jaccard, min_recovery, margin)
    result = open_result(adata, key, annotation=annotation)
    return format_findings(ResultSummary(adata, result, thresholds, sample, qc))


@accept_accessors
def methods(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    results: bool = False,
    annotation: SlotKey | None = None,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    sample: SlotKey | None = None,
    condition: SlotKey | None = None,
    groups: Sequence[object] | None = None,
    paired_by: SlotKey | None = None,
    covariates: SlotKey | Iterable[SlotKey] | None = None,
    test: Test = DEFAULT_TEST,
    alpha: float = 0.05,
) -> str:
    """A paragraph for a paper: what was run, what was held fixed, and how it was scored.

    It covers the markers and any resolution sweep, if they were run.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    results
        Add a paragraph of results that names the clusters.
    annotation, min_jaccard, min_recovery
        As in :func:`clusters`.
    sample, condition, groups, paired_by, covariates, test, alpha
        Cover :func:`composition` too. It stores nothing, so give it the same arguments.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.seed(adata, progress=False)
    >>> scstab.get.methods(adata)
    "We assessed the stability of the clustering 'leiden' (4 clusters, 600 cells) with scstab ..."
    """
    design = CompositionOptions(condition, groups, paired_by, covariates, test, alpha)
    summary = ResultSummary(
        adata,
        open_result(adata, key, annotation=annotation),
        RecoveryThresholds(min_jaccard, min_recovery),
        sample,
        options={Composition.name: design},
    )
    text = format_methods(summary)
    return f"{text}\n\n{format_results(summary)}" if results else text
