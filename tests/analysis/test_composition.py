"""get.composition, with its plot and its sentences."""

import anndata
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from anndata.acc import A
from claims import add_remnant_runs, find_cluster, find_match, make_planted_cells
from legibility import assert_legible, words
from report_page import write_page
from scipy import stats
from sklearn.cluster import KMeans
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    load_clustered_dataset,
    make_adata,
    make_gaussian_groups,
)

import scstab
from scstab._analyses.composition.quasibinomial import fit_quasibinomial
from scstab._analyses.composition.shares import compare_shares
from scstab._input.design import read_design

DESIGN = {"sample": "sample", "condition": "condition"}
OUTCOME = ["log2_fold", "p", "q"]
SHARES = np.array([0.4, 0.3, 0.2, 0.08, 0.02])
SAMPLES = pd.DataFrame(
    {
        "condition": np.repeat(["a", "b"], 6),
        "donor": np.tile(list("uvwxyz"), 2),
        "stage": np.repeat(["early", "late", "mid"], [3, 5, 4]),
        "dose": np.repeat([0, 0.5, 2, 4], 3),
        "age": [31, 45, 52, 38, 60, 47, 55, 41, 66, 58, 49, 70],
        "batch": list("ppqpqqpqqpqp"),
    }
)


@pytest.fixture
def cells():
    return make_planted_cells()


def get_composition(adata, **options):
    return scstab.get.composition(adata, **DESIGN | options)


def build_scored_cells(counts, samples):
    """Return the cells of a samples × clusters table, with one run that equals the reference."""
    counts = np.asarray(counts)
    rows, clusters = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    obs = pd.DataFrame(samples).iloc[rows].assign(sample=rows, leiden=clusters.astype(str))
    adata = anndata.AnnData(obs=obs.reset_index(drop=True).rename(index=str))
    scstab.tl.compare(adata, "leiden", partitions=adata.obs[["leiden"]].add_suffix("_copy"))
    return adata


def simulate_counts(rng, sample_count=12, folds=1):
    """Return Dirichlet-multinomial counts. ``folds`` multiplies each sample's first cluster."""
    means = np.tile(SHARES, (sample_count, 1))
    means[:, 0] *= folds
    shares = [rng.dirichlet(80 * row / row.sum()) for row in means]
    return rng.multinomial(rng.integers(100, 900, sample_count), shares)


def compute_partition_table(obs, labels, **options):
    """Return the reference's columns for ``labels``, without any matching of runs."""
    adata = anndata.AnnData(obs=obs[["sample", "condition", "donor"]].assign(leiden=labels))
    adata = adata[labels.notna()].copy()
    scstab.tl.compare(adata, "leiden", partitions=adata.obs[["leiden"]].add_suffix("_copy"))
    return get_composition(adata, **options)[OUTCOME]


def fit_statsmodels(shares, weights, matrix, offset=None):
    model = sm.GLM(shares, matrix, sm.families.Binomial(), var_weights=weights, offset=offset)
    return model.fit(tol=1e-12)


