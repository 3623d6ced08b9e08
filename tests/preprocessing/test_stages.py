"""Each stage gives scanpy's values in any order, and the inference finds and checks it."""

from dataclasses import dataclass

import numpy as np
import pytest
import scanpy as sc
from anndata.acc import A
from scanpy_pipeline import (
    CELL_MASK,
    COMPONENT_COUNT,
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

from scstab import Pipeline
from scstab._inference.preprocessing import check_preprocessing
from scstab._input.preprocessing import read_stored_data
from scstab.stages import (
    PCA,
    Combat,
    Input,
    Normalize,
    RegressOut,
    Scale,
    SelectGenes,
    Stage,
    Transform,
)
from scstab.stages._base import STAGE_TYPES
from scstab.stages._normalization import invert_values, transform_values

TOP_GENES = {"n_top_genes": 100}
CORRECTIONS = {
    "regress_out": (
        RegressOut(["total", "outlying"]),
        lambda adata: sc.pp.regress_out(adata, [A.obs["total"], A.obs["outlying"]]),
    ),
    "regress_labels": (
        RegressOut("lane"),
        lambda adata: sc.pp.regress_out(adata, [A.obs["lane"]]),
    ),
    "combat": (Combat("donor"), lambda adata: sc.pp.combat(adata, A.obs["donor"])),
    "combat_covariates": (
        Combat("donor", ["lane", "total"]),
        lambda adata: sc.pp.combat(
            adata, A.obs["donor"], covariates=[A.obs["lane"], A.obs["total"]]
        ),
    ),
    "scale": (Scale(2), lambda adata: sc.pp.scale(adata, max_value=2)),
}


def make_log_values():
    adata = make_counts()[:, 2:].copy()
    adata.obs["total"] = np.asarray(adata.X.sum(axis=1), float).ravel()
    adata.obs["outlying"] = np.asarray(adata.X[:, :20].sum(axis=1), float).ravel() ** 3
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return adata


@pytest.mark.parametrize(
    "names",
    [
        ("regress_out", "scale"),
        ("scale", "regress_labels"),
        ("combat", "scale"),
        ("regress_labels", "combat"),
        ("combat_covariates",),
    ],
    ids="-".join,
)
def test_corrections_give_scanpy_values_and_stay_sparse(names):
    adata = make_log_values()
    pipeline = Pipeline(input=Input("X"), **{name: CORRECTIONS[name][0] for name in names})
    cells, expected = run_pipeline(adata, pipeline), adata[CELL_MASK].copy()
    with ignore_library_warnings():
        for name in names:
            CORRECTIONS[name][1](expected)
    assert sparse.issparse(cells.expression.matrix)
    np.testing.assert_allclose(cells.read_matrix(), expected.X, atol=2e-4)
    coordinates = sc.pp.pca(np.asarray(expected.X), COMPONENT_COUNT)
    assert_same_distances(PCA(COMPONENT_COUNT).apply(cells).coordinates, coordinates)


@pytest.mark.parametrize("name", ["combat", "regress_out"])
@pytest.mark.parametrize("is_selected_first", [True, False])
def test_correction_of_all_genes_is_inferred_after_x_is_replaced(name, is_selected_first):
    def preprocess(adata):
        log_values = adata.X.copy()
        steps = [
            lambda adata: sc.pp.highly_variable_genes(adata, **TOP_GENES),
            CORRECTIONS[name][1],
        ]
        with ignore_library_warnings():
            for step in steps if is_selected_first else steps[::-1]:
                step(adata)
        sc.pp.pca(adata, COMPONENT_COUNT)
        adata.X = log_values
        return adata

    adata = preprocess(make_log_values())
    pipeline, reason, is_exact = infer_stages(adata)
    assert (pipeline[name], reason, is_exact) == (CORRECTIONS[name][0], "", True)
    expected = preprocess(make_log_values()[CELL_MASK].copy()).obsm["X_pca"]
    assert_same_distances(run_pipeline(adata, pipeline).coordinates, expected)


def test_regression_on_deleted_column_is_not_absorbed_by_a_tolerance():
    adata = make_log_values()
    log_values = adata.X.copy()
    sc.pp.regress_out(adata, [A.obs["total"]])
    sc.pp.pca(adata, COMPONENT_COUNT)
    adata.X = log_values
    del adata.obs["total"]
    assert infer_stages(adata) == (
        Pipeline(),
        "no stored expression matrix reproduces 'X_pca'",
        False,
    )


@pytest.mark.parametrize(
    "options", [{"svd_solver": "randomized"}, {"chunked": True, "chunk_size": 100}]
)
def test_stages_before_an_approximate_solver_are_inferred(options):
    adata = make_preprocessed(genes=TOP_GENES, scale={"max_value": 10})
    sc.pp.pca(adata, COMPONENT_COUNT, **options)
    pipeline, reason, _ = infer_stages(adata)
    assert (pipeline["select_genes"], reason) == (SelectGenes(100), "")


def test_minimum_number_of_batches_is_inferred():
    adata = make_preprocessed(target_sum=None, genes={"batch": A.obs["donor"]})
    adata.var["highly_variable"] = adata.var["highly_variable_nbatches"] >= 2
    sc.pp.pca(adata, COMPONENT_COUNT)
    expected = SelectGenes(batch_key="donor", min_batches=2)
    assert infer_stages(adata).pipeline["select_genes"] == expected


def test_subset_by_batch_count_keeps_the_overall_flags():
    adata = make_preprocessed(target_sum=None, genes={"batch": A.obs["donor"]})
    adata.raw = adata.copy()
    adata = adata[:, adata.var["highly_variable_nbatches"] >= 2].copy()
    assert not adata.var["highly_variable"].all()
    sc.pp.pca(adata, COMPONENT_COUNT)
    pipeline = infer_stages(adata).pipeline
    assert pipeline["select_genes"] == SelectGenes(batch_key="donor", min_batches=2, overall=True)
    genes = run_pipeline(adata, pipeline, None).var_names
    assert list(genes) == list(adata.var_names[adata.var["highly_variable"]])


@pytest.mark.parametrize("base", [None, 2.0])
def test_logarithm_and_its_inverse_are_exact_to_rounding(base):
    values = np.append(0, np.exp(np.linspace(-20, 9, 100_000))).astype(np.float32)
    expected = np.log1p(values, dtype=float) / np.log(base or np.e)
    logarithms = transform_values("log1p", base, values.copy())
    np.testing.assert_allclose(logarithms, expected, rtol=5e-7)
    np.testing.assert_allclose(invert_values("log1p", base, logarithms), values, rtol=5e-6)


def test_flavor_is_inferred_without_a_record():
    adata = make_preprocessed(genes=TOP_GENES | {"flavor": "seurat_v3"})
    adata.var, adata.uns = adata.var[[]], {}
    assert infer_stages(adata).pipeline["select_genes"] == SelectGenes(100, "seurat_v3")


def test_clipping_only_above_is_inferred():
    adata = make_preprocessed(genes=TOP_GENES, scale={})
    adata.X = np.minimum(adata.X, 1.5)
    sc.pp.pca(adata, COMPONENT_COUNT)
    assert infer_stages(adata).pipeline["scale"] == Scale(1.5, clip_below=False)


def test_excluded_genes_stay_excluded_in_a_run():
    adata = make_preprocessed(genes=TOP_GENES)
    excluded = adata.var.nlargest(4, "dispersions_norm").index
    adata.var.loc[excluded, "highly_variable"] = False
    sc.pp.pca(adata, COMPONENT_COUNT)
    pipeline = infer_stages(adata).pipeline
    assert set(pipeline["select_genes"].exclude) == set(excluded)
    assert pipeline["select_genes"].get_source("exclude") == "fitted"
    assert not run_pipeline(adata, pipeline).var_names.isin(excluded).any()


def test_stages_are_only_fitted_after_cells_were_removed():
    adata = make_preprocessed(genes=TOP_GENES, scale={})[20:].copy()
    pipeline, _, is_exact = infer_stages(adata)
    assert not is_exact
    assert (
        get_rows(pipeline).items() >= {"n_comps": COMPONENT_COUNT, "hvg_flavor": "seurat"}.items()
    )
    assert pipeline["normalize"].get_source("target_sum") == "fitted"
    assert check_preprocessing(read_stored_data(adata), pipeline, "X_pca").pipeline == pipeline


def test_overwritten_pcs_are_recovered_after_a_rare_cluster_was_removed():
    adata = make_counts()
    counts = adata.X.toarray()
    counts[:6, 10:90] += 20
    adata.layers["counts"] = sparse.csr_matrix(counts)
    preprocess(adata, scale={})
    adata.obsm["X_pca"] = sc.pp.harmony_integrate(adata, A.obs["donor"], out=True, rng=0)
    pipeline = infer_stages(adata[6:].copy()).pipeline
    assert pipeline["harmony"].batch == ("donor",)


def test_other_correction_written_over_the_pcs_keeps_them_fixed():
    adata = make_preprocessed(genes=TOP_GENES)
    adata.obsm["X_pca"][:, 0] += 0.2 * np.abs(adata.obsm["X_pca"][:, 1:3]).sum(axis=1)
    adata.obs = adata.obs[[]]
    pipeline, reason, _ = infer_stages(adata)
    assert not pipeline
    assert "overwritten" in reason


def test_registered_stage_is_inferred(monkeypatch):
    @dataclass(frozen=True)
    class Cap(Stage):
        name, title, position = "cap", "capping", 45
        limit: float

        def apply(self, cells):
            return cells.replace_matrix(cells.read_matrix().minimum(self.limit))

        @classmethod
        def infer(cls, evidence, cells):
            yield cls(4.0, sources={"limit": "fitted"})

    monkeypatch.setitem(STAGE_TYPES, "Cap", Cap)
    adata = make_preprocessed(genes=TOP_GENES)
    adata.layers["capped"] = adata.X.minimum(4.5)
    sc.pp.pca(adata, COMPONENT_COUNT, use=A.layers["capped"])
    del adata.layers["capped"]
    assert infer_stages(adata).pipeline.list_recipe_rows()["cap.limit"] == (4.5, "inferred")


@pytest.mark.parametrize(
    "changes",
    [
        {"normalize": Normalize(5000), "scale": None},
        {"transform": Transform("sqrt")},
        {"select_genes": SelectGenes(99)},
        {"regress_out": RegressOut("lane")},
        {"scale": None},
        {"pca": PCA(COMPONENT_COUNT + 1, drop=[2])},
    ],
    ids="-".join,
)
def test_stated_pipeline_is_refused_at_its_first_wrong_stage(changes):
    adata = make_preprocessed(genes=TOP_GENES, scale={"max_value": 10})
    stored, pipeline = read_stored_data(adata), infer_stages(adata).pipeline
    assert check_preprocessing(stored, pipeline, "X_pca").is_exact
    with pytest.raises(ValueError, match=f"^The stage '{next(iter(changes))}' contradicts"):
        check_preprocessing(stored, pipeline.replace(**changes), "X_pca")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": Input("layers.absent")}, "'layers.absent', which is missing"),
        ({"regress_out": RegressOut("absent")}, "'absent', which .obs lacks"),
        ({"select_genes": SelectGenes(include=["absent"])}, "'absent', which the input lacks"),
        ({"select_genes": SelectGenes(genes="var.absent")}, "'var.absent', which the input lacks"),
    ],
)
def test_missing_slot_column_or_gene_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        run_pipeline(make_counts(), Pipeline(input=Input("X")).replace(**changes))


@pytest.mark.parametrize(
    ("stage_type", "options", "message"),
    [
        (Input, {"slot": "counts"}, "A slot must be"),
        (Normalize, {"target_sum": 1, "size_factors": "size"}, "not both"),
        (Transform, {"function": "log"}, "function must be one of"),
        (SelectGenes, {"flavor": "seurat_v3"}, "Pass n_top_genes"),
        (SelectGenes, {"exclude": "MALAT1"}, "exclude must be a list"),
        (RegressOut, {"keys": []}, "keys is empty"),
        (Scale, {"max_value": -1}, "max_value must be a positive"),
        (PCA, {"n_comps": 1, "drop": [0]}, "drop removes all"),
    ],
)
def test_invalid_parameter_is_refused(stage_type, options, message):
    with pytest.raises(ValueError, match=message):
        stage_type(**options)
