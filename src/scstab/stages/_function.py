"""A user's function as a stage."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._core.arrays import load_dense, validate_coordinates
from .._core.labels import encode_labels
from .._core.libraries import LIBRARY_LOCK
from .._core.messages import ignore_duplicate_names
from .._core.names import get_function_name
from .._core.recipe import Parameter, Parameters
from .._core.states import Source
from ._base import Stage
from ._cells import Cells


@dataclass(frozen=True, eq=False)
class Function(Stage):
    """Your own function, under any name and at any position of a pipeline.

    It receives a private AnnData of the run's cells. What else it receives and returns depends on
    its position:

    ``input``
        The AnnData has all slots of your object. This is ``embed=``.
    Before ``neighbors``
        It has ``.obs`` and the previous stage's output, in ``.X`` or ``obsm["X_pca"]``. In both
        cases, return the coordinates, or an AnnData whose ``.X`` the next stage receives.
    From ``neighbors`` on
        The run's :class:`~scstab.Recipe` is a second argument. An earlier function's or stage's
        graph is in ``obsp["connectivities"]``, and its labels are in ``obs["cluster"]``. Return a
        sparse graph, or one label per cell. Under the name ``cluster`` this is ``engine=``.

    A stored result keeps only the function's name.

    Parameters
    ----------
    function
        It is called in one thread at a time.
    """

    name = "function"

    function: Callable[..., Any]
    replaced: Stage | None = field(default=None, compare=False, kw_only=True)
    """The ``neighbors`` or ``cluster`` stage in its position, whose parameters it receives."""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must be callable, not {self.function!r:.60}.")

    def __eq__(self, other: object) -> bool:
        return self.function is other.function if isinstance(other, Function) else NotImplemented

    def __hash__(self) -> int:
        return id(self.function)

    @property
    def title(self) -> str:  # type: ignore[override]
        return self.describe()

    @property
    def function_name(self) -> str:
        """The name by which sentences and stored results refer to the function."""
        return get_function_name(self.function)

    def apply(self, cells: Cells) -> Cells:
        with ignore_duplicate_names():
            adata = AnnData(obs=cells.obs.iloc[cells.rows].copy())
            if cells.coordinates is None:
                adata = AnnData(cells.read_matrix(), adata.obs)
                adata.var_names = cells.var_names
            else:
                adata.obsm["X_pca"] = cells.coordinates.copy()
        return self.preprocess(adata, cells)

    def preprocess(self, adata: AnnData, cells: Cells) -> Cells:
        """Return ``cells`` with the expression or the coordinates that ``adata`` gives."""
        with LIBRARY_LOCK:
            output = self.function(adata)
        if isinstance(output, AnnData) and output.n_obs == len(cells.rows):
            return cells.replace_matrix(output.X, output.var_names)
        values = load_dense(output.X if isinstance(output, AnnData) else output)
        if values.ndim != 2 or len(values) != len(cells.rows) or values.dtype.kind not in "fiu":
            raise ValueError(
                f"{self.function_name} must return a cells × dimensions array of numbers, with a "
                f"row for each of the {len(cells.rows):,} cells that it is given, but it returned "
                f"{_format_shape(values)}."
            )
        coordinates = validate_coordinates(values, f"The result of {self.function_name}")
        return cells.replace(coordinates=coordinates)

    def read_clustering(self, output: Any, cells: Cells) -> Cells:
        """Return ``cells`` with the graph or the labels that the function returned."""
        cell_count = len(cells.rows)
        if sparse.issparse(output) and output.shape == (cell_count, cell_count):
            return cells.replace(graph=sparse.csr_matrix(output))
        if np.shape(output) != (cell_count,):
            raise ValueError(
                f"{self.function_name} must return one label for each of the {cell_count:,} cells "
                f"that it is given, in their order, but it returned {_format_shape(output)}."
            )
        return cells.replace(labels=encode_labels(output).codes)

    def replace(self, **changes: Any) -> Self:
        if self.replaced is None:
            return super().replace(**changes)
        return replace(self, replaced=self.replaced.replace(**changes))

    def list_recipe_rows(self) -> Parameters:
        if self.replaced is not None:
            return self.replaced.list_recipe_rows()
        return {f"function.{self.function_name}": Parameter(True, Source.STATED)}

    def describe(self) -> str:
        return f"the function {self.function_name}"

    def format_code(self) -> str:
        return f"Function({self.function_name})"


def _format_shape(values: Any) -> str:
    return f"shape {np.shape(values)}" if np.ndim(values) else "None"
