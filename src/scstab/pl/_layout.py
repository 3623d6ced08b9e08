"""Build a figure from panels. Lengths are in inches.

Matplotlib's layout engines can neither size a figure to its content nor wrap text. One measurement
of each panel's decorations does both, and also gives the positions of the axes.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Any, NamedTuple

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

use_pyplot = ContextVar("use_pyplot", default=True)
"""If false, figures are not registered with pyplot and need no display."""

_PAD, _LETTER_WIDTH, _COLORBAR_WIDTH = 0.07, 0.17, 1.1
_FOOTER_STYLE: Kwargs = {"fontsize": SMALL, "va": "top", **LITERAL_TEXT}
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
        if use_pyplot.get():
            figure = plt.figure(FigureClass=PrintFigure, **options)
        else:
            figure = FigureCanvasAgg(PrintFigure(**options)).figure
        blocks = [[row] for row in rows] if page else [rows]
        grids = [_Grid(figure, block) for block in blocks]
        width = PAGE_WIDTH if page else float(np.clip(grids[0].width, COLUMN_WIDTH, PAGE_WIDTH))
        letters = iter(ascii_lowercase if page else "")
        header_height = _add_header(
            figure, width, "\n".join(caveats), title, description, bold=page
        )
        *tops, bottom = np.cumsum(
            [header_height, *(grid.add_text(width, letters) for grid in grids)]
        )
        origin = _offset_inches(figure, 0, 1, figure.transFigure)
        footer_bounds = (_PAD, _PAD - bottom, width - 2 * _PAD)
        figure.set_size_inches(
            width, bottom + _add_footer(figure, origin, footer_bounds, legend, caption)
        )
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
            y = -self.bottom[row, column]
            self.bottom[row, column] += _add_panel_footer(ax, panel, -left, y, text_width)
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


def _offset_inches(figure: Figure, x: float, y: float, transform: Transform) -> Transform:
    """Return a transform in inches whose origin is the point (x, y) of ``transform``."""
    return figure.dpi_scale_trans + ScaledTranslation(x, y, transform)  # type: ignore[arg-type]


def _draw_in_axes(ax: Axes, panel: Panel, caveats: Sequence[str]) -> None:
    panel.draw(ax)
    width, (_, bottom, _, top) = get_axes_size(ax)[0], _measure_margins(ax)
    top += _add_title(ax, panel.title, "", 0, top, width)
    _add_panel_footer(ax, panel, 0, -bottom, width)
    if any(caveats):
        origin = _offset_inches(get_figure(ax), 0, 1, ax.transAxes)
        style: Kwargs = {"fontsize": NORMAL, "color": RED, "va": "bottom", **LITERAL_TEXT}
        ax.text(0, top + 0.04, wrap_text("\n".join(caveats), width), transform=origin, **style)


def _add_header(
    figure: Figure, width: float, caveats: str, title: str, description: str, *, bold: bool
) -> float:
    """Write the texts at the top of the figure, and return their height."""
    origin, height = _offset_inches(figure, 0, 1, figure.transFigure), 0.0
    title_style: Kwargs = {"fontweight": "bold"} if bold else {}
    paragraphs: list[tuple[str, float, Kwargs]] = [
        (caveats, NORMAL, {"color": RED}),
        (title, LARGE, title_style),
        (description, NORMAL, {}),
    ]
    for paragraph, size, style in paragraphs:
        if paragraph:
            text = wrap_text(
                paragraph, (width - 2 * _PAD) / (1.15 if "fontweight" in style else 1), size
            )
            style |= {"fontsize": size, "va": "top", "transform": origin, **LITERAL_TEXT}
            figure.text(_PAD, -height - _PAD, text, **style)
            height += measure_height(text, size) + 0.08
    return height


def _add_title(ax: Axes, title: str, letter: str, x: float, y: float, width: float) -> float:
    """Write a title at (x, y) from the top left corner of ``ax``, and return its height."""
    if not title:
        return 0
    indent = _LETTER_WIDTH if letter else 0
    text = wrap_text(title, width - indent, LARGE)
    height = measure_height(text, LARGE) + 0.05
    origin = _offset_inches(get_figure(ax), 0, 1, ax.transAxes)
    style: Kwargs = {"fontsize": LARGE, "va": "top", "transform": origin, **LITERAL_TEXT}
    ax.set_title(text, loc="left", x=x + indent, y=y + height, **style)
    if letter:
        ax.text(x, y + height, letter, fontweight="bold", **style)
    return height


def _add_panel_footer(ax: Axes, panel: Panel, x: float, y: float, width: float) -> float:
    """Draw the footer at (x, y) from the bottom left corner of ``ax``, and return its height."""
    origin, height = _offset_inches(get_figure(ax), 0, 0, ax.transAxes), 0.0
    if panel.colorbar:
        label, minimum, colormap = panel.colorbar
        # Figure.colorbar needs further axes, which take a tenth of a plot's time.
        bar = Bbox.from_bounds(x + 0.1, y - 0.14, _COLORBAR_WIDTH, 0.07)
        image = BboxImage(TransformedBbox(bar, origin), cmap=colormap, clip_on=False)
        image.set_data(np.linspace([0], [1], colormap.N).T)
        ax.add_artist(image)
        for tick_x, tick in np.linspace([bar.x0, minimum], [bar.x1, 1], 3):
            ax.text(tick_x, y - 0.17, f"{tick:.3g}", ha="center", transform=origin, **_FOOTER_STYLE)
        text = wrap_text(label, width - _COLORBAR_WIDTH - 0.2, SMALL)
        ax.text(x + _COLORBAR_WIDTH + 0.2, y - 0.06, text, transform=origin, **_FOOTER_STYLE)
        height = 0.06 + max(0.21, measure_height(text, SMALL))
    return height + _add_footer(ax, origin, (x, y - height, width), panel.legend, panel.caption)


def _add_footer(
    parent: Axes | Figure,
    origin: Transform,
    bounds: tuple[float, float, float],
    handles: Sequence[Artist],
    caption: str,
) -> float:
    """Stack a legend and a caption within ``bounds`` (left, top, width). Return their height."""
    (x, y, width), height = bounds, 0.0
    if handles:
        labels = [str(handle.get_label()) for handle in handles]
        widths = [measure_width(label, SMALL) + 0.27 for label in labels]
        column_count = len(labels) if sum(widths) <= width else max(1, int(width // max(widths)))
        legend = parent.legend(handles, labels, ncols=column_count, **_LEGEND_STYLE)
        legend.set_bbox_to_anchor((x, y - 0.06), origin)
        for label in legend.get_texts():
            label.set(**LITERAL_TEXT)
        height = 0.06 + legend.get_window_extent().height / parent.figure.dpi
    if caption:
        text = wrap_text(caption, width, SMALL)
        parent.text(x, y - height - 0.05, text, color=GREY, transform=origin, **_FOOTER_STYLE)
        height += 0.05 + measure_height(text, SMALL)
    return height
