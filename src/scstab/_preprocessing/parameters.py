"""The steps of a pipeline as parameters of a ``Recipe``."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.recipe import Parameter, Parameters, Recipe
from .._core.states import Source
from .expression import Expression
from .gene_selection import Cutoffs, GeneSelection
from .harmony import Harmony
from .pipeline import PCASteps


def list_pca_parameters(steps: PCASteps, sources: Mapping[str, Source]) -> Parameters:
    """Return the parameters of ``steps``. ``sources`` has those that were not inferred."""
    values: dict[str, Any] = {}
    if isinstance(expression := steps.expression, Expression):
        has_factors = expression.cell_factors is not None
        values["target_sum"] = "size factors" if has_factors else expression.target_sum
        values["log_base"] = expression.log_base if expression.is_counts else None
    if steps.selection is not None:
        values |= _list_selection_values(steps.selection)
    values["n_genes"] = int(steps.gene_mask.sum())
    if steps.scaling is not None:
        values["scale_zero_center"] = steps.scaling.zero_center
        values["max_value"] = (
            steps.scaling.max_value if np.isfinite(steps.scaling.max_value) else None
        )
    values |= {"n_comps": steps.n_comps, "pca_zero_center": steps.zero_center}
    sources = dict.fromkeys(("scale_zero_center", "max_value"), Source.FITTED) | dict(sources)
    return {
        name: Parameter(value, sources.get(name, Source.INFERRED))
        for name, value in values.items()
        if value is not None
    }


def _list_selection_values(selection: GeneSelection) -> dict[str, Any]:
    values: dict[str, Any] = {"hvg_flavor": selection.flavor}
    if isinstance(selection.criterion, Cutoffs):
        bounds = selection.criterion._asdict().items()
        values["hvg_cutoffs"] = ", ".join(
            f"{name}={bound:.4g}" for name, bound in bounds if np.isfinite(bound)
        )
    if selection.batch is not None:
        values["hvg_batch"] = selection.batch.name
    return values


def list_harmony_parameters(
    harmony: Harmony | None, pca_key: str, *, is_stated: bool
) -> Parameters:
    if harmony is None:
        return {}
    return {
        "harmony_input": Parameter(pca_key, Source.INFERRED),
        "harmony_flavor": Parameter(harmony.flavor, Source.FITTED),
        "batch": Parameter(harmony.batch_names, Source.STATED if is_stated else Source.FITTED),
    }


def list_step_names(recipe: Recipe) -> list[str]:
    """Return the names of the preprocessing steps that ``recipe`` describes, in their order."""
    parameters = {
        "normalisation": recipe.target_sum,
        "gene selection": recipe.hvg_flavor,
        "scaling": recipe.scale_zero_center,
        "PCA": recipe.n_comps,
        "Harmony": recipe.harmony_input,
    }
    return [name for name, value in parameters.items() if value is not None]
