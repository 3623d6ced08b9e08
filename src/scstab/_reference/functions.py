"""Check a user's ``engine`` or ``embed`` function on the runs of its seed control."""

from typing import NamedTuple

import numpy as np

from .._core.messages import emit_warning
from .._core.names import get_function_name
from .._core.states import Reproduction
from .._execute.dataset import Dataset
from .._execute.embedded import embed_runs
from .._execute.runner import ProgressBar, execute_runs
from .._execute.task import Engine
from .._runs.reference import Reference
from .._runs.runs import Run
from .check import Fit, assess_coordinates, assess_reruns
from .messages import format_fit_warning, make_function_error


class FunctionCheck(NamedTuple):
    partitions: list[np.ndarray]
    fit: Fit | None
    """``None`` if ``embed`` returns the reference's coordinates, which are already checked."""


def check_user_functions(
    reference: Reference,
    runs: list[Run],
    engine: Engine,
    dataset: Dataset,
    progress: ProgressBar | None = None,
    *,
    warned_of: str | None = None,
) -> FunctionCheck:
    """Execute ``runs``, and warn if they do not reproduce ``reference``.

    ``warned_of`` is a ``Reproduction`` that was already reported, and needs no second warning.
    """
    embed, run_dataset, arguments = runs[0].embed, dataset, []
    if embed is not None:
        arguments.append(
            f"embed={get_function_name(embed)}" if callable(embed) else "the rerun pipeline"
        )
        adata = dataset.read_adata(runs[0])
        runs, run_dataset = embed_runs(runs, adata, dataset.clustered_mask, dataset.n_jobs)
    partitions = list(execute_runs(runs, engine, run_dataset, progress).values())
    fit: Fit | None
    if engine.is_user_function:
        arguments.append(f"engine={engine.name}")
        fit, expected = assess_reruns(reference.labels, partitions), Reproduction.EXACTLY
        if fit.reproduced == Reproduction.NO and not reference.is_stated:
            raise make_function_error(reference, " and ".join(arguments), fit)
    else:
        fit = assess_coordinates(
            reference.labels, run_dataset.compute_coordinates(runs[0]), dataset
        )
        expected = Reproduction.APPROXIMATELY
    if fit is not None and fit.reproduced not in (expected, warned_of):
        emit_warning(
            format_fit_warning(reference.name, reference.labels, " and ".join(arguments), fit)
        )
    return FunctionCheck(partitions, fit)
