"""Detect clipped, overlapping and undersized text in a rendered figure."""

from itertools import combinations
from unittest.mock import patch

import numpy as np
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

MIN_FONT_SIZE = 6
PAGE_INCHES = 180 / 25.4


def render_texts(axes):
    """Lay out the figure of ``axes``, and return it with the ``Text`` objects that it draws."""
    figure, texts, draw = np.ravel(axes)[0].get_figure(root=True), {}, Text.draw

    def record_text(text, renderer):
        if text.get_visible() and text.get_text().strip():
            texts[text] = None
        draw(text, renderer)

    with patch.object(Text, "draw", record_text):
        figure.draw_without_rendering()
    return figure, list(texts)


def words(axes):
    """Return all text in the figure of ``axes`` as one line."""
    return " ".join(" ".join(text.get_text().split()) for text in render_texts(axes)[1])


def _compute_outline(text):
    """Return the rotated rectangle of ``text``, without the font's vertical padding."""
    box, angle = Text.get_window_extent(text), text.get_rotation()
    size = box.size
    if angle:
        text.set_rotation(0)
        size = Text.get_window_extent(text).size
        text.set_rotation(angle)
    padding = text.get_fontsize() * text.figure.dpi / 72 * np.array([0, 0.15])
    transform = Affine2D().translate(-0.5, -0.5).scale(*(size - padding)).rotate_deg(angle)
    return Path.unit_rectangle().transformed(transform.translate(*(box.min + box.max) / 2))


def find_text_faults(axes):
    """List text that is clipped, overlaps, or is too small once the figure fits the page width."""
    figure, texts = render_texts(axes)
    outlines = [_compute_outline(text) for text in texts]
    boxes = [outline.get_extents() for outline in outlines]
    scale, faults = min(1, PAGE_INCHES / figure.get_figwidth()), []
    for text, box in zip(texts, boxes, strict=True):
        frames = filter(None, [figure.bbox, text.get_clip_box() if text.get_clip_on() else None])
        if any(frame.padded(0.5).count_contains(box.corners()) < 4 for frame in frames):
            faults.append(f"clipped: {text.get_text()!r}")
        if text.get_fontsize() * scale < MIN_FONT_SIZE - 1e-6:
            faults.append(f"too small: {text.get_text()!r}")
    extents = np.array([box.extents for box in boxes]).reshape(-1, 4).tolist()
    for (i, first), (j, second) in combinations(enumerate(extents), 2):
        overlaps_in_x = first[0] < second[2] and second[0] < first[2]
        if (
            overlaps_in_x
            and boxes[i].overlaps(boxes[j])
            and outlines[i].intersects_path(outlines[j])
        ):
            faults.append(f"overlap: {texts[i].get_text()!r} and {texts[j].get_text()!r}")
    return faults


def assert_legible(axes):
    """Assert that the figure of a plot called with ``show=False`` has no text fault."""
    faults = find_text_faults(axes)
    assert not faults, "\n".join(faults[:20])
