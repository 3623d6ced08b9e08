"""Sentences on how the reference was computed, and on which of its steps the runs repeated."""

from .._core.messages import format_count, join_words
from .._core.states import Coordinates, PerturbationKind, Reproduction, Source
from .._reference.messages import describe_origin
from .._results.result import Result
from .._runs.reference import Preprocessing, Reference, Step
from ..stages import Stage
from ..stages._clustering import build_clustering

_CHECK_SENTENCES = {
    Reproduction.EXACTLY: "Rerunning the recipe reproduced the clustering exactly.",
    Reproduction.APPROXIMATELY: (
        "The recipe fits the clustering, but was not shown to reproduce it exactly."
    ),
    Reproduction.NO: (
        "Rerunning the recipe did not reproduce the clustering, so the scores include that "
        "difference."
    ),
}
_UNKNOWN_SOURCES = (Source.FITTED, Source.ASSUMED)
_PARAMETER_NOUNS = {
    "use_rep": "representation",
    "n_pcs": "number of dimensions",
    "metric": "metric",
    "n_neighbors": "number of neighbours",
    "obsp": "graph",
    "algorithm": "algorithm",
    "resolution": "resolution",
}
DATA_PERTURBATIONS = (
    PerturbationKind.SUBSAMPLE,
    PerturbationKind.LEAVE_OUT,
    PerturbationKind.THIN_COUNTS,
)


def describe_rerun_steps(result: Result) -> str:
    """Return one sentence per clustering on the preprocessing that the runs reran, or why not.

    It covers the perturbations of the data, or else all runs. It is empty if all partitions were
    computed elsewhere.
    """
    if result.recipe is None:
        return ""
    later_steps = (_describe_subclustering(step) for step in result.reference.steps[1:])
    first_step = _describe_first_step_reruns(result)
    if any(step.is_separate for step in result.reference.steps):
        first_step = f"In step 1, {first_step[0].lower()}{first_step[1:]}"
    if failure := result.reference.preprocessing.failure:
        first_step = f"The stated pipeline does not reproduce the labels: {failure}."
    return " ".join([first_step, *later_steps])


def _describe_subclustering(step: Step) -> str:
    preprocessing = step.reference.preprocessing
    sentence = f"Every run repeated the subclustering of {format_count(step.cell_count, 'cell')}"
    if preprocessing.stages.list_titles():
        sentence += f", with its {_describe_rerun_stages(step.reference)}"
    elif preprocessing.fixed_reason:
        sentence += f" on fixed coordinates, because {preprocessing.fixed_reason}"
    return f"{sentence}."


def _describe_rerun_stages(reference: Reference) -> str:
    """Return the titles of the stages, and clauses on what is unknown, fixed or not reproduced."""
    preprocessing = reference.preprocessing
    text = join_words(preprocessing.stages.list_titles())
    titles = [stage.title for stage in _list_unknown_stages(preprocessing)]
    if titles and not reference.is_standard:
        text += f" (your own settings of {join_words(titles)} are unknown)"
    if preprocessing.fixed_reason:
        fixed = "the genes" if "normalize" in preprocessing.stages else "the earlier steps"
        text += f", and held {fixed} fixed, because {preprocessing.fixed_reason}"
    return text


def _list_unknown_stages(preprocessing: Preprocessing) -> list[Stage]:
    """Return the stages with a setting that no replay confirmed, and that nobody stated."""
    return [
        stage
        for stage in preprocessing.stages.values()
        if any(source in _UNKNOWN_SOURCES for _, source in stage.list_recipe_rows().values())
    ]


def _describe_first_step_reruns(result: Result) -> str:
    infos = {name: result.perturbation_info[name] for name in result.perturbations}
    names_by_clause: dict[str, list[str]] = {}
    for name, info in infos.items():
        is_varied = info.kind == PerturbationKind.VARY and info.coordinates != Coordinates.STORED
        if info.kind in DATA_PERTURBATIONS or is_varied:
            clause = _describe_coordinates(info.coordinates, result.reference)
            if is_varied and list(names_by_clause)[:1] == [clause]:
                clause = "changed one stage of that pipeline"
            elif is_varied:
                clause = f"changed one stage, and otherwise {clause}"
            names_by_clause.setdefault(clause, []).append(name)
    if len(names_by_clause) > 1:
        clauses = (f"{join_words(names)} {clause}" for clause, names in names_by_clause.items())
        return f"The runs of {'; those of '.join(clauses)}."
    if names_by_clause:
        ((clause, names),) = names_by_clause.items()
        is_partial = len(names) < len(infos) and infos[names[0]].coordinates != Coordinates.STORED
        return f"The {join_words(names)} runs {clause}." if is_partial else f"The runs {clause}."
    if result.reference.preprocessing.stages:
        return "No run perturbed the cells or the counts."
    return "The runs held the coordinates fixed, because none perturbed the cells or the counts."


