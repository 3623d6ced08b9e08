"""One self-contained HTML page."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

from anndata import AnnData

from .._analyses.composition.analysis import Composition, CompositionOptions
from .._analyses.composition.shares import DEFAULT_TEST, Test
from .._core.files import stage_files
from .._core.states import ResultType
from .._input.accessors import SlotKey, accept_accessors
from .._io.layout import list_result_keys
from .._io.slots import check_anndata
from .._results.recovery import MARGIN, MIN_JACCARD, MIN_RECOVERY, RecoveryThresholds
from .._summary.result import ResultSummary, open_result
from .page import render_page


@accept_accessors
def report(
    adata: AnnData,
    path: str | PathLike[str],
    key: SlotKey | None = None,
    *,
    annotation: SlotKey | None = None,
    basis: SlotKey | None = None,
    sample: SlotKey | None = None,
    qc: SlotKey | Iterable[SlotKey] | None = None,
    condition: SlotKey | None = None,
    groups: Sequence[object] | None = None,
    paired_by: SlotKey | None = None,
    covariates: SlotKey | Iterable[SlotKey] | None = None,
    test: Test = DEFAULT_TEST,
    alpha: float = 0.05,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    margin: float = MARGIN,
) -> None:
    """Write one offline HTML page: the answer, each cluster's details and an embedding.

    It includes the markers, each resolution sweep, grid search and SNC result, if they were run,
    and the composition, given ``condition``. :doc:`/report` describes the page.

    Parameters
    ----------
    adata
        The scored cells.
    path
        The file to write, ending in ``.html``. It is replaced only once the page is complete.
    key
        A result's key or its reference, if there are several.
    annotation, sample, qc, min_jaccard, min_recovery, margin
        As in :func:`scstab.get.clusters`.
    basis
        As in :func:`scstab.pl.embedding`.
    condition, groups, paired_by, covariates, test, alpha
        With ``sample``, as in :func:`scstab.get.composition`.
    """
    check_anndata(adata)
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ValueError(f"path must be a file whose name ends in .html, not {str(path)!r}.")
    other_types = ResultType.SWEEP, ResultType.GRID_SEARCH, ResultType.SNC
    has_other_results = any(list_result_keys(adata, kind) for kind in other_types)
    summary = None
    if key is not None or list_result_keys(adata, ResultType.STABILITY) or not has_other_results:
        design = CompositionOptions(condition, groups, paired_by, covariates, test, alpha)
        thresholds = RecoveryThresholds(min_jaccard, min_recovery, margin)
        result = open_result(adata, key, annotation=annotation)
        summary = ResultSummary(adata, result, thresholds, sample, qc, {Composition.name: design})
    page = render_page(adata, summary, annotation, basis)
    with stage_files(path.parent) as staging_directory:
        (staging_directory / path.name).write_text(page, encoding="utf-8")
