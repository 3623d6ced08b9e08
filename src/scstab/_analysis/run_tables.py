"""Tables of runs and of the recipe, and the selection of runs by name."""

from collections.abc import Iterable
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from .._core.arguments import validate_choice, validate_list
from .._core.names import reserve_unique_name
from .._core.states import Source
from .._runs.reference import Reference
from ..metrics._contingency import ContingencyTable
from .result import Result

RUN_SCORES = ("ari", "rand", "ecs")
SUMMARY_LEVELS = {"perturbation": ["perturbation"], "value": ["perturbation", "parameter", "value"]}


def select_perturbations(result: Result, names: str | Iterable[str] | None) -> list[str]:
    """Validate ``names``, which may include controls. The default is every perturbation."""
    stored_names = list(result.runs["perturbation"].unique())
    selected = validate_list("perturbation", names, partial(validate_choice, choices=stored_names))
    return selected or result.perturbations


def select_run(result: Result, run: str | None) -> str:
    """Validate ``run``. The default is the run with the lowest ARI."""
    if run is None:
        return find_worst_run(result.runs.loc[result.list_runs(*result.perturbations)])
    return validate_choice("run", run, list(result.runs.index))


def find_worst_run(runs: pd.DataFrame) -> str:
    return runs["ari"].fillna(np.inf).idxmin()


def summarize_runs(result: Result, by: str = "perturbation") -> pd.DataFrame:
    """Return the table of ``get.summary``."""
    levels = SUMMARY_LEVELS[by]
    runs = result.runs.loc[result.list_runs(*result.perturbations)]
    rows = [
        dict(zip(levels, names, strict=True)) | _summarize_run_set(result, run_set)
        for names, run_set in runs.groupby(levels, sort=False)
    ]
    return pd.DataFrame(rows).set_index(levels)


def _summarize_run_set(result: Result, runs: pd.DataFrame) -> dict[str, Any]:
    perturbation = runs["perturbation"].iloc[0]
    info = result.perturbation_info[perturbation]
    has_control = bool(runs["control"].iloc[0])
    controls = result.runs.loc[result.list_control_runs(perturbation) if has_control else []]
    ari, rand = runs["ari"].dropna(), runs["rand"].dropna()
    return {
        "n_runs": len(runs),
        **{f"ari_{statistic}": ari.agg(statistic) for statistic in ("min", "median", "max")},
        "control_ari_median": controls["ari"].median(),
        "worst_run": find_worst_run(runs),
        "ari_mean": ari.mean(),
        **{f"rand_{name}": rand.agg(name) for name in ("min", "median", "mean", "max")},
        "control_rand_median": controls["rand"].median(),
        "ecs_median": runs["ecs"].dropna().median(),
        "control_ecs_median": controls["ecs"].median(),
        "steadiness_min": runs["steadiness"].min(),
        "cohesiveness_min": runs["cohesiveness"].min(),
        "n_cells_min": runs["n_cells"].min(),
        "reference": result.reference_name,
        "reproduced": str(result.get_reproduction(perturbation)),
        "changed": info.changed,
        "held_fixed": info.held_fixed,
    }


def build_between_runs_table(
    result: Result, score: str = "ari", perturbation: str | Iterable[str] | None = None
) -> pd.DataFrame:
    """Return the table of ``get.between_runs``."""
    validate_choice("score", score, RUN_SCORES)
    perturbations = select_perturbations(result, perturbation)
    runs = [run for name in perturbations for run in result.list_runs(name)]
    codes = [result.get_partition(run).codes for run in runs]
    matrix = np.eye(len(runs))
    for first, second in combinations(range(len(runs)), 2):
        table = ContingencyTable(codes[first], codes[second])
        matrix[first, second] = matrix[second, first] = getattr(table, score)()
    return pd.DataFrame(matrix, runs, runs)


def build_recipe_table(result: Result) -> pd.DataFrame:
    """Return the table of ``get.recipe``. With steps, ``step`` is the first level of its index."""
    if not (result.reference.steps and result.recipe):
        return _build_parameter_table(result.reference)
    references = result.reference.list_step_references()
    tables = [_build_parameter_table(reference) for reference in references]
    used_names: set[str] = set()
    names = [reserve_unique_name(reference.name, used_names) for reference in references]
    return pd.concat(tables, keys=names, names=["step"])


def _build_parameter_table(reference: Reference) -> pd.DataFrame:
    rows = {
        name: (value, str(source)) for name, (value, source) in reference.list_recipe_rows().items()
    }
    if rows and reference.is_induced_subgraph:
        rows["induced_subgraph"] = (True, Source.INFERRED.value)
    origin = reference.origin
    if rows and reference.is_standard:
        rows["pipeline"] = ("standard, not the one that made the labels", Source.STATED.value)
    if rows and origin.alternatives:
        rows["alternatives"] = (", ".join(origin.alternatives), Source.ASSUMED.value)
    if rows and origin.edited_cell_count:
        rows["n_edited"] = (origin.edited_cell_count, Source.INFERRED.value)
    index = pd.Index(list(rows), name="item")
    return pd.DataFrame(list(rows.values()), index, ["value", "source"], dtype=object)
