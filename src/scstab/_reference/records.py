"""Find the clustering columns, and read what their tools recorded or use by default."""

import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from .._core.errors import NextCallError, ToolCall
from .._core.labels import Labels
from .._core.messages import quote_names
from .._core.recipe import Parameter, Parameters, build_recipe
from .._core.states import Source
from .inputs import ClusteringInputs

CLUSTERING_NAME = re.compile(r"leiden|louvain|seurat_clusters|_res[.=]\d|_niche$", re.IGNORECASE)
"""The column names of scanpy, Seurat (``RNA_snn_res.0.8``) and squidpy (``utag_niche_res=0.5``)."""
UNASSIGNED_LABELS = ("-1", "singleton")
"""SnapATAC2, PhenoGraph and Seurat pool the cells of all tiny clusters under one such label."""
RAPIDS_MAX_LEVELS = 100
"""rapids-singlecell records this limit on the levels of its single pass as ``n_iterations``."""


class Convention(NamedTuple):
    """The defaults of one tool. Edges are weighted unless an algorithm's defaults say otherwise."""

    leiden: Mapping[str, Any]
    louvain: Mapping[str, Any]
    algorithm: str = "leiden"
    resolution: float = 1.0
    column_pattern: str | None = None
    """A regular expression that identifies the tool from the name of a column."""
    resolution_key: str | None = None
    """The template of the ``uns`` key under which the tool stores its resolution."""
    always_weighted: tuple[str, ...] = ()
    """The algorithms that the tool cannot run without weights."""

    def get_algorithm_defaults(self, algorithm: str) -> Parameters:
        values = {"use_weights": True, **(self.leiden if algorithm == "leiden" else self.louvain)}
        return {name: Parameter(value, Source.ASSUMED) for name, value in values.items()}

    def get_defaults(self, algorithm: str) -> Parameters:
        values = {"algorithm": algorithm, "resolution": self.resolution, "random_state": 0}
        shared = {name: Parameter(value, Source.ASSUMED) for name, value in values.items()}
        return shared | self.get_algorithm_defaults(algorithm)


_ONE_PASS, _UNTIL_CONVERGED = {"n_iterations": 1}, {"n_iterations": -1}
_SEURAT_SHARED = {"n_iterations": 10, "group_singletons": True, "self_loops": False}

SCANPY = Convention(leiden={"n_iterations": 2}, louvain=_ONE_PASS | {"use_weights": False})
RAPIDS = Convention(leiden=_ONE_PASS, louvain=_ONE_PASS)
SNAPATAC2 = Convention(leiden=_UNTIL_CONVERGED | {"use_weights": False}, louvain=SCANPY.louvain)
SEURAT = Convention(
    leiden=_SEURAT_SHARED | {"n_starts": 1},
    louvain=_SEURAT_SHARED | {"n_starts": 10},
    algorithm="louvain",
    resolution=0.8,
    column_pattern="nn_res|seurat",
    always_weighted=("louvain",),
)
PEGASUS = Convention(
    leiden=_UNTIL_CONVERGED,
    louvain=_ONE_PASS,
    resolution=1.3,
    column_pattern="(leiden|louvain)_labels$",
    resolution_key="{algorithm}_resolution",
)
PHENOGRAPH = Convention(
    leiden=_UNTIL_CONVERGED,
    louvain=_ONE_PASS | {"n_starts": 21},  # It stops after 20 starts without an improvement.
    column_pattern="^pheno_",
    always_weighted=("louvain",),
)


def identify_convention(inputs: ClusteringInputs, column: str) -> Convention:
    """Return the convention of the tool that wrote ``column``, which has no record in ``uns``."""
    for convention in (SEURAT, PEGASUS, PHENOGRAPH):
        if re.search(str(convention.column_pattern), column, re.IGNORECASE):
            return convention
    has_only_distances = "distances" in inputs.graphs and "connectivities" not in inputs.graphs
    return SNAPATAC2 if has_only_distances else SCANPY


