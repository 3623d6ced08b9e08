"""Give the engines lazy access to an AnnData."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from anndata import AnnData
from fast_array_utils.types import DaskArray

from .._core.arrays import load_into_memory
from .._core.messages import ignore_duplicate_names
from .._core.recipe import Recipe
from .._execute.dataset import Dataset
from .._inference.stored import StoredData, load_cells
from .._io.layout import list_managed_slots
from .._io.schema import REFERENCES_KEY
from .._io.slots import has_matrix, read_adjacency
from ..stages import Cells, Function
from ..stages._pipeline import Pipeline
from .columns import read_labels, read_user_obs
from .preprocessing import read_stored_data
from .representations import read_coordinates


def make_dataset(
    adata: AnnData, recipe: Recipe, clustered_mask: np.ndarray, n_jobs: int | None
) -> Dataset:
    select_user_slots = cache(partial(_select_user_slots, adata))
    read_stored = cache(partial(read_stored_data, adata))
    return Dataset(
        recipe,
        clustered_mask,
        read_coordinates=partial(read_coordinates, adata),
        read_adjacency=partial(read_adjacency, adata),
        read_adata=lambda run: select_user_slots(_starts_with_function(run.preprocessing)),
        n_jobs=n_jobs,
        read_batches=lambda column: read_labels(adata, column, "graph_batch").codes,
        load_cells=partial(load_pipeline_cells, adata, read_stored),
        read_stored_data=read_stored,
    )


def load_pipeline_cells(
    adata: AnnData, read_stored: Callable[[], StoredData], pipeline: Pipeline
) -> Cells:
    """Return all cells with every user column, since a perturbed stage may read any."""
    if _starts_with_function(pipeline):
        return Cells(np.arange(adata.n_obs), read_user_obs(adata))
    cells = load_cells(read_stored(), pipeline)
    return cells.replace(obs=read_user_obs(adata))


def _starts_with_function(pipeline: Pipeline) -> bool:
    return isinstance(next(iter(pipeline.values()), None), Function)


def _select_user_slots(adata: AnnData, load_matrix: bool) -> AnnData:
    """Return the slots that scstab does not manage, uncopied.

    Expression matrices on disk are omitted, unless ``load_matrix`` is set.
    """
    managed_keys = list_managed_slots(adata)
    slots: dict[str, Any] = {
        slot: {
            key: load_into_memory(value)
            for key, value in getattr(adata, slot).items()
            if key != REFERENCES_KEY and key not in managed_keys.get(slot, ())
        }
        for slot in ("obsm", "obsp", "uns")
    }
    is_on_disk = adata.isbacked or isinstance(adata.X, DaskArray)
    if load_matrix or not is_on_disk:
        layers = {key: load_into_memory(adata.layers[key]) for key in adata.layers.keys() - {None}}
        matrix = load_into_memory(adata.X) if has_matrix(adata) else None
        slots |= {"X": matrix, "layers": layers}
        if adata.raw is not None:
            slots["raw"] = load_into_memory({"X": adata.raw.X, "var": adata.raw.var})
    with ignore_duplicate_names():
        return AnnData(obs=read_user_obs(adata), var=load_into_memory(adata.var).copy(), **slots)
