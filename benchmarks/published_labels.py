"""Two-level labels against a scanpy loop that reruns both levels: agreement and speed.

Usage: python benchmarks/published_labels.py [--no-speed | --no-agreement] [DATASET ...]

The T and NK cells of each dataset are subclustered. The other clusters are named by the majority
of the source's cell types, which merges some of them.
"""

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from anndata.acc import A
from common import describe_machine, format_outcome, time_call
from pipeline import (
    TIMED_LOOP_RUN_COUNT,
    TUTORIAL,
    Analysis,
    estimate_loop_time,
    read_counts,
)
from scipy.stats import fisher_exact

import scstab

MIN_JACCARD = 0.75
ALPHA = 0.05
SPEEDUP_TARGET = 15
SUBCLUSTER_RESOLUTION = 0.8


class TwoLevelAnalysis(NamedTuple):
    dataset: str
    parent: Analysis
    child: Analysis | None
    """The analysis of the second object, or ``None`` to subcluster with ``restrict_to``."""

    def subcluster(
        self, adata: AnnData, counts: AnnData, in_lineage: pd.Series, seed: int
    ) -> AnnData:
        """Return the subclustered cells: those of the clusters that are mostly ``in_lineage``."""
        shares = in_lineage.groupby(adata.obs["leiden"], observed=True).mean()
        clusters = list(shares.index[shares > 0.5])
        cell_mask = adata.obs["leiden"].isin(clusters)
        if self.child is not None:
            return self.child.run(counts[adata.obs_names[cell_mask]], seed)
        sc.tl.leiden(
            adata,
            resolution=SUBCLUSTER_RESOLUTION,
            restrict_to=("leiden", clusters),
            flavor="igraph",
            n_iterations=2,
            out=A.obs["subclusters"],
        )
        return AnnData(obs=adata.obs.loc[cell_mask, ["subclusters"]].set_axis(["leiden"], axis=1))


_CHILD = TUTORIAL._replace(
    genes={"n_top_genes": 1000}, n_comps=15, n_pcs=None, resolution=SUBCLUSTER_RESOLUTION
)
_PARENT = TUTORIAL._replace(n_comps=30, resolution=0.5)
ANALYSES = {
    "ifnb": TwoLevelAnalysis(
        "ifnb", _PARENT._replace(batch="condition"), _CHILD._replace(batch="condition")
    ),
    "zheng_sorted": TwoLevelAnalysis("zheng_sorted", _PARENT, _CHILD),
    "zheng_mix8": TwoLevelAnalysis("zheng_mix8", _PARENT, None),
}


def name_by_majority(clusters: pd.Series, labels: pd.Series) -> pd.Series:
    return clusters.map(pd.crosstab(clusters, labels).idxmax(axis=1)).astype(str)


def combine_levels(parent_labels: pd.Series, subset: AnnData) -> pd.Series:
    labels = parent_labels.astype(str)
    labels.update("T/NK " + subset.obs["leiden"].astype(str))
    return labels


def label_cells(analysis: TwoLevelAnalysis, counts: AnnData) -> tuple[AnnData, AnnData]:
    """Return the analysed cells with the labels ``"final"``, and the subclustered cells."""
    adata = analysis.parent.run(counts)
    cell_types = adata.obs.filter(regex="^cell_?type$").iloc[:, 0].astype(str)
    in_lineage = cell_types.str.contains(r"(?i)(?<![a-z])(?:t|nk)(?![a-z])|cytotoxic")
    subset = analysis.subcluster(adata, counts, in_lineage, 0)
    adata.obs["final"] = combine_levels(name_by_majority(adata.obs["leiden"], cell_types), subset)
    return adata, subset


def state_steps(analysis: TwoLevelAnalysis, adata: AnnData, subset: AnnData) -> None:
    if analysis.child is not None:
        scstab.tl.set_reference(adata, "final", steps=["leiden", (subset, "leiden")])


