"""Measure, wrap, truncate and format the text that plots draw. Lengths are in inches."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from .._core.messages import format_count
from .._core.staleness import Staleness
from .._core.states import Reproduction
from .._results.recovery import Recovery
from .._results.result import Result
from .._text.names import abbreviate_names, truncate_text
from ._style import NORMAL

SCORE_LABELS = {"rand": "cell stability (Rand)", "ecs": "element-centric similarity"}
RUN_SCORE_LABELS = SCORE_LABELS | {"rand": "Rand index", "ari": "adjusted Rand index"}


@contextmanager
def ignore_missing_glyphs() -> Iterator[None]:
    """Suppress the warning while text is measured, since rendering repeats it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@cache
def _create_character_measurer(font: FontProperties) -> Callable[[str], float]:
    """Return a cached function from a character to its advance width in ``font``, in points."""

    @cache
    def measure_character(character: str) -> float:
        with ignore_missing_glyphs():
            padded_width, padding = (
                text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
                for text in (f"|{character}|", "||")
            )
        return padded_width - padding

    return measure_character


def measure_width(text: str, size: float = NORMAL) -> float:
    """Return the width of the longest line of ``text``, plus 5% for hinting."""
    measure_character = _create_character_measurer(FontProperties(size=size))
    return 1.05 * max(sum(map(measure_character, line)) for line in text.split("\n")) / 72


def measure_height(text: str, size: float = NORMAL) -> float:
    return (text.count("\n") + 1) * 1.22 * size / 72


def wrap_text(text: str, width: float, size: float = NORMAL) -> str:
    """Replace spaces by newlines so that no line of several words exceeds ``width``."""
    lines = []
    for paragraph in text.split("\n"):
        first_word, *words = paragraph.split(" ")
        lines.append(first_word)
        for word in words:
            if measure_width(f"{lines[-1]} {word}", size) <= width:
                lines[-1] += f" {word}"
            else:
                lines.append(word)
    return "\n".join(lines)


def truncate_to_width(name: str, max_width: float, size: float = NORMAL) -> str:
    """Truncate ``name`` to ``max_width``, but to no fewer than six characters."""
    text = truncate_text(name, 60)
    while len(text) > 6 and (width := measure_width(text, size)) > max_width:
        text = truncate_text(name, max(6, int(len(text) * max_width / width)))
    return text


def truncate_names(names: Iterable[str], max_width: float) -> dict[str, str]:
    """Map each name to a unique text of at most ``max_width``.

    Names that would collide keep the part in which they differ, or else get their position in
    ``names`` as a suffix, which therefore does not depend on ``max_width``.
    """
    texts = {name: truncate_to_width(name, max_width) for name in names}
    for name, text in abbreviate_names(_list_colliding(texts)).items():
        texts[name] = truncate_to_width(text, max_width)
    positions = {name: number for number, name in enumerate(texts, start=1)}
    for name in _list_colliding(texts):
        texts[name] = f"{truncate_to_width(name, max_width - 0.25)} #{positions[name]}"
    return texts


def _list_colliding(texts: dict[str, str]) -> list[str]:
    counts = Counter(texts.values())
    return [name for name, text in texts.items() if counts[text] > 1]


def format_compact(value: float) -> str:
    """Format ``value`` with two decimals, without a leading zero, and 1 as ``1``."""
    text = f"{abs(value):.2f}"
    sign = "−" if value < 0 and text != "0.00" else ""
    return sign + ("1" if text == "1.00" else text.removeprefix("0"))


def format_reference(result: Result) -> str:
    """Return the name of the reference, followed by that of the annotation if there is one."""
    name = truncate_text(result.reference_name, 24)
    return f"{name} by {truncate_text(result.annotation, 24)}" if result.annotation else name


def format_headline(recovery: Recovery) -> str:
    """Return the title that says how many clusters are not reproducible."""
    result, failing_count = recovery.result, (~recovery.pooled["reproducible"]).sum()
    subject = f"{format_count(len(recovery.clusters), result.noun)} of {format_reference(result)}"
    if failing_count:
        opening = f"{failing_count:,} of {subject} {'is' if failing_count == 1 else 'are'} not"
    else:
        opening = f"The {subject} is" if len(recovery.clusters) == 1 else f"All {subject} are"
    return f"{opening} reproducible {result.scope}".strip()


def append_scope(title: str, scope: str) -> str:
    """Add what the runs held fixed to the ``title`` of a figure that has no headline."""
    return f"{title} ({scope})" if scope else title


def list_caveats(result: Result, staleness: Staleness | None = None) -> list[str]:
    """Return the warnings for the top of a figure. ``staleness`` replaces that of ``result``."""
    staleness = staleness or result.staleness
    caveats = [staleness.short_message] if staleness else []
    if result.reference.is_standard:
        caveats.append("standard pipeline: not the pipeline that made these labels")
    elif result.get_reproduction() == Reproduction.NO:
        caveats.append("not reproduced: the unperturbed recipe does not reproduce these labels")
    return caveats
