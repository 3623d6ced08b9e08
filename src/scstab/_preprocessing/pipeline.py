"""A preprocessing pipeline: a picklable value that maps a cell mask and a seed to coordinates."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._core.errors import UnsupportedError
from .._kernels.principal_components import Matrix, compute_column_means, compute_pca
from .._kernels.sparse_rows import select_all_rows, transform_entries
from .._runs.runs import Run
from ..stages._cells import Thinning
from .expression import Expression
from .gene_selection import GeneSelection
from .harmony import Harmony


class Scaling(NamedTuple):
    """The options of ``sc.pp.scale``."""

    max_value: float = np.inf
    zero_center: bool = True

    def scale_in_place(self, values: sparse.csr_matrix) -> np.ndarray:
        """Scale ``values`` up to a shift of each column that keeps its zeros. Return the shifts."""
        means, variances = select_all_rows(values).compute_moments()
        deviations = np.sqrt(np.where(variances > 0, variances, 1))
        centers = means / deviations if self.zero_center else np.zeros(len(means))
        lower = centers - (self.max_value if self.zero_center else np.inf)
        upper = centers + self.max_value
        transform_entries(values, 1 / deviations, lower, upper)
        return centers - np.clip(0, lower, upper)


@dataclass(frozen=True, eq=False)
class PCASteps:
    """The steps from expression to principal components."""

    expression: Expression | np.ndarray
    """An array is the stored input of PCA, restricted to its genes. No other step applies to it."""
    gene_mask: np.ndarray
    """The genes of the reference's PCA."""
    n_comps: int
    zero_center: bool = True
    scaling: Scaling | None = None
    selection: GeneSelection | None = None
    """With ``None``, every run uses ``gene_mask``."""

    @property
    def can_select_genes(self) -> bool:
        """Whether another number of genes can be selected in the way that the reference's were."""
        if not isinstance(self.expression, Expression):
            return False
        is_logarithmic = self.expression.log_base is not None
        return self.selection is not None or (is_logarithmic and bool(self.gene_mask.all()))

    def compute_input(self, rows: np.ndarray) -> tuple[Matrix, np.ndarray]:
        """Return the matrix of ``rows`` that PCA decomposes, and the center that it subtracts."""
        if isinstance(self.expression, np.ndarray):
            is_complete = len(rows) == len(self.expression)
            values = self.expression if is_complete else self.expression[rows]
        else:
            values = self.expression.compute_values(rows, self._select_genes(self.expression, rows))
        shifts = self.scaling.scale_in_place(values) if self.scaling else np.zeros(values.shape[1])
        return values, compute_column_means(values) if self.zero_center else shifts

    def compute_coordinates(self, rows: np.ndarray) -> np.ndarray:
        values, center = self.compute_input(rows)
        return compute_pca(values, max(1, min(self.n_comps, len(rows) - 1)), center)

    def _select_genes(self, expression: Expression, rows: np.ndarray) -> np.ndarray:
        if self.selection is None:
            return self.gene_mask
        gene_mask = self.selection.select_genes(expression, rows)
        if not gene_mask.any():
            raise UnsupportedError(
                f"The gene selection finds no variable gene in a run of {len(rows):,} cells. Pass "
                "a larger fraction, or embed='fixed' to keep the stored coordinates."
            )
        return gene_mask


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The steps that a run repeats on its own cells, before it builds its graph."""

    cell_count: int
    pca: PCASteps | np.ndarray
    """An array holds stored coordinates, whose own steps are not rerun."""
    harmony: Harmony | None = None

    @property
    def expression(self) -> Expression | None:
        """The expression from which the pipeline starts, unless it starts at PCA or later."""
        if isinstance(self.pca, PCASteps) and isinstance(self.pca.expression, Expression):
            return self.pca.expression
        return None

    @property
    def width(self) -> int:
        """The number of dimensions of the coordinates."""
        return self.pca.n_comps if isinstance(self.pca, PCASteps) else self.pca.shape[1]

    @property
    def entry_count(self) -> int:
        """The number of stored input values, to which the memory of a run is proportional."""
        values = self.pca.expression if isinstance(self.pca, PCASteps) else self.pca
        return int(values.matrix.nnz if isinstance(values, Expression) else values.size)

    def compute_coordinates(self, cell_mask: np.ndarray | None = None, seed: int = 0) -> np.ndarray:
        """Return the coordinates of the cells in ``cell_mask``. ``seed`` is Harmony's."""
        rows = np.arange(self.cell_count) if cell_mask is None else np.flatnonzero(cell_mask)
        if isinstance(self.pca, PCASteps):
            coordinates = self.pca.compute_coordinates(rows)
        else:
            coordinates = self.pca[rows]
        return self.harmony.integrate(coordinates, rows, seed) if self.harmony else coordinates

    def compute_run_coordinates(self, run: Run) -> np.ndarray:
        """Return the coordinates under the cells, the depth and the gene count of ``run``."""
        pipeline = self if run.thinning is None else self._thin(run.thinning)
        if run.n_top_genes is not None:
            pipeline = pipeline._select_top_genes(run.n_top_genes)
        coordinates = pipeline.compute_coordinates(run.cell_mask, run.integration_seed)
        return np.ascontiguousarray(coordinates[:, : run.recipe.n_pcs])

    def _thin(self, thinning: Thinning) -> Pipeline:
        assert self.expression is not None
        return self._replace_pca_steps(expression=self.expression.thin(thinning))

    def _select_top_genes(self, gene_count: int) -> Pipeline:
        assert isinstance(self.pca, PCASteps)
        selection = replace(self.pca.selection or GeneSelection(), criterion=gene_count)
        return self._replace_pca_steps(selection=selection)

    def _replace_pca_steps(self, **changes: Any) -> Pipeline:
        assert isinstance(self.pca, PCASteps)
        return replace(self, pca=replace(self.pca, **changes))
