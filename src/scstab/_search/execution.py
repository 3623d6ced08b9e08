"""Turn settings into pipelines, runs and references. No other module of a search runs them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._core.labels import Labels, encode_labels, to_numbered_categorical
from .._core.messages import emit_warning, join_words, quote_names
from .._core.recipe import NEIGHBOR_PARAMETERS, Parameter, Recipe
from .._core.states import Reproduction, Source
from .._execute.dataset import Dataset
from .._execute.engines import FAST_ENGINE, assign_engines
from .._execute.fast import get_full_graph
from .._execute.preprocessing import compute_run_coordinates, select_top_genes
from .._execute.runner import ProgressBar, execute_assigned, execute_runs
from .._input.dataset import make_dataset
from .._input.geometry import ClusteredGeometry
from .._io.fingerprints import Fingerprints, compute_fingerprints
from .._kernels.neighbors import to_euclidean
from .._results.recovery import RecoveryThresholds
from .._runs.reference import Preprocessing, Reference
from .._runs.runs import Run, derive_seed, make_unchanged_run
from .._runs.subsamples import check_cell_count, derive_entropy, draw_subsamples
from ..metrics._contingency import ContingencyTable
from ..stages._clustering import build_clustering
from ..stages._pipeline import Pipeline


class Setting(NamedTuple):
    """The parameters that a search varies, in the order in which they take effect."""

    use_rep: str
    n_top_genes: int | None
    """``None`` keeps the genes of the stored coordinates."""
    n_pcs: int
    n_neighbors: int
    resolution: float = 1.0

    @property
    def coordinates_key(self) -> tuple[str, int | None, int]:
        return self.use_rep, self.n_top_genes, self.n_pcs

    @property
    def graph_key(self) -> tuple[str, int | None, int, int]:
        return *self.coordinates_key, self.n_neighbors

    def matches(self, other: Setting) -> bool:
        is_same_resolution = round_resolution(self.resolution) == round_resolution(other.resolution)
        return is_same_resolution and self.graph_key == other.graph_key

    def expand_resolutions(self, resolutions: Iterable[float]) -> list[Setting]:
        return [self._replace(resolution=float(resolution)) for resolution in resolutions]


def round_resolution(resolution: float, digit_count: int = 4) -> float:
    """Round to significant digits. Four of them identify a resolution in names and sentences."""
    return float(f"{resolution:.{digit_count}g}")


def add_user_value[Value: float](defaults: Iterable[Value], value: Value | None) -> list[Value]:
    """Return the default values of a parameter together with the user's, ascending."""
    return sorted({*defaults, value} if value else defaults)


