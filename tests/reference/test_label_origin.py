"""Labels that were edited, overwrote their clusters, or have several possible sources."""

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from recipe_support import get_saved_recipe, remove_clustering, run_igraph
from sklearn.neighbors import kneighbors_graph
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    make_adata,
    make_cells,
    make_gaussian_groups,
    to_plain_values,
    write_and_read,
)

import scstab
from scstab import get
from scstab._core.labels import encode_labels
from scstab._kernels.misfit import Misfit
from scstab._reference.statistics import RerunStatistics
from scstab._reference.steps import find_edited_cells

OPTIONS = {"n_runs": 3, "n_jobs": 1, **NO_PROGRESS}


@pytest.fixture
def named():
    """Five separated clusters, of which ``cell_type`` merges two."""
    adata = make_cells(distance=8, resolution=0.3)
    names = {"0": "T", "1": "T", "2": "B", "3": "NK", "4": "DC"}
    adata.obs["cell_type"] = adata.obs["leiden"].astype(str).map(names)
    assert adata.obs["cell_type"].notna().all()
    return adata


def get_recovered_counts(adata):
    return get.clusters(adata, by="cluster")["n_recovered"].to_dict()


@pytest.mark.parametrize(
    ("engine", "has_modularity", "expected"),
    [("fast", True, "approximately"), ("auto", True, "exactly"), ("auto", False, "exactly")],
)
def test_misfit_overrules_neither_replay_nor_modularity(
    adata, monkeypatch, engine, has_modularity, expected
):
    add_leiden(adata, resolution=1.5)
    if not has_modularity:
        del adata.uns["leiden"]["modularity"]
    monkeypatch.setattr(RerunStatistics, "misfit", Misfit(900, 1000))
    scstab.tl.set_reference(adata, engine=engine)
    reproduced, recipe, sources = get_saved_recipe(adata)
    assert (reproduced, recipe["resolution"], sources["resolution"]) == (expected, 1.5, "recorded")


def test_recorded_modularity_does_not_confirm_cpm_resolution(adata):
    add_leiden(adata, resolution=0.01, objective_function="CPM")
    with pytest.warns(UserWarning, match="in place of 0.01"):
        scstab.tl.set_reference(adata)
    assert get_saved_recipe(adata)[2]["resolution"] == "fitted"


def test_replay_is_exact_where_c_long_has_32_bits(adata, monkeypatch):
    class NarrowRandomState(np.random.RandomState):
        def tomaxint(self):
            return int(self.randint(1 << 31))

    get_limits = np.iinfo
    add_leiden(adata, resolution=3)
    monkeypatch.setattr(np.random, "RandomState", NarrowRandomState)
    monkeypatch.setattr(np, "iinfo", lambda name: get_limits("i4" if str(name) == "long" else name))
    scstab.tl.set_reference(adata)
    assert get_saved_recipe(adata)[0] == "exactly"


def test_phenograph_louvain_has_resolution_1_and_21_starts(adata):
    nearest = kneighbors_graph(adata.obsm["X_pca"], 30)
    shared = (nearest @ nearest.T).multiply(nearest).tocsr()
    shared.data /= 60 - shared.data
    adata.obsp, adata.uns = {"pheno_jaccard_ig": (shared + shared.T) / 2}, {}
    del adata.obs["leiden"]
    adata.obs["pheno_louvain"] = run_igraph(adata.obsp["pheno_jaccard_ig"], "louvain")
    scstab.tl.set_reference(adata)
    _, recipe, sources = get_saved_recipe(adata, "pheno_louvain")
    assert (recipe["resolution"], sources["resolution"], recipe["n_starts"]) == (1, "inferred", 21)


def test_renamed_louvain_column_uses_its_orphaned_record(adata):
    graph = remove_clustering(adata).obsp["connectivities"]
    codes = run_igraph(graph, "louvain", 0.6, weighted=False)
    adata.obs["state"] = [f"state {code}" for code in codes]
    adata.uns["louvain"] = {"params": {"resolution": 0.6, "random_state": 0}}
    scstab.tl.set_reference(adata, "state")
    recipe = get_saved_recipe(adata, "state")[1]
    assert (recipe["algorithm"], recipe["resolution"]) == ("louvain", 0.6)


