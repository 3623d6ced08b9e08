"""Turn settings into pipelines, runs and references. No other module of a search runs them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._core.labels import Labels, encode_labels, to_numbered_categorical
from .._core.messages import emit_warning, join_words, quote_names
from .._core.recipe import GRAPH_PARAMETERS, NEIGHBOR_PARAMETERS, Parameter, Recipe
from .._core.states import Reproduction, Source
from .._execute.dataset import Dataset
from .._execute.engines import FAST_ENGINE, assign_engines
from .._execute.fast import get_full_graph
from .._execute.preprocessing import compute_run_coordinates, select_top_genes
from .._execute.runner import ProgressBar, execute_assigned, execute_runs
from .._input.dataset import make_dataset
from .._input.geometry import ClusteredGeometry
from .._kernels.neighbors import to_euclidean
from .._runs.reference import Preprocessing, Reference
from .._runs.runs import Run, derive_seed, make_unchanged_run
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
    preprocessing: Mapping[str, Preprocessing] = field(default_factory=dict)
    """By ``use_rep``, where a setting or the subsamples need it."""
    is_refitted: bool = False
    """Whether each subsample reruns the preprocessing."""
    _datasets: dict[Hashable, Dataset] = field(default_factory=dict)

    def add_preprocessing(
        self, preprocessing: Mapping[str, Preprocessing], settings: Iterable[Setting]
    ) -> Executor:
        """Return an executor with ``preprocessing``, or raise if it cannot give ``settings``.

        Fixed coordinates score higher, so no representation is refitted unless all are.
        """
        is_possible = all(entry.stages for entry in preprocessing.values())
        is_refitted = is_possible and self.options.embed != "fixed"
        executor = replace(self, preprocessing=preprocessing, is_refitted=is_refitted)
        for setting in settings:
            executor._build_preprocessing(setting)
        return executor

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
        """Return the partitions, as clusterings × subsamples. Seeds are as in ``tl.subsample``."""
        n_runs, fraction, random_state, *_ = self.options
        seeds = [derive_seed(random_state, round(fraction * 1e9), index) for index in range(n_runs)]
        runs = []
        for setting, seed, _, reference in clusterings:
            run = self._create_run(setting, seed, reference)
            if self.is_refitted:
                run = replace(run, pipeline=self._build_preprocessing(setting) | run.pipeline)
            row = [replace(run, cell_mask=mask) for mask in self._subsamples]
            if run.pipeline.is_random:
                row = list(map(Run.reseed, row, seeds, strict=True))
            runs.append(row)
        settings = [clustering.setting for clustering in clusterings]
        if not self.is_refitted:
            return self._execute(settings, runs, progress)
        # In one call, all runs with equal preprocessing of a subsample share its output.
        n_pcs = max(setting.n_pcs for setting in settings)
        dataset = replace(self.dataset, recipe=replace(self.dataset.recipe, n_pcs=n_pcs))
        partitions = self._execute_runs([run for row in runs for run in row], dataset, progress)
        return [[partitions[run] for run in row] for row in runs]

    def get_batch_key(self, setting: Setting) -> Hashable:
        """Return a key that is equal for settings that share work when scored together."""
        return (
            (setting.use_rep, setting.n_top_genes) if self.is_refitted else setting.coordinates_key
        )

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
        """Return all columns of the setting's representation."""
        if setting.n_top_genes is None:
            return self.dataset.read_coordinates(setting.use_rep, None)
        run = make_unchanged_run(self._build_preprocessing(setting))
        return compute_run_coordinates(run, self.dataset)

    def describe_preprocessing(self) -> dict[str, str]:
        """Return the stored parameters that say what the subsamples reran, and why not more."""
        titles = {
            use_rep: join_words(preprocessing.stages.list_titles())
            for use_rep, preprocessing in self.preprocessing.items()
            if self.is_refitted
        }
        if len(set(titles.values())) > 1:
            titles = {use_rep: f"{text} for {use_rep}" for use_rep, text in titles.items()}
        entries = sorted(self.preprocessing.values(), key=lambda entry: bool(entry.stages))
        reasons = (entry.fixed_reason for entry in entries if self.options.embed != "fixed")
        return {
            "rerun_stages": "; ".join(dict.fromkeys(titles.values())),
            "fixed_reason": next(filter(None, reasons), ""),
        }

    def list_columns(self) -> list[str]:
        """Return the ``.obs`` columns that any setting reads."""
        pipelines = [self._clustering, *(entry.stages for entry in self.preprocessing.values())]
        return [column for pipeline in pipelines for column in pipeline.list_columns()]

    def build_geometry(self, clustering: Clustering) -> ClusteredGeometry:
        run = self._create_run(clustering.setting, 0, clustering.reference)
        dataset = self._get_dataset(clustering.setting)
        coordinates = to_euclidean(dataset.get_shared_coordinates(run), run.recipe.metric)
        return ClusteredGeometry(coordinates, get_full_graph(run, dataset).to_sparse())

    def replace_cells(self, coordinates: np.ndarray, cells: np.ndarray, n_runs: int) -> Executor:
        """Return an executor on ``coordinates``, whose rows take the batches of ``cells``."""
        dataset = self.dataset.with_coordinates(coordinates, cells)
        return Executor(self.parameters, dataset, self.options._replace(n_runs=n_runs))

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
            run = self._create_run(setting, seed)
            dataset = replace(self._get_dataset(setting), recipe=run.recipe)
            rerun = execute_runs([run], FAST_ENGINE, dataset)[run]
        comparison = ContingencyTable(partition, rerun)
        return Reference(
            name,
            clustering.labels,
            {parameter: Parameter(value, Source.RECORDED) for parameter, value in values.items()},
            Reproduction.EXACTLY if comparison.is_identical else Reproduction.APPROXIMATELY,
            comparison.ari(),
            labelled_only=bool((partition < 0).any()),
            # Without a fingerprint, the next tool keeps what was stated and checks the rest.
            preprocessing=self.preprocessing.get(use_rep, Preprocessing())._replace(fingerprint=""),
        )

    @property
    def clustered_mask(self) -> np.ndarray:
        return self.dataset.clustered_mask

    @cached_property
    def _subsamples(self) -> list[np.ndarray]:
        n_runs, fraction, random_state, *_ = self.options
        return list(draw_subsamples(self.clustered_mask, fraction, n_runs, random_state))

    @cached_property
    def _clustering(self) -> Pipeline:
        return build_clustering(self.dataset.recipe)

    def _create_run(self, setting: Setting, seed: int, reference: Reference | None = None) -> Run:
        """Return the run on all cells, from the setting's coordinates."""
        neighbors, cluster = self._clustering.values()
        use_rep, _, n_pcs, n_neighbors, resolution = setting
        pipeline = self._clustering.replace(
            neighbors=neighbors.replace(use_rep=use_rep, n_pcs=n_pcs, n_neighbors=n_neighbors),
            cluster=cluster.replace(resolution=resolution, random_state=seed),
        )
        return make_unchanged_run(reference.recipe if reference else pipeline, rebuild=True)

    def _build_preprocessing(self, setting: Setting) -> Pipeline:
        stages, reason, *_ = self.preprocessing[setting.use_rep]
        if setting.n_top_genes is None:
            return stages
        if (pipeline := select_top_genes(stages, setting.n_top_genes, self.dataset)) is None:
            raise ValueError(
                f"n_top_genes cannot be varied for {setting.use_rep!r}, because "
                f"{reason or 'it did not start from expression values'}. Compute a "
                "representation for each number of genes, and pass their names as use_rep=."
            )
        return pipeline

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
            partitions |= self._execute_runs(batch, self._get_dataset(settings[rows[0]]), progress)
        return [[partitions[run] for run in row] for row in runs]

    def _execute_runs(
        self, runs: list[Run], dataset: Dataset, progress: ProgressBar | None
    ) -> dict[Run, np.ndarray]:
        return execute_assigned(assign_engines(runs, self.options.engine, False), dataset, progress)


def is_comparable(reference: Reference, parameters: Mapping[str, Any]) -> bool:
    """Return whether ``reference`` is reproduced, on all cells and the graph kind of a search."""
    recipe, shared = reference.recipe, Recipe(**parameters)
    is_same_kind = all(recipe[name] == shared[name] for name in ("metric", *GRAPH_PARAMETERS))
    is_complete = bool((reference.labels.codes >= 0).all()) and not reference.custom_clustering
    return is_same_kind and is_complete and reference.reproduced != Reproduction.NO


def create_executor(
    adata: AnnData,
    parameters: Mapping[str, Any],
    options: SearchOptions,
    clustered_mask: np.ndarray | None = None,
) -> Executor:
    """Return an executor on the stored coordinates, or raise if a subsample is too small."""
    mask = np.ones(adata.n_obs, bool) if clustered_mask is None else clustered_mask
    dataset = make_dataset(adata, Recipe(**parameters), mask, options.n_jobs)
    check_cell_count(dataset.recipe, round(options.fraction * mask.sum()), rebuild=True)
    return Executor(parameters, dataset, options)
