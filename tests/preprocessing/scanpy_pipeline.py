"""Generated counts, and scanpy's own preprocessing, with which the tests compare scstab's."""

from functools import cache

import anndata
import numpy as np
import pandas as pd
import scanpy as sc
from anndata.acc import A
from scipy import sparse
from scipy.spatial.distance import pdist
from support import add_leiden, add_neighbors, ignore_library_warnings

from scstab._inference.preprocessing import infer_preprocessing
from scstab._inference.stored import load_cells
from scstab._input.preprocessing import read_stored_data

CELL_COUNT, GENE_COUNT, COMPONENT_COUNT = 450, 400, 8
CELL_MASK = np.random.default_rng(1).random(CELL_COUNT) < 0.7


@cache
def _generate_counts():
    generator = np.random.default_rng(0)
    population, donor = np.arange(CELL_COUNT) % 5, generator.integers(3, size=CELL_COUNT)
    log_means = generator.normal(-1, 1, GENE_COUNT) + generator.normal(0, 0.4, (5, GENE_COUNT))
    donor_effects = generator.normal(0, 0.25, (3, GENE_COUNT))
    depths = generator.uniform(0.5, 2, (CELL_COUNT, 1))
    counts = generator.poisson(np.exp(log_means[population] + donor_effects[donor]) * depths)
    counts[:, 0] = 50 * (np.arange(CELL_COUNT) < 2)  # so rare that scaling clips it
    counts[:, 1] = 0
    columns = {
        "lane": pd.Categorical(generator.choice(list("xy"), CELL_COUNT)),
        "donor": pd.Categorical.from_codes(donor, list("ABC")),
        "population": pd.Categorical(population.astype(str)),
    }
    matrix = sparse.csr_matrix(counts, dtype=np.float32)
    obs = pd.DataFrame(columns).rename(index=str)
    return anndata.AnnData(matrix, obs, layers={"counts": matrix.copy()})


def make_counts():
    return _generate_counts().copy()


def preprocess(adata, target_sum=1e4, base=None, genes=None, scale=None, pca=None):
    """Apply scanpy's steps to ``layers["counts"]`` in place, and return the PCs."""
    with ignore_library_warnings():
        adata.X = adata.layers["counts"].copy()
        adata.uns.pop("log1p", None)
        sc.pp.normalize_total(adata, target_sum=target_sum)
        sc.pp.log1p(adata, base=base)
        if genes is not None:
            use = A.layers["counts"] if "v3" in genes.get("flavor", "") else None
            sc.pp.highly_variable_genes(adata, use=use, **genes)
        if scale is not None:
            sc.pp.scale(adata, **scale)
        sc.pp.pca(adata, n_comps=COMPONENT_COUNT, svd_solver="arpack", **(pca or {}))
    return adata.obsm["X_pca"]


def make_preprocessed(**steps):
    adata = make_counts()
    preprocess(adata, **steps)
    return adata


def make_clustered(**steps):
    return add_leiden(add_neighbors(make_preprocessed(**steps)), resolution=1.5)


def infer_stages(adata, use_rep="X_pca", **options):
    return infer_preprocessing(read_stored_data(adata), use_rep, n_jobs=1, **options)


def get_rows(pipeline):
    return {name: row.value for name, row in pipeline.list_recipe_rows().items()}


def run_pipeline(adata, pipeline, cell_mask=CELL_MASK):
    return pipeline.apply(load_cells(read_stored_data(adata), pipeline).select(cell_mask))


def assert_same_distances(actual, expected):
    np.testing.assert_allclose(pdist(actual[::3]), pdist(expected[::3]), rtol=2e-3)
