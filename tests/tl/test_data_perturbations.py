"""``leave_out``, ``thin_counts``, and functions passed as ``embed``."""

import logging

import anndata
import harmonypy
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from scipy import sparse
from support import (
    KEY,
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_params,
    get_partition,
    ignore_library_warnings,
    load_clustered_dataset,
    make_adata,
    make_gaussian_groups,
    run_kmeans,
    run_tool,
)

import scstab

logging.getLogger("harmonypy").setLevel(logging.WARNING)


def compute_pca(adata):
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return sc.pp.pca(adata.X, n_comps=10)


@pytest.mark.parametrize("other_cell_count", [0, 2])
def test_leave_out_identifies_single_donor_cluster(other_cell_count):
    coordinates, truth = make_gaussian_groups([150, 150, 50], 8)
    donor = np.where(
        np.arange(350) >= 300 + other_cell_count, "D", np.array(list("ABCD"))[np.arange(350) % 4]
    )
    adata = add_leiden(
        add_neighbors(make_adata(coordinates, donor=donor), use=A.obsm["X_pca"]), resolution=0.4
    )
    scstab.tl.leave_out(adata, groupby="donor", **NO_PROGRESS)
    planted = adata.obs["leiden"][truth == 2].iloc[0]
    assert get_partition(adata, "leave_out_donor_D").isna().equals(adata.obs["donor"] == "D")
    table = scstab.get.clusters(adata).xs("leave_out_donor", level="perturbation")
    assert list(table.drop(planted)["recovery_rate"]) == [1, 1]
    if other_cell_count:
        assert list(table.loc[planted, ["worst_run", "n_recovered"]]) == ["leave_out_donor_D", 3]
    else:
        assert list(table.loc[planted, ["vanishes_with", "n_absent", "jaccard_min"]]) == ["D", 1, 1]


def test_cells_without_group_are_in_every_run(adata):
    adata.obs.loc[adata.obs["donor"] == "C", "donor"] = np.nan
    run_tool("leave_out", adata)
    assert list(adata.obsm[KEY].filter(like="leave_out").notna().all(axis=1)) == list(
        adata.obs["donor"].isna()
    )


def test_group_with_all_scored_cells_is_skipped(adata, log):
    adata.obs["donor"] = pd.Categorical(["B", "C", *["A"] * (adata.n_obs - 2)])
    adata.obs["leiden"] = adata.obs["leiden"].where(adata.obs["donor"] == "A")
    run_tool("leave_out", adata)
    assert list(scstab.get.runs(adata)["value"][:3]) == ["B", "C", ""]
    assert "Without 'A'" in get_params(adata)["skipped"]["leave_out_donor"]
    assert "Without 'A'" in log.text


def test_agreement_falls_with_depth_on_pbmc3k():
    adata = load_clustered_dataset("pbmc3k")
    scstab.tl.thin_counts(adata, layer="counts", fraction=[0.8, 0.3, 0.1], n_runs=2, **NO_PROGRESS)
    summary = scstab.get.summary(adata, by="value")
    assert summary["ari_median"].is_monotonic_decreasing
    assert summary["ari_max"].iloc[-1] < summary["control_ari_median"].iloc[0] - 0.2
    values = scstab.get.recipe(adata)["value"]
    assert list(values[["target_sum", "n_genes", "max_value"]]) == [1e4, 2000, 10]


@pytest.mark.parametrize("source", ["layer", "raw", "X", "dense"])
def test_thinning_is_binomial_and_sparse_counts_stay_sparse(counts, source):
    original, received = counts.layers["counts"].copy(), []
    options = {"layer": {"layer": "counts"}, "raw": {"use_raw": True}}.get(source, {})
    counts.raw = anndata.AnnData(original.copy(), var=counts.var)
    if source in ("X", "dense"):
        counts.X = original.toarray() if source == "dense" else original.copy()

    def embed(cells):
        received.append(cells.X.copy())
        assert not cells.obsm
        return compute_pca(cells)

    scstab.tl.thin_counts(counts, fraction=0.5, n_runs=2, embed=embed, **options, **NO_PROGRESS)
    assert [sparse.issparse(matrix) for matrix in received] == [source != "dense"] * 3
    control, first, second = (sparse.csr_matrix(matrix).toarray() for matrix in received)
    np.testing.assert_array_equal(control, original.toarray())
    np.testing.assert_array_equal(counts.layers["counts"].toarray(), control)
    assert (first <= control).all()
    assert (first != second).any()
    assert np.bincount(first[control == 2].astype(int)) / (control == 2).sum() == pytest.approx(
        [0.25, 0.5, 0.25], abs=0.02
    )


