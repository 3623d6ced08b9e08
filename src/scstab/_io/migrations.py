"""Read older stored formats as the current one. Nothing here writes to the AnnData.

Version 1 kept one fingerprint of labels, graph and coordinates together, no column snapshots and
no seed control of its own. Version 2 used other names, and did not tell merged from shifted.
Version 3 stored the preprocessing only as rows of the recipe, and named what a run reran only
in the name of its control.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import compute_digest, load_dense, load_into_memory
from .._core.labels import Labels, encode_labels
from .._core.states import (
    CONTROL,
    EXTERNAL_ENGINE,
    Coordinates,
    PerturbationKind,
    ResultType,
    is_control,
)
from .._results.recovery import classify_outcomes
from ..metrics._contingency import ContingencyTable
from ..stages._pipeline import Pipeline
from ..stages._serialization import UnavailableStage, encode_pipeline
from . import schema
from .fingerprints import compute_fingerprints
from .layout import get_result_types
from .schema import FORMAT_VERSION, REFERENCES_KEY, format_reference_column, format_run_column
from .slots import (
    find_representation,
    get_recorded_params,
    read_adjacency,
    read_codes,
    read_column,
    read_setting,
)

type _Record = dict[str, Any]

_V3_STAGES = {
    "normalize": ("normalisation", "target_sum"),
    "transform": ("the logarithm", "log_base"),
    "select_genes": ("gene selection", "hvg_flavor", "hvg_cutoffs", "hvg_batch"),
    "scale": ("scaling", "scale_zero_center", "max_value"),
    "pca": ("PCA", "n_genes", "n_comps", "pca_zero_center"),
    "harmony": ("Harmony", "harmony_input", "harmony_flavor", "batch"),
}
"""Each stage's title, and its rows of the recipe."""
_V2_SWEEP_COLUMNS = {
    "n_gaps": "n_separated",
    "holds": "high_mean_jaccard",
    "n_holding": "n_high_mean_jaccard",
    "share_holding": "share_high_mean_jaccard",
    "falling_short": "low_mean_jaccard",
}
_V2_SWEEP_REASONS = {
    "too few cells in clusters that hold": "low mean Jaccard",
    "no gap between its clusters": "not separated",
    "too many clusters to look for gaps": "too many clusters",
    "too close to the null": "near the null",
    "too little gain over coarser ones": "little gain",
}


def migrate_entry(adata: AnnData, key: str, entry: _Record) -> _Record:
    params = entry["params"]
    version, result_type = read_setting(params, "format_version"), read_setting(params, "kind")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"uns[{key!r}] has format version {version}, and this scstab reads up to version "
            f"{FORMAT_VERSION}. Upgrade scstab."
        )
    if version == 1:
        entry = _V1_MIGRATIONS[result_type](adata, key, entry)
    if version <= 2:
        entry = entry | {"params": _rename_v2_keys(entry["params"])}
        if result_type == ResultType.STABILITY:
            entry = _migrate_v2_stability(adata, key, entry)
        elif result_type == ResultType.SWEEP:
            entry = _migrate_v2_sweep(entry)
    if version <= 3 and result_type == ResultType.STABILITY:
        entry = _migrate_v3_stability(adata, entry)
    # A later call may carry the markers into an entry of the current version unchanged.
    if "broke" in entry.get("markers", {}):
        entry = entry | {"markers": _migrate_v2_markers(entry["markers"])}
    return entry


def migrate_reference(adata: AnnData, name: str, record: _Record) -> _Record:
    """Migrate an entry of ``uns["scstab_references"]``, which has no version number."""
    if "fingerprints" in record:
        return _add_v3_pipeline(adata, _rename_v2_keys(record))
    codes, restriction = read_codes(adata, name), record.get("restrict_to")
    if restriction and codes is not None and restriction["key"] in adata.obs.columns:
        parents = encode_labels(read_column(adata, restriction["key"]))
        labels = encode_labels(read_column(adata, name))
        codes = labels.restrict(parents.isin(restriction["categories"])).codes
    fingerprints = _convert_v1_fingerprint(adata, name, codes, record)
    return _rename_v2_keys(record | {"fingerprints": fingerprints})


