"""Repeat a subclustering step within each run, under that run's perturbation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.errors import UnsupportedError
from .._core.labels import overlay_partition, select_lineage
from .._runs.reference import Step
from .._runs.runs import Run, derive_seed
from ..stages._clustering import Subcluster
from ..stages._pipeline import Pipeline
from .dataset import Dataset
from .engines import FAST_ENGINE
from .preprocessing import get_preprocessor
from .runner import ProgressBar, execute_runs


class Subclusterer(NamedTuple):
    """The data on which a ``Subcluster`` stage runs."""

    stage_name: str
    step: Step
    dataset: Dataset
    width: int
    """The number of dimensions that its representation has."""
    shares_coordinates: bool = False
    """Whether its coordinates are those of the first step."""
    is_confined: bool = False
    """Whether it has coordinates only for the reference's lineage."""


def subcluster_runs(
    partitions: Mapping[Run, np.ndarray],
    original: Pipeline,
    subclusterer: Subclusterer,
    progress: ProgressBar,
) -> dict[Run, np.ndarray]:
    """Return ``partitions`` with the clusters that match the step's lineage subclustered.

    ``original`` is the pipeline that the runs perturb. A run that omits the stage, or whose lineage
    has too few cells to cluster, keeps its clusters.
    """
    step = subclusterer.step
    reference_lineage = step.reference.labels.codes >= 0
    shared_masks: dict[bytes, np.ndarray] = {}  # runs with the same mask share their subgraph
    step_runs = {}
    for run, partition in partitions.items():
        lineage = select_lineage(partition, reference_lineage)
        if subclusterer.is_confined:
            lineage &= reference_lineage
        lineage = shared_masks.setdefault(np.packbits(lineage).tobytes(), lineage)
        pipeline = _derive_pipeline(run, original, subclusterer)
        if not pipeline or lineage.sum() <= (
            pipeline.recipe.n_neighbors if step.is_separate else 1
        ):
            progress.update()
        else:
            plan_run = _plan_separate_run if step.is_separate else _plan_restricted_run
            step_runs[run] = plan_run(run, pipeline, lineage, subclusterer)
    subclusters = execute_runs([*step_runs.values()], FAST_ENGINE, subclusterer.dataset, progress)
    return {
        run: overlay_partition(partition, subclusters[step_runs[run]])
        if run in step_runs
        else partition
        for run, partition in partitions.items()
    }


def _derive_pipeline(run: Run, original: Pipeline, subclusterer: Subclusterer) -> Pipeline:
    """Return the step's stages under the run's perturbation, or none if the run omits the step."""
    if not isinstance(stage := run.pipeline.get(subclusterer.stage_name), Subcluster):
        return Pipeline()
    original, perturbed = original.reseed(run.seed), run.pipeline
    if perturbed.get("input") != original.get("input"):  # it starts later, and omits no stage
        original, perturbed = original.clustering, perturbed.clustering
    pipeline, own = stage.derive_pipeline(original, perturbed), stage.pipeline.recipe
    use_rep, n_pcs = own.use_rep, own.n_pcs
    if run.recipe.n_pcs is None and n_pcs == subclusterer.width:
        n_pcs = None  # every column that the changed stages give
    elif run.recipe.use_rep == original.recipe.use_rep:
        n_pcs = n_pcs and min(pipeline.recipe.n_pcs or n_pcs, subclusterer.width)
    elif subclusterer.shares_coordinates:
        use_rep, n_pcs = run.recipe.use_rep, run.recipe.n_pcs
    return pipeline.set_parameters("neighbors", use_rep=use_rep, n_pcs=n_pcs)


def _plan_restricted_run(
    run: Run, pipeline: Pipeline, lineage: np.ndarray, subclusterer: Subclusterer
) -> Run:
    """Cluster the lineage within a graph of all the run's cells, as ``restrict_to`` does."""
    rebuild = run.rebuild and not subclusterer.step.reference.fixed_graph_reason
    step_run = replace(run, pipeline=pipeline.clustering, rebuild=rebuild, cluster_mask=lineage)
    if subclusterer.shares_coordinates and rebuild:
        return replace(step_run, pipeline=run.preprocessing | pipeline.clustering)
    return replace(step_run, rotate=False, thinning=None)


def _plan_separate_run(
    run: Run, pipeline: Pipeline, lineage: np.ndarray, subclusterer: Subclusterer
) -> Run:
    """Compute the coordinates and the graph of the lineage alone."""
    if subclusterer.shares_coordinates and run.preprocessing:
        return replace(run, pipeline=run.preprocessing | pipeline, graph_mask=lineage)
    step_run = Run(run.name, run.parameter, run.value, pipeline, rebuild=True, cell_mask=lineage)
    if not pipeline.preprocessing:  # the object kept the coordinates that it inherited
        return replace(step_run, rotate=run.rotate)
    if run.thinning and not get_preprocessor(step_run, subclusterer.dataset).cells.has_counts:
        raise UnsupportedError(
            f"The step {subclusterer.step.reference.name!r} cannot be rerun from counts, so "
            "thin_counts cannot perturb it. Score its own object with thin_counts."
        )
    step_run = replace(step_run, thinning=run.thinning)
    return step_run.reseed(run.seed or derive_seed(run.recipe.random_state))
