"""Draw random subsets of the cells."""

from collections.abc import Iterator

import numpy as np

from .._core.errors import UnsupportedError
from .._core.recipe import Recipe
from .._core.states import GraphMethod

SUBSAMPLE_FRACTION, SUBSAMPLE_RUN_COUNT = 0.8, 20


def derive_entropy(random_state: int, fraction: float, *index: int) -> tuple[int, ...]:
    """Return what seeds the draws of one fraction, or the draw with ``index``."""
    return random_state, round(fraction * 1e9), *index


def draw_subsamples(
    strata: np.ndarray, fraction: float, n_runs: int, random_state: int
) -> Iterator[np.ndarray]:
    """Yield masks in which the cells of a stratum are drawn equally often, to within one run.

    Each cell has a quota of runs, and is drawn with the odds of its remaining quota (Rosén 1997).
    Taking the least drawn cells would balance too, but makes each half the complement of the last.
    """
    generator = np.random.default_rng(derive_entropy(random_state, fraction))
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
