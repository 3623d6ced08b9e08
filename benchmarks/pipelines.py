"""Untidy scanpy analyses: the default subsamples against true reruns on the same cells.

Usage: python benchmarks/pipelines.py [--dataset NAME] [--runs N] [ANALYSIS ...]

Each analysis is an ordinary scanpy script, of which scstab sees only the final object. A true rerun
repeats the script on the counts of a subsample. The datasets are read from ``SCSTAB_DATA``.
"""

import argparse
import time
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from anndata.acc import A
from common import format_outcome, measure_median_seconds
from pipeline import read_counts
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import scstab

type Analysis = Callable[[AnnData], AnnData]

MAX_ARI_DIFFERENCE = 0.05
MAX_INFERENCE_RATIO = 2
CELL_COUNT, GENE_COUNT = 1500, 4000
BATCH_COLUMNS = {"ifnb": "condition", "mixology_5cl": "batch"}


def load_counts(name: str) -> AnnData:
    """Return a sample of the cells and genes, with a batch column and the usual QC columns."""
    adata, generator = read_counts(name), np.random.default_rng(0)
    adata = adata[np.sort(generator.permutation(adata.n_obs)[:CELL_COUNT])].copy()
    sc.pp.filter_genes(adata, min_cells=20)
    adata = adata[:, np.sort(generator.permutation(adata.n_vars)[:GENE_COUNT])].copy()
    adata.obs["batch"] = adata.obs[BATCH_COLUMNS[name]]
    totals = pd.Series(np.asarray(adata.X.sum(axis=0)).ravel(), adata.var_names)
    adata.var["abundant"] = totals.rank(ascending=False) <= 40
    sc.pp.calculate_qc_metrics(adata, qc_vars=["abundant"], percent_top=None, inplace=True)
    return adata


def normalize(adata: AnnData, target_sum: float | None = 1e4) -> AnnData:
    sc.pp.normalize_total(adata, target_sum=target_sum)
    sc.pp.log1p(adata)
    return adata


def cluster(adata: AnnData, resolution: float = 0.8, **options: object) -> AnnData:
    sc.pp.neighbors(adata, **options)
    sc.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2)
    return adata


def run_combat_before_selection(adata: AnnData) -> AnnData:
    adata.raw = normalize(adata).copy()
    sc.pp.combat(adata, A.obs["batch"])
    sc.pp.highly_variable_genes(adata, n_top_genes=800)
    sc.pp.pca(adata, 25)
    return cluster(adata)


def run_combat_of_all_genes(adata: AnnData) -> AnnData:
    log_values = normalize(adata, None).X.copy()
    sc.pp.highly_variable_genes(adata, flavor="cell_ranger", n_top_genes=1200)
    sc.pp.combat(adata, A.obs["batch"])
    sc.pp.scale(adata, max_value=6)
    sc.pp.pca(adata, 30)
    adata.X = log_values
    return cluster(adata, n_pcs=20)


def run_regression_of_scores(adata: AnnData) -> AnnData:
    adata.layers["lognorm"] = normalize(adata).X.copy()
    for name, start in (("S_score", 0), ("G2M_score", 1)):
        genes = adata.var_names[adata.var["abundant"]][start::2]
        adata.obs[name] = np.asarray(adata[:, genes].X.mean(axis=1)).ravel()
    sc.pp.highly_variable_genes(adata, min_mean=0.05, max_mean=4, min_disp=0.3)
    sc.pp.regress_out(adata, [A.obs[x] for x in ("S_score", "G2M_score", "log1p_total_counts")])
    sc.pp.scale(adata)
    sc.pp.pca(adata, 40)
    adata.X = adata.layers.pop("lognorm")
    return cluster(adata, n_pcs=25)


def run_pearson_recipe(adata: AnnData) -> AnnData:
    sc.experimental.pp.highly_variable_genes(adata, flavor="pearson_residuals", n_top_genes=700)
    adata.raw = adata.copy()
    adata = adata[:, adata.var["highly_variable"]].copy()
    sc.experimental.pp.normalize_pearson_residuals(adata)
    sc.pp.pca(adata, 30)
    return cluster(adata)


def run_renormalized_subset(adata: AnnData) -> AnnData:
    adata.raw = adata.copy()
    sc.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=1000, subset=True)
    sc.pp.scale(normalize(adata, None), max_value=10)
    sc.pp.pca(adata, 30)
    return cluster(adata, n_neighbors=20)


def run_square_root_without_first_pc(adata: AnnData) -> AnnData:
    adata.layers["umi"] = adata.X.copy()
    sc.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=1500, batch=A.obs["batch"])
    sc.pp.normalize_total(adata, target_sum=5000)
    adata.X = adata.X.sqrt()
    sc.pp.pca(adata, 21)
    adata.obsm["X_pca"] = adata.obsm["X_pca"][:, 1:].copy()
    adata.varm["PCs"] = adata.varm["PCs"][:, 1:].copy()
    return cluster(adata)


