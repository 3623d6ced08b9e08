"""Sentences on how the reference was computed, and on which of its steps the runs repeated."""

import math

from .._analysis.result import Result
from .._core.messages import format_count, join_words
from .._core.recipe import Recipe
from .._core.states import GraphMethod, PerturbationKind, Reproduction, Source
from .._execute.controls import is_embed_control, is_refit_control
from .._preprocessing.parameters import list_step_names
from .._runs.reference import Reference, Step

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
_RECIPE_VERBS = {Reproduction.EXACTLY: "was made by", Reproduction.NO: "was compared with"}
_SOURCE_VERBS = {Source.FITTED: "fitted to the labels", Source.ASSUMED: "assumed"}
_PARAMETER_NOUNS = {
    "use_rep": "representation",
    "n_pcs": "number of dimensions",
    "metric": "metric",
    "n_neighbors": "number of neighbours",
    "obsp": "graph",
    "algorithm": "algorithm",
    "resolution": "resolution",
}
_ALGORITHMS = {"leiden": "Leiden (Traag et al. 2019)", "louvain": "Louvain (Blondel et al. 2008)"}
_DATA_PERTURBATIONS = (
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
    return " ".join([first_step, *later_steps])


def _describe_subclustering(step: Step) -> str:
    reference = step.reference
    sentence = f"Every run repeated the subclustering of {format_count(step.cell_count, 'cell')}"
    if names := list_step_names(reference.recipe):
        sentence += f", with its {join_words(names)}"
        sentence += _describe_fixed_earlier_steps(reference)
    elif reference.fixed_preprocessing_reason:
        sentence += f" on fixed coordinates, because {reference.fixed_preprocessing_reason}"
    return f"{sentence}."


def _describe_fixed_earlier_steps(reference: Reference) -> str:
    """Return the clause on the steps before the rerun ones, or an empty string if none is fixed."""
    if not (reason := reference.fixed_preprocessing_reason):
        return ""
    reruns_normalization = "normalisation" in list_step_names(reference.recipe)
    fixed = "the genes" if reruns_normalization else "the earlier steps"
    return f", and held {fixed} fixed, because {reason}"


def _describe_first_step_reruns(result: Result) -> str:
    names_by_clause: dict[str, list[str]] = {}
    for name in result.perturbations:
        if result.perturbation_info[name].kind in _DATA_PERTURBATIONS:
            clause = _describe_preprocessing_of(result, result.controls[name])
            names_by_clause.setdefault(clause, []).append(name)
    if len(names_by_clause) > 1:
        clauses = (f"{join_words(names)} {clause}" for clause, names in names_by_clause.items())
        return f"The runs of {'; those of '.join(clauses)}."
    if names_by_clause:
        ((clause, names),) = names_by_clause.items()
        is_refitted = any(map(is_refit_control, map(result.controls.__getitem__, names)))
        is_partial = len(names) < len(result.perturbations) and is_refitted
        return f"The {join_words(names)} runs {clause}." if is_partial else f"The runs {clause}."
    if list_step_names(result.reference.recipe):
        return "No run perturbed the cells or the counts."
    return "The runs held the coordinates fixed, because none perturbed the cells or the counts."


def _describe_preprocessing_of(result: Result, control: str) -> str:
    """Return the predicate for the runs that share ``control``."""
    reason, steps = (
        result.reference.fixed_preprocessing_reason,
        list_step_names(result.reference.recipe),
    )
    if is_embed_control(control):
        return "reran the preprocessing that embed= specified"
    if is_refit_control(control):
        return f"reran {join_words(steps)}{_describe_fixed_earlier_steps(result.reference)}"
    if reason and not steps:
        return f"held the coordinates fixed, because {reason}"
    return "held the coordinates fixed, so they omit the variation from preprocessing"


def describe_recipe(result: Result) -> list[str]:
    if result.recipe is None:
        return []
    if not (steps := result.reference.steps):
        return _describe_clustering(result.reference, "It")
    sentences = [
        f"The labels name the clusters of {format_count(len(steps), 'clustering step')}. Every run "
        "applied its perturbation to each step, and gave each final cluster its majority label."
    ]
    references = result.reference.list_step_references()
    for index, (step, reference) in enumerate(zip(steps, references, strict=True)):
        size = (
            format_count(step.cluster_count, "cluster")
            + ", "
            + format_count(step.cell_count, "cell")
        )
        if index:
            size += " in an object of their own" if step.is_separate else " of the whole graph"
        sentences += _describe_clustering(
            reference, f"Step {index + 1}, '{reference.name}' ({size}),"
        )
        sentences += _describe_check(reference)
    return sentences


def _describe_clustering(reference: Reference, subject: str) -> list[str]:
    recipe, sentence = reference.recipe, f"{subject} was made by a custom function"
    if recipe.algorithm != "custom":
        is_rebuildable = recipe.use_rep is not None and not reference.fixed_graph_reason
        graph = _describe_graph(recipe) if is_rebuildable else f"the stored graph '{recipe.obsp}'"
        verb = _RECIPE_VERBS.get(reference.reproduced, "was taken to be")
        starts = f" (best of {recipe.n_starts} starts)" if recipe.n_starts > 1 else ""
        sentence = (
            f"{subject} {verb} {_ALGORITHMS[recipe.algorithm]} at resolution "
            f"{recipe.resolution:.4g}{starts} on {graph}"
        )
    if reference.restrict_to:
        column, categories = reference.restrict_to
        if column == reference.name and all(map(str.isdecimal, categories)):
            sentence += ", without its unassigned cells"
        else:
            sentence += f", within {join_words(categories)} of '{column}'"
    sentences = [f"{sentence}."]
    if list_step_names(recipe):
        steps = "; ".join(_list_step_phrases(recipe))
        sentences.append(f"The preprocessing was inferred from the stored values: {steps}.")
    return sentences


def _describe_graph(recipe: Recipe) -> str:
    k = recipe.n_neighbors
    match recipe.method:
        case GraphMethod.GAUSS:
            graph = f"a Gaussian-weighted {k}-nearest-neighbour graph"
        case GraphMethod.JACCARD:
            graph = f"a Jaccard-weighted {k}-nearest-neighbour graph"
        case GraphMethod.SNN:
            graph = (
                f"a shared-nearest-neighbour graph (k = {k}, pruned below {recipe.prune or 0:.3g})"
            )
        case GraphMethod.PHENOGRAPH:
            graph = f"a PhenoGraph graph (Levine et al. 2015; k = {k - 1})"
        case GraphMethod.BBKNN:
            graph = (
                f"a batch-balanced graph (BBKNN, Polański et al. 2020; "
                f"{recipe.neighbors_within_batch} neighbours in each batch of "
                f"'{recipe.graph_batch}')"
            )
        case _:
            graph = f"a {k}-nearest-neighbour graph"
    dimensions = format_count(recipe.n_pcs or 0, "dimension")
    return f"{graph} of {dimensions} of {recipe.use_rep} ({recipe.metric} distance)"


def _list_step_phrases(recipe: Recipe) -> list[str]:
    phrases = []
    if isinstance(recipe.target_sum, float):
        phrases.append(f"normalisation to {recipe.target_sum:,.10g} counts")
    elif recipe.target_sum == "median":
        phrases.append("normalisation to the median total")
    elif recipe.target_sum is not None:
        phrases.append("normalisation by the stored size factors")
    if recipe.log_base is not None:
        phrases.append(
            "log1p" if recipe.log_base == math.e else f"log1p to base {recipe.log_base:g}"
        )
    if recipe.hvg_flavor is not None:
        cutoffs = f" ({recipe.hvg_cutoffs})" if recipe.hvg_cutoffs else ""
        batches = f" within each {recipe.hvg_batch}" if recipe.hvg_batch else ""
        phrases.append(
            f"{recipe.n_genes:,} variable genes by flavor {recipe.hvg_flavor}{cutoffs}{batches}"
        )
    if recipe.scale_zero_center is not None:
        scaling = "scaling" if recipe.scale_zero_center else "scaling without centring"
        phrases.append(
            f"{scaling}, clipped at {recipe.max_value:g}" if recipe.max_value else scaling
        )
    if recipe.n_comps is not None:
        method = "PCA" if recipe.pca_zero_center else "uncentred PCA"
        genes = "" if recipe.hvg_flavor else f" of the reference's {recipe.n_genes:,} genes"
        phrases.append(f"{method}{genes} ({format_count(recipe.n_comps, 'component')})")
    if recipe.harmony_input is not None:
        phrases.append(
            f"Harmony (Korsunsky et al. 2019) of {recipe.harmony_input} by {recipe.batch}"
        )
    return phrases


def describe_recipe_check(result: Result) -> list[str]:
    """Return how the recipe was checked. With steps, ``describe_recipe`` says so for each."""
    if result.recipe is None or result.reference.steps:
        return []
    return _describe_check(result.reference)


def _describe_check(reference: Reference) -> list[str]:
    recipe, sentences = reference.recipe, []
    sources = {name: parameter.source for name, parameter in reference.parameters.items()}
    for source, verb in _SOURCE_VERBS.items():
        nouns = [noun for name, noun in _PARAMETER_NOUNS.items() if sources.get(name) == source]
        if nouns and recipe.algorithm != "custom":
            sentences.append(
                f"The {join_words(nouns)} {'were' if len(nouns) > 1 else 'was'} {verb}."
            )
    if reference.is_induced_subgraph or recipe.approximate_graph:
        origin = (
            "is a subset of a larger one"
            if reference.is_induced_subgraph
            else "came from an approximate search"
        )
        sentences.append(f"The stored graph {origin}; runs that rebuilt it had their own control.")
    return [*sentences, _CHECK_SENTENCES[reference.reproduced]]
