"""A sweep that reruns the preprocessing, against a scanpy loop: docs/choosing-settings.md.

python benchmarks/search_refits.py
"""

from functools import partial

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from common import describe_machine, time_call
from labelled import read_dataset
from sklearn.metrics import adjusted_rand_score

import scstab
from scstab._runs.subsamples import SUBSAMPLE_FRACTION, SUBSAMPLE_RUN_COUNT, draw_subsamples

RESOLUTIONS = (0.2, 0.6, 1.0, 2.0)


def build_graph(counts: AnnData) -> AnnData:
    adata = counts.copy()
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    adata.raw = adata.copy()
    adata = adata[:, adata.var["highly_variable"]].copy()
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata)
    sc.pp.neighbors(adata)
    return adata


def run_loop(counts: AnnData, partitions: pd.DataFrame, aris: list[list[float]]) -> None:
    """Append, for each of the sweep's subsamples, its ARI with each of ``partitions``."""
    for mask in draw_subsamples(np.ones(counts.n_obs), SUBSAMPLE_FRACTION, SUBSAMPLE_RUN_COUNT, 0):
        subsample = build_graph(counts[mask])
        aris.append([])
        for resolution, column in zip(RESOLUTIONS, partitions, strict=True):
            sc.tl.leiden(subsample, resolution=resolution, flavor="igraph", n_iterations=2)
            aris[-1].append(adjusted_rand_score(partitions[column][mask], subsample.obs["leiden"]))


def main() -> None:
    counts = read_dataset("pbmc3k")
    adata = build_graph(counts)
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    options = {"resolutions": RESOLUTIONS, "null": False, "progress": False}
    scstab.tl.resolution_sweep(adata, n_runs=1, **options)  # loads the compiled code
    medians, seconds = {}, {}
    for embed in ("fixed", "standard"):
        seconds[embed] = time_call(
            partial(scstab.tl.resolution_sweep, adata, embed=embed, **options)
        )
        medians[embed] = scstab.get.sweep(adata)["ari_median"]
    print(scstab.get.sweep(adata).attrs["answer"])
    aris: list[list[float]] = []
    seconds["loop"] = time_call(partial(run_loop, counts, scstab.get.partitions(adata), aris))
    print("Median ARI", pd.DataFrame(medians).assign(loop=np.median(aris, axis=0)).round(3))
    print(pd.DataFrame(seconds, ["wall seconds", "CPU seconds"]).round(1))


if __name__ == "__main__":
    print(describe_machine(), flush=True)
    main()
