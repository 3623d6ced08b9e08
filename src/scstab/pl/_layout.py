"""A figure that takes its size from its panels. Lengths are in inches.

Matplotlib's constrained layout can neither size a figure to its content nor wrap text, and it
measures every panel twice. One measurement does both, and also gives the positions of the axes.
"""

import io
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import batched, pairwise
from os import PathLike
from string import ascii_lowercase
from typing import IO, Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from matplotlib.image import BboxImage
from matplotlib.transforms import Bbox, ScaledTranslation, Transform, TransformedBbox

from . import _style
from ._labels import append_scope, ignore_missing_glyphs, measure_height, measure_width, wrap_text
from ._style import LARGE, LITERAL_TEXT, NORMAL, PAGE_WIDTH, SCORE_COLORMAP, SMALL, Kwargs

type PlotResult = Axes | list[Axes] | None

_PAD, _GAP, _LETTER_WIDTH, _COLORBAR_WIDTH = 0.07, 0.06, 0.17, 1.1
_TEXT_STYLE: Kwargs = {"va": "top", **LITERAL_TEXT}
_LEGEND_STYLE: Kwargs = {
    "loc": "upper left",
    "frameon": False,
    "fontsize": SMALL,
    "borderaxespad": 0,
    "borderpad": 0,
    "columnspacing": 1.2,
    "labelspacing": 0.3,
    "handlelength": 1.2,
    "handletextpad": 0.5,
}
_RC_PARAMS = {"svg.hashsalt": "scstab", "font.sans-serif": ["DejaVu Sans", "Arial"]}
"""The salt makes SVG output deterministic. SVG repeats the font list for every text element."""


class Colorbar(NamedTuple):
    """A colour scale from ``minimum`` to 1."""

    label: str
    minimum: float = 0
    colormap: Colormap = SCORE_COLORMAP


@dataclass
class Panel:
    """One axes with a title above it, and a colorbar, a legend and a caption below it.

    ``width`` is scaled to fit the figure, unless the panel is ``square``. Panels in one row get
    the largest ``height`` among them.
    """

    ax: Axes
    title: str
    width: float
    height: float
    legend: Sequence[Artist] = ()
    caption: str = ""
    colorbar: Colorbar | None = None
    square: bool = False

    def add_text(
        self, letter: str, left: float, top: float, bottom: float, width: float
    ) -> tuple[float, float]:
        """Write the text outside these margins, and return the new top and bottom margins."""
        if self.title:
            indent = _LETTER_WIDTH if letter else 0
            text = wrap_text(self.title, width - indent, LARGE)
            top += measure_height(text, LARGE) + _GAP
            style = {"fontsize": LARGE, "transform": _create_origin(self.ax, 1), **_TEXT_STYLE}
            self.ax.set_title(text, loc="left", x=indent - left, y=top, **style)
            if letter:
                self.ax.text(-left, top, letter, fontweight="bold", **style)
        footer = _Stack(self.ax, -left, -bottom, width)
        return top, -footer.add_footer(self.legend, self.caption, self.colorbar)


