"""Harmony in the tools. The stage and its inference are tested in test_harmony_stage.py."""

from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from scanpy_pipeline import (
    CELL_MASK,
    assert_same_distances,
    get_rows,
    infer_stages,
    make_counts,
    make_preprocessed,
    preprocess,
    run_pipeline,
)
from scipy.spatial.distance import pdist
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_partition,
    is_same_partition,
    run_kmeans,
    run_tool,
    write_and_read,
)

import scstab
from scstab._cli import main
from scstab._inference.harmony import infer_harmony
from scstab.stages import Cells, Harmony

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
    pipeline = infer_stages(integrated, "pca_harmony").pipeline
    assert pipeline["harmony"].batch == ("donor",)
    subset = make_counts()[CELL_MASK].copy()
    preprocess(subset, **STEPS)
    expected = [
        pdist(integrate(subset, "donor", rng=seed).obsm["pca_harmony"]) for seed in range(5)
    ]
    actual = pdist(run_pipeline(integrated, pipeline).coordinates)
    assert np.linalg.norm(actual - expected, axis=1).min() < pdist(expected).mean()


@pytest.mark.parametrize("cause", ["column removed", "another method"])
def test_unreproducible_correction_is_held_fixed(integrated, cause):
    if cause == "column removed":
        del integrated.obs["donor"]
    else:
        coordinates = integrated.obsm["X_pca"]
        integrated.obsm["pca_harmony"] = coordinates + 0.5 * np.roll(coordinates, 1, axis=1)
    assert not infer_stages(integrated, "pca_harmony").pipeline


def test_centred_batches_are_not_called_harmony():
    """In one population with large batch effects, Harmony's correction is nearly that centring."""
    generator = np.random.default_rng(0)
    obs = pd.DataFrame({"donor": pd.Categorical(generator.integers(3, size=600))})
    coordinates = generator.normal(size=(600, 10)) + generator.normal(0, 0.4, (3, 10))[obs["donor"]]
    coordinates -= coordinates.mean(axis=0)
    means = pd.DataFrame(coordinates).groupby(obs["donor"]).transform("mean").to_numpy()
    assert infer_harmony(coordinates, coordinates - means, obs, n_jobs=1) is None
    corrected = Harmony("donor").apply(Cells(np.arange(600), obs, coordinates.astype("f4")))
    assert infer_harmony(coordinates, corrected.coordinates, obs, n_jobs=1).batch == ("donor",)


def test_integration_seed_has_stored_coordinates_as_control(integrated):
    run_tool("stability", integrated, perturbations=["subsample", "integration_seed"], snc=False)
    controls = get_controls(integrated)
    assert (controls["subsample"], controls["integration_seed"]) == ("control_refit", "control")
    assert tuple(scstab.get.recipe(integrated).loc["batch"]) == ("donor", "fitted")
    assert "Patikas" in scstab.get.methods(integrated)


def test_integration_seed_run_equals_stage_under_that_seed(integrated):
    scstab.tl.integration_seed(integrated, n_runs=1, engine="scanpy", **NO_PROGRESS)
    runs = scstab.get.runs(integrated)
    stage = scstab.get.pipeline(integrated)["harmony"].reseed(int(runs["value"].iloc[0]))
    expected = integrated.copy()
    cells = Cells(np.arange(expected.n_obs), expected.obs, expected.obsm["X_pca"])
    expected.obsm["pca_harmony"] = stage.apply(cells).coordinates
    cluster(expected)
    assert is_same_partition(get_partition(integrated, runs.index[0]), expected.obs["leiden"])


def test_integration_seed_without_harmony_is_rejected(adata):
    with assert_rejected(adata, "not a Harmony correction.*batch="):
        scstab.tl.integration_seed(adata)


def test_harmony_alone_is_rerun_without_expression(integrated):
    integrated.X, integrated.layers = None, {}
    pipeline = infer_stages(integrated, "pca_harmony").pipeline
    assert get_rows(pipeline)["harmony_input"] == "X_pca"
    cells = Cells(np.flatnonzero(CELL_MASK), integrated.obs, integrated.obsm["X_pca"][CELL_MASK])
    expected = pipeline["harmony"].apply(cells).coordinates
    np.testing.assert_allclose(run_pipeline(integrated, pipeline).coordinates, expected, atol=1e-5)


def test_runs_without_whole_batches_are_integrated(integrated):
    pipeline = infer_stages(integrated, "pca_harmony").pipeline
    cell_mask = (integrated.obs["donor"] == "A").to_numpy()
    expected = preprocess(make_counts()[cell_mask].copy(), **STEPS)
    assert_same_distances(run_pipeline(integrated, pipeline, cell_mask).coordinates, expected)
    run_tool("leave_out", integrated)
    # Without donor C, scanpy's own Harmony gives 0.70 to 0.89, depending on its seed.
    scores = scstab.get.runs(integrated)["ari"]
    assert scores.drop("leave_out_donor_C").min() > 0.8
    assert scores["leave_out_donor_C"] > 0.7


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
        ("lane", "batch='lane' misses.*With 'donor' it misses by"),
        ("plate", "batch='plate' is not a column"),
        ("incomplete", "missing for 1 cell"),
    ],
)
def test_wrong_batch_is_rejected(integrated, batch, message):
    integrated.obs["incomplete"] = integrated.obs["donor"].shift()
    with assert_rejected(integrated, message):
        scstab.tl.set_reference(integrated, batch=batch)


def test_stated_stage_is_checked_and_used(integrated):
    pipeline = scstab.get.pipeline(integrated)
    with assert_rejected(integrated, "stage 'harmony' with batch='lane' misses"):
        scstab.tl.set_reference(integrated, pipeline=pipeline.replace(harmony=Harmony("lane")))
    stated = pipeline.replace(harmony=Harmony("donor", theta=3))
    scstab.tl.set_reference(integrated, pipeline=stated)
    run_tool("subsample", integrated)
    assert tuple(scstab.get.recipe(integrated).loc["harmony.theta"]) == (3, "stated")


def test_stated_stage_on_absent_column_is_rejected(integrated):
    pipeline = scstab.get.pipeline(integrated).replace(harmony=Harmony("plate"))
    with assert_rejected(integrated, "'plate'"):
        scstab.tl.set_reference(integrated, pipeline=pipeline)


def test_fixed_number_of_rounds_survives_writing(integrated, tmp_path):
    stage = Harmony("donor", max_iter_harmony=3, tol_harmony=-np.inf)
    pipeline = scstab.get.pipeline(integrated).replace(harmony=stage)
    scstab.tl.set_reference(integrated, pipeline=pipeline)
    run_tool("subsample", integrated)
    restored = write_and_read(integrated, tmp_path / "cells.h5ad")
    assert scstab.get.pipeline(restored)["harmony"].tol_harmony == -np.inf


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
    stage = scstab.get.pipeline(scored)["harmony"]
    assert (stage.batch, stage.get_source("batch")) == (("donor",), "stated")
