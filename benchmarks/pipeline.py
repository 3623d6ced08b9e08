"""The default call against a scanpy loop that reruns the whole pipeline: agreement and speed.

Usage: python benchmarks/pipeline.py [ROW ...]

A row is ``agreement``, the name of one of its datasets, a key of ``SPEED_ROWS``, ``scale`` or
``atlas``. By default all are run.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData, read_h5ad
from anndata.acc import A
from common import Cost, call_in_new_process, describe_machine, format_outcome, measure, time_call
from sklearn.metrics import adjusted_rand_score

import scstab

MAX_ARI_DIFFERENCE = 0.03
TIMED_LOOP_RUN_COUNT = 3
COMPILATION_CELL_COUNT = 9_000
"""Enough for scanpy to use, and so compile, its approximate neighbour search."""
SCALE_CELL_COUNT, SCALE_GENE_COUNT = 200_000, 2_000
ATLAS_SAMPLE_COUNT = 50


class Analysis(NamedTuple):
    """The settings of a user's scanpy analysis."""

    target_sum: float | None = 1e4
    log_base: float | None = None
    genes: dict[str, Any] | None = None
    subset_genes: bool = False
    """Whether ``.X`` keeps only the selected genes, and ``.raw`` all of them."""
    regresses_depth: bool = False
    scale: dict[str, Any] | None = None
    n_comps: int = 50
    batch: str | None = None
    n_pcs: int | None = None
    n_neighbors: int = 15
    resolution: float = 1.0

    def compute_pca(self, counts: AnnData) -> AnnData:
        adata = counts.copy()
        adata.layers["counts"] = adata.X.copy()
        adata.obs["total_counts"] = np.asarray(adata.X.sum(axis=1)).ravel()
        sc.pp.normalize_total(adata, target_sum=self.target_sum)
        sc.pp.log1p(adata, base=self.log_base)
        if self.genes is not None:
            use = A.layers["counts"] if "v3" in self.genes.get("flavor", "") else None
            sc.pp.highly_variable_genes(adata, use=use, **self.genes)
        if self.subset_genes:
            adata.raw = adata
            adata = adata[:, adata.var["highly_variable"]].copy()
        if self.regresses_depth:
            sc.pp.regress_out(adata, [A.obs["total_counts"]])
        if self.scale is not None:
            sc.pp.scale(adata, **self.scale)
        sc.pp.pca(adata, n_comps=self.n_comps)
        return adata

    def integrate(self, adata: AnnData, seed: int) -> None:
        if self.batch is not None:
            sc.pp.harmony_integrate(adata, A.obs[self.batch], rng=seed)

    def build_graph(self, adata: AnnData) -> None:
        use = A.obsm["X_pca" if self.batch is None else "pca_harmony"]
        sc.pp.neighbors(adata, n_neighbors=self.n_neighbors, n_pcs=self.n_pcs, use=use)

    def cluster(self, adata: AnnData) -> None:
        sc.tl.leiden(adata, resolution=self.resolution, flavor="igraph", n_iterations=2)

    def run(self, counts: AnnData, seed: int = 0) -> AnnData:
        adata = self.compute_pca(counts)
        self.integrate(adata, seed)
        self.build_graph(adata)
        self.cluster(adata)
        return adata


TUTORIAL = Analysis(
    genes={"n_top_genes": 2000}, subset_genes=True, scale={"max_value": 10}, n_pcs=30
)
ANALYSES = {
    "zheng_sorted": TUTORIAL,
    "ifnb": TUTORIAL._replace(n_comps=30, batch="condition"),
    "pbmc3k": Analysis(genes={}, subset_genes=True, scale={}, n_pcs=40, n_neighbors=10),
    "zheng_mix8": Analysis(
        None, genes={"flavor": "seurat_v3", "n_top_genes": 1500}, n_comps=25, n_neighbors=20
    ),
    "mixology_5cl": Analysis(
        1e6,
        log_base=2,
        genes={"flavor": "cell_ranger", "n_top_genes": 1000, "batch": A.obs["batch"]},
        scale={"max_value": 5},
        n_comps=20,
        batch="batch",
    ),
    "endocrine": Analysis(
        5000, scale={"zero_center": False, "max_value": 6}, n_comps=15, resolution=0.6
    ),
    "paul15": Analysis(None, log_base=10, genes={"n_top_genes": 150}, n_comps=20, resolution=0.8),
    "rnamix": Analysis(
        1e5,
        genes={"flavor": "seurat_v3_paper", "n_top_genes": 800},
        scale={"max_value": 8},
        n_comps=12,
        resolution=1.5,
    ),
}


def read_counts(name: str) -> AnnData:
    if "SCSTAB_DATA" not in os.environ:
        raise SystemExit("Set SCSTAB_DATA to the directory of the real datasets.")
    adata = read_h5ad(Path(os.environ["SCSTAB_DATA"]) / f"{name}.h5ad")
    adata.obsm = {}
    return adata


