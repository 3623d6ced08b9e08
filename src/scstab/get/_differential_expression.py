"""The differential expression of the reference and of every run."""

from typing import get_args

import pandas as pd
from anndata import AnnData

from .._analyses.differential_expression.analysis import DifferentialExpression, Grouping
from .._core.arguments import validate_choice
from .._input.accessors import SlotKey, accept_accessors
from .._summary.result import open_analysis
from ._metadata import add_stale_flag, describe_result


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
