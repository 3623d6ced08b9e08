"""An alluvial plot from the reference's clusters to those of one run."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from scipy.cluster.hierarchy import leaves_list, linkage

from .._input.accessors import SlotKey, accept_accessors
from .._results.tables import select_run
from .._summary.result import open_result
from .._text.names import format_run
from ._data import Colours, find_cluster_origins, list_links, read_cluster_colours
from ._labels import format_reference, list_caveats, truncate_names, truncate_text
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._style import GREY, LITERAL_TEXT, NORMAL, Kwargs, style_axes

_MAX_CLUSTERS, _BAR_WIDTH = 200, 0.035
_BAR_SPACING = 0.11
"""Inches between bars, which fit the label of a cluster of any size."""


@accept_accessors
def flow(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    run: str | None = None,
    annotation: SlotKey | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot bands from the reference's clusters to one run's, in proportion to their cell counts.

    The run's clusters are named as in :func:`embedding`. A band is pale if it is the largest of
    both of its clusters, so reassigned cells stand out. The parameters are those of
    :func:`scstab.get.flow`. Either side may have up to 200 clusters.
    """
    result = open_result(adata, key, annotation=annotation)
    run, colours = select_run(result, run), read_cluster_colours(adata, result)
    links = list_links(result, run)
    row_count = max(links["cluster"].nunique(), links["run_cluster"].nunique())
    if not 0 < row_count <= _MAX_CLUSTERS:
        raise ValueError(
            f"A flow plot shows 1 to {_MAX_CLUSTERS} clusters, not {row_count:,}. "
            "See scstab.get.flow."
        )
    sizes, run_sizes = _order_clusters(links)
    names, origins = truncate_names(result.labels.order, 1.5), find_cluster_origins(links)
    run_names = {name: origin.format_name(names) for name, origin in origins.items()}
    run_colours = {name: colours.get(origin.sources[0], GREY) for name, origin in origins.items()}
    spacing = _BAR_SPACING * row_count
    bar_height = float(np.clip(7.5 - spacing, 1.2, min(3.2, 1.2 + 0.1 * row_count)))
    cell_height = bar_height / (bar_height + spacing) / sizes.sum()

    def draw(ax: Axes) -> None:
        tops = _draw_bars(ax, sizes, cell_height, 0, names, colours)
        run_tops = _draw_bars(ax, run_sizes, cell_height, 1, run_names, run_colours)
        bands = links.assign(
            start=links["cluster"].map(tops),
            end=links["run_cluster"].map(run_tops),
            height=links["n_cells"] * cell_height,
        )
        _draw_bands(ax, bands.sort_values(["start", "end"]), colours)
        style_axes(ax, spines=False)
        ax.xaxis.tick_top()
        ax.set_xticks([0, 1], ["reference (cells)", "run (cells)"], color=GREY)
        ax.set(xlim=(-0.03, 1.03), ylim=(1, 0), yticks=[])

    title = (
        f"From {format_reference(result)} to {truncate_text(format_run(result, run), 40)}: "
        f"{sizes.sum():,} cells, ARI {result.runs['ari'][run]:.2f}"
    )
    panel = Panel(title, 3.0, bar_height + spacing, draw)
    return show_or_return(draw_figure([[panel]], list_caveats(result), ax), show, ax)


def _order_clusters(links: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return the cluster sizes of the reference and of the run, ordered so that few bands cross."""
    sizes = links.groupby("cluster", sort=False)["n_cells"].sum()
    if len(sizes) > 2:
        # Reference clusters with similar destinations become adjacent.
        counts = links.pivot(index="cluster", columns="run_cluster", values="n_cells").fillna(0)
        profiles = np.sqrt(counts.loc[sizes.index].div(sizes, axis=0))
        sizes = sizes.iloc[leaves_list(linkage(profiles, "average", optimal_ordering=True))]
    # Each of the run's clusters is placed opposite its largest source.
    sources = links.sort_values("n_cells", ascending=False, kind="stable").drop_duplicates(
        "run_cluster"
    )
    order = np.argsort(sizes.index.get_indexer(sources["cluster"]), kind="stable")
    return sizes, links.groupby("run_cluster")["n_cells"].sum()[sources["run_cluster"].iloc[order]]


def _draw_bars(
    ax: Axes,
    sizes: pd.Series,
    cell_height: float,
    x: int,
    names: Mapping[str, str],
    colours: Colours,
) -> pd.Series:
    """Draw a labelled bar per cluster at ``x`` (0 or 1), and return the y of each top."""
    heights = sizes * cell_height
    spacing = (1 - heights.sum()) / len(heights)
    tops = (heights + spacing).cumsum() - heights - spacing / 2
    fills = [colours.get(name, GREY) for name in sizes.index]
    left, right = x - _BAR_WIDTH / 2, x + _BAR_WIDTH / 2
    bars = [
        [(left, top), (right, top), (right, bottom), (left, bottom)]
        for top, bottom in zip(tops, tops + heights, strict=True)
    ]
    ax.add_collection(PolyCollection(bars, color=fills, linewidth=0.3, zorder=3))
    style: Kwargs = {"ha": "left" if x else "right", "va": "center", **LITERAL_TEXT}
    for name, y in (tops + heights / 2).items():
        ax.text(1.035 if x else -0.035, y, f"{names[name]} ({sizes[name]:,})", size=NORMAL, **style)
    return tops


def _draw_bands(ax: Axes, bands: pd.DataFrame, colours: Colours) -> None:
    heights = bands["height"]
    by_source, by_target = heights.groupby(bands["cluster"]), heights.groupby(bands["run_cluster"])
    starts = (bands["start"] + by_source.cumsum() - heights).to_numpy()[:, None]
    ends = (bands["end"] + by_target.cumsum() - heights).to_numpy()[:, None]
    x = np.linspace(0, 1, 24)
    smoothstep = x * x * (3 - 2 * x)
    outlines = [
        np.column_stack([np.r_[x, x[::-1]], np.r_[top, top[::-1] + height]])
        for top, height in zip(starts + (ends - starts) * smoothstep, heights, strict=True)
    ]
    is_largest = (heights == by_source.transform("max")) & (heights == by_target.transform("max"))
    fills = [colours.get(name, GREY) for name in bands["cluster"]]
    style: Kwargs = {"edgecolors": "none", "alpha": np.where(is_largest, 0.35, 0.85)}
    ax.add_collection(PolyCollection(outlines, facecolors=fills, **style))
