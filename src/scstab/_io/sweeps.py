"""Store a sweep and read its partitions, and find the resolution of the user's clustering."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import pandas as pd
from anndata import AnnData

from .._analysis.sweep.resolutions import SweepResult
from .._analysis.sweep.scoring import SubsampleScorer
from .._analysis.sweep.subject import SweepSubject
from .._core.arrays import load_into_memory
from .._core.labels import encode_labels
from .._core.messages import quote_names
from .._core.names import reserve_unique_name
from .._core.recipe import Restriction
from .._core.states import Reproduction, ResultType, Store
from .commit import check_slots_free, commit_result
from .entries import read_entry
from .fingerprints import compute_fingerprints
from .layout import list_result_slots
from .ownership import list_managed_columns, list_reference_columns, read_column_snapshots
from .references import encode_saved_reference, fingerprint_inputs, load_reference
from .saving import resolve_store
from .schema import format_partitions_key
from .slots import get_recorded_params, read_column, read_setting


class CurrentResolution(NamedTuple):
    column: str
    resolution: float


def find_current_resolution(adata: AnnData) -> CurrentResolution | None:
    """Return that of the only scored clustering, or of the only one, or of ``leiden``."""
    columns = [name for name in adata.obs.columns if isinstance(name, str)]
    resolutions = {
        name: read_setting(get_recorded_params(adata, name), "resolution") for name in columns
    }
    scored = list_reference_columns(adata).intersection(columns)
    for name in scored:
        saved = load_reference(adata, name, encode_labels(read_column(adata, name)))
        if saved and "resolution" in saved.parameters and saved.reproduced != Reproduction.NO:
            resolutions[name] = None if saved.restrict_to else saved.recipe.resolution
    known = {name for name, value in resolutions.items() if isinstance(value, Real)}
    for names in (known & scored, known, known & {"leiden"}):
        if len(names) == 1:
            return CurrentResolution(name := names.pop(), float(resolutions[name]))
    return None


class SweepSlots(NamedTuple):
    """Where a sweep is written."""

    key: str
    store: str
    partition_names: list[str]
    in_obs: bool


def check_inputs_not_replaced(
    adata: AnnData, key: str, result_type: ResultType, columns: Iterable[str]
) -> None:
    """Raise if a new result cannot be stored under ``key``, or would remove one of ``columns``."""
    check_slots_free(adata, key, result_type)
    if replaced := set(columns).intersection(list_managed_columns(adata, key)):
        raise ValueError(
            f"{quote_names(sorted(replaced), 3)} belongs to the result {key!r}, which this call "
            "would replace. Choose another key_added=."
        )


def list_taken_columns(adata: AnnData, key: str) -> set[str]:
    """Return the case-folded names of the ``.obs`` columns that ``key`` must not overwrite."""
    columns = set(adata.obs.columns).difference(list_managed_columns(adata, key))
    return {str(name).casefold() for name in columns}


def reserve_sweep_slots(
    adata: AnnData, key: str, subject: SweepSubject, store: str | None
) -> SweepSlots:
    """Return slots that overwrite no user-owned data, or raise."""
    taken = list_taken_columns(adata, key)
    names = [reserve_unique_name(f"{key}_{value:.4g}", taken) for value in subject.resolutions]
    store = resolve_store(adata, key, store)
    if in_obs := store == Store.OBS and not subject.user_references:
        check_slots_free(adata, key, ResultType.SWEEP, obs=names)
    else:
        check_slots_free(adata, key, ResultType.SWEEP, obsm=[format_partitions_key(key)])
    return SweepSlots(key, store, names, in_obs)


def save_sweep(
    adata: AnnData,
    slots: SweepSlots,
    subject: SweepSubject,
    result: SweepResult,
    scorer: SubsampleScorer,
    restriction: Restriction | None,
    *,
    copy: bool,
) -> AnnData | None:
    """Replace the stored sweep, and save the recipe of each partition."""
    user_references = subject.user_references
    user_columns = [reference.name for reference in user_references]
    params: dict[str, Any] = {
        **subject.find_shared_parameters(),
        **result.rule._asdict(),
        **scorer.sampling._asdict(),
        "n_obs": adata.n_obs,
        "store": slots.store,
        "user_partitions": bool(user_columns),
    }
    if restriction := restriction or (user_references[0].restrict_to if user_columns else None):
        params["restrict_to"], params["restrict_to_categories"] = restriction
    index = pd.Index(user_columns or slots.partition_names, dtype=object, name="column")
    entry = {
        "table": result.table.set_axis(index),
        "clusters": result.clusters,
        "branches": result.branches,
        "finest_passing": float(result.table["resolution"][result.table["passes"]].max()),
        "rule": result.rule.format_sentence(),
        "params": {name: value for name, value in params.items() if value is not None},
    }

    recipes = [clustering.recipe for clustering in result.clusterings]
    fingerprints = compute_fingerprints(
        adata,
        labels=[
            params.get("restrict_to"),
            *user_columns,
            *(recipe.graph_batch for recipe in recipes),
        ],
        representations=[recipe.use_rep for recipe in recipes],
    )
    references = user_references or [
        subject.build_reference(name, clustering, scorer.engine)
        for name, clustering in zip(slots.partition_names, result.clusterings, strict=True)
    ]
    shared_inputs = None if user_references else fingerprint_inputs(adata, references[0])
    records = {
        reference.name: encode_saved_reference(adata, reference, shared_inputs)
        for reference in references
    }
    obs = {
        name: reference.labels.to_categorical()
        for name, reference in zip(slots.partition_names, references, strict=True)
    }
    obsm = {}
    if not slots.in_obs:
        obs, obsm = {}, {format_partitions_key(slots.key): pd.DataFrame(obs, adata.obs_names)}
    return commit_result(
        adata, slots.key, ResultType.SWEEP, entry, fingerprints, obs, obsm, records, copy=copy
    )


def read_sweep_partitions(adata: AnnData, key: str) -> pd.DataFrame:
    """Return the partitions as they were scored, under the names in the table's ``column``."""
    names = list(read_entry(adata, key)["table"].index)
    slot = format_partitions_key(key)
    if slot in list_result_slots(adata, key)["obsm"] and slot in adata.obsm:
        return load_into_memory(adata.obsm[slot]).set_axis(names, axis=1).copy()
    snapshots = read_column_snapshots(adata, key)
    if missing := [name for name in names if name not in snapshots]:
        raise ValueError(
            f"The sweep's {quote_names(missing, 3)} has been removed or edited. Run "
            "scstab.tl.resolution_sweep again."
        )
    return pd.DataFrame({name: snapshots[name].array for name in names}, adata.obs_names, copy=True)
