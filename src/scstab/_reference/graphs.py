"""Identify how each stored graph was built, from its record and a sample of its edges."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from .._core.recipe import Parameter
from .._core.states import GraphMethod, Source
from ..stages._graphs import DEFAULT_TRIM_FACTOR, SCANPY_GRAPH_METHODS
from .graph_overlap import identify_overlap_graph, infer_neighbor_count
from .graph_sample import SearchSample, compute_paired_distances, sample_edges
from .inputs import ClusteringInputs, NeighborsRecord, Params, StoredGraph

_SAMPLED_EDGES = 60
_METRICS = ("euclidean", "cosine", "correlation", "manhattan")
_ROUNDING_ERROR, _MAX_LENGTH_ERROR = 2e-6, 1e-3
_MIN_RECALL = 0.9
"""Of a kNN graph, among the cells within two edges, where an approximate search misses few."""
_MIN_EXACT_BATCH_RECALL = 0.97
"""Of a bbknn graph that counts as exact. The package's default search may miss half."""
_FOREIGN_REASON = "it has no record, and no stored coordinates reproduce it as an SNN graph"


class _UnidentifiedError(Exception):
    pass


def list_stored_graphs(inputs: ClusteringInputs) -> list[StoredGraph]:
    """Return every graph that may have been clustered: recorded ones, then rebuildable ones."""
    graphs, recorded_keys = [], set()
    for key, record in inputs.neighbors_records.items():
        if record.connectivities_key in inputs.graphs:
            recorded_keys |= {record.connectivities_key, record.distances_key}
            graphs.append(_identify_graph(inputs, record.connectivities_key, key))
    # Distances without connectivities are a graph: SnapATAC2's, or Seurat's from SeuratDisk.
    recorded_keys |= {
        name.replace("connectivities", "distances")
        for name in inputs.graphs
        if "connectivities" in name
    }
    others = [_identify_graph(inputs, name) for name in inputs.graphs if name not in recorded_keys]
    return graphs + sorted(others, key=lambda graph: bool(graph.fixed_reason))


def make_foreign_graph(obsp: str) -> StoredGraph:
    return StoredGraph(None, {"obsp": Parameter(obsp, Source.INFERRED)}, _FOREIGN_REASON)


def _identify_graph(
    inputs: ClusteringInputs, obsp: str, neighbors_key: str | None = None
) -> StoredGraph:
    adjacency, values = inputs.read_adjacency(obsp), dict[str, Any](obsp=obsp)
    record = None if neighbors_key is None else inputs.neighbors_records[neighbors_key]
    # Seurat writes no clustering record, and unlike scanpy it ignores the diagonal.
    counts_loops = bool(
        inputs.clustering_records or (record and record.params.get("method") == "gauss")
    )
    if counts_loops and adjacency.diagonal().any():
        values["self_loops"] = True
    reason, lost_share = "", 0.0
    try:
        if record is None:
            raise _UnidentifiedError(_FOREIGN_REASON)
        search, lost_share = _identify_recorded_graph(inputs, record, adjacency)
    except _UnidentifiedError as error:
        if overlap_graph := identify_overlap_graph(inputs, obsp, adjacency):
            search, lost_share = overlap_graph
        else:
            search, reason = {}, str(error)
    recorded = {} if record is None else _get_recorded_values(record.params)
    parameters = {
        name: Parameter(value, Source.RECORDED if recorded.get(name) == value else Source.INFERRED)
        for name, value in (values | search).items()
    }
    return StoredGraph(neighbors_key, parameters, reason, lost_share)


def _get_recorded_values(params: Params) -> dict[str, Any]:
    """Return the scalars of scanpy's or bbknn's record, under the recipe's names."""
    nested = params["bbknn"] if isinstance(params.get("bbknn"), Mapping) else {}
    values = {
        name: np.asarray(value).item()
        for name, value in {**params, **nested}.items()
        if not isinstance(value, Mapping) and np.size(value) == 1
    }
    values["graph_batch"] = values.get("batch_key", values.get("batch"))
    values["neighbors_random_state"] = values.get("random_state")
    if params.keys() & {"bbknn", "neighbors_within_batch", "trim"}:
        values["method"] = GraphMethod.BBKNN
    return values


