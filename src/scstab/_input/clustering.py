"""Read an AnnData once for the recovery of recipes."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._core.arrays import TABLE_TYPES, load_dense, load_into_memory
from .._core.labels import Labels, encode_labels, is_continuous
from .._io.references import load_equivalent_references
from .._io.schema import REFERENCES_KEY
from .._io.slots import get_recorded_params, read_adjacency, read_column, read_setting
from .._reference.graphs import list_stored_graphs
from .._reference.inputs import ClusteringInputs, NeighborsRecord
from . import representations
from .columns import list_user_columns
from .dataset import make_dataset
from .representations import MAX_DIRECT_VARIABLES, get_representation, read_coordinates


def read_clustering_inputs(adata: AnnData, n_jobs: int | None = None) -> ClusteringInputs:
    saved = adata.uns.get(REFERENCES_KEY, {})
    names = representations.list_representations(adata)
    widths = {name: get_representation(adata, name).shape[1] for name in names}
    names = representations.list_clustering_representations(adata)
    clusterable = [name for name in names if not _is_wide_sparse(adata, name)]
    if widths.get("X", np.inf) <= MAX_DIRECT_VARIABLES and "X" not in clusterable:
        clusterable.append("X")
    return ClusteringInputs(
        n_cells=adata.n_obs,
        columns=list_user_columns(adata),
        clustering_records=_read_clustering_records(adata),
        neighbors_records=_read_neighbors_records(adata),
        graphs=list(adata.obsp),
        widths=widths,
        clusterable_representations=clusterable,
        saved_references={name: "steps" in saved[name] for name in saved},
        stated_references=[name for name in saved if read_setting(saved[name], "explicit")],
        read_setting=partial(read_setting, adata.uns),
        read_labels=cache(partial(_read_optional_labels, adata)),
        read_texts=lambda name, cells: list(map(str, read_column(adata, name).iloc[cells])),
        read_rows=partial(_read_rows, adata),
        read_coordinates=partial(read_coordinates, adata),
        read_adjacency=partial(read_adjacency, adata),
        load_equivalent_references=partial(load_equivalent_references, adata),
        make_dataset=partial(make_dataset, adata, n_jobs=n_jobs),
        identify_graphs=list_stored_graphs,
        n_jobs=n_jobs,
    )


def list_saved_representations(adata: AnnData) -> set[str]:
    """Return the representations of the saved recipes."""
    saved = load_into_memory(adata.uns.get(REFERENCES_KEY, {})).values()
    return {entry["recipe"]["use_rep"] for entry in saved if "use_rep" in entry["recipe"]}


def _is_wide_sparse(adata: AnnData, name: str) -> bool:
    """Return whether ``name`` is a sparse feature matrix, which a search would have to densify."""
    stored = get_representation(adata, name)
    if stored.shape[1] <= MAX_DIRECT_VARIABLES or isinstance(stored, TABLE_TYPES):
        return False
    return sparse.issparse(load_into_memory(stored[:1]))


def _read_clustering_records(adata: AnnData) -> dict[str, dict[str, Any]]:
    records = {}
    for key, entry in adata.uns.items():
        params = get_recorded_params(adata, key)
        # Older anndata releases omitted resolution=None when they wrote a file.
        if "resolution" in params or ("random_state" in params and key in ("leiden", "louvain")):
            records[key] = _read_params(adata, key)
            records[key]["modularity"] = read_setting(entry, "modularity")
    return records


def _read_params(adata: AnnData, key: str) -> dict[str, Any]:
    params = get_recorded_params(adata, key)
    return {name: read_setting(params, name) for name in params}


def _read_neighbors_records(adata: AnnData) -> dict[str, NeighborsRecord]:
    entries: dict[str, Mapping[str, Any]] = {"neighbors": {}}
    entries |= {
        key: entry
        for key, entry in adata.uns.items()
        if isinstance(entry, Mapping) and (key == "neighbors" or "connectivities_key" in entry)
    }
    return {
        key: NeighborsRecord(
            read_setting(entry, "connectivities_key") or "connectivities",
            read_setting(entry, "distances_key") or "distances",
            _read_params(adata, key),
        )
        for key, entry in entries.items()
    }


def _read_optional_labels(adata: AnnData, name: str) -> Labels | None:
    values = read_column(adata, name)
    is_nested = values.dtype == object and not all(map(pd.api.types.is_hashable, values))
    if is_nested or is_continuous(values) or values.isna().all():
        return None
    return encode_labels(values)


def _read_rows(adata: AnnData, use_rep: str, cells: np.ndarray) -> np.ndarray:
    stored = get_representation(adata, use_rep)
    stored = load_dense(stored) if isinstance(stored, TABLE_TYPES) else stored
    return load_dense(stored[cells, :]).astype(np.float64)
