"""What recipe recovery reads from an AnnData: plain values, and readers for the large arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._core.labels import Labels
from .._core.recipe import Parameters, Recipe
from .._execute.dataset import Dataset
from .._runs.reference import Reference

Params = Mapping[str, Any]


class NeighborsRecord(NamedTuple):
    connectivities_key: str
    distances_key: str
    params: Params


class StoredGraph(NamedTuple):
    neighbors_key: str | None
    parameters: Parameters
    fixed_reason: str = ""
    """The reason why it cannot be rebuilt, or an empty string."""
    lost_share: float = 0.0
    """The share of the neighbours that subsetting has removed."""


@dataclass(frozen=True)
class ClusteringInputs:
    n_cells: int
    columns: list[str]
    """The ``.obs`` columns, except scstab's scores and partitions."""
    clustering_records: Mapping[str, Params]
    """The parameters and ``modularity`` of each recorded clustering, by ``uns`` key."""
    neighbors_records: Mapping[str, NeighborsRecord]
    """By ``uns`` key. ``"neighbors"`` is always present, and is first."""
    resolutions: Mapping[str, float]
    """The top-level resolutions in ``uns``, such as Pegasus's ``leiden_resolution``."""
    graphs: list[str]
    """The ``.obsp`` keys."""
    widths: Mapping[str, int]
    """The column count of each representation that ``use_rep`` may name."""
    clusterable_representations: list[str]
    """The representations that are neither display embeddings nor wide sparse matrices."""
    saved_references: list[str]
    """The columns that have a saved recipe."""
    references_with_steps: list[str]
    """Those of them that name the clusters of other columns, or of the standard pipeline."""
    stated_references: list[str]
    """The columns that ``set_reference`` was called on."""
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
    has_ordered_columns: Callable[[str, np.ndarray], bool]
    make_dataset: Callable[[Recipe, np.ndarray], Dataset]
    identify_graphs: Callable[[ClusteringInputs], list[StoredGraph]]
    n_jobs: int | None

    @cached_property
    def stored_graphs(self) -> list[StoredGraph]:
        """The graphs that may have been clustered, identified once."""
        return self.identify_graphs(self)

    def read_label_columns(self) -> dict[str, Labels]:
        return {name: labels for name in self.columns if (labels := self.read_labels(name))}
