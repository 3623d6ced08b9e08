"""The agreement of the runs with the reference and with each other."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap
from matplotlib.patches import Patch
from scipy.optimize import isotonic_regression

from .._core.arguments import validate_choice, validate_list, validate_string
from .._input.accessors import SlotKey, accept_accessors
from .._results.result import Result
from .._results.tables import (
    RUN_SCORES,
    SUMMARY_LEVELS,
    build_between_runs_table,
    build_pair_table,
    select_perturbations,
)
from .._summary.result import open_result
from .._text.names import format_perturbation, format_run
from . import _style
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
from ._layout import Colorbar, Plot, PlotResult, get_axes_size
from ._style import BLACK, BLUE, GREY, LIGHT_GREY, LITERAL_TEXT, SMALL, Kwargs, create_handle

_SNC_STYLES: dict[str, Kwargs] = {
    "cohesiveness": {"label": "Cohesiveness (low: missing groups)", "marker": "s", "mfc": "white"},
    "steadiness": {"label": "Steadiness (low: false groups)", "marker": "^"},
}
_MAX_PAIR_CLUSTERS, _LINE_HEIGHT, _MIN_ANNOTATED_CELL_WIDTH, _MAX_MATRIX_SIDE = 42, 0.11, 0.2, 4.0
_NEUTRAL_COLORMAP = LinearSegmentedColormap.from_list("neutral", ["#07253d", BLUE, "#eef4f9"])
"""For agreement between runs, which is not a score of the reference."""


class _Row(NamedTuple):
    label: str
    values: np.ndarray = np.empty(0)
    control: np.ndarray = np.empty(0)
    lowest_run: str = ""
    series: int | None = 0
    """The index of the result, or ``None`` for a header row."""


@accept_accessors
def agreement(
    adata: AnnData,
    key: SlotKey | Sequence[SlotKey] | None = None,
    *,
    score: Literal["ari", "rand", "ecs"] = "ari",
    by: Literal["perturbation", "value"] = "perturbation",
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot each run's agreement with the reference, over the range of its seed control.

    The lowest run of each row is named. Steadiness and Cohesiveness of the representation runs get
    a second panel, unless ``ax`` is given. The returned axes are those of the first panel.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference. Several results get adjacent rows
        under each perturbation.
    score
        ``"ari"``, ``"rand"`` or ``"ecs"``.
    by
        One row per ``"perturbation"``, or per ``"value"``.
    ax, show
        The axes to draw in, and whether to show the figure.
    """
    validate_choice("score", score, RUN_SCORES)
    validate_choice("by", by, SUMMARY_LEVELS)
    keys = validate_list("key", key, validate_string)
    results = [open_result(adata, name) for name in keys] or [open_result(adata, None)]
    axes = draw_agreement(results, score, by, ax).show(show)
    return axes[0] if isinstance(axes, list) else axes


def draw_agreement(
    results: Sequence[Result], score: str = "ari", by: str = "perturbation", ax: Axes | None = None
) -> Plot:
    caveats, snc_rows = [], []
    for name, result in zip(_format_result_names(results), results, strict=True):
        prefix = f"{name}: " if len(results) > 1 else ""
        caveats += [prefix + caveat for caveat in list_caveats(result)]
        table = result.runs.loc[result.list_runs(*result.perturbations), list(_SNC_STYLES)].dropna()
        snc_rows += [
            row.rename(prefix + truncate_text(format_run(result, str(run)), 30))
            for run, row in table.iterrows()
        ]
    plot = Plot(caveats, ax, scope=results[0].scope if len(results) == 1 else "", column_count=1)
    add_agreement_panel(plot, results, score, by)
    if snc_rows and ax is None:
        _add_snc_panel(plot, pd.DataFrame(snc_rows))
    return plot


