"""CSV text in which a user's label cannot become a spreadsheet formula."""

import csv
import io
from collections.abc import Iterable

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
