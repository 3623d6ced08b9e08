"""Identify graphs that are weighted by shared neighbours: Seurat's SNN and PhenoGraph's.

They have no record and no distances. Their weights are fractions that determine k. The
representation, width and metric are those whose neighbours reproduce a sample of the weights.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._core.states import GraphMethod
from .._kernels.graph_weights import compute_jaccard
from .._kernels.neighbors import search_neighbors
from .graph_sample import get_row_indices, sample_edges, sample_evenly
from .inputs import ClusteringInputs

_MAX_NEIGHBORS = 500
_SEURAT_PRUNE = 1 / 15
_PATCH_COUNT, _PATCH_SIZE, _MAX_CANDIDATES = 12, 12, 400
_MAX_EXACT_ERROR, _MAX_ERROR = 0.03, 0.15
"""Relative errors up to which a graph counts as exact, and as identified.

Seurat's approximate search leaves an error that grows with the number of dimensions.
"""


class OverlapGraph(NamedTuple):
    parameters: dict[str, Any]
    lost_share: float


class _Patch(NamedTuple):
    """Some adjacent cells, and the candidates for their neighbours, which start with them."""

    cells: np.ndarray
    candidates: np.ndarray


type _Comparison = Callable[[_Patch, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Given distances as widths × cells × candidates, return each width's error and its scale."""


def infer_neighbor_count(graph: sparse.csr_matrix, *, halved: bool) -> int | None:
    """Return the smallest k for which every weight is ``s / (2k - s)`` with an integer s.

    With ``halved``, a weight may also be half of that, as on a one-way edge of a Jaccard graph.
    """
    weights = np.unique(graph.data[sample_edges(graph, 3000)]).astype(np.float64)
    if not 3 <= len(weights) <= 2 * _MAX_NEIGHBORS or weights[0] < 0 or weights[-1] > 1 + 1e-6:
        return None
    counts = np.arange(2, _MAX_NEIGHBORS + 1)[:, None]
    variants = np.array([weights, 2 * weights] if halved else [weights])[:, None]
    shared = 2 * counts * variants / (1 + variants)
    matches = (np.abs(shared - shared.round()) < 1e-4).any(axis=0).all(axis=1)
    return int(counts[matches.argmax(), 0]) if matches.any() else None


def identify_overlap_graph(
    inputs: ClusteringInputs, obsp: str, graph: sparse.csr_matrix
) -> OverlapGraph | None:
    """Return the recipe parameters of ``graph``, or ``None`` if no coordinates reproduce it."""
    if infer_neighbor_count(graph, halved=True) is None:
        return None
    # PhenoGraph stores only the lower triangle.
    is_triangular = sparse.triu(graph).nnz == 0
    graph = graph + graph.T if is_triangular else (graph + graph.T) / 2
    patches = _sample_patches(graph)
    for hypothesis, compare in _list_hypotheses(inputs, obsp, graph, is_triangular):
        search, error = _fit_search(inputs, patches, compare, hypothesis.parameters["n_neighbors"])
        if error <= _MAX_ERROR:
            parameters = search | hypothesis.parameters
            if error > _MAX_EXACT_ERROR:
                parameters["approximate_graph"] = True
            return OverlapGraph(parameters, hypothesis.lost_share)
    return None


def _list_hypotheses(
    inputs: ClusteringInputs, obsp: str, graph: sparse.csr_matrix, is_triangular: bool
) -> Iterator[tuple[OverlapGraph, _Comparison]]:
    if k := infer_neighbor_count(graph, halved=False):
        prune = _infer_prune(graph, k)
        parameters = {"n_neighbors": k, "method": GraphMethod.SNN.value, "prune": prune}
        knn = _read_seurat_knn(inputs, obsp)
        if knn is not None and knn.nnz < k * inputs.n_cells:
            # After subsetting, the weights count cells that are gone.
            lost_share = 1 - (knn.nnz / inputs.n_cells - 1) / (k - 1)
            # Some exporters write R's column-major matrix as its transpose.
            for rows in (knn, knn.T.tocsr()):
                yield OverlapGraph(parameters, lost_share), partial(_compare_knn_rows, rows)
        else:
            yield OverlapGraph(parameters, 0.0), partial(_compare_snn_weights, graph, k, prune)
    if k := infer_neighbor_count(graph, halved=True):
        method = GraphMethod.PHENOGRAPH if is_triangular or "pheno" in obsp else GraphMethod.JACCARD
        parameters = {"n_neighbors": k + 1, "method": method.value}
        yield OverlapGraph(parameters, 0.0), partial(_compare_jaccard_weights, graph, k)


def _infer_prune(graph: sparse.csr_matrix, k: int) -> float:
    """Return Seurat's default if it explains the lowest weight, and otherwise that weight."""
    weights = compute_jaccard(np.arange(k + 1), k)
    min_shared = int(np.abs(weights - graph.data[graph.data > 0].min()).argmin())
    if min_shared == np.searchsorted(weights, _SEURAT_PRUNE):
        return _SEURAT_PRUNE
    return float(weights[min_shared]) if min_shared > 1 else 0.0


def _read_seurat_knn(inputs: ClusteringInputs, obsp: str) -> sparse.csr_matrix | None:
    """Return ``<assay>_nn``, the kNN matrix from which Seurat derived ``<assay>_snn``."""
    name = f"{obsp.removesuffix('snn')}nn"
    return inputs.read_adjacency(name) if name in inputs.graphs else None


