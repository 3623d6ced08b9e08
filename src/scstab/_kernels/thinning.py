"""Binomial draws for many small counts, for each of which numpy would set up a sampler anew."""

import numpy as np

from .._core.threads import split_range
from .compile import kernel

_TABLE_SIZE = 64
_CHUNK_SIZE = 1 << 18


def sample_binomial(
    counts: np.ndarray, fraction: float, generator: np.random.Generator
) -> np.ndarray:
    """Return draws distributed as ``generator.binomial(counts, fraction)``, in the same dtype."""
    cumulative, kept = _tabulate_loss_cdf(fraction), np.empty_like(counts)
    for start, stop in split_range(len(counts), _CHUNK_SIZE):
        chunk = counts[start:stop].astype(np.int64)
        large = np.flatnonzero(chunk >= _TABLE_SIZE)
        drawn = generator.binomial(chunk[large], fraction)
        chunk[large] = 0
        _subtract_losses(chunk, generator.random(len(chunk)), cumulative)
        chunk[large] = drawn
        kept[start:stop] = chunk
    return kept


def _tabulate_loss_cdf(fraction: float) -> np.ndarray:
    """Return the probability that at most ``column`` of ``row`` molecules are lost."""
    from scipy.special import bdtr

    count, lost = np.indices((_TABLE_SIZE, _TABLE_SIZE))
    return np.where(lost < count, bdtr(np.minimum(lost, count), count, 1 - fraction), 1)


@kernel
def _subtract_losses(counts: np.ndarray, uniforms: np.ndarray, cumulative: np.ndarray) -> None:
    for entry in range(len(counts)):
        row, uniform = cumulative[counts[entry]], uniforms[entry]
        # Most counts lose at most two, and these steps have no branch to mispredict.
        lost = int(uniform >= row[0]) + int(uniform >= row[1])
        while uniform >= row[lost]:
            lost += 1
        counts[entry] -= lost
