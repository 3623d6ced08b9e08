"""Vary k, the number of neighbours."""

from dataclasses import replace

from .._core.errors import UnsupportedError
from .._core.messages import join_words
from .._core.recipe import Recipe
from .._core.states import PerturbationKind
from .._runs.runs import Plan, Run


def _describe_valid_range(n_cells: int) -> str:
    return f"n_neighbors must be between 2 and {n_cells - 1}, as there are {n_cells} cells"


def check_neighbor_counts(n_cells: int, n_neighbors: list[int]) -> None:
    if n_neighbors and max(n_neighbors) >= n_cells:
        raise ValueError(f"{_describe_valid_range(n_cells)}, not {max(n_neighbors)}.")


def plan_n_neighbors(recipe: Recipe, n_cells: int, n_neighbors: list[int]) -> Plan:
    """Plan a run for each of ``n_neighbors``, by default for two thirds of k and twice k."""
    n_batches = recipe.n_batches or 1
    if uneven := [k for k in n_neighbors if k % n_batches]:
        raise ValueError(
            f"This bbknn graph divides its {recipe.n_neighbors} neighbours equally among the "
            f"{n_batches} batches of {recipe.graph_batch!r}. Pass multiples of {n_batches} as "
            f"n_neighbors, not {uneven[0]}."
        )
    per_batch = recipe.neighbors_within_batch
    defaults = [n_batches * round(2 * per_batch / 3), n_batches * 2 * per_batch]
    requested = n_neighbors or [k for k in defaults if k != recipe.n_neighbors]
    runs = [
        Run(f"n_neighbors_{k}", "n_neighbors", str(k), replace(recipe, n_neighbors=k), rebuild=True)
        for k in requested
        if 2 <= k < n_cells
    ]
    valid_range = _describe_valid_range(n_cells)
    if not runs:
        raise UnsupportedError(f"{valid_range}, and no default is. Pass n_neighbors=.")
    values = join_words(run.value for run in runs)
    return Plan(
        PerturbationKind.N_NEIGHBORS,
        "n_neighbors",
        f"the number of neighbours, from {recipe.n_neighbors} to {values}",
        "the cells, their coordinates, the resolution and the seed",
        runs,
        skipped=f"One default run, because {valid_range}." if len(runs) < len(requested) else "",
    )
