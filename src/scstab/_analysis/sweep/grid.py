"""The settings of a grid search, and the data on which each one is clustered."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._core.recipe import Recipe, RepresentationShape
from ..._execute.dataset import Dataset
from ..._preprocessing.pipeline import Pipeline
from ..._runs.runs import Run

GRID_RUN_COUNT = 10
MAX_SETTINGS = 1_000
RESOLUTIONS_PER_GRAPH = 3
"""How many resolutions with the requested number of clusters are scored on each graph."""
DEFAULT_N_NEIGHBORS = (10, 15, 30)
DEFAULT_GRID_RESOLUTIONS = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.3, 1.6, 2.0)

_DEFAULT_N_PCS, _DEFAULT_N_PCS_COUNT = (4, 6, 8, 10, 20, 30, 50), 4


class Setting(NamedTuple):
    """The parameters that a grid varies. They are columns of its table."""

    use_rep: str
    n_top_genes: int | None
    """``None`` uses the stored coordinates."""
    n_pcs: int
    n_neighbors: int
    resolution: float


@dataclass(frozen=True)
class Grid:
    n_pcs: Mapping[str, list[int]]
    """By ``use_rep``."""
    n_top_genes: list[int]
    """Empty to use the stored coordinates."""
    n_neighbors: list[int]
    resolutions: list[float]
    """Empty to search each graph for resolutions that give ``n_clusters``."""
    n_clusters: int | None

    def __post_init__(self) -> None:
        if self.setting_count > MAX_SETTINGS:
            raise ValueError(
                f"The grid has {self.setting_count:,} settings, and the limit is "
                f"{MAX_SETTINGS:,}. Pass shorter lists."
            )

    @property
    def settings_per_graph(self) -> int:
        return len(self.resolutions) or RESOLUTIONS_PER_GRAPH

    @property
    def setting_count(self) -> int:
        """An upper bound if the resolutions are searched for."""
        search_count = sum(map(len, self.n_pcs.values())) * max(1, len(self.n_top_genes))
        return search_count * len(self.n_neighbors) * self.settings_per_graph

    def match_setting(self, table: pd.DataFrame, setting: Setting | None) -> np.ndarray:
        """Return a mask of the rows with ``setting``, at any resolution if those were searched."""
        if setting is None or self.n_top_genes:
            return np.zeros(len(table), bool)
        names = ["use_rep", "n_pcs", "n_neighbors"]
        if self.resolutions:
            names.append("resolution")
        return np.all([table[name] == getattr(setting, name) for name in names], axis=0)


def list_default_n_pcs(shape: RepresentationShape) -> list[int]:
    """Return the largest usual values that fit, or all columns if they have no order."""
    if not shape.ordered:
        return [shape.width]
    values = sorted({min(n_pcs, shape.width) for n_pcs in _DEFAULT_N_PCS})
    return values[-_DEFAULT_N_PCS_COUNT:]


def add_current_value[Value: float](
    defaults: Iterable[Value], current: Value | None
) -> list[Value]:
    """Return the default values of a parameter together with the user's, ascending."""
    return sorted({*defaults, current} if current else defaults)


@dataclass(frozen=True)
class GridData:
    dataset: Dataset
    """Its recipe has the parameters that all settings share, and the largest ``n_neighbors``."""
    pipelines: Mapping[str, Pipeline]
    """By ``use_rep``, if ``n_top_genes`` is varied."""

    def compute_coordinates(self, use_rep: str, n_top_genes: int | None) -> np.ndarray:
        if n_top_genes is None:
            return self.dataset.read_coordinates(use_rep, None)
        run = Run("", "", "", Recipe(), n_top_genes=n_top_genes)
        return self.pipelines[use_rep].compute_run_coordinates(run)

    def make_dataset(self, coordinates: np.ndarray, use_rep: str, n_pcs: int) -> Dataset:
        """Return the dataset of the leading columns. Its one search is deep enough for every k."""
        dataset = self.dataset.with_coordinates(np.ascontiguousarray(coordinates[:, :n_pcs]))
        return replace(dataset, recipe=replace(dataset.recipe, use_rep=use_rep, n_pcs=n_pcs))
