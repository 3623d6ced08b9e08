"""Store an analysis of the runs in ``uns[key][name]``, and read it under the current names."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._core.arrays import compute_digest, load_into_memory
from .._core.labels import Labels, encode_labels
from .._input.expression import apply_gene_symbols, read_var
from .._io.commit import amend_result
from .._io.fingerprints import compute_fingerprints
from .._io.results import check_analysis_staleness, read_result
from .._io.schema import RUN_SET_KEYS
from .._io.slots import ExpressionSource, list_matrices, read_column, read_setting
from .._results.recovery import MIN_JACCARD, Recovery, RecoveryThresholds
from .._results.result import Result
from .._results.scoring import apply_annotation
from .._text.names import describe_scored_cells
from .interface import Analysis, AnalysisContext
from .runs import RunSets, build_run_sets, find_unrecovered


def save_analysis(
    adata: AnnData,
    result: Result,
    name: str,
    entry: Mapping[str, Any],
    *,
    columns: Iterable[str | None] = (),
    source: ExpressionSource | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Store ``entry``, an analysis of ``result`` and of the expression in ``source``."""
    entry = add_bookkeeping(adata, result, entry, columns)
    if source is not None:
        entry["checksums"] = _compute_gene_checksums(adata, source)
    return amend_result(adata, result.key, {name: entry}, copy=copy)


def add_bookkeeping(
    adata: AnnData, result: Result, entry: Mapping[str, Any], columns: Iterable[str | None] = ()
) -> dict[str, Any]:
    """Return ``entry`` as it is stored.

    It is stale once the result is, or once the runs, the annotation or any value in the ``.obs``
    ``columns`` change. Items of ``entry["params"]`` that are ``None`` are omitted.
    """
    params = {**entry.get("params", {}), "annotation": result.annotation}
    run_sets = build_run_sets(result)
    # An annotation changes the runs' scores, and therefore their fingerprint.
    stored_result = result if result.annotation is None else read_result(adata, result.key)
    bookkeeping = {
        "params": {key: value for key, value in params.items() if value is not None},
        "fingerprints": compute_fingerprints(
            adata, labels=[result.annotation], values=columns, runs=stored_result.runs_fingerprint
        ),
        "partition": compute_digest(result.labels.codes),
        "runs": {key: getattr(run_sets, key) for key in RUN_SET_KEYS},
    }
    return {**entry, **bookkeeping}


def add_cluster_codes(table: pd.DataFrame, labels: Labels) -> pd.DataFrame:
    """Return ``table`` for storage. Its ``code`` identifies each ``cluster`` after a renaming."""
    codes = pd.Index(labels.names).get_indexer(table["cluster"])
    return table.assign(code=codes).rename(index=str)


