"""Find the Harmony stage that made a stored correction, and check a stated one.

Harmony records nothing. Its last step regresses the batches out within soft clusters, which the
corrected coordinates still show, so repeating that step ranks the columns without a run. Trial runs
then fit the settings and confirm Harmony. Distances are relative to the norm of the correction.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations, compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from .._core.messages import emit_warning, quote_names
from .._core.states import Source
from .._core.threads import SERIAL_BLAS, map_in_threads
from .._kernels.harmony import Design, find_centroids, normalize_rows
from ..stages import Cells, Harmony
from ..stages._harmony import count_soft_clusters, encode_batches

_PAIRED_COLUMN_COUNT, _SEARCHED_COLUMN_COUNT = 4, 8
_MAX_DESIGN_SIZE = 500_000
"""Candidates whose regression holds more numbers than this for each soft cluster are skipped."""
_COLUMN_PENALTY = 0.001
"""Each column adds this to the misfit, so that one without an effect is left out."""
_MISFIT_TOLERANCE = 0.02
"""Stated columns this near the lowest misfit are not contradicted."""
_MAX_EXCESS_MISFIT = 0.15
_MAX_DECISIVE_MISFIT = 0.6
"""Above it, batch effects are so weak that the first match may be of another implementation."""
_MAX_GROUP_SIZE, _MAX_DIRECTION_RATIO = 500, 1.1
_ROUNDING_ERROR, _SATURATION_ERROR = 1e-5, 1e-3
_IMPLEMENTATIONS: list[dict[str, Any]] = [
    {},
    {"flavor": "harmonypy2"},
    {"flavor": "harmony1", "max_iter_clustering": 20},  # harmonypy 0.0 and R's harmony 0.1
    {"ridge_lambda": 1, "max_iter_clustering": 20},  # R's harmony 1.2
    {"flavor": "harmonypy2", "ridge_lambda": 1},
]
_THETAS = (0, 0.5, 1, 2, 4, 6, 10)
_RIDGE_LAMBDAS = (1, 3, 10, 30)
_MAX_ROUND_COUNT = 30
_TRIAL_SEEDS, _CONFIRMATION_SEEDS = (900, 901), range(900, 906)
"""They avoid the small seeds that users choose."""
_CHANGE_FACTOR = 1.1
"""A search gains by chance, so each setting off its default must lower the score by this factor."""
_SEED_ERROR_FACTOR, _STATED_SEED_ERROR_FACTOR = 1.1, 1.25
"""A match's error is at most this factor times that between two seeds, besides the margin."""
_MARGIN, _SUBSET_MARGIN = 0.1, 0.25
"""It adds in quadrature. It is wider if cells were removed, as uncentred coordinates show."""
_SIZE_TOLERANCE = 0.1
"""A match's correction has the stored norm to within this. Centring within clusters is larger."""
_MAX_ERROR = 0.9
"""Applying no correction has an error of 1, so a stage near that explains nothing."""
_MAX_MATCH_ERROR = 1.1
"""With weak batch effects, two seeds differ by about 1. Unrelated corrections differ by 1.41."""


class _Trial(NamedTuple):
    stage: Harmony
    error: float
    """The mean distance of the runs from the stored coordinates."""
    seed_error: float
    """The mean distance between those runs."""
    penalty: float
    is_match: bool
    """Whether the stored coordinates could be another such run."""

    @property
    def score(self) -> float:
        """The energy score, which unlike ``error`` does not favour runs that vary little."""
        return self.error - self.seed_error / 2

    @property
    def is_near(self) -> bool:
        """Whether it matches without the margin, so that no other setting can be clearly better."""
        return self.is_match and self.error <= _SEED_ERROR_FACTOR * self.seed_error

    @property
    def is_final(self) -> bool:
        """Whether it is near under its own stopping rule."""
        return self.is_near and self.stage.tol_harmony is None


@SERIAL_BLAS
def infer_harmony(
    uncorrected: np.ndarray,
    corrected: np.ndarray,
    obs: pd.DataFrame,
    batch: Sequence[str] = (),
    n_jobs: int | None = None,
) -> Harmony | None:
    """Return the stage that reproduces ``corrected``, or ``None`` if Harmony does not.

    ``obs`` has the candidate columns for the same cells. If ``batch`` states some of them, the
    result is a stage on those, or a ``ValueError`` as from ``check_harmony``.
    """
    correction = _StoredCorrection(uncorrected, corrected, obs, n_jobs, is_stated=bool(batch))
    if batch:
        trial = correction.fit_settings(Harmony(batch).batch)
        correction.check_trial(trial)
    elif (found := correction.find_stage()) is None:
        return None
    else:
        trial = found
    fitted = ["flavor", *trial.stage._get_changed_settings(), *([] if batch else ["batch"])]
    sources = {"theta": Source.ASSUMED} | dict.fromkeys(fitted, Source.FITTED)
    return replace(trial.stage, sources=sources)


