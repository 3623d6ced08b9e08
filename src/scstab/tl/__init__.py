"""Tools. Each reruns or measures something, and writes the result into the AnnData."""

from ._boundaries import boundaries
from ._clear import clear
from ._compare import compare
from ._differential_expression import differential_expression
from ._integration_seed import integration_seed
from ._leave_out import leave_out
from ._markers import markers
from ._n_neighbors import n_neighbors
from ._representation import representation
from ._resolution import resolution
from ._search import grid_search, resolution_sweep
from ._seed import seed
from ._set_reference import set_reference
from ._snc import snc
from ._stability import stability
from ._subsample import subsample
from ._thin_counts import thin_counts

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
]
