"""The text that the command prints."""

from pathlib import Path

import pandas as pd

from .._core.messages import format_count
from .._search.opening import open_grid_searches
from .._summary.findings import format_findings, list_analysis_findings
from .._summary.result import ResultSummary
from .._text.names import abbreviate_names
from .outputs import list_leftover_files

_MAX_ROWS = 25
_SUMMARY_COLUMNS = ["n_runs", "ari_min", "ari_median", "ari_max", "control_ari_median", "worst_run"]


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
    rows = table.head(_MAX_ROWS)
    columns = {
        "cells": rows["size"],
        "recovered": rows["n_recovered"].astype(str) + "/" + rows["n_runs"].astype(str),
        "seed control": _format_percentages(rows["control_recovery_rate"]),
        "reproducible": rows["reproducible"].map({True: "yes", False: "no"}),
        "failure mode": _append_details(rows["failure_mode"].fillna("-"), rows["partner"]),
        "evidence": rows["evidence"].replace("", "-"),
        "action": _append_details(rows["action"], rows["artefact"]),
    }
    lines = [pd.DataFrame(columns).reset_index().to_string(index=False, max_colwidth=24)]
    if omitted_count := len(table) - len(rows):
        lines.append(f"per_cluster.csv has {format_count(omitted_count, 'more row')}.")
    return lines


def _format_percentages(shares: pd.Series) -> pd.Series:
    return shares.map(lambda share: "-" if pd.isna(share) else f"{share:.0%}")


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
    if leftover_files := list_leftover_files(output_directory, written_files):
        lines.append(f"Already there, and not from this run: {', '.join(leftover_files)}")
    return lines
