"""Scores of two partitions, for labels of any type."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .._core.labels import factorize_labels
from ._contingency import ContingencyTable


@dataclass(frozen=True)
class Agreement:
    """Every score of one pair of partitions, as :func:`agreement` returns them."""

    n_cells: int
    """The number of cells with a label in both."""
    rand: float
    """See :func:`rand`."""
    ari: float
    """See :func:`ari`."""
    cell_stability: np.ndarray
    """See :func:`cell_stability`."""
    ecs: np.ndarray
    """See :func:`ecs`."""
    best_jaccard: pd.Series
    """See :func:`best_jaccard`."""


def agreement(reference: ArrayLike, other: ArrayLike) -> Agreement:
    """Return every score of two partitions, from one contingency table.

    Parameters
    ----------
    reference, other
        One label per cell, matched by position. A cell whose label is missing in either is left
        out and scores NaN. Any other value is a cluster, ``-1`` too.

    Examples
    --------
    >>> scores = agreement([0, 1, 1, 0, 2, 1], [0, 1, 1, 0, 2, 2])
    >>> scores.rand, round(scores.ari, 3)
    (0.8, 0.444)
    """
    table, clusters = _build_table(reference, other)
    return Agreement(
        table.n_cells,
        table.rand(),
        table.ari(),
        table.cell_stability(),
        table.cell_ecs(),
        _compute_best_jaccard(table, clusters),
    )


def cell_stability(reference: ArrayLike, other: ArrayLike) -> np.ndarray:
    """Return the share of each cell's together-or-apart relations that are kept.

    For a cell in a reference cluster of ``a`` cells and another cluster of ``b``, with ``c`` in
    both and ``n`` in all, it is ``1 - (a + b - 2c) / (n - 1)``. Its mean is the Rand index.

    Examples
    --------
    >>> cell_stability(list("aaabbb"), list("xxyyyy"))
    array([0.8, 0.8, 0. , 0.8, 0.8, 0.8])
    """
    return _build_table(reference, other)[0].cell_stability()


def ecs(reference: ArrayLike, other: ArrayLike) -> np.ndarray:
    """Return each cell's element-centric similarity, ``c / max(a, b)`` (Gates et al. 2019).

    Unlike :func:`cell_stability`, it is low when a small cluster merges into a large one.

    Examples
    --------
    >>> ecs([0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 2, 2]).round(2)
    array([0.5 , 0.33, 0.67, 0.67, 1.  , 1.  ])
    """
    return _build_table(reference, other)[0].cell_ecs()


def rand(reference: ArrayLike, other: ArrayLike) -> float:
    """Return the Rand index: the share of cell pairs that both partitions join or separate.

    Examples
    --------
    >>> rand([0, 1, 1, 0, 2, 1], [0, 1, 1, 0, 2, 2])
    0.8
    """
    return _build_table(reference, other)[0].rand()


def ari(reference: ArrayLike, other: ArrayLike) -> float:
    """Return the adjusted Rand index, ``(index - expected) / (largest - expected)``.

    As Hubert and Arabie (1985) define it: 0 at chance, and 1 for any identical partitions.

    Examples
    --------
    >>> ari([0, 0, 1, 1], [0, 1, 0, 1])
    -0.5
    """
    return _build_table(reference, other)[0].ari()


def best_jaccard(reference: ArrayLike, other: ArrayLike) -> pd.Series:
    """Return each reference cluster's largest Jaccard index, ``c / (a + b - c)`` (Hennig 2007).

    A cluster with no cell in the other partition scores NaN.

    Examples
    --------
    >>> best_jaccard(list("aaabbb"), list("xxyyyy")).round(2).to_dict()
    {'a': 0.67, 'b': 0.75}
    """
    return _compute_best_jaccard(*_build_table(reference, other))


def pair_matrix(reference: ArrayLike, other: ArrayLike, *, adjusted: bool = False) -> pd.DataFrame:
    """Return how well each reference cluster, and each boundary between two, is kept.

    The diagonal is the share of a cluster's own pairs that are still together. Elsewhere it is the
    share of the pairs between two clusters that are still apart. Without pairs it is NaN.

    Parameters
    ----------
    reference, other
        One label per cell. The reference may have up to 2,000 clusters.
    adjusted
        Adjust for ``p``, the share of all pairs that ``other`` puts together. The diagonal becomes
        ``(together - p) / (1 - p)``, and the rest ``1 - together / p``.

    Examples
    --------
    >>> pair_matrix(list("aaabbb"), list("xxyyyy")).round(2)
          a     b
    a  0.33  0.67
    b  0.67  1.00
    """
    table, clusters = _build_table(reference, other)
    matrix = pd.DataFrame(table.pair_matrix(adjusted=adjusted), clusters, clusters)
    return matrix.iloc[_argsort_labels(clusters), _argsort_labels(clusters)]


def _build_table(reference: Any, other: Any) -> tuple[ContingencyTable, pd.Index]:
    (codes, clusters), (other_codes, _) = factorize_labels(reference), factorize_labels(other)
    if len(codes) != len(other_codes):
        raise ValueError(
            f"The partitions label {len(codes):,} and {len(other_codes):,} cells. Give both one "
            "label per cell in the same order, with NaN for a cell that one of them lacks."
        )
    table = ContingencyTable(codes, other_codes)
    if not table.n_cells:
        raise ValueError("No cell has a label in both partitions, so there is nothing to compare.")
    return table, pd.Index(clusters).infer_objects()


def _compute_best_jaccard(table: ContingencyTable, clusters: pd.Index) -> pd.Series:
    return pd.Series(table.best_jaccard(), clusters, name="jaccard").iloc[_argsort_labels(clusters)]


def _argsort_labels(clusters: pd.Index) -> np.ndarray:
    # Unlike argsort, factorize can also sort a mix of numbers and strings.
    return np.argsort(pd.factorize(clusters, sort=True)[0])
