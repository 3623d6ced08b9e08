"""Validate the recipe parameters that a user states."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._core.arguments import (
    validate_choice,
    validate_integer,
    validate_list,
    validate_metric,
    validate_positive,
    validate_seed,
    validate_string,
)
from .._core.recipe import Parameter, Parameters, Restriction
from .._core.states import Source

_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "resolution": validate_positive,
    "algorithm": partial(validate_choice, choices=("leiden", "louvain")),
    "flavor": partial(validate_choice, choices=("igraph", "leidenalg", "networkit")),
    "n_iterations": lambda name, value: -1 if value == -1 else validate_integer(name, value),
    "use_weights": lambda _, value: bool(value),
    "random_state": lambda _, value: validate_seed(value),
    "obsp": validate_string,
    "use_rep": validate_string,
    "n_pcs": validate_integer,
    "n_neighbors": partial(validate_integer, lowest=2),
    "metric": validate_metric,
}


class StatedRecipe(NamedTuple):
    """The arguments of ``set_reference``."""

    parameters: Parameters
    neighbors_key: str | None = None
    restrict_to: Restriction | None = None

    @property
    def names_graph(self) -> bool:
        return self.neighbors_key is not None or "obsp" in self.parameters


def validate_stated_parameters(**values: Any) -> Parameters:
    """Return the validated ``values``, omitting those that are ``None``."""
    return {
        name: Parameter(_VALIDATORS[name](name, value), Source.STATED)
        for name, value in values.items()
        if value is not None
    }


def validate_restriction(restrict_to: Any) -> Restriction | None:
    if restrict_to is None:
        return None
    if isinstance(restrict_to, str) or len(restrict_to) != 2:
        raise ValueError("restrict_to must be (column, categories), as in ('leiden', ['0', '3']).")
    return restrict_to[0], validate_list("restrict_to", restrict_to[1], lambda _, label: str(label))
