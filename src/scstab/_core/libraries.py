"""Call libraries that are not thread-safe, or that cannot handle Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

LIBRARY_LOCK = threading.RLock()
"""Held by any code that may call scanpy or seed igraph, neither of which is thread-safe.

scanpy's preset and igraph's generator are process-wide, and numba's workqueue layer aborts the
process if two threads enter scanpy's parallel kernels.
"""
TERMINATION_SIGNALS = [
    number
    for number in signal.Signals
    if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
]


@contextmanager
def use_scanpy() -> Iterator[ModuleType]:
    """Yield the scanpy module under its version 1 preset, in one thread at a time."""
    import scanpy as sc

    with LIBRARY_LOCK, sc.settings.override(preset=sc.Preset.ScanpyV1):
        yield sc


@contextmanager
def defer_interrupts(*, also_at_once: bool = False) -> Iterator[list[BaseException]]:
    """Raise the exception of a signal handler only after the block. Yield the pending ones."""
    pending: list[BaseException] = []

    def defer_exception(handler: Callable[..., Any], *arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            pending.append(error)
            if also_at_once:
                raise

    with ExitStack() as stack:
        # Handlers run only in the main thread, so no other can be interrupted.
        is_main_thread = threading.current_thread() is threading.main_thread()
        for number in TERMINATION_SIGNALS if is_main_thread else ():
            if callable(handler := signal.getsignal(number)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, partial(defer_exception, handler))
        yield pending
    if pending:
        raise pending[0]
