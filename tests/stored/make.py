"""Write a fixture with the installed scstab: ``python make.py NAME``.

``NAME.h5ad`` gets every kind of result, from generated data. ``refitted_NAME.h5ad`` gets runs that
rerun the preprocessing, Harmony and a subclustering. Each ``.json`` gets the tables that the same
release read. Fixtures are never rewritten: a new format version adds new ones.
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
    scstab.tl.markers(adata)
    scstab.tl.snc(adata, local=True)
    scstab.tl.resolution_sweep(adata, resolutions=[0.3, 1.5], n_runs=5, progress=False)
    scstab.tl.grid_search(adata, n_pcs=[3, 4], n_neighbors=[8], n_clusters=3, progress=False)


def make_refitted_result():
    generator, indices = np.random.default_rng(0), np.arange(2 * CELL_COUNT)
    log_means = generator.normal(0.5, 0.7, (4, 4 * GENE_COUNT))[indices % 4]
    log_means += generator.normal(0, 0.3, (3, 4 * GENE_COUNT))[indices % 3]
    counts = generator.poisson(np.exp(log_means))
    adata = anndata.AnnData(sparse.csr_matrix(counts, dtype=np.float32))
    adata.obs["donor"] = np.array(list("ABC"))[indices % 3]
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=50)
    sc.pp.pca(adata, n_comps=6)
    sc.pp.harmony_integrate(adata, A.obs["donor"], rng=0)
    sc.pp.neighbors(adata, n_neighbors=8, use=A.obsm["pca_harmony"])
    options = {"flavor": "igraph", "n_iterations": 2}
    sc.tl.leiden(adata, resolution=0.3, **options)
    sc.tl.leiden(adata, restrict_to=("leiden", ["0"]), out=A.obs["fine"], **options)
    adata.obs["cell_type"] = adata.obs["fine"].map("type {}".format)
    scstab.tl.subsample(adata, "cell_type", n_runs=3, progress=False)
    scstab.tl.integration_seed(adata, "cell_type", n_runs=2, progress=False)
    return adata


def write_fixture(adata, name, readers):
    adata.write_h5ad(f"{name}.h5ad")
    tables = {reader: getattr(scstab.get, reader)(adata).reset_index() for reader in readers}
    records = {
        reader: json.loads(table.to_json(orient="split", index=False))
        for reader, table in tables.items()
    }
    Path(f"{name}.json").write_text(json.dumps(records) + "\n")


if __name__ == "__main__":
    cells = make_clustered_cells()
    add_results(cells)
    readers = ["runs", "cells", "clusters", "recipe"]
    write_fixture(cells, sys.argv[1], [*readers, "snc", "sweep", "markers", "grid_search"])
    write_fixture(make_refitted_result(), f"refitted_{sys.argv[1]}", readers)
