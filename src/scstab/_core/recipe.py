"""How a partition was made."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .states import Source

NEIGHBOR_PARAMETERS = ("use_rep", "n_pcs", "metric", "n_neighbors")
GRAPH_PARAMETERS = ("method", "prune", "graph_batch", "n_batches", "trim", "self_loops")
"""With ``NEIGHBOR_PARAMETERS``, these determine the graph that is built from coordinates."""
REPLAY_PARAMETERS = ("flavor", "directed", "seeding", "edges_twice")
"""The parameters that only an exact replay can identify. The kernels ignore them."""


class Parameter(NamedTuple):
    value: Any
    source: Source


Parameters = dict[str, Parameter]
Restriction = tuple[str, list[str]]


@dataclass(frozen=True)
class Recipe(Mapping[str, Any]):
    """How a partition is made. An ``engine`` function receives one for each run.

    Read it as ``recipe.resolution`` or as ``recipe["resolution"]``. A parameter that does not
    apply, such as ``use_rep`` of a WNN graph, is ``None``.
    """

    target_sum: float | str | None = None
    """The total of ``sc.pp.normalize_total``, ``"median"``, or the stored ``"size factors"``."""
    log_base: float | None = None
    """The base of ``sc.pp.log1p``."""
    hvg_flavor: str | None = None
    """The flavor of ``sc.pp.highly_variable_genes``, if each run selects its own genes."""
    hvg_cutoffs: str | None = None
    """The bounds on mean and dispersion, if genes are not selected by their number."""
    hvg_batch: str | None = None
    """The ``.obs`` column within whose groups genes are selected."""
    n_genes: int | None = None
    """The number of genes in the reference's PCA."""
    scale_zero_center: bool | None = None
    """``zero_center`` of ``sc.pp.scale``, or ``None`` if no scaling is rerun."""
    max_value: float | None = None
    """The value at which scaled expression is clipped."""
    n_comps: int | None = None
    """The number of principal components."""
    pca_zero_center: bool | None = None
    """``zero_center`` of ``sc.pp.pca``."""
    harmony_input: str | None = None
    """The ``.obsm`` entry that Harmony corrected."""
    harmony_flavor: str | None = None
    """The flavor of the Harmony stage."""
    batch: str | None = None
    """The ``.obs`` column of Harmony's batches. Several are separated by a comma and a space."""
    use_rep: str | None = None
    """The ``.obsm`` entry in which neighbours are searched, or ``"X"``."""
    n_pcs: int | None = None
    """How many of its leading columns are used."""
    metric: str = "euclidean"
    """The distance between cells."""
    n_neighbors: int = 15
    """k, which counts the cell itself."""
    method: str = "umap"
    """The kind of graph: ``"umap"``, ``"gauss"`` or ``"jaccard"`` as in ``sc.pp.neighbors``,
    ``"snn"`` (Seurat), ``"phenograph"`` or ``"bbknn"``."""
    neighbors_random_state: int = 0
    """The seed of scanpy's approximate neighbour search."""
    obsp: str | None = None
    """The stored graph that was clustered, or ``None`` where scstab builds its own."""
    algorithm: str = "leiden"
    """``"leiden"``, ``"louvain"``, or ``"custom"`` for a function."""
    flavor: str = "igraph"
    """The library behind ``sc.tl.leiden``."""
    resolution: float = 1.0
    """Higher values give more clusters."""
    n_iterations: int = 2
    """Negative for as many as improve the partition."""
    use_weights: bool = True
    """Whether edge weights count."""
    directed: bool | None = None
    """Whether the graph is taken as directed. As in scanpy, ``None`` is so for leidenalg only."""
    edges_twice: bool = True
    """Whether an undirected graph lists each edge twice, as scanpy does but for its 2.0 preset."""
    random_state: int = 0
    """The clusterer's seed."""
    seeding: str = "random_state"
    """How scanpy took it: as ``"random_state"``, as ``"rng"``, or as ``"before 1.11.4"``."""
    prune: float | None = None
    """The lowest edge weight that an SNN graph keeps."""
    graph_batch: str | None = None
    """The ``.obs`` column over which a bbknn graph is balanced."""
    n_batches: int | None = None
    """The number of batches among which a bbknn graph divides ``n_neighbors``."""
    trim: int | None = None
    """bbknn's limit on the edges of a cell. ``None`` is 10 times k, and 0 is no limit."""
    self_loops: bool = False
    """Whether the graph has a diagonal that the clusterer counts."""
    approximate_graph: bool = False
    """Whether the stored graph's search missed so many neighbours that a rebuilt graph differs."""
    n_starts: int = 1
    """The number of random starts, of which the one with the highest modularity is kept."""
    group_singletons: bool = False
    """Whether each one-cell cluster joins its best-connected cluster, as in Seurat."""

    @property
    def neighbors_within_batch(self) -> int:
        """The number of neighbours that a bbknn graph takes from each batch."""
        return max(1, round(self.n_neighbors / (self.n_batches or 1)))

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def build_recipe(parameters: Parameters) -> Recipe:
    """Return the flat view of ``parameters``, without those that it has no attribute for."""
    names = parameters.keys() & Recipe.__dataclass_fields__.keys()
    return Recipe(**{name: parameters[name].value for name in names})


def make_parameters(source: Source, /, **values: Any) -> Parameters:
    return {name: Parameter(value, source) for name, value in values.items()}


def mark_assumed(parameters: Parameters) -> Parameters:
    """Return ``parameters`` with every source but ``stated`` changed to ``assumed``."""
    return {
        name: Parameter(value, source if source == Source.STATED else Source.ASSUMED)
        for name, (value, source) in parameters.items()
    }
