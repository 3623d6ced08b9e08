"""Compare a candidate input of PCA with the stored components."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._core.states import Source
from ..stages import PCA, Cells
from .stored import VAR_NUMBER, PCARecord

ROUNDING_ERROR = 3e-5
"""The relative error of float32 components up to which a candidate reproduces them."""
_MAX_COMPONENT_CORRELATION = 0.01
_LEADING_COMPONENT_COUNT = 5
_AMPLITUDE_WEIGHT = 0.1
"""A wrong overall factor counts less than a wrong direction, since a parameter may correct it."""
_COLLAPSED_WEIGHT = 0.2
"""For one component that has lost its variance, as that of a small, removed cluster does."""
_EIGENVALUE_TOLERANCE, _SOLVER_TOLERANCE = 5e-4, 0.25
"""The relative error of a component's variance, after an exact solver and an approximate one."""
_POWER_EXPONENT = 9
"""scikit-learn's randomized solver multiplies by the matrix at least this often."""
_MIN_MATCH_CORRELATION = 0.99
_SPARE_COMPONENT_COUNT = 4
"""The number of dropped components that are found if the loadings do not show them."""


class ConfirmedPCA(NamedTuple):
    stage: PCA
    is_exact: bool
    has_removed_cells: bool = False


@dataclass(frozen=True, eq=False)
class StoredComponents:
    """The principal components that the user computed."""

    coordinates: np.ndarray
    """The leading columns that must be reproduced."""
    width: int
    """The number of stored columns."""
    record: PCARecord
    is_overwritten: bool = False
    """Whether ``coordinates`` were corrected, so that only the record verifies a candidate."""
    is_randomized: bool = False
    """Whether a candidate gets the tolerance of a randomized solver."""
    is_estimated: bool = False
    """Whether ``coordinates`` are the projection of a candidate that only approaches the record."""

    @cached_property
    def _centered(self) -> np.ndarray:
        return _center(self.coordinates)

    @cached_property
    def is_centered(self) -> bool:
        means = self.coordinates.mean(axis=0, dtype=float)
        return bool(
            np.linalg.norm(means) <= ROUNDING_ERROR * self._centered.std() * len(means) ** 0.5
        )

    @property
    def is_modified(self) -> bool:
        """Whether the coordinates cannot be those of a PCA of exactly these cells."""
        is_orthogonal = has_uncorrelated_columns(self.coordinates[:, :_LEADING_COMPONENT_COUNT])
        return not is_orthogonal or bool(self.record.zero_center and not self.is_centered)

    @property
    def has_removed_cells(self) -> bool:
        """Whether the PCA had more cells, provided that some input gives the coordinates."""
        return self.is_estimated or (self.is_modified and not self.is_centered)

    def project(self, cells: Cells) -> np.ndarray:
        """Return the components of ``cells`` on the loadings, in the stored order and signs."""
        return self._align(self._project_all(cells))[0]

    def compute_residuals(self, cells: Cells) -> np.ndarray:
        """Return a vector whose norm is the candidate's relative error, up to an offset."""
        if self.is_overwritten:
            return self._compare_variances(cells)
        projection, indices, signs = self._align(self._project_all(cells))
        residuals = _subtract(_center(projection), self._centered)
        if not self.is_randomized:
            return residuals
        # A randomized solver gives L = XᵀS / SᵀS to rounding, and S = XL up to an error that its
        # power iterations reduce for each component. Only that error shows an omitted regression.
        norms = np.linalg.norm(self._centered, axis=0)
        errors = np.linalg.norm(_center(projection) - self._centered, axis=0) / norms
        if (errors > ROUNDING_ERROR + (norms.min() / norms) ** _POWER_EXPONENT).any():
            return residuals
        return _subtract(
            self._derive_loadings(cells), self._get_loadings(cells)[:, indices] * signs
        )

    def _compare_variances(self, cells: Cells) -> np.ndarray:
        """Return the residuals of the covariance of ``cells`` on the loadings, from the record."""
        assert self.record.variances is not None
        projection = _center(self._project_all(cells)[:, : self.coordinates.shape[1]])
        covariance = projection.T @ projection / (len(projection) - 1)
        variances = self.record.variances[: len(covariance)]
        ratios, weights = covariance.diagonal() / variances, np.ones(len(variances))
        if ratios.min() < np.median(ratios) / 2:
            weights[ratios.argmin()] = _COLLAPSED_WEIGHT
        return _subtract(covariance * np.outer(weights, weights), np.diag(variances * weights**2))

    def confirm(self, cells: Cells, *, is_approximate: bool = False) -> ConfirmedPCA | None:
        """Return the PCA of ``cells`` if a replay gives the stored components, in their order."""
        projection, indices, _ = self._align(self._project_all(cells))
        zero_center, source = self.record.zero_center, Source.RECORDED
        if zero_center is None:
            offsets = (projection - self.coordinates).mean(axis=0, dtype=float)
            is_uncentered = np.abs(offsets).max() <= ROUNDING_ERROR * np.abs(projection).max()
            zero_center = self.is_centered or not is_uncentered
            source = Source.ASSUMED if self.is_centered and is_uncentered else Source.INFERRED
        has_removed_cells = (
            is_approximate or self.is_estimated or (zero_center and not self.is_centered)
        )
        is_exact, has_loadings = False, self.record.loadings is not None
        if not has_removed_cells:
            count = int(indices.max()) + 1 + _SPARE_COMPONENT_COUNT
            replayed = np.asarray(PCA(count, zero_center).apply(cells).coordinates, float)
            if (found := self._match_replay(replayed, indices)) is None:
                return None
            indices, is_exact = found
        if (np.diff(indices) <= 0).any() or not (is_exact or has_loadings):
            return None
        drop = sorted(set(range(indices[-1])) - set(indices.tolist()))
        recorded = [
            x.shape[-1] for x in (self.record.loadings, self.record.variances) if x is not None
        ]
        sources = dict.fromkeys(("drop", "n_genes"), Source.INFERRED) | {"zero_center": source}
        n_comps = max([self.width + len(drop), *recorded])
        sources["n_comps"] = Source.INFERRED if n_comps in recorded else Source.FITTED
        gene_count = len(cells.drop_unselected_genes().var_names)
        stage = PCA(n_comps, zero_center, tuple(drop), gene_count, sources=sources)
        return ConfirmedPCA(stage, is_exact, has_removed_cells)

    def _match_replay(
        self, replayed: np.ndarray, expected: np.ndarray
    ) -> tuple[np.ndarray, bool] | None:
        """Return each stored component's index in ``replayed``, and whether the solver was exact.

        The stored components lie in the span of the input, so they are its leading ones if they
        have its leading eigenvalues. Unlike the vectors, those are well conditioned.
        """
        stored = self.coordinates.astype(float)
        variances, eigenvalues = np.square(stored).sum(axis=0), np.square(replayed).sum(axis=0)
        if expected.max() >= len(eigenvalues):
            return None
        correlations = np.abs(stored.T @ replayed) / np.sqrt(
            np.outer(variances, eigenvalues) + 1e-30
        )
        is_resolved = correlations.max(axis=1) > _MIN_MATCH_CORRELATION
        differences = np.abs(variances[:, None] - eigenvalues)
        is_equal = differences <= _EIGENVALUE_TOLERANCE * eigenvalues + 1e-7 * eigenvalues[0]
        rows, indices = np.arange(len(expected)), expected.copy()
        for row in rows:  # a dropped component shifts all later ones
            if is_resolved[row] and not is_equal[row, indices[row]]:
                shift = correlations[row].argmax() - indices[row]
                indices[row:] = np.clip(indices[row:] + shift, 0, len(eigenvalues) - 1)
        if is_equal[rows, indices].all():
            return indices, True
        is_near = differences[rows, expected] <= _SOLVER_TOLERANCE * eigenvalues[expected]
        return (expected, False) if is_near.all() and (indices == expected).all() else None

    def _project_all(self, cells: Cells) -> np.ndarray:
        values = cells.drop_unselected_genes().get_expression()
        if self.record.loadings is None:
            return values.multiply(self._derive_loadings(cells))
        return values.multiply(self._get_loadings(cells))

    def _get_loadings(self, cells: Cells) -> np.ndarray:
        """Return the loadings of the current genes, for each component that may have been kept."""
        loadings, var = self.record.loadings, cells.drop_unselected_genes().var
        assert loadings is not None
        assert var is not None
        count = loadings.shape[1] - self.width + self.coordinates.shape[1]
        numbers = var[VAR_NUMBER].to_numpy(int)
        return loadings[numbers - 1, :count] * (numbers > 0)[:, None]

    def _derive_loadings(self, cells: Cells) -> np.ndarray:
        """The loadings of the components S of the input X are XᵀS / SᵀS."""
        components = self._centered if self.is_centered else self.coordinates
        products = cells.drop_unselected_genes().get_expression().multiply_transposed(components)
        return products / np.maximum(np.square(components, dtype=float).sum(axis=0), 1e-30)

    def _align(self, projection: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the columns that match the stored ones, with their indices and their signs."""
        indices, centered = np.arange(self.coordinates.shape[1]), _center(projection)
        if self.is_overwritten:
            return projection[:, indices], indices, np.ones(len(indices))
        products = self._centered.T @ centered / (np.linalg.norm(centered, axis=0) + 1e-30)
        if projection.shape[1] > len(indices):
            indices = np.abs(products).argmax(axis=1)
        signs = np.where(products[np.arange(len(indices)), indices] < 0, -1, 1).astype(np.float32)
        return projection[:, indices] * signs, indices, signs


def has_uncorrelated_columns(coordinates: np.ndarray) -> bool:
    """Return whether the columns are orthogonal, as those of a PCA of the same cells are."""
    products = coordinates.T @ coordinates
    norms = np.sqrt(products.diagonal())
    limits = _MAX_COMPONENT_CORRELATION * np.outer(norms, norms)
    return bool((np.abs(np.triu(products, 1)) <= limits).all())


def _center(coordinates: np.ndarray) -> np.ndarray:
    return coordinates - coordinates.mean(axis=0, dtype=float)


def _subtract(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the difference of the directions, followed by that of the logarithms of the norms."""
    norms = np.linalg.norm(actual), np.linalg.norm(expected)
    directions = actual / norms[0] - expected / norms[1]
    return np.append(directions, _AMPLITUDE_WEIGHT * np.log(norms[0] / norms[1]))
