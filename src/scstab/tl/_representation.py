"""Perturb the representation in which neighbours are searched."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from anndata import AnnData

from .._core.arguments import (
    Seed,
    validate_integer,
    validate_list,
    validate_metric,
    validate_string,
)
from .._core.errors import UnsupportedError
from .._core.messages import join_words
from .._core.names import slugify
from .._core.recipe import Recipe, RepresentationShape
from .._core.states import PerturbationKind
from .._execute.engines import EngineChoice
from .._execute.preprocessing import select_top_genes
from .._input.accessors import SlotKey, accept_accessors
from .._input.representations import (
    check_n_pcs,
    get_representation,
    has_ordered_columns,
    read_coordinates,
)
from .._io.slots import check_anndata
from .._runs.runs import Plan, Run, check_run_count, derive_seed
from ..stages._pipeline import Pipeline
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool
from ._planning import PlanningContext
from ._recipe import list_candidate_representations

_PARAMETER_NOUNS = {
    "n_pcs": "number of dimensions",
    "use_rep": "representation",
    "metric": "metric",
}

_GENE_COUNT_ADVICE = (
    "Compute a representation for each number of genes, and pass their names as use_rep=."
)


class RepresentationValues(NamedTuple):
    """Each value is one run. With no value at all, the plan has its default runs."""

    n_pcs: Sequence[int] = ()
    use_rep: Sequence[str] = ()
    metric: Sequence[str] = ()
    n_top_genes: Sequence[int] = ()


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
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    check_anndata(adata)
    values = RepresentationValues(
        validate_list("n_pcs", n_pcs, validate_integer),
        validate_list("use_rep", use_rep, validate_string),
        validate_list("metric", metric, validate_metric),
        validate_list("n_top_genes", n_top_genes, partial(validate_integer, lowest=2)),
    )
    for key in values.use_rep:
        get_representation(adata, key)
    if values.n_pcs and (candidates := list_candidate_representations(adata)):
        # Checked now, because determining the reference's representation may take minutes.
        widest = max(candidates, key=lambda key: get_representation(adata, key).shape[1])
        check_n_pcs(adata, widest, max(values.n_pcs))
    check_run_count(sum(map(len, values)))

    return run_tool(
        adata, reference, lambda context: [plan_representation(context, values)], options, snc=snc
    )


def read_representation_shape(adata: AnnData, use_rep: str) -> RepresentationShape:
    coordinates = read_coordinates(adata, use_rep)
    return RepresentationShape(coordinates.shape[1], has_ordered_columns(use_rep, coordinates))


def plan_representation(context: PlanningContext, values: RepresentationValues) -> Plan:
    pipeline = context.get_stored_pipeline(rebuild=True)
    recipe = pipeline.recipe
    if recipe.use_rep is None or recipe.n_pcs is None:
        raise UnsupportedError(
            "The representation is unknown. State it with scstab.tl.set_reference(use_rep=...)."
        )
    used_width, shape, widths = (
        recipe.n_pcs,
        read_representation_shape(context.adata, recipe.use_rep),
        values.n_pcs,
    )
    if widths and max(widths) > shape.width:
        raise ValueError(
            f"n_pcs must be between 1 and {shape.width}, the number of columns stored in "
            f"{recipe.use_rep!r}, not {max(widths)}."
        )
    if not any(values):
        widths = sorted({used_width // 2, 3 * used_width // 4, shape.width} - {0, used_width})
        if not widths:
            raise UnsupportedError(f"{recipe.use_rep!r} has one column. Pass use_rep= or metric=.")

    runs = [
        _create_run(pipeline, "n_pcs", width, rotate=width < used_width and not shape.ordered)
        for width in widths
    ]
    for name in values.use_rep:
        other_shape = read_representation_shape(context.adata, name)
        # 30 of 50 components corresponds to 30 of another 50, but to all of a latent space.
        is_truncated = used_width < shape.width and other_shape.ordered
        width = min(used_width, other_shape.width) if is_truncated else other_shape.width
        runs.append(_create_run(pipeline.set_parameters("neighbors", n_pcs=width), "use_rep", name))
    runs += [_create_run(pipeline, "metric", name) for name in values.metric]
    descriptions = _describe_runs(recipe, runs)
    if values.n_top_genes:
        pipeline = context.get_pipeline("inferred")
        for count in values.n_top_genes:
            if (varied := select_top_genes(pipeline, count, context.dataset)) is None:
                raise context.create_error("select other genes", _GENE_COUNT_ADVICE)
            run = Run(f"n_top_genes_{count}", "n_top_genes", str(count), varied, rebuild=True)
            runs.append(run.reseed(derive_seed(count)))
        counts = join_words(f"{count:,}" for count in values.n_top_genes)
        descriptions.append(
            f"the number of variable genes, from {pipeline.recipe.n_genes:,} to {counts} "
            f"(rerunning {join_words(pipeline.preprocessing.list_titles())})"
        )
    changed = ", or ".join(descriptions)
    held_fixed = "the cells, the number of neighbours, the resolution and the seed"
    return Plan(
        PerturbationKind.REPRESENTATION, "representation", changed, held_fixed, runs, pipeline
    )


def _create_run(pipeline: Pipeline, parameter: str, value: Any, *, rotate: bool = False) -> Run:
    name = f"{parameter}_{slugify(str(value))}"
    varied = pipeline.set_parameters("neighbors", **{parameter: value})
    return Run(name, parameter, str(value), varied, rebuild=True, rotate=rotate)


def _describe_runs(recipe: Recipe, runs: list[Run]) -> list[str]:
    descriptions = []
    for parameter, noun in _PARAMETER_NOUNS.items():
        parameter_runs = [run for run in runs if run.parameter == parameter]
        if not parameter_runs:
            continue
        values = join_words(
            f"{run.value} ({run.recipe.n_pcs} dimensions)" if parameter == "use_rep" else run.value
            for run in parameter_runs
        )
        description = f"the {noun}, from {recipe[parameter]} to {values}"
        if any(run.rotate for run in parameter_runs):
            description += ", after rotation to principal components"
        descriptions.append(description)
    return descriptions
