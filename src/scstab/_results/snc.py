"""Steadiness and Cohesiveness of an embedding, and of the runs that perturb the representation."""

from typing import Any, NamedTuple

import numpy as np

from .._core.states import PerturbationKind
from .._execute.dataset import Dataset
from .._execute.preprocessing import compute_run_coordinates
from .._kernels.principal_components import compute_principal_axes
from .._runs.runs import Plan, Run, make_unchanged_run
from ..metrics._snc import (
    DEFAULT_DRAW_COUNT,
    MIN_SNC_POINTS,
    SNC,
    PreparedCoordinates,
    compute_snc,
    prepare_coordinates,
)

SNC_MEASURES = ("steadiness", "cohesiveness")


class SncSettings(NamedTuple):
    n_draws: int
    walk_ratio: float
    local: bool
    random_state: int


def score_embedding(
    coordinates: np.ndarray,
    metric: str,
    embedding: np.ndarray,
    settings: SncSettings,
    n_jobs: int | None,
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the scores as they are stored, and with ``local`` each cell's score by measure."""
    original = prepare_coordinates(coordinates, metric, n_jobs)

    def score_baseline(baseline: PreparedCoordinates) -> dict[str, float]:
        options = settings._replace(n_draws=min(settings.n_draws, DEFAULT_DRAW_COUNT), local=False)
        return _select_measures(compute_snc(original, baseline, n_jobs=n_jobs, **options._asdict()))

    components = coordinates @ compute_principal_axes(coordinates)[:, :2]
    baselines = {"pca": score_baseline(prepare_coordinates(components, "euclidean", n_jobs))}
    other = prepare_coordinates(embedding, "euclidean", n_jobs)
    permutation = np.random.default_rng(settings.random_state).permutation(len(embedding))
    baselines["shuffled"] = score_baseline(other.permute(permutation))
    scores = compute_snc(original, other, n_jobs=n_jobs, **settings._asdict())
    entry: dict[str, Any] = _select_measures(scores) | {"baselines": baselines}
    if not settings.local:
        return entry, {}
    local = {measure: getattr(scores, f"local_{measure}") for measure in SNC_MEASURES}
    entry["coverage"] = {measure: values.coverage for measure, values in local.items()}
    entry["split_half"] = {measure: values.split_half for measure, values in local.items()}
    return entry, {measure: values.scores for measure, values in local.items()}


def _select_measures(scores: SNC) -> dict[str, float]:
    return {measure: getattr(scores, measure) for measure in SNC_MEASURES}


_MAX_CELL_COUNT = 5_000


def sample_cells(n_cells: int, max_count: int, random_state: int) -> np.ndarray:
    """Return the sorted indices of all cells, or of a seeded sample of ``max_count``."""
    return np.sort(np.random.default_rng(random_state).permutation(n_cells)[:max_count])


def score_representations(
    plans: list[Plan], dataset: Dataset, random_state: int
) -> dict[Run, dict[str, float]]:
    """Return both scores between the reference's coordinates and those of each such run."""
    runs = [
        run for plan in plans if plan.kind == PerturbationKind.REPRESENTATION for run in plan.runs
    ]
    rows = np.flatnonzero(dataset.clustered_mask)
    rows = rows[sample_cells(len(rows), _MAX_CELL_COUNT, random_state)]
    if not runs or len(rows) < MIN_SNC_POINTS:
        return {}

    def prepare_run(run: Run) -> PreparedCoordinates:
        coordinates = compute_run_coordinates(run, dataset)
        return prepare_coordinates(coordinates[rows], run.recipe.metric, dataset.n_jobs)

    original, scores = prepare_run(make_unchanged_run(dataset.recipe)), {}
    for run in runs:
        snc = compute_snc(
            original, prepare_run(run), random_state=random_state, n_jobs=dataset.n_jobs
        )
        scores[run] = _select_measures(snc)
    return scores