class StoredAnalysis(Analysis):
    """An entry of ``save_analysis``. It refers to its own annotation, not to the context's.

    Its option is the ``.var`` column that names the genes.
    """

    source_param: ClassVar[str] = ""
    """The parameter with the text of the ``ExpressionSource`` that it tested, if any."""

    @classmethod
    def load(cls, context: AnalysisContext) -> Self | None:
        return cls(context) if cls.name in context.result.analyses else None

    def __init__(self, context: AnalysisContext) -> None:
        adata, result = context.adata, context.result
        self.context, self.entry = context, result.analyses[self.name]
        self.annotation = self.get_param("annotation")
        self.labels_name = self.annotation or result.reference_name
        self._result = result if result.annotation is None else read_result(adata, result.key)
        self.noun = replace(self._result, annotation=self.annotation).noun
        self._labels = self._read_labels()
        self.matches_labels = self.annotation == result.annotation and self._labels is not None
        sources = {str(source): source for source in list_matrices(adata)}
        self._source = sources.get(self.get_param(self.source_param))
        """``None`` if the tested matrix has been removed."""
        staleness = check_analysis_staleness(adata, self._result, self.entry["fingerprints"])
        if not staleness.cells_changed and self._has_edited_expression():
            staleness = replace(staleness, matrices=(str(self._source),))
        self.staleness = staleness
        # The runs as they were when the analysis was stored.
        stored = self.entry["runs"]
        names = [np.array(list(stored[key]), object) for key in RUN_SET_KEYS[:-1]]
        seed_control = pd.Index(names[0]).isin(self._result.list_control_runs())
        self.run_sets = RunSets._make([*names, np.asarray(stored["controls"]), seed_control])

    def get_param(self, name: str) -> Any:
        return read_setting(self.entry["params"], name)

    def describe_scored_cells(self) -> str:
        reference = self._result.reference
        return describe_scored_cells(replace(reference, labels=self._labels or reference.labels))

    def name_genes(self, genes: Iterable[str]) -> pd.Series:
        var = read_var(self.context.adata, self._source or ExpressionSource(None, False))
        columns = self.context.options.get(self.name), self.get_param("gene_symbols")
        return apply_gene_symbols(pd.Series(list(genes), dtype=object), var, *columns)

    def read_cluster_table(self, key: str) -> tuple[pd.DataFrame, np.ndarray]:
        """Return a table of ``add_cluster_codes`` in the current names and order, and its rows."""
        table = self.entry[key].astype({"cluster": object})
        rows = np.arange(len(table))
        if (labels := self._labels) is not None:
            table["cluster"] = np.array(labels.names, dtype=object)[table["code"]]
            rows = np.argsort(pd.Index(labels.order).get_indexer(table["cluster"]), kind="stable")
        return table.iloc[rows].drop(columns="code").reset_index(drop=True), rows

    def read_unrecovered(self, clusters: pd.Series, rows: np.ndarray) -> np.ndarray:
        """Return runs × the rows of ``read_cluster_table``, for the context's ``min_jaccard``.

        A stale analysis keeps its stored mask, because its runs or labels may no longer exist.
        """
        min_jaccard = self.context.thresholds.min_jaccard
        if min_jaccard == MIN_JACCARD or self.staleness or self._labels is None:
            return np.asarray(self.entry["not_recovered"])[:, rows]
        result = self._result
        if self.annotation is not None:
            result = apply_annotation(result, self.annotation, self._labels)
        codes = pd.Index(result.labels.names).get_indexer(clusters)
        return find_unrecovered(Recovery(result, RecoveryThresholds(min_jaccard)))[:, codes]

    def _read_labels(self) -> Labels | None:
        """Return the tested labels under their current names, unless their cells have changed."""
        adata, labels = self.context.adata, self._result.labels
        if self.annotation is not None:
            if self.annotation not in adata.obs.columns:
                return None
            labels = encode_labels(read_column(adata, self.annotation)).restrict(labels.codes >= 0)
        is_unchanged = compute_digest(labels.codes) == read_setting(self.entry, "partition")
        return labels if is_unchanged else None

    def _has_edited_expression(self) -> bool:
        """Removing, reordering or renaming genes is no edit: their tests remain true."""
        if self._source is None or "checksums" not in self.entry:
            return False
        current = _compute_gene_checksums(self.context.adata, self._source)
        return not Counter(current.tolist()) <= Counter(self.entry["checksums"].tolist())


def _compute_gene_checksums(adata: AnnData, source: ExpressionSource) -> np.ndarray:
    """Return an integer sum over each gene's cells, which is the same in every matrix format."""
    values = load_into_memory(list_matrices(adata)[source])
    entries = np.asarray(values.data if sparse.issparse(values) else values, np.float32)
    bits = entries.view(np.uint32).byteswap()  # the low bits of a small count are all zero
    multipliers = np.arange(1, 2 * adata.n_obs, 2, dtype=np.uint32) ** 3  # odd, so no bit is lost
    if sparse.issparse(values):
        return multipliers @ type(values)((bits, values.indices, values.indptr), values.shape)
    return np.einsum("i,ij->j", multipliers, bits)