def compute_statsmodels_p(shares, totals, weights, null_matrix, matrix):
    """Return the p-value of the deviance's F test, with the largest of the three dispersions."""
    null, full = (fit_statsmodels(shares, weights, columns) for columns in (null_matrix, matrix))
    df, variance = null.df_resid - full.df_resid, full.mu * (1 - full.mu)
    leverage = sm.OLS(shares, np.sqrt(weights * variance)[:, None] * matrix).fit().get_influence()
    effective_df = (1 - leverage.hat_matrix_diag) @ stats.poisson.sf(0, totals * variance)
    scale = np.sqrt(weights * null.mu * (1 - null.mu))[:, None]
    effect = sm.OLS(null.resid_pearson, scale * matrix).fit().fittedvalues
    centred = sm.OLS(null.resid_deviance, matrix).fit().get_influence()
    dispersion = max(
        full.pearson_chi2 / effective_df,
        np.average(centred.resid**2 / (1 - centred.hat_matrix_diag), weights=effect**2),
        np.mean(weights / totals),
    )
    return stats.f.sf((null.deviance - full.deviance) / df / dispersion, df, full.df_resid)


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({}, []),
        ({"paired_by": "donor"}, ["donor"]),
        ({"covariates": ["age", "batch"]}, ["age", "batch"]),
        ({"condition": "dose", "covariates": "batch"}, ["batch"]),
        ({"condition": "stage", "covariates": "age"}, ["age"]),
    ],
)
def test_p_values_and_folds_equal_statsmodels(options, formula):
    counts = simulate_counts(np.random.default_rng(0), folds=np.repeat([1, 2], 6))
    adata, condition = build_scored_cells(counts, SAMPLES), options.get("condition", "condition")
    table = get_composition(adata, **options)
    totals = np.tile(counts.sum(axis=1, dtype=float), (len(SHARES), 1))
    matrices = read_design(adata, **DESIGN | options).build_matrices(np.arange(12))
    weights = fit_quasibinomial(counts.T / totals, totals, matrices).weights

    def encode(samples, columns):
        factors = samples[columns].assign(intercept=1)
        return pd.get_dummies(factors, drop_first=True).to_numpy(float)

    samples = SAMPLES.astype(dict.fromkeys(["condition", "stage"], "category"))
    null_matrix, matrix = encode(samples, formula), encode(samples, [*formula, condition])
    for cluster, (_, row) in enumerate(table.iterrows()):
        shares = counts[:, cluster] / totals[0]
        p = compute_statsmodels_p(shares, totals[0], weights[cluster], null_matrix, matrix)
        assert row["p"] == pytest.approx(p, rel=1e-3)
        fit, mean_shares = fit_statsmodels(shares, weights[cluster], matrix), {}
        for value in samples[condition].unique():
            constant = samples.assign(
                **{condition: pd.Series([value] * 12, dtype=samples[condition].dtype)}
            )
            mean_shares[value] = fit.predict(encode(constant, [*formula, condition])).mean()
        first, second = min(mean_shares), max(mean_shares)
        if condition == "stage":
            first, second = (pick(mean_shares, key=mean_shares.get) for pick in (min, max))
            assert (row["lower_in"], row["higher_in"]) == (first, second)
        expected_fold = np.log2(mean_shares[second] / mean_shares[first])
        assert row["log2_fold"] == pytest.approx(expected_fold, abs=1e-4)
    np.testing.assert_allclose(table["q"], stats.false_discovery_control(table["p"]))


def test_weights_estimate_the_intraclass_correlation():
    counts = simulate_counts(np.random.default_rng(0), 600)
    adata = build_scored_cells(np.ones((600, 1), int), {"condition": ["a", "b"] * 300})
    totals = np.tile(counts.sum(axis=1, dtype=float), (len(SHARES), 1))
    matrices = read_design(adata, **DESIGN).build_matrices(np.arange(600))
    weights = fit_quasibinomial(counts.T / totals, totals, matrices).weights
    np.testing.assert_allclose((totals / weights - 1) / (totals - 1), 1 / 81, rtol=0.25)


@pytest.mark.parametrize("options", [{}, {"paired_by": "donor"}, {"condition": "dose"}])
def test_interval_excludes_zero_exactly_if_p_is_below_five_percent(options):
    rng = np.random.default_rng(1)
    means = np.exp(np.outer(np.repeat([0, 1], 6), rng.normal(0, 0.6, 40)))
    counts = [rng.multinomial(1500, rng.dirichlet(6 * row)) for row in means]
    table = get_composition(build_scored_cells(counts, SAMPLES), **options)
    excludes_zero = (table["log2_fold_lower"] > 0) | (table["log2_fold_upper"] < 0)
    assert 5 < excludes_zero.sum() < 35
    assert list(excludes_zero) == list(table["p"] < 0.05)
    assert table["log2_fold"].between(table["log2_fold_lower"], table["log2_fold_upper"]).all()


def test_interval_covers_the_true_fold():
    rng, is_b = np.random.default_rng(0), SAMPLES["condition"] == "b"
    true_folds = np.tile([2, 1 / 2], 100)
    expected_counts = np.where(is_b.to_numpy()[:, None], true_folds, 1 / true_folds) ** 0.5 * 30
    counts = rng.poisson(rng.gamma(10, expected_counts / 10))
    table = get_composition(build_scored_cells(counts, SAMPLES))
    truth = np.log2(true_folds)[table.index.astype(int)]
    assert (
        0.92 <= ((table["log2_fold_lower"] < truth) & (truth < table["log2_fold_upper"])).mean() < 1
    )


