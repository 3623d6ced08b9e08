"""Find and check the clusterings whose clusters were named, merged or subclustered into labels."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.errors import NextCallError, ToolCall
from .._core.labels import LabelOrigin, Labels, overlay_partition, select_lineage
from .._core.messages import format_count, quote_names
from .._core.recipe import mark_assumed
from .._core.states import Reproduction, get_worst_reproduction
from .._runs.reference import Reference, Step
from ..metrics._contingency import ContingencyTable
from .context import InferenceContext, StatedRecipe
from .inputs import ClusteringInputs
from .records import list_orphaned_records, read_settings
from .selection import iterate_guesses, select_candidate

MAX_EDITED_FRACTION = 0.1
_MIN_LINEAGE_JACCARD = 0.9
_MAX_CHAINS = 500
SUBCLUSTER_NAME = re.compile(r"(.+),\d+")
"""As ``sc.tl.leiden(restrict_to=)`` names them."""


class StepLabels(NamedTuple):
    name: str
    labels: Labels
    """Missing outside the cells that the step clustered."""


def combine_steps(steps: Sequence[StepLabels]) -> np.ndarray:
    """Return each cell's final cluster."""
    partition = steps[0].labels.codes
    for step in steps[1:]:
        partition = overlay_partition(partition, step.labels.codes)
    return partition


def restrict_to_subclusters(column: Labels, parent_partition: np.ndarray) -> Labels:
    """Return ``column`` without its copies: clusters that split none of ``parent_partition``."""
    table = ContingencyTable(column.codes, parent_partition)
    is_copy = np.ones(len(column.names), bool)
    is_copy[table.rows[table.counts < table.column_sizes[table.columns]]] = False
    # A subcluster can equal a parent cluster by chance. It then shares the prefix of the others.
    prefixes = [match and match[1] for match in map(SUBCLUSTER_NAME.fullmatch, column.names)]
    new_prefixes = {prefix for prefix, copied in zip(prefixes, is_copy, strict=True) if not copied}
    is_copy &= [prefix is None or prefix not in new_prefixes for prefix in prefixes]
    if (column.codes[parent_partition >= 0] < 0).any() and not any(prefixes):
        return column  # it has labels for the subclustered cells only
    return column.restrict(np.append(~is_copy, False)[column.codes])


def count_subclustering_calls(labels: Labels) -> int:
    """Return how many calls with ``restrict_to=`` the names of ``labels`` come from."""
    return len({match[1] for match in map(SUBCLUSTER_NAME.fullmatch, labels.names) if match})


def find_edited_cells(labels: Labels, partition: np.ndarray) -> np.ndarray:
    """Return a mask of the labelled cells that naming the clusters of ``partition`` cannot explain.

    A cell is explained if over half of its cluster has its label, and over half of the label's
    cells are explained in this way.
    """
    codes, table = labels.codes, ContingencyTable(labels.codes, partition)
    is_majority = 2 * table.counts > table.column_sizes[table.columns]
    rows, counts = table.rows[is_majority], table.counts[is_majority]
    label_sizes = np.bincount(codes[codes >= 0])
    is_explained = 2 * np.bincount(rows, counts, len(label_sizes)) > label_sizes
    cluster_labels = np.full(len(table.column_sizes) + 1, -1)
    cluster_labels[table.columns[is_majority]] = np.where(is_explained[rows], rows, -1)
    return (codes >= 0) & (cluster_labels[partition] != codes)


def _count_edited_cells(labels: Labels, steps: Sequence[StepLabels]) -> int:
    return int(find_edited_cells(labels, combine_steps(steps)).sum())


def are_explained(labels: Labels, steps: Sequence[StepLabels]) -> bool:
    labelled_count = int((labels.codes >= 0).sum())
    return _count_edited_cells(labels, steps) <= MAX_EDITED_FRACTION * labelled_count


def format_edit_limit(labels: Labels, steps: Sequence[StepLabels]) -> str:
    """Return the clause on why ``steps`` do not explain ``labels``."""
    count = _count_edited_cells(labels, steps)
    return (
        f"{format_count(count, 'cell')} ({count / (labels.codes >= 0).sum():.1%}) do not follow "
        f"the clusters of {quote_names(dict.fromkeys(step.name for step in steps))}, and at most "
        f"{MAX_EDITED_FRACTION:.0%} may be edited by hand"
    )


