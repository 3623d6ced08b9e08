"""Identify how each stored graph was built, from its record and a sample of its edges."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import pairwise_distances

from .._core.arrays import get_row_indices, sample_edges, sample_evenly
from .._core.recipe import Parameter, Recipe
from .._core.states import GraphMethod, Source
from .._kernels.graph_weights import compute_gauss_weights
from .._kernels.memberships import compute_memberships
from ..stages._graphs import DEFAULT_TRIM_FACTOR, SCANPY_GRAPH_METHODS, search_for_graph
from .graph_overlap import identify_overlap_graph, infer_neighbor_count
from .inputs import ClusteringInputs, NeighborsRecord, Params, StoredGraph

FOREIGN_GRAPH_REASON = "it has no record, and no stored coordinates reproduce it as an SNN graph"
_SAMPLED_CELLS, _SAMPLED_EDGES = 40, 60
_EXPANDED_NEIGHBORS, _MAX_CANDIDATES = 15, 200
_METRICS = ("euclidean", "cosine", "correlation", "manhattan")
_ROUNDING_ERROR, _MAX_LENGTH_ERROR, _MAX_WEIGHT_ERROR = 2e-6, 1e-3, 0.01
_MIN_RECALL = 0.9
"""Of a kNN graph, among the cells within two edges, where an approximate search misses few."""
_MIN_EXACT_BATCH_RECALL = 0.97
"""Of a bbknn graph that counts as exact. The package's default search may miss half."""


class _UnidentifiedError(Exception):
    pass


def list_stored_graphs(inputs: ClusteringInputs) -> list[StoredGraph]:
    """Return every graph that may have been clustered: recorded ones, then rebuildable ones."""
    # Distances without connectivities are a graph: SnapATAC2's, or Seurat's from SeuratDisk.
    paired = [name for name in inputs.graphs if "connectivities" in name]
    graphs, excluded = [], {name.replace("connectivities", "distances") for name in paired}
    for key, record in inputs.neighbors_records.items():
        if record.connectivities_key in inputs.graphs:
            excluded |= {record.connectivities_key, record.distances_key}
            graphs.append(_identify_graph(inputs, record.connectivities_key, key))
    others = [_identify_graph(inputs, name, None) for name in inputs.graphs if name not in excluded]
    return graphs + sorted(others, key=lambda graph: bool(graph.fixed_reason))


def _identify_graph(inputs: ClusteringInputs, obsp: str, neighbors_key: str | None) -> StoredGraph:
    adjacency, values = inputs.read_adjacency(obsp), dict[str, Any](obsp=obsp)
    record = None if neighbors_key is None else inputs.neighbors_records[neighbors_key]
    recorded = {} if record is None else _get_recorded_values(record.params)
    # Seurat writes no clustering record, and unlike scanpy it ignores the diagonal.
    counts_loops = inputs.clustering_records or recorded.get("method") == GraphMethod.GAUSS
    if counts_loops and adjacency.diagonal().any():
        values["self_loops"] = True
    reason = ""
    try:
        if record is None:
            raise _UnidentifiedError(FOREIGN_GRAPH_REASON)
        search, lost_share = _identify_recorded_graph(inputs, record, recorded, adjacency)
    except _UnidentifiedError as error:
        search, lost_share = identify_overlap_graph(inputs, obsp, adjacency)
        reason = "" if search else str(error)
    parameters = {
        name: Parameter(value, Source.RECORDED if recorded.get(name) == value else Source.INFERRED)
        for name, value in (values | search).items()
    }
    return StoredGraph(parameters, neighbors_key, reason, lost_share)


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
    inputs: ClusteringInputs, record: NeighborsRecord, recorded: Params, graph: sparse.csr_matrix
) -> tuple[dict[str, Any], float]:
    """Return the recipe parameters of ``graph``, and the share of neighbours that it has lost."""
    if "n_multineighbors" in record.params:
        raise _UnidentifiedError("it is a WNN graph")
    method = recorded.get("method")
    if method not in (None, "rapids", GraphMethod.BBKNN, *SCANPY_GRAPH_METHODS):
        raise _UnidentifiedError(f"its method is {method!r}")
    if record.distances_key not in inputs.graphs:
        raise _UnidentifiedError("the distances to check it against are not stored")
    distances = inputs.read_adjacency(record.distances_key)
    if distances.nnz > 0.9 * inputs.n_cells**2 and method == GraphMethod.GAUSS:
        raise _UnidentifiedError("it was made with knn=False")
    use_rep, n_pcs, metric = _identify_coordinates(inputs, distances, recorded)
    sample = _SearchSample(graph, distances, inputs.read_coordinates(use_rep, n_pcs), metric)
    k = recorded.get("n_neighbors") or sample.n_neighbors
    values = {"use_rep": use_rep, "n_pcs": n_pcs, "metric": metric, "n_neighbors": k}
    lost_share = sample.compute_lost_share(k)

    recall = 0.0 if method == GraphMethod.BBKNN else sample.compute_recall()
    if recall < 1 and (bbknn := _identify_bbknn(inputs, sample, k, recorded)):
        values |= bbknn
        # bbknn does not record set_op_mix_ratio or local_connectivity, which change the weights.
        has_weights = (
            sample.has_umap_profile() if lost_share else sample.matches_weights(GraphMethod.UMAP, k)
        )
    elif method == GraphMethod.BBKNN:
        raise _UnidentifiedError("it was made by bbknn, but is balanced over no column of .obs")
    elif recall < _MIN_RECALL:
        raise _UnidentifiedError("its edges do not lead to the nearest cells")
    else:
        values["method"] = str(method if method in SCANPY_GRAPH_METHODS else sample.infer_method(k))
        has_weights = values["method"] != GraphMethod.UMAP or sample.has_umap_profile()
    if not (sample.has_searched_edges() and has_weights):
        raise _UnidentifiedError("its weights are not those of the stored neighbour search")
    if isinstance(seed := recorded["neighbors_random_state"], int):
        values["neighbors_random_state"] = seed
    return values, lost_share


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
    reason = "its edge lengths match no stored representation, which may have been overwritten"
    if layer := recorded.get("layer"):
        reason = f"it was built on layers[{layer!r}]; copy that to .obsm to rebuild it"
    raise _UnidentifiedError(reason)


