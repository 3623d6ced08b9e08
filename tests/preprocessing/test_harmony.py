"""Finding Harmony's batch column by trial, and rerunning it."""

from functools import cache

import anndata
import harmonypy
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from scanpy_pipeline import CELL_MASK, get_values, infer, make_counts, make_preprocessed, preprocess
from scipy.spatial.distance import pdist
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_partition,
    ignore_library_warnings,
    is_same_partition,
    read_dataset,
    run_kmeans,
    run_tool,
    write_and_read,
)

import scstab
from scstab._cli import main

STEPS = {"genes": {"n_top_genes": 200}}


def integrate(adata, *columns, **options):
    batch = [A.obs[column] for column in columns]
    sc.pp.harmony_integrate(adata, batch, **{"rng": 0} | options)
    return adata


def cluster(adata):
    return add_leiden(add_neighbors(adata, use=A.obsm["pca_harmony"]), resolution=0.3)


@cache
def _make_integrated():
    adata = integrate(make_preprocessed(**STEPS), "donor")
    return cluster(adata)


@pytest.fixture
def integrated():
    return _make_integrated().copy()


def get_controls(adata):
    return scstab.get.runs(adata).groupby("perturbation")["control"].first().to_dict()


def test_pipeline_with_harmony_matches_scanpy_on_subset(integrated):
    inferred = infer(integrated, "pca_harmony")
    assert get_values(inferred)["batch"] == "donor"
    subset = make_counts()[CELL_MASK].copy()
    preprocess(subset, **STEPS)
    expected = integrate(subset, "donor", rng=7).obsm["pca_harmony"]
    actual = inferred.pipeline.compute_coordinates(CELL_MASK, 7)
    np.testing.assert_allclose(pdist(actual), pdist(expected), rtol=5e-3)


def test_batch_of_harmonypy_coordinates_is_found():
    adata = make_preprocessed(**STEPS)
    with ignore_library_warnings():
        result = harmonypy.run_harmony(adata.obsm["X_pca"], adata.obs, "donor", verbose=False)
    adata.obsm["X_pca_harmony"] = result.Z_corr
    assert get_values(infer(adata, "X_pca_harmony"))["batch"] == "donor"


def test_two_batch_columns_are_found():
    adata = make_preprocessed(**STEPS)
    adata.obsm["X_pca"][adata.obs["lane"] == "x", 6] += 3
    inferred = infer(integrate(adata, "donor", "lane"), "pca_harmony")
    assert {batch.name for batch in inferred.pipeline.harmony.batches} == {"donor", "lane"}


def test_nested_batch_columns_are_distinguished_on_ifnb():
    adata = read_dataset("ifnb")
    adata.layers["counts"] = adata.X
    preprocess(adata, genes={"n_top_genes": 1000})
    adata.X, adata.layers = None, {}
    for column in ("condition", "sample"):
        assert get_values(infer(integrate(adata, column), "pca_harmony"))["batch"] == column


@pytest.mark.parametrize("cause", ["column removed", "another method"])
def test_unreproducible_correction_is_held_fixed(integrated, cause):
    if cause == "column removed":
        del integrated.obs["donor"]
    else:
        coordinates = integrated.obsm["X_pca"]
        integrated.obsm["pca_harmony"] = coordinates + 0.5 * np.roll(coordinates, 1, axis=1)
    assert infer(integrated, "pca_harmony").pipeline is None


def test_stability_adds_integration_seed_with_stored_coordinates_as_control(integrated):
    run_tool("stability", integrated, snc=False)
    controls = get_controls(integrated)
    assert (controls["subsample"], controls["integration_seed"]) == ("control_refit", "control")
    assert tuple(scstab.get.recipe(integrated).loc["batch"]) == ("donor", "fitted")
    assert scstab.get.findings(integrated)


def test_fixed_coordinates_omit_integration_seed(integrated):
    run_tool("stability", integrated, embed="fixed", snc=False)
    assert "integration_seed" not in get_controls(integrated)


def test_integration_seed_run_equals_scanpy_under_that_seed(integrated):
    scstab.tl.integration_seed(integrated, n_runs=1, engine="scanpy", **NO_PROGRESS)
    runs = scstab.get.runs(integrated)
    expected = integrate(integrated.copy(), "donor", rng=int(runs["value"].iloc[0]))
    cluster(expected)
    assert is_same_partition(get_partition(integrated, runs.index[0]), expected.obs["leiden"])


