"""The settings of a search, and their defaults for an AnnData and the user's clustering."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import NamedTuple

from anndata import AnnData

from .._core.labels import encode_labels
from .._core.states import Reproduction
from .._input.representations import check_n_pcs, has_ordered_columns, read_coordinates
from .._io.ownership import list_reference_columns
from .._io.references import load_reference
from .._io.slots import get_recorded_params, read_column, read_setting
from .._results.recovery import RecoveryThresholds

SWEEP_RESOLUTIONS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.2, 1.5, 2.0)
GRID_RUN_COUNT = 10
RESOLUTIONS_PER_GRAPH = 3
"""How many resolutions with the requested number of clusters are scored on each graph."""

_MAX_SETTINGS = 1_000
_GRID_RESOLUTIONS = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.3, 1.6, 2.0)
_GRID_N_NEIGHBORS = (10, 15, 30)
_GRID_N_PCS, _GRID_N_PCS_COUNT = (4, 6, 8, 10, 20, 30, 50), 4


class Setting(NamedTuple):
    """The parameters that a search varies, in the order in which they take effect."""

    use_rep: str
    n_top_genes: int | None
    """``None`` keeps the genes of the stored coordinates."""
    n_pcs: int
    n_neighbors: int
    resolution: float = 1.0

    @property
    def coordinates_key(self) -> tuple[str, int | None, int]:
        return self.use_rep, self.n_top_genes, self.n_pcs

    @property
    def graph_key(self) -> tuple[str, int | None, int, int]:
        return *self.coordinates_key, self.n_neighbors

    def matches(self, other: Setting) -> bool:
        is_same_resolution = round_resolution(self.resolution) == round_resolution(other.resolution)
        return is_same_resolution and self.graph_key == other.graph_key

    def expand_resolutions(self, resolutions: Iterable[float]) -> list[Setting]:
        return [self._replace(resolution=float(resolution)) for resolution in resolutions]


class SearchOptions(NamedTuple):
    """The validated arguments that all settings share."""

    n_runs: int
    fraction: float
    random_state: int
    engine: str
    embed: str
    thresholds: RecoveryThresholds
    n_jobs: int | None
    progress: bool

    def to_params(self) -> dict[str, float | str]:
        """Return the values that both searches store, under the names of their arguments."""
        return {
            "n_runs": self.n_runs,
            "fraction": self.fraction,
            "random_state": self.random_state,
            "embed": self.embed,
            "min_jaccard": float(self.thresholds.min_jaccard),
            "min_recovery": float(self.thresholds.min_recovery),
        }


def round_resolution(resolution: float, digit_count: int = 4) -> float:
    """Round to significant digits. Four of them identify a resolution in names and sentences."""
    return float(f"{resolution:.{digit_count}g}")


class UserClustering(NamedTuple):
    """The clustering with which a search compares its settings."""

    column: str
    resolution: float
    label_column: str
    """The labels that the user scored: ``column``, or an annotation made from it."""


def find_user_clustering(adata: AnnData) -> UserClustering | None:
    """Return the only scored clustering, or else the only one, or else ``leiden``."""
    columns = [name for name in adata.obs.columns if isinstance(name, str)]
    resolutions = {
        name: read_setting(get_recorded_params(adata, name), "resolution") for name in columns
    }
    scored, roots = list_reference_columns(adata).intersection(columns), {}
    for name in scored:
        saved = load_reference(adata, name, encode_labels(read_column(adata, name)))
        if saved and "resolution" in saved.parameters and saved.reproduced != Reproduction.NO:
            resolutions[name] = None if saved.restrict_to else saved.parameters["resolution"].value
            roots[name] = saved.root.name
    known = {name for name, value in resolutions.items() if isinstance(value, Real)}
    for names in (known & scored, known, known & {"leiden"}):
        if len(names) == 1:
            (name,) = names
            return UserClustering(roots.get(name, name), float(resolutions[name]), name)
    return None


class GridArguments(NamedTuple):
    """The validated lists of ``tl.grid_search``. An empty list selects the default."""

    use_rep: list[str]
    n_pcs: list[int]
    n_neighbors: list[int]
    resolutions: list[float]
    n_top_genes: list[int]
    n_clusters: int | None


@dataclass(frozen=True)
class Grid:
    graphs: list[Setting]
    """One setting for each graph. Those with equal coordinates are consecutive."""
    resolutions: list[float]
    """Empty to search each graph for resolutions that give ``n_clusters``."""
    n_clusters: int | None

    @property
    def setting_count(self) -> int:
        """An upper bound if the resolutions are searched for."""
        return len(self.graphs) * (len(self.resolutions) or RESOLUTIONS_PER_GRAPH)


def add_user_value[Value: float](defaults: Iterable[Value], value: Value | None) -> list[Value]:
    """Return the default values of a parameter together with the user's, ascending."""
    return sorted({*defaults, value} if value else defaults)


