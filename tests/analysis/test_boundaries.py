"""Boundaries between clusters, against brute force and on known structure."""

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from scipy import sparse
from scipy.stats import power_divergence
from sklearn.metrics import adjusted_rand_score
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    is_same_partition,
    load_clustered_dataset,
    make_adata,
    make_gaussian_groups,
)

import scstab
from scstab import get
from scstab._analyses.boundaries.density import (
    ClusterMoments,
    find_density_minimum,
    measure_boundaries,
    project_on_discriminant,
)
from scstab._analyses.boundaries.merging import merge_by_density
from scstab._core.errors import UnsupportedError
from scstab._core.labels import encode_labels
from scstab._input.geometry import ClusteredGeometry
from scstab._kernels.neighbors import search_neighbors

FAST = {"engine": "fast", **NO_PROGRESS}


def measure_on_knn_graph(coordinates, labels, k=14):
    coordinates = np.asarray(coordinates, np.float32)
    targets, cell_count = search_neighbors(coordinates, k).indices.ravel(), len(coordinates)
    parts = (np.ones(len(targets)), targets, np.arange(cell_count + 1) * k)
    graph = sparse.csr_matrix(parts, (cell_count, cell_count))
    geometry = ClusteredGeometry(coordinates, graph + graph.T)
    return measure_boundaries(encode_labels(labels), geometry)


def list_verdicts(coordinates, labels):
    return list(measure_on_knn_graph(coordinates, labels)["verdict"])


@pytest.mark.parametrize(("sizes", "dimension_count"), [((30, 12), 4), ((6, 9), 20)])
def test_each_cell_is_projected_on_the_discriminant_fitted_without_it(sizes, dimension_count):
    coordinates, sides = make_gaussian_groups(sizes, 2, dimension_count)

    def compute_moments(cell_mask):
        parts = [coordinates[cell_mask & (sides == side)] for side in (0, 1)]
        scatter = sum(np.cov(part.T) * (len(part) - 1) for part in parts)
        return parts[0].mean(axis=0), parts[1].mean(axis=0), scatter

    ridge = 0.1 * np.trace(compute_moments(sides >= 0)[2]) / dimension_count
    expected = []
    for cell in [*range(len(coordinates)), -1]:
        low, high, scatter = compute_moments(np.arange(len(coordinates)) != cell)
        axis = np.linalg.solve(scatter + ridge * np.eye(dimension_count), high - low)
        expected.append((coordinates[cell] - low) @ axis / ((high - low) @ axis))
    moments = [ClusterMoments.fit(coordinates[sides == side]) for side in (0, 1)]
    actual = project_on_discriminant(*moments, coordinates[-1:])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_density_minimum_counts_windows_and_compares_them_by_g_test():
    dense, thin = np.arange(-1, 2, 0.001) + 0.0005, np.arange(0.3, 0.7, 0.004) + 0.0005
    minimum = find_density_minimum(np.r_[dense[abs(dense - 0.5) > 0.2], thin])
    assert minimum == (100, 400)
    statistic = power_divergence(minimum, lambda_="log-likelihood").statistic
    assert minimum.z_score == pytest.approx(np.sqrt(statistic))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("distance", "verdict"), [(0, "not separated"), (1.5, "not separated"), (5, "separated")]
)
def test_two_gaussians_are_separated_only_if_bimodal(distance, verdict, seed):
    coordinates = np.random.default_rng(seed).normal(size=(800, 10))
    coordinates[400:, 0] += distance
    assert list_verdicts(coordinates, coordinates[:, 0] > distance / 2) == [verdict]


def test_high_dimension_neither_creates_nor_hides_separation():
    coordinates = np.random.default_rng(0).normal(size=(300, 400))
    assert list_verdicts(coordinates, np.arange(300) % 2) == ["not separated"]
    coordinates[::2, :50] += 1.3
    assert list_verdicts(coordinates, np.arange(300) % 2) == ["separated"]


