"""Reproduce ``sc.tl.leiden`` exactly, without building its igraph object for every run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import zip_longest
from typing import Any

import igraph
import numpy as np
from scipy import sparse

from .._core.labels import Labels
from .._core.libraries import LIBRARY_LOCK, defer_interrupts
from .._core.messages import format_count, logger
from .._core.recipe import Recipe
from .._core.threads import resolve_thread_count
from .._runs.runs import Run
from .dataset import Dataset
from .scanpy_api import (
    create_igraph_generator,
    derive_leidenalg_seed,
    list_leiden_variants,
    to_igraph,
)
from .task import Task

_PROCESS_START_SECONDS = 2
_WARNING_SECONDS = 20
_EDGES_PER_NODE = 11
"""A node takes as long as this many edges, which dominates on a sparse graph such as bbknn's."""


@contextmanager
def use_igraph(*, interruptible: bool = False) -> Iterator[None]:
    """Lock igraph's process-wide random number generator, and defer ``KeyboardInterrupt``.

    igraph discards an interrupt that arrives while it draws a number, and version 1.0 aborts the
    process on one that arrives at another time.
    """
    with LIBRARY_LOCK, defer_interrupts(also_at_once=interruptible):
        yield


def list_replay_variants(
    labels: Labels, recipe: Recipe, *, seed_recorded: bool | None = None
) -> list[dict[str, Any]]:
    """Return the parameter sets to try on top of ``recipe`` for an exact replay, likeliest first.

    ``seed_recorded`` says whether scanpy's record of the clustering has a seed, if there is a
    record.
    """
    # leidenalg numbers clusters by size and igraph mostly in order of appearance.
    by_size = labels.is_ordered_by_size()
    by_appearance = labels.names == labels.order
    leidenalg_first = by_size if by_size != by_appearance else recipe.n_iterations < 0
    flavors = ["leidenalg", "igraph"] if leidenalg_first else ["igraph", "leidenalg"]
    if find_spec("leidenalg") is None:
        flavors.remove("leidenalg")
    by_flavor = [list_leiden_variants(flavor, seed_recorded) for flavor in flavors]
    return [variant for rank in zip_longest(*by_flavor) for variant in rank if variant is not None]


def create_replay_tasks(runs: list[Run], dataset: Dataset) -> list[Task]:
    adjacency = dataset.get_adjacency()
    if not dataset.clustered_mask.all():
        adjacency = adjacency[dataset.clustered_mask, :][:, dataset.clustered_mask]
    seconds = len(runs) * estimate_replay_seconds(runs[0].recipe, adjacency)
    n_workers = min(resolve_thread_count(dataset.n_jobs), len(runs))
    use_processes = seconds - seconds / n_workers > _PROCESS_START_SECONDS
    if seconds > _WARNING_SECONDS:
        logger.warning(
            "Replaying %s exactly with %s, which may take about %.0f s. engine='auto' avoids this.",
            format_count(len(runs), "run"),
            runs[0].recipe.flavor,
            seconds / n_workers,
        )
    if not use_processes:
        return [Task(replay_partitions, runs, (adjacency,), "caller")]
    return [
        Task(replay_partitions, runs[n::n_workers], (adjacency,), "processes")
        for n in range(n_workers)
    ]


def estimate_replay_seconds(recipe: Recipe, adjacency: sparse.csr_matrix) -> float:
    """Estimate the duration of one replay on an ordinary core from the size of ``adjacency``."""
    size = adjacency.nnz + _EDGES_PER_NODE * adjacency.shape[0]
    per_edge, until_converged = (1.4e-6, 12) if recipe.flavor == "leidenalg" else (2.4e-7, 6)
    n_iterations = recipe.n_iterations if recipe.n_iterations > 0 else until_converged
    out_of_cache = max(1, size / 4e6) ** 0.5
    return size * n_iterations * per_edge * out_of_cache


def replay_partitions(runs: list[Run], adjacency: sparse.csr_matrix) -> Iterator[np.ndarray]:
    """Yield the labels of ``runs``, which must all cluster the same graph."""
    graph, weights = to_igraph(adjacency, runs[0].recipe)
    cluster = (
        _cluster_with_leidenalg if runs[0].recipe.flavor == "leidenalg" else _cluster_with_igraph
    )
    for run in runs:
        yield np.array(cluster(graph, weights, run.recipe), np.int32)


def _cluster_with_igraph(
    graph: igraph.Graph, weights: list[float] | None, recipe: Recipe
) -> list[int]:
    degrees = {}
    if graph.is_directed():
        degrees = {
            "node_weights": graph.strength(mode="out", weights=weights),
            "node_in_weights": graph.strength(mode="in", weights=weights),
        }
    with use_igraph():
        igraph.set_random_number_generator(create_igraph_generator(recipe))
        try:
            return graph.community_leiden(
                objective_function="modularity",
                weights=weights,
                resolution=recipe.resolution,
                n_iterations=recipe.n_iterations,
                **degrees,
            ).membership
        finally:
            igraph.set_random_number_generator(random)


def _cluster_with_leidenalg(
    graph: igraph.Graph, weights: list[float] | None, recipe: Recipe
) -> list[int]:
    import leidenalg

    return leidenalg.find_partition(
        graph,
        leidenalg.RBConfigurationVertexPartition,
        weights=weights,
        resolution_parameter=recipe.resolution,
        n_iterations=recipe.n_iterations,
        seed=derive_leidenalg_seed(recipe),
    ).membership
