"""Store an analysis of the runs in ``uns[key][name]``, and read it under the current names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import compute_digest
from .._core.labels import Labels, encode_labels
from .._core.staleness import Staleness
from .._input.columns import read_labels
from .._io.commit import amend_result
from .._io.fingerprints import compute_fingerprints
from .._io.results import check_analysis_staleness, read_result
from .._io.schema import RUN_SET_KEYS
from .._io.slots import read_column, read_setting
from .._results.recovery import MIN_JACCARD, Recovery, RecoveryThresholds
from .._results.result import Result
from .._results.scoring import apply_annotation
from .._text.names import describe_scored_cells
from .interface import AnalysisContext
from .runs import RunSets, build_run_sets, find_unrecovered


def save_analysis(
    adata: AnnData,
    result: Result,
    name: str,
    entry: Mapping[str, Any],
    *,
    columns: Iterable[str | None] = (),
    copy: bool = False,
) -> AnnData | None:
    """Store ``entry``, an analysis of ``result``, which may have an annotation applied."""
    entry = add_bookkeeping(adata, result, entry, columns)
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


@dataclass(frozen=True, eq=False)
class StoredAnalysis:
    """An entry of ``save_analysis``. It refers to its own annotation, not to the context's."""

    context: AnalysisContext
    entry: Mapping[str, Any]

    def get_param(self, name: str) -> Any:
        return read_setting(self.entry["params"], name)

    @property
    def annotation(self) -> str | None:
        return self.get_param("annotation")

    @property
    def noun(self) -> str:
        return replace(self._result, annotation=self.annotation).noun

    @cached_property
    def staleness(self) -> Staleness:
        fingerprints = self.entry["fingerprints"]
        return check_analysis_staleness(self.context.adata, self._result, fingerprints)

    @property
    def matches_labels(self) -> bool:
        return self.annotation == self.context.result.annotation and self._labels is not None

    @property
    def scored_cells(self) -> str:
        """A noun phrase for the cells that the tested labels cover."""
        labels = self._result.labels if self._labels is None else self._labels
        reference = replace(self._result.reference, labels=labels)
        return describe_scored_cells(replace(self._result, reference=reference))

    @property
    def run_sets(self) -> RunSets:
        """The runs as they were when the analysis was stored."""
        stored = self.entry["runs"]
        names = [np.array(list(stored[key]), object) for key in RUN_SET_KEYS[:-1]]
        seed_control = pd.Index(names[0]).isin(self._result.list_control_runs())
        return RunSets._make([*names, np.asarray(stored["controls"]), seed_control])

    def read_cluster_table(self, key: str) -> tuple[pd.DataFrame, np.ndarray]:
        """Return a table of ``add_cluster_codes`` in the current names and order, and its rows."""
        table = self.entry[key].astype({"cluster": object})
        rows = np.arange(len(table))
        if (labels := self._labels) is not None:
            table["cluster"] = np.array(labels.names, dtype=object)[table["code"]]
            rows = np.argsort(pd.Index(labels.order).get_indexer(table["cluster"]), kind="stable")
        return table.iloc[rows].drop(columns="code").reset_index(drop=True), rows

    def find_unrecovered(self, stored_mask: np.ndarray, clusters: pd.Series) -> np.ndarray:
        """Return runs × ``clusters`` for the context's ``min_jaccard``.

        ``stored_mask`` is that of ``MIN_JACCARD``. A stale analysis keeps it, because its runs or
        labels may no longer exist.
        """
        min_jaccard, result = self.context.thresholds.min_jaccard, self._result
        if min_jaccard == MIN_JACCARD or self.staleness or self._labels is None:
            return stored_mask
        if self.annotation is not None:
            labels = read_labels(self.context.adata, self.annotation, "annotation")
            result = apply_annotation(result, self.annotation, labels)
        codes = pd.Index(result.labels.names).get_indexer(clusters)
        return find_unrecovered(Recovery(result, RecoveryThresholds(min_jaccard)))[:, codes]

    @cached_property
    def _result(self) -> Result:
        """The context's result without its annotation."""
        result = self.context.result
        return result if result.annotation is None else read_result(self.context.adata, result.key)

    @cached_property
    def _labels(self) -> Labels | None:
        """The tested labels under their current names, or ``None`` if their cells have changed."""
        adata, labels = self.context.adata, self._result.labels
        if self.annotation is not None:
            if self.annotation not in adata.obs.columns:
                return None
            labels = encode_labels(read_column(adata, self.annotation)).restrict(labels.codes >= 0)
        is_unchanged = compute_digest(labels.codes) == read_setting(self.entry, "partition")
        return labels if is_unchanged else None


def read_analysis(context: AnalysisContext, name: str) -> StoredAnalysis | None:
    entry = context.result.analyses.get(name)
    return None if entry is None else StoredAnalysis(context, entry)
