"""The main panels of a result on one page."""

from dataclasses import replace

from anndata import AnnData
from matplotlib.axes import Axes

from .._input.accessors import SlotKey, accept_accessors
from .._results.recovery import MIN_JACCARD, MIN_RECOVERY, RecoveryThresholds
from .._summary.result import ResultSummary, open_result
from ._agreement import create_agreement_panel
from ._clusters import RecoveryChart, list_worst_clusters
from ._data import find_embedding, read_cluster_colours
from ._embedding import create_cell_score_panel
from ._embedding_view import EmbeddingView
from ._labels import format_headline, list_caveats
from ._layout import PlotResult, draw_figure, show_or_return
from ._scores import create_box_panel

_SIDE, _MAX_CLUSTERS = 1.95, 22


@accept_accessors
def overview(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    annotation: SlotKey | None = None,
    basis: SlotKey | None = None,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    show: bool | None = None,
) -> PlotResult:
    """Plot the main results in one figure, 180 mm wide.

    It starts with the recovery of each cluster, or of the worst 22. The other panels show the
    clusters, the agreement of each run, and the cell scores on the embedding and as box plots.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    annotation
        An ``.obs`` column of labels, which every panel scores in place of the clusters.
    basis
        The embedding. If the object has no coordinates, its two panels are omitted.
    min_jaccard, min_recovery
        As in :func:`scstab.get.clusters`.
    show
        Whether to show the figure.
    """
    thresholds = RecoveryThresholds(min_jaccard, min_recovery)
    summary = ResultSummary(adata, open_result(adata, key, annotation=annotation), thresholds)
    return show_or_return(draw_overview(summary, basis), show)


def draw_overview(summary: ResultSummary, basis: str | None = None) -> list[Axes]:
    result, recovery = summary.result, summary.recovery
    colours = read_cluster_colours(summary.adata, result)
    names, numbers = list_worst_clusters(recovery, _MAX_CLUSTERS), None
    rows = [
        [create_agreement_panel([result], "ari", "perturbation")],
        [create_box_panel(result, "ecs", "perturbation")],
    ]
    if coordinates := find_embedding(summary.adata, basis):
        view = EmbeddingView(coordinates, result.labels.codes >= 0, _SIDE)
        labels = view.select_labels(result.labels.to_categorical(), names)
        numbers = labels.texts if labels.numbered else None
        rows[0].insert(0, view.create_cluster_panel(f"The {summary.noun}s", labels, colours))
        scores = create_cell_score_panel(result, view, "ecs")
        rows[1].insert(0, replace(scores, title="Cell scores, worst perturbation"))
    chart = RecoveryChart(recovery, colours, names, numbers).create_panel(row_height=0.12)
    title = format_headline(recovery)
    return draw_figure([[chart], *rows], list_caveats(result), page=True, title=title)
