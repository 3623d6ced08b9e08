"""How an object differs from the one that a stored result describes."""

from collections.abc import Iterable
from dataclasses import dataclass

from .messages import join_words


@dataclass(frozen=True)
class Staleness:
    """What has changed since a result was stored. It is false if nothing has."""

    original_cell_count: int | None = None
    """Set if cells have been removed, added or reordered."""
    labels: tuple[str, ...] = ()
    """The ``.obs`` columns that now contain another partition."""
    graphs: tuple[str, ...] = ()
    representations: tuple[str, ...] = ()
    runs: bool = False
    matrices: tuple[str, ...] = ()
    """The expression that an analysis tested, such as ``.raw`` or ``layers['counts']``."""

    @property
    def cells_changed(self) -> bool:
        return self.original_cell_count is not None

    @property
    def changed_slots(self) -> list[str]:
        slots = [f"obs[{name!r}]" for name in self.labels]
        slots += [f"obsp[{name!r}]" for name in self.graphs]
        slots += [".X" if name == "X" else f"obsm[{name!r}]" for name in self.representations]
        slots += self.matrices
        return [*slots, "the runs"] if self.runs else slots

    def __bool__(self) -> bool:
        return self.cells_changed or bool(self.changed_slots)

    def affects(self, use_rep: str | None, columns: Iterable[str]) -> bool:
        """Return whether the cells, a graph, ``use_rep`` or any of ``columns`` has changed."""
        return (
            self.cells_changed
            or bool(self.graphs)
            or use_rep in self.representations
            or not set(self.labels).isdisjoint(columns)
        )

    @property
    def short_message(self) -> str:
        """The flag for a table or a plot. It is empty if nothing has changed."""
        causes = [f"{join_words(self.changed_slots)} changed"] if self.changed_slots else []
        if self.cells_changed:
            causes.append(f"describes the original cells, {self.original_cell_count:,} of them")
        return f"stale: {'; '.join(causes)}" if causes else ""

    def flag_text(self, text: str) -> str:
        return f"{text} (This is {self.short_message}.)" if self else text

    def format_warnings(self, key: str) -> list[str]:
        """Return one warning about the result ``key``, or none if nothing has changed."""
        if not self:
            return []
        causes = []
        if self.changed_slots:
            causes.append(f"{join_words(self.changed_slots)} changed after it was made")
        if self.cells_changed:
            causes.append(
                "cells have been removed, added or reordered, and it describes the original "
                f"cells, {self.original_cell_count:,} of them"
            )
        return [f"The result {key!r} is stale: {'; '.join(causes)}. Run the scstab.tl tool again."]
