"""Generated data for the examples."""

from functools import cache

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ._core.libraries import use_scanpy

__all__ = ["blobs"]


def blobs() -> AnnData:
    """600 generated cells of four populations, preprocessed and clustered with scanpy.

    ``obs`` has ``population``, ``donor`` and ``leiden``. The raw counts are in
    ``layers["counts"]``.

    Examples
    --------
    >>> blobs().obs["leiden"].nunique()
    4
    """
    return _generate_blobs().copy()


@cache
def _generate_blobs() -> AnnData:
    generator = np.random.default_rng(0)
    population = generator.permutation(np.repeat(range(4), [240, 180, 120, 60]))
    log_means = generator.normal(0, 0.5, 100) + generator.normal(0, 0.6, (4, 100))
    counts = sparse.csr_matrix(generator.poisson(np.exp(log_means[population])), dtype=np.float32)
    columns = {
        "population": pd.Categorical.from_codes(population, ["north", "east", "south", "west"]),
        "donor": pd.Categorical(generator.choice(["A", "B", "C"], len(population))),
    }
    obs = pd.DataFrame(columns, index=[f"cell{number}" for number in range(len(population))])
    adata = AnnData(counts, obs, layers={"counts": counts.copy()})
    with use_scanpy() as sc:
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        sc.pp.pca(adata, n_comps=10)
        sc.pp.neighbors(adata)
        sc.tl.umap(adata)
        sc.tl.leiden(adata, resolution=0.5, flavor="igraph", n_iterations=2)
    return adata
