"""Perturb the resolution, the number of neighbours or a seed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from anndata import AnnData

from .._core.arguments import Seed, validate_integer, validate_list, validate_positive
from .._core.errors import UnsupportedError
from .._core.states import PerturbationKind
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._runs.runs import Plan, Run, check_run_count
from ..stages import Harmony, Input
from ..stages._pipeline import Pipeline
from ._docs import with_shared_docs
from ._perturb import PlanningContext, run_tool, validate_options
from ._vary import describe_change, vary_parameter

SEED_RUN_COUNT = 5
_RESOLUTION_FACTORS = (0.8, 0.9, 1.1, 1.2)
_INTEGRATION_SEED_OFFSET = 100_000
"""Harmony's own seed is not recorded. The offset avoids the small seeds that users choose."""


@accept_accessors
@with_shared_docs
def resolution(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    resolutions: float | Iterable[float] | None = None,
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Cluster the same graph at other resolutions, and score each against the reference.

    Parameters
    ----------
    {reference}
    resolutions
        One run each. By default 0.8, 0.9, 1.1 and 1.2 times the reference's.
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.resolution(adata, resolutions=[0.4, 0.6], progress=False)
    >>> list(scstab.get.partitions(adata))
    ['resolution_0.4', 'resolution_0.6']
    """
    options = validate_options(locals())
    values = validate_list("resolutions", resolutions, validate_positive)
    check_run_count(len(values))
    return run_tool(options, lambda context: [plan_resolution(context, values)])


def plan_resolution(context: PlanningContext, resolutions: Sequence[float] = ()) -> Plan:
    pipeline = context.get_stored_pipeline(rebuild=False)
    own = pipeline.recipe.resolution
    # Rounded, so that the run named 0.88 is the one that a user gets by typing 0.88.
    defaults = [float(f"{factor * own:.12g}") for factor in _RESOLUTION_FACTORS]
    runs = [
        vary_parameter(pipeline, "cluster", "resolution", value)
        for value in resolutions or defaults
    ]
    changed = describe_change("the resolution", own, runs)
    held_fixed = "the cells, the graph and the seed"
    return Plan(PerturbationKind.RESOLUTION, "resolution", changed, held_fixed, runs, pipeline)


@accept_accessors
@with_shared_docs
def n_neighbors(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    n_neighbors: int | Iterable[int] | None = None,
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Rebuild the graph with other numbers of neighbours, and score each clustering.

    Parameters
    ----------
    {reference}
    n_neighbors
        One run each, counting the cell itself. By default two thirds and twice the reference's.
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.n_neighbors(adata, progress=False)
    >>> scstab.get.summary(adata).loc["n_neighbors", "changed"]
    'the number of neighbours, from 15 to 10 and 30'
    """
    options = validate_options(locals())
    values = validate_list("n_neighbors", n_neighbors, partial(validate_integer, lowest=2))
    if values and max(values) >= adata.n_obs:
        raise ValueError(f"{_describe_valid_range(adata.n_obs)}, not {max(values)}.")
    check_run_count(len(values))
    return run_tool(options, lambda context: [plan_n_neighbors(context, values)])


def _describe_valid_range(n_cells: int) -> str:
    return f"n_neighbors must be between 2 and {n_cells - 1}, as there are {n_cells} cells"


def plan_n_neighbors(context: PlanningContext, values: Sequence[int] = ()) -> Plan:
    pipeline = context.get_stored_pipeline(rebuild=True)
    recipe, valid_range = pipeline.recipe, _describe_valid_range(context.adata.n_obs)
    n_batches = recipe.n_batches or 1
    if uneven := [k for k in values if k % n_batches]:
        raise ValueError(
            f"This bbknn graph divides its {recipe.n_neighbors} neighbours equally among the "
            f"{n_batches} batches of {recipe.graph_batch!r}. Pass multiples of {n_batches} as "
            f"n_neighbors, not {uneven[0]}."
        )
    per_batch = recipe.neighbors_within_batch
    defaults = [n_batches * round(2 * per_batch / 3), n_batches * 2 * per_batch]
    requested = values or [k for k in defaults if k != recipe.n_neighbors]
    if not (valid := [k for k in requested if 2 <= k < context.adata.n_obs]):
        raise UnsupportedError(f"{valid_range}, and no default is. Pass n_neighbors=.")
    runs = [vary_parameter(pipeline, "neighbors", "n_neighbors", k) for k in valid]
    changed = describe_change("the number of neighbours", recipe.n_neighbors, runs)
    held_fixed = "the cells, their coordinates, the resolution and the seed"
    skipped = f"One default run, because {valid_range}." if len(runs) < len(requested) else ""
    kind = PerturbationKind.N_NEIGHBORS
    return Plan(kind, "n_neighbors", changed, held_fixed, runs, pipeline, skipped)


@accept_accessors
@with_shared_docs
def seed(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    n_runs: int = SEED_RUN_COUNT,
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Cluster the same graph under other seeds, to measure how far the clusterer alone varies.

    The seeds count up from ``random_state + 1``, and skip the reference's own.

    Parameters
    ----------
    {reference}
    n_runs
        The number of seeds.
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.seed(adata, n_runs=3, progress=False)
    >>> list(scstab.get.partitions(adata))
    ['seed_1', 'seed_2', 'seed_3']
    """
    options = validate_options(locals())
    check_run_count(validate_integer("n_runs", n_runs))
    return run_tool(options, lambda context: [plan_seed(context, n_runs)])


def plan_seed(context: PlanningContext, n_runs: int = SEED_RUN_COUNT) -> Plan:
    pipeline = context.get_stored_pipeline(rebuild=False)
    seeds = [(context.random_state + step) % 2**31 for step in range(1, n_runs + 2)]
    runs = [
        replace(vary_parameter(pipeline, "cluster", "random_state", value), name=f"seed_{value}")
        for value in seeds
        if value != pipeline.recipe.random_state
    ]
    changed, held_fixed = "the clusterer's seed", "the cells, the graph and the resolution"
    return Plan(PerturbationKind.SEED, "seed", changed, held_fixed, runs[:n_runs], pipeline)


@accept_accessors
@with_shared_docs
def integration_seed(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    n_runs: int = SEED_RUN_COUNT,
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Rerun Harmony on the stored PCs under other seeds, and score each clustering.

    Each run applies the :class:`~scstab.stages.Harmony` stage with its ``value`` as the seed, and
    keeps the clusterer's seed. The stage is inferred, unless :func:`set_reference` stated it.

    Parameters
    ----------
    {reference}
    n_runs
        The number of seeds.
    {options}

    {returns}

    Examples
    --------
    >>> import scanpy as sc
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> adata.obsm["X_pca"][adata.obs["donor"] == "A"] += 2
    >>> sc.pp.harmony_integrate(adata, "obs.donor", rng=0)
    >>> sc.pp.neighbors(adata, use="obsm.pca_harmony")
    >>> sc.tl.leiden(adata, resolution=0.5, flavor="igraph", n_iterations=2)
    >>> scstab.tl.integration_seed(adata, n_runs=2, progress=False)
    >>> scstab.get.recipe(adata).loc["batch", "value"]
    'donor'
    """
    options = validate_options(locals())
    check_run_count(validate_integer("n_runs", n_runs))
    return run_tool(options, lambda context: [plan_integration_seed(context, n_runs)])


def plan_integration_seed(context: PlanningContext, n_runs: int = SEED_RUN_COUNT) -> Plan:
    """Return runs whose control keeps the stored coordinates, so that only Harmony differs."""
    pipeline = context.get_pipeline()
    if not isinstance(harmony := pipeline.get("harmony"), Harmony):
        raise UnsupportedError(
            f"integration_seed reruns Harmony, but {pipeline.recipe.use_rep!r} is not a Harmony "
            "correction that scstab can reproduce. If it is one, state its batch column with "
            "scstab.tl.set_reference(adata, reference, batch=...)."
        )
    if harmony.uncorrected is not None:
        stored_input = Input(f"obsm.{harmony.uncorrected}")
        pipeline = Pipeline(input=stored_input, harmony=harmony) | pipeline.clustering
    name, first_seed = "integration_seed", _INTEGRATION_SEED_OFFSET + context.random_state + 1
    runs = [
        Run(f"{name}_{value}", name, str(value), pipeline, rebuild=True).reseed(value)
        for value in range(first_seed, first_seed + n_runs)
    ]
    held_fixed = "the cells, the uncorrected coordinates and the clustering settings"
    kind = PerturbationKind.INTEGRATION_SEED
    return Plan(kind, name, "Harmony's seed", held_fixed, runs, pipeline.clustering)
