"""Plan the runs on random subsets of the cells."""

from collections.abc import Iterator

import numpy as np

from .._core.errors import UnsupportedError
from .._core.messages import join_words
from .._core.recipe import Recipe
from .._core.states import GraphMethod, PerturbationKind
from .._runs.runs import Plan, Run
from .embedding import STORED_COORDINATES, Embedding, derive_integration_seed

SUBSAMPLE_FRACTION, SUBSAMPLE_RUN_COUNT = 0.8, 20
_FIXED_GRAPH = "the stored graph's edges among those cells and the clustering settings"


def plan_subsample(
    recipe: Recipe,
    strata: np.ndarray,
    fractions: list[float],
    n_runs: int,
    random_state: int,
    *,
    stratified_by: str | None = None,
    rebuild: bool = True,
    embedding: Embedding = STORED_COORDINATES,
) -> Plan:
    """Return a plan that draws each fraction within ``strata``, which has one code per cell."""
    name = "subsample" if rebuild else "subsample_graph"
    runs: list[Run] = []
    for fraction in fractions:
        run_names = list_run_names(name, fraction, fractions, n_runs)
        cell_masks = draw_subsamples(strata, fraction, n_runs, random_state)
        for index, (run_name, cell_mask) in enumerate(zip(run_names, cell_masks, strict=True)):
            check_cell_count(recipe, int(cell_mask.sum()), rebuild=rebuild)
            run = Run(
                run_name,
                "fraction",
                f"{fraction:.4g}",
                recipe,
                rebuild,
                cell_mask,
                embed=embedding.embed,
                integration_seed=derive_integration_seed(
                    random_state, round(fraction * 1e9), index
                ),
            )
            runs.append(run)
    stratification = f" of each {stratified_by}" if stratified_by else ""
    return Plan(
        PerturbationKind.SUBSAMPLE,
        name,
        f"the cells, to a random {format_percentages(fractions)}{stratification}",
        embedding.describe_fixed_steps() if rebuild else _FIXED_GRAPH,
        runs,
        preprocessing=embedding.record,
    )


def draw_subsamples(
    strata: np.ndarray, fraction: float, n_runs: int, random_state: int
) -> Iterator[np.ndarray]:
    """Yield masks in which the cells of a stratum are drawn equally often, to within one run.

    Each cell has a quota of runs, and is drawn with the odds of its remaining quota (Rosén 1997).
    Taking the least drawn cells would balance too, but makes each half the complement of the last.
    """
    generator = np.random.default_rng([random_state, round(fraction * 1e9)])
    strata = np.unique(strata, return_inverse=True)[1]
    stratum_sizes, cell_count = np.bincount(strata), len(strata)
    # Fractions of a cell carry over to the next stratum, so that small strata sum correctly.
    ends = np.r_[0, np.cumsum(stratum_sizes)] * max(1, round(fraction * cell_count))
    offsets = generator.integers(cell_count, size=(n_runs, 1))
    sample_sizes = np.diff((ends + offsets) // cell_count)
    base_quotas, remainders = np.divmod(sample_sizes.sum(axis=0), stratum_sizes)
    quotas = base_quotas[strata] + _select_lowest(generator.random(cell_count), strata, remainders)
    for remaining_runs, sizes in zip(range(n_runs, 0, -1), sample_sizes, strict=True):
        uniforms = generator.uniform(1e-12, 1 - 1e-12, cell_count)
        with np.errstate(divide="ignore"):
            odds_ratios = uniforms * (remaining_runs - quotas) / ((1 - uniforms) * quotas)
        cell_mask = _select_lowest(odds_ratios, strata, sizes)
        quotas -= cell_mask
        yield cell_mask


def _select_lowest(values: np.ndarray, strata: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the mask of each stratum's ``sizes`` lowest values."""
    mask = np.zeros(len(values), bool)
    if len(sizes) == 1:
        mask[np.argpartition(values, sizes[0] - 1)[: sizes[0]]] = True
        return mask
    order, counts = np.lexsort((values, strata)), np.bincount(strata)
    mask[order] = np.arange(len(values)) < np.repeat(np.cumsum(counts) - counts + sizes, counts)
    return mask


def get_min_cell_count(recipe: Recipe, *, rebuild: bool) -> int:
    is_flexible = recipe.algorithm == "custom" or recipe.method == GraphMethod.BBKNN
    return recipe.n_neighbors if rebuild and not is_flexible else 2


def check_cell_count(recipe: Recipe, n_cells: int, *, rebuild: bool) -> None:
    if n_cells < (min_cell_count := get_min_cell_count(recipe, rebuild=rebuild)):
        raise UnsupportedError(
            f"A run would have {n_cells} cells, and the recipe needs {min_cell_count}. Use a "
            "larger fraction."
        )


def list_run_names(name: str, fraction: float, fractions: list[float], n_runs: int) -> list[str]:
    prefix = name if len(fractions) == 1 else f"{name}_{fraction:.4g}"
    return [f"{prefix}_{index:02}" for index in range(n_runs)]


def format_percentages(fractions: list[float]) -> str:
    return join_words(f"{100 * fraction:.4g}%" for fraction in fractions)
