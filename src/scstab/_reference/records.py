"""Read what the tool that wrote a clustering recorded, or what it uses by default."""

import re
from collections.abc import Mapping
from itertools import product
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from .._core.recipe import Parameters, Recipe, build_recipe, make_parameters, mark_assumed
from .._core.states import Source
from .inputs import ClusteringInputs

_RAPIDS_MAX_LEVELS = 100
"""rapids-singlecell records this limit on the levels of its single pass as ``n_iterations``."""
_RESOLUTION_IN_NAME = re.compile(r"(?:res|resolution|leiden|louvain|_r)[._=-]?(\d+(?:[._]\d+)?)$")


class Convention(NamedTuple):
    """The defaults of one tool. Edges are weighted unless an algorithm's defaults say otherwise."""

    leiden: Mapping[str, Any]
    louvain: Mapping[str, Any]
    algorithm: str = "leiden"
    resolution: float = 1.0
    always_weighted: tuple[str, ...] = ()
    """The algorithms that the tool cannot run without weights."""

    def get_algorithm_defaults(self, algorithm: str) -> Parameters:
        values = self.leiden if algorithm == "leiden" else self.louvain
        return make_parameters(Source.ASSUMED, **{"use_weights": True, **values})

    def get_defaults(self, algorithm: str) -> Parameters:
        values = {"algorithm": algorithm, "resolution": self.resolution, "random_state": 0}
        return make_parameters(Source.ASSUMED, **values) | self.get_algorithm_defaults(algorithm)


_ONE_PASS, _UNTIL_CONVERGED = {"n_iterations": 1}, {"n_iterations": -1}
_SEURAT_SHARED = {"n_iterations": 10, "group_singletons": True, "self_loops": False}

SCANPY = Convention(leiden={"n_iterations": 2}, louvain=_ONE_PASS | {"use_weights": False})
RAPIDS = Convention(leiden=_ONE_PASS, louvain=_ONE_PASS)
SNAPATAC2 = Convention(leiden=_UNTIL_CONVERGED | {"use_weights": False}, louvain=SCANPY.louvain)
PEGASUS = Convention(leiden=_UNTIL_CONVERGED, louvain=_ONE_PASS, resolution=1.3)
SEURAT = Convention(
    leiden=_SEURAT_SHARED | {"n_starts": 1},
    louvain=_SEURAT_SHARED | {"n_starts": 10},
    algorithm="louvain",
    resolution=0.8,
    always_weighted=("louvain",),
)
PHENOGRAPH = Convention(
    leiden=_UNTIL_CONVERGED,
    louvain=_ONE_PASS | {"n_starts": 21},  # It stops after 20 starts without an improvement.
    always_weighted=("louvain",),
)
_CONVENTIONS_BY_COLUMN = {
    "nn_res|seurat": SEURAT,
    "(leiden|louvain)_labels$": PEGASUS,
    "^pheno_": PHENOGRAPH,
}


class Record(NamedTuple):
    """One possible set of clusterer parameters for a column."""

    convention: Convention
    parameters: Parameters
    is_from_scanpy: bool = False
    """Whether it is the column's own entry in ``uns``, as scanpy writes it."""
    modularity: float | None = None
    """As scanpy stores it since 1.12. Any change to the labels or the graph changes it."""

    @property
    def recipe(self) -> Recipe:
        return build_recipe(self.parameters)


def read_records(inputs: ClusteringInputs, column: str) -> list[Record]:
    """Return the records that give a resolution for ``column``, in ``uns`` or in its name."""
    if column in inputs.clustering_records:
        return _parse_stored_record(inputs, column)
    convention, algorithm = _identify_tool(inputs, column)
    stored = inputs.read_setting(f"{algorithm}_resolution") if convention is PEGASUS else None
    match = _RESOLUTION_IN_NAME.search(column)
    if isinstance(stored, int | float):
        resolution, source = float(stored), Source.RECORDED
    elif convention is PHENOGRAPH and algorithm == "louvain":
        resolution, source = 1.0, Source.INFERRED  # Its executable has no such parameter.
    elif match and (resolution := float(match[1].replace("_", "."))) > 0:
        source = Source.INFERRED
    else:
        return []
    return guess_records(inputs, column, make_parameters(source, resolution=resolution))


