"""Heatmaps of cluster pairs and of run pairs."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap
from scipy.optimize import isotonic_regression

from .._input.accessors import SlotKey, accept_accessors
from .._results.tables import build_between_runs_table, build_pair_table, select_perturbations
from .._summary.result import open_result
from .._text.names import format_perturbation, format_run
from ._labels import (
    RUN_SCORE_LABELS,
    append_scope,
    format_compact,
    format_reference,
    list_caveats,
    measure_width,
    truncate_names,
    truncate_text,
    truncate_to_width,
)
from ._layout import Colorbar, Panel, PlotResult, draw_figure, get_axes_size, show_or_return
from ._style import (
    BLACK,
    BLUE,
    LITERAL_TEXT,
    SCORE_COLORMAP,
    SMALL,
    add_cell_text,
    add_row_note,
    style_axes,
)

_MAX_CLUSTERS, _ROW_HEIGHT, _MIN_ANNOTATED_CELL_WIDTH, _MAX_RUN_MATRIX_SIDE = 42, 0.11, 0.2, 4.0
_NEUTRAL_COLORMAP = LinearSegmentedColormap.from_list("neutral", ["#07253d", BLUE, "#eef4f9"])
"""For agreement between runs, which is not a score of the reference."""


@accept_accessors
def pairs(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    perturbation: str | Iterable[str] | None = None,
    run: str | None = None,
    adjusted: bool = False,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot the pair matrix: dark on the diagonal for a split, and elsewhere for a merge.

    The diagonal and the lower triangle are medians over the runs, and the upper triangle is the
    minimum. The parameters are those of :func:`scstab.get.pairs`. Of more than 42 clusters, those
    with the lowest entries are drawn.
    """
    result = open_result(adata, key)
    perturbations = select_perturbations(result, perturbation)
    median = build_pair_table(result, perturbations, run, "median", adjusted)
    minimum = build_pair_table(result, perturbations, run, "min", adjusted)
    shown = (minimum.min().rank(method="first", na_option="bottom") <= _MAX_CLUSTERS).to_numpy()
    values = np.where(np.tri(len(median), dtype=bool), median, minimum)[np.ix_(shown, shown)]
    names = list(truncate_names(median.index[shown], 1.7).values())
    name_width = max(map(measure_width, names))
    side = float(np.clip(0.24 * len(names), 1.2, min(6.8 - name_width, 5.6)))

    def draw(ax: Axes) -> None:
        _draw_heatmap(ax, values, SCORE_COLORMAP)
        rotation = 0 if name_width < side / len(names) - 0.02 else 90
        ax.set_xticks(range(len(names)), names, rotation=rotation, **LITERAL_TEXT)
        ax.set_yticks(range(len(names)), names, **LITERAL_TEXT)
        if run is None:
            steps = np.repeat(np.arange(len(names) + 1) - 0.5, 2)
            ax.plot(steps[1:], steps[:-1], color=BLACK, linewidth=0.5, clip_on=False)

    title = f"Pairs of clusters of {format_reference(result)}"
    if not shown.all():
        title += f": the lowest {len(names)} of {len(shown):,}"
    label = "fraction of cell pairs still co-clustered (diagonal) or still in different clusters"
    colorbar = Colorbar(f"{label}, adjusted for chance" if adjusted else label)
    caption = "Below the line: the median over runs. Above it: the minimum. "
    if run is not None:
        caption = f"One run: {truncate_text(format_run(result, run), 40)}."
    elif len(perturbations) == 1:
        caption += f"Runs of {truncate_text(format_perturbation(result, perturbations[0]))}."
    else:
        caption += f"Each entry is the lowest of {len(perturbations)} perturbations."
    panel = Panel(append_scope(title, result), side, side, draw, (), caption, colorbar, square=True)
    return show_or_return(draw_figure([[panel]], list_caveats(result), ax), show, ax)


@accept_accessors
def between_runs(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: str = "ari",
    perturbation: str | Iterable[str] | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot the agreement of every pair of runs, in blocks by perturbation.

    The colour scale always runs from 0 to 1. The parameters are those of
    :func:`scstab.get.between_runs`.
    """
    result = open_result(adata, key)
    table = build_between_runs_table(result, score, perturbation)
    perturbations = result.runs["perturbation"][table.index].to_numpy()
    blocks = pd.Series(np.arange(len(table))).groupby(perturbations, sort=False)
    side = float(np.clip(_ROW_HEIGHT * len(table), 1.6, _MAX_RUN_MATRIX_SIDE))

    def draw(ax: Axes) -> None:
        _draw_heatmap(ax, table.to_numpy(), _NEUTRAL_COLORMAP)
        for edge in blocks.max().iloc[:-1] + 0.5:
            ax.axhline(edge, color="white", linewidth=1.2)
            ax.axvline(edge, color="white", linewidth=1.2)
        # The positions nearest to the block centres that are at least one text line apart.
        offsets = _ROW_HEIGHT * len(table) / side * np.arange(blocks.ngroups)
        positions = isotonic_regression(blocks.mean() - offsets).x + offsets
        for name, y in zip(blocks.mean().index, positions, strict=True):
            add_row_note(
                ax, y, truncate_to_width(format_perturbation(result, name), 1.3, SMALL), BLACK
            )
        named_runs = table.index if _ROW_HEIGHT * len(table) <= _MAX_RUN_MATRIX_SIDE else []
        names = [truncate_to_width(format_run(result, run), 1.5, SMALL) for run in named_runs]
        ax.set_yticks(range(len(names)), names, fontsize=SMALL, **LITERAL_TEXT)
        ax.set_xticks([])

    scores = pd.Series(table.to_numpy()[np.triu_indices(len(table), 1)]).dropna()
    caption = "Columns are in the order of the rows."
    if len(scores):
        caption += f" Over all pairs: median {scores.median():.2f}, minimum {scores.min():.2f}."
    title = f"Agreement between the runs of {format_reference(result)}"
    colorbar = Colorbar(
        f"{RUN_SCORE_LABELS[score]}, on the cells in both runs", 0, _NEUTRAL_COLORMAP
    )
    panel = Panel(append_scope(title, result), side, side, draw, (), caption, colorbar, square=True)
    return show_or_return(draw_figure([[panel]], list_caveats(result), ax), show, ax)


def _draw_heatmap(ax: Axes, values: np.ndarray, colormap: Colormap) -> None:
    """Draw ``values``, with numbers where they fit. Larger matrices omit the numbers near 1."""
    edges = np.arange(len(values) + 1) - 0.5
    # A mesh renders faster than an image, which is resampled to the output resolution first.
    ax.pcolormesh(edges, edges, values, cmap=colormap, vmin=0, vmax=1, rasterized=True)
    ax.set_ylim(edges[-1], edges[0])
    style_axes(ax, spines=False)
    if get_axes_size(ax)[0] >= _MIN_ANNOTATED_CELL_WIDTH * len(values):
        threshold = np.inf if len(values) <= 6 else 0.995 if len(values) <= 12 else 0.95
        for row, column in np.argwhere(values < threshold):
            value = values[row, column]
            add_cell_text(ax, column, row, format_compact(value), colormap(value))
