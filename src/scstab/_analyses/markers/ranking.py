"""Rank the reference's marker genes in each cluster's match in every run."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ..._analysis.matching import find_unrecovered, match_reference, match_run
from ..._analysis.recovery import Recovery
from ..._analysis.result import Result
from ..._core.arguments import validate_integer
from ..._core.arrays import compute_digest
from ..._core.messages import logger, quote_names
from ..._core.threads import run_in_threads, split_range
from ..storage import add_cluster_codes
from .scores import MarkerTest, compute_cluster_scores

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
