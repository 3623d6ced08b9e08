"""Write the report, read its tables, and find a browser for it."""

import io
import json
import os
import shutil

import pandas as pd
import pytest
from bs4 import BeautifulSoup

import scstab

HOSTILE_LABELS = [
    '</script><img src=x onerror="document.title=1">',
    "=1+1",
    "{a|b} {c} $x$ &amp; ü",
    '@SUM(1,"2")<!--<script>',
]
CHART = "echarts.getInstanceByDom(document.getElementById('chart'))"
LOCATE_LABELS = f"""{CHART}.getOption().series.at(-1).data.map(({{cluster, value}}) => {{
  const box = document.getElementById("chart").getBoundingClientRect();
  const [x, y] = {CHART}.convertToPixel("grid", value);
  const {{clusters}} = JSON.parse(document.getElementById("embedding-data").textContent);
  return [clusters[cluster].name, box.x + x, box.y + y];
}})"""
"""A script that returns each name on the embedding with its position in the viewport."""


def find_browser(variable, names):
    """Return the executable that ``variable`` requires, or else one of ``names``, or else skip."""
    if required_name := os.environ.get(variable):
        executable = shutil.which(required_name)
        assert executable, f"{variable}={required_name!r} is not an executable."
    elif not (executable := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"needs {names[0]} on PATH, or its path in {variable}")
    return executable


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
