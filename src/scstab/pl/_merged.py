"""The order in which clusters merge, the recovery of the groups, and the evidence."""

from functools import partial
from itertools import pairwise, product
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from .._analyses.boundaries.analysis import BoundaryAnalysis
from .._analyses.boundaries.density import MAX_DENSITY_RATIO
from .._analyses.boundaries.evidence import Evidence
from .._analyses.boundaries.merging import MIN_COCLUSTERING, Merging
from .._core.arguments import validate_choice, validate_proportion
from .._core.messages import format_count
from .._input.accessors import SlotKey, accept_accessors
from .._results.recovery import MIN_JACCARD, MIN_RECOVERY, RecoveryThresholds
from .._summary.result import ResultSummary, open_result
from .._text.names import truncate_text
from . import _style
from ._labels import list_caveats, truncate_names
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._style import BLACK, BLUE, GREY, LIGHT_BLUE, LIGHT_GREY, RED, Kwargs, create_handle

_ROW_HEIGHT, _MAX_TICKS = 0.125, 6
_MAX_LABELLED_JOINS = 20
_JOIN_LABEL_STYLE: Kwargs = {
    "xytext": (1.5, 0.8),
    "textcoords": "offset points",
    "va": "bottom",
    "bbox": {"facecolor": "white", "linewidth": 0, "pad": 0.2, "alpha": 0.8},
    "fontsize": _style.SMALL,
}
_LINE_STYLES: dict[bool, Kwargs] = {
    True: {"color": BLUE, "linewidth": 1.4, "linestyle": "-"},
    False: {"color": RED, "linewidth": 1, "linestyle": (0, (1, 1))},
}
"""By whether the group is reproducible."""
_EVIDENCE_COLOURS = {
    Evidence.UNSUPPORTED: RED,
    Evidence.TECHNICAL: "#e8a33d",
    Evidence.CONTINUOUS: LIGHT_BLUE,
    Evidence.UNDETERMINED: LIGHT_GREY,
    Evidence.DISTINCT: BLUE,
}


@accept_accessors
def merged(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    by: Literal["evidence", "runs"] = "evidence",
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    min_coclustering: float = MIN_COCLUSTERING,
    max_density_ratio: float = MAX_DENSITY_RATIO,
    show: bool | None = None,
) -> PlotResult:
    """Plot the joins, the recovery rates before and after them, and the evidence for each cluster.

    Each band of rows is one group of :func:`scstab.get.merged`, whose parameters these are. The
    tree is omitted if nothing is joined. The last panel counts each cluster's boundaries in
    :func:`scstab.get.boundaries` by their evidence, beside the advice of the findings.
    """
    validate_choice("by", by, ("evidence", "runs"))
    thresholds = RecoveryThresholds(min_jaccard, min_recovery)
    options = {BoundaryAnalysis.name: validate_proportion("max_density_ratio", max_density_ratio)}
    result = open_result(adata, key)
    summary = ResultSummary(adata, result, thresholds, options=options)
    merging, clusters = (
        summary.boundaries.merge_clusters(by, min_coclustering),
        summary.recovery.pooled,
    )
    order = _order_leaves(merging)
    rows, names = np.argsort(order), [merging.labels.names[code] for code in order]
    texts, height = truncate_names(names, 1.5), max(0.4, _ROW_HEIGHT * len(names))
    labels, has_joins = list(texts.values()), len(merging.joins) > 0
    # Rounded down, so that 100% means every cell.
    before, after = (
        100 * table["size"][table["reproducible"]].sum() // table["size"].sum()
        for table in (clusters, merging.groups)
    )
    tree = Panel(
        "Order of the joins",
        1.6,
        height,
        partial(_draw_tree, merging=merging, rows=rows, labels=labels),
        [
            create_handle("reproducible", marker="", ls="-", color=BLUE, lw=1.4),
            create_handle("not reproducible", marker="", ls=":", color=RED, lw=1),
        ],
        "Percentages are the co-clustering of each join." if _has_join_labels(merging) else "",
    )
    cluster_rates = clusters["recovery_rate"][merging.labels.names].to_numpy()
    rates = Panel(
        f"Recovery {result.scope}".strip(),
        1.5,
        height,
        partial(
            _draw_rates,
            merging=merging,
            rows=rows,
            rates=cluster_rates,
            labels=[] if has_joins else labels,
        ),
        [
            *_style.create_run_handles("reproducible", "not reproducible"),
            *([create_handle("group", marker="|", color=BLUE, ms=6, mew=1.4)] if has_joins else []),
        ],
    )
    subject = format_count(len(names), result.noun)
    title, caption = (
        f"{subject}, of which none is joined",
        f"Cells in reproducible {result.noun}s: {before}%.",
    )
    if has_joins:
        title = f"{subject} joined into {format_count(len(merging.groups), 'group')}"
        caption += f" In reproducible groups: {after}%."
    panels = [tree, rates, _create_evidence_panel(summary.boundaries, texts)]
    axes = draw_figure(
        [panels if has_joins else panels[1:]], list_caveats(result), title=title, caption=caption
    )
    for ax, (first, last) in product(axes, _find_group_spans(merging, rows)[::2]):
        _style.shade_rows(ax, first, last)
    return show_or_return(axes, show)


