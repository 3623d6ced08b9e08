"""The stages of a :class:`~scstab.Pipeline`."""

from ._base import Stage, register
from ._cells import Cells
from ._clustering import Cluster, Naming, Neighbors, Subcluster
from ._corrections import Combat, RegressOut
from ._evidence import Evidence
from ._function import Function
from ._gene_selection import SelectGenes
from ._harmony import Harmony
from ._normalization import Input, Normalize, Transform
from ._pca import PCA
from ._scale import Scale

__all__ = [
    "PCA",
    "Cells",
    "Cluster",
    "Combat",
    "Evidence",
    "Function",
    "Harmony",
    "Input",
    "Naming",
    "Neighbors",
    "Normalize",
    "RegressOut",
    "Scale",
    "SelectGenes",
    "Stage",
    "Subcluster",
    "Transform",
    "register",
]
