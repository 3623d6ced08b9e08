"""Write a fixture with the installed scstab: ``python make.py NAME``.

``NAME.h5ad`` gets every kind of result, from generated data. ``NAME.json`` gets the tables that the
same release read from it. Fixtures are never rewritten: a new format version adds new ones.
"""

import json
import sys
from pathlib import Path

import anndata
import numpy as np
import scanpy as sc
from anndata.acc import A
from scipy import sparse

import scstab

CELL_COUNT, GENE_COUNT = 90, 16


def make_clustered_cells():
    generator = np.random.default_rng(0)
    population = np.arange(CELL_COUNT) % 3
    coordinates = generator.normal(size=(CELL_COUNT, 4)) + 2.5 * np.eye(4)[population]
    counts = generator.poisson(generator.uniform(0.2, 4, (3, GENE_COUNT))[population])
    adata = anndata.AnnData(sparse.csr_matrix(np.log1p(counts), dtype=np.float32))
    adata.obsm = {"X_pca": coordinates.astype(np.float32), "X_umap": coordinates[:, :2]}
    adata.obs["truth"], adata.obs["donor"] = population, np.arange(CELL_COUNT) % 2
    sc.pp.neighbors(adata, n_neighbors=8, use=A.obsm["X_pca"])
    sc.tl.leiden(adata, resolution=1.5, flavor="igraph", n_iterations=2)
    return adata


def add_results(adata):
    scstab.tl.resolution(adata, resolutions=[0.3], progress=False)
    scstab.tl.subsample(adata, n_runs=2, progress=False)
    scstab.tl.leave_out(adata, groupby="donor", progress=False)
    scstab.tl.compare(adata, partitions="truth")
    if hasattr(scstab.tl, "markers"):  # since format version 2
        scstab.tl.markers(adata)
    scstab.tl.snc(adata, local=True)
    scstab.tl.resolution_sweep(adata, resolutions=[0.3, 1.5], n_runs=5, progress=False)


def read_tables(adata):
    names = {"runs", "cells", "clusters", "recipe", "snc", "sweep", "markers"}
    tables = {name: getattr(scstab.get, name)(adata) for name in names & {*scstab.get.__all__}}
    return {
        name: json.loads(table.reset_index().to_json(orient="split", index=False))
        for name, table in sorted(tables.items())
    }


if __name__ == "__main__":
    cells = make_clustered_cells()
    add_results(cells)
    cells.write_h5ad(f"{sys.argv[1]}.h5ad")
    Path(f"{sys.argv[1]}.json").write_text(json.dumps(read_tables(cells)) + "\n")
