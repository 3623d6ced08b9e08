"""Perturb the number of neighbours."""

from collections.abc import Iterable
from functools import partial

from anndata import AnnData

from .._core.arguments import Seed, validate_integer, validate_list, validate_seed
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._io.slots import check_anndata
from .._perturbations.n_neighbors import check_neighbor_counts, plan_n_neighbors
from .._runs.runs import check_run_count
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool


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
    random_state = validate_seed(random_state)
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    values = validate_list("n_neighbors", n_neighbors, partial(validate_integer, lowest=2))
    check_anndata(adata)
    check_neighbor_counts(adata.n_obs, values)
    check_run_count(len(values))
    return run_tool(
        adata,
        reference,
        lambda resolved: [plan_n_neighbors(resolved.get_rebuildable_recipe(), adata.n_obs, values)],
        options,
    )
