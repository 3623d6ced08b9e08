"""The contingency table of two partitions, and every score that follows from it."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

MAX_PAIR_MATRIX_CLUSTERS = 2_000


class ClusterMatches(NamedTuple):
    """Each reference cluster against its match, the other cluster with the best Jaccard index."""

    size: np.ndarray
    jaccard: np.ndarray
    n_lost: np.ndarray
    """Its cells outside the match."""
    n_gained: np.ndarray
    """Other clusters' cells inside the match."""
    partner: np.ndarray
    """The cluster that it gained most cells from or, if it lost more, lost most to; or -1."""
    joins_partner: np.ndarray
    """Whether one cluster of the other partition has most of it and most of the partner."""


class ContingencyTable:
    """A sparse table of two arrays of codes, in which -1 excludes a cell. O(n) time and memory.

    Rows are the reference's clusters. An *entry* indexes ``rows``, ``columns`` and ``counts``.
    """

    def __init__(self, reference: np.ndarray, other: np.ndarray) -> None:
        shape = int(reference.max(initial=-1)) + 1, int(other.max(initial=-1)) + 1
        # Codes are shifted by one, so that excluded cells fall into a margin and need no mask.
        self._cell_bins = np.multiply(reference, shape[1] + 1, dtype=np.int64)
        self._cell_bins += other
        self._cell_bins += shape[1] + 2
        if (shape[0] + 1) * (shape[1] + 1) <= len(reference):
            counts = np.bincount(self._cell_bins)
            keys = np.arange(len(counts))
        else:
            self._cell_bins, keys = pd.factorize(self._cell_bins)
            counts = np.bincount(self._cell_bins)
        rows, columns = np.divmod(keys, shape[1] + 1)
        self._is_entry = is_entry = (counts > 0) & (rows > 0) & (columns > 0)
        self._set_entries(rows[is_entry] - 1, columns[is_entry] - 1, counts[is_entry], shape)
        self.coverage = self.n_cells / max(int(counts[rows > 0].sum()), 1)
        """The share of the reference's labelled cells that the other partition labels too."""

    @classmethod
    def from_counts(
        cls, rows: np.ndarray, columns: np.ndarray, counts: np.ndarray, shape: tuple[int, int]
    ) -> Self:
        """Return a table without per-cell scores. The counts of repeated entries are summed."""
        summed = sparse.coo_array((counts, (rows, columns)), shape)
        summed.sum_duplicates()
        table = cls.__new__(cls)
        table._set_entries(summed.row, summed.col, summed.data, shape)
        return table

    def _set_entries(
        self, rows: np.ndarray, columns: np.ndarray, counts: np.ndarray, shape: tuple[int, int]
    ) -> None:
        self.rows, self.columns, self.counts = rows, columns, counts
        self.row_sizes = np.bincount(rows, counts, shape[0]).astype(np.int64)
        self.column_sizes = np.bincount(columns, counts, shape[1]).astype(np.int64)
        self.n_cells = int(counts.sum())
        self._entry_row_sizes = self.row_sizes[rows]
        self._entry_column_sizes = self.column_sizes[columns]

    @property
    def n_clusters(self) -> int:
        return int(np.count_nonzero(self.column_sizes))

    @property
    def is_refinement(self) -> bool:
        """Whether each cluster of the other partition lies inside one reference cluster."""
        return len(self.counts) == self.n_clusters

    @property
    def is_identical(self) -> bool:
        return self.is_refinement and self.n_clusters == np.count_nonzero(self.row_sizes)

    @cached_property
    def _pair_counts(self) -> tuple[int, ...]:
        """All pairs of cells, and those co-clustered in both, in the reference and in the other.

        They are Python integers, because their products overflow 64 bits near 100,000 cells.
        """
        groupings = (np.array([self.n_cells]), self.counts, self.row_sizes, self.column_sizes)
        return tuple(int((sizes * (sizes - 1) // 2).sum()) for sizes in groupings)

    def rand(self) -> float:
        total, both, reference, other = self._pair_counts
        return 1 - (reference + other - 2 * both) / max(total, 1) if self.n_cells else np.nan

    def ari(self) -> float:
        total, both, reference, other = self._pair_counts
        if self.is_identical:
            return 1.0 if self.n_cells else np.nan
        chance = reference * other
        return 2 * (both * total - chance) / ((reference + other) * total - 2 * chance)

    def ecs(self) -> float:
        if not self.n_cells:
            return np.nan
        return float((self._compute_entry_ecs() * self.counts).sum() / self.n_cells)

    def cell_stability(self, dtype: type = np.float64) -> np.ndarray:
        changed_relations = self._entry_row_sizes + self._entry_column_sizes - 2 * self.counts
        return self._broadcast_to_cells(1 - changed_relations / max(self.n_cells - 1, 1), dtype)

    def cell_ecs(self, dtype: type = np.float64) -> np.ndarray:
        return self._broadcast_to_cells(self._compute_entry_ecs(), dtype)

    def compute_cell_scores(self) -> dict[str, np.ndarray]:
        """Return both per-cell scores as they are stored, under the names of ``CELL_SCORES``."""
        return {"rand": self.cell_stability(np.float32), "ecs": self.cell_ecs(np.float32)}

    def _compute_entry_ecs(self) -> np.ndarray:
        return self.counts / np.maximum(self._entry_row_sizes, self._entry_column_sizes)

    def _compute_entry_jaccard(self) -> np.ndarray:
        return self.counts / (self._entry_row_sizes + self._entry_column_sizes - self.counts)

    def _broadcast_to_cells(self, entry_scores: np.ndarray, dtype: type) -> np.ndarray:
        bin_scores: np.ndarray = np.full(len(self._is_entry), np.nan, dtype)
        bin_scores[self._is_entry] = entry_scores
        return bin_scores.take(self._cell_bins)

    def drop_cell_index(self) -> Self:
        """Free what only the per-cell scores need, which is all that grows with the cells."""
        del self._cell_bins, self._is_entry
        return self

    def to_sparse(self) -> sparse.csr_array:
        shape = len(self.row_sizes), len(self.column_sizes)
        return sparse.csr_array((self.counts, (self.rows, self.columns)), shape)

    def find_majority_rows(self) -> np.ndarray:
        """Return the row with the most cells in each column, or -1. A tie goes to the lowest."""
        largest, _ = _find_top_two(self.columns, self.counts, self.rows, len(self.column_sizes))
        return np.append(self.rows, -1)[largest]

    def best_jaccard(self) -> np.ndarray:
        best = np.full(len(self.row_sizes), np.nan)
        np.fmax.at(best, self.rows, self._compute_entry_jaccard())
        return best

    def _find_best_entries(self) -> np.ndarray:
        jaccard = self._compute_entry_jaccard()
        return _find_top_two(self.rows, jaccard, self.columns, len(self.row_sizes))[0]

    def find_best_matches(self) -> np.ndarray:
        """Return the column with the best Jaccard index for each row, or -1."""
        return np.append(self.columns, -1)[self._find_best_entries()]

    def match_clusters(self) -> ClusterMatches:
        best = self._find_best_entries()
        # Each lookup array gets a last element, so that the entry -1 means "none".
        rows, columns = np.append(self.rows, -1), np.append(self.columns, -1)
        counts = np.append(self.counts, 0)
        n_lost = self.row_sizes - counts[best]
        n_gained = np.append(self._entry_column_sizes, 0)[best] - counts[best]

        top_of_columns = _find_top_two(self.columns, self.counts, self.rows, len(self.column_sizes))
        first_of_column, second_of_column = (np.append(top, -1) for top in top_of_columns)
        first_of_match = first_of_column[columns[best]]
        donor = np.where(first_of_match == best, second_of_column[columns[best]], first_of_match)

        first_of_row, second_of_row = _find_top_two(
            self.rows, self.counts, self.columns, len(self.row_sizes)
        )
        lost_part = np.where(first_of_row == best, second_of_row, first_of_row)
        recipient = first_of_column[columns[lost_part]]
        recipient[recipient == lost_part] = -1  # the part became a cluster of its own

        partner = rows[np.where(n_lost > n_gained, recipient, donor)]
        has_majority = 2 * counts[first_of_row] > self.row_sizes
        destination = np.where(has_majority, columns[first_of_row], -1)
        joins_partner = has_majority & (destination == np.append(destination, -1)[partner])
        return ClusterMatches(
            self.row_sizes, self.best_jaccard(), n_lost, n_gained, partner, joins_partner
        )

    def pair_matrix(self, *, adjusted: bool, rows: slice = slice(None)) -> np.ndarray:
        row_count = len(self.row_sizes)
        if row_count > MAX_PAIR_MATRIX_CLUSTERS:
            raise ValueError(
                f"The pair matrix is limited to {MAX_PAIR_MATRIX_CLUSTERS:,} reference clusters, "
                f"and there are {row_count:,}. Best Jaccard scores any number of them."
            )
        table = self.to_sparse()
        is_diagonal = np.arange(row_count)[rows, None] == np.arange(row_count)
        self_pairs = is_diagonal * self.row_sizes
        total, _, _, coclustered_in_other = self._pair_counts
        chance = np.float64(coclustered_in_other / max(total, 1))
        with np.errstate(divide="ignore", invalid="ignore"):
            together = ((table[rows] @ table.T).toarray() - self_pairs) / (
                np.outer(self.row_sizes[rows], self.row_sizes) - self_pairs
            )
            between = 1 - (together / chance if adjusted else together)
            within = (together - chance) / (1 - chance) if adjusted else together
        return np.where(is_diagonal, within, between)


def map_to_majority(codes: np.ndarray, partition: np.ndarray) -> np.ndarray:
    """Return, per cell, the most frequent of ``codes`` in its cluster of ``partition``."""
    majority = ContingencyTable(codes, partition).find_majority_rows()
    return np.append(majority, -1).astype(np.int32)[partition]


def _find_top_two(
    groups: np.ndarray, values: np.ndarray, tie_breakers: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries with each group's largest and second largest value, or -1."""
    order = np.append(np.lexsort((tie_breakers, -values, groups)), [-1, -1])
    sizes = np.bincount(groups, minlength=group_count)
    starts = np.cumsum(sizes) - sizes
    return np.where(sizes > 0, order[starts], -1), np.where(sizes > 1, order[starts + 1], -1)