def _identify_recorded_graph(
    inputs: ClusteringInputs, record: NeighborsRecord, graph: sparse.csr_matrix
) -> tuple[dict[str, Any], float]:
    """Return the recipe parameters of ``graph``, and the share of neighbours that it has lost."""
    if "n_multineighbors" in record.params:
        raise _UnidentifiedError("it is a WNN graph")
    recorded = _get_recorded_values(record.params)
    method = recorded.get("method")
    if method not in (None, "rapids", GraphMethod.BBKNN, *SCANPY_GRAPH_METHODS):
        raise _UnidentifiedError(f"its method is {method!r}")
    if record.distances_key not in inputs.graphs:
        raise _UnidentifiedError("the distances to check it against are not stored")
    distances = inputs.read_adjacency(record.distances_key)
    if distances.nnz > 0.9 * inputs.n_cells**2 and method == GraphMethod.GAUSS:
        raise _UnidentifiedError("it was made with knn=False")
    use_rep, n_pcs, metric = _identify_coordinates(inputs, distances, recorded)
    sample = SearchSample(graph, distances, inputs.read_coordinates(use_rep, n_pcs), metric)
    k = recorded.get("n_neighbors") or sample.n_neighbors
    values = {"use_rep": use_rep, "n_pcs": n_pcs, "metric": metric, "n_neighbors": k}
    lost_share = sample.compute_lost_share(k)

    recall = 0.0 if method == GraphMethod.BBKNN else sample.compute_recall()
    balance = _find_batch_column(inputs, sample, k, recorded) if recall < 1 else None
    if balance:
        values |= _identify_bbknn(inputs, sample, k, *balance, recorded.get("trim"))
        # bbknn does not record set_op_mix_ratio or local_connectivity, which change the weights.
        has_weights = (
            sample.has_umap_profile() if lost_share else sample.matches_weights(GraphMethod.UMAP, k)
        )
    elif method == GraphMethod.BBKNN:
        raise _UnidentifiedError("it was made by bbknn, but is balanced over no column of .obs")
    elif recall < _MIN_RECALL:
        raise _UnidentifiedError("its edges do not lead to the nearest cells")
    else:
        if method not in SCANPY_GRAPH_METHODS:
            method = _infer_weighting(sample, graph, k)
        values["method"] = str(method)
        has_weights = method != GraphMethod.UMAP or sample.has_umap_profile()
    if not (sample.has_searched_edges() and has_weights):
        raise _UnidentifiedError("its weights are not those of the stored neighbour search")
    if isinstance(seed := recorded["neighbors_random_state"], int):
        values["neighbors_random_state"] = seed
    return values, lost_share


def _infer_weighting(sample: SearchSample, graph: sparse.csr_matrix, k: int) -> GraphMethod:
    """Return the weighting of a graph whose record does not name it, as rapids' does not."""
    if infer_neighbor_count(graph, halved=True) == k - 1:
        return GraphMethod.JACCARD
    return GraphMethod.GAUSS if sample.matches_weights(GraphMethod.GAUSS, k) else GraphMethod.UMAP


