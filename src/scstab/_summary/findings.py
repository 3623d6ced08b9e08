"""The findings, most important first, and the sentences on one cluster."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from .._core.messages import format_count
from .._core.states import Reproduction
from .._reference.messages import describe_origin
from .._results.recovery import BORDERLINE_RUNS
from .._results.result import Result
from .._results.tables import find_worst_run
from .._text.names import (
    NameFormatter,
    abbreviate_names,
    format_change,
    format_list,
    format_outcome,
    format_perturbations,
    format_recovery,
    format_run,
    format_score,
    format_score_range,
    format_share,
    truncate_text,
)
from .._text.recipe import describe_rerun_steps
from .result import ResultSummary

MAX_FINDINGS, MAX_WORDS = 8, 250
type ClusterRow = Mapping[str, Any]
"""A row of ``ResultSummary.cluster_table``."""

LIMITATION = "Reproducible does not mean biologically distinct."

_MAX_NAMED_CLUSTERS, _MAX_DESCRIBED_CLUSTERS, _MAX_LIST_LENGTH = 10, 2, 3
_MAX_VERDICT_WORDS, _MAX_WARNING_WORDS = 55, 40
"""These leave the definitions room within ``MAX_WORDS``."""


class Findings(NamedTuple):
    """The parts of the findings. The first three form the first item of ``get.findings``."""

    warnings: list[str]
    verdict: str
    """Which clusters are not reproducible."""
    definitions: str
    """The terms of the verdict, and the steps that were rerun."""
    details: list[str]
    omitted_details: list[str]
    """The details that exceed ``MAX_FINDINGS`` or ``MAX_WORDS``."""


def format_findings(summary: ResultSummary) -> list[str]:
    """Return the items of ``get.findings``."""
    short_names = abbreviate_names(summary.recovery.clusters)
    warnings, verdict, definitions, details, _ = build_findings(summary, short_names.__getitem__)
    return [" ".join([*warnings, verdict, definitions]), *details, LIMITATION]


def build_findings(summary: ResultSummary, format_name: NameFormatter) -> Findings:
    """Return the answer, and as many details as fit the limits."""
    for max_named in range(_MAX_NAMED_CLUSTERS, 0, -1):
        verdict = format_verdict(summary, format_name, max_named)
        if _count_words(verdict) <= _MAX_VERDICT_WORDS:
            break
    warnings = [
        _truncate_words(warning, _MAX_WARNING_WORDS) for warning in list_warnings(summary.result)
    ]
    word_count = _count_words(*warnings, verdict, LIMITATION)
    definitions = _truncate_words(_format_definitions(summary), MAX_WORDS - word_count)
    findings = Findings(warnings, verdict, definitions, [], [])
    word_count += _count_words(definitions)
    for detail in format_details(summary, format_name):
        has_room = len(findings.details) < MAX_FINDINGS - 2
        if has_room and word_count + _count_words(detail) <= MAX_WORDS:
            findings.details.append(detail)
            word_count += _count_words(detail)
        else:
            findings.omitted_details.append(detail)
    return findings


def list_warnings(result: Result) -> list[str]:
    reference = result.reference
    warnings = [*result.stale_warnings, *describe_origin(reference)]
    subject, effect = "", "the counts include that difference"
    if names := result.unreproduced_perturbations:
        subject = f"The pipeline for {format_perturbations(result, names)}"
        effect = effect if names[0] in result.counted_perturbations else "it is not counted"
    elif reference.reproduced == Reproduction.NO and not reference.is_standard:
        subject = "The pipeline"
    if subject:
        warnings.append(
            f"{subject} does not reproduce the labels even with nothing changed, so {effect}."
        )
    return warnings


def format_verdict(summary: ResultSummary, format_name: NameFormatter, max_named: int) -> str:
    """Name up to ``max_named`` clusters that are not reproducible, worst first."""
    result, table = summary.result, summary.cluster_table
    column = truncate_text(result.annotation or result.reference_name)
    subject = f"{format_count(len(table), summary.noun)} of '{column}'"
    threshold = f"{100 * summary.thresholds.min_recovery:.4g}%"
    failing = table[~table["reproducible"]]
    reproducible = f"reproducible {result.scope}".strip()
    if failing.empty:
        opening = f"The {subject} is" if len(table) == 1 else f"All {subject} are"
        runs = format_count(len(result.counted_runs), "run")
        return f"{opening} {reproducible}: recovered in at least {threshold} of {runs}."
    counts: list[str] = []
    for name, recovered_count, run_count in failing[["n_recovered", "n_runs"]].itertuples():
        count = (
            f"{recovered_count} of {run_count}"
            if counts
            else format_recovery(recovered_count, run_count)
        )
        counts.append(f"{format_name(name)} ({count if run_count else 'in no run'})")
    return (
        f"{len(failing):,} of the {subject} {'is' if len(failing) == 1 else 'are'} not "
        f"{reproducible}: recovered in under {threshold} of runs. Worst first: "
        f"{format_list(counts, summary.noun, max_count=max_named)}."
    )


def _format_definitions(summary: ResultSummary) -> str:
    result = summary.result
    run = "a reclustering with one change" if result.rerun_perturbations else "a given partition"
    sentences = [
        f"A run is {run}; it recovers a {summary.noun} if their cells overlap with a Jaccard "
        f"index of at least {summary.thresholds.min_jaccard:g}.",
        describe_rerun_steps(result),
    ]
    return " ".join(filter(None, sentences))


def format_details(summary: ResultSummary, format_name: NameFormatter) -> list[str]:
    """Return every further finding, most important first."""
    return [
        *_format_group_dependences(summary, format_name),
        *list_analysis_findings(summary, format_name),
        *_format_weak_perturbations(summary, format_name),
        *_format_borderline(summary, format_name),
        *_format_worst_clusters(summary, format_name),
        *_format_skipped(summary.result),
        *_format_worst_run(summary.result),
        *_format_external_partitions(summary.result),
    ]


def list_analysis_findings(summary: ResultSummary, format_name: NameFormatter) -> list[str]:
    return [item for analysis in summary.analyses for item in analysis.list_findings(format_name)]


def _count_recovered_controls(row: ClusterRow) -> int:
    return round(row["control_recovery_rate"] * row["n_controls"])


def _count_words(*texts: str) -> int:
    return sum(len(text.split()) for text in texts)


def _truncate_words(text: str, max_words: int) -> str:
    """Bound a sentence that quotes any number of the user's names."""
    words = text.split()
    return text if len(words) <= max_words else f"{' '.join(words[:max_words])}…"


