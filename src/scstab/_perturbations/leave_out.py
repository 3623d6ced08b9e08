"""Plan the runs that each omit one group of cells."""

import numpy as np

from .._core.errors import UnsupportedError
from .._core.labels import Labels
from .._core.messages import format_count
from .._core.names import slugify
from .._core.recipe import Recipe
from .._core.states import PerturbationKind
from .._runs.runs import Plan, Run
from .embedding import Embedding, derive_integration_seed
from .subsample import get_min_cell_count


def plan_leave_out(
    recipe: Recipe,
    groupby: str,
    groups: Labels,
    scored_mask: np.ndarray,
    embedding: Embedding,
    random_state: int,
) -> Plan:
    name, min_cell_count = f"leave_out_{slugify(groupby)}", get_min_cell_count(recipe, rebuild=True)
    runs, omitted_shares, skip_reasons = [], [], []
    for group in groups.order:
        code = groups.names.index(group)
        cell_mask = groups.codes != code
        if cell_mask.sum() < min_cell_count or scored_mask[cell_mask].sum() < 2:
            skip_reasons.append(f"Without {group!r}, too few cells would be left to compare.")
            continue
        run = Run(
            f"{name}_{slugify(group)}",
            groupby,
            group,
            recipe,
            rebuild=True,
            cell_mask=cell_mask,
            embed=embedding.embed,
            integration_seed=derive_integration_seed(random_state, code),
        )
        runs.append(run)
        omitted_shares.append(1 - cell_mask[scored_mask].mean())
    if not runs:
        raise UnsupportedError(" ".join([*skip_reasons, "Choose a groupby with smaller groups."]))
    changed = (
        f"the cells, by leaving out one {groupby} at a time ({format_count(len(runs), 'group')} of "
        f"{min(omitted_shares):.1%} to {max(omitted_shares):.1%} of the scored cells)"
    )
    return Plan(
        PerturbationKind.LEAVE_OUT,
        name,
        changed,
        embedding.describe_fixed_steps(),
        runs,
        " ".join(skip_reasons),
        embedding.record,
    )
