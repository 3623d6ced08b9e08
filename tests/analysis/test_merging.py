"""Merging clusters by the runs, against brute force and on known structure."""

import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from anndata.acc import A
from legibility import assert_legible
from sklearn.decomposition import PCA
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    is_same_partition,
    load_clustered_dataset,
    make_adata,
    make_cells,
    make_gaussian_groups,
    with_expression,
)

import scstab
from scstab import get, pl
from scstab._analyses.boundaries.merging import name_groups
from scstab._core.errors import UnsupportedError
from scstab._core.labels import encode_labels


def count_cell_pairs(partitions):
    """Return cells × cells: the runs that cluster both together, and the runs that have both."""
    codes = [labels.cat.codes.to_numpy() for _, labels in partitions.items()]
    present = sum(np.outer(run >= 0, run >= 0).astype(int) for run in codes)
    together = sum((run[:, None] == run) & (run >= 0) for run in codes)
    return together, present


def compute_coclustering(together, present, first_mask, second_mask):
    """Return the co-clustering ratio of two sets of cells, from explicit matrices of cell pairs."""

    def compute_share(rows, columns):
        return together[np.ix_(rows, columns)].sum() / present[np.ix_(rows, columns)].sum()

    within = compute_share(first_mask, first_mask) * compute_share(second_mask, second_mask)
    return compute_share(first_mask, second_mask) / np.sqrt(within)


@pytest.mark.parametrize(("seed", "options"), [(0, {}), (1, {}), (1, {"min_coclustering": 0.3})])
def test_joins_equal_brute_force_application_of_the_rule(seed, options):
    adata = make_cells((60, 50, 40), 3, resolution=2 + seed)
    scstab.tl.subsample(adata, n_runs=6, random_state=seed, engine="fast", **NO_PROGRESS)
    min_coclustering = options.get("min_coclustering", 0.15)
    merged = get.merged(adata, by="runs", **options)
    pair_counts, groups = count_cell_pairs(get.partitions(adata)), adata.obs["leiden"].astype(str)
    assert len(merged.attrs["joins"]) >= 3
    for join in [*merged.attrs["joins"], None]:
        adata.obs["group"] = groups
        table = get.clusters(adata, by="cluster", annotation="group")
        masks = {name: (groups == name).to_numpy() for name in table.index}
        reproducible = set(table.index[table["reproducible"]])
        scores = {
            frozenset(pair): compute_coclustering(*pair_counts, *map(masks.get, pair))
            for pair in combinations(table.index, 2)
            if not reproducible.issuperset(pair)
        }
        if join is None:
            assert max(scores.values(), default=0) < min_coclustering
            break
        pair = [join["group"], join["other"]]
        assert join["coclustering"] == pytest.approx(scores[frozenset(pair)])
        assert join["coclustering"] == pytest.approx(max(scores.values()))
        assert join["coclustering"] >= min_coclustering
        rates = [join["recovery_rate"], join["other_recovery_rate"]]
        assert rates == pytest.approx(list(table["recovery_rate"][pair]))
        groups = groups.mask(
            groups.isin(pair), "+".join(sorted("+".join(pair).split("+"), key=int))
        )
    assert list(merged) == list(groups)


@pytest.mark.parametrize("by", ["runs", "gaps"])
def test_clusters_of_one_population_merge_and_populations_do_not(overclustered, by):
    merged, obs = get.merged(overclustered, by=by), overclustered.obs
    assert obs["leiden"].nunique() > 6
    assert (pd.crosstab(merged, obs["truth"], normalize="index").max(axis=1) > 0.95).all()
    assert merged.nunique() == 3 if by == "gaps" else merged.nunique() < 6
    for name, clusters in obs["leiden"].groupby(merged, observed=False):
        assert name == "+".join(sorted(set(clusters), key=int))


def test_reproducible_clusters_are_never_joined(overclustered):
    merged = get.merged(overclustered, by="runs", min_recovery=0)
    assert is_same_partition(merged, overclustered.obs["leiden"])
    assert merged.attrs["joins"] == merged.attrs["not_reproducible"] == []


def test_group_without_a_coclustered_partner_is_kept_and_reported(overclustered):
    strict = get.merged(overclustered, by="runs", min_jaccard=1)
    assert is_same_partition(strict, get.merged(overclustered, by="gaps"))
    overclustered.obs["group"] = strict
    table = get.clusters(overclustered, by="cluster", annotation="group", min_jaccard=1)
    assert (
        set(strict.attrs["not_reproducible"]) == set(table.index[~table["reproducible"]]) != set()
    )