def make_standard_error(name: str, cause: str) -> NextCallError:
    return NextCallError(
        f"{cause}. To score the labels against a standard pipeline, which is not the one that made "
        "them:",
        ToolCall("stability", name, {"pipeline": "standard"}),
    )


def check_steps(name: str, labels: Labels, steps: Sequence[StepLabels]) -> None:
    """Raise unless ``steps`` are nested, and explain ``labels``."""
    for index, step in enumerate(steps[1:], 1):
        if not _is_lineage(step.labels, combine_steps(steps[:index])):
            raise ValueError(
                f"Step {index + 1}, {step.name!r}, is not a subclustering: its "
                f"{format_count(int((step.labels.codes >= 0).sum()), 'cell')} must be some, but "
                "not all, of the clusters of the earlier steps, with a Jaccard index of at least "
                f"{_MIN_LINEAGE_JACCARD}. List the steps parent first, for the same cells."
            )
    if not are_explained(labels, steps):
        cause = f"The steps do not explain {name!r}: {format_edit_limit(labels, steps)}"
        raise make_standard_error(name, cause)


def build_named_reference(
    name: str, labels: Labels, steps: Sequence[Step], origin: LabelOrigin, *, is_stated: bool
) -> Reference:
    """Return the reference whose ``labels`` name the final clusters of ``steps``."""
    reference = replace(
        steps[0].reference,
        name=name,
        labels=labels,
        reproduced=get_worst_reproduction(step.reference.reproduced for step in steps),
        restrict_to=None,
        is_stated=is_stated,
        steps=tuple(steps),
        origin=origin,
    )
    return exclude_edited_cells(assume_source(reference, origin.alternatives))


def assume_source(reference: Reference, alternatives: Sequence[str]) -> Reference:
    """Return ``reference`` with assumed parameters, if other columns explain its labels too."""
    if not alternatives:
        return reference
    origin = reference.origin._replace(alternatives=tuple(alternatives))
    return replace(reference, parameters=mark_assumed(reference.parameters), origin=origin)


def exclude_edited_cells(reference: Reference) -> Reference:
    """Return ``reference`` without the labels that its steps do not explain.

    A partition that is not known to be the user's own identifies no edits.
    """
    if not reference.steps or reference.origin.clustering in ("rerun", "standard"):
        return reference
    steps = [StepLabels(step.reference.name, step.reference.labels) for step in reference.steps]
    is_edited = find_edited_cells(reference.labels, combine_steps(steps))
    if not is_edited.any():
        return reference
    labels = reference.labels.restrict(~is_edited)
    origin = reference.origin._replace(
        edited_cell_count=int(is_edited.sum()),
        edited_labels=tuple(name for name in reference.labels.order if name not in labels.names),
    )
    return replace(reference, labels=labels, origin=origin)


def infer_steps(
    inputs: ClusteringInputs, name: str, labels: Labels, *, is_exact: bool = False
) -> list[StepLabels]:
    """Return the chain of clustering columns that explains ``labels``, or none.

    A column that is itself one clustering, under any names, has no steps. With ``is_exact``,
    neither has one that needs edits or a fitted subclustering.
    """
    if inputs.is_clustering(name) and name not in inputs.stated_references:
        has_own_record = name in inputs.clustering_records or labels.is_numbered()
        if has_own_record and not count_subclustering_calls(labels):
            return []
    if not (chain := find_closest_chain(inputs, name, labels)):
        return []
    if _count_edited_cells(labels, chain):
        if is_exact:
            return []
        context = InferenceContext(inputs, name, labels)
        if not are_explained(labels, chain):
            return _append_subclustering(context, chain)
        # Another resolution can be as close as an edit, so a record of the labels comes first.
        own = select_candidate(context, list_orphaned_records(inputs), "auto")
        is_own = own and (own.reproduced == Reproduction.EXACTLY or own.candidate.is_unmodified)
        return [] if is_own else chain
    table = ContingencyTable(labels.codes, combine_steps(chain))
    if len(chain) > 1 or not table.is_identical:
        return chain
    is_copy = labels.names == chain[0].labels.names
    return chain if not is_copy and list_alternative_sources(inputs, name, labels, chain) else []


