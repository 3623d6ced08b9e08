"""Harmony's inference on seeded corrections, and its speed.

Usage: python benchmarks/harmony.py [ROW ...]

A row is ``columns``, ``other_corrections``, ``speed`` or ``scale``. By default all are run.
"""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import harmonypy
import numba
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from anndata.acc import A
from common import format_outcome, generate_cells, load_dataset, time_call
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from scstab._inference.harmony import infer_harmony
from scstab.stages import Cells, Harmony

SEEDS, OTHER_SEEDS = range(2000, 2105), range(5000, 5100)
"""The method was shaped on other seeds."""
DESIGNS = {
    "ifnb": [
        *(["condition"], ["donor"], ["sample"], ["donor", "condition"], ["sample", "condition"]),
        *(["sample", "lane"], ["donor", "condition", "lane"]),
    ],
    "synovium_harmony": [["sample"], ["batch"], ["sample", "batch"], ["sample", "lane"]],
    "melanoma_16k": [["sample"], ["condition"], ["sample", "lane"], ["sample", "condition"]],
    "mixology_5cl": [["batch"], ["batch", "lane"]],
    "pbmc3k": [["site"], ["patient"], ["site", "patient"], ["patient", "lane", "chemistry"]],
}
"""The true columns. ``lane``, ``chemistry``, ``site`` and its ``patient``s are simulated."""
IMPLEMENTATIONS = ("scanpy", "harmonypy", "scanpy", "harmonypy", "harmony1", "harmonypy, lamb=1")
HARMONY1_OPTIONS = {"flavor": "harmony1", "max_iter_clustering": 20}
"""As in harmonypy before its version 2."""


class Case(NamedTuple):
    description: str
    uncorrected: np.ndarray
    corrected: np.ndarray
    obs: pd.DataFrame
    batch: list[str]


@cache
def load_components(name: str) -> tuple[np.ndarray, pd.DataFrame]:
    adata = load_dataset(name)
    labels = [column for column in adata.obs if adata.obs[column].nunique() < 100]
    return np.asarray(adata.obsm["X_pca"], np.float32), adata.obs[labels]


def draw_cells(name: str, generator: np.random.Generator) -> tuple[np.ndarray, pd.DataFrame]:
    """Return some cells and PCs, with simulated batch effects and columns that mislead."""
    coordinates, obs = load_components(name)
    rows = generator.permutation(len(obs))[: generator.integers(1500, 4000)]
    coordinates, obs = coordinates[rows, : generator.choice([20, 30, 50])], obs.iloc[rows].copy()
    obs["cluster"] = KMeans(10, random_state=0).fit_predict(coordinates)
    obs["lane"] = generator.integers(4, size=len(obs))
    obs["unrelated"] = generator.integers(3, size=len(obs))
    if name == "pbmc3k":
        obs["chemistry"] = generator.integers(2, size=len(obs))
        obs["patient"] = generator.choice(12, len(obs), p=generator.dirichlet(np.full(12, 5)))
        obs["site"], obs["sex"] = obs["patient"] // 4, obs["patient"] % 2
    for column in obs.columns.intersection(["lane", "chemistry", "patient", "site"]):
        effects = generator.normal(size=(11, 12, coordinates.shape[1])) * coordinates.std(axis=0)
        shifts = effects[10, obs[column]] + effects[obs["cluster"], obs[column]] / 2
        coordinates = coordinates + generator.uniform(0.1, 0.3) * shifts
    return (coordinates - coordinates.mean(axis=0, dtype=float)).astype(np.float32), obs.astype(
        "category"
    )


def run_scanpy(
    coordinates: np.ndarray, obs: pd.DataFrame, batch: list[str], **options: object
) -> np.ndarray:
    adata = AnnData(obs=obs, obsm={"X_pca": coordinates})
    return sc.pp.harmony_integrate(adata, [A.obs[name] for name in batch], out=True, **options)