def _find_width(pairs: np.ndarray, lengths: np.ndarray, metric: str, widths: list[int]) -> int:
    """Return the number of leading columns in which ``pairs`` have ``lengths``, or 0."""
    errors = {0: _MAX_LENGTH_ERROR}
    for width in widths:
        try:
            actual = _compute_paired_distances(pairs[0, :, :width], pairs[1, :, :width], metric)
        except ValueError, TypeError:  # a metric that only pynndescent knows, or with options
            return 0
        errors[width] = np.nan_to_num(np.abs(actual - lengths).sum() / lengths.sum(), nan=1)
        if errors[width] < _ROUNDING_ERROR:
            break
    return min(errors, key=errors.__getitem__)


def _compute_paired_distances(first: np.ndarray, second: np.ndarray, metric: str) -> np.ndarray:
    """Return the distance from each row of ``first``, or its only row, to that of ``second``."""
    if metric == "euclidean":
        return np.linalg.norm(first - second, axis=1)
    if metric == "cosine":
        norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        return 1 - (first * second).sum(axis=1) / np.where(norms > 0, norms, 1)
    if metric == "angular":
        return np.sqrt(2 * _compute_paired_distances(first, second, "cosine").clip(0))
    distances = pairwise_distances(first, second, metric=metric)
    return distances[0] if len(first) == 1 else distances.diagonal()


