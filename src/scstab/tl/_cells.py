"""Perturb the data: the set of cells, or their sequencing depth."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, product

import numpy as np
from anndata import AnnData

from .._core.arguments import Seed, validate_fractions, validate_integer
from .._core.arrays import load_into_memory
from .._core.errors import UnsupportedError
from .._core.labels import Labels
from .._core.messages import format_count, join_words
from .._core.names import slugify
from .._core.states import PerturbationKind
from .._execute.engines import EngineChoice
from .._execute.preprocessing import get_preprocessor
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._input.expression import format_source_name, read_counts
from .._runs.runs import Plan, Run, check_run_count, derive_seed, make_unchanged_run
from .._runs.subsamples import (
    SUBSAMPLE_FRACTION,
    SUBSAMPLE_RUN_COUNT,
    check_cell_count,
    derive_entropy,
    draw_subsamples,
    get_min_cell_count,
)
from ..stages import Input
from ..stages._expression import Thinning
from ..stages._pipeline import Pipeline
from ._docs import with_shared_docs
from ._perturb import EMBED_ADVICE, Embed, PlanningContext, run_tool, validate_options
from ._statement import PipelineChoice

_FIXED_GRAPH = "the stored graph's edges among those cells and the clustering settings"


@accept_accessors
@with_shared_docs
def subsample(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    fraction: float | Iterable[float] = SUBSAMPLE_FRACTION,
    n_runs: int = SUBSAMPLE_RUN_COUNT,
    stratify: SlotKey | None = None,
    pipeline: PipelineChoice = None,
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
    options = validate_options(locals())
    fractions = validate_fractions(fraction)
    check_run_count(len(fractions) * validate_integer("n_runs", n_runs))
    if (callable(embed) or embed == "standard") and not rebuild_graph:
        raise ValueError(
            "embed computes new coordinates, which need a new graph: drop rebuild_graph=False."
        )
    strata = (
        None if stratify is None else (stratify, read_labels(adata, stratify, "stratify").codes)
    )
    values = embed, fractions, n_runs, strata
    return run_tool(
        options, lambda context: [plan_subsample(context, *values, rebuild=rebuild_graph)]
    )


def plan_subsample(
    context: PlanningContext,
    embed: Embed,
    fractions: Sequence[float] = (SUBSAMPLE_FRACTION,),
    n_runs: int = SUBSAMPLE_RUN_COUNT,
    strata: tuple[str, np.ndarray] | None = None,
    *,
    rebuild: bool = True,
) -> Plan:
    """``strata`` has the name and the codes of a column."""
    if rebuild:
        name, pipeline = "subsample", context.get_pipeline(embed, is_required=False)
    else:
        name, pipeline = "subsample_graph", context.get_stored_pipeline(rebuild=False)
    column, codes = strata or ("", np.zeros(context.adata.n_obs, np.int8))
    masks = (draw_subsamples(codes, value, n_runs, context.random_state) for value in fractions)
    draws = _iterate_draws(name, pipeline, fractions, n_runs, context.random_state)
    runs = []
    for (run, _), cell_mask in zip(draws, chain.from_iterable(masks), strict=True):
        check_cell_count(pipeline.recipe, int(cell_mask.sum()), rebuild=rebuild)
        runs.append(replace(run, rebuild=rebuild, cell_mask=cell_mask))
    stratification = f" of each {column}" if column else ""
    changed = f"the cells, to a random {_format_percentages(fractions)}{stratification}"
    held_fixed = _describe_fixed_stages(pipeline) if rebuild else _FIXED_GRAPH
    return Plan(PerturbationKind.SUBSAMPLE, name, changed, held_fixed, runs, pipeline)


def _iterate_draws(
    name: str, pipeline: Pipeline, fractions: Sequence[float], n_runs: int, random_state: int
) -> Iterator[tuple[Run, Thinning]]:
    """Yield ``n_runs`` runs for each fraction, each with the thinning that has its seed."""
    for fraction, index in product(fractions, range(n_runs)):
        prefix = name if len(fractions) == 1 else f"{name}_{fraction:.4g}"
        run = Run(f"{prefix}_{index:02}", "fraction", f"{fraction:.4g}", pipeline, rebuild=True)
        entropy = derive_entropy(random_state, fraction, index)
        yield run.reseed(derive_seed(*entropy)), Thinning(fraction, entropy)


def _format_percentages(fractions: Sequence[float]) -> str:
    return join_words(f"{100 * fraction:.4g}%" for fraction in fractions)


def _describe_fixed_stages(pipeline: Pipeline) -> str:
    if titles := pipeline.preprocessing.list_titles():
        stages = join_words(titles)
        return f"the clustering settings (the preprocessing was rerun in every run: {stages})"
    return "the stored coordinates (the preprocessing was not rerun) and the clustering settings"


@accept_accessors
@with_shared_docs
def leave_out(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    groupby: SlotKey,
    pipeline: PipelineChoice = None,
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
    options = validate_options(locals())
    groups = read_labels(adata, groupby, "groupby")
    check_run_count(len(groups.names), f"{groupby!r} should name samples or donors, not cells")
    return run_tool(options, lambda context: [_plan_leave_out(context, embed, groupby, groups)])


def _plan_leave_out(context: PlanningContext, embed: Embed, groupby: str, groups: Labels) -> Plan:
    pipeline = context.get_pipeline(embed, is_required=False)
    name, scored_mask = f"leave_out_{slugify(groupby)}", context.reference.labels.codes >= 0
    min_cell_count = get_min_cell_count(pipeline.recipe, rebuild=True)
    runs, omitted_shares, skip_reasons = [], [], []
    for group in groups.order:
        code = groups.names.index(group)
        cell_mask = groups.codes != code
        if cell_mask.sum() < min_cell_count or scored_mask[cell_mask].sum() < 2:
            skip_reasons.append(f"Without {group!r}, too few cells would be left to compare.")
            continue
        run = Run(f"{name}_{slugify(group)}", groupby, group, pipeline, True, cell_mask)
        runs.append(run.reseed(derive_seed(context.random_state, code)))
        omitted_shares.append(1 - cell_mask[scored_mask].mean())
    if not runs:
        raise UnsupportedError(" ".join([*skip_reasons, "Choose a groupby with smaller groups."]))
    changed = (
        f"the cells, by leaving out one {groupby} at a time ({format_count(len(runs), 'group')} of "
        f"{min(omitted_shares):.1%} to {max(omitted_shares):.1%} of the scored cells)"
    )
    held_fixed, skipped = _describe_fixed_stages(pipeline), " ".join(skip_reasons)
    return Plan(PerturbationKind.LEAVE_OUT, name, changed, held_fixed, runs, pipeline, skipped)


@accept_accessors
@with_shared_docs
def thin_counts(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    fraction: float | Iterable[float] = 0.8,
    n_runs: int = 10,
    layer: SlotKey | None = None,
    use_raw: bool = False,
    pipeline: PipelineChoice = None,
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
    """Keep each molecule with some probability, preprocess and cluster again, and score that.

    By default each run repeats the inferred preprocessing, from normalisation to Harmony. If that
    cannot be reproduced from the counts, the call raises an error that asks for ``embed``.

    Parameters
    ----------
    {reference}
    fraction
        The share of the sequencing depth that is kept, or several.
    n_runs
        Runs per fraction.
    layer
        The layer that holds the raw counts. By default they are in ``.X``.
    use_raw
        Take the counts from ``.raw``.
    {pipeline}
    embed
        Your own preprocessing: a function from a private AnnData to a cells × dimensions array.
        The thinned counts are in ``.X``, and in ``layer`` if that is given.
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.thin_counts(adata, layer="counts", fraction=0.5, n_runs=2, progress=False)
    >>> scstab.get.summary(adata).loc["thin_counts", "changed"]
    'the sequencing depth, to 50% by binomial thinning'
    """
    options = validate_options(locals())
    fractions = validate_fractions(fraction)
    check_run_count(len(fractions) * validate_integer("n_runs", n_runs))
    if embed == "fixed":
        raise ValueError("Thinned counts need new coordinates: omit embed='fixed'.")
    counts = read_counts(adata, layer, use_raw)

    def create_plans(context: PlanningContext) -> list[Plan]:
        stages = context.get_pipeline(embed if callable(embed) else "auto")
        if not _starts_from_counts(stages, context, counts):
            goal = f"be rerun from the counts in {format_source_name(layer, use_raw)}"
            raise context.create_error(goal, EMBED_ADVICE)
        draws = _iterate_draws("thin_counts", stages, fractions, n_runs, context.random_state)
        runs = [replace(run, thinning=thinning) for run, thinning in draws]
        changed = f"the sequencing depth, to {_format_percentages(fractions)} by binomial thinning"
        held_fixed = f"the cells and {_describe_fixed_stages(stages)}"
        return [
            Plan(PerturbationKind.THIN_COUNTS, "thin_counts", changed, held_fixed, runs, stages)
        ]

    return run_tool(options, create_plans, counts=counts)


def _starts_from_counts(pipeline: Pipeline, context: PlanningContext, counts: AnnData) -> bool:
    """Return whether ``pipeline`` reads ``counts``, or counts of more genes that ``.raw`` gives."""
    if not isinstance(pipeline.get("input"), Input):
        return bool(pipeline.preprocessing)  # a function receives them
    own = get_preprocessor(make_unchanged_run(pipeline), context.dataset).cells.counts
    if own is None or own.matrix.shape != counts.shape:
        return own is not None
    totals = load_into_memory(counts.X) @ np.ones(counts.n_vars, np.float32)
    return np.allclose(own.sum_rows(), totals, rtol=1e-4)
