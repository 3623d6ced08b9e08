"""The table of the clusters, and each one's recovery, destinations and analyses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import islice

from markupsafe import Markup

from .._core.messages import format_count
from .._results.tables import Destinations
from .._summary.findings import describe_recovery, format_failure
from .._summary.result import ResultSummary
from .._text.names import (
    format_change,
    format_share,
    truncate_text,
)
from .._text.tables import Column, Record
from .tables import ClusterLinks, Table, build_table, list_records

MAX_SECTIONS = 120
_MAX_ANALYSIS_ROWS, _MAX_FLOWS, _MIN_FLOW_SHARE = 25, 3, 0.01
_FAILURE_KEYS = ("failure_mode", "partner", "n_like_this", "n_runs", "n_recovered")


class ClusterTables:
    """The tables on the clusters of one result. Each quantity has one heading and one format."""

    def __init__(self, summary: ResultSummary, links: ClusterLinks) -> None:
        self.summary, self.links, self.result = summary, links, summary.result
        self._recovered = Column("Recovered in", "n_recovered n_runs", _format_runs)
        self._failure = Column(
            "Most frequent failure", " ".join(_FAILURE_KEYS), self._format_failure
        )
        control_keys = "control_recovery_rate n_controls control"
        self._outcome_columns = [
            Column("Runs with", "perturbation", cache(self._format_perturbation_button)),
            self._recovered,
            self._failure,
            Column("Its cells go to", "destinations", partial(self._format_flows, "{}\u00a0({})")),
            Column("It receives", "sources", partial(self._format_flows, "{1}\u00a0of\u00a0{0}")),
            Column("Median Jaccard", "jaccard_median"),
            Column("Recovered in control", control_keys, self._format_control),
        ]

    def build_main_table(self) -> Table | None:
        summary, format_name = self.summary, self.links.format_name
        columns = [
            Column(summary.noun.capitalize(), "cluster", format_name),
            Column("Reproducible", "reproducible borderline", _format_verdict),
            self._recovered._replace(format_cell=_format_runs_with_bar),
            self._failure,
            Column("Recovered in seed control", "control_recovery_rate n_controls", _format_rate),
            Column("Weakest boundary", "evidence"),
            Column(
                "Advice",
                "cluster",
                partial(summary.boundaries.format_action, format_name=format_name),
            ),
            Column("Cells", "size"),
        ]
        return build_table("clusters", list_records(summary.cluster_table), columns)

    def build_sections(
        self, destinations: Mapping[str, Destinations], analyses: list[Record]
    ) -> list[Record]:
        """Return the sections of the worst ``MAX_SECTIONS`` clusters, worst first."""
        outcomes = _group_by_cluster(_list_outcomes(self.summary, destinations))
        sections = {
            row["cluster"]: self._build_section(row, outcomes[row["cluster"]])
            for row in list_records(self.summary.cluster_table[:MAX_SECTIONS])
        }
        for analysis in analyses:
            if view := analysis["cluster_table"]:
                rows = _group_by_cluster(list_records(view.rows))
                for name in rows.keys() & sections:
                    stem = f"{self._format_stem(name)}_{analysis['name']}"
                    table = build_table(stem, rows[name], view.columns, _MAX_ANALYSIS_ROWS)
                    part = {"view": view, "warnings": analysis["warnings"], "table": table}
                    sections[name]["analyses"].append(part)
        return list(sections.values())

    def _build_section(self, row: Record, outcomes: list[Record]) -> Record:
        summary, name, format_name = self.summary, row["cluster"], self.links.format_name
        controls = {outcome["control"] for outcome in outcomes}
        return {
            "name": name,
            "index": self.links.indices[name],
            "row": row,
            "recovery": list(describe_recovery(summary, name, row, format_name)),
            "evidence": [
                *summary.boundaries.describe_cluster(name, format_name),
                *_describe_samples_and_qc(summary, row),
            ],
            "outcomes": build_table(
                f"{self._format_stem(name)}_outcomes", outcomes, self._outcome_columns
            ),
            "has_other_control": bool(controls - {"", self.result.seed_control}),
            "analyses": [],
        }

    def _format_stem(self, name: str) -> str:
        return f"{self.result.noun} {self.links.short_names[name]}"

    def _format_failure(self, *values: object) -> str:
        return format_failure(dict(zip(_FAILURE_KEYS, values, strict=True)), self.links.format_name)

    def _format_perturbation_button(self, name: str) -> str:
        return Markup('<button type="button" data-moves="{}">{}</button>{}').format(
            self.result.perturbations.index(name),
            format_change(self.result, name),
            "" if name in self.result.counted_perturbations else " (not counted)",
        )

    def _format_control(self, rate: float, n_runs: int, control: str) -> str:
        """Mark a control other than the seed control, since its number of runs may differ."""
        return _format_rate(rate, n_runs) + ("" if control == self.result.seed_control else "*")

    def _format_flows(self, template: str, shares: dict[str, float]) -> str:
        return ", ".join(
            template.format(self.links.format_name(name), format_share(share))
            for name, share in shares.items()
        )


def _group_by_cluster(records: list[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record["cluster"]].append(record)
    return groups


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


def _format_verdict(is_reproducible: bool, is_borderline: bool) -> str:
    verdict = "yes" if is_reproducible else Markup('<b class="failing">no</b>')
    return verdict + (" (borderline)" if is_borderline else "")


def _format_runs(count: int, total: int) -> str:
    return f"{count} of {format_count(total, 'run')}" if total else "no run"


def _format_runs_with_bar(count: int, total: int) -> str:
    bar = Markup('<span class="bar" style="--share:{:.0%}"></span>').format(count / (total or 1))
    return _format_runs(count, total) + bar


def _format_rate(rate: float, total: int) -> str:
    return _format_runs(round(rate * total), total)
