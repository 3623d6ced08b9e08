"""Datasets, timers and memory measurement for the benchmarks, which need Linux for /proc.

scanpy and scstab are imported inside functions, so that a new process loads only what it measures.
"""

import ctypes
import gc
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import anndata
import joblib
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.acc import A

GENERATED_MILLION = "generated_1m"


class Cost(NamedTuple):
    seconds: float
    added_mb: float
    """The peak of resident memory, less what was resident before."""
    peak_mb: float


def _read_memory_mb(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def measure(call: Callable[[], object]) -> Cost:
    """Return the wall time and the peak resident memory of ``call()``."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # The call could otherwise reuse freed pages unseen.
    Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
    before, start = _read_memory_mb("VmRSS"), time.perf_counter()
    call()
    seconds, peak = time.perf_counter() - start, _read_memory_mb("VmHWM")
    return Cost(seconds, peak - before, peak)


def time_call(call: Callable[[], object], repeats: int = 1) -> np.ndarray:
    """Return the median wall time and the median process CPU time of ``call``, in seconds."""
    durations = []
    for _ in range(repeats):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        call()
        durations.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    return np.median(durations, axis=0)


def measure_median_seconds(
    call: Callable[[Any], object], prepare: Callable[[], Any], repeats: int
) -> float:
    """Return the median wall time of ``call(prepare())``, excluding that of ``prepare``."""
    seconds = []
    for _ in range(repeats):
        argument, start = prepare(), time.perf_counter()
        call(argument)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def call_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _call_and_locate_package(function: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    import scstab

    return function(*arguments), scstab.__file__


def call_with_source(source: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function`` in a new process that imports scstab from the directory ``source``."""
    # A spawned process inherits sys.path, and a joblib worker inherits PYTHONPATH.
    with (
        patch.object(sys, "path", [str(source), *sys.path]),
        patch.dict(os.environ, PYTHONPATH=str(source)),
    ):
        returned, package_file = call_in_new_process(_call_and_locate_package, function, *arguments)
    if not Path(package_file).is_relative_to(source):
        raise SystemExit(f"{source} does not contain the package scstab.")
    return returned


def format_outcome(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def describe_machine() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("scstab", "scanpy", "pynndescent", "igraph", "numba", "scikit-learn")
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return f"{joblib.cpu_count()} cores, {next(iter(processor), 'unknown processor')}; {versions}"


def generate_cells(n_cells: int) -> AnnData:
    """Return 30 Gaussian types of unequal size, in 50 dimensions of decreasing variance."""
    generator = np.random.default_rng(0)
    scale = 1 / np.sqrt(np.arange(1, 51), dtype=np.float32)
    cell_types = generator.choice(30, n_cells, p=generator.dirichlet(np.full(30, 2.0)))
    centres = (2 * generator.standard_normal((30, 50)) * scale).astype(np.float32)
    coordinates = centres[cell_types] + generator.standard_normal((n_cells, 50), np.float32) * scale
    return AnnData(
        obs=pd.DataFrame(index=pd.RangeIndex(n_cells).astype(str)), obsm={"X_pca": coordinates}
    )


def resample_cytof_cells(n_cells: int) -> AnnData:
    """Return cells of ``cytof_160k``, with noise of half each marker's standard deviation."""
    markers, generator = load_dataset("cytof_160k").obsm["markers"], np.random.default_rng(0)
    noise = (
        generator.standard_normal((n_cells, markers.shape[1]), np.float32) * markers.std(axis=0) / 2
    )
    return AnnData(
        obs=pd.DataFrame(index=pd.RangeIndex(n_cells).astype(str)),
        obsm={"markers": markers[generator.integers(len(markers), size=n_cells)] + noise},
    )


def load_dataset(name: str) -> AnnData:
    """Return a dataset, preprocessed as in scanpy's tutorials if it contains counts.

    ``name`` is a file of ``SCSTAB_DATA``, or is like ``generated_40k`` or ``resampled_1m``.
    """
    import scanpy as sc

    kind, _, size = name.partition("_")
    if create_cells := {"generated": generate_cells, "resampled": resample_cytof_cells}.get(kind):
        return create_cells(int(size.replace("m", "000k").replace("k", "000")))
    if "SCSTAB_DATA" not in os.environ:
        raise SystemExit("Set SCSTAB_DATA to the directory of the real datasets.")
    adata = anndata.read_h5ad(Path(os.environ["SCSTAB_DATA"]) / f"{name}.h5ad")
    if name == "mixology_5cl":
        adata = adata[adata.obs["demuxlet_cls"] == "SNG"].copy()
    if name == "cytof_160k":
        adata.obsm["markers"] = adata.X
    elif adata.n_vars:
        adata.layers["counts"] = adata.X.copy()
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        sc.pp.highly_variable_genes(adata, n_top_genes=min(2000, adata.n_vars))
        sc.pp.scale(adata, max_value=10)
        sc.pp.pca(adata)
    return adata


def get_representation_key(adata: AnnData) -> str:
    """Return the ``.obsm`` key of the representation to cluster."""
    return next(name for name in ("markers", "X_pca_harmony", "X_pca") if name in adata.obsm)


def add_leiden(adata: AnnData, **options: Any) -> AnnData:
    import scanpy as sc

    sc.tl.leiden(adata, flavor="igraph", n_iterations=2, **options)
    return adata


def cluster_cells(adata: AnnData) -> AnnData:
    """Run the user's pass, which precedes scstab: one ``neighbors`` and one ``leiden``."""
    import scanpy as sc

    sc.pp.neighbors(adata, use=A.obsm[get_representation_key(adata)])
    return add_leiden(adata)


@cache
def compile_kernels() -> None:
    """Compile scanpy's and scstab's kernels, so that no timing includes compilation."""
    import scstab

    for n_cells in (1_000, 30_000):
        scstab.tl.stability(cluster_cells(generate_cells(n_cells)), engine="fast", progress=False)
