"""Runs that recompute their coordinates before any engine clusters them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from threading import Lock
from typing import Any

import numpy as np
from anndata import AnnData

from .._core.threads import resolve_thread_count
from .._runs.runs import Run, group_by_graph, group_runs, list_functions, make_unchanged_run
from ..stages._base import Stage
from ..stages._cells import Cells
from ..stages._expression import thin_matrix
from ..stages._function import Function
from ..stages._gene_selection import SelectGenes
from ..stages._pipeline import Pipeline
from .copies import copy_for_user_function, replace_coordinates
from .dataset import Dataset
from .engines import FAST_ENGINE
from .task import Engine, Task

_MAX_CACHED_VALUES = 200_000_000
_MAX_CONCURRENT_ENTRIES = 250_000_000
"""Over all pipelines that run at once. This bounds their memory, whatever the number of cores."""


@dataclass(eq=False)
class _Output:
    """The output of one prefix of stages. Its lock makes other threads wait for it."""

    lock: Lock = field(default_factory=Lock)
    cells: Cells | None = None
    graphs: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """Applies stages to the cells of one ``input``. Runs that share a prefix share its output."""

    cells: Cells
    n_pcs: int | None
    """The number of leading columns that the reference clusters."""
    keeps_subsets: bool = False
    """Whether to keep the output of runs on some of the cells too, for a later step to reuse."""
    _outputs: dict[Hashable, _Output] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preprocessor, (self.cells, self.n_pcs, self.keeps_subsets)

    def compute_coordinates(self, run: Run, adata: AnnData | None = None) -> np.ndarray:
        """Return the run's coordinates. A function as ``input`` receives a copy of ``adata``."""
        coordinates = self._apply(run, self.list_stages(run), adata).coordinates
        if coordinates is None:
            raise ValueError(
                "The stages before 'neighbors' compute no coordinates. Add one that does: "
                "pipeline.replace(pca=scstab.stages.PCA())."
            )
        return coordinates

    def list_stages(self, run: Run) -> tuple[Stage, ...]:
        """Return the run's preprocessing, whose last stage need not compute the unused columns."""
        *earlier, last = run.preprocessing.values()
        if self.n_pcs and run.recipe.n_pcs and run.recipe.n_pcs <= self.n_pcs:
            last = last.truncate(self.n_pcs)
        return (*earlier, last)

    def get_output(self, run: Run, stages: tuple[Stage, ...]) -> _Output:
        """Return the shared output of ``stages``, or a private one if it is not worth keeping."""
        key = (run.cells_key, stages)
        # A neighbour has an index and a distance, and up to two edges with a weight each.
        graph_size = 6 * run.recipe.n_neighbors * self.keeps_subsets
        size = len(self.cells.rows) * ((run.recipe.n_pcs or 0) + graph_size)
        kept_count = sum(output.cells is not None for output in list(self._outputs.values()))
        is_thinned = run.thinning is not None and run.thinning.fraction < 1
        is_shared = self.keeps_subsets or not (is_thinned or run.cell_mask is not None)
        if is_shared and (kept_count + 1) * size <= _MAX_CACHED_VALUES:
            return self._outputs.setdefault(key, _Output())
        return self._outputs.get(key) or _Output()

    def _apply(self, run: Run, stages: tuple[Stage, ...], adata: AnnData | None) -> Cells:
        output = self.get_output(run, stages)
        with output.lock:
            if output.cells is not None:
                return output.cells
            if len(stages) > 1:
                cells = stages[-1].apply(self._apply(run, stages[:-1], adata))
            else:
                cells = self._read_input(run, stages[0], adata)
            if cells.coordinates is None:
                return cells
            # No later stage reads the expression, which is too large to keep.
            output.cells = Cells(cells.rows, cells.obs, cells.coordinates)
            return output.cells

    def _read_input(self, run: Run, stage: Stage, adata: AnnData | None) -> Cells:
        cells = self.cells.select(run.cell_mask)
        if isinstance(stage, Function):
            assert adata is not None
            return stage.preprocess(_copy_run_adata(run, adata), cells)
        return stage.apply(cells.thin(run.thinning))


def get_preprocessor(run: Run, dataset: Dataset) -> Preprocessor:
    """Return the cached preprocessor of the run's ``input``."""
    assert dataset.load_cells is not None
    stages, n_pcs = run.preprocessing, dataset.recipe.n_pcs
    key = (next(iter(stages.values())), n_pcs)
    if key not in dataset.preprocessors:
        cells = dataset.load_cells(stages)
        dataset.preprocessors[key] = Preprocessor(cells, n_pcs, dataset.keeps_subsets)
    return dataset.preprocessors[key]


def compute_run_coordinates(run: Run, dataset: Dataset) -> np.ndarray:
    """Return the columns that the run's graph is built from, for its cells."""
    if not run.preprocessing:
        return run.select_cells(dataset.compute_coordinates(run))
    adata = dataset.read_adata(run) if list_functions(run.preprocessing) else None
    return get_preprocessor(run, dataset).compute_coordinates(run, adata)[:, : run.recipe.n_pcs]


