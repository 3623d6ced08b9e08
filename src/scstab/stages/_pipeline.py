"""An ordered mapping of stages, from stored values to labels."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from keyword import iskeyword
from textwrap import indent
from typing import Any

from .._core.messages import quote_names
from .._core.recipe import Parameters, Recipe, build_recipe
from .._core.states import Source
from ._base import STAGE_TYPES, Stage
from ._cells import Cells

CLUSTERING_NAMES = ("neighbors", "cluster")


class Pipeline(Mapping[str, Stage]):
    """The stages that make a clustering, by name and in order.

    It is immutable, and prints as the code that builds it from :mod:`scstab.stages`. A comment
    lists each stage's parameters that are only fitted or assumed. Without an ``input``, the
    pipeline starts from the stored coordinates.

    Parameters
    ----------
    **stages
        The stages, in the order in which they run.
    """

    def __init__(self, /, **stages: Stage) -> None:
        for name, stage in stages.items():
            if not isinstance(stage, Stage):
                raise TypeError(
                    f"{name} must be a stage of scstab.stages, not {stage!r:.60}. Wrap a function "
                    "in scstab.stages.Function."
                )
        self._stages = stages

    def __getitem__(self, name: str) -> Stage:
        return self._stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and [*self.items()] == [*other.items()]

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        lines = (
            f"{_format_argument(name, stage)},{_format_comment(stage)}\n"
            for name, stage in self.items()
        )
        return f"Pipeline(\n{indent(''.join(lines), '    ')})"

    def replace(self, **stages: Stage | None) -> Pipeline:
        """Return a copy with other stages. ``None`` omits one. A new one takes its usual rank."""
        items = dict(self)
        for name, stage in stages.items():
            if stage is None:
                del items[self._check_name(name)]
            elif name in items:
                items[name] = stage
            else:
                position = _get_position(name, stage)
                is_later = [_get_position(*item, -1) > position for item in items.items()]
                items = _insert_item(items, [*is_later, True].index(True), name, stage)
        return Pipeline(**items)

    def insert(self, name: str, stage: Stage, *, after: str) -> Pipeline:
        """Return a copy with ``stage`` under a new ``name``, directly after the stage ``after``."""
        if name in self:
            raise ValueError(f"The pipeline already has a stage {name!r}. Choose another name.")
        index = list(self).index(self._check_name(after)) + 1
        return Pipeline(**_insert_item(dict(self), index, name, stage))

    def set_parameters(self, name: str, **changes: Any) -> Pipeline:
        """Return a copy in which the stage ``name`` has other parameters."""
        return self.replace(**{name: self[self._check_name(name)].replace(**changes)})

    def select(self, names: Iterable[str]) -> Pipeline:
        """Return the pipeline of only these stages."""
        return Pipeline(**{name: self[name] for name in names})

    def reseed(self, seed: int) -> Pipeline:
        """Return a copy in which each random stage before ``neighbors`` has ``seed``."""
        stages = {name: stage.reseed(seed) for name, stage in self.preprocessing.items()}
        return self.replace(**stages)

    def apply(self, cells: Cells) -> Cells:
        """Return ``cells`` after every stage."""
        for stage in self.values():
            cells = stage.apply(cells)
        return cells

    def list_titles(self) -> list[str]:
        """Return the title of each stage, except one that only reads stored values."""
        return [stage.title for stage in self.values() if stage.name != "input"]

    def list_columns(self) -> list[str]:
        """Return the ``.obs`` columns that any stage reads."""
        return list(dict.fromkeys(name for stage in self.values() for name in stage.list_columns()))

    def list_recipe_rows(self) -> Parameters:
        """Return the flat view of all parameters, with their sources."""
        return {name: row for stage in self.values() for name, row in stage._recipe_rows.items()}

    @cached_property
    def recipe(self) -> Recipe:
        """The flat view that an ``engine`` function receives."""
        return build_recipe(self.list_recipe_rows())

    @cached_property
    def preprocessing(self) -> Pipeline:
        """The stages before ``neighbors``. There are none on stored coordinates."""
        return self.select(takewhile(lambda name: name not in CLUSTERING_NAMES, self))

    @cached_property
    def clustering(self) -> Pipeline:
        """The stages from ``neighbors`` on, which start from the stored coordinates."""
        return self.select(list(self)[len(self.preprocessing) :])

    @property
    def obsm_key(self) -> str | None:
        """The key of the stored coordinates from which the stages start, if they do."""
        if self.preprocessing:
            return getattr(self.get("input"), "obsm_key", None)
        return self.recipe.use_rep

    @property
    def is_random(self) -> bool:
        """Whether the coordinates depend on a seed."""
        return any(stage.is_random for stage in self.preprocessing.values())

    def __or__(self, later: Pipeline) -> Pipeline:
        return Pipeline(**(dict(self) | dict(later)))

    def _check_name(self, name: str) -> str:
        if name not in self:
            raise ValueError(f"The pipeline has no stage {name!r}. It has {quote_names(self, 30)}.")
        return name


def _get_position(name: str, stage: Stage, default: float | None = None) -> float:
    """Return the usual rank of the stage called ``name``, or else of the type of ``stage``."""
    positions = {stage_type.name: stage_type.position for stage_type in STAGE_TYPES.values()}
    position = positions.get(name, getattr(stage, "position", default))
    if position is None:
        raise ValueError(
            f"{name!r} has no usual rank among the stages. Add it with pipeline.insert({name!r}, "
            "stage, after=...)."
        )
    return position


def _insert_item(items: dict[str, Stage], index: int, name: str, stage: Stage) -> dict[str, Stage]:
    pairs = list(items.items())
    return dict([*pairs[:index], (name, stage), *pairs[index:]])


def _format_argument(name: str, stage: Stage) -> str:
    is_keyword_argument = name.isidentifier() and not iskeyword(name)
    return f"{name}={stage!r}" if is_keyword_argument else f"**{{{name!r}: {stage!r}}}"


def _format_comment(stage: Stage) -> str:
    notes = [
        f"{source}: {', '.join(names)}"
        for source in (Source.FITTED, Source.ASSUMED)
        if (names := [name for name in stage.sources if stage.sources[name] == source])
    ]
    return f"  # {'; '.join(notes)}" if notes else ""
