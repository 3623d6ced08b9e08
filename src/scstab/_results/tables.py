"""The tables of a result: of its runs, its cells, their flow between clusters, and its recipe."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .._core.arguments import validate_choice, validate_list
from .._core.names import reserve_unique_name
from .._core.states import Source
from .._core.threads import split_range
from .._runs.reference import Reference
from ..metrics._contingency import ContingencyTable, map_to_majority
from .result import Result

RUN_SCORES = ("ari", "rand", "ecs")
SUMMARY_LEVELS = {"perturbation": ["perturbation"], "value": ["perturbation", "parameter", "value"]}


def select_perturbations(result: Result, names: str | Iterable[str] | None) -> list[str]:
    """Validate ``names``, which may include controls. The default is every perturbation."""
    stored_names = list(result.runs["perturbation"].unique())
    selected = validate_list("perturbation", names, partial(validate_choice, choices=stored_names))
    return selected or result.perturbations


def select_run(result: Result, run: str | None) -> str:
    """Validate ``run``. The default is the run with the lowest ARI."""
    if run is None:
        return find_worst_run(result.runs.loc[result.list_runs(*result.perturbations)])
    return validate_choice("run", run, list(result.runs.index))


def find_worst_run(runs: pd.DataFrame) -> str:
    return runs["ari"].fillna(np.inf).idxmin()


def summarize_runs(result: Result, by: str = "perturbation") -> pd.DataFrame:
    """Return the table of ``get.summary``."""
    levels = SUMMARY_LEVELS[by]
    runs = result.runs.loc[result.list_runs(*result.perturbations)]
    rows = [
        dict(zip(levels, names, strict=True)) | _summarize_run_set(result, run_set)
        for names, run_set in runs.groupby(levels, sort=False)
    ]
    return pd.DataFrame(rows).set_index(levels)


def _summarize_run_set(result: Result, runs: pd.DataFrame) -> dict[str, Any]:
    perturbation = runs["perturbation"].iloc[0]
    info = result.perturbation_info[perturbation]
    has_control = bool(runs["control"].iloc[0])
    controls = result.runs.loc[result.list_control_runs(perturbation) if has_control else []]
    ari, rand = runs["ari"].dropna(), runs["rand"].dropna()
    return {
        "n_runs": len(runs),
        **{f"ari_{statistic}": ari.agg(statistic) for statistic in ("min", "median", "max")},
        "control_ari_median": controls["ari"].median(),
        "worst_run": find_worst_run(runs),
        "ari_mean": ari.mean(),
        **{f"rand_{name}": rand.agg(name) for name in ("min", "median", "mean", "max")},
        "control_rand_median": controls["rand"].median(),
        "ecs_median": runs["ecs"].dropna().median(),
        "control_ecs_median": controls["ecs"].median(),
        "steadiness_min": runs["steadiness"].min(),
        "cohesiveness_min": runs["cohesiveness"].min(),
        "n_cells_min": runs["n_cells"].min(),
        "reference": result.reference_name,
        "reproduced": str(result.get_reproduction(perturbation)),
        "changed": info.changed,
        "held_fixed": info.held_fixed,
    }


def build_between_runs_table(
    result: Result, score: str = "ari", perturbation: str | Iterable[str] | None = None
) -> pd.DataFrame:
    """Return the table of ``get.between_runs``."""
    validate_choice("score", score, RUN_SCORES)
    perturbations = select_perturbations(result, perturbation)
    runs = [run for name in perturbations for run in result.list_runs(name)]
    codes = [result.get_partition(run).codes for run in runs]
    matrix = np.eye(len(runs))
    for first, second in combinations(range(len(runs)), 2):
        table = ContingencyTable(codes[first], codes[second])
        matrix[first, second] = matrix[second, first] = getattr(table, score)()
    return pd.DataFrame(matrix, runs, runs)


def build_recipe_table(result: Result) -> pd.DataFrame:
    """Return the table of ``get.recipe``. With steps, ``step`` is the first level of its index."""
    if not (result.reference.steps and result.recipe):
        return _build_parameter_table(result.reference)
    references = result.reference.list_step_references()
    tables = [_build_parameter_table(reference) for reference in references]
    used_names: set[str] = set()
    names = [reserve_unique_name(reference.name, used_names) for reference in references]
    return pd.concat(tables, keys=names, names=["step"])


def _build_parameter_table(reference: Reference) -> pd.DataFrame:
    rows = {
        name: (value, str(source)) for name, (value, source) in reference.list_recipe_rows().items()
    }
    if rows and reference.is_induced_subgraph:
        rows["induced_subgraph"] = (True, Source.INFERRED.value)
    origin = reference.origin
    if rows and reference.is_standard:
        rows["pipeline"] = ("standard, not the one that made the labels", Source.STATED.value)
    if rows and origin.alternatives:
        rows["alternatives"] = (", ".join(origin.alternatives), Source.ASSUMED.value)
    if rows and origin.edited_cell_count:
        rows["n_edited"] = (origin.edited_cell_count, Source.INFERRED.value)
    index = pd.Index(list(rows), name="item")
    return pd.DataFrame(list(rows.values()), index, ["value", "source"], dtype=object)


_DISAGREEMENT_COLUMNS = (
    *("share_of_cells", "share_on_boundary", "boundary_cells"),
    *("disagreement_mean", "disagreement_max"),
)


def compute_cell_means(result: Result, score: str) -> dict[str, np.ndarray]:
    """Return each cell's mean ``score`` under each perturbation and control."""
    names = result.runs["perturbation"].unique()
    return {name: result.compute_cell_means(score, name) for name in names}


