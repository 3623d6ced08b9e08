"""What recipe recovery reads from an AnnData: plain values, and readers for the large arrays."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._core.labels import Labels
from .._core.recipe import Parameters, Recipe
from .._execute.dataset import Dataset
from .._runs.reference import Reference

type Params = Mapping[str, Any]

_CLUSTERING_NAME = re.compile(r"leiden|louvain|seurat_clusters|_res[.=]\d|_niche$", re.IGNORECASE)
"""The column names of scanpy, Seurat (``RNA_snn_res.0.8``) and squidpy (``utag_niche_res=0.5``)."""


class NeighborsRecord(NamedTuple):
    connectivities_key: str
    distances_key: str
    params: Params


class StoredGraph(NamedTuple):
    parameters: Parameters
    neighbors_key: str | None = None
    fixed_reason: str = ""
    """The reason why it cannot be rebuilt, or an empty string."""
    lost_share: float = 0.0
    """The share of the neighbours that subsetting has removed."""

    @property
    def build_parameters(self) -> Parameters:
        """The parameters with which the same graph is built anew."""
        return {name: value for name, value in self.parameters.items() if name != "obsp"}


@dataclass(frozen=True)
class ClusteringInputs:
    n_cells: int
    columns: list[str]
    """The ``.obs`` columns, except scstab's scores and partitions."""
    clustering_records: Mapping[str, Params]
    """The parameters and ``modularity`` of each recorded clustering, by ``uns`` key."""
    neighbors_records: Mapping[str, NeighborsRecord]
    """By ``uns`` key. ``"neighbors"`` is always present, and is first."""
    graphs: list[str]
    """The ``.obsp`` keys."""
    widths: Mapping[str, int]
    """The column count of each representation that ``use_rep`` may name."""
    clusterable_representations: list[str]
    """The representations that are neither display embeddings nor wide sparse matrices."""
    saved_references: Mapping[str, bool]
    """For each column with a saved recipe, whether that has steps."""
    stated_references: list[str]
    """The columns that ``set_reference`` was called on."""
    read_setting: Callable[[str], Any]
    """Return a top-level value of ``uns``, or ``None``."""
    read_labels: Callable[[str], Labels | None]
    """Return the labels of a column, or ``None`` if it is not discrete."""
    read_texts: Callable[[str, np.ndarray], list[str]]
    """Return a column's values as strings, for the given cell indices."""
    read_rows: Callable[[str, np.ndarray], np.ndarray]
    """Return unvalidated rows of a representation, for the given ascending cell indices."""
    read_coordinates: Callable[[str, int | None], np.ndarray]
    """Return the validated leading columns of a representation."""
    read_adjacency: Callable[[str], sparse.csr_matrix]
    load_equivalent_references: Callable[[str, Labels], list[Reference]]
    """Return the references that are saved for the same partition under other names."""
    make_dataset: Callable[[Recipe, np.ndarray], Dataset]
    identify_graphs: Callable[[ClusteringInputs], list[StoredGraph]]
    n_jobs: int | None

    @cached_property
    def stored_graphs(self) -> list[StoredGraph]:
        """The graphs that may have been clustered, identified once."""
        return self.identify_graphs(self)

    @cached_property
    def clusterings(self) -> dict[str, Labels]:
        """The labels of each column that is recorded, stated or named as a clustering."""
        # With "_stability", it has the scores of a result whose uns entry was removed.
        names = filter(self.is_clustering, self.columns)
        return self.read_label_columns(name for name in names if "_stability" not in name)

    def is_clustering(self, column: str) -> bool:
        is_known = column in self.clustering_records or column in self.stated_references
        return is_known or bool(_CLUSTERING_NAME.search(column))

    def read_label_columns(self, names: Iterable[str]) -> dict[str, Labels]:
        return {name: labels for name in names if (labels := self.read_labels(name))}
