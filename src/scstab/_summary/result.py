"""The tables of one stability result, each computed at most once."""

from functools import cached_property

import pandas as pd

from .._analyses import ANALYSES
from .._analyses.boundaries.analysis import BoundaryAnalysis, load_boundaries
from .._analyses.interface import Analysis, AnalysisContext
from .._analysis.cell_tables import build_disagreement_table, compute_assignments
from .._analysis.run_tables import summarize_runs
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

    @property
    def boundaries(self) -> BoundaryAnalysis:
        return load_boundaries(self)

    @cached_property
    def cluster_table(self) -> pd.DataFrame:
        """One row per cluster, worst first."""
        columns = self.boundaries.build_cluster_columns()
        table = self.recovery.pooled.join(columns).assign(note=self.recovery.list_notes())
        return table.sort_values(["recovery_rate", "jaccard_median", "jaccard_min"])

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
