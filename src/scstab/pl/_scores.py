"""Distributions of the cell scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .._analysis.result import Result
from .._core.arguments import validate_choice
from .._core.labels import Labels
from .._core.states import CELL_SCORES
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._summary.opening import open_result
from .._text.names import format_perturbation, format_run
from . import _style
from ._labels import SCORE_LABELS, format_reference, list_caveats, truncate_names
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._style import BLACK, BLUE, LIGHT_BLUE, Kwargs

_MAX_ROWS, _MAX_TALL_ROWS, _BIN_COUNT = 200, 12, 50
_QUANTILE_LINE_WIDTHS = {0.01: 0.5, 0.05: 1.4, 0.25: 2.4, 0.5: 3.4}
"""The line width in points of the segment that ends at each quantile."""
_MEDIAN_MARKER: Kwargs = {"marker": "o", "ms": 3.3, "mfc": "white", "mew": 0.8}
_CONTROL_COLOUR = "#a6a6a6"


class _Row(NamedTuple):
    label: str
    values: np.ndarray
    control: np.ndarray


@accept_accessors
def scores(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: str | None = None,
    by: str = "perturbation",
    groupby: SlotKey | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot histograms of the cell scores, each above a bar that marks its lower quantiles.

    The bar runs from the minimum to the median, and widens at the 1%, 5% and 25% quantiles. The
    seed control's bar is grey. Heights are square roots of the counts, so small counts are visible.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    score
        ``"rand"`` or ``"ecs"``. By default both, side by side.
    by
        One row per ``"perturbation"``, with each cell's mean over its runs, or per ``"run"``.
    groupby
        One row per category of this ``.obs`` column instead, with each cell's lowest mean.
    ax, show
        The axes for a single ``score``, and whether to show the figure.
    """
    validate_choice("by", by, ("perturbation", "run"))
    result = open_result(adata, key, per_cell=True)
    groups = None if groupby is None else read_labels(adata, groupby, "groupby")
    if groups is not None and len(groups.names) > _MAX_ROWS:
        raise ValueError(
            f"groupby={groupby!r} has {len(groups.names):,} groups, and the limit is {_MAX_ROWS}."
        )
    panels = [
        create_histogram_panel(result, name, groups or by, row_labels=index == 0)
        for index, name in enumerate(select_scores(score))
    ]
    row = [replace(panel, title="", legend=()) for panel in panels]
    title, legend = panels[0].title, panels[0].legend
    axes = draw_figure([row], list_caveats(result), ax, title=title, legend=legend)
    return show_or_return(axes, show, ax)


def select_scores(score: str | None) -> Sequence[str]:
    return CELL_SCORES if score is None else [validate_choice("score", score, CELL_SCORES)]


def compute_lowest_means(result: Result, score: str, perturbations: Sequence[str]) -> np.ndarray:
    """Return each cell's minimum, over ``perturbations``, of its mean ``score``."""
    means = [result.compute_cell_means(score, name) for name in perturbations]
    return np.fmin.reduce(means) if means else np.full(len(result.labels.codes), np.nan)


def create_histogram_panel(
    result: Result, score: str, by: str | Labels, *, row_labels: bool = True, height: float = 0
) -> Panel:
    """Return the histograms of ``score``. ``height`` is the preferred height in inches."""
    rows = _build_rows(result, score, by)
    row_height = 0.55 if len(rows) <= _MAX_TALL_ROWS else 0.26
    if height:
        row_height = max(height / len(rows), 0.32)
    create_line = partial(Line2D, [], [], color=BLUE, solid_capstyle="butt")
    *tails, (_, median_width) = _QUANTILE_LINE_WIDTHS.items()
    legend: list[Artist] = [
        Patch(color=LIGHT_BLUE, linewidth=0, label="cells (√ scale)"),
        *(create_line(lw=width, label=f"{level:.0%}") for level, width in tails),
        create_line(lw=median_width, label="median", **_MEDIAN_MARKER),
    ]
    if any(len(row.control) for row in rows):
        legend.append(create_line(color=_CONTROL_COLOUR, lw=2.4, label="seed control"))
    scope = "under its worst perturbation"
    if not isinstance(by, Labels):
        scope = "mean over runs" if by == "perturbation" else "in each run"
    title = f"Agreement of each cell with {format_reference(result)}, {scope}"
    draw = partial(_draw_rows, rows=rows, score=score, row_labels=row_labels, row_height=row_height)
    return Panel(title, 2.3, row_height * len(rows), draw, legend)


