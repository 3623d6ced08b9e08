import json
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score
from support import (
    KEY,
    NO_PROGRESS,
    TOOLS,
    add_leiden,
    assert_rejected,
    get_params,
    get_partition,
    ignore_library_warnings,
    is_same_partition,
    read_all_tables,
    run_tool,
    to_plain_values,
    write_and_read,
)
from zarr.storage import MemoryStore

import scstab
from scstab._io.commit import _replace_slots

CALLS = [
    *(lambda adata, tool=tool: run_tool(tool, adata) for tool in TOOLS if tool != "stability"),
    lambda adata: run_tool("seed", adata, engine="fast", name="quick seed"),
    lambda adata: run_tool("subsample", adata, rebuild_graph=False),
    lambda adata: run_tool("subsample", adata, fraction=[0.5, 0.6], n_runs=1, key_added="other"),
    lambda adata: scstab.tl.compare(adata, partitions=["truth", "donor"]),
    lambda adata: scstab.tl.set_reference(adata, use_rep="X_pca"),
    lambda adata: scstab.tl.snc(adata, n_draws=10, local=True),
    lambda adata: scstab.tl.resolution_sweep(
        adata, resolutions=[0.001, 4], n_runs=2, null=False, **NO_PROGRESS
    ),
    lambda adata: KEY in adata.uns and scstab.tl.clear(adata, KEY),
]


@pytest.mark.parametrize("seed", range(10))
def test_saving_between_calls_does_not_change_result(adata, tmp_path, seed):
    reloaded = adata.copy()
    for step, number in enumerate(np.random.default_rng(seed).choice(len(CALLS), 5)):
        CALLS[number](adata), CALLS[number](reloaded)
        target = MemoryStore() if step == seed % 5 else tmp_path / f"{step}.h5ad"
        reloaded = write_and_read(reloaded, target)
        assert to_plain_values(reloaded) == to_plain_values(adata)
    if KEY in adata.uns:
        assert to_plain_values(read_all_tables(reloaded, key=KEY)) == to_plain_values(
            read_all_tables(adata, key=KEY)
        )


def test_result_is_saved_with_default_settings(scored, tmp_path):
    scored.write_h5ad(tmp_path / "cells.h5ad")
    assert to_plain_values(anndata.read_h5ad(tmp_path / "cells.h5ad")) == to_plain_values(scored)


@pytest.mark.parametrize("seed", range(12))
def test_failed_call_leaves_object_unchanged(scored, seed):
    generator = np.random.default_rng(seed)
    error, remaining = [RuntimeError, KeyboardInterrupt][seed % 2], [generator.integers(4)]

    def failing(cells, *recipe):
        remaining[0] -= 1
        if remaining[0] < 0:
            raise error("planted")
        return cells.obs["leiden"] if recipe else cells.obsm["X_pca"]

    with assert_rejected(scored, "planted", error):
        run_tool(
            generator.choice(["subsample", "leave_out"]),
            scored,
            **{generator.choice(["embed", "engine"]): failing},
        )


def test_interrupt_during_commit_is_rolled_back(scored):
    class Interrupting:
        @property
        def shape(self):
            raise KeyboardInterrupt("planted")

    new = {"obsm": {"first": scored.obsm["X_pca"], "second": Interrupting()}}
    with assert_rejected(scored, "planted", KeyboardInterrupt):
        _replace_slots(scored, get_params(scored)["slots"], new, copy=False)


def test_deleted_run_columns_remain_readable_and_are_not_rewritten(scored):
    before = scstab.get.partitions(scored)
    scored.obs = scored.obs.drop(columns=scored.obs.filter(like="_run_subsample").columns)
    scstab.tl.resolution(scored, **NO_PROGRESS)
    assert not scored.obs.filter(like="_run_subsample").shape[1]
    assert to_plain_values(scstab.get.partitions(scored)) == to_plain_values(before)


def test_result_without_obsm_is_partly_readable_and_replaced(scored):
    summary = scstab.get.summary(scored)
    scored.obsm = {"X_pca": scored.obsm["X_pca"]}
    assert to_plain_values(scstab.get.summary(scored)) == to_plain_values(summary)
    with assert_rejected(scored, "scores in .obsm has been removed"):
        scstab.get.cells(scored)
    run_tool("seed", scored)
    assert not scored.obs.filter(like="subsample").shape[1]


