"""Fit a recipe from the labels where the record is missing or wrong."""

import warnings
from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from recipe_support import get_saved_recipe, remove_clustering, run_igraph, run_suggested_call
from scipy import sparse
from sklearn.cluster import KMeans
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    ignore_library_warnings,
    load_clustered_dataset,
    make_adata,
    make_gaussian_groups,
    read_dataset,
    run_tool,
)

import scstab
from scstab._reference import search
from scstab.tl._labels import resolve_reference

TRUTH = {"use_rep": "X_pca", "n_pcs": 7, "n_neighbors": 20, "resolution": 1.5}


@cache
def make_overlapping_cells():
    coordinates, _ = make_gaussian_groups([300, 250, 200, 150, 100], 2.5, n_dimensions=16)
    adata = add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"], n_pcs=7, n_neighbors=20)
    return add_leiden(adata, resolution=TRUTH["resolution"])


@pytest.fixture(params=["as recorded", "with no modularity"])
def overlapping(request):
    adata = make_overlapping_cells().copy()
    if request.param == "with no modularity":
        adata.uns["leiden"].pop("modularity", None)
    return adata


def recover_with_one_warning(adata, match, **options):
    with pytest.warns(UserWarning, match=match) as caught:
        run_tool("seed", adata, **options)
    assert len(caught) == 1
    run_tool("resolution", adata, **options)
    return get_saved_recipe(adata)


@pytest.mark.parametrize("engine", ["auto", "fast"])
def test_recipe_is_fitted_from_labels_and_coordinates(engine):
    adata = anndata.concat([make_overlapping_cells()])
    reproduced, recipe, sources = recover_with_one_warning(
        adata, "Fitted from the labels.*n_pcs=7", engine=engine
    )
    assert (reproduced, recipe["n_pcs"], sources["n_pcs"]) == ("approximately", 7, "fitted")
    for parameter in ("n_neighbors", "resolution"):
        assert 1 / 1.5 <= recipe[parameter] / TRUTH[parameter] <= 1.5
    assert "recorded" not in sources.values()
    assert not adata.obsp


def test_n_pcs_is_fitted_on_subset_of_clusters(monkeypatch):
    monkeypatch.setattr(search, "_SEARCH_CELL_COUNT", 400)
    assert (
        recover_with_one_warning(anndata.concat([make_overlapping_cells()]), "Fitted")[1]["n_pcs"]
        == 7
    )


def test_fit_excludes_display_embeddings_and_memberships():
    coordinates, _ = make_gaussian_groups([200, 200, 200], 2.5, n_dimensions=6)
    adata = add_leiden(
        add_neighbors(make_adata(coordinates, "X_scVI"), use=A.obsm["X_scVI"], metric="cosine")
    )
    adata = anndata.concat([adata])
    codes, generator = adata.obs["leiden"].cat.codes, np.random.default_rng(0)
    memberships = np.eye(codes.max() + 1)[codes] + generator.uniform(
        0, 0.05, (600, codes.max() + 1)
    )
    adata.obsm.update(
        {"X_pca": generator.normal(size=(600, 6)), "soft": memberships, "X_umap": coordinates}
    )
    _, recipe, _ = recover_with_one_warning(adata, "use_rep='X_scVI'")
    assert (recipe["use_rep"], recipe["metric"]) == ("X_scVI", "cosine")
    del adata.obsm["X_scVI"]
    with assert_rejected(adata, "not a Leiden clustering.*'X_pca'"):
        run_tool("seed", adata)


