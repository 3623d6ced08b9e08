"""Labels made by naming, merging and subclustering, scored through every step."""

import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from scipy import sparse
from sklearn.metrics import adjusted_rand_score
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    draw_all_plots,
    to_plain_values,
    write_and_read,
)
from zarr.storage import MemoryStore

import scstab
from scstab import get

SUBTYPES = ["B", "mono", "T1", "T2", "T3"]


def make_counts():
    """Return B cells, monocytes and three T subtypes, which differ only in 40 weaker genes."""
    generator = np.random.default_rng(0)
    subtype = generator.permutation(np.repeat(range(5), [150, 150, 100, 100, 100]))
    log_means = np.tile(generator.normal(0, 0.5, 200), (5, 1))
    log_means[:, :60] += generator.normal(0, 1, (3, 60))[[0, 1, 2, 2, 2]]
    log_means[2:, 60:100] += generator.normal(0, 0.9, (3, 40))
    counts = sparse.csr_matrix(generator.poisson(np.exp(log_means[subtype])), dtype=np.float32)
    obs = pd.DataFrame(
        {"subtype": np.take(SUBTYPES, subtype), "donor": generator.choice(["a", "b"], 600)},
        index=[f"cell{index}" for index in range(600)],
    )
    adata = anndata.AnnData(counts, obs.astype("category"), layers={"counts": counts.copy()})
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return adata


def cluster_cells(adata, n_comps, resolution):
    sc.pp.highly_variable_genes(adata, n_top_genes=120)
    sc.pp.pca(adata, n_comps=n_comps)
    return add_leiden(add_neighbors(adata), resolution=resolution)


def name_clusters(clusters, names):
    return pd.crosstab(clusters, names).idxmax(axis=1)[clusters].set_axis(clusters.index)


@pytest.fixture(scope="module")
def _lineages():
    """Two PCs tell the three lineages apart, but not the T subtypes."""
    adata = cluster_cells(make_counts(), n_comps=2, resolution=0.02)
    assert adata.obs["leiden"].nunique() == 3
    adata.obsm["X_umap"] = adata.obsm["X_pca"].copy()
    t_cells = cluster_cells(adata[adata.obs["subtype"].str.startswith("T")].copy(), 6, 0.3)
    labels = name_clusters(adata.obs["leiden"], adata.obs["subtype"]).astype(object)
    labels.update(name_clusters(t_cells.obs["leiden"], t_cells.obs["subtype"]))
    adata.obs["cell_type"] = labels.astype("category")
    assert set(labels) == set(SUBTYPES)
    return adata, t_cells


@pytest.fixture
def two_objects(_lineages):
    return tuple(adata.copy() for adata in _lineages)


@pytest.fixture
def restricted():
    adata = cluster_cells(make_counts(), n_comps=8, resolution=0.01)
    t_cluster = adata.obs["leiden"][adata.obs["subtype"] == "T1"].mode()[0]
    add_leiden(adata, restrict_to=("leiden", [t_cluster]), resolution=0.3, out=A.obs["fine"])
    adata.obs["cell_type"] = name_clusters(adata.obs["fine"], adata.obs["subtype"]).astype(
        "category"
    )
    assert adata.obs["leiden"].nunique() < adata.obs["cell_type"].nunique() == 5
    return adata


def list_steps(adata, key="cell_type"):
    return list(get.recipe(adata, key).index.unique("step"))


def test_merged_clusters_equal_annotation_of_same_runs(adata):
    adata.obs["lineage"] = adata.obs["leiden"].map(lambda label: "AB"[int(label) % 2])
    for reference in ("leiden", "lineage"):
        scstab.tl.stability(adata, reference, snc=False, **NO_PROGRESS)
    assert list_steps(adata, "lineage") == ["leiden"]
    published = get.clusters(adata, "lineage")
    assert to_plain_values(published) == to_plain_values(
        get.clusters(adata, "leiden", annotation="lineage")
    )
    assert set(get.partitions(adata, "lineage").stack().dropna()) == {"A", "B"}


@pytest.mark.parametrize("reference", ["cell_type", "fine"])
def test_restrict_to_steps_are_inferred_and_rerun(restricted, reference):
    scstab.tl.stability(restricted, reference, snc=False, **NO_PROGRESS)
    recipe = get.recipe(restricted)["value"]
    assert recipe.xs("resolution", level="item").to_dict() == {"leiden": 0.01, "fine": 0.3}
    table = get.clusters(restricted, by="cluster")
    assert table["size"].to_dict() == restricted.obs[reference].value_counts().to_dict()
    assert table["reproducible"].all()


