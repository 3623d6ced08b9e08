"""One page on one cluster."""

from collections.abc import Iterable, Mapping
from itertools import batched

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._analyses.markers.analysis import Markers
from .._core.messages import format_count, quote_names
from .._core.states import Outcome
from .._input.accessors import SlotKey, accept_accessors
from .._results.recovery import MIN_JACCARD, MIN_RECOVERY, Recovery, RecoveryThresholds
from .._results.result import Result
from .._results.tables import Destinations
from .._summary.findings import describe_boundaries, describe_recovery
from .._summary.result import ResultSummary, open_result
from . import _style
from ._data import PlotCoordinates, find_embedding, list_run_sets
from ._embedding_view import BACKGROUND_COLOUR, ClusterLabels, EmbeddingView
from ._labels import format_reference, list_caveats, truncate_names, truncate_text
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._markers import MarkerChart
from ._style import BLACK, BLUE, GREY, LIGHT_BLUE, LIGHT_GREY, Kwargs, create_handle

_SIDE, _PARTNER_COLOUR, _GENE_COUNT = 2.05, "#e8a33d", 8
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
    return show_or_return(_draw_cluster(summary, str(name), basis), show)


def _draw_cluster(summary: ResultSummary, name: str, basis: str | None) -> list[Axes]:
    result, row = summary.result, summary.cluster_table.loc[name]
    texts = truncate_names(summary.recovery.clusters, 1.3)
    sentences = [
        *describe_recovery(summary, name, row, texts.__getitem__),
        *describe_boundaries(summary, name, row, texts.__getitem__),
    ]
    first_row = [_create_jaccard_panel(summary.recovery, name)]
    if coordinates := find_embedding(summary.adata, basis):
        first_row.insert(0, _create_position_panel(result, coordinates, name, row, texts))
    panels, staleness = [_create_exchange_panel(result, name, texts)], None
    if (markers := summary.load_analysis(Markers)) and markers.matches_labels:
        chart, staleness = MarkerChart(markers, _GENE_COUNT), markers.staleness
        if name in chart.clusters:
            title = "Rank of the top markers in each run"
            panels.append(chart.create_panel(name, title, width=_WIDTH))
    elif markers:
        sentences.append("The stored markers were computed for other labels, and are not shown.")
    panels += [_create_sample_panel(summary, name), _create_qc_panel(summary, name)]
    prefix = "Cluster " if len(name) < 4 and not result.annotation else ""
    title = (
        f"{prefix}{truncate_text(name, 70)} of {format_reference(result)} "
        f"({format_count(int(row['size']), 'cell')}) is "
        f"{'reproducible' if row['reproducible'] else 'not reproducible'} {result.scope}"
    ).strip()
    return draw_figure(
        [first_row, *batched(filter(None, panels), 2, strict=False)],
        list_caveats(result, staleness),
        page=True,
        title=title,
        description=" ".join(sentences),
    )


def _create_position_panel(
    result: Result,
    coordinates: PlotCoordinates,
    name: str,
    row: pd.Series,
    texts: Mapping[str, str],
) -> Panel:
    view = EmbeddingView(coordinates, result.labels.codes >= 0, _SIDE)
    colours, legend = {name: BLUE}, [create_handle(texts[name], color=BLUE)]
    if other := row["partner"] or row["nearest"]:
        colours = {other: _PARTNER_COLOUR} | colours
        role = "partner" if row["partner"] else "nearest"
        legend.append(create_handle(f"{texts[other]} ({role})", color=_PARTNER_COLOUR))

    def draw(ax: Axes) -> None:
        background = view.downsample_cells(np.arange(len(result.labels.codes)))
        view.draw_cells(ax, background, color=BACKGROUND_COLOUR, s=max(view.marker_size, 2))
        for cluster_name, colour in colours.items():
            cells = np.flatnonzero(result.labels.isin([cluster_name]))
            size = max(view.marker_size, 3 if len(cells) < 300 else 1)
            view.draw_cells(ax, view.downsample_cells(cells), color=colour, s=size)
        shown_texts = {key: texts[key] for key in colours}
        view.draw_frame(ax, ClusterLabels(result.labels.to_categorical(), shown_texts))

    return Panel("Position in the embedding", _SIDE, _SIDE, draw, legend, square=True)


def _set_percent_axis(ax: Axes, largest_share: float) -> None:
    maximum = next((limit for limit in (0.02, 0.1, 0.2, 0.5) if limit >= largest_share), 1)
    ticks = np.linspace(0, maximum, 3)
    ax.set_xticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
    ax.set_xlim(-0.025 * maximum, 1.025 * maximum)


