"""The stages of a :class:`~scstab.Pipeline`."""

from ._base import Stage, register
from ._cells import Cells
from ._harmony import Harmony

__all__ = ["Cells", "Harmony", "Stage", "register"]
