"""Perturb the resolution."""

from collections.abc import Iterable

from anndata import AnnData

from .._core.arguments import Seed, validate_list, validate_positive, validate_seed
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._perturbations.resolution import plan_resolution
from .._runs.runs import check_run_count
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool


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
    random_state = validate_seed(random_state)
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    values = validate_list("resolutions", resolutions, validate_positive)
    check_run_count(len(values))
    return run_tool(
        adata, reference, lambda resolved: [plan_resolution(resolved.recipe, values)], options
    )
