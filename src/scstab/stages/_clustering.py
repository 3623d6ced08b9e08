"""The stages from coordinates to labels: the graph, its clusters, subclusters and names."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from .._core.arguments import (
    validate_choice,
    validate_integer,
    validate_positive,
    validate_seed,
)
from .._core.labels import encode_labels
from .._core.messages import format_count
from .._core.recipe import REPLAY_PARAMETERS, Parameter, Parameters, Recipe
from .._core.states import GraphMethod, Source
from .._kernels.graph import Graph, graph_from_sparse
from .._kernels.leiden import join_singletons, run_leiden
from ._base import Stage, register
from ._cells import Cells
from ._graphs import build_adjacency
from ._pipeline import Pipeline

_ALGORITHMS = {
    "leiden": "Leiden (Traag et al. 2019)",
    "louvain": "Louvain (Blondel et al. 2008)",
    "custom": "a custom function",
}


class _RecipeStage(Stage):
    """A stage whose parameters are attributes of a ``Recipe``, by default of the same name."""

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        """Return the stage that has its share of the flat ``parameters``."""
        names = cls.__dataclass_fields__.keys() - {"sources"}
        rows = {name: parameters.get(cls.recipe_names.get(name, name)) for name in names}
        known = {name: row for name, row in sorted(rows.items()) if row is not None}
        values: dict[str, Any] = {name: row.value for name, row in known.items()}
        return cls(**values, sources={name: row.source for name, row in known.items()})

    def list_recipe_rows(self) -> Parameters:
        return {
            self.recipe_names.get(name, name): Parameter(value, self.get_source(name))
            for name, value in self.parameters.items()
            if value is not None
        }


@register
@dataclass(frozen=True)
class Neighbors(_RecipeStage):
    """Build the graph. Each parameter is as in :class:`~scstab.Recipe`.

    ``batch`` is its ``graph_batch``, and ``random_state`` its ``neighbors_random_state``.
    ``use_rep`` names the stored coordinates, which any earlier stages must reproduce.
    """

    name = "neighbors"
    title = "the graph"
    position = 90
    recipe_names: ClassVar = {"batch": "graph_batch", "random_state": "neighbors_random_state"}

    n_neighbors: int = 15
    n_pcs: int | None = None
    use_rep: str | None = None
    metric: str = "euclidean"
    method: Literal["umap", "gauss", "jaccard", "snn", "phenograph", "bbknn"] = "umap"
    random_state: int = 0
    obsp: str | None = None
    prune: float | None = None
    batch: str | None = None
    n_batches: int | None = None
    trim: int | None = None
    self_loops: bool = False
    approximate_graph: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("n_neighbors", self.n_neighbors)
        if self.n_pcs is not None:
            validate_integer("n_pcs", self.n_pcs)

    def apply(self, cells: Cells) -> Cells:
        assert cells.coordinates is not None
        batches = encode_labels(cells.read_column(self.batch)).codes if self.batch else None
        coordinates = np.ascontiguousarray(cells.coordinates[:, : self.n_pcs])
        recipe = Pipeline(neighbors=self).recipe
        return cells.replace(graph=build_adjacency(coordinates, recipe, batches))

    def list_columns(self) -> list[str]:
        return [self.batch] if self.batch else []

    def list_effective_parameters(self) -> list[str]:
        own = {"snn": ["prune"], "bbknn": ["batch", "trim"]}.get(self.method, [])
        return ["n_neighbors", "n_pcs", "use_rep", "metric", "method", *own]

    def describe(self) -> str:
        k = self.n_neighbors
        match self.method:
            case GraphMethod.GAUSS:
                graph = f"a Gaussian-weighted {k}-nearest-neighbour graph"
            case GraphMethod.JACCARD:
                graph = f"a Jaccard-weighted {k}-nearest-neighbour graph"
            case GraphMethod.SNN:
                pruning = f"pruned below {self.prune or 0:.3g}"
                graph = f"a shared-nearest-neighbour graph (k = {k}, {pruning})"
            case GraphMethod.PHENOGRAPH:
                graph = f"a PhenoGraph graph (Levine et al. 2015; k = {k - 1})"
            case GraphMethod.BBKNN:
                count = Pipeline(neighbors=self).recipe.neighbors_within_batch
                graph = (
                    f"a batch-balanced graph (BBKNN, Polański et al. 2020; {count} neighbours in "
                    f"each batch of '{self.batch}')"
                )
            case _:
                graph = f"a {k}-nearest-neighbour graph"
        metric = "" if self.metric == "euclidean" else f" ({self.metric} distance)"
        return f"{graph} of {format_count(self.n_pcs or 0, 'dimension')} of {self.use_rep}{metric}"


@register
@dataclass(frozen=True)
class Cluster(_RecipeStage):
    """Cluster the graph. Each parameter is as in :class:`~scstab.Recipe`."""

    name = "cluster"
    title = "the clustering"
    position = 100

    resolution: float = 1.0
    algorithm: Literal["leiden", "louvain", "custom"] = "leiden"
    flavor: str = "igraph"
    n_iterations: int = 2
    use_weights: bool = True
    directed: bool | None = None
    edges_twice: bool = True
    random_state: int = 0
    seeding: str = "random_state"
    n_starts: int = 1
    group_singletons: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive("resolution", self.resolution)
        validate_choice("algorithm", self.algorithm, _ALGORITHMS)
        validate_integer("n_starts", self.n_starts)

    def apply(self, cells: Cells) -> Cells:
        graph = graph_from_sparse(cells.graph)
        labels = self.partition_graph(graph if self.use_weights else graph.drop_weights())
        return cells.replace(labels=labels)

    def partition_graph(self, graph: Graph) -> np.ndarray:
        """Return the cluster of each node, from the kernels."""
        clusters = run_leiden(
            graph,
            self.resolution,
            n_iterations=self.n_iterations,
            seed=self.random_state,
            refined=self.algorithm == "leiden",
            n_starts=self.n_starts,
        )
        return join_singletons(graph, clusters) if self.group_singletons else clusters

    def list_effective_parameters(self) -> list[str]:
        return [name for name in self.parameters if name not in REPLAY_PARAMETERS]

    def reseed(self, seed: int) -> Self:
        return self.replace(random_state=validate_seed(seed))

    def describe(self) -> str:
        starts = f" (best of {self.n_starts} starts)" if self.n_starts > 1 else ""
        return f"{_ALGORITHMS[self.algorithm]} at resolution {self.resolution:.4g}{starts}"


@dataclass(frozen=True)
class Subcluster(Stage):
    """Divide the clusters that hold one lineage. The engines apply it to all runs together.

    Parameters
    ----------
    column
        The ``.obs`` column of the subclusters, whose labelled cells define the lineage.
    pipeline
        The stages that made them.
    separate
        Whether they were made in an object of their own, instead of with ``restrict_to=``.
    """

    name = "subcluster"
    title = "the subclustering"
    position = 110

    column: str
    pipeline: Pipeline
    separate: bool = False

    def list_recipe_rows(self) -> Parameters:
        return {}

    def list_columns(self) -> list[str]:
        return self.pipeline.list_columns()

    def derive_pipeline(self, original: Pipeline, perturbed: Pipeline) -> Pipeline:
        """Return ``pipeline``, changed as its parent was from ``original`` to ``perturbed``.

        A number changes by the same factor. Any other value, and a seed, is taken as it is.
        """
        stages: dict[str, Stage | None] = {}
        if "pca" in self.pipeline:
            stages |= {key: stage for key, stage in perturbed.items() if key not in original}
        for name in original.keys() & self.pipeline.keys() - {"input"}:
            own, before, after = self.pipeline[name], original[name], perturbed.get(name)
            if after is None or type(after) is not type(before):
                stages[name] = after
            elif type(own) is type(after) and after != before:
                stages[name] = own.replace(
                    **{
                        key: _scale_value(key, own.parameters[key], before.parameters[key], value)
                        for key, value in after.parameters.items()
                        if value != before.parameters[key]
                    }
                )
        return self.pipeline.replace(**stages)


@dataclass(frozen=True)
class Naming(Stage):
    """Give each cluster the majority label of its cells. The runs are scored by those labels.

    Parameters
    ----------
    column
        The ``.obs`` column of the labels.
    """

    name = "naming"
    title = "the naming"
    position = 120

    column: str

    def list_recipe_rows(self) -> Parameters:
        return {}


CLUSTERING_PARAMETERS = tuple(
    stage.recipe_names.get(name, name)
    for stage in (Neighbors(), Cluster())
    for name in stage.parameters
)
"""The attributes of a ``Recipe`` that describe the graph and the clusterer."""


def build_clustering(parameters: Parameters | Recipe) -> Pipeline:
    """Return the graph and the clusterer that a flat view describes."""
    if isinstance(parameters, Recipe):
        parameters = {name: Parameter(value, Source.STATED) for name, value in parameters.items()}
    return Pipeline(
        neighbors=Neighbors.from_parameters(parameters), cluster=Cluster.from_parameters(parameters)
    )


def _scale_value(name: str, own: Any, before: Any, after: Any) -> Any:
    are_numbers = all(type(value) in (int, float) and value for value in (own, before, after))
    if not are_numbers or name == "random_state":
        return after
    scaled = own * after / before
    return max(min(own, 2), round(scaled)) if name.startswith("n_") else scaled
