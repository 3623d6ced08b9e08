"""The fold change in each cluster's proportion, in the reference and in every run."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy

from .._analyses.composition.analysis import Composition, CompositionOptions
from .._analyses.composition.shares import DEFAULT_TEST, Test
from .._analyses.interface import AnalysisContext, draw_analysis
from .._input.accessors import SlotKey, accept_accessors
from .._input.design import Design
from .._results.result import Result
from .._summary.result import open_result
from . import _style
from ._labels import append_scope, format_reference, list_caveats, truncate_names, truncate_text
from ._layout import Panel, PlotResult, draw_figure, get_figure, show_or_return
from ._style import BLACK, BLUE, GREY, LIGHT_GREY, SMALL, Kwargs, create_handle

_AXIS_BREAK = 0.9
"""Where the finite part of the axis ends, as a share of the coordinate of infinity."""
_MAX_CLUSTERS, _ROW_HEIGHT, _COUNT_COLUMN_WIDTH = 60, 0.2, 0.62
_CONTRAST_COLUMNS = ("higher_in", "lower_in")
_RUN_MARKER: Kwargs = {"ls": "", "marker": "o", "ms": 2.4, "mew": 0.5, "color": GREY}
_CONTROL_MARKER: Kwargs = _RUN_MARKER | {"marker": "s", "color": LIGHT_GREY}
_REFERENCE_MARKER: Kwargs = {"ls": "", "marker": "D", "ms": 4.5, "mew": 0.8, "color": BLACK}


@accept_accessors
def composition(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    sample: SlotKey,
    condition: SlotKey,
    groups: Sequence[object] | None = None,
    paired_by: SlotKey | None = None,
    covariates: SlotKey | Iterable[SlotKey] | None = None,
    test: Test = DEFAULT_TEST,
    alpha: float = 0.05,
    annotation: SlotKey | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot each cluster's fold change with its 95% interval, and one point per run.

    The parameters are those of :func:`scstab.get.composition`. The columns on the right count the
    runs and controls that are significant with the reference's sign, and the runs that recover the
    cluster. Of more than 60 clusters, those with the lowest ``q`` are drawn.
    """
    result = open_result(adata, key, annotation=annotation)
    options = CompositionOptions(condition, groups, paired_by, covariates, test, alpha)
    tested = Composition.compute(AnalysisContext(adata, result, sample=sample), options)
    return show_or_return(draw_composition(tested, result, ax), show, ax)


@draw_analysis.register(Composition)
def draw_composition(tested: Composition, result: Result, ax: Axes | None = None) -> list[Axes]:
    table = tested.build_table()
    shown = table[table["q"].rank(method="first", na_option="bottom") <= _MAX_CLUSTERS]
    shown = shown.sort_values("log2_fold", ascending=False, kind="stable")
    indices = table.index.get_indexer(shown.index)
    series = _list_series(tested, indices)

    def draw(ax: Axes) -> None:
        labels = _format_row_labels(table, shown, tested.design)
        _style.set_rows(ax, len(labels), labels, _format_axis_label(tested.design), grid=False)
        for row in range(0, len(labels), 2):
            _style.shade_rows(ax, row, row)
        ax.axvline(0, color=GREY, linewidth=0.6, zorder=1)
        limit = _set_fold_axis(
            ax, np.append(tested.outcomes.log2_fold[:, indices], shown["log2_fold"])
        )
        bounds = shown[["log2_fold_lower", "log2_fold_upper"]].to_numpy()
        bound_limits = np.where(np.isinf(bounds), limit, _AXIS_BREAK * limit)
        bounds = bounds.clip(-bound_limits, bound_limits)
        ax.hlines(np.arange(len(shown)), *bounds.T, color=BLACK, linewidth=0.6, zorder=1.5)
        for x, y, style in reversed(series):
            ax.plot(x.clip(-limit, limit), y, **style)
        _draw_counts(ax, tested, shown, indices)

    title = f"Differential abundance in {format_reference(result)}"
    if len(shown) < len(table):
        title += f": the {len(shown)} of {len(table):,} with the lowest q"
    legend = [create_handle(**style) for _, _, style in series]
    legend.append(create_handle(label="95% interval", ls="-", marker="", lw=0.6, color=BLACK))
    panel = Panel(append_scope(title, result), 3.2, _ROW_HEIGHT * (len(shown) + 0.2), draw, legend)
    return draw_figure([[panel]], list_caveats(result), ax)


def _format_row_labels(table: pd.DataFrame, shown: pd.DataFrame, design: Design) -> list[str]:
    """Return each name, with its contrast in an overall test, and its ``offset_by``."""
    names, labels = truncate_names(table.index, 1.9), []
    for name, row in shown.iterrows():
        notes = []
        if len(design.groups) > 2 and pd.notna(row["higher_in"]):
            notes.append(" / ".join(truncate_text(row[side], 12) for side in _CONTRAST_COLUMNS))
        if pd.notna(row["offset_by"]):
            notes.append(f"offset by {truncate_text(row['offset_by'], 12)}")
        labels.append(f"{names[name]} ({'; '.join(notes)})" if notes else names[name])
    return labels


