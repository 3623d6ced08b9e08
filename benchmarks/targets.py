"""Print every speed and memory target beside its measurement, on the same cores in one run.

Every time is of a whole call with its compiled code cached, except in the rows first_call and demo.
A target is met if it is met in every repeat. The rows of pipeline.SPEED_ROWS and grid_search always
make three repeats. The rows report, demo, snc_release and sweep_release compare with the last
release, and need a checkout of it.

python benchmarks/targets.py [--repeats N] [--release DIRECTORY] [ROW ...]
"""

# Every new process imports this module again, some of them with the released scstab. Other
# benchmarks and scanpy are therefore imported only by the functions that call them.

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from anndata import AnnData
from anndata.acc import A
from common import (
    GENERATED_MILLION,
    Cost,
    add_leiden,
    call_in_new_process,
    call_with_source,
    cluster_cells,
    compile_kernels,
    describe_machine,
    format_outcome,
    get_representation_key,
    load_dataset,
    measure,
    measure_median_seconds,
)
from sklearn.metrics import adjusted_rand_score

import scstab

MELANOMA, CYTOF, RESAMPLED_MILLION = "melanoma_16k", "cytof_160k", "resampled_1m"
RESOLUTIONS = [0.2, 0.5, 0.8, 1.0, 1.5]
RELEASE_ROWS = ("report", "demo", "snc_release", "sweep_release")

run_stability = partial(scstab.tl.stability, progress=False)
_clustered_cache: dict[str, AnnData] = {}
"""The most recently clustered dataset only, since a second would count as process memory."""


def print_speedup(
    label: str, seconds: float, alternative: str, alternative_seconds: float, target: float | None
) -> None:
    """Print both times and their ratio, of which ``target`` is the minimum."""
    ratio = alternative_seconds / seconds
    outcome = "" if target is None else f", target {target:g}×: {format_outcome(ratio >= target)}"
    print(
        f"{label:<58}{seconds:8.3f} s | {alternative:<22}{alternative_seconds:8.2f} s | "
        f"{ratio:6.2f}×{outcome}"
    )


def print_limit(label: str, value: float, limit: float, unit: str) -> None:
    outcome = format_outcome(value <= limit)
    print(f"{label:<58}{value:8.2f} {unit}, limit {limit:.3g} {unit}: {outcome}")


def time_clustering(name: str) -> float:
    """Return the seconds of the user's ``neighbors`` and ``leiden``, and cache their result."""
    _clustered_cache.clear()
    adata = _clustered_cache[name] = load_dataset(name)
    return measure(partial(cluster_cells, adata)).seconds


def get_clustered(name: str) -> AnnData:
    if name not in _clustered_cache:
        time_clustering(name)
    return _clustered_cache[name]


def measure_stability(name: str, **options: Any) -> Cost:
    adata = get_clustered(name)
    cost = measure(partial(run_stability, adata, **options))
    scstab.tl.clear(adata, everything=True)
    return cost


def compare_with_clustering(name: str, max_ratio: float, max_memory_gb: float | None) -> None:
    """Print the time of ``stability`` as a multiple of the user's pass, and its memory."""
    clustering_seconds, cost = time_clustering(name), measure_stability(name)
    ratio, cell_count = cost.seconds / clustering_seconds, get_clustered(name).n_obs
    print_limit(f"stability / (neighbors + leiden), {name}", ratio, max_ratio, "×")
    print(
        f"  {cost.seconds:.1f} s / {clustering_seconds:.1f} s; per cell "
        f"{1e6 * cost.seconds / cell_count:.0f} µs and {1024 * cost.added_mb / cell_count:.2f} kB; "
        f"process memory {cost.peak_mb / 1024:.2f} GB"
    )
    if max_memory_gb is not None:
        print_limit("  process memory", cost.peak_mb / 1024, max_memory_gb, "GB")


