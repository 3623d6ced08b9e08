"""The error rate, the power and the cost of the split test, and the artefact screen.

python benchmarks/boundaries.py [nulls] [power] [artefacts] [speed]

The datasets are those of clustered.py. The test was shaped on the null designs with other seeds,
and without the datasets of ``HELD_OUT``.
"""

import sys
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData, concat
from clustered import (
    add_clusters,
    add_graph,
    list_null_designs,
    load_cached,
    load_labelled_expression,
    load_null,
    preprocess_counts,
)
from common import add_leiden, describe_machine, time_call
from labelled import LABEL_COLUMNS, read_dataset
from scipy import sparse
from scipy.stats import false_discovery_control, ttest_ind_from_stats

import scstab
from scstab._analyses.boundaries.evidence import ALPHA, read_sampled_expression, run_pair_tests
from scstab._core.labels import encode_labels
from scstab._kernels.principal_components import compute_pca

NULL_SEED, MIN_CELLS = 100, 30
PLANTED_COUNT, DOUBLET_COUNT, DONOR_COUNT = 150, 30, 8
DEVELOPMENT, HELD_OUT = ("zheng_mix8", "mixology_5cl"), ("zheng_sorted", "rnamix")
"""Their labels are independent of the expression: sorted, genotyped or pipetted."""


def read_boundaries(adata: AnnData, labels: str = "leiden") -> pd.DataFrame:
    scstab.tl.boundaries(adata, labels, n_jobs=1)
    return scstab.get.boundaries(adata, labels)


def run_marker_tests(adata: AnnData, pairs: pd.DataFrame) -> np.ndarray:
    """Return each pair's lowest Bonferroni-corrected p-value of Welch's t-test of each gene."""
    values, moments = adata.X[:, adata.var["highly_variable"].to_numpy()], {}
    for name, cells in adata.obs.groupby("leiden").indices.items():
        rows = values[cells].toarray()
        moments[name] = rows.mean(axis=0), rows.std(axis=0, ddof=1), len(cells)
    with np.errstate(all="ignore"):
        p_values = [
            np.nanmin(ttest_ind_from_stats(*moments[first], *moments[second], equal_var=False)[1])
            for first, second in zip(pairs["cluster"], pairs["other"], strict=True)
        ]
    return np.minimum(values.shape[1] * np.array(p_values), 1)


def measure_nulls() -> None:
    """Print how often a split of one population, clustered at resolution 1, is significant."""
    rows = {}
    for design in list_null_designs(NULL_SEED):
        adata = add_clusters(load_null(design), resolution=1)
        pairs = read_boundaries(adata)
        marker_p_values = run_marker_tests(adata, pairs)
        rows[design.name] = {
            "pairs": len(pairs),
            "p": (pairs["p"] < ALPHA).sum(),
            "any_q": (pairs["q"] < ALPHA).any(),
            "technical": (pairs["evidence"] == "technical").sum(),
            "marker_p": (marker_p_values < ALPHA).sum(),
            "marker_any_q": len(pairs) > 0
            and false_discovery_control(marker_p_values).min() < ALPHA,
        }
    table = pd.DataFrame.from_dict(rows, orient="index").astype(int)
    print(
        table.to_string(), f"\nTotal of {len(table)} designs: {table.sum().to_dict()}", flush=True
    )


def count_replicated_subsets(adata: AnnData, labels: str, pairs: pd.DataFrame) -> int:
    """Count the pairs that replicate with only ``MIN_CELLS`` cells of each label."""
    shuffled = adata.obs[labels].sample(frac=1, random_state=0)
    subset = encode_labels(
        adata.obs[labels].where(shuffled.groupby(shuffled).cumcount() < MIN_CELLS)
    )
    codes = pd.Index(subset.names).get_indexer
    table = pd.DataFrame({"first": codes(pairs["cluster"]), "second": codes(pairs["other"])})
    expression = read_sampled_expression(adata, subset, None, None, 0)
    p_values = run_pair_tests(table, subset, expression, [], n_jobs=1)["p"].fillna(1)
    return (false_discovery_control(p_values) < ALPHA).sum() if len(pairs) else 0


def measure_power() -> None:
    """Print how many adjacent pairs of different known types, of 30 cells or more, replicate."""
    rows = {}
    for name, scaled in product((*DEVELOPMENT, *HELD_OUT), (False, True)):
        adata = load_labelled_expression(name, scaled=scaled)
        for resolution in (1, 2, None):
            labels = "known" if resolution is None else "leiden"
            pairs = read_boundaries(add_clusters(adata, resolution or 1), labels)
            counts = pd.crosstab(adata.obs[labels].astype(str), adata.obs["known"])
            types = counts.idxmax(axis=1)[counts.sum(axis=1) >= MIN_CELLS]
            first, second = (pairs[side].map(types).astype(object) for side in ("cluster", "other"))
            pairs = pairs[first.notna() & second.notna() & (first != second)]
            rows[labels, name, scaled, resolution or 0] = {
                "pairs": len(pairs),
                "replicated": (pairs["q"] < ALPHA).sum(),
                "with_exactly_30_cells": count_replicated_subsets(adata, labels, pairs),
            }
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(table.groupby(level=[0, 1], sort=False).sum().sort_index(level=0, sort_remaining=False))


