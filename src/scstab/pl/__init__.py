"""Plots of the tables of :mod:`scstab.get`, at print size.

Each function takes ``show=``, by default scanpy's ``settings.autoshow``. If it does not show the
figure, it returns one ``Axes``, or a list for several panels. A plot with a single panel also takes
``ax=``, and is then shown only with ``show=True``.

No figure is wider than 180 mm. Its ``savefig`` keeps text editable in PDF and SVG, and rasterises
cells at 300 dpi by default. A stale or unreproduced result has a warning at the top.
"""

from ._analyses import composition, differential_expression, markers
from ._cells import embedding, scores, snc
from ._cluster import cluster
from ._clusters import clusters, overview
from ._merged import merged
from ._partitions import flow
from ._runs import agreement, between_runs, pairs
from ._search import grid_search, sweep

__all__ = [
    "agreement",
    "between_runs",
    "cluster",
    "clusters",
    "composition",
    "differential_expression",
    "embedding",
    "flow",
    "grid_search",
    "markers",
    "merged",
    "overview",
    "pairs",
    "scores",
    "snc",
    "sweep",
]
