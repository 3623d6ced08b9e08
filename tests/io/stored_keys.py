"""Every key of the stored format. A change here is a change of that format."""

from collections.abc import Mapping

from scstab._core.states import ResultType
from scstab._io.schema import (
    BOUNDARY_COLUMNS,
    BOUNDARY_PARAMS,
    ORIGIN_FIELDS,
    PERTURBATION_FIELDS,
    PREPROCESSING_FIELDS,
    REFERENCE_FIELDS,
    RUN_SET_KEYS,
    STEP_FIELDS,
)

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