def _migrate_v3_stability(adata: AnnData, entry: _Record) -> _Record:
    params, runs, perturbations = entry["params"], entry["runs"], {}
    for name, info in params["perturbations"].items():
        rows = runs[runs["perturbation"] == name]
        # The name of an engine function is part of the control's, and may resemble any other part.
        controls = [
            control.replace(f"_{engine.replace(' ', '_')}", "", 1)
            for control, engine in zip(rows["control"], rows["engine"], strict=True)
        ]
        coordinates = Coordinates.STORED
        if any(control.startswith(("control_embed_", "control_counts_")) for control in controls):
            coordinates = Coordinates.FUNCTION
        is_refitted = any(control.startswith("control_refit") for control in controls)
        if is_refitted or info["kind"] == PerturbationKind.INTEGRATION_SEED:
            coordinates = Coordinates.RERUN
        perturbations[name] = {**info, "coordinates": coordinates}
    return entry | {"params": _add_v3_pipeline(adata, params) | {"perturbations": perturbations}}


def _add_v3_pipeline(adata: AnnData, record: _Record) -> _Record:
    """Describe each stage by its rows. No replay confirmed them, so a new run infers them again."""
    if "pipeline" in record:
        return record
    values, sources, stages = record.get("recipe", {}), record.get("recipe_source", {}), {}
    for name, (title, *row_names) in _V3_STAGES.items():
        rows = [
            (row, read_setting(values, row), sources[row]) for row in row_names if row in values
        ]
        if not rows:
            continue
        settings = ", ".join(f"{row}={value!r}" for row, value, _ in rows)
        columns = [str(value) for row, value, _ in rows if row in ("hvg_batch", "batch")]
        if name == "harmony" and columns[0] not in adata.obs.columns:
            columns = columns[0].split(", ")
        code, phrase = f"<{title} of scstab 0.3: {settings}>", f"{title} ({settings})"
        stages[name] = UnavailableStage(code, phrase, title, tuple(columns), tuple(rows))
    steps = {key: _add_v3_pipeline(adata, step) for key, step in record.get("steps", {}).items()}
    return record | {"pipeline": encode_pipeline(Pipeline(**stages)), "steps": steps}


def _rename_keys(record: Mapping[str, Any], **new_names: str) -> _Record:
    return {new_names.get(key, key): value for key, value in record.items()}


def _rename_v2_keys(record: _Record) -> _Record:
    fingerprints = _rename_keys(record["fingerprints"], spaces="representations")
    renamed = _rename_keys(record, baseline="seed_control", cut_graph="induced_subgraph")
    return renamed | {"fingerprints": fingerprints}


def _migrate_v2_stability(adata: AnnData, key: str, entry: _Record) -> _Record:
    """Measure ``joins_partner``. A run whose partition was changed keeps its stored verdict."""
    stored_partitions = load_into_memory(adata.obsm.get(schema.format_partitions_key(key), {}))

    def read_partition(column: str, name: str) -> Labels | None:
        if name in stored_partitions:
            return encode_labels(stored_partitions[name])
        return encode_labels(read_column(adata, column)) if column in adata.obs.columns else None

    matches = entry["clusters"].assign(joins_partner=entry["clusters"]["fate"] == "merged")
    labels = read_partition(format_reference_column(key), schema.REFERENCE_PARTITION)
    counts = ["n_lost", "n_gained"]
    for run, rows in matches.groupby("run", observed=True):
        if labels is None or not (partition := read_partition(format_run_column(key, run), run)):
            continue
        measured = ContingencyTable(labels.codes, partition.codes).match_clusters()
        table = pd.DataFrame(measured._asdict()).rename(dict(enumerate(labels.names)))
        table = table.reindex(rows["cluster"].astype("str"))
        if np.array_equal(table[counts], rows[counts]):
            matches.loc[rows.index, "joins_partner"] = table["joins_partner"].to_numpy(bool)
    outcomes = classify_outcomes(matches, read_setting(entry["params"], "min_jaccard"))
    return entry | {"clusters": matches.drop(columns="fate").assign(outcome=outcomes)}


