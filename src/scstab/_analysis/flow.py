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


def build_flow_table(result: Result, run: str) -> pd.DataFrame:
    """Return ``n_cells`` for each reference ``cluster`` and ``run_cluster`` that share cells."""
    cells = {"cluster": result.labels.to_categorical(), "run_cluster": result.get_partition(run)}
    return pd.DataFrame(cells).groupby(list(cells)).size().reset_index(name="n_cells")


def build_destination_table(result: Result, runs: list[str]) -> pd.DataFrame:
    """Return the ``share`` of each ``cluster``'s cells that each ``run`` assigns ``to`` a label.

    A run's cluster takes its majority label. Where several take the label of the cluster itself,
    all but the largest are ``split_off``.
    """
    tables = {
        run: build_flow_table(result, run).astype({"cluster": "str", "run_cluster": "str"})
        for run in runs
    }
    flows = pd.concat(tables, names=["run"]).reset_index("run")
    flows = flows.sort_values("n_cells", ascending=False, kind="stable", ignore_index=True)
    flows["to"] = flows.groupby(["run", "run_cluster"])["cluster"].transform("first")
    is_later_part = flows.duplicated(["run", "cluster", "to"])
    flows["split_off"] = (flows["to"] == flows["cluster"]) & is_later_part
    sizes = flows.groupby(["run", "cluster"])["n_cells"].transform("sum")
    flows["share"] = flows["n_cells"] / sizes
    return flows.groupby(["run", "cluster", "to", "split_off"])["share"].sum().reset_index()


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
