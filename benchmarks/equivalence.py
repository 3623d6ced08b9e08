"""Compare the kernels' Leiden with igraph's on the same graph, over many seeds.

On large data the kernels reorder the cells for memory locality, and visit them in random sweeps.
This shows whether that changes the partitions. "igraph, other seeds" is the seed control.

python benchmarks/equivalence.py [--seeds N] [DATASET ...]
"""

import argparse
import random
from itertools import combinations, product

import igraph
import numpy as np
from common import get_representation_key, load_dataset
from scipy import sparse

from scstab._kernels.graph import Graph, build_umap_graph, induce_subgraph
from scstab._kernels.leiden import compute_locality_order, run_leiden
from scstab._kernels.neighbors import search_neighbors
from scstab.metrics import ari

DATASETS = ("pbmc3k", "melanoma_16k", "generated_40k", "resampled_40k", "cytof_160k")


def convert_to_igraph(graph: Graph) -> igraph.Graph:
    edges = sparse.triu(graph.to_sparse())
    pairs, weights = np.column_stack([edges.row, edges.col]), edges.data.tolist()
    return igraph.Graph(graph.n_nodes, pairs, edge_attrs={"weight": weights})


def cluster_with_igraph(graph: igraph.Graph, seed: int) -> np.ndarray:
    random.seed(seed)
    return np.array(graph.community_leiden("modularity", "weight", n_iterations=2).membership)


def cluster_with_kernels(graph: Graph, order: np.ndarray, seeds: range) -> list[np.ndarray]:
    ordered, inverse = induce_subgraph(graph, order), np.argsort(order)
    return [run_leiden(ordered, 1.0, n_iterations=2, seed=seed)[inverse] for seed in seeds]


def compare_clusterers(name: str, n_seeds: int) -> None:
    adata = load_dataset(name)
    graph = build_umap_graph(
        search_neighbors(adata.obsm[get_representation_key(adata)], 14, n_jobs=None)
    )
    igraph_graph, seeds = convert_to_igraph(graph), range(n_seeds)
    igraph_partitions = [cluster_with_igraph(igraph_graph, seed) for seed in range(2 * n_seeds)]
    reference = igraph_partitions[:n_seeds]
    for method, partitions in {
        "igraph": reference,
        "igraph, other seeds": igraph_partitions[n_seeds:],
        "kernels, input order": cluster_with_kernels(graph, np.arange(graph.n_nodes), seeds),
        "kernels, locality order": cluster_with_kernels(
            graph, compute_locality_order(graph), seeds
        ),
    }.items():
        modularities = [igraph_graph.modularity(labels.tolist(), "weight") for labels in partitions]
        cluster_counts = [labels.max() + 1 for labels in partitions]
        within_ari = np.mean([ari(*pair) for pair in combinations(partitions, 2)])
        igraph_ari = np.mean([ari(a, b) for a, b in product(partitions, reference) if a is not b])
        print(
            f"{name:15}{method:25}"
            f"modularity {np.mean(modularities):.4f} ± {np.std(modularities):.4f}, "
            f"{np.mean(cluster_counts):4.1f} ± {np.std(cluster_counts):.1f} clusters, "
            f"ARI {within_ari:.3f} between seeds, {igraph_ari:.3f} with igraph",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", metavar="DATASET", default=DATASETS)
    parser.add_argument("--seeds", type=int, default=15)
    arguments = parser.parse_args()
    for dataset in arguments.datasets:
        compare_clusterers(dataset, arguments.seeds)
