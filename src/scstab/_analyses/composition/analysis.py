"""The composition test, with its table, sentences and report section."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..._core.arguments import validate_proportion
from ..._core.messages import format_count, join_words
from ..._core.names import get_function_name
from ..._input.design import Design, read_design
from ..._results.recovery import compute_median
from ..._text.names import NameFormatter, describe_scored_cells, format_list, truncate_text
from ..._text.tables import Column, format_ratio_of_tested_runs, format_value
from ..boundaries.analysis import load_boundaries
from ..interface import Analysis, AnalysisContext, ReportSection, TableView
from ..runs import (
    build_run_sets,
    compute_rate,
    count_runs,
    find_unrecovered,
)
from .shares import DEFAULT_TEST, Test, rerun_composition


class CompositionOptions(NamedTuple):
    """The arguments of ``get.composition``, other than ``sample``."""

    condition: str | None = None
    groups: Sequence[object] | None = None
    paired_by: str | None = None
    covariates: str | Iterable[str] | None = None
    test: Test = DEFAULT_TEST
    alpha: float = 0.05


class Composition(Analysis):
    """Computed on request, from the stored runs. Its arrays are runs × clusters."""

    name = "composition"

    @classmethod
    def load(cls, context: AnalysisContext) -> Self | None:
        """Its option is a ``CompositionOptions``. Return ``None`` unless that has a design."""
        options = context.options.get(cls.name, CompositionOptions())
        design_arguments = options.condition, options.groups, options.paired_by, options.covariates
        if all(argument is None for argument in design_arguments):
            return None
        return cls(context, options)

    def __init__(self, context: AnalysisContext, options: CompositionOptions) -> None:
        condition, groups, paired_by, covariates, test, alpha = options
        adata, sample, result = context.adata, context.sample, context.result
        if sample is None or condition is None:
            raise ValueError(
                "Composition needs both sample= and condition=, each a column of .obs."
            )
        self.design = read_design(
            adata, sample, condition, groups, paired_by, covariates, all_columns=callable(test)
        )
        self.result, self.alpha = result, validate_proportion("alpha", alpha)
        self.test_name = get_function_name(test) if callable(test) else test
        self.reference, self.outcomes = rerun_composition(
            result, self.design, test, self.alpha, lambda: load_boundaries(context).adjacency
        )
        self.run_sets = build_run_sets(result)
        self.not_recovered = find_unrecovered(context.recovery)[
            :, result.labels.get_ordered_codes()
        ]
        self.tested = ~np.isnan(self.outcomes.p)
        reference_signs = np.sign(self.reference["log2_fold"].to_numpy())
        self.same_sign = np.sign(self.outcomes.log2_fold) == reference_signs
        self.significant = self.same_sign & (self.outcomes.q < self.alpha)

    def build_table(self, by: str | None = None) -> pd.DataFrame:
        if by != "run":
            return self.run_sets.build_table(self._summarize_runs, by)
        flags = {"significant": self.significant, "not_recovered": self.not_recovered}
        return self.run_sets.build_run_table(
            self.reference.index, **self.outcomes._asdict(), **flags
        )

    def _summarize_runs(self, run_mask: np.ndarray, control_mask: np.ndarray) -> pd.DataFrame:
        tested, significant = self.tested, self.significant
        folds = self.outcomes.log2_fold[run_mask]
        aligned_folds = np.where(self.reference["log2_fold"] < 0, -folds, folds)
        worst_rows = np.lexsort((-self.outcomes.q[run_mask], aligned_folds), axis=0)[0]
        sample_columns = ["top_sample", "top_sample_share"]
        table = self.reference.drop(columns=sample_columns).assign(
            **count_runs(tested[run_mask], self.not_recovered[run_mask]),
            n_same_sign=self.same_sign[run_mask].sum(axis=0),
            n_significant=significant[run_mask].sum(axis=0),
            log2_fold_min=np.fmin.reduce(folds),
            log2_fold_median=compute_median(folds),
            log2_fold_max=np.fmax.reduce(folds),
            worst_run=np.where(
                tested[run_mask].any(axis=0), self.run_sets.runs[run_mask][worst_rows], ""
            ),
            control_significant=compute_rate(significant[control_mask], tested[control_mask]),
        )
        return table.join(self.reference[sample_columns])

    def format_findings(self, format_name: NameFormatter) -> list[str]:
        """Name the significant clusters, grouped by direction, and the pairs that offset."""
        table, design, noun = self.build_table(), self.design, self.result.noun
        significant = table[table["q"] < self.alpha]
        difference = f"differs {design.format_comparison()} at q < {self.alpha:g}"
        if significant.empty:
            return [f"No {noun}'s share {difference}."]
        tested = format_count(table["q"].count(), noun)
        sentences = [f"The share of {len(significant)} of {tested} {difference}."]
        significant = significant.sort_values("n_significant", ascending=False, kind="stable")
        for group, rows in significant.groupby("higher_in"):
            clusters = _format_clusters(rows, noun, format_name)
            sentences.append(f"{_format_direction(design, str(group))}: {clusters}.")
        offsets = significant["offset_by"].dropna().items()
        if pairs := dict.fromkeys(tuple(sorted(map(str, pair))) for pair in offsets):
            sums = join_words(" + ".join(map(format_name, pair)) for pair in pairs)
            subject = "each pair" if len(pairs) > 1 else "they"
            sentences.append(
                f"The changes of adjacent {noun}s {sums} largely cancel: {subject} may be one cell "
                "type split by condition."
            )
        return [" ".join(sentences)]

    def format_methods(self) -> str:
        denominator = f"each sample's {describe_scored_cells(self.result.reference)}"
        terms = self.design.describe_terms()
        model = ", ".join(["quasi-binomial regression with Williams' (1982) weights", *terms])
        if self.test_name == DEFAULT_TEST:
            method = (
                f"{model}, with an F test of the deviance that takes the larger of Pearson's and a "
                "heteroscedasticity-robust dispersion"
            )
        else:
            method = f"the function {self.test_name}, with fold changes from {model}"
        return (
            f"In every run, each {self.result.noun}'s share of {denominator} "
            f"was {self.design.describe_comparison()} using {method}. The false discovery rate was "
            f"set to {self.alpha:g} (Benjamini and Hochberg 1995)."
        )

    def build_section(self, format_name: NameFormatter) -> ReportSection:
        table, design = self.build_table(), self.design

        def format_higher_group(group: str, q: float | None) -> str:
            is_significant = q is not None and q < self.alpha
            return truncate_text(design.format_group(group)) if is_significant else ""

        columns = [
            Column(self.result.noun.capitalize(), "cluster", format_name),
            Column("Significant", "q", lambda q: format_value(q < self.alpha)),
            Column("Higher in", "higher_in q", format_higher_group),
            Column("Log2 fold change", "log2_fold"),
            Column("95% interval", "log2_fold_lower log2_fold_upper", _format_interval),
            Column("q", "q"),
            Column(
                "Runs significant", "n_significant n_runs n_absent", format_ratio_of_tested_runs
            ),
            Column("Offset by", "offset_by", format_name),
        ]
        note = f"The fold change is {design.format_contrast()}."
        return ReportSection(
            "Do the differences in composition persist?",
            [TableView("Every test", table, columns, note)],
            cluster_table=TableView("Composition", table, columns[1:], note),
        )


def _format_direction(design: Design, group: str) -> str:
    if design.is_trend:
        direction = "Increasing" if group == design.groups[1] else "Decreasing"
        return f"{direction} with {design.condition}"
    text = design.format_group(group)
    preposition = "in" if text == group else "with"
    return f"{'Higher' if len(design.groups) == 2 else 'Highest'} {preposition} {text}"


def _format_clusters(rows: pd.DataFrame, noun: str, format_name: NameFormatter) -> str:
    """Name the clusters, with the counts of runs once after all that share them."""
    names_by_counts: dict[str, list[str]] = {}
    for name, row in rows.iterrows():
        counts = f"significant in {row['n_significant']}/{row['n_runs']} runs"
        if row["n_absent"]:
            counts += f", not testable in {row['n_absent']} more"
        if row["n_not_recovered"]:
            counts += f"; the {noun} itself is not recovered in {row['n_not_recovered']}"
        names_by_counts.setdefault(counts, []).append(format_name(str(name)))
    return "; ".join(
        f"{format_list(names, noun, max_count=len(names))} ({counts})"
        for counts, names in names_by_counts.items()
    )


def _format_interval(lower: float, upper: float) -> str:
    return f"{format_value(lower)} to {format_value(upper)}"
