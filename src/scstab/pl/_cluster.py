"""One page on one cluster."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._analyses.markers.analysis import Markers
from .._core.messages import format_count, quote_names
from .._input.accessors import SlotKey, accept_accessors
from .._results.recovery import MIN_JACCARD, MIN_RECOVERY, Recovery, RecoveryThresholds
from .._results.result import Result
from .._results.tables import Destinations
from .._summary.findings import describe_recovery
from .._summary.result import ResultSummary, open_result
from . import _style
from ._analyses import MarkerChart
from ._data import find_embedding, list_run_sets
from ._embedding_view import BACKGROUND_COLOUR, ClusterLabels, EmbeddingView
from ._labels import format_reference, list_caveats, truncate_names, truncate_text
from ._layout import Plot, PlotResult
from ._style import BLACK, BLUE, GREY, LIGHT_BLUE, LIGHT_GREY, ORANGE, Kwargs, create_handle

_SIDE, _GENE_COUNT = 2.05, 8
_WIDTH, _ROW_HEIGHT, _MAX_SAMPLES, _MIN_EXCHANGED_FRACTION = 1.8, 0.17, 8, 0.02
_BAR: Kwargs = {"linewidth": 7, "capstyle": "butt"}
_TICK_MARKER: Kwargs = {"marker": "|", "color": BLACK, "ms": 7, "mew": 1, "ls": ""}


@accept_accessors
def cluster(
    adata: AnnData,
    name: str | int,
    *,
    key: SlotKey | None = None,
    sample: SlotKey | None = None,
    qc: SlotKey | Iterable[SlotKey] | None = None,
    annotation: SlotKey | None = None,
    basis: SlotKey | None = None,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    show: bool | None = None,
) -> PlotResult:
    """Plot one page on one cluster, 180 mm wide.

    The text describes the cluster's row of ``get.clusters(by="cluster")``. The panels show its
    position, its Jaccard index in every run, the cells that it exchanges with other clusters and,
    after :func:`scstab.tl.markers`, the ranks of its markers.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    name
        A cluster or, with ``annotation``, a label.
    sample
        An ``.obs`` column of samples or donors, for a panel on the origin of the cells.
    qc
        QC columns of ``.obs``. A panel compares the cluster with all cells in the numeric ones.
    annotation, min_jaccard, min_recovery
        As in :func:`scstab.get.clusters`.
    basis
        The embedding. If the object has no coordinates, its panel is omitted.
    show
        Whether to show the figure.
    """
    thresholds = RecoveryThresholds(min_jaccard, min_recovery)
    result = open_result(adata, key, annotation=annotation)
    if str(name) not in result.sizes:
        hint = "" if annotation else " For a cell type, pass its column as annotation=."
        raise ValueError(
            f"{str(name)!r} is not a cluster of {format_reference(result)}. Pass one of "
            f"{quote_names(result.sizes)}.{hint}"
        )
    summary = ResultSummary(adata, result, thresholds, sample, qc)
    return draw_cluster(summary, str(name), basis).show(show)


def draw_cluster(summary: ResultSummary, name: str, basis: str | None = None) -> Plot:
    result, row = summary.result, summary.cluster_table.loc[name]
    texts = truncate_names(summary.recovery.clusters, 1.3)
    sentences = [
        *describe_recovery(summary, name, row, texts.__getitem__),
        *summary.boundaries.describe_cluster(name, texts.__getitem__),
    ]
    prefix = "Cluster " if len(name) < 4 and not result.annotation else ""
    title = (
        f"{prefix}{truncate_text(name, 70)} of {format_reference(result)} "
        f"({format_count(int(row['size']), 'cell')}) is "
        f"{'reproducible' if row['reproducible'] else 'not reproducible'} {result.scope}"
    ).strip()
    description = " ".join(sentences)
    plot = Plot(
        list_caveats(result), title=title, description=description, page=True, column_count=2
    )
    if coordinates := find_embedding(summary.adata, basis):
        view = EmbeddingView(coordinates, result.labels.codes >= 0, _SIDE)
        _add_position_panel(plot, result, view, row, texts)
    _add_jaccard_panel(plot, summary.recovery, name)
    plot.start_row()
    if name in result.labels.names:
        _add_exchange_panel(plot, result, name, texts)
    if (markers := summary.load_analysis(Markers)) and markers.matches_labels:
        chart = MarkerChart(markers, _GENE_COUNT)
        plot.caveats = list_caveats(result, markers.staleness)
        if name in chart.clusters:
            title = "Rank of the top markers in each run"
            chart.add_panel(plot, name, title, _WIDTH, chart.create_legend())
    elif markers:
        plot.description += " The stored markers were computed for other labels, and are not shown."
    _add_sample_panel(plot, summary, name)
    _add_qc_panel(plot, summary, name)
    return plot


def _add_position_panel(
    plot: Plot, result: Result, view: EmbeddingView, row: pd.Series, texts: Mapping[str, str]
) -> None:
    colours, legend = {row.name: BLUE}, [create_handle(texts[row.name], color=BLUE)]
    if other := row["partner"] or row["nearest"]:
        colours = {other: ORANGE} | colours
        role = "partner" if row["partner"] else "nearest"
        legend.append(create_handle(f"{texts[other]} ({role})", color=ORANGE))
    ax = plot.add_square("Position in the embedding", _SIDE, legend=legend)
    background = view.downsample_cells(np.arange(len(result.labels.codes)))
    view.draw_cells(ax, background, color=BACKGROUND_COLOUR, s=max(view.marker_size, 2))
    for name, colour in colours.items():
        cells = np.flatnonzero(result.labels.isin([name]))
        size = max(view.marker_size, 3 if len(cells) < 300 else 1)
        view.draw_cells(ax, view.downsample_cells(cells), color=colour, s=size)
    shown_texts = {name: texts[name] for name in colours}
    view.draw_frame(ax, ClusterLabels(result.labels.to_categorical(), shown_texts))


def _set_percent_axis(ax: Axes, largest_share: float) -> None:
    maximum = next((limit for limit in (0.02, 0.1, 0.2, 0.5) if limit >= largest_share), 1)
    ticks = np.linspace(0, maximum, 3)
    ax.set_xticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
    ax.set_xlim(-0.025 * maximum, 1.025 * maximum)


def _add_jaccard_panel(plot: Plot, recovery: Recovery, name: str) -> None:
    run_sets, notes = list_run_sets(recovery.result), []
    index, min_jaccard = recovery.clusters.get_loc(name), recovery.thresholds.min_jaccard
    labels = [truncate_text(run_set.label, 30) for run_set in run_sets]
    legend = _style.create_run_handles(f"recovered (≥ {min_jaccard:g})", "not recovered")
    xlabel = "Jaccard index with the matched cluster"
    ax = plot.add_rows("Recovery in each run", labels, xlabel, 2.4, _ROW_HEIGHT, legend=legend)
    for row, run_set in enumerate(run_sets):
        jaccard = np.sort(recovery.jaccard[recovery.locate_runs(run_set.runs), index])[:, None]
        _style.draw_run_points(ax, jaccard, [row], jaccard >= min_jaccard)
        count, total = run_set.count_recovered(recovery)[:, index]
        notes.append((f"{count}/{total}" if total else "absent", BLACK if count < total else GREY))
    _style.add_row_notes(ax, "recovered", notes)
    ax.axvline(min_jaccard, **_style.THRESHOLD_LINE)
    _style.set_score_axis(ax)


def _add_exchange_panel(plot: Plot, result: Result, name: str, texts: Mapping[str, str]) -> None:
    """Show the cells that the cluster loses and gains in each run, if there are any."""
    code, destinations = result.labels.names.index(name), Destinations(result, result.counted_runs)
    table = destinations.compute_shares(by_run=True).reset_index(name="share")
    is_source, is_destination = table["source"] == code, table["destination"] == code
    is_new = table["destination"] == destinations.new_code
    runs, rows = table["run"][is_source].unique(), []
    for mask, column, template, colour, max_count in (
        (is_source & is_new, "source", "split off", LIGHT_BLUE, 1),
        (is_source & ~is_destination & ~is_new, "destination", "lost to {}", LIGHT_BLUE, 4),
        (is_destination & ~is_source, "source", "gained from {}", LIGHT_GREY, 3),
    ):
        shares = table[mask].pivot(index="run", columns=column, values="share")
        shares = shares.reindex(runs).fillna(0)
        means = shares.mean()[shares.max() >= _MIN_EXCHANGED_FRACTION]
        rows += [
            (template.format(texts[result.labels.names[other]]), shares[other], colour)
            for other in means.nlargest(max_count).index
        ]
    if not rows:
        return
    labels, values, colours = zip(*rows, strict=True)
    meanings = {LIGHT_BLUE: "mean, of this cluster", LIGHT_GREY: "of the other"}
    bars = [Patch(color=colour, label=meanings[colour]) for colour in dict.fromkeys(colours)]
    title, legend = "Exchanged cells", [create_handle("run", ms=1.8), *bars]
    ax = plot.add_rows(title, labels, "fraction of cells", _WIDTH, _ROW_HEIGHT, legend=legend)
    ax.hlines(range(len(rows)), 0, np.mean(values, axis=1), colours, label="mean", **_BAR)
    y = np.arange(len(rows))[:, None] + _style.compute_jitter(len(runs), 0.03 * min(len(rows), 7))
    ax.plot(np.ravel(values), y.ravel(), "o", color=BLACK, ms=1.8, mew=0)
    _set_percent_axis(ax, np.max(values))


def _add_sample_panel(plot: Plot, summary: ResultSummary, name: str) -> None:
    """Show the samples that contribute the most cells."""
    samples, clusters = summary.boundaries.samples, summary.result.labels.names
    if samples is None or name not in clusters or not samples.counts[clusters.index(name)].any():
        return
    counts = pd.DataFrame(samples.counts, clusters, samples.levels)
    present = counts.loc[name][counts.loc[name] > 0]
    largest = present.nlargest(_MAX_SAMPLES)
    shares, overall = largest / present.sum(), counts.sum()[largest.index] / counts.sum(axis=None)
    title = f"Cells by {truncate_text(samples.name, 20)}: in {len(present)} of {counts.shape[1]}"
    if len(present) > len(largest):
        title += f", the largest {len(largest)} shown"
    legend = [
        Patch(color=LIGHT_BLUE, label="this cluster"),
        create_handle("all cells", **_TICK_MARKER),
    ]
    rows, labels = range(len(largest)), truncate_names(largest.index, 1.2).values()
    ax = plot.add_rows(title, labels, "fraction of cells", _WIDTH, _ROW_HEIGHT, legend=legend)
    ax.hlines(rows, 0, shares, LIGHT_BLUE, label="this cluster", **_BAR)
    ax.plot(overall, rows, **_TICK_MARKER)
    _style.add_row_notes(ax, "", [(f"{cell_count:,}", GREY) for cell_count in largest])
    _set_percent_axis(ax, max(shares.max(), overall.max()))


def _add_qc_panel(plot: Plot, summary: ResultSummary, name: str) -> None:
    """Show the stated and the flagged QC numbers as percentiles, so that all share one axis."""
    analysis, labels = summary.boundaries, summary.result.labels
    shown = {*analysis.settings.qc, analysis.advice[name].subject}
    columns = {
        item.name: item.values
        for item in analysis.covariates
        if item.kind == "number" and item.name in shown
    }
    if not columns:
        return
    values = pd.DataFrame(columns)[labels.codes >= 0]
    is_member = labels.isin([name])[labels.codes >= 0]
    percentiles = 100 * (values.rank() - 0.5) / values.count()
    title, xlabel = "QC metrics: median (median of all cells)", "percentile of all cells"
    names = [truncate_text(column, 18) for column in values]
    ax = plot.add_rows(title, names, xlabel, _WIDTH, 1.8 * _ROW_HEIGHT, caption=_style.BOX_CAPTION)
    ax.axvline(50, **_style.THRESHOLD_LINE)
    _style.draw_boxes(ax, list(percentiles[is_member].to_numpy().T), range(len(names)), 0.35)
    own, overall = (part.median().map(_format_number) for part in (values[is_member], values))
    _style.add_row_notes(ax, "", [(f"{own[key]} ({overall[key]})", BLACK) for key in values])
    ax.set(xlim=(-2.5, 102.5), xticks=[0, 50, 100])


def _format_number(value: float) -> str:
    if np.isnan(value):
        return "none"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
