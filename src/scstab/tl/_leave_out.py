"""Omit one group of cells at a time."""

from anndata import AnnData

from .._core.arguments import Seed, validate_seed
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._io.slots import check_anndata
from .._perturbations.leave_out import plan_leave_out
from .._runs.reference import Reference
from .._runs.runs import Plan, check_run_count
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool
from ._pipeline import Embed, resolve_embedding, validate_embed


@accept_accessors
@with_shared_docs
def leave_out(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    groupby: SlotKey,
    embed: Embed = "auto",
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Cluster without each sample, donor or batch in turn, to see what depends on one group.

    The perturbation is named ``leave_out_{groupby}``. :func:`scstab.get.clusters` names the group
    without which a cluster is absent. By default each run repeats the preprocessing on its cells.

    Parameters
    ----------
    {reference}
    groupby
        An ``.obs`` column. There is one run per group. Cells with no group are in every run.
    {embed}
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.leave_out(adata, groupby="donor", progress=False)
    >>> list(scstab.get.runs(adata).index[:3])
    ['leave_out_donor_A', 'leave_out_donor_B', 'leave_out_donor_C']
    """
    random_state = validate_seed(random_state)
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    check_anndata(adata)
    validate_embed(embed)
    groups = read_labels(adata, groupby, "groupby")
    check_run_count(len(groups.names), f"{groupby!r} should name samples or donors, not cells")

    def create_plans(resolved: Reference) -> list[Plan]:
        recipe, scored_mask = resolved.get_rebuildable_recipe(), resolved.labels.codes >= 0
        embedding = resolve_embedding(adata, embed, resolved, options)
        return [plan_leave_out(recipe, groupby, groups, scored_mask, embedding, random_state)]

    return run_tool(adata, reference, create_plans, options)
