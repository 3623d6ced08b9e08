"""A grid search: the stability of each setting against its number of clusters."""

from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._core.messages import format_count
from .._input.accessors import SlotKey, accept_accessors
from .._search.opening import open_grid_search
from .._search.summary import GridSearchSummary
from . import _style
from ._labels import truncate_names
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._style import BLACK, RED, Kwargs, create_handle

_WIDTH, _HEIGHT = 2.6, 1.8
_HIGHLIGHTS: dict[str, Kwargs] = {
    "selected": {"marker": "o", "ms": 5.5, "mec": BLACK, "mew": 0.8, "mfc": "none", "ls": ""},
    "present": {"marker": "D", "ms": 6.5, "mec": RED, "mew": 1.1, "mfc": "none", "ls": ""},
}
"""By the column of the table that marks the rows."""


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
    return show_or_return(draw_grid_search(open_grid_search(adata, key)), show)


def draw_grid_search(summary: GridSearchSummary) -> list[Axes]:
    table, settings = summary.table, summary.settings
    x_column, x_label = "n_clusters", "number of clusters"
    if settings["searched_resolutions"] and len(table) > 1:
        x_column, x_label = "centrality", "mean ARI with the other settings"
    names = truncate_names(table["use_rep"].unique(), 1.8)
    styles = {use_rep: _style.get_series_style(index) for index, use_rep in enumerate(names)}
    scores = {"subsample_ari": (summary.qualifier, "mean ARI with the subsamples")}
    for parameter, direction in (("batch", "lower"), ("annotation", "higher")):
        if parameter in settings:
            title = f"AMI with {settings[parameter]}"
            scores[f"{parameter}_ami"] = title, f"AMI ({direction} is better)"
    draw = partial(_draw_settings, table, styles, x_column, x_label)
    panels = [
        Panel(title, _WIDTH, _HEIGHT, partial(draw, y_column, y_label))
        for y_column, (title, y_label) in scores.items()
    ]
    legend = [create_handle(names[use_rep], ms=3, **style) for use_rep, style in styles.items()]
    legend.append(create_handle("selected for its number of clusters", **_HIGHLIGHTS["selected"]))
    if table["present"].any():
        label = "your PCs and k" if settings["searched_resolutions"] else "your setting"
        legend.append(create_handle(label, **_HIGHLIGHTS["present"]))
    caption = "Compare settings only within a number of clusters."
    if "row" in settings:
        row = settings["row"]
        count = format_count(table["n_clusters"][row], "cluster")
        caption = f"{settings['column']} has {count}: {summary.format_setting(row)}."
    return draw_figure([panels], [summary.staleness.short_message], legend=legend, caption=caption)


def _draw_settings(
    table: pd.DataFrame,
    styles: dict[str, Kwargs],
    x_column: str,
    x_label: str,
    y_column: str,
    y_label: str,
    ax: Axes,
) -> None:
    x, y = table[x_column].to_numpy(float), table[y_column].to_numpy(float)
    if x_column == "n_clusters":
        ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        margin = max(0.8, 0.05 * np.ptp(x))
        ax.set_xlim(x.min() - margin, x.max() + margin)
        x = x + _style.compute_jitter(len(x), 0.2)
    for use_rep, style in styles.items():
        rows = np.flatnonzero(table["use_rep"] == use_rep)
        ax.plot(x[rows], y[rows], ls="", ms=2.8, mew=0, alpha=0.75, **style)
    for column, style in _HIGHLIGHTS.items():
        rows = np.flatnonzero(table[column])
        ax.plot(x[rows], y[rows], **style)
    _style.style_axes(ax, x_label, y_label)
