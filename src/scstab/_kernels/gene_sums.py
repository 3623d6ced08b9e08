"""Sums over each cluster's cells, gene by gene, for several partitions of the same cells.

The genes are the columns of a CSC matrix without explicit zeros. In ``groups``, runs × cells,
clusters count from 1 and a cell that is left out is 0, so that no loop needs a branch for it.
"""

import numpy as np

from .compile import kernel, step


@kernel
def compute_rank_sums(
    starts: np.ndarray, cells: np.ndarray, values: np.ndarray, groups: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return twice each cluster's centred rank sum, for columns that are sorted by value.

    That is the sum, over its cells, of the number of cells with a lower value minus the number with
    a higher one, as runs × genes × clusters. Also return each gene's sum of t³ − t over its ties of
    t cells.
    """
    n_genes, n_runs, n_cells = len(starts) - 1, len(groups), sizes[0, 1:].sum()
    sums, ties = np.empty((n_runs, n_genes, sizes.shape[1]), np.int64), np.empty(n_genes)
    balance, present = np.empty(groups.shape[1], np.int64), groups[0] > 0
    for gene in range(n_genes):
        gene_cells = cells[starts[gene] : starts[gene + 1]]
        at_zero, ties[gene] = _fill_rank_balances(
            gene_cells, values[starts[gene] : starts[gene + 1]], present, n_cells, balance
        )
        for run in range(n_runs):
            total, group = sums[run, gene], groups[run]
            for cluster in range(len(total)):
                total[cluster] = sizes[run, cluster] * at_zero
            for entry in range(len(gene_cells)):
                total[group[np.uint64(gene_cells[entry])]] += balance[entry]
    return sums, ties


@step
def _fill_rank_balances(
    cells: np.ndarray, values: np.ndarray, present: np.ndarray, n_cells: int, balance: np.ndarray
) -> tuple[int, float]:
    """Fill ``balance`` with each entry's count of lower minus higher cells, relative to a zero's.

    Return the balance of a zero and the tie term.
    """
    n_visited = below = n_negative = 0
    ties, previous = 0.0, values.dtype.type(0)
    for entry in range(len(cells)):
        below = n_visited if values[entry] != previous else below
        previous, counts = values[entry], 1 if present[np.uint64(cells[entry])] else 0
        balance[entry] = below
        ties += (
            counts * (n_visited - below) * (n_visited - below + 1)
        )  # a third of t³ − t, as t grows by one
        n_visited += counts
        n_negative += counts * (previous < 0)
    n_zero, at_zero = n_cells - n_visited, 2 * n_negative - n_visited
    n_visited = above = 0
    previous = values.dtype.type(0)
    for entry in range(len(cells) - 1, -1, -1):
        above = n_visited if values[entry] != previous else above
        previous = values[entry]
        balance[entry] += (n_zero if previous > 0 else -n_zero) - above - at_zero
        n_visited += 1 if present[np.uint64(cells[entry])] else 0
    return at_zero, 3 * ties + (float(n_zero) ** 3 - n_zero)


@kernel
def compute_moments(
    starts: np.ndarray, cells: np.ndarray, values: np.ndarray, groups: np.ndarray, n_groups: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's sum and sum of squares, as runs × genes × clusters."""
    shape = (len(groups), len(starts) - 1, n_groups)
    sums, squares = np.zeros(shape), np.zeros(shape)
    for gene in range(shape[1]):
        for run in range(shape[0]):
            for entry in range(starts[gene], starts[gene + 1]):
                cluster, value = groups[run, np.uint64(cells[entry])], np.float64(values[entry])
                sums[run, gene, cluster] += value
                squares[run, gene, cluster] += value * value
    return sums, squares