@pytest.mark.parametrize("tool", TOOLS)
def test_store_obsm_keeps_partitions_out_of_obs(adata, tool, tmp_path):
    usual = run_tool(tool, adata, copy=True)
    run_tool(tool, adata, store="obsm")
    for cells in (adata, usual):
        scstab.tl.compare(cells, partitions="truth")
    assert list(adata.obs.filter(like=KEY).select_dtypes(exclude="floating")) == [
        f"{KEY}_alternative"
    ]
    assert to_plain_values(
        read_all_tables(write_and_read(adata, tmp_path / "a.h5ad"))
    ) == to_plain_values(read_all_tables(usual))
    scstab.tl.compare(adata, partitions="truth", store="obs")
    assert to_plain_values(adata) == to_plain_values(usual)


def test_matched_partitions_use_majority_labels(scored):
    matched = scstab.get.partitions(scored, matched=True, controls=True)
    assert list(matched) == list(scstab.get.runs(scored).index)
    for run, labels in matched.items():
        table = pd.crosstab(get_partition(scored, run), scored.obs["leiden"])
        for cluster, name in (
            labels.groupby(get_partition(scored, run), observed=True).first().items()
        ):
            assert table.loc[cluster, name] == table.loc[cluster].max()
        assert labels.isna().equals(get_partition(scored, run).isna())


