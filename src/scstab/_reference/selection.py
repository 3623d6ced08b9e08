"""Select an exact replay, the best stored graph, or a recipe fitted from the labels."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.recipe import NEIGHBOR_PARAMETERS, Parameter, build_recipe
from .._core.states import Reproduction, Source
from .._execute.engines import EngineChoice
from .candidates import Candidate, diagnose_candidate
from .conventions import SEURAT
from .inputs import StoredGraph
from .neighbor_parameters import list_searchable_representations
from .problem import RecipeProblem
from .records import Record
from .replay import expects_exact_replay, find_exact_replay, identify_networkit
from .resolution import fit_resolution
from .search import GraphSearch, GraphSettings
from .statistics import LabelledGraph
from .thresholds import THRESHOLDS


class Outcome(NamedTuple):
    candidate: Candidate
    reproduced: Reproduction
    stored: Candidate | None = None
    """The likeliest candidate on a stored graph, which ``candidate`` may have replaced."""


def select_candidate(
    problem: RecipeProblem, candidates: list[Candidate], record: Record, engine: EngineChoice
) -> Outcome | None:
    """Return the best recipe, or else the closest. Return ``None`` if there is nothing to cluster.

    ``record`` has the clusterer's parameters for the case that ``candidates`` is empty.
    """
    if exact := find_exact_replay(candidates, engine):
        return Outcome(exact, Reproduction.EXACTLY)
    stored, best = None, None
    if candidates:
        stored = replace(candidates[0], replay_failed=expects_exact_replay(candidates[0], engine))
        best = identify_networkit(_select_graph(problem, fit_resolution(stored)), engine)
    elif search := _create_search(problem, record, None):
        search.search_globally()
        best = _select_finalist(_list_finalists(problem, record, search))
    if best is None:
        return None
    is_accepted = diagnose_candidate(best).is_accepted
    return Outcome(best, Reproduction.APPROXIMATELY if is_accepted else Reproduction.NO, stored)


def _select_graph(problem: RecipeProblem, stored: Candidate) -> Candidate:
    """Return ``stored`` unless the labels clearly prefer a graph that the search builds."""
    diagnosis, statistics = diagnose_candidate(stored), stored.statistics
    if problem.statement.names_graph or stored.matches_modularity:
        return stored
    # The search builds plain kNN graphs. They replace no other kind that fits, and never Seurat's.
    if not stored.is_scanpy_knn and (diagnosis.is_accepted or stored.record.convention is SEURAT):
        return stored
    is_typical = (
        statistics.misfit.fraction
        <= THRESHOLDS.typical_misfit_ratio * statistics.rerun_misfit.fraction
    )
    if diagnosis == (True, None) and is_typical and not statistics.is_informative:
        return stored.with_assumed(NEIGHBOR_PARAMETERS)
    if (search := _create_search(problem, stored.record, stored)) is None:
        return _mark_unidentified_parameters(stored, None)
    if diagnosis.is_accepted and statistics.is_informative:
        search.search_locally()
    else:
        search.search_globally()
    finalists = _list_finalists(problem, stored.record, search)
    if diagnosis.is_accepted:
        finalists = [finalist for finalist in finalists if _has_lower_misfit(finalist, stored)]
    if best := _select_finalist(finalists):
        is_closer = (
            best.statistics.median_ari > statistics.median_ari + THRESHOLDS.default_preference
        )
        if diagnose_candidate(best).is_accepted or (is_closer and not diagnosis.is_accepted):
            return best
    return _mark_unidentified_parameters(stored, search)


def _select_finalist(finalists: list[Candidate]) -> Candidate | None:
    """Return the finalist whose reruns best reproduce the labels. The first has an advantage."""
    best, best_score = None, (False, -np.inf)
    for rank, finalist in enumerate(map(fit_resolution, finalists)):
        statistics = finalist.statistics
        ari = statistics.median_ari - THRESHOLDS.misfit_penalty * statistics.misfit.fraction
        if rank == 0:
            ari += THRESHOLDS.default_preference
        score = (diagnose_candidate(finalist).is_accepted, ari)
        if score > best_score:
            best, best_score = finalist, score
        if score >= (True, THRESHOLDS.same_partition_ari):
            break
    return best


def _has_lower_misfit(finalist: Candidate, stored: Candidate) -> bool:
    """Compare the misfits, at a z-score that falls with the evidence against ``stored``."""
    statistics = stored.statistics
    differing = {
        name for name in NEIGHBOR_PARAMETERS if finalist.recipe[name] != stored.recipe[name]
    }
    if diagnose_candidate(stored).contradicts_record:
        z_score = 0.0
    elif not statistics.passes_agreement_test():
        z_score = THRESHOLDS.weak_z_score if statistics.is_informative else 0.0
    elif (
        differing == {"n_neighbors"}
        and statistics.is_informative
        and stored.recipe.algorithm == "leiden"
    ):
        # Few values of k are tried, so one rarely wins by chance.
        z_score = THRESHOLDS.identification_z_score
    else:
        z_score = THRESHOLDS.z_score
    connections = finalist.labelled_graph.connections
    return bool(differing) and any(
        statistics.misfit.exceeds(connections.compute_misfit(resolution), z_score)
        for resolution in {finalist.recipe.resolution, stored.recipe.resolution}
    )


def _mark_unidentified_parameters(stored: Candidate, search: GraphSearch | None) -> Candidate:
    """Mark as assumed each parameter of the stored graph that the labels do not confirm.

    The graph may have been built after the clustering, so its record alone is no evidence.
    """
    if not stored.is_scanpy_knn or stored.graph.lost_share:
        return stored
    if (
        search is None
        or stored.recipe.use_rep not in search.representations
        or not stored.statistics.is_informative
        or diagnose_candidate(stored).contradicts_record
    ):
        return stored.with_assumed(NEIGHBOR_PARAMETERS)
    settings = GraphSettings(*(stored.recipe[name] for name in GraphSettings._fields))
    return stored.with_assumed(
        name for name in NEIGHBOR_PARAMETERS if search.has_tied_alternative(settings, name)
    )


def _create_search(
    problem: RecipeProblem, record: Record, stored: Candidate | None
) -> GraphSearch | None:
    """Return a search that starts at the stored graph, at its orphaned record, or at defaults."""
    inputs, parameters = problem.inputs, problem.merge_parameters(record)
    representations = list_searchable_representations(inputs, problem.labels, problem.stated)
    if not representations:
        return None
    known = dict(inputs.neighbors_records["neighbors"].params)
    if stored is not None:
        known = {} if stored.graph.fixed_reason else dict(stored.recipe)
    elif known.get("metric") not in ("euclidean", "cosine"):
        known = {}
    use_rep = (
        known["use_rep"] if known.get("use_rep") in representations else next(iter(representations))
    )
    n_pcs, is_ordered = representations[use_rep]
    if is_ordered and known.get("use_rep") in (use_rep, None):
        n_pcs = min(known.get("n_pcs") or n_pcs, n_pcs)
    n_neighbors = min(known.get("n_neighbors", 15), inputs.n_cells)
    start = GraphSettings(use_rep, n_pcs, known.get("metric", "euclidean"), n_neighbors, True)
    start = start._replace(
        **{name: parameters[name].value for name in start._fields if name in parameters}
    )
    fixed = set(problem.stated)
    if parameters["algorithm"].value in ("leiden", *record.convention.always_weighted):
        # Unweighted Leiden is rare, and the freedom would let other clusterers' labels pass.
        fixed.add("use_weights")
    return GraphSearch(inputs, problem.labels.codes, representations, start, fixed)


def _list_finalists(problem: RecipeProblem, record: Record, search: GraphSearch) -> list[Candidate]:
    finalists = []
    for settings in search.list_finalists():
        fitted = {
            name: Parameter(
                value, Source.FITTED if search.is_fitted(settings, name) else Source.ASSUMED
            )
            for name, value in settings._asdict().items()
        }
        parameters = problem.merge_parameters(record) | fitted | problem.stated
        recipe = build_recipe(parameters)
        dataset = problem.inputs.make_dataset(recipe, problem.labels.codes >= 0)
        graph = StoredGraph(None, {name: parameters[name] for name in NEIGHBOR_PARAMETERS})
        finalists.append(
            Candidate(record, graph, parameters, LabelledGraph(problem.labels, recipe, dataset))
        )
    return finalists
