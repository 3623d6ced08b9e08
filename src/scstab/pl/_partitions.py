"""One run's partition beside the reference's, in the reference's names and colours."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from scipy.cluster.hierarchy import leaves_list, linkage

from .._core.messages import format_letters
from .._input.accessors import SlotKey, accept_accessors
from .._results.result import Result
from .._results.tables import build_flow_table, select_run
from .._summary.result import open_result
from .._text.names import format_run
from . import _style
from ._data import Colours, read_cluster_colours
from ._embedding_view import ClusterLabels, EmbeddingView
from ._labels import format_reference, list_caveats, truncate_names, truncate_text
from ._layout import Plot, PlotResult
from ._style import GREY, LITERAL_TEXT, NORMAL, Kwargs

_MAX_CLUSTERS, _BAR_WIDTH = 200, 0.035
_BAR_SPACING = 0.11
"""Inches between bars, which fit the label of a cluster of any size."""
_PART_TINTS = [(1, 0), (1, 0.5), (0, 0.45), (1, 0.75), (0, 0.7)]
"""For successive parts of a split: the grey level to blend with, and its weight."""


class ClusterOrigin(NamedTuple):
    """The reference clusters from which a run's cluster has its cells."""

    sources: list[str]
    """The largest contributor, then every other cluster of which it has more than half."""
    part: int | None
    """Its rank by size among the run's clusters with the same first source, unless it is alone."""

    def format_name(self, texts: Mapping[str, str]) -> str:
        """Return ``3+7`` for a merge, and ``3a`` or ``3b`` for a part of a split."""
        first, *others = (texts.get(name, truncate_text(name)) for name in self.sources)
        if self.part is not None:
            suffix = format_letters(self.part)
            first += suffix if first[-1:].isdigit() else f" ({suffix})"
        name = "+".join([first, *others])
        return name if len(name) <= 24 or not others else f"{first} + {len(others)} more"

    def compute_colour(self, colours: Colours) -> tuple[float, ...]:
        grey_level, weight = _PART_TINTS[(self.part or 0) % len(_PART_TINTS)]
        colour = np.array(to_rgb(colours.get(self.sources[0], GREY)))
        return tuple(colour + weight * (grey_level - colour))


def _list_links(result: Result, run: str) -> pd.DataFrame:
    """Return the table of ``build_flow_table``, with names instead of categories."""
    return build_flow_table(result, run).astype({"cluster": object, "run_cluster": object})


def _find_origins(links: pd.DataFrame) -> dict[str, ClusterOrigin]:
    """Return the origin of each of a run's clusters. The parts of a split are in rank order."""
    links = links.sort_values("n_cells", ascending=False, kind="stable")
    is_largest = ~links["run_cluster"].duplicated()
    is_majority = links["n_cells"] > links.groupby("cluster")["n_cells"].transform("sum") / 2
    sources = links[is_largest | is_majority].groupby("run_cluster")["cluster"].agg(list)
    parts = links[is_largest].groupby("cluster")["run_cluster"].agg(list)
    return {
        name: ClusterOrigin(sources[name], rank if len(names) > 1 else None)
        for names in parts
        for rank, name in enumerate(names)
    }