def compare_with_leidenalg() -> None:
    import scanpy as sc

    def cluster_with_leidenalg() -> None:
        sc.pp.neighbors(adata, use=A.obsm[get_representation_key(adata)])
        sc.tl.leiden(adata, flavor="leidenalg")

    adata = load_dataset(MELANOMA)
    clustering_seconds = measure(cluster_with_leidenalg).seconds
    seconds = measure_median_seconds(run_stability, adata.copy, 3)
    label = f"stability after leidenalg, {MELANOMA}"
    print_speedup(label, seconds, "neighbors + leiden", clustering_seconds, 4)


def check_threaded_memory(name: str, max_memory_gb: float) -> None:
    added_gb = measure_stability(name, n_jobs=16).added_mb / 1024
    print_limit(f"added memory of stability(n_jobs=16), {name}", added_gb, max_memory_gb, "GB")


def repeat_runs_with_scanpy(scored: AnnData) -> None:
    """Repeat the stored runs and controls, building a graph only for those that need a new one."""
    import scanpy as sc

    partitions = scstab.get.partitions(scored, controls=True)
    coordinates = scored.obsm[get_representation_key(scored)]
    with_stored_graph = AnnData(
        obs=scored.obs[[]], obsp=dict(scored.obsp), uns={"neighbors": scored.uns["neighbors"]}
    )
    for run, row in scstab.get.runs(scored).iterrows():
        cells, cell_mask = with_stored_graph, partitions[run].notna().to_numpy()
        perturbs_graph = row["parameter"] in ("n_pcs", "n_neighbors")
        if perturbs_graph or not cell_mask.all():
            cells = AnnData(obs=scored.obs.loc[cell_mask, []])
            cells.obsm["coordinates"] = coordinates[cell_mask]
            graph_options = {row["parameter"]: int(row["value"])} if perturbs_graph else {}
            sc.pp.neighbors(cells, use=A.obsm["coordinates"], **graph_options)
        resolution = float(row["value"]) if row["parameter"] == "resolution" else 1.0
        add_leiden(cells, resolution=resolution, rng=row["seed"])
        reference_codes = scored.obs["leiden"].cat.codes[cell_mask]
        adjusted_rand_score(reference_codes, cells.obs["leiden"].cat.codes)


def compare_with_scanpy_loop(label: str, tool: Callable[..., Any], **options: Any) -> None:
    adata, call = get_clustered(MELANOMA), partial(tool, progress=False, **options)
    loop_seconds = measure_median_seconds(
        repeat_runs_with_scanpy, partial(call, adata, copy=True), 1
    )
    print_speedup(
        label, measure_median_seconds(call, adata.copy, 5), "scanpy loop", loop_seconds, None
    )
    serial_seconds = measure_median_seconds(partial(call, n_jobs=1), adata.copy, 3)
    print_speedup("  with n_jobs=1", serial_seconds, "the same loop", loop_seconds, None)


def compare_with_scstability(name: str, target: float | None) -> None:
    import scstability

    adata = load_dataset(name)
    options = {
        "resolutions": RESOLUTIONS,
        "use_rep": get_representation_key(adata),
        "progress": False,
    }
    run_sweep = partial(scstab.tl.resolution_sweep, null=False, embed="fixed", **options)
    run_scstability = partial(scstability.stability_sweep, n_boot=20, **options)
    seconds = measure_median_seconds(run_sweep, adata.copy, 3)
    scstability_seconds = measure_median_seconds(run_scstability, adata.copy, 1)
    label = f"resolution_sweep(null=False), 5 × 20, {name}"
    print_speedup(label, seconds, "scstability", scstability_seconds, target)


def measure_tool_on_cytof(tool: str, options: dict[str, Any]) -> Cost:
    """Measure ``scstab.tl.<tool>``. The released scstab must accept ``options`` too."""
    import scanpy as sc

    adata, call = (
        load_dataset(CYTOF),
        partial(getattr(scstab.tl, tool), use_rep="markers", **options),
    )
    sc.pp.pca(adata, n_comps=2)
    call(adata[::5].copy())  # This is large enough to compile the kernels for large data.
    return measure(partial(call, adata))


