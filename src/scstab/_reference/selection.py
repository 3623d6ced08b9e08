"""Select an exact replay, the best stored graph, or a recipe fitted from the labels."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from .._core.labels import Labels
from .._core.recipe import NEIGHBOR_PARAMETERS, Recipe, build_recipe, make_parameters
from .._core.states import Reproduction, Source
from .._execute.dataset import Dataset
from .._execute.engines import REPLAY_ENGINE, SCANPY_ENGINE, EngineChoice, should_replay
from .._execute.replay import estimate_replay_seconds, list_replay_variants
from .._execute.runner import execute_runs
from .._execute.task import Engine
from .._runs.runs import make_unchanged_run
from ..metrics._contingency import ContingencyTable
from .candidates import MISFIT_PENALTY, Candidate, list_candidates
from .context import InferenceContext
from .inputs import StoredGraph
from .records import RAPIDS, SEURAT, Record, guess_records, list_orphaned_records
from .search import (
    DEFAULT_PREFERENCE,
    IDENTIFICATION_Z_SCORE,
    GraphSearch,
    GraphSettings,
    list_searchable_representations,
)
from .statistics import (
    SAME_PARTITION_ARI,
    WEAK_Z_SCORE,
    Z_SCORE,
    LabelledGraph,
    identify_modularity_weighting,
)

_TYPICAL_MISFIT_RATIO = 1.1
"""The ratio of the labels' misfit to the reruns' up to which the labels resemble a rerun."""
_MAX_REPLAY_MISFIT = 0.45
"""Above this misfit only scanpy's own record, of an unmodified object, is replayed."""
_MAX_REPLAY_SECONDS = 5
"""The estimated cost up to which ``"auto"`` replays the record of an overwritten column."""


class Selection(NamedTuple):
    candidate: Candidate
    reproduced: Reproduction
    stored: Candidate | None = None
    """The likeliest candidate on a stored graph, which ``candidate`` may have replaced."""


def select_candidate(
    context: InferenceContext, records: list[Record], engine: EngineChoice
) -> Selection | None:
    """Return the best recipe, or else the closest, or ``None`` without records or data."""
    candidates = list_candidates(context, records)
    if exact := _find_exact_replay(candidates, engine):
        return Selection(exact, Reproduction.EXACTLY)
    if candidates:
        stored = replace(candidates[0], replay_failed=_expects_exact_replay(candidates[0], engine))
        best = _identify_networkit(_select_graph(context, stored.fit_resolution()), engine)
    elif records and (search := _create_search(context, records[0], None)):
        search.search_globally()
        stored, best = (
            None,
            _select_top_candidate(_list_top_candidates(context, records[0], search)),
        )
    else:
        return None
    reproduced = Reproduction.APPROXIMATELY if best.is_accepted else Reproduction.NO
    return Selection(best, reproduced, stored)


def iterate_guesses(context: InferenceContext, engine: EngineChoice) -> Iterator[Selection]:
    """Yield the selections for labels without a record: of orphaned records, then of defaults."""
    inputs = context.inputs
    for records in (list_orphaned_records(inputs), guess_records(inputs, context.name, {})):
        if selection := select_candidate(context, records, engine):
            yield selection
            if selection.reproduced != Reproduction.NO:
                return


def _select_graph(context: InferenceContext, stored: Candidate) -> Candidate:
    """Return ``stored`` unless the labels clearly prefer a graph that the search builds."""
    if context.statement.names_graph or stored.matches_modularity:
        return stored
    # The search builds plain kNN graphs. They replace no other kind that fits, and never Seurat's.
    if not stored.is_scanpy_knn and (stored.is_accepted or stored.record.convention is SEURAT):
        return stored
    is_typical = stored.misfit.fraction <= _TYPICAL_MISFIT_RATIO * stored.rerun_misfit.fraction
    if stored.is_unmodified and is_typical and not stored.is_informative:
        return stored.with_assumed_graph()
    if (search := _create_search(context, stored.record, stored)) is None:
        return _mark_unidentified_parameters(stored, None)
    if stored.is_accepted and stored.is_informative:
        search.search_locally()
    else:
        search.search_globally()
    rivals = _list_top_candidates(context, stored.record, search)
    if stored.is_accepted:
        rivals = [rival for rival in rivals if _has_lower_misfit(rival, stored)]
    if rivals:
        best = _select_top_candidate(rivals)
        is_closer = best.median_ari > stored.median_ari + DEFAULT_PREFERENCE
        if best.is_accepted or (is_closer and not stored.is_accepted):
            return best
    return _mark_unidentified_parameters(stored, search)


