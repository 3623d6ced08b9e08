"""What merging and the density between clusters answer on known data: docs/merging.md.

python benchmarks/merging.py [known] [single] [generated] [separated]

The datasets of the first two are those of clustered.py, and their runs are on fixed coordinates.
"""

import sys
import warnings
from itertools import product

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from clustered import NullDesign, list_null_designs, load_labelled_expression, load_null
from common import add_leiden, describe_machine
from labelled import LABEL_COLUMNS, WITHOUT_COUNTS, compute_known_ari

import scstab
from scstab._analyses.boundaries.density import measure_boundaries
from scstab._analyses.boundaries.merging import merge_by_density
from scstab._core.labels import encode_labels
from scstab._core.states import Separation
from scstab._input.geometry import ClusteredGeometry

RESOLUTIONS, NULL_SEED, MAX_NULL_CELLS = (0.3, 1, 2), 900, 5_000
SHAPES = ["Gaussian", "elongated", "skewed", "uniform", "curved"]
RUN_OPTIONS = {"embed": "fixed", "engine": "fast", "snc": False, "progress": False, "n_jobs": 1}


def score_clusters(adata: AnnData, resolution: float) -> AnnData:
    scored = add_leiden(adata.copy(), resolution=resolution)
    scstab.tl.stability(scored, "leiden", **RUN_OPTIONS)
    return scored


def list_groupings(scored: AnnData) -> dict[str, pd.Series]:
    """Return the clusters, the default groups, and those of the runs alone."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No split could be tested")
        groupings = {by: scstab.get.merged(scored, by=by) for by in ("evidence", "runs")}
    return {"leiden": scored.obs["leiden"], **groupings}


def measure_known() -> None:
    """Print the ARI of the clusters with the known labels, and its change by each merging."""
    rows = {}
    for name, scaled in product(LABEL_COLUMNS, (True, False)):
        if scaled or name not in WITHOUT_COUNTS:
            adata = load_labelled_expression(name, scaled=scaled)
            for resolution in RESOLUTIONS:
                groupings = list_groupings(score_clusters(adata, resolution)).items()
                rows[name, scaled, resolution] = {
                    by: compute_known_ari(adata, labels) for by, labels in groupings
                }
    table = pd.DataFrame.from_dict(rows, orient="index")
    table[["evidence", "runs"]] = table[["evidence", "runs"]].sub(table["leiden"], axis=0)
    print(table.unstack(sort=False).round(3).to_string())
    print(table.groupby(level=2).agg(["mean", "min"]).round(3).to_string(), flush=True)


def list_single_populations() -> list[tuple[NullDesign, float]]:
    """Return designs with their resolutions. The rule was chosen on other seeds."""
    cases: list[tuple[NullDesign, float]] = [
        (design, 1)
        for design in list_null_designs(NULL_SEED)
        if design.cell_count <= MAX_NULL_CELLS and design.batches != "uncorrected"
    ]
    for index, (cell_count, resolution) in enumerate(product((400, 900, 2_500), (0.7, 2))):
        for dispersion, depth, spread in ((0.15, 3_000, 0.4), (0.8, 5_000, 0.8)):
            seed, scaled = 2 * NULL_SEED + len(cases), (index // 2 + len(cases)) % 2 == 0
            design = NullDesign(dispersion, depth, spread, cell_count, "none", scaled, seed)
            cases.append((design, resolution))
    return cases


def measure_single() -> None:
    """Print the number of groups in simulated single populations, by whether batches remain."""
    rows = {}
    for design, resolution in list_single_populations():
        scored = score_clusters(load_null(design), resolution)
        is_technical = (scstab.get.boundaries(scored)["evidence"] == "technical").any()
        groupings = list_groupings(scored).items()
        rows[is_technical, design.name, resolution] = {by: part.nunique() for by, part in groupings}
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["technical", "", ""])
    print(table.to_string(), "\nCases with one group:")
    print((table == 1).assign(cases=1).groupby("technical").sum().to_string(), flush=True)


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
    return len(merge_by_density(labels, boundaries).categories), boundaries["verdict"]


def measure_separated() -> None:
    """Print how often three Gaussians of 300 cells, in 20 dimensions, give three groups."""
    generator, centres = np.random.default_rng(3), np.repeat(np.eye(3, 20), 300, axis=0) / 2**0.5
    for distance in (4, 5, 6, 7):
        draws = (distance * centres + generator.normal(size=(10, 900, 20))).astype(np.float32)
        counts = [
            sum(find_components(draw, resolution)[0] == 3 for draw in draws)
            for resolution in (1, 2)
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


if __name__ == "__main__":
    benchmarks = {
        "known": measure_known,
        "single": measure_single,
        "generated": measure_generated,
        "separated": measure_separated,
    }
    print(describe_machine(), flush=True)
    for benchmark in sys.argv[1:] or benchmarks:
        benchmarks[benchmark]()
