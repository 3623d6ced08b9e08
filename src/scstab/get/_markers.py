"""The markers of every run."""

import pandas as pd
from anndata import AnnData

from .._analyses.markers.analysis import Markers
from .._analyses.runs import GROUPINGS
from .._core.arguments import validate_choice
from .._input.accessors import SlotKey, accept_accessors
from .._summary.result import open_analysis
from ._metadata import add_stale_flag, describe_result


@accept_accessors
def markers(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    by: str | None = None,
    gene_symbols: SlotKey | None = None,
) -> pd.DataFrame:
    """Count the runs that keep each of the reference's markers. Needs :func:`scstab.tl.markers`.

    A kept marker does not depend on the choices that were varied. It does not validate the
    cluster, which was derived from the same data.

    Parameters
    ----------
    adata
        The scored cells.
    key
        The result's key or its reference. It may be omitted when there is one result.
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