def _select_top_candidate(candidates: list[Candidate]) -> Candidate:
    """Return the candidate whose reruns best reproduce the labels. The first has an advantage."""
    best, best_score = candidates[0], (False, -np.inf)
    for rank, candidate in enumerate(map(Candidate.fit_resolution, candidates)):
        ari = candidate.median_ari - MISFIT_PENALTY * candidate.misfit.fraction
        score = (candidate.is_accepted, ari + DEFAULT_PREFERENCE * (rank == 0))
        if score > best_score:
            best, best_score = candidate, score
        if score >= (True, SAME_PARTITION_ARI):
            break
    return best


def _has_lower_misfit(rival: Candidate, stored: Candidate) -> bool:
    """Compare the misfits, at a z-score that falls with the evidence against ``stored``."""
    differing = [name for name in NEIGHBOR_PARAMETERS if rival.recipe[name] != stored.recipe[name]]
    z_score: float = Z_SCORE
    if stored.contradicts_record:
        z_score = 0
    elif not stored.passes_agreement_test():
        z_score = WEAK_Z_SCORE if stored.is_informative else 0
    elif (
        differing == ["n_neighbors"]
        and stored.is_informative
        and stored.recipe.algorithm == "leiden"
    ):
        z_score = IDENTIFICATION_Z_SCORE  # Few values of k are tried, so one rarely wins by chance.
    return bool(differing) and any(
        stored.misfit.exceeds(rival.connections.compute_misfit(resolution), z_score)
        for resolution in {rival.recipe.resolution, stored.recipe.resolution}
    )


def _mark_unidentified_parameters(stored: Candidate, search: GraphSearch | None) -> Candidate:
    """Mark as assumed each parameter of the stored graph that the labels do not confirm.

    The graph may have been built after the clustering, so its record alone is no evidence.
    """
    if not stored.is_scanpy_knn or stored.source.lost_share:
        return stored
    is_testable = stored.is_informative and not stored.contradicts_record
    if not (is_testable and search and stored.recipe.use_rep in search.representations):
        return stored.with_assumed_graph()
    settings = GraphSettings(*(stored.recipe[name] for name in GraphSettings._fields))
    return stored.with_assumed(
        name for name in NEIGHBOR_PARAMETERS if search.has_tied_alternative(settings, name)
    )


def _create_search(
    context: InferenceContext, record: Record, stored: Candidate | None
) -> GraphSearch | None:
    """Return a search that starts at the stored graph, at its orphaned record, or at defaults."""
    inputs, parameters = context.inputs, context.merge_parameters(record)
    if not (representations := list_searchable_representations(context)):
        return None
    known = inputs.neighbors_records["neighbors"].params
    if stored is not None:
        known = {} if stored.source.fixed_reason else stored.recipe
    elif known.get("metric") not in ("euclidean", "cosine"):
        known = {}
    use_rep = next(
        name for name in (known.get("use_rep"), *representations) if name in representations
    )
    n_pcs, is_ordered = representations[use_rep]
    if is_ordered and known.get("use_rep") in (use_rep, None):
        n_pcs = min(known.get("n_pcs") or n_pcs, n_pcs)
    n_neighbors = min(known.get("n_neighbors", 15), inputs.n_cells)
    start = GraphSettings(use_rep, n_pcs, known.get("metric", "euclidean"), n_neighbors, True)
    given = {name: parameters[name].value for name in start._fields if name in parameters}
    fixed = set(context.stated)
    if parameters["algorithm"].value in ("leiden", *record.convention.always_weighted):
        # Unweighted Leiden is rare, and the freedom would let other clusterers' labels pass.
        fixed.add("use_weights")
    return GraphSearch(context, representations, start._replace(**given), fixed)


def _list_top_candidates(
    context: InferenceContext, record: Record, search: GraphSearch
) -> list[Candidate]:
    candidates, labels = [], context.labels
    for fitted in search.list_top_parameters():
        parameters = context.merge_parameters(record) | fitted | context.stated
        dataset = context.inputs.make_dataset(build_recipe(parameters), labels.codes >= 0)
        graph = LabelledGraph(labels, dataset)
        candidates.append(Candidate(graph, parameters, record, StoredGraph({})))
    return candidates


def can_replay(labels: Labels, recipe: Recipe, dataset: Dataset, engine: EngineChoice) -> bool:
    """Return whether ``engine`` accepts the cost of the likeliest replay of ``recipe``."""
    if recipe.algorithm != "leiden" or recipe.obsp is None or engine == "fast":
        return False
    likeliest = replace(recipe, **list_replay_variants(labels, recipe)[0])
    return should_replay(engine, likeliest, dataset.get_adjacency())


