"""Harmony (Korsunsky et al. 2019; Patikas et al. 2026), in single precision.

Each round assigns the cells to soft clusters of their directions, with a penalty on clusters in
which their batch is over-represented, and then subtracts each cluster's batch effects. Products of
cells by clusters are left to BLAS, which is several times faster than scanpy's loops.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numba
import numpy as np

from .compile import kernel
from .kmeans import update_centres

_BLOCK_COUNT = 20
"""The penalties are updated after each of this many random blocks of cells."""
_ZERO, _ONE = np.float32(0), np.float32(1)
_MIN_LOGIT = np.float32(-30)
"""Smaller memberships would become subnormal in products, which is slow."""
_vectorize = numba.njit(fastmath=True, error_model="numpy", forceinline=True)
"""Unlike ``step``, it lets sums be reordered, without which they are not vectorised."""


class Variant(NamedTuple):
    """What the implementations of Harmony differ in."""

    max_iter_clustering: int
    tol_clustering: float
    tol_harmony: float
    ridge_lambda: float = 0
    """A constant ridge penalty, or 0 for ``alpha`` times a batch's expected cell count."""
    is_stabilized: bool = True
    """Whether the diversity penalty adds the expected count to the observed one."""
    lloyd_steps: int = 10
    has_fixed_centroids: bool = False
    """Whether each round starts anew from the regressions' intercepts, and keeps them."""