def _migrate_v2_sweep(entry: _Record) -> _Record:
    """Keep the verdicts of the stored rule, which used the mean Jaccard index.

    The single runs were not stored, so every column that counts recovered runs is missing.
    """
    table, clusters = (
        entry[name].rename(columns=_V2_SWEEP_COLUMNS) for name in ("table", "clusters")
    )
    table = table.assign(
        reason=table["reason"].astype("str").replace(_V2_SWEEP_REASONS),
        n_separated=table.get("n_separated", np.nan),
        **dict.fromkeys(("n_reproducible", "share_reproducible", "not_reproducible"), np.nan),
    )
    clusters = clusters.assign(
        **dict.fromkeys(("recovery_rate", "n_recovered", "n_runs", "worst_perturbation"), np.nan),
        reproducible=pd.Series(pd.NA, clusters.index, "boolean"),
    )
    params = _rename_keys(entry["params"], own_columns="user_partitions")
    return entry | {"table": table, "clusters": clusters, "params": params}


def _migrate_v2_markers(markers: _Record) -> _Record:
    """Version 2 pooled ``seed`` runs into each control, whose run 00 had the reference's seed."""
    run_sets = _rename_keys(markers["runs"], baselines="controls")
    is_control_run = [
        is_control(perturbation) and not run.endswith("_00")
        for run, perturbation in zip(run_sets["runs"], run_sets["perturbation"], strict=True)
    ]
    run_sets["controls"] = np.asarray(run_sets["controls"]) & np.array(is_control_run)
    return _rename_keys(markers, broke="not_recovered") | {"runs": run_sets}


def _migrate_v1_stability(adata: AnnData, key: str, entry: _Record) -> _Record:
    params, runs, matches = entry["params"], entry["runs"], entry["clusters"]
    scored = read_codes(adata, format_reference_column(key))
    fingerprints = _convert_v1_fingerprint(adata, params["reference"], scored, params)
    fingerprints |= {"n_obs": params["n_cells"], "scored": params["labels_fingerprint"]}
    sizes = matches.groupby("cluster", observed=False)["size"].max()
    if scored is not None and compute_digest(scored) == params["labels_fingerprint"]:
        labels = encode_labels(read_column(adata, format_reference_column(key)))
        sizes = pd.Series(labels.count_cells()).reindex(sizes.index, fill_value=0)
    # Cells that a function left unlabelled cannot be told from cells that it did not receive.
    is_by_function = matches["run"].isin(runs.index[runs["engine"].str.startswith("function")])
    full_sizes = sizes.to_numpy()[matches["cluster"].cat.codes]
    controls = [f"{CONTROL}_stored_graph", CONTROL, *runs["control"]]
    added_params = {
        "fingerprints": fingerprints,
        "baseline": next((name for name in controls if name in set(runs["perturbation"])), ""),
        "sizes": sizes.to_numpy(),
        "store": "obs",
    }
    matches = matches.assign(n_present=np.where(is_by_function, full_sizes, matches["size"]))
    return entry | {"params": params | added_params, "clusters": matches}


def _migrate_v1_snc(adata: AnnData, _: str, entry: _Record) -> _Record:
    params = entry["params"]
    names = [name for name in (params["basis"], params["use_rep"]) if name in adata.obsm]
    fingerprints = compute_fingerprints(adata, representations=names) | {"n_obs": params["n_obs"]}
    coordinates = (load_dense(adata.obsm[name]).astype(np.float32) for name in names)
    if compute_digest(*coordinates) != params["fingerprint"]:
        fingerprints = _invalidate_fingerprints(fingerprints)
    return entry | {"params": params | {"fingerprints": fingerprints}}


def _migrate_v1_sweep(adata: AnnData, _: str, entry: _Record) -> _Record:
    params = entry["params"]
    fingerprints = compute_fingerprints(adata, representations=[params["use_rep"]])
    fingerprints["n_obs"] = params["n_obs"]
    # Only the saved recipe of an unchanged partition has a fingerprint of the coordinates.
    name = next((name for name in entry["table"].index if _matches_saved_labels(adata, name)), None)
    if name is not None and adata.n_obs == params["n_obs"]:
        record = load_into_memory(adata.uns[REFERENCES_KEY][name])
        fingerprints = _convert_v1_fingerprint(adata, name, read_codes(adata, name), record)
    return entry | {"params": params | {"fingerprints": fingerprints}}


_V1_MIGRATIONS = {
    ResultType.STABILITY: _migrate_v1_stability,
    ResultType.SNC: _migrate_v1_snc,
    ResultType.SWEEP: _migrate_v1_sweep,
}


