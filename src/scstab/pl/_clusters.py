"""The recovery of each cluster under each perturbation, alone and in the overview."""

from collections.abc import Mapping

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from .._core.messages import format_count
from .._core.states import Cause
from .._input.accessors import SlotKey, accept_accessors
from .._results.recovery import MARGIN, MIN_JACCARD, MIN_RECOVERY, Recovery, RecoveryThresholds
from .._summary.result import ResultSummary, open_result
from .._text.names import format_outcome
from . import _style
from ._cells import add_box_panels, compute_cell_colouring
from ._data import Colours, RunSet, find_embedding, list_run_sets, read_cluster_colours
from ._embedding_view import EmbeddingView
from ._labels import format_headline, list_caveats, measure_width, truncate_names, truncate_text
from ._layout import Colorbar, Plot, PlotResult
from ._runs import add_agreement_panel
from ._style import BLACK, GREY, LITERAL_TEXT, PAGE_WIDTH, RED, SCORE_COLORMAP, SMALL, Kwargs

_MAX_CLUSTERS, _MAX_CELL_WIDTH, _COMPACT_CELL_WIDTH, _GAP = 80, 0.42, 0.35, 0.15
_MAX_OVERVIEW_CLUSTERS, _OVERVIEW_SIDE = 22, 1.95