def _build_rows(result: Result, score: str, by: str | Labels) -> list[_Row]:
    controls = set(result.controls.values())
    if isinstance(by, Labels):
        values = compute_lowest_means(result, score, result.perturbations)
        control = compute_lowest_means(result, score, [name for name in controls if name])
        masks = {name: by.codes == by.names.index(name) for name in by.order}
        rows = [_Row(name, values[mask], control[mask]) for name, mask in masks.items()]
    elif by == "run":
        rows = [
            _Row(format_run(result, run), result.get_cell_scores(score, run), np.empty(0))
            for run in result.runs.index
        ]
    else:
        means = {
            name: result.compute_cell_means(score, name) for name in {*result.controls, *controls}
        }
        rows = [
            _Row(format_perturbation(result, name), means[name], means[control_name])
            for name, control_name in result.controls.items()
        ]
    texts = truncate_names([row.label for row in rows], 1.6)
    return [
        _Row(texts[label], values[~np.isnan(values)], control[~np.isnan(control)])
        for label, values, control in rows
    ]


def _draw_rows(ax: Axes, rows: list[_Row], score: str, row_labels: bool, row_height: float) -> None:
    minima = [values.min(initial=1) for row in rows for values in (row.values, row.control)]
    minimum = _style.compute_axis_minimum(minima, 0.8 if score == "rand" else 0)
    edges, bar_spacing = np.linspace(minimum, 1, _BIN_COUNT + 1), 0.058 / row_height
    offset = 0.5 - (2.2 if any(len(row.control) for row in rows) else 1.2) * bar_spacing
    for index, row in enumerate(rows):
        base, counts = index + offset, np.histogram(row.values.clip(minimum, 1), edges)[0]
        # The lower bound keeps a bin with one cell visible.
        heights = np.where(counts, np.sqrt(counts / counts.max(initial=1)).clip(0.04), 0)
        tops = base - heights * (offset + 0.42)
        ax.stairs(tops, edges, baseline=base, fill=True, color=LIGHT_BLUE, linewidth=0)
        _draw_quantiles(ax, base + 0.75 * bar_spacing, row.values, BLUE)
        _draw_quantiles(ax, base + 1.75 * bar_spacing, row.control, _CONTROL_COLOUR)
        note = _format_quantiles(row.values, 3 if score == "rand" else 2)
        _style.add_row_note(ax, index, note, BLACK)
    ax.hlines(np.arange(len(rows)) + offset, minimum, 1, LIGHT_BLUE, linewidth=0.3)
    _style.add_note_header(ax, "5%, median")
    labels = [row.label for row in rows] if row_labels else []
    _style.set_rows(ax, len(rows), labels, SCORE_LABELS[score], grid=False)
    _style.set_score_axis(ax, minimum)
    ax.set_ylim(len(rows) - 0.5 + bar_spacing, -0.6)


def _draw_quantiles(ax: Axes, y: float, values: np.ndarray, colour: str) -> None:
    if len(values):
        ends = np.quantile(values, [0, *_QUANTILE_LINE_WIDTHS], method="inverted_cdf")
        widths = list(_QUANTILE_LINE_WIDTHS.values())
        ax.hlines(np.full(len(widths), y), ends[:-1], ends[1:], colour, lw=widths, capstyle="butt")
        ax.plot(ends[-1], y, mec=colour, **_MEDIAN_MARKER)


def _format_quantiles(values: np.ndarray, digits: int) -> str:
    if not len(values):
        return "not scored"
    quantiles = np.quantile(values, [0.05, 0.5], method="inverted_cdf")
    return ", ".join(f"{quantile:.{digits}f}" for quantile in quantiles)
