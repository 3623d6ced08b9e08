"""The inferred pipeline gives the coordinates of scanpy's own steps on any subset of the cells."""

import pickle

import anndata
import dask.array
import numpy as np
import pytest
import scanpy as sc
from anndata.acc import A
from scanpy_pipeline import (
    CELL_MASK,
    COMPONENT_COUNT,
    GENE_COUNT,
    assert_same_distances,
    get_rows,
    infer_stages,
    make_counts,
    make_preprocessed,
    preprocess,
    run_pipeline,
)
from scipy import sparse
from support import ignore_library_warnings

from scstab._inference.preprocessing import infer_preprocessing
from scstab._inference.stored import load_cells
from scstab._input.preprocessing import read_stored_data
from scstab.stages import Input, SelectGenes
from scstab.stages._pipeline import Pipeline

TOP_GENES = {"n_top_genes": 100}
CLIPPED = {"max_value": 3}
TUTORIAL = {"genes": TOP_GENES, "scale": CLIPPED}
PIPELINES = {
    "plain": ({}, {"target_sum": 1e4, "log_base": np.e, "n_genes": GENE_COUNT}),
    "median": ({"target_sum": None, "genes": TOP_GENES}, {"target_sum": "median", "n_genes": 100}),
    "cpm_log2": (
        {"target_sum": 1e6, "base": 2, "genes": TOP_GENES},
        {"target_sum": 1e6, "log_base": 2},
    ),
    "clipped": (
        {"target_sum": 2500, "scale": {"max_value": 2.5}},
        {"target_sum": 2500, "max_value": 2.5},
    ),
    "scaled_median": (
        {"target_sum": None, "scale": {}},
        {"target_sum": "median", "scale_zero_center": True},
    ),
    "uncentered_scale": (
        {"scale": CLIPPED | {"zero_center": False}},
        {"scale_zero_center": False, "max_value": 3},
    ),
    "uncentered_pca": ({"pca": {"zero_center": False}}, {"pca_zero_center": False}),
    "uncentered_pca_scaled": ({"scale": CLIPPED, "pca": {"zero_center": False}}, {"max_value": 3}),
    "default_cutoffs": (
        {"target_sum": None, "genes": {}},
        {"hvg_cutoffs": "min_mean=0.0125, max_mean=3, min_disp=0.5"},
    ),
    "cell_ranger": (
        {"genes": TOP_GENES | {"flavor": "cell_ranger"}},
        {"hvg_flavor": "cell_ranger"},
    ),
    "batches": (
        TUTORIAL | {"genes": TOP_GENES | {"batch": A.obs["donor"]}},
        {"hvg_batch": "donor"},
    ),
    "batch_cutoffs": (
        {"target_sum": None, "genes": {"batch": A.obs["donor"]}},
        {"hvg_batch": "donor"},
    ),
    "seurat_v3": (
        TUTORIAL | {"genes": TOP_GENES | {"flavor": "seurat_v3"}},
        {"hvg_flavor": "seurat_v3"},
    ),
}


def assert_matches_scanpy(adata, use_rep="X_pca", **steps):
    inferred = infer_stages(adata, use_rep)
    assert inferred.fixed_reason == ""
    expected = preprocess(make_counts()[CELL_MASK].copy(), **steps)
    assert_same_distances(run_pipeline(adata, inferred.pipeline).coordinates, expected)
    return inferred


def assert_refits_only_pca(adata, reason):
    inferred = infer_stages(adata)
    assert reason in inferred.fixed_reason
    assert set(get_rows(inferred.pipeline)) == {"n_genes", "n_comps", "pca_zero_center"}
    subset = adata[CELL_MASK].copy()
    sc.pp.pca(subset, n_comps=COMPONENT_COUNT)
    assert_same_distances(run_pipeline(adata, inferred.pipeline).coordinates, subset.obsm["X_pca"])


@pytest.mark.parametrize("name", PIPELINES)
def test_inferred_pipeline_matches_scanpy_on_subset(name):
    steps, expected_values = PIPELINES[name]
    inferred = assert_matches_scanpy(make_preprocessed(**steps), **steps)
    assert expected_values.items() <= get_rows(inferred.pipeline).items()


@pytest.mark.parametrize("flavor", ["seurat_v3", "seurat_v3_paper"])
def test_count_flavors_by_batch_select_scanpy_genes_up_to_ties(flavor):
    """scanpy's running means break ties by rounding error, which moves the knots of its loess."""
    steps = {"genes": TOP_GENES | {"flavor": flavor, "batch": A.obs["donor"]}}
    adata, subset = make_preprocessed(**steps), make_counts()[CELL_MASK].copy()
    inferred = infer_stages(adata)
    assert get_rows(inferred.pipeline)["hvg_batch"] == "donor"
    preprocess(subset, **steps)
    gene_mask = adata.var_names.isin(run_pipeline(adata, inferred.pipeline).var_names)
    assert gene_mask.sum() == 100
    assert (gene_mask & subset.var["highly_variable"]).sum() >= 99


