"""The Harmony stage against scanpy and harmonypy, and its inference from arrays."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import harmonypy
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from anndata.acc import A
from scipy.spatial.distance import cdist
from support import read_dataset

from scstab._inference.harmony import check_harmony, infer_harmony
from scstab._kernels.harmony import Design
from scstab.stages import Cells, Harmony

CELL_COUNT = 900


@cache
def make_cells():
    """Return five types, with effects of `donor` and `condition` that depend on the type."""
    generator = np.random.default_rng(0)
    level_counts = {"type": 5, "donor": 4, "condition": 2, "unrelated": 3}
    obs = pd.DataFrame(
        {name: generator.integers(count, size=CELL_COUNT) for name, count in level_counts.items()}
    )
    obs["sample"] = 2 * obs["donor"] + obs["condition"]
    coordinates = generator.normal(size=(CELL_COUNT, 12))
    coordinates += generator.normal(0, 1.2, (5, 12))[obs["type"]]
    for name in ("donor", "condition"):
        effects = generator.normal(0, 0.4, (4, 1, 12)) + generator.normal(0, 0.3, (4, 5, 12))
        coordinates += effects[obs[name], obs["type"]]
    coordinates = (coordinates - coordinates.mean(axis=0)).astype(np.float32)
    return Cells(np.arange(CELL_COUNT), obs.astype("category").rename(index=str), coordinates)


@cache
def run_scanpy(*batch, seed=0, **options):
    cells = make_cells()
    adata = AnnData(obs=cells.obs, obsm={"X_pca": cells.coordinates})
    columns = [A.obs[name] for name in batch]
    return sc.pp.harmony_integrate(adata, columns, out=True, rng=seed, **options)


def run_harmonypy(*batch, seed=0, **options):
    cells = make_cells()
    return harmonypy.run_harmony(
        cells.coordinates, cells.obs, batch, verbose=False, ncores=1, random_state=seed, **options
    ).Z_corr


def infer(corrected, batch=(), cell_mask=slice(None)):
    cells = make_cells()
    arrays = (cells.coordinates[cell_mask], corrected[cell_mask])
    return infer_harmony(*arrays, cells.obs[cell_mask], batch, n_jobs=1)


def check(stage, corrected):
    return check_harmony(stage, make_cells().coordinates, corrected, make_cells().obs, n_jobs=1)


def compute_distance_ratio(stage, expected):
    """Return the stage's distance from the library's runs, over that between those runs."""
    actual = [stage.reseed(seed).apply(make_cells()).coordinates for seed in range(len(expected))]
    expected, actual = (np.reshape(runs, (len(runs), -1)) for runs in (expected, actual))
    between_seeds = cdist(expected, expected)[np.triu_indices(len(expected), 1)]
    return cdist(actual, expected).mean() / between_seeds.mean()


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (["donor"], {}),
        (["donor", "condition"], {"theta": (1, 4), "alpha": 0.5}),
        (["sample"], {"sigma": 0.2, "n_clusters": 12, "max_iter_harmony": 1}),
        (["donor"], {"flavor": "harmony1", "ridge_lambda": 3, "max_iter_clustering": 8}),
    ],
)
def test_stage_is_as_near_to_scanpy_as_another_seed(batch, options):
    expected = [run_scanpy(*batch, seed=seed, **options) for seed in range(4)]
    assert compute_distance_ratio(Harmony(batch, **options), expected) < 1.15


@pytest.mark.parametrize("ridge_lambda", [None, 1])
def test_stage_is_as_near_to_harmonypy_as_another_seed(ridge_lambda):
    expected = [run_harmonypy("donor", seed=seed, lamb=ridge_lambda) for seed in range(4)]
    stage = Harmony("donor", flavor="harmonypy2", ridge_lambda=ridge_lambda)
    assert compute_distance_ratio(stage, expected) < 1.15


def test_other_setting_is_farther_from_scanpy_than_another_seed():
    expected = [run_scanpy("donor", seed=seed) for seed in range(4)]
    assert compute_distance_ratio(Harmony("donor", alpha=1), expected) > 1.3


@pytest.mark.parametrize("level_counts", [(4,), (2, 5), (3, 6, 2)])
@pytest.mark.parametrize("ridge_lambda", [0, 2])
def test_regression_equals_dense_ridge_regression(level_counts, ridge_lambda):
    generator = np.random.default_rng(1)
    codes = generator.integers(level_counts, size=(200, len(level_counts)))
    coordinates = generator.normal(size=(200, 4)).astype(np.float32)
    memberships = generator.dirichlet(np.ones(3), 200).astype(np.float32)
    indicators = pd.get_dummies(pd.DataFrame(codes).astype("category")).to_numpy(float)
    features, expected = np.column_stack([np.ones(200), indicators]), 0
    for weights in memberships.T:
        ridge = 0.2 * weights.sum() * indicators.mean(axis=0) * (not ridge_lambda) + ridge_lambda
        gram = (features.T * weights) @ features + np.diag([0, *ridge])
        effects = np.linalg.solve(gram, (features.T * weights) @ coordinates)
        expected += weights[:, None] * (indicators @ effects[1:])
    design = Design(codes)
    order = design.order
    actual, _ = design.regress_batches(coordinates[order], memberships[order], ridge_lambda, 0.2)
    np.testing.assert_allclose(actual, expected[order], atol=1e-5)


def test_result_depends_on_seed_alone_in_threads():
    stages = [Harmony("donor").reseed(seed) for seed in (1, 1, 2)]
    with ThreadPoolExecutor(3) as pool:
        first, same, other = pool.map(lambda stage: stage.apply(make_cells()).coordinates, stages)
    assert np.array_equal(first, same)
    assert not np.allclose(first, other)


def test_columns_with_one_batch_are_omitted():
    cells = make_cells()
    rows = np.flatnonzero(cells.obs["condition"] == 0)
    cells = cells.replace(rows=rows, coordinates=cells.coordinates[rows])
    assert np.array_equal(Harmony("condition").apply(cells).coordinates, cells.coordinates)
    actual = Harmony(["condition", "donor"], theta=[1, 4]).apply(cells).coordinates
    assert np.array_equal(actual, Harmony("donor", theta=4).apply(cells).coordinates)


@pytest.mark.parametrize("options", [{"sigma": 0.001}, {"theta": 50}, {"n_clusters": 40}])
def test_extreme_input_gives_finite_coordinates(options):
    coordinates = make_cells().coordinates[:20].copy()
    coordinates[:3] = 0
    cells = make_cells().replace(rows=np.arange(20), coordinates=coordinates)
    assert np.isfinite(Harmony(["sample", "donor"], **options).apply(cells).coordinates).all()


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ([], {}, "batch is empty"),
        (None, {}, "batch must be a name"),
        ("donor", {"theta": -1}, "theta must be a number, 0 or more"),
        ("donor", {"theta": [1, 2]}, "theta has 2 values, but batch has 1 column"),
        ("donor", {"flavor": "r"}, "flavor must be one of"),
        ("donor", {"max_iter_harmony": 0}, "max_iter_harmony must be a whole number"),
        ("donor", {"flavor": "harmony1", "alpha": 1}, "alpha=1 has no effect"),
    ],
)
def test_invalid_parameter_is_rejected(batch, options, message):
    with pytest.raises(ValueError, match=message):
        Harmony(batch, **options)


def test_missing_batch_is_rejected():
    cells = make_cells()
    with pytest.raises(ValueError, match="batch='donor' is missing for 1 cell"):
        Harmony("donor").apply(cells.replace(obs=cells.obs.shift()))


def test_stage_prints_as_code_and_describes_its_settings():
    stage = Harmony("donor, lane", theta=4, tol_harmony=-np.inf)
    assert eval(repr(stage)) == stage
    assert stage.list_columns() == ["donor, lane"]
    rows = {"batch", "harmony_flavor", "harmony.theta", "harmony.tol_harmony"}
    assert stage.list_recipe_rows().keys() == rows
    assert "Patikas et al. 2026) by donor, lane (theta 4" in stage.describe()
    assert Harmony("a", flavor="harmony1").describe() == "Harmony (Korsunsky et al. 2019) by a"


@pytest.mark.parametrize("integrate", [run_scanpy, run_harmonypy])
@pytest.mark.parametrize("batch", [("donor",), ("sample",), ("donor", "condition")])
def test_columns_are_found(integrate, batch):
    stage = infer(integrate(*batch))
    assert (stage.batch, stage.get_source("batch")) == (batch, "fitted")


def test_columns_are_found_after_cells_were_removed():
    cell_mask = (make_cells().obs["type"] != 0).to_numpy()
    stage = infer(run_scanpy("donor", "condition"), cell_mask=cell_mask)
    assert stage.batch == ("donor", "condition")


@pytest.mark.parametrize("seed", range(3))
def test_implementation_is_found_under_weak_batch_effects(seed):
    generator = np.random.default_rng(seed)
    obs = pd.DataFrame({"lane": generator.integers(8, size=CELL_COUNT)})
    coordinates = generator.normal(size=(CELL_COUNT, 40))
    coordinates[:, :3] += generator.normal(0, 3, (4, 3))[generator.integers(4, size=CELL_COUNT)]
    coordinates = (coordinates - coordinates.mean(axis=0)).astype(np.float32)
    corrected = harmonypy.run_harmony(coordinates, obs, "lane", verbose=False, ncores=1).Z_corr
    assert infer_harmony(coordinates, corrected, obs, ["lane"], n_jobs=1).flavor == "harmonypy2"


def test_settings_of_stated_columns_are_fitted():
    stage = infer(run_harmonypy("donor", lamb=10), ["donor"])
    assert stage.ridge_lambda == 10
    assert (stage.get_source("batch"), stage.get_source("ridge_lambda")) == ("stated", "fitted")


@pytest.mark.parametrize(
    ("name", "key", "batch"),
    [
        ("seurat/ifnb_harmony", "X_harmony", ("condition",)),
        ("synovium_harmony", "X_pca_harmony", ("sample", "batch")),
    ],
)
def test_harmony_of_r_is_matched(name, key, batch):
    adata = read_dataset(name)
    uncorrected, corrected = adata.obsm["X_pca"], adata.obsm[key]
    stage = infer_harmony(uncorrected, corrected, adata.obs.select_dtypes("category"), n_jobs=1)
    assert stage.batch == batch
    rerun = stage.apply(Cells(np.arange(adata.n_obs), adata.obs, uncorrected)).coordinates
    assert np.linalg.norm(rerun - corrected) < 0.2 * np.linalg.norm(uncorrected - corrected)


@pytest.mark.parametrize("method", ["centring", "centring within types", "smoothing", "none"])
def test_other_correction_is_not_called_harmony(method):
    coordinates, obs = make_cells().coordinates, make_cells().obs.astype(int)
    is_same = {name: np.equal.outer(*[obs[name].to_numpy()] * 2) for name in ("donor", "type")}
    weights = {
        "centring": np.ones_like(is_same["type"]),
        "centring within types": is_same["type"],
        "smoothing": np.exp(-cdist(coordinates, coordinates, "sqeuclidean") / 20),
        "none": np.eye(CELL_COUNT),
    }[method]
    within = weights * is_same["donor"]
    shifts = (weights / weights.sum(1)[:, None] - within / within.sum(1)[:, None]) @ coordinates
    assert infer(coordinates + shifts) is None


@pytest.mark.parametrize("column", ["donor", "condition", "unrelated"])
def test_combat_of_the_coordinates_is_not_called_harmony(column):
    adata = AnnData(make_cells().coordinates.copy(), make_cells().obs)
    sc.pp.combat(adata, A.obs[column])
    assert infer(adata.X.astype(np.float32)) is None


def test_smoothing_between_distinct_cell_lines_is_not_called_harmony():
    adata = read_dataset("mixology_5cl")
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=1000)
    sc.pp.pca(adata, n_comps=30)
    coordinates, codes = adata.obsm["X_pca"], pd.factorize(adata.obs["batch"])[0]
    distances = cdist(coordinates, coordinates, "sqeuclidean")
    weights = np.exp(-distances / np.sort(distances, axis=1)[:, [100]])
    within = weights * np.equal.outer(codes, codes)
    shifts = (weights / weights.sum(1)[:, None] - within / within.sum(1)[:, None]) @ coordinates
    assert infer_harmony(coordinates, coordinates + shifts, adata.obs, n_jobs=1) is None


def test_harmony_on_column_that_was_deleted_is_not_found():
    cells = make_cells()
    obs = cells.obs[["type", "unrelated", "condition"]]
    assert infer_harmony(cells.coordinates, run_scanpy("donor"), obs, n_jobs=1) is None


def test_true_stage_is_accepted():
    stage = Harmony(["condition", "donor"])
    assert check(stage, run_scanpy("donor", "condition")) is stage


@pytest.mark.parametrize("column", ["sample", "donor", "unrelated"])
def test_stage_on_other_columns_is_rejected(column):
    with pytest.raises(ValueError, match=rf"'harmony' with batch='{column}'.*'donor', 'condition'"):
        check(Harmony(column), run_scanpy("donor", "condition"))


def test_stage_that_explains_nothing_is_rejected():
    coordinates = make_cells().coordinates
    with pytest.raises(ValueError, match=r"misses the stored correction.*Function stage"):
        check(Harmony("donor"), coordinates + np.roll(coordinates, 1, axis=1))


def test_stage_with_other_settings_is_accepted_with_warning():
    with pytest.warns(UserWarning, match=r"state Harmony\(batch=\['donor'\]"):
        check(Harmony("donor", alpha=2), run_scanpy("donor"))