def _format_axis_label(design: Design) -> str:
    groups = [truncate_text(design.format_group(group), 24) for group in design.groups]
    sample_counts = f"{len(design.samples)} samples"
    if len(groups) > 2:
        contrast = f"highest over lowest of {len(groups)} conditions"
    elif design.is_trend:
        contrast = f"{truncate_text(design.condition, 18)} {' over '.join(design.groups[::-1])}"
    else:
        contrast = f"{groups[1]} over {groups[0]}"
        first_count, second_count = design.samples[design.condition].value_counts(sort=False)
        sample_counts = f"{second_count} and {first_count} samples"
    if design.nuisance_names:
        sample_counts += f", adjusted for {truncate_text(', '.join(design.nuisance_names), 24)}"
    return f"log2 fold change, {contrast}\n({sample_counts})"


def _list_series(
    tested: Composition, indices: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray, Kwargs]]:
    """Return x, y and the style of each kind of point that occurs, from the top layer down."""
    run_mask, control_mask = tested.run_sets.get_pooled_masks()
    reference, rows = tested.reference.iloc[indices], np.arange(len(indices))
    jitter = _style.compute_jitter(len(run_mask), 0.27)[:, None]
    reference_points = reference["log2_fold"].to_numpy(), rows
    run_points = tested.outcomes.log2_fold[:, indices], rows + jitter
    reference_passes = reference["q"].to_numpy() < tested.alpha
    passes, is_run = tested.outcomes.q[:, indices] < tested.alpha, run_mask[:, None]
    below, above, hollow = f"q < {tested.alpha:g}", f"q ≥ {tested.alpha:g}", {"mfc": "white"}
    candidates = {
        f"reference, {below}": (reference_points, reference_passes, _REFERENCE_MARKER),
        f"reference, {above}": (reference_points, ~reference_passes, _REFERENCE_MARKER | hollow),
        f"run, {below}": (run_points, is_run & passes, _RUN_MARKER | {"color": BLUE}),
        f"run, {above}": (run_points, is_run & ~passes, _RUN_MARKER | hollow),
        "seed control": (run_points, control_mask, _CONTROL_MARKER),
    }
    return [
        (x[mask].ravel(), y[mask].ravel(), style | {"label": label})
        for label, ((x, y), mask, style) in candidates.items()
        if not np.isnan(x[mask]).all()
    ]


def _set_fold_axis(ax: Axes, folds: np.ndarray) -> float:
    """Set a symmetric x axis, and return the coordinate at which infinite ``folds`` are drawn."""
    finite_limit = 1.04 * np.abs(folds[np.isfinite(folds)]).max(initial=0.5)
    infinity = float(1.2 * finite_limit)
    ax.set_xlim(-finite_limit, finite_limit)
    ax.locator_params(axis="x", nbins=6)
    if np.isinf(folds).any():
        ticks = [tick for tick in ax.get_xticks() if abs(tick) <= finite_limit]
        labels = [f"{tick:g}".replace("-", "−") for tick in ticks]
        ax.set_xticks([-infinity, *ticks, infinity], ["−∞", *labels, "∞"])
        ax.set_xlim(-1.06 * infinity, 1.06 * infinity)
        for sign in (-1, 1):
            ax.axvline(sign * _AXIS_BREAK * infinity, color=GREY, linewidth=0.5, linestyle=":")
    return infinity


def _draw_counts(ax: Axes, tested: Composition, shown: pd.DataFrame, indices: np.ndarray) -> None:
    run_mask, control_mask = tested.run_sets.get_pooled_masks()
    runs, controls = np.ix_(run_mask, indices), np.ix_(control_mask, indices)
    columns = {
        "significant,\nsame sign:\nruns": (shown["n_significant"], shown["n_runs"]),
        "significant,\nsame sign:\nseed control": (
            tested.significant[controls].sum(0),
            tested.tested[controls].sum(0),
        ),
        "cluster\nrecovered": (
            (tested.tested & ~tested.not_recovered)[runs].sum(0),
            (tested.tested | tested.not_recovered)[runs].sum(0),
        ),
    }
    for number, (header, (counts, totals)) in enumerate(columns.items(), start=1):
        transform = offset_copy(
            ax.get_yaxis_transform(), get_figure(ax), x=number * _COUNT_COLUMN_WIDTH
        )
        style: Kwargs = {"ha": "right", "fontsize": SMALL, "transform": transform}
        ax.text(1, -0.6, header, va="bottom", color=GREY, **style)
        for row, (count, total) in enumerate(zip(counts, totals, strict=True)):
            text = f"{count}/{total}" if total else "–"
            ax.text(
                1, row, text, va="center", color=BLACK if count else GREY, in_layout=False, **style
            )