def test_chain_of_weakly_connected_clusters_is_one_component():
    coordinates = np.random.default_rng(0).random((20_000, 2)) * [400, 1]
    labels = (coordinates[:, 0] // 80).astype(int)
    boundaries = measure_on_knn_graph(coordinates, labels)
    assert boundaries["connectivity"].max() < 0.01
    assert len(merge_by_density(encode_labels(labels), boundaries).categories) == 1


def test_separation_is_detected_between_finely_clustered_populations():
    coordinates, truth = make_gaussian_groups([400, 300, 200], 4)
    adata = add_leiden(add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"]), resolution=1.8)
    scstab.tl.seed(adata, **FAST)
    assert adata.obs["leiden"].nunique() > 12
    assert adjusted_rand_score(truth, get.merged(adata, by="gaps")) > 0.9


def test_tiny_cluster_has_too_few_cells_and_is_not_merged():
    coordinates, labels = make_gaussian_groups([200, 4], 0)
    boundaries = measure_on_knn_graph(coordinates, labels)
    assert list(boundaries["verdict"]) == ["too few cells"]
    assert len(merge_by_density(encode_labels(labels), boundaries).categories) == 2


def test_duplicate_cells_get_a_verdict():
    coordinates = np.repeat([[0.0, 0], [0, 0], [1, 1]], 10, axis=0)
    table = measure_on_knn_graph(coordinates, np.repeat([0, 1, 2], 10), k=25)
    verdicts = table.set_index(["first", "second"])["verdict"]
    assert verdicts[[(0, 1), (0, 2)]].tolist() == ["not separated", "separated"]


def test_table_agrees_with_the_graph_the_runs_and_the_truth(overclustered):
    adata = overclustered
    table, clusters = get.boundaries(adata), adata.obs["leiden"]
    graph = adata.obsp["connectivities"].toarray()
    destinations = get.partitions(adata).astype(object).groupby(clusters, observed=True)
    destinations = destinations.agg(lambda column: set(column.mode()))
    truth = adata.obs["truth"].groupby(clusters, observed=True).agg(lambda labels: labels.mode()[0])
    for row in table.itertuples():
        first, second = (clusters == row.cluster).to_numpy(), (clusters == row.other).to_numpy()
        lighter = min(graph[first].sum(), graph[second].sum())
        assert row.connectivity == pytest.approx(graph[first][:, second].sum() / lighter, rel=1e-4)
        pairs = list(zip(destinations.loc[row.cluster], destinations.loc[row.other], strict=True))
        lower_bound = np.mean([len(a | b) == 1 for a, b in pairs])  # A tie may go either way.
        assert lower_bound - 1e-9 <= row.mixed <= np.mean([bool(a & b) for a, b in pairs]) + 1e-9
        assert (row.verdict == "separated") == (truth[row.cluster] != truth[row.other])
    assert {"separated", "not separated"} <= set(table["verdict"])
    assert "separated" not in set(get.boundaries(adata, max_density_ratio=0)["verdict"])
    assert set(get.boundaries(adata, annotation="truth")["verdict"]) == {"separated"}


def test_cosine_metric_is_applied_before_measuring():
    """The lengths vary so much that the raw coordinates have no density minimum."""
    directions, truth = make_gaussian_groups([300, 300], 4)
    coordinates = directions * np.exp(np.random.default_rng(0).normal(0, 2, (600, 1)))
    adata = add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"], metric="cosine")
    scstab.tl.seed(add_leiden(adata, resolution=0.2), **FAST)
    assert list(get.boundaries(adata)["verdict"]) == ["separated"]
    assert list_verdicts(coordinates, truth) == ["not separated"]


def test_deleted_graph_is_rebuilt(overclustered):
    expected = get.boundaries(overclustered)
    del overclustered.obsp["connectivities"]
    pd.testing.assert_frame_equal(get.boundaries(overclustered), expected, rtol=0.01)


def reverse_coordinates(adata):
    adata.obsm["X_pca"] = adata.obsm["X_pca"][::-1].copy()
    return adata


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (reverse_coordinates, "'X_pca' has changed"),
        (
            lambda adata: add_neighbors(adata, use=A.obsm["X_pca"], n_neighbors=8),
            "obsp.* has changed",
        ),
        (lambda adata: adata[::2].copy(), "cells have been removed"),
    ],
)
def test_stale_geometry_is_refused(overclustered, modify, message):
    adata = modify(overclustered)
    for function in (get.boundaries, lambda adata: get.merged(adata, by="gaps")):
        with (
            pytest.warns(UserWarning, match="stale"),
            pytest.raises(UnsupportedError, match=message),
        ):
            function(adata)
    with pytest.warns(UserWarning, match="stale"):
        table = get.clusters(adata, by="cluster")
    assert set(table["nearest"]) == set(table["boundary"]) == {""}


def test_cluster_table_has_the_boundary_with_the_highest_connectivity(overclustered):
    boundaries = get.boundaries(overclustered)
    for name, row in get.clusters(overclustered, by="cluster").iterrows():
        adjacent = boundaries[(boundaries["cluster"] == name) | (boundaries["other"] == name)]
        nearest = adjacent.loc[adjacent["connectivity"].idxmax()]
        assert {name, row["nearest"]} == {nearest["cluster"], nearest["other"]}
        assert row["boundary"] == nearest["verdict"]
        assert row["density_ratio"] == nearest["density_ratio"]


def test_invalid_max_density_ratio_is_rejected(overclustered):
    with pytest.raises(ValueError, match="max_density_ratio must be between 0 and 1"):
        get.boundaries(overclustered, max_density_ratio=-1)


def test_components_of_five_cell_lines_are_those_lines():
    adata = load_clustered_dataset("mixology_5cl")
    scstab.tl.seed(add_leiden(adata, resolution=2), **FAST)
    assert adata.obs["leiden"].nunique() > 5
    assert is_same_partition(get.merged(adata, by="gaps"), adata.obs["cell_line"])
