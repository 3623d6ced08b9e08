"""Plan the runs at other resolutions."""

from dataclasses import replace

from .._core.messages import join_words
from .._core.recipe import Recipe
from .._core.states import PerturbationKind
from .._runs.runs import Plan, Run

_DEFAULT_FACTORS = (0.8, 0.9, 1.1, 1.2)


def plan_resolution(recipe: Recipe, resolutions: list[float]) -> Plan:
    # Rounded, so that the run named 0.88 is the one that a user gets by typing 0.88.
    defaults = [float(f"{factor * recipe.resolution:.12g}") for factor in _DEFAULT_FACTORS]
    runs = [
        Run(
            f"resolution_{value:.4g}",
            "resolution",
            f"{value:.4g}",
            replace(recipe, resolution=value),
        )
        for value in resolutions or defaults
    ]
    values = join_words(run.value for run in runs)
    changed = f"the resolution, from {recipe.resolution:.4g} to {values}"
    return Plan(
        PerturbationKind.RESOLUTION,
        "resolution",
        changed,
        "the cells, the graph and the seed",
        runs,
    )
