"""Every score, as a function of plain arrays."""

from ._partitions import (
    Agreement,
    agreement,
    ari,
    best_jaccard,
    cell_stability,
    ecs,
    pair_matrix,
    rand,
)
from ._snc import SNC, LocalScores, snc

__all__ = [
    "SNC",
    "Agreement",
    "LocalScores",
    "agreement",
    "ari",
    "best_jaccard",
    "cell_stability",
    "ecs",
    "pair_matrix",
    "rand",
    "snc",
]
