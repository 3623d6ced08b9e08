"""Perturb any stage of the pipeline, or the representation that its stages give."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from anndata import AnnData

from .._core.arguments import (
    Seed,
    validate_integer,
    validate_list,
    validate_metric,
    validate_string,
)
from .._core.arrays import has_ordered_columns
from .._core.errors import UnsupportedError
from .._core.messages import format_count, join_words, quote_names
from .._core.names import slugify
from .._core.recipe import Recipe
from .._core.states import PerturbationKind
from .._execute.engines import EngineChoice
from .._execute.preprocessing import select_top_genes
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import list_saved_representations, read_clustering_inputs
from .._input.representations import check_n_pcs, get_representation, read_coordinates
from .._runs.runs import Plan, Run, check_run_count, derive_seed, group_runs
from ..stages import Function, Naming, Stage, Subcluster
from ..stages._pipeline import CLUSTERING_NAMES, Pipeline
from ._docs import with_shared_docs
from ._perturb import PlanningContext, run_tool, validate_name, validate_options
from ._preprocessing import check_columns
from ._statement import PipelineChoice

_MAX_LISTED_VALUES = 3
_PARAMETER_NOUNS = {
    "n_pcs": "number of dimensions",
    "use_rep": "representation",
    "metric": "metric",
}
_GENE_COUNT_ADVICE = (
    "Compute a representation for each number of genes, and pass their names as use_rep=."
)


def vary_parameter(pipeline: Pipeline, stage_name: str, parameter: str, value: Any) -> Run:
    """Return the run on all cells in which one parameter of one stage has ``value``."""
    varied = pipeline.set_parameters(stage_name, **{parameter: value})
    text = _format_value(value)
    return Run(f"{parameter}_{slugify(text)}", parameter, text, varied, stage_name == "neighbors")


def describe_change(subject: str, original: Any, runs: Iterable[Run]) -> str:
    return f"{subject}, from {_format_value(original)} to {join_words(run.value for run in runs)}"


def _format_value(value: Any) -> str:
    match value:
        case tuple() if 0 < len(value) <= _MAX_LISTED_VALUES:
            return " + ".join(map(str, value))
        case tuple():
            return format_count(len(value), "value")
        case float():
            return f"{value:.4g}"
    return str(value)


@accept_accessors
@with_shared_docs
def vary(
    adata: AnnData,
    changes: Mapping[str, Any],
    reference: SlotKey | None = None,
    *,
    pipeline: PipelineChoice = None,
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Rerun the pipeline on all cells with one stage changed, and score each run.

    Each key of ``changes`` is a perturbation of that name, with a run for each of its values. Here
    ``name`` is a prefix of each perturbation's name.

    Parameters
    ----------
    adata
        The clustered cells.
    changes
        Lists of values. A key is ``"stage.parameter"``, or the name of a stage, whose values are
        stages, or ``None`` to omit it. :func:`scstab.get.pipeline` prints the names.
    reference
        The ``.obs`` column to score. It may be left out when there is exactly one clustering.
    {pipeline}
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> changes = {"pca.n_comps": [3, 5], "scale": [scstab.stages.Scale(max_value=10)]}
    >>> scstab.tl.vary(adata, changes, progress=False)
    >>> scstab.get.summary(adata)["changed"].tolist()
    ['n_comps of PCA, from 10 to 3 and 5', 'scaling, from omitted to Scale(max_value=10.0)']
    """
    options = validate_options(locals())
    values_by_key = validate_changes(changes)
    check_run_count(sum(map(len, values_by_key.values())))

    def create_plans(context: PlanningContext) -> list[Plan]:
        return [_plan_change(context, key, values) for key, values in values_by_key.items()]

    # A replay knows only the options of sc.tl.leiden.
    return run_tool(options, create_plans, prefix=True, replay=False)


def validate_changes(changes: Any) -> dict[str, list[Any]]:
    if not isinstance(changes, Mapping) or not changes:
        raise ValueError(
            f"changes must map stages or their parameters to lists of values, not {changes!r:.60}. "
            "For example: {'harmony.theta': [1, 8], 'regress_out': [None]}."
        )
    values_by_key = {}
    for key, values in changes.items():
        validate_name(validate_string("A key of changes", key))
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        values_by_key[key] = list(values) if is_list else []
        if not values_by_key[key]:
            raise ValueError(
                f"changes[{key!r}] must be a list with a value for each run, not {values!r:.60}. "
                "For one run, pass a list of one value."
            )
    return values_by_key


