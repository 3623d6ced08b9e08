"""Perturb the set of cells at random."""

from collections.abc import Iterable

import numpy as np
from anndata import AnnData

from .._core.arguments import Seed, validate_fractions, validate_integer, validate_seed
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._io.slots import check_anndata
from .._perturbations.subsample import SUBSAMPLE_FRACTION, SUBSAMPLE_RUN_COUNT, plan_subsample
from .._runs.reference import Reference
from .._runs.runs import Plan, check_run_count
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool
from ._pipeline import Embed, resolve_embedding, validate_embed


@accept_accessors
@with_shared_docs
def subsample(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    fraction: float | Iterable[float] = SUBSAMPLE_FRACTION,
    n_runs: int = SUBSAMPLE_RUN_COUNT,
    stratify: SlotKey | None = None,
    embed: Embed = "auto",
    rebuild_graph: bool = True,
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Cluster random subsets of the cells, and score each run on its own cells.

    All cells of a stratum are drawn equally often, to within one run. By default each run repeats
    the preprocessing on its cells, as far as the object lets scstab reproduce it.

    Parameters
    ----------
    {reference}
    fraction
        The share of cells in each run, or several.
    n_runs
        Runs per fraction.
    stratify
        An ``.obs`` column, within each group of which the fraction is drawn.
    {embed}
    rebuild_graph
        ``False`` takes the induced subgraph of the stored graph, and reruns no earlier step. That
        works on any graph, and is named ``subsample_graph``.
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.subsample(adata, fraction=[0.5, 0.9], n_runs=4, progress=False)
    >>> scstab.get.summary(adata, by="value")["n_cells_min"].tolist()
    [300, 540]
    """
    random_state = validate_seed(random_state)
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    check_anndata(adata)
    fractions = validate_fractions(fraction)
    check_run_count(len(fractions) * validate_integer("n_runs", n_runs))
    validate_embed(embed)
    if (callable(embed) or embed == "standard") and not rebuild_graph:
        raise ValueError(
            "embed computes new coordinates, which need a new graph: drop rebuild_graph=False."
        )
    strata = np.zeros(adata.n_obs, np.int8)
    if stratify is not None:
        strata = read_labels(adata, stratify, "stratify").codes

    def create_plans(resolved: Reference) -> list[Plan]:
        recipe = resolved.get_rebuildable_recipe() if rebuild_graph else resolved.recipe
        embedding = resolve_embedding(adata, embed if rebuild_graph else "fixed", resolved, options)
        plan = plan_subsample(
            recipe,
            strata,
            fractions,
            n_runs,
            random_state,
            stratified_by=stratify,
            rebuild=rebuild_graph,
            embedding=embedding,
        )
        return [plan]

    return run_tool(adata, reference, create_plans, options)