def test_perturbation_reaches_subclustering_step(restricted):
    parent_count = add_leiden(restricted.copy(), resolution=0.0001).obs["leiden"].nunique()
    scstab.tl.resolution(restricted, "cell_type", resolutions=[0.0001, 0.011], **NO_PROGRESS)
    assert get.runs(restricted)["n_clusters"].iloc[:2].tolist() == [parent_count, 5]


def test_cached_graphs_give_the_same_partitions(restricted, monkeypatch):
    cached = scstab.tl.subsample(restricted, "cell_type", n_runs=3, copy=True, **NO_PROGRESS)
    monkeypatch.setattr("scstab._execute.preprocessing._MAX_CACHED_VALUES", 0)
    scstab.tl.subsample(restricted, "cell_type", n_runs=3, **NO_PROGRESS)
    assert get.partitions(cached, controls=True).equals(get.partitions(restricted, controls=True))


def test_three_levels_are_inferred(restricted):
    parent = restricted.obs["fine"][restricted.obs["subtype"] == "T2"].mode()[0]
    add_leiden(restricted, restrict_to=("fine", [parent]), resolution=1, out=A.obs["finest"])
    restricted.obs["final"] = restricted.obs["finest"].cat.rename_categories("type {}".format)
    scstab.tl.seed(restricted, "final", **NO_PROGRESS)
    assert list_steps(restricted, "final") == ["leiden", "fine", "finest"]
    assert get.runs(restricted)["n_clusters"].min() > 5


def test_second_object_is_rerun_from_saved_file_alone(two_objects, tmp_path):
    adata, t_cells = two_objects
    before = to_plain_values(t_cells)
    scstab.tl.set_reference(adata, "cell_type", steps=["leiden", (t_cells[::-1].copy(), "leiden")])
    reloaded = write_and_read(adata, tmp_path / "cells.h5ad")
    for cells in (adata, reloaded):
        scstab.tl.stability(cells, "cell_type", snc=False, **NO_PROGRESS)
    assert to_plain_values(get.runs(reloaded)) == to_plain_values(get.runs(adata))
    assert to_plain_values(t_cells) == before

    recipe = get.recipe(write_and_read(reloaded, MemoryStore()))["value"]
    assert recipe.xs("n_comps", level="item").to_dict() == {"leiden": 2, "leiden_2": 6}
    assert get.clusters(adata).xs("subsample", level=1)["recovery_rate"].min() >= 0.8
    assert "Step 2" in get.methods(adata)
    assert draw_all_plots(adata)
    scstab.report(adata, tmp_path / "report.html")


def test_second_object_run_equals_scanpy_rerun_of_both_levels(two_objects):
    adata, t_cells = two_objects
    scstab.tl.set_reference(adata, "cell_type", steps=["leiden", (t_cells, "leiden")])
    scstab.tl.subsample(adata, "cell_type", n_runs=1, fraction=0.6, **NO_PROGRESS)
    actual = get.partitions(adata).iloc[:, 0].dropna()
    cells = cluster_cells(adata[actual.index].copy(), 2, 0.02)
    is_t_cell = cells.obs["cell_type"].str.startswith("T")
    lineage = cluster_cells(cells[name_clusters(cells.obs["leiden"], is_t_cell)].copy(), 6, 0.3)
    expected = cells.obs["leiden"].astype(object)
    expected.update("T" + lineage.obs["leiden"].astype(str))
    assert adjusted_rand_score(actual, name_clusters(expected, cells.obs["cell_type"])) > 0.97


def test_second_object_without_expression_in_parent_keeps_its_coordinates(two_objects):
    adata, t_cells = two_objects
    bare = anndata.AnnData(obs=adata.obs, obsm=adata.obsm, obsp=adata.obsp, uns=adata.uns)
    scstab.tl.set_reference(bare, "cell_type", steps=["leiden", (t_cells, "leiden")])
    scstab.tl.subsample(bare, "cell_type", n_runs=3, **NO_PROGRESS)
    assert "n_comps" not in get.recipe(bare).index.unique("item")
    assert get.clusters(bare)["recovery_rate"].min() == 1
    assert "300 cells on fixed coordinates" in get.findings(bare)[0]


def test_fixed_embedding_is_reported_for_first_step_only(stated):
    scstab.tl.subsample(stated, "cell_type", n_runs=2, embed="fixed", **NO_PROGRESS)
    assert get.recipe(stated)["value"].xs("n_comps", level="item").to_dict() == {"leiden_2": 6}
    assert "step 1 kept the stored coordinates" in get.methods(stated)
    assert "In step 1, the runs held the coordinates fixed" in get.findings(stated)[0]


