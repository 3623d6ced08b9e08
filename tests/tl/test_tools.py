"""The runs, controls and stored scores of each perturbation tool."""

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from support import (
    KEY,
    NO_PROGRESS,
    TOOLS,
    add_leiden,
    add_neighbors,
    get_partition,
    is_same_partition,
    make_adata,
    make_gaussian_groups,
    run_tool,
    to_plain_values,
)

import scstab
from scstab._runs.subsamples import draw_subsamples


def test_stability_makes_default_runs(scored):
    runs = scstab.get.runs(scored)
    assert list(runs.index) == [
        *(f"resolution_{value}" for value in (0.8, 0.9, 1.1, 1.2)),
        *("n_pcs_5", "n_pcs_7"),
        *(f"subsample_{number:02}" for number in range(20)),
        *("n_neighbors_10", "n_neighbors_30"),
        *(f"control_{number:02}" for number in range(20)),
    ]
    is_replayed = runs["perturbation"].isin(["resolution", "seed", "control"])
    assert list(runs["control"]) == list(np.where(is_replayed, "", "control"))
    assert runs["seed"][runs["perturbation"] == "control"].nunique() == 20
    assert set(runs["seed"][~runs["perturbation"].isin(["seed", "control"])]) == {0}


def test_stored_scores_match_stored_partitions(scored):
    for run, row in scstab.get.runs(scored).iterrows():
        labels = get_partition(scored, run).dropna()
        assert row["ari"] == pytest.approx(
            adjusted_rand_score(scored.obs["leiden"][labels.index], labels)
        )
        assert (row["n_cells"], row["n_clusters"]) == (len(labels), labels.nunique())
        assert scored.obsm[KEY][run].dropna().index.equals(labels.index)
        assert scored.obsm[KEY][run].mean() == pytest.approx(row["rand"], abs=1e-6)
        assert scored.obsm[f"{KEY}_ecs"][run].mean() == pytest.approx(row["ecs"], abs=1e-6)


@pytest.mark.parametrize("slot", [KEY, f"{KEY}_ecs"])
def test_cell_score_is_lowest_perturbation_mean_without_controls(scored, slot):
    means = (
        scored.obsm[slot]
        .T.groupby(scstab.get.runs(scored)["perturbation"])
        .mean()
        .T.drop(columns="control")
    )
    np.testing.assert_allclose(scored.obs[slot], means.min(axis=1), atol=1e-6)
    if slot == KEY:
        np.testing.assert_allclose(
            scored.obs[[f"{KEY}_{name}" for name in means]], means, atol=1e-6
        )
    assert set(scored.obsm[slot].dtypes) == {np.dtype("float32")}


@pytest.mark.parametrize("tool", TOOLS)
def test_results_do_not_depend_on_n_jobs_or_copy(adata, tool):
    before = to_plain_values(adata)
    serial, threaded = (run_tool(tool, adata, n_jobs=n_jobs, copy=True) for n_jobs in (1, 2))
    assert to_plain_values(adata) == before
    assert run_tool(tool, adata) is None
    assert to_plain_values(serial) == to_plain_values(threaded) == to_plain_values(adata)


def test_progress_is_shown_before_the_pipeline_is_checked(adata, capsys, monkeypatch):
    monkeypatch.setattr("scstab.tl._perturb.resolve_published_reference", None)
    with pytest.raises(TypeError):
        scstab.tl.stability(adata)
    assert "checking the pipeline" in capsys.readouterr().err


def test_results_do_not_depend_on_call_order(adata, scored):
    for tool in ("n_neighbors", "subsample", "representation", "resolution"):
        getattr(scstab.tl, tool)(adata, **NO_PROGRESS)
    scored.uns[KEY].pop("boundaries", None)  # only stability tests the splits
    assert to_plain_values(adata) == to_plain_values(scored)


