"""The section of each cluster: its recovery, its cells' destinations, and its claims."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from .._results.tables import Destinations
from .._summary.findings import describe_boundaries, describe_recovery
from .._summary.result import ResultSummary
from .._text.names import format_share, truncate_text
from .._text.tables import Record
from .columns import ColumnSets
from .tables import ClusterLinks, build_table, group_records, list_records

MAX_SECTIONS = 120
_MAX_ANALYSIS_ROWS, _MAX_FLOWS, _MIN_FLOW_SHARE = 25, 3, 0.01


def build_cluster_sections(
    summary: ResultSummary,
    links: ClusterLinks,
    columns: ColumnSets,
    destinations: Mapping[str, Destinations],
    analyses: list[dict[str, Any]],
) -> list[dict[str, Any]]:
    """Return the sections of the worst ``MAX_SECTIONS`` clusters, worst first."""
    outcomes = group_records(_list_outcomes(summary, destinations), "cluster")
    analysis_views = [
        (analysis, view, group_records(list_records(view.rows), "cluster"))
        for analysis in analyses
        if (view := analysis["cluster_table"])
    ]
    sections = []
    for row in list_records(summary.cluster_table[:MAX_SECTIONS]):
        name, index = row["cluster"], links.indices[row["cluster"]]
        stem = f"{summary.noun} {links.short_names[name]}"
        sections.append(
            {
                "name": name,
                "index": index,
                "row": row,
                "recovery": list(describe_recovery(summary, name, row, links.format_name)),
                "evidence": [
                    *describe_boundaries(summary, name, row, links.format_name),
                    *_describe_samples_and_qc(summary, row),
                ],
                "outcomes": build_table(
                    f"{stem}_outcomes", outcomes[name], columns.list_outcome_columns()
                ),
                "has_other_control": any(
                    outcome["control"] not in ("", summary.result.seed_control)
                    for outcome in outcomes[name]
                ),
                "analyses": [
                    {
                        "view": view,
                        "warnings": analysis["warnings"],
                        "table": build_table(
                            f"{stem}_{analysis['name']}",
                            rows[name],
                            view.columns,
                            _MAX_ANALYSIS_ROWS,
                        ),
                    }
                    for analysis, view, rows in analysis_views
                    if name in rows
                ],
            }
        )
    return sections


def _list_outcomes(
    summary: ResultSummary, destinations: Mapping[str, Destinations]
) -> list[Record]:
    """Return the rows of ``get.clusters``, with the largest shares that leave and arrive."""
    records = list_records(summary.recovery.by_perturbation)
    names = [*summary.result.labels.names, "a new cluster"]
    lost: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    gained: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for perturbation, flows in destinations.items():
        shares = flows.compute_shares().sort_values(ascending=False, kind="stable")
        for (source, destination), share in shares[shares >= _MIN_FLOW_SHARE].items():
            if source != destination:
                lost[names[source], perturbation][names[destination]] = share
                gained[names[destination], perturbation][names[source]] = share
    for record in records:
        key = record["cluster"], record["perturbation"]
        record["destinations"] = dict(islice(lost[key].items(), _MAX_FLOWS))
        record["sources"] = dict(islice(gained[key].items(), _MAX_FLOWS))
    return records


def _describe_samples_and_qc(summary: ResultSummary, row: Record) -> Iterator[str]:
    if (samples := summary.boundaries.samples) and row["top_sample"]:
        yield (
            f"Largest contribution: {truncate_text(samples.name)} "
            f"{truncate_text(row['top_sample'])}, with {format_share(row['top_sample_share'])} of "
            "its cells."
        )
    for column in summary.boundaries.stated_qc:
        if (median := row.get(f"median_{column.name}")) is not None:
            yield f"Median {truncate_text(column.name)}: {median:,.6g}."
