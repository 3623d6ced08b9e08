"""The settings of a resolution sweep and of a grid search."""

from itertools import product

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from .._core.messages import format_count, format_letters
from .._input.accessors import SlotKey, accept_accessors
from .._search.opening import find_majority_labels, open_grid_search, open_sweep
from .._search.summary import GridSearchSummary, SweepSummary
from .._search.sweep import Rejection
from . import _style
from ._labels import measure_width, truncate_names, truncate_text, truncate_to_width
from ._layout import Colorbar, Plot, PlotResult
from ._style import BLACK, BLUE, GREY, LIGHT_GREY, PAGE_WIDTH, RED, SMALL, Kwargs, create_handle

_MIN_BRANCH_FRACTION, _MAX_NODE_NAME_LENGTH = 0.1, 4
_ROW_HEIGHT, _AGREEMENT_WIDTH, _PADDING = 0.36, 1.15, 0.65
"""In inches."""
_MIN_NODE_DIAMETER, _MAX_NODE_DIAMETER = 9, 17
"""In points."""
_HIGHLIGHTS: dict[str, Kwargs] = {
    "selected": {"marker": "o", "ms": 5.5, "mec": BLACK, "mew": 0.8, "mfc": "none", "ls": ""},
    "present": {"marker": "D", "ms": 6.5, "mec": RED, "mew": 1.1, "mfc": "none", "ls": ""},
}
"""By the column of the grid search's table that marks the rows."""


