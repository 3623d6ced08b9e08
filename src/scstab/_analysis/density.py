"""The minimum of the cell density between two clusters."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import xlogy

_SHRINKAGE = 0.1
_BIN_WIDTH = 0.025
_BINS_BETWEEN_MEANS, _BINS_OUTSIDE = 40, 40
_WINDOW_BINS = (12, 16, 24)
"""0.3 to 0.6 of the distance between the means. Narrower ones detect sampling noise."""


class ClusterMoments(NamedTuple):
    mean: np.ndarray
    residuals: np.ndarray
    scatter: np.ndarray

    @classmethod
    def fit(cls, coordinates: np.ndarray) -> ClusterMoments:
        mean = coordinates.mean(axis=0, dtype=np.float64).astype(coordinates.dtype)
        residuals = coordinates - mean
        return cls(mean, residuals, residuals.T @ residuals)


class DensityMinimum(NamedTuple):
    """The cell counts of two windows of equal width, or arrays of such counts."""

    middle: Any
    side: Any
    """The smaller of the highest counts on the left and on the right."""

    @property
    def ratio(self) -> Any:
        return self.middle / np.where(self.side, self.side, np.nan)

    @property
    def upper_ratio(self) -> Any:
        """The ratio plus one standard error, since the lowest of many windows is biased low."""
        return self.ratio * np.exp(np.sqrt(1 / (self.middle + 0.5) + 1 / (self.side + 0.5)))

    @property
    def z_score(self) -> Any:
        """The signed root deviance of two Poisson counts, which is also valid for zero."""
        middle, side, total = self.middle, self.side, self.middle + self.side
        deviance = 2 * (xlogy(side, side) + xlogy(middle, middle) - xlogy(total, total / 2))
        return np.sign(side - middle) * np.sqrt(np.maximum(deviance, 0))


def project_on_discriminant(
    first: ClusterMoments, second: ClusterMoments, other_coordinates: np.ndarray
) -> np.ndarray:
    """Return positions on the shrunken linear discriminant, with the two means at 0 and 1.

    Each cell of the two clusters is projected on the discriminant fitted without it. Otherwise any
    two sets of cells would look separated in many dimensions.
    """
    scatter, shift = first.scatter + second.scatter, second.mean - first.mean
    ridge = _SHRINKAGE * np.trace(scatter) / len(shift) + 1e-6 * (shift @ shift)
    precision = np.linalg.inv(scatter + ridge * np.eye(len(shift), dtype=shift.dtype))
    return np.concatenate(
        [
            _project_leave_one_out(first.residuals, shift, precision),
            1 - _project_leave_one_out(second.residuals, -shift, precision),
            (other_coordinates - first.mean) @ (precision @ shift) / (shift @ precision @ shift),
        ]
    )


def _project_leave_one_out(
    residuals: np.ndarray, shift: np.ndarray, precision: np.ndarray
) -> np.ndarray:
    """Remove each cell from its cluster's mean and from the scatter, by Sherman-Morrison."""
    mean_step = 1 / (len(residuals) - 1)
    whitened = residuals @ precision
    leverage, projection = np.einsum("ij,ij->i", whitened, residuals), whitened @ shift
    adjusted = projection + mean_step * leverage
    inflation = (1 + mean_step) / (1 - (1 + mean_step) * leverage)
    distance = shift @ precision @ shift + mean_step * (projection + adjusted)
    distance += inflation * adjusted**2
    return (1 + mean_step) * adjusted * (1 + inflation * leverage) / distance


def find_density_minimum(positions: np.ndarray) -> DensityMinimum:
    """Return the window between the means whose count is most significantly below both sides'."""
    bin_count = _BINS_BETWEEN_MEANS + 2 * _BINS_OUTSIDE
    edges = (np.arange(bin_count + 1) - _BINS_OUTSIDE) * _BIN_WIDTH
    cumulative_counts = np.searchsorted(np.sort(positions), edges)
    candidates = []
    for width in _WINDOW_BINS:
        counts = cumulative_counts[width:] - cumulative_counts[:-width]
        starts = _BINS_OUTSIDE + np.arange(_BINS_BETWEEN_MEANS - width + 1)
        left = np.maximum.accumulate(counts)[starts - width]
        right = np.maximum.accumulate(counts[::-1])[::-1][starts + width]
        candidates.append([counts[starts], np.minimum(left, right)])
    middle, side = np.concatenate(candidates, axis=1)
    best = DensityMinimum(middle, side).z_score.argmax()
    return DensityMinimum(int(middle[best]), int(side[best]))