def _identify_coordinates(
    inputs: ClusteringInputs, distances: sparse.csr_matrix, recorded: Params
) -> tuple[str, int, str]:
    """Return the ``use_rep``, ``n_pcs`` and ``metric`` that reproduce the stored edge lengths."""
    # Take the longest of many, since the lengths between duplicate cells are rounding errors.
    edges = sample_edges(distances, 20 * _SAMPLED_EDGES)
    edges = edges[np.argsort(distances.data[edges])[-_SAMPLED_EDGES:]]
    edges = edges[distances.data[edges] > 0]
    sources = np.searchsorted(distances.indptr, edges, side="right") - 1
    cells, endpoints = np.unique([sources, distances.indices[edges]], return_inverse=True)
    # .X comes last, since it may be on disk.
    representations = sorted(
        inputs.widths,
        key=lambda name: (name != recorded.get("use_rep"), name not in ("pca", "X_pca")),
    )
    # scanpy records "euclidean" even for a transformer= with another metric.
    metric = recorded.get("metric")
    metrics = [metric] if isinstance(metric, str) and metric != "euclidean" else _METRICS
    for use_rep in representations if len(edges) else ():
        pairs = inputs.read_rows(use_rep, cells)[endpoints.reshape(2, -1)]
        is_finite = np.isfinite(pairs).all(axis=(0, 2))
        pairs, lengths = pairs[:, is_finite], distances.data[edges][is_finite]
        width = pairs.shape[2]
        widths = [min(recorded.get("n_pcs") or width, width), *range(width, 0, -1)]
        for metric in metrics:
            if n_pcs := _find_width(pairs, lengths, metric, [width] if use_rep == "X" else widths):
                return use_rep, n_pcs, metric
    if layer := recorded.get("layer"):
        raise _UnidentifiedError(
            f"it was built on layers[{layer!r}]; copy that to .obsm to rebuild it"
        )
    raise _UnidentifiedError(
        "its edge lengths match no stored representation, which may have been overwritten"
    )


def _find_width(pairs: np.ndarray, lengths: np.ndarray, metric: str, widths: list[int]) -> int:
    """Return the number of leading columns in which ``pairs`` have ``lengths``, or 0."""
    errors = {}
    for width in widths:
        try:
            actual = compute_paired_distances(pairs[0, :, :width], pairs[1, :, :width], metric)
        except ValueError, TypeError:  # a metric that only pynndescent knows, or with options
            return 0
        errors[width] = np.nan_to_num(np.abs(actual - lengths).sum() / lengths.sum(), nan=1)
        if errors[width] < _ROUNDING_ERROR:
            break
    best = min(errors, key=errors.__getitem__, default=0)
    return best if best and errors[best] < _MAX_LENGTH_ERROR else 0


def _find_batch_column(
    inputs: ClusteringInputs, sample: SearchSample, k: int, recorded: Params
) -> tuple[str, int] | None:
    """Return the column whose batches share each row equally, and the neighbours per batch.

    A column that groups the batches evenly is balanced too, so the finest one is returned.
    """
    rows = [np.r_[cell, neighbors] for cell, neighbors in sample.neighbors.items()]
    cells, row_indices = np.concatenate(rows), np.repeat(range(len(rows)), list(map(len, rows)))
    balanced = {}
    for column in sorted(inputs.columns, key=lambda name: name != recorded["graph_batch"]):
        names, batches = np.unique(inputs.read_texts(column, cells), return_inverse=True)
        is_recorded = column == recorded["graph_batch"]
        if not (is_recorded or 1 < len(names) <= k):
            continue
        counts = np.bincount(row_indices * len(names) + batches, minlength=len(rows) * len(names))
        # Not the maximum: a row has one more if an approximate search missed the cell itself.
        per_batch = int(np.quantile(counts.reshape(len(rows), -1).max(axis=1), 0.8))
        if k % per_batch == 0 and per_batch * len(names) <= k:
            if is_recorded:
                return column, recorded.get("neighbors_within_batch", per_batch)
            balanced[column] = per_batch
    return min(balanced.items(), key=lambda item: item[1], default=None)


def _identify_bbknn(
    inputs: ClusteringInputs,
    sample: SearchSample,
    k: int,
    column: str,
    per_batch: int,
    trim: int | None,
) -> dict[str, Any]:
    labels = inputs.read_labels(column)
    if labels is None:
        raise _UnidentifiedError(f"it was made by bbknn, but {column!r} is not a column of labels")
    values = {"method": GraphMethod.BBKNN.value, "graph_batch": column, "n_batches": k // per_batch}
    if trim not in (None, DEFAULT_TRIM_FACTOR * k):
        values["trim"] = trim
    if sample.compute_batch_recall(labels.codes, per_batch) < _MIN_EXACT_BATCH_RECALL:
        values["approximate_graph"] = True
    return values