def resolve_grid(
    adata: AnnData, arguments: GridArguments, user_setting: Setting | None, fraction: float
) -> Grid:
    """Return the product of the lists or their defaults, or raise if a value exceeds the data."""
    cell_count = round(fraction * adata.n_obs)
    defaults = add_user_value(_GRID_N_NEIGHBORS, user_setting and user_setting.n_neighbors)
    n_neighbors = sorted(arguments.n_neighbors) or [k for k in defaults if k <= cell_count]
    n_neighbors = n_neighbors or defaults[:1]
    if n_neighbors[-1] > cell_count:
        raise ValueError(
            f"n_neighbors must be at most {cell_count:,}, the number of cells in a subsample "
            f"(fraction={fraction:g}), not {n_neighbors[-1]:,}."
        )
    if (arguments.n_clusters or 0) > adata.n_obs:
        raise ValueError(
            f"n_clusters must be at most {adata.n_obs:,}, the number of cells, not "
            f"{arguments.n_clusters:,}."
        )
    resolutions = sorted(arguments.resolutions)
    if not resolutions and arguments.n_clusters is None:
        user_resolution = user_setting and round_resolution(user_setting.resolution)
        resolutions = add_user_value(_GRID_RESOLUTIONS, user_resolution)
    gene_counts: list[int | None] = [*sorted(arguments.n_top_genes)] or [None]
    graphs = [
        Setting(use_rep, *values)
        for use_rep, n_pcs in _resolve_n_pcs(adata, arguments, user_setting).items()
        for values in product(gene_counts, n_pcs, n_neighbors)
    ]
    grid = Grid(graphs, resolutions, arguments.n_clusters)
    if grid.setting_count > _MAX_SETTINGS:
        raise ValueError(
            f"The grid has {grid.setting_count:,} settings, and the limit is {_MAX_SETTINGS:,}. "
            "Pass shorter lists."
        )
    return grid


def _resolve_n_pcs(
    adata: AnnData, arguments: GridArguments, user_setting: Setting | None
) -> Mapping[str, list[int]]:
    """By default the largest usual values that fit, or all columns if they have no order."""
    n_pcs = {}
    for use_rep in arguments.use_rep:
        check_n_pcs(adata, use_rep, max(arguments.n_pcs, default=0))
        coordinates = read_coordinates(adata, use_rep)
        defaults = [width := coordinates.shape[1]]
        if use_rep != "X" and has_ordered_columns(use_rep, coordinates):
            defaults = sorted({min(value, width) for value in _GRID_N_PCS})[-_GRID_N_PCS_COUNT:]
        if user_setting and user_setting.use_rep == use_rep:
            defaults = add_user_value(defaults, user_setting.n_pcs)
        n_pcs[use_rep] = sorted(arguments.n_pcs) or defaults
        if arguments.n_top_genes and min(arguments.n_top_genes) <= max(n_pcs[use_rep]):
            raise ValueError(
                f"n_top_genes must exceed the largest n_pcs, {max(n_pcs[use_rep])}, not "
                f"{min(arguments.n_top_genes)}."
            )
    return n_pcs
