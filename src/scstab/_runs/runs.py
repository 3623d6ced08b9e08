"""A run is the pipeline with one stage replaced or some cells masked. A plan is a set of runs."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .._core.recipe import GRAPH_PARAMETERS, Recipe
from .._core.states import Coordinates
from ..stages._cells import Thinning
from ..stages._clustering import build_clustering
from ..stages._function import Function
from ..stages._pipeline import Pipeline

MAX_RUNS = 1_000
_CONTROL_RUN_COUNT = 20


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    parameter: str
    value: str
    pipeline: Pipeline
    """Without preprocessing, it starts from the stored coordinates."""
    rebuild: bool = False
    """Whether to build a new graph instead of using the reference's."""
    cell_mask: np.ndarray | None = None
    """The cells that the run includes, or ``None`` for all."""
    rotate: bool = False
    """Whether to rotate the representation to its principal axes before taking ``n_pcs``."""
    thinning: Thinning | None = None
    seed: int = 0
    """The seed that its random preprocessing has, and that of a subclustering step receives."""
    graph_mask: np.ndarray | None = None
    """If set, the graph is built of only these cells, after the preprocessing of ``cell_mask``."""
    cluster_mask: np.ndarray | None = None
    """If set, the graph is restricted to these cells before it is clustered."""

    @property
    def recipe(self) -> Recipe:
        return self.pipeline.recipe

    @property
    def preprocessing(self) -> Pipeline:
        return self.pipeline.preprocessing

    @cached_property
    def cells_key(self) -> Hashable:
        """Equal for runs that start from the same values."""
        cells = None if self.cell_mask is None else np.packbits(self.cell_mask).tobytes()
        return cells, self.thinning

    @property
    def representation_key(self) -> tuple[str | None, int | None, bool]:
        return self.recipe.use_rep, self.recipe.n_pcs, self.rotate

    @property
    def coordinates_key(self) -> Hashable:
        """Equal for runs that preprocess the same values in the same way."""
        return self.cells_key, self.preprocessing

    @property
    def graph_key(self) -> Hashable:
        """Equal for runs that cluster the same graph."""
        names = ("metric", "n_neighbors", "use_weights", *GRAPH_PARAMETERS)
        graph = tuple(self.recipe[name] for name in names)
        return self.rebuild, self.coordinates_key, self.representation_key, graph

    def reseed(self, seed: int) -> Run:
        return replace(self, pipeline=self.pipeline.reseed(seed), seed=seed)

    def intersect_cells(self, mask: np.ndarray) -> np.ndarray:
        """Return ``mask`` restricted to the cells that the run clusters."""
        for run_mask in (self.cell_mask, self.graph_mask, self.cluster_mask):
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
    baseline: Pipeline = field(default_factory=Pipeline)
    """The pipeline with nothing changed, which the control reruns under other seeds."""
    skipped: str = ""
    """Why some default runs, or all, are left out."""

    @property
    def coordinates(self) -> Coordinates:
        if not any(run.preprocessing for run in self.runs):
            return Coordinates.STORED
        stages = self.baseline.preprocessing
        is_function = len(stages) == len(list_functions(stages)) == 1
        return Coordinates.FUNCTION if is_function else Coordinates.RERUN


def make_unchanged_run(source: Pipeline | Recipe, *, rebuild: bool = False) -> Run:
    pipeline = build_clustering(source) if isinstance(source, Recipe) else source
    return Run("unchanged", "none", "", pipeline, rebuild)


def list_functions(pipeline: Pipeline) -> list[Function]:
    return [stage for stage in pipeline.values() if isinstance(stage, Function)]


def group_runs(runs: Iterable[Run], get_key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        groups.setdefault(get_key(run), []).append(run)
    return list(groups.values())


def group_by_graph(runs: Iterable[Run]) -> list[list[Run]]:
    return group_runs(runs, lambda run: run.graph_key)


def check_run_count(n_runs: int, advice: str = "Ask for fewer") -> None:
    if n_runs > MAX_RUNS:
        raise ValueError(
            f"That makes {n_runs:,} runs, and the limit under one key is {MAX_RUNS:,}. {advice}."
        )


def derive_seed(*entropy: int) -> int:
    """Return a preprocessing seed. It is hashed, so no run replays a small seed of the user's."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)


def list_control_seeds(own_seed: int) -> list[int]:
    """Derive them from the reference's seed, so a control is the same whichever call made it."""
    return [(own_seed + 1000 * step) % 2**31 for step in range(1, _CONTROL_RUN_COUNT + 1)]


def list_seed_variants(recipe: Recipe) -> list[Recipe]:
    """Return ``recipe``, then the same under each seed of the seed control."""
    seeds = list_control_seeds(recipe.random_state)
    return [recipe, *(replace(recipe, random_state=seed) for seed in seeds)]
