"""Perturb Harmony's seed."""

from anndata import AnnData

from .._core.arguments import Seed, validate_integer, validate_seed
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._perturbations.seed import SEED_RUN_COUNT, plan_integration_seed
from .._runs.reference import Reference
from .._runs.runs import Plan, check_run_count
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool
from ._pipeline import resolve_harmony_embedding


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

    Each run calls ``sc.pp.harmony_integrate`` with its ``value`` as ``rng``, and keeps the
    clusterer's seed. The batch column is found by trial, unless :func:`set_reference` stated it.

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
    random_state = validate_seed(random_state)
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    check_run_count(validate_integer("n_runs", n_runs))

    def create_plans(resolved: Reference) -> list[Plan]:
        recipe = resolved.get_rebuildable_recipe()
        embedding = resolve_harmony_embedding(adata, resolved, options)
        return [plan_integration_seed(recipe, embedding, n_runs, random_state)]

    return run_tool(adata, reference, create_plans, options)
