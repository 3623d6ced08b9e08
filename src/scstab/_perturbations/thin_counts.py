"""Plan the runs at a lower sequencing depth."""

from .._core.recipe import Recipe
from .._core.states import PerturbationKind
from .._runs.runs import Plan, Run
from ..stages._cells import Thinning
from .embedding import Embedding, derive_integration_seed
from .subsample import format_percentages, list_run_names


def plan_thin_counts(
    recipe: Recipe, fractions: list[float], n_runs: int, random_state: int, embedding: Embedding
) -> Plan:
    runs = []
    for fraction in fractions:
        for index, name in enumerate(list_run_names("thin_counts", fraction, fractions, n_runs)):
            seed = (random_state, round(fraction * 1e9), index)
            run = Run(
                name,
                "fraction",
                f"{fraction:.4g}",
                recipe,
                rebuild=True,
                embed=embedding.embed,
                thinning=Thinning(fraction, seed),
                integration_seed=derive_integration_seed(*seed),
            )
            runs.append(run)
    return Plan(
        PerturbationKind.THIN_COUNTS,
        "thin_counts",
        f"the sequencing depth, to {format_percentages(fractions)} by binomial thinning",
        f"the cells and {embedding.describe_fixed_steps()}",
        runs,
        preprocessing=embedding.record,
    )
