"""The names under which scstab stores its results. A change here is a change of the stored format.

A ``*_FIELDS`` table maps each stored key to the attribute that holds it in memory, so attributes
can be renamed. ``tests/io/stored_keys.py`` lists all keys, and is compared with what tools write.
"""

from collections.abc import Mapping
from typing import Any

from .._core.states import CELL_SCORES, ResultType

REFERENCE_FIELDS = {
    "reproduced": "reproduced",
    "ari": "ari",
    "fixed_graph": "fixed_graph_reason",
    "induced_subgraph": "is_induced_subgraph",
    "labelled_only": "labelled_only",
    "explicit": "is_stated",
    "replay_tried": "replay_tried",
}
PREPROCESSING_FIELDS = {
    "fixed_preprocessing": "fixed_reason",
    "preprocessing_fingerprint": "fingerprint",
    "stated_preprocessing": "is_stated",
    "preprocessing_failure": "failure",
}
ORIGIN_FIELDS = {
    "clustering": "clustering",
    "alternatives": "alternatives",
    "n_edited": "edited_cell_count",
    "edited_labels": "edited_labels",
}
STEP_FIELDS = {
    "n_cells": "cell_count",
    "n_clusters": "cluster_count",
    "fingerprint": "fingerprint",
    "separate": "is_separate",
}
PERTURBATION_FIELDS = {
    "kind": "kind",
    "changed": "changed",
    "held_fixed": "held_fixed",
    "coordinates": "coordinates",
    "columns": "columns",
    "representations": "representations",
    "reproduced": "reproduced",
}
RUN_SET_KEYS = ("runs", "perturbation", "perturbations", "controls")

FORMAT_VERSION = 4
REFERENCES_KEY = "scstab_references"
SLOTS = ("obs", "obsm", "uns")
REFERENCE_PARTITION = "reference"
"""The scored labels' column in the table of partitions, with ``store="obsm"``."""
ASSIGNMENT_COLUMNS = ("confidence", "alternative")
RESOLUTION_SUFFIX = r"_\d[\d.e+_-]*"
"""What follows a sweep's key in the name of a partition."""
SNAPSHOT_PREFIX, PARTITIONS_SUFFIX = "scstab_", "_partitions"
USER_OWNED_SUFFIX = " (yours)"
"""Marks a column of a snapshot table as user-owned."""
BOOKKEEPING_PARAMS = ("slots", "versions", "digests", "fingerprint", "fingerprints")
ANALYSIS_KEYS = {"partition", "params", "fingerprints", "runs"}
"""The keys of every analysis in a stability result."""
BOUNDARY_COLUMNS = (
    *("first", "second", "connectivity", "n_between", "n_side", "replication", "p"),
    *("p_unadjusted", "p_halves", "explained_by", "genes", "other_genes"),
)
BOUNDARY_PARAMS = ("sample", "qc", "layer", "gene_symbols", "random_state", "covariates")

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


def encode_fields(value: object, fields: Mapping[str, str]) -> dict[str, Any]:
    """Return the attributes of ``value`` under their stored keys."""
    return {key: getattr(value, attribute) for key, attribute in fields.items()}


def decode_fields(record: Mapping[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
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
    return key + PARTITIONS_SUFFIX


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