def test_results_do_not_depend_on_engine_of_first_check(adata):
    adata.obs["leiden"] = adata.obs["leiden"].mask(np.arange(400) % 9 == 0)
    other = adata.copy()
    run_tool("subsample", adata, engine="fast")
    run_tool("seed", adata)
    run_tool("seed", other)
    run_tool("subsample", other, engine="fast")
    assert to_plain_values(adata) == to_plain_values(other)


def test_clear_keeps_user_copy_of_result(scored):
    scored.uns["backup"] = scored.uns[KEY]
    scstab.tl.clear(scored)
    assert "backup" in scored.uns
    assert KEY not in scored.uns


def test_random_state_changes_subsamples(adata):
    first, second = (run_tool("subsample", adata, random_state=seed, copy=True) for seed in (0, 1))
    assert (
        not get_partition(first, "subsample_00")
        .isna()
        .equals(get_partition(second, "subsample_00").isna())
    )


@pytest.mark.parametrize("fraction", [0.8, 0.33])
def test_every_cell_is_drawn_equally_often(adata, fraction):
    scstab.tl.subsample(adata, fraction=fraction, n_runs=7, **NO_PROGRESS)
    drawn = adata.obsm[KEY].filter(like="subsample").notna()
    assert set(drawn.sum()) == {round(400 * fraction)}
    assert np.ptp(drawn.sum(axis=1)) <= 1


def test_stratify_draws_fraction_of_each_group(adata):
    run_tool("subsample", adata, fraction=[0.5, 0.25], stratify="truth")
    drawn = get_partition(adata, "subsample_0.25_01").notna()
    assert list(drawn.groupby(adata.obs["truth"], observed=True).mean()) == [0.25] * 5
    assert list(scstab.get.summary(adata, by="value")["n_cells_min"]) == [200, 100]


def test_representation_adds_run_with_all_stored_dimensions(adata):
    add_leiden(add_neighbors(adata, use=A.obsm["X_pca"], n_pcs=8))
    adata.obsm["X_pca_harmony"], adata.obsm["X_scVI"] = (
        adata.obsm["X_pca"],
        adata.obsm["X_pca"][:, ::-1],
    )
    run_tool("representation", adata)
    run_tool("representation", adata, use_rep=["X_pca_harmony", "X_scVI"], name="other")
    assert list(scstab.get.runs(adata).index[:3]) == ["n_pcs_4", "n_pcs_6", "n_pcs_10"]
    assert "X_pca_harmony (8 dimensions) and X_scVI (10 dimensions)" in scstab.get.methods(adata)


def test_unordered_columns_are_rotated_before_truncation():
    coordinates = make_gaussian_groups([100] * 4, 6)[0][
        :, ::-1
    ]  # only the last columns have structure
    adata = add_leiden(
        add_neighbors(make_adata(coordinates, "X_scVI"), use=A.obsm["X_scVI"]), resolution=0.5
    )
    adata.obsm["rotated"] = PCA(5).fit_transform(coordinates)
    run_tool("representation", adata, n_pcs=5, use_rep="rotated")
    assert is_same_partition(
        get_partition(adata, "n_pcs_5"), get_partition(adata, "use_rep_rotated")
    )
    assert scstab.get.runs(adata).loc["n_pcs_5", "ari"] > 0.95


def test_call_replaces_only_runs_of_same_name(scored, log):
    before = scstab.get.runs(scored)
    scstab.tl.resolution(scored, resolutions=3, **NO_PROGRESS)
    scstab.tl.resolution(scored, resolutions=3, name="wide", **NO_PROGRESS)
    after = scstab.get.runs(scored)
    assert set(after.index) - set(before.index) == {"resolution_3", "wide_resolution_3"}
    pd.testing.assert_frame_equal(
        after.drop(["resolution_3", "wide_resolution_3"]), before.iloc[4:]
    )
    assert f"{KEY}_run_resolution_0.8" not in scored.obs
    assert "Replacing the runs of 'resolution'" in log.text


def test_unused_control_is_removed(adata):
    run_tool("seed", adata, engine="fast")
    run_tool("subsample", adata, embed=lambda cells: cells.obsm["X_pca"])
    assert set(scstab.get.runs(adata)["control"]) == {"", "control", "control_embed_lambda"}
    run_tool("subsample", adata)
    assert set(scstab.get.runs(adata)["perturbation"]) == {"subsample", "seed", "control"}


