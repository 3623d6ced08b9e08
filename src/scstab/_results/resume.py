"""Decide which stored runs remain valid beside those of a new call."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from .._core.messages import join_words, logger
from .._core.recipe import NEIGHBOR_PARAMETERS, REPLAY_PARAMETERS
from .._core.staleness import Staleness
from .._core.states import Coordinates, Reproduction
from .._runs.reference import Preprocessing, Reference
from ..stages._clustering import CLUSTERING_PARAMETERS
from ..stages._pipeline import Pipeline
from .result import Result


def select_reusable_runs(
    previous: Result | None,
    key: str,
    reference: Reference,
    replacing: Collection[str],
    *,
    reruns_preprocessing: bool = False,
) -> Result:
    """Return the part of ``previous`` that stays valid, without the perturbations ``replacing``.

    ``reference`` has no parameters if no new run uses a recipe. ``reruns_preprocessing`` says
    whether any new run has ``Coordinates.RERUN``.
    """
    if previous is None:
        return Result(key, reference)
    if reason := _find_incompatibility(previous, reference):
        logger.warning("Starting %r afresh, because %s.", key, reason)
        return Result(key, reference)
    for name in sorted(set(replacing).intersection(previous.perturbations)):
        logger.info("Replacing the runs of %r in %r.", name, key)
    # All controls are kept at this point, because the new runs may share one.
    names = [name for name in previous.runs["perturbation"].unique() if name not in replacing]
    if _has_recipe_changed(previous, reference):
        logger.warning("Starting %r afresh, because the recipe or its data has changed.", key)
        names = [name for name in names if name in previous.external_perturbations]
        bare = previous.reference.drop_pipeline()
        previous = replace(previous, reference=bare, skipped={}, seed_control="")
    else:
        names = _drop_stale_perturbations(previous, names)
    if reference.parameters:
        reference, names = _reconcile_preprocessing(
            previous, reference, names, reruns_preprocessing
        )
    else:
        reference = replace(previous.reference, labels=reference.labels)
    return replace(previous.select_perturbations(names), reference=reference, staleness=Staleness())


def list_alternative_representations(result: Result, *perturbations: str) -> set[str]:
    """Return the stored representations that these runs used, perhaps besides the reference's."""
    runs, infos = result.runs.loc[result.list_runs(*perturbations)], result.perturbation_info
    keys = (infos[name].representations for name in perturbations if name in infos)
    return set(runs["value"][runs["parameter"] == "use_rep"]).union(*keys)


def _drop_stale_perturbations(previous: Result, names: list[str]) -> list[str]:
    """Return ``names`` without those whose runs read a changed representation or column."""
    staleness = previous.staleness
    stale = [
        name
        for name, info in previous.perturbation_info.items()
        if name in names
        if list_alternative_representations(previous, name).intersection(staleness.representations)
        or set(info.columns).intersection(staleness.labels)
    ]
    if stale:
        changed = join_words(staleness.changed_slots)
        logger.warning("Dropping %s from %r: %s changed.", join_words(stale), previous.key, changed)
    return [name for name in names if name not in stale]


def _reconcile_preprocessing(
    previous: Result, reference: Reference, names: list[str], reruns_preprocessing: bool
) -> tuple[Reference, list[str]]:
    """Return ``reference`` and the ``names`` to keep, such that one pipeline describes all runs."""
    stored, current = previous.reference.preprocessing, reference.preprocessing
    modes = {name: info.coordinates for name, info in previous.perturbation_info.items()}
    refitted = [name for name in modes if modes[name] == Coordinates.RERUN]
    dependents = [name for name in refitted if name in names]
    if reruns_preprocessing and _is_same_preprocessing(stored.stages, current.stages):
        return reference, names
    if not reruns_preprocessing and dependents:
        return replace(reference, preprocessing=stored), names
    if dependents:
        logger.warning(
            "Dropping %s from %r: the preprocessing has changed.",
            join_words(dependents),
            previous.key,
        )
    kept = [name for name in modes if name not in refitted]
    has_function_runs = any(modes[name] == Coordinates.FUNCTION for name in kept if name in names)
    if current == Preprocessing() and (not stored.stages or (has_function_runs and not refitted)):
        reference = replace(reference, preprocessing=stored)
    kept += [previous.seed_control, *previous.runs["control"][previous.list_runs(*kept)]]
    return reference, [name for name in names if name in kept]


def _is_same_preprocessing(stored: Pipeline, current: Pipeline) -> bool:
    """Format 3 stored no ``input``, and of the other stages only their rows of the recipe."""
    if "input" in stored:
        return stored == current
    stored_values, values = (
        {
            # Two implementations of one algorithm, which the sentences describe alike.
            name: "harmony2" if row.value == "harmonypy2" else row.value
            for name, row in pipeline.list_recipe_rows().items()
            if name != "select_genes.n_top_genes"  # format 3 had it as n_genes
        }
        for pipeline in (stored, current)
    )
    return list(stored) == list(current)[1:] and stored_values == values


def _find_incompatibility(previous: Result, reference: Reference) -> str:
    """Return why no run of ``previous`` can be kept, or an empty string."""
    if not previous.is_complete:
        return "some of its slots have been removed"
    if previous.staleness.cells_changed:
        return "the cells have changed"
    has_same_labels = np.array_equal(previous.labels.codes, reference.labels.codes)
    if previous.reference_name != reference.name or not has_same_labels:
        return "the reference has changed"
    stored_steps, steps = previous.reference.steps, reference.steps
    if [step.fingerprint for step in stored_steps] != [step.fingerprint for step in steps]:
        return "the steps behind the labels have changed"
    return ""


def _has_recipe_changed(previous: Result, reference: Reference) -> bool:
    """Return whether the graph or the clusterer differs from that of the stored runs."""
    stored_recipe, recipe = previous.recipe, reference.recipe
    if stored_recipe is None:
        return False
    if previous.reference.is_affected_by(previous.staleness):
        return True
    if not reference.parameters:
        return False
    names = set(CLUSTERING_PARAMETERS)
    # A check without replay cannot determine these, and the kernels do not depend on them.
    if not previous.reference.reproduced == reference.reproduced == Reproduction.EXACTLY:
        names -= set(REPLAY_PARAMETERS)
    differs = any(stored_recipe[name] != recipe[name] for name in names) or any(
        stored_step.reference.recipe[name] != step.reference.recipe[name]
        for stored_step, step in zip(previous.reference.steps[1:], reference.steps[1:], strict=True)
        for name in (*NEIGHBOR_PARAMETERS, "resolution")
    )
    return differs or previous.reference.labelled_only != reference.labelled_only
