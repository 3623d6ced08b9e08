"""The tables of one stability result, each computed at most once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis.boundaries import MAX_DENSITY_RATIO, Boundaries, find_boundaries
from .._analysis.cell_tables import build_disagreement_table, compute_assignments
from .._analysis.cluster_table import build_cluster_table
from .._analysis.composition import DEFAULT_TEST, Composition, Test, rerun_composition
from .._analysis.markers import Markers
from .._analysis.merging import Merging, merge_by_runs
from .._analysis.recovery import Recovery, RecoveryThresholds
from .._analysis.result import Result
from .._analysis.run_tables import summarize_runs
from .._core.arguments import validate_list, validate_string
from .._core.errors import UnsupportedError
from .._core.labels import Labels
from .._input.columns import read_numeric_column
from .._input.design import read_design, read_samples
from .._input.geometry import find_boundary_cells, read_geometry
from .grid_search import GridSearchSummary, open_grid_searches
from .markers import read_markers
from .sweep import SweepSummary, open_sweeps


class CompositionOptions(NamedTuple):
    """The arguments of ``get.composition``, other than ``sample``."""

    condition: str | None = None
    groups: Sequence[object] | None = None
    paired_by: str | None = None
    covariates: str | Iterable[str] | None = None
    test: Test = DEFAULT_TEST
    alpha: float = 0.05


@dataclass(frozen=True, eq=False)
class ResultSummary:
    """What every front end reads. Each table is computed on first use, and then cached."""

    adata: AnnData
    result: Result
    thresholds: RecoveryThresholds = field(default_factory=RecoveryThresholds)
    sample: str | None = None
    qc: str | Iterable[str] | None = None
    composition_options: CompositionOptions = field(default_factory=CompositionOptions)
    max_density_ratio: float = MAX_DENSITY_RATIO

    @property
    def noun(self) -> str:
        """What sentences call a row of ``cluster_table``."""
        return self.result.noun

    @cached_property
    def recovery(self) -> Recovery:
        return Recovery(self.result, self.thresholds)

    @cached_property
    def run_summary(self) -> pd.DataFrame:
        return summarize_runs(self.result)

    @cached_property
    def boundaries(self) -> Boundaries:
        """The boundaries, or the reason why they cannot be measured."""
        try:
            geometry = read_geometry(self.adata, self.result)
        except UnsupportedError as reason:
            return Boundaries(unavailable=str(reason))
        return find_boundaries(self.result, geometry, self.max_density_ratio)

    @cached_property
    def merging(self) -> Merging | None:
        """``None`` without reruns, with too many clusters, or if the cells have changed."""
        if self.result.staleness.cells_changed:
            return None
        try:
            return merge_by_runs(self.result, self.thresholds)
        except UnsupportedError:
            return None

    @cached_property
    def samples(self) -> Labels | None:
        return None if self.sample is None else read_samples(self.adata, self.sample)

    @cached_property
    def qc_values(self) -> dict[str, np.ndarray]:
        names = validate_list("qc", self.qc, validate_string)
        return {name: read_numeric_column(self.adata, name, "qc") for name in names}

    @cached_property
    def cluster_table(self) -> pd.DataFrame:
        """One row per cluster, worst first."""
        samples, qc_values = self.samples, self.qc_values  # validated before any work
        return build_cluster_table(self.recovery, self.boundaries, self.merging, samples, qc_values)

    @cached_property
    def assignments(self) -> pd.DataFrame:
        """Each cell's ``confidence`` and ``alternative``."""
        stored = self.result.assignments
        return compute_assignments(self.result) if stored is None else stored

    def build_disagreement_table(self, score: str) -> pd.DataFrame:
        on_boundary = find_boundary_cells(self.adata, self.result)
        return build_disagreement_table(self.result, score, on_boundary)

    @cached_property
    def markers(self) -> Markers | None:
        return read_markers(self.adata, self.result, min_jaccard=self.thresholds.min_jaccard)

    @cached_property
    def composition(self) -> Composition | None:
        """``None`` unless a design was given."""
        options = self.composition_options
        design_arguments = options.condition, options.groups, options.paired_by, options.covariates
        if all(argument is None for argument in design_arguments):
            return None
        return self.compute_composition()

    def compute_composition(self) -> Composition:
        condition, groups, paired_by, covariates, test, alpha = self.composition_options
        if self.sample is None or condition is None:
            raise ValueError(
                "Composition needs both sample= and condition=, each a column of .obs."
            )
        design = read_design(
            self.adata,
            self.sample,
            condition,
            groups,
            paired_by,
            covariates,
            all_columns=callable(test),
        )
        return rerun_composition(self.recovery, design, test, alpha, lambda: self.boundaries)

    @cached_property
    def sweeps(self) -> list[SweepSummary]:
        return open_sweeps(self.adata)

    @cached_property
    def grid_searches(self) -> list[GridSearchSummary]:
        return open_grid_searches(self.adata)
