"""Turn settings into runs and references. No other module of a search executes anything."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._analysis.boundaries import ClusteredGeometry
from .._core.labels import Labels, encode_labels, to_numbered_categorical
from .._core.messages import emit_warning, quote_names
from .._core.recipe import GRAPH_PARAMETERS, NEIGHBOR_PARAMETERS, Parameter, Recipe
from .._core.states import Reproduction, Source
from .._execute.dataset import Dataset
from .._execute.engines import assign_engines
from .._execute.fast import get_full_graph
from .._execute.preprocessing import compute_run_coordinates, select_top_genes
from .._execute.runner import ProgressBar, execute_assigned
from .._inference.preprocessing import infer_preprocessing
from .._input.dataset import make_dataset
from .._input.preprocessing import read_stored_data
from .._kernels.neighbors import to_euclidean
from .._runs.reference import Reference
from .._runs.runs import Run, make_unchanged_run
from .._runs.subsamples import check_cell_count, draw_subsamples
from ..metrics._contingency import ContingencyTable
from ..stages._clustering import build_clustering
from ..stages._pipeline import Pipeline
from .settings import SearchOptions, Setting

LEIDEN_PARAMETERS = {"algorithm": "leiden", "n_iterations": 2, "use_weights": True}


class Clustering(NamedTuple):
    """A partition of all cells, with the setting and the seed that give it."""

    setting: Setting
    seed: int
    partition: np.ndarray
    """Each cell's index in ``names``, or -1."""
    reference: Reference | None = None
    """Set for a partition of the user's, which is rerun with its own recipe."""

    @classmethod
    def from_reference(cls, reference: Reference) -> Clustering:
        recipe = reference.get_rebuildable_recipe()
        setting = Setting(
            recipe["use_rep"], None, recipe["n_pcs"], recipe.n_neighbors, recipe.resolution
        )
        partition = np.asarray(reference.labels.to_categorical().codes)
        return cls(setting, recipe.random_state, partition, reference)

    @property
    def name(self) -> str:
        """The user's column, if it is one."""
        return self.reference.name if self.reference else ""

    @property
    def n_clusters(self) -> int:
        return int(self.partition.max()) + 1

    @property
    def labels(self) -> Labels:
        if self.reference:
            return self.reference.labels
        return encode_labels(to_numbered_categorical(self.partition))

    @property
    def names(self) -> list[str]:
        if self.reference:
            return self.reference.labels.order
        return list(map(str, range(self.n_clusters)))


