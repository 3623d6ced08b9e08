"""The one definition of recovery, for clusters, annotations, merged groups and the sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._core.arguments import validate_proportion
from .._core.labels import Labels
from .._core.messages import format_count
from .._core.states import Cause, Coordinates, Outcome, PerturbationKind, Reproduction
from ..metrics._contingency import ClusterMatches
from .result import Result

MIN_JACCARD = 0.75
"""The default Jaccard index from which a cluster is recovered in a run."""

OUTCOME_DTYPE = pd.CategoricalDtype(pd.Index([outcome.value for outcome in Outcome], dtype="str"))


def classify_outcomes(matches: pd.DataFrame, min_jaccard: float) -> pd.Categorical:
    """Return the ``Outcome`` of each row of a table from ``build_match_table``."""
    conditions = {
        Outcome.ABSENT: matches["size"] == 0,
        Outcome.RECOVERED: matches["jaccard"] >= min_jaccard,
        Outcome.MERGED: matches["joins_partner"],
        Outcome.SPLIT: matches["partner"].isna(),
        Outcome.SHIFTED: np.ones(len(matches), bool),
    }
    codes = np.select(
        list(conditions.values()), OUTCOME_DTYPE.categories.get_indexer([*conditions])
    )
    return pd.Categorical.from_codes(codes, dtype=OUTCOME_DTYPE)


def build_match_table(
    labels: Labels, matches: Mapping[str, ClusterMatches], n_present: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Return one row per run and reference cluster.

    ``n_present`` counts the cluster's cells that a run received, and ``size`` those it labelled.
    """
    clusters, codes = pd.Index(labels.order, dtype="str"), labels.get_ordered_codes()
    runs = pd.Index(list(matches), dtype="str")
    columns = {
        field: np.concatenate([getattr(matches[run], field)[codes] for run in runs])
        for field in ClusterMatches._fields
    }
    position_by_code = np.append(clusters.get_indexer(labels.names), -1)
    table = pd.DataFrame(
        {
            "run": pd.Categorical.from_codes(np.arange(len(runs)).repeat(len(codes)), runs),
            "cluster": pd.Categorical.from_codes(np.tile(range(len(codes)), len(runs)), clusters),
            **columns,
            "partner": pd.Categorical.from_codes(position_by_code[columns["partner"]], clusters),
            "n_present": np.concatenate([n_present[run][codes] for run in runs]),
        }
    )
    return table.assign(outcome=classify_outcomes(table, MIN_JACCARD))


MIN_RECOVERY = 0.8
MARGIN = 0.25
BORDERLINE_RUNS = 2
FAILURE_MODES = (Outcome.MERGED, Outcome.SPLIT, Outcome.SHIFTED)


@dataclass(frozen=True)
class RecoveryThresholds:
    min_jaccard: float = MIN_JACCARD
    """A label is recovered in a run if the Jaccard index with its match reaches this."""
    min_recovery: float = MIN_RECOVERY
    """A label is reproducible if it is recovered in at least this share of its runs."""
    margin: float = MARGIN
    """A perturbation causes failures if its recovery rate is this far below its control's."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            validate_proportion(name, value)


def summarize_recovery(
    jaccard: np.ndarray, perturbations: Sequence[str], thresholds: RecoveryThresholds
) -> pd.DataFrame:
    """Return the recovery of each label, with one row per column of ``jaccard``.

    ``jaccard`` is runs × labels, NaN where a run has no cell of the label. ``perturbations`` has
    one name per run. Of several with the lowest rate, the worst has the most failed runs.
    """
    run_perturbations, names = pd.factorize(pd.Index(perturbations, dtype="str"))
    membership = (np.arange(len(names))[:, None] == run_perturbations).astype(int)
    n_runs = membership @ ~np.isnan(jaccard)
    n_recovered = membership @ (jaccard >= thresholds.min_jaccard)
    with np.errstate(invalid="ignore"):
        rates = n_recovered / n_runs
        recovery_rate = n_recovered.sum(axis=0) / n_runs.sum(axis=0)
    worst = np.lexsort((n_recovered - n_runs, rates), axis=0)[0]
    labels, has_failures = np.arange(jaccard.shape[1]), recovery_rate < 1
    columns = {
        "recovery_rate": recovery_rate,
        "n_recovered": n_recovered.sum(axis=0),
        "n_runs": n_runs.sum(axis=0),
        "reproducible": recovery_rate >= thresholds.min_recovery,
        "worst_perturbation": names[worst].where(has_failures),
        "worst_n_recovered": pd.arrays.IntegerArray(n_recovered[worst, labels], ~has_failures),
        "worst_n_runs": pd.arrays.IntegerArray(n_runs[worst, labels], ~has_failures),
    }
    return pd.DataFrame(columns)


def _find_borderline(table: pd.DataFrame, min_recovery: float) -> pd.Series:
    """Mask the labels whose runs disagree, and whose verdict ``BORDERLINE_RUNS`` would reverse."""
    n_recovered, n_runs = table["n_recovered"], table["n_runs"]
    changed = n_recovered + np.where(table["reproducible"], -BORDERLINE_RUNS, BORDERLINE_RUNS)
    is_reversed = (changed.clip(0, n_runs) / n_runs >= min_recovery) != table["reproducible"]
    return is_reversed & (n_recovered > 0) & (n_recovered < n_runs)


class GroupDependence(NamedTuple):
    """A cluster that is lost when one group, which has most of its cells, is left out."""

    cluster: str
    groupby: str
    group: str
    share: float
    """The share of the cluster's cells in the group."""


