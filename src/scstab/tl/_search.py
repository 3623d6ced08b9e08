"""Choose a resolution, or the representation, the PCs, k and the resolution together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any, Literal

import pandas as pd
from anndata import AnnData

from .._core.arguments import (
    Seed,
    validate_choice,
    validate_fraction,
    validate_integer,
    validate_list,
    validate_positive,
    validate_proportion,
    validate_seed,
    validate_string,
)
from .._core.messages import emit_warning, logger, quote_names
from .._core.states import ResultType, Store
from .._core.threads import resolve_thread_count
from .._execute.engines import ENGINE_NAMES
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._io.commit import check_slots_free, check_writable_adata, validate_key
from .._io.entries import find_result_key, read_entry, read_user_params
from .._io.fingerprints import Fingerprints, check_staleness
from .._io.results import resolve_store
from .._io.schema import format_partitions_key
from .._io.slots import read_setting
from .._reference.context import validate_restriction, validate_stated_parameters
from .._results.recovery import MIN_JACCARD, MIN_RECOVERY
from .._runs.runs import check_run_count
from .._runs.subsamples import SUBSAMPLE_FRACTION, SUBSAMPLE_RUN_COUNT
from .._search.execution import Search, SearchOptions, create_search
from .._search.grid import (
    GRID_RUN_COUNT,
    GridArguments,
    read_row_setting,
    recompute_row,
    resolve_grid,
    run_grid_search,
)
from .._search.storage import (
    check_inputs_not_replaced,
    reserve_columns,
    reserve_representation,
    save_search,
)
from .._search.sweep import MIN_SHARE, SweepRule, run_sweep
from ._docs import with_shared_docs
from ._perturb import validate_store
from ._search_input import (
    add_preprocessing,
    resolve_parameters,
    resolve_partitions,
    resolve_resolutions,
    resolve_user_clustering,
)


@accept_accessors
@with_shared_docs
def resolution_sweep(
    adata: AnnData,
    *,
    resolutions: Iterable[float] | None = None,
    partitions: SlotKey | Iterable[SlotKey] | None = None,
    restrict_to: tuple[SlotKey, Sequence[str]] | None = None,
    use_rep: SlotKey | None = None,
    n_pcs: int | None = None,
    n_neighbors: int | None = None,
    metric: str | None = None,
    n_runs: int = SUBSAMPLE_RUN_COUNT,
    fraction: float = SUBSAMPLE_FRACTION,
    null: bool = True,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    min_share: float = MIN_SHARE,
    margin: float | None = None,
    embed: Literal["auto", "standard", "fixed"] = "auto",
    engine: str = "auto",
    key_added: str = "resolution_sweep",
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Cluster with Leiden at each resolution, and score each by subsampling. Needs no reference.

    A resolution *passes* if ``min_share`` of the cells are in reproducible clusters and a density
    minimum separates two of its clusters. Those that pass are candidates: their clusters are
    reproducible, which does not make them cell types.

    Parameters
    ----------
    adata
        The cells.
    resolutions
        By default twelve, from 0.05 to 2, and that of your clustering, whose row scores your
        partition. Every other keeps, of three seeds, the one that the subsamples agree with most.
    partitions
        Your ``.obs`` columns, to score instead. Each is rerun with its recipe.
    restrict_to
        ``(column, categories)``: sweep inside these clusters, as ``sc.tl.leiden`` does.
    use_rep, n_pcs, n_neighbors, metric
        As in ``sc.pp.neighbors``. By default those of the stored graph.
    n_runs, fraction
        How many subsamples, and the share of cells in each.
    null
        Require the density minimum, and score three Gaussian nulls with the data's covariance for
        comparison. Without it, a partition of a single population may pass.
    min_jaccard, min_recovery
        A cluster is reproducible if its Jaccard index reaches ``min_jaccard`` in ``min_recovery``
        of the subsamples, as in :func:`scstab.get.clusters`.
    min_share
        The share of the cells that must be in reproducible clusters.
    margin
        If given, the median ARI must also exceed the null's by this much, or by three quarters of
        the distance to 1 if that is less.
    {search_options}
    key_added
        The key of the result.
    store
        Where the partitions go: ``"obs"``, a column each, or ``"obsm"``, one table. By default
        where this key has kept them so far, or ``"obs"``.
    random_state
        Seeds the clusterer, the subsamples and the Gaussian nulls.
    {progress_options}

    Returns
    -------
    ``None``, or the copy. It writes:

    ``uns["resolution_sweep"]``
        A ``table`` of resolutions, one of ``clusters``, the tree's ``branches``,
        ``finest_passing`` (NaN for none), the ``rule`` in words, and ``params``.
    ``obs["resolution_sweep_0.5"]``, and so on
        The partitions, NaN outside ``restrict_to``. Each can be the ``reference`` of another tool.
        One that you have scored, renamed or edited is kept, and the next sweep takes a free name.
    ``obsm["resolution_sweep_partitions"]``
        The partitions instead, with ``store="obsm"``. With ``partitions``, a copy of the columns.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.resolution_sweep(adata, resolutions=[0.3, 3], progress=False)
    >>> adata.uns["resolution_sweep"]["finest_passing"]
    0.3
    """
    options = _validate_options(locals())
    validate_store(store)
    rule = SweepRule(
        validate_proportion("min_share", min_share),
        None if margin is None else validate_proportion("margin", margin),
        bool(null),
    )
    resolutions = sorted(validate_list("resolutions", resolutions, validate_positive))
    columns = validate_list("partitions", partitions, validate_string)
    check_run_count(max(len(resolutions), len(columns)))
    stated = validate_stated_parameters(
        use_rep=use_rep, n_pcs=n_pcs, n_neighbors=n_neighbors, metric=metric
    )
    restriction = validate_restriction(restrict_to)
    input_columns = [*columns, restriction[0]] if restriction else columns
    check_inputs_not_replaced(adata, key_added, ResultType.SWEEP, input_columns)
    if not columns:
        search, settings = resolve_resolutions(options, resolutions, stated, restriction)
    elif conflicting := ["resolutions", *stated] if resolutions else list(stated):
        raise ValueError(
            f"Each of partitions= is scored under its recipe, so omit {quote_names(conflicting)}. "
            "To state a column's recipe, call scstab.tl.set_reference first."
        )
    else:
        search, settings, restriction = resolve_partitions(options, columns, restriction)

    names = reserve_columns(adata, key_added, (f"{key_added}_{x.resolution:.4g}" for x in settings))
    store = resolve_store(adata, key_added, store)
    if in_obs := store == Store.OBS and not columns:
        check_slots_free(adata, key_added, ResultType.SWEEP, obs=names)
    else:
        check_slots_free(
            adata, key_added, ResultType.SWEEP, obsm=[format_partitions_key(key_added)]
        )
    shared = search.find_shared_parameters(settings)
    logger.info("Sweeping with %s.", ", ".join(f"{name}={shared[name]!r}" for name in shared))
    search = add_preprocessing(search, settings)
    clusterings, entry = run_sweep(search, settings, rule)

    references = {
        name: (bool(columns) and clustering.reference) or search.build_reference(name, clustering)
        for name, clustering in zip(names, clusterings, strict=True)
    }
    row_names = [reference.name for reference in references.values()]
    entry["table"].index = pd.Index(row_names, dtype=object, name="column")
    entry["params"] = params = shared | rule._asdict() | search.list_params()
    params |= {"n_obs": adata.n_obs, "store": store, "user_partitions": bool(columns)}
    params["user_clustering"] = "" if columns else "".join(item.name for item in clusterings)
    if restriction:
        params["restrict_to"], params["restrict_to_categories"] = restriction
    fingerprints = search.fingerprint_inputs(settings, [params.get("restrict_to"), *columns])
    return save_search(options, ResultType.SWEEP, entry, fingerprints, references, in_obs=in_obs)