def test_groups_that_no_run_mixes_are_not_joined_at_a_threshold_of_zero(overclustered):
    merged = get.merged(overclustered, by="runs", min_jaccard=1, min_recovery=1, min_coclustering=0)
    assert all(join["coclustering"] > 0 for join in merged.attrs["joins"])
    assert merged.attrs["min_coclustering"] == 0


def test_platelets_and_dendritic_cells_are_not_joined_to_monocytes():
    adata = add_leiden(load_clustered_dataset("pbmc3k"), resolution=0.3)
    scstab.tl.subsample(adata, n_runs=5, embed="fixed", engine="fast", **NO_PROGRESS)
    strict = {"min_jaccard": 0.95, "min_recovery": 1}
    assert get.merged(adata, by="runs", **strict).attrs["joins"]
    assert is_same_partition(get.merged(adata, **strict), adata.obs["leiden"])


def test_default_joins_only_across_unsupported_boundaries(overclustered):
    adata = with_expression(overclustered)
    merged, pairs = get.merged(adata), get.boundaries(adata)
    groups = merged.groupby(adata.obs["leiden"]).first()
    is_joined = groups[pairs["cluster"]].to_numpy() == groups[pairs["other"]].to_numpy()
    assert set(pairs["evidence"][is_joined]) == {"unsupported"}
    assert merged.nunique() == 3
    assert (pd.crosstab(merged, adata.obs["truth"], normalize="index").max(axis=1) > 0.95).all()
    table = get.clusters(adata, by="cluster")
    assert (table["action"] == "merge").equals(table["group"] != table.index)


def score_stored_tests(overclustered, edit_tests):
    """Return cells whose stored split tests are all unsupported, but for `edit_tests`."""
    adata = with_expression(overclustered)
    scstab.tl.boundaries(adata, "leiden", n_jobs=1)
    entry = adata.uns["leiden_boundaries"]
    table = entry["table"].assign(p=1.0, p_unadjusted=1.0, p_halves=1.0, explained_by="")
    is_inside = (get.boundaries(adata)["verdict"] == "not separated").to_numpy()
    entry["table"] = edit_tests(table, table.index[is_inside][0])
    return adata


def test_population_without_a_replicated_split_is_one_group_whatever_the_runs(overclustered):
    adata = score_stored_tests(overclustered, lambda table, row: table)
    assert is_same_partition(get.merged(adata, min_recovery=0), get.merged(adata, by="gaps"))


@pytest.mark.parametrize(
    ("values", "evidence"),
    [
        ({"p": 0.0, "p_unadjusted": 0.0}, "continuous"),
        ({"p_unadjusted": 0.0, "explained_by": "donor"}, "technical"),
        ({"p": np.nan}, "undetermined"),
    ],
)
def test_one_replicated_split_leaves_the_joins_of_its_population_to_the_runs(
    overclustered, values, evidence
):
    def edit_tests(table, row):
        table.loc[row, list(values)] = list(values.values())
        return table

    adata = score_stored_tests(overclustered, edit_tests)
    (pair,) = get.boundaries(adata).query("evidence == @evidence").itertuples()
    clusters, by_gaps = adata.obs["leiden"], get.merged(adata, by="gaps").astype(str)
    is_affected = by_gaps == by_gaps[clusters == pair.cluster].iloc[0]
    if evidence == "undetermined":  # it does not replicate, and other boundaries connect the two
        is_affected[:] = False
    expected = by_gaps.mask(is_affected, clusters.astype(str))
    assert list(get.merged(adata, min_recovery=0)) == list(expected)
    groups = get.merged(adata).groupby(clusters).first()
    assert (groups[pair.cluster] != groups[pair.other]) == (evidence != "undetermined")
    assert (
        get.merged(adata, by="runs").groupby(get.merged(adata)[is_affected]).nunique() < 2
    ).all()


@pytest.mark.parametrize(("slope", "is_one_group"), [(0, True), (0.2, False), (0.25, False)])
def test_finely_clustered_gradient_is_not_one_population(slope, is_one_group):
    generator = np.random.default_rng(0)
    effects = np.outer(generator.uniform(-1, 1, 400), generator.normal(0, slope, 300))
    counts = generator.poisson(np.exp(generator.normal(0, 0.5, 300) + effects))
    adata = AnnData(np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True), dtype=np.float32))
    adata.obsm["X_pca"] = PCA(5, random_state=0).fit_transform(adata.X)
    add_leiden(add_neighbors(adata, use="obsm.X_pca"), resolution=2)
    scstab.tl.stability(adata, perturbations="subsample", embed="fixed", snc=False, **NO_PROGRESS)
    assert not (get.boundaries(adata)["q"] < 0.05).any()
    assert (get.merged(adata).nunique() == 1) == is_one_group


