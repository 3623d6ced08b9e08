"""Perturb the clusterer's seed."""

from anndata import AnnData

from .._core.arguments import Seed, validate_integer, validate_seed
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._perturbations.seed import SEED_RUN_COUNT, plan_seed
from .._runs.runs import check_run_count
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool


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
    random_state = validate_seed(random_state)
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    check_run_count(validate_integer("n_runs", n_runs))
    return run_tool(
        adata,
        reference,
        lambda resolved: [plan_seed(resolved.recipe, n_runs, random_state)],
        options,
    )
