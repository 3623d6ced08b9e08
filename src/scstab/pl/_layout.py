"""Build a figure from panels, and save it. Lengths are in inches.

Matplotlib's constrained layout can neither size a figure to its content nor wrap text, and it
measures every panel twice. One measurement does both, and also gives the positions of the axes.
"""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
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

from ._labels import MISSING_GLYPH_WARNING, measure_height, measure_width, wrap_text
from ._style import (
    COLUMN_WIDTH,
    GREY,
    LARGE,
    LITERAL_TEXT,
    NORMAL,
    PAGE_WIDTH,
    RED,
    SCORE_COLORMAP,
    SMALL,
    Kwargs,
)

type PlotResult = Axes | list[Axes] | None

_use_pyplot = ContextVar("_use_pyplot", default=True)
"""If false, figures are not registered with pyplot and need no display."""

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


@dataclass(frozen=True)
class Panel:
    """One axes of the given size, with a colorbar, a legend and a caption below it.

    ``width`` is scaled to fit the figure, unless the panel is ``square``. Panels in one row get
    the largest ``height`` among them.
    """

    title: str
    width: float
    height: float
    draw: Callable[[Axes], None]
    legend: Sequence[Artist] = ()
    caption: str = ""
    colorbar: Colorbar | None = None
    square: bool = False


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


def get_figure(axes: PlotResult) -> Figure:
    """Return the root figure of a plot that was not shown."""
    ax = axes[0] if isinstance(axes, list) else axes
    figure = None if ax is None else ax.get_figure(root=True)
    assert figure is not None
    return figure


def get_axes_size(ax: Axes) -> np.ndarray:
    return np.array(ax.bbox.size) / get_figure(ax).dpi


def show_or_return(axes: list[Axes], show: bool | None, ax: Axes | None = None) -> PlotResult:
    """Show the figure or return its axes. The default is scanpy's ``autoshow``, unless ``ax``."""
    if show is None:
        from scanpy import settings

        show = settings.autoshow and ax is None
    if show:
        plt.show()
        return None
    return axes[0] if len(axes) == 1 else axes


def draw_figure(
    rows: Sequence[Sequence[Panel]],
    caveats: Sequence[str],
    ax: Axes | None = None,
    *,
    page: bool = False,
    title: str = "",
    description: str = "",
    legend: Sequence[Artist] = (),
    caption: str = "",
) -> list[Axes]:
    """Draw ``rows`` of panels in a new figure, or a single panel in ``ax``, and return the axes.

    A ``page`` is 180 mm wide, has lettered panels, and does not align the columns of its rows.
    ``title``, ``description``, ``legend`` and ``caption`` apply to the whole figure.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING_GLYPH_WARNING)  # Rendering repeats it.
        if ax is not None:
            panel, *other_panels = (panel for row in rows for panel in row)
            if other_panels:
                raise ValueError("ax= takes one panel, but this plot has several. Pass score=.")
            legend, caption = [*panel.legend, *legend], f"{panel.caption} {caption}".strip()
            panel = replace(panel, title=title or panel.title, legend=legend, caption=caption)
            _draw_in_axes(ax, panel, caveats)
            return [ax]
        options: Kwargs = {"figsize": (PAGE_WIDTH, 10), "dpi": 130, "layout": "none"}
        if _use_pyplot.get():
            figure = plt.figure(FigureClass=PrintFigure, **options)
        else:
            figure = FigureCanvasAgg(PrintFigure(**options)).figure
        blocks = [[row] for row in rows] if page else [rows]
        grids = [_Grid(figure, block) for block in blocks]
        width = PAGE_WIDTH if page else float(np.clip(grids[0].width, COLUMN_WIDTH, PAGE_WIDTH))
        letters = iter(ascii_lowercase if page else "")
        stack = _Stack(figure, _PAD, 0, width - 2 * _PAD, corner=1)
        stack.add_paragraph("\n".join(caveats), NORMAL, color=RED)
        stack.add_paragraph(title, LARGE, weight="bold" if page else "normal")
        stack.add_paragraph(description, NORMAL)
        *tops, bottom = np.cumsum([-stack.y, *(grid.add_text(width, letters) for grid in grids)])
        stack.y = _PAD - bottom
        figure.set_size_inches(width, _PAD - stack.add_footer(legend, caption))
        for grid, top in zip(grids, tops, strict=True):
            grid.position_axes(top)
        return [ax for grid in grids for ax in grid.axes.values()]


class _Grid:
    """Drawn panels in aligned rows and columns. The last row may be incomplete."""

    def __init__(self, figure: Figure, rows: Sequence[Sequence[Panel]]) -> None:
        self.figure = figure
        self.panels = {(i, j): panel for i, row in enumerate(rows) for j, panel in enumerate(row)}
        self.heights = np.array([max(panel.height for panel in row) for row in rows])
        self.widths = np.array([panel.width for panel in rows[0]])
        self.flexible = np.array([not panel.square for panel in rows[0]])
        self.axes, margins = {}, np.zeros((4, len(rows), len(rows[0])))
        for (row, column), panel in self.panels.items():
            # The extents of the decorations depend on the size of the axes.
            size = (self.widths[column], self.heights[row]) / figure.get_size_inches()
            ax = self.axes[row, column] = figure.add_axes((0, 0, size[0], size[1]))
            panel.draw(ax)
            margins[:, row, column] = _measure_margins(ax)
        self.left, self.right = margins[[0, 2]].max(axis=1)
        self.bottom, self.top = margins[1], margins[3].max(axis=1)
        self.width = float(np.sum(self.left + self.widths + self.right + 2 * _PAD))

    def add_text(self, width: float, letters: Iterator[str]) -> float:
        """Add titles and footers, wrapped for a grid of this ``width``, and return its height."""
        weights = self.widths * self.flexible if self.flexible.any() else self.widths
        self.widths = np.maximum(self.widths + (width - self.width) * weights / weights.sum(), 0.2)
        title_heights = np.zeros_like(self.bottom)
        for (row, column), ax in self.axes.items():
            panel, left = self.panels[row, column], self.left[column]
            text_width = left + self.widths[column] + self.right[column]
            if panel.square:
                ax.set(box_aspect=1, anchor="NW")
            title_heights[row, column] = _add_title(
                ax, panel.title, next(letters, ""), -left, self.top[row], text_width
            )
            footer = _Stack(ax, -left, -self.bottom[row, column], text_width)
            self.bottom[row, column] = -footer.add_footer(
                panel.legend, panel.caption, panel.colorbar
            )
        self.top += title_heights.max(axis=1)
        return float(np.sum(self.top + self.heights + self.bottom.max(axis=1) + 2 * _PAD))

    def position_axes(self, top: float) -> None:
        """Move the axes to their final positions, starting ``top`` below the figure's top edge."""
        size, below = self.figure.get_size_inches(), self.bottom.max(axis=1) + _PAD
        column_ends = np.cumsum(self.left + self.widths + self.right + 2 * _PAD)
        row_ends = top + np.cumsum(_PAD + self.top + self.heights + below)
        x, y = column_ends - _PAD - self.right - self.widths, size[1] - row_ends + below
        for (row, column), ax in self.axes.items():
            bounds = [x[column], y[row], self.widths[column], self.heights[row]] / np.tile(size, 2)
            ax.set_position(tuple(bounds))
            ax.set_in_layout(True)  # set_position excludes the axes from bbox_inches="tight".


