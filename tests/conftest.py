import gc
import logging
import os
from unittest.mock import patch

import matplotlib
import pytest
from anndata.acc import A
from support import (
    add_leiden,
    add_neighbors,
    make_adata,
    make_cells,
    make_gaussian_groups,
)

import scstab

matplotlib.use("agg")

# scanpy has a serial variant of each kernel for worker threads, which compiles much faster.
SERIAL_KERNELS = patch("fast_array_utils.numba._is_on_worker_thread", lambda: True)
SERIAL_KERNELS.start()


def pytest_xdist_setupnodes():
    """Workers occupy every core, so the thread pools of their libraries would only spin."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # numba sets its own number of threads.


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which would traverse them each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def parallel_kernels():
    """Let scanpy call its parallel kernels from the main thread, as it does for users."""
    SERIAL_KERNELS.stop()
    yield
    SERIAL_KERNELS.start()


@pytest.fixture(scope="session")
def _cells():
    return make_cells()


@pytest.fixture
def adata(_cells):
    """400 generated cells in overlapping groups, so that the runs' partitions differ."""
    return _cells.copy()


@pytest.fixture(scope="session")
def _scored(_cells):
    return scstab.tl.stability(_cells, progress=False, copy=True)


@pytest.fixture
def scored(_scored):
    return _scored.copy()


@pytest.fixture
def counts():
    return scstab.datasets.blobs()


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "scstab")
    return caplog


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(scope="session")
def _overclustered():
    coordinates, truth = make_gaussian_groups([250, 200, 150], 4)
    adata = add_neighbors(make_adata(coordinates, truth=truth.astype(str)), use=A.obsm["X_pca"])
    scstab.tl.stability(add_leiden(adata, resolution=1.5), engine="fast", snc=False, progress=False)
    return adata


@pytest.fixture
def overclustered(_overclustered):
    """Three separated populations, each divided into several clusters, with a stability result."""
    return _overclustered.copy()