def plant_artefacts(counts: AnnData) -> AnnData:
    """Add doublets of two types, cells with 15% of their counts, and one donor's shifted cells."""
    generator = np.random.default_rng(0)
    types = counts.obs["celltype"].astype(str).str.lower()

    def draw_cells(pattern: str) -> np.ndarray:
        cells = generator.choice(
            np.flatnonzero(types.str.contains(pattern, na=False)), PLANTED_COUNT
        )
        return counts.X[cells].toarray().astype(int)

    effects = np.minimum(generator.lognormal(0, 1, counts.n_vars), 2) / 2
    planted = {
        # Scrublet takes a kind of doublet for a cell type if it is far more frequent than chance.
        "doublets": (draw_cells("cd14") + draw_cells("naive|memory"))[:DOUBLET_COUNT],
        "low depth": generator.binomial(draw_cells("memory"), 0.15),
        "one donor": generator.binomial(draw_cells("naive") + draw_cells("naive"), effects),
    }
    parts = {
        name: AnnData(sparse.csr_matrix(values, dtype=np.float32), var=counts.var)
        for name, values in planted.items()
    }
    return concat({"": counts, **parts}, label="planted", index_unique="-", merge="same")


def screen_counts(adata: AnnData, *, scaled: bool) -> pd.DataFrame:
    """Add scanpy's QC columns and random donors, cluster, and return the table of labels.

    Each kind of planted cell is a label of its own, since Leiden does not always isolate it.
    """
    planted = adata.obs.get("planted", pd.Series("", adata.obs_names)).astype(str)
    donors = np.random.default_rng(1).integers(DONOR_COUNT, size=adata.n_obs)
    adata.obs["donor"] = pd.Categorical(np.where(planted == "one donor", 0, donors))
    symbols = adata.var.get("symbol", adata.var_names.to_series())
    adata.var["mt"] = symbols.str.startswith("MT-").to_numpy(bool)
    sc.pp.calculate_qc_metrics(adata, qc_vars=["mt"], percent_top=None, out=False)
    sc.pp.scrublet(adata, threshold=0.25, use_approx_neighbors=False, verbose=False)
    add_leiden(preprocess_counts(adata, scaled=scaled))
    scstab.tl.seed(adata, n_runs=1, engine="fast", progress=False)
    adata.obs["label"] = planted.where(planted != "", adata.obs["leiden"].astype(str))
    return scstab.get.clusters(adata, by="cluster", annotation="label")


def measure_artefacts() -> None:
    """Print the flagged labels of the sorted populations, and of data with planted artefacts."""
    for name in ("zheng_mix8", "zheng_sorted"):
        print_flags(name, screen_counts(read_dataset(name), scaled=True))
    for name in ("zheng_sorted", "pbmc3k"):
        measure_planted(name)


def measure_planted(name: str) -> None:
    counts = read_dataset(name)
    counts.obs["celltype"] = counts.obs[LABEL_COLUMNS[name]]
    print_flags(f"{name}, planted", screen_counts(plant_artefacts(counts), scaled=False))


def print_flags(title: str, table: pd.DataFrame) -> None:
    flagged = table["artefact"][table["artefact"] != ""]
    print(f"{title}: {len(flagged)} of {len(table)} flagged, {flagged.to_dict()}", flush=True)


def resample_cells(cell_count: int) -> AnnData:
    """Return cells of ``pbmc3k`` in its variable genes, each a thinned sum of two neighbours."""
    source, generator = load_labelled_expression("pbmc3k", scaled=False), np.random.default_rng(0)
    counts = read_dataset("pbmc3k").X[:, source.var["highly_variable"].to_numpy()]
    cells = generator.integers(source.n_obs, size=cell_count)
    neighbors = source.obsp["distances"].indices.reshape(source.n_obs, -1)
    values = counts[cells] + counts[neighbors[cells, generator.integers(14, size=cell_count)]]
    values.data = generator.binomial(values.data.astype(int), 0.5).astype(np.float32)
    values.eliminate_zeros()
    adata = AnnData(values)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.obsm["X_pca"] = compute_pca(adata.X, 30)
    return add_graph(adata)


def measure_speed(sizes: tuple[int, ...] = (3_000, 30_000, 200_000)) -> None:
    """Print the time of ``tl.boundaries``, against ``stability`` at its cheapest: on fixed PCs."""
    run = partial(scstab.tl.stability, embed="fixed", engine="fast", progress=False)
    run(add_leiden(load_labelled_expression("rnamix", scaled=True)))  # loads the compiled code
    for size in sizes:
        adata = load_cached(f"resampled_{size}", lambda size=size: add_leiden(resample_cells(size)))
        without_expression = adata.copy()
        without_expression.X = None
        rest = time_call(partial(run, without_expression))
        tests = time_call(partial(scstab.tl.boundaries, adata, "leiden"), repeats=3)
        print(
            f"{size:,} cells, {len(scstab.get.boundaries(adata, 'leiden'))} pairs: "
            "{:.2f} s and {:.2f} CPU-s, which is {:.2f} and {:.2f} of stability without it".format(
                *tests, *tests / rest
            ),
            flush=True,
        )


if __name__ == "__main__":
    benchmarks = {
        "nulls": measure_nulls,
        "power": measure_power,
        "artefacts": measure_artefacts,
        "speed": measure_speed,
    }
    print(describe_machine(), flush=True)
    for benchmark in sys.argv[1:] or benchmarks:
        benchmarks[benchmark]()