@SERIAL_BLAS
def check_harmony(
    stage: Harmony,
    uncorrected: np.ndarray,
    corrected: np.ndarray,
    obs: pd.DataFrame,
    n_jobs: int | None = None,
) -> Harmony:
    """Return ``stage``, or raise if it contradicts the stored correction."""
    correction = _StoredCorrection(uncorrected, corrected, obs, n_jobs, is_stated=True)
    correction.check_trial(correction.run_trial(stage))
    return stage


class _StoredCorrection:
    """Coordinates before and after an integration of unknown kind."""

    def __init__(
        self,
        uncorrected: np.ndarray,
        corrected: np.ndarray,
        obs: pd.DataFrame,
        n_jobs: int | None,
        is_stated: bool = False,
    ) -> None:
        self.uncorrected = np.ascontiguousarray(uncorrected, np.float32)
        self.corrected = np.ascontiguousarray(corrected, np.float32)
        self.norm = float(np.linalg.norm(self.uncorrected - self.corrected)) or 1.0
        self.obs, self.n_jobs, self.is_stated = obs, n_jobs, is_stated
        is_centered = np.abs(uncorrected.mean(axis=0, dtype=float)).max() < 1e-4 * uncorrected.std()
        self._margin = _MARGIN if is_centered else _SUBSET_MARGIN
        self._cells = Cells(np.arange(len(obs)), obs, self.uncorrected)
        self._misfits: dict[frozenset[str], float] = {}
        self._trials: dict[Harmony, _Trial] = {}

    def find_stage(self) -> _Trial | None:
        batch = [name for name in self.obs if name in self._best_columns]
        if self._get_misfit(batch) > _MAX_ERROR or self._is_affine(batch):
            return None
        # Harmony sees only a cell's direction. Where seeds differ much, a trial alone would not
        # tell it from a correction that is smoothed over distances.
        by_angle, by_distance = self._compare_neighbors(self.corrected, batch)
        if by_angle.sum() > _MAX_DIRECTION_RATIO**2 * by_distance.sum():
            return None
        # Nor from a centring of batches or of hard clusters, after which neighbours' corrections
        # are equal. Harmony's are equal only where its soft clusters lie far apart.
        if np.median(by_angle) <= _ROUNDING_ERROR**2:
            coordinates: Any = Harmony(batch).apply(self._cells).coordinates
            if np.median(self._compare_neighbors(coordinates, batch)[0]) > _SATURATION_ERROR**2:
                return None
        trial = self.fit_settings(batch)
        limit = math.hypot(_STATED_SEED_ERROR_FACTOR * trial.seed_error, self._margin)
        if not trial.is_match and trial.error <= limit:  # one pair gives a noisy seed error
            trial = self.run_trial(trial.stage, _CONFIRMATION_SEEDS)
        return trial if trial.is_match and self._fits_like_runs(trial.stage) else None

    def _fits_like_runs(self, stage: Harmony) -> bool:
        """Return whether Harmony's last step fits the stored correction as it fits a run's.

        Where seeds differ by as much as the correction, this tells more than their distance does.
        """
        runs = (stage.reseed(seed).apply(self._cells).coordinates for seed in _TRIAL_SEEDS)
        corrections = (
            _StoredCorrection(self.uncorrected, np.asarray(run), self.obs, self.n_jobs)
            for run in runs
        )
        limit = self._get_misfit(stage.batch) - _MAX_EXCESS_MISFIT
        return limit <= 0 or any(other._get_misfit(stage.batch) >= limit for other in corrections)

    def _is_affine(self, batch: list[str]) -> bool:
        """Return whether each batch's columns are only shifted and scaled, as by ComBat."""
        squares = 0.0
        for rows in self.obs.groupby(batch).indices.values():
            before, after = (
                x[rows] - x[rows].mean(axis=0, dtype=float)
                for x in (self.uncorrected, self.corrected)
            )
            slopes = (before * after).sum(axis=0) / np.maximum(np.square(before).sum(axis=0), 1e-30)
            squares += np.square(after - slopes * before).sum()
        return math.sqrt(squares) <= _SATURATION_ERROR * self.norm

    def _compare_neighbors(self, corrected: np.ndarray, batch: list[str]) -> list[np.ndarray]:
        """Return the squared relative differences between the corrections of nearest neighbours.

        The neighbours are of one batch. They are nearest by angle, and then by distance.
        """
        differences: tuple[list[np.ndarray], ...] = ([], [])
        for rows in self.obs.groupby(batch).indices.values():
            rows = rows[:: math.ceil(len(rows) / _MAX_GROUP_SIZE)]
            coordinates = corrected[rows]
            shifts = (self.uncorrected[rows] - coordinates) * (len(self.obs) ** 0.5 / self.norm)
            for index, points in enumerate((normalize_rows(coordinates), coordinates)):
                distances = np.vecdot(points, points) - 2 * points @ points.T
                np.fill_diagonal(distances, np.inf)
                nearest = shifts[distances.argmin(axis=1)]
                differences[index].append(np.square(shifts - nearest).sum(axis=1))
        return list(map(np.concatenate, differences))

    def check_trial(self, stated: _Trial) -> None:
        """Raise if other columns fit better or nothing is explained. Warn of other settings."""
        batch = stated.stage.batch
        problem = (
            f"The stage 'harmony' with batch={quote_names(batch)} misses the stored correction by "
            f"{stated.error:.2f} of its norm, where two seeds differ by {stated.seed_error:.2f}"
        )
        if (
            self._get_misfit(batch) > self._get_misfit(self._best_columns) + _MISFIT_TOLERANCE
            and (other := self.find_stage())
            and other.score < stated.score
        ):
            raise ValueError(
                f"{problem}. With {quote_names(other.stage.batch)} it misses by {other.error:.2f}. "
                f"State {other.stage!r}."
            )
        if stated.is_match:
            return
        fitted = self.fit_settings(batch)
        advice = (
            f"To match it, state {fitted.stage!r}."
            if fitted.is_match
            else "Pass your own integration as a Function stage."
        )
        if stated.error > _MAX_ERROR:
            raise ValueError(f"{problem}. {advice}")
        emit_warning(f"{problem}. The runs and their control include that difference. {advice}")

    @cached_property
    def _best_columns(self) -> set[str]:
        """The best column or pair, after columns are added or dropped while the misfit falls."""
        distinct: dict[bytes, str] = {}
        for name in self.obs:
            codes = pd.factorize(self.obs[name])[0]
            if codes.min() == 0 and 0 < codes.max() < len(codes) / 2:
                distinct.setdefault(codes.tobytes(), name)
        names = sorted(distinct.values(), key=lambda name: self._get_misfit([name]))
        pairs = map(set, combinations(names[:_PAIRED_COLUMN_COUNT], 2))
        best, previous = min([set(names[:1]), *pairs], key=self._get_misfit), None
        while best != previous:
            neighbors = [best ^ {name} for name in names[:_SEARCHED_COLUMN_COUNT]]
            best, previous = min([best, *neighbors], key=self._get_misfit), best
        return best

    def _get_misfit(self, names: Iterable[str]) -> float:
        """Return the sine of the angle between Harmony's last step and the stored correction."""
        if (key := frozenset(names)) not in self._misfits:
            self._misfits[key] = self._compute_misfit(sorted(key)) if key else 1
        return self._misfits[key]

    def _compute_misfit(self, names: list[str]) -> float:
        codes = np.column_stack([encode_batches(self.obs[name]) for name in names])
        level_counts = codes.max(axis=0) + 1
        width = level_counts.sum() - level_counts.max() + self.corrected.shape[1]
        if self.obs.groupby(names).ngroups * width > _MAX_DESIGN_SIZE:
            return 1
        design = Design(codes)
        coordinates, memberships = self.uncorrected[design.order], self._memberships[design.order]
        stored, misfits = (coordinates - self.corrected[design.order]) / self.norm, []
        for ridge in (0, 1):
            shifts = design.regress_batches(coordinates, memberships, ridge, Harmony.alpha)[0]
            cosine = np.vecdot(shifts, stored).sum(dtype=float)
            cosine /= math.sqrt(np.vecdot(shifts, shifts).sum(dtype=float)) or 1
            misfits.append(math.sqrt(1 - np.clip(cosine, 0, 1) ** 2))
        return min(misfits) + _COLUMN_PENALTY * len(names)

    @cached_property
    def _memberships(self) -> np.ndarray:
        """The soft clusters of the corrected cells, without a diversity penalty."""
        count, directions = count_soft_clusters(len(self.obs)), normalize_rows(self.corrected)
        centroids = find_centroids(self.corrected, count, 0, np.random.default_rng(0))
        for _ in range(4):
            memberships = softmax(directions @ centroids.T * (2 / Harmony.sigma), axis=1)
            centroids = normalize_rows(memberships.T @ directions)
        return memberships

    def fit_settings(self, batch: Sequence[str]) -> _Trial:
        """Return the best implementation, with other penalties only if none is near."""
        is_decisive, trials = self._get_misfit(batch) <= _MAX_DECISIVE_MISFIT, []
        for settings in _IMPLEMENTATIONS:
            trials.append(self._fit_rounds(Harmony(batch, **settings)))
            if is_decisive and trials[-1].is_final:
                return trials[-1]
        if near := [trial for trial in trials if trial.is_near]:
            return _select_best(near)
        fits = []
        while trials:  # once for each kind of ridge penalty
            start = _select_best(trials)
            fits.append(self._descend(start, "theta", _THETAS, 2))
            if has_ridge := _has_constant_ridge(start):
                fits[-1] = self._descend(fits[-1], "ridge_lambda", _RIDGE_LAMBDAS, 1)
            if fits[-1].is_match:
                break
            trials = [trial for trial in trials if _has_constant_ridge(trial) != has_ridge]
        return _select_best(fits)

    def _descend(self, start: _Trial, name: str, values: Sequence[float], default: float) -> _Trial:
        """Return the best trial, of those on each side of ``default`` while the score falls."""
        index, best = values.index(default), start
        for side in (values[index + 1 :], values[:index][::-1]):
            previous = start
            for value in side:
                if best.is_final:
                    return best
                trial = self._fit_rounds(start.stage.replace(**{name: value}))
                if trial.score >= previous.score:
                    break
                previous, best = trial, _select_best([best, trial])
        return best

    def _fit_rounds(self, stage: Harmony) -> _Trial:
        """Return the trial of ``stage`` with its stopping rule, or a better number of rounds."""
        stage = stage.replace(max_iter_harmony=Harmony.max_iter_harmony, tol_harmony=None)
        if stage in self._trials:
            return self._trials[stage]
        runs = [stage.reseed(seed)._iterate_rounds(self._cells) for seed in _TRIAL_SEEDS]
        results: dict[int, np.ndarray] = {}
        trials: list[_Trial] = []
        for count in range(1, _MAX_ROUND_COUNT + 1):
            coordinates, is_last = zip(*map_in_threads(next, runs, self.n_jobs), strict=True)
            results = dict(compress(enumerate(coordinates), is_last)) | results
            fixed = stage.replace(max_iter_harmony=count, tol_harmony=-math.inf)
            trials.append(self._compare(fixed, coordinates))
            if len(results) == len(runs):
                converged = self._compare(stage, results.values())
                if converged.is_final or (count > 1 and trials[-1].score > 0.95 * trials[-2].score):
                    break
        best = converged if converged.is_final else _select_best([converged, *trials])
        return self._trials.setdefault(stage, best)

    def run_trial(self, stage: Harmony, seeds: Iterable[int] = _TRIAL_SEEDS) -> _Trial:
        def run_stage(seed: int) -> Any:
            return stage.reseed(seed).apply(self._cells).coordinates

        return self._compare(stage, map_in_threads(run_stage, seeds, self.n_jobs))

    def _compare(self, stage: Harmony, runs: Iterable[np.ndarray]) -> _Trial:
        def measure(*pairs: tuple[np.ndarray, np.ndarray]) -> float:
            return float(np.mean([np.linalg.norm(a - b) for a, b in pairs])) / self.norm

        runs = list(runs)
        error = measure(*((run, self.corrected) for run in runs))
        excesses = np.array([measure((run, self.uncorrected)) - 1 for run in runs])
        # The mean alone could lie between two outcomes of the seeds, neither of which is stored.
        size_error = max(abs(excesses.mean()), np.abs(excesses).min())
        seed_error = measure(*combinations(runs, 2))
        changes = (stage.theta != 2, stage.ridge_lambda not in (None, 1), bool(stage.tol_harmony))
        penalty = _CHANGE_FACTOR ** sum(changes)
        factor = _STATED_SEED_ERROR_FACTOR if self.is_stated else _SEED_ERROR_FACTOR
        limit = min(math.hypot(factor * seed_error, self._margin), _MAX_MATCH_ERROR)
        is_match = error <= limit and size_error <= _SIZE_TOLERANCE
        return _Trial(stage, error, seed_error, penalty, is_match)


def _select_best(trials: Iterable[_Trial]) -> _Trial:
    return min(trials, key=lambda trial: (not trial.is_match, trial.score * trial.penalty))


def _has_constant_ridge(trial: _Trial) -> bool:
    return bool(trial.stage._get_variant().ridge_lambda)