@dataclass(frozen=True, eq=False)
class Executor:
    """Clusters settings. Consecutive settings with equal coordinates share one neighbour search."""

    parameters: Mapping[str, Any]
    """What all settings share, and their largest ``n_neighbors``, which sets the search depth."""
    dataset: Dataset
    options: SearchOptions
    gene_pipelines: Mapping[str, Pipeline]
    """By ``use_rep``, if ``n_top_genes`` is varied."""
    _coordinates: dict[Any, np.ndarray] = field(default_factory=dict, init=False)
    _datasets: dict[Any, Dataset] = field(default_factory=dict, init=False)

    def cluster(self, settings: Sequence[Setting], seeds: Sequence[int]) -> list[list[Clustering]]:
        """Return the clusterings of all cells, as settings × seeds."""
        runs = [[self._create_run(setting, seed) for seed in seeds] for setting in settings]
        return [
            [Clustering(setting, *pair) for pair in zip(seeds, partitions, strict=True)]
            for setting, partitions in zip(settings, self._execute(settings, runs), strict=True)
        ]

    def rerun_on_subsamples(
        self, clusterings: Sequence[Clustering], progress: ProgressBar | None
    ) -> list[list[np.ndarray]]:
        """Return the partitions, as clusterings × subsamples."""
        runs = [
            [self._create_run(setting, seed, reference, mask) for mask in self._subsamples]
            for setting, seed, _, reference in clusterings
        ]
        return self._execute([clustering.setting for clustering in clusterings], runs, progress)

    def find_shared_parameters(
        self, settings: Sequence[Setting], user_clusterings: Sequence[Clustering]
    ) -> dict[str, Any]:
        """Return the neighbour parameters that all ``settings`` share, and warn of the others."""
        references = {clustering.setting: clustering.reference for clustering in user_clusterings}
        first, *others = (self._create_run(key, 0, references.get(key)).recipe for key in settings)
        differing = [
            name
            for name in NEIGHBOR_PARAMETERS
            if any(other[name] != first[name] for other in others)
        ]
        if differing:
            emit_warning(
                f"The recipes of these partitions differ in {quote_names(differing)}, not only in "
                "their resolution. Each partition is scored under its recipe. To state the "
                "recipes, call scstab.tl.set_reference."
            )
        return {name: first[name] for name in NEIGHBOR_PARAMETERS if name not in differing}

    def get_coordinates(self, setting: Setting) -> np.ndarray:
        """Return all columns of the setting's representation. Only the last one is cached."""
        if setting.n_top_genes is None:
            return self.dataset.read_coordinates(setting.use_rep, None)
        if (key := (setting.use_rep, setting.n_top_genes)) not in self._coordinates:
            self._coordinates.clear()
            pipeline = select_top_genes(self.gene_pipelines[key[0]], key[1], self.dataset)
            assert pipeline is not None
            run = make_unchanged_run(pipeline)
            self._coordinates[key] = compute_run_coordinates(run, self.dataset)
        return self._coordinates[key]

    def build_geometry(self, clustering: Clustering) -> ClusteredGeometry:
        run = self._create_run(clustering.setting, 0, clustering.reference)
        dataset = self._get_dataset(clustering.setting)
        coordinates = to_euclidean(dataset.get_shared_coordinates(run), run.recipe.metric)
        return ClusteredGeometry(coordinates, get_full_graph(run, dataset).to_sparse())

    def replace_cells(self, coordinates: np.ndarray, cells: np.ndarray, n_runs: int) -> Executor:
        """Return an executor on ``coordinates``, whose rows take the batches of ``cells``."""
        dataset = self.dataset.with_coordinates(coordinates, cells)
        return Executor(self.parameters, dataset, self.options._replace(n_runs=n_runs), {})

    def build_reference(self, name: str, clustering: Clustering, use_rep: str) -> Reference:
        """Return the reference of ``clustering``, whose coordinates are ``obsm[use_rep]``."""
        if clustering.reference:
            return replace(clustering.reference, name=name, is_stated=False)
        setting, seed, partition, _ = clustering
        values = {**self.parameters, **setting._asdict(), "use_rep": use_rep, "random_state": seed}
        del values["n_top_genes"]
        rerun = partition
        # Other tools rerun it with the kernels, and with a search depth that follows from its k.
        if self.options.engine == "scanpy" or setting.n_neighbors != self.parameters["n_neighbors"]:
            dataset = self._get_dataset(setting)
            run = self._create_run(setting, seed)
            assigned = assign_engines([run], "fast", False)
            rerun = execute_assigned(assigned, replace(dataset, recipe=run.recipe), None)[run]
        comparison = ContingencyTable(partition, rerun)
        return Reference(
            name,
            clustering.labels,
            {parameter: Parameter(value, Source.RECORDED) for parameter, value in values.items()},
            Reproduction.EXACTLY if comparison.is_identical else Reproduction.APPROXIMATELY,
            comparison.ari(),
            labelled_only=bool((partition < 0).any()),
        )

    @property
    def clustered_mask(self) -> np.ndarray:
        return self.dataset.clustered_mask

    @cached_property
    def _subsamples(self) -> list[np.ndarray]:
        n_runs, fraction, random_state, *_ = self.options
        return list(draw_subsamples(self.clustered_mask, fraction, n_runs, random_state))

    def _create_run(
        self,
        setting: Setting,
        seed: int,
        reference: Reference | None = None,
        cell_mask: np.ndarray | None = None,
    ) -> Run:
        values = {name: value for name, value in setting._asdict().items() if name != "n_top_genes"}
        recipe = replace(self.dataset.recipe, **values, random_state=seed)
        pipeline = build_clustering(reference.recipe if reference else recipe)
        return Run("", "", "", pipeline, True, cell_mask)

    def _get_dataset(self, setting: Setting) -> Dataset:
        """Return the dataset of the setting's coordinates. Only the last one is cached."""
        if (key := setting.coordinates_key) not in self._datasets:
            self._datasets.clear()
            coordinates = np.ascontiguousarray(self.get_coordinates(setting)[:, : setting.n_pcs])
            recipe = replace(self.dataset.recipe, use_rep=setting.use_rep, n_pcs=setting.n_pcs)
            self._datasets[key] = replace(self.dataset, recipe=recipe).with_coordinates(coordinates)
        return self._datasets[key]

    def _execute(
        self,
        settings: Sequence[Setting],
        runs: Sequence[Sequence[Run]],
        progress: ProgressBar | None = None,
    ) -> list[list[np.ndarray]]:
        """Return the partitions of ``runs``, which has a row for each of ``settings``."""
        partitions: dict[Run, np.ndarray] = {}
        for _, group in groupby(range(len(runs)), lambda row: settings[row].graph_key):
            rows = list(group)
            batch = [run for row in rows for run in runs[row]]
            assigned = assign_engines(batch, self.options.engine, False)
            partitions |= execute_assigned(assigned, self._get_dataset(settings[rows[0]]), progress)
        return [[partitions[run] for run in row] for row in runs]


def is_comparable(reference: Reference, parameters: Mapping[str, Any]) -> bool:
    """Return whether ``reference`` is reproduced, on all cells and the graph kind of a search."""
    recipe, shared = reference.recipe, Recipe(**parameters)
    is_same_kind = all(recipe[name] == shared[name] for name in ("metric", *GRAPH_PARAMETERS))
    is_complete = bool((reference.labels.codes >= 0).all())
    return is_same_kind and is_complete and reference.reproduced != Reproduction.NO


def create_executor(
    adata: AnnData,
    parameters: Mapping[str, Any],
    settings: Iterable[Setting],
    options: SearchOptions,
    clustered_mask: np.ndarray | None = None,
) -> Executor:
    """Return the executor of ``settings``, or raise if the data cannot support one of them."""
    mask = np.ones(adata.n_obs, bool) if clustered_mask is None else clustered_mask
    dataset = make_dataset(adata, Recipe(**parameters), mask, options.n_jobs)
    check_cell_count(dataset.recipe, round(options.fraction * mask.sum()), rebuild=True)
    gene_counts = {
        setting.use_rep: setting.n_top_genes for setting in settings if setting.n_top_genes
    }
    pipelines = {
        use_rep: _infer_gene_pipeline(adata, use_rep, gene_count, dataset)
        for use_rep, gene_count in gene_counts.items()
    }
    return Executor(parameters, dataset, options, pipelines)


def _infer_gene_pipeline(
    adata: AnnData, use_rep: str, max_gene_count: int, dataset: Dataset
) -> Pipeline:
    pipeline, reason, _ = infer_preprocessing(
        read_stored_data(adata), use_rep, n_jobs=dataset.n_jobs
    )
    if select_top_genes(pipeline, max_gene_count, dataset) is None:
        raise ValueError(
            f"n_top_genes cannot be varied for {use_rep!r}, because "
            f"{reason or 'it did not start from expression values'}. Compute a "
            "representation for each number of genes, and pass their names as use_rep=."
        )
    return pipeline
