"""The tables of one stability result, each computed at most once."""

from functools import cached_property

import numpy as np
import pandas as pd

from .._analyses import ANALYSES
from .._analyses.interface import Analysis, AnalysisContext
from .._analysis.cell_tables import build_disagreement_table, compute_assignments
from .._analysis.cluster_table import build_cluster_table
from .._analysis.merging import Merging, merge_by_runs
from .._analysis.run_tables import summarize_runs
from .._core.arguments import validate_list, validate_string
from .._core.errors import UnsupportedError
from .._core.labels import Labels
from .._input.columns import read_numeric_column
from .._input.design import read_samples
from .._input.geometry import find_boundary_cells
from .._search.opening import open_grid_searches, open_sweeps
from .._search.summary import GridSearchSummary, SweepSummary


class ResultSummary(AnalysisContext):
    """What every front end reads. Each table is computed on first use, and then cached."""

    @cached_property
    def analyses(self) -> list[Analysis]:
        """Every registered analysis that was stored or requested."""
        return list(filter(None, map(self.load_analysis, ANALYSES)))

    @cached_property
    def run_summary(self) -> pd.DataFrame:
        return summarize_runs(self.result)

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
    def sweeps(self) -> list[SweepSummary]:
        return open_sweeps(self.adata)

    @cached_property
    def grid_searches(self) -> list[GridSearchSummary]:
        return open_grid_searches(self.adata)