@pytest.mark.parametrize(
    "rerun_options", [{"n_pcs": 16}, {"n_neighbors": 60}, {"use_rep": "X_other"}], ids=str
)
def test_original_graph_is_fitted_after_neighbors_is_rerun(overlapping, rerun_options):
    overlapping.obsm["X_other"] = overlapping.obsm["X_pca"][:, ::-1].copy()
    add_neighbors(
        overlapping, **{"use_rep": "X_pca", "n_pcs": 7, "n_neighbors": 20} | rerun_options
    )
    ((parameter, value),) = rerun_options.items()
    _, recipe, sources = recover_with_one_warning(
        overlapping, f"{parameter}=.* in place of {value!r}", engine="fast"
    )
    assert [recipe[parameter] for parameter in ("use_rep", "n_pcs", "resolution")] == [
        "X_pca",
        7,
        1.5,
    ]
    assert 1 / 1.5 <= recipe["n_neighbors"] / TRUTH["n_neighbors"] <= 1.5
    assert [parameter for parameter in TRUTH if sources[parameter] == "recorded"] == ["resolution"]


def test_failed_replay_detects_replaced_graph():
    adata = make_overlapping_cells().copy()
    adata.uns["leiden"].pop("modularity", None)
    add_neighbors(adata, use=A.obsm["X_pca"], n_pcs=7, n_neighbors=21)
    _, _, sources = recover_with_one_warning(adata, "A replay of its record returns other labels")
    assert sources["n_neighbors"] != "recorded"


def test_failed_leidenalg_replay_emits_no_warning():
    adata = add_leiden(make_overlapping_cells().copy(), flavor="leidenalg", n_iterations=-1)
    adata.uns["leiden"].pop("modularity", None)
    adata.uns["leiden"]["params"]["random_state"] = 1
    run_tool("seed", adata)
    assert get_saved_recipe(adata)[0] == "approximately"


def test_stated_parameters_are_fixed_during_fit():
    adata = anndata.concat([make_overlapping_cells()])
    with pytest.warns(UserWarning, match="n_pcs=7"):
        scstab.tl.set_reference(adata, n_neighbors=18, resolution=1.45)
    _, recipe, sources = get_saved_recipe(adata)
    assert [recipe[parameter] for parameter in ("n_neighbors", "resolution", "n_pcs")] == [
        18,
        1.45,
        7,
    ]
    assert (sources["n_neighbors"], sources["n_pcs"]) == ("stated", "fitted")


def test_unidentified_parameters_are_assumed_defaults():
    coordinates, truth = make_gaussian_groups([60, 60, 60], 30)
    adata = make_adata(coordinates, leiden=pd.Categorical(truth.astype(str)))
    _, recipe, sources = recover_with_one_warning(adata, "Assumed.*n_pcs=10.*n_neighbors=15")
    assert [recipe[parameter] for parameter in ("n_pcs", "metric", "n_neighbors")] == [
        10,
        "euclidean",
        15,
    ]
    assert {sources[parameter] for parameter in ("n_pcs", "metric", "n_neighbors")} == {"assumed"}


def test_resolution_is_refitted_after_clusters_are_dropped():
    coordinates, _ = make_gaussian_groups([100] * 10, 30)
    adata = add_leiden(
        add_neighbors(make_adata(coordinates[:, :10] * 1.0), use=A.obsm["X_pca"]), resolution=2
    )
    subset = adata[adata.obs["leiden"].isin(["0", "1"])].copy()
    reproduced, recipe, sources = recover_with_one_warning(subset, "resolution=.* in place of 2")
    assert (reproduced, sources["resolution"]) == ("approximately", "fitted")
    assert recipe["resolution"] < 1
    assert scstab.get.summary(subset).loc["seed", "ari_min"] == 1


def test_lineage_subset_gets_lower_resolution():
    adata = add_neighbors(
        load_clustered_dataset("synovium_harmony"),
        use=A.obsm["X_pca_harmony"],
        n_pcs=16,
        n_neighbors=20,
    )
    codes = add_leiden(adata, resolution=0.2, random_state=4).obs["leiden"].cat.codes.to_numpy()
    largest = np.bincount(codes).argmax()
    edge_counts = np.bincount(codes[adata.obsp["connectivities"][codes == largest].indices])
    subset = adata[np.isin(codes, np.argsort(-edge_counts)[:2])].copy()
    recover_with_one_warning(subset, "Cells were removed.*in place of 0.2")
    assert scstab.get.summary(subset).loc["seed", "ari_median"] > 0.95


