"""The stages of a :class:`~scstab.Pipeline`."""

from ._base import Stage, register
from ._cells import Cells

__all__ = ["Cells", "Stage", "register"]
