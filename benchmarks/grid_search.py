"""What the grid search selects on known data, and what it costs: docs/choosing-settings.md.

python benchmarks/grid_search.py [known] [integration] [speed] [memory]
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from common import (
    describe_machine,
    format_outcome,
    generate_cells,
    load_dataset,
    measure,
    time_call,
)
from labelled import HELD_OUT, LABEL_COLUMNS, compute_known_ari, load_labelled

import scstab
from scstab._search.scoring import SEED_COUNT

TARGET_RATIO = 50
USUAL_N_NEIGHBORS = 15
LOOP_RESOLUTIONS = (0.3, 0.8, 1.6)


def score_row(adata: AnnData, row: int) -> list[float]:
    """Return a row's ARI with the known labels, and with subsamples that did not select it."""
    adata = scstab.tl.grid_search(adata, row=row, copy=True)
    scstab.tl.subsample(adata, "grid_search", n_runs=10, random_state=1, progress=False)
    fresh_aris = scstab.get.runs(adata).query("perturbation == 'subsample'")["ari"]
    return [compute_known_ari(adata, adata.obs["grid_search"]), fresh_aris.mean()]


def measure_known() -> None:
    """Compare the selected row with the mean of the rows of scanpy's defaults: all PCs, k = 15."""
    rows = {}
    for name in LABEL_COLUMNS:
        adata = load_labelled(name)
        scstab.tl.grid_search(adata, n_clusters=adata.obs["known"].nunique(), progress=False)
        table = scstab.get.grid_search(adata)
        is_usual = table["n_pcs"] == adata.obsm["X_pca"].shape[1]
        is_usual &= table["n_neighbors"] == USUAL_N_NEIGHBORS
        if not is_usual.any():
            print(f"{name}: the usual graph does not give the known number", flush=True)
            continue
        usual = np.mean([score_row(adata, row) for row in table.index[is_usual]], axis=0)
        selected = table.loc[table.attrs["row"]]
        rows[name] = [*usual, *score_row(adata, selected.name), *selected[["n_pcs", "n_neighbors"]]]
        print(name, np.round(rows[name], 3), flush=True)
    columns = ["usual_known", "usual_fresh", "selected_known", "selected_fresh"]
    scores = pd.DataFrame.from_dict(rows, orient="index").iloc[:, :4].set_axis(columns, axis=1)
    print(scores.groupby(scores.index.isin(HELD_OUT)).mean().rename_axis("held out").round(3))
    print(scores.mean().round(3).to_string())


def measure_integration() -> None:
    """Print each representation's mean scores, and which is selected with and without a batch."""
    cases = {"ifnb": ("condition", "cell_type"), "synovium_harmony": ("batch", "celltype")}
    for name, (batch, annotation) in cases.items():
        adata = load_dataset(name)
        if "X_pca_harmony" not in adata.obsm:
            sc.pp.harmony_integrate(adata, batch=f"obs.{batch}", out="obsm.X_pca_harmony", rng=0)
        scstab.tl.grid_search(
            adata,
            use_rep=["X_pca", "X_pca_harmony"],
            n_pcs=20,
            embed="fixed",
            n_clusters=adata.obs[annotation].nunique(),
            batch=batch,
            annotation=annotation,
            progress=False,
        )
        table = scstab.get.grid_search(adata)
        without_batch = table["use_rep"][(table["subsample_ari"] + table["centrality"]).idxmax()]
        print(f"{name}: selects {table.attrs['row_use_rep']}; without batch=, {without_batch}")
        columns = ["subsample_ari", "batch_ami", "annotation_ami"]
        print(table.groupby("use_rep")[columns].mean().round(2), flush=True)


def estimate_loop_seconds(adata: AnnData, table: pd.DataFrame) -> np.ndarray:
    """Time scanpy on one subsample for every graph, at three resolutions, and scale that up.

    The loop reuses each graph for all resolutions. Runs on all cells count as subsample runs.
    """
    subsample = adata[np.random.default_rng(0).random(adata.n_obs) < 0.8].copy()
    sc.pp.neighbors(subsample, use="obsm.X_pca")  # compiles pynndescent
    seconds, n_runs = np.zeros(2), table.attrs["n_runs"]
    for (n_pcs, n_neighbors), rows in table.groupby(["n_pcs", "n_neighbors"]):
        search = partial(sc.pp.neighbors, subsample, n_neighbors, n_pcs, use="obsm.X_pca")
        seconds += (n_runs + 1) * time_call(search)
        cluster = partial(sc.tl.leiden, subsample, flavor="igraph", n_iterations=2)
        timings = [time_call(partial(cluster, resolution=value)) for value in LOOP_RESOLUTIONS]
        seconds += len(rows) * (n_runs + SEED_COUNT) * np.mean(timings, axis=0)
    return seconds


def compile_grid_search() -> None:
    scstab.tl.grid_search(
        generate_cells(30_000), n_pcs=5, n_neighbors=10, resolutions=1, n_runs=1, progress=False
    )


def measure_speed() -> None:
    compile_grid_search()
    adata = load_dataset("melanoma_16k")
    search = partial(scstab.tl.grid_search, adata, use_rep="X_pca", embed="fixed", progress=False)
    timings = [time_call(search) for _ in range(3)]
    table = scstab.get.grid_search(adata)
    loop = estimate_loop_seconds(adata, table)
    print(f"melanoma_16k, {len(table)} settings; wall and CPU seconds of the loop: {loop.round()}")
    for seconds in timings:
        ratios = loop / seconds
        print(
            f"scstab: {seconds.round(1)}, ratios {ratios.round(1)}; "
            f"target {TARGET_RATIO}×: {format_outcome(ratios[0] >= TARGET_RATIO)}",
            flush=True,
        )


def measure_memory() -> None:
    compile_grid_search()
    adata = load_dataset("cytof_160k")
    for n_pcs, resolutions in (([37], [0.5, 1]), ([10, 20, 30, 37], None)):
        options = {"use_rep": "markers", "n_pcs": n_pcs, "resolutions": resolutions, "n_runs": 1}
        cost = measure(partial(scstab.tl.grid_search, adata, progress=False, **options))
        setting_count = len(scstab.get.grid_search(adata))
        print(
            f"cytof_160k, {setting_count} settings: {cost.added_mb:.0f} MB, {cost.seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    benchmarks = {
        "known": measure_known,
        "integration": measure_integration,
        "speed": measure_speed,
        "memory": measure_memory,
    }
    print(describe_machine(), flush=True)
    for benchmark in sys.argv[1:] or benchmarks:
        benchmarks[benchmark]()
