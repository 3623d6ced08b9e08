"""Every key that scstab stores in an AnnData. A change here is a change of the stored format.

A ``*_FIELDS`` table maps each stored key to the attribute that holds it in memory, so attributes
can be renamed. ``ENTRY_KEYS`` lists all keys, and a test compares it with what the tools write.
"""

from collections.abc import Mapping
from typing import Any

from .._core.states import CELL_SCORES, ResultType

type FieldMap = Mapping[str, str]

REFERENCE_FIELDS: FieldMap = {
    "reproduced": "reproduced",
    "ari": "ari",
    "fixed_graph": "fixed_graph_reason",
    "induced_subgraph": "is_induced_subgraph",
    "labelled_only": "labelled_only",
    "explicit": "is_stated",
    "replay_tried": "replay_tried",
}
PREPROCESSING_FIELDS: FieldMap = {
    "fixed_preprocessing": "fixed_reason",
    "preprocessing_fingerprint": "fingerprint",
    "stated_preprocessing": "is_stated",
    "preprocessing_failure": "failure",
}
ORIGIN_FIELDS: FieldMap = {
    "clustering": "clustering",
    "alternatives": "alternatives",
    "n_edited": "edited_cell_count",
    "edited_labels": "edited_labels",
}
STEP_FIELDS: FieldMap = {
    "n_cells": "cell_count",
    "n_clusters": "cluster_count",
    "fingerprint": "fingerprint",
    "separate": "is_separate",
}
PERTURBATION_FIELDS: FieldMap = {
    "kind": "kind",
    "changed": "changed",
    "held_fixed": "held_fixed",
    "coordinates": "coordinates",
    "columns": "columns",
    "reproduced": "reproduced",
}
RUN_SET_KEYS = ("runs", "perturbation", "perturbations", "controls")

RECIPE_KEYS = (
    *("target_sum", "log_base", "hvg_flavor", "hvg_cutoffs", "hvg_batch", "n_genes"),
    *("scale_zero_center", "max_value", "n_comps", "pca_zero_center"),
    *("harmony_input", "harmony_flavor", "batch"),
    *("use_rep", "n_pcs", "metric", "n_neighbors", "method", "neighbors_random_state", "obsp"),
    *("algorithm", "flavor", "resolution", "n_iterations", "use_weights", "directed"),
    *("edges_twice", "random_state", "seeding"),
    *("prune", "graph_batch", "n_batches", "trim", "self_loops", "approximate_graph"),
    *("n_starts", "group_singletons"),
)
"""The attributes of the public ``Recipe``, which are stored under their own names."""

ANY_NAME = "*"
"""Stands for a key that is data, such as the name of a perturbation or of a package."""

type KeyTree = Mapping[str, KeyTree]

FORMAT_VERSION = 4
REFERENCES_KEY = "scstab_references"
SLOTS = ("obs", "obsm", "uns")
REFERENCE_PARTITION = "reference"
"""The scored labels' column in the table of partitions, with ``store="obsm"``."""
ASSIGNMENT_COLUMNS = ("confidence", "alternative")
RESOLUTION_SUFFIX = r"_\d[\d.e+_-]*"
"""What follows a sweep's key in the name of a partition."""
SNAPSHOT_PREFIX = "scstab_"
USER_OWNED_SUFFIX = " (yours)"
"""Marks a column of a snapshot table as user-owned."""
BOOKKEEPING_PARAMS = ("slots", "versions", "digests", "fingerprint", "fingerprints")


def _declare(*leaves: str, **branches: KeyTree) -> KeyTree:
    return {leaf: {} for leaf in leaves} | branches