def test_seed_control_does_not_depend_on_other_perturbations(adata):
    run_tool("seed", adata, n_runs=5)
    columns = ["control", "n_controls", "control_recovery_rate"]
    expected = scstab.get.clusters(adata).xs("seed", level="perturbation")[columns]
    run_tool("stability", adata)
    run_tool("subsample", adata, rebuild_graph=False)
    for _, rows in scstab.get.clusters(adata).groupby("perturbation"):
        pd.testing.assert_frame_equal(rows.droplevel("perturbation")[columns], expected)
    partitions = scstab.get.partitions(adata, controls=True).filter(regex="control")
    is_recovered = [
        scstab.metrics.best_jaccard(adata.obs["leiden"], labels) >= 0.75
        for _, labels in partitions.items()
    ]
    assert set(expected["n_controls"]) == {len(is_recovered)} == {20}
    np.testing.assert_allclose(expected["control_recovery_rate"], np.mean(is_recovered, axis=0))


def test_half_samples_are_not_complementary(adata):
    scstab.tl.subsample(adata, fraction=0.5, **NO_PROGRESS)
    drawn = scstab.get.partitions(adata).notna().astype(int)
    overlaps = (drawn.T @ drawn).to_numpy()[np.triu_indices(20, 1)]
    assert set(drawn.sum(axis=1)) == {10}
    assert 70 < overlaps.min() <= overlaps.max() < 125  # expected 95, with a deviation of 5


@pytest.mark.parametrize("seed", range(20))
def test_subsamples_are_balanced_for_any_strata(seed):
    generator = np.random.default_rng(seed)
    strata = generator.integers(-1, generator.choice([0, 3, 150]), 200)
    fraction, n_runs = generator.uniform(0.05, 0.95), int(generator.integers(1, 12))
    masks = pd.DataFrame(draw_subsamples(strata, fraction, n_runs, seed)).T
    assert set(masks.sum()) == {round(200 * fraction)}
    for _, rows in masks.groupby(strata):
        assert np.ptp(rows.sum(axis=1)) <= 1
        assert (abs(rows.sum() - round(200 * fraction) / 200 * len(rows)) < 1).all()


def test_compare_aligns_by_name_and_needs_no_graph(adata):
    adata.obsp, adata.uns = {}, {}
    shuffled = adata.obs["truth"].sample(300, random_state=0)
    scstab.tl.compare(adata, partitions=shuffled)
    scstab.tl.compare(adata, partitions=adata.obs[["truth", "donor"]].iloc[::-1], name="both")
    runs = scstab.get.runs(adata)
    assert runs.loc["custom_truth", "ari"] == pytest.approx(
        adjusted_rand_score(adata.obs["leiden"][shuffled.index], shuffled)
    )
    assert list(get_partition(adata, "both_donor")) == list(adata.obs["donor"])
    assert adata.obs[f"{KEY}_custom"].count() == 300
    assert set(runs["parameter"]) == {"several"}
    assert "several ways" in scstab.get.methods(adata)


def test_clear_removes_only_named_result(adata):
    scstab.tl.set_reference(adata)
    adata.obs[f"{KEY}_notes"] = 1
    run_tool("subsample", adata, key_added="kept")
    before = to_plain_values(adata)
    run_tool("stability", adata)
    scstab.tl.snc(adata, local=True)
    scstab.tl.resolution_sweep(adata, resolutions=[1], null=False, **NO_PROGRESS)
    for key in ("leiden", "snc_umap", "resolution_sweep"):
        scstab.tl.clear(adata, key)
    assert to_plain_values(adata) == before


def test_progress_bar_counts_runs_and_controls(adata, capsys):
    run_tool("subsample", adata)
    assert not capsys.readouterr().err
    run_tool("subsample", adata, key_added="other", progress=True)
    assert "23/23" in capsys.readouterr().err
