"""Data and helpers for the tests of markers and composition."""

from functools import cache

import anndata
import numpy as np
import pandas as pd
from anndata.acc import A
from scipy import sparse
from support import NO_PROGRESS, add_leiden, add_neighbors, make_adata, make_gaussian_groups

import scstab

GENE_COUNT = 80


@cache
def _build_planted_cells():
    rng = np.random.default_rng(0)
    coordinates, kinds = make_gaussian_groups([240, 160, 500], 14, n_dimensions=4)
    position = np.where(kinds == 2, rng.uniform(0, 1, len(kinds)), np.nan)
    coordinates[:, 3] += 30 * np.nan_to_num(position)
    shape = len(kinds), GENE_COUNT
    values = rng.gamma(2, 0.5, shape) * (rng.random(shape) < 0.4)
    values[:, 0] += 3 * (kinds == 0)
    for gene, centre in enumerate(np.linspace(0, 1, 40), 1):
        values[:, gene] += 3 * (np.abs(position - centre) < 0.06)
    is_treated = rng.random(len(kinds)) < np.where(kinds == 0, 0.85, 0.4)
    donors = rng.integers(6, size=len(kinds)).astype(str).astype(object)
    conditions = np.where(is_treated, "treated", "control").astype(object)
    cells = make_adata(
        coordinates,
        kind=np.array(["enriched", "other", "continuum"])[kinds],
        donor=donors,
        condition=conditions,
        sample=donors + "_" + conditions,
    )
    names = ["planted", *(f"band{n}" for n in range(40)), *(f"noise{n}" for n in range(39))]
    matrix = sparse.csr_matrix(values, dtype=np.float32)
    adata = anndata.AnnData(matrix, cells.obs, pd.DataFrame(index=names), obsm=dict(cells.obsm))
    add_leiden(add_neighbors(adata, use=A.obsm["X_pca"], n_neighbors=30), resolution=0.35)
    scstab.tl.resolution(adata, resolutions=[0.25, 0.5], engine="fast", **NO_PROGRESS)
    scstab.tl.subsample(adata, n_runs=8, engine="fast", **NO_PROGRESS)
    return adata


def make_planted_cells():
    """Return two separated groups and a continuum, with 10 runs.

    The kind "enriched" has the marker "planted" and a larger share in the treated samples. Each
    "band" gene marks one section of the continuum.
    """
    return _build_planted_cells().copy()


def find_cluster(adata, kind):
    return adata.obs["leiden"][adata.obs["kind"] == kind].mode()[0]


def find_match(reference, labels, cluster):
    """Return the label with the best Jaccard index for ``cluster``, computed with sets."""
    cells = set(np.flatnonzero((reference == cluster) & labels.notna()))
    members = {name: set(np.flatnonzero(labels == name)) for name in labels.cat.categories}
    return max(members, key=lambda name: len(cells & members[name]) / len(cells | members[name]))


def add_remnant_runs(adata, cluster):
    """Add the perturbation "remnant", whose runs have none, one and all of the cluster's cells."""
    labels = adata.obs["leiden"]
    is_outside = labels != cluster
    partitions = {
        "none": labels.where(is_outside),
        "one": labels.where(is_outside | ((~is_outside).cumsum() == 1)),
        "all": labels,
    }
    scstab.tl.compare(adata, "leiden", partitions=pd.DataFrame(partitions), name="remnant")