@accept_accessors
@with_shared_docs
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
    embed: Literal["auto", "standard", "fixed"] = "auto",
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
    partitions are always more stable. Your clustering's values are added to each default list,
    and its row scores your partition.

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
        Any argument that would change the search is an error.
    metric
        As in ``sc.pp.neighbors``. By default that of the stored graph.
    n_runs, fraction
        How many subsamples, and the share of cells in each.
    min_jaccard, min_recovery
        As in :func:`scstab.get.clusters`.
    {search_options}
    key_added
        The key of the result, and the name of its column.
    random_state
        Seeds the clusterer and the subsamples.
    {progress_options}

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
    options = _validate_options(locals())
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
        passed = {name: value or None for name, value in arguments._asdict().items()}
        passed |= {**columns, "metric": metric, **options.to_params(), "engine": engine}
        return _write_row(options, validate_integer("row", row, 0), passed)

    codes = {
        parameter: read_labels(adata, columns[parameter], parameter).codes for parameter in columns
    }
    check_inputs_not_replaced(adata, key_added, ResultType.GRID_SEARCH, columns.values())
    stated = validate_stated_parameters(use_rep=next(iter(arguments.use_rep), None), metric=metric)
    parameters = resolve_parameters(adata, stated)
    users = resolve_user_clustering(options, parameters)
    arguments = arguments._replace(use_rep=arguments.use_rep or [parameters["use_rep"]])
    grid = resolve_grid(adata, arguments, users[0].setting if users else None, fraction)
    del parameters["use_rep"], parameters["n_pcs"]
    parameters["n_neighbors"] = max(graph.n_neighbors for graph in grid.graphs)
    search = add_preprocessing(create_search(options, parameters, users), grid.graphs)
    table = run_grid_search(search, grid, codes)

    params = {"recipe": parameters, "n_clusters": grid.n_clusters, "engine": engine, **columns}
    params |= search.list_params() | {"searched_resolutions": not grid.resolutions}
    params["user_clustering"] = users[0].name if users and grid.resolutions else ""
    # Under "random_state", it would be read as scanpy's record of the column's seed.
    params["seed"] = params.pop("random_state")
    if n_clusters is not None:
        params["row"] = int((table["selected"] & (table["n_clusters"] == n_clusters)).idxmax())
    fingerprints = search.fingerprint_inputs(grid.graphs, columns.values())
    return _save_grid_search(search, table, params, fingerprints)