def draw_run_embedding(result: Result, view: EmbeddingView, colours: Colours, run: str) -> Plot:
    labels = view.select_labels(result.labels, result.labels.order)
    origins = _find_origins(_list_links(result, run))
    run_texts = {name: origin.format_name(labels.texts) for name, origin in origins.items()}
    plot = Plot(list_caveats(result), legend=labels.create_legend(colours))
    view.add_cluster_panel(plot, f"Reference: {format_reference(result)}", labels, colours)
    view.add_cluster_panel(
        plot,
        f"Run: {truncate_text(format_run(result, run), 40)}, ARI {result.runs['ari'][run]:.2f}",
        ClusterLabels(result.get_partition(run), run_texts if labels.texts else {}),
        {name: origin.compute_colour(colours) for name, origin in origins.items()},
    )
    return plot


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
    links = _list_links(result, run)
    row_count = max(links["cluster"].nunique(), links["run_cluster"].nunique())
    if not 0 < row_count <= _MAX_CLUSTERS:
        raise ValueError(
            f"A flow plot shows 1 to {_MAX_CLUSTERS} clusters, not {row_count:,}. "
            "See scstab.get.flow."
        )
    sizes, origins = _order_clusters(links), _find_origins(links)
    # Each of the run's clusters is placed opposite its largest source.
    run_order = sorted(origins, key=lambda name: sizes.index.get_loc(origins[name].sources[0]))
    run_sizes = links.groupby("run_cluster")["n_cells"].sum()[run_order]
    names = truncate_names(result.labels.order, 1.5)
    run_names = {name: origin.format_name(names) for name, origin in origins.items()}
    run_colours = {name: colours.get(origin.sources[0], GREY) for name, origin in origins.items()}
    spacing = _BAR_SPACING * row_count
    bar_height = float(np.clip(7.5 - spacing, 1.2, min(3.2, 1.2 + 0.1 * row_count)))
    cell_height = bar_height / (bar_height + spacing) / sizes.sum()
    title = (
        f"From {format_reference(result)} to {truncate_text(format_run(result, run), 40)}: "
        f"{sizes.sum():,} cells, ARI {result.runs['ari'][run]:.2f}"
    )
    plot = Plot(list_caveats(result), ax)
    ax = plot.add_panel(title, 3.0, bar_height + spacing)
    tops = _draw_bars(ax, sizes, cell_height, 0, names, colours)
    run_tops = _draw_bars(ax, run_sizes, cell_height, 1, run_names, run_colours)
    bands = links.assign(start=links["cluster"].map(tops), end=links["run_cluster"].map(run_tops))
    _draw_bands(ax, bands.sort_values(["start", "end"]), cell_height, colours)
    _style.style_axes(ax, spines=False)
    ax.xaxis.tick_top()
    ax.set_xticks([0, 1], ["reference (cells)", "run (cells)"], color=GREY)
    ax.set(xlim=(-0.03, 1.03), ylim=(1, 0), yticks=[])
    return plot.show(show)


def _order_clusters(links: pd.DataFrame) -> pd.Series:
    """Return the reference's cluster sizes. Those with similar destinations are adjacent."""
    sizes = links.groupby("cluster", sort=False)["n_cells"].sum()
    if len(sizes) <= 2:
        return sizes
    counts = links.pivot(index="cluster", columns="run_cluster", values="n_cells").fillna(0)
    profiles = np.sqrt(counts.loc[sizes.index].div(sizes, axis=0))
    return sizes.iloc[leaves_list(linkage(profiles, "average", optimal_ordering=True))]


def _draw_bars(
    ax: Axes, sizes: pd.Series, cell_height: float, x: int, names: Mapping[str, str], fills: Colours
) -> pd.Series:
    """Draw a labelled bar per cluster at ``x`` (0 or 1), and return the y of each top."""
    heights = sizes * cell_height
    spacing = (1 - heights.sum()) / len(heights)
    tops = (heights + spacing).cumsum() - heights - spacing / 2
    colours = [fills.get(name, GREY) for name in sizes.index]
    corners = np.array([(-0.5, 0), (0.5, 0), (0.5, 1), (-0.5, 1)])
    bars = [corners * (_BAR_WIDTH, heights[name]) + (x, tops[name]) for name in sizes.index]
    ax.add_collection(PolyCollection(bars, color=colours, linewidth=0.3, zorder=3))
    style: Kwargs = {"ha": "left" if x else "right", "va": "center", **LITERAL_TEXT}
    for name, y in (tops + heights / 2).items():
        ax.text(1.035 if x else -0.035, y, f"{names[name]} ({sizes[name]:,})", size=NORMAL, **style)
    return tops


def _draw_bands(ax: Axes, bands: pd.DataFrame, cell_height: float, colours: Colours) -> None:
    heights = bands["n_cells"] * cell_height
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
