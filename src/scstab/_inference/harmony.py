"""Find the Harmony stage that made a stored correction, and check a stated one.

Harmony records nothing and is unseeded by default, so a candidate is judged by its error: the
distance of its result from the stored one, relative to the norm of the stored correction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from .._core.messages import quote_names
from .._core.states import Source
from .._core.threads import map_in_threads
from ..stages import Cells, Harmony
from ..stages._harmony import encode_batches

_TRIAL_COLUMN_COUNT = 4
_TRIAL_SEEDS = (900, 901)
_SEED_ERROR_FACTOR, _ERROR_MARGIN = 1.25, 0.1
"""A match has an error of at most this factor times that between two seeds, plus the margin."""
_MAX_ERROR = 0.9
"""Applying no correction has an error of 1, so a candidate near that explains nothing."""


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
    correction = _StoredCorrection(uncorrected, corrected, obs, n_jobs)
    sources = {"flavor": Source.FITTED, "theta": Source.ASSUMED}
    if batch:
        stage = correction.select_best([Harmony(batch), Harmony(batch, flavor="harmony1")])
        return replace(correction.check_stage(stage), sources=sources)
    found = correction.find_stage()
    return found and replace(found, sources=sources | {"batch": Source.FITTED})


def check_harmony(
    stage: Harmony,
    uncorrected: np.ndarray,
    corrected: np.ndarray,
    obs: pd.DataFrame,
    n_jobs: int | None = None,
) -> Harmony:
    """Return ``stage``, or raise if it contradicts the stored correction."""
    return _StoredCorrection(uncorrected, corrected, obs, n_jobs).check_stage(stage)


@dataclass(frozen=True, eq=False)
class _StoredCorrection:
    """Coordinates before and after an integration of unknown kind."""

    uncorrected: np.ndarray
    corrected: np.ndarray
    obs: pd.DataFrame
    n_jobs: int | None
    _integrated: dict[Harmony, np.ndarray] = field(default_factory=dict, init=False)

    def find_stage(self) -> Harmony | None:
        obs = self.obs
        names = [n for n in obs if obs[n].notna().all() and 1 < obs[n].nunique() < len(obs)]
        ranked = sorted(names, key=self._compute_explained_variance, reverse=True)
        ranked = ranked[:_TRIAL_COLUMN_COUNT]
        if not ranked:
            return None
        best = self.select_best([Harmony(name) for name in ranked])
        if not self._is_reproduced_by(best):
            pairs = [Harmony([*best.batch, name]) for name in ranked if name not in best.batch]
            best = self.select_best([*pairs, best.replace(flavor="harmony1")])
        return best if self._is_reproduced_by(best) else None

    def check_stage(self, stage: Harmony) -> Harmony:
        if self._is_reproduced_by(stage):
            return stage
        error = self._compute_error(stage)
        problem = (
            f"The stage 'harmony' on {quote_names(stage.batch)} misses the stored correction by "
            f"{error:.2f} of its norm"
        )
        if (other := self.find_stage()) is not None and {*other.batch} != {*stage.batch}:
            raise ValueError(
                f"{problem}, and on {quote_names(other.batch)} by "
                f"{self._compute_error(other):.2f}. Pass batch={list(other.batch)!r}."
            )
        if error > _MAX_ERROR:
            raise ValueError(f"{problem}. Pass your own integration as a Function stage.")
        return stage

    def select_best(self, candidates: Sequence[Harmony]) -> Harmony:
        errors = list(map_in_threads(self._compute_error, candidates, self.n_jobs))
        return candidates[int(np.argmin(errors))]

    def _is_reproduced_by(self, stage: Harmony) -> bool:
        """Return whether the stored result is as near to ``stage``'s as another seed's is."""
        if (error := self._compute_error(stage)) > _MAX_ERROR:
            return False
        seed_error = self._compute_error(stage, self._integrate(stage.reseed(_TRIAL_SEEDS[1])))
        return error <= _SEED_ERROR_FACTOR * seed_error + _ERROR_MARGIN

    def _integrate(self, stage: Harmony) -> np.ndarray:
        if stage not in self._integrated:
            cells = stage.apply(Cells(np.arange(len(self.obs)), self.obs, self.uncorrected))
            self._integrated[stage] = np.asarray(cells.coordinates)
        return self._integrated[stage]

    def _compute_error(self, stage: Harmony, target: np.ndarray | None = None) -> float:
        target = self.corrected if target is None else target
        distance = np.linalg.norm(self._integrate(stage.reseed(_TRIAL_SEEDS[0])) - target)
        return float(distance / np.linalg.norm(self.corrected - self.uncorrected))

    def _compute_explained_variance(self, name: str) -> float:
        """Return the adjusted R² of the correction on the batches of a column."""
        codes = encode_batches(self.obs[name])
        correction = pd.DataFrame(self.corrected - self.uncorrected)
        residuals = correction - correction.groupby(codes).transform("mean")
        residual_variance = np.square(residuals.to_numpy()).sum() / (len(codes) - codes.max() - 1)
        return float(1 - residual_variance / correction.var().sum())
