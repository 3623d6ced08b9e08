"""Clusterings of the real datasets whose recipes are known, made by scanpy and igraph.

They take some minutes to make, so they are cached on disk between runs.
"""

import random
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import anndata
import igraph
import numpy as np
import pandas as pd
from anndata import AnnData
from common import get_representation_key, load_dataset
from scipy import sparse

DATASETS = (
    "rnamix",
    "pbmc3k",
    "paul15",
    "zheng_sorted",
    "synovium_harmony",
    "mixology_5cl",
    "zheng_mix8",
    "endocrine",
    "ifnb",
    "k562",
    "melanoma_16k",
)
RESOLUTIONS = (0.2, 0.5, 1.0, 1.5, 2.0)
CLUSTERERS = ("igraph", "leidenalg", "louvain")


class Case(NamedTuple):
    dataset: str
    seed: int
    clusterer: str
    resolution: float
    source: AnnData
    """Every graph and clustering of this dataset and seed."""

    @property
    def name(self) -> str:
        return "louvain" if self.clusterer == "louvain" else "leiden"

    @property
    def truth(self) -> dict[str, object]:
        search = self.source.uns["neighbors"]["params"]
        parameters = {name: search[name] for name in ("use_rep", "n_pcs", "n_neighbors")}
        return parameters | {"resolution": self.resolution}

    def make_adata(self, graph: str = "neighbors") -> AnnData:
        """Return the analyst's object. Another ``graph`` simulates rerunning ``neighbors``."""
        source, column = self.source, f"{self.clusterer}_{self.resolution}"
        stored, record = source.uns[graph], dict(source.uns[column])
        if self.seed % 2:
            record.pop("modularity", None)  # which scanpy stores only since 1.12
        return AnnData(
            obs=pd.DataFrame({self.name: source.obs[column]}),
            obsm=dict(source.obsm),
            obsp={
                kind: source.obsp[stored[f"{kind}_key"]] for kind in ("connectivities", "distances")
            },
            uns={"neighbors": {"params": stored["params"]}, self.name: record},
        )


def iterate_cases(datasets: list[str], seeds: list[int], cache_directory: Path) -> Iterator[Case]:
    cache_directory.mkdir(parents=True, exist_ok=True)
    for dataset in datasets:
        # leidenalg takes a quarter of a minute for each clustering of the largest.
        for seed in seeds[:1] if dataset == "melanoma_16k" else seeds:
            if not (path := cache_directory / f"{dataset}_{seed}.h5ad").exists():
                _cluster_dataset(dataset, seed).write_h5ad(
                    temporary_path := path.with_suffix(".part")
                )
                temporary_path.replace(path)
            source = anndata.read_h5ad(path)
            for clusterer, resolution in product(CLUSTERERS, RESOLUTIONS):
                yield Case(dataset, seed, clusterer, resolution, source)


@cache
def _load_representations(dataset: str) -> AnnData:
    """Return the representations and, if there are counts, a PCA of a quarter of the genes."""
    import scanpy as sc

    adata = load_dataset(dataset)
    representations = dict(adata.obsm)
    if adata.n_vars:
        genes = adata.var["dispersions_norm"].nlargest(adata.var["highly_variable"].sum() // 4)
        representations["X_pca_few_genes"] = sc.pp.pca(adata[:, genes.index].X.copy(), n_comps=50)
    cells = AnnData(obs=pd.DataFrame(index=adata.obs_names.astype(object)), obsm=representations)
    return cells[:5000].copy() if dataset == "k562" else cells


def _cluster_dataset(dataset: str, seed: int) -> AnnData:
    import scanpy as sc

    adata = _load_representations(dataset).copy()
    generator = np.random.default_rng([seed, *dataset.encode()])
    use_rep = get_representation_key(adata)
    n_pcs = int(generator.integers(10, min(40, adata.obsm[use_rep].shape[1]) + 1))
    k, other_k = map(int, generator.choice([10, 15, 20, 30, 50], 2, replace=False))
    search = {"use_rep": use_rep, "n_pcs": n_pcs, "n_neighbors": k}
    other_rep = next(iter([name for name in adata.obsm if "pca" in name and name != use_rep]), 0)
    other_search = {"use_rep": other_rep} if other_rep else {"n_pcs": n_pcs // 2}
    sc.pp.neighbors(adata, **search)
    sc.pp.neighbors(adata, **search | {"n_neighbors": other_k}, key_added="other_k")
    sc.pp.neighbors(adata, **search | other_search, key_added="other_space")
    for resolution in RESOLUTIONS:
        settings = {"resolution": resolution, "random_state": seed}
        for flavor, n_iterations in (("igraph", 2), ("leidenalg", -1)):
            key = f"{flavor}_{resolution}"
            sc.tl.leiden(adata, flavor=flavor, n_iterations=n_iterations, key_added=key, **settings)
        # As sc.tl.louvain: one pass, and no weights unless they are asked for.
        weighted = seed % 2 == 1
        labels = _run_louvain(adata.obsp["connectivities"], resolution, seed, weighted=weighted)
        adata.obs[f"louvain_{resolution}"] = pd.Categorical(map(str, labels))
        adata.uns[f"louvain_{resolution}"] = {"params": settings}
    return adata


def _run_louvain(
    adjacency: sparse.csr_matrix, resolution: float, seed: int, *, weighted: bool
) -> list[int]:
    edges = sparse.triu(adjacency).tocoo()
    graph = igraph.Graph(adjacency.shape[0], np.column_stack([edges.row, edges.col]))
    igraph.set_random_number_generator(random.Random(seed))
    weights = edges.data.tolist() if weighted else None
    return graph.community_multilevel(weights, resolution=resolution).membership
