"""What the default sweep answers under several seeds: see docs/choosing-settings.md.

python benchmarks/sweep_answers.py [known] [single] [generated]
"""

import sys
from collections import Counter

import numpy as np
import pandas as pd
from anndata import AnnData
from common import describe_machine
from labelled import LABEL_COLUMNS, compute_known_ari, compute_pca, load_labelled, read_dataset

import scstab

SEEDS = range(5)
SHAPES = {
    "Gaussian": lambda random, size: random.normal(size=size),
    "elongated": lambda random, size: random.normal(size=size) * np.geomspace(10, 1, size[1]),
    "skewed": lambda random, size: random.gamma(2, size=size),
    "uniform": lambda random, size: random.random(size),
    "curved": lambda random, size: (
        random.normal(size=size) + 8 * np.cos(random.uniform(0, 4, (size[0], 1)) + range(size[1]))
    ),
}


def run_sweep(adata: AnnData, **options: object) -> pd.Series | None:
    """Return the labels at the finest passing resolution, if any passes."""
    scstab.tl.resolution_sweep(adata, use_rep="X_pca", progress=False, **options)
    table = scstab.get.sweep(adata)
    column = table["column"].get(table.attrs["finest_passing"])
    return None if column is None else adata.obs[column]


def find_finest(adata: AnnData, random_state: int = 0) -> pd.Series | None:
    """Return what the default sweep does, at less cost.

    A resolution that fails with ``null=False`` also fails with the null, and resolutions do not
    affect each other. So the null runs only on the finest candidate, until one passes.
    """
    run_sweep(adata, null=False, random_state=random_state)
    for resolution in reversed(scstab.get.sweep(adata).attrs["candidates"]):
        labels = run_sweep(adata, resolutions=[resolution], random_state=random_state)
        if labels is not None:
            return labels
    return None


def format_counts(answers: list[pd.Series | None]) -> str:
    """Return ``9 (4), 10 (1)`` for nine clusters under four seeds, and ten under one."""
    counts = Counter(0 if labels is None else labels.nunique() for labels in answers)
    return ", ".join(f"{count or 'none'} ({times})" for count, times in sorted(counts.items()))


def measure_known() -> None:
    print("| Data | Known | Clusters (seeds) | ARI |")
    for name in LABEL_COLUMNS:
        adata = load_labelled(name)
        answers = [find_finest(adata, seed) for seed in SEEDS]
        aris = [compute_known_ari(adata, labels) for labels in answers if labels is not None]
        known_count, ari = adata.obs["known"].nunique(), pd.Series(aris, dtype=float).median()
        print(f"| `{name}` | {known_count} | {format_counts(answers)} | {ari:.2f} |", flush=True)


def measure_single() -> None:
    k562, blood, lines = map(read_dataset, ("k562", "zheng_sorted", "mixology_5cl"))
    populations = {
        "k562, 5,000 cells of batch 1": k562[k562.obs["batch"] == "prep_batch_1"][:5000],
        "zheng_sorted, B cells": blood[blood.obs["subpop"].str.startswith("B")],
    }
    for line, cells in lines.obs.groupby("cell_line").indices.items():
        populations[f"mixology_5cl, {line}"] = lines[cells]
    for name, counts in populations.items():
        adata = AnnData(obsm={"X_pca": compute_pca(counts, scaled=True)})
        print(name, format_counts([find_finest(adata, seed) for seed in SEEDS]), flush=True)


def measure_generated(draw_count: int = 10) -> None:
    print(f"| Shape | Of {draw_count}, pass | With null=False |")
    random = np.random.default_rng(7)
    for name, draw in SHAPES.items():
        passing = Counter()
        for _ in range(draw_count):
            size = int(200 * 15 ** random.random()), random.choice([2, 3, 5, 10, 20, 50])
            adata = AnnData(obsm={"X_pca": draw(random, size)})
            if run_sweep(adata, null=False) is not None:
                passing.update(without_null=1, default=int(find_finest(adata) is not None))
        print(f"| {name} | {passing['default']} | {passing['without_null']} |", flush=True)


if __name__ == "__main__":
    benchmarks = {"known": measure_known, "single": measure_single, "generated": measure_generated}
    print(describe_machine(), flush=True)
    for benchmark in sys.argv[1:] or benchmarks:
        benchmarks[benchmark]()