def _describe_coordinates(coordinates: str, reference: Reference) -> str:
    """Return the predicate for the runs that obtained their coordinates in this way."""
    preprocessing = reference.preprocessing
    if coordinates == Coordinates.FUNCTION:
        return "reran the preprocessing with your function"
    if coordinates == Coordinates.RERUN:
        return f"reran {_describe_rerun_stages(reference)}"
    if preprocessing.fixed_reason and not preprocessing.stages:
        return f"held the coordinates fixed, because {preprocessing.fixed_reason}"
    return "held the coordinates fixed, so they omit the variation from preprocessing"


def describe_recipe(result: Result) -> list[str]:
    origin = describe_origin(result.reference)
    if result.recipe is None:
        return origin
    if result.reference.is_standard:
        return [*origin, *_describe_standard_pipeline(result.reference)]
    if not (steps := result.reference.steps):
        return [
            *_describe_clustering(result.reference, "It"),
            *origin,
            *_describe_check(result.reference),
        ]
    sentences = [
        f"The labels name the clusters of {format_count(len(steps), 'clustering step')}. Every run "
        "applied its perturbation to each step, and gave each final cluster its majority label."
    ]
    references = result.reference.list_step_references()
    for index, (step, reference) in enumerate(zip(steps, references, strict=True)):
        size = format_count(step.cell_count, "cell")
        if index or reference.origin.clustering != "rerun":
            size = f"{format_count(step.cluster_count, 'cluster')}, {size}"
        if step.is_separate:
            size += " in an object of their own"
        elif index and reference.recipe.obsp is not None:
            size += " of the whole graph"
        sentences += _describe_clustering(
            reference, f"Step {index + 1}, '{reference.name}' ({size}),"
        )
        sentences += _describe_check(reference)
    return [*sentences, *origin]


def _describe_standard_pipeline(reference: Reference) -> list[str]:
    clustering = build_clustering(reference.parameters)
    stages = [stage for name, stage in reference.preprocessing.stages.items() if name != "input"]
    phrases = [stage.describe() for stage in stages]
    phrases.append(f"{clustering['cluster'].describe()} on {clustering['neighbors'].describe()}")
    sentences = [
        f"It consisted of: {'; '.join(phrases)}. Each cluster took its cells' majority label."
    ]
    fitted = [name for name, row in reference.parameters.items() if row.source == Source.FITTED]
    if fitted:
        nouns = join_words(_PARAMETER_NOUNS[name] for name in fitted)
        sentences.append(f"We chose the {nouns} to resolve the labels.")
    return sentences


def _describe_clustering(reference: Reference, subject: str) -> list[str]:
    recipe, stages = reference.recipe, build_clustering(reference.parameters)
    description = "a custom function"
    if recipe.algorithm != "custom":
        graph = f"the stored graph '{recipe.obsp}'"
        if recipe.use_rep is not None and not reference.fixed_graph_reason:
            graph = stages["neighbors"].describe()
        description = f"{stages['cluster'].describe()} on {graph}"
    if reference.reproduced == Reproduction.NO:
        verb = "was compared with"
    else:
        is_exact = reference.reproduced == Reproduction.EXACTLY
        verb = "was made by" if is_exact and not _list_unknown_nouns(reference) else "was rerun as"
    sentence = f"{subject} {verb} {description}"
    if reference.restrict_to:
        column, categories = reference.restrict_to
        if column == reference.name and all(map(str.isdecimal, categories)):
            sentence += ", without its unassigned cells"
        else:
            sentence += f", within {join_words(categories)} of '{column}'"
    return [f"{sentence}.", *_describe_preprocessing(reference.preprocessing)]


def _describe_preprocessing(preprocessing: Preprocessing) -> list[str]:
    stages = [stage for stage in preprocessing.stages.values() if stage.name != "input"]
    if not stages:
        return []
    phrases = "; ".join(stage.describe() for stage in stages)
    sentences = [f"The rerun preprocessing was: {phrases}."]
    if titles := [stage.title for stage in _list_unknown_stages(preprocessing)]:
        sentences.append(f"The original settings of {join_words(titles)} are unknown.")
    if preprocessing.failure:
        sentences.append(f"That does not reproduce the clustering: {preprocessing.failure}.")
    return sentences


def _list_unknown_nouns(reference: Reference) -> list[str]:
    """Return the principal settings of the graph and the clusterer that are fitted or assumed."""
    if reference.recipe.algorithm == "custom":
        return []
    sources = {name: source for name, (_, source) in reference.parameters.items()}
    return [
        noun for name, noun in _PARAMETER_NOUNS.items() if sources.get(name) in _UNKNOWN_SOURCES
    ]


def _describe_check(reference: Reference) -> list[str]:
    recipe, sentences = reference.recipe, []
    if nouns := _list_unknown_nouns(reference):
        verb = "are" if len(nouns) > 1 else "is"
        sentences.append(f"The original {join_words(nouns)} {verb} unknown.")
    if reference.is_induced_subgraph or recipe.approximate_graph:
        origin = (
            "is a subset of a larger one"
            if reference.is_induced_subgraph
            else "came from an approximate search"
        )
        sentences.append(f"The stored graph {origin}; runs that rebuilt it had their own control.")
    if reference.reproduced == Reproduction.EXACTLY and not nouns:
        return sentences  # "was made by" says so already
    return [*sentences, _CHECK_SENTENCES[reference.reproduced]]
