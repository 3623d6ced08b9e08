"""The rank of each cluster's marker genes in every run."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import batched

import numpy as np
from anndata import AnnData
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._analyses.markers.analysis import Markers
from .._core.arguments import validate_choice, validate_integer, validate_list
from .._input.accessors import SlotKey, accept_accessors
from .._summary.result import open_analysis
from . import _style
from ._labels import append_scope, list_caveats, measure_width, truncate_text
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._style import BLACK, GREY, LIGHT_GREY, PAGE_WIDTH, SMALL, Kwargs

_MAX_CLUSTERS, _MAX_GENE_LENGTH, _ROW_HEIGHT, _PANEL_WIDTH = 24, 20, 0.125, 1.05
_CAPTION = "Beside a gene: the runs that keep it, unless all do."


@accept_accessors
def markers(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    clusters: str | Iterable[str] | None = None,
    n_genes: int = 8,
    gene_symbols: SlotKey | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot the rank of each cluster's top markers in every run, on a logarithmic axis.

    The dashed line is ``within`` of :func:`scstab.tl.markers`, which must have been run. A gene
    that is not kept in every run has its count beside it. The last row pools the remaining
    markers, and the count above a panel is of the runs that recover the cluster.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    clusters
        By default all. Of more than 24, those whose markers are kept least often.
    n_genes
        The number of markers to draw per cluster.
    gene_symbols
        The ``.var`` column with the gene names. By default that of :func:`scstab.tl.markers`.
    ax, show
        The axes for a single cluster, and whether to show the figure.
    """
    result, stored = open_analysis(adata, key, Markers, gene_symbols)
    chart = MarkerChart(stored, validate_integer("n_genes", n_genes))
    names = validate_list(
        "clusters", clusters, lambda name, value: validate_choice(name, str(value), chart.clusters)
    )
    title = "Rank of each marker in every run"
    if not names:
        names = chart.list_least_stable(_MAX_CLUSTERS)
        if len(names) < len(chart.clusters):
            title += f": the {len(names)} of {len(chart.clusters)} clusters with the fewest kept"
    if ax is not None and len(names) > 1:
        raise ValueError("This plot has a panel per cluster, so ax= needs clusters= with one name.")
    gene_width = max(measure_width("\n".join(chart.list_row_labels(name))) for name in names)
    column_count = int(PAGE_WIDTH // (gene_width + _PANEL_WIDTH + 0.6))
    panels = []
    for name in names:
        prefix = "Cluster " if stored.settings.annotation is None and len(name) < 6 else ""
        panel = chart.create_panel(name, prefix + truncate_text(name, 26), show_recovery=True)
        panels.append(replace(panel, legend=()))
    rows = list(batched(panels, column_count, strict=False))
    caveats = list_caveats(result, stored.staleness)
    title, legend = "" if ax else append_scope(title, result), chart.create_legend()
    axes = draw_figure(rows, caveats, ax, title=title, legend=legend, caption=_CAPTION)
    return show_or_return(axes, show, ax)


class MarkerChart:
    """Creates one panel per cluster, all on the same axis of log10(rank)."""

    def __init__(self, stored: Markers, gene_count: int) -> None:
        self.stored, self.gene_count, self.table = stored, gene_count, stored.build_table()
        self.indices = stored.reference.groupby("cluster", sort=False).indices
        self.clusters = list(stored.reference["cluster"].unique())
        self.run_mask, self.control_mask = stored.run_sets.get_pooled_masks()
        self.log_ranks = np.log10(stored.ranks)
        self.log_limit = np.fmax.reduce(
            self.log_ranks, None, initial=np.log10(2 * stored.settings.within)
        )

    def list_least_stable(self, max_count: int) -> list[str]:
        """Return the clusters with the lowest fraction of kept markers, in their usual order."""
        totals = self.table.groupby("cluster", sort=False)[["n_kept", "n_runs"]].sum()
        lowest = (totals["n_kept"] / totals["n_runs"].clip(1)).nsmallest(max_count).index
        return [name for name in self.clusters if name in lowest]

    def list_row_labels(self, name: str) -> list[str]:
        genes = self.stored.reference["gene"].iloc[self.indices[name]]
        labels = [truncate_text(gene, _MAX_GENE_LENGTH) for gene in genes[: self.gene_count]]
        return [*labels, f"next {len(genes) - len(labels)}"] if len(genes) > len(labels) else labels

    def create_legend(self) -> list[Artist]:
        kept = f"kept (top {self.stored.settings.within})"
        legend: list[Artist] = [*_style.create_run_handles(kept, "not kept")]
        if self.control_mask.any():
            legend.append(Patch(color=LIGHT_GREY, label="range of the seed control"))
        return legend

    def create_panel(
        self, name: str, title: str, *, width: float = _PANEL_WIDTH, show_recovery: bool = False
    ) -> Panel:
        stored, indices, labels = self.stored, self.indices[name], self.list_row_labels(name)
        rows = np.minimum(np.arange(len(indices)), self.gene_count)
        counts = self.table.iloc[indices].groupby(rows)[["n_kept", "n_runs"]].sum()

        def draw(ax: Axes) -> None:
            _style.set_rows(ax, len(labels), labels, "rank")
            for label in ax.get_yticklabels()[: self.gene_count]:
                label.set_fontstyle("italic")
            ranks, kept = self.log_ranks[:, indices], stored.kept[:, indices]
            low, high = (
                f.reduce(ranks[self.control_mask], initial=np.nan) for f in (np.fmin, np.fmax)
            )
            ax.hlines(rows, low - 0.03, high + 0.03, LIGHT_GREY, linewidth=6.5, zorder=1)
            _style.draw_run_points(ax, ranks[self.run_mask], rows, kept[self.run_mask], scale=0.7)
            ax.axvline(np.log10(stored.settings.within), **_style.THRESHOLD_LINE)
            exponents = range(0, int(self.log_limit) + 1, 1 if self.log_limit < 4 else 2)
            ax.set_xticks(exponents, [f"{10**exponent}" for exponent in exponents])
            ax.set_xlim(-0.05 * self.log_limit, 1.05 * self.log_limit)
            for row, kept_count, run_count in counts[
                counts["n_kept"] < counts["n_runs"]
            ].itertuples():
                # The percentage is rounded down, so that it is never 100.
                text = (
                    f"{100 * kept_count // run_count}%"
                    if row == self.gene_count
                    else f"{kept_count}/{run_count}"
                )
                _style.add_row_note(ax, row, text, BLACK)
            if show_recovery:
                self._add_recovery_count(ax, indices[0])

        return Panel(title, width, _ROW_HEIGHT * (len(labels) + 0.2), draw, self.create_legend())

    def _add_recovery_count(self, ax: Axes, index: int) -> None:
        """Write the runs that recover the cluster. One that absorbs it fails, although untested."""
        failed = self.stored.not_recovered[self.run_mask, index]
        run_count = np.count_nonzero(failed | self.stored.tested[self.run_mask, index])
        style: Kwargs = {
            "va": "bottom",
            "color": BLACK if failed.any() else GREY,
            "fontsize": SMALL,
        }
        ax.text(1, -0.6, "recovered in", ha="right", transform=ax.get_yaxis_transform(), **style)
        _style.add_row_note(ax, -0.6, f"{run_count - failed.sum()}/{run_count}", **style)