class PrintFigure(Figure):
    """A figure that saves editable text and 300 dpi rasters without changing global settings."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        settings: Any = {"pdf.fonttype": 42, "ps.fonttype": 42, "svg.fonttype": "none"}
        if plt.rcParams["savefig.dpi"] == "figure":
            settings["savefig.dpi"] = 300
        if plt.rcParams["text.hinting"] == "default":
            settings["text.hinting"] = "none"  # It is slow, and has no use at print resolution.
        with plt.rc_context(settings):
            super().savefig(*args, **kwargs)


@dataclass
class Plot:
    """Rows of panels in a new figure, or a single panel in ``ax``, with the text around them.

    ``scope`` is appended to the first title. A ``page`` is 180 mm wide, has lettered panels, and
    does not align the columns of its rows. A row has at most ``column_count`` panels.
    """

    caveats: Sequence[str]
    ax: Axes | None = None
    _: KW_ONLY
    title: str = ""
    scope: str = ""
    description: str = ""
    legend: Sequence[Artist] = ()
    caption: str = ""
    page: bool = False
    column_count: int = 3
    panels: list[Panel] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._row_starts = [0]
        # Only show registers the figure with pyplot, so a failed plot leaves no figure open.
        options: Kwargs = {"figsize": (PAGE_WIDTH, 10), "dpi": 130, "layout": "none"}
        self.figure = FigureCanvasAgg(PrintFigure(**options)).figure

    def start_row(self) -> None:
        self._row_starts.append(len(self.panels))

    def add_panel(self, title: str, width: float, height: float, **fields: Any) -> Axes:
        """Return the axes to draw in, at about its final size. ``fields`` are those of a Panel."""
        size = np.divide([width, height], self.figure.get_size_inches())
        ax = self.ax or self.figure.add_axes((0, 0, size[0], size[1]))
        self.panels.append(Panel(ax, title, width, height, **fields))
        return ax

    def add_rows(
        self,
        title: str,
        labels: Collection[str],
        xlabel: str,
        width: float,
        row_height: float,
        grid: bool = True,
        **fields: Any,
    ) -> Axes:
        """Add a panel with one row for each of ``labels``, from the top."""
        ax = self.add_panel(title, width, row_height * (len(labels) + 0.2), **fields)
        _style.set_rows(ax, labels, xlabel, grid=grid)
        return ax

    def add_square(self, title: str, side: float, **fields: Any) -> Axes:
        return self.add_panel(title, side, side, square=True, **fields)

    def show(self, show: bool | None) -> PlotResult:
        """Show the plot or return its axes. The default is scanpy's ``autoshow``, unless ``ax``."""
        from scanpy import settings

        self.arrange()
        if self.ax is None:
            plt.figure(self.figure)
        if (settings.autoshow and self.ax is None) if show is None else show:
            plt.show()
            return None
        axes = [panel.ax for panel in self.panels]
        return axes[0] if len(axes) == 1 else axes

    def arrange(self) -> None:
        """Add the text, and give a new figure its size and its axes their positions."""
        first = self if self.title else self.panels[0]
        first.title = append_scope(first.title, self.scope)
        with ignore_missing_glyphs():
            if self.ax is None:
                self._arrange_figure()
            else:
                self._arrange_axes(*self.panels)

    def _arrange_axes(self, panel: Panel) -> None:
        panel.title, panel.legend = self.title or panel.title, [*panel.legend, *self.legend]
        panel.caption = f"{panel.caption} {self.caption}".strip()
        width, (_, bottom, _, top) = get_axes_size(panel.ax)[0], _measure_margins(panel.ax)
        top, _ = panel.add_text("", 0, top, bottom, width)
        text = wrap_text("\n".join(self.caveats), width)
        top += measure_height(text) + 2 * _GAP
        _Stack(panel.ax, 0, top, width, corner=1).add_paragraph(text, NORMAL, color=_style.RED)

    def _arrange_figure(self) -> None:
        rows = [
            row
            for start, stop in pairwise([*self._row_starts, len(self.panels)])
            for row in batched(self.panels[start:stop], self.column_count, strict=False)
        ]
        margins = np.zeros((len(rows), self.column_count, 4))
        for index, row in enumerate(rows):
            margins[index, : len(row)] = [_measure_margins(panel.ax) for panel in row]
        width = PAGE_WIDTH
        if not self.page:
            margins[..., ::2] = margins[..., ::2].max(axis=0)
            content = margins[0, :, ::2].sum() + sum(panel.width + 2 * _PAD for panel in rows[0])
            width = np.clip(content, _style.COLUMN_WIDTH, PAGE_WIDTH)
        stack = _Stack(self.figure, _PAD, 0, width - 2 * _PAD, corner=1)
        stack.add_paragraph("\n".join(self.caveats), NORMAL, color=_style.RED)
        stack.add_paragraph(self.title, LARGE, weight="bold" if self.page else "normal")
        stack.add_paragraph(self.description, NORMAL)
        letters, bounds = iter(ascii_lowercase if self.page else ""), []
        for row, row_margins in zip(rows, margins, strict=True):
            columns = row if self.page else rows[0]
            left, bottom, right, top = row_margins[: len(columns)].T
            widths = _fit_widths(columns, width - np.sum(left + right + 2 * _PAD))
            spans, height = left + widths + right, max(panel.height for panel in row)
            text_margins = [
                panel.add_text(next(letters, ""), left[i], top.max(), bottom[i], spans[i])
                for i, panel in enumerate(row)
            ]
            above, below = np.max(text_margins, axis=0) + _PAD
            x = np.cumsum(spans + 2 * _PAD) - _PAD - right - widths
            bounds += [(x[i], stack.y - above - height, widths[i], height) for i in range(len(row))]
            stack.y -= above + height + below
        stack.y += _PAD
        height = _PAD - stack.add_footer(self.legend, self.caption)
        self.figure.set_size_inches(width, height)
        positions = np.divide(bounds, [width, height, width, height]) + np.array([0, 1, 0, 0])
        for panel, position in zip(self.panels, positions, strict=True):
            panel.ax.set(position=position, box_aspect=1 if panel.square else None, anchor="NW")
            panel.ax.set_in_layout(True)  # set_position excludes it from bbox_inches="tight".


