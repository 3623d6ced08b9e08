"""Decide which stored runs remain valid beside those of a new call."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from .._core.messages import join_words, logger
from .._core.recipe import (
    NEIGHBOR_PARAMETERS,
    PREPROCESSING_PARAMETERS,
    REPLAY_PARAMETERS,
    Parameters,
)
from .._core.staleness import Staleness
from .._core.states import PerturbationKind, Reproduction
from .._execute.controls import is_refit_control
from .._preprocessing.parameters import list_step_names
from .._runs.reference import Reference
from .result import Result


def select_reusable_runs(
    previous: Result | None, key: str, reference: Reference, replacing: Collection[str]
) -> Result:
    """Return the part of ``previous`` that stays valid, without the perturbations ``replacing``.

    ``reference`` has no parameters if no new run uses a recipe.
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
        bare = replace(previous.reference, parameters={}, reproduced=Reproduction.NOT_CHECKED)
        previous = replace(previous, reference=bare, skipped={}, seed_control="")
    else:
        names = _drop_stale_representations(previous, names)
    if reference.parameters:
        reference, names = _reconcile_preprocessing(previous, reference, names)
    else:
        reference = replace(previous.reference, labels=reference.labels)
    return replace(previous.select_perturbations(names), reference=reference, staleness=Staleness())


def list_alternative_representations(result: Result, *perturbations: str) -> set[str]:
    """Return the stored representations that these runs used in place of the reference's."""
    runs = result.runs.loc[result.list_runs(*perturbations)]
    return set(runs["value"][runs["parameter"] == "use_rep"])


def _drop_stale_representations(previous: Result, names: list[str]) -> list[str]:
    changed = set(previous.staleness.representations)
    stale = [name for name in names if list_alternative_representations(previous, name) & changed]
    if stale:
        logger.warning(
            "Dropping %s from %r: a representation has changed.", join_words(stale), previous.key
        )
    return [name for name in names if name not in stale]


def _reconcile_preprocessing(
    previous: Result, reference: Reference, names: list[str]
) -> tuple[Reference, list[str]]:
    """Return ``reference`` and the ``names`` to keep, such that one pipeline describes all runs."""
    stored, current = _get_preprocessing(previous.reference), _get_preprocessing(reference)
    is_inferred = bool(list_step_names(reference.recipe))
    refitted = [name for name in names if _uses_pipeline(previous, name)]
    is_compatible = all(
        name in stored and stored[name].value == parameter.value
        for name, parameter in current.items()
    )
    if is_inferred and is_compatible and len(stored) == len(current):
        return reference, names
    stored_reason = previous.reference.fixed_preprocessing_reason
    dependents = [name for name in refitted if name in previous.perturbations]
    if dependents and is_compatible and not is_inferred:
        parameters = stored | reference.parameters
        return replace(
            reference, parameters=parameters, fixed_preprocessing_reason=stored_reason
        ), names
    if dependents:
        logger.warning(
            "Dropping %s from %r: the preprocessing has changed.",
            join_words(dependents),
            previous.key,
        )
    if not (is_inferred or stored or reference.fixed_preprocessing_reason):
        reference = replace(reference, fixed_preprocessing_reason=stored_reason)
    return reference, [name for name in names if name not in refitted]


def _get_preprocessing(reference: Reference) -> Parameters:
    parameters = reference.parameters
    return {name: parameters[name] for name in PREPROCESSING_PARAMETERS if name in parameters}


def _uses_pipeline(result: Result, name: str) -> bool:
    """Return whether the perturbation or control ``name`` has runs of the inferred pipeline."""
    if name not in result.perturbation_info:
        return is_refit_control(name)
    if result.perturbation_info[name].kind == PerturbationKind.INTEGRATION_SEED:
        return True
    return any(map(is_refit_control, result.runs["control"][result.list_runs(name)]))


def _find_incompatibility(previous: Result, reference: Reference) -> str:
    """Return why no run of ``previous`` can be kept, or an empty string."""
    if not previous.is_complete:
        return "some of its slots have been removed"
    if previous.staleness.cells_changed:
        return "the cells have changed"
    has_same_labels = np.array_equal(previous.labels.codes, reference.labels.codes)
    if previous.reference_name != reference.name or not has_same_labels:
        return "the reference has changed"
    if _identify_steps(previous.reference) != _identify_steps(reference):
        return "the steps behind the labels have changed"
    return ""


def _identify_steps(reference: Reference) -> list[str]:
    return [step.fingerprint for step in reference.steps]


def _has_recipe_changed(previous: Result, reference: Reference) -> bool:
    """Return whether the graph or the clusterer differs from that of the stored runs."""
    stored_recipe, recipe = previous.recipe, reference.recipe
    if stored_recipe is None:
        return False
    if any(map(previous.staleness.affects, previous.reference.list_stored_recipes())):
        return True
    if not reference.parameters:
        return False
    names = set(stored_recipe) - set(PREPROCESSING_PARAMETERS)
    # A check without replay cannot determine these, and the kernels do not depend on them.
    if not previous.reference.reproduced == reference.reproduced == Reproduction.EXACTLY:
        names -= set(REPLAY_PARAMETERS)
    differs = any(stored_recipe[name] != recipe[name] for name in names) or any(
        stored_step.reference.recipe[name] != step.reference.recipe[name]
        for stored_step, step in zip(previous.reference.steps[1:], reference.steps[1:], strict=True)
        for name in (*NEIGHBOR_PARAMETERS, "resolution")
    )
    return differs or previous.reference.labelled_only != reference.labelled_only