def _has_join_labels(merging: Merging) -> bool:
    return 0 < len(merging.joins) <= _MAX_LABELLED_JOINS


def _order_leaves(merging: Merging) -> list[int]:
    """Return the cluster codes from top to bottom, such that no two branches cross."""
    leaves = {code: [code] for code in merging.labels.get_ordered_codes()}
    for before, after in pairwise(merging.levels):
        code = (before.groups != after.groups).argmax()
        leaves[after.groups[code]] += leaves.pop(before.groups[code])
    return [code for codes in leaves.values() for code in codes]


def _find_group_spans(merging: Merging, rows: np.ndarray) -> np.ndarray:
    """Return the first and the last row of each final group, from the top."""
    spans = pd.Series(rows).groupby(merging.levels[-1].groups).agg(["min", "max"])
    return spans.sort_values("min").to_numpy()


def _draw_tree(ax: Axes, merging: Merging, rows: np.ndarray, labels: list[str]) -> None:
    """Draw a dendrogram with one level per join, in the order of the joins."""
    levels, y, starts = merging.levels, rows.astype(float), np.full(len(rows), -0.5)
    segments: dict[bool, list[list[tuple[float, float]]]] = {True: [], False: []}

    def end_branches(level_index: int, mask: np.ndarray) -> None:
        groups, rates = levels[level_index]
        for group in np.unique(groups[mask]):
            segment = [(starts[group], y[group]), (level_index + 0.5, y[group])]
            segments[rates[group] >= merging.thresholds.min_recovery].append(segment)

    for index, (before, after) in enumerate(pairwise(levels)):
        group = after.groups[(before.groups != after.groups).argmax()]
        joined, x = after.groups == group, index + 0.5
        end_branches(index, joined)
        top, bottom = y[joined].min(), y[joined].max()
        is_reproducible = after.recovery_rate[group] >= merging.thresholds.min_recovery
        segments[is_reproducible].append([(x, top), (x, bottom)])
        y[joined], starts[joined] = (top + bottom) / 2, x
        if _has_join_labels(merging):
            text = f"{merging.joins['coclustering'][index]:.0%}"
            ax.annotate(text, (x, (top + bottom) / 2), **_JOIN_LABEL_STYLE)
    end_branches(len(levels) - 1, np.ones(len(rows), bool))
    for is_reproducible, lines in segments.items():
        ax.add_collection(LineCollection(lines, **_LINE_STYLES[is_reproducible]), autolim=False)
    _style.set_rows(ax, len(rows), labels, "number of groups", grid=False)
    ticks = np.unique(np.linspace(0, len(levels) - 1, _MAX_TICKS).round().astype(int))
    ax.set_xticks(ticks, [str(len(rows) - tick) for tick in ticks])
    ax.set_xlim(-0.5, len(levels) - 0.5)


def _draw_rates(
    ax: Axes, merging: Merging, rows: np.ndarray, rates: np.ndarray, labels: list[str]
) -> None:
    """Draw the clusters' ``rates``, by code, as points, and those of the final groups as lines."""
    min_recovery = merging.thresholds.min_recovery
    group_rates = merging.levels[-1].recovery_rate[np.argsort(rows)]
    ax.axvline(min_recovery, **_style.THRESHOLD_LINE)
    spans = _find_group_spans(merging, rows)
    spans = spans[spans[:, 0] < spans[:, 1]]
    for is_reproducible, style in _LINE_STYLES.items():
        first, last = spans[(group_rates[spans[:, 0]] >= min_recovery) == is_reproducible].T
        ax.vlines(group_rates[first], first - 0.4, last + 0.4, **style)
    _style.draw_run_points(ax, rates[None], rows, rates[None] >= min_recovery)
    _style.set_rows(ax, len(rows), labels, "recovery rate", grid=False)
    ax.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
    ax.set_xlim(-0.05, 1.05)


def _create_evidence_panel(analysis: BoundaryAnalysis, texts: dict[str, str]) -> Panel:
    """Stack each cluster's boundaries by their evidence. ``texts`` is in row order."""
    counts = pd.crosstab(analysis.sides["cluster"], analysis.sides["evidence"])
    colours = {name: colour for name, colour in _EVIDENCE_COLOURS.items() if name in counts}
    counts = counts.reindex(index=list(texts), columns=list(colours), fill_value=0)

    def draw(ax: Axes) -> None:
        _style.set_rows(ax, len(texts), [], "number of boundaries", grid=False)
        ends = counts.cumsum(axis=1)
        for evidence, colour in colours.items():
            starts, rows = ends[evidence] - counts[evidence], range(len(texts))
            ax.hlines(rows, starts, ends[evidence], colour, linewidth=5.5, label=evidence)
        ax.set_xlim(0, max(1, counts.sum(axis=1).max()))
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        _style.add_note_header(ax, "advice")
        for row, name in enumerate(texts):
            action, _, subject = analysis.advice[name]
            note = {"check": f"check {truncate_text(subject, 18)}", "merge unless": "your choice"}
            _style.add_row_note(
                ax, row, note.get(action, action), GREY if action == "keep" else BLACK
            )

    legend = [Patch(color=colour, label=name) for name, colour in colours.items()]
    caption = "The boundaries could not be measured." if analysis.unavailable else ""
    return Panel("Evidence for each boundary", 1.5, 0, draw, legend, caption)
