"""The analyses that are repeated in every run, and the sentences on a result."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

import pandas as pd
from anndata import AnnData

from .._analyses.composition.analysis import Composition, CompositionOptions
from .._analyses.composition.shares import DEFAULT_TEST, Test
from .._analyses.differential_expression.analysis import DifferentialExpression, Grouping
from .._analyses.interface import AnalysisContext
from .._analyses.markers.analysis import Markers
from .._analyses.runs import GROUPINGS
from .._core.arguments import validate_choice
from .._input.accessors import SlotKey, accept_accessors
from .._results.recovery import MARGIN, MIN_JACCARD, MIN_RECOVERY, RecoveryThresholds
from .._summary.findings import format_findings
from .._summary.methods import format_methods, format_results
from .._summary.result import ResultSummary, open_analysis, open_result
from ._metadata import add_stale_flag, attach_metadata, describe_result


@accept_accessors
def markers(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    by: Literal["perturbation", "run"] | None = None,
    gene_symbols: SlotKey | None = None,
) -> pd.DataFrame:
    """Count the runs that keep each of the reference's markers. Needs :func:`scstab.tl.markers`.

    A kept marker does not depend on the choices that were varied. It does not validate the
    cluster, which was derived from the same data.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    by
        ``"perturbation"`` counts each separately, as a third level of the index. ``"run"`` gives
        the ``rank``, ``score``, ``kept`` and ``not_recovered`` of every run, controls included.
    gene_symbols
        The ``.var`` column that names the genes. By default that of :func:`scstab.tl.markers`.

    Returns
    -------
    A table indexed by ``cluster`` and ``gene``.

    ``rank``, ``score``
        In the reference. The best gene has rank 1.
    ``n_runs``, ``n_absent``
        The number of runs in which the cluster was tested, and in which it could not be.
    ``n_not_recovered``
        The number of runs that did not recover it. A merged cluster inherits its match's ranks.
    ``n_kept``
        Of ``n_runs``, those in which the gene ranks within ``within``, with a positive score.
    ``control_kept``
        The share of the seed control's runs that keep it. By perturbation, it is of that
        perturbation's control.
    ``rank_median``, ``rank_worst``, ``worst_run``
        Over the runs. Genes with the same score share the best of their ranks.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.seed(adata, n_runs=3, progress=False)
    >>> scstab.tl.markers(adata)
    >>> scstab.get.markers(adata, by="perturbation").index.names
    FrozenList(['cluster', 'gene', 'perturbation'])
    """
    if by is not None:
        validate_choice("by", by, GROUPINGS)
    result, stored = open_analysis(adata, key, Markers, gene_symbols)
    attrs = describe_result(result) | stored.settings._asdict()
    return add_stale_flag(stored.build_table(by), stored.staleness, attrs)


@accept_accessors
def composition(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    sample: SlotKey,
    condition: SlotKey,
    groups: Sequence[object] | None = None,
    paired_by: SlotKey | None = None,
    covariates: SlotKey | Iterable[SlotKey] | None = None,
    test: Test = DEFAULT_TEST,
    alpha: float = 0.05,
    annotation: SlotKey | None = None,
    by: Literal["perturbation", "run"] | None = None,
) -> pd.DataFrame:
    """Test each cluster's share between conditions, in the reference and in every stored run.

    In a run, the matched cluster is tested: the one with the best Jaccard index. Samples, never
    cells, are the replicates. The runs reuse the same samples, so they add no evidence to ``q``.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    sample
        The ``.obs`` column of the biological replicates.
    condition
        The ``.obs`` column of their conditions. Three or more categories get one overall test. A
        numeric column with three or more values, such as a dose, gets a test for a linear trend in
        the log odds. Cells with a missing or empty sample or condition are excluded.
    groups
        The conditions to compare; other samples are excluded. With two, ``(a, b)``, ``log2_fold``
        is b over a. By default all, in the order of the column's categories.
    paired_by
        The ``.obs`` column, such as the donor, that has one sample in each condition.
    covariates
        ``.obs`` columns to adjust for, each constant within a sample. A numeric column enters the
        model linearly, and any other as a factor.
    test
        ``"quasibinomial"`` is a logistic regression of the shares with overdispersion. A function
        ``(counts, samples) -> p-values`` replaces its p-values. It receives a run's samples ×
        clusters table, and the ``.obs`` columns that are constant within each sample.
    alpha
        A difference is significant if its ``q`` is below this.
    annotation
        An ``.obs`` column of cell types, to test in place of the clusters. Each cluster of a run
        takes its majority label.
    by
        ``"perturbation"`` counts each separately, as a second level of the index. ``"run"`` gives
        the ``log2_fold``, ``p``, ``q``, ``significant`` and ``not_recovered`` of every run,
        controls included.

    Returns
    -------
    A table indexed by ``cluster``.

    ``log2_fold``, ``log2_fold_lower``, ``log2_fold_upper``
        The ratio of the model's mean shares in the reference, with its 95% interval. It is
        infinite if a share is 0. An overall test compares the cluster's highest condition with its
        lowest, and a trend the condition's largest value with its smallest.
    ``p``, ``q``
        In the reference. ``q`` is Benjamini and Hochberg's, over all clusters of the partition.
    ``higher_in``, ``lower_in``
        The two conditions of ``log2_fold``, by their fitted share.
    ``offset_by``
        An adjacent cluster that changes significantly in the opposite direction, if their net
        change is under a quarter of their total change. The two may be one cell type split by
        condition.
    ``n_runs``, ``n_absent``
        The number of runs in which the cluster was tested, and in which it could not be.
    ``n_not_recovered``
        The number of runs that did not recover it. A merged cluster inherits its match's result.
    ``n_same_sign``, ``n_significant``
        Of ``n_runs``, those with the reference's sign, and those that are also significant.
    ``log2_fold_min``, ``log2_fold_median``, ``log2_fold_max``, ``worst_run``
        Over the runs. The worst has the smallest change in the reference's direction.
    ``control_significant``
        The share of the seed control's runs in which it is significant, with that sign. By
        perturbation, it is of that perturbation's control.
    ``top_sample``, ``top_sample_share``
        The sample with most of the cluster's cells, and its share of them.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> adata.obs["mouse"] = [f"m{cell % 6}" for cell in range(adata.n_obs)]
    >>> adata.obs["treated"] = adata.obs["mouse"] > "m2"
    >>> scstab.tl.seed(adata, n_runs=3, progress=False)
    >>> table = scstab.get.composition(adata, sample="mouse", condition="treated")
    >>> int(table["n_runs"].max())
    3
    """
    if by is not None:
        validate_choice("by", by, GROUPINGS)
    result = open_result(adata, key, annotation=annotation)
    options = CompositionOptions(condition, groups, paired_by, covariates, test, alpha)
    tested = Composition(AnalysisContext(adata, result, sample=sample), options)
    attrs = {"groups": tested.design.groups, "test": tested.test_name, "alpha": alpha}
    return attach_metadata(tested.build_table(by), result, attrs)


@accept_accessors
def differential_expression(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    by: Grouping | None = None,
    gene_symbols: SlotKey | None = None,
) -> pd.DataFrame:
    """Count the runs in which each gene differs. Needs :func:`scstab.tl.differential_expression`.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    by
        ``"cluster"`` gives a row per cluster, untested ones included. ``"run"`` gives a row per
        tested cluster and run, controls included: whether it was ``tested`` or ``not_recovered``,
        and ``n_retained``, the number of its differential genes that are significant there.
    gene_symbols
        The ``.var`` column that names the genes. By default that of the tool's call.

    Returns
    -------
    A table indexed by ``cluster`` and ``gene``, for the genes that the reference could test.

    ``log2_fold``, ``p``, ``q``
        In the reference. ``q`` is Benjamini and Hochberg's, over the cluster's genes. With three
        or more conditions, ``higher_in`` and ``lower_in`` name the two of ``log2_fold``.
    ``persists``
        Whether ``q < alpha``, and ``n_significant`` is at least 80% of ``n_runs``.
    ``n_significant``
        The number of runs in which the gene is significant, with the reference's sign.
    ``n_runs``, ``n_absent``
        The number of runs, and of those among them in which the cluster could not be tested.
    ``log2_fold_min``, ``log2_fold_max``
        Over the runs that tested the gene.
    ``control_significant``
        The share of the seed control's runs in which it is significant, with that sign.

    With ``by="cluster"``:

    ``n_cells``, ``n_samples``, ``n_genes``
        The cells of the compared samples, the samples with ``min_cells``, and the tested genes.
    ``n_differential``, ``n_persistent``, ``persistent_share``
        The genes with ``q < alpha``, those that persist, and their ratio.
    ``control_persistent_share``
        The same ratio in the runs of the seed control.
    ``n_runs``, ``n_absent``, ``n_not_recovered``
        As above, and the number of runs that did not recover the cluster.
    ``reason``
        Why the cluster was not tested. It is empty for the others.
    """
    if by is not None:
        validate_choice("by", by, get_args(Grouping.__value__))
    result, stored = open_analysis(adata, key, DifferentialExpression, gene_symbols)
    attrs = {**describe_result(result), **stored.settings, "groups": stored.design.groups}
    return add_stale_flag(stored.build_table(by), stored.staleness, attrs)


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
    thresholds = RecoveryThresholds(min_jaccard, min_recovery)
    result = open_result(adata, key, annotation=annotation)
    summary = ResultSummary(adata, result, thresholds, sample, options={Composition.name: design})
    text = format_methods(summary)
    return f"{text}\n\n{format_results(summary)}" if results else text
