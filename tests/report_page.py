"""Write the report, and read its tables, for the tests that need no browser."""

import io
import json

import pandas as pd
from bs4 import BeautifulSoup

import scstab

HOSTILE_LABELS = [
    '</script><img src=x onerror="document.title=1">',
    "=1+1",
    "{a|b} {c} $x$ &amp; ü",
    '@SUM(1,"2")<!--<script>',
]


def write_page(adata, directory, **options):
    path = directory / "report.html"
    scstab.report(adata, path, **options)
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def read_rows(table):
    """Return each row of a ``.table`` element as a mapping from heading to text."""
    headings = [heading.text for heading in table.find_all("th")]
    return [
        dict(zip(headings, (cell.text for cell in row.find_all("td")), strict=True))
        for row in table.tbody.find_all("tr")
    ]


def read_csv(table, **options):
    """Return the table that "Save as CSV" writes."""
    text = "\n".join(row["data-csv"] for row in table.find_all("tr"))
    return pd.read_csv(io.StringIO(text), **options)


def read_embedding_data(page):
    return json.loads(page.find(id="embedding-data").string)


def rename_clusters(adata, names):
    """Give the first clusters of ``leiden`` the ``names``."""
    labels = adata.obs["leiden"].cat
    adata.obs["leiden"] = labels.rename_categories(
        dict(zip(labels.categories, names, strict=False))
    )
    return adata
