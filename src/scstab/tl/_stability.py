"""Run every default perturbation."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from anndata import AnnData

from .._core.arguments import Seed, validate_choice, validate_list
from .._core.errors import UnsupportedError
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._runs.runs import Plan
from ._cells import plan_subsample
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool
from ._planning import Embed, PlanningContext, validate_embed
from ._representation import RepresentationValues, plan_representation
from ._settings import plan_integration_seed, plan_n_neighbors, plan_resolution, plan_seed
from ._statement import PipelineChoice, select_engine_function

_DEFAULT_PERTURBATIONS = ("resolution", "representation", "subsample", "n_neighbors")
PERTURBATIONS = (*_DEFAULT_PERTURBATIONS, "seed", "integration_seed")


@accept_accessors
@with_shared_docs
def stability(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    perturbations: str | Iterable[str] | None = None,
    pipeline: PipelineChoice = None,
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
    options = Options(
        name, engine, key_added, store, random_state, n_jobs, progress, copy, pipeline
    )
    validate_embed(embed, pipeline)
    if perturbations is None and callable(select_engine_function(pipeline, engine)):
        raise ValueError(
            "With an engine function, pass perturbations=: only you know which parts of the recipe "
            "it uses. For most, that is perturbations=['subsample', 'seed']."
        )
    names = validate_list(
        "perturbations", perturbations, partial(validate_choice, choices=PERTURBATIONS)
    )
    create_plans = partial(_create_plans, names or _DEFAULT_PERTURBATIONS, embed)
    return run_tool(
        adata, reference, create_plans, options, snc=snc, prefix=True, test_boundaries=True
    )


def _create_plans(names: Sequence[str], embed: Embed, context: PlanningContext) -> list[Plan]:
    planners: dict[str, Callable[[PlanningContext], Plan]] = {
        "resolution": plan_resolution,
        "representation": partial(plan_representation, values=RepresentationValues()),
        "subsample": partial(plan_subsample, embed=embed),
        "n_neighbors": plan_n_neighbors,
        "seed": plan_seed,
        "integration_seed": plan_integration_seed,
    }
    plans = []
    for name in names:
        try:
            plans.append(planners[name](context))
        except UnsupportedError as error:
            plans.append(Plan(name, name, "", "", [], skipped=str(error)))
            if name == "subsample" and context.reference.fixed_graph_reason:
                context.hold_fixed("the graph cannot be rebuilt")
                plans.append(plan_subsample(context, "fixed", rebuild=False))
    return plans
