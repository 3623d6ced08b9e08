"""The order in which clusters merge, the recovery of the groups, and the evidence."""

from collections.abc import Collection
from itertools import pairwise, product
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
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
from ._layout import Plot, PlotResult
from ._style import BLACK, BLUE, GREY, LIGHT_BLUE, LIGHT_GREY, ORANGE, RED, Kwargs, create_handle

_ROW_HEIGHT, _MAX_TICKS, _MAX_LABELLED_JOINS = 0.125, 6, 20
_JOIN_LABEL_STYLE: Kwargs = {
    "xytext": (1.5, 0.8),
    "textcoords": "offset points",
    "va": "bottom",
    "bbox": {"facecolor": "white", "linewidth": 0, "pad": 0.2, "alpha": 0.8},
    "fontsize": _style.SMALL,
}
_LINE_STYLES: dict[bool, Kwargs] = {
    True: {"color": BLUE, "lw": 1.4, "ls": "-", "label": "reproducible"},
    False: {"color": RED, "lw": 1, "ls": (0, (1, 1)), "label": "not reproducible"},
}
"""By whether the group is reproducible."""
_EVIDENCE_COLOURS = {
    Evidence.UNSUPPORTED: RED,
    Evidence.TECHNICAL: ORANGE,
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
    merging = summary.boundaries.merge_clusters(by, min_coclustering)
    order = _order_leaves(merging)
    rows, texts = (
        np.argsort(order),
        truncate_names([merging.labels.names[code] for code in order], 1.5),
    )
    spans = (
        pd.Series(rows).groupby(merging.levels[-1].groups).agg(["min", "max"]).sort_values("min")
    )
    # Rounded down, so that 100% means every cell.
    before, after = (
        100 * table["size"][table["reproducible"]].sum() // table["size"].sum()
        for table in (summary.recovery.pooled, merging.groups)
    )
    subject, height = format_count(len(rows), result.noun), max(0.4, _ROW_HEIGHT * len(rows))
    plot = Plot(list_caveats(result), title=f"{subject}, of which none is joined")
    plot.caption = f"Cells in reproducible {result.noun}s: {before}%."
    legend = _style.create_run_handles("reproducible", "not reproducible")
    if len(merging.joins):
        plot.title = f"{subject} joined into {format_count(len(merging.groups), 'group')}"
        plot.caption += f" In reproducible groups: {after}%."
        legend.append(create_handle("group", marker="|", color=BLUE, ms=6, mew=1.4))
        _add_tree_panel(plot, merging, rows, texts.values(), height)
    labels = [""] * len(rows) if plot.panels else texts.values()
    ax = plot.add_panel(f"Recovery {result.scope}".strip(), 1.5, height, legend=legend)
    ax.axvline(min_recovery, **_style.THRESHOLD_LINE)
    joined = spans[spans["min"] < spans["max"]]
    group_rates = merging.levels[-1].recovery_rate[np.take(order, joined["min"])]
    for is_reproducible, style in _LINE_STYLES.items():
        mask = (group_rates >= min_recovery) == is_reproducible
        ax.vlines(group_rates[mask], joined["min"][mask] - 0.4, joined["max"][mask] + 0.4, **style)
    rates = summary.recovery.pooled["recovery_rate"][merging.labels.names].to_numpy()[None]
    _style.draw_run_points(ax, rates, rows, rates >= min_recovery)
    _style.set_rows(ax, labels, "recovery rate", grid=False)
    ax.set(xticks=[0, 0.5, 1], xticklabels=["0", "0.5", "1"], xlim=(-0.05, 1.05))
    _add_evidence_panel(plot, summary.boundaries, list(texts), height)
    for panel, (first, last) in product(plot.panels, spans.to_numpy()[::2]):
        _style.shade_rows(panel.ax, first, last)
    return plot.show(show)


def _order_leaves(merging: Merging) -> list[int]:
    """Return the cluster codes from top to bottom, such that no two branches cross."""
    leaves = {code: [code] for code in merging.labels.get_ordered_codes()}
    for before, after in pairwise(merging.levels):
        code = (before.groups != after.groups).argmax()
        leaves[after.groups[code]] += leaves.pop(before.groups[code])
    return [code for codes in leaves.values() for code in codes]


def _add_tree_panel(
    plot: Plot, merging: Merging, rows: np.ndarray, labels: Collection[str], height: float
) -> None:
    """Draw a dendrogram with one level per join, in the order of the joins."""
    has_join_labels = len(merging.joins) <= _MAX_LABELLED_JOINS
    caption = "Percentages are the co-clustering of each join." if has_join_labels else ""
    legend = [create_handle(marker="", **style) for style in _LINE_STYLES.values()]
    ax = plot.add_panel("Order of the joins", 1.6, height, legend=legend, caption=caption)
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
        if has_join_labels:
            text = f"{merging.joins['coclustering'][index]:.0%}"
            ax.annotate(text, (x, (top + bottom) / 2), **_JOIN_LABEL_STYLE)
    end_branches(len(levels) - 1, np.ones(len(rows), bool))
    for is_reproducible, lines in segments.items():
        ax.add_collection(LineCollection(lines, **_LINE_STYLES[is_reproducible]), autolim=False)
    _style.set_rows(ax, labels, "number of groups", grid=False)
    ticks = np.unique(np.linspace(0, len(levels) - 1, _MAX_TICKS).round().astype(int))
    ax.set_xticks(ticks, [str(len(rows) - tick) for tick in ticks])
    ax.set_xlim(-0.5, len(levels) - 0.5)


def _add_evidence_panel(
    plot: Plot, analysis: BoundaryAnalysis, names: list[str], height: float
) -> None:
    """Stack the boundaries of each of the clusters ``names`` by their evidence."""
    counts = pd.crosstab(analysis.sides["cluster"], analysis.sides["evidence"])
    colours = {name: colour for name, colour in _EVIDENCE_COLOURS.items() if name in counts}
    counts = counts.reindex(index=names, columns=list(colours), fill_value=0)
    legend = [Patch(color=colour, label=name) for name, colour in colours.items()]
    caption = "The boundaries could not be measured." if analysis.unavailable else ""
    ax = plot.add_panel("Evidence for each boundary", 1.5, height, legend=legend, caption=caption)
    _style.set_rows(ax, [""] * len(names), "number of boundaries", grid=False)
    for evidence, ends in counts.cumsum(axis=1).items():
        starts, rows = ends - counts[evidence], range(len(names))
        ax.hlines(rows, starts, ends, colours[evidence], linewidth=5.5, label=evidence)
    ax.set_xlim(0, max(1, counts.sum(axis=1).max()))
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    notes = []
    for action, _, subject in map(analysis.advice.__getitem__, names):
        texts = {"check": f"check {truncate_text(subject, 18)}", "merge unless": "your choice"}
        notes.append((texts.get(action, action), GREY if action == "keep" else BLACK))
    _style.add_row_notes(ax, "advice", notes)
