"""Runs made by the kernels."""

from collections.abc import Hashable, Iterator
from itertools import batched, chain

import numpy as np

from .._core.recipe import GRAPH_PARAMETERS
from .._kernels.graph import Graph, graph_from_sparse, induce_subgraph
from .._kernels.leiden import compute_locality_order
from .._kernels.neighbors import Neighbors
from .._kernels.visiting import MAX_NODES_IN_CACHE
from .._runs.runs import Run, group_by_graph, make_unchanged_run
from ..stages._clustering import Cluster
from ..stages._graphs import DeepSearch, build_from_search, get_search_depth, search_for_graph
from .dataset import Dataset
from .task import Task

_MAX_CONCURRENT_NEIGHBORS = 120_000_000
"""The total over all graphs being clustered, which bounds their memory on any number of cores."""


def create_kernel_tasks(runs: list[Run], dataset: Dataset) -> list[Task]:
    tasks, cell_arrays = [], (dataset.clustered_mask, _get_cell_order(dataset))
    neighbors_per_graph = len(dataset.clustered_mask) * dataset.recipe.n_neighbors
    max_concurrency = max(2, _MAX_CONCURRENT_NEIGHBORS // neighbors_per_graph)
    for group in group_by_graph(runs):
        run = group[0]
        builds_in_task = run.cell_mask is not None or (
            len(group) == 1 and not dataset.is_single_use
        )
        if run.rebuild and builds_in_task:
            # Only a subset may need the coordinates, to search again for a few cells.
            coordinates = None if run.cell_mask is None else dataset.get_shared_coordinates(run)
            batches = dataset.get_graph_batches(run.recipe)
            shared = (*cell_arrays, coordinates, batches, *chain(*_get_search(run, dataset)))
            tasks.append(Task(_build_and_cluster, group, shared, "threads", max_concurrency))
        else:
            shared = (*cell_arrays, *_build_ordered_graph(run, dataset))
            tasks += [
                Task(_induce_and_cluster, [member], shared, "threads", max_concurrency)
                for member in group
            ]
    return tasks


def get_full_graph(run: Run, dataset: Dataset) -> Graph:
    """Return the run's graph of all cells, in their original order."""

    def compute_graph() -> Graph:
        if not _uses_stored_graph(run):
            return _build_graph(run, dataset, np.arange(len(dataset.clustered_mask)))
        adjacency = dataset.get_adjacency()
        if not run.recipe.use_weights:
            # scanpy makes an edge of each stored entry, so mutual neighbours count twice.
            adjacency = adjacency.copy().sign()  # sign sorts its input's indices in place
        return graph_from_sparse(adjacency)

    return dataset.get_or_compute(("graph", _get_graph_key(run)), compute_graph)


def prepare_graph(run: Run, graph: Graph, keep: np.ndarray) -> Graph:
    """Return the subgraph induced by the mask ``keep``, as the run's clusterer sees it."""
    graph = graph if keep.all() else induce_subgraph(graph, keep)
    if not run.recipe.self_loops:
        graph = graph._replace(loops=np.zeros_like(graph.loops))
    return graph if run.recipe.use_weights or _uses_stored_graph(run) else graph.drop_weights()


def _uses_stored_graph(run: Run) -> bool:
    return not run.rebuild and run.recipe.obsp is not None


def _get_graph_key(run: Run) -> Hashable:
    recipe = run.recipe
    if _uses_stored_graph(run):
        return recipe.obsp, recipe.use_weights
    parameters = (recipe[name] for name in ("metric", "n_neighbors", *GRAPH_PARAMETERS))
    return run.representation_key, *parameters


def _get_cell_order(dataset: Dataset) -> np.ndarray:
    """Return the cells in the memory order of all runs, which only the reference determines."""
    if len(dataset.clustered_mask) <= MAX_NODES_IN_CACHE:
        return np.arange(len(dataset.clustered_mask))
    run = make_unchanged_run(dataset.recipe)
    return dataset.get_or_compute(
        ("order", _get_graph_key(run)), lambda: compute_locality_order(get_full_graph(run, dataset))
    )


def _build_ordered_graph(run: Run, dataset: Dataset) -> Graph:
    """Return the graph in memory order."""
    if _uses_stored_graph(run) or dataset.is_single_use:
        return induce_subgraph(get_full_graph(run, dataset), _get_cell_order(dataset))
    # A task builds the same edges in the same order, so a run does not depend on its grouping.
    return _build_graph(run, dataset, _get_cell_order(dataset))


def _build_graph(run: Run, dataset: Dataset, cells: np.ndarray) -> Graph:
    batches = dataset.get_graph_batches(run.recipe)
    return build_from_search(_get_search(run, dataset), None, run.recipe, batches, cells)


def _get_search(run: Run, dataset: Dataset) -> DeepSearch:
    """Return the cached search of the run's coordinates. No other run affects its depth."""
    reference, recipe = dataset.recipe, run.recipe
    depth, batches = get_search_depth(recipe), dataset.get_graph_batches(recipe)
    reference_key = make_unchanged_run(reference).representation_key
    is_reference = (run.representation_key, recipe.metric) == (reference_key, reference.metric)
    if is_reference and not dataset.is_single_use:
        # Without the margin, a few cells of every subsample would need a second search.
        if batches is not None:
            depth = max(depth, 2 * reference.neighbors_within_batch + 4)
        else:
            margin = 6 if len(dataset.clustered_mask) > 100_000 else 0
            depth = max(depth, 2 * reference.n_neighbors - 1 + margin)
    return dataset.get_or_compute(
        ("search", run.representation_key, recipe.metric, recipe.graph_batch, depth),
        lambda: search_for_graph(
            dataset.compute_coordinates(run), recipe, batches, depth, dataset.n_jobs
        ),
    )


def _build_and_cluster(
    runs: list[Run],
    clustered: np.ndarray,
    order: np.ndarray,
    coordinates: np.ndarray | None,
    batches: np.ndarray | None,
    *search_arrays: np.ndarray,
) -> Iterator[np.ndarray]:
    first = runs[0]
    cells = order if first.cell_mask is None else order[first.cell_mask[order]]
    search = [Neighbors(*pair) for pair in batched(search_arrays, 2, strict=True)]
    graph = build_from_search(search, coordinates, first.recipe, batches, cells)
    return _induce_and_cluster(runs, clustered, cells, *graph)


def _induce_and_cluster(
    runs: list[Run], clustered: np.ndarray, cells: np.ndarray, *graph_arrays: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield each run's labels. ``cells`` has the cell at each node of the graph."""
    labels, previous = np.empty(len(clustered), np.int32), None
    for run in runs:
        if previous is None or run.cluster_mask is not previous.cluster_mask:
            keep = run.intersect_cells(clustered)
            graph = prepare_graph(run, Graph(*graph_arrays), keep[cells])
        stage, previous = run.pipeline["cluster"], run
        assert isinstance(stage, Cluster)
        labels[cells[keep[cells]]] = stage.partition_graph(graph)
        yield labels[keep]
