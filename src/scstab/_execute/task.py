"""The interface between the engines and the runner."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from .._runs.runs import Run
from .dataset import Dataset


class Task(NamedTuple):
    function: Callable[..., Iterator[Any]]
    """Called as ``function(runs, *shared)``. Yields each run's labels, for its clustered cells."""
    runs: list[Run]
    shared: tuple[Any, ...]
    """Large objects, each a separate argument: Dask sends those to a worker only once."""
    executor: Literal["threads", "processes", "caller"]
    """Where it runs, unless the user has chosen a joblib backend."""
    max_concurrency: int = sys.maxsize
    """How many such tasks may share one process's memory."""


class Engine(NamedTuple):
    name: str
    create_tasks: Callable[[list[Run], Dataset], list[Task]]
    is_user_function: bool = False
