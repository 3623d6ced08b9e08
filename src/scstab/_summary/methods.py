"""The methods and results paragraphs for a paper."""

from collections.abc import Iterator
from dataclasses import replace

from .._core.messages import format_count
from .._core.states import Coordinates
from .._results.result import SEED_KINDS, Result
from .._text.names import format_perturbations
from .._text.recipe import DATA_PERTURBATIONS, describe_recipe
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
        *list_warnings(summary.result),
        format_verdict(summary, str, max_named=len(summary.cluster_table)),
        *format_details(summary, str),
        *(sweep.findings for sweep in summary.sweeps),
        *(search.findings for search in summary.grid_searches),
        "Agreement under these perturbations does not show that the clusters are biologically "
        "distinct.",
    ]
    return " ".join(sentences)


def _describe_runs(result: Result) -> Iterator[str]:
    reruns = [name for name in result.perturbations if name not in result.external_perturbations]
    if reruns:
        clauses = (_describe_perturbation(result, name) for name in reruns)
        yield f"We changed one thing at a time: {'; '.join(clauses)}."
        yield from _describe_fixed_steps(result)
        controls = {run for name in (None, *reruns) for run in result.list_control_runs(name)}
        yield f"Only the seeds changed in {format_count(len(controls), 'control run')}."
    if external_runs := result.list_runs(*result.external_perturbations):
        yield (
            f"We scored {format_count(len(external_runs), 'partition')} made elsewhere, which may "
            "differ from it in several ways at once."
        )
    if result.skipped:
        skipped = format_perturbations(result, result.skipped)
        yield f"Runs that the data could not support were skipped ({skipped})."


def _describe_perturbation(result: Result, name: str) -> str:
    """Count the runs, unless the phrase lists the value of each."""
    info = result.perturbation_info[name]
    if info.kind not in (*DATA_PERTURBATIONS, *SEED_KINDS):
        return info.changed
    phrase = f"{info.changed}, in {format_count(len(result.list_runs(name)), 'run')}"
    is_refitted = info.kind in DATA_PERTURBATIONS and info.coordinates == Coordinates.RERUN
    return f"{phrase} that reran the preprocessing" if is_refitted else phrase


def _describe_fixed_steps(result: Result) -> Iterator[str]:
    """Cover the perturbations of the data that did not rerun the described preprocessing."""
    names_by_phrase: dict[str, list[str]] = {}
    for name in result.perturbations:
        info = result.perturbation_info[name]
        if info.kind in DATA_PERTURBATIONS and info.coordinates != Coordinates.RERUN:
            names_by_phrase.setdefault(info.held_fixed, []).append(name)
    # A second object's preprocessing is repeated on each run's lineage, whatever embed= is.
    subject = "step 1" if any(step.is_separate for step in result.reference.steps) else "we"
    for phrase, names in names_by_phrase.items():
        yield f"In {format_perturbations(result, names)}, {subject} kept {phrase}."
    stages, reason, *_ = result.reference.preprocessing
    if stages and reason:
        yield f"The other preprocessing was held fixed, because {reason}."
    if names := result.unreproduced_perturbations:
        yield (
            f"The procedure for {format_perturbations(result, names)} did not reproduce the "
            "clustering even with nothing changed."
        )


def _describe_scores(summary: ResultSummary) -> Iterator[str]:
    result, thresholds = summary.result, summary.thresholds
    if result.annotation is not None:
        yield (
            f"We scored the {format_count(len(result.sizes), 'label')} of '{result.annotation}', "
            "naming each cluster of each run by its cells' majority label."
        )
    yield (
        "Runs were scored by the adjusted Rand index (Hubert and Arabie 1985). A "
        f"{summary.noun} was reproducible if its best Jaccard index (Hennig 2007) reached "
        f"{thresholds.min_jaccard:g} in {100 * thresholds.min_recovery:.4g}% of its runs."
    )
