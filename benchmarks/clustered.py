"""Clustered datasets that keep their expression: simulated single populations, and labelled ones.

Normalisation, gene selection, scaling and Harmony are scanpy's. PCA, the neighbour search and
Leiden are scstab's compiled ones, since scanpy's would take minutes over so many datasets. Set
SCSTAB_CACHE to a directory to preprocess each dataset only once.
"""

import os
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from labelled import CYTOF_CELL_COUNT, LABEL_COLUMNS, WITHOUT_COUNTS, read_dataset
from scipy import sparse

from scstab._core.labels import to_numbered_categorical
from scstab._kernels.graph import Graph, build_umap_graph
from scstab._kernels.leiden import run_leiden
from scstab._kernels.neighbors import search_neighbors
from scstab._kernels.principal_components import compute_pca

GENE_COUNT, BATCH_COUNT, NEIGHBOR_COUNT = 4_000, 3, 15


class NullDesign(NamedTuple):
    """One population, whose genes are independent given a cell's depth and batch."""

    dispersion: float
    """The median over genes. 0 is Poisson."""
    depth: int
    """The median total count of a cell."""
    depth_spread: float
    """The standard deviation of the log total counts."""
    cell_count: int
    batches: Literal["none", "uncorrected", "harmony"]
    scaled: bool
    seed: int

    @property
    def name(self) -> str:
        return "_".join(map(str, self))


def list_null_designs(first_seed: int) -> list[NullDesign]:
    """Return 24 designs: each kind of counts at three sizes, of which one has batches."""
    sizes = [(300, 1_000, 5_000), (500, 2_000, 3_000), (300, 1_500, 20_000), (700, 1_000, 3_000)]
    designs: list[NullDesign] = []
    for index, counts in enumerate(product((0.0, 0.4), (1_000, 10_000), (0.15, 0.6))):
        batches = ("none", ("uncorrected", "harmony")[index % 2 ^ index // 4], "none")
        for position, cell_count in enumerate(sizes[(index + index // 4) % 4]):
            scaled, seed = (index // 2 + position) % 2 == 0, first_seed + len(designs)
            designs.append(NullDesign(*counts, cell_count, batches[position], scaled, seed))
    return designs


def simulate_counts(design: NullDesign) -> AnnData:
    generator = np.random.default_rng(design.seed)
    batch_count = 1 if design.batches == "none" else BATCH_COUNT
    batches = generator.integers(batch_count, size=design.cell_count)
    shares = generator.lognormal(0, 1.6, GENE_COUNT)
    shares = shares * generator.lognormal(0, 0.25, (batch_count, GENE_COUNT))
    shares /= shares.sum(axis=1, keepdims=True)
    depths = design.depth * generator.lognormal(0, design.depth_spread, design.cell_count)
    dispersions = design.dispersion * generator.lognormal(0, 0.7, GENE_COUNT)
    blocks = []
    for cells in np.array_split(np.arange(design.cell_count), -(-design.cell_count // 1_000)):
        means = depths[cells, None] * shares[batches[cells]]
        if design.dispersion:
            means *= generator.gamma(1 / dispersions, dispersions, means.shape)
        blocks.append(sparse.csr_matrix(generator.poisson(means), dtype=np.float32))
    obs = pd.DataFrame(index=pd.RangeIndex(design.cell_count).astype(str))
    if batch_count > 1:
        obs["batch"] = pd.Categorical(batches.astype(str))
    return AnnData(sparse.vstack(blocks, format="csr"), obs)


def preprocess_counts(adata: AnnData, *, scaled: bool, batch: str | None = None) -> AnnData:
    """Log-normalise, and add 50 PCs of 2,000 scaled variable genes or 30 of the unscaled ones."""
    import scanpy as sc

    sc.pp.normalize_total(adata, target_sum=1e4 if scaled else None)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(2000, adata.n_vars))
    selected = adata.X[:, adata.var["highly_variable"].to_numpy()]
    if scaled:
        selected = sc.pp.scale(selected.toarray(), max_value=10)
    adata.obsm["X_pca"] = compute_pca(selected, 50 if scaled else 30)
    if batch:
        sc.pp.harmony_integrate(adata, batch=f"obs.{batch}", out="obsm.X_pca_harmony", rng=0)
        adata.obsm["X_pca"] = adata.obsm.pop("X_pca_harmony").astype(np.float32)
    return add_graph(adata)


def add_graph(adata: AnnData) -> AnnData:
    """Store the graph of ``X_pca`` as ``sc.pp.neighbors`` does."""
    neighbors = search_neighbors(adata.obsm["X_pca"], NEIGHBOR_COUNT - 1)
    starts = np.arange(adata.n_obs + 1) * (NEIGHBOR_COUNT - 1)
    parts = neighbors.distances.ravel(), neighbors.indices.ravel().astype(np.int32), starts
    adata.obsp["distances"] = sparse.csr_matrix(parts, (adata.n_obs, adata.n_obs))
    adata.obsp["connectivities"] = build_umap_graph(neighbors).to_sparse().sorted_indices()
    parameters = {"n_neighbors": NEIGHBOR_COUNT, "method": "umap", "metric": "euclidean"}
    adata.uns["neighbors"] = {
        "connectivities_key": "connectivities",
        "distances_key": "distances",
        "params": parameters | {"use_rep": "X_pca"},
    }
    return adata


def add_clusters(adata: AnnData, resolution: float, seed: int = 0) -> AnnData:
    matrix = adata.obsp["connectivities"]
    edges = matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32), matrix.data
    graph = Graph(*edges, np.zeros(adata.n_obs, np.float32))
    clusters = run_leiden(graph, resolution, n_iterations=2, seed=seed)
    adata.obs["leiden"] = to_numbered_categorical(clusters.astype(int))
    return adata


def load_cached(name: str, prepare: Callable[[], AnnData]) -> AnnData:
    if "SCSTAB_CACHE" not in os.environ:
        return prepare()
    path = Path(os.environ["SCSTAB_CACHE"]) / f"clustered_{name}.h5ad"
    if not path.exists():
        prepare().write_h5ad(path)
    return anndata.read_h5ad(path)


def load_null(design: NullDesign) -> AnnData:
    batch = "batch" if design.batches == "harmony" else None
    return load_cached(
        design.name,
        lambda: preprocess_counts(simulate_counts(design), scaled=design.scaled, batch=batch),
    )


def _prepare_labelled(name: str, scaled: bool) -> AnnData:
    adata = read_dataset(name)
    adata.obs["known"] = adata.obs[LABEL_COLUMNS[name]]
    if name not in WITHOUT_COUNTS:
        return preprocess_counts(
            adata, scaled=scaled, batch="condition" if name == "ifnb" else None
        )
    if name == "cytof_160k":
        labelled = np.flatnonzero(adata.obs["known"].notna())
        adata = adata[np.random.default_rng(0).choice(labelled, CYTOF_CELL_COUNT, replace=False)]
        adata = adata.copy()
        adata.obsm["X_pca"] = compute_pca(adata.X, 30)
    coordinates = np.asarray(adata.obsm.get("X_pca_harmony", adata.obsm["X_pca"]), np.float32)
    prepared = AnnData(adata.X, adata.obs, adata.var, obsm={"X_pca": coordinates})
    prepared.raw = adata.raw and adata.raw.to_adata()
    return add_graph(prepared)


def load_labelled_expression(name: str, *, scaled: bool) -> AnnData:
    """Return a dataset of ``LABEL_COLUMNS``, with its known labels in ``obs["known"]``."""
    return load_cached(f"{name}_{scaled}", lambda: _prepare_labelled(name, scaled))
