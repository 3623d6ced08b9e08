"""Searches rerun the preprocessing on each subsample, once for all settings, and say so."""

import numpy as np
import pytest
import scanpy as sc
from anndata.acc import A
from legibility import words
from sklearn.metrics import adjusted_rand_score
from support import NO_PROGRESS, add_leiden, add_neighbors, assert_rejected, ignore_library_warnings

import scstab
from scstab import get, pl, stages
from scstab._runs.subsamples import draw_subsamples

OPTIONS = {"n_runs": 3, "n_jobs": 1, **NO_PROGRESS}
ARI_COLUMNS = ["ari_min", "ari_median", "ari_max"]


@pytest.fixture
def fitted_cell_counts(monkeypatch):
    """The number of cells in each PCA of a subsample."""
    cell_counts, apply = [], stages.PCA.apply

    def record_apply(self, cells):
        if len(cells.rows) < len(cells.obs):
            cell_counts.append(len(cells.rows))
        return apply(self, cells)

    monkeypatch.setattr(stages.PCA, "apply", record_apply)
    return cell_counts


@pytest.mark.parametrize("embed", ["auto", "fixed"])
def test_user_row_equals_the_runs_of_subsample(counts, embed):
    add_leiden(counts, resolution=2)
    scstab.tl.resolution_sweep(counts, resolutions=[1, 2], null=False, embed=embed, **OPTIONS)
    scstab.tl.subsample(counts, "leiden", embed=embed, **OPTIONS)
    aris = get.runs(counts).query("perturbation == 'subsample'")["ari"]
    assert aris.max() < 1
    assert list(get.sweep(counts).loc[2, ARI_COLUMNS]) == pytest.approx(sorted(aris))


def test_grid_equals_a_scanpy_loop_from_the_counts(counts):
    grid = {"n_top_genes": [60, 90], "n_pcs": [3, 6], "n_neighbors": 15, "resolutions": 1}
    scstab.tl.grid_search(counts, engine="scanpy", **grid, **OPTIONS | {"n_runs": 1})
    (mask,) = draw_subsamples(np.ones(counts.n_obs), 0.8, 1, 0)
    subsample_seed = int(np.random.default_rng(0).integers(2**31))

    def cluster_with_scanpy(cells, row, seed):
        cells = cells.copy()
        cells.X = cells.layers["counts"].copy()
        del cells.uns["log1p"]
        with ignore_library_warnings():
            sc.pp.normalize_total(cells, target_sum=1e4)
            sc.pp.log1p(cells)
            sc.pp.highly_variable_genes(cells, n_top_genes=row.n_top_genes)
            sc.pp.pca(cells, n_comps=row.n_pcs)
        add_neighbors(cells, use=A.obsm["X_pca"])
        return add_leiden(cells, random_state=seed).obs["leiden"]

    for row in get.grid_search(counts).itertuples():
        labels = cluster_with_scanpy(counts, row, row.random_state)
        rerun = cluster_with_scanpy(counts[mask], row, subsample_seed)
        assert row.subsample_ari == pytest.approx(adjusted_rand_score(labels[mask], rerun))


def test_each_subsample_is_preprocessed_once_for_all_settings(counts, fitted_cell_counts):
    scstab.tl.grid_search(counts, n_pcs=[3, 6], n_neighbors=[9, 15], resolutions=[1, 2], **OPTIONS)
    assert fitted_cell_counts == [480] * 3
    scstab.tl.resolution_sweep(counts, resolutions=[0.5, 1, 2], null=False, **OPTIONS)
    assert fitted_cell_counts == [480] * 6


@pytest.mark.parametrize(
    ("embed", "qualifier", "method"),
    [
        ("auto", "With the preprocessing rerun", "each with a rerun of normalisation"),
        ("fixed", "On fixed coordinates", "with the coordinates held fixed."),
    ],
)
def test_every_verdict_says_what_was_rerun(counts, embed, qualifier, method):
    options = {"resolutions": 0.5, "embed": embed, **OPTIONS}
    scstab.tl.resolution_sweep(counts, null=False, **options)
    scstab.tl.grid_search(counts, n_pcs=5, n_neighbors=15, **options)
    for name in ("sweep", "grid_search"):
        assert getattr(get, name)(counts).attrs["answer"].startswith(f"{qualifier}, ")
        assert qualifier in words(getattr(pl, name)(counts, show=False))
    assert method in get.grid_search(counts).attrs["methods"]


def test_one_fixed_representation_fixes_all(counts, fitted_cell_counts):
    counts.obsm["X_scVI"] = np.random.default_rng(0).normal(size=(counts.n_obs, 5))
    options = {"use_rep": ["X_pca", "X_scVI"], "n_pcs": 5, "resolutions": 1, **OPTIONS}
    with assert_rejected(counts, "'X_scVI' cannot be rerun, because .* Pass embed='fixed'"):
        scstab.tl.grid_search(counts, embed="standard", **options)
    scstab.tl.grid_search(counts, **options)
    assert not fitted_cell_counts
    assert "held fixed (because " in get.grid_search(counts).attrs["methods"]


def test_stated_pipeline_applies_to_the_sweep_and_its_partitions(counts, fitted_cell_counts):
    scstab.tl.set_reference(counts, "leiden", pipeline=get.pipeline(counts).clustering)
    scstab.tl.resolution_sweep(counts, resolutions=[0.2, 2], null=False, **OPTIONS)
    scstab.tl.subsample(counts, "resolution_sweep_2", embed="auto", **OPTIONS)
    assert not fitted_cell_counts
    assert "the stated pipeline starts from" in get.sweep(counts).attrs["fixed_reason"]


def test_stated_function_is_not_replaced_by_an_inferred_pipeline(counts, fitted_cell_counts):
    function = stages.Function(lambda adata: adata.obsm["X_pca"])
    pipeline = get.pipeline(counts).clustering.replace(input=function)
    scstab.tl.set_reference(counts, "leiden", pipeline=pipeline)
    scstab.tl.resolution_sweep(counts, resolutions=[0.5, 2], null=False, **OPTIONS)
    assert not fitted_cell_counts
    assert get.sweep(counts).attrs["answer"].startswith("On fixed coordinates, 'leiden'")