def compare_tool_with_release(release_source: Path, tool: str, **options: Any) -> None:
    cost = call_in_new_process(measure_tool_on_cytof, tool, options)
    release_cost = call_with_source(release_source, measure_tool_on_cytof, tool, options)
    label = f"{tool}, {CYTOF}, adding {cost.added_mb:.0f} MB"
    print_speedup(label, cost.seconds, "the release", release_cost.seconds, 1)


def compare_report_with_release(release_source: Path, repeats: int) -> None:
    from report import DATASETS, time_versions

    with TemporaryDirectory() as directory:
        for name in DATASETS:
            label = f"report, {name}"
            for released, current in time_versions(name, release_source, repeats, Path(directory)):
                print_speedup(label, current.seconds, "the release", released.seconds, 1)


def time_demo(**environment: str) -> float:
    """Return the seconds of ``scstab --demo`` with an empty numba cache."""
    with TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "scstab", "--demo", "--out", Path(directory) / "results"]
        environment["NUMBA_CACHE_DIR"] = directory
        call = partial(subprocess.check_output, command, env=os.environ | environment)
        return measure(call).seconds


def compare_demo_with_release(release_source: Path) -> None:
    seconds, release_seconds = time_demo(), time_demo(PYTHONPATH=str(release_source))
    print_speedup("scstab --demo, in a new environment", seconds, "the release", release_seconds, 1)


def measure_snc(library: str, original: np.ndarray, other: np.ndarray) -> Cost:
    if library == "zadu":
        from zadu.measures.steadiness_cohesiveness import measure as zadu_snc

        call = partial(
            zadu_snc, clustering_strategy="kmeans", random_state=0, n_jobs=os.cpu_count()
        )
    else:
        call = scstab.metrics.snc
    call(original[:300], other[:300])
    return measure(partial(call, original, other))


def compare_with_zadu() -> None:
    adata = load_dataset(MELANOMA)
    cell_indices = np.random.default_rng(0).permutation(adata.n_obs)[:6000]
    representations = adata.obsm["X_pca"][cell_indices], adata.obsm["X_tsne"][cell_indices]
    cost = call_in_new_process(measure_snc, "scstab", *representations)
    zadu_cost = call_in_new_process(measure_snc, "zadu", *representations)
    print_speedup("metrics.snc, 6,000 cells", cost.seconds, "zadu, k-means", zadu_cost.seconds, 5)
    print_limit("  added memory; a third of zadu's", cost.added_mb, zadu_cost.added_mb / 3, "MB")
    print_limit("  process memory; a third of zadu's", cost.peak_mb, zadu_cost.peak_mb / 3, "MB")


def compare_with_sklearn_ari() -> None:
    generator = np.random.default_rng(0)
    reference, noise = generator.integers(0, 30, (2, 1_000_000))
    other = np.where(generator.random(1_000_000) < 0.8, reference, noise)
    seconds, sklearn_seconds = (
        measure_median_seconds(partial(score, reference), other.copy, 9)
        for score in (scstab.metrics.agreement, adjusted_rand_score)
    )
    label = "every score of one pair of partitions, 1M cells"
    print_speedup(label, seconds, "scikit-learn's ARI", sklearn_seconds, 2)


_TWO_CALLS_SCRIPT = """
import json, sys, time, anndata, scanpy
adata, seconds = anndata.read_h5ad(sys.argv[1]), []
for _ in range(2):
    start = time.perf_counter()
    import scstab
    scstab.tl.stability(adata.copy(), progress=False)
    seconds.append(time.perf_counter() - start)
print(json.dumps(seconds))
"""


def check_compilation_time() -> None:
    with TemporaryDirectory() as directory:
        get_clustered(MELANOMA).write_h5ad(path := Path(directory) / "cells.h5ad")
        command = [sys.executable, "-c", _TWO_CALLS_SCRIPT, path]
        environment = os.environ | {"NUMBA_CACHE_DIR": directory}
        uncached, cached = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    print_limit("compilation, in a new environment", uncached[0] - uncached[1], 20, "s")
    print(
        f"  stability: {uncached[0]:.1f} s with an empty cache, {cached[0]:.1f} s in the next "
        f"process, {cached[1]:.1f} s in its second call"
    )


