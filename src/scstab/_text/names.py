"""Format runs, perturbations, outcomes and scores for readers. Stored names are for programs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

import pandas as pd

from .._core.messages import format_count, join_words
from .._core.names import slugify
from .._core.states import Outcome, PerturbationKind, is_control
from .._results.result import Result
from .._runs.reference import Reference

type NameFormatter = Callable[[str], str]
"""Returns the text for a cluster's name: the name itself, an abbreviation or a link."""

_MAX_NAME_LENGTH, _MAX_GROUP_MEMBERS = 36, 4
_PERTURBATION_NAMES = {
    "subsample": "subsampling",
    "subsample_graph": "subsampling the graph",
    "n_neighbors": "number of neighbours",
    "integration_seed": "Harmony's seed",
    "thin_counts": "sequencing depth",
    "custom": "compared partitions",
}
_CHANGES = {
    "resolution": "another resolution",
    "representation": "another representation",
    "number of neighbours": "another number of neighbours",
    "seed": "another seed",
    "Harmony's seed": "another seed for Harmony",
    "sequencing depth": "lower sequencing depth",
}
_RUN_TEMPLATES = {
    "use_rep": "representation {}",
    "metric": "{} distance",
    "n_top_genes": "{} variable genes",
    "n_neighbors": "{} neighbours",
    "random_state": "seed {}",
    "integration_seed": "Harmony seed {}",
}


def format_perturbation(result: Result, name: str) -> str:
    """Return a noun phrase for a perturbation or a control. A user's own name is kept."""
    if is_control(name):
        served = [other for other in result.perturbations if result.controls[other] == name]
        if name == result.seed_control or not served:
            return "seed control"
        return f"control of {format_perturbation(result, served[0])}"
    if (info := result.perturbation_info.get(name)) and info.kind == PerturbationKind.LEAVE_OUT:
        groupby = result.runs["parameter"][result.list_runs(name)[0]]
        if name == f"leave_out_{slugify(groupby)}":
            return f"leaving out one {groupby}"
    if name == "representation" and info:
        return _format_representation(result, result.runs.loc[result.list_runs(name)])
    return _PERTURBATION_NAMES.get(name, name)


def format_perturbations(result: Result, names: Iterable[str]) -> str:
    return join_words(format_perturbation(result, name) for name in names)


def _format_representation(result: Result, runs: pd.DataFrame) -> str:
    """Return a phrase such as "fewer PCs" if ``runs`` change only the number of dimensions."""
    if not (recipe := result.recipe) or (runs["parameter"] != "n_pcs").any():
        return "representation"
    is_fewer = runs["value"].astype(int) < recipe.n_pcs
    amount = "fewer" if is_fewer.all() else "fewer or more" if is_fewer.any() else "more"
    return f"{amount} {'PCs' if 'pca' in str(recipe.use_rep).lower() else 'dimensions'}"


def format_change(result: Result, perturbation: str) -> str:
    """Return the phrase that completes "runs with" for ``perturbation``, such as "fewer PCs"."""
    if result.perturbation_info[perturbation].kind == PerturbationKind.LEAVE_OUT:
        groupby = result.runs["parameter"][result.list_runs(perturbation)[0]]
        return f"one {truncate_text(groupby)} left out"
    name = format_perturbation(result, perturbation)
    return _CHANGES.get(name) or truncate_text(name)


def format_recovery(recovered_count: int, run_count: int) -> str:
    return f"recovered in {recovered_count} of {format_count(run_count, 'run')}"


def format_run(result: Result, run: str) -> str:
    """Return a noun phrase for a run. A numbered run keeps the number in its stored name."""
    row = result.runs.loc[run]  # A list of columns in .loc would take most of the time.
    perturbation, parameter, value = row["perturbation"], row["parameter"], row["value"]
    if is_control(perturbation):
        return f"{format_perturbation(result, perturbation)}, seed {row['seed']}"
    kind = result.perturbation_info[perturbation].kind
    if kind == PerturbationKind.COMPARE:
        return f"partition {value}"
    if kind == PerturbationKind.LEAVE_OUT:
        return f"all but {parameter} {value}"
    if kind == PerturbationKind.INTEGRATION_SEED:
        return f"Harmony seed {value}"
    if parameter == "n_pcs":
        return format_count(int(value), "dimension")
    if parameter != "fraction":
        return _RUN_TEMPLATES.get(parameter, f"{parameter} {{}}").format(value)
    number, share = int(run.rpartition("_")[2]), f"{100 * float(value):.4g}%"
    if kind == PerturbationKind.THIN_COUNTS:
        return f"thinning {number} ({share} of counts)"
    return f"subsample {number} ({share} of cells)"


