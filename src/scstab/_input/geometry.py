"""The coordinates and the graph that a result's reference was clustered in."""

from typing import NamedTuple

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._core.errors import UnsupportedError
from .._core.recipe import Recipe
from .._core.states import GraphMethod
from .._io.slots import read_adjacency
from .._kernels.neighbors import to_euclidean
from .._results.result import Result
from ..stages._graphs import build_graph
from .columns import read_labels
from .representations import list_representations, read_coordinates


class ClusteredGeometry(NamedTuple):
    """The input of the reference's clustering."""

    coordinates: np.ndarray
    """Euclidean, whatever the recipe's metric."""
    graph: sparse.csr_matrix


def read_recipe_geometry(adata: AnnData, recipe: Recipe) -> ClusteredGeometry:
    coordinates = read_coordinates(adata, str(recipe.use_rep), recipe.n_pcs)
    graph = _read_clustered_graph(adata, recipe)
    return ClusteredGeometry(to_euclidean(coordinates, recipe.metric), graph)


def _read_clustered_graph(adata: AnnData, recipe: Recipe) -> sparse.csr_matrix:
    """Return the stored graph, or else build it."""
    if recipe.obsp is not None and recipe.obsp in adata.obsp:
        graph = read_adjacency(adata, recipe.obsp)
        # PhenoGraph stores only the lower triangle.
        return graph + graph.T if recipe.method == GraphMethod.PHENOGRAPH else graph
    coordinates = read_coordinates(adata, str(recipe.use_rep), recipe.n_pcs)
    column = recipe.graph_batch
    batches = None if column is None else read_labels(adata, column, "graph_batch").codes
    return build_graph(coordinates, recipe, batches, n_jobs=None).to_sparse()


def read_geometry(adata: AnnData, result: Result) -> ClusteredGeometry:
    recipe, staleness = result.recipe, result.staleness
    rerun_advice = "Run the scstab.tl tool again."
    if recipe is None:
        cause = "this result has only partitions made elsewhere. Run scstab.tl.stability first."
    elif result.reference.fixed_graph_reason or recipe.use_rep is None:
        origin = "a function" if recipe.obsp is None else f"obsp[{recipe.obsp!r}]"
        cause = f"{origin} has no known coordinates. Merging by the runs needs none."
    elif staleness.cells_changed:
        cause = f"cells have been removed, added or reordered since the runs. {rerun_advice}"
    elif staleness.graphs or recipe.use_rep in staleness.representations:
        changed = f"obsp[{recipe.obsp!r}]" if staleness.graphs else repr(recipe.use_rep)
        cause = f"{changed} has changed since the runs. {rerun_advice}"
    elif recipe.use_rep not in list_representations(adata):
        cause = f"{recipe.use_rep!r} has been removed from the object. Restore it."
    else:
        return read_recipe_geometry(adata, recipe)
    raise UnsupportedError(f"Boundaries are measured in the clustered coordinates, and {cause}")


def find_boundary_cells(adata: AnnData, result: Result) -> np.ndarray:
    """Return 1 on a boundary and 0 elsewhere, or NaN throughout without the scored graph."""
    codes, recipe = result.labels.codes, result.recipe or Recipe(obsp="connectivities")
    has_changed = result.staleness.graphs or recipe.use_rep in result.staleness.representations
    can_build = recipe.use_rep in list_representations(adata) and adata.n_obs >= recipe.n_neighbors
    can_build &= recipe.graph_batch is None or recipe.graph_batch in adata.obs.columns
    if has_changed or not (recipe.obsp in adata.obsp if recipe.obsp else can_build):
        return np.full(adata.n_obs, np.nan)
    sources, targets = _read_clustered_graph(adata, recipe).nonzero()
    first, second = codes[sources], codes[targets]
    crossing = (first != second) & (first >= 0) & (second >= 0)
    boundary = np.zeros(adata.n_obs)
    boundary[sources[crossing]] = boundary[targets[crossing]] = 1
    return boundary
