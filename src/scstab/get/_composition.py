"""The composition test of the reference and of every run."""

from collections.abc import Iterable, Sequence

import pandas as pd
from anndata import AnnData

from .._analyses.composition.analysis import Composition, CompositionOptions
from .._analyses.composition.shares import DEFAULT_TEST, Test
from .._analyses.interface import AnalysisContext
from .._analyses.runs import GROUPINGS
from .._core.arguments import validate_choice
from .._input.accessors import SlotKey, accept_accessors
from .._summary.result import open_result
from ._metadata import attach_metadata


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
    by: str | None = None,
) -> pd.DataFrame:
    """Test each cluster's share between conditions, in the reference and in every stored run.

    In a run, the matched cluster is tested: the one with the best Jaccard index. Samples, never
    cells, are the replicates. The runs reuse the same samples, so they add no evidence to ``q``.

    Parameters
    ----------
    adata
        The scored cells.
    key
        The result's key or its reference. It may be omitted when there is one result.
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
    tested = Composition.compute(AnalysisContext(adata, result, sample=sample), options)
    return attach_metadata(
        tested.build_table(by),
        result,
        groups=tested.design.groups,
        test=tested.test_name,
        alpha=alpha,
    )