@pytest.mark.parametrize("seed", range(20))
def test_edited_cells_equal_brute_force(seed):
    generator = np.random.default_rng(seed)
    partition = generator.integers(-1, 5, 60)
    codes = np.where(generator.random(60) < 0.4, generator.integers(-1, 5, 60), partition // 2)
    labels = encode_labels(np.where(codes < 0, np.nan, codes))
    cells = pd.DataFrame({"label": codes, "cluster": partition})[codes >= 0]
    pair_sizes = cells.groupby(["label", "cluster"])["label"].transform("size")
    cluster_sizes = cells.groupby("cluster")["label"].transform("size")
    follows = (pair_sizes > cluster_sizes / 2) & (cells["cluster"] >= 0)
    is_explained = follows & (follows.groupby(cells["label"]).transform("mean") > 0.5)
    expected = list(cells.index[~is_explained])
    assert list(np.flatnonzero(find_edited_cells(labels, partition))) == expected


@pytest.mark.parametrize("column", ["cell_type", "leiden"])
def test_edited_cells_are_counted_and_not_scored(named, column, tmp_path):
    labels = named.obs.pop("cell_type")
    is_edited = np.zeros(400, bool)
    for source, target, count in (("DC", "pDC", 10), ("T", "B", 30)):
        cells = np.flatnonzero((labels == source) & ~is_edited)[:count]
        labels.iloc[cells], is_edited[cells] = target, True
    named.obs[column] = labels
    with pytest.warns(UserWarning, match="40 cells.*manual edits.*no verdict on 'pDC'"):
        scstab.tl.subsample(named, column, **OPTIONS)
    adata = write_and_read(named, tmp_path / "cells.h5ad")
    scstab.tl.seed(adata, column, **OPTIONS)  # with no second warning

    table = get.clusters(adata, by="cluster")
    assert not table.attrs["stale"]
    assert set(get.summary(adata).index) == {"subsample", "seed"}
    assert table["size"].to_dict() == labels[~is_edited].value_counts().to_dict()
    assert get.runs(adata)["ari"].min() == 1
    assert get.cells(adata)["confidence"].isna().tolist() == is_edited.tolist()
    assert "pDC" not in set(get.merged(adata).dropna())
    for text in (get.findings(adata)[0], get.methods(adata)):
        assert "40 cells" in text
        assert "no verdict on 'pDC'" in text
    assert get.recipe(adata)["value"].xs("resolution", level="item").tolist() == [0.3]


def test_further_edit_makes_result_stale(named):
    named.obs.loc[named.obs_names[:5], "cell_type"] = "doublet"
    with pytest.warns(UserWarning, match="5 cells"):
        scstab.tl.seed(named, "cell_type", **OPTIONS)
    named.obs.loc[named.obs_names[5], "cell_type"] = "doublet"
    with pytest.warns(UserWarning, match="cell_type"):
        assert get.clusters(named).attrs["stale"]
    with pytest.warns(UserWarning, match="6 cells"):
        scstab.tl.seed(named, "cell_type", **OPTIONS)
    assert get.clusters(named, by="cluster")["size"].sum() == 394


def test_error_names_the_edits_and_their_limit(named):
    named.obs.loc[named.obs_names[:41], "cell_type"] = "doublet"
    with assert_rejected(named, r"41 cells \(10.2%\).*'leiden'.*at most 10% may be edited by hand"):
        scstab.tl.seed(named, "cell_type")


@pytest.mark.parametrize(
    ("has_modularity", "message"), [(True, "a replay restored"), (False, "name merged clusters")]
)
def test_overwritten_column_scores_as_separate_column(named, has_modularity, message):
    overwritten = named.copy()
    overwritten.obs["leiden"] = overwritten.obs.pop("cell_type")
    if not has_modularity:
        del overwritten.uns["leiden"]["modularity"]
    scstab.tl.subsample(named, "cell_type", **OPTIONS)
    with pytest.warns(UserWarning, match=message):
        scstab.tl.subsample(overwritten, **OPTIONS)
    assert get_recovered_counts(overwritten) == dict.fromkeys(["B", "DC", "NK", "T"], 3)
    assert to_plain_values(get.partitions(overwritten).to_numpy()) == to_plain_values(
        get.partitions(named).to_numpy()
    )
    assert message in get.methods(overwritten)


def test_renamed_clusters_of_a_subset_are_not_taken_as_merged(adata):
    adata.obs["leiden"] = adata.obs["leiden"].cat.rename_categories("state {}".format)
    adata = adata[10:].copy()
    with pytest.warns(UserWarning, match="Cells were removed"):
        scstab.tl.set_reference(adata)
    assert "steps" not in adata.uns["scstab_references"]["leiden"]


def test_equal_sources_are_named_and_the_choice_is_assumed(named, tmp_path):
    add_leiden(named, resolution=2, out=A.obs["fine"])
    sentence = "assumed to be 'leiden', although 'fine' would explain it equally well"
    with pytest.warns(UserWarning, match=sentence):
        scstab.tl.seed(named, "cell_type", **OPTIONS)
    adata = write_and_read(named, tmp_path / "cells.h5ad")
    recipe = get.recipe(adata).loc["leiden"]
    assert tuple(recipe.loc["resolution"]) == (0.3, "assumed")
    assert tuple(recipe.loc["alternatives"]) == ("fine", "assumed")
    assert sentence in get.methods(adata)

    scstab.tl.set_reference(adata, "cell_type", steps=["fine"])
    scstab.tl.seed(adata, "cell_type", **OPTIONS)
    assert tuple(get.recipe(adata).loc["fine", "resolution"]) == (2, "recorded")
    assert "equally" not in get.methods(adata)


def test_copy_of_the_source_column_is_no_alternative(named):
    named.obs["leiden_copy"] = named.obs["leiden"]
    scstab.tl.seed(named, "cell_type", **OPTIONS)
    assert tuple(get.recipe(named).loc["leiden", "resolution"]) == (0.3, "recorded")


def test_subclustering_in_a_deleted_object_is_fitted():
    coordinates, truth = make_gaussian_groups([80] * 5, 4)
    coordinates[truth == 3] += 50
    coordinates[truth == 4] -= 50
    adata = add_neighbors(make_adata(coordinates), use=A.obsm["X_pca"])
    add_leiden(adata, resolution=0.02)
    assert adata.obs["leiden"].nunique() == 3
    lineage = add_neighbors(adata[truth < 3].copy(), use=A.obsm["X_pca"], n_neighbors=10)
    labels = pd.Series("other", adata.obs_names)
    labels.update("subtype " + add_leiden(lineage, resolution=0.3).obs["leiden"].astype(str))
    adata.obs["cell_type"] = labels
    scstab.tl.subsample(adata, "cell_type", **OPTIONS)
    assert "Step 2, 'cell_type' (3 clusters, 240 cells" in get.methods(adata)
    assert get_recovered_counts(adata) == dict.fromkeys(labels, 3)
    sources = get.recipe(adata).loc["cell_type", "source"]
    assert set(sources[["resolution", "n_neighbors", "obsp"]]) <= {"fitted", "assumed"}
