"""Build a recipe's graph, of any kind, from coordinates.

There are two steps, so that one deep search serves every subset of the cells and every k:
``search_for_graph`` searches among all cells, and ``build_from_search`` selects the neighbours
among a subset and weights the edges. ``build_graph`` does both.
"""

import numpy as np
from scipy import sparse

from .._core.recipe import Recipe
from .._core.states import GraphMethod
from .._kernels.graph import Graph, build_umap_graph, filter_neighbors
from .._kernels.graph_weights import (
    build_gauss_graph,
    build_jaccard_graph,
    build_snn_graph,
    trim_graph,
)
from .._kernels.neighbors import Neighbors, search_neighbors

SCANPY_GRAPH_METHODS = (GraphMethod.UMAP, GraphMethod.GAUSS, GraphMethod.JACCARD)
"""The kinds of graph that ``sc.pp.neighbors`` builds."""
DEFAULT_TRIM_FACTOR = 10
"""bbknn's default ``trim``, as a multiple of k."""

type DeepSearch = list[Neighbors]
"""One search among all cells, or for bbknn one within each batch, by ascending batch code."""


def build_graph(
    coordinates: np.ndarray, recipe: Recipe, batches: np.ndarray | None, n_jobs: int | None
) -> Graph:
    """Return the graph of all rows. ``batches`` has the codes of ``recipe.graph_batch``, if set."""
    search = search_for_graph(coordinates, recipe, batches, get_search_depth(recipe), n_jobs)
    return build_from_search(search, None, recipe, batches, np.arange(len(coordinates)))


def build_adjacency(
    coordinates: np.ndarray, recipe: Recipe, batches: np.ndarray | None
) -> sparse.csr_matrix:
    """Return the graph of all rows as a matrix, with any self-loops that the clusterer counts."""
    graph = build_graph(coordinates, recipe, batches, n_jobs=1)
    return graph.to_sparse() + sparse.diags(graph.loops * recipe.self_loops)


def get_search_depth(recipe: Recipe) -> int:
    """Return the number of columns that the recipe's graph takes from each search."""
    if recipe.method == GraphMethod.BBKNN:
        return recipe.neighbors_within_batch
    if recipe.method == GraphMethod.GAUSS and recipe.self_loops:
        return recipe.n_neighbors
    return recipe.n_neighbors - 1


def search_for_graph(
    coordinates: np.ndarray,
    recipe: Recipe,
    batches: np.ndarray | None,
    depth: int,
    n_jobs: int | None,
    queries: np.ndarray | None = None,
) -> DeepSearch:
    """Return up to ``depth`` neighbours of each cell in ``queries``, by default of every cell."""

    def search(k: int, candidates: np.ndarray | None = None) -> Neighbors:
        return search_neighbors(
            coordinates,
            k,
            metric=recipe.metric,
            queries=queries,
            candidates=candidates,
            include_self=candidates is not None,
            n_jobs=n_jobs,
        )

    if batches is None:
        return [search(min(depth, len(coordinates) - 1))]
    batch_cells = (np.flatnonzero(batches == code) for code in np.unique(batches))
    return [search(min(depth, len(cells)), cells) for cells in batch_cells]


def build_from_search(
    search: DeepSearch,
    coordinates: np.ndarray | None,
    recipe: Recipe,
    batches: np.ndarray | None,
    cells: np.ndarray,
) -> Graph:
    """Return the graph that a new search among ``cells`` would give, with its nodes in that order.

    ``coordinates`` is needed for a proper subset, where ``search`` may be too shallow for a cell.
    """
    if batches is not None:
        return _build_bbknn_graph(search, coordinates, recipe, batches, cells)
    k = min(get_search_depth(recipe), len(cells) - 1)
    neighbors = filter_neighbors(search[0], coordinates, recipe.metric, cells, k)
    match recipe.method:
        case GraphMethod.UMAP:
            return build_umap_graph(neighbors)
        case GraphMethod.GAUSS:
            return build_gauss_graph(neighbors, self_loops=recipe.self_loops)
        case GraphMethod.JACCARD | GraphMethod.PHENOGRAPH:
            return build_jaccard_graph(neighbors)
        case GraphMethod.SNN:
            return build_snn_graph(neighbors, recipe.prune or 0.0)
    raise ValueError(f"A graph with method={recipe.method!r} cannot be built from this recipe.")


def _build_bbknn_graph(
    search: DeepSearch,
    coordinates: np.ndarray | None,
    recipe: Recipe,
    batches: np.ndarray,
    cells: np.ndarray,
) -> Graph:
    """Return bbknn's graph. A batch with too few cells, which bbknn rejects, gives all it has."""
    parts, cell_batches = [], batches[cells]
    for code, batch_search in zip(np.unique(batches), search, strict=True):
        candidates = cells[cell_batches == code]
        if k := min(recipe.neighbors_within_batch, len(candidates)):
            parts.append(
                filter_neighbors(batch_search, coordinates, recipe.metric, cells, k, candidates)
            )
    indices, distances = map(np.hstack, zip(*parts, strict=True))
    # Remove each cell from its row. If duplicates displaced it, remove one of those instead.
    rows = np.arange(len(cells), dtype=np.uint32)
    is_self = indices == rows[:, None]
    removed = np.where(is_self.any(axis=1), is_self.argmax(axis=1), distances.argmin(axis=1))
    for values in (indices, distances):
        values[rows, removed] = values[:, -1]
    graph = build_umap_graph(Neighbors(indices[:, :-1].copy(), distances[:, :-1].copy()))
    trim = DEFAULT_TRIM_FACTOR * indices.shape[1] if recipe.trim is None else recipe.trim
    return trim_graph(graph, trim) if trim else graph
