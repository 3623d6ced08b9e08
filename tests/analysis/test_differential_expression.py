"""Differential expression between conditions, in the reference and in every run."""

from functools import cache
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from legibility import assert_legible, words
from report_page import read_rows, write_page
from scipy import sparse, stats
from support import write_and_read

import scstab
from scstab._analyses.differential_expression import voom
from scstab._input.design import read_design

DESIGN = {"sample": "sample", "condition": "condition"}
R_VALUES = Path(__file__).with_name("voom.csv")
"""What voom.R gave for ``generate_sums``, with limma 3.54.1 and edgeR 3.40.2."""
SAMPLES = pd.DataFrame(
    {
        "donor": np.tile(list("abcdef"), 2),
        "condition": np.repeat(["control", "treated"], 6),
        "age": [31, 45, 52, 38, 60, 27, 33, 58, 41, 49, 29, 64],
        "stage": np.tile(["early", "late", "mid"], 4),
    },
    pd.Index([f"s{number:02}" for number in range(12)], name="sample"),
)
FORMULAS = {
    "~ condition": {},
    "~ donor + condition": {"paired_by": "donor"},
    "~ age + condition": {"covariates": "age"},
}
TRUE_GENES, NEIGHBOUR_GENES = [f"g{n}" for n in range(5)], [f"g{n}" for n in range(5, 15)]


def generate_sums():
    """Return samples × genes of negative binomial counts. NumPy never changes RandomState."""
    generator = np.random.RandomState(0)
    means = np.outer(generator.uniform(0.3, 2, 12), generator.lognormal(2.5, 1.5, 150))
    means[6:, :20] *= 3
    shapes = generator.uniform(3, 30, 150)
    return generator.poisson(generator.gamma(shapes, means / shapes)).astype(float)


def read_matrices(**design):
    cells = anndata.AnnData(obs=SAMPLES.assign(sample=SAMPLES.index).rename_axis(None))
    return read_design(cells, **DESIGN | design).build_matrices(np.arange(12))


@cache
def _build_study():
    """Three types, of which 'rare' is confined to one sample.

    TRUE_GENES respond to the treatment in T. NEIGHBOUR_GENES mark B, some of whose treated cells
    the reference calls T. The runs are the true types.
    """
    generator = np.random.default_rng(0)
    obs = SAMPLES.reset_index().iloc[np.arange(1200) % 12].reset_index(drop=True).rename(index=str)
    obs["type"] = np.where(np.arange(1200) < 600, "T", "B")
    obs.loc[obs.index[::12][-15:], "type"] = "rare"
    is_treated = (obs["condition"] == "treated").to_numpy()
    means = generator.lognormal(0, 0.7, 120) * generator.lognormal(0, 0.1, (12, 120))
    means = means[np.arange(1200) % 12]
    means[is_treated & (obs["type"] == "T"), :5] *= 4
    means[obs["type"] == "B", 5:15] *= 10
    is_mislabelled = is_treated & (obs["type"] == "B") & (np.arange(1200) < 720)
    obs["label"] = obs["type"].mask(is_mislabelled, "T")
    counts = sparse.csr_matrix(generator.poisson(means), dtype="f4")
    var = pd.DataFrame({"symbol": [f"S{n}" for n in range(120)]}, [f"g{n}" for n in range(120)])
    adata = anndata.AnnData(counts, obs, var)
    adata.strings_to_categoricals()
    types = adata.obs["type"]
    runs = {f"part{n}": types.where(generator.random(1200) < 0.95) for n in range(4)}
    scstab.tl.compare(adata, "label", partitions=pd.DataFrame(runs | {"all": types}))
    return adata


@pytest.fixture
def study():
    return _build_study().copy()


def compute_table(adata, by=None, **options):
    scstab.tl.differential_expression(adata, **DESIGN | {"n_jobs": 1} | options)
    return scstab.get.differential_expression(adata, by=by)


