"""Runs made by scanpy's own functions."""

import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
from anndata import AnnData
from anndata.acc import A
from scipy import sparse

from .._core.errors import UnsupportedError
from .._core.libraries import use_scanpy
from .._core.recipe import Recipe
from .._runs.runs import Run, group_by_graph
from ..stages._graphs import SCANPY_GRAPH_METHODS, build_adjacency
from .dataset import Dataset
from .replay import replay_partitions, use_igraph
from .scanpy_api import matches_scanpy_defaults
from .task import Task


def create_scanpy_tasks(runs: list[Run], dataset: Dataset) -> list[Task]:
    if dataset.recipe.algorithm == "louvain" and find_spec("louvain") is None:
        raise UnsupportedError(
            "scanpy needs the louvain package to rerun Louvain. Install it, or pass engine='auto'."
        )
    tasks = []
    for group in group_by_graph(runs):
        run = group[0]
        if run.rebuild or run.recipe.obsp is None:
            source = dataset.get_shared_coordinates(run)
        else:
            source = dataset.get_adjacency()
        shared = (dataset.clustered_mask, dataset.get_graph_batches(run.recipe), source)
        tasks.append(Task(_cluster_runs, group, shared, "caller"))
    return tasks


def _cluster_runs(
    runs: list[Run], clustered: np.ndarray, batches: np.ndarray | None, source: Any
) -> Iterator[np.ndarray]:
    """Yield each run's labels. ``source`` is the graph, or the coordinates to build it from."""
    first = runs[0]
    if first.rebuild:
        batches = None if batches is None else first.select_cells(batches)
        adjacency = _build_adjacency(first.select_cells(source), first.recipe, batches)
        keep = first.select_cells(clustered)
    else:
        adjacency = (
            source if sparse.issparse(source) else _build_adjacency(source, first.recipe, batches)
        )
        keep = first.intersect_cells(clustered)
    if not keep.all():
        adjacency = adjacency[keep, :][:, keep]
    if matches_scanpy_defaults(first.recipe):
        return (_cluster_adjacency(adjacency, run.recipe) for run in runs)
    return replay_partitions(runs, adjacency)


def _build_adjacency(
    coordinates: np.ndarray, recipe: Recipe, batches: np.ndarray | None
) -> sparse.csr_matrix:
    """Return the graph of ``sc.pp.neighbors``, or the kernels' if it cannot build that kind."""
    if recipe.method not in SCANPY_GRAPH_METHODS:
        return build_adjacency(coordinates, recipe, batches)
    with use_scanpy() as sc:
        return sc.pp.neighbors(
            AnnData(coordinates),
            n_neighbors=recipe.n_neighbors,
            use=A.X,
            metric=recipe.metric,
            method=recipe.method,
            random_state=recipe.neighbors_random_state,
            out=True,
        ).connectivities


def _cluster_adjacency(adjacency: sparse.csr_matrix, recipe: Recipe) -> np.ndarray:
    cells = AnnData(shape=(adjacency.shape[0], 0), obsp={"graph": adjacency})
    parameters = ["resolution", "random_state", "use_weights"]
    if recipe.algorithm == "leiden":
        parameters += ["flavor", "n_iterations", "directed"]
    with use_igraph(), use_scanpy() as sc, warnings.catch_warnings():
        # The recipe fixes the algorithm, so scanpy's advice to use another does not apply.
        warnings.filterwarnings("ignore", "The `igraph` and `networkit` implementations")
        warnings.filterwarnings("ignore", "The function louvain is deprecated")
        cluster = getattr(sc.tl, recipe.algorithm)
        options = {name: recipe[name] for name in parameters}
        return cluster(cells, use=A.obsp["graph"], out=True, **options).codes