class SearchOptions(NamedTuple):
    """The arguments that both searches have, under their public names."""

    adata: AnnData
    n_runs: int
    fraction: float
    min_jaccard: float
    min_recovery: float
    embed: str
    engine: str
    key_added: str
    random_state: int
    n_jobs: int | None
    progress: bool
    copy: bool

    @property
    def thresholds(self) -> RecoveryThresholds:
        return RecoveryThresholds(self.min_jaccard, self.min_recovery)

    def to_params(self) -> dict[str, Any]:
        """Return the values that both searches store."""
        names = ("n_runs", "fraction", "random_state", "embed", "min_jaccard", "min_recovery")
        return {name: getattr(self, name) for name in names}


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
class Search:
    """Clusters settings. Consecutive settings with equal coordinates share one neighbour search."""

    options: SearchOptions
    parameters: Mapping[str, Any]
    """What all settings share, and their largest ``n_neighbors``, which sets the search depth."""
    dataset: Dataset
    user_clusterings: Sequence[Clustering] = ()
    preprocessing: Mapping[str, Preprocessing] = field(default_factory=dict)
    """By ``use_rep``, where a setting or the subsamples need it."""
    _datasets: dict[Hashable, Dataset] = field(default_factory=dict)

    @property
    def is_refitted(self) -> bool:
        """Fixed coordinates score higher, so no representation is refitted unless all are."""
        stages = [entry.stages for entry in self.preprocessing.values()]
        return bool(stages) and all(stages) and self.options.embed != "fixed"

    def get_user_clustering(self, setting: Setting) -> Clustering | None:
        return next((item for item in self.user_clusterings if setting.matches(item.setting)), None)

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
        runs = []
        for setting, seed, _, reference in clusterings:
            run = self._create_run(setting, seed, reference)
            if self.is_refitted:
                run = replace(run, pipeline=self.build_preprocessing(setting) | run.pipeline)
            is_random = run.pipeline.is_random
            runs.append(
                [
                    replace(run.reseed(own_seed) if is_random else run, cell_mask=mask)
                    for mask, own_seed in self._subsamples
                ]
            )
        return self._execute([clustering.setting for clustering in clusterings], runs, progress)

    def find_shared_parameters(self, settings: Sequence[Setting]) -> dict[str, Any]:
        """Return the neighbour parameters that all ``settings`` share, and warn of the others."""
        references = {item.setting: item.reference for item in self.user_clusterings}
        first, *others = (self._create_run(key, 0, references.get(key)).recipe for key in settings)
        differing = [
            name for name in NEIGHBOR_PARAMETERS if any(x[name] != first[name] for x in others)
        ]
        if differing:
            emit_warning(
                f"The recipes of these partitions differ in {quote_names(differing)}, not only in "
                "their resolution. Each partition is scored under its recipe. To state the "
                "recipes, call scstab.tl.set_reference."
            )
        return {name: first[name] for name in NEIGHBOR_PARAMETERS if name not in differing}

    def list_params(self) -> dict[str, Any]:
        """Return the options to store, with what the subsamples reran, and why not more."""
        titles = {
            use_rep: join_words(preprocessing.stages.list_titles())
            for use_rep, preprocessing in self.preprocessing.items()
            if self.is_refitted
        }
        if len(set(titles.values())) > 1:
            titles = {use_rep: f"{text} for {use_rep}" for use_rep, text in titles.items()}
        entries = sorted(self.preprocessing.values(), key=lambda entry: bool(entry.stages))
        reasons = (entry.fixed_reason for entry in entries if self.options.embed != "fixed")
        return self.options.to_params() | {
            "rerun_stages": "; ".join(dict.fromkeys(titles.values())),
            "fixed_reason": next(filter(None, reasons), ""),
        }

    def fingerprint_inputs(
        self, settings: Iterable[Setting], columns: Iterable[str | None]
    ) -> Fingerprints:
        """Return the fingerprints of what ``settings`` read, and of other ``columns``."""
        pipelines = [self._clustering, *(entry.stages for entry in self.preprocessing.values())]
        return compute_fingerprints(
            self.options.adata,
            labels=chain(columns, *(pipeline.list_columns() for pipeline in pipelines)),
            representations=[setting.use_rep for setting in settings],
        )

    def build_preprocessing(self, setting: Setting) -> Pipeline:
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

    def get_coordinates(self, setting: Setting) -> np.ndarray:
        """Return all columns of the setting's representation."""
        if setting.n_top_genes is None:
            return self.dataset.read_coordinates(setting.use_rep, None)
        run = make_unchanged_run(self.build_preprocessing(setting))
        return compute_run_coordinates(run, self.dataset)

    def build_geometry(self, clustering: Clustering) -> ClusteredGeometry:
        run = self._create_run(clustering.setting, 0, clustering.reference)
        dataset = self._get_dataset(clustering.setting)
        coordinates = to_euclidean(dataset.get_shared_coordinates(run), run.recipe.metric)
        return ClusteredGeometry(coordinates, get_full_graph(run, dataset).to_sparse())

    def build_reference(self, name: str, clustering: Clustering, use_rep: str = "") -> Reference:
        """Return the reference of ``clustering``. ``use_rep`` names coordinates computed for it."""
        setting, seed, partition, reference = clustering
        if reference:
            return replace(reference, name=name, is_stated=False)
        use_rep, rerun = use_rep or setting.use_rep, partition
        values = {**self.parameters, **setting._asdict(), "use_rep": use_rep, "random_state": seed}
        del values["n_top_genes"]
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

    @cached_property
    def _subsamples(self) -> list[tuple[np.ndarray, int]]:
        """The cell masks with their seeds, both as in ``tl.subsample``."""
        fraction, random_state = self.options.fraction, self.options.random_state
        masks = draw_subsamples(
            self.dataset.clustered_mask, fraction, self.options.n_runs, random_state
        )
        return [
            (mask, derive_seed(*derive_entropy(random_state, fraction, index)))
            for index, mask in enumerate(masks)
        ]

    @cached_property
    def _clustering(self) -> Pipeline:
        return build_clustering(self.dataset.recipe)

    def _create_run(self, setting: Setting, seed: int, reference: Reference | None = None) -> Run:
        """Return the run on all cells, from the setting's coordinates."""
        neighbors, cluster = self._clustering.values()
        use_rep, _, n_pcs, n_neighbors, resolution = setting
        pipeline = Pipeline(
            neighbors=neighbors.replace(use_rep=use_rep, n_pcs=n_pcs, n_neighbors=n_neighbors),
            cluster=cluster.replace(resolution=resolution, random_state=seed),
        )
        return make_unchanged_run(reference.recipe if reference else pipeline, rebuild=True)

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
        runs: Sequence[list[Run]],
        progress: ProgressBar | None = None,
    ) -> list[list[np.ndarray]]:
        """Return the partitions of ``runs``, which has a row for each of ``settings``."""

        def execute_rows(rows: Iterable[list[Run]], dataset: Dataset) -> dict[Run, np.ndarray]:
            engines = assign_engines(list(chain(*rows)), self.options.engine, False)
            return execute_assigned(engines, dataset, progress)

        partitions: dict[Run, np.ndarray] = {}
        if runs and runs[0][0].preprocessing:
            # In one call, all runs with equal preprocessing of a subsample share its output.
            recipe = replace(self.dataset.recipe, n_pcs=max(item.n_pcs for item in settings))
            partitions = execute_rows(runs, replace(self.dataset, recipe=recipe))
        else:
            for _, pairs in groupby(
                zip(settings, runs, strict=True), lambda pair: pair[0].graph_key
            ):
                group, rows = zip(*pairs, strict=True)
                partitions |= execute_rows(rows, self._get_dataset(group[0]))
        return [[partitions[run] for run in row] for row in runs]


def create_search(
    options: SearchOptions,
    parameters: Mapping[str, Any],
    user_clusterings: Sequence[Clustering],
    clustered_mask: np.ndarray | None = None,
) -> Search:
    """Return a search on the stored coordinates, or raise if a subsample is too small."""
    mask = np.ones(options.adata.n_obs, bool) if clustered_mask is None else clustered_mask
    dataset = make_dataset(options.adata, Recipe(**parameters), mask, options.n_jobs)
    check_cell_count(dataset.recipe, round(options.fraction * mask.sum()), rebuild=True)
    return Search(options, parameters, dataset, user_clusterings)
