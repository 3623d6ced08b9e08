"""Errors that carry their next step as data, for Python and the command to format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool in ``scstab.tl``. The values are plain Python, whose ``repr`` is code."""

    tool: str
    reference: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        positional = [] if self.reference is None else [repr(self.reference)]
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        return f"scstab.tl.{self.tool}({', '.join(['adata', *positional, *options])})"


class NextCallError(ValueError):
    """An error whose last line is a runnable ``call``, after the text ``cause``."""

    def __init__(self, cause: str, call: ToolCall) -> None:
        super().__init__(cause, call)
        self.cause, self.call = cause, call

    def __str__(self) -> str:
        return f"{self.cause}\n{self.call}"


class UnsupportedError(ValueError):
    """The data or the recipe cannot support a perturbation. ``stability`` then skips it."""