def test_join_across_a_continuous_boundary_is_offered_with_its_genes(overclustered):
    adata = with_expression(overclustered, gradient=0.5)
    pairs, table = get.boundaries(adata), get.clusters(adata, by="cluster")
    by_runs = get.merged(adata, by="runs").groupby(adata.obs["leiden"]).first()
    offered = table[table["action"] == "merge unless"]
    assert len(offered) > 3
    assert not offered["reproducible"].any()
    for name, advice in offered["advice"].items():
        partner, gene = re.search(r"merge it with (\d+) unless (\w+)", advice).groups()
        (row,) = pairs[pairs[["cluster", "other"]].isin([name, partner]).all(axis=1)].itertuples()
        assert row.evidence == "continuous"
        assert (row.genes if row.cluster == name else row.other_genes).startswith(gene)
        assert by_runs[name] == by_runs[partner]
        assert table["group"][name] != table["group"][partner]


def test_groups_do_not_depend_on_names_or_their_order(overclustered):
    expected = get.merged(overclustered, by="runs")
    renamed = overclustered.obs["leiden"].cat.rename_categories(lambda name: f"$type {name}$")
    overclustered.obs["leiden"] = renamed.cat.reorder_categories(renamed.cat.categories[::-1])
    assert is_same_partition(get.merged(overclustered, by="runs"), expected)


def test_group_name_never_collides_with_a_cluster_name():
    labels = encode_labels(["a", "b", "a+b"])
    assert name_groups(labels, np.array([0, 0, 2])) == {"(a+b)": [0, 1], "a+b": [2]}


def test_stale_result_gives_the_same_groups_with_a_flag(overclustered):
    expected = get.merged(overclustered, by="runs")
    overclustered.obsm["X_pca"] = overclustered.obsm["X_pca"][::-1].copy()
    with pytest.warns(UserWarning, match="stale"):
        merged = get.merged(overclustered, by="runs")
    assert list(merged) == list(expected)
    assert "stale" in merged.name


def test_graph_without_coordinates_is_merged_by_the_runs(overclustered):
    scstab.tl.clear(overclustered, everything=True)
    del overclustered.obsm["X_pca"]
    scstab.tl.seed(overclustered, "leiden", **NO_PROGRESS)
    with pytest.raises(UnsupportedError, match="has no known coordinates"):
        get.boundaries(overclustered)
    with pytest.warns(UserWarning, match="no clusters are joined.*by='runs'"):
        assert is_same_partition(get.merged(overclustered), overclustered.obs["leiden"])
    assert (
        3 <= get.merged(overclustered, by="runs").nunique() < overclustered.obs["leiden"].nunique()
    )


def test_compared_partitions_do_not_affect_merging(overclustered):
    adata, expected = overclustered, get.merged(overclustered, by="runs")
    adata.obs["random"] = pd.Categorical(np.arange(adata.n_obs) % 3)
    scstab.tl.compare(adata, "leiden", partitions="random")
    assert get.merged(adata, by="runs").equals(expected)
    scstab.tl.clear(adata)
    scstab.tl.compare(adata, "leiden", partitions="truth")
    with pytest.raises(UnsupportedError, match="only external partitions"):
        get.merged(adata, by="runs")
    assert set(get.clusters(adata, by="cluster")["group"]) == {""}


def test_too_many_clusters_are_refused(overclustered):
    overclustered.obs["single"] = overclustered.obs_names
    scstab.tl.compare(overclustered, "single", partitions="truth")
    for function in (get.boundaries, get.merged):
        with pytest.raises(UnsupportedError, match="limited to 500 clusters"):
            function(overclustered, "single")
    assert set(get.clusters(overclustered, "single", by="cluster")["group"]) == {""}


def test_merging_warns_if_the_recipe_does_not_reproduce_the_labels(adata):
    adata.obs["halves"] = pd.Categorical(adata.obsm["X_pca"][:, -1] > 0)
    with pytest.warns(UserWarning, match="halves"):
        scstab.tl.set_reference(adata, "halves", use_rep="X_pca", resolution=1)
    scstab.tl.subsample(adata, "halves", n_runs=3, **NO_PROGRESS)
    with pytest.warns(UserWarning, match="does not reproduce 'halves'"):
        get.merged(adata, by="runs")