def test_second_object_with_inherited_coordinates_follows_parent(restricted):
    t_cells = restricted[restricted.obs["cell_type"].str.startswith("T")].copy()
    add_leiden(add_neighbors(t_cells, n_neighbors=10), resolution=0.2)
    labels = restricted.obs["cell_type"].astype(object)
    labels.update("T" + t_cells.obs["leiden"].astype(str))
    restricted.obs["final"] = labels
    scstab.tl.set_reference(restricted, "final", steps=["leiden", (t_cells, "leiden")])
    scstab.tl.stability(restricted, "final", snc=False, **NO_PROGRESS)
    assert get.recipe(restricted)["value"].xs("n_neighbors", level="item").tolist() == [15, 10]
    assert get.clusters(restricted, by="cluster")["reproducible"].all()


def test_vanished_lineage_is_absent_and_others_are_scored(two_objects):
    adata, t_cells = two_objects
    adata.obs["sort"] = np.where(adata.obs_names.isin(t_cells.obs_names), "T", "other")
    scstab.tl.set_reference(adata, "cell_type", steps=["leiden", (t_cells, "leiden")])
    scstab.tl.leave_out(adata, "cell_type", groupby="sort", embed="fixed", **NO_PROGRESS)
    table = get.clusters(adata).droplevel("perturbation")
    assert set(table["n_absent"]) == set(table["n_recovered"]) == {1}
    assert set(table["vanishes_with"].filter(like="T")) == {"T"}


def test_edited_and_missing_labels_are_not_scored(restricted):
    labels = restricted.obs["cell_type"].astype(object)
    labels.iloc[:4], labels.iloc[4:60] = "doublet", None
    restricted.obs["cell_type"] = labels
    with pytest.warns(UserWarning, match="4 cells.*'doublet'"):
        scstab.tl.seed(restricted, "cell_type", **NO_PROGRESS)
    table = get.clusters(restricted, by="cluster")
    assert set(table.index[table["reproducible"]]) == set(table.index) == set(SUBTYPES)
    assert list(np.flatnonzero(get.cells(restricted)["confidence"].isna())) == list(range(60))


def test_compare_names_external_partition_by_published_labels(restricted):
    halves = restricted.obs["subtype"].astype(str) + restricted.obs["donor"].astype(str)
    scstab.tl.compare(restricted, "cell_type", partitions=halves.rename("colleague"))
    expected = name_clusters(halves, restricted.obs["cell_type"])
    assert list(get.partitions(restricted)["custom_colleague"]) == list(expected)
    scstab.tl.seed(restricted, "cell_type", **NO_PROGRESS)
    assert list(get.summary(restricted).index) == ["seed", "custom"]


@pytest.mark.parametrize(
    ("make_steps", "message"),
    [
        (lambda t_cells: ["leiden"], "(?s)do not explain 'cell_type'.*'leiden'.*'standard'"),
        (
            lambda t_cells: ["leiden", (t_cells[:150].copy(), "leiden")],
            "Step 2, 'leiden', is not a sub",
        ),
        (lambda t_cells: ["leiden", "donor"], "Step 2, 'donor', is not a sub"),
        (lambda t_cells: ["leiden", (t_cells, "missing")], "steps='missing' is not a column"),
        (lambda t_cells: [(t_cells, "leiden")], "parent first"),
        (lambda t_cells: [], "parent first"),
    ],
)
def test_invalid_steps_are_rejected(two_objects, make_steps, message):
    adata, t_cells = two_objects
    with assert_rejected(adata, message):
        scstab.tl.set_reference(adata, "cell_type", steps=make_steps(t_cells))


def test_second_object_with_other_cell_names_is_rejected(two_objects):
    adata, t_cells = two_objects
    t_cells.obs_names = t_cells.obs_names + "-1"
    with assert_rejected(adata, "Step 2, 'leiden', has 300 cells that adata lacks"):
        scstab.tl.set_reference(adata, "cell_type", steps=["leiden", (t_cells, "leiden")])


def test_subclusters_copied_from_second_object_ask_for_that_object(two_objects):
    adata, t_cells = two_objects
    adata.obs["t_leiden"] = t_cells.obs["leiden"]
    with assert_rejected(adata, r"Step 2, 't_leiden'.*\(subset_adata, 't_leiden'\)"):
        scstab.tl.stability(adata, "cell_type")


def test_labels_that_no_clustering_explains_name_steps_and_standard_pipeline(two_objects):
    with assert_rejected(two_objects[0], r"(?s)steps=.*pipeline='standard'"):
        scstab.tl.stability(two_objects[0], "cell_type")


def test_sweep_rejects_labels_with_steps(restricted):
    scstab.tl.set_reference(restricted, "cell_type")
    with assert_rejected(restricted, "several clusters or subclusters"):
        scstab.tl.resolution_sweep(restricted, partitions="cell_type")