@pytest.mark.parametrize("formula", FORMULAS)
def test_voom_equals_r(formula):
    expected = pd.read_csv(R_VALUES, index_col="formula").loc[formula]
    sums, matrices = generate_sums(), read_matrices(**FORMULAS[formula])
    genes = voom.select_genes(sums, matrices)
    assert list(genes) == list(expected["gene"])
    fit, conservative = (voom.fit_voom(sums[:, genes], matrices, df) for df in (np.inf, 3))
    np.testing.assert_allclose(fit.effects[:, 0], expected["logFC"], atol=1e-5)
    np.testing.assert_allclose(np.sqrt(fit.f), expected["t"].abs(), atol=1e-5)
    np.testing.assert_allclose(fit.p, expected["P.Value"], rtol=1e-4)
    df = 12 - matrices.full.shape[1] + 3
    np.testing.assert_allclose(conservative.p, 2 * stats.t.sf(expected["t"].abs(), df), rtol=1e-4)


@pytest.mark.parametrize("point_count", [11, 60, 700])
def test_lowess_equals_statsmodels(point_count):
    generator = np.random.default_rng(point_count)
    x = generator.exponential(size=point_count)
    y = np.sin(x) + generator.standard_t(3, point_count) / 5
    expected = sm.nonparametric.lowess(y, x, 0.5, delta=0.01 * np.ptp(x), return_sorted=False)
    np.testing.assert_allclose(np.interp(x, *voom.fit_lowess(x, y)), expected, atol=1e-6)


def test_overall_test_equals_weighted_least_squares():
    generator, matrices = np.random.default_rng(0), read_matrices(condition="stage")
    values, weights = generator.normal(size=(12, 3)), generator.uniform(0.2, 5, (12, 3))
    effects, explained, residual = voom._fit_weighted(values, weights, matrices.full, 2)
    for gene in range(3):
        fit = sm.WLS(values[:, gene], matrices.full, weights[:, gene]).fit()
        np.testing.assert_allclose(effects[gene], fit.params[1:])
        assert explained[gene] / 2 / (residual[gene] / 9) == pytest.approx(fit.fvalue)


def test_true_difference_persists_and_that_of_mislabelled_cells_does_not(study):
    table = compute_table(study).loc["T"]
    assert (table.loc[TRUE_GENES + NEIGHBOUR_GENES, "q"] < 0.05).all()
    assert set(table.index[table["persists"]]) == set(TRUE_GENES)
    assert set(table.loc[NEIGHBOUR_GENES, "n_significant"]) == {0}
    assert table.loc[TRUE_GENES, "log2_fold_min"].between(1.5, 2.5).all()


@pytest.mark.parametrize("design", [{}, {"paired_by": "donor"}, {"condition": "stage"}])
def test_counts_of_runs_equal_separate_tests_of_each_partition(study, design):
    study.X = 20 * study.X  # so that every partition passes the gene filter with all genes
    table = compute_table(study, alpha=0.5, **design).loc["T"]
    runs, significant, folds = scstab.get.partitions(study, annotation="type"), 0, []
    for run in runs:
        study.obs["run"] = runs[run].fillna(study.obs["label"])
        rerun = compute_table(study, annotation="run", **design).loc["T"].reindex(table.index)
        has_same_sign = np.sign(rerun["log2_fold"]) == np.sign(table["log2_fold"])
        significant += (rerun["q"] < 0.5) & has_same_sign
        folds.append(rerun["log2_fold"])
    if "condition" in design:  # a run is held to the reference's two conditions
        assert (table["log2_fold_max"] <= np.max(folds, axis=0) + 1e-6).all()
        assert (table["higher_in"] != table["lower_in"]).all()
    else:
        assert list(table["n_significant"]) == list(significant)
        np.testing.assert_allclose(table["log2_fold_max"], np.max(folds, axis=0), atol=1e-6)
    np.testing.assert_allclose(table["q"], stats.false_discovery_control(table["p"]))


def test_run_tests_a_reference_gene_that_its_own_filter_would_drop(study):
    """Each treated sample has 18 counts of g20 in the reference, and 8 in a run."""
    counts, obs = study.X.toarray(), study.obs
    counts[:, 20] = 0
    is_treated_t = (obs["label"] == "T") & (obs["condition"] == "treated")
    counts[is_treated_t & (obs["type"] == "T") & (np.arange(1200) < 96), 20] = 1
    counts[is_treated_t & (obs["type"] == "B"), 20] = 1
    study.X, obs["run"] = counts, obs["type"]
    assert "g20" not in compute_table(study, annotation="run").loc["T"].index
    assert compute_table(study).loc[("T", "g20"), "persists"]


