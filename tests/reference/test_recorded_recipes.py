"""Recover a recipe from scanpy's records, and check it by replay."""

import warnings

import anndata
import legibility
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from recipe_support import recover_entry
from support import (
    KEY,
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_params,
    get_partition,
    ignore_library_warnings,
    is_same_partition,
    load_clustered_dataset,
    make_adata,
    preprocess,
    read_dataset,
    run_tool,
)

import scstab

DEFAULT_PERTURBATIONS = {"resolution", "representation", "subsample", "n_neighbors"}
FLAVORS = [{"flavor": "igraph", "n_iterations": 2}, {"flavor": "leidenalg", "n_iterations": -1}]


@pytest.mark.parametrize(
    ("name", "cell_count", "flavor"),
    [
        ("pbmc3k", None, FLAVORS[0]),
        ("pbmc3k", 900, FLAVORS[1]),  # On all cells each leidenalg call takes seconds.
        ("synovium_harmony", None, FLAVORS[0]),
    ],
    ids=str,
)
def test_default_call_replays_scanpy_on_real_data(name, cell_count, flavor):
    if cell_count is None:
        adata = load_clustered_dataset(name)
    else:
        adata = add_neighbors(preprocess(read_dataset(name)[:cell_count].copy()))
    add_leiden(adata, **flavor)
    scstab.tl.stability(adata, engine="exact", **NO_PROGRESS)
    scstab.tl.seed(adata, engine="exact", **NO_PROGRESS)
    assert get_params(adata)["reproduced"] == "exactly"
    runs = scstab.get.runs(adata)
    np.testing.assert_allclose(adata.obsm[KEY].mean(), runs["rand"], atol=1e-5)
    replayed = runs[runs["perturbation"].isin(["resolution", "seed"])]
    assert len(replayed) == 9
    for run, row in replayed.iterrows():
        setting = {
            row["parameter"]: float(row["value"])
            if row["parameter"] == "resolution"
            else row["seed"]
        }
        expected = add_leiden(adata, out=A.obs["rerun"], **flavor, **setting).obs["rerun"]
        assert list(get_partition(adata, run)) == list(expected), run


@pytest.mark.parametrize("flavor", ["igraph", "leidenalg"])
@pytest.mark.parametrize(
    "options",
    [
        {"random_state": 7, "resolution": 1.7},
        {"n_iterations": 1, "resolution": 2},
        {"n_iterations": -1, "resolution": 2.5, "use_weights": False},
        {"resolution": 2.5, "use_weights": False},
        {"resolution": 2.5, "directed": False},
    ],
)
def test_leiden_options_are_recovered_exactly(adata, flavor, options):
    del adata.obs["leiden"], adata.uns["leiden"]
    add_neighbors(adata, use=A.obsm["X_pca"], n_pcs=6, n_neighbors=9, key_added="other")
    options = {"flavor": flavor, "neighbors_key": "other", **options}
    add_leiden(adata, out=A.obs["clusters"], **options)
    scstab.tl.seed(adata, n_runs=1, random_state=40, engine="exact", **NO_PROGRESS)
    stored = get_params(adata, "clusters_stability")
    assert stored["reproduced"] == "exactly"
    assert [stored["recipe"][parameter] for parameter in ("obsp", "n_pcs", "n_neighbors")] == [
        "other_connectivities",
        6,
        9,
    ]
    expected = add_leiden(adata, out=A.obs["rerun"], **options | {"random_state": 41}).obs["rerun"]
    assert is_same_partition(get_partition(adata, "seed_41", "clusters_stability"), expected)


def test_each_parameter_has_source(adata):
    scstab.tl.set_reference(adata, n_iterations=2)
    sources = adata.uns["scstab_references"]["leiden"]["recipe_source"]
    expected = {
        "resolution": "recorded",
        "n_pcs": "inferred",
        "flavor": "inferred",
        "n_iterations": "stated",
    }
    assert expected.items() <= sources.items()


def test_renamed_copy_uses_record_of_identical_column(adata):
    adata.obs["cell_state"] = adata.obs["leiden"].cat.rename_categories(
        lambda name: f"state {name}"
    )
    assert recover_entry(adata, "cell_state")["reproduced"] == "exactly"


