"""The runs, their partitions and cell scores, and the pipeline that they perturb."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arguments import validate_choice, validate_list, validate_string
from .._core.states import CELL_SCORES, ResultType
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels
from .._io.entries import find_result_key, list_matching_keys, open_entry
from .._io.layout import list_result_keys
from .._io.references import load_reference
from .._io.results import read_result
from .._io.slots import check_anndata
from .._results.scoring import relabel_by_majority
from .._results.tables import (
    SUMMARY_LEVELS,
    build_between_runs_table,
    build_recipe_table,
    compute_cell_means,
    summarize_runs,
)
from .._search.storage import read_sweep_partitions
from .._summary.result import ResultSummary, open_result
from ..stages._pipeline import Pipeline
from ..tl._labels import resolve_published_reference, resolve_reference_name
from ..tl._preprocessing import prepare_subclusterers, resolve_preprocessing
from ._metadata import add_stale_flag, attach_metadata


@accept_accessors
def runs(adata: AnnData, key: SlotKey | None = None) -> pd.DataFrame:
    """Every run's row, controls too.

    ``control`` names the run's control, and is empty for an exact replay, which needs none.
    ``n_cells`` and ``n_clusters`` count what was compared. ``steadiness`` and ``cohesiveness`` are
    NaN unless the representation changed.
    """
    result = open_result(adata, key)
    return attach_metadata(result.runs.copy(), result)


@accept_accessors
def summary(
    adata: AnnData, key: SlotKey | Sequence[SlotKey] | None = None, *, by: str = "perturbation"
) -> pd.DataFrame:
    """Which perturbation hurts? One row per perturbation, beside its control.

    Parameters
    ----------
    adata
        The scored cells.
    key
        A result's key or its reference. Several give one table, with ``key`` as its first level.
    by
        ``"perturbation"``, or ``"value"`` for a row per perturbation, parameter and value.

    Returns
    -------
    First ``n_runs``, ``ari_min``, ``ari_median``, ``ari_max``, ``control_ari_median`` (NaN without
    a control) and the ``worst_run`` by ARI. Then the mean, the same for ``rand``, the medians of
    ``ecs``, ``steadiness_min``, ``cohesiveness_min``, ``n_cells_min``, ``reference`` and
    ``reproduced``. Last, in words, what was ``changed`` and ``held_fixed``.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.subsample(adata, progress=False)
    >>> scstab.get.summary(adata)[["n_runs", "ari_median", "control_ari_median"]].round(1)
                  n_runs  ari_median  control_ari_median
    perturbation
    subsample         20         1.0                 1.0
    """
    validate_choice("by", by, SUMMARY_LEVELS)
    if key is None or isinstance(key, str):
        result = open_result(adata, key)
        return attach_metadata(summarize_runs(result, by), result)
    results = [open_result(adata, name) for name in validate_list("key", key, validate_string)]
    tables = {result.key: attach_metadata(summarize_runs(result, by), result) for result in results}
    return pd.concat(tables, names=["key"])


@accept_accessors
def between_runs(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: Literal["ari", "rand", "ecs"] = "ari",
    perturbation: str | Iterable[str] | None = None,
) -> pd.DataFrame:
    """Do the runs agree with each other? Runs × runs, each pair on the cells that both include.

    The reference plays no part. Runs that agree with each other and not with it suggest that the
    reference is the unusual partition.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    score
        ``"ari"``, ``"rand"`` or ``"ecs"``.
    perturbation
        One name or several, of controls too. By default all but the controls.
    """
    result = open_result(adata, key)
    table = build_between_runs_table(result, score, perturbation)
    attrs = {"score": score, "perturbations": list(result.runs["perturbation"][table.index])}
    return attach_metadata(table, result, attrs, in_header=True)


@accept_accessors
def partitions(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    matched: bool = False,
    annotation: SlotKey | None = None,
    controls: bool = False,
) -> pd.DataFrame:
    """Each cell's cluster in each run, wherever it is stored. NaN where the cell was in none.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference. It may be a sweep's key too.
    matched
        Give each run's clusters the name of the reference cluster that most of their cells came
        from. The parts of a split cluster then share a name.
    annotation
        An ``.obs`` column of cell types. Each run's clusters take their cells' majority label.
    controls
        Include the controls.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.resolution(adata, resolutions=[0.4, 3], store="obsm", progress=False)
    >>> scstab.get.partitions(adata, matched=True).nunique().to_dict()
    {'resolution_0.4': 4, 'resolution_3': 4}
    """
    key = find_result_key(adata, key, [ResultType.STABILITY, ResultType.SWEEP])
    if key in list_result_keys(adata, ResultType.SWEEP):
        if matched or controls or annotation is not None:
            raise ValueError("A sweep has no reference: omit matched=, annotation= and controls=.")
        staleness = open_entry(adata, key, ResultType.SWEEP).staleness
        table = read_sweep_partitions(adata, key)
        return add_stale_flag(table, staleness, {"key": key}, in_header=True)
    result = open_result(adata, key, annotation=annotation, per_cell=True)
    runs = result.runs.index if controls else result.list_runs(*result.perturbations)
    columns = {run: result.get_partition(run) for run in runs}
    if matched and annotation is None:
        columns = {
            run: relabel_by_majority(result.labels, partition.codes)
            for run, partition in columns.items()
        }
    table = pd.DataFrame(columns, adata.obs_names, copy=True)
    return attach_metadata(table, result, in_header=True)


@accept_accessors
def cells(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: Literal["rand", "ecs"] | None = None,
    by: Literal["perturbation", "run"] = "perturbation",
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
    table = pd.DataFrame(columns | details, index=adata.obs_names)
    parts = list(result.runs.index) if by == "run" else result.perturbations
    attrs = {"controls": result.controls, "parts": parts}
    return attach_metadata(table, result, attrs, in_header=not result.staleness.changed_slots)


@accept_accessors
def disagreement(
    adata: AnnData, key: SlotKey | None = None, *, score: Literal["rand", "ecs"] = "rand"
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
    table = ResultSummary(adata, result).build_disagreement_table(score)
    return attach_metadata(table, result, {"score": score})


@accept_accessors
def pipeline(adata: AnnData, key: SlotKey | None = None, *, n_jobs: int | None = None) -> Pipeline:
    """The stages that made the labels, as a value that prints as code.

    This is the pipeline that you stated, or else that of a current result. Otherwise it is
    inferred, and nothing is written. Correct it with :meth:`~scstab.Pipeline.replace`, and
    pass it to a tool as ``pipeline=``.

    Parameters
    ----------
    adata
        The clustered cells.
    key
        A result's key, or the column of the labels. It may be left out when there is only one.
    n_jobs
        For the inference. By default every usable core.

    Examples
    --------
    >>> import scstab
    >>> scstab.get.pipeline(scstab.datasets.blobs())
    Pipeline(
        input=Input(slot='layers.counts'),
        normalize=Normalize(target_sum=10000.0),
        transform=Transform(),
        pca=PCA(n_comps=10, n_genes=100),
        neighbors=Neighbors(n_pcs=10, use_rep='X_pca', obsp='connectivities'),
        cluster=Cluster(resolution=0.5),
    )
    """
    check_anndata(adata)
    name = key
    if list_matching_keys(adata, key, ResultType.STABILITY):
        result = read_result(adata, find_result_key(adata, key))
        stored, name = result.reference, result.reference.name
        saved = load_reference(adata, name, result.labels)
        is_current = not (result.staleness or (saved and saved.preprocessing.is_stated))
        if stored.custom_clustering or (is_current and "input" in stored.preprocessing.stages):
            return stored.pipeline
    inputs = read_clustering_inputs(adata, n_jobs)
    name = resolve_reference_name(adata, name, inputs)
    reference, dataset, _ = resolve_published_reference(adata, name, "auto", inputs)
    if not (reference.fixed_graph_reason or reference.preprocessing.is_stated):
        preprocessing = resolve_preprocessing(adata, reference, dataset)
        reference = replace(reference, preprocessing=preprocessing)
    return prepare_subclusterers(adata, reference, dataset)[0].pipeline


@accept_accessors
def recipe(adata: AnnData, key: SlotKey | None = None) -> pd.DataFrame:
    """The flat view of the :func:`pipeline`: each parameter's ``value`` and ``source``.

    The source is ``recorded`` by scanpy, ``inferred`` from stored values, ``fitted`` to the labels
    or the coordinates, ``stated`` by you, or ``assumed``. The preprocessing has rows if runs
    repeated it. A row ``induced_subgraph`` appears if the stored graph is that of a larger set of
    cells, ``alternatives`` names other columns that explain the labels equally well, ``n_edited``
    counts the cells that were edited by hand, and ``pipeline`` marks the standard pipeline.
    For labels that were made in steps, the index has a first level ``step``. The table is
    empty if no run used a recipe.
    """
    result = open_result(adata, key)
    return attach_metadata(build_recipe_table(result), result)
