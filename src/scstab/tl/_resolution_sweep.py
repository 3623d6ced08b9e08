"""Choose a resolution."""

from collections.abc import Iterable, Sequence

import numpy as np
from anndata import AnnData

from .._analysis.outcomes import MIN_JACCARD
from .._analysis.recovery import MIN_RECOVERY
from .._analysis.sweep.resolutions import run_sweep
from .._analysis.sweep.rule import MIN_SHARE, SweepRule
from .._analysis.sweep.scoring import Sampling, SubsampleScorer
from .._analysis.sweep.subject import (
    DEFAULT_RESOLUTIONS,
    SweepSubject,
    add_leiden_parameters,
    build_user_subject,
)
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
from .._core.labels import Labels
from .._core.messages import logger, quote_names
from .._core.recipe import Parameters, Restriction, build_recipe
from .._core.states import ResultType
from .._core.threads import resolve_thread_count
from .._execute.engines import ENGINE_NAMES
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import restrict_labels
from .._input.dataset import make_dataset
from .._io.commit import check_writable_adata, validate_key
from .._io.sweeps import (
    check_inputs_not_replaced,
    find_current_resolution,
    reserve_sweep_slots,
    save_sweep,
)
from .._perturbations.subsample import SUBSAMPLE_FRACTION, SUBSAMPLE_RUN_COUNT, check_cell_count
from .._reference.context import validate_restriction, validate_stated_parameters
from .._runs.runs import check_run_count
from ._options import validate_store
from ._recipe import resolve_knn_parameters, resolve_reference


@accept_accessors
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
        By default twelve, from 0.05 to 2, and that of your clustering. Of three seeds, each
        keeps the partition that the subsamples agree with most.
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
    engine
        ``"scanpy"`` clusters with scanpy, and the others with scstab's kernels.
    key_added
        The key of the result.
    store
        Where the partitions go: ``"obs"``, a column each, or ``"obsm"``, one table. By default
        where this key has kept them so far, or ``"obs"``.
    random_state
        Seeds the clusterer, the subsamples and the Gaussian nulls.
    n_jobs
        By default every usable core. Results do not depend on it.
    progress
        Show a progress bar.
    copy
        Return a copy, and leave ``adata`` as it is.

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
    check_writable_adata(adata, copy)
    validate_key("key_added", key_added)
    validate_choice("engine", engine, ENGINE_NAMES)
    validate_store(store)
    resolve_thread_count(n_jobs)
    rule = SweepRule(
        validate_proportion("min_jaccard", min_jaccard),
        validate_proportion("min_recovery", min_recovery),
        validate_proportion("min_share", min_share),
        None if margin is None else validate_proportion("margin", margin),
        bool(null),
    )
    sampling = Sampling(
        validate_integer("n_runs", n_runs),
        validate_fraction("fraction", fraction),
        validate_seed(random_state),
    )
    resolutions = validate_list("resolutions", resolutions, validate_positive)
    columns = validate_list("partitions", partitions, validate_string)
    check_run_count(max(len(resolutions), len(columns), n_runs))
    stated = validate_stated_parameters(
        use_rep=use_rep, n_pcs=n_pcs, n_neighbors=n_neighbors, metric=metric
    )
    restriction = validate_restriction(restrict_to)
    input_columns = [*columns, restriction[0]] if restriction else columns
    check_inputs_not_replaced(adata, key_added, ResultType.SWEEP, input_columns)
    if not columns:
        subject = _resolve_subject(adata, resolutions, stated, restriction, n_jobs)
    elif conflicting := ["resolutions", *stated] if resolutions else list(stated):
        raise ValueError(
            f"Each of partitions= is scored under its recipe, so omit {quote_names(conflicting)}. "
            "To state a column's recipe, call scstab.tl.set_reference first."
        )
    else:
        resolved = [
            resolve_reference(adata, name, engine, n_jobs, restrict_to=restriction)
            for name in columns
        ]
        subject = build_user_subject(
            resolved[-1].dataset, [recipe.reference for recipe in resolved]
        )

    slots, dataset = reserve_sweep_slots(adata, key_added, subject, store), subject.dataset
    check_cell_count(dataset.recipe, round(fraction * dataset.clustered_mask.sum()), rebuild=True)
    shared = subject.find_shared_parameters()
    logger.info("Sweeping with %s.", ", ".join(f"{name}={shared[name]!r}" for name in shared))
    scorer = SubsampleScorer(dataset, engine, sampling)
    result = run_sweep(scorer, subject.resolutions, subject.list_user_clusterings(), rule, progress)
    return save_sweep(adata, slots, subject, result, scorer, restriction, copy=copy)


def _resolve_subject(
    adata: AnnData,
    resolutions: list[float],
    stated: Parameters,
    restriction: Restriction | None,
    n_jobs: int | None,
) -> SweepSubject:
    if not resolutions:
        resolutions = list(DEFAULT_RESOLUTIONS)
        current = None if restriction else find_current_resolution(adata)
        if current and current.resolution > 0:
            resolutions = list({*resolutions, float(f"{current.resolution:.4g}")})
    if len({f"{resolution:.4g}" for resolution in resolutions}) < len(resolutions):
        raise ValueError("resolutions must differ within four significant digits, which name them.")
    parameters = add_leiden_parameters(resolve_knn_parameters(adata, stated), stated)
    all_cells = Labels(np.zeros(adata.n_obs, np.int32), ["all"], ["all"])
    clustered_mask = restrict_labels(adata, all_cells, restriction).codes >= 0
    dataset = make_dataset(adata, build_recipe(parameters), clustered_mask, n_jobs)
    return SweepSubject(dataset, sorted(resolutions), parameters, [])
