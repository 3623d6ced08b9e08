"""The time of ``scstab.report`` against an earlier release, and the size of the page.

    python benchmarks/report.py RELEASED_SOURCE [DATASET ...] [--cache DIRECTORY]

RELEASED_SOURCE is the ``src`` directory of the release. Each version scores the same clustering,
and then reports on its result in a new process. Imports are not timed.
"""

import argparse
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import anndata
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


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def write_clustering(dataset: str, path: Path) -> None:
    import scanpy as sc

    adata = cluster_cells(load_dataset(dataset))
    adata.obsm["embedding"] = sc.pp.pca(adata.obsm[get_representation_key(adata)], n_comps=2)
    adata.write_h5ad(path)


def write_scores(clustered_path: Path, scored_path: Path) -> None:
    adata = anndata.read_h5ad(clustered_path)
    import_module("scstab").tl.stability(adata, "leiden", snc=False, engine="fast", progress=False)
    adata.write_h5ad(scored_path)


def time_report(scored_path: Path, repeats: int) -> list[Timing]:
    import_module("scanpy")
    report, adata = import_module("scstab").report, anndata.read_h5ad(scored_path)
    page_path, timings = scored_path.with_suffix(".html"), []
    for _ in range(repeats):
        seconds, cpu_seconds = time_call(partial(report, adata, page_path, basis="embedding"))
        timings.append(Timing(seconds, cpu_seconds, page_path.stat().st_size / 1e6))
    return timings


def time_versions(
    dataset: str, released_source: Path, repeats: int, directory: Path
) -> list[tuple[Timing, Timing]]:
    """Return the released and the current version's timing, for each repeat."""
    if not (clustered_path := directory / f"{dataset}.h5ad").exists():
        write_clustering(dataset, clustered_path)
    timings = []
    for version, source in (("released", released_source), ("current", CURRENT_SOURCE)):
        if not (scored_path := directory / f"{dataset}_{version}.h5ad").exists():
            call_with_source(source, write_scores, clustered_path, scored_path)
        timings.append(call_with_source(source, time_report, scored_path, repeats))
    return list(zip(*timings, strict=True))


def compare_versions(dataset: str, options: argparse.Namespace, directory: Path) -> None:
    source = options.released_source.resolve()
    for released, current in time_versions(dataset, source, options.repeats, directory):
        print(
            f"| `{dataset}` | {released.seconds:.2f} s | {current.seconds:.2f} s "
            f"| {released.seconds / current.seconds:.1f}× "
            f"| {released.cpu_seconds:.2f} / {current.cpu_seconds:.2f} s "
            f"| {released.megabytes:.1f} / {current.megabytes:.1f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released_source", type=Path)
    parser.add_argument("datasets", nargs="*", default=DATASETS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="keep the scored datasets in this directory")
    arguments = parser.parse_args()
    if not (arguments.released_source / "scstab").is_dir():
        parser.error(f"{arguments.released_source} does not contain the package scstab.")
    print(describe_machine())
    print("| Dataset | Released | Current | Ratio | CPU time | Page |\n|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as temporary_directory:
        cache_directory = arguments.cache or Path(temporary_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.datasets:
            compare_versions(name, arguments, cache_directory)
