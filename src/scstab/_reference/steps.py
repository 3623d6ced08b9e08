"""Find and check the clusterings whose clusters were named, merged or subclustered into labels."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._core.labels import Labels, overlay_partition, select_lineage
from .._core.messages import emit_warning, format_count, quote_names
from ..metrics._contingency import ContingencyTable
from .inputs import ClusteringInputs
from .records import is_clustering_column, list_clustering_columns

MIN_EXPLAINED_SHARE = 0.98
"""Of the labelled cells, the share that must have the majority label of their final cluster."""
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


def check_steps(name: str, labels: Labels, steps: Sequence[StepLabels]) -> None:
    """Raise unless ``steps`` explain ``labels``. Warn of the few labels that no run can assign."""
    for index, step in enumerate(steps[1:], 1):
        if not _is_lineage(step.labels, combine_steps(steps[:index])):
            raise ValueError(
                f"Step {index + 1}, {step.name!r}, is not a subclustering: its "
                f"{format_count(int((step.labels.codes >= 0).sum()), 'cell')} must be some, but "
                "not all, of the clusters of the earlier steps, with a Jaccard index of at least "
                f"{_MIN_LINEAGE_JACCARD}. List the steps parent first. If cells were dropped from "
                "the lineage, drop them from adata too."
            )
    table = ContingencyTable(labels.codes, combine_steps(steps))
    unexplained_count = _count_unexplained_cells(labels, table)
    majority_codes = set(table.find_majority_rows())
    unmatched = [label for code, label in enumerate(labels.names) if code not in majority_codes]
    problem = (
        f"{format_count(unexplained_count, 'cell')} of {name!r} do not have the majority label of "
        f"their cluster in {quote_names(dict.fromkeys(step.name for step in steps))}"
    )
    if unmatched:
        problem += f", and no cluster has the label {quote_names(unmatched, 5)}"
    if not _is_explained(labels, table):
        raise ValueError(
            f"The steps do not explain the labels: {problem}. Add the missing clustering to "
            f"steps=, or score a clustering and read it with annotation={name!r}."
        )
    if unexplained_count:
        emit_warning(
            f"{problem}. No run can repeat such edits, so they count as disagreement. If other "
            "clusterings made these labels, state them with scstab.tl.set_reference(steps=...)."
        )


def are_explained(labels: Labels, steps: Sequence[StepLabels]) -> bool:
    return _is_explained(labels, ContingencyTable(labels.codes, combine_steps(steps)))


def count_subclustering_calls(labels: Labels) -> int:
    """Return how many calls with ``restrict_to=`` the names of ``labels`` come from."""
    return len({match[1] for match in map(SUBCLUSTER_NAME.fullmatch, labels.names) if match})


def infer_steps(inputs: ClusteringInputs, name: str, labels: Labels) -> list[StepLabels]:
    """Return the chain of clustering columns that best explains ``labels``, or none.

    The best has the fewest unexplained cells, then the fewest steps, then the fewest clusters. A
    column that is itself one clustering, under any names, has no steps.
    """
    if is_clustering_column(inputs, name) and name not in inputs.stated_references:
        has_own_record = name in inputs.clustering_records or all(map(str.isdecimal, labels.names))
        if has_own_record and not _has_subcluster_names(labels):
            return []
    columns = {
        column: column_labels
        for column in dict.fromkeys([*list_clustering_columns(inputs), *inputs.saved_references])
        if column in inputs.columns and (column_labels := inputs.read_labels(column))
        if column != name or _has_subcluster_names(labels)
    }
    chains = [
        [StepLabels(column, column_labels)]
        for column, column_labels in columns.items()
        if not _has_subcluster_names(column_labels)
    ]
    ranked_chains: list[tuple[tuple[int, int, int], list[StepLabels]]] = []
    while chains and len(ranked_chains) < _MAX_CHAINS:
        for chain in chains:
            table = ContingencyTable(labels.codes, combine_steps(chain))
            rank = _count_unexplained_cells(labels, table), len(chain), table.n_clusters
            ranked_chains.append((rank, chain))
        if any(rank[0] == 0 for rank, _ in ranked_chains):
            break
        chains = [longer for chain in chains for longer in _extend_chain(chain, columns)]
    if not ranked_chains:
        return []
    _, chain = min(ranked_chains, key=lambda ranked: ranked[0])
    table = ContingencyTable(labels.codes, combine_steps(chain))
    is_renamed = len(chain) == 1 and table.is_identical and table.coverage == 1
    return chain if _is_explained(labels, table) and not is_renamed else []


def _extend_chain(
    chain: list[StepLabels], columns: dict[str, Labels]
) -> Iterator[list[StepLabels]]:
    partition = combine_steps(chain)
    for column, labels in columns.items():
        if column in {step.name for step in chain}:
            continue
        if not (_has_subcluster_names(labels) or (labels.codes < 0).any()):
            continue
        subclusters = restrict_to_subclusters(labels, partition)
        # A column that was subclustered twice needs the column of the first call before it.
        prefixes = {label.rpartition(",")[0] for label in subclusters.names}
        if len(prefixes) == 1 and _is_lineage(subclusters, partition):
            yield [*chain, StepLabels(column, subclusters)]


def _has_subcluster_names(labels: Labels) -> bool:
    return count_subclustering_calls(labels) > 0


def _is_lineage(subclusters: Labels, parent_partition: np.ndarray) -> bool:
    """Return whether the labelled cells are, nearly, some but not all of the parent's clusters."""
    cell_mask = subclusters.codes >= 0
    lineage = select_lineage(parent_partition, cell_mask)
    is_proper = cell_mask.any() and (parent_partition[~cell_mask] >= 0).any()
    return bool(
        is_proper
        and (lineage & cell_mask).sum() >= _MIN_LINEAGE_JACCARD * (lineage | cell_mask).sum()
    )


def _count_unexplained_cells(labels: Labels, table: ContingencyTable) -> int:
    is_majority = table.find_majority_rows()[table.columns] == table.rows
    return int((labels.codes >= 0).sum() - table.counts[is_majority].sum())


def _is_explained(labels: Labels, table: ContingencyTable) -> bool:
    max_unexplained = (1 - MIN_EXPLAINED_SHARE) * (labels.codes >= 0).sum()
    return bool(_count_unexplained_cells(labels, table) <= max_unexplained)
