"""``stability`` on SNN and bbknn graphs of ``melanoma_16k``, against a loop of the same runs.

The loop builds a graph only for the runs that need a new one, and clusters with ``sc.tl.leiden``.
scanpy has no SNN graph, so that is a sparse product of scikit-learn's exact kNN matrix. Runs of
equal work, such as the 20 subsamples, are timed once and multiplied, unless ``--all-runs`` is set.
The ``seurat`` row has Seurat's Louvain instead, for which the loop keeps the best of 10 starts of
igraph's Louvain, without Seurat's further iterations. Its reference labels need those iterations,
so they come from the kernels. scstab's time is the whole call, with
recipe recovery and SNC.

python benchmarks/graphs.py [ROW ...] [--repeats N] [--all-runs] [--engine fast]
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import igraph
import numpy as np
import scanpy as sc
from anndata import AnnData
from anndata.acc import A
from common import describe_machine, format_outcome, load_dataset, measure_median_seconds, time_call
from scipy import sparse
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import scstab
from scstab._kernels.graph import graph_from_sparse
from scstab._kernels.leiden import run_leiden as run_kernel

TARGET_RATIO = 20


def add_snn(adata: AnnData, n_pcs: int | None = None, n_neighbors: int = 20) -> None:
    knn = kneighbors_graph(
        adata.obsm["X_pca"][:, :n_pcs], n_neighbors, include_self=True, n_jobs=-1
    )
    snn = knn @ knn.T
    snn.data /= 2 * n_neighbors - snn.data
    snn.data[snn.data < 1 / 15] = 0
    snn.eliminate_zeros()
    adata.obsp["connectivities"] = snn


def add_bbknn(
    batch: str, adata: AnnData, n_pcs: int | None = None, n_neighbors: int | None = None
) -> None:
    per_batch = n_neighbors // adata.obs[batch].nunique() if n_neighbors else 3
    sc.pp.bbknn(adata, per_batch, n_pcs, batch=A.obs[batch], use=A.obsm["X_pca"])


def run_leiden(adata: AnnData, resolution: float, seed: int) -> None:
    graph = A.obsp["connectivities"]
    sc.tl.leiden(adata, resolution, use=graph, flavor="igraph", n_iterations=2, random_state=seed)


def run_louvain(adata: AnnData, resolution: float, seed: int) -> None:
    edges = sparse.tril(adata.obsp["connectivities"], -1)
    graph = igraph.Graph(adata.n_obs, np.column_stack([edges.row, edges.col]))
    random.seed(int(seed))
    starts = (graph.community_multilevel(edges.data, resolution=resolution) for _ in range(10))
    best = max(starts, key=lambda clustering: clustering.modularity)
    adata.obs["seurat_clusters"] = np.array(best.membership).astype(str)


def add_seurat_clusters(adata: AnnData, resolution: float, seed: int) -> None:
    graph = graph_from_sparse(sparse.tril(adata.obsp["connectivities"], -1, "csr"))
    clusters = run_kernel(graph, resolution, n_iterations=10, seed=seed, refined=False, n_starts=10)
    adata.obs["seurat_clusters"] = clusters.astype(str)


class Workflow(NamedTuple):
    add_graph: Callable[..., None]
    cluster: Callable[[AnnData, float, int], None] = run_leiden
    column: str = "leiden"
    resolution: float = 1.0
    add_reference: Callable[[AnnData, float, int], None] = run_leiden


ROWS = {
    "snn": Workflow(add_snn),
    "seurat": Workflow(add_snn, run_louvain, "seurat_clusters", 0.8, add_seurat_clusters),
    "bbknn_48_samples": Workflow(partial(add_bbknn, "sample")),
    "bbknn_2_conditions": Workflow(partial(add_bbknn, "condition")),
}


def repeat_run(adata: AnnData, workflow: Workflow, row: dict, cell_mask: np.ndarray) -> float:
    """Make one row of ``get.runs`` with scanpy, and return its ARI with the reference."""
    cells = AnnData(obs=adata.obs[cell_mask], obsm={"X_pca": adata.obsm["X_pca"][cell_mask]})
    if row["parameter"] in ("n_pcs", "n_neighbors"):
        workflow.add_graph(cells, **{row["parameter"]: int(row["value"])})
    elif not cell_mask.all():
        workflow.add_graph(cells)
    else:
        cells.obsp["connectivities"] = adata.obsp["connectivities"]
    resolution = float(row["value"]) if row["parameter"] == "resolution" else workflow.resolution
    workflow.cluster(cells, resolution, row["seed"])
    return adjusted_rand_score(adata.obs[workflow.column][cell_mask], cells.obs[workflow.column])


def time_loop(adata: AnnData, scored: AnnData, workflow: Workflow, *, all_runs: bool) -> float:
    runs, partitions = scstab.get.runs(scored), scstab.get.partitions(scored, controls=True)
    rebuilds = runs["parameter"].isin(["n_pcs", "n_neighbors", "fraction"])
    workloads = (runs["parameter"] + runs["value"]).where(rebuilds, "stored graph")
    seconds = 0.0
    for _, group in runs.groupby(runs.index if all_runs else workloads):
        name = group.index[-1]
        cell_mask = partitions[name].notna().to_numpy()
        call = partial(repeat_run, adata, workflow, dict(group.loc[name]), cell_mask)
        seconds += len(group) * time_call(call)[0]
    return seconds


def measure_row(name: str, repeats: int, engine: str, *, all_runs: bool) -> None:
    adata, workflow = load_dataset("melanoma_16k"), ROWS[name]
    workflow.add_graph(adata)
    workflow.add_reference(adata, workflow.resolution, 0)
    run_stability = partial(scstab.tl.stability, engine=engine, progress=False)
    scored = run_stability(adata, copy=True)  # This also loads the compiled kernels.
    print(f"{name}: {len(scstab.get.runs(scored))} runs")
    for _ in range(repeats):  # Each repeat times both sides, since the machine's speed drifts.
        loop_seconds = time_loop(adata, scored, workflow, all_runs=all_runs)
        seconds = measure_median_seconds(run_stability, adata.copy, 3)
        ratio = loop_seconds / seconds
        print(
            f"  scstab {seconds:.2f} s, loop {loop_seconds:.1f} s: {ratio:.1f}×, "
            f"target {TARGET_RATIO}×, {format_outcome(ratio >= TARGET_RATIO)}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", choices=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--all-runs", action="store_true")
    parser.add_argument("--engine", default="auto")
    arguments = parser.parse_args()
    print(describe_machine(), flush=True)
    for row_name in arguments.rows or ROWS:
        measure_row(row_name, arguments.repeats, arguments.engine, all_runs=arguments.all_runs)
