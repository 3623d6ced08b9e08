"""Print the CPU time and the added peak memory of every public call, as a Markdown table.

    python benchmarks/every_call.py [CELL_COUNT ...] [--groups GROUP ...] [--cache DIRECTORY]

The cells are drawn from ``zheng_sorted``. All groups but ``tl`` and ``command`` read one scored
object, whose runs keep the stored coordinates. A plot's time includes saving it as PNG.
"""

import argparse
import io
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from anndata.acc import A
from common import cluster_cells, describe_machine, measure
from pipeline import draw_large_counts

import scstab
from scstab import get, metrics, pl, tl

CELL_COUNTS = [3_000, 30_000, 200_000]
WARMUP_CELL_COUNT, GENE_COUNT, COMPONENT_COUNT, DONOR_COUNT = 1_000, 500, 20, 8
MAX_SNC_CELL_COUNT = 20_000
DESIGN = {"sample": "donor", "condition": "condition"}

type Calls = Iterator[tuple[str, Callable[[], object]]]


def draw_cells(cell_count: int) -> AnnData:
    """Return preprocessed cells from random donors, with their first two PCs as the embedding."""
    adata = draw_large_counts(cell_count)
    adata.layers["counts"] = adata.X.copy()
    donors = np.random.default_rng(0).integers(DONOR_COUNT, size=cell_count)
    adata.obs["donor"] = pd.Categorical(donors.astype(str))
    adata.obs["condition"] = pd.Categorical.from_codes(donors % 2, ["control", "treated"])
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=GENE_COUNT)
    sc.pp.pca(adata, n_comps=COMPONENT_COUNT, svd_solver="covariance_eigh")
    adata.obsm["X_umap"] = adata.obsm["X_pca"][:, :2].copy()
    return adata