def _plan_change(context: PlanningContext, key: str, values: list[Any]) -> Plan:
    stage_name, _, parameter = key.partition(".")
    baseline = context.get_stored_pipeline(rebuild=stage_name == "neighbors")
    if stage_name not in baseline:
        baseline = context.get_pipeline()
    adds_stage = baseline.preprocessing and not parameter and None not in values
    if stage_name not in baseline and not adds_stage:
        reason = context.used_preprocessing.fixed_reason
        raise ValueError(
            f"The pipeline has no stage {stage_name!r}. It has {quote_names(baseline, 30)}"
            + (f", and the rest is fixed because {reason}" if reason else "")
            + ". Correct scstab.get.pipeline(adata), and pass it as pipeline=."
        )
    _check_effective(_find_stage(baseline, stage_name), key, values)
    seed, recipe = derive_seed(context.random_state), baseline.recipe
    start, runs = baseline.reseed(seed), []
    if start.preprocessing and recipe.n_pcs == _get_width(context.adata, str(recipe.use_rep)):
        # The reference clusters every column, however many the changed stages give.
        start = start.set_parameters("neighbors", n_pcs=None)
    for value in values:
        if parameter:
            varied = start.set_parameters(stage_name, **{parameter: value})
        else:
            varied = _replace_stage(start, stage_name, value)
        check_columns(context.adata, varied, key)
        text = _format_setting(varied, stage_name, parameter)
        rebuild = stage_name == "neighbors" or bool(varied.preprocessing)
        runs.append(Run(f"{slugify(key)}_{slugify(text)}", key, text, varied, rebuild, seed=seed))
    title = (baseline.get(stage_name) or runs[0].pipeline[stage_name]).title
    subject = f"{parameter} of {title}" if parameter else title
    changed = describe_change(subject, _format_setting(baseline, stage_name, parameter), runs)
    held_fixed = "the cells and the settings of every other stage"
    return Plan(PerturbationKind.VARY, key, changed, held_fixed, runs, baseline)


def _find_stage(pipeline: Pipeline, name: str) -> Stage | None:
    """Return the stage that has the parameters of ``name``, which a function may replace."""
    stage = pipeline.get(name)
    return (stage.replaced or stage) if isinstance(stage, Function) else stage


def _check_effective(stage: Stage | None, key: str, values: list[Any]) -> None:
    """Raise for a change that no run would make, and that would therefore count as recovered."""
    parameter = key.partition(".")[2]
    if isinstance(stage, Subcluster | Naming):
        raise ValueError(
            f"{key!r} defines the scored labels, so it cannot be varied. A change to an earlier "
            "stage reaches every step."
        )
    if stage is None or parameter not in stage.parameters:
        return
    effective = stage.list_effective_parameters()
    if parameter not in effective or (parameter == "algorithm" and "custom" in values):
        raise ValueError(
            f"No run would depend on this {key!r}, so it cannot be varied. Choose from "
            f"{quote_names(effective, 30)}."
        )


def _get_width(adata: AnnData, use_rep: str) -> int:
    return get_representation(adata, use_rep).shape[1]


def _replace_stage(pipeline: Pipeline, name: str, stage: Stage | None) -> Pipeline:
    if name not in CLUSTERING_NAMES:
        return pipeline.replace(**{name: stage})
    own = pipeline[name]
    if isinstance(stage, Function):
        return pipeline.replace(**{name: replace(stage, replaced=own)})
    if stage is None or type(stage) is not type(own):
        raise ValueError(f"{name!r} must be a {type(own).__name__} or a Function, not {stage!r}.")
    # A new stage does not know where the coordinates and the graph are stored.
    unset = {key: own.parameters[key] for key, value in stage.parameters.items() if value is None}
    return pipeline.replace(**{name: stage.replace(**unset)})


def _format_setting(pipeline: Pipeline, stage_name: str, parameter: str) -> str:
    if (stage := _find_stage(pipeline, stage_name)) is None:
        return "omitted"
    return _format_value(stage.parameters[parameter] if parameter else pipeline[stage_name])


