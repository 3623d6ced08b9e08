"""Repeat a subclustering step within each run, under that run's perturbation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._core.errors import UnsupportedError
from .._core.labels import overlay_partition, select_lineage
from .._core.recipe import Recipe
from .._perturbations.embedding import derive_integration_seed
from .._preprocessing.pipeline import PCASteps, Pipeline
from .._runs.reference import Step
from .._runs.runs import Run
from .dataset import Dataset
from .engines import FAST_ENGINE
from .runner import ProgressBar, execute_runs


class Subclusterer(NamedTuple):
    """A step after the first, with all that is needed to rerun it."""

    step: Step
    dataset: Dataset
    width: int
    """The number of dimensions that its representation has."""
    pipeline: Pipeline | None = None
    """Computes the coordinates of a step made in its own object. It covers all cells."""
    shares_coordinates: bool = False
    """Whether its coordinates are those of the first step."""


def subcluster_runs(
    partitions: Mapping[Run, np.ndarray],
    root_recipe: Recipe,
    subclusterer: Subclusterer,
    progress: ProgressBar,
) -> dict[Run, np.ndarray]:
    """Return ``partitions`` with the clusters that match the step's lineage subclustered.

    A run whose lineage has too few cells to cluster keeps its clusters.
    """
    step, pipeline = subclusterer.step, subclusterer.pipeline
    reference_lineage = step.reference.labels.codes >= 0
    # Stored coordinates of a separate object exist only for the reference's lineage.
    covers_all_cells = (
        subclusterer.shares_coordinates or pipeline is None or pipeline.expression is not None
    )
    shared_masks: dict[bytes, np.ndarray] = {}  # runs with the same mask share their graph
    step_runs = {}
    for run, partition in partitions.items():
        lineage = select_lineage(partition, reference_lineage)
        if not covers_all_cells:
            lineage &= reference_lineage
        lineage = shared_masks.setdefault(np.packbits(lineage).tobytes(), lineage)
        recipe = _transfer_perturbation(run.recipe, root_recipe, subclusterer)
        if lineage.sum() <= (recipe.n_neighbors if step.is_separate else 1):
            progress.update()
        elif step.is_separate:
            step_runs[run] = _plan_separate_run(run, recipe, root_recipe, lineage, subclusterer)
        else:
            step_runs[run] = _plan_restricted_run(run, recipe, lineage, subclusterer)
    subclusters = execute_runs([*step_runs.values()], FAST_ENGINE, subclusterer.dataset, progress)
    return {
        run: overlay_partition(partition, subclusters[step_runs[run]])
        if run in step_runs
        else partition
        for run, partition in partitions.items()
    }


def _transfer_perturbation(perturbed: Recipe, root: Recipe, subclusterer: Subclusterer) -> Recipe:
    """Return the step's recipe, changed as ``root`` was: numbers by the same factor."""
    recipe = subclusterer.step.reference.recipe
    changes: dict[str, Any] = {
        "resolution": recipe.resolution * perturbed.resolution / root.resolution,
        "n_neighbors": max(2, round(recipe.n_neighbors * perturbed.n_neighbors / root.n_neighbors)),
    }
    changes |= {
        name: perturbed[name]
        for name in ("metric", "random_state")
        if perturbed[name] != root[name]
    }
    if perturbed.use_rep != root.use_rep:
        if subclusterer.shares_coordinates:
            changes |= {"use_rep": perturbed.use_rep, "n_pcs": perturbed.n_pcs}
    elif recipe.n_pcs and perturbed.n_pcs and root.n_pcs:
        n_pcs = round(recipe.n_pcs * perturbed.n_pcs / root.n_pcs)
        changes["n_pcs"] = min(max(1, n_pcs), subclusterer.width)
    return replace(recipe, **changes)


def _plan_restricted_run(
    run: Run, recipe: Recipe, lineage: np.ndarray, subclusterer: Subclusterer
) -> Run:
    """Cluster the lineage within a graph of all the run's cells, as ``restrict_to`` does."""
    rebuild = run.rebuild and not subclusterer.step.reference.fixed_graph_reason
    run = replace(run, recipe=recipe, rebuild=rebuild, cluster_mask=lineage)
    if subclusterer.shares_coordinates and rebuild:
        return run
    return replace(run, rotate=False, embed=None, thinning=None, n_top_genes=None)


def _plan_separate_run(
    run: Run, recipe: Recipe, root: Recipe, lineage: np.ndarray, subclusterer: Subclusterer
) -> Run:
    """Compute the coordinates and the graph of the lineage alone."""
    step_run = Run(run.name, run.parameter, run.value, recipe, rebuild=True, cell_mask=lineage)
    if (pipeline := subclusterer.pipeline) is None:
        if not isinstance(run.embed, Pipeline):
            return replace(step_run, rotate=run.rotate)
        coordinates = run.embed.compute_run_coordinates(run)
        padded = np.zeros((len(lineage), coordinates.shape[1]), np.float32)
        padded[run.select_cells(np.arange(len(lineage)))] = coordinates
        return replace(step_run, embed=Pipeline(len(lineage), padded))

    if run.thinning is not None and not (pipeline.expression and pipeline.expression.is_counts):
        raise UnsupportedError(
            f"The step {subclusterer.step.reference.name!r} cannot be rerun from counts, so "
            "thin_counts cannot perturb it. Score its own object with thin_counts."
        )
    n_top_genes = None
    if isinstance(steps := pipeline.pca, PCASteps):
        if run.n_top_genes and root.n_genes and steps.can_select_genes:
            n_top_genes = round(steps.gene_mask.sum() * run.n_top_genes / root.n_genes)
        if pipeline.harmony is None:  # only Harmony depends on the unused components
            pipeline = subclusterer.dataset.get_or_compute(
                ("pipeline", recipe.n_pcs),
                lambda: Pipeline(
                    len(lineage), replace(steps, n_comps=recipe.n_pcs or steps.n_comps)
                ),
            )
    seed = run.integration_seed or derive_integration_seed(run.recipe.random_state)
    return replace(
        step_run,
        embed=pipeline,
        thinning=run.thinning,
        n_top_genes=n_top_genes,
        integration_seed=seed if pipeline.harmony else 0,
    )
