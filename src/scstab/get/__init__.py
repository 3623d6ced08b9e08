"""Results as tables and sentences.

``key`` is a result's key or the name of its reference. It may be left out when there is one result.
"""

from ._analyses import composition, differential_expression, findings, markers, methods
from ._clusters import boundaries, clusters, flow, merged, pairs
from ._runs import between_runs, cells, disagreement, partitions, pipeline, recipe, runs, summary
from ._search import grid_search, snc, sweep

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
