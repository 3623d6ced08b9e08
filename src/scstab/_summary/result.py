"""Open a stored result, warn if it is stale, and compute each of its tables at most once."""

from functools import cached_property

import pandas as pd
from anndata import AnnData

from .._analyses import ANALYSES
from .._analyses.boundaries.analysis import BoundaryAnalysis, load_boundaries
from .._analyses.interface import Analysis, AnalysisContext
from .._core.messages import emit_warning
from .._core.states import ResultType
from .._input.columns import read_labels
from .._input.geometry import find_boundary_cells
from .._io.entries import StoredEntry, find_result_key, open_entry, warn_if_stale
from .._io.layout import list_result_keys
from .._io.results import read_result
from .._io.slots import check_anndata
from .._results.result import Result
from .._results.scoring import apply_annotation
from .._results.snc import SNC_MEASURES
from .._results.tables import build_disagreement_table, compute_assignments, summarize_runs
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


def open_result(
    adata: AnnData, key: str | None, *, annotation: str | None = None, per_cell: bool = False
) -> Result:
    """Read a result and warn if it is stale. Values ``per_cell`` remain valid in a subset."""
    result = read_result(adata, find_result_key(adata, key))
    if result.staleness.changed_slots or not per_cell:
        warn_if_stale(result.staleness, result.key)
    if annotation is None:
        return result
    return apply_annotation(result, annotation, read_labels(adata, annotation, "annotation"))


def open_analysis[A: Analysis](
    adata: AnnData, key: str | None, analysis_type: type[A], option: object = None
) -> tuple[Result, A]:
    """Read a result with what the ``tl`` tool named like ``analysis_type`` stored."""
    check_anndata(adata)
    name = analysis_type.name
    noun, tool = name.replace("_", " "), f"scstab.tl.{name}"
    if not list_result_keys(adata, ResultType.STABILITY):
        raise ValueError(
            f"This AnnData has no {noun}, and no runs. Run scstab.tl.stability, and then {tool}."
        )
    result = open_result(adata, key)
    analysis = analysis_type.load(AnalysisContext(adata, result, options={name: option}))
    if analysis is None:
        raise ValueError(f"The result {result.key!r} has no {noun}. Run {tool} first.")
    if analysis.staleness and not result.staleness:
        emit_warning(
            f"The {noun} result of {result.key!r} is {analysis.staleness.short_message}. Run "
            f"{tool} again."
        )
    return result, analysis


def open_snc(adata: AnnData, key: str | None) -> StoredEntry:
    return open_entry(adata, key, ResultType.SNC)


def build_snc_table(stored: StoredEntry) -> pd.DataFrame:
    entry, measures = stored.entry, list(SNC_MEASURES)
    rows = (entry, entry["baselines"]["pca"], entry["baselines"]["shuffled"])
    name = str(entry["params"]["basis"]).removeprefix("X_")
    return pd.DataFrame(
        [[row[measure] for measure in measures] for row in rows],
        pd.Index([name, "first two PCs", "shuffled"], name="coordinates"),
        measures,
        dtype=float,
    ).assign(n_cells=int(entry["n_cells"]))