@accept_accessors
def sweep(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    annotation: SlotKey | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot each resolution's agreement with its subsamples, beside a tree of the clusters.

    A branch joins two clusters if the finer one has at least a tenth of its cells from the coarser.
    A node's size shows its cell count, and its colour its mean Jaccard index. Your clustering's
    row is shaded, and its labels name the nodes: ``3a`` is a part of cluster 3, and ``3+5`` joins
    two clusters. In a crowded row that is shortened to ``3+``, or the names are omitted. Long
    labels are shown as with ``annotation``.

    Parameters
    ----------
    adata, key
        The cells, and the sweep's key if there are several.
    annotation
        An ``.obs`` column. Each node then has the letter of its majority label instead of its name.
    show
        Whether to show the figure.
    """
    summary = open_sweep(adata, key)
    labels = None if annotation is None else find_majority_labels(adata, summary, annotation)
    return draw_sweep(summary, labels).show(show)


def draw_sweep(summary: SweepSummary, majority_labels: pd.Categorical | None = None) -> Plot:
    """Draw the sweep. ``majority_labels`` has one label per row of ``summary.clusters``."""
    plot, node_texts = Plot([summary.staleness.short_message]), list(summary.clusters["name"])
    if summary.labels and majority_labels is None:
        plot.caption = f"Nodes are named by {truncate_text(summary.named_by, 24)}"
        if max(map(len, summary.labels.names), default=0) > _MAX_NODE_NAME_LENGTH:
            majority_labels = summary.find_majority_labels(summary.labels)
            plot.caption += ": each has the letter of its majority label."
        else:
            plot.caption += ": a letter marks a part of one of its clusters, and + joins several."
    if majority_labels is not None:
        node_texts = [format_letters(code) if code >= 0 else "" for code in majority_labels.codes]
        names = enumerate(truncate_names(majority_labels.categories, 1.8).values())
        plot.legend = [
            create_handle(f"{format_letters(code)}: {name}", marker="") for code, name in names
        ]
    row_labels, verdicts = _format_row_labels(summary), _format_verdicts(summary)
    _add_agreement_panel(plot, summary.table, row_labels)
    text_width = measure_width("\n".join(row_labels)) + measure_width("\n".join(verdicts), SMALL)
    width, height = PAGE_WIDTH - text_width - _PADDING - _AGREEMENT_WIDTH, plot.panels[0].height
    legend = [
        create_handle(label, marker=marker, ms=5, mfc="white", mew=0.6)
        for label, marker in (("reproducible", "o"), ("not reproducible", "s"))
        if summary.clusters["reproducible"].notna().all()
    ]
    colorbar = Colorbar("mean Jaccard index over the subsamples")
    ax = plot.add_panel(_format_title(summary), width, height, legend=legend, colorbar=colorbar)
    _style.style_axes(ax, spines=False)
    _draw_nodes(ax, summary, _draw_branches(ax, summary), node_texts, width)
    colours = np.where(summary.table["passes"], BLUE, GREY)
    _style.add_row_notes(ax, "number of clusters", list(zip(verdicts, colours, strict=True)))
    ax.set(xticks=[], yticks=[], xlim=(0, 1), ylim=(len(verdicts) - 0.4, -0.6))
    for panel, row in product(plot.panels, np.flatnonzero(summary.table["present"]).tolist()):
        _style.shade_rows(panel.ax, row, row, "#fdf3d0")
    return plot


def _format_row_labels(summary: SweepSummary) -> list[str]:
    table, user = summary.table, summary.user_clustering
    columns = dict.fromkeys(summary.present_rows.index, user and user.column)
    if summary.settings.get("user_partitions"):
        columns = table["column"].to_dict()
    prefixes = {value: f"{truncate_text(name, 18)}: " for value, name in columns.items()}
    return [f"{prefixes.get(value, '')}{value:.4g}" for value in table.index]


def _format_verdicts(summary: SweepSummary) -> list[str]:
    table = summary.table
    verdicts = table["reason"].replace(
        {Rejection.ONE_CLUSTER.value: "not split", Rejection.TOO_MANY_CLUSTERS.value: "too many"}
    )
    verdicts = verdicts.mask(table["passes"], "passes")
    verdicts = verdicts.mask(table.index == summary.finest_passing, "finest passing")
    return [
        f"{count}: {verdict}" for count, verdict in zip(table["n_clusters"], verdicts, strict=True)
    ]


def _format_title(summary: SweepSummary) -> str:
    scope, resolution = truncate_text(summary.scope, 40), summary.finest_passing
    scope = f" {scope}" if scope else ""
    if np.isnan(resolution):
        return f"{summary.qualifier}, no resolution passes{scope}"
    return f"{summary.qualifier}, the finest passing resolution{scope} is {resolution:.4g}"


def _add_agreement_panel(plot: Plot, table: pd.DataFrame, labels: list[str]) -> None:
    rows, has_null = np.arange(len(table)), table["null_ari"].notna().to_numpy()
    legend = [
        create_handle("passes", color=BLUE, ms=4),
        create_handle("fails", color=BLUE, ms=4, mfc="white"),
        *([Patch(color=LIGHT_GREY, label="Gaussian null")] if has_null.any() else []),
    ]
    ax = plot.add_panel("Subsamples", _AGREEMENT_WIDTH, _ROW_HEIGHT * len(rows), legend=legend)
    _style.set_rows(ax, labels, "ARI: median and range", grid=False)
    ax.set_ylabel("resolution", fontsize=_style.NORMAL)
    low, high = table["null_ari_min"][has_null], table["null_ari"][has_null]
    ax.barh(rows[has_null], high - low, 0.5, low, color=LIGHT_GREY, edgecolor=LIGHT_GREY)
    ax.hlines(rows, table["ari_min"], table["ari_max"], BLUE, linewidth=0.8)
    fills = np.where(table["passes"], BLUE, "white")
    ax.scatter(table["ari_median"], rows, 16, fills, edgecolors=BLUE, linewidths=0.8, zorder=3)
    ax.set(xlim=(min(0, table["ari_min"].min() - 0.05), 1.06), xticks=[0, 0.5, 1])


def _draw_nodes(
    ax: Axes, summary: SweepSummary, x: np.ndarray, texts: list[str], width: float
) -> None:
    clusters, counts = summary.clusters, summary.table["n_clusters"].to_numpy()
    y, fills = (
        np.repeat(np.arange(len(counts)), counts),
        _style.SCORE_COLORMAP(clusters["jaccard_mean"]),
    )
    spacing = 72 * width / counts[y]
    relative_sizes = np.sqrt(clusters["size"] / clusters["size"].max())
    diameters = np.interp(relative_sizes, [0, 1], [_MIN_NODE_DIAMETER, _MAX_NODE_DIAMETER])
    diameters = np.minimum(diameters, 0.95 * spacing)
    # A sweep of format 1 or 2 has no recovery rates: all its nodes are round, without a legend.
    reproducible = clusters["reproducible"].to_numpy(bool, na_value=True)
    for mask, marker, scale in ((reproducible, "o", 1), (~reproducible, "s", 0.85)):
        areas = scale * diameters[mask] ** 2
        ax.scatter(x[mask], y[mask], areas, fills[mask], marker=marker, ec=BLACK, lw=0.3)
    for row, count in enumerate(counts):
        nodes = np.flatnonzero(y == row)
        row_texts = _fit_names([texts[node] for node in nodes], width / count)
        is_inside = all(
            72 * measure_width(text, SMALL) <= diameter + 0.5
            for text, diameter in zip(row_texts, diameters[nodes], strict=False)
        )
        offset = 0 if is_inside else (diameters[nodes].max() / 2 + 3) / 72 / _ROW_HEIGHT
        for node, text in zip(nodes, row_texts, strict=False):
            background = fills[node] if is_inside else "white"
            _style.add_cell_text(ax, x[node], row + offset, text, background)
            if not is_inside:  # Branches would cross the name.
                ax.texts[-1].set_bbox({"fc": "white", "ec": "none", "pad": 0})


def _fit_names(names: list[str], width: float) -> list[str]:
    """Return the names of one row, each shortened to ``width``, or none if one does not fit."""
    texts = []
    for name in names:
        first, separator, _ = name.partition("+")
        fits = measure_width(name, SMALL) <= width
        texts.append(name if fits else truncate_to_width(first + separator, width, SMALL))
    return texts if measure_width("\n".join(texts), SMALL) <= width else []


def _draw_branches(ax: Axes, summary: SweepSummary) -> np.ndarray:
    """Draw the branches, and return the x of each node: in the order of its parents' mean x."""
    names = [summary.clusters.loc[resolution].index for resolution in summary.table.index]
    positions = [(np.arange(len(names[0])) + 0.5) / len(names[0])]
    lines, widths = [], []
    for row, resolution in enumerate(summary.table.index[1:]):
        branches = summary.branches[summary.branches["resolution"] == resolution]
        parents = names[row].get_indexer(branches["parent"].astype(str))
        children = names[row + 1].get_indexer(branches["cluster"].astype(str))
        counts = np.zeros((len(names[row]), len(names[row + 1])))
        counts[parents, children] = branches["n_cells"]
        fractions = counts / counts.sum(axis=0).clip(1)
        ranks = np.argsort(np.argsort(positions[row] @ fractions, kind="stable"))
        positions.append((ranks + 0.5) / len(ranks))
        for parent, child in np.argwhere(fractions >= _MIN_BRANCH_FRACTION):
            lines.append([(positions[row][parent], row), (positions[-1][child], row + 1)])
            widths.append(1.2 * fractions[parent, child])
    ax.add_collection(LineCollection(lines, linewidths=widths, colors="#b0b0b0", zorder=0.5))
    return np.concatenate(positions)


@accept_accessors
def grid_search(
    adata: AnnData, key: SlotKey | None = None, *, show: bool | None = None
) -> PlotResult:
    """Plot each setting's mean ARI with its subsamples against its number of clusters.

    The setting selected for each number and your clustering's setting are marked. After a search
    for one number of clusters, the x axis is the centrality instead. There is a further panel for
    the AMI with ``batch`` and with ``annotation``, if the search had them.

    Parameters
    ----------
    adata, key
        The cells, and the search's key if there are several.
    show
        Whether to show the figure.
    """
    return draw_grid_search(open_grid_search(adata, key)).show(show)


def draw_grid_search(summary: GridSearchSummary) -> Plot:
    table, settings = summary.table, summary.settings
    names = truncate_names(table["use_rep"].unique(), 1.8)
    styles = {use_rep: _style.get_series_style(index) for index, use_rep in enumerate(names)}
    legend = [create_handle(names[use_rep], ms=3, **style) for use_rep, style in styles.items()]
    legend.append(create_handle("selected for its number of clusters", **_HIGHLIGHTS["selected"]))
    if table["present"].any():
        label = "your PCs and k" if settings["searched_resolutions"] else "your setting"
        legend.append(create_handle(label, **_HIGHLIGHTS["present"]))
    caption = "Compare settings only within a number of clusters."
    if "row" in settings:
        count = format_count(table["n_clusters"][settings["row"]], "cluster")
        caption = f"{settings['column']} has {count}: {summary.format_setting(settings['row'])}."
    scores = {"subsample_ari": (summary.qualifier, "mean ARI with the subsamples")}
    for name, direction in (("batch", "lower"), ("annotation", "higher")):
        if name in settings:
            scores[f"{name}_ami"] = f"AMI with {settings[name]}", f"AMI ({direction} is better)"
    plot = Plot([summary.staleness.short_message], legend=legend, caption=caption)
    for column, (title, ylabel) in scores.items():
        ax, y = plot.add_panel(title, 2.6, 1.8), table[column]
        if settings["searched_resolutions"] and len(table) > 1:
            x, xlabel = table["centrality"], "mean ARI with the other settings"
        else:
            x, xlabel = table["n_clusters"], "number of clusters"
            ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
            margin = max(0.8, 0.05 * np.ptp(x))
            ax.set_xlim(x.min() - margin, x.max() + margin)
            x = x + _style.compute_jitter(len(x), 0.2)
        for use_rep, style in styles.items():
            mask = table["use_rep"] == use_rep
            ax.plot(x[mask], y[mask], ls="", ms=2.8, mew=0, alpha=0.75, **style)
        for name, style in _HIGHLIGHTS.items():
            ax.plot(x[table[name]], y[table[name]], **style)
        _style.style_axes(ax, xlabel, ylabel)
    return plot
