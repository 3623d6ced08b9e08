"""The stored markers, with their table, sentences and report section."""

import numpy as np
import pandas as pd

from ..._core.messages import format_count
from ..._results.recovery import compute_median
from ..._text.names import NameFormatter, format_list, truncate_text
from ..._text.tables import Column, format_ratio
from ..interface import AnalysisContext, ReportSection, TableView
from ..runs import (
    compute_rate,
    count_runs,
)
from ..storage import StoredAnalysis
from .ranking import MarkerSettings

_MAX_NAMED_CLUSTERS = 3
_TEST_NAMES = {
    "wilcoxon": "Wilcoxon rank-sum test",
    "t-test": "t-test",
    "t-test_overestim_var": "t-test with overestimated variance",
}


class Markers(StoredAnalysis):
    """Its arrays are runs × markers. A rank is NaN where the cluster could not be tested."""

    name, source_param = "markers", "expression"
    stored_keys = (
        *("ranks", "scores", "not_recovered", "checksums"),
        *(f"params/{key}" for key in (*MarkerSettings._fields, "gene_symbols")),
        *(f"reference/{key}" for key in ("cluster", "gene", "rank", "score", "code")),
    )

    def __init__(self, context: AnalysisContext) -> None:
        super().__init__(context)
        self.settings = MarkerSettings._make(map(self.get_param, MarkerSettings._fields))
        table, rows = self.read_cluster_table("reference")
        self.reference = table.assign(gene=self.name_genes(table["gene"]))
        """Each marker's ``cluster``, ``gene``, ``rank`` and ``score``, in the clusters' order."""
        self.ranks, self.scores = (self.entry[key][:, rows] for key in ("ranks", "scores"))
        self.not_recovered = self.read_unrecovered(table["cluster"], rows)
        self.tested = ~np.isnan(self.ranks)
        self.kept = (self.ranks <= self.settings.within) & (self.scores > 0)

    def build_table(self, by: str | None = None) -> pd.DataFrame:
        if by != "run":
            return self.run_sets.build_table(self._summarize_runs, by)
        index = pd.MultiIndex.from_frame(self.reference[["cluster", "gene"]])
        columns = {"rank": self.ranks, "score": self.scores, "kept": self.kept}
        return self.run_sets.build_run_table(index, **columns, not_recovered=self.not_recovered)

    def _summarize_runs(self, run_mask: np.ndarray, control_mask: np.ndarray) -> pd.DataFrame:
        tested, kept, ranks = self.tested, self.kept, self.ranks[run_mask].astype(float)
        worst_runs = self.run_sets.runs[run_mask][np.nan_to_num(ranks).argmax(axis=0)]
        return self.reference.set_index(["cluster", "gene"]).assign(
            **count_runs(tested[run_mask], self.not_recovered[run_mask]),
            n_kept=kept[run_mask].sum(axis=0),
            control_kept=compute_rate(kept[control_mask], tested[control_mask]),
            rank_median=compute_median(ranks),
            rank_worst=np.fmax.reduce(ranks),
            worst_run=np.where(tested[run_mask].any(axis=0), worst_runs, ""),
        )

    def format_findings(self, format_name: NameFormatter) -> list[str]:
        """Count the markers with ``n_kept == n_runs`` in the table."""
        table, noun = self.build_table(), self.noun
        is_always_kept = (table["n_kept"] == table["n_runs"]) & (table["n_runs"] > 0)
        sentence = (
            f"Of {format_count(len(table), 'marker')}, {is_always_kept.sum():,} ranked in the top "
            f"{self.settings.within} in every run"
        )
        inherited_count = (is_always_kept & (table["n_not_recovered"] > 0)).sum()
        # The outcomes of stale markers cannot be recomputed for the caller's min_jaccard.
        if inherited_count and not self.staleness:
            sentence += f" ({inherited_count:,} in {noun}s not always recovered)"
        by_cluster = is_always_kept.groupby("cluster", sort=False).agg(["sum", "size", "mean"])
        worst = by_cluster[by_cluster["mean"] < 1].sort_values("mean", kind="stable")
        if len(worst := worst.head(_MAX_NAMED_CLUSTERS)):
            counts = (
                f"{format_name(name)} ({kept_count}/{marker_count})"
                for name, kept_count, marker_count, _ in worst.itertuples()
            )
            sentence += f"; fewest in {format_list(counts, noun)}"
        return [f"{sentence}."]

    def format_methods(self) -> str:
        settings, cells = self.settings, self.describe_scored_cells()
        rest = "all other" if cells == "cells" else "the other"
        correction = " with tie correction" if settings.tie_correct else ""
        subject = f"'{settings.annotation}' {self.noun}" if settings.annotation else self.noun
        return (
            f"The marker test ({_TEST_NAMES[settings.method]}{correction} on "
            f"{settings.expression}, against {rest} {cells}) was repeated in every "
            f"run on each {subject}'s best match; each of its top {settings.n_genes} genes counted "
            f"as kept if it ranked within {settings.within}."
        )

    def build_section(self, format_name: NameFormatter) -> ReportSection:
        table = self.build_table()
        columns = [
            Column(self.noun.capitalize(), "cluster", format_name),
            Column("Gene", "gene", truncate_text),
            Column("Rank", "rank"),
            Column("Runs kept", "n_kept n_runs", format_ratio),
            Column("Median rank", "rank_median", "{:,g}".format),
            Column("Worst rank", "rank_worst", "{:,.0f}".format),
        ]
        rule = (
            f"A run keeps a marker if the gene ranks within the top {self.settings.within} of the "
            f"matched {self.noun}."
        )
        note = f"{rule} A kept marker is no test of the {self.noun}, which the same data defined."
        if not self.matches_labels:
            note += f" These are the markers of other labels ('{self.labels_name}')."
        kept_shares = table["n_kept"] / table["n_runs"].clip(1)
        worst_first = table.iloc[np.argsort(kept_shares.to_numpy(), kind="stable")]
        return ReportSection(
            "Are the markers kept?",
            [TableView("Every marker", worst_first, columns)],
            note,
            TableView("Top markers", table, columns[1:], rule),
        )
