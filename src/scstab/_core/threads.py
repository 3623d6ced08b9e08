"""Threads on this machine, for work on arrays that are too large to send anywhere."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ContextDecorator, ExitStack
from functools import cache
from numbers import Integral
from threading import Lock

import joblib
from threadpoolctl import ThreadpoolController


class _SerialBlas(ContextDecorator):
    """A reentrant context in which BLAS has one thread, since its threads spin against ours.

    The limit is process-wide, so the last context to exit restores it.
    """

    def __init__(self) -> None:
        self._lock, self._depth, self._limit = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._depth == 0:
                self._limit.enter_context(_get_pool_controller().limit(limits=1, user_api="blas"))
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                self._limit.close()


SERIAL_BLAS = _SerialBlas()


@cache
def _get_pool_controller() -> ThreadpoolController:
    """Return the controller of the native thread pools, which takes a scan of every library."""
    import scipy.linalg  # noqa: F401  # SciPy has a BLAS of its own, which must be loaded by now.

    return ThreadpoolController()


def resolve_thread_count(n_jobs: int | None) -> int:
    """Resolve ``n_jobs`` as joblib does, except that ``None`` is every usable core."""
    if n_jobs is None:
        return joblib.cpu_count()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a non-zero integer, or None for every core: {n_jobs!r}.")
    return n_jobs if n_jobs > 0 else max(1, joblib.cpu_count() + 1 + n_jobs)


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], n_jobs: int | None
) -> Iterator[Output]:
    """Yield ``function(item)`` in order. An interrupt cancels the items not yet started."""
    n_threads = resolve_thread_count(n_jobs)
    if n_threads == 1:
        yield from map(function, items)
        return
    with SERIAL_BLAS, ThreadPoolExecutor(n_threads) as pool:
        yield from pool.map(function, items)


def run_in_threads[Item](
    function: Callable[[Item], object], items: Iterable[Item], n_jobs: int | None
) -> None:
    for _ in map_in_threads(function, items, n_jobs):
        pass


def split_range(n: int, size: int) -> list[tuple[int, int]]:
    """Split ``range(n)`` into (start, stop) pairs."""
    return [(start, min(start + size, n)) for start in range(0, n, size)]
