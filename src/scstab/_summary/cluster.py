"""The sentences on one cluster, which its figure and its section of the report share."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from .._core.messages import format_count, join_words
from .._text.names import (
    NameFormatter,
    format_change,
    format_list,
    format_outcome,
    format_recovery,
    format_run,
    format_score,
    format_share,
    truncate_text,
)
from .findings import count_recovered_controls
from .result import ResultSummary

type ClusterRow = Mapping[str, Any]
"""A row of ``ResultSummary.cluster_table``."""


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
    if row["borderline"]:
        yield "That is close to the threshold."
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
    """Give the advice on the cluster ``name``, and then the evidence for each of its boundaries."""
    evidence = summary.boundaries.format_evidence(name, format_name)
    yield f"{evidence[0].upper()}{evidence[1:]}."
    sides = summary.boundaries.sides
    sides = sides[sides["cluster"] == name]
    if len(sides) > 1:
        parts = (
            f"{evidence} ({format_list(map(format_name, others), max_count=5)})"
            for evidence, others in sides.groupby("evidence", sort=False)["other"]
        )
        yield f"Its boundaries are {join_words(parts)}."
