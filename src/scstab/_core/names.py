"""The words that stored results use."""

from collections.abc import Iterable

from .states import Reproduction

SCORES = ("rand", "ecs")
CONTROL = "control"
"""The usual control's name, and the start of every other's."""
COMPARED = "user"
"""The engine of a partition that was made elsewhere."""


def is_control(perturbation: str) -> bool:
    return perturbation == CONTROL or perturbation.startswith(f"{CONTROL}_")


def worst_outcome(outcomes: Iterable[str]) -> Reproduction:
    found = set(outcomes)
    return next((state for state in Reproduction if state in found), Reproduction.NOT_CHECKED)
