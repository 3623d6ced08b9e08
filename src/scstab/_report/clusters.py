"""The section of each cluster: its recovery, its cells' destinations, and its claims."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from .._core.messages import format_count
from .._summary.findings import (
    MERGE_EXPLANATION,
    count_recovered_controls,
    is_merged_without_partner,
)
from .._summary.result import ResultSummary
from .._text.columns import Record, format_value
from .._text.names import format_group, format_outcome, format_share, truncate_text
from .columns import ColumnSets, select_largest_shares
from .destinations import Destinations
from .links import ClusterLinks
from .tables import build_table, group_records, list_records

MAX_SECTIONS = 120
_MAX_ANALYSIS_ROWS, _MAX_BOUNDARIES = 25, 8


def build_cluster_sections(
    summary: ResultSummary,
    links: ClusterLinks,
    columns: ColumnSets,
    destinations: Mapping[str, Destinations],
    analyses: list[dict[str, Any]],
) -> list[dict[str, Any]]:
    """Return the sections of the worst ``MAX_SECTIONS`` clusters, worst first."""
    outcomes = group_records(_list_outcomes(summary, destinations), "cluster")
    pairs = summary.boundaries.table.sort_values("connectivity", ascending=False, kind="stable")
    boundaries = group_records(list_records(pairs), "cluster", "other")
    analysis_views = [
        (analysis, view, group_records(list_records(view.rows), "cluster"))
        for analysis in analyses
        if (view := analysis["cluster_table"])
    ]
    # The heading names the cluster, so this table omits its first column.
    boundary_columns = columns.list_boundary_columns()[1:]
    sections = []
    for row in list_records(summary.cluster_table[:MAX_SECTIONS]):
        name, index = row["cluster"], links.indices[row["cluster"]]
        adjacent = [
            pair | {"cluster": name, "other": pair["cluster"]} if pair["other"] == name else pair
            for pair in boundaries.get(name, [])
        ]
        stem = f"{summary.noun}_{links.short_names[name][:20]}"
        sections.append(
            {
                "name": name,
                "index": index,
                "row": row,
                "sentences": [
                    *_describe_recovery(summary, links, columns, row),
                    *_describe_context(summary, links, row),
                ],
                "outcomes": build_table(
                    f"{stem}_outcomes", outcomes[name], columns.list_outcome_columns()
                ),
                "has_other_control": any(
                    outcome["control"] not in ("", summary.result.seed_control)
                    for outcome in outcomes[name]
                ),
                "boundaries": build_table(
                    f"{stem}_boundaries", adjacent, boundary_columns, _MAX_BOUNDARIES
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
    """Return the rows of ``get.clusters``, with the shares of cells that leave and that arrive."""
    records = {}
    for record in list_records(summary.recovery.by_perturbation):
        record |= {"destinations": {}, "new_cluster_share": 0.0, "sources": {}}
        records[record["cluster"], record["perturbation"]] = record
    names = summary.result.labels.names
    for perturbation, (shares, _) in destinations.items():
        for source, destination, share in shares.itertuples(index=False):
            record = records[names[source], perturbation]
            if destination == len(names):
                record["new_cluster_share"] = share
            elif destination != source:
                record["destinations"][names[destination]] = share
                records[names[destination], perturbation]["sources"][names[source]] = share
    for record, key in product(records.values(), ("destinations", "sources")):
        record[key] = select_largest_shares(record[key])
    return list(records.values())


def _describe_recovery(
    summary: ResultSummary, links: ClusterLinks, columns: ColumnSets, row: Record
) -> Iterator[str]:
    if not row["n_runs"]:
        yield "No run includes any of its cells."
        return
    control = ""
    if row["n_controls"]:
        control = f" (seed control {count_recovered_controls(row)}/{row['n_controls']})"
    yield f"Recovered in {row['n_recovered']}/{row['n_runs']} runs{control}."
    if row["failure_mode"]:
        partner = row["partner"] and links.format_name(row["partner"])
        failed_runs = format_count(row["n_runs"] - row["n_recovered"], "failed run")
        yield (
            f"It {format_outcome(row['failure_mode'], partner)} in {row['n_like_this']} of its "
            f"{failed_runs}."
        )
    if row["jaccard_min"] < 1:
        yield (
            f"Its lowest Jaccard index is {format_value(row['jaccard_min'])}, with "
            f"{columns.format_run(row['worst_run'])}."
        )
    for cluster, groupby, group, share in summary.recovery.group_dependences:
        if cluster == row["cluster"]:
            yield (
                f"It is lost without {truncate_text(f'{groupby} {group}')}, which has "
                f"{format_share(share)} of its cells."
            )


def _describe_context(summary: ResultSummary, links: ClusterLinks, row: Record) -> Iterator[str]:
    if summary.merging is not None and row["group"]:
        group = summary.merging.groups.loc[row["group"]]
        if len(group["clusters"]) > 1:
            sentence = (
                f"Suggested merge: {format_group(group['clusters'], links.format_name)}, recovered "
                f"in {group['n_recovered']}/{group['n_runs']} runs."
            )
            differs = is_merged_without_partner(summary, row["cluster"])
            yield f"{sentence} {MERGE_EXPLANATION}" if differs else sentence
    if row.get("top_sample"):
        yield (
            f"Largest contribution: {truncate_text(summary.sample)} "
            f"{truncate_text(row['top_sample'])}, with {format_share(row['top_sample_share'])} of "
            "its cells."
        )
    for name in summary.qc_values:
        if (median := row[f"median_{name}"]) is not None:
            yield f"Median {truncate_text(name)}: {median:,.6g}."
    if row["note"]:
        yield f"Note: {row['note']}."