class Design:
    """The cells, sorted into groups that share their batch in every column of ``codes``."""

    def __init__(self, codes: np.ndarray) -> None:
        self.level_counts = codes.max(axis=0) + 1
        largest = self.level_counts.argmax()
        self.order = np.lexsort([*codes.T, codes[:, largest]])
        self.levels = codes[self.order] + (np.cumsum(self.level_counts) - self.level_counts)
        self.frequencies = (np.bincount(self.levels.ravel()) / len(codes)).astype(np.float32)
        starts = np.flatnonzero(np.diff(self.levels, axis=0, prepend=-1).any(axis=1))
        self.groups = [slice(*bounds) for bounds in pairwise([*starts, len(codes)])]
        self.outer_levels, self.outer_starts, self.outer_indices = np.unique(
            self.levels[starts, largest], return_index=True, return_inverse=True
        )
        inner = np.delete(self.levels[starts], largest, axis=1)
        self.inner_levels = np.unique(inner)
        indicators = (inner[:, :, None] == self.inner_levels).any(axis=1)
        self.inner_design = np.column_stack([np.ones(len(starts)), indicators])

    def regress_batches(
        self, coordinates: np.ndarray, memberships: np.ndarray, ridge_lambda: float, alpha: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted cells' batch effects, and each cluster's intercept.

        A cluster's normal equations are diagonal in the column with the most batches (outer), so
        only their Schur complement in the intercept and the other columns (inner) is solved.
        """
        inner = self.inner_design
        sums = np.stack([memberships[rows].T @ coordinates[rows] for rows in self.groups], axis=1)
        masses = np.stack([memberships[rows].sum(axis=0) for rows in self.groups], 1, dtype=float)
        ridge = (
            ridge_lambda + (not ridge_lambda) * alpha * masses.sum(1)[:, None] * self.frequencies
        )
        weighted = masses[:, :, None] * inner
        coupling = np.add.reduceat(weighted, self.outer_starts, axis=1)
        diagonal = coupling[:, :, :1] + ridge[:, self.outer_levels, None]
        outer_means = np.add.reduceat(sums, self.outer_starts, axis=1) / diagonal
        schur = inner.T @ weighted - coupling.mT @ (coupling / diagonal)
        penalized = np.arange(1, inner.shape[1])
        schur[:, penalized, penalized] += ridge[:, self.inner_levels]
        inner_effects = np.linalg.inv(schur) @ (inner.T @ sums - coupling.mT @ outer_means)
        outer_effects = outer_means - (coupling / diagonal) @ inner_effects
        effects = outer_effects[:, self.outer_indices] + inner[:, 1:] @ inner_effects[:, 1:]
        effects = effects.astype(np.float32)
        shifts = [memberships[rows] @ effects[:, group] for group, rows in enumerate(self.groups)]
        return np.vstack(shifts), inner_effects[:, 0].astype(np.float32)


def iterate_rounds(
    coordinates: np.ndarray,
    codes: np.ndarray,
    centroids: np.ndarray,
    variant: Variant,
    thetas: np.ndarray,
    sigma: float,
    alpha: float,
    generator: np.random.Generator,
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield without end each round's corrected coordinates, and whether it has converged."""
    design = Design(codes)
    coordinates, inverse_order = coordinates[design.order], np.argsort(design.order)
    thetas = np.repeat(thetas, design.level_counts).astype(np.float32)
    directions = normalize_rows(coordinates)
    logits, memberships = np.zeros((2, len(codes), len(centroids)), np.float32)
    observed = np.zeros((len(thetas), len(centroids)), np.float32)

    def assign(centroids: np.ndarray | None, exponents: np.ndarray) -> float:
        """Update the memberships, and return the objective divided by ``sigma``."""
        if centroids is not None:
            np.matmul(directions, normalize_rows(centroids).T * np.float32(2 / sigma), out=logits)
        blocks = generator.integers(_BLOCK_COUNT, size=len(codes), dtype=np.uint8)
        cost = _assign_blocks(
            *(logits, memberships, observed, design.levels, design.frequencies, exponents),
            *(variant.is_stabilized, np.argsort(blocks, kind="stable"), np.bincount(blocks)),
        )
        expected = np.outer(design.frequencies, observed.sum(axis=0) / codes.shape[1])
        ratios = observed + variant.is_stabilized * expected + 1
        ratios /= (1 + variant.has_fixed_centroids) * expected + 1
        return cost + len(codes) * 2 / sigma + float(thetas @ np.vecdot(observed, np.log(ratios)))

    previous = assign(centroids, 0 * thetas)
    while True:
        costs: list[float] = []
        while len(costs) < variant.max_iter_clustering and (
            len(costs) < 4 or costs[-4] - costs[-1] >= variant.tol_clustering * sum(costs[-4:-1])
        ):
            moved = None if variant.has_fixed_centroids else memberships.T @ directions
            costs.append(assign(moved, thetas))
        shifts, intercepts = design.regress_batches(
            coordinates, memberships, variant.ridge_lambda, alpha
        )
        corrected = coordinates - shifts
        yield corrected[inverse_order], previous - costs[-1] < variant.tol_harmony * abs(previous)
        directions, previous = normalize_rows(corrected), costs[-1]
        if variant.has_fixed_centroids:
            assign(intercepts, 0 * thetas)


def normalize_rows(values: np.ndarray) -> np.ndarray:
    return values / np.sqrt(np.maximum(np.vecdot(values, values), 1e-30))[:, None]


def find_centroids(
    coordinates: np.ndarray, count: int, lloyd_steps: int, generator: np.random.Generator
) -> np.ndarray:
    """Return unit centroids from k-means++ and Lloyd's algorithm, on at most 50 cells for each."""
    sample = normalize_rows(coordinates[generator.permutation(len(coordinates))[: 50 * count]])
    columns, distances = sample.T.copy(), np.full(len(sample), 2, np.float32)
    centroids = np.empty((count, len(columns)), np.float32)
    for centroid, uniform in zip(centroids, generator.random(count, np.float32), strict=True):
        cumulative = distances.cumsum()
        centroid[:] = sample[cumulative[:-1].searchsorted(uniform * cumulative[-1])]
        np.minimum(distances, 1 - centroid @ columns, out=distances)
    for _ in range(lloyd_steps):
        groups = (sample @ centroids.T - np.vecdot(centroids, centroids) / 2).argmax(axis=1)
        update_centres(sample, np.arange(len(sample)), groups, centroids)
    return normalize_rows(centroids)


@kernel
def _assign_blocks(
    logits: np.ndarray,
    memberships: np.ndarray,
    observed: np.ndarray,
    levels: np.ndarray,
    frequencies: np.ndarray,
    thetas: np.ndarray,
    is_stabilized: bool,
    order: np.ndarray,
    block_sizes: np.ndarray,
) -> float:
    """Update each block given the others, and return the sum of ``r * (log(r) - logit)``."""
    penalties, cost, start = np.empty_like(observed), 0.0, 0
    for block_size in block_sizes:
        for cell in order[start : start + block_size]:
            _add_counts(observed, levels[cell], memberships[cell], -_ONE)
        for k in range(observed.shape[1]):
            size = observed[:, k].sum() / np.float32(levels.shape[1])
            for level in range(len(observed)):
                expected = frequencies[level] * size
                count = observed[level, k] + (expected if is_stabilized else _ZERO)
                penalties[level, k] = thetas[level] * math.log((expected + _ONE) / (count + _ONE))
        for cell in order[start : start + block_size]:
            cost += _assign_cell(memberships[cell], logits[cell], levels[cell], penalties)
            _add_counts(observed, levels[cell], memberships[cell], _ONE)
        start += block_size
    return cost


@_vectorize
def _add_counts(
    observed: np.ndarray, levels: np.ndarray, row: np.ndarray, sign: np.float32
) -> None:
    for level in levels:
        for k in range(len(row)):
            observed[level, k] = max(observed[level, k] + sign * row[k], _ZERO)


@_vectorize
def _assign_cell(
    row: np.ndarray, logits: np.ndarray, levels: np.ndarray, penalties: np.ndarray
) -> float:
    """Set ``row`` to the softmax of the penalised logits, and return the cell's cost."""
    for k in range(len(row)):
        row[k] = logits[k] + penalties[levels[0], k]
    for level in levels[1:]:
        for k in range(len(row)):
            row[k] += penalties[level, k]
    highest, total, penalty = row[0], _ZERO, _ZERO
    for k in range(len(row)):
        highest = max(highest, row[k])
    for k in range(len(row)):
        weight = _compute_exp(max(row[k] - highest, _MIN_LOGIT))
        total += weight
        penalty += weight * (row[k] - logits[k])
        row[k] = weight
    for k in range(len(row)):
        row[k] /= total
    return penalty / total - highest - math.log(total)


@_vectorize
def _compute_exp(value: np.float32) -> np.float32:
    """Return a Padé approximant of ``exp(value / 32)`` to the 32nd power, which vectorises."""
    even, odd = np.float32(12 * 32**2) + value * value, np.float32(6 * 32) * value
    result = (even + odd) / (even - odd)
    for _ in range(5):
        result *= result
    return result