def run_edited_genes_with_harmony(adata: AnnData) -> AnnData:
    sc.pp.normalize_total(adata, target_sum=1e4, exclude_highly_expressed=True)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=900)
    adata.var["highly_variable"] &= ~adata.var["abundant"]
    adata.var.loc[adata.var_names[::400], "highly_variable"] = True
    sc.pp.pca(adata, 20)
    sc.pp.harmony_integrate(adata, A.obs["batch"], theta=1, rng=1)
    return cluster(adata, use=A.obsm["pca_harmony"])


def run_late_quality_filter(adata: AnnData) -> AnnData:
    adata.raw = normalize(adata).copy()
    sc.pp.highly_variable_genes(adata, n_top_genes=1000, subset=True)
    sc.pp.regress_out(adata, [A.obs["total_counts"]])
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, 30)
    adata = adata[adata.obs["pct_counts_abundant"].rank(pct=True) < 0.95].copy()
    return cluster(adata)


def run_scaling_before_regression(adata: AnnData) -> AnnData:
    adata.layers["counts"] = adata.X.copy()
    sc.pp.highly_variable_genes(normalize(adata, 2e4), n_top_genes=600, batch=A.obs["batch"])
    sc.pp.scale(adata, max_value=8)
    sc.pp.regress_out(adata, [A.obs["batch"]])
    sc.pp.pca(adata, 15, svd_solver="randomized")
    return cluster(adata, 0.5)


def run_exported_object(adata: AnnData) -> AnnData:
    """The export keeps the counts, the PCs and the graph, but no record and no loadings."""
    counts = adata.X.copy()
    sc.pp.highly_variable_genes(normalize(adata, 1e5), n_top_genes=1100)
    sc.pp.scale(adata, max_value=5)
    sc.pp.pca(adata, 20)
    cluster(adata)
    var = pd.DataFrame({"feature_selected": adata.var["highly_variable"]})
    return AnnData(sparse.csr_matrix(counts), adata.obs, var, obsm=adata.obsm, obsp=adata.obsp)


ANALYSES: dict[str, Analysis] = {
    name.removeprefix("run_"): value for name, value in globals().items() if name.startswith("run_")
}


def score_subsamples(
    adata: AnnData, labels: str, rerun: Callable[[pd.Index], pd.Series], run_count: int
) -> tuple[float, float]:
    """Return the mean ARI of scstab's subsamples, and of ``rerun`` without the same cells."""
    scstab.tl.subsample(adata, labels, n_runs=run_count, n_jobs=1, progress=False)
    partitions, rerun_scores = scstab.get.partitions(adata, labels), []
    for _, partition in partitions.items():
        clusters = rerun(adata.obs_names[partition.isna()])
        shared = clusters.index.intersection(adata.obs_names)
        rerun_scores.append(adjusted_rand_score(adata.obs[labels][shared], clusters[shared]))
    scores = scstab.get.runs(adata, labels)["ari"][partitions.columns]
    return float(scores.mean()), float(np.mean(rerun_scores))


def report_agreement(name: str, counts: AnnData, run_count: int) -> bool:
    def rerun(omitted: pd.Index) -> pd.Series:
        return ANALYSES[name](counts[~counts.obs_names.isin(omitted)].copy()).obs["leiden"]

    start, adata = time.process_time(), ANALYSES[name](counts.copy())
    own_seconds = time.process_time() - start
    score, rerun_score = score_subsamples(adata, "leiden", rerun, run_count)
    is_met = abs(score - rerun_score) <= MAX_ARI_DIFFERENCE
    stages = scstab.get.pipeline(adata).preprocessing.values()
    print(
        f"{name:30} scstab {score:.3f}, reruns {rerun_score:.3f}: {format_outcome(is_met)} "
        f"(one pass: CPU {own_seconds:.1f} s)\n    {'; '.join(x.describe() for x in stages)}",
        flush=True,
    )
    return is_met


def report_inference() -> None:
    """Print the time of inferring each analysis, as a multiple of the analysis's own time."""
    counts = load_counts("ifnb")
    with warnings.catch_warnings(action="ignore"):
        for name, analysis in ANALYSES.items():
            adata = analysis(counts.copy())
            scstab.get.pipeline(adata)  # Both sides are now compiled.
            own_seconds = measure_median_seconds(analysis, counts.copy, 3)
            seconds = measure_median_seconds(scstab.get.pipeline, adata.copy, 3)
            ratio = seconds / own_seconds
            print(
                f"{name:30} inference {seconds:.2f} s, own {own_seconds:.2f} s; {ratio:.2f}×, "
                f"limit {MAX_INFERENCE_RATIO}×: {format_outcome(ratio <= MAX_INFERENCE_RATIO)}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("analyses", nargs="*", choices=ANALYSES)
    parser.add_argument("--dataset", choices=BATCH_COLUMNS, default="ifnb")
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = load_counts(options.dataset)
    results = [report_agreement(x, counts, options.runs) for x in options.analyses or ANALYSES]
    print(f"{sum(results)} of {len(results)} are within {MAX_ARI_DIFFERENCE}.")


if __name__ == "__main__":
    main()