def test_singular_loess_fit_is_repeated_with_wider_span():
    generator = np.random.default_rng(0)
    counts = generator.poisson(np.exp(generator.normal(-2.5, 1.5, 2000)), (12, 2000))
    matrix = sparse.csr_matrix(counts, dtype=np.float32)
    with pytest.raises(ValueError, match=r"singular|reciprocal|l2fit"):
        sc.pp.highly_variable_genes(anndata.AnnData(matrix), flavor="seurat_v3", n_top_genes=100)
    adata = anndata.AnnData(matrix)
    pipeline = Pipeline(input=Input("X"), select_genes=SelectGenes(100, "seurat_v3"))
    gene_mask = adata.var_names.isin(run_pipeline(adata, pipeline, None).var_names)
    assert gene_mask.sum() == 100
    selected = counts[:, gene_mask]
    assert (selected.var(axis=0, ddof=1) > selected.mean(axis=0)).all()


def test_custom_cutoffs_are_bounded_by_selected_genes():
    adata = make_preprocessed(
        target_sum=None, genes={"min_mean": 0.3, "max_mean": 1, "min_disp": 0.1}
    )
    stage = infer_stages(adata).pipeline["select_genes"]
    cutoffs = (stage.min_mean, stage.max_mean, stage.min_disp, stage.max_disp)
    assert stage.get_source("min_disp") == "fitted"
    assert cutoffs == pytest.approx((0.3, 1, 0.1, np.inf), abs=0.08)


@pytest.mark.parametrize("flavor", ["seurat", "seurat_v3"])
def test_counts_are_recovered_from_log_normalized_values(flavor):
    steps = {"target_sum": None, "genes": TOP_GENES | {"flavor": flavor}}
    adata = make_preprocessed(**steps)
    counts = adata.layers.pop("counts")
    cells = load_cells(read_stored_data(adata), assert_matches_scanpy(adata, **steps).pipeline)
    assert (cells.read_matrix() != counts).nnz == 0


def test_unrecorded_log_base_is_inferred_from_totals():
    adata = make_preprocessed(base=10)
    del adata.uns["log1p"]
    assert get_rows(assert_matches_scanpy(adata, base=10).pipeline)["log_base"] == 10


@pytest.mark.parametrize("raw_values", ["log", "counts"])
def test_raw_supplies_genes_missing_from_scaled_subset(raw_values):
    adata = make_preprocessed(genes=TOP_GENES)
    adata.raw = adata if raw_values == "log" else make_counts()
    adata = adata[:, np.flatnonzero(adata.var["highly_variable"])[::-1]].copy()
    with ignore_library_warnings():
        sc.pp.scale(adata, **CLIPPED)
    sc.pp.pca(adata, n_comps=COMPONENT_COUNT)
    assert_matches_scanpy(adata, **TUTORIAL)


@pytest.mark.parametrize("is_renormalized", [True, False])
def test_pipeline_of_second_object_ranges_over_all_cells(is_renormalized):
    adata = make_preprocessed(target_sum=None)
    rows = np.flatnonzero(adata.obs["population"] != "0")
    median_total = np.median(adata.layers["counts"].sum(axis=1).A1)
    steps = TUTORIAL | {"target_sum": None if is_renormalized else median_total}
    subset = make_counts()[rows].copy()
    preprocess(subset, **steps)
    subset.X, subset.layers = None, {}
    pipeline = infer_preprocessing(read_stored_data(adata, subset, rows), "X_pca").pipeline
    expected = preprocess(make_counts()[CELL_MASK].copy(), **steps)
    assert_same_distances(run_pipeline(adata, pipeline).coordinates, expected)


def test_pca_without_record_or_loadings_is_inferred():
    adata = make_preprocessed(**TUTORIAL)
    del adata.varm["PCs"], adata.uns["pca"]
    assert_matches_scanpy(adata, **TUTORIAL)


def test_pca_of_layer_under_custom_key_is_inferred():
    adata = make_preprocessed(genes=TOP_GENES)
    adata.layers["log"], adata.X = adata.X, None
    adata.obsm["X_pca"] = adata.obsm["X_pca"][::-1].copy()
    out = {"embedding": A.obsm["custom"], "loadings": A.varm["custom"]}
    sc.pp.pca(adata, n_comps=COMPONENT_COUNT, use=A.layers["log"], out=out)
    assert_matches_scanpy(adata, "custom", genes=TOP_GENES)


