"""The split test and the artefact screen, on simulated counts with known structure."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from scipy import sparse
from scipy.stats import false_discovery_control, ks_2samp
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from support import NO_PROGRESS, assert_rejected, run_tool, with_expression

from scstab import get, tl
from scstab._analyses.boundaries.artefacts import Covariate, screen_clusters
from scstab._analyses.boundaries.split_test import (
    ClusterExpression,
    bound_singular_value_tail,
    estimate_depths,
    run_split_test,
)
from scstab._core.labels import encode_labels

GENE_COUNT = 300


def simulate_counts(factor, seed=0, depth_spread=0.4):
    """Return negative binomial counts whose log means depend linearly on `factor`."""
    generator = np.random.default_rng(seed)
    log_means = generator.normal(0, 1, GENE_COUNT) + np.outer(
        factor, generator.normal(0, 0.1, GENE_COUNT)
    )
    log_means += generator.normal(0, depth_spread, (len(factor), 1))
    means = np.exp(log_means) * generator.gamma(4, 1 / 4, log_means.shape)
    return generator.poisson(means).astype(np.float32)


def normalize(counts):
    return np.log1p(counts / counts.sum(axis=1, keepdims=True) * 500)


def run_on_labels(values, is_second):
    parts = (sparse.csr_matrix(values[is_second == side]) for side in (False, True))
    return run_split_test(
        *(ClusterExpression.from_matrix(part, estimate_depths(part)) for part in parts)
    )


def make_counts(factor, **columns):
    obs = pd.DataFrame(columns, [f"cell{index}" for index in range(len(factor))])
    var = pd.DataFrame(index=[f"gene{index}" for index in range(GENE_COUNT)])
    return AnnData(sparse.csr_matrix(simulate_counts(factor)), obs, var)


@pytest.fixture
def chain():
    """Four labels along one factor: `a` and `b` are one population, and `c` and `d` another."""
    generator = np.random.default_rng(1)
    factor = np.r_[np.zeros(160), generator.uniform(6, 12, 240)]
    labels = np.r_[["a", "b"] * 80, np.where(factor[160:] < 9, "c", "d")]
    adata = make_counts(factor, label=labels)
    adata.obsm["X_pca"] = np.c_[factor, generator.normal(0, 0.5, (400, 4))].astype(np.float32)
    adata.obsm["X_pca"][:4, 0] = 5.5  # a few cells that connect the populations in the graph
    return adata


def read_evidence(adata, **options):
    tl.boundaries(adata, "label", n_jobs=1, **options)
    table = get.boundaries(adata, "label")
    return dict(zip(table["cluster"] + table["other"], table["evidence"], strict=True))


def test_tail_bound_holds_for_simulated_matrices_and_is_tight():
    matrices = np.random.default_rng(0).normal(size=(100_000, 3, 3))
    largest, scores = np.linalg.svdvals(matrices)[:, 0], np.array([2, 2.5, 3, 3.5, 4, 4.5])
    ratios = bound_singular_value_tail(scores) / (largest[:, None] > scores).mean(axis=0)
    assert ((ratios > 1) & (ratios < 2.5)).all()


def test_clusters_of_one_population_keep_the_error_rate():
    p_values = []
    for seed in range(40):
        values = normalize(simulate_counts(np.zeros(200), seed))
        components = PCA(10, random_state=0).fit_transform(values)
        labels = KMeans(3, n_init=1, random_state=0).fit_predict(components)
        p_values.append(run_on_labels(values[labels < 2], labels[labels < 2] == 1).p)
    assert np.mean(np.array(p_values) < 0.05) <= 0.05


@pytest.mark.parametrize("sizes", [(30, 30), (200, 12)])
def test_two_populations_replicate_and_shuffled_labels_do_not(sizes):
    is_second = np.repeat([False, True], sizes)
    values = normalize(simulate_counts(6 * is_second))
    test = run_on_labels(values, is_second)
    assert test.p < 0.001
    assert test.replication > 0.3
    generator = np.random.default_rng(0)
    shuffled = [run_on_labels(values, generator.permutation(is_second)).p for _ in range(40)]
    assert np.mean(np.array(shuffled) < 0.05) <= 0.05


def test_evidence_follows_the_planted_structure(chain):
    evidence = read_evidence(chain)
    assert (evidence.pop("ab"), evidence.pop("cd")) == ("unsupported", "continuous")
    assert set(evidence.values()) == {"distinct"}
    table = get.boundaries(chain)
    np.testing.assert_allclose(table["q"], false_discovery_control(table["p"]))
    is_separated = (table["density_z"] > 3) & (table["density_ratio_upper"] < 0.6)
    assert is_separated.equals(table["verdict"] == "separated")
    assert "distinct" not in set(get.boundaries(chain, max_density_ratio=0)["evidence"])
    means = pd.DataFrame(normalize(chain.X.toarray()), columns=chain.var_names)
    means = means.groupby(chain.obs["label"].to_numpy()).mean()
    for row in table.query("evidence != 'unsupported'").itertuples():
        differences = means.loc[row.cluster] - means.loc[row.other]
        assert (differences.rank(pct=True)[row.genes.split(", ")] > 0.9).all()
        assert (differences.rank(pct=True)[row.other_genes.split(", ")] < 0.1).all()


@pytest.mark.parametrize("form", ["log", "normalised", "raw", "layer", "scaled", "csc", "backed"])
def test_every_form_of_expression_gives_the_same_evidence(chain, form, tmp_path):
    expected = read_evidence(chain.copy())
    if form == "layer":
        chain.layers["counts"] = chain.X.copy()
    sc.pp.normalize_total(chain, target_sum=1e4 if form == "normalised" else None)
    if form != "normalised":
        sc.pp.log1p(chain)
    if form == "raw":
        chain.raw = chain.copy()
    if form in ("raw", "layer", "scaled"):
        chain.X = sc.pp.scale(chain.X.toarray())
        chain = chain if form == "scaled" else chain[:, : 10 if form == "raw" else None].copy()
    if form == "csc":
        chain.X = chain.X.tocsc()
    if form == "backed":
        chain.write_h5ad(tmp_path / "cells.h5ad")
        chain = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    assert read_evidence(chain) == expected


def test_labels_need_nothing_but_expression(chain):
    del chain.obsm["X_pca"]
    evidence = read_evidence(chain)
    assert (evidence["ab"], evidence["cd"]) == ("unsupported", "continuous")


@pytest.mark.parametrize(
    ("column", "options"),
    [("donor", {}), ("lane", {"sample": "lane"}), ("stress", {"qc": "stress"})],
)
def test_split_that_a_column_explains_is_technical(column, options):
    is_second = np.arange(300) % 2 == 1
    values = is_second + np.random.default_rng(0).normal(0, 0.02, 300)
    adata = make_counts(3 * values, label=np.where(is_second, "b", "a"))
    assert read_evidence(adata)["ab"] in ("distinct", "continuous")
    adata.obs[column] = values if column == "stress" else np.where(is_second, "x", "y")
    assert read_evidence(adata, **options) == {"ab": "technical"}
    assert list(get.boundaries(adata)["explained_by"]) == [column]


def test_batch_effect_that_the_labels_ignore_is_not_technical():
    batches = np.arange(300) % 2
    adata = make_counts(5 * batches, label=np.repeat(["a", "b"], 150), batch=batches)
    assert read_evidence(adata) == {"ab": "unsupported"}


def test_tiny_cluster_and_few_genes_are_undetermined(chain):
    assert set(read_evidence(chain[:, :10].copy()).values()) == {"undetermined"}
    adata = make_counts(np.zeros(200), label=np.repeat(["a", "b"], [194, 6]))
    assert read_evidence(adata) == {"ab": "undetermined"}


@pytest.mark.parametrize(("shift", "evidence"), [(1.5, "unsupported"), (8, "undetermined")])
def test_small_cluster_is_unsupported_only_without_a_density_minimum(shift, evidence):
    adata = make_counts(np.zeros(200), label=np.repeat(["a", "b"], [193, 7]))
    adata.obsm["X_pca"] = np.random.default_rng(0).normal(size=(200, 3))
    adata.obsm["X_pca"][193:, 0] += shift
    assert read_evidence(adata) == {"ab": evidence}
    assert get.boundaries(adata)["p"].item() > 0.5


def test_result_survives_saving_and_renaming_and_is_flagged_when_stale(chain, tmp_path):
    tl.boundaries(chain, "label", n_jobs=1)
    expected = get.boundaries(chain)
    chain.write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad")
    pd.testing.assert_frame_equal(get.boundaries(adata), expected)
    tl.boundaries(adata, "label", n_jobs=2)
    pd.testing.assert_frame_equal(get.boundaries(adata), expected)
    adata.obs["label"] = adata.obs["label"].cat.rename_categories(str.upper)
    assert list(get.boundaries(adata)["cluster"]) == list(expected["cluster"].str.upper())
    with pytest.warns(UserWarning, match="stale"):
        assert "stale" in get.boundaries(adata[:100].copy())
    tl.clear(adata)
    assert "label_boundaries" not in adata.uns


def test_stability_stores_the_tests_and_uses_those_of_the_tool(adata):
    adata = with_expression(adata)
    on_request = tl.resolution(adata, copy=True, **NO_PROGRESS)
    run_tool("stability", adata, perturbations="resolution")
    expected = get.boundaries(on_request).drop(columns="mixed")
    assert (expected["q"] < 0.05).any()
    stored = adata.copy()
    stored.X = None
    pd.testing.assert_frame_equal(get.boundaries(stored).drop(columns="mixed"), expected)
    with_sample = get.boundaries(adata, sample="truth")
    tl.boundaries(adata, "leiden", sample="truth", n_jobs=1)
    pd.testing.assert_frame_equal(get.boundaries(adata), with_sample)
    assert "technical" in set(get.boundaries(adata)["evidence"])
    assert set(get.clusters(adata, by="cluster")["artefact"]) == {"truth"}


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("absent", {}, "labels='absent' is not a column"),
        ("label", {"qc": "absent"}, "qc='absent' is not a column"),
        ("label", {"sample": "absent"}, "sample='absent' is not a column"),
        ("label", {"layer": "absent"}, "layer='absent' does not exist"),
        ("label", {"use_rep": "absent"}, "no representation 'absent'"),
        ("label", {"gene_symbols": "absent"}, "not a column of .var"),
    ],
)
def test_invalid_arguments_are_rejected(chain, labels, options, message):
    with assert_rejected(chain, message):
        tl.boundaries(chain, labels, **options)


def test_missing_or_invalid_expression_is_rejected(chain, adata):
    with assert_rejected(adata, "no expression"):
        tl.boundaries(adata, "leiden")
    chain.X.data[0] = np.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        tl.boundaries(chain, "label")


@pytest.fixture
def screened():
    """Five labels of 100 cells, of which each of the first four has one planted artefact."""
    generator, labels = np.random.default_rng(0), np.repeat(list("abcde"), 100)
    columns = {
        "label": labels,
        "donor": np.where(labels == "a", generator.choice(2, 500), generator.choice(8, 500)),
        "nCount_RNA": generator.lognormal(8, 0.3, 500)
        * np.select([labels == "b", labels == "e"], [0.2, 5], 1),
        "predicted_doublet": generator.random(500) < np.where(labels == "c", 0.7, 0.03),
        "phase": np.where(labels == "d", "S", generator.choice(["G1", "G1", "G1", "S"], 500)),
    }
    adata = AnnData(obs=pd.DataFrame(columns).rename(index=str))
    tl.compare(adata, "label", partitions="donor")
    return adata


def test_screen_names_each_cause_with_its_shares(screened):
    table, obs = get.clusters(screened, by="cluster"), screened.obs
    expected = {"a": "donor", "b": "nCount_RNA", "c": "predicted_doublet", "d": "phase", "e": ""}
    assert table["artefact"].to_dict() == expected
    assert (table["action"] == "check").equals(table["artefact"] != "")
    shares = obs["donor"].isin([0, 1]).groupby(obs["label"] == "a").mean()
    clause = f"100% of its cells are from donor 0 or 1, against {shares[False]:.0%} of the others"
    assert table["advice"]["a"].endswith(f"{clause}: check donor.")
    (finding,) = (item for item in get.findings(screened) if item.startswith("Check"))
    assert all(column in finding for column in expected.values())


def test_column_that_flags_every_cluster_is_stated_once(screened):
    findings = get.findings(screened, sample="label")
    assert "Check label in clusters " in findings[1]
    assert findings[1].count("label") == 1


def test_stated_qc_columns_give_a_median_a_share_or_a_category(screened):
    obs = screened.obs
    obs["depth"] = obs["nCount_RNA"]
    options = {"qc": ["depth", "predicted_doublet", "phase"], "sample": "donor"}
    table, groups = (
        get.clusters(screened, by="cluster", **options).sort_index(),
        obs.groupby("label"),
    )
    assert list(table["median_depth"]) == list(groups["depth"].median())
    assert list(table["share_predicted_doublet"]) == list(groups["predicted_doublet"].mean())
    assert list(table["top_phase"]) == ["G1", "G1", "G1", "S", "G1"]
    assert list(table["top_phase_share"]) == list(
        groups["phase"].value_counts(True).groupby("label").max()
    )
    assert table["artefact"]["e"] == "depth"  # either extreme of a column without a usual name
    assert "depth" in " ".join(get.findings(screened, **options))


def test_contrast_of_a_number_is_the_kolmogorov_smirnov_distance():
    codes = np.repeat([0, 1], [300, 700])
    values = np.random.default_rng(0).normal(3 * codes, 1)
    covariate = Covariate("score", "number", values, (), encode_labels(codes))
    expected = ks_2samp(values[:300], values[300:]).statistic
    assert covariate.separates(0, 1) == pytest.approx(expected, abs=0.02)


def test_small_clusters_among_many_samples_are_not_flagged_by_chance():
    labels = encode_labels(np.r_[np.repeat(range(50), 8), np.full(2000, 50)])
    samples = encode_labels(np.random.default_rng(0).integers(60, size=2400))
    covariate = Covariate("sample", "sample", samples.codes, samples.names, labels)
    assert screen_clusters([covariate], np.zeros((51, 51), bool)) == {}