def read_settings(inputs: ClusteringInputs, *columns: str) -> set[tuple[str, float]]:
    """Return the algorithm and the resolution of each record of ``columns``."""
    recipes = (record.recipe for column in columns for record in read_records(inputs, column))
    return {(recipe.algorithm, recipe.resolution) for recipe in recipes}


def list_orphaned_records(inputs: ClusteringInputs) -> list[Record]:
    """Return the records whose column was renamed or deleted."""
    return [
        record._replace(is_from_scanpy=False)
        for key in inputs.clustering_records
        if key not in inputs.columns
        for record in _parse_stored_record(inputs, key)
    ]


def guess_records(inputs: ClusteringInputs, column: str, known: Parameters) -> list[Record]:
    """Return the records of other columns, then the tool's defaults, with ``known`` in each.

    Before 1.10 scanpy recorded every run as "leiden".
    """
    convention, algorithm = _identify_tool(inputs, column)
    defaults = convention.get_defaults(algorithm) | known
    if convention is not SCANPY:
        return [Record(convention, defaults)]
    guesses = [
        Record(record.convention, mark_assumed(record.parameters) | known)
        for key in inputs.clustering_records
        for record in _parse_stored_record(inputs, key)
        if record.recipe.algorithm == algorithm
    ]
    guesses.append(Record(SCANPY, defaults))
    if algorithm == "leiden":
        guesses.append(Record(SCANPY, defaults | make_parameters(Source.ASSUMED, n_iterations=-1)))
    recipes = [guess.recipe for guess in guesses]
    return [guesses[recipes.index(recipe)] for recipe in dict.fromkeys(recipes)]


def _identify_tool(inputs: ClusteringInputs, column: str) -> tuple[Convention, str]:
    """Return the convention and the algorithm of ``column``, which has no record in ``uns``."""
    name = column.lower()
    has_only_distances = "distances" in inputs.graphs and "connectivities" not in inputs.graphs
    named = (tool for pattern, tool in _CONVENTIONS_BY_COLUMN.items() if re.search(pattern, name))
    convention = next(named, SNAPATAC2 if has_only_distances else SCANPY)
    algorithms = (algorithm for algorithm in ("louvain", "leiden") if algorithm in name)
    return convention, next(algorithms, convention.algorithm)


def _parse_stored_record(inputs: ClusteringInputs, key: str) -> list[Record]:
    """Return ``uns[key]`` as read under each tool that may have written it, likeliest first."""
    params = inputs.clustering_records[key]
    is_leiden = "threshold" not in params and ("n_iterations" in params or "leiden" in key.lower())
    algorithm = "leiden" if is_leiden else "louvain"
    conventions = [SCANPY]
    if "threshold" in params:
        conventions = [RAPIDS]
    elif params.get("n_iterations") == _RAPIDS_MAX_LEVELS:
        # Both tools write these keys. The modularity or a replay may overrule this order.
        methods = [record.params.get("method") for record in inputs.neighbors_records.values()]
        conventions = [RAPIDS, SCANPY] if "rapids" in methods else [SCANPY, RAPIDS]
    # None is the library's default of 1. Older rapids-singlecell stores a list.
    values = np.ravel(params.get("resolution", []))
    resolutions = [float(value) for value in values if isinstance(value, Real)] or [1.0]
    modularity = params["modularity"] if isinstance(params["modularity"], float) else None
    names = ("n_iterations", "random_state")
    recorded = {name: int(params[name]) for name in names if isinstance(params.get(name), Integral)}
    records = []
    for convention, resolution in product(conventions, resolutions):
        inferred = {"algorithm": algorithm, **(_ONE_PASS if convention is RAPIDS else {})}
        parameters = convention.get_defaults(algorithm)
        parameters |= make_parameters(Source.RECORDED, resolution=resolution, **recorded)
        parameters |= make_parameters(Source.INFERRED, **inferred)
        records.append(Record(convention, parameters, convention is SCANPY, modularity))
    return records