def test_dropped_cells_mark_induced_subgraph(overlapping):
    subset = overlapping[np.random.default_rng(0).uniform(size=1000) > 0.05].copy()
    _, recipe, _ = recover_with_one_warning(subset, "Cells were removed")
    assert {parameter: recipe[parameter] for parameter in TRUTH} == TRUTH
    assert resolve_reference(subset, "leiden", "auto", 1).reference.is_induced_subgraph
    assert not resolve_reference(overlapping, "leiden", "auto", 1).reference.is_induced_subgraph


@pytest.mark.parametrize("engine", ["auto", "fast"])
@pytest.mark.parametrize("renumbered", [False, True])
def test_manual_merge_warns_or_raises(overlapping, engine, renumbered):
    first, second = overlapping.obs["leiden"].value_counts().index[:2]
    labels = overlapping.obs["leiden"].astype(str).replace(first, second)
    overlapping.obs["leiden"] = pd.factorize(labels)[0] if renumbered else labels
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises((UserWarning, ValueError)) as raised,
    ):
        run_tool("seed", overlapping, engine=engine)
    assert str(raised.value).startswith(("'leiden' is", "'leiden' merges"))


def test_matching_modularity_keeps_resolution_of_coarse_run():
    coordinates, _ = make_gaussian_groups([200, 200], 30)
    adata = add_leiden(add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"]), resolution=0.2)
    adata.obs["leiden"] = pd.Categorical(["0"] * 400)
    adata.uns["leiden"]["modularity"] = 1 - 0.2
    run_tool("seed", adata, engine="fast")
    assert (get_saved_recipe(adata)[1]["resolution"], get_saved_recipe(adata)[2]["resolution"]) == (
        0.2,
        "recorded",
    )


def test_kmeans_is_rejected_and_suggested_call_runs():
    adata = make_overlapping_cells().copy()
    adata.obs["kmeans"] = KMeans(7, n_init=1, random_state=0).fit_predict(adata.obsm["X_pca"])
    with pytest.warns(UserWarning, match="is not reproduced"):
        run_suggested_call(adata, "kmeans", r"not a Leiden clustering.*would move \d+% .*k-means")
    run_tool("seed", adata, "kmeans")
    assert get_saved_recipe(adata, "kmeans")[0] == "no"


def test_error_suggests_storing_adjacency(adata):
    shuffled = np.random.default_rng(0).permutation(adata.n_obs)
    graph = adata.obsp["connectivities"][shuffled][:, shuffled]
    with assert_rejected(
        add_leiden(adata, adjacency=graph), "adjacency= that is not in .obsp.*CPM"
    ):
        run_tool("seed", adata)
    adata.obsp["custom"] = graph
    run_tool("seed", adata)
    assert (get_saved_recipe(adata)[0], get_saved_recipe(adata)[1]["obsp"]) == ("exactly", "custom")


def test_error_suggests_standard_pipeline_if_only_umap_is_stored(adata):
    stripped = anndata.AnnData(np.ones((400, 60)), adata.obs, obsm={"X_umap": adata.obsm["X_umap"]})
    with assert_rejected(stripped, r"pipeline='standard'\)$"):
        run_tool("seed", stripped)
    stripped = anndata.AnnData(obs=adata.obs, obsm=stripped.obsm)
    with ignore_library_warnings():
        run_suggested_call(stripped, None, "only 'X_umap'")
    assert get_saved_recipe(stripped)[1]["use_rep"] == "X_umap"


def test_reruns_share_seeds_with_seed_control(adata):
    reruns = resolve_reference(adata, "leiden", "fast", 1).reruns
    scstab.tl.seed(adata, engine="fast", **NO_PROGRESS)
    seeds = scstab.get.runs(adata).query("perturbation == 'control'")["seed"]
    assert list(reruns)[1:] == list(seeds[: len(reruns) - 1])
    assert len(reruns) > 1


@pytest.mark.parametrize("name", ["pbmc3k", "paul15"])
@pytest.mark.parametrize(("n_pcs", "k"), [(23, 15), (36, 50)])
def test_n_pcs_is_fitted_on_real_data(name, n_pcs, k):
    adata = add_leiden(add_neighbors(load_clustered_dataset(name), n_pcs=n_pcs, n_neighbors=k))
    stripped = anndata.AnnData(obs=adata.obs[["leiden"]], obsm={"X_pca": adata.obsm["X_pca"]})
    assert recover_with_one_warning(stripped, "Fitted")[1]["n_pcs"] == n_pcs


def test_later_graph_with_equal_fit_is_assumed():
    coordinates, _ = make_gaussian_groups([150, 150], 20)
    adata = add_leiden(add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"]), resolution=0.1)
    add_neighbors(adata, use=A.obsm["X_pca"], n_neighbors=50).uns["leiden"].pop("modularity", None)
    run_tool("seed", adata, engine="fast")
    _, recipe, sources = get_saved_recipe(adata)
    assert (recipe["n_neighbors"], sources["n_neighbors"]) == (50, "assumed")


@pytest.mark.parametrize("rerun_options", [{"metric": "cosine"}, {"use_rep": "X_other"}], ids=str)
def test_later_graph_is_not_reported_as_recorded_for_louvain(rerun_options):
    adata = remove_clustering(make_overlapping_cells().copy())
    adata.obs["louvain"] = run_igraph(adata.obsp["connectivities"], "louvain", 1.5, weighted=False)
    adata.uns["louvain"] = {"params": {"resolution": 1.5, "random_state": 0}}
    noise = np.random.default_rng(0).normal(0, 0.1, adata.obsm["X_pca"].shape)
    adata.obsm["X_other"] = (adata.obsm["X_pca"] + noise)[:, :7].astype(np.float32)
    add_neighbors(adata, **{"use_rep": "X_pca", "n_pcs": 7, "n_neighbors": 20} | rerun_options)
    with warnings.catch_warnings(record=True, action="always"):  # A fitted recipe warns.
        run_tool("seed", adata)
    (parameter,) = rerun_options
    assert get_saved_recipe(adata, "louvain")[2][parameter] in ("assumed", "fitted")


def test_fit_does_not_densify_sparse_obsm(adata, monkeypatch):
    adata.obsm["peaks"] = sparse.random(adata.n_obs, 2000, 1e-2, "csr", "f4", 0)
    to_array, dense_sizes = sparse.csr_matrix.toarray, [0]

    def record_size(matrix, *arguments, **options):
        dense_sizes.append(matrix.shape[0] * matrix.shape[1])
        return to_array(matrix, *arguments, **options)

    monkeypatch.setattr(sparse.csr_matrix, "toarray", record_size)
    with assert_rejected(adata, "No clustering in this object"):
        run_tool("seed", adata, "donor")
    assert max(dense_sizes) < adata.n_obs * 2000


def test_unrecorded_louvain_keeps_stored_graph():
    adata = read_dataset("ifnb")
    sc.pp.filter_genes(adata, min_cells=20)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=1000)
    sc.pp.pca(adata, n_comps=30)
    graph = add_neighbors(adata).obsp["connectivities"]
    for seed in range(6):
        adata.obs["louvain"] = run_igraph(graph, "louvain", weighted=False, seed=seed)
        with pytest.warns(UserWarning, match="resolution="):
            reference = resolve_reference(adata, "louvain", "auto", 1).reference
        assert reference.recipe.obsp == "connectivities", seed
