"""The ``scstab`` command."""

import io
import signal
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from .._core.errors import NextCallError
from .._core.libraries import TERMINATION_SIGNALS
from .parser import format_command_line, parse_options


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a label's script
    options = parse_options(arguments)
    with _interrupt_on_signals() as received_signals:
        try:
            from .job import run_job  # imported here, so that --help does not load scanpy

            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _print_message(
                    f"warning: {message}"
                )
                run_job(options)
        except BaseException as error:
            # An interrupted library may raise anything, such as an ImportError.
            if received_signals:
                _print_message(f"stopped by {received_signals[0].name}.")
                return 128 + received_signals[0]
            if not isinstance(error, ValueError | OSError | MemoryError):
                raise
            _print_error(error, options)
            return 1
    return 0


def _print_error(error: Exception, options: Namespace) -> None:
    if isinstance(error, NextCallError):
        _print_message(f"error: {error.cause}")
        print(format_command_line(error.call, options), file=sys.stderr)
    elif isinstance(error, MemoryError):
        _print_message(f"error: Out of memory. A lower --n-jobs needs less. {error}")
    else:
        _print_message(f"error: {error}")


def _print_message(message: str) -> None:
    """Print ``message`` to stderr on one line."""
    print("scstab:", *message.split(), file=sys.stderr)


class _SignalInterrupt(KeyboardInterrupt):
    """A subclass, since ``KeyboardInterrupt`` sets the exit status if it passes an ``exec``."""


@contextmanager
def _interrupt_on_signals() -> Iterator[list[signal.Signals]]:
    """Raise termination signals as exceptions, so that workers end and scratch files are removed.

    Yield the list of received signals. An ignored one, as under ``nohup``, remains ignored.
    """
    received: list[signal.Signals] = []
    previous_hook = sys.unraisablehook

    def raise_interrupt(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        raise _SignalInterrupt

    def repeat_dropped_signal(event: sys.UnraisableHookArgs) -> None:
        # Python drops an exception that is raised in a finalizer or in a callback from C.
        if isinstance(event.exc_value, _SignalInterrupt):
            timer = threading.Timer(0.05, signal.raise_signal, received[:1])
            stack.callback(timer.cancel)
            timer.start()
        elif not received:
            previous_hook(event)

    with ExitStack() as stack:
        for number in TERMINATION_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, raise_interrupt))
        sys.unraisablehook = repeat_dropped_signal
        stack.callback(setattr, sys, "unraisablehook", previous_hook)
        yield received