@pytest.mark.parametrize("paired_by", [None, "donor"])
def test_run_columns_equal_a_loop_over_partitions(cells, paired_by):
    reference, runs = cells.obs["leiden"], scstab.get.partitions(cells)
    table = get_composition(cells, paired_by=paired_by)
    by_run = get_composition(cells, paired_by=paired_by, by="run")
    tables = {
        run: compute_partition_table(cells.obs, labels, paired_by=paired_by)
        for run, labels in runs.items()
    }
    for cluster, row in table.iterrows():
        expected = pd.DataFrame(
            {run: tables[run].loc[find_match(reference, runs[run], cluster)] for run in runs}
        ).T
        np.testing.assert_allclose(by_run.loc[cluster].loc[expected.index, OUTCOME], expected, 1e-5)
        folds, sign = expected["log2_fold"], np.sign(row["log2_fold"])
        assert row["n_same_sign"] == (np.sign(folds) == sign).sum()
        assert row["n_significant"] == ((np.sign(folds) == sign) & (expected["q"] < 0.05)).sum()
        spread = row[["log2_fold_min", "log2_fold_median", "log2_fold_max"]].astype(float)
        np.testing.assert_allclose(spread, [folds.min(), folds.median(), folds.max()], 1e-5)
        assert sign * folds[row["worst_run"]] == pytest.approx((sign * folds).min())
        samples = cells.obs["sample"][reference == cluster].value_counts(normalize=True)
        assert samples[row["top_sample"]] == samples.max() == pytest.approx(row["top_sample_share"])


@pytest.mark.parametrize("options", [{}, {"paired_by": "donor"}, {"annotation": "kind"}])
def test_planted_shift_is_significant_in_every_run(cells, options):
    name = "enriched" if "annotation" in options else find_cluster(cells, "enriched")
    row = get_composition(cells, **options).loc[name]
    assert row["log2_fold_min"] > 1
    counts = row[["n_runs", "n_significant", "n_not_recovered", "control_significant"]]
    assert list(counts) == [10, 10, 0, 1]
    reverse = get_composition(cells, groups=("treated", "control"), **options).loc[name]
    assert reverse["log2_fold"] == pytest.approx(-row["log2_fold"])
    assert reverse["log2_fold_upper"] == pytest.approx(-row["log2_fold_lower"], abs=1e-3)
    assert reverse["higher_in"] == row["higher_in"] == "treated"


@pytest.mark.parametrize(
    ("name", "group_sizes", "paired_by"),
    [
        ("ifnb", [3, 13], None),
        ("melanoma_16k", [3, 45], None),
        ("melanoma_16k", [16, 16, 16], None),
        ("melanoma_16k", [8, 8], "donor"),
    ],
)
def test_permuted_samples_keep_the_error_rate(name, group_sizes, paired_by):
    obs, rng = load_clustered_dataset(name).obs, np.random.default_rng(0)
    counts, sample_count = pd.crosstab(obs["sample"], obs["leiden"]).to_numpy(), sum(group_sizes)
    samples = {
        "condition": np.repeat(np.arange(len(group_sizes)).astype(str), group_sizes),
        "donor": np.arange(sample_count) % 8,
    }
    adata = build_scored_cells(np.ones((sample_count, 1), int), samples)
    tables = [rng.permutation(counts)[:sample_count] for _ in range(400)]
    comparisons = compare_shares(tables, read_design(adata, **DESIGN, paired_by=paired_by))
    assert np.mean([(comparison.q < 0.05).any() for comparison in comparisons]) <= 0.07


def test_responder_differences_of_melanoma_agree_with_a_permutation_test():
    obs = load_clustered_dataset("melanoma_16k").obs
    counts = pd.crosstab(obs["sample"], obs["leiden"]).to_numpy()
    conditions = obs.groupby("sample")["condition"].first().to_numpy(object)
    table = get_composition(build_scored_cells(counts, {"condition": conditions}))
    significant = table.index[table["q"] < 0.05].astype(int)
    shares = (counts / counts.sum(axis=1, keepdims=True))[:, significant]
    permutations = stats.permutation_test(
        (shares[conditions == "R"], shares[conditions == "NR"]),
        lambda first, second, axis: first.mean(axis) - second.mean(axis),
        rng=0,
    )
    assert len(significant) >= 4  # The count depends on the seed of Leiden.
    assert (permutations.pvalue < 0.05).all()


