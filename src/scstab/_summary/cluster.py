"""The sentences on one cluster, which its figure and its section of the report share."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from .._core.messages import format_count
from .._core.states import Separation
from .._text.names import (
    NameFormatter,
    format_change,
    format_group,
    format_list,
    format_outcome,
    format_recovery,
    format_run,
    format_score,
    format_share,
    truncate_text,
)
from .findings import MERGE_EXPLANATION, count_recovered_controls, is_merged_without_partner
from .result import ResultSummary

type ClusterRow = Mapping[str, Any]
"""A row of ``ResultSummary.cluster_table``."""

_BOUNDARY_SENTENCES = {
    Separation.NOT_SEPARATED: "Not separated from {}.",
    Separation.SEPARATED: "Separated from {} by a density minimum.",
    Separation.TOO_FEW_CELLS: "Too few cells to test the boundary with {}.",
}


def format_failure(row: ClusterRow, format_name: NameFormatter) -> str:
    """Return "merges with 8 in 7 of 9 failed runs" for a row that has a ``failure_mode``."""
    outcome = format_outcome(row["failure_mode"], row["partner"] and format_name(row["partner"]))
    failed_runs = format_count(row["n_runs"] - row["n_recovered"], "failed run")
    return f"{outcome} in {row['n_like_this']} of {failed_runs}"


def describe_recovery(
    summary: ResultSummary, name: str, row: ClusterRow, format_name: NameFormatter
) -> Iterator[str]:
    """Describe how often the cluster ``name`` is recovered, and how it fails."""
    if not row["n_runs"]:
        yield "No run includes any of its cells."
        return
    control = ""
    if row["n_controls"]:
        control_runs = format_count(row["n_controls"], "run")
        control = f", and in {count_recovered_controls(row)} of {control_runs} of the seed control"
    yield f"It is {format_recovery(row['n_recovered'], row['n_runs'])}{control}."
    if pd.notna(row["failure_mode"]):
        change = format_change(summary.result, row["worst_perturbation"])
        worst = format_recovery(row["worst_n_recovered"], row["worst_n_runs"], change)
        yield f"It {format_failure(row, format_name)}. At worst, it is {worst}."
    if row["jaccard_min"] < 1:
        run = truncate_text(format_run(summary.result, row["worst_run"]), 60)
        yield f"Its lowest Jaccard index is {format_score(row['jaccard_min'])}, with {run}."
    for cluster, groupby, group, share in summary.recovery.group_dependences:
        if cluster == name:
            yield (
                f"It is lost without {truncate_text(f'{groupby} {group}')}, which has "
                f"{format_share(share)} of its cells."
            )
    if row["note"]:
        yield f"Note: {row['note']}."


def describe_boundaries(
    summary: ResultSummary, name: str, row: ClusterRow, format_name: NameFormatter
) -> Iterator[str]:
    """Describe the boundaries of the cluster ``name``, and its suggested merge."""
    pairs = summary.boundaries.table
    pairs = pairs[(pairs["cluster"] == name) | (pairs["other"] == name)]
    pairs = pairs.sort_values("connectivity", ascending=False, kind="stable")
    adjacent = pairs["other"].where(pairs["cluster"] == name, pairs["cluster"])
    if summary.boundaries.unavailable:
        yield "Its boundaries could not be measured."
    elif pairs.empty:
        yield f"No other {summary.noun} is adjacent."
    for verdict, sentence in _BOUNDARY_SENTENCES.items():
        if names := list(map(format_name, adjacent[pairs["verdict"] == verdict])):
            yield sentence.format(format_list(names, summary.noun, max_count=5))
    if summary.merging is not None and row["group"]:
        group = summary.merging.groups.loc[row["group"]]
        if len(group["clusters"]) > 1:
            recovery = format_recovery(group["n_recovered"], group["n_runs"])
            yield f"Suggested merge: {format_group(group['clusters'], format_name)}, {recovery}."
            if is_merged_without_partner(summary, name):
                yield MERGE_EXPLANATION
