"""The scaling of genes to unit variance."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .._core.arguments import validate_boolean, validate_positive
from .._core.recipe import Parameters
from .._core.states import Source
from .._core.threads import split_range
from .._kernels.sparse_rows import transform_entries
from ._base import Stage, register
from ._cells import Cells
from ._evidence import Evidence
from ._expression import Expression, Offset

_INITIAL_MAX_VALUES = (10.0, 3.0)
"""The usual value, then one that clips some values in any dataset, so that a fit has a gradient."""
_ENTRIES_PER_BLOCK = 4_000_000


@register
@dataclass(frozen=True)
class Scale(Stage):
    """Scale each gene to unit variance, as :func:`scanpy.pp.scale` does.

    Parameters
    ----------
    max_value
        The value at which the result is clipped.
    zero_center
        Whether each gene's mean is subtracted.
    clip_below
        Whether centred values are clipped at ``-max_value`` too. Seurat clips only above.
    """

    name, title, position = "scale", "scaling", 60
    recipe_names = {"zero_center": "scale_zero_center", "max_value": "max_value"}  # noqa: RUF012

    max_value: float | None = None
    zero_center: bool = True
    clip_below: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_value is not None:
            object.__setattr__(self, "max_value", validate_positive("max_value", self.max_value))
        validate_boolean("zero_center", self.zero_center)
        validate_boolean("clip_below", self.clip_below)

    def apply(self, cells: Cells) -> Cells:
        """The centring stays an offset, so a sparse matrix stays sparse."""
        expression = cells.get_expression()
        matrix, offset = expression.copy_entries(), expression.offset
        values = Expression.from_matrix(matrix, offset)
        means, variances = values.compute_moments()
        factors = 1 / np.sqrt(np.where(variances > 0, variances, 1))
        centers = means * self.zero_center
        upper = self.max_value or np.inf
        lower = -upper if self.zero_center and self.clip_below else -np.inf
        ones = np.ones((len(cells.rows), 1))
        if isinstance(matrix, np.ndarray):
            dense = matrix if offset is None else values.copy_dense()
            dense -= centers
            dense *= factors
            values = Expression.from_matrix(np.clip(dense, lower, upper, out=dense))
        elif offset is None:
            lowers, uppers = centers * factors + lower, centers * factors + upper
            transform_entries(matrix, factors, lowers, uppers)
            shifts = np.clip(0, lowers, uppers) - centers * factors
            values = values.add_offset(Offset(ones, shifts[None])) if shifts.any() else values
        else:
            matrix.data *= factors.astype(np.float32)[matrix.indices]
            coefficients = np.vstack([offset.coefficients, -centers]) * factors
            centered = Offset(np.hstack([offset.design, ones]), coefficients)
            values = _clip_sum(matrix, centered, lower, upper)
        return cells.replace(expression=values)

    @classmethod
    def infer(cls, evidence: Evidence, cells: Cells) -> Iterator[Scale]:
        yield cls()
        for max_value in _INITIAL_MAX_VALUES:
            for options in ((True, True), (True, False), (False, True)):
                yield cls(max_value, *options, sources={"max_value": Source.FITTED})
        yield cls(zero_center=False)

    def describe(self) -> str:
        scaling = "scaling" if self.zero_center else "scaling without centring"
        return f"{scaling}, clipped at {self.max_value:g}" if self.max_value else scaling

    def list_recipe_rows(self) -> Parameters:
        rows = super().list_recipe_rows()
        if self.clip_below:
            del rows["scale.clip_below"]
        return rows


def _clip_sum(matrix: sparse.csr_matrix, offset: Offset, lower: float, upper: float) -> Expression:
    """Return ``clip(matrix + offset)`` with the same offset. ``matrix`` is overwritten."""
    design, coefficients = offset
    bounds = np.abs(design).max(axis=0) @ np.abs(coefficients)
    # Where the offset alone is within the limits, only large stored entries can exceed them.
    margins = np.where(bounds < upper, upper - bounds, np.inf).astype(np.float32)
    entries = np.flatnonzero(np.abs(matrix.data) > margins[matrix.indices])
    rows = np.searchsorted(matrix.indptr, entries, "right") - 1
    shifts = np.einsum("ij,ji->i", design[rows], coefficients[:, matrix.indices[entries]])
    matrix.data[entries] = np.clip(matrix.data[entries] + shifts, lower, upper) - shifts
    if len(columns := np.flatnonzero(bounds >= upper)):
        selected, blocks = matrix[:, columns], []
        for start, stop in split_range(len(design), max(1, _ENTRIES_PER_BLOCK // len(columns))):
            block = selected[start:stop].toarray() + design[start:stop] @ coefficients[:, columns]
            blocks.append(sparse.csr_matrix(np.clip(block, lower, upper) - block, dtype=np.float32))
        excess = sparse.vstack(blocks, format="csr")
        matrix += sparse.csr_matrix(
            (excess.data, columns[excess.indices], excess.indptr), matrix.shape
        )
    return Expression.from_matrix(matrix, offset)
