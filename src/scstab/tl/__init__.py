"""Tools. Each reruns or measures something, and writes the result into the AnnData."""

from ._analyses import boundaries, differential_expression, markers
from ._cells import leave_out, subsample, thin_counts
from ._clear import clear
from ._search import grid_search, resolution_sweep
from ._settings import integration_seed, n_neighbors, resolution, seed
from ._snc import snc
from ._stability import compare, stability
from ._statement import set_reference
from ._vary import representation, vary

__all__ = [
    "boundaries",
    "clear",
    "compare",
    "differential_expression",
    "grid_search",
    "integration_seed",
    "leave_out",
    "markers",
    "n_neighbors",
    "representation",
    "resolution",
    "resolution_sweep",
    "seed",
    "set_reference",
    "snc",
    "stability",
    "subsample",
    "thin_counts",
    "vary",
]