def format_outcome(failure_mode: object, partner: str) -> str:
    """Return a verb phrase for a ``failure_mode``, which may be missing, and its ``partner``."""
    phrases: dict[object, str] = {
        Outcome.MERGED: f"merges with {partner}",
        Outcome.SPLIT: "splits",
        Outcome.SHIFTED: f"exchanges cells with {partner}",
    }
    return phrases.get(failure_mode, "is recovered")


def format_group(clusters: Sequence[str], format_name: NameFormatter) -> str:
    """Return ``3+7`` for a merged group. The members of a large group are partly counted."""
    names = [format_name(cluster) for cluster in clusters]
    if len(names) > _MAX_GROUP_MEMBERS + 1:
        names[_MAX_GROUP_MEMBERS:] = [f"{len(names) - _MAX_GROUP_MEMBERS} more"]
    return "+".join(names)


def truncate_text(name: object, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Elide the middle of ``name``, because long names usually differ at their ends."""
    text, tail_length = " ".join(str(name).split()), max_length // 3
    if len(text) <= max_length:
        return text
    return f"{text[: max_length - tail_length - 1]}…{text[-tail_length:]}"


def abbreviate_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to a short and unique text.

    Names that would collide keep the part in which they differ, or else get a numeric suffix.
    """
    names_by_text: dict[str, list[str]] = {}
    for name in names:
        names_by_text.setdefault(truncate_text(name), []).append(name)
    texts = {}
    for text, colliding in names_by_text.items():
        if len(colliding) == 1:
            texts[colliding[0]] = text
        else:
            texts |= _abbreviate_around_difference(colliding)
    counts = Counter(texts.values())
    return {
        name: text if counts[text] == 1 else f"{text} #{number}"
        for number, (name, text) in enumerate(texts.items(), start=1)
    }


def _abbreviate_around_difference(names: list[str]) -> dict[str, str]:
    """Keep the first word, the words in which ``names`` differ, and the word before those."""
    word_lists = [name.split() for name in names]
    start = max(0, _count_common_words(word_lists) - 1)
    suffix_length = _count_common_words([words[start:][::-1] for words in word_lists])
    texts = {}
    for name, words in zip(names, word_lists, strict=True):
        head = f"{words[0][: _MAX_NAME_LENGTH // 3]}…" if start else ""
        difference = " ".join(words[start : len(words) - suffix_length]).rstrip(",;")
        tail = "…" if suffix_length else ""
        texts[name] = head + truncate_text(difference, _MAX_NAME_LENGTH - len(head + tail)) + tail
    return texts


def _count_common_words(word_lists: list[list[str]]) -> int:
    """Return the length of the longest prefix that all lists share."""
    columns = zip(*word_lists, strict=False)
    return len(list(takewhile(lambda words: len(set(words)) == 1, columns)))


def format_share(share: float) -> str:
    """Return a whole percentage, never rounded to none or to all."""
    return f"{share if share in (0, 1) else min(max(share, 0.01), 0.99):.0%}"


def format_score(score: float) -> str:
    """Return two decimals, never rounded up to a perfect score."""
    return "1" if score == 1 else f"{min(score, 0.99):.2f}"


def format_score_range(scores: pd.Series) -> str:
    scores = scores.dropna()
    lowest, highest = format_score(scores.min()), format_score(scores.max())
    if lowest == highest:
        return lowest
    return f"{lowest} to {highest} (median {format_score(scores.median())})"


def format_list(names: Iterable[str], noun: str = "", *, max_count: int = 15) -> str:
    """Return ``clusters a, b and 3 more``."""
    names = list(names)
    shown = names[:max_count]
    if len(names) > max_count:
        shown.append(f"{len(names) - max_count:,} more")
    if not noun:
        return join_words(shown)
    return f"{pluralize(noun, len(names))} {join_words(shown)}"


def pluralize(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def describe_scored_cells(reference: Reference) -> str:
    """Return a noun phrase for the cells that have a label in ``reference``."""
    if reference.restrict_to is not None:
        column, categories = reference.restrict_to
        return f"cells in the parent {format_list(categories, 'cluster')} of '{column}'"
    return "labelled cells" if (reference.labels.codes < 0).any() else "cells"
