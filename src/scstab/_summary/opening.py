"""Find and read a stability result or one of its analyses, and warn if it is stale."""

from anndata import AnnData

from .._analyses.interface import Analysis, AnalysisContext
from .._analysis.result import Result
from .._analysis.scoring import apply_annotation
from .._core.messages import emit_warning
from .._core.states import ResultType
from .._input.columns import read_labels
from .._io.entries import find_result_key, warn_if_stale
from .._io.layout import list_result_keys
from .._io.results import read_result
from .._io.slots import check_anndata


def open_result(
    adata: AnnData, key: str | None, *, annotation: str | None = None, per_cell: bool = False
) -> Result:
    """Read a result and warn if it is stale. Values ``per_cell`` remain valid in a subset."""
    result = read_result(adata, find_result_key(adata, key))
    if result.staleness.changed_slots or not per_cell:
        warn_if_stale(result.staleness, result.key)
    return with_annotation(adata, result, annotation)


def with_annotation(adata: AnnData, result: Result, annotation: str | None) -> Result:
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