def test_covariate_removes_the_difference_that_it_causes():
    batches = np.repeat(["p", "q", "p", "q"], [10, 2, 2, 10])
    counts = simulate_counts(np.random.default_rng(0), 24, np.where(batches == "q", 5, 1))
    adata = build_scored_cells(counts, {"condition": np.repeat(["a", "b"], 12), "batch": batches})
    assert get_composition(adata).loc["0", "q"] < 0.01
    assert get_composition(adata, covariates="batch").loc["0", "p"] > 0.05


@pytest.mark.parametrize("sample_count", [6, 30])
def test_three_cell_sample_does_not_reverse_a_depletion(sample_count):
    rng = np.random.default_rng(0)
    counts = [
        *rng.multinomial(500, [0.02, 0.98], sample_count),
        *rng.multinomial(500, [0.001, 0.999], sample_count - 1),
        [2, 1],
    ]
    adata = build_scored_cells(counts, {"condition": np.repeat(["a", "b"], sample_count)})
    row = get_composition(adata).loc["0"]
    assert row["log2_fold"] < -2
    assert row["higher_in"] == "a"


def test_constant_groups_have_positive_p_values():
    counts = [[50, 0, 20, 30]] * 2 + [[0, 40, 30, 30]] * 2
    table = get_composition(build_scored_cells(counts, {"condition": list("aabb")}))
    assert (table["p"] > 1e-3).all()
    np.testing.assert_allclose(table["log2_fold"], [-np.inf, np.inf, np.log2(1.5), 0], atol=1e-6)
    assert list(table["higher_in"].fillna("")) == ["a", "b", "b", ""]
    assert np.isfinite([table.loc["0", "log2_fold_upper"], table.loc["1", "log2_fold_lower"]]).all()


def test_unreachable_alpha_warns():
    adata = build_scored_cells([[2, 0], [1, 1], [0, 2], [1, 1]], {"condition": list("aabb")})
    with pytest.warns(UserWarning, match="too little power for alpha=0.05"):
        assert (get_composition(adata)["p"] > 0.05).all()


def test_groups_name_a_contrast_among_three_conditions():
    counts = simulate_counts(np.random.default_rng(0), folds=np.repeat([1, 4, 1], [3, 5, 4]))
    adata = build_scored_cells(counts, SAMPLES)
    overall = get_composition(adata, condition="stage")
    assert overall.attrs["groups"] == ("early", "late", "mid")
    assert (overall.loc["0", "higher_in"], overall.loc["0", "n_significant"]) == ("late", 1)
    contrast = get_composition(adata, condition="stage", groups=("mid", "late"))
    subset = build_scored_cells(counts[3:], SAMPLES[3:])
    expected = get_composition(subset, condition="stage")
    np.testing.assert_allclose(contrast[OUTCOME], expected[OUTCOME] * [-1, 1, 1], 1e-5)


def test_numeric_sample_identifiers_and_two_doses_equal_labels():
    counts = np.random.default_rng(0).multinomial(20, [0.5, 0.5], 120)
    adata = build_scored_cells(counts, {"condition": np.repeat(["a", "b"], 60)})
    adata.obs["patient"] = 1000 + 7 * adata.obs["sample"]
    adata.obs["dose"] = np.where(adata.obs["condition"] == "b", 0.5, 0)
    table = get_composition(adata, sample="patient", condition="dose")
    assert table.attrs["groups"] == ("0", "0.5")
    np.testing.assert_allclose(table[OUTCOME], get_composition(adata)[OUTCOME])
    assert "(60 samples)" in scstab.get.methods(
        adata, results=True, sample="patient", condition="dose"
    )


@pytest.mark.parametrize("column", ["sample", "condition"])
@pytest.mark.parametrize("missing", ["", " ", None])
def test_cells_with_a_blank_label_are_excluded(cells, column, missing):
    is_blank = np.arange(cells.n_obs) % 9 == 0
    expected = compute_partition_table(cells.obs, cells.obs["leiden"].mask(is_blank))
    cells.obs[column] = cells.obs[column].astype(object).mask(is_blank, missing)
    np.testing.assert_allclose(get_composition(cells)[OUTCOME], expected, 1e-5)


