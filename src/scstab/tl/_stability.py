"""Run every default perturbation."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
from anndata import AnnData

from .._core.arguments import Seed, validate_choice, validate_list, validate_seed
from .._core.errors import UnsupportedError
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._perturbations.embedding import Embedding
from .._perturbations.n_neighbors import plan_n_neighbors
from .._perturbations.representation import RepresentationValues, plan_representation
from .._perturbations.resolution import plan_resolution
from .._perturbations.seed import SEED_RUN_COUNT, plan_integration_seed, plan_seed
from .._perturbations.subsample import SUBSAMPLE_FRACTION, SUBSAMPLE_RUN_COUNT, plan_subsample
from .._runs.reference import PreprocessingRecord, Reference
from .._runs.runs import Plan
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool
from ._pipeline import (
    Embed,
    resolve_embedding,
    resolve_harmony_embedding,
    select_harmony_step,
    validate_embed,
)
from ._representation import read_representation_shape

PERTURBATIONS = (
    "resolution",
    "representation",
    "subsample",
    "n_neighbors",
    "seed",
    "integration_seed",
)


@accept_accessors
@with_shared_docs
def stability(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    perturbations: str | Iterable[str] | None = None,
    embed: Embed = "auto",
    snc: bool = True,
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Rerun the reference's recipe with one thing changed at a time, and score every run.

    This makes the default runs of :func:`resolution`, :func:`representation`, :func:`subsample`
    and :func:`n_neighbors`. Their controls change only the seeds, Harmony's too where it is rerun.
    Runs that the data cannot support are skipped with a warning, and recorded. On a graph that
    cannot be rebuilt, such as a WNN graph, ``subsample_graph`` replaces ``subsample``. Here
    ``name`` is a prefix of each perturbation's name. Where there is expression, it also stores the
    tests of :func:`boundaries`.

    Parameters
    ----------
    {reference}
    perturbations
        The names of some of those tools, or ``"seed"`` or ``"integration_seed"``. Required with an
        ``engine`` function.
    {embed}
    snc
        Also measure Steadiness and Cohesiveness for the representation runs.
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.stability(adata, progress=False)
    >>> list(scstab.get.summary(adata).index)
    ['resolution', 'representation', 'subsample', 'n_neighbors']
    """
    random_state = validate_seed(random_state)
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    validate_embed(embed)
    if perturbations is None and callable(engine):
        raise ValueError(
            "With an engine function, pass perturbations=: only you know which parts of the recipe "
            "it uses. For most, that is perturbations=['subsample', 'seed']."
        )
    names = validate_list(
        "perturbations", perturbations, partial(validate_choice, choices=PERTURBATIONS)
    )
    create_plans = partial(_create_plans, adata, names, embed, options)
    return run_tool(
        adata, reference, create_plans, options, snc=snc, prefix=True, test_boundaries=True
    )


def _create_plans(
    adata: AnnData, names: list[str], embed: Embed, options: Options, reference: Reference
) -> list[Plan]:
    """Return a plan for each of ``names``, or for each default perturbation if it is empty."""
    random_state, get_rebuildable_recipe = options.random_state, reference.get_rebuildable_recipe
    get_embedding = cache(partial(resolve_embedding, adata, embed, reference, options))
    plan_default_subsample = partial(
        plan_subsample,
        strata=np.zeros(adata.n_obs, np.int8),
        fractions=[SUBSAMPLE_FRACTION],
        n_runs=SUBSAMPLE_RUN_COUNT,
        random_state=random_state,
    )

    def plan_harmony_seeds() -> Plan:
        recipe = get_rebuildable_recipe()
        embedding = select_harmony_step(adata, get_embedding())
        embedding = embedding or resolve_harmony_embedding(adata, reference, options)
        return plan_integration_seed(recipe, embedding, SEED_RUN_COUNT, random_state)

    planners: dict[str, Callable[[], Plan]] = {
        "resolution": lambda: plan_resolution(reference.recipe, []),
        "representation": lambda: plan_representation(
            get_rebuildable_recipe(),
            partial(read_representation_shape, adata),
            RepresentationValues(),
        ),
        "subsample": lambda: plan_default_subsample(
            get_rebuildable_recipe(), embedding=get_embedding()
        ),
        "n_neighbors": lambda: plan_n_neighbors(get_rebuildable_recipe(), adata.n_obs, []),
        "seed": lambda: plan_seed(reference.recipe, SEED_RUN_COUNT, random_state),
        "integration_seed": plan_harmony_seeds,
    }
    if not names:
        names = [name for name in PERTURBATIONS if not name.endswith("seed")]
    plans = []
    for name in names:
        try:
            plans.append(planners[name]())
        except UnsupportedError as error:
            plans.append(Plan(name, name, "", "", [], skipped=str(error)))
            if name == "subsample" and reference.fixed_graph_reason:
                embedding = Embedding(None, PreprocessingRecord({}, "the graph cannot be rebuilt"))
                plans.append(
                    plan_default_subsample(reference.recipe, rebuild=False, embedding=embedding)
                )
    return plans
