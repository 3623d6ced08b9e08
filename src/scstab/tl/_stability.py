"""Run every default perturbation, or score partitions that were made elsewhere."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pandas as pd
from anndata import AnnData

from .._core.arguments import Seed, validate_choice, validate_list
from .._core.errors import UnsupportedError
from .._core.states import Reproduction
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels, read_partitions
from .._io.commit import check_writable_adata
from .._io.references import load_reference, load_stated_steps
from .._io.results import read_previous_result, save_result
from .._reference.steps import infer_steps
from .._results.result import Result
from .._results.resume import select_reusable_runs
from .._results.scoring import add_external_partitions
from .._runs.reference import Preprocessing, Reference, make_step
from .._runs.runs import Plan
from ._cells import plan_subsample
from ._docs import with_shared_docs
from ._labels import resolve_reference_name
from ._perturb import (
    Embed,
    PlanningContext,
    resolve_key,
    run_tool,
    validate_name,
    validate_options,
    validate_store,
)
from ._settings import plan_integration_seed, plan_n_neighbors, plan_resolution, plan_seed
from ._statement import PipelineChoice, select_engine_function
from ._vary import plan_representation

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
    options = validate_options(locals())
    if perturbations is None and callable(select_engine_function(pipeline, engine)):
        raise ValueError(
            "With an engine function, pass perturbations=: only you know which parts of the recipe "
            "it uses. For most, that is perturbations=['subsample', 'seed']."
        )
    validate_perturbation = partial(validate_choice, choices=PERTURBATIONS)
    names = validate_list("perturbations", perturbations, validate_perturbation)
    create_plans = partial(_create_plans, names or _DEFAULT_PERTURBATIONS, embed)
    return run_tool(options, create_plans, prefix=True, test_boundaries=True)


def _create_plans(names: Sequence[str], embed: Embed, context: PlanningContext) -> list[Plan]:
    planners: dict[str, Callable[[PlanningContext], Plan]] = {
        "resolution": plan_resolution,
        "representation": plan_representation,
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
                context.used_preprocessing = Preprocessing(
                    fixed_reason="the graph cannot be rebuilt"
                )
                plans.append(plan_subsample(context, "fixed", rebuild=False))
    return plans


@accept_accessors
@with_shared_docs
def compare(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    partitions: SlotKey | Iterable[SlotKey] | pd.Series | pd.DataFrame,
    name: str = "custom",
    key_added: str | None = None,
    store: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Score partitions that were made elsewhere. This needs no graph and no recipe.

    Such a partition may differ from the reference in any number of ways. It is marked so, has no
    control, and nothing attributes its disagreement to one cause. If the reference is made of
    merged clusters or subclusters, each cluster of a partition first takes its majority label.

    Parameters
    ----------
    {reference}
    partitions
        Names of ``.obs`` columns, or a Series or DataFrame indexed by cell name. Cells that it
        lacks, or has no label for, score NaN.
    name
        What to call these runs. A call replaces the earlier runs of the same name only.
    key_added
        The key of the result. By default ``f"{reference}_stability"``.
    {store}
    copy
        Return a copy, and leave ``adata`` as it is.

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.compare(adata, "leiden", partitions=["population"])
    >>> list(scstab.get.runs(adata).index)
    ['custom_population']
    """
    check_writable_adata(adata, copy)
    validate_name(name)
    validate_store(store)
    reference = resolve_reference_name(adata, reference)
    key = resolve_key(adata, reference, key_added)
    previous = read_previous_result(adata, key)
    scored = _read_reference_labels(adata, reference, previous)
    others = read_partitions(adata, partitions)
    for title, other in others:
        if not ((other.codes >= 0) & (scored.labels.codes >= 0)).any():
            raise ValueError(f"No cell has a label in both {reference!r} and {title!r}.")
    stored = select_reusable_runs(previous, key, scored, [name])
    result = add_external_partitions(stored, name, others)
    return save_result(adata, result, [name], store, None, copy=copy)


def _read_reference_labels(adata: AnnData, name: str, previous: Result | None) -> Reference:
    """Return the labels without a recipe, restricted as they were for earlier runs."""
    labels = read_labels(adata, name, "reference")
    saved = load_reference(adata, name, labels)
    if not saved and previous and previous.reference_name == name and not previous.staleness.labels:
        saved = previous.reference
    unchecked = partial(Reference, parameters={}, reproduced=Reproduction.NOT_CHECKED)
    if saved:
        return unchecked(
            name,
            saved.labels,
            restrict_to=saved.restrict_to,
            origin=saved.origin,
            steps=saved.steps,
        )
    steps = load_stated_steps(adata, name, labels) or tuple(
        make_step(unchecked(step.name, step.labels))
        for step in infer_steps(read_clustering_inputs(adata), name, labels, is_exact=True)
    )
    return unchecked(name, labels, steps=steps)