def test_cluster_with_under_two_cells_counts_as_absent(cells):
    cluster = find_cluster(cells, "enriched")
    add_remnant_runs(cells, cluster)
    row = get_composition(cells, by="perturbation").loc[cluster, "remnant"]
    assert list(row[["n_runs", "n_absent", "n_significant"]]) == [1, 2, 1]
    assert row["worst_run"] == "remnant_all"
    assert np.isnan(row["control_significant"])


def test_findings_do_not_count_untested_runs_as_not_significant(cells):
    cluster = find_cluster(cells, "enriched")
    add_remnant_runs(cells, cluster)
    assert get_composition(cells).loc[cluster, "n_absent"] == 2
    assert "not testable in 2 more" in scstab.get.methods(cells, results=True, **DESIGN)


def test_pooled_control_is_the_seed_control_alone(counts):
    counts.obs["sample"], counts.obs["condition"] = np.arange(600) % 6, np.arange(600) % 2
    scstab.tl.subsample(counts, n_runs=2, progress=False)
    assert {"control", "control_refit"} <= set(scstab.get.runs(counts)["perturbation"])
    ax = scstab.pl.composition(counts, **DESIGN, show=False)
    assert {text.get_text().partition("/")[2] for text in ax.texts} - {""} == {"2", "20"}


def test_run_without_some_samples_is_tested_on_the_complete_pairs(cells):
    labels, samples = cells.obs["leiden"], cells.obs["sample"]
    runs = {
        "broken_pair": labels.where(samples != "0_control"),
        "one_side": labels.where(samples.str.endswith("treated")),
    }
    scstab.tl.compare(cells, "leiden", partitions=pd.DataFrame(runs), name="subset")
    table = get_composition(cells, paired_by="donor", by="run")[OUTCOME]
    complete = labels.where(cells.obs["donor"] != "0")
    expected = compute_partition_table(cells.obs, complete, paired_by="donor")
    np.testing.assert_allclose(table.xs("subset_broken_pair", level="run"), expected, 1e-5)
    assert table.xs("subset_one_side", level="run").isna().all(axis=None)


def test_annotation_label_without_a_cluster_has_its_true_fold(cells):
    is_rare = (cells.obs["kind"] == "enriched") & (np.arange(cells.n_obs) % 3 == 0)
    is_rare &= (cells.obs["condition"] == "control") | (np.arange(cells.n_obs) % 40 == 0)
    cells.obs["subtype"] = cells.obs["kind"].mask(is_rare, "rare")
    table = get_composition(cells, annotation="subtype")
    expected = compute_partition_table(cells.obs, cells.obs["subtype"])
    np.testing.assert_allclose(table[OUTCOME], expected, 1e-5)
    assert table.loc["rare", "log2_fold"] < 0 < table.loc["enriched", "log2_fold"]
    assert table.loc["rare", "n_not_recovered"] == 10


def test_offset_by_names_only_adjacent_clusters_with_a_constant_sum():
    coordinates, kinds = make_gaussian_groups([400, 200, 200], 30, n_dimensions=4)
    centred = coordinates[:, 0] - coordinates[kinds == 0, 0].mean()
    is_treated = np.where(kinds == 0, centred > 0, kinds == 2)
    conditions = np.where(is_treated, "treated", "control").astype(object)
    names = np.array(["split", "lost", "gained"], object)[kinds]
    adata = make_adata(
        coordinates,
        condition=conditions,
        sample=conditions + (np.arange(800) % 5).astype(str).astype(object),
        cell_type=np.where(kinds == 0, names + "_" + conditions, names),
    )
    add_leiden(add_neighbors(adata, use=A.obsm["X_pca"]))
    scstab.tl.seed(adata, n_runs=1, **NO_PROGRESS)
    table = get_composition(adata, annotation="cell_type")
    assert (table["q"] < 0.05).all()
    expected = {"split_control": "split_treated", "split_treated": "split_control"}
    assert table["offset_by"].dropna().to_dict() == expected
    text = scstab.get.methods(adata, results=True, annotation="cell_type", **DESIGN)
    assert "split_control + split_treated" in text


