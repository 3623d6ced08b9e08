"""Score partitions against a reference."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._core.labels import Labels
from .._core.names import reserve_unique_name, slugify
from .._core.states import EXTERNAL_ENGINE, PerturbationKind, Reproduction
from .._core.threads import map_in_threads
from .._runs.reference import Reference
from .._runs.runs import check_run_count
from ..metrics._contingency import ClusterMatches, ContingencyTable, map_to_majority
from .recovery import build_match_table
from .result import PerturbationInfo, Result, build_run_table, merge_results

_ROW_DEFAULTS = {"control": "", "steadiness": np.nan, "cohesiveness": np.nan}
_MIN_CELLS_FOR_THREADS = 50_000


class RunOutput(NamedTuple):
    """A run before it is scored."""

    row: Mapping[str, Any]
    """Its row of the run table, without the scores."""
    partition: pd.Categorical
    cell_mask: np.ndarray | None = None
    """The cells that it received, or ``None`` for all."""


class _RunScores(NamedTuple):
    partition: pd.Categorical
    row: dict[str, Any]
    cell_scores: dict[str, np.ndarray]
    matches: ClusterMatches
    n_present: np.ndarray


def score_runs(
    key: str, reference: Reference, outputs: Mapping[str, RunOutput], n_jobs: int | None
) -> Result:
    """Score ``outputs``. If the reference has steps, clusters first take their majority label."""
    labels = reference.labels

    def score_run(output: RunOutput) -> _RunScores:
        partition = output.partition
        if reference.steps:
            partition = relabel_by_majority(labels, partition.codes)
        table = ContingencyTable(labels.codes, partition.codes)
        received = labels.codes if output.cell_mask is None else labels.codes[output.cell_mask]
        return _RunScores(
            partition,
            {**_ROW_DEFAULTS, **output.row, **_compute_run_scores(table)},
            table.compute_cell_scores(),
            table.match_clusters(),
            np.bincount(received + 1, minlength=len(labels.names) + 1)[1:],
        )

    n_jobs = n_jobs if len(labels.codes) > _MIN_CELLS_FOR_THREADS else 1
    scores = dict(zip(outputs, map_in_threads(score_run, outputs.values(), n_jobs), strict=True))
    return Result(
        key,
        reference,
        build_run_table({run: scored.row for run, scored in scores.items()}),
        build_match_table(
            labels,
            {run: scored.matches for run, scored in scores.items()},
            {run: scored.n_present for run, scored in scores.items()},
        ),
        {run: scored.partition for run, scored in scores.items()},
        {run: scored.cell_scores for run, scored in scores.items()},
        sizes=labels.count_cells(),
    )


def _compute_run_scores(table: ContingencyTable) -> dict[str, float]:
    return {
        "n_cells": table.n_cells,
        "n_clusters": table.n_clusters,
        "rand": table.rand(),
        "ari": table.ari(),
        "ecs": table.ecs(),
    }


def check_total_run_count(new_run_count: int, result: Result) -> None:
    stored_run_count = len(result.list_runs(*result.perturbations))
    check_run_count(stored_run_count + new_run_count, "Ask for fewer, or use another key_added=")


def add_external_partitions(
    result: Result, name: str, partitions: list[tuple[str, Labels]]
) -> Result:
    """Score ``partitions``, each a title and its labels, as the perturbation ``name``."""
    check_total_run_count(len(partitions), result)
    used_names = {run.casefold() for run in result.runs.index}
    row = {"perturbation": name, "parameter": "several", "engine": EXTERNAL_ENGINE, "seed": -1}
    outputs = {
        reserve_unique_name(f"{slugify(name)}_{slugify(title)}", used_names): RunOutput(
            row | {"value": title}, labels.to_categorical()
        )
        for title, labels in partitions
    }
    info = PerturbationInfo(
        PerturbationKind.COMPARE,
        "unknown, and possibly several things: these partitions were made elsewhere",
        "unknown",
        Reproduction.NOT_CHECKED,
    )
    added = score_runs(result.key, result.reference, outputs, None)
    return merge_results(result, replace(added, perturbation_info={name: info}))


def relabel_by_majority(labels: Labels, partition: np.ndarray) -> pd.Categorical:
    """Name each cluster of ``partition`` by the most frequent of ``labels`` among its cells."""
    return labels._replace(codes=map_to_majority(labels.codes, partition)).to_categorical()


def apply_annotation(result: Result, column: str, annotation: Labels) -> Result:
    """Score ``annotation`` in place of the reference, naming each run's clusters by majority."""
    labels = annotation.restrict(result.labels.codes >= 0)
    if not labels.names:
        raise ValueError(f"annotation={column!r} labels none of the scored cells.")
    partitions, rows, matches = {}, {}, {}
    for run, row in result.runs.to_dict("index").items():
        partitions[run] = relabel_by_majority(labels, result.get_partition(run).codes)
        table = ContingencyTable(labels.codes, partitions[run].codes)
        rows[run], matches[run] = row | _compute_run_scores(table), table.match_clusters()
    n_present = {run: matches[run].size for run in matches}
    return replace(
        result,
        reference=replace(result.reference, labels=labels),
        runs=build_run_table(rows),
        matches=build_match_table(labels, matches, n_present),
        partitions=partitions,
        annotation=column,
        annotated_cluster_count=len(result.sizes),
        sizes=labels.count_cells(),
        assignments=None,
    )
