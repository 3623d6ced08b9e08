"""The records of other tools and versions, and columns with identical clusters."""

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from recipe_support import get_saved_recipe, remove_clustering, run_igraph, run_suggested_call
from sklearn.neighbors import kneighbors_graph
from support import (
    NO_PROGRESS,
    add_leiden,
    assert_rejected,
    get_params,
    make_cells,
    run_tool,
    write_and_read,
)

import scstab


@pytest.fixture
def separated():
    """Groups so far apart that resolutions of 0.1 and 0.3 give the same clusters."""
    return make_cells(distance=20, resolution=0.1)


@pytest.mark.parametrize("engine", ["auto", "fast"])
@pytest.mark.parametrize("resolution", [0.5, 1.0, 2.0])
@pytest.mark.parametrize(
    ("record", "weighted"),
    [({"random_state": 0}, False), ({"n_iterations": 100, "threshold": 1e-7}, True)],
    ids=["scanpy", "rapids"],
)
def test_louvain_makes_one_pass(adata, record, weighted, resolution, engine):
    graph = remove_clustering(adata).obsp["connectivities"]
    adata.obs["groups"] = run_igraph(graph, "louvain", resolution, weighted=weighted)
    adata.uns["groups"] = {"params": {"resolution": resolution, **record}}
    run_tool("seed", adata, engine=engine)
    recipe = get_saved_recipe(adata, "groups")[1]
    actual = [
        recipe[parameter] for parameter in ("algorithm", "n_iterations", "resolution", "obsp")
    ]
    assert actual == ["louvain", 1, resolution, "connectivities"]


@pytest.mark.parametrize("resolution", [1.0, [1.0], np.array([0.1, 1.0])], ids=str)
def test_rapids_record_is_read_as_one_pass(adata, resolution):
    adata.uns["neighbors"]["params"]["method"] = "rapids"
    adata.uns["leiden"] = {"params": {"resolution": resolution, "n_iterations": 100}}
    run_tool("seed", adata)
    reproduced, recipe, _ = get_saved_recipe(adata)
    assert (reproduced, recipe["resolution"], recipe["n_iterations"]) == ("approximately", 1, 1)


def test_snapatac2_uses_unweighted_distances(adata):
    adata = remove_clustering(adata)
    del adata.uns["neighbors"], adata.obsp["connectivities"]
    adata.obsp["distances"] = kneighbors_graph(adata.obsm["X_pca"], 50, mode="distance")
    adata.obs["leiden"] = run_igraph(adata.obsp["distances"], "leiden", weighted=False)
    run_tool("seed", adata)
    reproduced, recipe, _ = get_saved_recipe(adata)
    assert (reproduced != "no", recipe["obsp"], recipe["use_weights"]) == (True, "distances", False)


def test_pegasus_graph_and_resolution_are_found(adata):
    adata = remove_clustering(adata)
    adata.obsp = {"W_pca": adata.obsp["connectivities"]}
    adata.uns = {"leiden_resolution": 1.7}
    adata.obs["leiden_labels"] = run_igraph(adata.obsp["W_pca"], "leiden", 1.7) + 1
    run_tool("seed", adata)
    _, recipe, sources = get_saved_recipe(adata, "leiden_labels")
    assert (recipe["obsp"], recipe["resolution"], sources["resolution"]) == (
        "W_pca",
        1.7,
        "recorded",
    )


def test_seurat_columns_are_one_clustering_with_seurat_defaults(adata):
    adata = remove_clustering(adata)
    near = kneighbors_graph(adata.obsm["X_pca"], 20, include_self=True)
    shared = (near @ near.T).tocsr()
    shared.data /= 40 - shared.data
    adata.obsp, adata.uns = {"RNA_nn": near, "RNA_snn": shared}, {}
    adata.obs["seurat_clusters"] = adata.obs["RNA_snn_res.0.8"] = run_igraph(shared, "louvain", 0.8)
    run_tool("seed", adata)
    recipe = get_saved_recipe(adata, "seurat_clusters")[1]
    assert [recipe[parameter] for parameter in ("algorithm", "resolution", "obsp")] == [
        "louvain",
        0.8,
        "RNA_snn",
    ]
    assert (recipe["n_iterations"], recipe["n_starts"], recipe["group_singletons"]) == (
        10,
        10,
        True,
    )
    scstab.tl.set_reference(adata, "seurat_clusters", algorithm="leiden")
    recipe = get_saved_recipe(adata, "seurat_clusters")[1]
    assert (recipe["n_iterations"], recipe["n_starts"]) == (10, 1)


def test_renamed_column_uses_orphaned_record(adata):
    adata.obs["clusters"] = adata.obs.pop("leiden")
    run_tool("seed", adata)
    assert get_saved_recipe(adata, "clusters")[0] == "exactly"


def test_overwritten_record_gets_fitted_resolution(separated):
    add_leiden(separated, resolution=6, out=A.obs["leiden_6"])
    separated.uns["leiden"] = {"params": separated.uns.pop("leiden_6")["params"]}
    with pytest.warns(UserWarning, match="resolution=.* in place of 6"):
        run_tool("seed", separated, "leiden")
    assert scstab.get.summary(separated).loc["seed", "ari_min"] == 1


