"""Match each cluster in each run, and tabulate an analysis by perturbation and by run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._core.labels import Labels
from .._results.recovery import FAILURE_MODES, Recovery, interleave_tables
from .._results.result import Result
from ..metrics._contingency import ContingencyTable

MIN_CLUSTER_SIZE = 2


class MatchedPartition(NamedTuple):
    codes: np.ndarray
    """Each cell's cluster in the run, or -1 unless both the run and the reference label it."""
    names: list[str]
    """The names of the run's clusters."""
    matches: np.ndarray
    """The matched cluster of each reference code, or -1."""


def match_reference(labels: Labels) -> MatchedPartition:
    """Return the reference matched to itself."""
    return MatchedPartition(labels.codes, labels.names, np.arange(len(labels.names)))


def match_run(result: Result, run: str) -> MatchedPartition:
    """Match by the best Jaccard index. A cluster with under two cells in ``run`` has no match."""
    labels, partition = result.labels, result.get_partition(run)
    codes = np.where(labels.codes < 0, -1, partition.codes)
    table = ContingencyTable(labels.codes, codes)
    matches = table.find_best_matches()
    matches[table.row_sizes < MIN_CLUSTER_SIZE] = -1
    return MatchedPartition(codes, list(map(str, partition.categories)), matches)


def find_unrecovered(recovery: Recovery) -> np.ndarray:
    """Return a mask of runs × reference codes, true where the run has a failed outcome."""
    result = recovery.result
    columns = recovery.clusters.get_indexer(result.labels.names)
    return recovery.match_outcomes(result.runs.index, *FAILURE_MODES)[:, columns]


GROUPINGS = ("perturbation", "run")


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

    def build_run_table(self, index: pd.Index, **columns: np.ndarray) -> pd.DataFrame:
        """Flatten arrays of runs × ``index`` into a table with the run as its last index level."""
        entries = index.repeat(len(self.runs)).to_frame(index=False)
        rows = pd.MultiIndex.from_frame(entries.assign(run=np.tile(self.runs, len(index))))
        flat = {name: values.T.ravel() for name, values in columns.items()}
        return pd.DataFrame({"perturbation": np.tile(self.perturbation, len(index)), **flat}, rows)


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


def adjust_p_values(p: np.ndarray) -> np.ndarray:
    """Return Benjamini and Hochberg's q, ignoring NaN. scipy is slow for short arrays."""
    tested_count = np.count_nonzero(~np.isnan(p))
    descending = np.argsort(p)[:tested_count][::-1]
    ranks = np.arange(tested_count, 0, -1)
    q = np.full_like(p, np.nan)
    q[descending] = np.minimum.accumulate(p[descending] * tested_count / ranks)
    return q


def select_contrasts(means: np.ndarray) -> np.ndarray:
    """Return, for each row of means by condition, the denominator and the numerator of its fold.

    Of more than two conditions, those are the lowest and the highest.
    """
    if means.shape[1] == 2:
        return np.tile([0, 1], (len(means), 1))
    return np.argsort(means, axis=1, kind="stable")[:, [0, -1]]
