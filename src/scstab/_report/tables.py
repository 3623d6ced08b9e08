"""Tables as the page shows them, each with the CSV file of its unrounded values."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from .._core.names import slugify
from .._text.columns import Column, Record, format_value
from .._text.csv import format_csv_rows

MAX_ROWS = 1_000
_HEADINGS = {"use_rep": "Representation", "n_neighbors": "Neighbours", "present": "Current setting"}
_HEADING_WORDS = {"n": "number of", "ari": "ARI", "ami": "AMI", "ecs": "ECS", "rand": "Rand"}
_HEADING_WORDS |= {"jaccard": "Jaccard", "pcs": "PCs"}


class Table(NamedTuple):
    name: str
    """The stem of the CSV file's name."""
    headings: list[str]
    is_numeric: list[bool]
    rows: list[tuple[str, ...]]
    omitted_row_count: int
    csv_url: str


def list_records(table: pd.DataFrame) -> list[Record]:
    """Return the rows of ``table``, including a named index."""
    table = table.reset_index(drop=table.index.names == [None])
    return table.astype(object).where(table.notna(), None).to_dict("records")


def group_records(records: Sequence[Record], *keys: str) -> dict[str, list[Record]]:
    """Return the records under the value of each of ``keys``."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        for key in keys:
            groups.setdefault(record[key], []).append(record)
    return groups


def build_table(
    name: str, records: Sequence[Record], columns: Sequence[Column], max_rows: int = MAX_ROWS
) -> Table | None:
    """Return the first ``max_rows`` records without their empty columns, or ``None`` if empty."""
    if not records:
        return None
    shown = records[:max_rows]
    cells = {column: [column.format_record(record) for record in shown] for column in columns}
    columns = [column for column in columns if any(cells[column])]
    csv_text = format_csv_rows([shown[0].keys(), *(record.values() for record in shown)])
    return Table(
        slugify(name),
        [column.heading for column in columns],
        [_is_numeric(column, shown) for column in columns],
        list(zip(*(cells[column] for column in columns), strict=True)),
        len(records) - len(shown),
        # Excel reads UTF-8 only after a byte order mark.
        encode_data_url("text/csv", csv_text.encode("utf-8-sig")),
    )


def build_full_table(name: str, table: pd.DataFrame) -> Table | None:
    """Return every column of ``table``, whose column names must not contain spaces."""
    records = list_records(table)
    columns = [
        Column(_format_heading(key), key, "{:.4g}".format if key == "resolution" else format_value)
        for key in (records[0] if records else ())
    ]
    return build_table(name, records, columns)


def encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _is_numeric(column: Column, records: Sequence[Record]) -> bool:
    key = column.keys.split()[0]
    return any(type(record.get(key)) in (int, float) for record in records)


def _format_heading(key: str) -> str:
    if key in _HEADINGS:
        return _HEADINGS[key]
    heading = " ".join(_HEADING_WORDS.get(word, word) for word in key.split("_"))
    return heading[0].upper() + heading[1:]
