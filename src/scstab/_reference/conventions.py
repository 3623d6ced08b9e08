"""The column names and default parameters of the tools that write clusterings."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._core.recipe import Parameter, Parameters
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
PHENOGRAPH = Convention(leiden=_UNTIL_CONVERGED, louvain=_ONE_PASS, column_pattern="^pheno_")


def identify_convention(inputs: ClusteringInputs, column: str) -> Convention:
    """Return the convention of the tool that wrote ``column``, which has no record in ``uns``."""
    for convention in (SEURAT, PEGASUS, PHENOGRAPH):
        if re.search(str(convention.column_pattern), column, re.IGNORECASE):
            return convention
    has_only_distances = "distances" in inputs.graphs and "connectivities" not in inputs.graphs
    return SNAPATAC2 if has_only_distances else SCANPY
