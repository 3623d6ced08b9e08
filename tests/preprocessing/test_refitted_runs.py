"""The tools with the inferred pipeline: what the runs receive, and what the result stores."""

from dataclasses import dataclass
from functools import partial

import joblib
import numpy as np
import pytest
import scanpy as sc
from scanpy_pipeline import GENE_COUNT, make_clustered, make_counts, make_preprocessed, preprocess
from scipy.spatial.distance import pdist
from sklearn.metrics import adjusted_rand_score
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_params,
    get_partition,
    run_tool,
    write_and_read,
)

import scstab
from scstab._io.results import read_result
from scstab._text.recipe import describe_rerun_steps

STEPS = {"target_sum": None, "genes": {"n_top_genes": 100}, "scale": {"max_value": 4}}
thin_counts = partial(scstab.tl.thin_counts, layer="counts", n_runs=2, **NO_PROGRESS)


def collect_distances(tool, adata, **options):
    """Return the distances among the cells of every run, as its clusterer receives them."""
    distances = []

    def engine(cells, recipe):
        distances.append(pdist(cells.obsm[recipe.use_rep][::5]))
        return cells.obs["leiden"]

    tool(adata.copy(), engine=engine, **options)
    return np.concatenate(distances)


def get_controls(adata):
    return read_result(adata, "leiden_stability").controls


def describe(adata):
    return describe_rerun_steps(read_result(adata, "leiden_stability"))


@pytest.mark.parametrize(
    "tool",
    [partial(run_tool, "subsample"), partial(run_tool, "leave_out"), thin_counts],
    ids=["subsample", "leave_out", "thin_counts"],
)
def test_runs_receive_coordinates_of_scanpy_pipeline(tool):
    adata = make_clustered(**STEPS)
    expected = collect_distances(tool, adata, embed=partial(preprocess, **STEPS))
    np.testing.assert_allclose(
        collect_distances(tool, adata, embed="standard"), expected, rtol=5e-3
    )


def test_default_refits_and_fixed_keeps_stored_coordinates():
    adata = make_clustered(**STEPS)

    def compute_partitions(**options):
        return scstab.get.partitions(run_tool("subsample", adata, copy=True, **options))

    default, fixed = compute_partitions(), compute_partitions(embed="fixed")
    assert default.equals(compute_partitions(embed="standard"))
    assert fixed.equals(compute_partitions(embed=lambda cells: cells.obsm["X_pca"]))
    assert fixed.equals(compute_partitions(embed=None))
    assert not default.equals(fixed)


def test_stability_stores_every_step_with_its_source(tmp_path):
    adata = make_clustered(**STEPS)
    run_tool("stability", adata, snc=False)
    run_tool("seed", adata)  # it infers nothing, and must not discard the steps
    adata = write_and_read(adata, tmp_path / "scored.h5ad")
    rows = scstab.get.recipe(adata).apply(tuple, axis=1).to_dict()
    assert rows["target_sum"] == ("median", "inferred")
    assert rows["hvg_flavor"] == ("seurat", "recorded")
    assert rows["n_genes"] == (100, "inferred")
    assert rows["max_value"] == (4, "inferred")
    assert get_controls(adata)["subsample"] == "control_refit"
    assert "integration_seed" not in get_controls(adata)
    assert "reran normalisation, transformation, gene selection, scaling and PCA" in describe(adata)
    assert "100 variable genes" in scstab.get.methods(adata)


def test_refit_control_clusters_all_cells_like_stored_coordinates():
    adata = run_tool("subsample", make_clustered(**STEPS), copy=True)
    run_tool("subsample", adata, embed=lambda cells: cells.obsm["X_pca"], name="stored")
    stored_control = get_controls(adata)["stored"]
    scores = [
        adjusted_rand_score(
            get_partition(adata, f"{stored_control}_{index:02}"),
            get_partition(adata, f"control_refit_{index:02}"),
        )
        for index in range(20)
    ]
    assert np.mean(scores) > 0.95  # Leiden amplifies the rounding errors of the coordinates


def test_missing_expression_holds_coordinates_fixed_and_stores_reason(adata):
    run_tool("subsample", adata)
    run_tool("seed", adata)
    reason = get_params(adata)["fixed_preprocessing"]
    assert reason == "the object stores no expression values"
    assert get_controls(adata)["subsample"] == "control"
    assert describe(adata) == f"The runs held the coordinates fixed, because {reason}."


