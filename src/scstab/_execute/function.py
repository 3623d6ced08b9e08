"""Runs in which a user's function builds the graph or clusters it."""

from collections.abc import Iterator

import numpy as np
from anndata import AnnData

from .._core.arrays import load_dense, validate_coordinates
from .._core.labels import to_numbered_categorical
from .._runs.runs import Run
from ..stages._cells import Cells
from ..stages._clustering import Cluster, Neighbors
from ..stages._function import Function
from .copies import copy_for_user_function, replace_coordinates
from .dataset import Dataset
from .replay import use_igraph
from .task import Task

_UNKNOWN_REPRESENTATION = (
    "recipe.use_rep is None, because nothing records which .obsm entry was clustered. If the "
    "function needs it, state it with scstab.tl.set_reference(adata, reference, use_rep=..., "
    "engine=...)."
)


def create_function_tasks(runs: list[Run], dataset: Dataset) -> list[Task]:
    tasks = []
    for run in runs:
        rotated_coordinates = dataset.compute_coordinates(run) if run.rotate else None
        shared = (dataset.clustered_mask, dataset.read_adata(run), rotated_coordinates)
        # In the caller's thread, because the function is not known to be thread-safe.
        tasks.append(Task(_apply_clustering, [run], shared, "caller"))
    return tasks


def _apply_clustering(
    runs: list[Run],
    clustered_mask: np.ndarray,
    source: AnnData,
    rotated_coordinates: np.ndarray | None,
) -> Iterator[np.ndarray]:
    (run,) = runs
    cell_mask, use_rep = run.intersect_cells(clustered_mask), run.recipe.use_rep
    adata = copy_for_user_function(source, cell_mask)
    if rotated_coordinates is not None:
        adata = replace_coordinates(adata, use_rep, rotated_coordinates[cell_mask])
    cells, stages = Cells(np.arange(adata.n_obs), adata.obs), list(run.pipeline.values())
    for stage, successor in zip(stages, [*stages[1:], None], strict=True):
        if isinstance(stage, Function):
            cells = _call_function(stage, adata, cells, run)
        elif isinstance(stage, Cluster):
            cells = stage.apply(cells)
        elif isinstance(stage, Neighbors) and not _replaces_clusterer(successor):
            coordinates = load_dense(adata.X if use_rep == "X" else adata.obsm[str(use_rep)])
            cells = stage.apply(cells.replace(coordinates=validate_coordinates(coordinates, "")))
    if cells.labels is None:
        raise ValueError("The last function must return one label per cell, not a graph.")
    yield cells.labels


def _replaces_clusterer(stage: object) -> bool:
    """Such a function builds its own graph, if it needs one."""
    return isinstance(stage, Function) and isinstance(stage.replaced, Cluster)


def _call_function(stage: Function, adata: AnnData, cells: Cells, run: Run) -> Cells:
    if cells.graph is not None:
        adata.obsp["connectivities"] = cells.graph
    if cells.labels is not None:
        adata.obs["cluster"] = to_numbered_categorical(cells.labels)
    with use_igraph(interruptible=True):
        try:
            output = stage.function(adata, run.recipe)
        except Exception as error:
            if run.recipe.use_rep is None:
                error.add_note(_UNKNOWN_REPRESENTATION)
            raise
    return stage.read_clustering(output, cells)
