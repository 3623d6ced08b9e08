"""Tables of the cells' scores."""

import numpy as np
import pandas as pd
from scipy import sparse

from ..metrics._contingency import map_to_majority
from .result import Result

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
