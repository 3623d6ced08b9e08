"""Cell by cell."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arguments import validate_choice
from .._core.states import CELL_SCORES
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._results.tables import compute_cell_means
from .._summary.result import ResultSummary, open_result
from ._metadata import attach_metadata


@accept_accessors
def cells(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: str | None = None,
    by: str = "perturbation",
    groupby: SlotKey | None = None,
    annotation: SlotKey | None = None,
) -> pd.DataFrame:
    """Which cells move? One row per cell.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    score
        ``"rand"`` for cell stability or ``"ecs"`` for element-centric similarity. By default both:
        cell stability hardly notices what happens to a small cluster.
    by
        ``"perturbation"`` for the mean over each one's runs, or ``"run"``.
    groupby
        An ``.obs`` column to add, as ``group``.
    annotation
        An ``.obs`` column to score in place of the clusters, as in :func:`clusters`.

    Returns
    -------
    The reference ``cluster``; ``rand`` and ``ecs``, the lowest of the perturbations' means; and
    columns such as ``rand_subsample`` and ``ecs_control``. NaN where the cell was not compared.

    ``confidence`` is the share of the cell's runs in which its cluster's majority label is its own,
    and ``alternative`` the most frequent other label. They measure agreement, not correctness.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.subsample(adata, embed="fixed", progress=False)
    >>> list(scstab.get.cells(adata, score="ecs"))
    ['cluster', 'confidence', 'alternative', 'ecs', 'ecs_subsample', 'ecs_control']
    """
    validate_choice("by", by, ("perturbation", "run"))
    scores = CELL_SCORES if score is None else [validate_choice("score", score, CELL_SCORES)]
    result = open_result(adata, key, annotation=annotation, per_cell=annotation is None)
    columns: dict[str, Any] = {"cluster": result.labels.to_categorical()}
    if groupby is not None:
        columns["group"] = read_labels(adata, groupby, "groupby").to_categorical()
    assignments = ResultSummary(adata, result).assignments
    columns |= {name: values.array for name, values in assignments.items()}
    details: dict[str, np.ndarray] = {}
    for name in scores:
        values = compute_cell_means(result, name)
        columns[name] = np.fmin.reduce([values[part] for part in result.perturbations])
        if by == "run":
            values = {run: result.get_cell_scores(name, run) for run in result.runs.index}
        details |= {f"{name}_{part}": part_scores for part, part_scores in values.items()}
    return attach_metadata(
        pd.DataFrame(columns | details, index=adata.obs_names),
        result,
        in_header=not result.staleness.changed_slots,
        controls=result.controls,
        parts=list(result.runs.index) if by == "run" else result.perturbations,
    )


@accept_accessors
def disagreement(
    adata: AnnData, key: SlotKey | None = None, *, score: str = "rand"
) -> pd.DataFrame:
    """Is the disagreement concentrated in a few cells, or spread? One row per perturbation.

    A cell's disagreement is 1 minus its mean score. A cell is on a boundary if the reference's
    graph links it to a cell of another cluster.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    score
        ``"rand"`` or ``"ecs"``.

    Returns
    -------
    ``share_of_cells``
        The smallest share of the cells that carries half of the disagreement: near 0 if it is
        concentrated, 0.5 if all cells carry the same, and NaN if there is none.
    ``share_on_boundary``
        The share of that half that boundary cells carry. NaN without a graph.
    ``boundary_cells``
        The share of all compared cells that are on a boundary: what chance would give.
    ``disagreement_mean``, ``disagreement_max``, and the control's
        How much there is.
    """
    validate_choice("score", score, CELL_SCORES)
    result = open_result(adata, key)
    return attach_metadata(
        ResultSummary(adata, result).build_disagreement_table(score), result, score=score
    )
