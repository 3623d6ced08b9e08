"""The interface of a stage, and the registry of stage types."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from types import NoneType
from typing import Any, ClassVar, Self

from .._core.messages import quote_names
from .._core.recipe import Parameter, Parameters
from .._core.states import Source
from ._cells import Cells

STAGE_TYPES: dict[str, type[Stage]] = {}
"""The registered types, by class name."""


@dataclass(frozen=True)
class Stage:
    """One step of a :class:`~scstab.Pipeline`. A subclass is a frozen dataclass of its parameters.

    Parameters are ``None``, numbers, strings, booleans or tuples of those, so that a stage is
    hashable, prints as code and can be stored. Lists and NumPy values are converted.
    """

    name: ClassVar[str]
    """Its usual key in a pipeline."""
    title: ClassVar[str]
    """A noun for sentences, such as ``"gene selection"``."""
    position: ClassVar[float]
    """Its usual rank in a pipeline: 10 for ``normalize``, 70 for ``pca``, 100 for ``cluster``."""
    recipe_names: ClassVar[Mapping[str, str]] = {}
    """The row of ``get.recipe`` for each parameter, if not ``"name.parameter"``."""

    sources: Mapping[str, Source] = field(
        default_factory=dict, compare=False, repr=False, kw_only=True
    )
    """The origin of each parameter. One without an entry was stated."""

    def __post_init__(self) -> None:
        for name, value in self.parameters.items():
            if type(value) not in (int, float, bool, str, NoneType):
                object.__setattr__(self, name, _freeze_value(value))

    def __init_subclass__(cls) -> None:
        cls.__repr__ = Stage.__repr__  # type: ignore[method-assign]  # dataclass would replace it

    def __repr__(self) -> str:
        return self.format_code()

    def apply(self, cells: Cells) -> Cells:
        """Return ``cells`` after this stage. Threads share both, so it modifies neither."""
        raise NotImplementedError

    @classmethod
    def infer(cls, evidence: Any, cells: Cells) -> Iterable[Self]:
        """Yield candidates for the stage that followed ``cells``. A replay must confirm one."""
        return ()

    def describe(self) -> str:
        """Return a noun phrase for the methods paragraph, with the settings and any citation."""
        return self.title

    def list_columns(self) -> list[str]:
        """Return the ``.obs`` columns that the stage reads."""
        return []

    def list_effective_parameters(self) -> list[str]:
        """Return the parameters on which a run's output depends. Others describe the reference."""
        return list(self.parameters)

    def reseed(self, seed: int) -> Self:
        """Return the stage under another seed, or itself if it draws no random numbers."""
        return self

    def truncate(self, column_count: int) -> Self:
        """Return a stage with the same ``column_count`` leading coordinates, if one is cheaper."""
        return self

    @property
    def is_random(self) -> bool:
        """Whether the output depends on a seed."""
        return self.reseed(1) != self.reseed(2)

    @property
    def parameters(self) -> dict[str, Any]:
        """The value of each parameter."""
        stage_type: Any = type(self)
        return {name: getattr(self, name) for name in _list_parameter_names(stage_type)}

    def get_source(self, parameter: str) -> Source:
        """Return the origin of ``parameter``."""
        return self.sources.get(parameter, Source.STATED)

    def list_recipe_rows(self) -> Parameters:
        """Return the rows of ``get.recipe``: each parameter that is set, with its source."""
        return {
            self.recipe_names.get(name, f"{self.name}.{name}"): Parameter(
                ", ".join(map(str, value)) if isinstance(value, tuple) else value,
                self.get_source(name),
            )
            for name, value in self.parameters.items()
            if value is not None and value != ()
        }

    @cached_property
    def _recipe_rows(self) -> Parameters:
        """Cached, since the pipelines of all runs share most of their stages."""
        return self.list_recipe_rows()

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other parameters, which then count as stated."""
        if unknown := changes.keys() - self.parameters.keys():
            raise ValueError(
                f"{type(self).__name__} has no parameter {quote_names(sorted(unknown))}. Choose "
                f"from {quote_names(self.parameters, 30)}."
            )
        sources = {name: source for name, source in self.sources.items() if name not in changes}
        return replace(self, **changes, sources=sources)

    def format_code(self) -> str:
        """Return the call that builds the stage, without the parameters at their default."""
        arguments = (
            f"{item.name}={_format_value(getattr(self, item.name))}"
            for item in fields(self)
            if item.compare and getattr(self, item.name) != item.default
        )
        return f"{type(self).__name__}({', '.join(arguments)})"


def register[StageType: type[Stage]](stage_type: StageType) -> StageType:
    """Decorate a stage type, so that it is inferred, and restored from a stored result."""
    STAGE_TYPES[stage_type.__name__] = stage_type
    return stage_type


@cache
def _list_parameter_names(stage_type: Any) -> list[str]:
    return [item.name for item in fields(stage_type) if item.compare]


def _freeze_value(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_freeze_value, value)) if isinstance(value, list | tuple) else value


def _format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    is_infinite = isinstance(value, float) and abs(value) == float("inf")
    return f"float('{value}')" if is_infinite else repr(value)