@accept_accessors
def clusters(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    annotation: SlotKey | None = None,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    margin: float = MARGIN,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot the runs that recover each cluster, by perturbation, with the worst cluster first.

    The columns are the total, the perturbations and their controls. They are followed by the
    cluster's Jaccard index in each run, and by its failure mode or the sample that it depends on.
    Clusters that are not reproducible are bold, and a star marks ``cause="perturbation"``. The
    parameters are those of :func:`scstab.get.clusters`. Of more than 80 clusters, the worst are
    drawn.
    """
    thresholds = RecoveryThresholds(min_jaccard, min_recovery, margin)
    result = open_result(adata, key, annotation=annotation)
    recovery, plot = Recovery(result, thresholds), Plot(list_caveats(result), ax)
    names = _list_worst_clusters(recovery, _MAX_CLUSTERS)
    row_height = float(np.clip(8 / len(names), 0.11, 0.15))
    chart = _RecoveryChart(recovery, names)
    chart.add_panel(
        plot, f"{format_headline(recovery)}\n", row_height, read_cluster_colours(adata, result)
    )
    return plot.show(show)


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
    return draw_overview(summary, basis).show(show)


def draw_overview(summary: ResultSummary, basis: str | None = None) -> Plot:
    result, recovery = summary.result, summary.recovery
    colours = read_cluster_colours(summary.adata, result)
    names, numbers = _list_worst_clusters(recovery, _MAX_OVERVIEW_CLUSTERS), None
    if coordinates := find_embedding(summary.adata, basis):
        view = EmbeddingView(coordinates, result.labels.codes >= 0, _OVERVIEW_SIDE)
        labels = view.select_labels(result.labels, names)
        numbers = labels.texts if labels.numbered else None
    plot = Plot(list_caveats(result), title=format_headline(recovery), page=True)
    _RecoveryChart(recovery, names, numbers).add_panel(plot, "", 0.12, colours)
    plot.start_row()
    if coordinates:
        view.add_cluster_panel(plot, f"The {summary.noun}s", labels, colours)
    add_agreement_panel(plot, [result], "ari", "perturbation")
    plot.start_row()
    if coordinates:
        title = "Cell scores, worst perturbation"
        view.add_score_panel(plot, title, *compute_cell_colouring(result, "ecs"))
    add_box_panels(plot, result, ["ecs"], "perturbation")
    return plot


def _list_worst_clusters(recovery: Recovery, max_count: int) -> list[str]:
    """Return the clusters that depend on one sample, then the others by ascending recovery rate."""
    names = recovery.pooled.sort_values(["recovery_rate", "jaccard_median", "jaccard_min"]).index
    dependent = {dependence.cluster for dependence in recovery.group_dependences}
    return sorted(names, key=lambda name: name not in dependent)[:max_count]


class _RecoveryChart:
    """A heatmap and a strip plot in one axes, whose x coordinates are inches.

    ``numbers`` replace the cluster names on an embedding.
    """

    def __init__(
        self, recovery: Recovery, names: list[str], numbers: Mapping[str, str] | None = None
    ) -> None:
        self.recovery, self.names, self.table = recovery, names, recovery.pooled.loc[names]
        self.indices, result = recovery.clusters.get_indexer(names), recovery.result
        self.run_sets = [RunSet("total", result.counted_runs), *list_run_sets(result)]
        causes = recovery.by_perturbation["cause"].unstack("perturbation")
        columns = [run_set.perturbation for run_set in self.run_sets]
        self.starred = causes.reindex(names, columns=columns).to_numpy() == Cause.PERTURBATION.value
        self.size_width = 0.17 + measure_width(f"{max(recovery.sizes.max(), 1000):,}", SMALL)
        for compact in (False, True):  # The heatmap gets the width that the text leaves.
            texts = truncate_names(recovery.clusters, 1.2 if compact else 1.8)
            self.labels = [
                f"{numbers[name]}  {texts[name]}" if numbers else texts[name] for name in names
            ]
            self.notes, self.strip_width = self._format_notes(compact), 0.65 if compact else 0.95
            text_width = 1.12 * measure_width("\n".join(self.labels)) + self.size_width + 0.3
            text_width += max(measure_width(note, SMALL) for note, _ in self.notes)
            cell_width = (PAGE_WIDTH - text_width - self.strip_width - _GAP) / len(self.run_sets)
            self.cell_width = float(np.clip(cell_width, 0.05, _MAX_CELL_WIDTH))
            if cell_width >= _COMPACT_CELL_WIDTH:
                break

    def add_panel(self, plot: Plot, title: str, row_height: float, colours: Colours) -> None:
        """Add the chart, with its own description appended to ``title``."""
        recovery, thresholds = self.recovery, self.recovery.thresholds
        title += f"Runs that recover each {recovery.result.noun}, out of all runs"
        if len(self.names) < len(recovery.clusters):
            title += f": the worst {len(self.names)} of {len(recovery.clusters):,}"
        caption = (
            f"Recovered: Jaccard index ≥ {thresholds.min_jaccard:g}. Bold: not reproducible "
            f"(recovered in under {100 * thresholds.min_recovery:g}% of the total)."
        )
        if self.starred.any():
            caption += f" * Over {100 * thresholds.margin:g} percentage points below its control."
        if recovery.group_dependences:
            caption += (
                " Depends on a sample: comes mostly from it, and is not recovered without it."
            )
        heatmap_width = self.cell_width * len(self.run_sets)
        width, height = heatmap_width + _GAP + self.strip_width, row_height * len(self.names)
        ax = plot.add_panel(
            title, width, height, caption=caption, colorbar=Colorbar("recovery rate")
        )
        _style.style_axes(ax, spines=False)
        self._draw_heatmap(ax)
        self._draw_strip(ax, heatmap_width + 0.12)
        self._draw_names(ax, colours)
        _style.add_row_notes(ax, "most frequent failure", self.notes)
        ax.set(xlim=(0, width), ylim=(len(self.names) - 0.5, -0.5))

    def _format_notes(self, compact: bool) -> list[tuple[str, str]]:
        """Return the text and the colour of the note beside each row."""
        partners = truncate_names(self.recovery.clusters, 0.85 if compact else 1.3)
        notes = dict.fromkeys(self.names, ("", BLACK))
        for name, row in self.table[self.table["failure_mode"].notna()].iterrows():
            text = format_outcome(row["failure_mode"], partners.get(row["partner"], ""))
            run_count = format_count(row["n_like_this"], "run")
            notes[str(name)] = (text if compact else f"{text} in {run_count}", BLACK)
        for name, groupby, group, _ in reversed(self.recovery.group_dependences):
            notes[name] = (f"depends on {truncate_text(f'{groupby} {group}', 26)}", RED)
        return [notes[name] for name in self.names]

    def _draw_heatmap(self, ax: Axes) -> None:
        counts = [run_set.count_recovered(self.recovery) for run_set in self.run_sets]
        recovered, totals = np.transpose(counts, (1, 2, 0))[:, self.indices]
        rates, width = recovered / np.where(totals > 0, totals, np.nan), self.cell_width
        x, y = width * np.arange(len(counts) + 1), np.arange(len(self.names) + 1) - 0.5
        ax.pcolormesh(x, y, rates, cmap=SCORE_COLORMAP, vmin=0, vmax=1, ec="white", lw=0.6)
        centres, backgrounds = x[:-1] + width / 2, SCORE_COLORMAP(np.nan_to_num(rates, nan=1.0))
        counts_fit = measure_width(f"{totals.max()}/{totals.max()}*", SMALL) < width + 0.06
        for index in np.ndindex(rates.shape):
            text = f"{recovered[index]}/{totals[index]}" if totals[index] else "–"
            text = (text if counts_fit else "") + ("*" if self.starred[index] else "")
            _style.add_cell_text(ax, float(centres[index[1]]), index[0], text, backgrounds[index])
        for edge in x[[1, 1 + len(self.recovery.result.perturbations)]]:
            ax.axvline(edge, color="white", linewidth=3)
        angle = next((angle for angle in (25, 45) if width * np.sin(np.radians(angle)) > 0.12), 90)
        style: Kwargs = {"ha": "left", "va": "center" if angle == 90 else "bottom", **LITERAL_TEXT}
        labels = [truncate_text(run_set.label, 26) for run_set in self.run_sets]
        ax.xaxis.tick_top()
        ax.set_xticks(centres, labels, rotation=angle, rotation_mode="anchor", **style)

    def _draw_strip(self, ax: Axes, left: float) -> None:
        recovery, width = self.recovery, self.strip_width
        runs = recovery.locate_runs(recovery.result.counted_runs)
        jaccard = recovery.jaccard[np.ix_(runs, self.indices)]
        rows, min_jaccard = np.arange(len(self.names)), recovery.thresholds.min_jaccard
        ax.hlines(rows, left, left + width, _style.GRID_COLOUR, linewidth=0.5, zorder=0)
        ax.axvline(left + width * min_jaccard, **_style.THRESHOLD_LINE)
        _style.draw_run_points(ax, left + width * jaccard, rows, jaccard >= min_jaccard, scale=0.65)
        bottom = len(rows) - 0.5
        ax.hlines(bottom, left, left + width, GREY, linewidth=0.6, clip_on=False)
        style: Kwargs = {"textcoords": "offset points", "ha": "center", "va": "top", "size": SMALL}
        for tick in (0, 0.5, 1):
            ax.annotate(f"{tick:g}", (left + width * tick, bottom), (0, -2), **style)
        ax.annotate("Jaccard by run", (left + width / 2, bottom), (0, -11), **style)

    def _draw_names(self, ax: Axes, colours: Colours) -> None:
        rows = np.arange(len(self.names))
        ticks = ax.set_yticks(rows, self.labels, **LITERAL_TEXT)
        ax.tick_params(axis="y", pad=72 * self.size_width + 3)
        for tick, reproducible in zip(ticks, self.table["reproducible"], strict=True):
            tick.label1.set_fontweight("normal" if reproducible else "bold")
        fills = [colours.get(name, GREY) for name in self.names]
        transform = _style.offset_rows(ax, 3 - 72 * self.size_width)
        ax.scatter(0 * rows, rows, 26, fills, marker="s", lw=0, clip_on=False, transform=transform)
        transform = _style.offset_rows(ax, -3)
        style: Kwargs = {"ha": "right", "fontsize": SMALL, "color": GREY, "transform": transform}
        for row, size in enumerate(self.table["size"]):
            ax.text(0, row, f"{size:,}", va="center_baseline", in_layout=False, **style)
        ax.text(0, -0.6, "cells", va="bottom", fontstyle="italic", **style)
