"""Panels that draw the cells and their labels on an embedding. Lengths are in inches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from scipy.ndimage import maximum_filter, uniform_filter
from scipy.spatial.distance import cdist

from .._core.labels import Labels
from .._core.messages import format_count
from ._data import Colours, PlotCoordinates
from ._labels import measure_width, truncate_names, truncate_text
from ._layout import Colorbar, Plot, get_axes_size
from ._style import BLACK, GREY, LIGHT_GREY, LITERAL_TEXT, SMALL, Kwargs, create_handle, style_axes

_DEFAULT_SIDE, _MAX_LABELS, _MAX_LABEL_AREA_FRACTION = 3.15, 100, 0.12
_DOWNSAMPLING_BINS = 160
BACKGROUND_COLOUR = "#e6e6e6"
_MAX_SHORT_LENGTH = 5
"""A label of more characters never covers a cell."""
_GRID_STEP, _LABEL_HEIGHT, _PAD = 0.025, 0.115, 0.04
_FREE_OCCLUSION = 0.3
"""The fraction of its cluster that a short label may cover at no cost."""
_OCCLUSION_COST = 2.0
"""The displacement that costs as much as covering one whole cluster."""


class ClusterLabels(NamedTuple):
    """The text to draw on each cluster. Clusters that are not in ``texts`` get no label."""

    clusters: pd.Categorical
    texts: Mapping[str, str]
    numbered: bool = False
    """Whether the texts are numbers that replace the names."""

    def create_legend(self, colours: Colours) -> list[Line2D]:
        """Return the handles that map numbers to names, or none if the names are drawn."""
        names = truncate_names(self.texts if self.numbered else [], 1.85)
        return [
            create_handle(
                f"{self.texts[name]}  {text}", color=colours.get(name, "none"), marker="s"
            )
            for name, text in names.items()
        ]


def get_side(ax: Axes | None) -> float:
    """Return the side of the largest square in ``ax``, or the default side, in inches."""
    return _DEFAULT_SIDE if ax is None else float(get_axes_size(ax).min())


class EmbeddingView:
    """A square view of ``side`` inches whose limits fit the cells in ``scored_mask``."""

    def __init__(self, embedding: PlotCoordinates, scored_mask: np.ndarray, side: float) -> None:
        self.embedding, self.side = embedding, side
        finite = np.isfinite(embedding.coordinates).all(axis=1)
        scored = embedding.coordinates[
            scored_mask & finite if (scored_mask & finite).any() else finite
        ]
        low, high = scored.min(axis=0), scored.max(axis=0)
        if len(scored) < finite.sum():
            # Outliers among the unscored cells must not shrink a set of subclusters to a corner.
            first, last = np.quantile(scored, [0.01, 0.99], axis=0)
            low = np.fmax(low, first - (last - first) / 4)
            high = np.fmin(high, last + (last - first) / 4)
        margin = np.where(high > low, 0.05 * (high - low), 1)
        self.low, self.high = low - margin, high + margin
        self.positions = (embedding.coordinates - self.low) / (self.high - self.low)
        self.outside_count = int(((scored < self.low) | (scored > self.high)).any(axis=1).sum())
        self.marker_size = float(np.clip(1400 * side**2 / len(scored), 0.25, 12))

    def select_labels(self, scored: Labels, names: list[str]) -> ClusterLabels:
        """Label clusters with their ``names`` if all fit beside the cells, or else with numbers."""
        clusters = scored.to_categorical()
        if len(names) > _MAX_LABELS:
            return ClusterLabels(clusters, {})
        labels = ClusterLabels(clusters, truncate_names(names, 0.55 * self.side))
        if all(len(name) <= _MAX_SHORT_LENGTH for name in names):
            return labels
        area = sum(_measure_label(text).prod() for text in labels.texts.values())
        area_fits, size = area <= _MAX_LABEL_AREA_FRACTION * self.side**2, np.full(2, self.side)
        if area_fits and len(self._place_labels(labels, size)) == len(names):
            return labels
        numbers = {name: str(number) for number, name in enumerate(names, start=1)}
        return ClusterLabels(clusters, numbers, numbered=True)

    def _place_labels(self, labels: ClusterLabels, size: np.ndarray) -> list[_PlacedLabel]:
        names = enumerate(labels.clusters.categories)
        texts = {code: labels.texts[name] for code, name in names if name in labels.texts}
        return _place_labels_on_grid(self.positions, labels.clusters.codes.astype(int), texts, size)

    def downsample_cells(self, cells: np.ndarray) -> np.ndarray:
        """Return one of the indices ``cells`` per grid bin, which suffices for a single colour."""
        cells = cells[((self.positions[cells] >= 0) & (self.positions[cells] <= 1)).all(axis=1)]
        x, y = (self.positions[cells] * _DOWNSAMPLING_BINS).astype(int).T
        return cells[np.unique(x * (_DOWNSAMPLING_BINS + 1) + y, return_index=True)[1]]

    def draw_cells(self, ax: Axes, cells: np.ndarray, **style: Any) -> None:
        sizes = self.marker_size if self.embedding.sizes is None else self.embedding.sizes[cells]
        style = {"s": sizes, "linewidths": 0, "rasterized": True} | style
        ax.scatter(*self.embedding.coordinates[cells].T, **style)

    def draw_frame(self, ax: Axes, labels: ClusterLabels | None) -> None:
        """Set the limits and the axis labels, and draw the cluster labels."""
        style_axes(ax)
        ax.spines[:].set_color(LIGHT_GREY)
        name = truncate_text(self.embedding.name, 20)
        ax.set_xlabel(f"{name} 1", loc="left", fontsize=SMALL, color=GREY, **LITERAL_TEXT)
        ax.set_ylabel(f"{name} 2", loc="bottom", fontsize=SMALL, color=GREY, **LITERAL_TEXT)
        xlim, ylim = zip(self.low, self.high, strict=True)
        ax.set(xticks=[], yticks=[], xlim=xlim, ylim=ylim)
        if labels and labels.texts:
            for label in self._place_labels(labels, get_axes_size(ax)):
                _draw_label(ax, label)

    def _format_caption(self, unscored_mask: np.ndarray, treatment: str) -> str:
        counts = {
            f"Not scored ({treatment})": int(unscored_mask.sum()),
            "Outside the axis limits": self.outside_count,
        }
        return " ".join(f"{text}: {format_count(n, 'cell')}." for text, n in counts.items() if n)

    def add_cluster_panel(
        self, plot: Plot, title: str, labels: ClusterLabels, colours: Colours
    ) -> None:
        codes = labels.clusters.codes
        palette = to_rgba_array([colours.get(name, GREY) for name in labels.clusters.categories])
        ax = plot.add_square(title, self.side, caption=self._format_caption(codes < 0, "grey"))
        self.draw_cells(ax, codes >= 0, c=palette[codes[codes >= 0]])
        if (codes < 0).any():
            self.draw_cells(ax, codes < 0, color=BACKGROUND_COLOUR, zorder=0)
        self.draw_frame(ax, labels)

    def add_score_panel(
        self,
        plot: Plot,
        title: str,
        scores: np.ndarray,
        colorbar: Colorbar,
        labels: ClusterLabels | None = None,
    ) -> None:
        """Colour the cells by ``scores``, with the lowest drawn last."""
        caption = self._format_caption(np.isnan(scores), "not drawn")
        ax = plot.add_square(title, self.side, caption=caption, colorbar=colorbar)
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(~np.isnan(scores))]
        style = {"cmap": colorbar.colormap, "vmin": colorbar.minimum, "vmax": 1}
        self.draw_cells(ax, order, c=scores[order], **style)
        self.draw_frame(ax, labels)


class _PlacedLabel(NamedTuple):
    """A label and its leader line from ``edge`` to the cell at ``anchor``, in axes coordinates."""

    text: str
    centre: np.ndarray
    edge: np.ndarray
    anchor: np.ndarray


def _measure_label(text: str) -> np.ndarray:
    return np.array([measure_width(text, SMALL) + _PAD, _LABEL_HEIGHT])


def _place_labels_on_grid(
    positions: np.ndarray, codes: np.ndarray, texts: Mapping[int, str], size: np.ndarray
) -> list[_PlacedLabel]:
    """Place ``texts`` (by cluster code) greedily on a grid, smallest cluster first.

    ``positions`` are in the coordinates of an axes of this ``size``. Each label minimises its
    distance from the cluster plus the cost of the cells it covers, weighted by 1 / cluster size.
    Labels do not overlap, and one without a free position is omitted.
    """
    visible = ((positions >= 0) & (positions <= 1)).all(axis=1)
    positions, codes = positions[visible] * size, codes[visible]
    edges = [np.arange(0, length + _GRID_STEP, _GRID_STEP) for length in size]
    centres = np.meshgrid(*(edge[:-1] + _GRID_STEP / 2 for edge in edges), indexing="ij")
    grid = np.stack(centres, axis=-1)
    counts = np.bincount(codes + 1, minlength=max(texts, default=0) + 2)
    weights = np.histogramdd(positions, edges, weights=1 / counts[codes + 1])[0]
    occupied, labels = np.zeros(weights.shape, bool), []
    for code in sorted(
        (code for code in texts if counts[code + 1]), key=lambda code: counts[code + 1]
    ):
        members, radius = positions[codes == code], _measure_label(texts[code]) / 2
        window = np.ceil(2 * radius / _GRID_STEP).astype(int) | 1
        free = ((grid >= radius) & (grid <= size - radius)).all(axis=-1)
        free &= ~maximum_filter(occupied, window)
        if len(texts[code]) > _MAX_SHORT_LENGTH:
            free &= ~maximum_filter(weights > 0, window + 2)
        if not free.any():
            continue
        covered_members, covered_total = (
            uniform_filter(density, window, mode="constant")[free] * window.prod()
            for density in (np.histogramdd(members, edges)[0] / len(members), weights)
        )
        occlusion = covered_total - np.minimum(covered_members, _FREE_OCCLUSION)
        anchor, candidates = _find_medoid(members), grid[free]
        offset = abs(candidates - anchor)
        leader_length = np.linalg.norm((offset - radius).clip(0), axis=-1)
        distance = leader_length + 0.1 * (leader_length > 0) + 0.5 * np.linalg.norm(offset, axis=-1)
        centre = candidates[np.argmin(_OCCLUSION_COST * occlusion + distance)]
        occupied |= (abs(grid - centre) <= radius + np.array([_PAD, 0])).all(axis=-1)
        edge = anchor.clip(centre - radius, centre + radius)
        labels.append(_PlacedLabel(texts[code], centre / size, edge / size, anchor / size))
    return labels


def _find_medoid(positions: np.ndarray) -> np.ndarray:
    """Return a cell in a dense region. The centroid may be empty or inside another cluster."""
    sample = positions[:: max(1, len(positions) // 200)]
    return sample[np.sqrt(cdist(sample, sample)).sum(axis=1).argmin()]


def _draw_label(ax: Axes, label: _PlacedLabel) -> None:
    style: Kwargs = {"color": BLACK, "transform": ax.transAxes, "in_layout": False}
    if (label.edge != label.anchor).any():
        x, y = np.transpose([label.edge, label.anchor])
        ax.plot(x, y, linewidth=0.4, marker="o", markevery=[1], ms=1.3, mew=0, **style)
    box = {"boxstyle": "round,pad=0.13", "fc": "white", "ec": "none", "alpha": 0.88}
    style |= {"fontsize": SMALL, "ha": "center", "va": "center", "bbox": box, **LITERAL_TEXT}
    ax.text(label.centre[0], label.centre[1], label.text, **style)