def _format_group_dependences(summary: ResultSummary, format_name: NameFormatter) -> Iterator[str]:
    clauses = [
        f"{summary.noun} {format_name(cluster)} without {truncate_text(f'{groupby} {group}')} "
        f"({format_share(share)} of its cells)"
        for cluster, groupby, group, share in summary.recovery.group_dependences
    ]
    if clauses:
        listed = format_list(clauses, max_count=_MAX_LIST_LENGTH)
        yield f"Lost when one group is left out: {listed}."


def _format_weak_perturbations(summary: ResultSummary, format_name: NameFormatter) -> Iterator[str]:
    """Name reproducible clusters that fail most runs of one perturbation, which pooling hides."""
    table = summary.cluster_table.dropna(subset="worst_perturbation")
    weak = table[table["reproducible"] & (2 * table["worst_n_recovered"] < table["worst_n_runs"])]
    counts = [_format_worst_recovery(summary.result, row) for _, row in weak.iterrows()]
    shown = list(weak.groupby(counts, sort=False).groups.items())[:_MAX_DESCRIBED_CLUSTERS]
    clauses = [
        f"{format_list(map(format_name, names), summary.noun, max_count=_MAX_LIST_LENGTH)} "
        f"{'is' if len(names) == 1 else 'are'} {count}"
        for count, names in shown
    ]
    if other_count := len(weak) - sum(len(names) for _, names in shown):
        clauses.append(f"{other_count} more mostly fail{'s' * (other_count == 1)} under one change")
    if clauses:
        yield f"Though reproducible overall, {'; '.join(clauses)}."


def _format_worst_recovery(result: Result, row: ClusterRow) -> str:
    change = format_change(result, row["worst_perturbation"])
    return f"{format_recovery(row['worst_n_recovered'], row['worst_n_runs'])} with {change}"


