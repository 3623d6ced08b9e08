"""The misfit and the modularity, against igraph and scanpy."""

import anndata
import igraph
import numpy as np
import pytest
import scanpy as sc
from anndata.acc import A
from scipy import sparse
from sklearn.neighbors import KNeighborsTransformer
from support import add_leiden, add_neighbors, run_tool

import scstab
from scstab._kernels.graph import graph_from_sparse
from scstab._kernels.misfit import ClusterConnections
from scstab._reference.statistics import identify_modularity_weighting


@pytest.mark.parametrize("seed", range(5))
def test_misfit_join_and_split_gains_match_igraph_modularity(seed):
    generator, n, resolution = np.random.default_rng(seed), 40, 0.5 + seed / 2
    weights = np.triu(generator.uniform(size=(n, n)) * (generator.uniform(size=(n, n)) < 0.3), 1)
    weights = (weights + weights.T).astype(np.float32).astype(float)
    graph = igraph.Graph.Weighted_Adjacency(weights.tolist(), mode="undirected")
    labels, other = generator.permutation(np.arange(n) % 4), generator.integers(0, 3, n)

    def compute_gain(changed, at=resolution):
        before, after = (
            graph.modularity(codes.tolist(), "weight", at) for codes in (labels, changed)
        )
        return after - before

    best = np.array(
        [
            max(
                compute_gain(np.where(np.arange(n) == cell, cluster, labels))
                for cluster in set(labels[weights[cell] > 0]) - {labels[cell]}
            )
            for cell in range(n)
        ]
    )
    per_strength = best * weights.sum() / 2 / weights.sum(axis=1)
    connections = ClusterConnections(graph_from_sparse(sparse.csr_matrix(weights)), labels)
    assert connections.compute_misfit(resolution) == ((best > 0).sum(), (per_strength > -0.3).sum())
    joins = [np.where(labels == a, b, labels) for a in range(4) for b in range(a)]
    assert max(compute_gain(codes, connections.min_resolution) for codes in joins) == pytest.approx(
        0, abs=1e-7
    )
    splits = [np.where((labels == a) & (other == b), 4, labels) for a in range(4) for b in range(3)]
    assert connections.compute_split_gain(other, resolution) == pytest.approx(
        max(0, *map(compute_gain, splits)), abs=1e-7
    )


@pytest.mark.parametrize("use_weights", [True, False])
@pytest.mark.parametrize(
    ("flavor", "preset"),
    [
        ("igraph", sc.Preset.ScanpyV1),
        ("leidenalg", sc.Preset.ScanpyV1),
        ("networkit", sc.Preset.ScanpyV1),
        ("igraph", sc.Preset.ScanpyV2Preview),
    ],
)
def test_modularity_matches_scanpy_on_asymmetric_graph_with_self_loops(flavor, preset, use_weights):
    pytest.importorskip(flavor)
    graph = sparse.csr_matrix(sparse.random(60, 60, 0.1, rng=0) + sparse.eye(60))
    adata = anndata.AnnData(shape=(60, 0), obsp={"graph": graph})
    with sc.settings.override(preset=preset):
        add_leiden(
            adata, flavor=flavor, use=A.obsp["graph"], resolution=1.5, use_weights=use_weights
        )
    codes, expected = adata.obs["leiden"].cat.codes.to_numpy(), adata.uns["leiden"]["modularity"]
    weighting = "weighted" if use_weights and flavor != "leidenalg" else "unweighted"
    assert identify_modularity_weighting(graph, codes, 1.5, expected) == weighting
    assert identify_modularity_weighting(graph, np.roll(codes, 1), 1.5, expected) is None


def test_gauss_graph_with_self_loops_is_confirmed(adata):
    transformer = KNeighborsTransformer(n_neighbors=15)
    add_leiden(add_neighbors(adata, use=A.obsm["X_pca"], method="gauss", transformer=transformer))
    assert adata.obsp["connectivities"].diagonal().min() == pytest.approx(1)
    run_tool("seed", adata, engine="fast")
    assert tuple(scstab.get.recipe(adata).loc["n_neighbors"]) == (15, "recorded")
