"""What merging and boundaries answer on known data, and what they cost: docs/merging.md.

python benchmarks/merging.py [unscaled] [scaled] [fresh] [refitted] [populations] [overclustered]
    [generated] [separated] [speed]
"""

import sys
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from common import (
    add_leiden,
    cluster_cells,
    compile_kernels,
    describe_machine,
    load_dataset,
    measure,
)
from labelled import HELD_OUT, LABEL_COLUMNS, WITHOUT_COUNTS, compute_known_ari, load_labelled

import scstab
from scstab._analyses.boundaries.merging import merge_by_density
from scstab._analysis.boundaries import ClusteredGeometry, measure_boundaries
from scstab._core.labels import encode_labels
from scstab._core.states import Separation

SEEDS, FRESH_SEEDS, RESOLUTIONS = range(3), range(6, 9), (1, 2)
STRICT_COCLUSTERING = 0.6
SHAPES = ["Gaussian", "elongated", "skewed", "uniform", "curved"]
RUN_OPTIONS = {"engine": "fast", "snc": False, "progress": False}


def score_groupings(adata: AnnData) -> dict[str, float]:
    """Return the ARI with the known labels of the clusters, and of each way to merge them."""
    groupings = {
        "leiden": adata.obs["leiden"],
        "runs": scstab.get.merged(adata),
        "strict": scstab.get.merged(adata, min_coclustering=STRICT_COCLUSTERING),
        "gaps": scstab.get.merged(adata, by="gaps"),
    }
    return {name: compute_known_ari(adata, labels) for name, labels in groupings.items()}


def print_scores(rows: dict[tuple[str, int, int], dict[str, float]]) -> None:
    """Print the means over seeds of ``rows``, whose keys are the dataset, resolution and seed."""
    table = pd.DataFrame.from_dict(rows, orient="index").groupby(level=[0, 1], sort=False).mean()
    gains = table[["runs", "strict"]].sub(table["leiden"], axis=0).add_suffix("_gain")
    table = table.join(gains).unstack(sort=False)
    is_held_out = table.index.isin(HELD_OUT)
    summary = {
        "development": table[~is_held_out].mean(),
        "held out": table[is_held_out].mean(),
        "all": table.mean(),
        "lowest": table.min(),
    }
    print(pd.concat([table, pd.DataFrame(summary).T]).round(3).to_string(), flush=True)


def measure_known(*, scaled: bool, seeds: range = SEEDS) -> None:
    """Print the ARI with the known labels before and after merging, on fixed coordinates."""
    rows = {}
    for name in LABEL_COLUMNS:
        adata = load_labelled(name, scaled=scaled)
        for resolution, seed in product(RESOLUTIONS, seeds):
            scored = add_leiden(adata.copy(), resolution=resolution, random_state=seed)
            scstab.tl.stability(scored, embed="fixed", random_state=seed, **RUN_OPTIONS)
            rows[name, resolution, seed] = score_groupings(scored)
    print_scores(rows)


def cluster_counts(name: str, batch: str = "condition") -> AnnData:
    """Return a dataset with its counts and ``obs["known"]``. ``batch`` applies to ``ifnb``."""
    adata = load_dataset(name)
    adata.obs["known"] = adata.obs[LABEL_COLUMNS[name]]
    if name == "ifnb":
        sc.pp.harmony_integrate(adata, batch=f"obs.{batch}", out="obsm.X_pca_harmony", rng=0)
    return cluster_cells(adata)


def measure_refitted() -> None:
    """Print the same for the default runs, which select the genes and fit PCA and Harmony again."""
    rows = {}
    for name in LABEL_COLUMNS:
        if name not in WITHOUT_COUNTS:
            adata = cluster_counts(name)
            for seed in SEEDS:
                scored = add_leiden(adata.copy(), random_state=seed)
                scstab.tl.stability(scored, random_state=seed, snc=False, progress=False)
                rows[name, 1, seed] = score_groupings(scored)
    print_scores(rows)


def measure_populations() -> None:
    """Print whether two distinct types share a group, with fixed and with rerun coordinates."""
    pairs = {"pbmc3k": ("Platelet", "CD14+ Mono"), "ifnb": ("NK", "CD4 Naive T")}
    for name, (first, second) in pairs.items():
        adata = cluster_counts(name, batch="sample")
        for embed in ("fixed", "auto"):
            scored = scstab.tl.stability(adata, embed=embed, copy=True, **RUN_OPTIONS)
            groups = pd.crosstab(adata.obs["known"], scstab.get.merged(scored)).idxmax(axis=1)
            print(f"{name}, embed={embed!r}: {groups[[first, second]].to_dict()}", flush=True)


