import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from scipy import sparse
from sklearn.cluster import KMeans
from support import (
    KEY,
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_params,
    get_partition,
    is_same_partition,
    make_adata,
    make_gaussian_groups,
    run_kmeans,
    run_tool,
)

import scstab
from scstab import Recipe
from scstab._execute import engines
from scstab._execute.engines import should_replay


def test_scanpy_engine_equals_direct_scanpy_calls(adata):
    scstab.tl.stability(adata, engine="scanpy", snc=False, **NO_PROGRESS)
    run_tool("subsample", adata, engine="scanpy", rebuild_graph=False)
    plain = make_adata(adata.obsm["X_pca"])
    drawn, kept = (
        get_partition(adata, run).notna() for run in ("subsample_00", "subsample_graph_00")
    )
    expected = {
        "subsample_00": add_neighbors(plain[drawn].copy(), use=A.obsm["X_pca"]),
        "subsample_graph_00": adata[kept].copy(),
        "n_pcs_5": add_neighbors(plain.copy(), use=A.obsm["X_pca"], n_pcs=5),
        "n_neighbors_30": add_neighbors(plain.copy(), use=A.obsm["X_pca"], n_neighbors=30),
    }
    for run, cells in expected.items():
        assert list(get_partition(adata, run).dropna()) == list(add_leiden(cells).obs["leiden"]), (
            run
        )
    runs = scstab.get.runs(adata)
    assert set(runs["engine"]) == {"scanpy"}
    assert set(runs["control"]) == {"", "control_scanpy"}


@pytest.mark.parametrize(
    ("recipe", "n_cells", "n_edges", "is_cheap"),
    [
        (Recipe(flavor="igraph", n_iterations=2), 2_700, 61_000, True),  # pbmc3k
        (Recipe(flavor="igraph", n_iterations=-1), 2_700, 61_000, True),
        (Recipe(flavor="leidenalg", n_iterations=-1), 2_700, 61_000, False),
        (Recipe(flavor="leidenalg", n_iterations=-1), 16_000, 316_000, False),
        (Recipe(flavor="igraph", n_iterations=2), 6_000, 127_000, True),
        (Recipe(flavor="igraph", n_iterations=2), 16_000, 127_000, False),  # bbknn
        (Recipe(flavor="igraph", n_iterations=2), 160_000, 3_500_000, False),
    ],
)
def test_only_auto_engine_considers_replay_cost(recipe, n_cells, n_edges, is_cheap):
    adjacency = sparse.random_array((n_cells, n_cells), density=n_edges / n_cells**2, rng=0)
    allowed = [should_replay(name, recipe, adjacency) for name in ("auto", "exact", "scanpy")]
    assert allowed == [is_cheap, True, True]
    assert not should_replay("fast", recipe, adjacency)
    assert not should_replay(run_kmeans, recipe, adjacency)


@pytest.mark.parametrize(("engine", "expected_engine"), [("auto", "fast"), ("exact", "scanpy")])
def test_only_exact_engine_replays_above_cost_limit(adata, monkeypatch, engine, expected_engine):
    monkeypatch.setattr(engines, "_CHEAP_REPLAY_SECONDS", 0)
    run_tool("resolution", adata, engine=engine, resolutions=2)
    assert scstab.get.runs(adata).loc["resolution_2", "engine"] == expected_engine


def test_fast_engine_gives_every_run_a_control(adata):
    run_tool("stability", adata, engine="fast")
    runs = scstab.get.runs(adata)
    assert set(runs["engine"]) == {"fast"}
    assert scstab.get.summary(adata)["control_ari_median"].notna().all()
    assert runs.loc["resolution_0.8", "control"] == "control"


@pytest.fixture
def kmeans_adata():
    adata = make_adata(make_gaussian_groups([80] * 5, 5)[0], donor=np.arange(400) % 3)
    adata.obs["kmeans"] = KMeans(5, n_init=5, random_state=0).fit_predict(adata.obsm["X_pca"])
    return adata