def compute_assignments(result: Result) -> pd.DataFrame:
    """Return each cell's ``confidence`` and ``alternative`` over the counted runs.

    A run assigns a cell the majority label of its cluster. ``confidence`` is the share of its runs
    that assign its own label, and ``alternative`` is the most frequent other label.
    """
    labels = result.labels
    n_runs = np.zeros(len(labels.codes), np.int32)
    reassigned_cells, reassigned_codes = [], []
    for run in result.counted_runs:
        assigned = map_to_majority(labels.codes, result.get_partition(run).codes)
        is_compared = (assigned >= 0) & (labels.codes >= 0)
        n_runs += is_compared
        reassigned_cells.append(np.flatnonzero(is_compared & (assigned != labels.codes)))
        reassigned_codes.append(assigned[reassigned_cells[-1]])
    cells, codes = np.concatenate(reassigned_cells), np.concatenate(reassigned_codes)
    votes = sparse.csr_array(
        (np.ones(len(cells), np.int32), (cells, codes)), (len(n_runs), len(labels.names))
    )
    n_reassigned = np.bincount(cells, minlength=len(n_runs))
    # One key per entry, so that the most votes win, and then the lowest code.
    keys = votes.data.astype(np.int64) * len(labels.names) - votes.indices
    alternative = np.full(len(n_runs), -1)
    row_starts = votes.indptr[:-1][n_reassigned > 0]
    alternative[n_reassigned > 0] = -np.maximum.reduceat(keys, row_starts) % len(labels.names)
    with np.errstate(invalid="ignore"):
        confidence = ((n_runs - n_reassigned) / n_runs).astype(np.float32)
    alternative_labels = labels._replace(codes=alternative).to_categorical()
    return pd.DataFrame({"confidence": confidence, "alternative": alternative_labels})


def build_disagreement_table(result: Result, score: str, on_boundary: np.ndarray) -> pd.DataFrame:
    """Return the table of ``get.disagreement``. ``on_boundary`` is 1, 0 or NaN for each cell."""
    rows = {
        name: _summarize_disagreement(1 - means, on_boundary)
        for name, means in compute_cell_means(result, score).items()
    }
    table = pd.DataFrame(rows.values(), pd.Index(rows, name="perturbation"), _DISAGREEMENT_COLUMNS)
    controls = table.reindex(result.controls.values())
    return table.loc[result.perturbations].assign(
        control_share_of_cells=controls["share_of_cells"].to_numpy(),
        control_disagreement_mean=controls["disagreement_mean"].to_numpy(),
    )


def _summarize_disagreement(disagreement: np.ndarray, on_boundary: np.ndarray) -> dict[str, float]:
    is_compared = ~np.isnan(disagreement)
    if not is_compared.any():
        return {}
    disagreement, on_boundary = disagreement[is_compared].astype(float), on_boundary[is_compared]
    row = {
        "boundary_cells": on_boundary.mean(),
        "disagreement_mean": disagreement.mean(),
        "disagreement_max": disagreement.max(),
    }
    if not disagreement.any():
        return row
    descending = np.sort(disagreement)[::-1]
    top_count = np.searchsorted(np.cumsum(descending), disagreement.sum() / 2) + 1
    # Cells tied at the cutoff count fractionally, so that their order does not matter.
    cutoff = descending[top_count - 1]
    is_above, is_tied = disagreement > cutoff, disagreement == cutoff
    top = disagreement * (is_above + is_tied * (top_count - is_above.sum()) / is_tied.sum())
    return row | {
        "share_of_cells": top_count / len(disagreement),
        "share_on_boundary": (top * on_boundary).sum() / top.sum(),
    }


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
