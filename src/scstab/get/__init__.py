"""Results as tables and sentences.

``key`` is a result's key or the name of its reference. It may be left out when there is one result.
"""

from ._boundaries import boundaries
from ._cells import cells, disagreement
from ._clusters import clusters, flow, pairs
from ._composition import composition
from ._differential_expression import differential_expression
from ._markers import markers
from ._merged import merged
from ._partitions import partitions
from ._pipeline import pipeline, recipe
from ._runs import between_runs, runs, summary
from ._search import grid_search, sweep
from ._snc import snc
from ._text import findings, methods

__all__ = [
    "between_runs",
    "boundaries",
    "cells",
    "clusters",
    "composition",
    "differential_expression",
    "disagreement",
    "findings",
    "flow",
    "grid_search",
    "markers",
    "merged",
    "methods",
    "pairs",
    "partitions",
    "pipeline",
    "recipe",
    "runs",
    "snc",
    "summary",
    "sweep",
]