def test_contrast_and_trend_have_the_stated_direction(study):
    study.obs["dose"] = (study.obs["condition"] == "treated") * (study.obs["age"] + 200.0)
    assert (compute_table(study, condition="dose").loc["T"].loc[TRUE_GENES, "log2_fold"] > 1).all()
    table = compute_table(study, groups=["treated", "control"])
    assert (table.loc["T"].loc[TRUE_GENES, "log2_fold"] < -1).all()


def test_untested_label_has_its_reason(study):
    table = compute_table(study, by="cluster")
    assert table["reason"].to_dict() == {
        "B": "",
        "T": "",
        "rare": "0 samples of treated with at least 10 cells",
    }
    assert "the 2 testable of 3 clusters" in " ".join(scstab.get.findings(study))
    with pytest.raises(ValueError, match="The largest, 'T', has 0 samples of control"):
        compute_table(study, min_cells=500)


def test_run_without_the_label_counts_against_its_genes(study):
    types = study.obs["type"].astype(str)
    runs = {
        "absorbed": types.replace("B", "T"),
        "by_condition": types.where(types != "B", study.obs["condition"].astype(str)),
    }
    scstab.tl.compare(study, "label", partitions=pd.DataFrame(runs), name="coarse")
    by_run = compute_table(study, by="run", annotation="label").loc["B"]
    assert by_run["tested"].sum() == 6
    by_run = compute_table(study, by="run").loc["B"]
    assert list(by_run.index[~by_run["tested"]]) == ["coarse_by_condition"]

    runs = dict.fromkeys(runs, types.mask(study.obs["label"] == "T"))
    scstab.tl.compare(study, "label", partitions=pd.DataFrame(runs), name="coarse")
    table = compute_table(study).loc["T"].loc[TRUE_GENES]
    assert (
        table[["n_significant", "n_absent", "n_runs", "persists"]].eq([5, 2, 7, 0]).all(axis=None)
    )


def test_every_layout_of_the_counts_gives_the_same_table(study, tmp_path):
    expected, counts = compute_table(study), study.X
    pd.testing.assert_frame_equal(compute_table(study, n_jobs=2), expected)
    for values in (counts.tocsc(), counts.toarray(), counts.toarray().astype(np.uint8)):
        study.X = values
        pd.testing.assert_frame_equal(compute_table(study), expected)
        study.write_h5ad(tmp_path / "cells.h5ad")
        backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
        pd.testing.assert_frame_equal(compute_table(backed), expected)
        backed.file.close()
    study.X = counts.multiply(1e4 / counts.sum(axis=1)).tocsr().log1p()
    pd.testing.assert_frame_equal(compute_table(study), expected)
    study.X = counts
    study.raw = study
    study = study[:, :20].copy()
    study.X = study.X.toarray() - 0.5
    pd.testing.assert_frame_equal(compute_table(study), expected)


def test_missing_counts_are_reported_with_the_examined_slots(study):
    counts, study.X = study.X, study.X.toarray() - 0.5
    study.layers["scaled"] = study.X
    with pytest.raises(ValueError, match=r"Examined: layers\['scaled'\] and \.X"):
        compute_table(study)
    with pytest.raises(ValueError, match="negative or fractional"):
        compute_table(study, layer="scaled")
    study.layers["spliced"] = study.layers["unspliced"] = counts
    with pytest.raises(ValueError, match="Pass the total counts as layer="):
        compute_table(study)
    assert "differential_expression" not in study.uns["label_stability"]


def test_function_replaces_the_test(study):
    def run_welch_test(counts, samples):
        values = np.log2(counts.div(counts.sum(axis=1), axis=0))
        control, treated = (rows for _, rows in values.groupby(samples["condition"]))
        p = stats.ttest_ind(treated, control, equal_var=False).pvalue
        return pd.DataFrame({"log2_fold": treated.mean() - control.mean(), "p": p})[::-1]

    table = compute_table(study, test=run_welch_test).loc["T"]
    cells = study[study.obs["label"] == "T"]
    expected = run_welch_test(cells.to_df().groupby(cells.obs["sample"]).sum(), SAMPLES)
    np.testing.assert_allclose(table[["log2_fold", "p"]], expected.loc[table.index], 1e-3, 1e-5)
    assert "using the function run_welch_test" in scstab.get.methods(study)
    with pytest.raises(ValueError, match="Return a DataFrame"):
        compute_table(study, test=lambda counts, samples: counts.sum())