@pytest.mark.parametrize(("treated_count", "is_offset"), [(70, True), (50, False)])
def test_offset_by_depends_on_the_size_of_the_net_change(treated_count, is_offset):
    counts = np.array([[100, 0, 100], [0, treated_count, 200 - treated_count]]).repeat(4, axis=0)
    samples, states = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), 3)
    coordinates = np.random.default_rng(0).normal(size=(len(states), 4))
    coordinates[:, 0] += np.array([0, 3, 30])[states]
    adata = make_adata(coordinates, sample=samples, condition=samples >= 4, state=states)
    add_leiden(add_neighbors(adata, use=A.obsm["X_pca"]))
    scstab.tl.seed(adata, n_runs=1, **NO_PROGRESS)
    table = get_composition(adata, annotation="state")
    assert (table["q"] < 0.05).all()  # The summed share of 0 and 1 differs too.
    assert table["offset_by"].dropna().to_dict() == ({"0": "1", "1": "0"} if is_offset else {})


def test_offset_by_pairs_the_monocyte_states_of_ifnb():
    adata = load_clustered_dataset("ifnb")
    scstab.tl.seed(adata, n_runs=1, **NO_PROGRESS)
    monocytes = adata.obs.query("cell_type == 'CD14 Mono'")["leiden"].value_counts().index
    partners = get_composition(adata, paired_by="donor")["offset_by"]
    assert partners[monocytes[0]] == monocytes[1]


def test_user_function_replaces_only_the_p_values(cells):
    cells.obs["age"] = cells.obs["donor"].astype(int) + 0.5

    def run_welch_test(counts, samples):
        assert set(samples) == {"donor", "condition", "age"}
        assert list(samples["donor"]) == list(counts.index.str[0])
        shares, is_treated = (
            counts.div(counts.sum(axis=1), axis=0),
            samples["condition"] == "treated",
        )
        p = stats.ttest_ind(shares[is_treated], shares[~is_treated], equal_var=False).pvalue
        return pd.Series(p, counts.columns).iloc[::-1]

    table = get_composition(cells, test=run_welch_test)
    shares = pd.crosstab(cells.obs["sample"], cells.obs["leiden"], normalize="index")
    expected = stats.ttest_ind(shares.iloc[::2], shares.iloc[1::2], equal_var=False).pvalue
    np.testing.assert_allclose(table["p"], expected)
    np.testing.assert_allclose(table["log2_fold"], get_composition(cells)["log2_fold"])
    for returned in (None, [0.5], "text"):
        with assert_rejected(cells, "one p-value between 0 and 1"):
            get_composition(cells, test=lambda *_, returned=returned: returned)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sample": "donor"}, "must have one condition.*paired_by='donor'"),
        ({"sample": "condition"}, "has 1 sample.*at least two"),
        ({"sample": "noise"}, "is continuous"),
        ({"sample": "mouse"}, "not a column"),
        ({"condition": "constant"}, "has 1 value"),
        ({"paired_by": "mispaired"}, "pairs are incomplete.*'0', 'x'"),
        ({"paired_by": "kind"}, "same value of paired_by='kind'"),
        ({"covariates": "noise"}, "same value of covariates='noise'"),
        ({"covariates": "mouse"}, "not a column"),
        ({"covariates": "condition"}, "different columns"),
        ({"covariates": ["donor", "batch"]}, "confounded with 'batch', so"),
        ({"covariates": "saturating"}, "as many coefficients as there are samples"),
        ({"groups": ("control", "sick")}, "Choose from 'control', 'treated'"),
        ({"groups": "control"}, "two or more different values"),
        ({"test": "t"}, "'quasibinomial' or a function"),
        ({"alpha": 5}, "between 0 and 1"),
        ({"by": "gene"}, "'perturbation', 'run'"),
    ],
)
def test_invalid_design_is_rejected(cells, options, cause):
    obs = cells.obs
    obs["mispaired"] = obs["donor"].mask(obs["sample"] == "0_control", "x")
    obs["saturating"] = obs["sample"].mask(obs["donor"] == "0", "shared")
    obs["batch"], obs["constant"] = obs["condition"].str.upper(), "same"
    obs["noise"] = np.linspace(0, 1, cells.n_obs)
    with assert_rejected(cells, cause):
        get_composition(cells, **options)


def test_methods_name_the_pairing_and_the_covariates(cells):
    cells.obs["depth"] = cells.obs.groupby("sample")["sample"].transform("size")
    text = scstab.get.methods(cells, **DESIGN, paired_by="donor", covariates=["depth"])
    for expected in ("paired by 'donor'", "covariate 'depth'", "control (6 samples)"):
        assert expected in text


