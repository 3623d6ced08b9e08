"""Give the engines lazy access to an AnnData."""

from functools import cache, partial
from typing import Any

import numpy as np
from anndata import AnnData

from .._core.arrays import load_into_memory
from .._core.recipe import Recipe
from .._execute.copies import ignore_duplicate_names
from .._execute.dataset import Dataset
from .._io.layout import list_managed_slots
from .._io.schema import REFERENCES_KEY
from .._io.slots import has_matrix, read_adjacency
from .columns import read_labels, read_user_obs
from .representations import read_coordinates


def make_dataset(
    adata: AnnData, recipe: Recipe, clustered_mask: np.ndarray, n_jobs: int | None
) -> Dataset:
    select_user_slots = cache(partial(_select_user_slots, adata))
    return Dataset(
        recipe,
        clustered_mask,
        read_coordinates=partial(read_coordinates, adata),
        read_adjacency=partial(read_adjacency, adata),
        read_adata=lambda run: select_user_slots(load_matrix=callable(run.embed)),
        n_jobs=n_jobs,
        read_batches=lambda column: read_labels(adata, column, "graph_batch").codes,
    )


def _select_user_slots(adata: AnnData, *, load_matrix: bool) -> AnnData:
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
    is_on_disk = adata.isbacked or hasattr(adata.X, "compute")
    if load_matrix or not is_on_disk:
        layers = {key: load_into_memory(adata.layers[key]) for key in adata.layers.keys() - {None}}
        matrix = load_into_memory(adata.X) if has_matrix(adata) else None
        slots |= {"X": matrix, "layers": layers}
        if adata.raw is not None:
            slots["raw"] = {
                "X": load_into_memory(adata.raw.X),
                "var": load_into_memory(adata.raw.var),
            }
    with ignore_duplicate_names():
        return AnnData(obs=read_user_obs(adata), var=load_into_memory(adata.var).copy(), **slots)