@pytest.mark.parametrize("engine", ["auto", "fast"])
def test_identical_columns_keep_records_and_copy_is_ambiguous(separated, engine):
    add_leiden(separated, resolution=0.3, out=A.obs["second"])
    separated.obs["copy"] = separated.obs["second"]
    with assert_rejected(separated, "several clusterings: 'leiden', 'second'"):
        run_tool("seed", separated, engine=engine)
    with pytest.warns(UserWarning, match="assumed to be Leiden at resolution 0.1.*'second'"):
        run_tool("seed", separated, "copy", engine=engine)
    assert get_saved_recipe(separated, "copy")[2]["resolution"] == "assumed"
    for name, resolution in {"leiden": 0.1, "second": 0.3, "copy": 0.1}.items():
        run_tool("seed", separated, name, engine=engine)
        assert get_params(separated, f"{name}_stability")["recipe"]["resolution"] == resolution


def test_overwritten_column_uses_record_of_source_column(adata):
    add_leiden(adata, resolution=3, out=A.obs["fine"])
    adata.obs["leiden"] = adata.obs["fine"]
    run_tool("seed", adata)
    (result,) = adata.uns["scstab_references"].values()
    assert result["recipe"]["resolution"] == 3


def test_copy_of_sweep_partition_inherits_unambiguous_recipe(separated):
    separated = remove_clustering(separated)
    scstab.tl.resolution_sweep(
        separated, resolutions=[0.1, 0.3, 8], null=False, n_runs=2, **NO_PROGRESS
    )
    separated.obs["coarse"], separated.obs["fine"] = (
        separated.obs[f"resolution_sweep_{r}"] for r in (0.3, 8)
    )
    run_tool("seed", separated, "fine")
    assert get_saved_recipe(separated, "fine")[1]["resolution"] == 8
    with pytest.warns(UserWarning, match="resolution 0.1.*'resolution_sweep_0.3'"):
        run_tool("seed", separated, "coarse")
    assert get_saved_recipe(separated, "coarse")[0] != "no"


def test_suggested_call_runs_for_several_clusterings(adata):
    add_leiden(adata, resolution=3, out=A.obs["fine"])
    run_suggested_call(adata, None, "several clusterings")
    assert get_params(adata)["reproduced"] == "exactly"


def test_merged_labels_take_coarsest_clustering_that_explains_them(adata):
    add_leiden(adata, resolution=3, out=A.obs["fine"])
    adata.obs["cell_type"] = pd.Categorical(np.where(adata.obs["leiden"] == "0", "B", "T"))
    with assert_rejected(adata, "merges the clusters of 'leiden'"):
        scstab.tl.resolution_sweep(adata, partitions="cell_type")
    run_tool("seed", adata, "cell_type")
    assert list(scstab.get.recipe(adata).index.unique("step")) == ["leiden"]
    assert get_params(adata, "cell_type_stability")["reproduced"] == "exactly"


def test_scanpy_record_with_100_iterations_is_replayed(adata):
    run_tool("seed", add_leiden(adata, n_iterations=100), engine="exact")
    reproduced, recipe, _ = get_saved_recipe(adata)
    assert (reproduced, recipe["n_iterations"]) == ("exactly", 100)


@pytest.mark.parametrize(("modularity_error", "expected"), [(0, 100), (1e-4, 1)])
def test_modularity_separates_scanpy_from_rapids_without_replay(adata, modularity_error, expected):
    add_leiden(adata, n_iterations=100).uns["leiden"]["modularity"] += modularity_error
    run_tool("seed", adata, engine="fast")
    assert get_saved_recipe(adata)[1]["n_iterations"] == expected


@pytest.mark.parametrize("record", [{"resolution": None}, {}], ids=["none", "omitted"])
@pytest.mark.parametrize("seed", range(3))
def test_default_louvain_has_resolution_one_on_stored_graph(adata, record, seed):
    graph = remove_clustering(adata).obsp["connectivities"]
    adata.obs["louvain"] = run_igraph(graph, "louvain", weighted=False, seed=seed)
    adata.uns["louvain"] = {"params": {"random_state": 0, **record}}
    run_tool("seed", adata)
    _, recipe, sources = get_saved_recipe(adata, "louvain")
    assert (recipe["obsp"], recipe["resolution"], sources["resolution"]) == (
        "connectivities",
        1,
        "recorded",
    )


@pytest.mark.parametrize(
    ("column", "label"), [("leiden_0.1", "-1"), ("RNA_snn_res.0.1", "singleton")]
)
def test_unassigned_cells_are_not_scored(separated, column, label, tmp_path):
    labels = separated.obs["leiden"].astype(str)
    expected = set(labels)
    labels.iloc[:6] = label
    remove_clustering(separated).obs[column] = pd.Categorical(labels)
    run_tool("seed", separated)
    adata = write_and_read(separated, tmp_path / "cells.h5ad")
    run_tool("subsample", adata)
    assert set(scstab.get.clusters(adata).index.get_level_values("cluster")) == expected
    assert adata.obs[f"{column}_stability"].isna().equals(adata.obs[column] == label)


@pytest.mark.parametrize("column", ["utag_niche_res=0.5", "nhood_niche_res=0.5", "SCT_nn_res.0.5"])
def test_clustering_column_is_found_by_name(separated, column):
    separated.obs[column] = separated.obs["leiden"]
    run_tool("seed", remove_clustering(separated))
    assert get_saved_recipe(separated, column)[1]["resolution"] == 0.5


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ("seurat_clusters", "lack some of the clustered cells"),
        ("RNA_snn_res.0.5", "lack some of the clustered cells"),
        ("cellcharter_niche", "lack some of the clustered cells"),
        ("kind", "Another clusterer"),
    ],
)
def test_error_suspects_another_clusterer_only_for_unknown_column(adata, column, cause):
    remove_clustering(adata).obs[column] = np.arange(adata.n_obs) % 4
    with assert_rejected(adata, f"clustering of anything.*{cause}"):
        run_tool("seed", adata, column)