@accept_accessors
@with_shared_docs
def representation(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    n_pcs: int | Iterable[int] | None = None,
    use_rep: SlotKey | Iterable[SlotKey] | None = None,
    metric: str | Iterable[str] | None = None,
    n_top_genes: int | Iterable[int] | None = None,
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
    """Search for neighbours in other representations, and score each clustering.

    Each value of ``n_pcs``, ``use_rep``, ``metric`` and ``n_top_genes`` is one run. With none of
    them, the runs use half and three quarters of the reference's dimensions, and all stored ones if
    there are more.

    Parameters
    ----------
    {reference}
    n_pcs
        Numbers of leading columns. Columns with no order, such as scVI's, are first rotated to
        their own principal components. After Harmony these are columns of the corrected
        coordinates, as in ``sc.pp.neighbors(n_pcs=...)``, so Harmony is not rerun.
    use_rep
        Other ``.obsm`` entries, or ``"X"``. If the reference used only its leading columns, as
        many are taken from other principal components. Otherwise all columns are.
    metric
        Other distances, by scikit-learn's names.
    n_top_genes
        Other numbers of variable genes. The inferred preprocessing is rerun with each, from counts
        or log-normalised values, including Harmony.
    snc
        Also measure Steadiness and Cohesiveness between the reference's coordinates and each run's,
        on one seeded sample of at most 5,000 cells.
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.representation(adata, n_pcs=[5], metric=["cosine"], progress=False)
    >>> list(scstab.get.runs(adata).index[:2])
    ['n_pcs_5', 'metric_cosine']
    """
    options = validate_options(locals())
    widths = validate_list("n_pcs", n_pcs, validate_integer)
    keys = validate_list("use_rep", use_rep, validate_string)
    metrics = validate_list("metric", metric, validate_metric)
    gene_counts = validate_list("n_top_genes", n_top_genes, partial(validate_integer, lowest=2))
    for key in keys:
        get_representation(adata, key)
    if widths and (candidates := _list_candidate_representations(adata)):
        # Checked now, because determining the reference's representation may take minutes.
        check_n_pcs(adata, max(candidates, key=partial(_get_width, adata)), max(widths))
    values = widths, keys, metrics, gene_counts
    check_run_count(len([*widths, *keys, *metrics, *gene_counts]))
    return run_tool(options, lambda context: [plan_representation(context, *values)])


def _list_candidate_representations(adata: AnnData) -> set[str]:
    """Return the representations of the stored graphs and of the saved recipes."""
    inputs = read_clustering_inputs(adata)
    graphs = (graph for graph in inputs.stored_graphs if not graph.fixed_reason)
    names = {graph.parameters["use_rep"].value for graph in graphs}
    return (names | list_saved_representations(adata)).intersection(inputs.widths)


def _is_ordered(adata: AnnData, use_rep: str) -> bool:
    return has_ordered_columns(use_rep, read_coordinates(adata, use_rep))


def plan_representation(
    context: PlanningContext,
    widths: Sequence[int] = (),
    keys: Sequence[str] = (),
    metrics: Sequence[str] = (),
    gene_counts: Sequence[int] = (),
) -> Plan:
    """Return one run for each value, or the default runs if there is none."""
    adata, pipeline = context.adata, context.get_stored_pipeline(rebuild=True)
    use_rep, used_width = pipeline.recipe.use_rep, pipeline.recipe.n_pcs
    if use_rep is None or used_width is None:
        raise UnsupportedError(
            "The representation is unknown. State it with scstab.tl.set_reference(use_rep=...)."
        )
    stored_width, is_ordered = _get_width(adata, use_rep), _is_ordered(adata, use_rep)
    check_n_pcs(adata, use_rep, max(widths, default=0))
    if not (widths or keys or metrics or gene_counts):
        widths = sorted({used_width // 2, 3 * used_width // 4, stored_width} - {0, used_width})
        if not widths:
            raise UnsupportedError(f"{use_rep!r} has one column. Pass use_rep= or metric=.")

    runs = []
    for width in widths:
        run = vary_parameter(pipeline, "neighbors", "n_pcs", width)
        runs.append(replace(run, rotate=width < used_width and not is_ordered))
    for key in keys:
        # 30 of 50 components corresponds to 30 of another 50, but to all of a latent space.
        is_truncated, width = (
            _is_ordered(adata, key) and used_width < stored_width,
            _get_width(adata, key),
        )
        resized = pipeline.set_parameters(
            "neighbors", n_pcs=min(used_width, width) if is_truncated else width
        )
        runs.append(vary_parameter(resized, "neighbors", "use_rep", key))
    runs += [vary_parameter(pipeline, "neighbors", "metric", metric) for metric in metrics]
    changes = [
        _describe_runs(pipeline.recipe, group)
        for group in group_runs(runs, lambda run: run.parameter)
    ]
    if gene_counts:
        pipeline = context.get_pipeline()
        for count in gene_counts:
            if (varied := select_top_genes(pipeline, count, context.dataset)) is None:
                raise context.create_error("select other genes", _GENE_COUNT_ADVICE)
            run = Run(f"n_top_genes_{count}", "n_top_genes", str(count), varied, rebuild=True)
            runs.append(run.reseed(derive_seed(count)))
        counts = join_words(f"{count:,}" for count in gene_counts)
        changes.append(
            f"the number of variable genes, from {pipeline.recipe.n_genes:,} to {counts} "
            f"(rerunning {join_words(pipeline.preprocessing.list_titles())})"
        )
    held_fixed = "the cells, the number of neighbours, the resolution and the seed"
    kind = PerturbationKind.REPRESENTATION
    return Plan(kind, "representation", ", or ".join(changes), held_fixed, runs, pipeline)


def _describe_runs(recipe: Recipe, runs: list[Run]) -> str:
    """Describe runs that change the same parameter of the neighbour search."""
    parameter = runs[0].parameter
    if parameter == "use_rep":
        runs = [replace(run, value=f"{run.value} ({run.recipe.n_pcs} dimensions)") for run in runs]
    change = describe_change(f"the {_PARAMETER_NOUNS[parameter]}", recipe[parameter], runs)
    is_rotated = any(run.rotate for run in runs)
    return f"{change}, after rotation to principal components" if is_rotated else change