def select_top_genes(pipeline: Pipeline, gene_count: int, dataset: Dataset) -> Pipeline | None:
    """Return ``pipeline`` with ``gene_count`` genes, or ``None`` if it has no rule to select them.

    Without a selection, scanpy's default applies to log-normalised values.
    """
    stage = pipeline.get("select_genes", SelectGenes() if "transform" in pipeline else None)
    if not isinstance(stage, SelectGenes) or stage.is_fixed:
        return None
    cells = get_preprocessor(make_unchanged_run(pipeline), dataset).cells
    if gene_count > len(cells.var_names):
        raise ValueError(
            f"n_top_genes must be between 2 and {len(cells.var_names):,}, the number of genes from "
            f"which the reference's were selected, not {gene_count:,}."
        )
    return pipeline.replace(select_genes=stage.replace(n_top_genes=gene_count))


def create_preprocessing_tasks(engine: Engine, runs: list[Run], dataset: Dataset) -> list[Task]:
    """Return one task for each group of runs that share their coordinates."""
    groups, tasks = group_runs(runs, lambda run: run.coordinates_key), []
    for group in groups:
        first = group[0]
        preprocessor, has_function = (
            get_preprocessor(first, dataset),
            list_functions(first.pipeline),
        )
        adata = dataset.read_adata(first) if has_function else None
        batches = dataset.get_graph_batches(first.recipe)
        shared = (preprocessor, dataset.clustered_mask, adata, batches)
        if engine is FAST_ENGINE and not has_function:
            max_concurrency = max(2, _MAX_CONCURRENT_ENTRIES // preprocessor.cells.entry_count)
            task_count = min(len(groups), max_concurrency)
            thread_count = max(1, resolve_thread_count(dataset.n_jobs) // task_count)
            function = partial(_preprocess_and_cluster, engine, thread_count)
            tasks.append(Task(function, group, shared, "threads", max_concurrency))
        else:  # neither scanpy nor a user's function is known to be thread-safe
            function = partial(_preprocess_and_cluster, engine, dataset.n_jobs)
            tasks.append(Task(function, group, shared, "caller"))
    return tasks


def _preprocess_and_cluster(
    engine: Engine,
    n_jobs: int | None,
    runs: list[Run],
    preprocessor: Preprocessor,
    clustered_mask: np.ndarray,
    adata: AnnData | None,
    batches: np.ndarray | None,
) -> Iterator[np.ndarray]:
    """Yield the labels of ``runs``, as plain runs on the coordinates that they share."""
    first = runs[0]
    coordinates = preprocessor.compute_coordinates(first, adata)

    def select_cells(mask: np.ndarray | None) -> np.ndarray | None:
        return None if mask is None else first.select_cells(mask)

    @cache
    def read_adata(n_pcs: int | None) -> AnnData:
        assert adata is not None
        cells = _copy_run_adata(first, adata)
        return replace_coordinates(cells, first.recipe.use_rep, coordinates[:, :n_pcs].copy())

    dataset = Dataset(
        replace(first.recipe, obsp=None),
        first.select_cells(clustered_mask),
        read_coordinates=lambda _, n_pcs: np.ascontiguousarray(coordinates[:, :n_pcs]),
        read_adjacency=lambda key: read_adata(None).obsp[key],
        read_adata=lambda run: read_adata(run.recipe.n_pcs),
        n_jobs=n_jobs,
        read_batches=None if batches is None else lambda _: first.select_cells(batches),
        is_single_use=True,
    )
    plain_runs = [
        replace(
            run,
            pipeline=run.pipeline.clustering,
            cell_mask=select_cells(run.graph_mask),
            thinning=None,
            graph_mask=None,
            cluster_mask=select_cells(run.cluster_mask),
        )
        for run in runs
    ]
    labels: dict[Run, np.ndarray] = {}
    for group in group_by_graph(plain_runs):
        # A copy has an empty cache, so only one graph is in memory.
        dataset = replace(dataset, recipe=replace(group[0].recipe, obsp=None))
        if preprocessor.keeps_subsets:
            output = preprocessor.get_output(first, preprocessor.list_stages(first))
            dataset.share_cache(output.graphs)
        for task in engine.create_tasks(group, dataset):
            labels |= dict(zip(task.runs, task.function(task.runs, *task.shared), strict=True))
    yield from map(labels.__getitem__, plain_runs)


def _copy_run_adata(run: Run, source: AnnData) -> AnnData:
    adata = copy_for_user_function(source, run.cell_mask)
    if run.thinning is not None:
        adata.X = thin_matrix(adata.X, run.thinning)
        for layer in source.layers.keys() - {None}:
            adata.layers[layer] = adata.X.copy()
    return adata