def report_agreement(name: str) -> None:
    """Print the median ARI of the default subsamples, and of scanpy on the same cells."""
    analysis, counts = ANALYSES[name], read_counts(name)
    adata = analysis.run(counts)
    scores = {}
    for embed in ("fixed", "auto"):
        scstab.tl.stability(adata, perturbations="subsample", embed=embed, progress=False)
        scores[embed] = scstab.get.runs(adata)["ari"]
    loop_scores = {}
    for seed, (run, partition) in enumerate(scstab.get.partitions(adata).items(), 1):
        cell_mask = partition.notna().to_numpy()
        labels = analysis.run(counts[cell_mask], seed).obs["leiden"]
        loop_scores[run] = adjusted_rand_score(adata.obs["leiden"][cell_mask], labels)
    medians = {embed: values[list(loop_scores)].median() for embed, values in scores.items()}
    loop_median = statistics.median(loop_scores.values())
    difference = medians["auto"] - loop_median
    print(
        f"{name:13} scstab {medians['auto']:.3f}, loop {loop_median:.3f}, fixed coordinates "
        f"{medians['fixed']:.3f}; difference {difference:+.3f}, target {MAX_ARI_DIFFERENCE}: "
        f"{format_outcome(abs(difference) <= MAX_ARI_DIFFERENCE)}\n"
        f"{'':13} {scstab.get.summary(adata).loc['subsample', 'held_fixed']}"
    )


def estimate_loop_time(analysis: Analysis, counts: AnnData, scored: AnnData) -> np.ndarray:
    """Return the time that scanpy needs for the runs in ``scored``, from a few of each kind."""
    time_step = partial(time_call, repeats=TIMED_LOOP_RUN_COUNT)
    cell_mask = scstab.get.partitions(scored)["subsample_00"].notna().to_numpy()
    adata = analysis.run(counts)
    subsample = time_step(lambda: analysis.run(counts[cell_mask]))
    pca = time_step(lambda: analysis.compute_pca(counts))
    harmony = time_step(lambda: analysis.integrate(adata, 1))
    graph = time_step(lambda: analysis.build_graph(adata))
    leiden = time_step(lambda: analysis.cluster(adata))
    run_counts = scstab.get.runs(scored)["perturbation"].value_counts()
    # The refitted control needs one PCA, and a graph for each Harmony seed or else one.
    harmony_count = run_counts["control_refit"] if analysis.batch else 0
    graph_count = run_counts.reindex(["representation", "n_neighbors"]).sum() + max(
        1, harmony_count
    )
    leiden_count = run_counts.sum() - run_counts["subsample"]
    return (
        run_counts["subsample"] * subsample
        + pca
        + harmony_count * harmony
        + graph_count * graph
        + leiden_count * leiden
    )


def report_speed(name: str, analysis: Analysis, tool: Callable[..., Any], target: float) -> None:
    counts = read_counts(name)
    adata = analysis.run(counts)

    def call() -> AnnData:
        scstab.tl.clear(adata, everything=True)  # so that every call infers the pipeline
        tool(adata, progress=False)
        return adata

    scored = call().copy()  # also compiles
    # Each repeat times both sides, since the machine's speed drifts.
    timings = np.array(
        [
            [estimate_loop_time(analysis, counts, scored), time_call(call, TIMED_LOOP_RUN_COUNT)]
            for _ in range(3)
        ]
    )
    ratios = timings[:, 0, 0] / timings[:, 1, 0]
    loop, (wall, cpu) = np.median(timings, axis=0)
    print(
        f"{name:13} {len(scstab.get.runs(scored))} runs: scstab {wall:.1f} s (CPU {cpu:.1f} s), "
        f"loop {loop[0]:.0f} s (CPU {loop[1]:.0f} s); "
        f"{', '.join(f'{ratio:.1f}×' for ratio in ratios)}, target {target}×: "
        f"{format_outcome(min(ratios) >= target)}"
    )


def draw_large_counts(cell_count: int) -> AnnData:
    """Return cells that each pool half the molecules of two similar cells of ``zheng_sorted``."""
    source, generator = TUTORIAL.run(read_counts("zheng_sorted")), np.random.default_rng(0)
    neighbors = source.obsp["distances"].indices.reshape(source.n_obs, -1)
    first = generator.integers(source.n_obs, size=cell_count)
    second = neighbors[first, generator.integers(neighbors.shape[1], size=cell_count)]
    counts = source.layers["counts"][:, :SCALE_GENE_COUNT]
    matrix = counts[first] + counts[second]
    matrix.data = generator.binomial(matrix.data.astype(int), 0.5).astype(np.float32)
    matrix.eliminate_zeros()
    return AnnData(matrix, pd.DataFrame(index=pd.RangeIndex(cell_count).astype(str)))