def test_stated_parameters_of_restricted_step_are_kept(restricted):
    parent = restricted.obs["leiden"][restricted.obs["fine"].str.contains(",")].iloc[0]
    scstab.tl.set_reference(restricted, "fine", restrict_to=("leiden", [parent]), resolution=0.31)
    scstab.tl.seed(restricted, "cell_type", **NO_PROGRESS)
    assert tuple(get.recipe(restricted).loc["fine", "resolution"]) == (0.31, "stated")


def test_steps_with_recipe_parameters_are_rejected(restricted):
    with assert_rejected(restricted, "each step has its own"):
        scstab.tl.set_reference(restricted, "cell_type", steps=["leiden", "fine"], resolution=1)


@pytest.fixture
def stated(two_objects):
    adata, t_cells = two_objects
    scstab.tl.set_reference(adata, "cell_type", steps=["leiden", (t_cells, "leiden")])
    return adata


def test_stated_steps_are_kept_after_labels_are_merged(stated):
    stated.obs["leiden_unrelated"] = stated.obs["cell_type"].cat.codes.astype(str)
    stated.obs["cell_type"] = stated.obs["cell_type"].astype(str).replace({"T2": "T1"})
    scstab.tl.seed(stated, "cell_type", **NO_PROGRESS)
    assert list_steps(stated) == ["leiden", "leiden_2"]
    assert get.clusters(stated, by="cluster")["reproducible"].all()


def test_set_reference_does_not_erase_second_object(stated):
    with assert_rejected(stated, "it has steps"):
        scstab.tl.set_reference(stated, "cell_type", use_rep="X_pca")
    scstab.tl.set_reference(stated, "cell_type")
    scstab.tl.seed(stated, "cell_type", **NO_PROGRESS)
    assert list_steps(stated) == ["leiden", "leiden_2"]


@pytest.mark.parametrize("cells", [slice(None, None, -1), slice(0, 500)])
def test_second_object_must_be_stated_again_for_other_cells(stated, cells):
    adata = stated[cells].copy()
    with assert_rejected(adata, "stated for other cells.*steps="):
        scstab.tl.seed(adata, "cell_type")


def test_runs_of_replaced_second_object_are_dropped(stated, two_objects):
    scstab.tl.subsample(stated, "cell_type", n_runs=2, **NO_PROGRESS)
    t_cells = cluster_cells(two_objects[1], 5, 0.3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not follow the clusters")
        scstab.tl.set_reference(stated, "cell_type", steps=["leiden", (t_cells, "leiden")])
    scstab.tl.seed(stated, "cell_type", **NO_PROGRESS)
    assert list(get.summary(stated).index) == ["seed"]


def test_parameter_stated_after_scoring_replaces_saved_step(restricted):
    scstab.tl.seed(restricted, "cell_type", **NO_PROGRESS)
    parent = restricted.obs["leiden"][restricted.obs["fine"].str.contains(",")].iloc[0]
    scstab.tl.set_reference(restricted, "fine", restrict_to=("leiden", [parent]), resolution=0.31)
    scstab.tl.seed(restricted, "cell_type", **NO_PROGRESS)
    assert tuple(get.recipe(restricted).loc["fine", "resolution"]) == (0.31, "stated")


def test_sibling_restrict_to_columns_are_both_inferred(restricted):
    is_b_cell = restricted.obs["cell_type"] == "B"
    parent = restricted.obs["leiden"][is_b_cell].iloc[0]
    add_leiden(restricted, restrict_to=("leiden", [parent]), resolution=1, out=A.obs["fine_b"])
    labels = restricted.obs["cell_type"].astype(str)
    restricted.obs["final"] = labels.mask(is_b_cell, "B " + restricted.obs["fine_b"].astype(str))
    scstab.tl.seed(restricted, "final", **NO_PROGRESS)
    assert set(list_steps(restricted, "final")) == {"leiden", "fine", "fine_b"}


def test_restrict_to_on_merged_clusters_is_inferred(restricted):
    is_t_cell = restricted.obs["fine"].str.contains(",")
    restricted.obs["coarse"] = pd.Categorical(np.where(is_t_cell, "T", "other"))
    add_leiden(restricted, restrict_to=("coarse", ["T"]), resolution=0.3, out=A.obs["fine"])
    scstab.tl.seed(restricted, "cell_type", **NO_PROGRESS)
    assert list_steps(restricted) == ["leiden", "fine"]


def test_restrict_to_in_second_object_is_rejected(two_objects):
    adata, t_cells = two_objects
    add_leiden(t_cells, restrict_to=("leiden", ["0"]), resolution=1, out=A.obs["fine"])
    with assert_rejected(adata, "Step 2, 'fine', cannot be rerun in its own object.*third object"):
        scstab.tl.set_reference(adata, "cell_type", steps=["leiden", (t_cells, "fine")])