def test_kmeans_function_runs_as_engine(kmeans_adata):
    adata, key = kmeans_adata, "kmeans_stability"
    with assert_rejected(adata, "pass perturbations="):
        scstab.tl.stability(adata, "kmeans", engine=run_kmeans)
    scstab.tl.stability(
        adata,
        "kmeans",
        engine=run_kmeans,
        perturbations=["subsample", "seed", "representation"],
        **NO_PROGRESS,
    )
    run_tool("leave_out", adata, "kmeans", engine=run_kmeans)
    assert get_params(adata, key)["reproduced"] == "exactly"
    run = get_partition(adata, "subsample_04", key).dropna()
    assert is_same_partition(
        run, KMeans(5, n_init=5, random_state=0).fit_predict(adata[run.index].obsm["X_pca"])
    )
    runs = scstab.get.runs(adata)
    assert list(runs["perturbation"]).count("control_function_run_kmeans") == 5
    assert scstab.get.summary(adata)["control_ari_median"].notna().all()


def test_function_receives_private_copy_and_run_recipe(adata):
    original, calls = adata.copy(), []

    def mutate_input(cells, recipe):
        calls.append(
            (
                cells.n_obs,
                cells.obsp["connectivities"].shape,
                recipe["resolution"],
                recipe.random_state,
            )
        )
        labels = cells.obs.pop("leiden")
        cells.obsm["X_pca"][:] = 0
        cells.obsp["connectivities"].data[:] = 0
        cells.uns["leiden"]["params"].clear()
        return labels

    run_tool("subsample", adata, engine=mutate_input)
    run_tool("resolution", adata, engine=mutate_input, resolutions=3)
    run_tool("seed", adata, engine=mutate_input)
    assert {(320, (320, 320), 1, 0), (400, (400, 400), 3, 0), (400, (400, 400), 1, 2)} <= set(calls)
    np.testing.assert_array_equal(adata.obsm["X_pca"], original.obsm["X_pca"])
    assert adata.obsp["connectivities"].sum() == original.obsp["connectivities"].sum()
    assert adata.uns["leiden"] == original.uns["leiden"]


def test_non_reproducing_function_is_rejected_until_stated(adata):
    def split_in_halves(cells, recipe):
        return cells.obsm["X_pca"][:, 9] > 0

    with assert_rejected(adata, "engine=split_in_halves does not reproduce 'leiden'"):
        run_tool("subsample", adata, engine=split_in_halves)
    with pytest.warns(UserWarning, match="not reproduced by engine=split_in_halves"):
        scstab.tl.set_reference(adata, engine=split_in_halves)
    run_tool("subsample", adata, engine=split_in_halves)
    assert get_params(adata)["reproduced"] == "no"
    with assert_rejected(adata, "Pass it again as engine="):
        run_tool("seed", adata)


def test_function_with_mostly_missing_labels_is_rejected(adata):
    with assert_rejected(adata, "does not reproduce"):
        run_tool("seed", adata, engine=lambda cells, _: [0] + [None] * (cells.n_obs - 1))


def test_ambiguous_representation_is_stated_once(kmeans_adata):
    kmeans_adata.obsm["X_scVI"] = kmeans_adata.obsm["X_pca"][:, ::-1]
    with assert_rejected(kmeans_adata, r"set_reference\(adata, reference, use_rep=", KeyError):
        run_tool("seed", kmeans_adata, "kmeans", engine=run_kmeans)
    scstab.tl.set_reference(kmeans_adata, "kmeans", use_rep="X_pca", engine=run_kmeans)
    run_tool("seed", kmeans_adata, engine=run_kmeans)
    assert "graph" not in scstab.get.methods(kmeans_adata)


def test_functions_with_same_name_get_separate_controls(kmeans_adata):
    def drop_first_label(cells, recipe):
        return np.where(cells.obs_names == "cell0", None, run_kmeans(cells, recipe))

    run_tool(
        "seed",
        kmeans_adata,
        "kmeans",
        engine=lambda *arguments: run_kmeans(*arguments),
        name="first",
    )
    with pytest.warns(UserWarning, match="only approximately"):
        run_tool(
            "seed",
            kmeans_adata,
            "kmeans",
            engine=lambda *arguments: drop_first_label(*arguments),
            name="second",
        )
    runs = scstab.get.runs(kmeans_adata)
    assert runs.loc["first_seed_1", "control"] != runs.loc["second_seed_1", "control"]
    assert runs.loc["second_seed_1", "n_cells"] == 399


@pytest.mark.parametrize(
    "returned", [None, [0, 1], pd.DataFrame(np.zeros((400, 2)))], ids=["None", "short", "table"]
)
def test_function_must_return_one_label_per_cell(adata, returned):
    with assert_rejected(adata, "one label for each of the 400 cells"):
        run_tool("seed", adata, engine=lambda *_: returned)
    assert KEY not in adata.uns
