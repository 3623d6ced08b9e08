"""Choose the representation, the PCs, k and the resolution together."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from anndata import AnnData

from .._analysis.outcomes import MIN_JACCARD
from .._analysis.recovery import MIN_RECOVERY, RecoveryThresholds
from .._analysis.sweep.grid import GRID_RUN_COUNT, GridData
from .._analysis.sweep.grid_search import GridSearch
from .._analysis.sweep.scoring import Sampling
from .._analysis.sweep.subject import add_leiden_parameters
from .._core.arguments import (
    Seed,
    validate_choice,
    validate_fraction,
    validate_integer,
    validate_list,
    validate_positive,
    validate_seed,
    validate_string,
)
from .._core.messages import quote_names
from .._core.recipe import Recipe
from .._core.states import ResultType
from .._core.threads import resolve_thread_count
from .._execute.engines import ENGINE_NAMES
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._input.dataset import make_dataset
from .._input.grid import GridArguments, find_current_setting, infer_gene_pipelines, resolve_grid
from .._io.commit import check_writable_adata, validate_key
from .._io.entries import find_result_key, read_entry, read_user_params
from .._io.fingerprints import check_staleness
from .._io.grid_searches import save_grid_search
from .._io.slots import read_setting
from .._io.sweeps import check_inputs_not_replaced
from .._perturbations.subsample import SUBSAMPLE_FRACTION
from .._reference.context import validate_stated_parameters
from .._runs.runs import check_run_count
from ._recipe import resolve_knn_parameters


@accept_accessors
def grid_search(
    adata: AnnData,
    *,
    use_rep: SlotKey | Iterable[SlotKey] | None = None,
    n_pcs: int | Iterable[int] | None = None,
    n_neighbors: int | Iterable[int] | None = None,
    resolutions: float | Iterable[float] | None = None,
    n_top_genes: int | Iterable[int] | None = None,
    n_clusters: int | None = None,
    batch: SlotKey | None = None,
    annotation: SlotKey | None = None,
    row: int | None = None,
    metric: str | None = None,
    n_runs: int = GRID_RUN_COUNT,
    fraction: float = SUBSAMPLE_FRACTION,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    engine: str = "auto",
    key_added: str = "grid_search",
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Cluster under every combination of settings, and score each by subsampling.

    It needs no earlier clustering. For each number of clusters, it selects the setting that agrees
    most with its subsamples and with the other settings. It does not choose that number: coarse
    partitions are always more stable. Your clustering's values are added to each default list.

    Parameters
    ----------
    adata
        The cells.
    use_rep
        Entries of ``.obsm``. By default that of the stored graph, or the only one.
    n_pcs
        By default up to four values, such as 10, 20, 30 and 50, or all columns of a representation
        whose columns have no order.
    n_neighbors
        By default 10, 15 and 30.
    resolutions
        By default ten, from 0.1 to 2. With ``n_clusters``, each graph is instead searched for up
        to three that give that number.
    n_top_genes
        Select this many genes and rerun PCA, and Harmony if ``use_rep`` came from it. By default
        the stored coordinates are used.
    n_clusters
        Write the selected partition with exactly this many clusters to ``.obs``.
    batch
        An ``.obs`` column of unwanted structure. Each partition's AMI with it is reported, and
        counts against it in the selection.
    annotation
        An ``.obs`` column of labels. Each partition's AMI with it is only reported.
    row
        Search nothing, and write this row of the search stored under ``key_added`` to ``.obs``.
    metric
        As in ``sc.pp.neighbors``. By default that of the stored graph.
    n_runs, fraction
        How many subsamples, and the share of cells in each.
    min_jaccard, min_recovery
        As in :func:`scstab.get.clusters`.
    engine
        ``"scanpy"`` clusters with scanpy, and the others with scstab's kernels.
    key_added
        The key of the result, and the name of its column.
    random_state
        Seeds the clusterer and the subsamples.
    n_jobs
        By default every usable core. Results do not depend on it.
    progress
        Show a progress bar.
    copy
        Return a copy, and leave ``adata`` as it is.

    Returns
    -------
    ``None``, or the copy. It writes:

    ``uns["grid_search"]``
        The ``table`` of :func:`scstab.get.grid_search`, and ``params``.
    ``obs["grid_search"]``
        With ``n_clusters`` or ``row``, the partition, with a recipe that the other tools accept. If
        you made, edited or scored a column of that name, it warns and takes ``grid_search_2``.
    ``obsm["X_pca_1000_genes"]``, for example
        With ``n_top_genes``, the coordinates of that partition.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.grid_search(adata, n_pcs=[5, 10], n_clusters=4, progress=False)
    >>> adata.obs["grid_search"].nunique()
    4
    """
    check_writable_adata(adata, copy)
    validate_key("key_added", key_added)
    resolve_thread_count(n_jobs)
    validate_size = partial(validate_integer, lowest=2)
    arguments = GridArguments(
        validate_list("use_rep", use_rep, validate_string),
        validate_list("n_pcs", n_pcs, validate_integer),
        validate_list("n_neighbors", n_neighbors, validate_size),
        validate_list("resolutions", resolutions, validate_positive),
        validate_list("n_top_genes", n_top_genes, validate_size),
        None if n_clusters is None else validate_size("n_clusters", n_clusters),
    )
    optional_columns = {"batch": batch, "annotation": annotation}
    columns = {parameter: name for parameter, name in optional_columns.items() if name is not None}
    if row is not None:
        passed = arguments._asdict() | columns | {"metric": metric}
        if conflicting := [name for name, value in passed.items() if value]:
            raise ValueError(f"row= reads the stored search, so omit {quote_names(conflicting)}.")
        return _write_row(adata, key_added, validate_integer("row", row, 0), n_jobs, copy)

    validate_choice("engine", engine, ENGINE_NAMES)
    thresholds = RecoveryThresholds(min_jaccard, min_recovery)
    sampling = Sampling(
        validate_integer("n_runs", n_runs),
        validate_fraction("fraction", fraction),
        validate_seed(random_state),
    )
    check_run_count(n_runs)
    label_codes = {
        parameter: read_labels(adata, name, parameter).codes for parameter, name in columns.items()
    }
    check_inputs_not_replaced(adata, key_added, ResultType.GRID_SEARCH, columns.values())
    stated = validate_stated_parameters(use_rep=next(iter(arguments.use_rep), None), metric=metric)
    parameters = add_leiden_parameters(resolve_knn_parameters(adata, stated), {})
    recipe = {name: parameter.value for name, parameter in parameters.items()}
    current = find_current_setting(adata, recipe["metric"])
    grid = resolve_grid(adata, arguments, recipe.pop("use_rep"), current, fraction)
    del recipe["n_pcs"]
    params = {
        "recipe": recipe | {"n_neighbors": max(grid.n_neighbors)},
        "n_clusters": grid.n_clusters,
        "searched_resolutions": not grid.resolutions,
        "engine": engine,
        "min_jaccard": min_jaccard,
        "min_recovery": min_recovery,
        **columns,
        "n_runs": sampling.n_runs,
        "fraction": sampling.fraction,
        # Under "random_state", it would be read as scanpy's record of the column's seed.
        "seed": sampling.random_state,
    }

    search = _create_search(adata, params, grid.n_pcs, grid.n_top_genes, n_jobs)
    table = search.score_grid(grid, thresholds, label_codes, progress)
    table["present"] = grid.match_setting(table, current)
    partition = None
    if n_clusters is not None:
        is_requested = table["selected"] & (table["n_clusters"] == n_clusters)
        partition = search.recompute_row(table, int(is_requested.idxmax()))
    return save_grid_search(adata, key_added, table, params, partition, copy=copy)


