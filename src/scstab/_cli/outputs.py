"""The files that the command writes, and the text that it prints."""

import hashlib
import json
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import pandas as pd

from .. import get
from .._core.files import stage_files
from .._core.messages import format_count
from .._report.page import render_page
from .._search.opening import open_grid_searches
from .._summary.findings import format_findings, list_analysis_findings
from .._summary.result import ResultSummary
from .._text.names import abbreviate_names
from .._text.tables import format_field
from ..pl._clusters import draw_overview
from ..pl._layout import save_plot
from .h5ad import write_adata

MANIFEST_NAME = ".scstab-manifest.json"
"""Maps each file that the command wrote to its SHA-256 digest."""
GRID_SEARCH_KEY = "grid_search"

_DEFAULT_FILES = (
    *("report.html", "overview.png", "per_cluster.csv", "summary.csv", "runs.csv"),
    *("clusters.csv", "cells.csv", "boundaries.csv"),
)
_FLAG_BY_OPTIONAL_FILE = {
    "markers.csv": "markers",
    "differential_expression.csv": "differential_expression",
    "composition.csv": "condition",
    "grid_search.csv": "grid_search",
    "scored.h5ad": "write_h5ad",
}
_MAX_PRINTED_ROWS = 25
_SUMMARY_COLUMNS = ["n_runs", "ari_min", "ari_median", "ari_max", "control_ari_median", "worst_run"]


def list_output_files(options: Namespace) -> list[str]:
    """Return the name of every file that ``options`` asks for."""
    optional = [name for name, flag in _FLAG_BY_OPTIONAL_FILE.items() if getattr(options, flag)]
    return [*_DEFAULT_FILES, *optional]


def check_replaceable(output_directory: Path, file_names: Iterable[str]) -> None:
    """Raise if an output would replace a file that is not the command's, or was edited."""
    manifest = _read_manifest(output_directory)
    for name in file_names:
        path = output_directory / name
        if path.exists() and not (path.is_file() and manifest.get(name) == _hash_file(path)):
            raise ValueError(
                f"{path} was not written by scstab, or has been edited since. Move it, or choose "
                "another --out."
            )


def write_outputs(summary: ResultSummary, options: Namespace) -> list[str]:
    """Write all files or none, and return their names."""
    try:
        with stage_files(options.out) as directory:
            page = render_page(summary.adata, summary, options.annotation, options.basis)
            (directory / "report.html").write_text(page, encoding="utf-8")
            overview = partial(draw_overview, summary, options.basis)
            save_plot(overview, directory / "overview.png", dpi=300)
            for name, table in _build_tables(summary, options).items():
                _escape_formulas(table.reset_index()).to_csv(directory / name, index=False)
            if options.write_h5ad:
                write_adata(summary.adata, directory / "scored.h5ad")

            digests = {path.name: _hash_file(path) for path in directory.iterdir()}
            manifest = json.dumps(_read_manifest(options.out) | digests, indent=2)
            (directory / MANIFEST_NAME).write_text(manifest, encoding="utf-8")
            check_replaceable(options.out, digests)  # again, since the runs may take minutes
    except OSError as error:
        raise ValueError(
            f"Cannot write to {options.out}: {error.strerror or error}. Free disk space, or choose "
            "another --out."
        ) from error
    requested = [name for name in list_output_files(options) if name in digests]
    return [*requested, *sorted(digests.keys() - requested)]


def _build_tables(summary: ResultSummary, options: Namespace) -> dict[str, pd.DataFrame]:
    result = summary.result
    cells = get.cells(summary.adata, result.key, annotation=result.annotation).rename_axis("cell")
    if summary.boundaries.merging is not None:
        cells["merged"] = summary.boundaries.merging.to_categorical()
    tables = {
        "per_cluster.csv": summary.cluster_table,
        "summary.csv": summary.run_summary,
        "runs.csv": result.runs,
        "clusters.csv": summary.recovery.by_perturbation,
        "cells.csv": cells,
    }
    for analysis in summary.analyses:
        if not analysis.staleness:
            tables[f"{analysis.name}.csv"] = analysis.build_table()
    if summary.boundaries.unavailable:
        del tables["boundaries.csv"]
    if options.grid_search:
        tables["grid_search.csv"] = get.grid_search(summary.adata, GRID_SEARCH_KEY)
    return tables


def _escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Prefix a quote to text that a spreadsheet would run as a formula. Integers are exempt."""
    text_columns = table.select_dtypes(exclude=["number", "bool"])
    return table.assign(**text_columns.map(format_field, na_action="ignore"))


def _read_manifest(output_directory: Path) -> dict[str, str]:
    try:
        return json.loads((output_directory / MANIFEST_NAME).read_text(encoding="utf-8"))
    except FileNotFoundError, NotADirectoryError, json.JSONDecodeError:
        return {}


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def print_summary(summary: ResultSummary, output_directory: Path, written_files: list[str]) -> None:
    answer, *details = format_findings(summary)
    short_names = abbreviate_names(summary.recovery.clusters)
    # The analyses that were requested are printed even if the findings have no room for them.
    omitted = [
        item
        for item in list_analysis_findings(summary, short_names.__getitem__)
        if item not in details
    ]
    run_summary = summary.run_summary[_SUMMARY_COLUMNS]
    paragraphs = [
        [answer],
        _format_cluster_table(summary.cluster_table),
        [*omitted, *details],
        [run_summary.to_string(float_format="{:.3f}".format, na_rep="-")],
        *([search.answer] for search in open_grid_searches(summary.adata)),
        _format_file_notes(summary, output_directory, written_files),
    ]
    print(*("\n".join(lines) for lines in paragraphs), sep="\n\n")


def _format_cluster_table(table: pd.DataFrame) -> list[str]:
    """Format the worst rows, in few enough columns for a terminal."""
    rows = table.head(_MAX_PRINTED_ROWS)
    control_rates = rows["control_recovery_rate"].map("{:.0%}".format, na_action="ignore")
    columns = {
        "cells": rows["size"],
        "recovered": rows["n_recovered"].astype(str) + "/" + rows["n_runs"].astype(str),
        "seed control": control_rates.astype(object).fillna("-"),
        "reproducible": rows["reproducible"].map({True: "yes", False: "no"}),
        "failure mode": _append_details(rows["failure_mode"].fillna("-"), rows["partner"]),
        "evidence": rows["evidence"].replace("", "-"),
        "action": _append_details(rows["action"], rows["artefact"]),
    }
    lines = [pd.DataFrame(columns).reset_index().to_string(index=False, max_colwidth=24)]
    if omitted_count := len(table) - len(rows):
        lines.append(f"per_cluster.csv has {format_count(omitted_count, 'more row')}.")
    return lines


def _append_details(values: pd.Series, details: pd.Series) -> list[str]:
    pairs = zip(values, details, strict=True)
    return [f"{value} ({detail})" if detail else value for value, detail in pairs]


def _format_file_notes(
    summary: ResultSummary, output_directory: Path, written_files: list[str]
) -> list[str]:
    lines = []
    if reason := summary.boundaries.unavailable:
        missing = (
            "boundaries" if summary.boundaries.merging else "boundaries and no merged grouping"
        )
        lines.append(f"No {missing}: {reason}")
    lines.append(f"Wrote {', '.join(written_files)} to {output_directory}")
    earlier_files = sorted(_read_manifest(output_directory).keys() - written_files)
    if leftover_files := [name for name in earlier_files if (output_directory / name).exists()]:
        lines.append(f"Already there, and not from this run: {', '.join(leftover_files)}")
    return lines
