"""Check a stored neighbour search on a sample of its cells."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import pairwise_distances

from .._core.recipe import Recipe
from .._core.states import GraphMethod
from .._kernels.graph_weights import compute_gauss_weights
from .._kernels.memberships import compute_memberships
from ..stages._graphs import search_for_graph

_SAMPLE_SIZE = 40
_EXPANDED_NEIGHBORS, _MAX_CANDIDATES = 15, 200
_WEIGHT_TOLERANCE = 0.01


def compute_paired_distances(first: np.ndarray, second: np.ndarray, metric: str) -> np.ndarray:
    """Return the distance from each row of ``first``, or its only row, to that of ``second``."""
    if metric == "euclidean":
        return np.linalg.norm(first - second, axis=1)
    if metric == "cosine":
        norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        return 1 - (first * second).sum(axis=1) / np.where(norms > 0, norms, 1)
    if metric == "angular":
        return np.sqrt(2 * compute_paired_distances(first, second, "cosine").clip(0))
    distances = pairwise_distances(first, second, metric=metric)
    return distances[0] if len(first) == 1 else distances.diagonal()


def get_row_indices(matrix: sparse.csr_matrix, cell: int) -> np.ndarray:
    return matrix.indices[matrix.indptr[cell] : matrix.indptr[cell + 1]]


def sample_evenly(values: np.ndarray, size: int = _SAMPLE_SIZE) -> np.ndarray:
    return values[:: max(1, len(values) // size)]


def sample_edges(matrix: sparse.csr_matrix, size: int) -> np.ndarray:
    """Return indices into ``matrix.data``. A fixed stride could hit one rank of every row."""
    return np.random.default_rng(0).choice(matrix.nnz, min(size, matrix.nnz), replace=False)


class SearchSample:
    """Some cells of a stored graph and its distances, with the coordinates that were searched."""

    def __init__(
        self,
        graph: sparse.csr_matrix,
        distances: sparse.csr_matrix,
        coordinates: np.ndarray,
        metric: str,
    ) -> None:
        self._graph, self._distances = graph, distances
        self._coordinates, self._metric = coordinates, metric
        self.neighbors = {
            cell: self._get_neighbors(cell) for cell in sample_evenly(np.arange(len(coordinates)))
        }
        """The stored neighbours of each sampled cell, without the cell itself."""
        self.n_neighbors = max(map(len, self.neighbors.values())) + 1
        """The largest k among the sampled cells."""
        self._duplicate_distance = 1e-3 * distances.data[sample_edges(distances, 200)].mean()

    def _get_neighbors(self, cell: int) -> np.ndarray:
        row = get_row_indices(self._distances, cell)
        return row[row != cell]

    def _compute_distances(self, cell: int, others: np.ndarray) -> np.ndarray:
        rows = self._coordinates[np.append(cell, others)].astype(np.float64)
        return compute_paired_distances(rows[:1], rows, self._metric)[1:]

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
        cells, recipe = np.array(list(self.neighbors)), Recipe(metric=self._metric)
        searches = search_for_graph(self._coordinates, recipe, batches, per_batch, 1, cells)
        radii = np.column_stack([search.distances[:, -1] for search in searches])
        batch_indices = np.unique(batches, return_inverse=True)[1]
        is_nearest = [
            self._compute_distances(cell, neighbors)
            <= cell_radii[batch_indices[neighbors]] * 1.0001 + self._duplicate_distance
            for cell_radii, (cell, neighbors) in zip(radii, self.neighbors.items(), strict=True)
        ]
        return float(np.concatenate(is_nearest).mean())

    def has_searched_edges(self) -> bool:
        """Return false if the graph was replaced or blended with another after the search."""
        rows = self._graph[list(self.neighbors)]
        if rows.nnz == 0:
            return False
        sources = np.repeat(list(self.neighbors), np.diff(rows.indptr))
        is_duplicate = np.concatenate([self._find_duplicates(cell) for cell in self.neighbors])
        lengths = self._distances[sources, rows.indices] + self._distances[rows.indices, sources]
        return bool(np.mean((np.asarray(lengths).ravel() > 0) | is_duplicate) > 0.95)

    def has_umap_profile(self) -> bool:
        """Return whether the nearest neighbours weigh 1 and others less, even after subsetting."""
        rows = self._graph[list(self.neighbors)]
        is_duplicate = np.concatenate([self._find_duplicates(cell) for cell in self.neighbors])
        is_graded = ((rows.data < 1) | is_duplicate).any()
        share_at_one = np.isclose(rows.max(axis=1).toarray(), 1, atol=1e-4).mean()
        mean_count = np.mean(list(map(len, self.neighbors.values())))
        return bool(is_graded and share_at_one > 0.5 * mean_count / max(self.n_neighbors - 1, 1))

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
        return bool(errors and np.quantile(errors, 0.75) < _WEIGHT_TOLERANCE)

    def _compute_weight(self, source: int, target: int, method: GraphMethod, k: int) -> float:
        length, terms = self._compute_distances(source, np.array([target])), []
        for cell, other in ((source, target), (target, source)):
            neighbors = self._get_neighbors(cell)
            distances = self._compute_distances(cell, neighbors)
            nearest = np.argsort(distances)[: k - 1]
            if not len(nearest):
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

    def compute_lost_share(self, k: int) -> float:
        """Return the share of neighbours that subsetting removed from the rows.

        A full row has k - 1 entries, or more after pynndescent.
        """
        lengths = np.diff(self._distances.indptr)
        full_length = max(k - 1, int(np.median(lengths)))
        short_rows = sample_evenly(np.flatnonzero(lengths < full_length))
        if all(self._find_duplicates(cell).any() for cell in short_rows):
            return 0.0
        return float(np.maximum(full_length - lengths, 0).mean() / full_length)
