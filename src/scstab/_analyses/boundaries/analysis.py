"""The columns, the sentences and the report section on whether a result's clusters are real."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import cast

import pandas as pd

from ..._core.messages import format_count, join_words
from ..._text.names import (
    NameFormatter,
    format_group,
    format_list,
    format_recovery,
    format_share,
    truncate_text,
)
from ..._text.tables import Column, Record
from ..interface import AnalysisContext, ReportSection, TableView
from .clusters import Action, ClusterEvidence
from .evidence import ALPHA, Evidence

_MAX_LIST_LENGTH, _MAX_DESCRIBED_ARTEFACTS = 3, 2
_format_short_list = partial(format_list, max_count=_MAX_LIST_LENGTH)
_EVIDENCE_CLAUSES = {
    Evidence.UNSUPPORTED: "its split from {other} does not replicate in independent genes",
    Evidence.TECHNICAL: "its split from {other} is explained by {column}",
    Evidence.CONTINUOUS: "it is continuous with {other}",
    Evidence.UNDETERMINED: "its split from {other} is undetermined",
    Evidence.DISTINCT: "it is distinct from every adjacent {noun}",
}
_SIDES_NOTE = "Replication is the correlation between two halves of the genes."
_SECTION_NOTE = (
    "A split replicates if two disjoint halves of the genes order the cells of both {0}s in the "
    "same way (q < 0.05). It is then distinct if the density of cells dips between them, "
    "continuous if it does not, and technical if a sample or QC column explains it. Otherwise it "
    "is unsupported. Real variation need not be a cell type."
)


class BoundaryAnalysis(ClusterEvidence):
    def format_advice(self, name: str, format_name: NameFormatter) -> str:
        """Return one sentence: is the cluster reproducible, is it real, and what to do."""
        noun, row = self.noun, self._recovery_rows[name]
        verdict = f"{'not ' * (not row['reproducible'])}reproducible {self.context.result.scope}"
        recovery = format_recovery(row["n_recovered"], row["n_runs"])
        return (
            f"{noun.capitalize()} {format_name(name)} is {verdict.strip()} "
            f"({'borderline: ' * row['borderline']}{recovery}); "
            f"{self._format_evidence(name, format_name)}."
        )

    def _format_evidence(self, name: str, format_name: NameFormatter) -> str:
        """Return the clauses of ``format_advice`` that follow the recovery."""
        sides, advice = self.side_records.get(name, []), self.advice[name]
        # The boundary that the advice concerns, or else the weakest.
        side = min(sides, key=lambda side: side["other"] not in advice.partners, default=None)
        clauses = [
            self._describe_side(side, format_name),
            *([self.artefacts[name].description] if name in self.artefacts else []),
        ]
        action = self.format_action(name, format_name)
        if advice.action == "keep" and side and side["evidence"] == Evidence.UNSUPPORTED:
            action += f", but do not report it as distinct from {format_name(side['other'])}"
        return f"{'; '.join(clauses)}: {action}"

    def describe_cluster(self, name: str, format_name: NameFormatter) -> Iterator[str]:
        """Give the advice on one cluster, and then the evidence for each of its boundaries."""
        advice, sides = self._format_evidence(name, format_name), self.sides
        yield f"{advice[0].upper()}{advice[1:]}."
        if len(sides := sides[sides["cluster"] == name]) > 1:
            parts = (
                f"{evidence} ({format_list(map(format_name, others), max_count=5)})"
                for evidence, others in sides.groupby("evidence", sort=False)["other"]
            )
            yield f"Its boundaries are {join_words(parts)}."

    def _describe_side(self, side: Record | None, format_name: NameFormatter) -> str:
        noun = self.noun
        if side is None:
            unmeasured = "its boundaries could not be measured"
            return unmeasured if self.unavailable else f"no other {noun} is adjacent"
        clause = _EVIDENCE_CLAUSES[side["evidence"]]
        if side["evidence"] == Evidence.UNDETERMINED and side["q"] < ALPHA:
            clause = "its split from {other} replicates, with too few cells to measure the density"
        column = truncate_text(side["explained_by"])
        return clause.format(other=format_name(side["other"]), column=column, noun=noun)

    def format_action(self, name: str, format_name: NameFormatter) -> str:
        action, partners, subject = self.advice[name]
        if not partners:
            return f"check {truncate_text(subject)}" if action == "check" else "keep it"
        merge = f"merge it with {_format_short_list(map(format_name, partners))}"
        return f"{merge} unless {subject} matter" if action == "merge unless" else merge

    @cached_property
    def _recovery_rows(self) -> dict:
        return self.context.recovery.pooled.to_dict("index")

    def build_cluster_columns(self) -> pd.DataFrame:
        """Return its columns of ``get.clusters(by="cluster")``."""
        clusters = self.context.recovery.clusters
        groups = pd.DataFrame({"group": [], "recovery_rate": []}).astype({"group": "str"})
        if self.merging is not None:
            groups = self.merging.groups.reset_index().explode("clusters").set_index("clusters")
        by_connectivity = self.sides.sort_values("connectivity", ascending=False, kind="stable")
        nearest, weakest = (
            table.drop_duplicates("cluster").set_index("cluster")
            for table in (by_connectivity, self.sides)
        )
        columns = {
            "evidence": weakest["evidence"],
            "evidence_with": weakest["other"],
            "artefact": {name: artefact.column for name, artefact in self.artefacts.items()},
            "action": {name: advice.action for name, advice in self.advice.items()},
            "advice": {name: self.format_advice(name, str) for name in clusters},
            "group": groups["group"],
            "group_recovery_rate": groups["recovery_rate"].astype(float),
            "nearest": nearest["other"],
            "boundary": nearest["verdict"],
            "density_ratio": nearest["density_ratio"],
        }
        summarized = [(self.samples, "sample")] if self.samples else []
        summarized += [(item, item.name) for item in self.stated_qc]
        for covariate, stem in summarized:
            for column, values in covariate.summarize_clusters(stem).items():
                columns[column] = pd.Series(values, self.labels.names)
        table = pd.DataFrame(columns, clusters).astype({"artefact": "str"})
        texts = table.select_dtypes(exclude="number").columns
        return table.astype(dict.fromkeys(texts, "str")).fillna(dict.fromkeys(texts, ""))

    def format_findings(self, format_name: NameFormatter) -> list[str]:
        checks, merges = self._format_checks(format_name), self._format_merges(format_name)
        return list(
            filter(None, [self._format_evidence_counts(), " ".join(checks), " ".join(merges)])
        )

    def _list_clusters(self, action: Action) -> list[str]:
        return [name for name, advice in self.advice.items() if advice.action == action]

    def _format_merges(self, format_name: NameFormatter) -> Iterator[str]:
        if self.merging is not None and (names := self._list_clusters("merge")):
            groups = [
                format_group(clusters, format_name)
                for clusters in self.merging.groups["clusters"]
                if not set(clusters).isdisjoint(names)
            ]
            yield f"Merge {_format_short_list(groups)}: no split of adjacent members replicates."
        if names := self._list_clusters("merge unless"):
            _, (partner,), genes = self.advice[names[0]]
            yield (
                f"Your choice: merge {self.noun} {format_name(names[0])} with "
                f"{format_name(partner)} unless {genes} matter."
            )
            if others := [format_name(name) for name in names[1:] if name != partner]:
                yield f"Merging is also optional for {_format_short_list(others)}."

    def _format_evidence_counts(self) -> str:
        if self.pairs.empty:
            return ""
        if self.is_untested:
            return "No split could be tested in the genes, so no merge is advised."
        counts = self.pairs["evidence"].value_counts()
        parts = [f"{counts[name]:,} {name}" for name in counts.index]
        pairs = format_count(len(self.pairs), "adjacent pair")
        return f"Split test of {pairs}: {join_words(parts)}."

    def _format_checks(self, format_name: NameFormatter) -> list[str]:
        """State each column once, so that a treatment that divides every type stays one clause."""
        sentences: list[str] = []
        names_by_column: dict[str, list[str]] = {}
        for name in self._list_clusters("check"):
            names_by_column.setdefault(self.advice[name].subject, []).append(name)
        clauses = []
        for column, (name, *others) in names_by_column.items():
            if not others and name in self.artefacts and len(sentences) < _MAX_DESCRIBED_ARTEFACTS:
                description = self.artefacts[name].description
                sentences.append(f"Check {self.noun} {format_name(name)}: {description}.")
            else:
                listed = _format_short_list(map(format_name, [name, *others]), self.noun)
                clauses.append(f"{truncate_text(column)} in {listed}")
        if clauses:
            omitted = "; and other columns" if len(clauses) > _MAX_LIST_LENGTH else ""
            sentences.append(f"Check {'; '.join(clauses[:_MAX_LIST_LENGTH])}{omitted}.")
        return sentences

    def format_methods(self) -> str:
        if self.pairs["p"].isna().all():
            return ""
        return (
            f"Splits between adjacent {self.noun}s were tested for replication in disjoint "
            f"halves of the genes (false discovery rate {ALPHA:.0%})."
        )

    def build_section(self, format_name: NameFormatter) -> ReportSection:
        noun = self.noun
        pair_columns = [
            Column(noun.capitalize(), "cluster", format_name),
            Column("Adjacent to", "other", format_name),
            Column("Evidence", "evidence explained_by", _format_evidence_cell),
            Column("Replication", "replication"),
            Column("q", "q"),
            Column("Higher in it", "genes"),
            Column("Higher in the other", "other_genes"),
            Column("Density", "verdict"),
            Column("Density ratio", "density_ratio"),
            Column("Ratio + standard error", "density_ratio_upper"),
            Column("Dip z-score", "density_z"),
            Column("Share of runs that join them", "mixed", format_share),
        ]
        tables = [TableView("Every adjacent pair", self.build_table().reset_index(), pair_columns)]
        if self.merging is not None and self._list_clusters("merge"):
            groups = self.merging.groups
            group_columns = [
                Column("Group", "clusters", lambda names: format_group(names, format_name)),
                Column("Cells", "size"),
                Column("Reproducible", "reproducible"),
                Column("Recovered in", "n_recovered n_runs", "{} of {} runs".format),
            ]
            merged = groups[groups["clusters"].map(len) > 1]
            tables.append(TableView("Advised merges", merged, group_columns))
        note = self.unavailable or _SECTION_NOTE.format(noun)
        if self.pairs.empty and not self.unavailable:
            note = f"No two {noun}s are adjacent in the neighbour graph."
        sides = TableView(f"Adjacent {noun}s", self.sides, pair_columns[1:7], _SIDES_NOTE)
        return ReportSection(f"Are the {noun}s real?", tables, note, sides)


def load_boundaries(context: AnalysisContext) -> BoundaryAnalysis:
    return cast(BoundaryAnalysis, context.load_analysis(BoundaryAnalysis))


def _format_evidence_cell(evidence: str, column: str) -> str:
    return f"{evidence} ({truncate_text(column)})" if column else evidence
