"""A run's cells, as one stage passes them to the next."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse


class Thinning(NamedTuple):
    """Keep each molecule with probability ``fraction``."""

    fraction: float
    seed: tuple[int, ...]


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

    def read_column(self, name: str) -> pd.Series:
        """Return an ``.obs`` column for the run's cells."""
        return self.obs[name].iloc[self.rows]

    def replace(self, **changes: Any) -> Cells:
        """Return a copy with other fields."""
        return replace(self, **changes)
