"""Warnings, the logger, and formatting for messages."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger("scstab")

_PACKAGE_DIRECTORY = f"{Path(__file__).parent.parent}{os.sep}"


def emit_warning(message: str) -> None:
    """Emit a ``UserWarning`` that points at the caller's line outside the package."""
    warnings.warn(message, UserWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


@contextmanager
def ignore_duplicate_names() -> Iterator[None]:
    """Suppress AnnData's warning about duplicate names, since scstab indexes by position."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".* names are not unique")
        yield


def quote_names(names: Iterable[object], max_count: int = 12) -> str:
    """Format at most ``max_count`` of ``names`` for an error message."""
    quoted = [repr(str(name)) for name in names]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix or "none"


def join_words(words: Iterable[str]) -> str:
    """Return ``a, b and c``."""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def format_count(number: int, noun: str) -> str:
    """Return ``1 run`` or ``2,000 runs``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_letters(index: int) -> str:
    """Return ``a`` to ``z`` for 0 to 25, then ``aa``, ``ab`` and so on."""
    quotient, remainder = divmod(index, 26)
    return (format_letters(quotient - 1) if quotient else "") + chr(ord("a") + remainder)
