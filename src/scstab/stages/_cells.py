"""A run's cells, as one stage passes them to the next."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .._kernels.principal_components import Matrix
from ._expression import Expression, Thinning, thin_matrix

SELECTED = "selected"
"""The column of ``Cells.var`` that flags the genes for PCA, while the others are still kept."""


@dataclass(frozen=True, eq=False)
class Cells:
    """The input and output of a stage. Arrays may be shared, so they are never modified."""

    rows: np.ndarray
    """The ascending indices of the run's cells among all cells."""
    obs: pd.DataFrame
    """The user's ``.obs`` columns for all cells. Use :meth:`read_column`."""
    coordinates: np.ndarray | None = None
    """The representation, once a stage has computed it, with one row per entry of ``rows``."""
    graph: sparse.csr_matrix | None = None
    """The weighted adjacency matrix, once a stage has computed it."""
    labels: np.ndarray | None = None
    """The cluster numbers, once a stage has computed them."""
    expression: Expression | None = None
    """The current values of the run's cells and genes. Use :meth:`read_matrix`."""
    counts: Expression | None = None
    """The raw counts of the same cells and genes, if the input has them."""
    var: pd.DataFrame | None = None
    """One row per current gene, and a Boolean column for each stored gene list."""
    size_factors: np.ndarray | None = None
    """Each cell's counts over its stored normalised values, if the input inverted those."""
    depths: np.ndarray | None = None
    """The share of each cell's counts that thinning kept."""
    log_base: float | None = None
    """The base of the logarithm of the current values, if it is not e."""

    @property
    def has_counts(self) -> bool:
        """Whether the raw counts are known."""
        return self.counts is not None

    @property
    def entry_count(self) -> int:
        """The number of stored input values, to which the memory of a run is proportional."""
        values = self.coordinates if self.expression is None else self.expression.matrix
        return 0 if values is None else int(values.size)

    @property
    def var_names(self) -> pd.Index:
        """The names of the current genes."""
        return pd.Index([]) if self.var is None else self.var.index

    def get_expression(self) -> Expression:
        """Return the current values, or raise if the pipeline starts from coordinates."""
        if self.expression is None:
            raise ValueError(
                "A stage needs expression values, but the pipeline starts from coordinates. Begin "
                "it with a matrix, such as input=Input('X')."
            )
        return self.expression

    def read_matrix(self) -> Matrix:
        """Return a float32 copy of the run's cells × the current genes, as an array or as CSR."""
        return self.get_expression().copy_values()

    def replace_matrix(self, matrix: Any, var_names: Any = None) -> Cells:
        """Return a copy with other values. ``var_names`` is required if the genes changed."""
        names = self.var_names if var_names is None else pd.Index(var_names)
        if np.shape(matrix) != (len(self.rows), len(names)):
            raise ValueError(
                f"matrix has shape {np.shape(matrix)}, but there are {len(self.rows):,} cells and "
                f"{len(names):,} var_names. Keep every cell, and pass the new var_names."
            )
        is_kept, cells = self.var_names.isin(names), self
        if self.var is not None and self.var_names[is_kept].equals(names):
            cells = self.select_genes(is_kept)
        else:
            var = pd.DataFrame() if self.var is None else self.var[~self.var_names.duplicated()]
            cells = replace(self, var=var.reindex(names, fill_value=False), counts=None)
        convert = sparse.csr_matrix if sparse.issparse(matrix) else np.asarray
        return replace(cells, expression=Expression.from_matrix(convert(matrix, dtype=np.float32)))

    def select(self, cell_mask: np.ndarray | None) -> Cells:
        """Return the cells in ``cell_mask``, which has one entry per entry of ``rows``."""
        if cell_mask is None:
            return self
        names = ("rows", "coordinates", "labels", "size_factors", "depths")
        arrays = {name: getattr(self, name) for name in names}
        return replace(
            self,
            **{name: array[cell_mask] for name, array in arrays.items() if array is not None},
            graph=None if self.graph is None else self.graph[cell_mask][:, cell_mask],
            expression=self.expression and self.expression.select_rows(cell_mask),
            counts=self.counts and self.counts.select_rows(cell_mask),
        )

    def select_genes(self, gene_mask: np.ndarray) -> Cells:
        """Return the cells with only the current genes in ``gene_mask``."""
        if self.var is None or gene_mask.all():
            return self
        return replace(
            self,
            expression=self.get_expression().select_columns(gene_mask),
            counts=self.counts and self.counts.select_columns(gene_mask),
            var=self.var[gene_mask],
        )

    def drop_unselected_genes(self) -> Cells:
        """Return the cells without the genes that ``SelectGenes(subset=False)`` did not flag."""
        if self.var is None or SELECTED not in self.var:
            return self
        return self.select_genes(self.var[SELECTED].to_numpy())

    def thin(self, thinning: Thinning | None) -> Cells:
        """Return the input cells with binomially thinned counts."""
        if thinning is None:
            return self
        if self.counts is None:
            raise ValueError(
                "Thinning needs raw counts. Begin the pipeline with an Input of counts."
            )
        counts = replace(self.counts, matrix=thin_matrix(self.counts.matrix, thinning), totals=None)
        depths = np.maximum(counts.sum_rows(), 1) / np.maximum(self.counts.sum_rows(), 1)
        return replace(self, expression=counts, counts=counts, depths=depths)

    def read_column(self, name: str) -> pd.Series:
        """Return an ``.obs`` column for the run's cells."""
        return self.obs[name].iloc[self.rows]

    def replace(self, **changes: Any) -> Cells:
        """Return a copy with other fields."""
        return replace(self, **changes)