def _convert_v1_fingerprint(
    adata: AnnData, name: str, codes: np.ndarray | None, record: Mapping[str, Any]
) -> _Record:
    """Return the current fingerprints if the version 1 fingerprint matches, else invalid ones."""
    recipe = record.get("recipe", {})
    obsp, use_rep, n_pcs = (read_setting(recipe, key) for key in ("obsp", "use_rep", "n_pcs"))
    fingerprints = compute_fingerprints(adata, graphs=[obsp], representations=[use_rep])
    is_input_missing = (obsp and "graphs" not in fingerprints) or (
        use_rep and "representations" not in fingerprints
    )
    if codes is None or "fingerprint" not in record or is_input_missing:
        return fingerprints  # the combined fingerprint cannot be checked without all its parts
    params = get_recorded_params(adata, name)
    recorded = [read_setting(params, key) for key in ("resolution", "random_state", "n_iterations")]
    parts: list[Any] = [codes, str([value for value in recorded if isinstance(value, int | float)])]
    if obsp:
        graph = read_adjacency(adata, obsp)
        parts += [graph.indptr.astype(np.int64), np.asarray(graph.indices, np.int32)]
        parts.append(np.asarray(graph.data, np.float32))
    if use_rep:
        parts.append(load_dense(find_representation(adata, use_rep))[:, :n_pcs].astype(np.float32))
    is_unchanged = compute_digest(*parts) == record["fingerprint"]
    return fingerprints if is_unchanged else _invalidate_fingerprints(fingerprints)


def _invalidate_fingerprints(fingerprints: _Record) -> _Record:
    return fingerprints | {
        part: fingerprints[part] | {"digests": ["changed"] * len(fingerprints[part]["names"])}
        for part in ("graphs", "representations")
        if part in fingerprints
    }


def list_intact_partitions(adata: AnnData, key: str) -> list[str]:
    """For a result without snapshots, return the label columns that agree with its cell scores."""
    scored = read_codes(adata, format_reference_column(key))
    if scored is None:
        return []
    scores = load_into_memory(adata.obsm.get(schema.format_score_key(key, "ecs"), {}))
    columns = {format_run_column(key, run): scores[run].to_numpy() for run in scores}
    return [format_reference_column(key)] + [
        name
        for name, run_scores in columns.items()
        if _explains_scores(scored, read_codes(adata, name), run_scores)
    ]


def list_unedited_columns(adata: AnnData, key: str, names: list[str]) -> list[str]:
    """For a result without snapshots, return the ``names`` that agree with the rest of it."""
    if get_result_types(adata)[key] == ResultType.SWEEP:
        numbered = (name for name in names if _has_numbered_labels(adata, name))
        return [name for name in numbered if _matches_saved_labels(adata, name)]
    runs = adata.uns.get(key, {}).get("runs")
    external_runs = [] if runs is None else runs.index[runs["engine"] == EXTERNAL_ENGINE]
    may_have_names = {format_reference_column(key)}
    may_have_names.update(format_run_column(key, run) for run in external_runs)
    intact_partitions = list_intact_partitions(adata, key)

    def is_unedited(name: str) -> bool:
        if name in intact_partitions:
            return name in may_have_names or _has_numbered_labels(adata, name)
        values = read_column(adata, name).to_numpy()
        if values.dtype.kind != "f":
            return False
        scores = load_into_memory(adata.obsm.get(name if name in adata.obsm else key))
        lowest, highest = (0, 1) if scores is None else (scores.min(axis=1), scores.max(axis=1))
        return not ((values < lowest - 1e-6) | (values > highest + 1e-6)).any()

    return list(filter(is_unedited, names))


def _matches_saved_labels(adata: AnnData, name: str) -> bool:
    record, codes = adata.uns.get(REFERENCES_KEY, {}).get(name, {}), read_codes(adata, name)
    return codes is not None and read_setting(record, "labels_fingerprint") == compute_digest(codes)


def _has_numbered_labels(adata: AnnData, name: str) -> bool:
    return encode_labels(read_column(adata, name)).is_numbered()


def _explains_scores(scored: np.ndarray, codes: np.ndarray | None, scores: np.ndarray) -> bool:
    """Cells that share both their clusters share their score, in any subset of the cells."""
    if codes is None or not np.array_equal((scored >= 0) & (codes >= 0), ~np.isnan(scores)):
        return False
    pairs = pd.factorize(scored.astype(np.int64) * (codes.max() + 2) + codes)[0]
    return ContingencyTable(pd.factorize(scores)[0], pairs).is_refinement