def _measure_margins(ax: Axes) -> np.ndarray:
    """Return how far the decorations extend to the left, below, to the right and above ``ax``."""
    bbox = ax.get_tightbbox(for_layout_only=True)
    assert bbox is not None
    return abs(np.subtract(bbox.extents, ax.bbox.extents)) / get_figure(ax).dpi


def _draw_in_axes(ax: Axes, panel: Panel, caveats: Sequence[str]) -> None:
    panel.draw(ax)
    width, (_, bottom, _, top) = get_axes_size(ax)[0], _measure_margins(ax)
    top += _add_title(ax, panel.title, "", 0, top, width)
    _Stack(ax, 0, -bottom, width).add_footer(panel.legend, panel.caption, panel.colorbar)
    text = wrap_text("\n".join(caveats), width)
    top += measure_height(text) + 2 * _GAP
    _Stack(ax, 0, top, width, corner=1).add_paragraph(text, NORMAL, color=RED)


def _add_title(ax: Axes, title: str, letter: str, x: float, y: float, width: float) -> float:
    """Write a title at (x, y) from the top left corner of ``ax``, and return its height."""
    if not title:
        return 0
    indent = _LETTER_WIDTH if letter else 0
    text = wrap_text(title, width - indent, LARGE)
    height = measure_height(text, LARGE) + _GAP
    style: Kwargs = {"fontsize": LARGE, "transform": _create_origin(ax, 1), **_TEXT_STYLE}
    ax.set_title(text, loc="left", x=x + indent, y=y + height, **style)
    if letter:
        ax.text(x, y + height, letter, fontweight="bold", **style)
    return height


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
        self.add_paragraph(caption, SMALL, color=GREY)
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


def render_svg(draw: Callable[[], PlotResult]) -> str:
    """Return the figure of ``draw`` as SVG with text elements, which the viewer's fonts render."""
    buffer = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING_GLYPH_WARNING)
        _save_figure(draw, buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def save_png(draw: Callable[[], PlotResult], path: str | PathLike[str]) -> None:
    _save_figure(draw, path, format="png", dpi=300)


def _save_figure(
    draw: Callable[[], PlotResult], target: str | PathLike[str] | IO[str], **options: Any
) -> None:
    with _use_pyplot.set(False), plt.style.context(["default", _RC_PARAMS]):
        get_figure(draw()).savefig(target, **options)
