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

from .._core.arrays import get_row_indices, sample_edges, sample_evenly
from .._core.states import GraphMethod
from .._kernels.graph_weights import compute_jaccard
from .._kernels.neighbors import search_neighbors
from .inputs import ClusteringInputs

_MAX_NEIGHBORS = 500
_SEURAT_PRUNE = 1 / 15
_PATCH_COUNT, _PATCH_SIZE, _MAX_CANDIDATES = 12, 12, 400
_MAX_EXACT_ERROR, _MAX_ERROR = 0.03, 0.15
"""Relative errors up to which a graph counts as exact, and as identified.

Seurat's approximate search leaves an error that grows with the number of dimensions.
"""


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
) -> tuple[dict[str, Any], float]:
    """Return the parameters that reproduce ``graph``, if any, and its share of lost neighbours."""
    if infer_neighbor_count(graph, halved=True) is None:
        return {}, 0.0
    # PhenoGraph stores only the lower triangle.
    is_triangular = sparse.triu(graph).nnz == 0
    graph = graph + graph.T if is_triangular else (graph + graph.T) / 2
    patches = _sample_patches(graph)
    for parameters, lost_share, compare in _list_hypotheses(inputs, obsp, graph, is_triangular):
        search = _fit_search(inputs, patches, compare)
        error = _verify_search(inputs, patches, compare, search | parameters) if search else np.inf
        if error <= _MAX_ERROR:
            approximation = {"approximate_graph": True} if error > _MAX_EXACT_ERROR else {}
            return search | parameters | approximation, lost_share
    return {}, 0.0


def _list_hypotheses(
    inputs: ClusteringInputs, obsp: str, graph: sparse.csr_matrix, is_triangular: bool
) -> Iterator[tuple[dict[str, Any], float, _Comparison]]:
    """Yield the parameters of a kind of graph, its share of lost neighbours, and its test."""
    if k := infer_neighbor_count(graph, halved=False):
        prune = _infer_prune(graph, k)
        parameters = {"n_neighbors": k, "method": GraphMethod.SNN.value, "prune": prune}
        knn_key = f"{obsp.removesuffix('snn')}nn"  # Seurat derives <assay>_snn from <assay>_nn.
        knn = inputs.read_adjacency(knn_key) if knn_key in inputs.graphs else None
        if knn is not None and knn.nnz < k * inputs.n_cells:
            # After subsetting, the weights count cells that are gone.
            lost_share = 1 - (knn.nnz / inputs.n_cells - 1) / (k - 1)
            # Some exporters write R's column-major matrix as its transpose.
            for rows in (knn, knn.T.tocsr()):
                yield parameters, lost_share, partial(_compare_knn_rows, rows)
        else:
            yield parameters, 0.0, partial(_compare_weights, graph, k, prune)
    if k := infer_neighbor_count(graph, halved=True):
        method = GraphMethod.PHENOGRAPH if is_triangular or "pheno" in obsp else GraphMethod.JACCARD
        parameters = {"n_neighbors": k + 1, "method": method.value}
        yield parameters, 0.0, partial(_compare_weights, graph, k, None)


def _infer_prune(graph: sparse.csr_matrix, k: int) -> float:
    """Return Seurat's default if it explains the lowest weight, and otherwise that weight."""
    weights = compute_jaccard(np.arange(k + 1), k)
    min_shared = int(np.abs(weights - graph.data[graph.data > 0].min()).argmin())
    if min_shared == np.searchsorted(weights, _SEURAT_PRUNE):
        return _SEURAT_PRUNE
    return float(weights[min_shared]) if min_shared > 1 else 0.0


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
    inputs: ClusteringInputs, patches: list[_Patch], compare: _Comparison
) -> dict[str, Any]:
    """Return the ``use_rep``, ``n_pcs`` and ``metric`` with the lowest error, if there are any."""
    best, best_error = dict[str, Any](), np.inf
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
                return best
    return best


def _verify_search(
    inputs: ClusteringInputs, patches: list[_Patch], compare: _Comparison, values: dict[str, Any]
) -> float:
    """Return the error once the candidates include the true neighbours among all cells."""
    try:
        coordinates = inputs.read_coordinates(values["use_rep"], values["n_pcs"])
    except ValueError:  # a value outside the sample is not finite
        return np.inf
    queries = np.unique(np.concatenate([patch.cells for patch in patches]))
    depth, metric = min(values["n_neighbors"], inputs.n_cells - 1), values["metric"]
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
    comparisons = []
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
        comparisons.append(compare(patch, distances))
    errors, scales = zip(*comparisons, strict=True)
    return np.sum(errors, axis=0) / np.maximum(np.sum(scales, axis=0), 1e-9)


def _compare_weights(
    graph: sparse.csr_matrix, k: int, prune: float | None, patch: _Patch, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compare with an SNN graph or, without ``prune``, a Jaccard graph, whose k omits the cell."""
    count, n_cells = min(k + (prune is None), distances.shape[2]), len(patch.cells)
    is_neighbor = np.zeros(distances.shape, np.float32)
    np.put_along_axis(is_neighbor, np.argpartition(distances, count - 1)[..., :count], 1, axis=2)
    if prune is None:
        is_neighbor[:, range(n_cells), range(n_cells)] = 0
        weights = compute_jaccard(is_neighbor @ is_neighbor.mT, k) * is_neighbor[..., :n_cells]
        expected = (weights + weights.mT) / 2
    else:
        weights = compute_jaccard((is_neighbor @ is_neighbor.mT).astype(np.float64), k)
        expected = np.where(weights >= prune, weights, 0)
    stored = graph[patch.cells[:, None], patch.cells].toarray()
    return np.triu(np.abs(expected - stored), 1).sum(axis=(1, 2)), np.triu(stored, 1).sum()


def _compare_knn_rows(
    knn: sparse.csr_matrix, patch: _Patch, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the candidates that are nearer than a stored neighbour without being one."""
    rows = (get_row_indices(knn, cell) for cell in patch.cells)
    is_stored = np.array([np.isin(patch.candidates, row) for row in rows])
    radii = np.where(is_stored, distances, -np.inf).max(axis=2, keepdims=True)
    n_missed = ((distances < radii) & ~is_stored).sum(axis=(1, 2))
    return n_missed, n_missed + is_stored.sum() - len(patch.cells)
