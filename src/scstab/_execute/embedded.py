"""Runs that recompute their coordinates before any engine clusters them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
from anndata import AnnData

from .._core.arrays import load_dense, validate_coordinates
from .._core.labels import encode_labels
from .._core.scanpy_calls import LIBRARY_LOCK
from .._core.threads import resolve_thread_count
from .._preprocessing.expression import thin_matrix
from .._preprocessing.pipeline import Pipeline
from .._runs.runs import Run, group_by_graph
from .copies import copy_for_user_function, replace_coordinates
from .dataset import Dataset
from .engines import FAST_ENGINE
from .task import Engine, Task

_MAX_CACHED_VALUES = 200_000_000
_MAX_CONCURRENT_ENTRIES = 250_000_000
"""Over all pipelines that run at once. This bounds their memory, whatever the number of cores."""


@dataclass(frozen=True, eq=False)
class CachingPipeline(Pipeline):
    """A pipeline that keeps each run's coordinates and graphs, for the steps that share them."""

    _caches: dict[Hashable, dict[Hashable, Any]] = field(
        default_factory=dict, init=False, repr=False
    )

    def get_run_cache(self, run: Run) -> dict[Hashable, Any]:
        """Return the cache of the run's coordinates. Past the memory limit, it is not kept."""
        cells = None if run.cell_mask is None else np.packbits(run.cell_mask).tobytes()
        key = (cells, run.thinning, run.n_top_genes, run.integration_seed, run.recipe.n_pcs)
        # A neighbour has an index and a distance, and up to two edges with a weight each.
        size = self.cell_count * (self.width + 6 * run.recipe.n_neighbors)
        if (len(self._caches) + 1) * size > _MAX_CACHED_VALUES:
            return self._caches.get(key, {})
        return self._caches.setdefault(key, {})

    def compute_run_coordinates(self, run: Run) -> np.ndarray:
        if "coordinates" not in (run_cache := self.get_run_cache(run)):
            run_cache["coordinates"] = super().compute_run_coordinates(run)
        return run_cache["coordinates"]


def create_embedding_tasks(engine: Engine, runs: list[Run], dataset: Dataset) -> list[Task]:
    """Return one task for each group of runs that share their coordinates and their graph."""
    groups, tasks = group_by_graph(runs), []
    for group in groups:
        embed, batches = group[0].embed, dataset.get_graph_batches(group[0].recipe)
        is_pipeline = isinstance(embed, Pipeline)
        needs_adata = engine.is_user_function or not is_pipeline
        source = dataset.read_adata(group[0]) if needs_adata else None
        shared = (embed, dataset.clustered_mask, source, batches)
        if is_pipeline and engine is FAST_ENGINE:
            max_concurrency = max(2, _MAX_CONCURRENT_ENTRIES // embed.entry_count)
            task_count = min(len(groups), max_concurrency)
            thread_count = max(1, resolve_thread_count(dataset.n_jobs) // task_count)
            function = partial(_embed_and_cluster, engine, thread_count)
            tasks.append(Task(function, group, shared, "threads", max_concurrency))
        else:  # neither scanpy nor a user's function is known to be thread-safe
            function = partial(_embed_and_cluster, engine, dataset.n_jobs)
            tasks.append(Task(function, group, shared, "caller"))
    return tasks


def embed_runs(
    runs: list[Run],
    source: AnnData,
    clustered_mask: np.ndarray,
    n_jobs: int | None,
    batches: np.ndarray | None = None,
) -> tuple[list[Run], Dataset]:
    """Compute the coordinates of the first run, and return ``runs`` as plain runs on those.

    ``batches`` are the codes of ``recipe.graph_batch``. By default they are read from ``source``.
    """
    first = runs[0]
    get_run_adata = cache(partial(_copy_run_adata, first, source))
    if isinstance(first.embed, Pipeline):
        coordinates = first.embed.compute_run_coordinates(first)
    else:
        coordinates = _call_embed(first, get_run_adata())
    get_embedded_adata = cache(
        lambda: replace_coordinates(get_run_adata(), first.recipe.use_rep, coordinates)
    )

    def read_batches(column: str) -> np.ndarray:
        codes = encode_labels(source.obs[column]).codes if batches is None else batches
        return first.select_cells(codes)

    dataset = Dataset(
        replace(first.recipe, obsp=None),
        first.select_cells(clustered_mask),
        read_coordinates=lambda *_: coordinates,
        read_adjacency=lambda key: get_embedded_adata().obsp[key],
        read_adata=lambda _: get_embedded_adata(),
        n_jobs=n_jobs,
        read_batches=read_batches,
        is_single_use=True,
    )
    if isinstance(first.embed, CachingPipeline):
        dataset.share_cache(first.embed.get_run_cache(first))
    plain_runs = [
        replace(
            run,
            cell_mask=None,
            embed=None,
            thinning=None,
            integration_seed=0,
            cluster_mask=None if run.cluster_mask is None else first.select_cells(run.cluster_mask),
        )
        for run in runs
    ]
    return plain_runs, dataset


def _embed_and_cluster(
    engine: Engine,
    n_jobs: int | None,
    runs: list[Run],
    embed: Any,
    clustered_mask: np.ndarray,
    source: AnnData,
    batches: np.ndarray | None,
) -> Iterator[np.ndarray]:
    """Yield the labels of ``runs``. ``embed`` is a shared argument, so Dask sends it only once."""
    runs = [replace(run, embed=embed) for run in runs]
    for task in engine.create_tasks(*embed_runs(runs, source, clustered_mask, n_jobs, batches)):
        yield from task.function(task.runs, *task.shared)


def _copy_run_adata(run: Run, source: AnnData) -> AnnData:
    adata = copy_for_user_function(source, run.cell_mask)
    if run.thinning is not None:
        adata.X = thin_matrix(adata.X, run.thinning)
        for layer in source.layers.keys() - {None}:
            adata.layers[layer] = adata.X.copy()
    return adata


def _call_embed(run: Run, adata: AnnData) -> np.ndarray:
    cell_count = adata.n_obs
    with LIBRARY_LOCK:
        values = load_dense(run.embed(adata))
    if values.ndim != 2 or len(values) != cell_count or values.dtype.kind not in "fiu":
        returned = "None" if values.ndim == 0 else f"shape {values.shape}"
        raise ValueError(
            f"embed must return a cells × dimensions array of numbers, with a row for each of the "
            f"{cell_count:,} cells that it is given, but it returned {returned}."
        )
    return validate_coordinates(values[:, : run.recipe.n_pcs], "The result of embed")
