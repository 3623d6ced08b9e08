"""How many of each cluster's differential genes persist, and which."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._analyses.differential_expression.analysis import MIN_PERSISTENCE, DifferentialExpression
from .._analyses.interface import draw_analysis
from .._core.arguments import validate_choice
from .._core.messages import format_count
from .._input.accessors import SlotKey, accept_accessors
from .._results.result import Result
from .._summary.result import open_analysis
from . import _style
from ._labels import append_scope, list_caveats, truncate_names, truncate_text
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._style import BLACK, BLUE, GREY, LIGHT_GREY, RED, SMALL, Kwargs, create_handle

_MAX_CLUSTERS, _MAX_NAMED_GENES, _ROW_HEIGHT = 60, 8, 0.17
_CONTROL_MARKER: Kwargs = {"ls": "", "marker": "|", "ms": 9, "mew": 1, "color": BLACK}
_PERSISTENT_LABEL = f"persists (significant in ≥ {MIN_PERSISTENCE:.0%} of runs)"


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
        return show_or_return(draw_persistence(stored, result, ax), show, ax)
    name = validate_choice("cluster", str(cluster), list(stored.clusters.index))
    if reason := stored.clusters["reason"][name]:
        raise ValueError(f"cluster={name!r} was not tested: {reason}. Choose another cluster.")
    panel = _create_volcano_panel(stored, result, name)
    return show_or_return(
        draw_figure([[panel]], list_caveats(result, stored.staleness), ax), show, ax
    )


@draw_analysis.register(DifferentialExpression)
def draw_persistence(
    stored: DifferentialExpression, result: Result, ax: Axes | None = None
) -> list[Axes]:
    table = stored.list_worst_first()[:_MAX_CLUSTERS]
    rows, shares = np.arange(len(table)), table["persistent_share"].to_numpy()

    def draw(ax: Axes) -> None:
        labels = list(truncate_names(table.index, 1.6).values())
        xlabel = f"share of the genes with q < {stored.alpha:g} in the reference"
        _style.set_rows(ax, len(table), labels, xlabel, grid=False)
        _style.set_score_axis(ax)
        ax.barh(rows, shares, 0.62, color=BLUE)
        ax.barh(rows, 1 - shares, 0.62, shares, color=RED)
        ax.plot(table["control_persistent_share"], rows, **_CONTROL_MARKER)
        _style.add_note_header(ax, "genes that persist")
        for index, row in enumerate(table.itertuples()):
            if not row.n_differential:
                text = f"not tested: {row.reason}" if row.reason else "no differential gene"
                style: Kwargs = {"va": "center", "fontsize": SMALL, **_style.LITERAL_TEXT}
                ax.text(0, index, truncate_text(text, 84), color=GREY, **style)
                continue
            note = f"{row.n_persistent:,}/{row.n_differential:,}"
            if row.n_absent:
                note += f"; absent or not testable in {row.n_absent}/{row.n_runs} runs"
            _style.add_row_note(ax, index, note, BLACK)

    legend = [Patch(color=BLUE, label=_PERSISTENT_LABEL), Patch(color=RED, label="does not")]
    handles = [create_handle("persists in the seed control", **_CONTROL_MARKER)]
    has_control = table["control_persistent_share"].notna().any()
    comparison = truncate_text(stored.design.format_comparison(), 60)
    title = f"Differential expression {comparison}, in {truncate_text(stored.labels_name, 24)}"
    if len(table) < len(stored.clusters):
        title += f": the worst {len(table)} of {len(stored.clusters):,}"
    height = _ROW_HEIGHT * (len(table) + 0.2)
    panel = Panel(
        append_scope(title, result),
        3.2,
        height,
        draw,
        [*legend, *handles] if has_control else legend,
    )
    return draw_figure([[panel]], list_caveats(result, stored.staleness), ax)


def _create_volcano_panel(stored: DifferentialExpression, result: Result, name: str) -> Panel:
    genes = stored.gene_table.loc[name]
    is_significant = genes["q"] < stored.alpha
    fails = is_significant & ~genes["persists"]
    series: dict[str, tuple[np.ndarray, Kwargs]] = {
        f"q ≥ {stored.alpha:g}": (~is_significant, {"marker": "o", "ms": 2, "color": LIGHT_GREY}),
        _PERSISTENT_LABEL: (genes["persists"], {"marker": "o", "ms": 2.4, "color": BLUE}),
        "does not persist": (fails, {"marker": "X", "ms": 3.4, "color": RED}),
    }

    def draw(ax: Axes) -> None:
        contrast = truncate_text(stored.design.format_contrast(), 50)
        _style.style_axes(ax, f"log2 fold change, {contrast}", "−log10 p")
        ax.axvline(0, **_style.THRESHOLD_LINE)
        for mask, style in series.values():
            x, y = genes["log2_fold"][mask], -np.log10(genes["p"][mask])
            ax.plot(x, y, ls="", mew=0, rasterized=len(genes) > 1000, **style)

    caption = ""
    if fails.any():
        strongest = genes[fails][:_MAX_NAMED_GENES]
        counts = (
            f"{truncate_text(row.Index, 20)} ({row.n_significant}/{row.n_runs})"
            for row in strongest.itertuples()
        )
        caption = f"Lowest p without persisting (runs significant): {', '.join(counts)}."
    if absent_count := genes["n_absent"].iloc[0]:
        caption += (
            f" The {stored.noun} is absent or not testable in {format_count(absent_count, 'run')}."
        )
    legend = [create_handle(label, mew=0, **style) for label, (_, style) in series.items()]
    title = (
        f"{stored.noun.capitalize()} {truncate_text(name, 30)}: {genes['persists'].sum():,} of "
        f"{format_count(is_significant.sum(), 'differential gene')} persist"
    )
    return Panel(append_scope(title, result), 3, 2.4, draw, legend, caption.strip())
