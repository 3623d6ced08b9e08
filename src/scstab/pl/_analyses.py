"""The markers, the composition and the differential genes, in the reference and in every run."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._analyses.composition.analysis import Composition, CompositionOptions
from .._analyses.composition.shares import DEFAULT_TEST, Test
from .._analyses.differential_expression.analysis import MIN_PERSISTENCE, DifferentialExpression
from .._analyses.interface import AnalysisContext, draw_analysis
from .._analyses.markers.analysis import Markers
from .._core.arguments import validate_choice, validate_integer, validate_list
from .._core.messages import format_count
from .._input.accessors import SlotKey, accept_accessors
from .._input.design import Design
from .._results.result import Result
from .._summary.result import open_analysis, open_result
from . import _style
from ._labels import format_reference, list_caveats, measure_width, truncate_names, truncate_text
from ._layout import Plot, PlotResult
from ._style import BLACK, BLUE, GREY, LIGHT_GREY, PAGE_WIDTH, RED, SMALL, Kwargs, create_handle

_MAX_MARKER_PANELS, _MARKER_PANEL_WIDTH, _MAX_GENE_LENGTH = 24, 1.05, 20
_MAX_CLUSTERS, _MAX_NAMED_GENES = 60, 8
_AXIS_BREAK = 0.9
"""Where the finite part of the axis ends, as a share of the coordinate of infinity."""
_COUNT_COLUMN_POINTS = 44.64
_RUN_MARKER: Kwargs = {"ls": "", "marker": "o", "ms": 2.4, "mew": 0.5, "color": GREY}
_CONTROL_MARKER: Kwargs = _RUN_MARKER | {"marker": "s", "color": LIGHT_GREY}
_REFERENCE_MARKER: Kwargs = {"ls": "", "marker": "D", "ms": 4.5, "mew": 0.8, "color": BLACK}
_PERSISTENT_LABEL = f"persists (significant in ≥ {MIN_PERSISTENCE:.0%} of runs)"


@accept_accessors
def markers(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    clusters: str | Iterable[str] | None = None,
    n_genes: int = 8,
    gene_symbols: SlotKey | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot the rank of each cluster's top markers in every run, on a logarithmic axis.

    The dashed line is ``within`` of :func:`scstab.tl.markers`, which must have been run. A gene
    that is not kept in every run has its count beside it. The last row pools the remaining
    markers, and the count above a panel is of the runs that recover the cluster.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    clusters
        By default all. Of more than 24, those whose markers are kept least often.
    n_genes
        The number of markers to draw per cluster.
    gene_symbols
        The ``.var`` column with the gene names. By default that of :func:`scstab.tl.markers`.
    ax, show
        The axes for a single cluster, and whether to show the figure.
    """
    result, stored = open_analysis(adata, key, Markers, gene_symbols)
    chart = MarkerChart(stored, validate_integer("n_genes", n_genes))
    names = validate_list(
        "clusters", clusters, lambda name, value: validate_choice(name, str(value), chart.clusters)
    )
    title = "Rank of each marker in every run"
    if not names:
        names = chart.list_least_stable(_MAX_MARKER_PANELS)
        if len(names) < len(chart.clusters):
            title += f": the {len(names)} of {len(chart.clusters)} clusters with the fewest kept"
    if ax is not None and len(names) > 1:
        raise ValueError("This plot has a panel per cluster, so ax= needs clusters= with one name.")
    gene_width = max(measure_width("\n".join(chart.list_row_labels(name))) for name in names)
    plot = Plot(list_caveats(result, stored.staleness), ax, scope=result.scope)
    plot.title, plot.legend = "" if ax else title, chart.create_legend()
    plot.caption = "Beside a gene: the runs that keep it, unless all do."
    plot.column_count = int(PAGE_WIDTH // (gene_width + _MARKER_PANEL_WIDTH + 0.6))
    for name in names:
        prefix = "Cluster " if stored.settings.annotation is None and len(name) < 6 else ""
        title = prefix + truncate_text(name, 26)
        chart.add_recovery_count(chart.add_panel(plot, name, title, _MARKER_PANEL_WIDTH), name)
    return plot.show(show)


class MarkerChart:
    """Adds one panel per cluster, all on the same axis of log10(rank)."""

    def __init__(self, stored: Markers, gene_count: int) -> None:
        self.stored, self.gene_count, self.table = stored, gene_count, stored.build_table()
        self.indices = stored.reference.groupby("cluster", sort=False).indices
        self.clusters = list(stored.reference["cluster"].unique())
        self.run_mask, self.control_mask = stored.run_sets.get_pooled_masks()
        self.log_ranks = np.log10(stored.ranks)
        self.log_limit = np.fmax.reduce(
            self.log_ranks, None, initial=np.log10(2 * stored.settings.within)
        )

    def list_least_stable(self, max_count: int) -> list[str]:
        """Return the clusters with the lowest fraction of kept markers, in their usual order."""
        totals = self.table.groupby("cluster", sort=False)[["n_kept", "n_runs"]].sum()
        lowest = (totals["n_kept"] / totals["n_runs"].clip(1)).nsmallest(max_count).index
        return [name for name in self.clusters if name in lowest]

    def list_row_labels(self, name: str) -> list[str]:
        genes = self.stored.reference["gene"].iloc[self.indices[name]]
        labels = [truncate_text(gene, _MAX_GENE_LENGTH) for gene in genes[: self.gene_count]]
        return [*labels, f"next {len(genes) - len(labels)}"] if len(genes) > len(labels) else labels

    def create_legend(self) -> list[Artist]:
        kept = f"kept (top {self.stored.settings.within})"
        legend: list[Artist] = [*_style.create_run_handles(kept, "not kept")]
        if self.control_mask.any():
            legend.append(Patch(color=LIGHT_GREY, label="range of the seed control"))
        return legend

    def add_panel(
        self, plot: Plot, name: str, title: str, width: float, legend: Sequence[Artist] = ()
    ) -> Axes:
        stored, indices = self.stored, self.indices[name]
        ax = plot.add_rows(title, self.list_row_labels(name), "rank", width, 0.125, legend=legend)
        for label in ax.get_yticklabels()[: self.gene_count]:
            label.set_fontstyle("italic")
        rows = np.minimum(np.arange(len(indices)), self.gene_count)
        ranks, kept = self.log_ranks[:, indices], stored.kept[:, indices]
        low, high = (f.reduce(ranks[self.control_mask], initial=np.nan) for f in (np.fmin, np.fmax))
        ax.hlines(rows, low - 0.03, high + 0.03, LIGHT_GREY, linewidth=6.5, zorder=1)
        _style.draw_run_points(ax, ranks[self.run_mask], rows, kept[self.run_mask], scale=0.7)
        ax.axvline(np.log10(stored.settings.within), **_style.THRESHOLD_LINE)
        exponents = range(0, int(self.log_limit) + 1, 1 if self.log_limit < 4 else 2)
        ax.set_xticks(exponents, [f"{10**exponent}" for exponent in exponents])
        ax.set_xlim(-0.05 * self.log_limit, 1.05 * self.log_limit)
        counts = self.table.iloc[indices].groupby(rows)[["n_kept", "n_runs"]].sum()
        for row, count, total in counts[counts["n_kept"] < counts["n_runs"]].itertuples():
            # The percentage is rounded down, so that it is never 100.
            text = f"{100 * count // total}%" if row == self.gene_count else f"{count}/{total}"
            _style.add_row_note(ax, row, text, BLACK)
        return ax

    def add_recovery_count(self, ax: Axes, name: str) -> None:
        """Write the runs that recover the cluster. One that absorbs it fails, although untested."""
        entries = self.run_mask, self.indices[name][0]
        failed = self.stored.not_recovered[entries]
        run_count = np.count_nonzero(failed | self.stored.tested[entries])
        style: Kwargs = {
            "va": "bottom",
            "color": BLACK if failed.any() else GREY,
            "fontsize": SMALL,
        }
        ax.text(1, -0.6, "recovered in", ha="right", transform=ax.get_yaxis_transform(), **style)
        _style.add_row_note(ax, -0.6, f"{run_count - failed.sum()}/{run_count}", **style)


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
    tested = Composition(AnalysisContext(adata, result, sample=sample), options)
    return draw_composition(tested, result, ax).show(show)


@draw_analysis.register(Composition)
def draw_composition(tested: Composition, result: Result, ax: Axes | None = None) -> Plot:
    table = tested.build_table()
    shown = table[table["q"].rank(method="first", na_option="bottom") <= _MAX_CLUSTERS]
    shown = shown.sort_values("log2_fold", ascending=False, kind="stable")
    indices = table.index.get_indexer(shown.index)
    series = _list_series(tested, indices)
    title = f"Differential abundance in {format_reference(result)}"
    if len(shown) < len(table):
        title += f": the {len(shown)} of {len(table):,} with the lowest q"
    legend = [create_handle(**style) for _, _, style in series]
    legend.append(create_handle(label="95% interval", ls="-", marker="", lw=0.6, color=BLACK))
    labels, xlabel = (
        _format_row_labels(table, shown, tested.design),
        _format_axis_label(tested.design),
    )
    plot = Plot(list_caveats(result), ax, scope=result.scope)
    ax = plot.add_rows(title, labels, xlabel, 3.2, 0.2, grid=False, legend=legend)
    for row in range(0, len(labels), 2):
        _style.shade_rows(ax, row, row)
    ax.axvline(0, color=GREY, linewidth=0.6, zorder=1)
    limit = _set_fold_axis(ax, np.append(tested.outcomes.log2_fold[:, indices], shown["log2_fold"]))
    bounds = shown[["log2_fold_lower", "log2_fold_upper"]].to_numpy()
    bound_limits = np.where(np.isinf(bounds), limit, _AXIS_BREAK * limit)
    bounds = bounds.clip(-bound_limits, bound_limits)
    ax.hlines(np.arange(len(shown)), *bounds.T, color=BLACK, linewidth=0.6, zorder=1.5)
    for x, y, style in reversed(series):
        ax.plot(x.clip(-limit, limit), y, **style)
    _draw_counts(ax, tested, indices)
    return plot


def _format_row_labels(table: pd.DataFrame, shown: pd.DataFrame, design: Design) -> list[str]:
    """Return each name, with its contrast in an overall test, and its ``offset_by``."""
    names, labels = truncate_names(table.index, 1.9), []
    for name, row in shown.iterrows():
        notes = []
        if len(design.groups) > 2 and pd.notna(row["higher_in"]):
            notes.append(
                " / ".join(truncate_text(row[key], 12) for key in ("higher_in", "lower_in"))
            )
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


def _draw_counts(ax: Axes, analysis: Composition, indices: np.ndarray) -> None:
    runs, controls = (np.ix_(mask, indices) for mask in analysis.run_sets.get_pooled_masks())
    significant, tested, failed = analysis.significant, analysis.tested, analysis.not_recovered
    columns = {
        "significant,\nsame sign:\nruns": (significant[runs], tested[runs]),
        "significant,\nsame sign:\nseed control": (significant[controls], tested[controls]),
        "cluster\nrecovered": ((tested & ~failed)[runs], (tested | failed)[runs]),
    }
    for number, (header, masks) in enumerate(columns.items(), start=1):
        style: Kwargs = {
            "ha": "right",
            "transform": _style.offset_rows(ax, number * _COUNT_COLUMN_POINTS),
        }
        _style.add_row_note(ax, -0.6, header, va="bottom", **style)
        for row, (count, total) in enumerate(np.sum(masks, axis=1).T):
            text = f"{count}/{total}" if total else "–"
            _style.add_row_note(ax, row, text, BLACK if count else GREY, in_layout=False, **style)


@accept_accessors
def differential_expression(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    cluster: str | None = None,
    gene_symbols: SlotKey | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot the share of each cluster's differential genes that persist, worst first.

    It needs :func:`scstab.tl.differential_expression`. At most 60 clusters are drawn.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    cluster
        Draw this cluster's volcano plot instead, which marks the genes that do not persist.
    gene_symbols
        The ``.var`` column with the gene names. By default that of the tool's call.
    ax, show
        The axes to draw in, and whether to show the figure.
    """
    result, stored = open_analysis(adata, key, DifferentialExpression, gene_symbols)
    if cluster is None:
        return draw_persistence(stored, result, ax).show(show)
    name = validate_choice("cluster", str(cluster), list(stored.clusters.index))
    if reason := stored.clusters["reason"][name]:
        raise ValueError(f"cluster={name!r} was not tested: {reason}. Choose another cluster.")
    plot = Plot(list_caveats(result, stored.staleness), ax, scope=result.scope)
    _add_volcano_panel(plot, stored, name)
    return plot.show(show)


@draw_analysis.register(DifferentialExpression)
def draw_persistence(
    stored: DifferentialExpression, result: Result, ax: Axes | None = None
) -> Plot:
    table = stored.list_worst_first()[:_MAX_CLUSTERS]
    comparison = truncate_text(stored.design.format_comparison(), 60)
    title = f"Differential expression {comparison}, in {truncate_text(stored.labels_name, 24)}"
    if len(table) < len(stored.clusters):
        title += f": the worst {len(table)} of {len(stored.clusters):,}"
    labels = truncate_names(table.index, 1.6).values()
    xlabel = f"share of the genes with q < {stored.alpha:g} in the reference"
    legend: list[Artist] = [
        Patch(color=BLUE, label=_PERSISTENT_LABEL),
        Patch(color=RED, label="does not"),
    ]
    plot = Plot(list_caveats(result, stored.staleness), ax, scope=result.scope)
    ax = plot.add_rows(title, labels, xlabel, 3.2, 0.17, grid=False, legend=legend)
    _style.set_score_axis(ax)
    rows, shares = np.arange(len(table)), table["persistent_share"].to_numpy()
    ax.barh(rows, shares, 0.62, color=BLUE)
    ax.barh(rows, 1 - shares, 0.62, shares, color=RED)
    if (controls := table["control_persistent_share"]).notna().any():
        label = "persists in the seed control"
        legend += ax.plot(controls, rows, "|", ms=9, mew=1, color=BLACK, label=label)
    notes = []
    for index, row in enumerate(table.itertuples()):
        note = f"{row.n_persistent:,}/{row.n_differential:,}"
        if row.n_absent:
            note += f"; absent or not testable in {row.n_absent}/{row.n_runs} runs"
        notes.append((note if row.n_differential else "", BLACK))
        if not row.n_differential:
            text = f"not tested: {row.reason}" if row.reason else "no differential gene"
            style: Kwargs = {"va": "center", "fontsize": SMALL, **_style.LITERAL_TEXT}
            ax.text(0, index, truncate_text(text, 84), color=GREY, **style)
    _style.add_row_notes(ax, "genes that persist", notes)
    return plot


def _add_volcano_panel(plot: Plot, stored: DifferentialExpression, name: str) -> None:
    genes = stored.gene_table.loc[name]
    is_significant = genes["q"] < stored.alpha
    fails, caption = is_significant & ~genes["persists"], ""
    if fails.any():
        counts = (
            f"{truncate_text(row.Index, _MAX_GENE_LENGTH)} ({row.n_significant}/{row.n_runs})"
            for row in genes[fails][:_MAX_NAMED_GENES].itertuples()
        )
        caption = f"Lowest p without persisting (runs significant): {', '.join(counts)}."
    if absent_count := genes["n_absent"].iloc[0]:
        run_count = format_count(absent_count, "run")
        caption += f" The {stored.noun} is absent or not testable in {run_count}."
    title = (
        f"{stored.noun.capitalize()} {truncate_text(name, 30)}: {genes['persists'].sum():,} of "
        f"{format_count(is_significant.sum(), 'differential gene')} persist"
    )
    legend: list[Artist] = []
    ax = plot.add_panel(title, 3, 2.4, legend=legend, caption=caption.strip())
    contrast = truncate_text(stored.design.format_contrast(), 50)
    _style.style_axes(ax, f"log2 fold change, {contrast}", "−log10 p")
    ax.axvline(0, **_style.THRESHOLD_LINE)
    for label, mask, marker, size, colour in (
        (f"q ≥ {stored.alpha:g}", ~is_significant, "o", 2, LIGHT_GREY),
        (_PERSISTENT_LABEL, genes["persists"], "o", 2.4, BLUE),
        ("does not persist", fails, "X", 3.4, RED),
    ):
        style: Kwargs = {"marker": marker, "ms": size, "mew": 0, "color": colour}
        x, y = genes["log2_fold"][mask], -np.log10(genes["p"][mask])
        ax.plot(x, y, ls="", rasterized=len(genes) > 1000, **style)
        legend.append(create_handle(label, **style))
