"""Cluster by cluster."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Literal

import pandas as pd
from anndata import AnnData

from .._core.arguments import validate_choice
from .._input.accessors import SlotKey, accept_accessors
from .._results.recovery import MARGIN, MIN_JACCARD, MIN_RECOVERY, RecoveryThresholds
from .._results.tables import build_flow_table, build_pair_table, select_run
from .._summary.result import ResultSummary, open_result
from ._metadata import attach_metadata


@accept_accessors
def clusters(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    by: Literal["perturbation", "cluster"] = "perturbation",
    annotation: SlotKey | None = None,
    sample: SlotKey | None = None,
    qc: SlotKey | Iterable[SlotKey] | None = None,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    margin: float = MARGIN,
) -> pd.DataFrame:
    """Which clusters are recovered, and how do the others fail? By perturbation, or pooled.

    A cluster is *recovered* in a run if the Jaccard index with its match reaches ``min_jaccard``.
    Otherwise it *merged*, if one cluster of the run has most of it and most of its partner; or it
    *split*; or its boundary with its partner *shifted*.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    by
        ``"perturbation"`` for a row per cluster and perturbation, or ``"cluster"`` for one row per
        cluster, worst first: see the notes.
    annotation
        An ``.obs`` column of cell types, to score in place of the clusters. Each cluster of each
        run takes its cells' majority label, so a split inside one type is no failure.
    sample, qc
        With ``by="cluster"``, an ``.obs`` column of samples, and numeric, boolean or categorical QC
        columns, for the artefact screen. Columns with usual names are found without being asked.
    min_jaccard
        The Jaccard index from which a cluster is recovered in a run.
    min_recovery
        The ``recovery_rate`` from which a cluster is ``reproducible``.
    margin
        A perturbation is the ``cause`` only if its rate is more than this below its control's.

    Returns
    -------
    ``size``, ``recovery_rate``, ``n_recovered``, ``n_runs``, ``n_absent``
        Its cells; ``n_recovered / n_runs``, over the runs that have any; and the other runs.
    ``jaccard_min``, ``jaccard_median``, ``jaccard_max``, ``worst_run``, ``control_jaccard_*``
        Its best Jaccard index over the runs, and over the control's.
    ``merged``, ``split``, ``shifted``
        Shares of ``n_runs``.
    ``failure_mode``, ``partner``, ``n_like_this``
        The most frequent outcome of its failed runs (missing if none fails), the cluster most often
        involved in those, and the number of runs with both.
    ``control``, ``n_controls``, ``control_recovery_rate``
        The runs that take the same path, with nothing changed but the seed.
    ``cause``
        ``"perturbation"``, ``"seed"``, ``"recipe"``, ``"single_group"`` or ``"undetermined"``.
        Missing if no run fails.
    ``vanishes_with``
        For :func:`scstab.tl.leave_out`, the group that has all of its cells.
    ``min_jaccard``, ``margin``
        The thresholds used.

    Notes
    -----
    ``by="cluster"`` pools the reruns that change the data or a setting. Seed runs, and then
    external partitions, count only if there are no others. It has ``size``, ``recovery_rate``,
    ``n_recovered``, ``n_runs``, ``failure_mode``, ``partner`` and ``n_like_this`` as above, and:

    ``reproducible``, ``borderline``
        Whether ``recovery_rate`` reaches ``min_recovery``, and whether two runs could reverse that.
    ``worst_perturbation``, ``worst_n_recovered``, ``worst_n_runs``
        The perturbation with its lowest rate, and its counts there. Missing if no run fails.
    ``control_recovery_rate``, ``n_controls``
        The same rate in the seed control, and the number of those runs.
    ``refit_control_recovery_rate``, ``n_refit_controls``
        The same where the preprocessing, such as Harmony, is rerun with only another seed.
    ``jaccard_median``, ``jaccard_min``, ``worst_run``
        Its best Jaccard index over the runs.
    ``evidence``, ``evidence_with``
        Its weakest evidence in :func:`boundaries`, and the other cluster of that pair.
    ``artefact``
        The sample or QC column that separates it from the other cells. Empty if none does.
    ``action``, ``advice``
        ``"keep"``, ``"merge"``, ``"merge unless"`` or ``"check"``, and one sentence that says why.
    ``group``, ``group_recovery_rate``
        Its group in :func:`merged`. Empty where there is none.
    ``nearest``, ``boundary``, ``density_ratio``
        Its most connected row of :func:`boundaries`. Empty where there is none.
    ``top_sample``, ``top_sample_share``
        The sample with most of its cells, and their share.
    ``median_*``, ``share_*``, ``top_*``, ``top_*_share``
        For each ``qc`` column: its median, its share of true values, or its most frequent category.
    ``note``
        Whether runs left it fewer cells than k, or the recipe does not reproduce the reference.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.resolution(adata, resolutions=[3], progress=False)
    >>> set(scstab.get.clusters(adata)["failure_mode"].dropna())
    {'split'}
    >>> scstab.get.clusters(adata, by="cluster", annotation="population")["reproducible"].tolist()
    [True, True, True, True]
    """
    validate_choice("by", by, ("perturbation", "cluster"))
    if by != "cluster" and (sample is not None or qc is not None):
        raise ValueError("sample= and qc= add columns to one row per cluster. Pass by='cluster'.")
    thresholds = RecoveryThresholds(min_jaccard, min_recovery, margin)
    result = open_result(adata, key, annotation=annotation)
    summary = ResultSummary(adata, result, thresholds, sample, qc)
    table = summary.cluster_table if by == "cluster" else summary.recovery.by_perturbation
    return attach_metadata(
        table, result, annotation=annotation, controls=result.controls, **asdict(thresholds)
    )


@accept_accessors
def flow(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    run: str | None = None,
    annotation: SlotKey | None = None,
) -> pd.DataFrame:
    """Where did the cells go? ``n_cells`` for each reference ``cluster`` and ``run_cluster``.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    run
        By default the one with the lowest ARI.
    annotation
        Count by these labels, as :func:`clusters` does.
    """
    result = open_result(adata, key, annotation=annotation)
    run = select_run(result, run)
    return attach_metadata(build_flow_table(result, run), result, run=run, annotation=annotation)


@accept_accessors
def pairs(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    perturbation: str | Iterable[str] | None = None,
    run: str | None = None,
    statistic: str = "median",
    adjusted: bool = False,
) -> pd.DataFrame:
    """Which boundaries are weak? Clusters × clusters: see :func:`scstab.metrics.pair_matrix`.

    Each run is scored first. The runs of a perturbation are then summarised by ``statistic``, and
    each entry is the lowest over the perturbations.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    perturbation
        One name or several, of controls too. By default all but the controls.
    run
        One run's matrix instead.
    statistic
        ``"median"``, ``"min"``, ``"mean"`` or ``"max"``.
    adjusted
        Adjust for chance.
    """
    result = open_result(adata, key)
    table = build_pair_table(result, perturbation, run, statistic, adjusted)
    return attach_metadata(table, result, in_header=True, statistic=statistic, adjusted=adjusted)