def _identify_bbknn(
    inputs: ClusteringInputs, sample: _SearchSample, k: int, recorded: Params
) -> dict[str, Any]:
    """Return bbknn's parameters, if the batches of some column share each row equally.

    A column that groups the batches evenly is balanced too, so the finest one is taken.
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
            balanced[column] = per_batch
            if is_recorded:
                balanced[column] = recorded.get("neighbors_within_batch", per_batch)
                break
    if not balanced:
        return {}
    column, per_batch = min(balanced.items(), key=lambda item: item[1])
    if (labels := inputs.read_labels(column)) is None:
        raise _UnidentifiedError(f"it was made by bbknn, but {column!r} is not a column of labels")
    values = {"method": GraphMethod.BBKNN.value, "graph_batch": column, "n_batches": k // per_batch}
    if recorded.get("trim") not in (None, DEFAULT_TRIM_FACTOR * k):
        values["trim"] = recorded["trim"]
    if sample.compute_batch_recall(labels.codes, per_batch) < _MIN_EXACT_BATCH_RECALL:
        values["approximate_graph"] = True
    return values


class _SearchSample:
    """Some cells of a stored graph and its distances, with the coordinates that were searched."""

    def __init__(
        self,
        graph: sparse.csr_matrix,
        distances: sparse.csr_matrix,
        points: np.ndarray,
        metric: str,
    ) -> None:
        self._graph, self._distances, self._points, self._metric = graph, distances, points, metric
        self._cells = sample_evenly(np.arange(len(points)), _SAMPLED_CELLS)
        self.neighbors = {cell: self._get_neighbors(cell) for cell in self._cells}
        """The stored neighbours of each sampled cell, without the cell itself."""
        self.n_neighbors = max(map(len, self.neighbors.values())) + 1
        self._duplicate_distance = 1e-3 * distances.data[sample_edges(distances, 200)].mean()
        self._rows = graph[self._cells]
        self._is_duplicate = np.concatenate([self._find_duplicates(cell) for cell in self._cells])

    def _get_neighbors(self, cell: int) -> np.ndarray:
        row = get_row_indices(self._distances, cell)
        return row[row != cell]

    def _compute_distances(self, cell: int, others: np.ndarray) -> np.ndarray:
        rows = self._points[np.append(cell, others)].astype(np.float64)
        return _compute_paired_distances(rows[:1], rows, self._metric)[1:]

    def _find_duplicates(self, cell: int) -> np.ndarray:
        """Return a mask of the cell's edges of length 0, which ``distances`` may not store."""
        targets = get_row_indices(self._graph, cell)
        return self._compute_distances(cell, targets) <= self._duplicate_distance

    def compute_recall(self) -> float:
        """Return the share of stored neighbours that are the nearest within two edges."""
        is_nearest = []
        for cell, neighbors in self.neighbors.items():
            if k := len(neighbors):
                expanded = (cell, *neighbors[:_EXPANDED_NEIGHBORS])
                rows = [get_row_indices(self._graph, source) for source in expanded]
                candidates = pd.unique(np.concatenate([[cell], neighbors, *rows]))
                distances = self._compute_distances(cell, candidates[1 : k + _MAX_CANDIDATES])
                radius = np.partition(distances, k - 1)[k - 1]
                is_nearest += list(distances[:k] <= radius * 1.0001 + 1e-6)
        return float(np.mean(is_nearest)) if is_nearest else 1.0

    def compute_batch_recall(self, batches: np.ndarray, per_batch: int) -> float:
        """Return the share of stored neighbours among the ``per_batch`` nearest of their batch."""
        recipe = Recipe(metric=self._metric)
        searches = search_for_graph(self._points, recipe, batches, per_batch, 1, self._cells)
        radii = np.column_stack([search.distances[:, -1] for search in searches])
        batch_indices = np.unique(batches, return_inverse=True)[1]
        is_nearest = [
            self._compute_distances(cell, neighbors)
            <= cell_radii[batch_indices[neighbors]] * 1.0001 + self._duplicate_distance
            for cell_radii, (cell, neighbors) in zip(radii, self.neighbors.items(), strict=True)
        ]
        return float(np.concatenate(is_nearest).mean())

    def compute_lost_share(self, k: int) -> float:
        """Return the share of neighbours that subsetting removed from the rows.

        A full row has k - 1 entries, or more after pynndescent.
        """
        lengths = np.diff(self._distances.indptr)
        full_length = max(k - 1, int(np.median(lengths)))
        short_rows = sample_evenly(np.flatnonzero(lengths < full_length), _SAMPLED_CELLS)
        if all(self._find_duplicates(cell).any() for cell in short_rows):
            return 0.0
        return float(np.maximum(full_length - lengths, 0).mean() / full_length)

    def has_searched_edges(self) -> bool:
        """Return false if the graph was replaced or blended with another after the search."""
        if self._rows.nnz == 0:
            return False
        sources, targets = np.repeat(self._cells, np.diff(self._rows.indptr)), self._rows.indices
        lengths = self._distances[sources, targets] + self._distances[targets, sources]
        return bool(np.mean((np.asarray(lengths).ravel() > 0) | self._is_duplicate) > 0.95)

    def has_umap_profile(self) -> bool:
        """Return whether the nearest neighbours weigh 1 and others less, even after subsetting."""
        is_graded = ((self._rows.data < 1) | self._is_duplicate).any()
        # max sorts the entries in place, which would misalign them with the mask.
        share_at_one = np.isclose(self._rows.copy().max(axis=1).toarray(), 1, atol=1e-4).mean()
        mean_count = np.mean(list(map(len, self.neighbors.values())))
        return bool(is_graded and share_at_one > 0.5 * mean_count / max(self.n_neighbors - 1, 1))

    def infer_method(self, k: int) -> GraphMethod:
        """Return the weighting of a graph whose record does not name it, as rapids' does not."""
        if infer_neighbor_count(self._graph, halved=True) == k - 1:
            return GraphMethod.JACCARD
        return GraphMethod.GAUSS if self.matches_weights(GraphMethod.GAUSS, k) else GraphMethod.UMAP

    def matches_weights(self, method: GraphMethod, k: int) -> bool:
        """Return whether most sampled edges have the weight that ``method`` gives their distances.

        ``method`` is UMAP or GAUSS. Subsetting removes distances, after which neither matches.
        """
        errors = []
        for cell, neighbors in self.neighbors.items():
            if len(targets := np.intersect1d(neighbors, get_row_indices(self._graph, cell))):
                target = targets[len(targets) // 2]
                expected = self._compute_weight(cell, target, method, k)
                errors.append(abs(self._graph[cell, target] - expected))
        return bool(errors and np.quantile(errors, 0.75) < _MAX_WEIGHT_ERROR)

    def _compute_weight(self, source: int, target: int, method: GraphMethod, k: int) -> float:
        length, terms = self._compute_distances(source, np.array([target])), []
        for cell, other in ((source, target), (target, source)):
            neighbors = self._get_neighbors(cell)
            distances = self._compute_distances(cell, neighbors)
            if not len(nearest := np.argsort(distances)[: k - 1]):
                return np.inf
            if method == GraphMethod.GAUSS:
                terms.append(np.median(np.square(distances[nearest]), keepdims=True))
            else:
                memberships = compute_memberships(distances[None, nearest].astype(np.float32))[0]
                terms.append(memberships[neighbors[nearest] == other].sum(keepdims=True))
        a, b = terms
        if method == GraphMethod.GAUSS:
            return compute_gauss_weights(np.square(length), a, b).item()
        return float((a + b - a * b).item())
