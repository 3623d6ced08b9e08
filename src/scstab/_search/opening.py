"""Open a stored search, and relate it to the user's clustering as that is now."""

from numbers import Real

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.labels import Labels, encode_labels
from .._core.messages import format_letters
from .._core.states import Reproduction, ResultType
from .._input.columns import read_labels
from .._io.entries import open_entry, read_user_params
from .._io.layout import list_result_keys
from .._io.ownership import list_reference_columns
from .._io.references import load_reference
from .._io.slots import get_recorded_params, read_column, read_setting
from ..metrics._contingency import ContingencyTable
from .execution import round_resolution
from .grid import digest_partition
from .storage import read_sweep_partitions
from .summary import GridSearchSummary, SweepSummary, UserClustering


def find_user_clustering(adata: AnnData) -> UserClustering | None:
    """Return the only scored clustering, or else the only one, or else ``leiden``."""
    columns = [name for name in adata.obs.columns if isinstance(name, str)]
    resolutions = {
        name: read_setting(get_recorded_params(adata, name), "resolution") for name in columns
    }
    scored, roots = list_reference_columns(adata).intersection(columns), {}
    for name in scored:
        saved = load_reference(adata, name, encode_labels(read_column(adata, name)))
        if saved and "resolution" in saved.parameters and saved.reproduced != Reproduction.NO:
            resolutions[name] = None if saved.restrict_to else saved.parameters["resolution"].value
            roots[name] = saved.root.name
    known = {name for name, value in resolutions.items() if isinstance(value, Real)}
    for names in (known & scored, known, known & {"leiden"}):
        if len(names) == 1:
            (name,) = names
            return UserClustering(roots.get(name, name), float(resolutions[name]), name)
    return None


def open_sweep(adata: AnnData, key: str | None = None) -> SweepSummary:
    """Return the stored sweep, and warn if it is stale."""
    key, entry, staleness = open_entry(adata, key, ResultType.SWEEP)
    settings, table = read_user_params(entry), entry["table"].reset_index().set_index("resolution")
    table = table.assign(present=False, column=table.pop("column"))
    clusters = entry["clusters"].astype({"cluster": str, "worst_perturbation": "str"})
    clusters.insert(2, "name", clusters["cluster"])
    user = find_user_clustering(adata)
    try:
        partitions = read_sweep_partitions(adata, key)
        encoded = {
            value: encode_labels(partitions[name]) for value, name in table["column"].items()
        }
    except ValueError:  # The tables outlive the partitions.
        encoded, user = {}, None
    if user and (user_labels := _read_labels(adata, user.column)):
        table["present"] = [
            round_resolution(resolution) == round_resolution(user.resolution)
            and np.array_equal(partition.codes, user_labels.codes)
            for resolution, partition in encoded.items()
        ]
    named_by = user.label_column if user and not settings.get("user_partitions") else ""
    if labels := _read_labels(adata, named_by):
        names = {value: name_clusters(partition, labels) for value, partition in encoded.items()}
        clusters["name"] = [
            names[resolution].get(cluster, f"({cluster})")
            for resolution, cluster in zip(clusters["resolution"], clusters["cluster"], strict=True)
        ]
        # A sweep of format 1 or 2 has no recovery rates.
        if clusters["reproducible"].notna().all():
            failing = clusters[~clusters["reproducible"]].groupby("resolution")["name"]
            table["not_reproducible"] = failing.agg(", ".join).reindex(table.index, fill_value="")
    return SweepSummary(
        key,
        table,
        settings,
        staleness,
        clusters.set_index(["resolution", "cluster"]),
        entry["branches"].astype({"cluster": str, "parent": str}),
        float(entry["finest_passing"]),
        str(entry["rule"]),
        user,
        named_by,
        labels,
        encoded,
    )


def _read_labels(adata: AnnData, column: str) -> Labels | None:
    return encode_labels(read_column(adata, column)) if column in adata.obs.columns else None


def name_clusters(partition: Labels, labels: Labels) -> dict[str, str]:
    """Name each cluster after its majority label, and every label that it has most cells of.

    ``3+5`` joins two labels, the larger first. ``3a`` and ``3b`` are parts of one, by size.
    """
    table = ContingencyTable(labels.codes, partition.codes)
    has_most = 2 * table.counts > table.row_sizes[table.rows]
    entries = np.flatnonzero(has_most | (table.find_majority_rows()[table.columns] == table.rows))
    part_counts, ranks = np.bincount(table.rows[entries]), np.zeros(len(labels.names), int)
    parts: dict[str, list[str]] = {}
    for entry in entries[np.argsort(-table.counts[entries], kind="stable")]:
        name = labels.names[row := table.rows[entry]]
        if part_counts[row] > 1 or not has_most[entry]:
            name += ("" if name.isdecimal() else " ") + format_letters(ranks[row])
        ranks[row] += 1
        parts.setdefault(partition.names[table.columns[entry]], []).append(name)
    return {cluster: "+".join(names) for cluster, names in parts.items()}


def find_majority_labels(adata: AnnData, summary: SweepSummary, annotation: str) -> pd.Categorical:
    """Return the majority label in ``annotation`` of each of ``summary.clusters``."""
    if not summary.partitions:
        read_sweep_partitions(adata, summary.key)  # raises the error that names them
    return summary.find_majority_labels(read_labels(adata, annotation, "annotation"))


def open_grid_search(adata: AnnData, key: str | None = None) -> GridSearchSummary:
    """Return the stored search, and warn if it is stale."""
    key, entry, staleness = open_entry(adata, key, ResultType.GRID_SEARCH)
    settings, table = read_user_params(entry), entry["table"].astype({"use_rep": "str"})
    table.index, digests = pd.RangeIndex(len(table), name="row"), table.pop("digest").to_numpy()
    if labels := _read_labels(adata, settings.get("user_clustering", "")):
        table["present"] &= digests == digest_partition(labels.to_categorical().codes)
    return GridSearchSummary(key, table, settings, staleness)


def open_sweeps(adata: AnnData) -> list[SweepSummary]:
    return [open_sweep(adata, key) for key in list_result_keys(adata, ResultType.SWEEP)]


def open_grid_searches(adata: AnnData) -> list[GridSearchSummary]:
    return [open_grid_search(adata, key) for key in list_result_keys(adata, ResultType.GRID_SEARCH)]
