"""The stages that remove covariates and batches from the expression values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import orth

from .._core.arguments import validate_list, validate_string
from .._core.errors import UnsupportedError
from .._core.messages import join_words
from ._base import Stage, register
from ._cells import Cells
from ._evidence import Evidence
from ._expression import Expression, Offset
from ._harmony import encode_batches

_MAX_REMAINING_SHARE = 0.3
"""A column may have been removed if the components keep less than this of their relation to it."""
_MAX_COVARIATE_COUNT, _MAX_COMBAT_TRIALS = 8, 3
_COMBAT_TOLERANCE = 1e-4


@register
@dataclass(frozen=True)
class RegressOut(Stage):
    """Replace each gene by its residuals, as :func:`scanpy.pp.regress_out` does.

    Parameters
    ----------
    keys
        The ``.obs`` columns. A column of labels has one coefficient for each label.
    """

    name, title, position = "regress_out", "regression", 40

    keys: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(
            self, "keys", tuple(validate_list("keys", self.keys or (), validate_string))
        )

    def apply(self, cells: Cells) -> Cells:
        """The fitted values stay a low-rank offset, so a sparse matrix stays sparse."""
        values = cells.get_expression().evaluate()
        basis = _compute_basis([cells.read_column(key) for key in self.keys], len(cells.rows))
        design = np.column_stack([np.full(len(basis), len(basis) ** -0.5), basis])
        offset = Offset(design, -values.multiply_transposed(design).T)
        return cells.replace(expression=values.add_offset(offset))

    @classmethod
    def infer(cls, evidence: Evidence, cells: Cells) -> Iterator[RegressOut]:
        """Yield the columns to which the stored components are most nearly orthogonal."""
        names = _rank_removed_columns(
            evidence, cells, {*evidence.numeric_columns, *evidence.batch_columns}
        )
        keys: list[str] = []
        for name in names[:_MAX_COVARIATE_COUNT]:
            if name not in evidence.numeric_columns:  # scanpy takes labels only on their own
                yield cls((name,))
            elif _compute_basis(
                [evidence.obs[key] for key in (*keys, name)], len(cells.rows)
            ).shape[1] > len(keys):
                keys.append(name)
                yield cls(tuple(sorted(keys, key=list(evidence.obs).index)))
            elif len(keys) > 0:  # an equivalent column makes the choice ambiguous
                yield from (cls(tuple(name if key == old else key for key in keys)) for old in keys)

    def describe(self) -> str:
        return f"regression on {join_words(self.keys)}"

    def list_columns(self) -> list[str]:
        return list(self.keys)


@register
@dataclass(frozen=True)
class Combat(Stage):
    """Correct each gene's mean and variance in each batch, as :func:`scanpy.pp.combat` does.

    Parameters
    ----------
    key
        The ``.obs`` column of the batches.
    covariates
        The ``.obs`` columns whose effects are kept.
    """

    name, title, position = "combat", "ComBat", 50

    key: str
    covariates: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_string("key", self.key)
        covariates = validate_list("covariates", self.covariates or None, validate_string)
        object.__setattr__(self, "covariates", tuple(covariates))

    def apply(self, cells: Cells) -> Cells:
        """Unlike in scanpy, the shifts are an offset, so a sparse matrix stays sparse."""
        codes = encode_batches(cells.read_column(self.key))
        sizes = np.bincount(codes)
        if len(sizes) == 1:
            return cells
        if sizes.min() < 2:
            raise UnsupportedError(
                f"ComBat needs two cells in each batch, but a run has one in a batch of "
                f"{self.key!r}. Remove that batch."
            )
        values, indicators = cells.get_expression().evaluate(), np.eye(len(sizes))[codes]
        basis = _compute_basis([cells.read_column(name) for name in self.covariates], len(codes))
        design = np.hstack([indicators, basis])
        effects = np.linalg.lstsq(design.T @ design, values.multiply_transposed(design).T)[0]
        grand_means = sizes @ effects[: len(sizes)] / len(codes)
        kept = (
            np.column_stack([np.ones(len(codes)), basis]),
            np.vstack([grand_means, effects[len(sizes) :]]),
        )
        residuals = values.add_offset(Offset(kept[0], -kept[1]))
        moments = [
            residuals.select_rows(codes == code).compute_moments() for code in range(len(sizes))
        ]
        means, variances = np.array(moments).transpose(1, 0, 2)
        deviations = np.sqrt((sizes - 1) @ variances / len(codes))
        inverses = np.divide(1, deviations, out=np.zeros(len(deviations)), where=deviations > 0)
        batches = zip(sizes.tolist(), means * inverses, variances * inverses**2, strict=True)
        estimates = [_shrink_batch_effects(*batch) for batch in batches]
        shifts, factors = np.array(estimates).transpose(1, 0, 2)
        corrected = _scale_batches(residuals, codes, factors)
        corrected = corrected.add_offset(Offset(indicators, -shifts * factors * deviations))
        return cells.replace(expression=corrected.add_offset(Offset(*kept)))

    @classmethod
    def infer(cls, evidence: Evidence, cells: Cells) -> Iterator[Combat]:
        """Yield the finest columns between whose groups the stored components hardly differ."""
        names = _rank_removed_columns(evidence, cells, set(evidence.batch_columns))
        return (cls(name) for name in names[:_MAX_COMBAT_TRIALS])

    def describe(self) -> str:
        kept = f", keeping {join_words(self.covariates)}" if self.covariates else ""
        return f"ComBat (Johnson et al. 2007) by {self.key}{kept}"

    def list_columns(self) -> list[str]:
        return [self.key, *self.covariates]


def _shrink_batch_effects(
    size: int, means: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the empirical Bayes shifts and factors of one batch of standardised values.

    The iteration stops where scanpy's does, so that the two agree to rounding.
    """
    prior_mean, prior_variance = means.mean(), means.var()
    center, spread = variances.mean(), variances.var(ddof=1)
    shape, scale = 2 + center**2 / spread, center + center**3 / spread
    current, change = np.array([means, variances]), 1.0
    while change > _COMBAT_TOLERANCE:
        previous, weight = current, prior_variance * size
        shifts = (weight * means + previous[1] * prior_mean) / (weight + previous[1])
        squares = (size - 1) * variances + size * np.square(means - shifts)
        current = np.array([shifts, (squares / 2 + scale) / (size / 2 + shape - 1)])
        with np.errstate(divide="ignore", invalid="ignore"):
            change = (np.abs(current - previous) / previous).max()
    return current[0], current[1] ** -0.5