_RESOLUTION_IN_NAME = re.compile(r"(?:res|resolution|leiden|louvain|_r)[._=-]?(\d+(?:[._]\d+)?)$")


class Record(NamedTuple):
    """One possible set of clusterer parameters for a column."""

    convention: Convention
    parameters: Parameters
    is_stored: bool = False
    """Whether it was read from the column's entry in ``uns``."""
    modularity: float | None = None
    """As scanpy stores it since 1.12. Any change to the labels or the graph changes it."""

    @property
    def is_from_scanpy(self) -> bool:
        return self.is_stored and self.convention is SCANPY


def list_clustering_columns(inputs: ClusteringInputs) -> list[str]:
    return [
        column
        for column in inputs.columns
        if is_clustering_column(inputs, column)
        and "_stability" not in column  # The scores of a result whose uns entry was removed.
        and inputs.read_labels(column)
    ]


def is_clustering_column(inputs: ClusteringInputs, column: str) -> bool:
    is_known = column in inputs.clustering_records or column in inputs.stated_references
    return is_known or bool(CLUSTERING_NAME.search(column))


def list_default_columns(inputs: ClusteringInputs) -> list[str]:
    """Return the columns of the only clustering: stated ones first, then recorded ones."""
    columns = list_clustering_columns(inputs) or [
        column
        for column in inputs.columns
        if "clus" in column.lower() and inputs.read_labels(column)
    ]
    if not columns:
        raise ValueError(
            "Found no clustering in .obs. Run sc.tl.leiden first, or scstab.tl.resolution_sweep to "
            "choose a resolution, or name a column as the reference. Columns of labels: "
            f"{quote_names(inputs.read_label_columns())}."
        )
    labels = inputs.read_labels(columns[0])
    if labels is None or not all(_has_partition(inputs, column, labels) for column in columns):
        raise make_several_clusterings_error(columns)
    return sorted(
        columns,
        key=lambda name: (
            name not in inputs.stated_references,
            name not in inputs.clustering_records,
        ),
    )


def make_several_clusterings_error(columns: list[str]) -> NextCallError:
    return NextCallError(
        f"There are several clusterings: {quote_names(columns)}. Name one as the reference, as in:",
        ToolCall("stability", columns[0]),
    )


def list_identical_columns(inputs: ClusteringInputs, name: str, labels: Labels) -> list[str]:
    """Return the clustering columns other than ``name`` that have the partition ``labels``."""
    columns = [column for column in list_clustering_columns(inputs) if column != name]
    return [column for column in columns if _has_partition(inputs, column, labels)]


def _has_partition(inputs: ClusteringInputs, column: str, labels: Labels) -> bool:
    other = inputs.read_labels(column)
    return other is not None and np.array_equal(other.codes, labels.codes)


def read_records(inputs: ClusteringInputs, column: str) -> list[Record]:
    """Return the records that give a resolution for ``column``, in ``uns`` or in its name."""
    if column in inputs.clustering_records:
        return _parse_stored_record(inputs, column)
    guesses = guess_records(inputs, column)
    algorithm = guesses[0].parameters["algorithm"].value
    key = (guesses[0].convention.resolution_key or "").format(algorithm=algorithm)
    match = _RESOLUTION_IN_NAME.search(column)
    if key in inputs.resolutions:
        resolution = Parameter(float(inputs.resolutions[key]), Source.RECORDED)
    elif guesses[0].convention is PHENOGRAPH and algorithm == "louvain":
        resolution = Parameter(1.0, Source.INFERRED)  # Its executable has no such parameter.
    elif match and (value := float(match[1].replace("_", "."))) > 0:
        resolution = Parameter(value, Source.INFERRED)
    else:
        return []
    return _drop_duplicates(
        [_update_record(guess, {"resolution": resolution}) for guess in guesses]
    )


