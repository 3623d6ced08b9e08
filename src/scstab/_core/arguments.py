"""Validate arguments before any work."""

import math
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from .messages import quote_names

type Seed = int | np.random.Generator


def validate_integer(name: str, value: Any, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < lowest:
        raise ValueError(f"{name} must be a whole number, {lowest} or more, not {value!r}.")
    return int(value)


def validate_seed(value: Any) -> int:
    """Return ``value`` as an integer seed. A generator is advanced by one draw."""
    if isinstance(value, np.random.Generator):
        return int(value.integers(2**31))
    if validate_integer("random_state", value, 0) >= 2**32:
        raise ValueError(f"random_state must be between 0 and 2**32 - 1, not {value}.")
    return int(value)


def validate_positive(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, greater than 0, not {value!r}.")
    return float(value)


def validate_non_negative(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number, 0 or more, not {value!r}.")
    return float(value)


def validate_proportion(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value!r}.")
    return float(value)


def validate_fraction(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(
            f"{name} must be between 0 and 1, both excluded, not {value!r}. For 80%, pass 0.8."
        )
    return float(value)


def validate_boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return value


def validate_string(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be a name, as a string, not {value!r}.")
    return value


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {quote_names(choices, 30)}, not {value!r}.")
    return value


def validate_list[Value](name: str, values: Any, check: Callable[[str, Any], Value]) -> list[Value]:
    """Validate one value or several, and drop duplicates. ``None`` gives an empty list."""
    if values is None:
        return []
    is_collection = isinstance(values, Iterable) and not isinstance(values, str)
    checked = [check(name, value) for value in (values if is_collection else [values])]
    if not checked:
        raise ValueError(f"{name} is empty. Give at least one value, or leave it out.")
    return list(dict.fromkeys(checked))


def validate_fractions(values: Any) -> list[float]:
    return validate_list("fraction", [values] if values is None else values, validate_fraction)


def validate_metric(name: str, value: Any) -> str:
    from sklearn.neighbors import VALID_METRICS

    parametrized = {"precomputed", "mahalanobis", "seuclidean", "haversine"}
    return validate_choice(name, value, sorted(set(VALID_METRICS["brute"]) - parametrized))