def test_thinning_rejects_values_that_are_not_counts(counts):
    with assert_rejected(counts, r"\.X holds values that are not counts.*layer='counts'"):
        scstab.tl.thin_counts(counts)
    with assert_rejected(counts, "layer='spliced' does not exist"):
        scstab.tl.thin_counts(counts, layer="spliced")


@pytest.mark.parametrize("use_rep", ["X_pca_harmony", "X_pca"])
def test_thinning_requires_embed_for_unknown_pipeline(counts, use_rep):
    counts.obsm[use_rep] = make_gaussian_groups([150] * 4, 6)[0]
    add_leiden(add_neighbors(counts, use=A.obsm[use_rep]))
    with assert_rejected(counts, r"(?s)cannot be rerun from the counts.*def embed\(adata\)"):
        scstab.tl.thin_counts(counts, layer="counts")


def run_harmony(adata):
    with ignore_library_warnings():
        return harmonypy.run_harmony(
            adata.obsm["X_pca"], adata.obs, "donor", random_state=0, verbose=False
        ).Z_corr


@pytest.mark.parametrize("tool", ["subsample", "leave_out"])
@pytest.mark.parametrize("engine", ["auto", "scanpy", run_kmeans], ids=["auto", "scanpy", "kmeans"])
def test_embed_function_works_with_every_engine(tool, engine):
    coordinates, _ = make_gaussian_groups([120] * 5, 7)
    donor = np.arange(600) % 3
    coordinates[:, 9] += 4 * donor
    adata = make_adata(coordinates, donor=pd.Categorical(donor.astype(str)))
    adata.obsm["X_pca_harmony"] = run_harmony(adata)
    add_leiden(add_neighbors(adata, use=A.obsm["X_pca_harmony"]), resolution=0.3)
    run_tool(tool, adata, embed=run_harmony, engine=engine)
    summary = scstab.get.summary(adata).iloc[0]
    assert min(summary["ari_min"], summary["control_ari_median"]) > 0.95
    assert scstab.get.runs(adata)["control"].iloc[0].endswith("embed_run_harmony")
    assert "preprocessing was rerun" in summary["held_fixed"]


def test_embed_is_called_for_each_run_and_once_for_control(adata):
    sizes = []

    def embed(cells):
        sizes.append(cells.n_obs)
        return np.hstack(
            [cells.obsm["X_pca"], 1000 * np.random.default_rng(0).random((cells.n_obs, 2))]
        )

    fixed = run_tool("subsample", adata, copy=True)
    run_tool("subsample", adata, embed=embed)
    assert sizes == [400, 320, 320, 320]
    # The extra columns are past the reference's n_pcs, which leaves the stored coordinates.
    assert scstab.get.partitions(adata).equals(scstab.get.partitions(fixed))


@pytest.mark.parametrize("columns", [slice(5, None), slice(3)])
def test_failed_embed_check_marks_only_its_perturbation(adata, columns):
    run_tool("seed", adata)
    with pytest.warns(UserWarning, match="not reproduced by embed="):
        run_tool("subsample", adata, embed=lambda cells: cells.obsm["X_pca"][:, columns])
    assert list(scstab.get.summary(adata)["reproduced"]) == ["no", "exactly"]
    assert get_params(adata)["reproduced"] == "exactly"
    causes = scstab.get.clusters(adata)["cause"].groupby("perturbation").agg(set)
    assert "recipe" in causes["subsample"] - causes["seed"]


@pytest.mark.parametrize(
    ("embed", "cause"),
    [
        (lambda _: None, "returned None"),
        (lambda _: np.ones((3, 3)), r"shape \(3, 3\)"),
        (lambda cells: np.full((cells.n_obs, 3), np.nan), "NaN or infinity for 400 cells"),
    ],
)
def test_embed_must_return_coordinates(adata, embed, cause):
    with assert_rejected(adata, cause):
        run_tool("subsample", adata, embed=embed)
