"""The scores of ``sc.tl.rank_genes_groups``, each cluster against the rest, for many partitions."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._analysis.matching import MIN_CLUSTER_SIZE, MatchedPartition
from ..._core.threads import run_in_threads, split_range
from ..._kernels.gene_sums import compute_moments, compute_rank_sums

METHODS = ("wilcoxon", "t-test", "t-test_overestim_var")
_GENES_PER_TASK = 512
_ROUNDING_ERROR = 1e-12


class MarkerTest(NamedTuple):
    method: str
    tie_correct: bool = False


def sort_genes(genes: sparse.csc_matrix, n_jobs: int | None) -> None:
    """Sort each column's entries by value, in place, so that ranking any cells takes one pass."""

    def sort_columns(span: tuple[int, int]) -> None:
        starts = genes.indptr[span[0] : span[1] + 1]
        values, cells = genes.data[starts[0] : starts[-1]], genes.indices[starts[0] : starts[-1]]
        columns = pairwise((starts - starts[0]).tolist())
        order = np.concatenate([values[start:stop].argsort() for start, stop in columns])
        order += np.repeat(starts[:-1] - starts[0], np.diff(starts))
        values[:], cells[:] = values[order], cells[order]

    run_in_threads(sort_columns, split_range(genes.shape[1], _GENES_PER_TASK), n_jobs)
    genes.has_sorted_indices = False


def compute_cluster_scores(
    genes: sparse.csc_matrix, partitions: list[MatchedPartition], test: MarkerTest
) -> list[dict[int, np.ndarray]]:
    """Return every gene's score by testable reference code, for partitions of the same cells."""
    testable_codes = [_find_testable_clusters(partition) for partition in partitions]
    if not any(map(len, testable_codes)):
        return [{} for _ in partitions]
    matches = [
        partition.matches[codes]
        for partition, codes in zip(partitions, testable_codes, strict=True)
    ]
    scores = compute_gene_scores(
        genes, [partition.codes for partition in partitions], matches, test
    )
    return [
        dict(zip(codes.tolist(), cluster_scores, strict=True))
        for codes, cluster_scores in zip(testable_codes, scores, strict=True)
    ]


def _find_testable_clusters(partition: MatchedPartition) -> np.ndarray:
    sizes = np.bincount(partition.codes[partition.codes >= 0], minlength=len(partition.names) + 1)
    smaller_sides = np.minimum(sizes, sizes.sum() - sizes)
    return np.flatnonzero(smaller_sides[partition.matches] >= MIN_CLUSTER_SIZE)


def compute_gene_scores(
    genes: sparse.csc_matrix,
    partitions: Sequence[np.ndarray],
    selections: Sequence[np.ndarray],
    test: MarkerTest,
) -> Iterator[np.ndarray]:
    """Yield selected clusters × genes for each of ``partitions``, which label the same cells.

    Wilcoxon's test needs :func:`sort_genes` first. A selected cluster and its rest need two cells.
    """
    groups = np.zeros((len(partitions), genes.shape[0]), np.uint32)
    selected_groups = []
    for cell_groups, codes, clusters in zip(groups, partitions, selections, strict=True):
        # Group 0 is unlabelled cells. Group 1 is all unselected clusters, which bounds the memory.
        group_by_code = np.ones(codes.max() + 2, np.uint32)
        group_by_code[clusters], group_by_code[-1] = 2 + np.arange(len(clusters)), 0
        cell_groups[:] = group_by_code[codes]
        selected_groups.append(group_by_code[clusters])
    group_count = 2 + max(map(len, selections))
    sizes = np.array([np.bincount(cell_groups, minlength=group_count) for cell_groups in groups])
    csc_arrays = genes.indptr, genes.indices, genes.data
    if test.method == "wilcoxon":
        sums, ties = compute_rank_sums(*csc_arrays, groups, sizes)
        ties = ties if test.tie_correct else np.zeros_like(ties)
        for run, rows in enumerate(selected_groups):
            yield _compute_wilcoxon_scores(sums[run].T, ties, sizes[run], rows)
    else:
        sums, squares = compute_moments(*csc_arrays, groups, group_count)
        for run, rows in enumerate(selected_groups):
            yield _compute_t_scores(sums[run].T, squares[run].T, sizes[run], rows, test.method)


def _compute_wilcoxon_scores(
    sums: np.ndarray, ties: np.ndarray, sizes: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    cell_count, group_sizes = float(sizes[1:].sum()), sizes[rows, None]
    tie_factor = 1 - ties / (cell_count**3 - cell_count)
    scores = sums[rows] / np.sqrt(group_sizes * (cell_count - group_sizes) * (cell_count + 1) / 3)
    return scores / np.sqrt(np.where(tie_factor > _ROUNDING_ERROR, tie_factor, 1))


def _compute_t_scores(
    sums: np.ndarray, squares: np.ndarray, sizes: np.ndarray, rows: np.ndarray, method: str
) -> np.ndarray:
    group_sizes = sizes[rows, None]
    rest_sizes = sizes[1:].sum() - group_sizes
    mean, variance = _compute_mean_and_variance(sums[rows], squares[rows], group_sizes)
    rest_mean, rest_variance = _compute_mean_and_variance(
        sums[1:].sum(axis=0) - sums[rows], squares[1:].sum(axis=0) - squares[rows], rest_sizes
    )
    if method == "t-test_overestim_var":
        rest_sizes = group_sizes
    is_equal = np.abs(mean - rest_mean) <= _ROUNDING_ERROR * np.abs(mean)
    standard_error = np.sqrt(variance / group_sizes + rest_variance / rest_sizes)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(is_equal, 0, (mean - rest_mean) / standard_error)


def _compute_mean_and_variance(
    sums: np.ndarray, squares: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return sums / sizes, np.maximum(squares - sums**2 / sizes, 0) / (sizes - 1.0)