def read_settings(inputs: ClusteringInputs, column: str) -> set[tuple[str, float]]:
    """Return the algorithm and the resolution of each record of ``column``."""
    recipes = (build_recipe(record.parameters) for record in read_records(inputs, column))
    return {(recipe.algorithm, recipe.resolution) for recipe in recipes}


def list_orphaned_records(inputs: ClusteringInputs) -> list[Record]:
    """Return the records whose column was renamed or deleted."""
    return [
        record._replace(is_stored=False)
        for key in inputs.clustering_records
        if key not in inputs.columns
        for record in _parse_stored_record(inputs, key)
    ]


def guess_records(inputs: ClusteringInputs, column: str) -> list[Record]:
    """Return the records of other columns, then the defaults of the tool that wrote ``column``.

    Before 1.10 scanpy recorded every run as "leiden".
    """
    convention = identify_convention(inputs, column)
    named = [algorithm for algorithm in ("louvain", "leiden") if algorithm in column.lower()]
    algorithm = named[0] if named else convention.algorithm
    default = Record(convention, convention.get_defaults(algorithm))
    if convention is not SCANPY:
        return [default]
    guesses = [
        Record(record.convention, mark_assumed(record.parameters))
        for key in inputs.clustering_records
        for record in _parse_stored_record(inputs, key)
        if record.parameters["algorithm"].value == algorithm
    ]
    guesses.append(default)
    if algorithm == "leiden":
        guesses.append(_update_record(default, {"n_iterations": Parameter(-1, Source.ASSUMED)}))
    return _drop_duplicates(guesses)


def _update_record(record: Record, parameters: Parameters) -> Record:
    return Record(record.convention, record.parameters | parameters)


def _drop_duplicates(records: list[Record]) -> list[Record]:
    recipes = [build_recipe(record.parameters) for record in records]
    return [records[recipes.index(recipe)] for recipe in dict.fromkeys(recipes)]


def _parse_stored_record(inputs: ClusteringInputs, key: str) -> list[Record]:
    """Return ``uns[key]`` as read under each tool that may have written it, likeliest first."""
    params = inputs.clustering_records[key]
    is_leiden = "threshold" not in params and ("n_iterations" in params or "leiden" in key.lower())
    algorithm = "leiden" if is_leiden else "louvain"
    conventions = [SCANPY]
    if "threshold" in params:
        conventions = [RAPIDS]
    elif params.get("n_iterations") == RAPIDS_MAX_LEVELS:
        # Both tools write these keys. The modularity or a replay may overrule this order.
        methods = [record.params.get("method") for record in inputs.neighbors_records.values()]
        conventions = [RAPIDS, SCANPY] if "rapids" in methods else [SCANPY, RAPIDS]
    # None is the library's default of 1. Older rapids-singlecell stores a list.
    values = np.ravel(params.get("resolution", []))
    resolutions = [float(value) for value in values if isinstance(value, Real)] or [1.0]
    modularity = params["modularity"] if isinstance(params["modularity"], float) else None
    records = []
    for convention in conventions:
        parameters = convention.get_defaults(algorithm)
        parameters["algorithm"] = Parameter(algorithm, Source.INFERRED)
        for name in ("n_iterations", "random_state"):
            if isinstance(params.get(name), Integral):
                parameters[name] = Parameter(int(params[name]), Source.RECORDED)
        if convention is RAPIDS:
            parameters["n_iterations"] = Parameter(1, Source.INFERRED)
        for value in resolutions:
            resolution = {"resolution": Parameter(value, Source.RECORDED)}
            records.append(Record(convention, parameters | resolution, True, modularity))
    return records


def mark_assumed(parameters: Parameters) -> Parameters:
    """Return ``parameters`` with every source but ``stated`` changed to ``assumed``."""
    return {
        name: Parameter(value, source if source == Source.STATED else Source.ASSUMED)
        for name, (value, source) in parameters.items()
    }
