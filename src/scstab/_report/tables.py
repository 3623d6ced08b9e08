"""The page's tables with their unrounded values, and links to clusters in cells and sentences."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from markupsafe import Markup, escape

from .._text.names import abbreviate_names, truncate_text
from .._text.tables import Column, Record, format_csv_line, format_value

MAX_ROWS = 1_000
_HEADINGS = {"use_rep": "Representation", "n_neighbors": "Neighbours", "present": "Current setting"}
_HEADING_WORDS = {"n": "number of", "ari": "ARI", "ami": "AMI", "ecs": "ECS", "rand": "Rand"}
_HEADING_WORDS |= {"jaccard": "Jaccard", "pcs": "PCs"}
# Unicode reserves these noncharacters for internal use. They survive HTML escaping.
_START, _SEPARATOR, _END = "\ufdd0", "\ufdd1", "\ufdd2"
_MENTION = re.compile(f"{_START}([0-9]+){_SEPARATOR}(.*?){_END}")


class Table(NamedTuple):
    name: str
    """The end of the CSV file's stem."""
    headings: list[str]
    classes: list[str | None]
    """The CSS class of each column."""
    rows: list[tuple[str, ...]]
    omitted_row_count: int
    csv_lines: list[str]
    """The header, then one line for each row, which the page saves in the order on screen."""


def list_records(table: pd.DataFrame) -> list[Record]:
    """Return the rows of ``table``, including a named index."""
    table = table.reset_index(drop=table.index.names == [None])
    # DataFrame.where and to_dict work column by column, which is slow on small tables.
    cells = table.to_numpy(object)
    keys, rows = list(table), np.where(pd.isna(cells), np.array(None), cells).tolist()
    return [dict(zip(keys, map(_to_python_value, row), strict=True)) for row in rows]


def _to_python_value(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def build_table(
    name: str, records: Sequence[Record], columns: Sequence[Column], max_rows: int = MAX_ROWS
) -> Table | None:
    """Return the first ``max_rows`` records without their empty columns, or ``None`` if empty."""
    if not records:
        return None
    shown = records[:max_rows]
    cells = {column: [column.format_record(record) for record in shown] for column in columns}
    columns = [column for column in columns if any(cells[column])]
    return Table(
        name,
        [column.heading for column in columns],
        [_select_class(column, shown, cells[column]) for column in columns],
        list(zip(*(cells[column] for column in columns), strict=True)),
        len(records) - len(shown),
        [format_csv_line(shown[0]), *(format_csv_line(record.values()) for record in shown)],
    )


def build_full_table(name: str, table: pd.DataFrame) -> Table | None:
    """Return every column of ``table``, whose column names must not contain spaces."""
    records = list_records(table)
    columns = [
        Column(_format_heading(key), key, "{:.4g}".format if key == "resolution" else format_value)
        for key in (records[0] if records else ())
    ]
    return build_table(name, records, columns)


def _select_class(column: Column, records: Sequence[Record], cells: list[str]) -> str | None:
    if any(type(record.get(column.keys.split()[0])) in (int, float) for record in records):
        return "number"
    return "sentence" if any(len(cell.split(" ")) > 3 for cell in cells) else None


def _format_heading(key: str) -> str:
    if key in _HEADINGS:
        return _HEADINGS[key]
    heading = " ".join(_HEADING_WORDS.get(word, word) for word in key.split("_"))
    return heading[0].upper() + heading[1:]


class ClusterLinks:
    """Marks the names of clusters in plain text, for ``render_links``."""

    def __init__(self, names: Sequence[str]) -> None:
        self.short_names = abbreviate_names(names)
        self.indices = {name: index for index, name in enumerate(names)}

    def format_name(self, name: str) -> str:
        """Return the short name of a cluster, marked so that ``render_links`` finds it."""
        if name not in self.indices:
            return truncate_text(name)
        return f"{_START}{self.indices[name]}{_SEPARATOR}{self.short_names[name]}{_END}"


def render_links(text: str, names_by_index: Mapping[int, str]) -> Markup:
    """Escape ``text``, and link each marked name whose index is in ``names_by_index``."""
    if _START not in text:
        return escape(text)

    def render_link(mention: re.Match[str]) -> str:
        index, short_name = mention.groups()
        if int(index) not in names_by_index:
            return short_name
        name = str(escape(names_by_index[int(index)]))
        title = "" if name == short_name else f' title="{name}"'
        return f'<a href="#cluster-{index}"{title}>{short_name}</a>'

    return Markup(_MENTION.sub(render_link, str(escape(text))))