def test_cluster_table_has_the_group_the_top_sample_and_qc_medians(overclustered):
    overclustered = with_expression(overclustered)
    generator, obs = np.random.default_rng(3), overclustered.obs
    obs["donor"], obs["depth"] = generator.choice(list("ABC"), len(obs)), generator.random(len(obs))
    obs.loc[obs.index[::7], ["donor", "depth"]] = np.nan
    table = get.clusters(overclustered, by="cluster", sample="donor", qc=["depth"])
    merged = get.merged(overclustered)
    assert table["recovery_rate"].is_monotonic_increasing
    for name, cells in obs.groupby("leiden"):
        row, donor_counts = table.loc[name], cells["donor"].value_counts()
        assert row["group"] == merged[cells.index[0]]
        assert donor_counts[row["top_sample"]] == donor_counts.max()
        assert row["top_sample_share"] == donor_counts.max() / len(cells)
        assert row["median_depth"] == cells["depth"].median()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (get.merged, {"by": "gap"}, "by must be one of"),
        (get.merged, {"min_jaccard": 75}, "between 0 and 1"),
        (get.merged, {"min_recovery": 80}, "between 0 and 1"),
        (get.merged, {"min_coclustering": 15}, "between 0 and 1"),
        (get.clusters, {"sample": "truth"}, "Pass by='cluster'"),
        (get.clusters, {"by": "cluster", "qc": "absent"}, "not a column of .obs"),
        (get.clusters, {"by": "cluster", "sample": "leiden_stability"}, "continuous"),
    ],
)
def test_invalid_arguments_are_rejected(overclustered, function, options, message):
    with pytest.raises(ValueError, match=message):
        function(overclustered, **options)


def test_cells_outside_the_subclusters_have_no_group(overclustered):
    adata, restriction = overclustered, {"restrict_to": ("truth", ["0"])}
    adata.obs["truth"] = adata.obs["truth"].astype("category")
    add_leiden(adata, out=A.obs["sub"], **restriction)
    scstab.tl.set_reference(adata, "sub", **restriction)
    scstab.tl.seed(adata, "sub", **NO_PROGRESS)
    for by in ("runs", "gaps"):
        assert get.merged(adata, "sub", by=by).notna().equals(adata.obs["truth"] == "0")


def test_single_cluster_is_one_group():
    adata = add_neighbors(make_adata(make_gaussian_groups([150], 0)[0]), use=A.obsm["X_pca"])
    scstab.tl.seed(add_leiden(adata, resolution=0.05), engine="fast", **NO_PROGRESS)
    assert get.boundaries(adata).empty
    assert set(get.merged(adata, by="runs")) == set(get.merged(adata, by="gaps")) == {"0"}
    assert_legible(pl.merged(adata, show=False))


@pytest.mark.parametrize("options", [{}, {"min_coclustering": 0.4}])
def test_plot_labels_each_join_with_its_coclustering(overclustered, options):
    axes = pl.merged(overclustered, by="runs", show=False, **options)
    assert_legible(axes)
    joins = get.merged(overclustered, by="runs", **options).attrs["joins"]
    expected = [f"{join['coclustering']:.0%}" for join in joins]
    assert [text.get_text() for text in axes[0].texts if "%" in text.get_text()] == expected != []


@pytest.mark.parametrize("min_recovery", [0, 0.8])
def test_plot_shows_rates_and_evidence_and_a_tree_only_with_joins(overclustered, min_recovery):
    adata = with_expression(overclustered, gradient=0 if min_recovery else 0.5)
    axes = pl.merged(adata, min_recovery=min_recovery, show=False)
    assert_legible(axes)
    assert len(axes) == (3 if min_recovery else 2)
    names = [label.get_text() for label in axes[0].get_yticklabels()]
    table = get.clusters(adata, by="cluster", min_recovery=min_recovery).loc[names]
    assert (table["group"] != table["group"].shift()).sum() == table["group"].nunique()
    *_, rates, evidence = axes
    lines = [line for line in rates.lines if line.get_marker() != "None"]
    points = {round(y): x for line in lines for x, y in line.get_xydata()}
    assert [points[row] for row in range(len(table))] == list(table["recovery_rate"])
    pairs = get.boundaries(adata).melt("evidence", ["cluster", "other"])
    counts = pd.crosstab(pairs["value"], pairs["evidence"]).loc[names]
    for bars in evidence.collections:
        lengths = [end[0] - start[0] for start, end in bars.get_segments()]
        assert lengths == list(counts.pop(bars.get_label()))
    assert counts.empty
    assert [text.get_text() for text in evidence.texts[1:]] == list(table["action"])
