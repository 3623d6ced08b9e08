"""The stored differential expression, with its tables, sentences and report section."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from ..._core.messages import format_count
from ..._core.names import get_function_name
from ..._input.design import Design
from ..._text.names import NameFormatter, format_list, format_share, pluralize, truncate_text
from ..._text.tables import Column, format_ratio
from ..interface import AnalysisContext, ReportSection, TableView
from ..runs import adjust_p_values
from ..storage import StoredAnalysis
from .pseudobulk import GENE_ARRAYS, MAX_PRIOR_DFS, RUN_ARRAYS, PseudobulkTest

MIN_PERSISTENCE = 0.8
"""A differential gene persists if it is significant, with its sign, in this share of the runs."""
_MAX_NAMED_CLUSTERS = 3
_PARAMS = ("condition", "paired_by", "covariates", "test", "min_cells", "alpha", "counts")

type Grouping = Literal["cluster", "run"]


def encode_settings(
    tester: PseudobulkTest, alpha: float, source: str, gene_symbols: str | None
) -> dict[str, Any]:
    """Return the stored keys that describe the test."""
    design, test = tester.design, tester.test
    params = {
        "condition": design.condition,
        "paired_by": design.paired_by,
        "covariates": list(design.covariates) or None,
        "test": f"the function {get_function_name(test)}" if callable(test) else test,
        "min_cells": tester.min_cells,
        "alpha": alpha,
        "counts": source,
        "gene_symbols": gene_symbols,
    }
    samples = pd.DataFrame({"condition": design.samples[design.condition].array})
    return {"params": params, "samples": samples.rename(index=str)}


class DifferentialExpression(StoredAnalysis):
    name, source_param = "differential_expression", "counts"
    stored_keys = (
        *("genes", "checksums", "samples/condition", *GENE_ARRAYS, *RUN_ARRAYS),
        *(f"params/{key}" for key in (*_PARAMS, "gene_symbols")),
        *(f"clusters/{key}" for key in ("cluster", "code", "n_cells", "n_samples", "reason")),
    )

    def __init__(self, context: AnalysisContext) -> None:
        super().__init__(context)
        entry = self.entry
        self.settings = {key: self.get_param(key) for key in (*_PARAMS, "annotation")}
        self.settings["covariates"] = list(entry["params"].get("covariates", ()))
        self.alpha: float = self.settings["alpha"]
        samples = entry["samples"].set_axis([self.settings["condition"]], axis=1)
        self.design = Design(
            np.empty(0, int), samples, *(self.settings[key] for key in _PARAMS[:3])
        )
        """It has each sample's condition, and no cells."""
        clusters, rows = self.read_cluster_table("clusters")
        self.clusters = clusters.astype({"reason": "str"}).set_index("cluster")
        self.genes = self.name_genes(entry["genes"]).to_numpy(object)
        self.arrays = {key: entry[key][rows] for key in GENE_ARRAYS if key in entry}
        self.arrays |= {key: entry[key][:, rows] for key in RUN_ARRAYS}
        self.arrays["not_recovered"] = self.read_unrecovered(clusters["cluster"], rows)

    def build_table(self, by: Grouping | None = None) -> pd.DataFrame:
        if by != "run":
            return (self.gene_table if by is None else self.cluster_table).copy()
        columns = {key: self.arrays[key] for key in RUN_ARRAYS}
        table = self.run_sets.build_run_table(self.clusters.index, **columns)
        return table[(self.clusters["reason"] == "").to_numpy().repeat(len(self.run_sets.runs))]

    @cached_property
    def gene_table(self) -> pd.DataFrame:
        """One row per tested cluster and gene, each cluster's in the order of ``p``."""
        arrays, (runs, controls) = self.arrays, self.run_sets.get_pooled_masks()
        p = np.exp(arrays["log_p"], dtype=float)
        order = np.argsort(p, axis=1, kind="stable")
        rows, ranks = np.nonzero(~np.isnan(np.take_along_axis(p, order, axis=1)))
        entries = rows, order[rows, ranks]
        q, run_count = np.array(list(map(adjust_p_values, p)))[entries], runs.sum()
        significant_counts = arrays["n_significant"][entries].astype(int)
        columns = {"log2_fold": arrays["log2_fold"][entries], "p": p[entries], "q": q}
        if "contrast" in arrays:
            lower, higher = np.array(self.design.groups)[arrays["contrast"][entries]].T
            columns |= {"higher_in": higher, "lower_in": lower}
        columns |= {
            "persists": (q < self.alpha) & (significant_counts / run_count >= MIN_PERSISTENCE),
            "n_significant": significant_counts,
            "n_runs": run_count,
            "n_absent": (~arrays["tested"][runs]).sum(axis=0)[rows],
            "log2_fold_min": arrays["log2_fold_min"][entries],
            "log2_fold_max": arrays["log2_fold_max"][entries],
            "control_significant": arrays["n_control_significant"][entries]
            / (controls.sum() or np.nan),
        }
        levels = [self.clusters.index, pd.Index(self.genes, dtype=object)]
        return pd.DataFrame(columns, pd.MultiIndex(levels, entries, names=["cluster", "gene"]))

    @cached_property
    def cluster_table(self) -> pd.DataFrame:
        genes, (runs, controls) = self.gene_table, self.run_sets.get_pooled_masks()
        is_differential, is_tested = genes["q"] < self.alpha, self.clusters["reason"] == ""
        flags = {
            "n_genes": True,
            "n_differential": is_differential,
            "n_persistent": genes["persists"],
            "n_control": is_differential & (genes["control_significant"] >= MIN_PERSISTENCE),
        }
        counts = pd.DataFrame(flags).groupby("cluster").sum()
        counts = counts.reindex(self.clusters.index, fill_value=0)
        control_counts = counts.pop("n_control").where(np.full(len(counts), controls.any()))
        return self.clusters[["n_cells", "n_samples"]].assign(
            **counts,
            persistent_share=counts["n_persistent"] / counts["n_differential"],
            control_persistent_share=control_counts / counts["n_differential"],
            n_runs=runs.sum() * is_tested,
            n_absent=(~self.arrays["tested"][runs]).sum(axis=0) * is_tested,
            n_not_recovered=self.arrays["not_recovered"][runs].sum(axis=0),
            reason=self.clusters["reason"],
        )

    def list_worst_first(self) -> pd.DataFrame:
        """Return ``cluster_table`` by ascending ``persistent_share``, with untested rows last."""
        table = self.cluster_table
        return table.iloc[np.lexsort((table["reason"] != "", table["persistent_share"]))]

    def format_findings(self, format_name: NameFormatter) -> list[str]:
        table, noun = self.list_worst_first(), self.noun
        tested_count, total = (table["reason"] == "").sum(), table["n_differential"].sum()
        comparison = f"{self.design.format_comparison()} at q < {self.alpha:g}"
        clusters = format_count(tested_count, noun)
        if tested_count < len(table):
            clusters = f"the {tested_count} testable of {format_count(len(table), noun)}"
        if not total:
            return [f"Within {clusters}, no gene differs {comparison}."]
        sentence = (
            f"Within {clusters}, expression differs {comparison} in {total:,} gene–{noun} "
            f"{pluralize('pair', total)}, {table['n_persistent'].sum():,} of them also in at least "
            f"{MIN_PERSISTENCE:.0%} of runs"
        )
        worst = table[table["persistent_share"] < 1].head(_MAX_NAMED_CLUSTERS)
        if len(worst):
            counts = (
                f"{format_name(row.Index)} ({row.n_persistent:,}/{row.n_differential:,})"
                for row in worst.itertuples()
            )
            sentence += f"; fewest in {format_list(counts, noun)}"
        return [f"{sentence}."]

    def format_methods(self) -> str:
        settings = self.settings
        test = settings["test"]
        if max_df := MAX_PRIOR_DFS.get(test):
            limit = f" and at most {max_df} prior degrees of freedom" if max_df < np.inf else ""
            test = f"scstab's limma-voom (Law et al. 2014) with TMM factors{limit}"
        subject = f"'{self.labels_name}' {self.noun}" if settings["annotation"] else self.noun
        comparison = ", ".join([self.design.describe_comparison(), *self.design.describe_terms()])
        return (
            f"Each {subject}'s counts were summed by sample (at least "
            f"{format_count(settings['min_cells'], 'cell')}) and {comparison}, using {test}. This "
            f"was repeated on its best match in every run; a gene persisted if q < {self.alpha:g}, "
            f"with the same sign, in {MIN_PERSISTENCE:.0%} of runs."
        )

    def build_section(self, format_name: NameFormatter) -> ReportSection:
        genes = self.gene_table[self.gene_table["q"] < self.alpha]
        genes = genes.sort_values("persists", kind="stable")
        cluster = Column(self.noun.capitalize(), "cluster", format_name)
        cluster_columns = [
            cluster,
            Column("Samples", "n_samples"),
            Column("Genes tested", "n_genes"),
            Column("Differential genes that persist", "n_persistent n_differential", format_ratio),
            Column("Seed control", "control_persistent_share", format_share),
            Column("Runs absent or not testable", "n_absent n_runs", format_ratio),
            Column("Not tested", "reason"),
        ]
        gene_columns = [
            Column("Gene", "gene", truncate_text),
            Column("Persists", "persists"),
            Column("Log2 fold change", "log2_fold"),
            Column("Higher in", "higher_in", truncate_text),
            Column("Lower in", "lower_in", truncate_text),
            Column("q", "q"),
            Column("Runs significant", "n_significant n_runs", format_ratio),
        ]
        contrast = f"The fold change is {self.design.format_contrast()}."
        note = (
            f"A gene persists if it is significant, with the same sign, in {MIN_PERSISTENCE:.0%} "
            f"of the runs. A run that cannot test the {self.noun} counts against its genes. A gene "
            "close to the threshold fails after small changes, as the seed control shows."
        )
        if not self.matches_labels:
            note += f" These are the tests of other labels ('{self.labels_name}')."
        title = "Differential genes"
        return ReportSection(
            "Does the differential expression persist?",
            [
                TableView(f"Every {self.noun}", self.list_worst_first(), cluster_columns),
                TableView(title, genes, [cluster, *gene_columns], contrast),
            ],
            note,
            TableView(title, genes, gene_columns, contrast),
        )