def test_resolution_is_read_from_column_name(adata):
    add_leiden(adata, resolution=2.5, out=A.obs["leiden_res2.5"])
    del adata.uns["leiden_res2.5"]
    scstab.tl.seed(adata, "leiden_res2.5", **NO_PROGRESS)
    stored = get_params(adata, "leiden_res2.5_stability")
    assert (stored["reproduced"], stored["recipe"]["resolution"]) == ("exactly", 2.5)


def test_saved_recipe_is_rechecked_after_graph_changes(scored):
    add_neighbors(scored, use=A.obsm["X_pca"], n_pcs=2)
    with pytest.warns(UserWarning, match="n_pcs=10 in place of 2"):
        run_tool("seed", scored)


def test_unreproduced_stated_recipe_is_flagged_in_every_output(adata, tmp_path):
    with pytest.warns(UserWarning, match="is not reproduced"):
        scstab.tl.set_reference(adata, use_rep="X_pca", n_pcs=2)
    run_tool("seed", adata)
    scstab.report(adata, tmp_path / "report.html")
    assert list(scstab.get.summary(adata)["reproduced"]) == ["no"]
    assert "did not reproduce" in scstab.get.methods(adata)
    assert "not reproduce" in (tmp_path / "report.html").read_text()
    assert "not reproduced" in legibility.words(scstab.pl.agreement(adata, show=False))


@pytest.mark.parametrize("flavor", FLAVORS, ids=lambda options: options["flavor"])
def test_dropped_cluster_warns_once_and_adds_controls(flavor):
    adata = add_leiden(load_clustered_dataset("synovium_harmony"), **flavor)
    adata = adata[adata.obs["leiden"] != "5"].copy()
    with pytest.warns(
        UserWarning, match=r"approximately.*connectivities.*ARI.*clusters against"
    ) as caught:
        scstab.tl.stability(adata, **NO_PROGRESS)
    assert len(caught) == 1
    scstab.tl.seed(adata, **NO_PROGRESS)
    summary = scstab.get.summary(adata)
    assert len(summary) == 5
    assert summary["control_ari_median"].notna().all()


@pytest.mark.parametrize("engine", ["auto", "exact", "fast"])
@pytest.mark.parametrize("keeps_modularity", [True, False])
def test_unreplayable_leiden_is_accepted_without_warning(adata, engine, keeps_modularity):
    add_leiden(adata, resolution=2, random_state=5).uns["leiden"]["params"]["random_state"] = 0
    if not keeps_modularity:
        adata.uns["leiden"].pop("modularity", None)
    if "modularity" not in adata.uns["leiden"]:
        # Numbered by size, as by any library but igraph, whose labels must replay.
        largest_first = adata.obs["leiden"].value_counts().index
        adata.obs["leiden"] = largest_first.get_indexer(adata.obs["leiden"]).astype(str)
    run_tool("seed", adata, engine=engine)
    assert (get_params(adata)["reproduced"], get_params(adata)["recipe"]["resolution"]) == (
        "approximately",
        2,
    )


def test_replay_is_deferred_until_engine_allows_it(adata):
    run_tool("seed", adata, engine="fast")
    assert get_params(adata)["reproduced"] == "approximately"
    run_tool("resolution", adata)
    assert adata.uns["scstab_references"]["leiden"]["reproduced"] == "exactly"
    assert list(scstab.get.summary(adata).index) == ["resolution", "seed"]


def test_published_clusters_run_after_suggested_call():
    adata = read_dataset("synovium_harmony")
    with assert_rejected(adata, r"set_reference\(adata, 'harmClus', use_rep='X_pca_harmony'\)"):
        scstab.tl.stability(adata, "harmClus")
    with pytest.warns(UserWarning, match="20 dimensions of 'X_pca_harmony'"):
        scstab.tl.set_reference(adata, "harmClus", use_rep="X_pca_harmony")
    scstab.tl.stability(adata, "harmClus", **NO_PROGRESS)
    summary = scstab.get.summary(adata)
    assert set(summary.index) == DEFAULT_PERTURBATIONS
    assert (summary["control_ari_median"] > 0.6).all()
    assert not adata.obsp


