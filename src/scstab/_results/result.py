"""A stability result as a plain value, and how new runs are added to it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._core.arrays import compute_digest
from .._core.labels import Labels
from .._core.recipe import Recipe
from .._core.staleness import Staleness
from .._core.states import (
    CELL_SCORES,
    Coordinates,
    PerturbationKind,
    Reproduction,
    get_worst_reproduction,
    is_control,
)
from .._runs.reference import Reference
from ..metrics._contingency import ContingencyTable

_RUN_DTYPES = {
    **dict.fromkeys(("perturbation", "parameter", "value", "engine"), object),
    **{"seed": np.int64, "control": object, "n_cells": np.int64, "n_clusters": np.int64},
    **dict.fromkeys(("rand", "ari", "ecs", "steadiness", "cohesiveness"), float),
}
_DEFAULT_ORDER = (
    *("resolution", "representation", "subsample", "subsample_graph", "n_neighbors"),
    *("integration_seed", "seed"),
)
SEED_KINDS = (PerturbationKind.SEED, PerturbationKind.INTEGRATION_SEED)


class PerturbationInfo(NamedTuple):
    """The description of one perturbation."""

    kind: str
    """A ``PerturbationKind``."""
    changed: str
    held_fixed: str
    reproduced: str = ""
    """The ``Reproduction`` of its own execution path, or empty if that of the recipe applies."""
    coordinates: str = Coordinates.STORED
    columns: Sequence[str] = []
    """The ``.obs`` columns that the stages of its runs read."""
    representations: Sequence[str] = []
    """The ``.obsm`` entries from which its runs start."""


def build_run_table(rows: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    index = pd.Index(list(rows), dtype=object, name="run")
    columns = {
        name: pd.Series([row[name] for row in rows.values()], index, dtype)
        for name, dtype in _RUN_DTYPES.items()
    }
    return pd.DataFrame(columns)


@dataclass(frozen=True, eq=False)
class Result:
    key: str
    reference: Reference
    """The scored labels under their current names. It has no parameters if no run used a recipe."""
    runs: pd.DataFrame = field(default_factory=lambda: build_run_table({}))
    matches: pd.DataFrame = field(default_factory=pd.DataFrame)
    """One row per run and reference cluster."""
    partitions: Mapping[str, pd.Categorical] = field(default_factory=dict)
    scores: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)
    """The cells' scores, by run and then by score."""
    perturbation_info: Mapping[str, PerturbationInfo] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)
    """The reason for each perturbation that was skipped, wholly or in part."""
    seed_control: str = ""
    """The name of the control that reruns the reference's own graph under other seeds."""
    analyses: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The stored entry of each analysis, by its name."""
    assignments: pd.DataFrame | None = None
    """The cells' stored ``confidence`` and ``alternative``, if there are any."""
    annotation: str | None = None
    """The ``.obs`` column that is scored in place of the reference's clusters."""
    annotated_cluster_count: int = 0
    """With an annotation, the number of the reference's clusters."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The cell count of each cluster when it was scored."""
    versions: Mapping[str, str] = field(default_factory=dict)
    staleness: Staleness = field(default_factory=Staleness)

    @property
    def noun(self) -> str:
        """What sentences call one of the scored groups of cells."""
        return "label" if self.annotation or self.reference.steps else "cluster"

    @property
    def scope(self) -> str:
        """The qualifier that every headline verdict carries, or an empty string."""
        modes = {self.perturbation_info[name].coordinates for name in self.rerun_perturbations}
        scope = "on fixed coordinates" if modes == {Coordinates.STORED} else ""
        return f"by a standard pipeline {scope}".strip() if self.reference.is_standard else scope

    @property
    def reference_name(self) -> str:
        return self.reference.name

    @property
    def labels(self) -> Labels:
        return self.reference.labels

    @property
    def recipe(self) -> Recipe | None:
        return self.reference.recipe if self.reference.parameters else None

    @cached_property
    def perturbations(self) -> list[str]:
        return [name for name in self.runs["perturbation"].unique() if not is_control(name)]

    @cached_property
    def external_perturbations(self) -> list[str]:
        """The perturbations whose partitions came from ``tl.compare``."""
        kinds = {name: self.perturbation_info[name].kind for name in self.perturbations}
        return [name for name, kind in kinds.items() if kind == PerturbationKind.COMPARE]

    @cached_property
    def rerun_perturbations(self) -> list[str]:
        """The reruns of the recipe, less those whose path fails to reproduce it, unless all do."""
        reruns = [name for name in self.perturbations if name not in self.external_perturbations]
        return [name for name in reruns if self.get_reproduction(name) != Reproduction.NO] or reruns

    @property
    def unreproduced_perturbations(self) -> list[str]:
        """Those whose own path fails to reproduce the labels, although the recipe does not."""
        names = self.perturbations if self.reference.reproduced != Reproduction.NO else []
        return [name for name in names if self.get_reproduction(name) == Reproduction.NO]

    @property
    def counted_perturbations(self) -> list[str]:
        """The perturbations behind ``recovery_rate``: the reruns, or else external partitions.

        Reruns that change only a seed count only if there are no others.
        """
        reruns, info = self.rerun_perturbations, self.perturbation_info
        changes = [name for name in reruns if info[name].kind not in SEED_KINDS]
        return changes or reruns or self.perturbations

    @property
    def counted_runs(self) -> list[str]:
        return self.list_runs(*self.counted_perturbations)

    @cached_property
    def controls(self) -> dict[str, str]:
        """Each perturbation's control. It is empty for exact replays and external partitions."""
        pairs = zip(self.runs["perturbation"], self.runs["control"], strict=True)
        return {name: control for name, control in pairs if not is_control(name)}

    @cached_property
    def _perturbation_by_run(self) -> dict[str, str]:
        return self.runs["perturbation"].to_dict()

    def list_runs(self, *perturbations: str) -> list[str]:
        return [run for run, name in self._perturbation_by_run.items() if name in perturbations]

    def list_control_runs(self, perturbation: str | None = None) -> list[str]:
        """Return the runs of the control of ``perturbation``, by default of the seed control.

        A run under the reference's own seed, which formats 1 and 2 stored, is no control.
        """
        if perturbation in self.external_perturbations:
            return []
        runs = self.list_runs(self.controls.get(perturbation or "") or self.seed_control)
        seeds, own_seed = self.runs["seed"].to_dict(), self.reference.recipe.random_state
        return [run for run in runs if seeds[run] != own_seed]

    def get_reproduction(self, perturbation: str | None = None) -> str:
        """Return the ``Reproduction`` of one perturbation's path, by default the worst of all."""
        if perturbation is None:
            return get_worst_reproduction(map(self.get_reproduction, self.perturbations))
        return self.perturbation_info[perturbation].reproduced or self.reference.reproduced

    def get_partition(self, run: str) -> pd.Categorical:
        if run not in self.partitions:
            raise self._make_missing_error(f"The partition of {run!r}")
        return self.partitions[run]

    def get_cell_scores(self, score: str, run: str) -> np.ndarray:
        if self.annotation is not None:  # the stored scores are those of the clusters
            table = ContingencyTable(self.labels.codes, self.get_partition(run).codes)
            return table.compute_cell_scores()[score]
        if run not in self.scores:
            raise self._make_missing_error("The table of the cells' scores in .obsm")
        return self.scores[run][score]

    def compute_cell_means(self, score: str, perturbation: str) -> np.ndarray:
        """Return each cell's mean ``score`` over the runs that include it, or NaN if none does."""
        total, n_runs = np.zeros(len(self.labels.codes)), np.zeros(len(self.labels.codes), np.int32)
        for run in self.list_runs(perturbation):
            scores = self.get_cell_scores(score, run)
            total += np.fmax(scores, 0)  # scores are never negative, so this only replaces NaN
            n_runs += ~np.isnan(scores)
        with np.errstate(invalid="ignore"):
            return (total / n_runs).astype(np.float32)

    def _make_missing_error(self, part: str) -> ValueError:
        return ValueError(
            f"{part} has been removed from the result {self.key!r}. Run the scstab.tl tool again."
        )

    @property
    def is_complete(self) -> bool:
        return all(run in self.partitions and run in self.scores for run in self.runs.index)

    @property
    def stale_warnings(self) -> list[str]:
        return self.staleness.format_warnings(self.key)

    @property
    def runs_fingerprint(self) -> str:
        """A digest that changes when any run does."""
        scores = self.runs[["n_cells", "n_clusters", *CELL_SCORES]].to_numpy(np.float64)
        return compute_digest(" ".join(self.runs.index), scores)

    def select_perturbations(self, perturbations: Collection[str]) -> Result:
        """Return the result with only these perturbations and controls, in this order."""
        runs = [run for name in perturbations for run in self.list_runs(name)]
        if runs == list(self.runs.index):
            return self
        info = self.perturbation_info
        return replace(
            self,
            runs=self.runs.loc[runs],
            matches=_select_matches(runs, [self.matches]),
            partitions={run: self.partitions[run] for run in runs},
            scores={run: self.scores[run] for run in runs},
            perturbation_info={name: info[name] for name in perturbations if name in info},
        )


