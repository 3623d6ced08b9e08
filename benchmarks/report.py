"""The CPU time of ``scstab.report`` and of each plot, against an earlier release.

    python benchmarks/report.py RELEASED_SOURCE [DATASET ...] [--cache DIRECTORY]

RELEASED_SOURCE is the ``src`` directory of the release. Both versions read the result that the
release wrote, each in a new process. A plot's time includes saving it. Imports are not timed.
"""

import argparse
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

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
DATASETS = ["melanoma_16k"]
PLOTS = ["overview", "cluster", "clusters", "agreement", "scores", "embedding", "flow", "pairs"]


def write_scores(dataset: str, path: Path) -> None:
    import scanpy as sc

    adata = cluster_cells(load_dataset(dataset))
    adata.obsm["X_umap"] = sc.pp.pca(adata.obsm[get_representation_key(adata)], n_comps=2)
    import_module("scstab").tl.stability(adata, "leiden", snc=False, engine="fast", progress=False)
    adata.write_h5ad(path)


def time_outputs(path: Path, repeats: int) -> dict[str, float]:
    """Return the median CPU time of each output, in seconds."""
    import matplotlib.pyplot as plt

    import_module("scanpy")
    scstab, adata = import_module("scstab"), anndata.read_h5ad(path)

    def save_plot(name: str) -> None:
        getattr(scstab.pl, name)(adata, *([0] if name == "cluster" else []), show=False)
        plt.savefig(path.with_suffix(".png"))
        plt.close()

    calls = {"report": partial(scstab.report, adata, path.with_suffix(".html"))}
    calls |= {f"pl.{name}": partial(save_plot, name) for name in PLOTS}
    return {name: time_call(call, repeats)[1] for name, call in calls.items()}


def compare_versions(dataset: str, options: argparse.Namespace, directory: Path) -> None:
    released_source = options.released_source.resolve()
    if not (path := directory / f"{dataset}.h5ad").exists():
        call_with_source(released_source, write_scores, dataset, path)
    released, current = (
        call_with_source(source, time_outputs, path, options.repeats)
        for source in (released_source, CURRENT_SOURCE)
    )
    for name, seconds in current.items():
        times = f"{released[name]:.2f} s | {seconds:.2f} s | {released[name] / seconds:.2f}×"
        print(f"| `{dataset}` | `{name}` | {times} |", flush=True)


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
    print("| Dataset | Output | Released | Current | Ratio |\n|---|---|--:|--:|--:|")
    with TemporaryDirectory() as temporary_directory:
        cache_directory = arguments.cache or Path(temporary_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.datasets:
            compare_versions(name, arguments, cache_directory)
