"""A run is the recipe with one thing changed. A plan is the runs of one perturbation."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.recipe import GRAPH_PARAMETERS, Recipe
from ..stages._cells import Thinning
from .reference import PreprocessingRecord

MAX_RUNS = 1_000


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    parameter: str
    value: str
    recipe: Recipe
    rebuild: bool = False
    """Whether to build a new graph instead of using the reference's."""
    cell_mask: np.ndarray | None = None
    """The cells that the run includes, or ``None`` for all."""
    rotate: bool = False
    """Whether to rotate the representation to its principal axes before taking ``n_pcs``."""
    embed: Any = None
    """Computes the coordinates anew: a function of an AnnData, or a ``Pipeline``."""
    thinning: Thinning | None = None
    n_top_genes: int | None = None
    """The number of genes that a ``Pipeline`` selects, if not the reference's."""
    integration_seed: int = 0
    """The seed of a ``Pipeline``'s Harmony step."""
    cluster_mask: np.ndarray | None = None
    """If set, the graph of ``cell_mask`` is restricted to these cells before it is clustered."""

    @property
    def representation_key(self) -> tuple[str | None, int | None, bool]:
        return self.recipe.use_rep, self.recipe.n_pcs, self.rotate

    @property
    def graph_key(self) -> Hashable:
        """Equal for runs that cluster the same graph."""
        search = (self.representation_key, self.recipe.metric, self.recipe.n_neighbors)
        return (
            self.rebuild,
            search,
            tuple(self.recipe[name] for name in GRAPH_PARAMETERS),
            id(self.cell_mask),
            id(self.embed),
            self.thinning,
            self.n_top_genes,
            self.integration_seed,
        )

    def intersect_cells(self, mask: np.ndarray) -> np.ndarray:
        """Return ``mask`` restricted to the cells that the run clusters."""
        for run_mask in (self.cell_mask, self.cluster_mask):
            if run_mask is not None:
                mask = mask & run_mask
        return mask

    def select_cells(self, values: np.ndarray) -> np.ndarray:
        return values if self.cell_mask is None else values[self.cell_mask]


@dataclass(frozen=True)
class Plan:
    kind: str
    """A ``PerturbationKind``. Unlike ``name``, the user cannot choose it."""
    name: str
    changed: str
    """What differs from the reference and by how much, as a phrase for the methods paragraph."""
    held_fixed: str
    runs: list[Run]
    skipped: str = ""
    """Why some default runs, or all, are left out."""
    preprocessing: PreprocessingRecord | None = None
    """The inferred preprocessing, if the plan asked for it."""


def make_unchanged_run(recipe: Recipe) -> Run:
    return Run("unchanged", "none", "", recipe)


def group_by_graph(runs: Iterable[Run]) -> list[list[Run]]:
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.graph_key, []).append(run)
    return list(groups.values())


def check_run_count(n_runs: int, advice: str = "Ask for fewer") -> None:
    if n_runs > MAX_RUNS:
        raise ValueError(
            f"That makes {n_runs:,} runs, and the limit under one key is {MAX_RUNS:,}. {advice}."
        )