def create_rows(repeats: int, release_source: Path) -> dict[str, Callable[[], None]]:
    """Return the function that measures and prints each row, with all of its repeats."""
    import boundaries
    import differential_expression
    import graphs
    import grid_search
    import pipeline
    import pipelines
    import published_labels

    def repeat(
        function: Callable[..., None], *arguments: Any, **options: Any
    ) -> Callable[[], None]:
        def run_repeats() -> None:
            for _ in range(repeats):
                function(*arguments, **options)

        return run_repeats

    measure_graph = partial(graphs.measure_row, repeats=repeats, engine="auto", all_runs=False)
    return {
        **pipeline.SPEED_ROWS,
        "differential_expression": repeat(
            lambda: differential_expression.measure_speed(
                differential_expression.load_scored_cells(None)
            )
        ),
        "boundaries": repeat(boundaries.measure_speed),
        "inference": pipelines.report_inference,
        "atlas": partial(pipeline.report_atlas, pipeline.SCALE_CELL_COUNT),
        "counts_200k": repeat(pipeline.report_scale, pipeline.SCALE_CELL_COUNT),
        **{name: partial(measure_graph, name) for name in graphs.ROWS},
        **{
            f"labels_{name}": partial(published_labels.report_speed, name)
            for name in published_labels.ANALYSES
        },
        "grid_search": grid_search.measure_speed,
        "subsample": repeat(compare_with_scanpy_loop, "subsample", scstab.tl.subsample),
        "stability_fast": repeat(
            compare_with_scanpy_loop,
            'stability(snc=False, engine="fast")',
            scstab.tl.stability,
            snc=False,
            engine="fast",
        ),
        "cytof": repeat(compare_with_clustering, CYTOF, 0.5, None),
        "threads": repeat(check_threaded_memory, CYTOF, 2),
        "million_cytof": repeat(compare_with_clustering, RESAMPLED_MILLION, 0.9, 4),
        "million_generated": repeat(compare_with_clustering, GENERATED_MILLION, 0.9, 4),
        "threads_million": repeat(check_threaded_memory, GENERATED_MILLION, 6),
        "report": partial(compare_report_with_release, release_source, repeats),
        "demo": repeat(compare_demo_with_release, release_source),
        "snc_release": repeat(
            compare_tool_with_release, release_source, "snc", basis="pca", local=True
        ),
        "sweep_release": repeat(
            compare_tool_with_release, release_source, "resolution_sweep", progress=False
        ),
        "leidenalg": repeat(compare_with_leidenalg),
        "first_call": repeat(check_compilation_time),
        "scores": repeat(compare_with_sklearn_ari),
        "snc": repeat(compare_with_zadu),
        "sweep": repeat(compare_with_scstability, MELANOMA, 60),
        "sweep_160k": repeat(compare_with_scstability, CYTOF, None),
    }


def main() -> None:
    row_names = list(create_rows(repeats=0, release_source=Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", choices=row_names, help="of %(choices)s; by default all"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--release", type=Path, metavar="DIRECTORY", help="a checkout of the last release"
    )
    arguments = parser.parse_args()
    selected_names = arguments.rows or row_names
    release_source = (arguments.release or Path()).resolve() / "src"
    if arguments.release is None:
        if names := [name for name in selected_names if name in RELEASE_ROWS]:
            parser.error(f"--release is required by the rows {', '.join(names)}")
    elif not (release_source / "scstab").is_dir():
        parser.error(f"--release {arguments.release} does not contain src/scstab")

    sys.stdout.reconfigure(line_buffering=True)
    print(describe_machine())
    compile_kernels()
    rows = create_rows(arguments.repeats, release_source)
    for name in selected_names:
        print(f"\n[{name}]")
        rows[name]()


if __name__ == "__main__":
    main()
