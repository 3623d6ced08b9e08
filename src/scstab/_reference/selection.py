"""Select an exact replay, the best stored graph, or a recipe fitted from the labels."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from .._core.labels import Labels
from .._core.recipe import NEIGHBOR_PARAMETERS, Parameter, Recipe, build_recipe
from .._core.states import Reproduction, Source
from .._execute.dataset import Dataset
from .._execute.engines import REPLAY_ENGINE, SCANPY_ENGINE, EngineChoice, should_replay
from .._execute.replay import estimate_replay_seconds, list_replay_variants
from .._execute.runner import execute_runs
from .._execute.task import Engine
from .._runs.runs import make_unchanged_run
from ..metrics._contingency import ContingencyTable
from .candidates import (
    Candidate,
    diagnose_candidate,
    fit_resolution,
    is_unreachable,
    list_candidates,
)
from .context import InferenceContext
from .inputs import StoredGraph
from .records import RAPIDS, SEURAT, Record, guess_records, list_orphaned_records
from .search import GraphSearch, GraphSettings, list_searchable_representations
from .statistics import LabelledGraph, identify_modularity_weighting
from .thresholds import THRESHOLDS


class Selection(NamedTuple):
    candidate: Candidate
    reproduced: Reproduction
    stored: Candidate | None = None
    """The likeliest candidate on a stored graph, which ``candidate`` may have replaced."""

    @property
    def is_accepted(self) -> bool:
        return self.reproduced != Reproduction.NO

    @property
    def is_unmodified(self) -> bool:
        """Whether the labels fit, and nothing shows that the object changed after clustering."""
        is_exact = self.reproduced == Reproduction.EXACTLY
        return is_exact or diagnose_candidate(self.candidate) == (True, None)


def select_candidate(
    context: InferenceContext, records: list[Record], engine: EngineChoice
) -> Selection | None:
    """Return the best recipe, or else the closest, or ``None`` without records or data."""
    if not records:
        return None
    candidates, record = list_candidates(context, records), records[0]
    if exact := find_exact_replay(candidates, engine):
        return Selection(exact, Reproduction.EXACTLY)
    stored, best = None, None
    if candidates:
        stored = replace(candidates[0], replay_failed=expects_exact_replay(candidates[0], engine))
        best = identify_networkit(_select_graph(context, fit_resolution(stored)), engine)
    elif search := _create_search(context, record, None):
        search.search_globally()
        best = _select_top_candidate(_list_top_candidates(context, record, search))
    if best is None:
        return None
    is_accepted = diagnose_candidate(best).is_accepted
    return Selection(best, Reproduction.APPROXIMATELY if is_accepted else Reproduction.NO, stored)


def iterate_guesses(context: InferenceContext, engine: EngineChoice) -> Iterator[Selection]:
    """Yield the selections for labels without a record: of orphaned records, then of defaults."""
    inputs = context.inputs
    for records in (list_orphaned_records(inputs), guess_records(inputs, context.name)):
        if selection := select_candidate(context, records, engine):
            yield selection
            if selection.is_accepted:
                return


def _select_graph(context: InferenceContext, stored: Candidate) -> Candidate:
    """Return ``stored`` unless the labels clearly prefer a graph that the search builds."""
    if context.statement.names_graph or stored.matches_modularity:
        return stored
    diagnosis, statistics = diagnose_candidate(stored), stored.statistics
    # The search builds plain kNN graphs. They replace no other kind that fits, and never Seurat's.
    if not stored.is_scanpy_knn and (diagnosis.is_accepted or stored.record.convention is SEURAT):
        return stored
    is_typical = (
        statistics.misfit.fraction
        <= THRESHOLDS.typical_misfit_ratio * statistics.rerun_misfit.fraction
    )
    if diagnosis == (True, None) and is_typical and not statistics.is_informative:
        return stored.with_assumed_graph()
    if (search := _create_search(context, stored.record, stored)) is None:
        return _mark_unidentified_parameters(stored, None)
    if diagnosis.is_accepted and statistics.is_informative:
        search.search_locally()
    else:
        search.search_globally()
    top_candidates = _list_top_candidates(context, stored.record, search)
    if diagnosis.is_accepted:
        top_candidates = [
            candidate for candidate in top_candidates if _has_lower_misfit(candidate, stored)
        ]
    if best := _select_top_candidate(top_candidates):
        is_closer = (
            best.statistics.median_ari > statistics.median_ari + THRESHOLDS.default_preference
        )
        if diagnose_candidate(best).is_accepted or (is_closer and not diagnosis.is_accepted):
            return best
    return _mark_unidentified_parameters(stored, search)


def _select_top_candidate(top_candidates: list[Candidate]) -> Candidate | None:
    """Return the candidate whose reruns best reproduce the labels. The first has an advantage."""
    best, best_score = None, (False, -np.inf)
    for rank, candidate in enumerate(map(fit_resolution, top_candidates)):
        statistics = candidate.statistics
        ari = statistics.median_ari - THRESHOLDS.misfit_penalty * statistics.misfit.fraction
        if rank == 0:
            ari += THRESHOLDS.default_preference
        score = (diagnose_candidate(candidate).is_accepted, ari)
        if score > best_score:
            best, best_score = candidate, score
        if score >= (True, THRESHOLDS.same_partition_ari):
            break
    return best


def _has_lower_misfit(candidate: Candidate, stored: Candidate) -> bool:
    """Compare the misfits, at a z-score that falls with the evidence against ``stored``."""
    statistics = stored.statistics
    differing = {
        name for name in NEIGHBOR_PARAMETERS if candidate.recipe[name] != stored.recipe[name]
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
    connections = candidate.labelled_graph.connections
    return bool(differing) and any(
        statistics.misfit.exceeds(connections.compute_misfit(resolution), z_score)
        for resolution in {candidate.recipe.resolution, stored.recipe.resolution}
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
    representations = list_searchable_representations(inputs, context.labels, context.stated)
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
    fixed = set(context.stated)
    if parameters["algorithm"].value in ("leiden", *record.convention.always_weighted):
        # Unweighted Leiden is rare, and the freedom would let other clusterers' labels pass.
        fixed.add("use_weights")
    return GraphSearch(inputs, context.labels.codes, representations, start, fixed)


def _list_top_candidates(
    context: InferenceContext, record: Record, search: GraphSearch
) -> list[Candidate]:
    top_candidates = []
    for settings in search.list_top_candidates():
        fitted = {
            name: Parameter(
                value, Source.FITTED if search.is_fitted(settings, name) else Source.ASSUMED
            )
            for name, value in settings._asdict().items()
        }
        parameters = context.merge_parameters(record) | fitted | context.stated
        recipe = build_recipe(parameters)
        dataset = context.inputs.make_dataset(recipe, context.labels.codes >= 0)
        graph = StoredGraph(None, {name: parameters[name] for name in NEIGHBOR_PARAMETERS})
        top_candidates.append(
            Candidate(record, graph, parameters, LabelledGraph(context.labels, recipe, dataset))
        )
    return top_candidates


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
        if not _can_replay_candidate(candidate, engine):
            continue
        # The statistics only save replays where the record is a guess, or is contradicted.
        if not (candidate.may_be_unmodified or candidate.matches_modularity) and (
            misfit.exceeds(candidates[0].statistics.misfit, THRESHOLDS.z_score)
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
                # With a guessed resolution, other graphs may have the same clusters too.
                is_guess = variant.parameters["resolution"].source == Source.ASSUMED
                is_uncertain = is_guess or variant.matches_modularity is False
                return variant.with_assumed_graph() if is_uncertain else variant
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
    return ContingencyTable(graph.labels.codes, _run_candidate(candidate, engine)).is_identical


def _run_candidate(candidate: Candidate, engine: Engine) -> np.ndarray:
    run = make_unchanged_run(candidate.recipe)
    return execute_runs([run], engine, candidate.labelled_graph.dataset)[run]


def replay_recorded_partition(stored: Candidate, engine: EngineChoice) -> np.ndarray | None:
    """Return the partition that the record describes, if a replay has the recorded modularity."""
    modularity, adjacency = stored.record.modularity, stored.labelled_graph.dataset.get_adjacency()
    if modularity is None or stored.matches_modularity or stored.graph.lost_share:
        return None
    for variant in _list_variants(stored)[:2]:  # the usual variant of each library
        seconds = estimate_replay_seconds(variant.recipe, adjacency)
        if engine == "fast" or (engine == "auto" and seconds > THRESHOLDS.max_replay_seconds):
            continue
        codes = _run_candidate(variant, REPLAY_ENGINE)
        if identify_modularity_weighting(adjacency, codes, stored.recipe.resolution, modularity):
            return codes
    return None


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