def test_gene_selection_after_pca_is_ignored():
    adata = make_preprocessed()
    sc.pp.highly_variable_genes(adata, **TOP_GENES)
    assert "hvg_flavor" not in get_rows(assert_matches_scanpy(adata).pipeline)


def test_manual_gene_mask_is_held_fixed():
    adata = make_counts()
    adata.var["selected"] = np.arange(GENE_COUNT) % 2 == 0
    subset, steps = adata[CELL_MASK].copy(), {"pca": {"mask": A.var["selected"]}}
    preprocess(adata, **steps)
    inferred = infer_stages(adata)
    assert "highly_variable_genes" in inferred.fixed_reason
    assert get_rows(inferred.pipeline)["n_genes"] == GENE_COUNT // 2
    assert_same_distances(
        run_pipeline(adata, inferred.pipeline).coordinates, preprocess(subset, **steps)
    )


def test_subset_to_variable_genes_keeps_size_factors_of_all_genes():
    adata = make_preprocessed(genes=TOP_GENES)
    adata = adata[:, adata.var["highly_variable"]].copy()
    inferred = infer_stages(adata)
    assert "only the selected genes" in inferred.fixed_reason
    assert get_rows(inferred.pipeline)["target_sum"] == "size factors"
    expected = sc.pp.pca(adata.X[CELL_MASK], n_comps=COMPONENT_COUNT)
    assert_same_distances(run_pipeline(adata, inferred.pipeline).coordinates, expected)


def test_scaled_values_alone_refit_only_pca():
    adata = make_preprocessed(**TUTORIAL)
    del adata.layers["counts"]
    assert_refits_only_pca(adata, "no stored counts")


def test_latent_space_is_not_replaced_by_pca():
    adata = make_preprocessed()
    mixing = np.random.default_rng(0).normal(size=(COMPONENT_COUNT, COMPONENT_COUNT))
    adata.obsm["X_scVI"] = np.tanh(adata.obsm["X_pca"] @ mixing / 20)
    inferred = infer_stages(adata, "X_scVI")
    assert not inferred.pipeline
    assert "'X_scVI' is neither" in inferred.fixed_reason


@pytest.mark.parametrize("storage", ["dense", "csc", "float64", "backed", "lazy", "dask_dense"])
@pytest.mark.parametrize("scale", [None, CLIPPED], ids=["log", "scaled"])
def test_every_storage_gives_same_coordinates(storage, scale, tmp_path):
    adata, path = make_preprocessed(genes=TOP_GENES, scale=scale), tmp_path / "cells.h5ad"
    conversions = {
        "dense": lambda matrix: sparse.csr_matrix(matrix).toarray(),
        "csc": sparse.csc_array,
        "float64": lambda matrix: matrix.astype(np.float64),
        "dask_dense": lambda matrix: dask.array.from_array(
            sparse.csr_matrix(matrix).toarray(), 100
        ),
    }
    if convert := conversions.get(storage):
        adata.X, adata.layers["counts"] = convert(adata.X), convert(adata.layers["counts"])
    else:
        with ignore_library_warnings():
            adata.write_h5ad(path)
            is_backed = storage == "backed"
            adata = (
                anndata.read_h5ad(path, "r") if is_backed else anndata.experimental.read_lazy(path)
            )
    assert_matches_scanpy(adata, genes=TOP_GENES, scale=scale)


def test_pipeline_neither_modifies_nor_densifies_sparse_input(monkeypatch):
    adata = make_preprocessed(genes=TOP_GENES, scale=CLIPPED | {"zero_center": False})
    adata = adata[:, np.arange(GENE_COUNT)[::-1]].copy()  # unsorted indices
    matrices = [adata.X, adata.layers["counts"]]
    snapshots = pickle.dumps([(matrix.data, matrix.indices) for matrix in matrices])
    monkeypatch.setattr(sparse.csr_matrix, "toarray", lambda *_, **__: pytest.fail("densified"))
    pipeline = infer_stages(adata).pipeline
    cells = load_cells(read_stored_data(adata), pipeline).select(CELL_MASK)
    restored_pipeline, restored_cells = pickle.loads(pickle.dumps((pipeline, cells)))
    np.testing.assert_array_equal(
        pipeline.apply(cells).coordinates, restored_pipeline.apply(restored_cells).coordinates
    )
    assert pickle.dumps([(matrix.data, matrix.indices) for matrix in matrices]) == snapshots