def parametrize_fixtures(version):
    paths = sorted(Path(__file__).parents[1].glob(f"stored/v{version}_*.h5ad"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def read_fixture(path):
    with ignore_library_warnings():
        return anndata.read_h5ad(path)


@parametrize_fixtures("*")
def test_old_format_opens_and_accepts_new_runs(path, tmp_path):
    adata = read_fixture(path)
    assert get_params(adata)["format_version"] == int(path.name[1])
    stored_sweep = adata.uns["resolution_sweep"]["table"]
    untouched, before = to_plain_values(adata), read_all_tables(adata)
    assert list(before["runs"].index) == list(adata.uns[KEY]["runs"].index)
    assert before["runs"].loc["custom_truth", "ari"] == pytest.approx(
        adjusted_rand_score(adata.obs["leiden"], adata.obs["truth"])
    )
    partitions = scstab.get.partitions(adata, controls=True)
    assert all(
        is_same_partition(labels, get_partition(adata, run)) for run, labels in partitions.items()
    )
    assert list(scstab.get.sweep(adata).index) == list(stored_sweep["resolution"])
    assert len(scstab.get.snc(adata)) == 3
    scstab.report(adata, tmp_path / "report.html")
    assert to_plain_values(adata) == untouched

    run_tool("seed", adata, "leiden")
    run_tool("n_neighbors", adata, "leiden")
    runs = scstab.get.runs(adata)
    assert get_params(adata)["format_version"] == 4
    assert to_plain_values(runs.loc[before["runs"].index]) == to_plain_values(before["runs"])
    assert set(scstab.get.clusters(adata, by="cluster")["n_controls"]) == {20}
    after = scstab.get.partitions(adata, controls=True)
    assert to_plain_values(after[partitions.columns]) == to_plain_values(partitions)
    assert to_plain_values(write_and_read(adata, tmp_path / "extended.h5ad")) == to_plain_values(
        adata
    )
    resolution = adata.uns["leiden"]["params"]["resolution"]
    assert is_same_partition(
        get_partition(adata, "seed_1"),
        add_leiden(adata.copy(), resolution=resolution, random_state=1).obs["leiden"],
    )


@pytest.mark.parametrize("name", ["v1_d8ad189", "v2_8686cc2", "v3_f844500", "refitted_v3_f844500"])
def test_old_format_gives_numbers_that_its_release_read(name):
    path = Path(__file__).parents[1] / "stored" / name
    adata = read_fixture(path.with_suffix(".h5ad"))
    measured_columns = {
        "runs": ["run", "seed", "n_cells", "n_clusters", "rand", "ari", "ecs"],
        "cells": ["cluster", "rand", "ecs", "rand_subsample", "ecs_leave_out_donor"],
        "clusters": ["cluster", "perturbation", "n_runs", "jaccard_min", "worst_run", "stayed"],
        "recipe": ["item", "value", "source"],
        "snc": ["steadiness", "cohesiveness"],
        "sweep": ["resolution", "n_clusters", "ari_min", "ari_median", "null_ari", "passes"],
        "markers": ["cluster", "gene", "rank", "score", "n_kept", "n_broke", "rank_worst"],
        "grid_search": ["n_pcs", "n_neighbors", "resolution", "n_clusters", "subsample_ari"],
    }
    new_names = {"stayed": "recovery_rate", "n_broke": "n_not_recovered"}
    for reader, stored in json.loads(path.with_suffix(".json").read_text()).items():
        expected = pd.DataFrame(stored["data"], columns=stored["columns"]).rename(columns=new_names)
        columns = [new_names.get(column, column) for column in measured_columns[reader]]
        if name.startswith("refitted") and reader == "cells":
            columns[-1] = "ecs_integration_seed"
        expected = expected[columns]
        actual = getattr(scstab.get, reader)(adata).reset_index()[expected.columns]
        pd.testing.assert_frame_equal(
            actual, expected, check_dtype=False, check_categorical=False, obj=reader
        )


def test_refitted_runs_of_format_3_are_described_and_extended():
    adata = read_fixture(Path(__file__).parents[1] / "stored/refitted_v3_f844500.h5ad")
    before = scstab.get.partitions(adata, controls=True)
    assert "gene selection, PCA and Harmony" in " ".join(scstab.get.findings(adata))
    assert "original settings of Harmony are unknown" in scstab.get.methods(adata)
    assert scstab.get.pipeline(adata)["harmony"].batch == ("donor",)
    run_tool("seed", adata, "cell_type")
    run_tool("leave_out", adata, "cell_type")
    after = scstab.get.partitions(adata, controls=True)
    assert to_plain_values(after[before.columns]) == to_plain_values(before)
    assert "leave_out_donor_A" in after


@parametrize_fixtures("*")
def test_migrated_outcomes_equal_those_of_rescored_partitions(path):
    adata = read_fixture(path)
    rescored = anndata.AnnData(obs=adata.obs[["leiden"]])
    runs = scstab.get.runs(adata)
    for perturbation in scstab.get.summary(adata).index:
        partitions = scstab.get.partitions(adata)[runs.index[runs["perturbation"] == perturbation]]
        scstab.tl.compare(rescored, "leiden", partitions=partitions, name=perturbation)
    columns = ["recovery_rate", "merged", "split", "shifted"]
    actual, expected = (scstab.get.clusters(cells)[columns] for cells in (adata, rescored))
    pd.testing.assert_frame_equal(actual, expected, check_like=True)


@parametrize_fixtures("*")
def test_old_format_detects_staleness(path):
    adata = read_fixture(path)
    adata.obsm["X_pca"] = adata.obsm["X_pca"] + 1
    for reader in (scstab.get.summary, scstab.get.sweep, scstab.get.snc):
        with pytest.warns(UserWarning, match="stale.*X_pca"):
            assert "stale" in reader(adata)


@parametrize_fixtures("*")
@pytest.mark.parametrize("change", ["none", "subset", "concatenated"])
def test_clearing_old_format_keeps_edited_columns(path, change):
    adata = read_fixture(path)
    renamed, edited = f"{KEY}_run_resolution_0.3", f"{KEY}_run_subsample_00"
    adata.obs[renamed] = adata.obs[renamed].cat.rename_categories(lambda name: f"type {name}")
    adata.obs[edited] = adata.obs[edited].fillna("0")
    adata.obs[f"{KEY}_notes"] = "mine"
    if change != "none":
        adata = adata[:60].copy() if change == "subset" else anndata.concat([adata])
    scstab.tl.clear(adata, everything=True)
    left = set(adata.obs.filter(like=KEY))
    assert left - {f"{KEY}_run_custom_truth"} == {renamed, edited, f"{KEY}_notes"}
    assert set(adata.obsm) == {"X_pca", "X_umap"}
    assert set(adata.uns) <= {"leiden", "neighbors"}


def test_newer_format_is_rejected(scored):
    get_params(scored)["format_version"] = 5
    for function in (scstab.get.summary, scstab.tl.seed):
        with assert_rejected(scored, "format version 5.*Upgrade"):
            function(scored)
