"""Principal component analysis."""

from dataclasses import dataclass, replace

import numpy as np

from .._core.arguments import validate_boolean, validate_integer, validate_list
from .._core.messages import format_count, join_words
from .._core.threads import SERIAL_BLAS
from .._kernels.principal_components import (
    compute_column_means,
    compute_principal_axes,
    create_gram_operator,
    find_leading_eigenvectors,
)
from ._base import Stage, register
from ._cells import Cells
from ._expression import Expression

_MIN_ITERATED_COLUMNS = 256


@register
@dataclass(frozen=True)
class PCA(Stage):
    """Compute principal components, as :func:`scanpy.pp.pca` does with an exact solver.

    Parameters
    ----------
    n_comps
        The number of components, including those in ``drop``.
    zero_center
        Whether each gene's mean is subtracted.
    drop
        The indices, from 0, of the components that are removed afterwards.
    n_genes
        The number of genes in the reference's PCA. It is reported, and affects no run.
    """

    name, title, position = "pca", "PCA", 70
    recipe_names = {"n_comps": "n_comps", "zero_center": "pca_zero_center", "n_genes": "n_genes"}  # noqa: RUF012

    n_comps: int = 50
    zero_center: bool = True
    drop: tuple[int, ...] = ()
    n_genes: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("n_comps", self.n_comps)
        validate_boolean("zero_center", self.zero_center)
        drop = None if self.drop == () else self.drop
        indices = validate_list("drop", drop, lambda name, x: validate_integer(name, x, 0))
        object.__setattr__(self, "drop", tuple(sorted(indices)))
        if not self.list_kept_indices():
            raise ValueError(f"drop removes all {self.n_comps} components. Raise n_comps.")

    @property
    def width(self) -> int:
        """The number of components that are kept."""
        return len(self.list_kept_indices())

    def list_effective_parameters(self) -> list[str]:
        return [name for name in self.parameters if name != "n_genes"]

    def list_kept_indices(self) -> list[int]:
        """Return the indices of the components that are not dropped."""
        return [index for index in range(self.n_comps) if index not in self.drop]

    def truncate(self, width: int | None) -> PCA:
        """Return the stage that computes only the first ``width`` of the kept components."""
        n_comps = self.list_kept_indices()[:width][-1] + 1
        return replace(self, n_comps=n_comps, drop=tuple(x for x in self.drop if x < n_comps))

    def apply(self, cells: Cells) -> Cells:
        values = cells.drop_unselected_genes().get_expression().evaluate()
        count = max(1, min(self.n_comps, len(cells.rows) - 1))
        coordinates = values.multiply(_compute_axes(values, count, zero_center=self.zero_center))
        if self.zero_center:
            coordinates -= coordinates.mean(axis=0, dtype=float)
        kept = [index for index in self.list_kept_indices() if index < coordinates.shape[1]]
        return cells.replace(coordinates=np.ascontiguousarray(coordinates[:, kept], np.float32))

    def describe(self) -> str:
        method = "PCA" if self.zero_center else "uncentred PCA"
        genes = f" of {format_count(self.n_genes, 'gene')}" if self.n_genes else ""
        last = self.truncate(None)
        dropped = f", without {join_words(f'PC{x + 1}' for x in last.drop)}" if last.drop else ""
        return f"{method}{genes} ({format_count(last.n_comps, 'component')}{dropped})"


def _compute_axes(values: Expression, count: int, *, zero_center: bool) -> np.ndarray:
    """Return the leading right singular vectors of ``values``, without adding the offset to it."""
    matrix, means = values.matrix, compute_column_means(values.matrix)
    if values.offset is None:
        return compute_principal_axes(matrix, count, means * zero_center)
    design, coefficients = values.offset
    center = means if zero_center else -design.mean(axis=0) @ coefficients
    design = design - design.mean(axis=0)
    if not design.any():
        return compute_principal_axes(matrix, count, center)
    if matrix.shape[1] > max(_MIN_ITERATED_COLUMNS, 4 * count):
        # With A = matrix - center: (A + DC)ᵀ(A + DC) = AᵀA + HC + (HC)ᵀ, where H = AᵀD + CᵀDᵀD / 2.
        half = matrix.T @ design + coefficients.T @ (design.T @ design) / 2
        left, right = np.hstack([half, coefficients.T]), np.vstack([coefficients, half.T])
        multiply = create_gram_operator(matrix, center)
        with SERIAL_BLAS:
            axes = find_leading_eigenvectors(
                lambda block: (multiply(block) + left @ (right @ block)).astype(np.float32),
                matrix.shape[1],
                count,
            )
        if axes is not None:
            return axes
    return _compute_axes(
        Expression.from_matrix(values.copy_dense()), count, zero_center=zero_center
    )
