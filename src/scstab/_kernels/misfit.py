"""Measure how far a partition is from a local optimum of modularity.

A node of strength s gains ``links - resolution * s * S(c) / S`` from cluster c, where ``links``
sums its edges into c, ``S(c)`` is c's strength without the node, and ``S`` the total.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .compile import kernel
from .graph import Graph

_BOUNDARY_MARGIN = 0.3
"""A node is on a boundary if its gain from moving exceeds minus this fraction of its strength."""
_ROUNDING = 1e-5


class Misfit(NamedTuple):
    n_moved: int
    """The number of boundary nodes that would gain by moving."""
    n_boundary: int

    @property
    def fraction(self) -> float:
        return self.n_moved / max(self.n_boundary, 1)

    @property
    def smoothed_fraction(self) -> float:
        """The posterior mean under a Beta(1, 2) prior, whose mean is a wrong recipe's misfit."""
        return (self.n_moved + 1) / (self.n_boundary + 3)

    @property
    def variance(self) -> float:
        return self.smoothed_fraction * (1 - self.smoothed_fraction) / (self.n_boundary + 3)

    def exceeds(self, other: Misfit, z_score: float, margin: float = 0) -> bool:
        """Return whether this exceeds ``other`` by ``margin`` plus ``z_score`` standard errors."""
        standard_error = (self.variance + other.variance) ** 0.5
        return self.fraction - other.fraction > margin + z_score * standard_error


class ClusterConnections:
    """The weights from each node to its adjacent clusters, computed once for all resolutions.

    ``fraction`` is the part of the clustered graph's total strength that is in ``graph``.
    """

    def __init__(self, graph: Graph, labels: np.ndarray, fraction: float = 1.0) -> None:
        self._graph, self._labels, self._fraction = graph, labels.astype(np.uint32), fraction
        self._strengths, self._inner, n_outer = _sum_edges(graph, self._labels)
        self._strengths += graph.loops
        self._totals = np.bincount(self._labels, self._strengths)
        self._total = float(self._totals.sum() / fraction) or 1.0
        self._nodes, self._others, self._links = _sum_outer_edges(
            graph, self._labels, n_outer, len(self._totals)
        )

    def with_labels(self, labels: np.ndarray) -> ClusterConnections:
        """Return the connections of another partition of the same graph."""
        return ClusterConnections(self._graph, labels, self._fraction)

    def compute_misfit(self, resolution: float) -> Misfit:
        if not len(self._nodes):
            return Misfit(0, 0)
        nodes, strengths = self._nodes, self._strengths[self._nodes]
        growth = self._totals[self._others] - self._totals[self._labels[nodes]] + strengths
        gains = (self._links - self._inner[nodes]) / strengths - resolution * growth / self._total
        best = np.maximum.reduceat(gains, np.flatnonzero(np.diff(nodes, prepend=-1)))
        return Misfit(int((best > _ROUNDING).sum()), int((best > -_BOUNDARY_MARGIN).sum()))

    def sum_between_clusters(self) -> sparse.csr_array:
        """Return the total edge weight between each pair of clusters."""
        pairs = (self._labels[self._nodes], self._others)
        return sparse.csr_array((self._links, pairs), shape=(len(self._totals),) * 2)

    @cached_property
    def min_resolution(self) -> float:
        """The resolution below which two clusters would gain modularity by joining."""
        pairs = self.sum_between_clusters().tocoo()
        expected = self._totals[pairs.row] * self._totals[pairs.col] / self._total
        return float((pairs.data / expected).max(initial=0))

    def gains_by_joining(self, resolution: float) -> bool:
        """Return whether two clusters gain by joining at ``resolution``, beyond rounding error."""
        return self.min_resolution > 1.001 * resolution

    def compute_split_gain(self, other: np.ndarray, resolution: float) -> float:
        """Return the highest modularity gain from splitting off a cluster's part in ``other``."""
        n_others = int(other.max()) + 1
        pieces, keys = pd.factorize(self._labels * np.int64(n_others) + other)
        _, within_piece, _ = _sum_edges(self._graph, pieces.astype(np.uint32))
        outer_weights = np.bincount(pieces, self._inner - within_piece)
        strengths = np.bincount(pieces, self._strengths)
        expected = strengths * (self._totals[keys // n_others] - strengths) / self._total
        return float(2 * (resolution * expected - outer_weights).max(initial=0) / self._total)


@kernel
def _sum_edges(graph: Graph, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each node's strength, its strength within its cluster, and its outer edge count."""
    strengths, inner = np.empty(len(labels), np.float64), np.empty(len(labels), np.float64)
    n_outer = np.empty(len(labels), np.uint32)
    for node in range(len(labels)):
        total, inside, n_leaving = 0.0, 0.0, 0
        for edge in range(graph.starts[node], graph.starts[node + 1]):
            is_inner = labels[graph.targets[edge]] == labels[node]
            total += graph.weights[edge]
            inside += graph.weights[edge] * is_inner
            n_leaving += not is_inner
        strengths[node], inner[node], n_outer[node] = total, inside, n_leaving
    return strengths, inner, n_outer


@kernel
def _sum_outer_edges(
    graph: Graph, labels: np.ndarray, n_outer: np.ndarray, n_clusters: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the node, adjacent cluster and weight of each such pair, sorted by node."""
    capacity = n_outer.sum()
    nodes, others = np.empty(capacity, np.int32), np.empty(capacity, np.uint32)
    links, sums = np.empty(capacity, np.float64), np.zeros(n_clusters, np.float64)
    end = 0
    for node in range(len(labels)):
        if n_outer[node] == 0:
            continue
        start = end
        for edge in range(graph.starts[node], graph.starts[node + 1]):
            other = labels[graph.targets[edge]]
            if other != labels[node]:
                if sums[other] == 0:
                    nodes[end], others[end] = node, other
                    end += 1
                sums[other] += graph.weights[edge]
        for entry in range(start, end):
            links[entry], sums[others[entry]] = sums[others[entry]], 0
    return nodes[:end], others[:end], links[:end]