_DIGEST_LIST = _declare("names", "digests")
_FINGERPRINTS = _declare(
    "n_obs",
    "scored",
    "runs",
    labels=_DIGEST_LIST,
    values=_DIGEST_LIST,
    graphs=_DIGEST_LIST,
    representations=_DIGEST_LIST,
)
_REFERENCE = _declare(
    *("pipeline", *REFERENCE_FIELDS, *PREPROCESSING_FIELDS),
    recipe=_declare(ANY_NAME),
    recipe_source=_declare(ANY_NAME),
    origin=_declare(*ORIGIN_FIELDS),
    restrict_to=_declare("key", "categories", "codes"),
)
_STEP = _declare("name", *STEP_FIELDS, **_REFERENCE)
_SAVED_STEP = _declare(
    "codes",
    "names",
    object=_declare(
        var=_declare(ANY_NAME),
        obsm=_declare(ANY_NAME),
        varm=_declare(ANY_NAME),
        uns={ANY_NAME: _declare("base", "flavor", params=_declare("zero_center", "mask_var"))},
    ),
    **_STEP,
)
_COMMON_PARAMS = _declare(
    *("kind", "format_version", "digests"),
    fingerprints=_FINGERPRINTS,
    slots=_declare("obs", "obsm", "uns"),
    versions=_declare(ANY_NAME),
)
_SNC_SCORES = _declare("steadiness", "cohesiveness")

ANALYSIS_KEYS = _declare(
    "partition",
    params=_declare("annotation"),
    fingerprints=_FINGERPRINTS,
    runs=_declare(*RUN_SET_KEYS),
)
"""The keys of every analysis in a stability result. Each adds its own ``stored_keys``."""

BOUNDARY_COLUMNS = (
    *("first", "second", "connectivity", "n_between", "n_side", "replication", "p"),
    *("p_unadjusted", "explained_by", "genes", "other_genes"),
)
BOUNDARY_PARAMS = ("sample", "qc", "layer", "gene_symbols", "random_state", "covariates")

SAVED_REFERENCE_KEYS = _declare(
    "labels_fingerprint",
    "recorded",
    fingerprints=_FINGERPRINTS,
    steps={ANY_NAME: _SAVED_STEP},
    **_REFERENCE,
)
"""The keys of each entry of ``uns["scstab_references"]``."""

ENTRY_KEYS: Mapping[ResultType, KeyTree] = {
    ResultType.STABILITY: _declare(
        runs=_declare(
            *("perturbation", "parameter", "value", "engine", "seed", "control", "n_cells"),
            *("n_clusters", "rand", "ari", "ecs", "steadiness", "cohesiveness"),
        ),
        clusters=_declare(
            *("run", "cluster", "size", "jaccard", "n_lost", "n_gained", "partner"),
            *("joins_partner", "n_present", "outcome"),
        ),
        params=_declare(
            *("reference", "seed_control", "n_cells", "sizes", "min_jaccard", "store"),
            perturbations={ANY_NAME: _declare(*PERTURBATION_FIELDS)},
            skipped=_declare(ANY_NAME),
            steps={ANY_NAME: _STEP},
            **_REFERENCE,
            **_COMMON_PARAMS,
        ),
    ),
    ResultType.SNC: _declare(
        *("n_cells", "sampled", *_SNC_SCORES),
        baselines=_declare(pca=_SNC_SCORES, shuffled=_SNC_SCORES),
        coverage=_SNC_SCORES,
        split_half=_SNC_SCORES,
        params=_declare(
            *("use_rep", "n_pcs", "metric", "walk_ratio", "random_state", "basis", "n_draws"),
            *("local", "n_obs"),
            **_COMMON_PARAMS,
        ),
    ),
    ResultType.BOUNDARIES: _declare(
        *("names", "sizes"),
        table=_declare(*BOUNDARY_COLUMNS),
        params=_declare("reference", *BOUNDARY_PARAMS, **_COMMON_PARAMS),
    ),
    ResultType.SWEEP: _declare(
        *("finest_passing", "rule"),
        table=_declare(
            *("resolution", "n_clusters", "n_reproducible", "share_reproducible", "n_separated"),
            *("ari_min", "ari_median", "ari_max", "null_ari_min", "null_ari", "jaccard_min"),
            *("not_reproducible", "passes", "reason"),
        ),
        clusters=_declare(
            *("resolution", "cluster", "size", "recovery_rate", "n_recovered", "n_runs"),
            *("reproducible", "worst_perturbation", "jaccard_mean", "jaccard_lower"),
        ),
        branches=_declare("resolution", "cluster", "parent", "n_cells"),
        params=_declare(
            *("use_rep", "n_pcs", "metric", "n_neighbors", "min_jaccard", "min_share", "margin"),
            *("null", "n_runs", "fraction", "random_state", "n_obs", "store", "user_partitions"),
            *("min_recovery", "restrict_to", "restrict_to_categories", "user_clustering"),
            *("embed", "rerun_stages", "fixed_reason"),
            **_COMMON_PARAMS,
        ),
    ),
    ResultType.GRID_SEARCH: _declare(
        table=_declare(
            *("use_rep", "n_top_genes", "n_pcs", "n_neighbors", "resolution", "random_state"),
            *("digest", "n_clusters", "subsample_ari", "centrality", "share_reproducible"),
            *("batch_ami", "annotation_ami", "selected", "present"),
        ),
        params=_declare(
            *("n_clusters", "searched_resolutions", "engine", "min_jaccard", "min_recovery"),
            *("batch", "annotation", "n_runs", "fraction", "seed"),
            *("row", "column", "row_use_rep", "user_clustering"),
            *("embed", "rerun_stages", "fixed_reason"),
            recipe=_declare(*RECIPE_KEYS),
            **_COMMON_PARAMS,
        ),
    ),
}
"""The keys of ``uns[key]``, nested as they are stored. Those of a table are its columns."""