class Recovery:
    """The outcome of every cluster in every run. Its arrays are ``result.runs`` × ``clusters``."""

    def __init__(self, result: Result, thresholds: RecoveryThresholds | None = None) -> None:
        self.result, self.thresholds = result, thresholds or RecoveryThresholds()
        self._row_by_run = {run: row for row, run in enumerate(result.runs.index)}
        matches = result.matches
        self.clusters = pd.Index(matches["cluster"].cat.categories, name="cluster")
        self.sizes = np.array([result.sizes[cluster] for cluster in self.clusters])
        rows = self.locate_runs(matches["run"].cat.categories)[matches["run"].cat.codes]

        def pivot_values(values: np.ndarray) -> np.ndarray:
            grid = np.zeros((len(result.runs), len(self.clusters)), values.dtype)
            grid[rows, matches["cluster"].cat.codes] = values
            return grid

        self.jaccard = pivot_values(matches["jaccard"].to_numpy())
        self.n_present = pivot_values(matches["n_present"].to_numpy())
        self._outcomes = pivot_values(classify_outcomes(matches, self.thresholds.min_jaccard).codes)
        self._partners = pivot_values(matches["partner"].cat.codes.to_numpy())

    def locate_runs(self, runs: Sequence[str]) -> np.ndarray:
        """Return the row of each run in the arrays."""
        return np.array([self._row_by_run[run] for run in runs], int)

    def match_outcomes(self, runs: Sequence[str], *outcomes: Outcome) -> np.ndarray:
        """Return a mask of ``runs`` × clusters, true where the outcome is among ``outcomes``."""
        is_matched = np.array([outcome in outcomes for outcome in Outcome])
        return is_matched[self._outcomes[self.locate_runs(runs)]]

    def count_outcomes(self, runs: Sequence[str], *outcomes: Outcome) -> np.ndarray:
        return self.match_outcomes(runs, *outcomes).sum(axis=0)

    def count_runs(self, runs: Sequence[str]) -> np.ndarray:
        """Return, for each cluster, how many of ``runs`` have any of its cells."""
        return len(runs) - self.count_outcomes(runs, Outcome.ABSENT)

    def compute_rate(self, runs: Sequence[str], outcome: Outcome = Outcome.RECOVERED) -> np.ndarray:
        """Return each cluster's share of ``runs`` with ``outcome``, or NaN if none has it."""
        with np.errstate(invalid="ignore"):
            return self.count_outcomes(runs, outcome) / self.count_runs(runs)

    def find_failure_modes(self, runs: Sequence[str]) -> pd.DataFrame:
        """Return each cluster's most frequent failed outcome, with its most frequent partner.

        ``n_like_this`` counts the runs with both. Without a failure, ``failure_mode`` is missing.
        """
        counts = np.array([self.count_outcomes(runs, mode) for mode in FAILURE_MODES])
        modes = np.where(counts.any(axis=0), counts.argmax(axis=0), -1)
        mode_codes = np.append(OUTCOME_DTYPE.categories.get_indexer(FAILURE_MODES), -1)[modes]
        rows = self.locate_runs(runs)
        failed_runs, clusters = np.nonzero(self._outcomes[rows] == mode_codes)
        failures = pd.DataFrame(
            {"cluster": clusters, "partner": self._partners[rows[failed_runs], clusters]}
        )
        usual = failures.groupby(["cluster", "partner"]).size().reset_index(name="n_runs")
        usual = usual.sort_values("n_runs", ascending=False, kind="stable")
        usual = usual.drop_duplicates("cluster").set_index("cluster").reindex(range(len(modes)))
        columns = {
            "failure_mode": pd.Categorical.from_codes(mode_codes, dtype=OUTCOME_DTYPE).astype(
                "str"
            ),
            "partner": np.append(self.clusters, "")[usual["partner"].fillna(-1).to_numpy(int)],
            "n_like_this": usual["n_runs"].fillna(0).to_numpy(int),
        }
        return pd.DataFrame(columns, self.clusters)

    @cached_property
    def pooled(self) -> pd.DataFrame:
        """One row per cluster, over ``result.counted_runs``, beside the seed runs."""
        result, runs = self.result, self.result.counted_runs
        jaccard = self.jaccard[self.locate_runs(runs)]
        controls = result.list_control_runs() or self._list_runs_of(PerturbationKind.SEED)
        refit_controls = self._list_refit_controls()
        perturbations = result.runs["perturbation"][runs]
        table = summarize_recovery(jaccard, perturbations, self.thresholds).set_axis(self.clusters)
        table.insert(0, "size", self.sizes)
        table.insert(5, "borderline", _find_borderline(table, self.thresholds.min_recovery))
        return table.assign(
            control_recovery_rate=self.compute_rate(controls),
            n_controls=self.count_runs(controls),
            refit_control_recovery_rate=self.compute_rate(refit_controls),
            n_refit_controls=self.count_runs(refit_controls),
            **self.find_failure_modes(runs),
            jaccard_median=compute_median(jaccard),
            jaccard_min=np.fmin.reduce(jaccard),
            worst_run=self._find_worst_runs(runs),
        )

    def _list_runs_of(self, kind: PerturbationKind) -> list[str]:
        info = self.result.perturbation_info
        return self.result.list_runs(*(name for name in info if info[name].kind == kind))

    def _list_refit_controls(self) -> list[str]:
        """Return the runs that reseed the rerun preprocessing, and change nothing else."""
        result = self.result
        controls = sorted(
            control
            for name, control in result.controls.items()
            if result.perturbation_info[name].coordinates == Coordinates.RERUN
            and control not in ("", result.seed_control)
        )
        return self.result.list_runs(*controls[:1]) or self._list_runs_of(
            PerturbationKind.INTEGRATION_SEED
        )

    def list_notes(self) -> list[str]:
        """Return the ``note`` of each cluster."""
        result, notes = self.result, []
        is_reproduced = result.get_reproduction(result.counted_perturbations[0]) != Reproduction.NO
        for run_count in self._count_undersized_runs():
            runs = format_count(run_count, "run")
            parts = [f"fewer cells than the number of neighbours in {runs}"] if run_count else []
            parts += [] if is_reproduced else ["the recipe does not reproduce the reference"]
            notes.append("; ".join(parts))
        return notes

    def _count_undersized_runs(self) -> np.ndarray:
        """Count, per cluster, the runs whose fewer cells or larger k left it with under k cells."""
        result = self.result
        if "n_neighbors" not in result.reference.parameters:
            return np.zeros(len(self.clusters), int)
        runs = result.runs.loc[result.list_runs(*result.rerun_perturbations)]
        reference_k = result.reference.recipe.n_neighbors
        k = runs["value"].astype(object).where(runs["parameter"] == "n_neighbors", reference_k)
        k = k.to_numpy(int)[:, None]
        n_present = self.n_present[self.locate_runs(runs.index)]
        is_perturbed = (n_present < self.sizes) | (k > reference_k)
        return ((n_present > 0) & (n_present < k) & is_perturbed).sum(axis=0)

    @cached_property
    def by_perturbation(self) -> pd.DataFrame:
        """One row per cluster and perturbation."""
        tables = {name: self._summarize_perturbation(name) for name in self.result.perturbations}
        return interleave_tables(tables, "perturbation").assign(
            min_jaccard=self.thresholds.min_jaccard, margin=self.thresholds.margin
        )

    @cached_property
    def group_dependences(self) -> list[GroupDependence]:
        """The dependences under every ``leave_out`` perturbation, largest share first."""
        dependences = [
            dependence
            for name in self.result.perturbations
            for dependence in self._find_group_dependences(name)
        ]
        return sorted(dependences, key=lambda dependence: -dependence.share)

    def _summarize_perturbation(self, perturbation: str) -> pd.DataFrame:
        result = self.result
        runs, controls = result.list_runs(perturbation), result.list_control_runs(perturbation)
        vanishes_with = pd.Series("", self.clusters)
        for dependence in self._find_group_dependences(perturbation):
            if dependence.share == 1:
                vanishes_with[dependence.cluster] = dependence.group
        columns = {
            "size": self.sizes,
            "recovery_rate": self.compute_rate(runs),
            "n_recovered": self.count_outcomes(runs, Outcome.RECOVERED),
            "n_runs": self.count_runs(runs),
            "n_absent": self.count_outcomes(runs, Outcome.ABSENT),
            **self._summarize_jaccard("jaccard", runs),
            "worst_run": self._find_worst_runs(runs),
            **self._summarize_jaccard("control_jaccard", controls),
            **{mode.value: self.compute_rate(runs, mode) for mode in FAILURE_MODES},
            **self.find_failure_modes(runs),
            "control": result.runs["perturbation"][controls[0]] if controls else "",
            "n_controls": self.count_runs(controls),
            "control_recovery_rate": self.compute_rate(controls),
            "cause": self._find_causes(perturbation).mask(
                vanishes_with != "", Cause.SINGLE_GROUP.value
            ),
            "vanishes_with": vanishes_with,
        }
        return pd.DataFrame(columns, self.clusters)

    def _summarize_jaccard(self, prefix: str, runs: Sequence[str]) -> dict[str, np.ndarray]:
        jaccard = self.jaccard[self.locate_runs(runs)]
        return {
            f"{prefix}_min": np.fmin.reduce(jaccard, initial=np.nan),
            f"{prefix}_median": compute_median(jaccard),
            f"{prefix}_max": np.fmax.reduce(jaccard, initial=np.nan),
        }

    def _find_worst_runs(self, runs: Sequence[str]) -> np.ndarray:
        rows = np.nan_to_num(self.jaccard[self.locate_runs(runs)], nan=np.inf).argmin(axis=0)
        return np.where(self.count_runs(runs) > 0, np.array(runs, object)[rows], "")

    def _find_causes(self, perturbation: str) -> pd.Series:
        result = self.result
        rate = self.compute_rate(result.list_runs(perturbation))
        control_rate = self.compute_rate(result.list_control_runs(perturbation))
        is_seed = result.perturbation_info[perturbation].kind == PerturbationKind.SEED
        is_below_control = control_rate - rate > self.thresholds.margin + 1e-9
        is_reproduced = result.get_reproduction(perturbation) != Reproduction.NO
        conditions = {
            Cause.PERTURBATION: is_below_control & (control_rate > 0.5) & (not is_seed),
            Cause.SEED if is_reproduced else Cause.RECIPE: (control_rate < 1) | is_seed,
        }
        causes = np.select(list(conditions.values()), list(conditions), Cause.UNDETERMINED)
        return pd.Series(causes, self.clusters, "str").where(rate < 1)

    def _find_group_dependences(self, perturbation: str) -> list[GroupDependence]:
        result = self.result
        if result.perturbation_info[perturbation].kind != PerturbationKind.LEAVE_OUT:
            return []
        runs = result.list_runs(perturbation)
        shares = 1 - self.n_present[self.locate_runs(runs)] / np.maximum(self.sizes, 1)
        is_lost = ~self.match_outcomes(runs, Outcome.RECOVERED)
        is_lost &= self.compute_rate(result.list_control_runs(perturbation)) > 0.5
        is_dependent = ((shares == 1) | ((shares > 0.5) & is_lost)) & (self.sizes > 0)
        return [
            GroupDependence(
                self.clusters[column],
                result.runs["parameter"][runs[row]],
                result.runs["value"][runs[row]],
                float(shares[row, column]),
            )
            for row, column in np.argwhere(is_dependent)
        ]


def interleave_tables(parts: dict[str, pd.DataFrame], level: str) -> pd.DataFrame:
    """Concatenate tables with the same index, with their names as its last level, ``level``."""
    table = pd.concat(parts, names=[level])
    table = table.reorder_levels([*table.index.names[1:], level])
    return table.iloc[np.arange(len(table)).reshape(len(parts), -1).T.ravel()]


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median of each column, ignoring NaN, and without a warning if all are NaN."""
    ordered, counts = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    ordered = np.vstack([ordered, np.full(values.shape[1], np.nan)])  # the median of no values
    columns = np.arange(values.shape[1])
    return (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2
