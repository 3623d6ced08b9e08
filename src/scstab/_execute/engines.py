"""Engines turn runs into tasks that yield labels. This module chooses one for each run."""

from collections.abc import Callable
from typing import Any

from scipy import sparse

from .._core.messages import quote_names
from .._core.recipe import Recipe
from .._runs.runs import Run, list_functions
from .fast import create_kernel_tasks
from .function import create_function_tasks
from .library import create_scanpy_tasks
from .replay import create_replay_tasks, estimate_replay_seconds
from .task import Engine

EngineChoice = str | Callable[[Any, Any], Any]

FAST_ENGINE = Engine("fast", create_kernel_tasks)
SCANPY_ENGINE = Engine("scanpy", create_scanpy_tasks)
REPLAY_ENGINE = Engine("scanpy", create_replay_tasks)

ENGINE_NAMES = ("auto", "exact", "fast", "scanpy")

_CHEAP_REPLAY_SECONDS = 0.14
"""The estimated cost of one run up to which ``"auto"`` replays. It replays about a dozen."""


def validate_engine(engine: EngineChoice) -> None:
    if not callable(engine) and engine not in ENGINE_NAMES:
        raise ValueError(
            f"engine must be one of {quote_names(ENGINE_NAMES)}, or a function "
            f"(adata, recipe) -> labels, not {engine!r}."
        )


def should_replay(engine: EngineChoice, recipe: Recipe, adjacency: sparse.csr_matrix) -> bool:
    """Return whether to replay on the graph ``adjacency``. No timing is involved."""
    if engine == "auto":
        return estimate_replay_seconds(recipe, adjacency) <= _CHEAP_REPLAY_SECONDS
    return engine in ("exact", "scanpy")


def is_exact_replay(run: Run, engine: EngineChoice, replayable: bool) -> bool:
    """Return whether the run equals ``sc.tl.leiden`` on the reference's stored graph."""
    is_unchanged_graph = not run.rebuild and run.cell_mask is None
    return (
        replayable and engine != "fast" and is_unchanged_graph and not list_functions(run.pipeline)
    )


def assign_engines(runs: list[Run], engine: EngineChoice, replayable: bool) -> dict[Run, Engine]:
    return {run: select_engine(run, engine, replayable) for run in runs}


def select_engine(run: Run, engine: EngineChoice, replayable: bool = False) -> Engine:
    if functions := list_functions(run.pipeline.clustering):
        return Engine(functions[-1].function_name, create_function_tasks, is_user_function=True)
    if engine == "scanpy":
        return SCANPY_ENGINE
    return REPLAY_ENGINE if is_exact_replay(run, engine, replayable) else FAST_ENGINE