def add_agreement_panel(plot: Plot, results: Sequence[Result], score: str, by: str) -> None:
    if len(results) == 1:
        rows, reference = _build_rows(results[0], score, by), format_reference(results[0])
    else:
        rows, reference = _interleave_rows(results, score, by), "its reference"
    legend: list[Artist] = [
        create_handle("run", color=BLUE),
        create_handle("median", marker="|", ms=7, mew=1.2),
    ]
    if any(len(row.control) for row in rows):
        legend.append(Patch(color=LIGHT_GREY, label="range of the seed control"))
    title, labels = f"Agreement of each run with {reference}", [row.label for row in rows]
    row_height = 0.27 if len(rows) <= 10 else 0.17
    ax = plot.add_rows(title, labels, RUN_SCORE_LABELS[score], 2.7, row_height, legend=legend)
    for index, (row, tick_label) in enumerate(zip(rows, ax.get_yticklabels(), strict=True)):
        if row.series is None:
            tick_label.set_fontweight("bold")
            continue
        if len(row.control):
            # The outline keeps a range of zero width visible.
            limits = row.control.min(), row.control.max()
            ax.fill_betweenx([index - 0.3, index + 0.3], *limits, color=LIGHT_GREY, linewidth=1.5)
        y = index + _style.compute_jitter(len(row.values), 0.2)
        style = _style.get_series_style(row.series)
        ax.scatter(np.sort(row.values), y, 13, lw=0.3, ec="white", zorder=3, **style)
        if len(row.values) > 1:
            ax.vlines(np.median(row.values), index - 0.36, index + 0.36, BLACK, lw=1.2, zorder=2)
    notes = [(truncate_to_width(row.lowest_run, 1.55, SMALL), GREY) for row in rows]
    _style.add_row_notes(ax, "lowest run", notes)
    all_values = np.concatenate([values for row in rows for values in (row.values, row.control)])
    _style.set_score_axis(ax, _style.compute_axis_minimum(all_values, 0.5))


def _format_result_names(results: Sequence[Result]) -> list[str]:
    """Return the names of the references, or the keys of the results if those are not unique."""
    names = [result.reference_name for result in results]
    if len(set(names)) < len(names):
        names = [result.key for result in results]
    texts = truncate_names(names, 1.5)
    return [texts[name] for name in names]


def _build_rows(result: Result, score: str, by: str) -> list[_Row]:
    rows = []
    perturbed = result.runs.loc[result.list_runs(*result.perturbations)]
    for (perturbation, *_), runs in perturbed.groupby(SUMMARY_LEVELS[by], sort=False):
        values = runs[score].dropna()
        control = result.runs[score][result.list_runs(result.controls[perturbation])].dropna()
        label = format_perturbation(result, perturbation)
        if by == "value" and runs["parameter"].iloc[0] == "fraction":
            label += f", {100 * float(runs['value'].iloc[0]):.4g}%"
        elif by == "value":
            label = format_run(result, runs.index[0])
        names_run = values.nunique() > 1 or (by != "value" and len(runs) == len(values) == 1)
        lowest_run = format_run(result, values.idxmin()) if names_run else ""
        rows.append(
            _Row(truncate_text(label, 30), values.to_numpy(), control.to_numpy(), lowest_run)
        )
    return rows


def _interleave_rows(results: Sequence[Result], score: str, by: str) -> list[_Row]:
    """Return a header row for each perturbation, followed by one row for each result."""
    blocks: dict[str, list[_Row]] = {}
    for series, name in enumerate(_format_result_names(results)):
        label = append_scope(name, results[series].scope)
        for row in _build_rows(results[series], score, by):
            block = blocks.setdefault(row.label, [_Row(row.label, series=None)])
            block.append(row._replace(label=label, series=series))
    return [row for block in blocks.values() for row in block]


