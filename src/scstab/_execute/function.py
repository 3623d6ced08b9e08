"""Runs of a user's ``engine`` function."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from anndata import AnnData

from .._core.labels import encode_labels
from .._runs.runs import Run
from .copies import copy_for_user_function, replace_coordinates
from .dataset import Dataset
from .replay import use_igraph
from .task import Task

_UNKNOWN_REPRESENTATION = (
    "recipe.use_rep is None, because nothing records which .obsm entry was clustered. If the "
    "function needs it, state it with scstab.tl.set_reference(adata, reference, use_rep=..., "
    "engine=...)."
)


def create_function_tasks(
    clusterer: Callable[[Any, Any], Any], runs: list[Run], dataset: Dataset
) -> list[Task]:
    tasks = []
    for run in runs:
        rotated_coordinates = dataset.compute_coordinates(run) if run.rotate else None
        shared = (dataset.clustered_mask, dataset.read_adata(run), rotated_coordinates)
        # In the caller's thread, because the function is not known to be thread-safe.
        tasks.append(Task(partial(_call_clusterer, clusterer), [run], shared, "caller"))
    return tasks


def _call_clusterer(
    clusterer: Callable[[Any, Any], Any],
    runs: list[Run],
    clustered_mask: np.ndarray,
    source: AnnData,
    rotated_coordinates: np.ndarray | None,
) -> Iterator[np.ndarray]:
    (run,) = runs
    cell_mask = run.intersect_cells(clustered_mask)
    adata = copy_for_user_function(source, cell_mask)
    if rotated_coordinates is not None:
        adata = replace_coordinates(adata, run.recipe.use_rep, rotated_coordinates[cell_mask])
    with use_igraph(interruptible=True):
        try:
            labels = clusterer(adata, run.recipe)
        except Exception as error:
            if run.recipe.use_rep is None:
                error.add_note(_UNKNOWN_REPRESENTATION)
            raise
    if labels is None or np.shape(labels) != (cell_mask.sum(),):
        returned = "None" if labels is None else f"shape {np.shape(labels)}"
        raise ValueError(
            f"The engine function must return one label for each of the {cell_mask.sum():,} cells "
            f"that it is given, in their order, but it returned {returned}."
        )
    yield encode_labels(labels).codes