@pytest.mark.parametrize("tool", ["stability", "leave_out"])
def test_restrict_to_scores_only_subclusters(adata, tool):
    add_leiden(adata, restrict_to=("leiden", ["0", "1"]), out=A.obs["fine"], resolution=0.8)
    adata.obs["cell_type"] = pd.Categorical([None] + ["T"] * (adata.n_obs - 1))
    with assert_rejected(
        adata, r"set_reference\(adata, 'fine', restrict_to=\('leiden', \['0', '1'\]\)\)"
    ):
        scstab.tl.resolution_sweep(adata, partitions="fine")
    scstab.tl.set_reference(adata, "fine", restrict_to=("leiden", ["0", "1"]))
    run_tool(tool, adata, "fine")
    scstab.tl.compare(adata, "fine", partitions="truth")
    assert get_params(adata, "fine_stability")["reproduced"] == "exactly"
    assert adata.obs["fine_stability"].notna().equals(adata.obs["leiden"].isin(["0", "1"]))
    assert len(scstab.get.summary(adata)) > 1


def test_expensive_leidenalg_replay_is_skipped():
    adata = add_leiden(load_clustered_dataset("synovium_harmony"), **FLAVORS[1])
    scstab.tl.seed(adata, **NO_PROGRESS)
    assert get_params(adata)["reproduced"] == "approximately"
    assert set(scstab.get.runs(adata)["engine"]) == {"fast"}


def test_louvain_is_recovered_from_scanpy_dataset():
    with ignore_library_warnings():
        adata = sc.datasets.pbmc68k_reduced()
    assert_legacy_louvain_recipe(adata)


def test_louvain_is_recovered_from_legacy_file():
    assert_legacy_louvain_recipe(read_dataset("foreign/anndata06_pbmc68k_reduced"))


def assert_legacy_louvain_recipe(adata):
    scstab.tl.stability(adata, **NO_PROGRESS)
    recipe = scstab.get.recipe(adata)["value"]
    assert list(recipe[["algorithm", "n_pcs", "n_neighbors", "use_weights"]]) == [
        "louvain",
        30,
        10,
        False,
    ]
    assert len(scstab.get.summary(adata)) == 4


@pytest.mark.parametrize(
    ("name", "reference", "other"),
    [
        ("seuratdisk_pbmc_small", "RNA_snn_res.1", "RNA_snn_res.0.8"),
        ("scconvert_pbmc_demo", "seurat_clusters", "seurat_annotations"),
    ],
)
def test_seurat_exports_are_scored(name, reference, other):
    adata = read_dataset(f"foreign/{name}")
    scstab.tl.compare(adata, reference, partitions=other)
    with warnings.catch_warnings():
        # An export may be a sample of the clustered cells, which is reported as expected.
        warnings.filterwarnings("ignore", ".*(not reproduce|reproduced approximately)")
        scstab.tl.set_reference(adata, reference)
        scstab.tl.stability(adata, reference, **NO_PROGRESS)
    summary = scstab.get.summary(adata)
    assert set(summary.index) == DEFAULT_PERTURBATIONS | {"custom"}
    assert summary.loc["resolution", "control_ari_median"] > 0.6
    assert scstab.get.recipe(adata).loc["use_weights", "value"] is True


def test_mudata_error_suggests_working_conversion(adata):
    with ignore_library_warnings():
        mdata = mudata.MuData({"rna": make_adata(adata.obsm["X_pca"])})
    mdata.obsp["connectivities"], mdata.obs["leiden"] = (
        adata.obsp["connectivities"],
        adata.obs["leiden"],
    )
    mdata.uns["leiden"] = adata.uns["leiden"]
    with pytest.raises(TypeError, match="MuData") as error:
        scstab.tl.stability(mdata)
    converted = eval(
        str(error.value).partition("clustering: ")[2].rstrip("."),
        {"anndata": anndata, "mdata": mdata},
    )
    run_tool("seed", converted)
    assert get_params(converted)["reproduced"] == "exactly"


def test_unknown_batch_column_is_rejected(adata):
    with assert_rejected(adata, "batch='plate'"):
        scstab.tl.set_reference(adata, batch="plate")