def measure_overclustered() -> None:
    """Print the number of groups for two distant Gaussians of 800 cells, in 5 dimensions."""
    centres = np.repeat(10 * np.eye(2, 5), 800, axis=0)
    for seed in SEEDS:
        coordinates = centres + np.random.default_rng(seed).normal(size=centres.shape)
        adata = cluster_coordinates(coordinates.astype(np.float32))
        scstab.tl.stability(adata, **RUN_OPTIONS)
        strict = scstab.get.merged(adata, min_coclustering=STRICT_COCLUSTERING)
        counts = pd.concat(
            [adata.obs["leiden"], scstab.get.merged(adata), strict], axis=1
        ).nunique()
        print(f"clusters, groups and strict groups: {counts.tolist()}", flush=True)


def draw_population(shape: str, cell_count: int, generator: np.random.Generator) -> np.ndarray:
    """Return unit noise in 10 to 30 dimensions, around a shape of random proportions."""
    coordinates = generator.normal(size=(cell_count, generator.choice([10, 20, 30])))
    if shape == "elongated":
        coordinates[:, :2] *= generator.uniform([3, 1], [10, 3])
    elif shape == "skewed":
        skewed = generator.gamma(generator.uniform(1, 3), size=(cell_count, 3))
        coordinates[:, :3] = generator.uniform(1.5, 4, 3) * skewed
    elif shape == "uniform":
        axis_count = generator.integers(1, 4)
        length = generator.uniform(10, 30)
        coordinates[:, :axis_count] += length * generator.random((cell_count, axis_count))
    elif shape == "curved":
        angles = generator.uniform(0.5, 1.5) * np.pi * generator.random(cell_count)
        coordinates[:, :2] += generator.uniform(8, 20) * np.c_[np.cos(angles), np.sin(angles)]
    return coordinates.astype(np.float32)


def cluster_coordinates(coordinates: np.ndarray, resolution: float = 1) -> AnnData:
    obs = pd.DataFrame(index=pd.RangeIndex(len(coordinates)).astype(str))
    adata = AnnData(obs=obs, obsm={"X_pca": coordinates})
    sc.pp.neighbors(adata, use="obsm.X_pca")
    return add_leiden(adata, resolution=resolution)


def find_components(coordinates: np.ndarray, resolution: float = 1) -> tuple[int, pd.Series]:
    """Return the number of groups of ``by="gaps"``, and the verdicts. Neither needs runs."""
    adata = cluster_coordinates(coordinates, resolution)
    labels = encode_labels(adata.obs["leiden"])
    geometry = ClusteredGeometry(coordinates, adata.obsp["connectivities"])
    boundaries = measure_boundaries(labels, geometry)
    return len(merge_by_density(labels, boundaries.table).categories), boundaries.table["verdict"]


def measure_separated() -> None:
    """Print how often three Gaussians of 300 cells, in 20 dimensions, give three groups."""
    generator, centres = np.random.default_rng(3), np.repeat(np.eye(3, 20), 300, axis=0) / 2**0.5
    for distance in (4, 5, 6, 7):
        draws = (distance * centres + generator.normal(size=(10, 900, 20))).astype(np.float32)
        counts = [
            sum(find_components(draw, resolution)[0] == 3 for draw in draws)
            for resolution in RESOLUTIONS
        ]
        print(f"{distance} deviations apart: {counts} of 10 at resolutions 1 and 2", flush=True)


def measure_generated() -> None:
    """Print how often a single population gives one group, and how often a separated pair."""
    generator, rows = np.random.default_rng(2), []
    for cell_count, shape in product(np.geomspace(200, 50_000, 20).round().astype(int), SHAPES):
        group_count, verdicts = find_components(draw_population(shape, cell_count, generator))
        separated_count = (verdicts == Separation.SEPARATED).sum()
        rows.append((shape, 1, group_count == 1, len(verdicts), separated_count))
    table = pd.DataFrame(rows, columns=["shape", "draws", "one_group", "boundaries", "separated"])
    print(table.groupby("shape", sort=False).sum().to_string())


def measure_speed() -> None:
    compile_kernels()
    for name in ("melanoma_16k", "cytof_160k"):
        adata = cluster_cells(load_dataset(name))
        for function in (
            partial(scstab.tl.stability, **RUN_OPTIONS),
            scstab.get.merged,
            scstab.get.boundaries,
        ):
            function_name = getattr(function, "func", function).__name__
            print(f"{name}, {function_name}: {measure(partial(function, adata)).seconds:.2f} s")


if __name__ == "__main__":
    benchmarks = {
        "unscaled": partial(measure_known, scaled=False),
        "scaled": partial(measure_known, scaled=True),
        "fresh": partial(measure_known, scaled=True, seeds=FRESH_SEEDS),
        "refitted": measure_refitted,
        "populations": measure_populations,
        "overclustered": measure_overclustered,
        "generated": measure_generated,
        "separated": measure_separated,
        "speed": measure_speed,
    }
    print(describe_machine(), flush=True)
    for benchmark in sys.argv[1:] or benchmarks:
        benchmarks[benchmark]()
