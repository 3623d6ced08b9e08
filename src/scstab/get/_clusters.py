"""The recovery of each cluster, its boundaries, and which clusters to merge."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Literal

import pandas as pd
from anndata import AnnData

from .._analyses.boundaries.analysis import BoundaryAnalysis
from .._analyses.boundaries.density import MAX_DENSITY_RATIO
from .._analyses.boundaries.evidence import TABLE_COLUMNS, open_table
from .._analyses.boundaries.merging import MIN_COCLUSTERING, merge_by_density
from .._core.arguments import validate_choice, validate_proportion
from .._core.messages import emit_warning
from .._core.states import Reproduction, ResultType
from .._input.accessors import SlotKey, accept_accessors
from .._io.entries import find_result_key
from .._io.layout import list_result_keys
from .._results.recovery import MARGIN, MIN_JACCARD, MIN_RECOVERY, RecoveryThresholds
from .._results.tables import build_flow_table, build_pair_table, select_run
from .._summary.result import ResultSummary, open_result
from ._metadata import add_stale_flag, attach_metadata, describe_result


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
    attrs = {"annotation": annotation, "controls": result.controls, **asdict(thresholds)}
    return attach_metadata(table, result, attrs)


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
    attrs = {"run": run, "annotation": annotation}
    return attach_metadata(build_flow_table(result, run), result, attrs)


@accept_accessors
def pairs(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    perturbation: str | Iterable[str] | None = None,
    run: str | None = None,
    statistic: Literal["median", "min", "mean", "max"] = "median",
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
    attrs = {"statistic": statistic, "adjusted": adjusted}
    return attach_metadata(table, result, attrs, in_header=True)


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
    attrs = {"max_density_ratio": max_density_ratio, "annotation": annotation}
    other_types = [ResultType.BOUNDARIES] if annotation is None else []
    key = find_result_key(adata, key, [ResultType.STABILITY, *other_types])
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
    return attach_metadata(analysis.build_table().reset_index(), result, attrs)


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
        which also joins real cell types. ``"evidence"`` joins across unsupported boundaries: where
        ``"runs"`` does, and throughout a group of ``"gaps"`` in which no split replicates, neither
        of adjacent clusters nor of the whole group in two.
        ``"gaps"`` joins all adjacent clusters that :func:`boundaries` finds not separated.
    min_jaccard, min_recovery
        As in :func:`clusters`.
    min_coclustering
        How often a pair of cells from the two groups must share a cluster, relative to the pairs
        within the groups.
    max_density_ratio
        As in :func:`boundaries`. It defines the groups of ``"gaps"``.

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