def _scale_batches(values: Expression, codes: np.ndarray, factors: np.ndarray) -> Expression:
    """Multiply each value by the factor of its batch and its gene."""
    assert values.offset is not None
    matrix, (design, coefficients) = values.copy_entries(), values.offset
    if isinstance(matrix, np.ndarray):
        matrix *= factors.astype(np.float32)[codes]
    else:
        matrix.data *= factors[np.repeat(codes, np.diff(matrix.indptr)), matrix.indices]
    designs = [design * (codes == code)[:, None] for code in range(len(factors))]
    offset = Offset(np.hstack(designs), np.vstack([coefficients * row for row in factors]))
    return Expression.from_matrix(matrix, offset)


def _compute_basis(columns: list[pd.Series], cell_count: int) -> np.ndarray:
    """Return an orthonormal basis of the centred columns, with labels as indicators."""
    if missing := [column.name for column in columns if column.isna().any()]:
        raise ValueError(f"The covariate {missing[0]!r} has missing values. Fill them, or omit it.")
    blocks = [x if x.dtype.kind in "fiub" else pd.get_dummies(pd.factorize(x)[0]) for x in columns]
    design = np.column_stack([np.ones(cell_count), *(block.to_numpy(float) for block in blocks)])
    design = design[:, np.ptp(design, axis=0) > 0]
    return (
        orth((design - design.mean(axis=0)) / design.std(axis=0), 1e-6) if design.size else design
    )


def _rank_removed_columns(evidence: Evidence, cells: Cells, names: set[str]) -> list[str]:
    """Return the columns that explain the stored components far less than those of ``cells``."""
    stored, current = (
        _compute_explained_variances(evidence, coordinates, names)
        for coordinates in (evidence.coordinates, evidence.project(cells))
    )
    shares = {name: stored[name] / current[name] for name in stored if current[name] > 0}
    return sorted((x for x in shares if shares[x] < _MAX_REMAINING_SHARE), key=shares.__getitem__)


def _compute_explained_variances(
    evidence: Evidence, coordinates: np.ndarray, names: set[str]
) -> dict[str, float]:
    """Return the sum of the components' R² on each column, times a constant of that column."""
    centered = coordinates - coordinates.mean(axis=0, dtype=float)
    centered /= np.maximum(centered.std(axis=0), 1e-30)
    variances = {}
    for name in filter(names.__contains__, evidence.obs):
        if name in evidence.numeric_columns:
            variances[name] = np.square(evidence.numeric_columns[name] @ centered).sum()
        else:
            codes = evidence.batch_columns[name]
            sums = (
                sparse.csr_matrix((np.ones(len(codes)), (codes, np.arange(len(codes))))) @ centered
            )
            variances[name] = np.square(sums).sum(axis=1) @ (1 / np.bincount(codes))
    return variances
