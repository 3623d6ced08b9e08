"""Distributions of the cell scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._core.arguments import validate_choice
from .._core.labels import Labels
from .._core.states import CELL_SCORES
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._results.result import Result
from .._summary.result import open_result
from .._text.names import format_perturbation, format_run
from . import _style
from ._labels import SCORE_LABELS, append_scope, format_reference, list_caveats, truncate_names
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._style import BLUE, LIGHT_BLUE, LIGHT_GREY

_MAX_ROWS, _OUTLIER_STEPS = 200, 500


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
    """Plot the cell scores as box plots, each above that of its seed control.

    The whiskers end at the 5% and 95% quantiles, and the cells below the 5% quantile are points.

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
        create_box_panel(result, name, groups or by, row_labels=index == 0)
        for index, name in enumerate(select_scores(score))
    ]
    row = [replace(panel, title="", legend=(), caption="") for panel in panels]
    title, legend, caption = panels[0].title, panels[0].legend, panels[0].caption
    title = append_scope(title, result)
    axes = draw_figure([row], list_caveats(result), ax, title=title, legend=legend, caption=caption)
    return show_or_return(axes, show, ax)


def select_scores(score: str | None) -> Sequence[str]:
    return CELL_SCORES if score is None else [validate_choice("score", score, CELL_SCORES)]


def compute_lowest_means(result: Result, score: str, perturbations: Sequence[str]) -> np.ndarray:
    """Return each cell's minimum, over ``perturbations``, of its mean ``score``."""
    means = [result.compute_cell_means(score, name) for name in perturbations]
    return np.fmin.reduce(means) if means else np.full(len(result.labels.codes), np.nan)


def create_box_panel(
    result: Result, score: str, by: str | Labels, *, row_labels: bool = True
) -> Panel:
    rows = _build_rows(result, score, by)
    legend = [
        Patch(color=LIGHT_BLUE, label="runs"),
        _style.create_handle("lowest 5% of cells", color=BLUE, ms=1.5),
    ]
    if any(len(row.control) for row in rows):
        legend.append(Patch(color=LIGHT_GREY, label="seed control"))
    scope = "under its worst perturbation"
    if not isinstance(by, Labels):
        scope = "mean over runs" if by == "perturbation" else "in each run"
    title = f"Agreement of each cell with {format_reference(result)}, {scope}"
    draw = partial(_draw_rows, rows=rows, score=score, row_labels=row_labels)
    height = len(rows) * float(np.clip(4 / len(rows), 0.15, 0.32))
    return Panel(title, 2.5, height, draw, legend, _style.BOX_CAPTION)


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


def _draw_rows(ax: Axes, rows: list[_Row], score: str, row_labels: bool) -> None:
    labels, samples, controls = zip(*rows, strict=True)
    y = np.arange(len(rows)) - (0.17 if any(map(len, controls)) else 0)
    _style.draw_boxes(ax, samples, y, 0.4)
    _style.draw_boxes(ax, controls, y + 0.42, 0.24, muted=True)
    outliers = list(map(_find_low_outliers, samples))
    x, y = np.concatenate(outliers), y.repeat(list(map(len, outliers)))
    ax.plot(x, y, "o", color=BLUE, ms=1.5, mew=0, rasterized=len(x) > 1000)
    _style.set_rows(ax, len(rows), labels if row_labels else [], SCORE_LABELS[score], grid=False)
    for row in range(1, len(rows), 2):
        _style.shade_rows(ax, row, row)
    minima = [values.min(initial=1) for values in (*samples, *controls)]
    _style.set_score_axis(ax, _style.compute_axis_minimum(minima, 0.8 if score == "rand" else 0))


def _find_low_outliers(values: np.ndarray) -> np.ndarray:
    """Return the values below the 5% quantile, without those that would be drawn as one point."""
    outliers = values[values < np.quantile(values, 0.05)] if len(values) else values
    return outliers[np.unique((_OUTLIER_STEPS * outliers).round(), return_index=True)[1]]