def _fit_widths(panels: Sequence[Panel], total: float) -> np.ndarray:
    """Scale the widths so that they sum to ``total``. Squares change only if all are squares."""
    widths, is_square = np.transpose([(panel.width, panel.square) for panel in panels])
    weights = widths if is_square.all() else np.where(is_square, 0, widths)
    return np.maximum(widths + (total - widths.sum()) * weights / weights.sum(), 0.2)


def get_axes_size(ax: Axes) -> np.ndarray:
    return np.array(ax.bbox.size) / ax.figure.dpi


def _measure_margins(ax: Axes) -> np.ndarray:
    """Return how far the decorations extend to the left, below, to the right and above ``ax``."""
    bbox = ax.get_tightbbox(for_layout_only=True)
    assert bbox is not None
    return abs(np.subtract(bbox.extents, ax.bbox.extents)) / ax.figure.dpi


def _create_origin(parent: Axes | Figure, corner: int) -> Transform:
    """Return a transform in inches from the bottom (0) or top (1) left ``corner`` of ``parent``."""
    transform = parent.transAxes if isinstance(parent, Axes) else parent.transFigure
    offset = ScaledTranslation(0, corner, transform)  # type: ignore[arg-type]
    return parent.figure.dpi_scale_trans + offset


class _Stack:
    """Draws items of this ``width`` below each other, from (x, y) relative to a ``corner``."""

    def __init__(
        self, parent: Axes | Figure, x: float, y: float, width: float, corner: int = 0
    ) -> None:
        self.parent, self.origin = parent, _create_origin(parent, corner)
        self.x, self.y, self.width = x, y, width

    def add_paragraph(self, text: str, size: float, **style: Any) -> None:
        if text:
            width = self.width / (1.15 if style.get("weight") == "bold" else 1)
            text = wrap_text(text, width, size)
            style |= {"fontsize": size, "transform": self.origin, **_TEXT_STYLE}
            self.parent.text(self.x, self.y - _GAP, text, **style)
            self.y -= _GAP + measure_height(text, size)

    def add_footer(
        self, legend: Sequence[Artist], caption: str, colorbar: Colorbar | None = None
    ) -> float:
        """Add the items that are not empty, and return the y of their lower edge."""
        if colorbar:
            self._add_colorbar(*colorbar)
        if legend:
            self._add_legend(legend)
        self.add_paragraph(caption, SMALL, color=_style.GREY)
        return self.y

    def _add_colorbar(self, label: str, minimum: float, colormap: Colormap) -> None:
        # Figure.colorbar needs further axes, which take a tenth of a plot's time.
        bar = Bbox.from_bounds(self.x + 0.1, self.y - 0.14, _COLORBAR_WIDTH, 0.07)
        image = BboxImage(TransformedBbox(bar, self.origin), cmap=colormap, clip_on=False)
        image.set_data(np.linspace([0], [1], colormap.N).T)
        self.parent.add_artist(image)
        style: Kwargs = {"fontsize": SMALL, "transform": self.origin, **_TEXT_STYLE}
        for x, tick in np.linspace([bar.x0, minimum], [bar.x1, 1], 3):
            self.parent.text(x, self.y - 0.17, f"{tick:.3g}", ha="center", **style)
        text = wrap_text(label, self.width - _COLORBAR_WIDTH - 0.2, SMALL)
        self.parent.text(bar.x1 + 0.1, self.y - _GAP, text, **style)
        self.y -= _GAP + max(0.21, measure_height(text, SMALL))

    def _add_legend(self, handles: Sequence[Artist]) -> None:
        labels = [str(handle.get_label()) for handle in handles]
        widths = [measure_width(label, SMALL) + 0.27 for label in labels]
        column_count = len(labels) if sum(widths) <= self.width else self.width // max(widths)
        legend = self.parent.legend(handles, labels, ncols=int(column_count or 1), **_LEGEND_STYLE)
        legend.set_bbox_to_anchor((self.x, self.y - _GAP), self.origin)
        for label in legend.get_texts():
            label.set(**LITERAL_TEXT)
        self.y -= _GAP + legend.get_window_extent().height / self.parent.figure.dpi


def render_svg(draw: Callable[[], Plot]) -> str:
    """Return the plot of ``draw`` as SVG with text elements, which the viewer's fonts render."""
    buffer = io.StringIO()
    with ignore_missing_glyphs():
        save_plot(draw, buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def save_plot(draw: Callable[[], Plot], target: PathLike[str] | IO[str], **options: Any) -> None:
    """Draw and save a plot in matplotlib's default style, without pyplot or a display."""
    with plt.style.context(["default", _RC_PARAMS]):
        plot = draw()
        plot.arrange()
        plot.figure.savefig(target, **options)
