"""Calls of scanpy on a Dask worker with several threads."""

import os
import subprocess
import sys

import distributed
import joblib
import scanpy as sc
from anndata.acc import A
from support import NO_PROGRESS, make_cells

import scstab


def embed_with_scanpy(adata):
    sc.pp.neighbors(adata, use=A.obsm["X_pca"])
    return adata.obsm["X_pca"]


def subsample_on_dask_threads(adata):
    client = distributed.Client(
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        n_workers=1,
        threads_per_worker=3,
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )
    with client, joblib.parallel_config(backend="dask"):
        scstab.tl.subsample(adata, n_runs=12, engine="scanpy", **NO_PROGRESS)
        scstab.tl.subsample(
            adata, n_runs=6, embed=embed_with_scanpy, name="embedded", **NO_PROGRESS
        )


def test_dask_threads_keep_preset_and_survive_workqueue_layer():
    """In a subprocess, because numba selects its threading layer once and aborts on failure."""
    environment = os.environ | {
        "NUMBA_THREADING_LAYER": "workqueue",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    process = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr[-1000:]
    assert process.stdout.split() == ["scanpy-v2-preview", "18"]


if __name__ == "__main__":
    cells = make_cells()
    with sc.settings.override(preset=sc.Preset.ScanpyV2Preview):
        subsample_on_dask_threads(cells)
        print(sc.settings.preset.value, scstab.get.partitions(cells).shape[1])