_REQUIRED_PARAMS = ("params/fingerprints/n_obs", "params/versions")
REQUIRED_KEYS: Mapping[ResultType, tuple[str, ...]] = {
    ResultType.STABILITY: (
        *("runs", "clusters", "params/reference", "params/reproduced", "params/perturbations"),
        *("params/seed_control", "params/sizes", "params/fingerprints/scored", *_REQUIRED_PARAMS),
    ),
    ResultType.SNC: ("steadiness", "cohesiveness", "baselines", "params/basis", *_REQUIRED_PARAMS),
    ResultType.BOUNDARIES: ("table", "names", "sizes", "params/covariates", *_REQUIRED_PARAMS),
    ResultType.SWEEP: ("table", "clusters", "branches", *_REQUIRED_PARAMS),
    ResultType.GRID_SEARCH: ("table", "params/recipe", "params/engine", *_REQUIRED_PARAMS),
}
"""The paths without which an entry cannot be read."""


def encode_fields(value: object, fields: FieldMap) -> dict[str, Any]:
    """Return the attributes of ``value`` under their stored keys."""
    return {key: getattr(value, attribute) for key, attribute in fields.items()}


def decode_fields(record: Mapping[str, Any], fields: FieldMap) -> dict[str, Any]:
    """Return the values of ``record`` under their attribute names, omitting absent keys."""
    return {attribute: record[key] for key, attribute in fields.items() if key in record}


def escape_key(name: str) -> str:
    return name.replace("/", "_")


def format_default_key(reference: str) -> str:
    return f"{escape_key(reference)}_stability"


def format_snc_key(basis: str) -> str:
    return f"snc_{basis.removeprefix('X_')}"


def format_column(key: str, name: str) -> str:
    """Return the ``.obs`` column of a perturbation's mean score, or of an assignment."""
    return f"{key}_{name}"


def format_run_column(key: str, run: str) -> str:
    return f"{key}_run_{run}"


def format_reference_column(key: str) -> str:
    return f"{key}_reference"


def format_score_key(key: str, score: str) -> str:
    """Return the key of a cell score, in both ``.obs`` and ``.obsm``."""
    return key if score == "rand" else f"{key}_{score}"


def format_partitions_key(key: str) -> str:
    return f"{key}_partitions"


def format_snapshot_key(key: str) -> str:
    """Return the key of the ``.obsm`` table that has each ``.obs`` column as it was written."""
    return SNAPSHOT_PREFIX + key


def list_obsm_keys(key: str) -> list[str]:
    """Return the ``.obsm`` keys of a stability result."""
    return [
        *(format_score_key(key, score) for score in CELL_SCORES),
        format_partitions_key(key),
        format_snapshot_key(key),
    ]