def merge_results(stored: Result, added: Result) -> Result:
    """Return the runs of both, less unused controls, in an order independent of the calls'."""
    runs = pd.concat([result.runs for result in (stored, added) if len(result.runs)])
    run_counts = runs["perturbation"].value_counts()
    still_skipped = {
        name: reason
        for name, reason in stored.skipped.items()
        if name not in added.perturbation_info
    }
    seed_controls = (stored.seed_control, added.seed_control)
    merged = replace(
        added,
        runs=runs,
        matches=_select_matches(list(runs.index), [stored.matches, added.matches]),
        partitions={**stored.partitions, **added.partitions},
        scores={**stored.scores, **added.scores},
        perturbation_info={**stored.perturbation_info, **added.perturbation_info},
        skipped={**still_skipped, **added.skipped},
        seed_control=max(seed_controls, key=lambda name: run_counts.get(name, 0)),
        analyses=stored.analyses,
    )
    names = {*merged.perturbations, *merged.controls.values()} - {""}
    if merged.rerun_perturbations and merged.seed_control:
        names.add(merged.seed_control)
    return _update_reproduction(merged.select_perturbations(sorted(names, key=_make_sort_key)))


def _update_reproduction(result: Result) -> Result:
    """Drop the recipe if no rerun is left. A function's recipe takes the outcome of its checks."""
    reproductions = [
        info.reproduced
        for info in result.perturbation_info.values()
        if info.kind != PerturbationKind.COMPARE
    ]
    if not reproductions:
        return replace(result, reference=result.reference.drop_pipeline(), seed_control="")
    if result.reference.recipe.algorithm != "custom":
        return result
    reference = replace(result.reference, reproduced=get_worst_reproduction(reproductions))
    return replace(result, reference=reference)


def _make_sort_key(perturbation: str) -> tuple[bool, int, str]:
    position = (*_DEFAULT_ORDER, perturbation).index(perturbation)
    return is_control(perturbation), position, perturbation


def _select_matches(runs: list[str], tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Return the rows of ``runs``, in that order, from several match tables."""
    tables = [table for table in tables if len(table)]
    if not tables:
        return pd.DataFrame()
    if len(tables) == 1 and list(tables[0]["run"].cat.categories) == runs:
        return tables[0]
    categories = {name: tables[-1][name].cat.categories for name in ("cluster", "partner")}
    categories["run"] = pd.Index(runs, dtype="str")
    aligned = [
        table.assign(
            **{name: table[name].cat.set_categories(categories[name]) for name in categories}
        )
        for table in tables
    ]
    selected = pd.concat(aligned).dropna(subset="run")
    return selected.sort_values(["run", "cluster"], ignore_index=True)