def _validate_options(arguments: Mapping[str, Any]) -> SearchOptions:
    """Return the shared options among ``arguments``, which are a search's ``locals()``."""
    options = SearchOptions(**{name: arguments[name] for name in SearchOptions._fields})
    check_writable_adata(options.adata, options.copy)
    validate_key("key_added", options.key_added)
    resolve_thread_count(options.n_jobs)
    check_run_count(n_runs := validate_integer("n_runs", options.n_runs))
    validate_choice("engine", options.engine, ENGINE_NAMES)
    validate_choice("embed", options.embed, ("auto", "standard", "fixed"))
    return options._replace(
        n_runs=n_runs,
        fraction=validate_fraction("fraction", options.fraction),
        random_state=validate_seed(options.random_state),
        min_jaccard=float(options.thresholds.min_jaccard),
        min_recovery=float(options.min_recovery),
    )


def _write_row(options: SearchOptions, row: int, passed: Mapping[str, Any]) -> AnnData | None:
    """Write a row of the stored search. ``passed`` has the arguments that define a search."""
    adata, key = options.adata, options.key_added
    entry = read_entry(adata, find_result_key(adata, key, [ResultType.GRID_SEARCH]))
    table, params = entry["table"], read_user_params(entry)
    params["recipe"] = {name: read_setting(params["recipe"], name) for name in params["recipe"]}
    stored = {name: params.get(name) for name in options.to_params()}
    stored |= {"random_state": params["seed"], "engine": params["engine"]}
    defaults = signature(grid_search).parameters
    conflicting = [
        name for name in passed if passed[name] not in (defaults[name].default, stored.get(name))
    ]
    if conflicting:
        raise ValueError(f"row= reads the stored search, so omit {quote_names(conflicting)}.")
    if row >= len(table):
        raise ValueError(f"row must be between 0 and {len(table) - 1}, not {row}.")
    if staleness := check_staleness(adata, fingerprints := entry["params"]["fingerprints"]):
        raise ValueError(staleness.format_warnings(key)[0])
    options = options._replace(engine=params["engine"], fraction=params["fraction"], embed="fixed")
    is_user_row = params.get("user_clustering") and table["present"].iloc[row]
    users = resolve_user_clustering(options, params["recipe"]) if is_user_row else []
    search = create_search(options, params["recipe"], users)
    search = add_preprocessing(search, [read_row_setting(table, row)])
    return _save_grid_search(search, table, params | {"row": row}, fingerprints)


def _save_grid_search(
    search: Search, table: pd.DataFrame, params: dict[str, Any], fingerprints: Fingerprints
) -> AnnData | None:
    """Save the search and, if ``params`` has a ``row``, that row's partition."""
    adata, key, partitions, coordinates = search.options.adata, search.options.key_added, {}, {}
    if "row" in params:
        clustering = recompute_row(search, table, params["row"])
        (column,), use_rep = reserve_columns(adata, key, [key]), clustering.setting.use_rep
        if column != key:
            emit_warning(
                f"obs[{key!r}] was written, edited or scored by you, so it is left as it is. The "
                f"new labels are in obs[{column!r}]."
            )
        if n_top_genes := clustering.setting.n_top_genes:
            computed = search.get_coordinates(clustering.setting)
            use_rep = reserve_representation(adata, f"{use_rep}_{n_top_genes}_genes", computed)
            coordinates[use_rep] = computed
        # The user asked for this clustering, so tools find it without being given its name.
        partitions[column] = replace(
            search.build_reference(column, clustering, use_rep), is_stated=True
        )
        params |= {"column": column, "row_use_rep": use_rep}
    entry, kind = {"table": table, "params": params}, ResultType.GRID_SEARCH
    return save_search(
        search.options, kind, entry, fingerprints, partitions, coordinates=coordinates
    )