def test_fixed_runs_survive_added_refitted_runs():
    adata = make_clustered(**STEPS)
    run_tool("subsample", adata, embed="fixed")
    fixed_partitions = scstab.get.partitions(adata)
    run_tool("leave_out", adata)
    thin_counts(adata)
    assert get_controls(adata) == {
        "subsample": "control",
        "leave_out_donor": "control_refit",
        "thin_counts": "control_refit",
    }
    assert scstab.get.partitions(adata)[fixed_partitions.columns].equals(fixed_partitions)
    assert "subsample held the coordinates fixed" in describe(adata)


def test_runs_of_another_pipeline_are_dropped():
    adata = make_clustered(**STEPS)
    run_tool("seed", adata)
    run_tool("leave_out", adata)
    del adata.layers["counts"]  # only PCA can be rerun now
    run_tool("subsample", adata)
    assert set(get_controls(adata)) == {"seed", "subsample"}
    assert "target_sum" not in scstab.get.recipe(adata).index


@pytest.mark.parametrize("backend", ["threading", "dask"])
def test_partitions_do_not_depend_on_executor(backend):
    from distributed import Client

    adata = make_clustered(**STEPS)
    expected = scstab.get.partitions(run_tool("subsample", adata, n_jobs=1, copy=True))
    with Client(processes=False, dashboard_address=None), joblib.parallel_config(backend=backend):
        run_tool("subsample", adata, n_jobs=2)
    assert scstab.get.partitions(adata).equals(expected)


@pytest.mark.parametrize("source", ["counts", "log", "raw"])
def test_other_gene_counts_match_scanpy(source):
    adata, tool = make_clustered(genes={"n_top_genes": 100}), partial(run_tool, "representation")
    for count in (50, 200):
        adata.obsm[f"pca_{count}"] = preprocess(make_counts(), genes={"n_top_genes": count})
    if source != "counts":
        del adata.layers["counts"]
    if source == "raw":
        adata.raw = adata
        adata = adata[:, adata.var["highly_variable"]].copy()
    expected = np.concatenate([pdist(adata.obsm[f"pca_{count}"][::5]) for count in (50, 200)])
    actual = collect_distances(tool, adata, n_top_genes=[50, 200], snc=False)
    np.testing.assert_allclose(actual[-len(expected) :], expected, rtol=5e-3)
    stored_runs = scstab.get.runs(tool(adata, use_rep=["pca_50", "pca_200"], copy=True))
    runs = scstab.get.runs(tool(adata, n_top_genes=[50, 200], copy=True))
    scores = ["steadiness", "cohesiveness"]
    np.testing.assert_allclose(runs[scores].iloc[:2], stored_runs[scores].iloc[:2], atol=0.03)


def test_manually_selected_genes_cannot_be_varied():
    adata = make_counts()
    adata.var["highly_variable"] = np.arange(GENE_COUNT) < 150
    preprocess(adata)
    add_leiden(add_neighbors(adata))
    with assert_rejected(adata, "no rule .* gives the genes.*use_rep="):
        run_tool("representation", adata, n_top_genes=50)
    run_tool("subsample", adata)
    assert "held the genes fixed" in describe(adata)


def test_thinning_uses_totals_of_raw_for_subset_counts():
    adata = make_preprocessed(genes={"n_top_genes": 100})
    adata.raw = adata
    adata = adata[:, adata.var["highly_variable"]].copy()
    sc.pp.pca(adata, n_comps=8)
    thin_counts(add_leiden(add_neighbors(adata)))
    assert scstab.get.recipe(adata).loc["target_sum", "value"] == 1e4


def test_thinning_rejects_counts_that_pipeline_did_not_use():
    adata = make_clustered()
    adata.layers["counts"] = adata.layers["counts"][::-1]
    with assert_rejected(adata, "from the counts in layer='counts'"):
        thin_counts(adata)


def test_invalid_embed_requests_are_rejected(adata):
    with assert_rejected(adata, "stores no expression values"):
        run_tool("subsample", adata, embed="standard")
    with assert_rejected(adata, "not 'harmony'", TypeError):
        run_tool("stability", adata, embed="harmony")
    adata = make_clustered()
    with assert_rejected(adata, f"between 2 and {GENE_COUNT}"):
        run_tool("representation", adata, n_top_genes=GENE_COUNT + 1)
    with assert_rejected(adata, "omit embed='fixed'"):
        thin_counts(adata, embed="fixed")


def test_unhashable_functions_are_accepted(adata):
    @dataclass
    class Reader:
        slot: str
        key: str

        def __call__(self, cells, recipe=None):
            return getattr(cells, self.slot)[self.key]

    run_tool("subsample", adata, embed=Reader("obsm", "X_pca"), engine=Reader("obs", "leiden"))
    assert set(scstab.get.runs(adata)["ari"]) == {1}
