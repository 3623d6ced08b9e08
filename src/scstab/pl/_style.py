"""Colours, font sizes and axis styles that all plots share."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from matplotlib.lines import Line2D
from matplotlib.transforms import Transform, offset_copy
from numpy.typing import ArrayLike

type Kwargs = dict[str, Any]

BLUE, LIGHT_BLUE, RED, ORANGE = "#0b6aa8", "#9cc5e3", "#c2410c", "#e8a33d"
BLACK, GREY, LIGHT_GREY, GRID_COLOUR = "#1a1a1a", "#6b6b6b", "#d9d9d9", "#ececec"
SCORE_COLORMAP = LinearSegmentedColormap.from_list(
    "scstab",
    [
        (0, "#3a1250"),
        (0.25, "#862a70"),
        (0.5, "#cc4f52"),
        (0.7, "#ee9a4d"),
        (0.86, "#ebd2a8"),
        (1, "#dde3e8"),
    ],
)
"""Luminance increases with the score, so low scores stand out without relying on hue."""
_SERIES_COLOURS = (BLUE, "#d98a00", "#00876c", "#a8478a", "#56b4e9", GREY)
_SERIES_MARKERS = "o^svP"
SMALL, NORMAL, LARGE = 6.5, 7.0, 8.0
"""Font sizes in points: for notes and legends, for axis labels, and for titles."""
COLUMN_WIDTH, PAGE_WIDTH = 88 / 25.4, 180 / 25.4
"""The smallest and the largest figure width, in inches."""
LITERAL_TEXT: Kwargs = {"parse_math": False, "usetex": False}
"""Text properties for user-supplied strings, in which ``$`` must not start mathtext."""
THRESHOLD_LINE: Kwargs = {"color": GREY, "linewidth": 0.5, "dashes": (3, 2), "zorder": 1}
BOX_CAPTION = "Boxes: quartiles and median. Whiskers: 5% and 95%."
_BOX_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_PASS_MARKER: Kwargs = {"marker": "o", "color": BLUE, "ms": 3.2, "mew": 0, "ls": ""}
_FAIL_MARKER: Kwargs = {"marker": "X", "color": RED, "ms": 3.8, "mew": 0, "ls": ""}


def style_axes(ax: Axes, xlabel: str = "", ylabel: str = "", *, spines: bool = True) -> None:
    """Set the axis labels and the shared style. ``spines=False`` also hides the tick marks."""
    ax.grid(False)
    ax.spines[:].set(linewidth=0.6, color=GREY)
    ax.spines[["top", "right"] if spines else list(ax.spines)].set_visible(False)
    ax.tick_params(labelsize=NORMAL, length=2.5 if spines else 0, width=0.6, pad=2, color=GREY)
    ax.set_xlabel(xlabel, fontsize=NORMAL, labelpad=3, **LITERAL_TEXT)
    ax.set_ylabel(ylabel, fontsize=NORMAL, labelpad=3, **LITERAL_TEXT)


def set_rows(ax: Axes, labels: Collection[str], xlabel: str = "", *, grid: bool = True) -> None:
    """Make the y axis categorical, with row 0 at the top. Empty labels create no ticks."""
    style_axes(ax, xlabel)
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0, pad=4)
    rows, texts = range(len(labels)), list(labels) if any(labels) else []
    ax.set_yticks(rows[: len(texts)], texts, **LITERAL_TEXT)
    ax.set_ylim(max(len(rows), 1) - 0.4, -0.6)
    if grid:
        transform = ax.get_yaxis_transform()
        ax.hlines(rows, 0, 1, GRID_COLOUR, linewidth=0.5, zorder=0, transform=transform)


def shade_rows(ax: Axes, first: float, last: float, colour: str = "#f3f3f3") -> None:
    ax.axhspan(first - 0.5, last + 0.5, color=colour, linewidth=0, zorder=0)


def get_series_style(index: int) -> Kwargs:
    """Return the colour and the marker of one of several results or representations."""
    return {
        "color": _SERIES_COLOURS[index % len(_SERIES_COLOURS)],
        "marker": _SERIES_MARKERS[index % len(_SERIES_MARKERS)],
    }


def set_score_axis(ax: Axes, minimum: float = 0) -> None:
    """Make the x axis run from ``minimum`` to 1, with at most six ticks."""
    steps = (0.05, 0.1, 0.2, 0.5) if minimum > 0 else (0.25, 0.5)
    step = next(step for step in steps if (1 - minimum) / step < 5.01)
    ticks = np.arange(1, minimum - 1e-6, -step)[::-1].round(2) + 0
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    margin = 0.025 * (1 - minimum)
    ax.set_xlim(minimum - margin, 1 + margin)


def compute_axis_minimum(values: Any, at_most: float) -> float:
    """Return the minimum of ``values`` and ``at_most``, rounded down to a multiple of 0.1."""
    minimum = np.fmin.reduce(np.ravel(values).astype(float), initial=at_most)
    return float(np.floor(10 * minimum) / 10)


def compute_jitter(point_count: int, amplitude: float) -> np.ndarray:
    """Return deterministic offsets within ±``amplitude``. The first is 0."""
    return amplitude * np.sin(2.4 * np.arange(point_count))


def draw_run_points(
    ax: Axes, values: np.ndarray, rows: ArrayLike, passed: np.ndarray, scale: float = 1
) -> None:
    """Draw runs × columns of ``values`` in ``rows``, with the marker given by ``passed``."""
    y = np.asarray(rows) + compute_jitter(len(values), 0.22)[:, None]
    for mask, marker in ((passed, _PASS_MARKER), (~passed, _FAIL_MARKER)):
        style: Kwargs = marker | {"ms": scale * marker["ms"], "rasterized": values.size > 1000}
        ax.plot(values[mask], y[mask], **style)


def draw_boxes(
    ax: Axes, samples: Sequence[np.ndarray], rows: ArrayLike, height: float, *, muted: bool = False
) -> None:
    """Draw a horizontal box plot of each of ``samples``, with whiskers at 5% and 95%.

    ``Axes.boxplot`` creates seven artists per box, which takes seconds for 100 rows.
    """
    samples = [values[np.isfinite(values)] for values in samples]
    y = np.asarray(rows)[[len(values) > 0 for values in samples]]
    quantiles = [np.quantile(values, _BOX_QUANTILES) for values in samples if len(values)]
    low, lower, median, upper, high = np.reshape(quantiles, (-1, len(_BOX_QUANTILES))).T
    top, bottom = y - height / 2, y + height / 2
    corners = np.transpose([[lower, upper, upper, lower], [top, top, bottom, bottom]])
    ax.hlines(y, low, high, GREY, linewidth=0.6, zorder=1.5, label="whiskers")
    style: Kwargs = {"edgecolors": GREY, "linewidths": 0.4, "zorder": 2}
    fill, median_colour = (LIGHT_GREY, "#999999") if muted else (LIGHT_BLUE, BLACK)
    ax.add_collection(PolyCollection(list(corners), facecolors=fill, label="boxes", **style))
    ax.vlines(median, top, bottom, median_colour, linewidth=1, zorder=3, label="medians")


def offset_rows(ax: Axes, points: float) -> Transform:
    """Return the transform of x in axes coordinates and y in rows, shifted right by ``points``."""
    return offset_copy(ax.get_yaxis_transform(), ax.get_figure(root=True), points, units="points")


def add_row_note(ax: Axes, row: float, text: str, colour: str = GREY, **style: Any) -> None:
    """Write ``text`` to the right of the axes, at the y coordinate ``row``."""
    style = {"va": "center", "fontsize": SMALL, "color": colour, **LITERAL_TEXT, **style}
    ax.text(1, row, text, **{"transform": offset_rows(ax, 5), **style})


def add_row_notes(ax: Axes, header: str, notes: Sequence[tuple[str, str]]) -> None:
    """Write a column with the text and colour of each row's note, unless all texts are empty."""
    if header and any(text for text, _ in notes):
        add_row_note(ax, -0.6, header, va="bottom", fontstyle="italic")
    for row, (text, colour) in enumerate(notes):
        if text:
            add_row_note(ax, row, text, colour)


def add_cell_text(ax: Axes, x: float, y: float, text: str, background: Any) -> None:
    """Write ``text`` centred on a heatmap cell or a node, in contrast with ``background``."""
    colour = "white" if np.dot(to_rgb(background), (0.3, 0.59, 0.11)) < 0.52 else BLACK
    style: Kwargs = {"ha": "center", "va": "center_baseline", "fontsize": SMALL, **LITERAL_TEXT}
    ax.text(x, y, text, color=colour, in_layout=False, **style)


def create_run_handles(passed: str, failed: str) -> list[Line2D]:
    """Return the legend handles of ``draw_run_points``, with these labels."""
    return [create_handle(passed, **_PASS_MARKER), create_handle(failed, **_FAIL_MARKER)]


def create_handle(label: str, **style: Any) -> Line2D:
    """Return a legend handle, by default a black dot. ``style`` has ``Line2D`` properties."""
    defaults: Kwargs = {"ls": "", "marker": "o", "color": BLACK, "ms": 3.5}
    return Line2D([], [], label=label, **defaults | style)