def add_labels(adata: AnnData) -> None:
    codes = cluster_cells(adata).obs["leiden"].cat.codes
    adata.obs["cell_type"] = pd.Categorical((codes // 2).astype(str))


_FIXED = {"embed": "fixed", "engine": "fast", "progress": False}
STEPS: list[Callable[[AnnData], object]] = [
    add_labels,
    partial(tl.stability, reference="leiden", snc=False, **_FIXED),
    tl.markers,
    partial(tl.differential_expression, **DESIGN),
    partial(tl.snc, local=True, n_draws=150, max_cells=MAX_SNC_CELL_COUNT),
    # The work of reading a search does not depend on its number of runs.
    partial(tl.resolution_sweep, null=False, n_runs=2, **_FIXED),
    partial(tl.grid_search, n_pcs=[10, 20], n_neighbors=15, resolutions=1, n_runs=2, **_FIXED),
]


def prepare_file(cell_count: int, directory: Path, step_count: int) -> Path:
    """Return the file after the first ``step_count`` of ``STEPS``. Each step's file is cached."""
    path = directory / f"{cell_count}_{step_count}.h5ad"
    if not path.exists():
        if step_count > 1:
            adata = anndata.read_h5ad(prepare_file(cell_count, directory, step_count - 1))
        else:
            adata = draw_cells(cell_count)
        STEPS[step_count - 1](adata)
        adata.write_h5ad(partial_path := path.with_suffix(".partial.h5ad"))
        partial_path.rename(path)
    return path


def iterate_tool_calls(adata: AnnData) -> Calls:
    """Yield the calls of ``tl``. Only ``stability`` and ``set_reference`` check the recipe."""
    yield "tl.stability", partial(tl.stability, adata, "leiden", progress=False)
    yield "tl.markers", partial(tl.markers, adata)
    yield "tl.differential_expression", partial(tl.differential_expression, adata, **DESIGN)
    checked = adata.copy()
    yield "tl.clear", partial(tl.clear, checked)
    yield "tl.boundaries", partial(tl.boundaries, checked, "leiden")
    yield "tl.set_reference", partial(tl.set_reference, checked)
    options_by_tool: dict[str, dict[str, Any]] = {
        **{name: {} for name in ("resolution", "representation", "subsample", "n_neighbors")},
        "seed": {},
        "leave_out": {"groupby": "donor"},
        "thin_counts": {"layer": "counts"},
        "vary": {"changes": {"normalize.target_sum": [1e4]}},
    }
    for name, options in options_by_tool.items():
        tool = getattr(tl, name)
        yield f"tl.{name}", partial(tool, checked, progress=False, key_added=name, **options)
    integrated = AnnData(obs=adata.obs[["donor"]], obsm={"X_pca": adata.obsm["X_pca"]})
    sc.pp.harmony_integrate(integrated, A.obs["donor"], out=A.obsm["X_pca_harmony"], rng=0)
    tl.set_reference(cluster_cells(integrated), batch="donor")
    yield "tl.integration_seed", partial(tl.integration_seed, integrated, progress=False)
    yield "tl.compare", partial(tl.compare, checked, partitions="donor")
    yield "tl.snc(local=True)", partial(tl.snc, adata, local=True)
    yield "tl.resolution_sweep", partial(tl.resolution_sweep, adata, progress=False)
    yield "tl.grid_search", partial(tl.grid_search, adata, progress=False)


def list_reader_calls(module: Any, adata: AnnData, variants: dict[str, dict[str, Any]]) -> Calls:
    """Yield each function of ``module`` with its defaults, and then with the ``variants``."""
    required = {"composition": DESIGN, "cluster": {"name": "0"}}
    for name, options in [*((name, {}) for name in module.__all__), *variants.items()]:
        arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
        call = partial(getattr(module, name), adata, **required.get(name, {}), **options)
        yield f"{module.__name__.removeprefix('scstab.')}.{name}({arguments})", call


def iterate_table_calls(adata: AnnData) -> Calls:
    annotated = {"annotation": "cell_type"}
    variants = {"clusters": {"by": "cluster"}, "cells": annotated, "findings": annotated}
    return list_reader_calls(get, adata, variants | {"partitions": {"matched": True}})


def render_plot(plot: Callable[..., Any]) -> None:
    figure = np.ravel(plot(show=False))[0].get_figure(root=True)
    figure.savefig(io.BytesIO(), format="png")
    plt.close(figure)


def iterate_plot_calls(adata: AnnData) -> Calls:
    variants = {"embedding": {"run": "subsample_00"}, "scores": {"by": "run"}}
    for label, call in list_reader_calls(pl, adata, variants):
        yield label, partial(render_plot, call)


def iterate_report_calls(adata: AnnData) -> Calls:
    with TemporaryDirectory() as directory:
        yield "report", partial(scstab.report, adata, Path(directory) / "report.html")


def iterate_metric_calls(adata: AnnData) -> Calls:
    partitions = adata.obs["leiden"], get.partitions(adata, "leiden")["subsample_00"]
    for name in metrics.__all__:
        if name.islower() and name != "snc":
            yield f"metrics.{name}", partial(getattr(metrics, name), *partitions)
    representations = (adata.obsm[key][:MAX_SNC_CELL_COUNT] for key in ("X_pca", "X_umap"))
    yield f"metrics.snc ({MAX_SNC_CELL_COUNT:,} at most)", partial(metrics.snc, *representations)


READERS = {
    "get": iterate_table_calls,
    "pl": iterate_plot_calls,
    "report": iterate_report_calls,
    "metrics": iterate_metric_calls,
}


def measure_call(call: Callable[[], object]) -> str:
    seconds = []

    def call_with_timer() -> None:  # It excludes the garbage collection that precedes the call.
        start = time.process_time()
        call()
        seconds.append(time.process_time() - start)

    added_mb = measure(call_with_timer).added_mb
    return f"{seconds[0]:.2f} s, {added_mb:,.0f} MB"


def measure_command(path: Path) -> str:
    """Run the command in a new process. The memory is the peak of that whole process."""
    script = (
        "import os, sys, scstab._cli; assert not scstab._cli.main(sys.argv[1:]);"
        "peak = next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1];"
        "print(f'{sum(os.times()[:4]):.2f} s, {int(peak) / 1024:,.0f} MB')"
    )
    with TemporaryDirectory() as directory:
        command = [sys.executable, "-c", script, path, "--reference", "leiden", "--out", directory]
        return subprocess.check_output(command, text=True).splitlines()[-1]


def measure_groups(cell_count: int, groups: list[str], directory: Path) -> dict[str, str]:
    costs = {}
    for group in groups:
        path = prepare_file(cell_count, directory, len(STEPS) if group in READERS else 1)
        if group == "command":
            costs["the scstab command"] = measure_command(path)
            continue
        for label, call in READERS.get(group, iterate_tool_calls)(anndata.read_h5ad(path)):
            costs[label] = measure_call(call)
            print(cell_count, label, costs[label], file=sys.stderr, flush=True)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cell_counts", nargs="*", type=int, default=CELL_COUNTS)
    parser.add_argument("--groups", nargs="+", choices=[*READERS, "command", "tl"], default=READERS)
    parser.add_argument("--cache", type=Path, help="keep the prepared objects in this directory")
    options = parser.parse_args()
    plt.switch_backend("agg")
    with TemporaryDirectory() as temporary_directory:
        directory = options.cache or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        # This loads the fonts, and compiles the kernels or loads them from their cache.
        measure_groups(WARMUP_CELL_COUNT, options.groups, directory)
        columns = [measure_groups(size, options.groups, directory) for size in options.cell_counts]
    print(describe_machine())
    print("| Call |", " | ".join(f"{size:,} cells" for size in options.cell_counts), "|")
    print("|---|" + "--:|" * len(columns))
    for label in columns[0]:
        print(f"| `{label}` |", " | ".join(costs[label] for costs in columns), "|")


if __name__ == "__main__":
    main()
