"""The cache of compiled code, and running without the compiler. Each needs a new process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scstab import _kernels

CALL_KERNEL = (
    "from kernels.outer import outer; print(outer(), sum(outer.stats.cache_hits.values()))"
)
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); "


def run_script(script, directory, **environment):
    process = subprocess.run(
        [sys.executable, "-B", "-c", script],
        cwd=directory,
        env=os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache")} | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def write_step(directory, value):
    source = f"from .compile import step\n@step\ndef inner(): return {value}"
    (directory / "kernels/inner.py").write_text(source)


@pytest.fixture
def directory(tmp_path):
    """A package whose one kernel calls a step in another file."""
    (package := tmp_path / "kernels").mkdir()
    shutil.copy(Path(_kernels.__file__).with_name("compile.py"), package)
    (package / "outer.py").write_text(
        "from .compile import kernel\nfrom .inner import inner\n"
        "@kernel\ndef outer(): return inner()"
    )
    write_step(tmp_path, 1)
    return tmp_path


def test_cache_is_invalidated_by_any_kernel_file(directory):
    assert [run_script(CALL_KERNEL, directory) for _ in range(2)] == [["1", "0"], ["1", "1"]]
    write_step(directory, 2)
    assert run_script(CALL_KERNEL, directory) == ["2", "0"]
    assert len(list(directory.rglob("*.nbc"))) == 1  # the stale code is deleted


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot limit the size of files")
def test_full_disk_neither_raises_nor_loads_stale_code(directory):
    run_script(CALL_KERNEL, directory)
    write_step(directory, 2)
    assert run_script(FULL_DISK + CALL_KERNEL, directory) == ["2", "0"]
    assert not list(directory.rglob("*.nbc"))
    assert run_script(CALL_KERNEL, directory) == ["2", "0"]


def test_kernels_run_without_jit(tmp_path):
    script = """
import warnings, numpy as np, scstab
from scstab._kernels import graph, leiden, neighbors
warnings.simplefilter("error")
truth = np.repeat([0, 1], [40, 24])
points = np.random.default_rng(0).normal(size=(64, 3)).astype("f4") + 20 * truth[:, None]
full = graph.build_umap_graph(neighbors.search_neighbors(points, 10))
subgraph = graph.induce_subgraph(full, np.arange(64) > 3)
labels = leiden.run_leiden(subgraph, 0.1, n_iterations=2, seed=0)
print(np.array_equal(labels, truth[4:]), scstab.metrics.snc(points, points, n_draws=3).steadiness)
"""
    assert run_script(script, tmp_path, NUMBA_DISABLE_JIT="1") == ["True", "1.0"]
    assert not (tmp_path / "cache").exists()