def report_scale(cell_count: int) -> None:
    analysis, results = TUTORIAL._replace(genes=None, subset_genes=False), []
    counts = draw_large_counts(cell_count)
    compilation_sample = analysis.run(counts[:COMPILATION_CELL_COUNT])
    scstab.tl.subsample(compilation_sample, n_runs=1, progress=False)
    user_wall, user_cpu = time_call(lambda: results.append(analysis.run(counts)))
    (adata,), cpu_start = results, time.process_time()
    print(f"scale         user's pass {user_wall:.0f} s (CPU {user_cpu:.0f} s)", flush=True)
    cost = measure(partial(scstab.tl.stability, adata, progress=False))
    if "n_comps" not in scstab.get.recipe(adata).index:
        raise SystemExit("The call did not rerun PCA, so its cost is not the one to measure.")
    ratio, matrix_mb = cost.seconds / user_wall, adata.X.nbytes / 2**20
    counts_mb = (counts.X.data.nbytes + counts.X.indices.nbytes) / 2**20
    print(
        f"{'':13} scstab {cost.seconds:.0f} s (CPU {time.process_time() - cpu_start:.0f} s); "
        f"{ratio:.2f} of the user's pass, target 2: {format_outcome(ratio <= 2)}\n"
        f"{'':13} added memory {cost.added_mb:,.0f} MB; {cost.added_mb / matrix_mb:.2f} of .X "
        f"({matrix_mb:,.0f} MB; sparse counts {counts_mb:,.0f} MB), target 2: "
        f"{format_outcome(cost.added_mb <= 2 * matrix_mb)}"
    )


def report_atlas(cell_count: int) -> None:
    """Print the memory of a new process that reads and scores an atlas of 50 samples."""
    counts = draw_large_counts(cell_count)
    samples = np.random.default_rng(0).integers(ATLAS_SAMPLE_COUNT, size=cell_count)
    counts.obs["sample"] = pd.Categorical(samples.astype(str))
    # Each sample detects each gene at a rate of its own.
    rates = np.random.default_rng(1).uniform(0.6, 1, (ATLAS_SAMPLE_COUNT, counts.n_vars))
    entry_rates = rates[np.repeat(samples, np.diff(counts.X.indptr)), counts.X.indices]
    counts.X.data[:] = np.random.default_rng(2).binomial(counts.X.data.astype(int), entry_rates)
    counts.X.eliminate_zeros()
    analysis = TUTORIAL._replace(
        genes=None, subset_genes=False, regresses_depth=True, batch="sample"
    )
    with TemporaryDirectory() as directory:
        path = Path(directory) / "atlas.h5ad"
        user_wall, _ = time_call(lambda: analysis.run(counts).write_h5ad(path))
        cost, stage_names = call_in_new_process(score_atlas, path)
    is_complete = {"regress_out", "scale", "harmony"} <= set(stage_names)
    print(
        f"atlas         user's pass {user_wall:.0f} s, scstab {cost.seconds:.0f} s, rerunning "
        f"{', '.join(stage_names)}\n{'':13} process memory {cost.peak_mb / 1024:.1f} GB, limit 12: "
        f"{format_outcome(cost.peak_mb <= 12 * 1024 and is_complete)}"
    )


def score_atlas(path: Path) -> tuple[Cost, list[str]]:
    adata = read_h5ad(path)
    cost = measure(partial(scstab.tl.stability, adata, progress=False))
    return cost, list(scstab.get.pipeline(adata).preprocessing)


UNSCALED = Analysis(genes={"n_top_genes": 2000}, n_comps=30)
SCALED = TUTORIAL._replace(n_pcs=None)
time_subsample = partial(report_speed, "zheng_sorted", tool=scstab.tl.subsample)
SPEED_ROWS = {
    "unscaled": partial(time_subsample, analysis=UNSCALED, target=15),
    "scaled": partial(time_subsample, analysis=SCALED, target=25),
    "regress_out": partial(
        time_subsample, analysis=SCALED._replace(regresses_depth=True), target=25
    ),
    "harmony": partial(report_speed, "ifnb", ANALYSES["ifnb"], scstab.tl.stability, 10),
}


def main() -> None:
    rows = {name: partial(report_agreement, name) for name in ANALYSES} | {
        **SPEED_ROWS,
        "scale": lambda: report_scale(options.cells),
        "atlas": lambda: report_atlas(options.cells),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=["agreement", *rows])
    parser.add_argument("--cells", type=int, default=SCALE_CELL_COUNT, help="of scale and atlas")
    options = parser.parse_args()
    print(describe_machine())
    for selection in options.rows or rows:
        for name in ANALYSES if selection == "agreement" else [selection]:
            rows[name]()


if __name__ == "__main__":
    main()