def _create_search(
    adata: AnnData,
    params: Mapping[str, Any],
    representations: Iterable[str],
    n_top_genes: list[int],
    n_jobs: int | None,
) -> GridSearch:
    dataset = make_dataset(adata, Recipe(**params["recipe"]), np.ones(adata.n_obs, bool), n_jobs)
    pipelines = infer_gene_pipelines(adata, representations, n_top_genes, n_jobs)
    sampling = Sampling(params["n_runs"], params["fraction"], params["seed"])
    return GridSearch(GridData(dataset, pipelines), params["engine"], sampling)


def _write_row(
    adata: AnnData, key: str, row: int, n_jobs: int | None, copy: bool
) -> AnnData | None:
    entry = read_entry(adata, find_result_key(adata, key, [ResultType.GRID_SEARCH]))
    table, params = entry["table"], read_user_params(entry)
    if row >= len(table):
        raise ValueError(f"row must be between 0 and {len(table) - 1}, not {row}.")
    staleness = check_staleness(adata, entry["params"]["fingerprints"])
    params["recipe"] = {name: read_setting(params["recipe"], name) for name in params["recipe"]}
    if staleness:
        raise ValueError(staleness.format_warnings(key)[0])
    values = table.iloc[row]
    n_top_genes = [int(values["n_top_genes"])] if "n_top_genes" in values else []
    search = _create_search(adata, params, [values["use_rep"]], n_top_genes, n_jobs)
    return save_grid_search(adata, key, table, params, search.recompute_row(table, row), copy=copy)