def _sample_patches(graph: sparse.csr_matrix) -> list[_Patch]:
    patches = []
    for seed in sample_evenly(np.flatnonzero(np.diff(graph.indptr)), _PATCH_COUNT):
        row = graph[seed]
        cells = pd.unique(np.r_[seed, row.indices[np.argsort(-row.data)]])[:_PATCH_SIZE]
        adjacent = pd.unique(np.r_[cells, graph[cells].indices])[:_MAX_CANDIDATES]
        candidates = pd.unique(np.r_[adjacent, graph[adjacent].indices])[:_MAX_CANDIDATES]
        patches.append(_Patch(cells, candidates))
    return patches


def _fit_search(
    inputs: ClusteringInputs, patches: list[_Patch], compare: _Comparison, k: int
) -> tuple[dict[str, Any], float]:
    """Return the ``use_rep``, ``n_pcs`` and ``metric`` with the lowest error, and that error."""
    best: dict[str, Any] = {}
    best_error = np.inf
    cells = np.unique(np.concatenate([patch.candidates for patch in patches]))
    for use_rep in inputs.clusterable_representations:
        rows = inputs.read_rows(use_rep, cells)
        if not rows.size or not np.isfinite(rows).all():
            continue
        patch_rows = [rows[np.searchsorted(cells, patch.candidates)] for patch in patches]
        for metric in ("euclidean", "cosine"):
            errors = _compute_errors(patches, patch_rows, compare, metric)
            if errors.min() < best_error:
                n_pcs, best_error = len(errors) - int(errors[::-1].argmin()), errors.min()
                best = {"use_rep": use_rep, "n_pcs": n_pcs, "metric": metric}
            if best_error < _MAX_EXACT_ERROR / 10:
                return best, _verify_search(inputs, patches, compare, k, **best)
    return best, _verify_search(inputs, patches, compare, k, **best) if best else np.inf


def _verify_search(
    inputs: ClusteringInputs,
    patches: list[_Patch],
    compare: _Comparison,
    k: int,
    *,
    use_rep: str,
    n_pcs: int,
    metric: str,
) -> float:
    """Return the error once the candidates include the true neighbours among all cells."""
    try:
        coordinates = inputs.read_coordinates(use_rep, n_pcs)
    except ValueError:  # a value outside the sample is not finite
        return np.inf
    queries = np.unique(np.concatenate([patch.cells for patch in patches]))
    depth = min(k, inputs.n_cells - 1)
    nearest = search_neighbors(coordinates, depth, metric=metric, queries=queries).indices
    patches = [
        _Patch(cells, pd.unique(np.append(candidates, nearest[np.searchsorted(queries, cells)])))
        for cells, candidates in patches
    ]
    patch_rows = [coordinates[patch.candidates].astype(np.float64) for patch in patches]
    return float(_compute_errors(patches, patch_rows, compare, metric, slice(-1, None))[0])


def _compute_errors(
    patches: list[_Patch],
    patch_rows: list[np.ndarray],
    compare: _Comparison,
    metric: str,
    widths: slice = slice(None),
) -> np.ndarray:
    """Return the relative error for each number of leading columns of the candidates' rows."""
    errors, scales = [], []
    for patch, rows in zip(patches, patch_rows, strict=True):
        columns, n_cells = np.ascontiguousarray(rows.T), len(patch.cells)
        products = np.cumsum(columns[:, :n_cells, None] * columns[:, None], axis=0)[widths]
        norms = np.cumsum(np.square(columns), axis=0)[widths, None]
        # Both are in the order of the distance within each row, which is all that matters.
        if metric == "cosine":
            distances = -products / np.sqrt(np.where(norms > 0, norms, 1))
        else:
            distances = norms - 2 * products
        distances[:, range(n_cells), range(n_cells)] = -np.inf
        error, scale = compare(patch, distances)
        errors.append(error)
        scales.append(scale)
    return np.sum(errors, axis=0) / np.maximum(np.sum(scales, axis=0), 1e-9)


def _select_nearest(distances: np.ndarray, k: int) -> np.ndarray:
    """Return 1 for the ``k`` nearest candidates of each cell, including itself, and else 0."""
    nearest = np.argpartition(distances, min(k, distances.shape[2]) - 1, axis=2)[..., :k]
    is_neighbor = np.zeros(distances.shape, np.float32)
    np.put_along_axis(is_neighbor, nearest, 1, axis=2)
    return is_neighbor


def _compare_snn_weights(
    graph: sparse.csr_matrix, k: int, prune: float, patch: _Patch, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    is_neighbor = _select_nearest(distances, k)
    weights = compute_jaccard((is_neighbor @ is_neighbor.mT).astype(np.float64), k)
    return _compare_weights(graph, patch, np.where(weights >= prune, weights, 0))


def _compare_jaccard_weights(
    graph: sparse.csr_matrix, k: int, patch: _Patch, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    is_neighbor, n_cells = _select_nearest(distances, k + 1), len(patch.cells)
    is_neighbor[:, range(n_cells), range(n_cells)] = 0
    weights = compute_jaccard(is_neighbor @ is_neighbor.mT, k) * is_neighbor[..., :n_cells]
    return _compare_weights(graph, patch, (weights + weights.mT) / 2)


def _compare_weights(
    graph: sparse.csr_matrix, patch: _Patch, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    stored = graph[patch.cells[:, None], patch.cells].toarray()
    return np.triu(np.abs(expected - stored), 1).sum(axis=(1, 2)), np.triu(stored, 1).sum()


def _compare_knn_rows(
    knn: sparse.csr_matrix, patch: _Patch, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the candidates that are nearer than a stored neighbour without being one."""
    is_stored = np.array(
        [np.isin(patch.candidates, get_row_indices(knn, cell)) for cell in patch.cells]
    )
    radii = np.where(is_stored, distances, -np.inf).max(axis=2, keepdims=True)
    n_missed = ((distances < radii) & ~is_stored).sum(axis=(1, 2))
    return n_missed, n_missed + is_stored.sum() - len(patch.cells)
