"""The ``scstab`` command."""

import io
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from .._core.errors import NextCallError
from .advice import format_command_line
from .parser import parse_options
from .signals import interrupt_on_signals


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a label's script
    options = parse_options(arguments)
    with interrupt_on_signals() as received_signals:
        try:
            _run_job(options)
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


def _run_job(options: Namespace) -> None:
    from .job import run_job  # imported here, so that --help does not load scanpy

    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        run_job(options)


def _print_error(error: Exception, options: Namespace) -> None:
    if isinstance(error, NextCallError):
        _print_message(f"error: {error.cause}")
        print(format_command_line(error.call, options), file=sys.stderr)
    elif isinstance(error, MemoryError):
        _print_message(f"error: Out of memory. A lower --n-jobs needs less. {error}")
    else:
        _print_message(f"error: {error}")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _print_message(f"warning: {message}")


def _print_message(message: str) -> None:
    """Print ``message`` to stderr on one line."""
    print("scstab:", *message.split(), file=sys.stderr)
