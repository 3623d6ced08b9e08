"""The cells of a table as text: for readers, and for spreadsheets."""

import csv
import io
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

type Record = dict[str, Any]
"""One row of a table as Python values, with ``None`` for a missing value."""


def format_value(value: object) -> str:
    """Return the text of a cell. It is never rounded to a perfect score or to zero."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if 0 < abs(value) < 0.01:
        return f"{value:.2g}"
    return f"{0.99 if 0.99 < value < 1 else value:.2f}".replace("inf", "∞")


def format_ratio(count: int, total: int) -> str:
    return f"{count}/{total}" if total else ""


class Column(NamedTuple):
    heading: str
    keys: str
    """The fields that ``format_cell`` receives, separated by spaces."""
    format_cell: Callable[..., str] = format_value

    def format_record(self, record: Record) -> str:
        """Return the text of the cell, which is empty if its first field is missing or empty."""
        values = [record.get(key) for key in self.keys.split()]
        return "" if values[0] in (None, "") else self.format_cell(*values)


def format_ratio_of_tested_runs(count: int, n_runs: int, n_absent: int) -> str:
    untested = f" ({n_absent:,} not testable)" if n_absent else ""
    return format_ratio(count, n_runs) + untested


_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_field(value: object) -> object:
    """Join a list or a dict with semicolons, and prefix a quote to a spreadsheet formula.

    ``"-1"`` is only a number, and is not quoted.
    """
    if isinstance(value, dict):
        value = [f"{key}: {item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        value = "; ".join(map(str, value))
    if not isinstance(value, str) or not value.startswith(_FORMULA_PREFIXES):
        return value
    is_signed_integer = value[0] in "+-" and value[1:].isdecimal()
    return value if is_signed_integer else f"'{value}"


def format_csv_line(values: Iterable[object]) -> str:
    """Return one row without a line terminator. ``None`` is an empty field."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(map(format_field, values))
    return buffer.getvalue().removesuffix("\r\n")
