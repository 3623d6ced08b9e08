"""The state of each node during Leiden.

A node's *lead* is a lower bound on its edge weight to its cluster minus its edge weight to any
other. While the lead exceeds its penalty the node cannot gain by moving, and its edges need not be
read.
"""

import numpy as np

from .compile import kernel
from .graph import Graph, get_edge_range

NODE = np.dtype([("cluster", "u4"), ("lead", "f4")])
"""One record, because a move reads the cluster and updates the lead of every neighbour."""


@kernel
def sum_inner_weights(graph: Graph, nodes: np.ndarray) -> np.ndarray:
    """Return the weight of each node's edges inside its cluster."""
    sums, factors = np.empty(len(nodes), np.float32), np.ones(2, np.float32)
    factors[0] = 0
    for node in range(len(nodes)):
        total, cluster = np.float32(0), nodes[node]["cluster"]
        for edge in range(*get_edge_range(graph, node)):
            inside = nodes[graph.targets[edge]]["cluster"] == cluster
            total += graph.weights[edge] * factors[np.uint8(inside)]
        sums[node] = total
    return sums
