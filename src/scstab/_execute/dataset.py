"""The reference's data, as engines see it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from .._core.recipe import Recipe
from .._core.threads import SERIAL_BLAS
from .._inference.stored import StoredData
from .._kernels.principal_components import compute_principal_axes
from .._runs.runs import Run
from ..stages._cells import Cells
from ..stages._pipeline import Pipeline


@dataclass(frozen=True, eq=False)
class Dataset:
    """Lazy readers with a cache, so that a call loads only what its runs need.

    ``dataclasses.replace`` returns a copy with an empty cache, so no stale value is served.
    """

    recipe: Recipe
    clustered_mask: np.ndarray
    """The cells to cluster. The others may be neighbours, but are removed from the graph."""
    read_coordinates: Callable[[str, int | None], np.ndarray]
    read_adjacency: Callable[[str], sparse.csr_matrix]
    read_adata: Callable[[Run], Any]
    """Return the AnnData that a user's function receives."""
    n_jobs: int | None
    read_batches: Callable[[str], np.ndarray] | None = None
    """Return the integer codes of an ``.obs`` column. Only bbknn graphs need it."""
    load_cells: Callable[[Pipeline], Cells] | None = None
    """Return all cells as the ``input`` of these stages gives them."""
    read_stored_data: Callable[[], StoredData] | None = None
    """Return the source of ``load_cells``, so that an inference shares its loaded input."""
    preprocessors: dict[Hashable, Any] = field(default_factory=dict)
    """The loaded cells and shared outputs of each ``input``. Copies of the dataset share them."""
    keeps_subsets: bool = False
    """Whether a later step reuses the coordinates and graphs of runs on some of the cells."""
    is_single_use: bool = False
    """Whether only the graph of ``recipe`` is needed, so that a deeper search would be wasted."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return a cached value. ``key`` must include every parameter that the value depends on."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def share_cache(self, cache: dict[Hashable, Any]) -> None:
        """Use ``cache``, which may serve only datasets with the same cells and coordinates."""
        object.__setattr__(self, "_cache", cache)

    def with_recipe(self, recipe: Recipe) -> Dataset:
        """Return a copy with another recipe that keeps the cached values."""
        dataset = replace(self, recipe=recipe)
        dataset._cache.update(self._cache)
        return dataset

    def with_coordinates(self, coordinates: np.ndarray, cells: np.ndarray | None = None) -> Dataset:
        """Return a copy with other coordinates, and therefore without a stored graph.

        ``cells`` is a mask or the indices of the cells that have a row, if not all do.
        """
        selection = slice(None) if cells is None else cells
        read_batches = self.read_batches
        return replace(
            self,
            recipe=replace(self.recipe, obsp=None),
            clustered_mask=self.clustered_mask[selection],
            read_coordinates=lambda *_: coordinates,
            read_batches=read_batches and (lambda column: read_batches(column)[selection]),
        )

    def get_adjacency(self) -> sparse.csr_matrix:
        key = self.recipe.obsp
        assert key is not None
        return self.get_or_compute(("adjacency", key), lambda: self.read_adjacency(key))

    def get_graph_batches(self, recipe: Recipe) -> np.ndarray | None:
        """Return each cell's code in ``recipe.graph_batch``, or ``None`` if that is not set."""
        column, read_batches = recipe.graph_batch, self.read_batches
        if column is None:
            return None
        assert read_batches is not None
        return self.get_or_compute(("batches", column), lambda: read_batches(column))

    def get_shared_coordinates(self, run: Run) -> np.ndarray:
        """Return the run's coordinates as one cached array that all tasks share."""
        return self.get_or_compute(
            ("coordinates", run.representation_key), lambda: self.compute_coordinates(run)
        )

    @SERIAL_BLAS
    def compute_coordinates(self, run: Run) -> np.ndarray:
        use_rep, n_pcs, rotate = run.representation_key
        assert use_rep is not None
        if not rotate:
            return self.read_coordinates(use_rep, n_pcs)
        coordinates = self.read_coordinates(use_rep, self.recipe.n_pcs)
        axes = self.get_or_compute(
            ("axes", use_rep, self.recipe.n_pcs), lambda: compute_principal_axes(coordinates)
        )
        # The coordinates are not centred, so that the rotation preserves cosine distances too.
        return coordinates @ axes[:, :n_pcs]
