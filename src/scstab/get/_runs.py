"""Run by run, and perturbation by perturbation."""

from collections.abc import Iterable, Sequence

import pandas as pd
from anndata import AnnData

from .._core.arguments import validate_choice, validate_list, validate_string
from .._input.accessors import SlotKey, accept_accessors
from .._results.tables import (
    SUMMARY_LEVELS,
    build_between_runs_table,
    summarize_runs,
)
from .._summary.result import open_result
from ._metadata import attach_metadata


@accept_accessors
def runs(adata: AnnData, key: SlotKey | None = None) -> pd.DataFrame:
    """Every run's row, controls too.

    ``control`` names the run's control, and is empty for an exact replay, which needs none.
    ``n_cells`` and ``n_clusters`` count what was compared. ``steadiness`` and ``cohesiveness`` are
    NaN unless the representation changed.
    """
    result = open_result(adata, key)
    return attach_metadata(result.runs.copy(), result)


@accept_accessors
def summary(
    adata: AnnData, key: SlotKey | Sequence[SlotKey] | None = None, *, by: str = "perturbation"
) -> pd.DataFrame:
    """Which perturbation hurts? One row per perturbation, beside its control.

    Parameters
    ----------
    adata
        The scored cells.
    key
        A result's key or its reference. Several give one table, with ``key`` as its first level.
    by
        ``"perturbation"``, or ``"value"`` for a row per perturbation, parameter and value.

    Returns
    -------
    First ``n_runs``, ``ari_min``, ``ari_median``, ``ari_max``, ``control_ari_median`` (NaN without
    a control) and the ``worst_run`` by ARI. Then the mean, the same for ``rand``, the medians of
    ``ecs``, ``steadiness_min``, ``cohesiveness_min``, ``n_cells_min``, ``reference`` and
    ``reproduced``. Last, in words, what was ``changed`` and ``held_fixed``.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.subsample(adata, progress=False)
    >>> scstab.get.summary(adata)[["n_runs", "ari_median", "control_ari_median"]].round(1)
                  n_runs  ari_median  control_ari_median
    perturbation
    subsample         20         1.0                 1.0
    """
    validate_choice("by", by, SUMMARY_LEVELS)
    if key is None or isinstance(key, str):
        result = open_result(adata, key)
        return attach_metadata(summarize_runs(result, by), result)
    results = [open_result(adata, name) for name in validate_list("key", key, validate_string)]
    tables = {result.key: attach_metadata(summarize_runs(result, by), result) for result in results}
    return pd.concat(tables, names=["key"])


@accept_accessors
def between_runs(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: str = "ari",
    perturbation: str | Iterable[str] | None = None,
) -> pd.DataFrame:
    """Do the runs agree with each other? Runs × runs, each pair on the cells that both include.

    The reference plays no part. Runs that agree with each other and not with it suggest that the
    reference is the unusual partition.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    score
        ``"ari"``, ``"rand"`` or ``"ecs"``.
    perturbation
        One name or several, of controls too. By default all but the controls.
    """
    result = open_result(adata, key)
    table = build_between_runs_table(result, score, perturbation)
    perturbations = list(result.runs["perturbation"][table.index])
    return attach_metadata(table, result, in_header=True, score=score, perturbations=perturbations)
