"""Attach ``attrs`` and the stale flag to the tables that users receive."""

from collections.abc import Mapping

import pandas as pd

from .._core.staleness import Staleness
from .._results.result import Result

type Attrs = Mapping[str, object]


def add_stale_flag(
    table: pd.DataFrame, staleness: Staleness, attrs: Attrs, *, in_header: bool = False
) -> pd.DataFrame:
    """Flag a stale table in a column or, if its columns are data as in a matrix, ``in_header``."""
    if staleness and in_header:
        table = table.rename_axis(columns=staleness.short_message)
    elif staleness:
        table = table.assign(stale=staleness.short_message)
    table.attrs = {**attrs, "stale": staleness.short_message}
    return table


def describe_result(result: Result) -> dict[str, object]:
    return {"reference": result.reference_name, "reproduced": str(result.get_reproduction())}


def attach_metadata(
    table: pd.DataFrame, result: Result, attrs: Attrs | None = None, *, in_header: bool = False
) -> pd.DataFrame:
    attrs = {**describe_result(result), **(attrs or {})}
    return add_stale_flag(table, result.staleness, attrs, in_header=in_header)
