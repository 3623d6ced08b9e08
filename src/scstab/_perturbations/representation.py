"""Plan the runs that search for neighbours in other representations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._core.errors import UnsupportedError
from .._core.messages import join_words
from .._core.names import slugify
from .._core.recipe import Recipe, RepresentationShape
from .._core.states import PerturbationKind
from .._runs.runs import Plan, Run
from .embedding import STORED_COORDINATES, Embedding, derive_integration_seed

_PARAMETER_NOUNS = {
    "n_pcs": "number of dimensions",
    "use_rep": "representation",
    "metric": "metric",
}


class RepresentationValues(NamedTuple):
    """Each value is one run. With no value at all, the plan has its default runs."""

    n_pcs: Sequence[int] = ()
    use_rep: Sequence[str] = ()
    metric: Sequence[str] = ()
    n_top_genes: Sequence[int] = ()


def plan_representation(
    recipe: Recipe,
    read_shape: Callable[[str], RepresentationShape],
    values: RepresentationValues,
    embedding: Embedding = STORED_COORDINATES,
) -> Plan:
    """Return the plan for ``values``. Only the runs of ``n_top_genes`` use ``embedding``."""
    if recipe.use_rep is None or recipe.n_pcs is None:
        raise UnsupportedError(
            "The representation is unknown. State it with scstab.tl.set_reference(use_rep=...)."
        )
    used_width, shape, widths = recipe.n_pcs, read_shape(recipe.use_rep), values.n_pcs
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
        _create_run(recipe, "n_pcs", width, rotate=width < used_width and not shape.ordered)
        for width in widths
    ]
    for name in values.use_rep:
        other_shape = read_shape(name)
        # 30 of 50 components corresponds to 30 of another 50, but to all of a latent space.
        is_truncated = used_width < shape.width and other_shape.ordered
        width = min(used_width, other_shape.width) if is_truncated else other_shape.width
        runs.append(_create_run(replace(recipe, n_pcs=width), "use_rep", name))
    runs += [_create_run(recipe, "metric", name) for name in values.metric]
    descriptions = _describe_runs(recipe, runs)
    if values.n_top_genes:
        runs += [_create_gene_run(recipe, count, embedding) for count in values.n_top_genes]
        descriptions.append(_describe_gene_counts(values.n_top_genes, embedding))
    return Plan(
        PerturbationKind.REPRESENTATION,
        "representation",
        ", or ".join(descriptions),
        "the cells, the number of neighbours, the resolution and the seed",
        runs,
        preprocessing=embedding.record,
    )


def _create_run(recipe: Recipe, parameter: str, value: Any, *, rotate: bool = False) -> Run:
    name, run_recipe = f"{parameter}_{slugify(str(value))}", replace(recipe, **{parameter: value})
    return Run(name, parameter, str(value), run_recipe, rebuild=True, rotate=rotate)


def _create_gene_run(recipe: Recipe, gene_count: int, embedding: Embedding) -> Run:
    return Run(
        f"n_top_genes_{gene_count}",
        "n_top_genes",
        str(gene_count),
        recipe,
        rebuild=True,
        embed=embedding.embed,
        n_top_genes=gene_count,
        integration_seed=derive_integration_seed(gene_count),
    )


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


def _describe_gene_counts(gene_counts: Sequence[int], embedding: Embedding) -> str:
    assert embedding.record is not None
    reference_count = embedding.record.parameters["n_genes"].value
    values = join_words(f"{count:,}" for count in gene_counts)
    return (
        f"the number of variable genes, from {reference_count:,} to {values} "
        f"(rerunning {embedding.describe_steps()})"
    )
