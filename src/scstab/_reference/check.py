"""Check whether other partitions or other coordinates reproduce a reference."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from .._core.labels import Labels
from .._core.states import Reproduction
from .._execute.dataset import Dataset
from .._runs.runs import make_unchanged_run
from ..metrics._contingency import ContingencyTable
from .statistics import LabelledGraph, RerunStatistics, compute_required_ari
from .thresholds import THRESHOLDS

_SAMPLED_CELL_COUNT = 300


class Fit(NamedTuple):
    reproduced: Reproduction
    ari: float
    n_clusters: int
    """The number of clusters in the rerun."""


def summarize_fit(table: ContingencyTable, reproduced: Reproduction) -> Fit:
    return Fit(reproduced, table.ari(), table.n_clusters)


def assess_reruns(labels: Labels, reruns: list[np.ndarray]) -> Fit:
    """Test ``labels`` by ARI alone, against the reruns of a function of unknown objective."""
    tables = [ContingencyTable(labels.codes, rerun) for rerun in reruns]
    first, median_ari = tables[0], np.median([table.ari() for table in tables])
    if first.is_identical and first.coverage == 1:
        return summarize_fit(first, Reproduction.EXACTLY)
    is_accepted = first.coverage >= 0.5 and median_ari >= compute_required_ari(reruns)
    return summarize_fit(first, Reproduction.APPROXIMATELY if is_accepted else Reproduction.NO)


def compute_distance_error(coordinates: np.ndarray, expected_coordinates: np.ndarray) -> float:
    """Return the relative error of the distances among a sample of the rows of ``coordinates``."""
    sample = slice(None, None, max(1, len(coordinates) // _SAMPLED_CELL_COUNT))
    expected = pdist(expected_coordinates[sample])
    return float(np.abs(pdist(coordinates[sample]) - expected).sum() / (expected.sum() or 1))


def assess_coordinates(labels: Labels, coordinates: np.ndarray, dataset: Dataset) -> Fit | None:
    """Test ``labels`` on ``coordinates``. Return ``None`` if those equal the reference's."""
    stored = dataset.compute_coordinates(make_unchanged_run(dataset.recipe))
    if compute_distance_error(coordinates, stored) < THRESHOLDS.coordinate_tolerance:
        return None
    dataset = dataset.with_coordinates(coordinates)
    statistics = RerunStatistics(LabelledGraph(labels, dataset.recipe, dataset), dataset.recipe)
    is_accepted = statistics.passes_agreement_test() and (
        statistics.is_same_partition or statistics.passes_misfit_test()
    )
    reproduced = Reproduction.APPROXIMATELY if is_accepted else Reproduction.NO
    return summarize_fit(statistics.tables[0], reproduced)
