"""Print the time and the added peak memory of every public call, as a Markdown table.

python benchmarks/every_call.py [DATASET ...]
"""

import io
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from anndata.acc import A
from common import (
    Cost,
    add_leiden,
    cluster_cells,
    compile_kernels,
    describe_machine,
    get_representation_key,
    load_dataset,
    measure,
)

import scstab
from scstab import get, metrics, pl, tl

DATASETS = ["zheng_sorted", "melanoma_16k", "cytof_160k"]
BASIS = "embedding"
DONOR_COUNT = 8
MAX_SNC_CELL_COUNT = 20_000

type Calls = Iterator[tuple[str, Callable[[], object]]]

_COMMAND_SCRIPT = """
import sys, scstab._cli
exit_code = scstab._cli.main(sys.argv[1:])
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
sys.exit(exit_code)
"""


def cluster_after_harmony(adata: AnnData) -> AnnData:
    """Return the cells clustered after Harmony over ``obs["donor"]``, with a checked recipe."""
    integrated = AnnData(obs=adata.obs[["donor"]], obsm={"X_pca": adata.obsm["X_pca"]})
    sc.pp.harmony_integrate(integrated, A.obs["donor"], out=A.obsm["X_pca_harmony"], rng=0)
    tl.set_reference(cluster_cells(integrated), batch="donor")
    return integrated


def iterate_tool_calls(adata: AnnData) -> Calls:
    """Yield the calls of ``tl``. Only ``stability`` and ``set_reference`` check the recipe."""
    yield "tl.stability", partial(tl.stability, adata, progress=False)
    if adata.n_vars:
        yield "tl.markers", partial(tl.markers, adata)
    yield "sc.tl.leiden", partial(add_leiden, adata.copy())
    checked = adata.copy()
    yield "tl.clear", partial(tl.clear, checked)
    yield "tl.set_reference", partial(tl.set_reference, checked)
    options_by_tool: dict[str, dict[str, str]] = {
        name: {} for name in ("resolution", "representation", "subsample", "n_neighbors", "seed")
    }
    options_by_tool["leave_out"] = {"groupby": "donor"}
    if "counts" in adata.layers:
        options_by_tool["thin_counts"] = {"layer": "counts"}
    for name, options in options_by_tool.items():
        tool = getattr(tl, name)
        yield f"tl.{name}", partial(tool, checked, progress=False, key_added=name, **options)
    if "X_pca" in adata.obsm:
        integrated = cluster_after_harmony(adata)
        yield "tl.integration_seed", partial(tl.integration_seed, integrated, progress=False)
    yield "tl.compare", partial(tl.compare, checked, partitions="donor")
    yield "tl.snc(local=True)", partial(tl.snc, adata, basis=BASIS, local=True)
    yield "tl.resolution_sweep", partial(tl.resolution_sweep, adata, progress=False)
    yield "tl.grid_search", partial(tl.grid_search, adata, progress=False)


def render_plot(plot: Callable[..., Any]) -> None:
    figure = np.ravel(plot(show=False))[0].get_figure(root=True)
    figure.savefig(io.BytesIO(), format="png")
    plt.close(figure)


def iterate_reading_calls(adata: AnnData, output_directory: Path) -> Calls:
    """Yield the calls of ``get`` and ``pl``, and ``report``."""
    options_by_function = {
        "composition": {"sample": "donor", "condition": "condition"},
        "cluster": {"name": "0", "basis": BASIS},
        "embedding": {"basis": BASIS},
        "overview": {"basis": BASIS},
    }
    for prefix, module in (("get", get), ("pl", pl)):
        for name in module.__all__:
            if name != "markers" or adata.n_vars:
                call = partial(getattr(module, name), adata, **options_by_function.get(name, {}))
                yield f"{prefix}.{name}", call if module is get else partial(render_plot, call)
    coarsest_column = get.sweep(adata)["column"].iloc[0]
    yield "get.clusters(annotation=)", partial(get.clusters, adata, annotation=coarsest_column)
    yield 'get.clusters(by="cluster")', partial(get.clusters, adata, by="cluster")
    yield "report", partial(scstab.report, adata, output_directory / "report.html", basis=BASIS)


def iterate_metric_calls(adata: AnnData) -> Calls:
    partitions = adata.obs["leiden"], get.partitions(adata)["subsample_00"]
    for name in metrics.__all__:
        if name.islower() and name != "snc":
            yield f"metrics.{name}", partial(getattr(metrics, name), *partitions)
    representations = (
        adata.obsm[key][:MAX_SNC_CELL_COUNT] for key in (get_representation_key(adata), BASIS)
    )
    yield f"metrics.snc ({MAX_SNC_CELL_COUNT:,} at most)", partial(metrics.snc, *representations)


def measure_command(path: Path) -> Cost:
    """Run the command in a new process. ``added_mb`` is the peak memory of that whole process."""
    outputs = []
    command = [sys.executable, "-c", _COMMAND_SCRIPT, path, "--out", path.parent / "results"]
    cost = measure(lambda: outputs.append(subprocess.check_output(command)))
    return cost._replace(added_mb=int(outputs[0].split()[-1]) / 1024)


def measure_dataset(name: str) -> dict[str, Cost]:
    adata = cluster_cells(load_dataset(name))
    adata.obsm[BASIS] = sc.pp.pca(adata.obsm[get_representation_key(adata)], n_comps=2)
    donors = np.random.default_rng(0).integers(DONOR_COUNT, size=adata.n_obs)
    adata.obs["donor"] = pd.Categorical(donors.astype(str))
    adata.obs["condition"] = pd.Categorical.from_codes(donors % 2, ["control", "treated"])
    costs = {}
    with TemporaryDirectory() as directory:
        adata.write_h5ad(path := Path(directory) / "cells.h5ad")
        for calls in (
            iterate_tool_calls(adata),
            iterate_reading_calls(adata, Path(directory)),
            iterate_metric_calls(adata),
        ):
            for label, call in calls:
                costs[label] = measure(call)
                print(name, label, format_cost(costs[label]), file=sys.stderr, flush=True)
        costs["the scstab command"] = measure_command(path)
    return costs


def format_cost(cost: Cost | None) -> str:
    if cost is None:
        return ""
    return f"{cost.seconds:.{2 if cost.seconds < 10 else 0}f} s, {cost.added_mb:,.0f} MB"


def main() -> None:
    plt.switch_backend("agg")
    print(describe_machine())
    compile_kernels()
    measure_dataset("paul15")  # This loads the fonts and compiles the remaining kernels.
    columns = {name: measure_dataset(name) for name in sys.argv[1:] or DATASETS}
    print("| Call |", " | ".join(f"`{name}`" for name in columns), "|")
    print("|---|" + "--:|" * len(columns))
    for label in dict.fromkeys(label for costs in columns.values() for label in costs):
        entries = (format_cost(costs.get(label)) for costs in columns.values())
        print(f"| `{label}` |", " | ".join(entries), "|")


if __name__ == "__main__":
    main()
