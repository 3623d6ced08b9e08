"""Tables of where the reference's cells go in the runs."""

import warnings
from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np
import pandas as pd

from .._core.arguments import validate_choice
from .._core.threads import split_range
from ..metrics._contingency import ContingencyTable
from .result import Result
from .run_tables import select_perturbations, select_run

_STATISTICS: dict[str, Callable[..., np.ndarray]] = {
    "median": np.nanmedian,
    "min": np.nanmin,
    "mean": np.nanmean,
    "max": np.nanmax,
}
_MAX_BLOCK_ENTRIES = 500_000
_ENTRY_COLUMNS = ["run", "source", "destination", "n_cells"]
_NO_CELLS = np.empty(0, int)


def build_flow_table(result: Result, run: str) -> pd.DataFrame:
    """Return ``n_cells`` for each reference ``cluster`` and ``run_cluster`` that share cells."""
    cells = {"cluster": result.labels.to_categorical(), "run_cluster": result.get_partition(run)}
    return pd.DataFrame(cells).groupby(list(cells)).size().reset_index(name="n_cells")


class Destinations:
    """Where ``runs`` put each label's cells. A run's cluster takes its majority label.

    Where several clusters take one label, that label's cells outside the largest have the
    destination ``new_code``. Sources and other destinations are codes of ``result.labels``.
    ``cells`` are the indices of the cells for ``find_moved_cells``.
    """

    def __init__(self, result: Result, runs: list[str], cells: np.ndarray = _NO_CELLS) -> None:
        self.new_code, self._codes = len(result.labels.names), result.labels.codes[cells]
        entries, by_cell = [], []
        for run_index, run in enumerate(runs):
            partition = result.get_partition(run).codes
            table = ContingencyTable(result.labels.codes, partition)
            destinations = self._map_clusters(table, table.rows, table.columns)
            run_indices = np.full_like(table.rows, run_index)
            entries.append(np.c_[run_indices, table.rows, destinations, table.counts])
            by_cell.append(self._map_clusters(table, self._codes, partition[cells]))
        self._entries = pd.DataFrame(np.vstack(entries), columns=_ENTRY_COLUMNS)
        self._by_cell = np.array(by_cell)

    def _map_clusters(
        self, table: ContingencyTable, sources: np.ndarray, run_clusters: np.ndarray
    ) -> np.ndarray:
        """Return the destination of each pair of a source and a run's cluster, or -1 if absent."""
        majority = np.append(table.find_majority_rows(), -1)
        entries = np.flatnonzero(majority[table.columns] == table.rows)
        entries = entries[np.argsort(-table.counts[entries], kind="stable")]
        largest = entries[np.unique(table.rows[entries], return_index=True)[1]]
        is_new = majority >= 0
        is_new[table.columns[largest]] = False
        is_split_off = is_new[run_clusters] & (majority[run_clusters] == sources)
        return np.where(is_split_off, self.new_code, majority[run_clusters])

    def compute_shares(self, *, by_run: bool = False) -> pd.Series:
        """Return the share of each ``source``'s cells by ``destination``, pooled or by ``run``."""
        keys = ["source", "run"] if by_run else ["source"]
        counts = self._entries.groupby([*keys, "destination"])["n_cells"].sum()
        return counts / counts.groupby(keys).transform("sum")

    def find_moved_cells(self) -> pd.DataFrame:
        """Return each ``cell`` that ever moves, with its most frequent ``destination``.

        It goes there in ``count`` of the ``n_runs`` runs that include it.
        """
        is_compared = (self._by_cell >= 0) & (self._codes >= 0)
        runs, cells = np.nonzero(is_compared & (self._by_cell != self._codes))
        moves = pd.DataFrame({"cell": cells, "destination": self._by_cell[runs, cells]})
        table = moves.value_counts().reset_index().drop_duplicates("cell")
        return table.assign(n_runs=is_compared.sum(axis=0)[table["cell"]])


def build_pair_table(
    result: Result,
    perturbation: str | Iterable[str] | None = None,
    run: str | None = None,
    statistic: str = "median",
    adjusted: bool = False,
) -> pd.DataFrame:
    """Return the table of ``get.pairs``."""
    validate_choice("statistic", statistic, _STATISTICS)
    run_sets = [result.list_runs(name) for name in select_perturbations(result, perturbation)]
    if run is not None:
        run_sets = [[select_run(result, run)]]
    matrices = (_summarize_pair_matrices(result, runs, statistic, adjusted) for runs in run_sets)
    names, order = result.labels.names, result.labels.order
    return pd.DataFrame(reduce(np.fmin, matrices), names, names).loc[order, order]


def _summarize_pair_matrices(
    result: Result, runs: list[str], statistic: str, adjusted: bool
) -> np.ndarray:
    """Work in blocks of rows, so that memory does not grow as runs × clusters × clusters."""
    tables = [
        ContingencyTable(result.labels.codes, result.get_partition(run).codes).drop_cell_index()
        for run in runs
    ]
    cluster_count = len(result.labels.names)
    block_size = max(1, _MAX_BLOCK_ENTRIES // (len(runs) * cluster_count))
    blocks = []
    for start, stop in split_range(cluster_count, block_size):
        by_run = [table.pair_matrix(adjusted=adjusted, rows=slice(start, stop)) for table in tables]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN|Mean of empty slice", RuntimeWarning)
            blocks.append(_STATISTICS[statistic](by_run, axis=0))
    return np.vstack(blocks)
