"""Execute any list of runs, on any engine, on the active joblib backend."""

import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from itertools import takewhile
from typing import Any

import joblib
import numpy as np
from tqdm import TqdmWarning

from .._core.threads import SERIAL_BLAS
from .._runs.runs import Run
from .dataset import Dataset
from .preprocessing import create_preprocessing_tasks
from .task import Engine, Task

# A notebook without ipywidgets gets a bar of text, and needs no warning about that.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm

_RunLabels = Generator[tuple[Run, np.ndarray]]


class ProgressBar(tqdm):
    """A progress bar that leaves no monitor thread behind. In a notebook it is a widget."""

    monitor_interval = 0
    _lock = threading.RLock()  # tqdm's own is acquired in several steps, which Ctrl-C can separate

    def __init__(self, name: str, total: int | None, shown: bool, unit: str = "run") -> None:
        super().__init__(desc=name, total=total, unit=unit, disable=not shown)

    def refresh(self, *_: Any, **__: Any) -> None:
        """Unlike tqdm, release the lock after an interrupt, since other threads would deadlock."""
        with self._lock:
            super().refresh(nolock=True)


def execute_runs(
    runs: list[Run], engine: Engine, dataset: Dataset, progress: ProgressBar | None = None
) -> dict[Run, np.ndarray]:
    """Return each run's cluster number for every cell, with -1 for the cells not in the run."""
    tasks = create_preprocessing_tasks(engine, [run for run in runs if run.preprocessing], dataset)
    if plain_runs := [run for run in runs if not run.preprocessing]:
        tasks += engine.create_tasks(plain_runs, dataset)
    partitions = {}
    for executor in dict.fromkeys(task.executor for task in tasks):
        # Longest first, which balances the load at the end.
        executor_tasks = sorted(
            (task for task in tasks if task.executor == executor),
            key=_estimate_task_size,
            reverse=True,
        )
        with closing(_execute_tasks(executor_tasks, dataset.n_jobs or -1)) as results:
            for run, labels in results:
                partitions[run] = _expand_to_all_cells(labels, run, dataset.clustered_mask)
                if progress is not None:
                    progress.update()
    return {run: partitions[run] for run in runs}


def execute_assigned(
    assigned: Mapping[Run, Engine], dataset: Dataset, progress: ProgressBar | None
) -> dict[Run, np.ndarray]:
    """Execute each run on its assigned engine, and return as :func:`execute_runs` does."""
    partitions: dict[Run, np.ndarray] = {}
    for engine in dict.fromkeys(assigned.values()):
        runs = [run for run in assigned if assigned[run] == engine]
        partitions |= execute_runs(runs, engine, dataset, progress)
    return partitions


def _estimate_task_size(task: Task) -> int:
    return sum(run.recipe.n_neighbors for run in task.runs)


def _expand_to_all_cells(labels: np.ndarray, run: Run, clustered: np.ndarray) -> np.ndarray:
    codes = np.full(len(clustered), -1, np.min_scalar_type(-1 - int(labels.max(initial=0))))
    codes[run.intersect_cells(clustered)] = labels
    return codes


def _execute_tasks(tasks: list[Task], n_jobs: int) -> _RunLabels:
    """Yield each run with its labels on completion. Closing the generator cancels the rest."""
    executor = tasks[0].executor
    prefer = "processes" if executor == "processes" else "threads"
    backend, _ = joblib.parallel.get_active_backend(prefer=prefer)
    if getattr(backend, "uses_threads", False):
        n_threads = 1 if executor == "caller" else backend.effective_n_jobs(n_jobs)
        n_threads = min(n_threads, *(task.max_concurrency for task in tasks))
        return (
            _execute_in_caller(tasks) if n_threads == 1 else _execute_in_threads(tasks, n_threads)
        )
    if not backend.supports_return_generator:
        raise ValueError(
            f"joblib's {type(backend).__name__} cannot return runs as they finish, which scstab "
            "needs. Pass backend='loky', 'threading' or 'dask' to joblib.parallel_config."
        )
    return _execute_on_backend(tasks, n_jobs, prefer)


def _execute_in_caller(tasks: list[Task]) -> _RunLabels:
    for task in tasks:
        yield from zip(task.runs, task.function(task.runs, *task.shared), strict=True)


def _execute_in_threads(tasks: list[Task], n_threads: int) -> _RunLabels:
    """Use a private thread pool, because joblib's keeps working after an error."""
    stopped = threading.Event()

    def execute_task(task: Task) -> list[tuple[Run, np.ndarray]]:
        return list(takewhile(lambda _: not stopped.is_set(), _execute_in_caller([task])))

    with SERIAL_BLAS:
        pool = ThreadPoolExecutor(n_threads, "scstab worker")
        try:
            for future in as_completed(pool.submit(execute_task, task) for task in tasks):
                yield from future.result()
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)


def _execute_on_backend(tasks: list[Task], n_jobs: int, prefer: str) -> _RunLabels:
    parallel = joblib.Parallel(n_jobs, prefer=prefer, batch_size=1, return_as="generator_unordered")
    results = parallel(
        joblib.delayed(_execute_task)(task_index, task.function, task.runs, *task.shared)
        for task_index, task in enumerate(tasks)
    )
    try:
        for task_index, labels in results:
            yield from zip(tasks[task_index].runs, labels, strict=True)
    finally:
        # Cancels the rest and ends the workers. joblib would warn of the unused results.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*input task iterator", UserWarning)
            results.close()


def _execute_task(
    task_index: int, function: Callable[..., Iterator[Any]], *arguments: Any
) -> tuple[int, list[np.ndarray]]:
    return task_index, list(function(*arguments))