def find_closest_chain(inputs: ClusteringInputs, name: str, labels: Labels) -> list[StepLabels]:
    """Return the chain with the fewest edits, then the fewest steps, then the fewest clusters."""
    columns = _read_clusterings(inputs, name, labels)
    chains = [[step] for step in columns if not count_subclustering_calls(step.labels)]
    ranked: list[tuple[tuple[int, int, int], list[StepLabels]]] = []
    while chains and len(ranked) < _MAX_CHAINS:
        for chain in chains:
            cluster_count = sum(len(step.labels.names) for step in chain)
            ranked.append(((_count_edited_cells(labels, chain), len(chain), cluster_count), chain))
        if any(rank[0] == 0 for rank, _ in ranked):
            break
        chains = [longer for chain in chains for longer in _extend_chain(chain, columns)]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else []


def list_alternative_sources(
    inputs: ClusteringInputs, name: str, labels: Labels, steps: Sequence[StepLabels]
) -> list[str]:
    """Return the other clusterings that explain ``labels`` as well as the first of ``steps``."""
    first, edited_count = steps[0], _count_edited_cells(labels, steps)

    def is_same_clustering(other: StepLabels) -> bool:
        settings = read_settings(inputs, first.name, other.name)
        return np.array_equal(other.labels.codes, first.labels.codes) and len(settings) < 2

    return [
        other.name
        for other in _read_clusterings(inputs, name, labels)
        if other.name != first.name
        and not count_subclustering_calls(other.labels)
        and _count_edited_cells(labels, [other, *steps[1:]]) <= edited_count
        and (len(steps) == 1 or _is_lineage(steps[1].labels, other.labels.codes))
        and not is_same_clustering(other)
    ]


def _read_clusterings(inputs: ClusteringInputs, name: str, labels: Labels) -> list[StepLabels]:
    """Return the columns that may be steps of ``labels``. Those with a record come first."""
    saved = (column for column in inputs.saved_references if column in inputs.columns)
    columns = inputs.clusterings | inputs.read_label_columns(saved)
    return [
        StepLabels(column, columns[column])
        for column in sorted(columns, key=lambda column: not read_settings(inputs, column))
        if column != name or count_subclustering_calls(labels)
        if not inputs.saved_references.get(column) or column in inputs.clustering_records
    ]


def _extend_chain(chain: list[StepLabels], columns: list[StepLabels]) -> Iterator[list[StepLabels]]:
    partition = combine_steps(chain)
    for column, labels in columns:
        is_partial = count_subclustering_calls(labels) or (labels.codes < 0).any()
        if not is_partial or column in {step.name for step in chain}:
            continue
        subclusters = restrict_to_subclusters(labels, partition)
        # A column that was subclustered twice needs the column of the first call before it.
        prefixes = {label.rpartition(",")[0] for label in subclusters.names}
        if len(prefixes) == 1 and _is_lineage(subclusters, partition):
            yield [*chain, StepLabels(column, subclusters)]


def _append_subclustering(context: InferenceContext, chain: list[StepLabels]) -> list[StepLabels]:
    """Return ``chain`` and a step of the labels that split its clusters, if a recipe fits those.

    This finds a lineage that was subclustered on stored coordinates, in an object that is gone.
    """
    inputs, name, partition = context.inputs, context.name, combine_steps(chain)
    subclusters = restrict_to_subclusters(context.labels, partition)
    if context.labels.is_numbered() or not _is_lineage(subclusters, partition):
        return []
    statement = StatedRecipe({}, restrict_to=(name, subclusters.order))
    if _has_fit(InferenceContext(inputs, name, subclusters, statement)) and not _has_fit(context):
        return [*chain, StepLabels(name, subclusters)]
    return []


def _has_fit(context: InferenceContext) -> bool:
    return any(guess.reproduced != Reproduction.NO for guess in iterate_guesses(context, "auto"))


def _is_lineage(subclusters: Labels, parent_partition: np.ndarray) -> bool:
    """Return whether the labelled cells are, nearly, some but not all of the parent's clusters."""
    cell_mask = subclusters.codes >= 0
    if not (cell_mask.any() and (parent_partition[~cell_mask] >= 0).any()):
        return False
    lineage = select_lineage(parent_partition, cell_mask)
    return bool((lineage & cell_mask).sum() >= _MIN_LINEAGE_JACCARD * (lineage | cell_mask).sum())