def _create_jaccard_panel(recovery: Recovery, name: str) -> Panel:
    run_sets = list_run_sets(recovery.result)
    index, min_jaccard = recovery.clusters.get_loc(name), recovery.thresholds.min_jaccard

    def draw(ax: Axes) -> None:
        labels = [truncate_text(run_set.label, 30) for run_set in run_sets]
        _style.set_rows(ax, len(labels), labels, "Jaccard index with the matched cluster")
        for row, (_, runs, _) in enumerate(run_sets):
            jaccard = np.sort(recovery.jaccard[recovery.locate_runs(runs), index])[:, None]
            _style.draw_run_points(ax, jaccard, [row], jaccard >= min_jaccard)
            recovered_count = recovery.count_outcomes(runs, Outcome.RECOVERED)[index]
            run_count = recovery.count_runs(runs)[index]
            note = f"{recovered_count}/{run_count}" if run_count else "absent"
            _style.add_row_note(ax, row, note, BLACK if recovered_count < run_count else GREY)
        _style.add_note_header(ax, "recovered")
        ax.axvline(min_jaccard, **_style.THRESHOLD_LINE)
        _style.set_score_axis(ax)

    legend = _style.create_run_handles(f"recovered (≥ {min_jaccard:g})", "not recovered")
    return Panel("Recovery in each run", 2.4, _ROW_HEIGHT * (len(run_sets) + 0.2), draw, legend)


def _create_exchange_panel(result: Result, name: str, texts: Mapping[str, str]) -> Panel | None:
    """Show the cells that the cluster loses and gains in each run, if there are any."""
    if name not in result.labels.names:
        return None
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
        return None
    labels, values, colours = zip(*rows, strict=True)

    def draw(ax: Axes) -> None:
        _style.set_rows(ax, len(rows), labels, "fraction of cells")
        ax.hlines(range(len(rows)), 0, np.mean(values, axis=1), colours, label="mean", **_BAR)
        jitter = _style.compute_jitter(len(runs), 0.03 * min(len(rows), 7))
        y = np.arange(len(rows))[:, None] + jitter
        ax.plot(np.ravel(values), y.ravel(), "o", color=BLACK, ms=1.8, mew=0)
        _set_percent_axis(ax, np.max(values))

    meanings = {LIGHT_BLUE: "mean, of this cluster", LIGHT_GREY: "of the other"}
    bars = [
        Patch(color=colour, label=text) for colour, text in meanings.items() if colour in colours
    ]
    legend = [create_handle("run", ms=1.8), *bars]
    return Panel("Exchanged cells", _WIDTH, _ROW_HEIGHT * (len(rows) + 0.2), draw, legend)


def _create_sample_panel(summary: ResultSummary, name: str) -> Panel | None:
    """Show the samples that contribute the most cells."""
    samples, clusters = summary.boundaries.samples, summary.result.labels.names
    if samples is None or name not in clusters:
        return None
    counts = pd.DataFrame(samples.counts, clusters, samples.levels)
    if not counts.loc[name].any():
        return None
    present = counts.loc[name][counts.loc[name] > 0]
    largest = present.nlargest(_MAX_SAMPLES)
    shares, overall = largest / present.sum(), counts.sum()[largest.index] / counts.sum(axis=None)

    def draw(ax: Axes) -> None:
        rows, labels = range(len(largest)), list(truncate_names(largest.index, 1.2).values())
        _style.set_rows(ax, len(rows), labels, "fraction of cells")
        ax.hlines(rows, 0, shares, LIGHT_BLUE, label="this cluster", **_BAR)
        ax.plot(overall, rows, **_TICK_MARKER)
        for row, cell_count in enumerate(largest):
            _style.add_row_note(ax, row, f"{cell_count:,}")
        _set_percent_axis(ax, max(shares.max(), overall.max()))

    title = f"Cells by {truncate_text(samples.name, 20)}: in {len(present)} of {counts.shape[1]}"
    if len(present) > len(largest):
        title += f", the largest {len(largest)} shown"
    legend = [
        Patch(color=LIGHT_BLUE, label="this cluster"),
        create_handle("all cells", **_TICK_MARKER),
    ]
    return Panel(title, _WIDTH, _ROW_HEIGHT * (len(largest) + 0.2), draw, legend)


def _create_qc_panel(summary: ResultSummary, name: str) -> Panel | None:
    """Show the stated and the flagged QC numbers as percentiles, so that all share one axis."""
    analysis, labels = summary.boundaries, summary.result.labels
    shown = {*analysis.settings.qc, analysis.advice[name].subject}
    columns = {
        item.name: item.values
        for item in analysis.covariates
        if item.kind == "number" and item.name in shown
    }
    if not columns:
        return None
    values, is_member = pd.DataFrame(columns), labels.isin([name])[labels.codes >= 0]
    values = values[labels.codes >= 0]
    percentiles = 100 * (values.rank() - 0.5) / values.count()

    def draw(ax: Axes) -> None:
        names = [truncate_text(column, 18) for column in values]
        _style.set_rows(ax, len(names), names, "percentile of all cells")
        ax.axvline(50, **_style.THRESHOLD_LINE)
        samples = list(percentiles[is_member].to_numpy().T)
        _style.draw_boxes(ax, samples, range(len(names)), 0.35)
        for row, (_, column) in enumerate(values.items()):
            medians = map(_format_number, (column[is_member].median(), column.median()))
            _style.add_row_note(ax, row, "{} ({})".format(*medians), BLACK)
        ax.set(xlim=(-2.5, 102.5), xticks=[0, 50, 100])

    height = 1.8 * _ROW_HEIGHT * (values.shape[1] + 0.2)
    title = "QC metrics: median (median of all cells)"
    return Panel(title, _WIDTH, height, draw, caption=_style.BOX_CAPTION)


def _format_number(value: float) -> str:
    if np.isnan(value):
        return "none"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
