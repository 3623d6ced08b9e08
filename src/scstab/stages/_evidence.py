"""What a stage may read to propose its candidates."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .._core.labels import is_continuous

_MIN_MEAN_BATCH_SIZE = 10


@dataclass(frozen=True, eq=False)
class Evidence:
    """The argument of :meth:`Stage.infer`: what the object stores about the PCA to be explained.

    A candidate may mark a positive ``float`` parameter as ``fitted`` in its ``sources``. The search
    then treats the value as an initial estimate.
    """

    obs: pd.DataFrame
    """The user's ``.obs`` columns, for the cells of the PCA."""
    uns: Mapping[str, Any]
    """The user's ``.uns``."""
    coordinates: np.ndarray
    """The stored components."""
    project: Callable[[Any], np.ndarray]
    """Return the components that the stored loadings give for some :class:`Cells`."""
    gene_lists: tuple[str, ...] = ()
    """The stored gene lists that the PCA may have used, most probable first."""
    inverted: tuple[str | None, float | None] = (None, None)
    """The transform that the input inverted, and its base."""
    log_base: float | None = None
    """The base that ``sc.pp.log1p`` recorded."""
    hvg_flavor: str | None = None
    """The flavor that ``sc.pp.highly_variable_genes`` recorded."""
    hvg_batch_count: int = 0
    """The most batches in which a gene is variable, or 0 if the selection had no batches."""

    @cached_property
    def numeric_columns(self) -> dict[str, np.ndarray]:
        """The finite, non-constant numeric columns."""
        numeric = self.obs.select_dtypes(["number", "bool"])
        arrays = {name: numeric[name].to_numpy(float, na_value=np.nan) for name in numeric}
        return {name: x for name, x in arrays.items() if np.isfinite(x).all() and np.ptp(x) > 0}

    @cached_property
    def batch_columns(self) -> dict[str, np.ndarray]:
        """The codes of each column that divides all cells into groups, fewest groups first."""
        columns = {
            name: pd.factorize(values)[0]
            for name, values in self.obs.items()
            if not is_continuous(values)
        }
        max_count = len(self.obs) / _MIN_MEAN_BATCH_SIZE
        return {
            str(name): codes
            for name, codes in sorted(columns.items(), key=lambda item: item[1].max())
            if codes.min() == 0 and 2 <= codes.max() + 1 <= max_count
        }


def iterate_roundings(estimate: float) -> Iterator[float]:
    """Yield ``estimate`` with one significant digit, then with two, and so on."""
    return (float(f"{estimate:.{digit_count}g}") for digit_count in range(1, 9))
