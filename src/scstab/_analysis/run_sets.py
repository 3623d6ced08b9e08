"""The layout that tables with one row per cluster and perturbation share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from .result import Result

GROUPINGS = ("perturbation", "run")


def interleave_tables(parts: dict[str, pd.DataFrame], level: str) -> pd.DataFrame:
    """Concatenate tables with the same index, with their names as its last level, ``level``."""
    table = pd.concat(parts, names=[level])
    table = table.reorder_levels([*table.index.names[1:], level])
    return table.iloc[np.arange(len(table)).reshape(len(parts), -1).T.ravel()]


class RunSets(NamedTuple):
    """The runs of each perturbation, and those of its control."""

    runs: np.ndarray
    perturbation: np.ndarray
    """The perturbation of each run."""
    perturbations: np.ndarray
    """The distinct perturbations, without the controls."""
    controls: np.ndarray
    """Perturbations × runs: a mask of the runs that share its path and change only the seed."""
    seed_control: np.ndarray
    """A mask of the runs of the seed control."""

    def get_pooled_masks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of all perturbations' runs, and of the seed control."""
        return np.isin(self.perturbation, self.perturbations), self.seed_control

    def build_table(
        self, summarize: Callable[[np.ndarray, np.ndarray], pd.DataFrame], by: str | None
    ) -> pd.DataFrame:
        """Apply ``summarize`` to the masks of runs and controls, pooled or by perturbation."""
        if by is None:
            return summarize(*self.get_pooled_masks())
        tables = {
            name: summarize(self.perturbation == name, control_mask)
            for name, control_mask in zip(self.perturbations, self.controls, strict=True)
        }
        return interleave_tables(tables, by)


def build_run_sets(result: Result) -> RunSets:
    runs, names = result.runs, result.perturbations
    return RunSets(
        runs.index.to_numpy(object),
        runs["perturbation"].to_numpy(object),
        np.array(names, dtype=object),
        np.array([runs.index.isin(result.list_control_runs(name)) for name in names]),
        runs.index.isin(result.list_control_runs()),
    )


def count_runs(tested: np.ndarray, not_recovered: np.ndarray) -> dict[str, np.ndarray]:
    """Return the count columns of both tests' tables, from masks of runs × table rows."""
    return {
        "n_runs": tested.sum(0),
        "n_absent": (~tested).sum(0),
        "n_not_recovered": not_recovered.sum(0),
    }


def compute_rate(is_success: np.ndarray, tested: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return is_success.sum(0) / tested.sum(0)


def build_per_run_table(
    index: pd.Index, run_sets: RunSets, columns: dict[str, np.ndarray]
) -> pd.DataFrame:
    """Flatten arrays of runs × ``index`` into a table with the run as its last index level."""
    entries = index.repeat(len(run_sets.runs)).to_frame(index=False)
    rows = pd.MultiIndex.from_frame(entries.assign(run=np.tile(run_sets.runs, len(index))))
    flat = {name: values.T.ravel() for name, values in columns.items()}
    return pd.DataFrame({"perturbation": np.tile(run_sets.perturbation, len(index)), **flat}, rows)


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median of each column, ignoring NaN, and without a warning if all are NaN."""
    ordered, counts = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    ordered = np.vstack([ordered, np.full(values.shape[1], np.nan)])  # the median of no values
    columns = np.arange(values.shape[1])
    return (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2


def adjust_p_values(p: np.ndarray) -> np.ndarray:
    """Return Benjamini and Hochberg's q, ignoring NaN. scipy is slow for short arrays."""
    tested_count = np.count_nonzero(~np.isnan(p))
    descending = np.argsort(p)[:tested_count][::-1]
    ranks = np.arange(tested_count, 0, -1)
    q = np.full_like(p, np.nan)
    q[descending] = np.minimum.accumulate(p[descending] * tested_count / ranks)
    return q