def draw_case(seed: int) -> Case:
    generator = np.random.default_rng(seed)
    designs = [(name, batch) for name, batches in DESIGNS.items() for batch in batches]
    name, batch = designs[seed % len(designs)]
    coordinates, obs = draw_cells(name, generator)
    theta = float(generator.choice([0.5, 1, 2, 2, 3, 4, 6]))
    implementation = generator.choice(IMPLEMENTATIONS)
    if implementation.startswith("harmonypy"):
        options = {"lamb": 1 if "lamb" in implementation else None, "random_state": seed}
        corrected = harmonypy.run_harmony(
            coordinates, obs, batch, theta, verbose=False, ncores=1, **options
        ).Z_corr
    else:
        options = HARMONY1_OPTIONS if implementation == "harmony1" else {}
        corrected = run_scanpy(coordinates, obs, batch, theta=theta, rng=seed, **options)
    description = f"{name} {coordinates.shape} by {batch}, {implementation}, theta {theta:g}"
    return Case(description, coordinates, np.asarray(corrected, np.float32), obs, batch)


def center_batches(coordinates: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return coordinates - pd.DataFrame(coordinates).groupby(codes).transform("mean").to_numpy()


def center_within_clusters(coordinates: np.ndarray, codes: np.ndarray) -> np.ndarray:
    clusters = KMeans(8, random_state=0).fit_predict(center_batches(coordinates, codes))
    means = coordinates - center_batches(coordinates, clusters)
    return means + center_batches(coordinates, 8 * codes + clusters)


def run_combat(coordinates: np.ndarray, codes: np.ndarray) -> np.ndarray:
    adata = AnnData(coordinates.copy())
    adata.obs["batch"] = pd.Categorical(codes)
    sc.pp.combat(adata, A.obs["batch"])
    return adata.X


def subtract_local_means(coordinates: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Move each cell from its batch's kernel-smoothed mean to that of all cells."""
    distances = cdist(coordinates, coordinates, "sqeuclidean")
    weights = np.exp(-distances / np.partition(distances, 100, axis=1)[:, [100]])
    within = weights * (codes[:, None] == codes)
    return coordinates + (weights / weights.sum(1)[:, None] - within / within.sum(1)[:, None]) @ (
        coordinates
    )


def match_mutual_neighbors(coordinates: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Move each batch onto the earlier ones, by smoothed differences of mutual neighbours."""
    corrected = coordinates.copy()
    for code in range(1, codes.max() + 1):
        cells, reference = corrected[codes == code], corrected[codes < code]
        distances = cdist(cells, reference)
        ranks = [distances.argsort(axis).argsort(axis) for axis in (0, 1)]
        sources, targets = np.nonzero(np.maximum(*ranks) < 20)
        distances = cdist(cells, cells[sources], "sqeuclidean")
        weights = np.exp(-4 * distances / np.median(distances, axis=1, keepdims=True).clip(1e-9))
        shifts = weights @ (reference[targets] - cells[sources]) / weights.sum(1)[:, None]
        corrected[codes == code] += shifts
    return corrected


OTHER_CORRECTIONS: list[Callable[[np.ndarray, np.ndarray], np.ndarray]] = [
    center_batches,
    center_within_clusters,
    run_combat,
    subtract_local_means,
    match_mutual_neighbors,
]


def draw_other_correction(seed: int) -> Case:
    designs = [(name, *batch) for name in DESIGNS for batch in DESIGNS[name] if len(batch) == 1]
    name, column = designs[seed // len(OTHER_CORRECTIONS) % len(designs)]
    coordinates, obs = draw_cells(name, np.random.default_rng(seed))
    cell_mask = obs[column].duplicated(keep=False).to_numpy()  # ComBat needs two cells a batch
    coordinates, obs = coordinates[cell_mask] - coordinates[cell_mask].mean(axis=0), obs[cell_mask]
    correct = OTHER_CORRECTIONS[seed % len(OTHER_CORRECTIONS)]
    corrected = correct(coordinates, pd.factorize(obs[column])[0]).astype(np.float32)
    return Case(f"{name} by {column}, {correct.__name__}", coordinates, corrected, obs, [])


def report_columns(cases: Iterable[Case]) -> None:
    """Print the share of Harmony's corrections that are confirmed, on exactly their columns."""
    outcomes = []
    for case in cases:
        stage = infer_harmony(case.uncorrected, case.corrected, case.obs, n_jobs=1)
        outcomes.append(stage is not None and set(stage.batch) == set(case.batch))
        if not outcomes[-1]:
            print(f"  {case.description}: {stage!r}", flush=True)
    print(
        f"columns: right in {sum(outcomes)} of {len(outcomes)}, target 95%: "
        f"{format_outcome(np.mean(outcomes) >= 0.95)}"
    )


def report_other_corrections(cases: Iterable[Case]) -> None:
    outcomes = []
    for case in cases:
        stage = infer_harmony(case.uncorrected, case.corrected, case.obs, n_jobs=1)
        outcomes.append(stage is not None)
        if outcomes[-1]:
            print(f"  {case.description}: {stage!r}", flush=True)
    print(
        f"other corrections: {sum(outcomes)} of {len(outcomes)} called Harmony, target 0: "
        f"{format_outcome(not any(outcomes))}"
    )


def print_times(
    name: str, coordinates: np.ndarray, obs: pd.DataFrame, column: str, repeats: int
) -> None:
    """Print the CPU seconds of scanpy's Harmony, of the stage, and of inferring the stage."""
    cells, outputs = Cells(np.arange(len(obs)), obs, coordinates), []
    calls = (
        lambda: outputs.append(run_scanpy(coordinates, obs, [column], rng=0)),
        lambda: Harmony(column).apply(cells),
        lambda: outputs.append(infer_harmony(coordinates, outputs[0], obs, n_jobs=1)),
    )
    own, stage, inference = (time_call(call, repeats)[1] for call in calls)
    print(
        f"{name} by {column}: scanpy {own:.2f} s, the stage {stage:.2f} s ({own / stage:.1f}× "
        f"faster), inference {inference:.2f} s ({inference / own:.1f}× scanpy's): {outputs[-1]!r}"
    )


def report_speed() -> None:
    coordinates, obs = load_components("ifnb")
    for column in ("condition", "sample"):
        print_times("ifnb", coordinates[:, :30].copy(), obs, column, 5)


def report_scale(cell_count: int = 200_000) -> None:
    """Time 50 samples, each with a donor, a condition and a site, and six unrelated columns."""
    generator, adata = np.random.default_rng(0), generate_cells(cell_count)
    samples, coordinates = generator.integers(50, size=cell_count), adata.obsm["X_pca"]
    coordinates += generator.normal(0, 0.3, (50, 50))[samples] * coordinates.std(axis=0)
    coordinates -= coordinates.mean(axis=0, dtype=float)
    obs = adata.obs.assign(
        **{"sample": samples, "donor": samples // 2, "condition": samples % 2},
        **{"site": samples // 10},
        **{f"unrelated_{n}": generator.integers(n, size=cell_count) for n in (2, 3, 5, 9, 20, 40)},
    ).astype("category")
    print_times(f"{cell_count:,} cells", coordinates, obs, "sample", 1)


ROWS: dict[str, Callable[[], None]] = {
    "columns": lambda: report_columns(map(draw_case, SEEDS)),
    "other_corrections": lambda: report_other_corrections(map(draw_other_correction, OTHER_SEEDS)),
    "speed": report_speed,
    "scale": report_scale,
}

if __name__ == "__main__":
    numba.set_num_threads(1)  # scanpy's idle threads would count as CPU time
    for row in sys.argv[1:] or ROWS:
        ROWS[row]()
