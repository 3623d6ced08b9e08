"""The agreement of each run with the reference."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._core.arguments import validate_choice, validate_list, validate_string
from .._input.accessors import SlotKey, accept_accessors
from .._results.result import Result
from .._results.tables import RUN_SCORES, SUMMARY_LEVELS
from .._summary.result import open_result
from .._text.names import format_perturbation, format_run
from . import _style
from ._labels import (
    RUN_SCORE_LABELS,
    append_scope,
    format_reference,
    list_caveats,
    truncate_names,
    truncate_text,
    truncate_to_width,
)
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._style import BLACK, BLUE, LIGHT_GREY, SMALL, Kwargs, create_handle

_SNC_STYLES: dict[str, Kwargs] = {
    "cohesiveness": {"label": "Cohesiveness (low: missing groups)", "marker": "s", "mfc": "white"},
    "steadiness": {"label": "Steadiness (low: false groups)", "marker": "^"},
}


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
    score: str = "ari",
    by: str = "perturbation",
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
    return show_or_return(draw_agreement(results, score, by, ax)[:1], show, ax)


def draw_agreement(
    results: Sequence[Result], score: str = "ari", by: str = "perturbation", ax: Axes | None = None
) -> list[Axes]:
    prefixes = [f"{name}: " if len(results) > 1 else "" for name in _format_result_names(results)]
    caveats, snc_rows = [], []
    for prefix, result in zip(prefixes, results, strict=True):
        caveats += [prefix + caveat for caveat in list_caveats(result)]
        table = result.runs.loc[result.list_runs(*result.perturbations), list(_SNC_STYLES)].dropna()
        snc_rows += [
            row.rename(prefix + truncate_text(format_run(result, str(run)), 30))
            for run, row in table.iterrows()
        ]
    panel = create_agreement_panel(results, score, by)
    if len(results) == 1:
        panel = replace(panel, title=append_scope(panel.title, results[0]))
    rows = [[panel]]
    if snc_rows and ax is None:
        rows.append([_create_snc_panel(pd.DataFrame(snc_rows))])
    return draw_figure(rows, caveats, ax)


def create_agreement_panel(results: Sequence[Result], score: str, by: str) -> Panel:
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
    height = (0.27 if len(rows) <= 10 else 0.17) * (len(rows) + 0.2)
    draw = partial(_draw_rows, rows=rows, xlabel=RUN_SCORE_LABELS[score])
    return Panel(f"Agreement of each run with {reference}", 2.7, height, draw, legend)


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
        for row in _build_rows(results[series], score, by):
            block = blocks.setdefault(row.label, [_Row(row.label, series=None)])
            block.append(row._replace(label=append_scope(name, results[series]), series=series))
    return [row for block in blocks.values() for row in block]


def _draw_rows(ax: Axes, rows: list[_Row], xlabel: str) -> None:
    _style.set_rows(ax, len(rows), [row.label for row in rows], xlabel)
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
        _style.add_row_note(ax, index, truncate_to_width(row.lowest_run, 1.55, SMALL))
    if any(row.lowest_run for row in rows):
        _style.add_note_header(ax, "lowest run")
    all_values = np.concatenate([values for row in rows for values in (row.values, row.control)])
    _style.set_score_axis(ax, _style.compute_axis_minimum(all_values, 0.5))


def _create_snc_panel(table: pd.DataFrame) -> Panel:
    """Plot Steadiness and Cohesiveness, which compare coordinates instead of partitions."""

    def draw(ax: Axes) -> None:
        _style.set_rows(ax, len(table), list(table.index), "Steadiness and Cohesiveness")
        for name, style in _SNC_STYLES.items():
            ax.plot(table[name], range(len(table)), ls="", color=BLACK, ms=4, mew=0.7, **style)
        _style.set_score_axis(ax)

    legend = [create_handle(mew=0.7, **style) for style in _SNC_STYLES.values()]
    title = "Group structure of each perturbed representation against the original"
    return Panel(title, 2.7, 0.17 * (len(table) + 0.2), draw, legend)