def _add_snc_panel(plot: Plot, table: pd.DataFrame) -> None:
    """Plot Steadiness and Cohesiveness, which compare coordinates instead of partitions."""
    legend = [create_handle(mew=0.7, **style) for style in _SNC_STYLES.values()]
    title = "Group structure of each perturbed representation against the original"
    ax = plot.add_rows(title, table.index, "Steadiness and Cohesiveness", 2.7, 0.17, legend=legend)
    for name, style in _SNC_STYLES.items():
        ax.plot(table[name], range(len(table)), ls="", color=BLACK, ms=4, mew=0.7, **style)
    _style.set_score_axis(ax)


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
    ranks = minimum.min().rank(method="first", na_option="bottom").to_numpy()
    shown = ranks <= _MAX_PAIR_CLUSTERS
    values = np.where(np.tri(len(median), dtype=bool), median, minimum)[np.ix_(shown, shown)]
    names = list(truncate_names(median.index[shown], 1.7).values())
    name_width = max(map(measure_width, names))
    side = float(np.clip(0.24 * len(names), 1.2, min(6.8 - name_width, 5.6)))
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
    plot = Plot(list_caveats(result), ax, scope=result.scope)
    ax = plot.add_square(title, side, caption=caption, colorbar=colorbar)
    _draw_heatmap(ax, values, colorbar.colormap)
    rotation = 0 if name_width < side / len(names) - 0.02 else 90
    ax.set_xticks(range(len(names)), names, rotation=rotation, **LITERAL_TEXT)
    ax.set_yticks(range(len(names)), names, **LITERAL_TEXT)
    if run is None:
        steps = np.repeat(np.arange(len(names) + 1) - 0.5, 2)
        ax.plot(steps[1:], steps[:-1], color=BLACK, linewidth=0.5, clip_on=False)
    return plot.show(show)


@accept_accessors
def between_runs(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: Literal["ari", "rand", "ecs"] = "ari",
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
    scores = pd.Series(table.to_numpy()[np.triu_indices(len(table), 1)]).dropna()
    caption = "Columns are in the order of the rows."
    if len(scores):
        caption += f" Over all pairs: median {scores.median():.2f}, minimum {scores.min():.2f}."
    title = f"Agreement between the runs of {format_reference(result)}"
    label = f"{RUN_SCORE_LABELS[score]}, on the cells in both runs"
    side = float(np.clip(_LINE_HEIGHT * len(table), 1.6, _MAX_MATRIX_SIDE))
    plot = Plot(list_caveats(result), ax, scope=result.scope)
    ax = plot.add_square(
        title, side, caption=caption, colorbar=Colorbar(label, 0, _NEUTRAL_COLORMAP)
    )
    _draw_heatmap(ax, table.to_numpy(), _NEUTRAL_COLORMAP)
    perturbations = result.runs["perturbation"][table.index].to_numpy()
    blocks = pd.Series(np.arange(len(table))).groupby(perturbations, sort=False)
    for edge in blocks.max().iloc[:-1] + 0.5:
        ax.axhline(edge, color="white", linewidth=1.2)
        ax.axvline(edge, color="white", linewidth=1.2)
    # The positions nearest to the block centres that are at least one text line apart.
    offsets = _LINE_HEIGHT * len(table) / side * np.arange(blocks.ngroups)
    positions = isotonic_regression(blocks.mean() - offsets).x + offsets
    for name, y in zip(blocks.mean().index, positions, strict=True):
        note = truncate_to_width(format_perturbation(result, name), 1.3, SMALL)
        _style.add_row_note(ax, y, note, BLACK)
    named_runs = table.index if _LINE_HEIGHT * len(table) <= _MAX_MATRIX_SIDE else []
    names = [truncate_to_width(format_run(result, run), 1.5, SMALL) for run in named_runs]
    ax.set_yticks(range(len(names)), names, fontsize=SMALL, **LITERAL_TEXT)
    ax.set_xticks([])
    return plot.show(show)


def _draw_heatmap(ax: Axes, values: np.ndarray, colormap: Colormap) -> None:
    """Draw ``values``, with numbers where they fit. Larger matrices omit the numbers near 1."""
    edges = np.arange(len(values) + 1) - 0.5
    # A mesh renders faster than an image, which is resampled to the output resolution first.
    ax.pcolormesh(edges, edges, values, cmap=colormap, vmin=0, vmax=1, rasterized=True)
    ax.set_ylim(edges[-1], edges[0])
    _style.style_axes(ax, spines=False)
    if get_axes_size(ax)[0] >= _MIN_ANNOTATED_CELL_WIDTH * len(values):
        threshold = np.inf if len(values) <= 6 else 0.995 if len(values) <= 12 else 0.95
        for row, column in np.argwhere(values < threshold):
            value = values[row, column]
            _style.add_cell_text(ax, column, row, format_compact(value), colormap(value))
