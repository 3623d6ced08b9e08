"""On random pipelines with random edits, the inference claims only true values, and reruns them."""

import numpy as np
import pytest
import scanpy as sc
from anndata.acc import A
from scanpy_pipeline import CELL_MASK, infer_stages, make_counts, run_pipeline
from scipy import sparse
from scipy.spatial.distance import pdist
from support import ignore_library_warnings

from scstab import stages

COMPONENT_COUNT = 8
CHOICES = {
    "target_sum": [1e4, 1e4, None, 2500, "size factors"],
    "transform": [
        "log1p",
        "log1p",
        "log1p",
        "log2",
        "sqrt",
        "arcsinh",
        "none",
        "pearson_residuals",
    ],
    "flavor": ["seurat", "seurat", "cell_ranger", "seurat_v3", None],
    "n_top_genes": [100, 150, 137],
    "hvg_batch": [None, None, "donor"],
    "gene_edit": [None, None, "exclude", "include"],
    "subset": [True, False],
    "correction": [None, None, ["total_counts"], ["total_counts", "share"], ["donor"], "combat"],
    "max_value": ["unscaled", "unscaled", None, 10, 4],
    "component_edit": [None, None, "negate", "drop", "rescale"],
    "removes_cells": [False, False, False, True],
    "stored": ["counts", "raw", "both"],
}


def draw_settings(seed):
    generator = np.random.default_rng(seed)
    return {name: values[generator.integers(len(values))] for name, values in CHOICES.items()}


def run_scanpy(adata, settings):
    """Return a copy after scanpy's steps, and the true rows of the recipe."""
    adata, truth = adata.copy(), {"n_comps": COMPONENT_COUNT, "pca_zero_center": True}
    truth |= transform_counts(adata, settings)
    if settings["stored"] != "counts":
        adata.raw = adata.copy()
    if settings["flavor"] is not None:
        truth |= select_genes(adata, settings)
        adata = adata[:, adata.var["highly_variable"]].copy() if settings["subset"] else adata
    if settings["stored"] == "raw":
        del adata.layers["counts"]
    if settings["correction"] == "combat":
        sc.pp.combat(adata, A.obs["donor"])
        truth["combat.key"] = "donor"
    elif settings["correction"] is not None:
        sc.pp.regress_out(adata, [A.obs[name] for name in settings["correction"]])
        truth["regress_out.keys"] = ", ".join(settings["correction"])
    if settings["max_value"] != "unscaled":
        sc.pp.scale(adata, max_value=settings["max_value"])
        truth |= {"scale_zero_center": True, "max_value": settings["max_value"]}
    sc.pp.pca(adata, COMPONENT_COUNT, svd_solver="arpack")
    truth["n_genes"] = adata.var["highly_variable"].sum() if settings["flavor"] else adata.n_vars
    match settings["component_edit"]:
        case "negate":
            adata.obsm["X_pca"][:, ::2] *= -1
        case "drop":
            adata.obsm["X_pca"] = np.delete(adata.obsm["X_pca"], 1, axis=1)
            truth["pca.drop"] = "1"
        case "rescale":
            adata.obsm["X_pca"][:, -1] *= 1.05
    return adata, truth


def transform_counts(adata, settings):
    target_sum, transform = settings["target_sum"], settings["transform"]
    if transform == "pearson_residuals":
        sc.experimental.pp.normalize_pearson_residuals(adata)
        return {"transform.function": transform, "transform.theta": 100}
    if target_sum == "size factors":
        adata.X = sparse.csr_matrix(adata.X / adata.obs[["factor"]].to_numpy(np.float32))
    else:
        sc.pp.normalize_total(adata, target_sum=target_sum)
    truth = {"target_sum": target_sum or "median"}
    if transform.startswith("log"):
        base = 2 if transform == "log2" else None
        sc.pp.log1p(adata, base=base)
        return truth | {"log_base": base or np.e}
    if transform != "none":
        adata.X = getattr(adata.X, transform)()
    return truth | {"transform.function": transform}


def select_genes(adata, settings):
    is_logarithmic = settings["transform"] in ("log1p", "log2", "arcsinh")
    flavor = settings["flavor"] if is_logarithmic else "seurat_v3"
    batch = settings["hvg_batch"] if flavor != "seurat_v3" else None
    sc.pp.highly_variable_genes(
        adata,
        flavor=flavor,
        n_top_genes=settings["n_top_genes"],
        use=A.layers["counts"] if flavor == "seurat_v3" else None,
        batch=batch and A.obs[batch],
    )
    is_listed = np.arange(adata.n_vars) % 50 == 7
    if settings["gene_edit"] == "exclude":
        adata.var["highly_variable"] &= ~is_listed
    elif settings["gene_edit"] == "include":
        adata.var["highly_variable"] |= is_listed
    return {
        "hvg_flavor": flavor,
        "hvg_batch": batch,
        "select_genes.n_top_genes": settings["n_top_genes"],
    }


@pytest.fixture(scope="module")
def counts():
    adata = make_counts()[:, 2:].copy()
    totals = np.asarray(adata.X.sum(axis=1), float).ravel()
    adata.obs["total_counts"] = totals
    adata.obs["share"] = np.asarray(adata.X[:, :40].sum(axis=1)).ravel() / totals
    adata.obs["n_genes"] = adata.X.getnnz(axis=1)
    adata.obs["factor"] = totals / totals.mean() * (1 + 0.1 * adata.obs["population"].cat.codes)
    return adata


@pytest.mark.parametrize("seed", range(20))
def test_recorded_and_inferred_values_are_true(counts, seed):
    settings = draw_settings(seed)
    with ignore_library_warnings():
        adata, truth = run_scanpy(counts, settings)
    if settings["removes_cells"]:
        adata = adata[adata.obs["lane"].eq("x") | adata.obs["population"].ne("0")].copy()
    pipeline, reason, is_exact = infer_stages(adata)

    rows = pipeline.list_recipe_rows()
    claimed = {
        name: row.value for name, row in rows.items() if row.source in ("recorded", "inferred")
    }
    assert claimed == {name: truth.get(name) for name in claimed}, settings
    assert eval(repr(pipeline), vars(stages) | {"Pipeline": type(pipeline)}) == pipeline
    if settings["component_edit"] == "rescale":
        assert not is_exact, settings
    elif not settings["removes_cells"]:
        assert is_exact, settings
        has_lost_counts = settings["transform"] == "pearson_residuals" and (
            settings["stored"] == "raw" or settings["subset"]
        )
        has_all_genes = not settings["subset"] or settings["stored"] != "counts"
        assert not reason or has_lost_counts or not has_all_genes, settings
    # An edit is seen only where it changed the reference, and a drop needs distinct components.
    if is_exact and not reason and settings["gene_edit"] is None:
        with ignore_library_warnings():
            expected = run_scanpy(counts[CELL_MASK], settings)[0].obsm["X_pca"]
        actual = run_pipeline(adata, pipeline).coordinates
        np.testing.assert_allclose(pdist(actual[::3]), pdist(expected[::3]), rtol=2e-2)
