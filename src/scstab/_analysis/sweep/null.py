"""Two checks against a single population, whose clusters can be reproducible too."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from ..._core.labels import encode_labels, to_numbered_categorical
from ..._core.states import Separation
from ..._execute.dataset import Dataset
from ..._execute.fast import get_full_graph
from ..._kernels.neighbors import to_euclidean
from ..._runs.runs import Run
from ..boundaries import MAX_BOUNDARY_CLUSTERS, ClusteredGeometry, measure_boundaries
from .scoring import Clustering, SubsampleScorer

NULL_DRAW_COUNT = 3
_MAX_DENSITY_RATIO = 0.5
"""Stricter than for one boundary, since one separated pair at any resolution is enough."""
_MAX_NULL_CELLS = 10_000
_RUNS_PER_DRAW = 5


def count_separations(dataset: Dataset, clustering: Clustering) -> float:
    """Return the separated pairs of adjacent clusters, plus all connected components but one."""
    if clustering.n_clusters > MAX_BOUNDARY_CLUSTERS:
        return np.nan
    run = Run("", "", "", clustering.recipe, rebuild=True)
    coordinates = to_euclidean(dataset.get_shared_coordinates(run), run.recipe.metric)
    geometry = ClusteredGeometry(coordinates, get_full_graph(run, dataset).to_sparse())
    labels = encode_labels(to_numbered_categorical(clustering.partition))
    boundaries = measure_boundaries(labels, geometry, _MAX_DENSITY_RATIO)
    component_count, _ = connected_components(boundaries.build_adjacency(labels, *Separation))
    return (boundaries.table["verdict"] == Separation.SEPARATED).sum() + component_count - 1


def compute_null_aris(scorer: SubsampleScorer, cluster_counts: np.ndarray, draw: int) -> np.ndarray:
    """Return one Gaussian null's highest median ARI at each of ``cluster_counts``."""
    generator = np.random.default_rng([scorer.sampling.random_state, draw])
    dataset = _draw_gaussian_null(scorer.dataset, generator)
    scorer = replace(
        scorer, dataset=dataset, sampling=scorer.sampling._replace(n_runs=_RUNS_PER_DRAW)
    )
    null_counts = scorer.bracket_cluster_counts(
        dataset.recipe, cluster_counts.min(), cluster_counts.max()
    )
    null_counts = null_counts[null_counts > 1]
    if null_counts.empty:
        return np.full(len(cluster_counts), np.nan)
    reached = np.unique(null_counts)
    below = reached[(np.searchsorted(reached, cluster_counts, side="right") - 1).clip(0)]
    above = reached[np.searchsorted(reached, cluster_counts).clip(max=len(reached) - 1)]
    resolutions = list(null_counts.index[null_counts.isin([*below, *above])])
    alternatives = [
        [clustering for clustering in clusterings if clustering.n_clusters > 1]
        for clusterings in scorer.cluster_resolutions(dataset.recipe, resolutions)
    ]
    scores = scorer.score(alternatives)
    medians = pd.Series([np.median(score.aris) for score in scores])
    highest = medians.groupby([score.clustering.n_clusters for score in scores]).max()
    return np.interp(cluster_counts, highest.index, highest)


def _draw_gaussian_null(dataset: Dataset, generator: np.random.Generator) -> Dataset:
    """Return a Gaussian sample with the mean and the covariance of the clustered cells."""
    recipe, clustered = dataset.recipe, np.flatnonzero(dataset.clustered_mask)
    coordinates = dataset.read_coordinates(str(recipe.use_rep), recipe.n_pcs)[clustered]
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(coordinates, rowvar=False)))
    transform = (axes * np.sqrt(variances.clip(0))).T.astype(np.float32)
    noise = generator.standard_normal(coordinates[:_MAX_NULL_CELLS].shape, np.float32)
    # Each row takes the batch of one of these cells, which a bbknn graph needs.
    cells = clustered[np.linspace(0, len(clustered) - 1, len(noise)).astype(int)]
    return dataset.with_coordinates(noise @ transform + coordinates.mean(axis=0), cells)