def test_integration_seed_without_harmony_is_rejected(adata):
    with assert_rejected(adata, "not a Harmony correction.*batch="):
        scstab.tl.integration_seed(adata)


def test_harmony_alone_is_rerun_without_expression(integrated):
    integrated.X, integrated.layers = None, {}
    inferred = infer(integrated, "pca_harmony")
    assert set(get_values(inferred)) == {"harmony_input", "harmony_flavor", "batch"}
    expected = integrate(integrated[CELL_MASK].copy(), "donor", rng=3).obsm["pca_harmony"]
    actual = inferred.pipeline.compute_coordinates(CELL_MASK, 3)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_runs_without_whole_batches_are_integrated(integrated):
    pipeline = infer(integrated, "pca_harmony").pipeline
    cell_mask = (integrated.obs["donor"] == "A").to_numpy()
    expected = preprocess(make_counts()[cell_mask].copy(), **STEPS)
    np.testing.assert_allclose(
        pdist(pipeline.compute_coordinates(cell_mask)), pdist(expected), rtol=5e-3
    )
    run_tool("leave_out", integrated)
    assert scstab.get.runs(integrated)["ari"].min() > 0.8


def test_thinning_and_gene_counts_rerun_harmony(integrated):
    scstab.tl.thin_counts(integrated, layer="counts", n_runs=2, **NO_PROGRESS)
    run_tool("representation", integrated, n_top_genes=250, snc=False)
    controls = get_controls(integrated)
    assert controls["thin_counts"] == controls["representation"] == "control_refit"
    assert scstab.get.runs(integrated)["ari"].min() > 0.8


def test_thread_count_does_not_change_harmony_runs(integrated):
    results = [run_tool("subsample", integrated, n_jobs=count, copy=True) for count in (1, 2)]
    pd.testing.assert_frame_equal(*map(scstab.get.partitions, results))


def test_engine_function_receives_harmony_coordinates(integrated):
    labels = run_kmeans(integrated, scstab.Recipe(use_rep="pca_harmony"))
    integrated.obs["leiden"] = pd.Categorical(labels.astype(str))
    run_tool("subsample", integrated, engine=run_kmeans, embed="standard")
    assert get_controls(integrated)["subsample"] == "control_refit_function_run_kmeans"
    assert scstab.get.runs(integrated)["ari"].min() > 0.8


def test_stated_batch_is_used_by_later_calls(integrated):
    integrated.obs["sample"] = integrated.obs["donor"]  # a trial would find "donor" first
    scstab.tl.set_reference(integrated, batch=A.obs["sample"])
    run_tool("subsample", integrated)
    run_tool("seed", integrated)
    assert tuple(scstab.get.recipe(integrated).loc["batch"]) == ("sample", "stated")
    assert get_controls(integrated)["subsample"] == "control_refit"


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ("lane", "batch='lane' misses.*on 'donor' by"),
        ("plate", "batch='plate' is not a column"),
        ("incomplete", "missing for 1 cell"),
    ],
)
def test_wrong_batch_is_rejected(integrated, batch, message):
    integrated.obs["incomplete"] = integrated.obs["donor"].shift()
    with assert_rejected(integrated, message):
        scstab.tl.set_reference(integrated, batch=batch)


def test_batch_without_harmony_is_rejected(adata):
    with assert_rejected(adata, "'X_pca' is not a correction"):
        scstab.tl.set_reference(adata, batch="donor")


def test_command_passes_embed_and_batch(integrated, tmp_path):
    path = tmp_path / "cells.h5ad"
    write_and_read(integrated, path)
    flags = ["--perturbations", "subsample", "--embed", "fixed", "--batch", "donor", "--write-h5ad"]
    assert main([str(path), "--out", str(tmp_path / "output"), *flags]) == 0
    scored = anndata.read_h5ad(tmp_path / "output" / "scored.h5ad")
    assert get_controls(scored)["subsample"] == "control"
    assert tuple(scstab.get.recipe(scored).loc["batch"]) == ("donor", "stated")
