"""Steadiness and Cohesiveness of the runs that perturb the representation."""

import numpy as np

from .._core.states import PerturbationKind
from .._execute.dataset import Dataset
from .._execute.preprocessing import compute_run_coordinates
from .._runs.runs import Plan, Run, make_unchanged_run
from ..metrics._snc import MIN_SNC_POINTS, PreparedCoordinates, compute_snc, prepare_coordinates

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
        scores[run] = {"steadiness": snc.steadiness, "cohesiveness": snc.cohesiveness}
    return scores
