"""The main panels of a result on one page."""

from dataclasses import replace

from anndata import AnnData
from matplotlib.axes import Axes

from .._analysis.merging import Merging
from .._core.messages import format_count, format_letters
from .._input.accessors import SlotKey, accept_accessors
from .._summary.opening import open_result
from .._summary.result import ResultSummary
from ._agreement import create_agreement_panel
from ._clusters import RecoveryChart, list_worst_clusters
from ._data import find_embedding, read_cluster_colours
from ._embedding import create_cell_score_panel
from ._embedding_view import EmbeddingView
from ._labels import format_reference, list_caveats
from ._layout import PlotResult, draw_figure, show_or_return
from ._scores import create_histogram_panel

_SIDE, _MAX_CLUSTERS = 1.95, 22


@accept_accessors
def overview(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    annotation: SlotKey | None = None,
    basis: SlotKey | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot the main results in one figure, 180 mm wide.

    The panels show the clusters, the agreement of each run, the cell scores on the embedding and
    as histograms, and the recovery of each cluster. Of more than 22 clusters, the worst are named.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    annotation
        An ``.obs`` column of labels, which every panel scores in place of the clusters.
    basis
        The embedding. If the object has no coordinates, its two panels are omitted.
    show
        Whether to show the figure.
    """
    summary = ResultSummary(adata, open_result(adata, key, annotation=annotation))
    return show_or_return(draw_overview(summary, basis), show)


def draw_overview(summary: ResultSummary, basis: str | None = None) -> list[Axes]:
    result, recovery = summary.result, summary.recovery
    embedding, colours = (
        find_embedding(summary.adata, basis),
        read_cluster_colours(summary.adata, result),
    )
    names, numbers = list_worst_clusters(recovery, _MAX_CLUSTERS), None
    rows = [
        [create_agreement_panel([result], "ari", "perturbation")],
        [create_histogram_panel(result, "ecs", "perturbation", height=_SIDE if embedding else 0)],
    ]
    if embedding:
        view = EmbeddingView(embedding, result.labels.codes >= 0, _SIDE)
        labels = view.select_labels(result.labels.to_categorical(), names)
        numbers = labels.texts if labels.numbered else None
        title = f"{format_reference(result)}: {format_count(len(recovery.clusters), summary.noun)}"
        rows[0].insert(0, view.create_cluster_panel(title, labels, colours))
        scores = create_cell_score_panel(result, view, "ecs")
        rows[1].insert(0, replace(scores, title="Cell scores, worst perturbation"))
    letters = _assign_group_letters(summary.merging)
    chart = RecoveryChart(recovery, colours, names, numbers, letters).create_panel(row_height=0.12)
    if letters:
        chart = replace(
            chart,
            caption=f"{chart.caption} Rows with the same letter are reproducible once merged.",
        )
    return draw_figure([*rows, [chart]], list_caveats(result), page=True)


def _assign_group_letters(merging: Merging | None) -> dict[str, str]:
    """Return a letter per cluster in a reproducible group of several, unless it has all cells."""
    if merging is None or len(merging.groups) == 1:
        return {}
    groups = merging.groups["clusters"][merging.groups["reproducible"]]
    return {
        name: format_letters(index).upper()
        for index, names in enumerate(names for names in groups if len(names) > 1)
        for name in names
    }