def count_loop_recoveries(
    analysis: TwoLevelAnalysis, counts: AnnData, scored: AnnData
) -> pd.Series:
    """Return in how many of the subsamples of ``scored`` scanpy recovers each label."""
    recoveries = []
    for seed, (_, partition) in enumerate(scstab.get.partitions(scored).items(), 1):
        published = scored.obs["final"][partition.notna()].astype(str)
        adata = analysis.parent.run(counts[published.index], seed)
        subset = analysis.subcluster(adata, counts, published.str.startswith("T/NK"), seed)
        labels = name_by_majority(combine_levels(adata.obs["leiden"], subset), published)
        jaccards = {
            label: ((published == label) & (labels == label)).sum()
            / ((published == label) | (labels == label)).sum()
            for label in published.unique()
        }
        recoveries.append(pd.Series(jaccards) >= MIN_JACCARD)
    return pd.DataFrame(recoveries).sum()


def report_agreement(name: str) -> None:
    analysis = ANALYSES[name]
    counts = read_counts(analysis.dataset)
    adata, subset = label_cells(analysis, counts)
    state_steps(analysis, adata, subset)
    scstab.tl.subsample(adata, "final", progress=False)
    table = scstab.get.clusters(adata, by="cluster")[["size", "n_runs", "n_recovered"]]
    table["loop"] = count_loop_recoveries(analysis, counts, adata)
    table["p"] = [
        fisher_exact([[actual, run_count - actual], [expected, run_count - expected]]).pvalue
        for _, run_count, actual, expected in table.itertuples(index=False)
    ]
    difference = (table["n_recovered"] - table["loop"]) / table["n_runs"]
    print(
        f"{table.round(3).to_string()}\n{name}: recovery_rate minus the loop's is "
        f"{difference.mean():+.3f} on average and at most {difference.abs().max():.2f} in size; "
        f"no label differs at {ALPHA} (Fisher's exact test, Bonferroni): "
        f"{format_outcome(table['p'].min() >= ALPHA / len(table))}",
        flush=True,
    )


def report_speed(name: str) -> None:
    analysis, stability = ANALYSES[name], partial(scstab.tl.stability, progress=False)
    counts = read_counts(analysis.dataset)
    adata, subset = label_cells(analysis, counts)

    def score_labels() -> AnnData:
        cells = adata.copy()
        state_steps(analysis, cells, subset)
        stability(cells, "final")
        return cells

    def score_steps() -> None:
        cells = adata.copy()
        stability(cells, "leiden")
        if analysis.child is not None:
            stability(subset, "leiden", copy=True)
            return
        parents = adata.obs["leiden"][subset.obs_names].unique()
        scstab.tl.set_reference(cells, "subclusters", restrict_to=("leiden", list(parents)))
        stability(cells, "subclusters")

    scored = score_labels()  # also compiles
    in_lineage = adata.obs["final"].str.startswith("T/NK")
    subcluster = partial(analysis.subcluster, adata.copy(), counts, in_lineage, 1)
    run_count = len(scstab.get.runs(scored))
    loop_seconds = (
        estimate_loop_time(analysis.parent, counts, scored)
        + run_count * time_call(subcluster, TIMED_LOOP_RUN_COUNT)
    )[0]
    seconds = np.array([[time_call(score_labels)[0], time_call(score_steps)[0]] for _ in range(3)])
    speedups, cost_ratios = loop_seconds / seconds[:, 0], seconds[:, 0] / seconds[:, 1]
    print(
        f"{name}: {run_count} runs in {np.median(seconds[:, 0]):.1f} s, loop {loop_seconds:.0f} s; "
        f"{', '.join(f'{speedup:.1f}×' for speedup in speedups)}, target {SPEEDUP_TARGET}×: "
        f"{format_outcome(speedups.min() >= SPEEDUP_TARGET)}\n"
        f"{name}: the steps one by one {np.median(seconds[:, 1]):.1f} s; "
        f"{', '.join(f'{ratio:.2f}' for ratio in cost_ratios)} of that, target 1: "
        f"{format_outcome(cost_ratios.max() <= 1)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", choices=ANALYSES)
    parser.add_argument("--no-speed", action="store_true")
    parser.add_argument("--no-agreement", action="store_true")
    options = parser.parse_args()
    print(describe_machine())
    for name in options.datasets or ANALYSES:
        if not options.no_agreement:
            report_agreement(name)
        if not options.no_speed:
            report_speed(name)


if __name__ == "__main__":
    main()
