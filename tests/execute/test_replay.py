"""Old ways to seed igraph, scanpy 1.13's rng=, and its 2.0 preset."""

import random
from dataclasses import replace
from types import SimpleNamespace

import igraph
import numpy as np
import pytest
import scanpy as sc
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    get_params,
    get_partition,
    ignore_library_warnings,
    is_same_partition,
    run_tool,
)

import scstab
from scstab._core.labels import encode_labels
from scstab._execute.replay import list_replay_variants, replay_partitions
from scstab._runs.runs import make_unchanged_run

HIGH_RESOLUTION = 3.0  # so that every seed gives other clusters


@pytest.fixture
def preview():
    with sc.settings.override(preset=sc.Preset.ScanpyV2Preview):
        yield
        assert sc.settings.preset is sc.Preset.ScanpyV2Preview


def assert_replayed(adata, cluster, engine):
    """``cluster(resolution)`` is the user's own call, which also made the reference."""
    run_tool("resolution", adata, engine=engine, resolutions=2)
    assert get_params(adata)["reproduced"] == "exactly"
    assert is_same_partition(get_partition(adata, "resolution_2"), cluster(2))


def run_legacy_leiden(adjacency, resolution):
    """Seed igraph as scanpy did before 1.11.4: with RandomState's methods and no getrandbits."""
    state, (rows, columns) = np.random.RandomState(0), adjacency.nonzero()
    graph = igraph.Graph(adjacency.shape[0], list(zip(rows, columns, strict=True)))
    graph.es["weight"] = np.ravel(adjacency[rows, columns])
    generator = SimpleNamespace(randint=state.randint, random=state.random, gauss=state.normal)
    igraph.set_random_number_generator(generator)
    try:
        return graph.community_leiden("modularity", "weight", resolution, n_iterations=2).membership
    finally:
        igraph.set_random_number_generator(random)


@pytest.mark.skipif(np.dtype("long").itemsize < 8, reason="those versions hang on Windows")
@pytest.mark.parametrize("engine", ["auto", "scanpy"])
def test_legacy_seeding_is_replayed(adata, engine):
    def cluster(resolution):
        return run_legacy_leiden(adata.obsp["connectivities"], resolution)

    current_labels = add_leiden(adata, resolution=HIGH_RESOLUTION).obs["leiden"]
    adata.obs["leiden"] = np.array(cluster(HIGH_RESOLUTION)).astype(str)
    assert not is_same_partition(adata.obs["leiden"], current_labels)
    assert_replayed(adata, cluster, engine)


@pytest.mark.parametrize("flavor", ["igraph", "leidenalg"])
@pytest.mark.parametrize("seed", [0, 42])
def test_rng_is_replayed_with_known_seed(adata, flavor, seed):
    def cluster(resolution):
        return add_leiden(adata.copy(), flavor=flavor, rng=seed, resolution=resolution).obs[
            "leiden"
        ]

    add_leiden(adata, flavor=flavor, rng=seed, resolution=HIGH_RESOLUTION)
    if seed:
        scstab.tl.set_reference(adata, random_state=seed, engine="exact")
    assert_replayed(adata, cluster, "exact")


@pytest.mark.usefixtures("preview")
@pytest.mark.parametrize("engine", ["exact", "scanpy"])
@pytest.mark.parametrize("flavor", ["igraph", "leidenalg"])
@pytest.mark.parametrize("options", [{}, {"directed": False}], ids=["default", "undirected"])
def test_preview_preset_is_replayed(adata, engine, flavor, options):
    def cluster(resolution):
        return add_leiden(adata.copy(), flavor=flavor, resolution=resolution, **options).obs[
            "leiden"
        ]

    add_leiden(adata, flavor=flavor, resolution=HIGH_RESOLUTION, **options)
    assert_replayed(adata, cluster, engine)


@pytest.mark.usefixtures("preview")
def test_asymmetric_directed_graph_is_replayed(adata):
    graph = adata.obsp["connectivities"] = adata.obsp["distances"]
    labels = encode_labels(add_leiden(adata, resolution=HIGH_RESOLUTION).obs["leiden"])
    recipe = scstab.Recipe(resolution=HIGH_RESOLUTION)
    exact = [
        variant
        for variant in list_replay_variants(labels, recipe)
        for rerun in replay_partitions([make_unchanged_run(replace(recipe, **variant))], graph)
        if is_same_partition(rerun, labels.codes)
    ]
    assert exact == [{"flavor": "igraph", "directed": True}]


def test_preview_preset_does_not_change_runs(adata):
    add_leiden(adata, resolution=HIGH_RESOLUTION)
    drawn = get_partition(
        run_tool("subsample", adata, engine="scanpy", copy=True), "subsample_00"
    ).dropna()
    with sc.settings.override(preset=sc.Preset.ScanpyV2Preview):
        run_tool("subsample", adata, engine="scanpy")
    assert is_same_partition(get_partition(adata, "subsample_00").dropna(), drawn)


@pytest.mark.usefixtures("preview")
def test_full_analysis_runs_under_preview_preset(counts, tmp_path):
    adata = sc.AnnData(counts.layers["counts"].copy(), layers={"counts": counts.layers["counts"]})
    with ignore_library_warnings():
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        sc.pp.pca(adata, n_comps=10)
    add_leiden(add_neighbors(adata), resolution=0.5)
    assert list(adata.obsm) == ["pca"]
    scstab.tl.thin_counts(adata, layer="counts", n_runs=1, **NO_PROGRESS)
    run_tool("seed", adata)
    assert scstab.get.summary(adata)["ari_median"].min() > 0.5
    assert np.size(scstab.pl.overview(adata, show=False)) > 1
    scstab.report(adata, tmp_path / "report.html")
    assert "<img" in (tmp_path / "report.html").read_text(encoding="utf-8")
