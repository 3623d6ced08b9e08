"""The methods and results paragraphs for a paper."""

from dataclasses import replace

from .._core.messages import format_count, join_words
from .._core.states import Coordinates, PerturbationKind, Reproduction
from .._results.result import Result
from .._text.names import format_list, format_perturbation
from .._text.recipe import DATA_PERTURBATIONS, describe_recipe, describe_recipe_check
from .findings import format_details, format_verdict, list_warnings
from .result import ResultSummary


def format_methods(summary: ResultSummary) -> str:
    """Return what was run and how it was scored, without any score."""
    result = summary.result
    cluster_count = result.annotated_cluster_count or len(result.sizes)
    cell_count = sum(result.sizes.values())
    noun = replace(result, annotation=None).noun
    sentences = [
        *result.stale_warnings,
        f"We assessed the stability of the clustering '{result.reference_name}' "
        f"({format_count(cluster_count, noun)}, {format_count(cell_count, 'cell')}) with "
        f"scstab {result.versions['scstab']} (scanpy {result.versions['scanpy']}).",
        *describe_recipe(result),
        *describe_recipe_check(result),
        *_describe_runs(result),
        *_describe_scores(summary),
        *(analysis.staleness.flag_text(analysis.format_methods()) for analysis in summary.analyses),
        *(sweep.staleness.flag_text(f"{sweep.methods} {sweep.rule}") for sweep in summary.sweeps),
        *(search.staleness.flag_text(search.methods) for search in summary.grid_searches),
    ]
    return " ".join(sentences)


def format_results(summary: ResultSummary) -> str:
    """Return every finding, with the clusters' full names."""
    sentences = [
        *list_warnings(summary),
        format_verdict(summary, str, max_named=len(summary.cluster_table)),
        *format_details(summary, str),
        *(sweep.findings for sweep in summary.sweeps),
        *(search.findings for search in summary.grid_searches),
        "Agreement under these perturbations does not show that the clusters are biologically "
        "distinct.",
    ]
    return " ".join(sentences)


def _describe_runs(result: Result) -> list[str]:
    reruns = [name for name in result.perturbations if name not in result.external_perturbations]
    sentences = []
    if reruns:
        clauses = (_describe_perturbation(result, name) for name in reruns)
        sentences.append(f"We changed one thing at a time: {'; '.join(clauses)}.")
        sentences += [*_describe_fixed_steps(result, reruns), _describe_controls(result, reruns)]
    if external_runs := result.list_runs(*result.external_perturbations):
        sentences.append(
            f"We scored {format_count(len(external_runs), 'partition')} made elsewhere, which may "
            "differ from it in several ways at once."
        )
    if skipped := [format_perturbation(result, name) for name in result.skipped]:
        sentences.append(
            f"Runs that the data could not support were skipped ({format_list(skipped)})."
        )
    return sentences


def _describe_perturbation(result: Result, name: str) -> str:
    """Count the runs, unless the phrase lists the value of each."""
    info = result.perturbation_info[name]
    if info.kind not in (
        *DATA_PERTURBATIONS,
        PerturbationKind.SEED,
        PerturbationKind.INTEGRATION_SEED,
    ):
        return info.changed
    phrase = f"{info.changed}, in {format_count(len(result.list_runs(name)), 'run')}"
    is_refitted = info.kind in DATA_PERTURBATIONS and info.coordinates == Coordinates.RERUN
    return f"{phrase} that reran the preprocessing" if is_refitted else phrase


def _describe_fixed_steps(result: Result, reruns: list[str]) -> list[str]:
    """Cover the perturbations of the data that did not rerun the described preprocessing."""
    names_by_phrase: dict[str, list[str]] = {}
    for name in reruns:
        info = result.perturbation_info[name]
        if info.kind in DATA_PERTURBATIONS and info.coordinates != Coordinates.RERUN:
            names_by_phrase.setdefault(info.held_fixed, []).append(
                format_perturbation(result, name)
            )
    # A second object's preprocessing is repeated on each run's lineage, whatever embed= is.
    subject = "step 1" if any(step.is_separate for step in result.reference.steps) else "we"
    sentences = [
        f"In {join_words(names)}, {subject} kept {phrase}."
        for phrase, names in names_by_phrase.items()
    ]
    stages, reason, *_ = result.reference.preprocessing
    if stages and reason:
        sentences.append(f"The other preprocessing was held fixed, because {reason}.")
    unreproduced = [name for name in reruns if result.get_reproduction(name) == Reproduction.NO]
    if unreproduced and result.reference.reproduced != Reproduction.NO:
        names = [format_perturbation(result, name) for name in unreproduced]
        sentences.append(
            f"The procedure for {join_words(names)} did not reproduce the clustering even with "
            "nothing changed."
        )
    return sentences


def _describe_controls(result: Result, reruns: list[str]) -> str:
    runs = {run for name in (None, *reruns) for run in result.list_control_runs(name)}
    return f"Only the seeds changed in {format_count(len(runs), 'control run')}."


def _describe_scores(summary: ResultSummary) -> list[str]:
    result, thresholds = summary.result, summary.thresholds
    sentences = []
    if result.annotation is not None:
        sentences.append(
            f"We scored the {format_count(len(result.sizes), 'label')} of '{result.annotation}', "
            "naming each cluster of each run by its cells' majority label."
        )
    sentences.append(
        "Runs were scored by the adjusted Rand index (Hubert and Arabie 1985). A "
        f"{summary.noun} was reproducible if its best Jaccard index (Hennig 2007) reached "
        f"{thresholds.min_jaccard:g} in {100 * thresholds.min_recovery:.4g}% of its runs."
    )
    return sentences
