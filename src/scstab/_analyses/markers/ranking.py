"""Rank the reference's markers in every run, by the scores of ``sc.tl.rank_genes_groups``."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ..._core.arguments import validate_integer
from ..._core.arrays import compute_digest
from ..._core.messages import logger, quote_names
from ..._core.threads import run_in_threads, split_range
from ..._kernels.gene_sums import compute_moments, compute_rank_sums
from ..._results.recovery import Recovery
from ..._results.result import Result
from ..runs import MIN_CLUSTER_SIZE, MatchedPartition, find_unrecovered, match_reference, match_run
from ..storage import add_cluster_codes

_MAX_BATCH_RUNS = 12
_MAX_BATCH_SCORES = 4_000_000
_DEFAULT_N_GENES = 25


class MarkerSettings(NamedTuple):
    method: str
    tie_correct: bool
    n_genes: int
    within: int
    n_vars: int
    """The number of ranked genes."""
    expression: str
    """Such as ``.raw`` or ``layers['log']``."""
    annotation: str | None

    @property
    def test(self) -> MarkerTest:
        return MarkerTest(self.method, self.tie_correct)


def resolve_cutoffs(n_genes: int | None, within: int | None, n_vars: int) -> tuple[int, int]:
    """Validate ``n_genes`` and ``within``, and derive the missing ones from ``n_vars``."""
    if n_genes is None:
        limit = _DEFAULT_N_GENES if within is None else validate_integer("within", within)
        n_genes = max(1, min(_DEFAULT_N_GENES, limit, n_vars // 8))
    n_genes = validate_integer("n_genes", n_genes)
    if within is None:
        within = max(n_genes, min(2 * n_genes, n_vars // 4))
    return n_genes, validate_integer("within", within, n_genes)


def rerun_markers(
    result: Result,
    genes: sparse.csc_matrix,
    gene_names: pd.Index,
    settings: MarkerSettings,
    n_jobs: int | None,
) -> dict[str, Any]:
    """Return the table and the arrays of ``Markers``, as they are stored."""
    reference = _find_reference_markers(result, genes, settings)
    cluster_codes, gene_indices = reference["cluster"].to_numpy(), reference["gene"].to_numpy()
    ranks, scores = np.full((2, len(result.runs), len(reference)), np.nan, np.float32)
    columns_by_cluster = reference.groupby("cluster").indices

    def rank_markers(rows: list[int]) -> None:
        partitions = [match_run(result, run) for run in result.runs.index[rows]]
        run_scores = compute_cluster_scores(genes, partitions, settings.test)
        for row, scores_by_cluster in zip(rows, run_scores, strict=True):
            for code in scores_by_cluster.keys() & columns_by_cluster.keys():
                gene_scores, columns = scores_by_cluster[code], columns_by_cluster[code]
                marker_scores = gene_scores[gene_indices[columns]]
                top_scores = np.sort(gene_scores[gene_scores > marker_scores.min()])
                higher_counts = len(top_scores) - np.searchsorted(
                    top_scores, marker_scores, "right"
                )
                ranks[row, columns], scores[row, columns] = 1 + higher_counts, marker_scores

    run_in_threads(rank_markers, _batch_runs(result, genes.shape[1]), n_jobs)
    named_reference = reference.assign(
        cluster=np.array(result.labels.names, dtype=object)[cluster_codes],
        gene=gene_names.to_numpy(object)[gene_indices],
    )
    return {
        "reference": add_cluster_codes(named_reference, result.labels),
        "ranks": ranks,
        "scores": scores,
        "not_recovered": find_unrecovered(Recovery(result))[:, cluster_codes],
    }


def _find_reference_markers(
    result: Result, genes: sparse.csc_matrix, settings: MarkerSettings
) -> pd.DataFrame:
    """Return ``Markers.reference``, with cluster codes and gene indices in place of names."""
    labels, tables, without_markers = result.labels, [], []
    scores_by_cluster = compute_cluster_scores(genes, [match_reference(labels)], settings.test)[0]
    for code in labels.get_ordered_codes():
        scores = scores_by_cluster.get(code, np.empty(0))
        positive = np.flatnonzero(scores > 0)
        top = positive[np.argsort(-scores[positive], kind="stable")[: settings.n_genes]]
        if len(top):
            columns = {"gene": top, "rank": 1 + np.arange(len(top)), "score": scores[top]}
            tables.append(pd.DataFrame({"cluster": code, **columns}))
        else:
            without_markers.append(labels.names[code])
    if not tables:
        raise ValueError(
            f"No cluster of {result.annotation or result.reference_name!r} has a marker, which "
            "requires two cells in a cluster, two outside it, and a gene that is higher inside. "
            "Score a clustering with more clusters, or pass another layer=."
        )
    if without_markers:
        logger.warning(
            "No markers for %s: one cell, or no gene with a positive score.",
            quote_names(without_markers),
        )
    return pd.concat(tables, ignore_index=True)


def _batch_runs(result: Result, gene_count: int) -> Iterator[list[int]]:
    """Yield the rows of runs that label the same cells, and therefore share the cells' ranks."""
    rows_by_cells: dict[str, list[int]] = {}
    for row, run in enumerate(result.runs.index):
        digest = compute_digest(np.packbits(result.get_partition(run).codes < 0))
        rows_by_cells.setdefault(digest, []).append(row)
    max_run_count = _MAX_BATCH_SCORES // (gene_count * len(result.labels.names))
    batch_size = min(max(max_run_count, 1), _MAX_BATCH_RUNS)
    for rows in sorted(rows_by_cells.values(), key=len, reverse=True):
        yield from (rows[start:stop] for start, stop in split_range(len(rows), batch_size))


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
