"""CSV text in which a user's label cannot become a spreadsheet formula."""

import csv
import io
from collections.abc import Iterable

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_formula(value: object) -> object:
    """Prefix a quote to a string that a spreadsheet would evaluate. ``"-1"`` is only a number."""
    if not isinstance(value, str) or not value.startswith(_FORMULA_PREFIXES):
        return value
    is_signed_integer = value[0] in "+-" and value[1:].isdecimal()
    return value if is_signed_integer else f"'{value}"


def format_csv_rows(rows: Iterable[Iterable[object]]) -> str:
    """Return ``rows``, of which the first is the header, as CSV. ``None`` is an empty field."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(escape_formula, row) for row in rows)
    return buffer.getvalue()
