"""Find the library settings under which ``sc.tl.leiden`` returns exactly the labels."""

from dataclasses import replace
from importlib.util import find_spec

from .._core.labels import Labels
from .._core.recipe import NEIGHBOR_PARAMETERS, Parameter, Recipe
from .._core.states import Source
from .._execute.dataset import Dataset
from .._execute.engines import REPLAY_ENGINE, SCANPY_ENGINE, EngineChoice, should_replay
from .._execute.replay import list_replay_variants
from .._execute.runner import execute_runs
from .._execute.task import Engine
from .._runs.runs import make_unchanged_run
from ..metrics._contingency import ContingencyTable
from .candidates import Candidate, is_unreachable
from .conventions import RAPIDS
from .thresholds import THRESHOLDS


def can_replay(labels: Labels, recipe: Recipe, dataset: Dataset, engine: EngineChoice) -> bool:
    """Return whether ``engine`` accepts the cost of the likeliest replay of ``recipe``."""
    if recipe.algorithm != "leiden" or recipe.obsp is None or engine == "fast":
        return False
    likeliest = replace(recipe, **list_replay_variants(labels, recipe)[0])
    return should_replay(engine, likeliest, dataset.get_adjacency())


def _can_replay_candidate(candidate: Candidate, engine: EngineChoice) -> bool:
    graph = candidate.labelled_graph
    is_rapids = candidate.record.convention is RAPIDS
    return not is_rapids and can_replay(graph.labels, candidate.recipe, graph.dataset, engine)


def find_exact_replay(candidates: list[Candidate], engine: EngineChoice) -> Candidate | None:
    """Return the first candidate that replays exactly, with the parameters of that replay."""
    for candidate in candidates:
        misfit = candidate.statistics.misfit
        if (
            not _can_replay_candidate(candidate, engine)
            or misfit.exceeds(candidates[0].statistics.misfit, THRESHOLDS.z_score)
            or misfit.smoothed_fraction > THRESHOLDS.max_replay_misfit
            or is_unreachable(candidate)
        ):
            continue
        adjacency = candidate.labelled_graph.dataset.get_adjacency()
        for variant in _list_variants(candidate):
            if should_replay(engine, variant.recipe, adjacency) and _reproduces_labels(
                variant, REPLAY_ENGINE
            ):
                # With another modularity, this is a later graph that has the same clusters.
                is_later_graph = variant.matches_modularity is False
                return variant.with_assumed(NEIGHBOR_PARAMETERS) if is_later_graph else variant
    return None


def _list_variants(candidate: Candidate) -> list[Candidate]:
    source, flavor = candidate.parameters["random_state"].source, candidate.parameters.get("flavor")
    is_known = candidate.record.is_from_scanpy and source != Source.STATED
    variants = list_replay_variants(
        candidate.labelled_graph.labels,
        candidate.recipe,
        seed_recorded=source == Source.RECORDED if is_known else None,
    )
    return [
        candidate.with_parameters(
            {name: Parameter(value, Source.INFERRED) for name, value in variant.items()}
            | candidate.parameters
        )
        for variant in variants
        if flavor is None or variant["flavor"] == flavor.value
    ]


def _reproduces_labels(candidate: Candidate, engine: Engine) -> bool:
    graph = candidate.labelled_graph
    (rerun,) = execute_runs([make_unchanged_run(candidate.recipe)], engine, graph.dataset).values()
    return ContingencyTable(graph.labels.codes, rerun).is_identical


def identify_networkit(candidate: Candidate, engine: EngineChoice) -> Candidate:
    """Add ``flavor="networkit"`` to ``candidate`` if that flavor returns exactly its labels."""
    if (
        not candidate.matches_modularity
        or "flavor" in candidate.parameters
        or not _can_replay_candidate(candidate, engine)
        or find_spec("networkit") is None
    ):
        return candidate
    variant = candidate.with_parameters({"flavor": Parameter("networkit", Source.INFERRED)})
    return variant if _reproduces_labels(variant, SCANPY_ENGINE) else candidate


def expects_exact_replay(candidate: Candidate, engine: EngineChoice) -> bool:
    """Return whether a replay is tried, and can fail only if the object was modified.

    That is so for igraph, whose results do not depend on its version, unlike leidenalg's.
    A record with a modularity is checked by that instead.
    """
    labels, record = candidate.labelled_graph.labels, candidate.record
    sources = {candidate.parameters[name].source for name in ("resolution", "random_state")}
    return (
        record.is_from_scanpy
        and record.modularity is None
        and sources == {Source.RECORDED}
        and bool((labels.codes >= 0).all())
        and labels.order == list(map(str, range(len(labels.order))))
        and not labels.is_ordered_by_size()
        and _can_replay_candidate(candidate, engine)
        and list_replay_variants(labels, candidate.recipe)[0]["flavor"] == "igraph"
    )
