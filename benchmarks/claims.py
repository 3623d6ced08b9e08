"""The speed of the marker test and of thinning: ``python benchmarks/claims.py [ROW ...]``.

The ``thin_counts`` row needs ``--previous``, the ``src`` directory of the version to compare with.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from functools import cache, partial
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import anndata
import common
import joblib
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse


class Ratio(NamedTuple):
    work: str
    cost: float
    other_cost: float
    target: float
    """The minimum of ``other_cost / cost``."""
    unit: str = "s"


def measure_seconds(call: Callable[[], object]) -> float:
    return common.measure(call).seconds


@cache
def load_scored(name: str) -> AnnData:
    """Return a dataset with the default runs, and log-normalised expression in ``.X``."""
    import scanpy as sc

    import scstab

    adata = common.cluster_cells(common.load_dataset(name))
    if "counts" in adata.layers:
        adata.X = adata.layers["counts"].copy()
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
    scstab.tl.stability(adata, progress=False)
    return adata


def compare_markers(options: argparse.Namespace) -> Iterator[Ratio]:
    """Each peer tests the reference and every run, the controls too, as scstab does."""
    import scanpy as sc
    from illico import asymptotic_wilcoxon
    from loguru import logger

    import scstab

    adata = load_scored("zheng_sorted")
    runs = scstab.get.partitions(adata, controls=True).assign(reference=adata.obs["leiden"])

    def run_loop(test: Callable[[AnnData], object], timed_runs: pd.DataFrame) -> None:
        for _, labels in timed_runs.items():
            cells = labels.notna().to_numpy()
            matrix = adata.X if cells.all() else adata.X[cells]
            with redirect_stderr(StringIO()):  # illico's progress bars
                test(AnnData(matrix, labels[cells].cat.remove_unused_categories().to_frame("run")))

    logger.disable("illico")
    settings = {"is_log1p": True, "group_keys": "run", "tie_correct": False}
    illico = partial(asymptotic_wilcoxon, **settings, n_threads=joblib.cpu_count())
    scanpy = partial(sc.tl.rank_genes_groups, groupby="run", method="wilcoxon")
    scstab.tl.markers(adata)
    for name, test, target, step in (
        ("illico", illico, 10, 1),
        ("scanpy", scanpy, 100, options.every),
    ):
        run_loop(test, runs.iloc[:, :1])
        timed_runs = runs.iloc[:, ::step]
        work = (
            f"markers, zheng_sorted; {name}, timed on {timed_runs.shape[1]} of {runs.shape[1]} runs"
        )
        for _ in range(options.repeats):
            other = (
                measure_seconds(partial(run_loop, test, timed_runs))
                * runs.shape[1]
                / timed_runs.shape[1]
            )
            yield Ratio(work, measure_seconds(partial(scstab.tl.markers, adata)), other, target)


def _measure_markers(copy_count: int, repeats: int) -> list[common.Cost]:
    """Measure ``tl.markers`` on copies of each cell, with 1% noise and the original's labels."""
    import scstab

    adata = load_scored("zheng_sorted")
    rows = np.tile(np.arange(adata.n_obs), copy_count)
    matrix = sparse.csr_matrix(adata.X[rows])
    matrix.data *= np.random.default_rng(0).uniform(0.99, 1.01, matrix.nnz).astype(np.float32)
    runs = scstab.get.partitions(adata, controls=True)
    obs = runs.assign(leiden=adata.obs["leiden"]).iloc[rows].reset_index(drop=True)
    larger = AnnData(matrix, obs.rename(index=str))
    scstab.tl.compare(larger, "leiden", partitions=list(runs))
    scstab.tl.markers(adata)
    return [common.measure(partial(scstab.tl.markers, larger)) for _ in range(repeats)]


def compare_scaling(options: argparse.Namespace) -> Iterator[Ratio]:
    costs = (_measure_markers(copy_count, options.repeats) for copy_count in (1, 10))
    work = "markers at ten times the cells; twelve times the cost of zheng_sorted"
    for small, large in zip(*costs, strict=True):
        yield Ratio(work, large.seconds, 12 * small.seconds, 1)
        yield Ratio(work, large.added_mb, 12 * small.added_mb, 1, "MB")


def _time_thinning(path: Path, repeats: int) -> list[float]:
    import scstab

    adata = anndata.read_h5ad(path)
    call = partial(scstab.tl.thin_counts, layer="counts", progress=False)
    call(adata.copy(), n_runs=1)
    return [measure_seconds(partial(call, adata.copy())) for _ in range(repeats)]


def compare_thinning(options: argparse.Namespace) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "pbmc3k.h5ad"
        common.cluster_cells(common.load_dataset("pbmc3k")).write_h5ad(path)
        arguments = _time_thinning, path, options.repeats
        timings = common.call_in_new_process(*arguments)
        previous_timings = common.call_with_source(options.previous, *arguments)
    for cost, other_cost in zip(timings, previous_timings, strict=True):
        yield Ratio("thin_counts, pbmc3k; the previous version", cost, other_cost, 4)


ROWS = {"markers": compare_markers, "scaling": compare_scaling, "thin_counts": compare_thinning}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--every", type=int, default=1, help="time scanpy on every n-th run only")
    parser.add_argument("--previous", type=lambda path: Path(path).resolve())
    options = parser.parse_args()
    rows = options.rows or list(ROWS)
    if not set(rows) <= set(ROWS):
        parser.error(f"the rows are {', '.join(ROWS)}")
    if "thin_counts" in rows and options.previous is None:
        parser.error("the row thin_counts needs --previous")
    print(common.describe_machine(), end="\n\n")
    print("| Work; against | scstab | Other | Ratio | Target | Met |\n|---|--:|--:|--:|--:|---|")
    for row in rows:
        for work, cost, other_cost, target, unit in ROWS[row](options):
            costs = f"{cost:.2f} {unit} | {other_cost:.2f} {unit} | {other_cost / cost:.1f}"
            print(f"| {work} | {costs} | {target} | {other_cost / cost >= target} |", flush=True)


if __name__ == "__main__":
    main()