def _can_replay_candidate(candidate: Candidate, engine: EngineChoice) -> bool:
    graph, is_rapids = candidate.graph, candidate.record.convention is RAPIDS
    return not is_rapids and can_replay(graph.labels, candidate.recipe, graph.dataset, engine)


def _find_exact_replay(candidates: list[Candidate], engine: EngineChoice) -> Candidate | None:
    """Return the first candidate that replays exactly, with the parameters of that replay."""
    for candidate in candidates:
        if not _can_replay_candidate(candidate, engine):
            continue
        # The statistics only save replays where the record is a guess, or is contradicted.
        is_contradicted = candidate.matches_modularity is False or candidate.source.lost_share
        is_trusted = candidate.record.is_from_scanpy and not is_contradicted
        if not (is_trusted or candidate.matches_modularity) and (
            candidate.misfit.exceeds(candidates[0].misfit, Z_SCORE)
            or candidate.misfit.smoothed_fraction > _MAX_REPLAY_MISFIT
            or candidate.is_unreachable(candidate.recipe)
        ):
            continue
        for variant in _list_variants(candidate):
            is_affordable = should_replay(
                engine, variant.recipe, variant.graph.dataset.get_adjacency()
            )
            if is_affordable and _reproduces_labels(variant, REPLAY_ENGINE):
                # With another modularity, this is a later graph that has the same clusters.
                # With a guessed resolution, other graphs may have the same clusters too.
                is_guess = variant.resolution_source == Source.ASSUMED
                is_uncertain = is_guess or variant.matches_modularity is False
                return variant.with_assumed_graph() if is_uncertain else variant
    return None


def _list_variants(candidate: Candidate) -> list[Candidate]:
    parameters, labels = candidate.parameters, candidate.graph.labels
    source = parameters["random_state"].source
    is_known = candidate.record.is_from_scanpy and source != Source.STATED
    seed_recorded = source == Source.RECORDED if is_known else None
    return [
        replace(candidate, parameters=make_parameters(Source.INFERRED, **variant) | parameters)
        for variant in list_replay_variants(labels, candidate.recipe, seed_recorded=seed_recorded)
        if "flavor" not in parameters or variant["flavor"] == candidate.recipe.flavor
    ]


def _reproduces_labels(candidate: Candidate, engine: Engine) -> bool:
    codes = _run_candidate(candidate, engine)
    return ContingencyTable(candidate.graph.labels.codes, codes).is_identical


def _run_candidate(candidate: Candidate, engine: Engine) -> np.ndarray:
    run = make_unchanged_run(candidate.recipe)
    return execute_runs([run], engine, candidate.graph.dataset)[run]


def replay_recorded_partition(stored: Candidate, engine: EngineChoice) -> np.ndarray | None:
    """Return the partition that the record describes, if a replay has the recorded modularity."""
    modularity, adjacency = stored.record.modularity, stored.graph.dataset.get_adjacency()
    if modularity is None or stored.source.lost_share or engine == "fast":
        return None
    for variant in _list_variants(stored)[:2]:  # the usual variant of each library
        seconds = estimate_replay_seconds(variant.recipe, adjacency)
        if engine == "auto" and seconds > _MAX_REPLAY_SECONDS:
            continue
        codes = _run_candidate(variant, REPLAY_ENGINE)
        if identify_modularity_weighting(adjacency, codes, stored.recipe.resolution, modularity):
            return codes
    return None


def _identify_networkit(candidate: Candidate, engine: EngineChoice) -> Candidate:
    """Add ``flavor="networkit"`` to ``candidate`` if that flavor returns exactly its labels."""
    may_be_networkit = candidate.matches_modularity and "flavor" not in candidate.parameters
    if not (
        may_be_networkit and _can_replay_candidate(candidate, engine) and find_spec("networkit")
    ):
        return candidate
    variant = candidate.with_parameters(make_parameters(Source.INFERRED, flavor="networkit"))
    return variant if _reproduces_labels(variant, SCANPY_ENGINE) else candidate


def _expects_exact_replay(candidate: Candidate, engine: EngineChoice) -> bool:
    """Return whether a replay is tried, and can fail only if the object was modified.

    That is so for igraph, whose results do not depend on its version, unlike leidenalg's.
    A record with a modularity is checked by that instead.
    """
    labels, record = candidate.graph.labels, candidate.record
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