def test_subcluster_share_is_relative_to_the_parent(cells):
    restriction = ("leiden", [find_cluster(cells, "enriched"), find_cluster(cells, "other")])
    add_leiden(cells, restrict_to=restriction, resolution=0.1, out=A.obs["sub"])
    scstab.tl.set_reference(cells, "sub", restrict_to=restriction)
    scstab.tl.seed(cells, "sub", n_runs=1, **NO_PROGRESS)
    parent_labels = cells.obs["sub"].where(cells.obs["leiden"].isin(restriction[1]))
    expected = compute_partition_table(cells.obs, parent_labels)
    np.testing.assert_allclose(get_composition(cells, key="sub")[OUTCOME], expected, 1e-5)
    parents = " and ".join(restriction[1])
    assert f"parent clusters {parents} of 'leiden'" in scstab.get.methods(cells, "sub", **DESIGN)


@pytest.mark.parametrize(
    ("condition", "direction"),
    [("condition", "Higher in b"), ("dose", "Increasing with dose"), ("stage", "Highest in mid")],
)
def test_sentence_and_plot_have_the_direction_of_the_fit(condition, direction):
    counts = simulate_counts(np.random.default_rng(0), folds=np.geomspace(0.3, 12, 12))
    adata, design = build_scored_cells(counts, SAMPLES), DESIGN | {"condition": condition}
    assert f"{direction}: cluster 0 (significant in " in scstab.get.methods(
        adata, results=True, **design
    )
    ax = scstab.pl.composition(adata, **design, show=False)
    assert_legible(ax)
    top_interval = ax.collections[0].get_segments()[0][:, 0]
    table = get_composition(adata, **design).sort_values("log2_fold", ascending=False)
    assert top_interval[0] == pytest.approx(table["log2_fold_lower"].iloc[0])


def test_boolean_condition_is_named_and_every_count_of_runs_is_labelled(cells, tmp_path):
    cells.obs["untreated"] = cells.obs["condition"] == "control"
    design, cluster = DESIGN | {"condition": "untreated"}, find_cluster(cells, "enriched")
    merged = cells.obs["leiden"].astype(str).replace(cluster, find_cluster(cells, "other"))
    scstab.tl.compare(cells, "leiden", partitions=merged.astype("category").to_frame())
    row = get_composition(cells, **design).loc[cluster]
    page = write_page(cells, tmp_path, **design)
    assert (
        f"Higher with untreated = False: cluster {cluster} (significant in "
        f"{row['n_significant']}/11 runs; the cluster itself is not recovered in 1)"
    ) in page.select_one("#composition > p").text
    details = page.select_one(".cluster:has([data-table$=composition])").text
    assert "The fold change is untreated = True over untreated = False." in details


def test_subset_is_flagged_as_stale(cells):
    subset = cells[cells.obs["kind"] != "other"].copy()
    with pytest.warns(UserWarning, match="stale"):
        assert "stale" in get_composition(subset)
    with pytest.warns(UserWarning, match="stale"):
        assert "stale" in words(scstab.pl.composition(subset, **DESIGN, show=False)).lower()


def test_plot_has_one_point_per_run(cells):
    ax = scstab.pl.composition(cells, **DESIGN, show=False)
    assert_legible(ax)
    folds = np.concatenate(
        [line.get_xdata() for line in ax.lines if line.get_label().startswith("run")]
    )
    runs = get_composition(cells, by="run").query("perturbation in ['resolution', 'subsample']")
    np.testing.assert_allclose(np.sort(folds), np.sort(runs["log2_fold"]))
    assert "treated over control" in words(ax)


@pytest.mark.parametrize("cluster_count", [1, 40])
def test_plot_is_legible_with_long_names_and_infinite_folds(cells, cluster_count):
    numbers = KMeans(cluster_count, random_state=0).fit_predict(cells.obsm["X_pca"]).astype(str)
    suffix = cells.obs["condition"] if cluster_count > 1 else ""
    names = "a $long^$ name for the cells of " + pd.Series(numbers, cells.obs_names)
    cells.obs["many"] = names + suffix
    scstab.tl.compare(cells, "many", partitions="leiden")
    ax = scstab.pl.composition(cells, "many", **DESIGN, show=False)
    assert_legible(ax)
    assert ("60 of" in words(ax)) == ("∞" in words(ax)) == (cluster_count > 1)
