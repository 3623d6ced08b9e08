"""Backends, interrupts, and what a new process needs."""

import gc
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace

import anndata
import distributed
import igraph
import joblib
import numpy as np
import pytest
import scanpy as sc
from anndata.acc import A
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    ignore_library_warnings,
    make_cells,
    run_kmeans,
    run_tool,
    to_plain_values,
)

import scstab
from scstab._execute import fast, replay
from scstab._execute.runner import ProgressBar
from scstab._kernels import neighbors
from scstab.stages import _clustering


@pytest.fixture(scope="module")
def cluster():
    with (
        ignore_library_warnings(),
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as local,
        distributed.Client(local) as client,
    ):
        yield client


def run_all_tools(adata):
    run_tool("stability", adata)
    run_tool("subsample", adata, embed=lambda cells: cells.obsm["X_pca"], name="embedded")
    scstab.tl.resolution_sweep(adata, resolutions=[0.5, 1], null=False, **NO_PROGRESS)
    return to_plain_values(adata)


def test_dask_matches_threads(adata, cluster):
    expected = run_all_tools(adata.copy())
    with joblib.parallel_config(backend="dask"):
        assert run_all_tools(adata) == expected
    assert all(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.fixture(scope="module")
def study():
    adata = scstab.datasets.blobs()
    adata.obs["sample"], adata.obs["condition"] = np.arange(600) % 6, np.arange(600) % 2
    adata.obs["depth"], adata.raw = np.ravel(adata.layers["counts"].sum(axis=1)), adata
    with ignore_library_warnings():
        sc.pp.regress_out(adata, [A.obs["depth"]])
        sc.pp.scale(adata, max_value=4)
        sc.pp.pca(adata, n_comps=10)
        sc.pp.harmony_integrate(adata, A.obs["donor"], rng=0)
    return add_leiden(add_neighbors(adata, use=A.obsm["pca_harmony"]))


def run_study(adata, **options):
    run_tool("stability", adata, perturbations="subsample", **options)
    scstab.tl.vary(adata, {"regress_out": [None], "harmony.theta": [4]}, **NO_PROGRESS, **options)
    scstab.tl.differential_expression(adata, sample="sample", condition="condition", **options)
    return to_plain_values(adata)


@pytest.mark.usefixtures("parallel_kernels")
def test_stages_and_analyses_do_not_depend_on_executor(study, cluster):
    expected = run_study(study.copy(), n_jobs=1)
    assert run_study(study.copy(), n_jobs=2) == expected
    with joblib.parallel_config(backend="dask"):
        assert run_study(study.copy()) == expected


@pytest.mark.parametrize(
    "target",
    [
        "scstab.stages.RegressOut.apply",
        "scstab._analyses.boundaries.clusters.read_sampled_expression",
    ],
)
def test_interrupt_in_stage_or_split_test_leaves_object_unchanged(study, monkeypatch, target):
    def interrupt(*_):
        raise KeyboardInterrupt

    adata = study.copy()
    monkeypatch.setattr(target, interrupt)
    with assert_rejected(adata, None, KeyboardInterrupt):
        run_tool("stability", adata, perturbations="subsample")


def test_dask_matches_threads_on_large_data_path(cluster, monkeypatch):
    monkeypatch.setattr(fast, "MAX_NODES_IN_CACHE", 0)  # cells go into a local order
    monkeypatch.setattr(neighbors, "EXACT_UP_TO", 0)  # the search is approximate
    adata = make_cells(sizes=(600, 600))
    expected = run_tool("stability", adata, engine="fast", snc=False, copy=True)
    with joblib.parallel_config(backend="dask"):
        run_tool("stability", adata, engine="fast", snc=False)
    assert to_plain_values(adata) == to_plain_values(expected)


def test_dask_matches_threads_on_bbknn_graph(adata, cluster):
    sc.pp.bbknn(adata, 4, batch=A.obs["donor"], use=A.obsm["X_pca"])
    add_leiden(adata)

    def run_subsamples(cells):
        run_tool("subsample", cells)
        run_tool("subsample", cells, embed=lambda subset: subset.obsm["X_pca"], name="embedded")
        return to_plain_values(cells)

    expected = run_subsamples(adata.copy())
    with joblib.parallel_config(backend="dask"):
        assert run_subsamples(adata) == expected


def test_large_arrays_are_scattered_once(cluster, monkeypatch):
    adata, sent, scatter = make_cells(sizes=(1500, 1500)), [], cluster.scatter
    scstab.tl.set_reference(adata)
    monkeypatch.setattr(
        cluster, "scatter", lambda data, **options: sent.append(data) or scatter(data, **options)
    )
    with joblib.parallel_config(backend="dask"):
        scstab.tl.subsample(adata, **NO_PROGRESS)
    shapes = [getattr(argument, "shape", None) for argument in sent]
    assert shapes.count((3000, 10)) == 1
    assert shapes.count((3000, 29)) == 2  # the neighbours, and their distances


def test_replay_in_processes_matches_serial_replay(adata, monkeypatch):
    expected = run_tool("resolution", adata, copy=True)
    monkeypatch.setattr(replay, "_PROCESS_START_SECONDS", 0)
    assert to_plain_values(run_tool("resolution", adata, n_jobs=2, copy=True)) == to_plain_values(
        expected
    )


def test_every_core_is_used_by_default(adata, monkeypatch):
    scstab.tl.set_reference(adata)
    monkeypatch.setattr(joblib._parallel_backends, "cpu_count", lambda: 3)
    barrier, leiden, calls = (
        threading.Barrier(3, timeout=60),
        _clustering.run_leiden,
        itertools.count(),
    )

    def wait_and_cluster(*arguments, **options):
        if next(calls) < 3:
            barrier.wait()
        return leiden(*arguments, **options)

    monkeypatch.setattr(_clustering, "run_leiden", wait_and_cluster)
    run_tool("subsample", adata, n_runs=4)
    assert next(calls) > 3
    assert not barrier.broken


def test_large_tasks_have_limited_concurrency(adata, monkeypatch):
    scstab.tl.set_reference(adata)
    monkeypatch.setattr(fast, "_MAX_CONCURRENT_NEIGHBORS", 1)
    running, counts, leiden = [], [], _clustering.run_leiden

    def count_and_cluster(*arguments, **options):
        running.append(True)
        counts.append(len(running))
        time.sleep(0.01)
        running.pop()
        return leiden(*arguments, **options)

    monkeypatch.setattr(_clustering, "run_leiden", count_and_cluster)
    run_tool("subsample", adata, n_runs=12, n_jobs=8)
    assert max(counts) == 2


def test_user_function_runs_in_calling_thread():
    adata, threads = make_cells(distance=9, resolution=0.3), set()
    run_tool(
        "subsample",
        adata,
        engine=lambda *arguments: threads.add(threading.get_ident()) or run_kmeans(*arguments),
    )
    assert threads == {threading.get_ident()}


@pytest.fixture
def default_sigint():
    """A shell starts its background jobs with Ctrl-C ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler


@pytest.mark.usefixtures("default_sigint")
@pytest.mark.parametrize("failure", ["interrupt", "error"])
def test_worker_threads_stop_after_failure(adata, monkeypatch, failure):
    scstab.tl.set_reference(adata)
    started, leiden = [], _clustering.run_leiden

    def slow_leiden(*arguments, **options):
        started.append(True)
        if len(started) == 3:
            if failure == "error":
                raise RuntimeError
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.05)
        return leiden(*arguments, **options)

    monkeypatch.setattr(_clustering, "run_leiden", slow_leiden)
    before = set(threading.enumerate())
    with assert_rejected(adata, None, RuntimeError if failure == "error" else KeyboardInterrupt):
        scstab.tl.subsample(adata, n_runs=200, n_jobs=2)
    assert len(started) < 20
    assert not [thread for thread in set(threading.enumerate()) - before if "worker" in thread.name]


def test_interrupt_while_the_bar_is_drawn_blocks_no_other_thread(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with ProgressBar("first", 1, True) as progress, monkeypatch.context() as patch:
        patch.setattr(progress, "display", interrupt)
        with pytest.raises(KeyboardInterrupt):
            progress.refresh()
    thread = threading.Thread(target=ProgressBar, args=("second", 1, False), daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


def test_unrelated_thread_pool_is_not_joined(adata, monkeypatch):
    scstab.tl.set_reference(adata)
    pools, leiden = [], _clustering.run_leiden

    def start_pool(*arguments, **options):
        if not pools:
            pools.append(ThreadPool(1))
        return leiden(*arguments, **options)

    monkeypatch.setattr(_clustering, "run_leiden", start_pool)
    caller = threading.Thread(target=run_tool, args=("subsample", adata), kwargs={"n_jobs": 2})
    caller.start()
    caller.join(120)
    is_blocked = caller.is_alive()
    for pool in pools:
        pool.terminate()
    caller.join()
    assert pools
    assert not is_blocked


def test_unsupported_backend_is_rejected(adata):
    with (
        joblib.parallel_config(backend="multiprocessing"),
        assert_rejected(adata, "backend='loky'"),
    ):
        run_tool("subsample", adata)


@pytest.mark.usefixtures("default_sigint")
@pytest.mark.parametrize("engine", ["exact", "scanpy"])
def test_interrupt_inside_igraph_is_raised(adata, monkeypatch, engine):
    scstab.tl.set_reference(adata)
    set_generator, draws = igraph.set_random_number_generator, itertools.count()

    def getrandbits(n_bits):
        if next(draws) == 100:
            signal.raise_signal(signal.SIGINT)
        return random.getrandbits(n_bits)

    others = {name: getattr(random, name) for name in ("random", "randint", "gauss")}
    spy = SimpleNamespace(getrandbits=getrandbits, **others)
    monkeypatch.setattr(
        igraph,
        "set_random_number_generator",
        lambda generator: set_generator(random if generator is random else spy),
    )
    with assert_rejected(adata, None, KeyboardInterrupt):
        run_tool("resolution", adata, engine=engine)


@pytest.mark.usefixtures("default_sigint")
def test_interrupt_caught_by_function_still_stops_call(adata):
    caught = []

    def function(cells, recipe):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            caught.append(True)
        return cells.obs["leiden"]

    with assert_rejected(adata, None, KeyboardInterrupt):
        run_tool("seed", adata, engine=function)
    assert caught == [True]


@pytest.mark.parametrize("role", ["embed", "engine"])
def test_function_input_copies_are_freed(adata, role):
    slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "obsp", "uns")}
    wide = anndata.AnnData(np.ones((adata.n_obs, 2500), "f4"), adata.obs, **slots)
    wide.raw = wide
    copies, live_counts = [], []

    def function(cells, *recipe):
        copies.append(weakref.ref(cells))
        live_counts.append(sum(copy() is not None for copy in copies))
        return cells.obs["leiden"] if recipe else cells.obsm["X_pca"]

    gc.disable()  # an automatic collection would hide the leak
    try:
        run_tool("subsample", wide, n_runs=2, **{role: function})
    finally:
        gc.enable()
    assert len(copies) > 2
    assert max(live_counts) == 1


def test_progress_bar_is_widget_in_notebook():
    code = (
        "from ipykernel.inprocess.ipkernel import InProcessKernel; InProcessKernel.instance();"
        "import IPython; IPython.get_ipython().config.IPKernelApp.name = 'notebook';"
        "import sys, tqdm.notebook; from scstab._execute.runner import ProgressBar;"
        "print(issubclass(ProgressBar, tqdm.notebook.tqdm), file=sys.__stdout__)"
    )
    assert run_python(code) == "True"


def run_python(code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_import_loads_no_heavy_module():
    assert (
        run_python("import sys, scstab; print({'numpy', 'numba', 'matplotlib'} & set(sys.modules))")
        == "set()"
    )


def test_scoring_never_loads_umap_or_pynndescent(adata, tmp_path):
    adata.write_h5ad(tmp_path / "cells.h5ad")
    code = (
        "import sys, anndata, scstab;"
        f"scstab.tl.stability(anndata.read_h5ad({str(tmp_path / 'cells.h5ad')!r}));"
        "print({'umap', 'pynndescent'} & set(sys.modules))"
    )
    assert run_python(code) == "set()"


def test_kernels_run_without_writable_cache(tmp_path):
    # Files instead of directories, since permissions do not stop root.
    shutil.copytree(
        Path(scstab.__file__).parent,
        tmp_path / "scstab",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    blocked = tmp_path / "scstab/_kernels/__pycache__"
    blocked.touch()
    code = (
        "import numpy, scstab; from scstab._kernels import graph, neighbors;"
        "print(scstab.__file__, graph.transpose_neighbors(numpy.ones((2, 1), 'u4'), "
        "numpy.ones((2, 1), 'f4'))[0])"
    )
    blocked_directories = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    assert (
        run_python(code, PYTHONPATH=str(tmp_path), **blocked_directories)
        == f"{tmp_path / 'scstab/__init__.py'} [0 2]"
    )
    assert not list(tmp_path.rglob("*.nbi"))
