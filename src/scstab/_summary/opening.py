"""Find and read a stability result, and warn if it is stale."""

from anndata import AnnData

from .._analysis.result import Result
from .._analysis.scoring import apply_annotation
from .._input.columns import read_labels
from .._io.entries import find_result_key, warn_if_stale
from .._io.results import read_result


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
