"""Plan the runs under other seeds of the clusterer or of Harmony."""

from dataclasses import replace

from .._core.recipe import Recipe
from .._core.states import PerturbationKind
from .._runs.runs import Plan, Run
from .embedding import Embedding

SEED_RUN_COUNT = 5
_CONTROL_RUN_COUNT = 20
_INTEGRATION_SEED_OFFSET = 100_000
"""Harmony's own seed is not recorded. The offset avoids the small seeds that users choose."""


def plan_seed(recipe: Recipe, n_runs: int, random_state: int) -> Plan:
    seeds = [(random_state + step) % 2**31 for step in range(1, n_runs + 2)]
    runs = [
        Run(f"seed_{seed}", "random_state", str(seed), replace(recipe, random_state=seed))
        for seed in seeds
        if seed != recipe.random_state
    ]
    return Plan(
        PerturbationKind.SEED,
        "seed",
        "the clusterer's seed",
        "the cells, the graph and the resolution",
        runs[:n_runs],
    )


def plan_integration_seed(
    recipe: Recipe, embedding: Embedding, n_runs: int, random_state: int
) -> Plan:
    """Return a plan whose ``embedding`` reruns Harmony on the stored uncorrected coordinates."""
    first_seed = _INTEGRATION_SEED_OFFSET + random_state + 1
    runs = [
        Run(
            f"integration_seed_{seed}",
            "integration_seed",
            str(seed),
            recipe,
            rebuild=True,
            embed=embedding.embed,
            integration_seed=seed,
        )
        for seed in range(first_seed, first_seed + n_runs)
    ]
    return Plan(
        PerturbationKind.INTEGRATION_SEED,
        "integration_seed",
        "Harmony's seed",
        "the cells, the uncorrected coordinates and the clustering settings",
        runs,
        preprocessing=embedding.record,
    )


def list_seed_variants(recipe: Recipe) -> list[Recipe]:
    """Return ``recipe``, then the same under each seed of the seed control.

    The seeds derive from the recipe's own, so a shared control is the same whichever call made it.
    """
    steps = range(1, _CONTROL_RUN_COUNT + 1)
    seeds = [(recipe.random_state + 1000 * step) % 2**31 for step in steps]
    return [recipe, *(replace(recipe, random_state=seed) for seed in seeds)]
