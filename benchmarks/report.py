"""The time of ``scstab.report`` and of the plots, against an earlier release.

    python benchmarks/report.py RELEASED_SOURCE [DATASET ...] [--plots] [--cache DIRECTORY]

RELEASED_SOURCE is the ``src`` directory of the release. Each version scores the same clustering and
reads its own result, in a new process. A plot's time includes saving it. Imports are not timed.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import anndata
import numpy as np
from common import (
    call_with_source,
    cluster_cells,
    describe_machine,
    get_representation_key,
    load_dataset,
    time_call,
)

CURRENT_SOURCE = Path(__file__).resolve().parent.parent / "src"
DATASETS = ["melanoma_16k", "cytof_160k"]
PLOTS = ["overview", "cluster", "clusters", "agreement", "scores", "embedding", "flow", "pairs"]


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


def write_clustering(dataset: str, path: Path) -> None:
    import scanpy as sc

    adata = cluster_cells(load_dataset(dataset))
    adata.obsm["X_umap"] = sc.pp.pca(adata.obsm[get_representation_key(adata)], n_comps=2)
    adata.write_h5ad(path)


def write_scores(clustered_path: Path, scored_path: Path) -> None:
    adata = anndata.read_h5ad(clustered_path)
    import_module("scstab").tl.stability(adata, "leiden", snc=False, engine="fast", progress=False)
    adata.write_h5ad(scored_path)


def time_outputs(path: Path, outputs: list[str], repeats: int) -> list[Timing]:
    """Return ``repeats`` timings for each of ``outputs``: ``"report"`` or the name of a plot."""
    import matplotlib.pyplot as plt

    import_module("scanpy")
    scstab, adata = import_module("scstab"), anndata.read_h5ad(path)
    report, pl = scstab.report, scstab.pl

    def write_output(name: str) -> None:
        if name == "report":
            report(adata, path.with_suffix(".html"))
        else:
            getattr(pl, name)(adata, *([0] if name == "cluster" else []), show=False)
            plt.savefig(path.with_suffix(".png"))
            plt.close()

    calls = [partial(write_output, name) for name in outputs]
    return [Timing(*time_call(call)) for call in calls for _ in range(repeats)]


def time_versions(
    dataset: str, released_source: Path, repeats: int, directory: Path, plots: Sequence[str] = ()
) -> list[tuple[Timing, Timing]]:
    """Return the released and the current timing of each repeat: of the report, then ``plots``."""
    if not (clustered_path := directory / f"{dataset}.h5ad").exists():
        write_clustering(dataset, clustered_path)
    timings = []
    for version, source in (("released", released_source), ("current", CURRENT_SOURCE)):
        if not (path := directory / f"{dataset}_{version}.h5ad").exists():
            call_with_source(source, write_scores, clustered_path, path)
        timings.append(call_with_source(source, time_outputs, path, ["report", *plots], repeats))
    return list(zip(*timings, strict=True))


def compare_versions(dataset: str, options: argparse.Namespace, directory: Path) -> None:
    source, plots = options.released_source.resolve(), PLOTS if options.plots else []
    timings = time_versions(dataset, source, options.repeats, directory, plots)
    medians = np.median(np.reshape(timings, (-1, options.repeats, 2, 2)), axis=1)
    for name, ((_, released), (_, current)) in zip(["report", *plots], medians, strict=True):
        times = f"{released:.2f} s | {current:.2f} s | {released / current:.2f}×"
        print(f"| `{dataset}` | `{name}` | {times} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released_source", type=Path)
    parser.add_argument("datasets", nargs="*", default=DATASETS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plots", action="store_true", help="time the plots too")
    parser.add_argument("--cache", type=Path, help="keep the scored datasets in this directory")
    arguments = parser.parse_args()
    if not (arguments.released_source / "scstab").is_dir():
        parser.error(f"{arguments.released_source} does not contain the package scstab.")
    print(describe_machine())
    print("| Dataset | Output | Released, CPU | Current, CPU | Ratio |\n|---|---|--:|--:|--:|")
    with TemporaryDirectory() as temporary_directory:
        cache_directory = arguments.cache or Path(temporary_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.datasets:
            compare_versions(name, arguments, cache_directory)