def _format_borderline(summary: ResultSummary, format_name: NameFormatter) -> Iterator[str]:
    table = summary.cluster_table
    if names := list(map(format_name, table.index[table["borderline"]])):
        listed = format_list(names, summary.noun, max_count=2 * _MAX_LIST_LENGTH)
        yield f"Borderline, within {BORDERLINE_RUNS} runs of the threshold: {listed}."


def _format_worst_clusters(summary: ResultSummary, format_name: NameFormatter) -> Iterator[str]:
    table = summary.cluster_table
    failing = table[~table["reproducible"] & table["failure_mode"].notna()]
    for name, row in failing[:_MAX_DESCRIBED_CLUSTERS].iterrows():
        failure = format_failure(row, format_name, "of its")
        sentence = f"{summary.noun.capitalize()} {format_name(name)} {failure}"
        if row["n_controls"]:
            control = format_recovery(_count_recovered_controls(row), row["n_controls"])
            sentence += f", and is {control} that change only the seed"
        yield f"{sentence}."


def _format_skipped(result: Result) -> Iterator[str]:
    """State each sentence of the reasons once, after all the perturbations that share it."""
    names_by_sentence: dict[str, list[str]] = {}
    for name, reason in result.skipped.items():
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", reason):
            names_by_sentence.setdefault(sentence, []).append(name)
    sentences_by_names: dict[str, list[str]] = {}
    for sentence, names in names_by_sentence.items():
        sentences_by_names.setdefault(format_perturbations(result, names), []).append(sentence)
    for listed, sentences in sentences_by_names.items():
        yield f"Skipped in {listed}: {' '.join(sentences)}"


def _format_worst_run(result: Result) -> Iterator[str]:
    runs = result.runs.loc[result.counted_runs]
    if not (runs["ari"] < 1).any():
        return
    run = find_worst_run(runs)
    sentence = (
        f"The worst run, with {truncate_text(format_run(result, run))}, has an adjusted Rand index "
        f"of {format_score(runs['ari'][run])} (1 is identical)"
    )
    if controls := result.list_control_runs():
        sentence += f"; other seeds alone give {format_score_range(result.runs['ari'][controls])}"
    yield f"{sentence}."


def _format_external_partitions(result: Result) -> Iterator[str]:
    names = set(result.external_perturbations) - set(result.counted_perturbations)
    if runs := result.list_runs(*names):
        yield (
            f"Not counted: {format_count(len(runs), 'partition')} made elsewhere, with an adjusted "
            f"Rand index of {format_score_range(result.runs['ari'][runs])}."
        )


def format_failure(row: ClusterRow, format_name: NameFormatter, preposition: str = "of") -> str:
    """Return "merges with 8 in 7 of 9 failed runs" for a row that has a ``failure_mode``."""
    outcome = format_outcome(row["failure_mode"], row["partner"] and format_name(row["partner"]))
    failed_runs = format_count(row["n_runs"] - row["n_recovered"], "failed run")
    return f"{outcome} in {row['n_like_this']} {preposition} {failed_runs}"


def describe_recovery(
    summary: ResultSummary, name: str, row: ClusterRow, format_name: NameFormatter
) -> Iterator[str]:
    """Describe how often the cluster ``name`` is recovered, and how it fails."""
    if not row["n_runs"]:
        yield "No run includes any of its cells."
        return
    control = ""
    if row["n_controls"]:
        control_runs = format_count(row["n_controls"], "run")
        control = f", and in {_count_recovered_controls(row)} of {control_runs} of the seed control"
    yield f"It is {format_recovery(row['n_recovered'], row['n_runs'])}{control}."
    if row["borderline"]:
        yield "That is close to the threshold."
    if pd.notna(row["failure_mode"]):
        worst = _format_worst_recovery(summary.result, row)
        yield f"It {format_failure(row, format_name)}. At worst, it is {worst}."
    if row["jaccard_min"] < 1:
        run = truncate_text(format_run(summary.result, row["worst_run"]), 60)
        yield f"Its lowest Jaccard index is {format_score(row['jaccard_min'])}, with {run}."
    for cluster, groupby, group, share in summary.recovery.group_dependences:
        if cluster == name:
            yield (
                f"It is lost without {truncate_text(f'{groupby} {group}')}, which has "
                f"{format_share(share)} of its cells."
            )
    if row["note"]:
        yield f"Note: {row['note']}."