def test_result_survives_saving_and_renaming_until_its_design_changes(study, tmp_path):
    expected = compute_table(study, covariates="age", gene_symbols="symbol")
    methods, study = scstab.get.methods(study), write_and_read(study, tmp_path / "cells.h5ad")
    assert scstab.get.methods(study) == methods
    study.obs["label"] = study.obs["label"].cat.rename_categories({"T": "T cell"})
    table = scstab.get.differential_expression(study)
    pd.testing.assert_frame_equal(table, expected.rename({"T": "T cell"}, level="cluster"))
    assert table.loc[("T cell", "S0"), "persists"]
    study.obs["condition"] = study.obs["condition"].cat.rename_categories(["treated", "control"])
    with pytest.warns(UserWarning, match=r"stale: obs\['condition'\] changed"):
        assert "stale" in scstab.get.differential_expression(study)


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_array, np.asarray])
def test_result_is_stale_once_a_count_is_edited(study, convert):
    expected, counts = compute_table(study), sparse.csr_matrix(study.X).toarray().astype(int)
    study.X = convert(counts)
    pd.testing.assert_frame_equal(scstab.get.differential_expression(study), expected)
    with_fewer_genes = study[:, :4:-1].copy()
    pd.testing.assert_frame_equal(scstab.get.differential_expression(with_fewer_genes), expected)
    counts[7, 3] += 1
    study.X = convert(counts)
    with pytest.warns(UserWarning, match=r"stale: \.X changed\. Run scstab.tl.differential_exp"):
        assert "stale" in scstab.get.differential_expression(study)
    assert "(This is stale: .X changed.)" in scstab.get.methods(study)
    study.X = None
    pd.testing.assert_frame_equal(scstab.get.differential_expression(study), expected)


def test_sentence_report_and_plots_have_the_counts_of_the_table(study, tmp_path):
    table = compute_table(study, by="cluster")
    persistent_count, gene_count = table.loc["T", ["n_persistent", "n_differential"]]
    assert f"T ({persistent_count}/{gene_count})" in " ".join(scstab.get.findings(study))
    section = write_page(study, tmp_path).select_one("#differential_expression")
    clusters, genes = map(read_rows, section.select(".table"))
    assert (len(clusters), len(genes)) == (3, table["n_differential"].sum())

    ax = scstab.pl.differential_expression(study, show=False)
    assert_legible(ax)
    assert f"{persistent_count}/{gene_count}" in words(ax)
    assert "not tested: 0 samples of treated" in words(ax)
    ax = scstab.pl.differential_expression(study, cluster="T", show=False)
    assert_legible(ax)
    (crosses,) = (line for line in ax.lines if line.get_marker() == "X")
    assert len(crosses.get_xdata()) == gene_count - persistent_count
    with pytest.raises(ValueError, match="'rare' was not tested"):
        scstab.pl.differential_expression(study, cluster="rare")


def test_30_labels_and_15000_genes_add_under_10_mb(tmp_path):
    generator, cells = np.random.default_rng(0), np.arange(120)
    obs = pd.DataFrame({"label": cells // 4, "sample": cells % 4, "condition": cells % 2})
    counts = generator.integers(20, 60, (120, 15_000), np.uint8)
    adata = anndata.AnnData(counts, obs.astype(str).rename(index=str))
    scstab.tl.compare(adata, "label", partitions=adata.obs[["label"]])
    adata.write_h5ad(tmp_path / "before.h5ad")

    def return_constants(counts, samples):
        return pd.DataFrame({"log2_fold": 1.0, "p": 0.5}, counts.columns)

    assert len(compute_table(adata, min_cells=1, test=return_constants)) == 450_000
    adata.write_h5ad(tmp_path / "after.h5ad")
    before, after = ((tmp_path / f"{name}.h5ad").stat().st_size for name in ("before", "after"))
    assert after - before < 10e6
