"""Choose the marker test and its input from the arguments and the user's own test."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..._core.arguments import validate_choice, validate_string
from ..._core.arrays import load_into_memory
from ..._core.labels import Labels, encode_labels
from ..._core.messages import emit_warning, logger, quote_names
from ..._input.expression import make_gene_names, read_genes, read_var
from ..._io.slots import ExpressionSource, get_recorded_params, read_column, read_setting
from ..runs import MatchedPartition
from .ranking import METHODS, MarkerTest, compute_cluster_scores, sort_genes

_DEFAULT_RECORD_KEY = "rank_genes_groups"
_COMPARED_GENE_COUNT = 10
_TOLERANCE = 1e-3


class MarkerRecord(NamedTuple):
    """One result of ``sc.tl.rank_genes_groups`` in ``.uns``."""

    key: str
    method: str
    reference: str
    source: ExpressionSource
    labels: Labels
    """The current values of its ``groupby`` column."""
    genes: np.ndarray
    """Groups × listed genes, best first, like ``scores``."""
    scores: np.ndarray

    @property
    def unsupported_setting(self) -> str | None:
        """The argument that scstab cannot repeat, if there is one."""
        if self.method not in METHODS:
            return f"method={self.method!r}"
        if self.reference != "rest":
            return f"reference={self.reference!r}"
        is_unsorted = (self.scores[..., 1:] > self.scores[..., :-1]).any()
        return "rankby_abs=True" if is_unsorted else None


class MarkerOptions(NamedTuple):
    method: str
    source: ExpressionSource
    record: MarkerRecord | None
    """The user's test with this method and source, if there is one."""


def resolve_marker_options(
    adata: AnnData,
    labels: Labels,
    columns: Collection[str | None],
    method: str | None,
    layer: str | None,
    use_raw: bool | None,
) -> MarkerOptions:
    """Fill the missing arguments from the user's test of ``labels``, or of one of ``columns``."""
    if method is not None:
        validate_choice("method", method, METHODS)
    source = None
    if layer is not None:
        source = ExpressionSource(validate_string("layer", layer), bool(use_raw))
    elif use_raw is not None:
        source = ExpressionSource(None, bool(use_raw))

    def get_priority(record: MarkerRecord) -> tuple[bool, ...]:
        return (
            record.unsupported_setting is None,
            method in (None, record.method),
            source in (None, record.source),
            record.key == _DEFAULT_RECORD_KEY,
            not pd.isna(record.genes).any(),  # as in a filtered copy
        )

    records = sorted(_read_records(adata, labels, columns), key=get_priority, reverse=True)
    if not records:
        default_source = ExpressionSource(None, adata.raw is not None)
        return MarkerOptions(method or METHODS[0], source or default_source, None)
    record = records[0]
    if method is None and record.unsupported_setting:
        raise ValueError(
            f"uns[{record.key!r}] was made with {record.unsupported_setting}, which scstab cannot "
            "repeat. To test each cluster against the rest instead, pass method='wilcoxon' or "
            "method='t-test'."
        )
    method, source = method or record.method, source or record.source
    if record.unsupported_setting or (record.method, record.source) != (method, source):
        return MarkerOptions(method, source, None)
    if (labels.codes < 0).any():
        logger.warning(
            "uns[%r] compares each cluster with all other cells, and the markers compare it with "
            "the other scored cells, so their ranks differ.",
            record.key,
        )
    alternatives = [
        other.key for other in records if (other.method, other.source) != (method, source)
    ]
    if alternatives:
        logger.info(
            "The markers follow uns[%r]. To follow %s, pass its method=, layer= or use_raw=.",
            record.key,
            quote_names(alternatives),
        )
    return MarkerOptions(method, source, record)


def read_marker_input(
    adata: AnnData, options: MarkerOptions, n_jobs: int | None
) -> tuple[MarkerTest, sparse.csc_matrix, pd.Index]:
    """Return the test, the expression and the gene names, with the record's unrecorded options."""
    method, source, record = options
    genes, var = read_genes(adata, source), read_var(adata, source)
    if method == "wilcoxon":
        sort_genes(genes, n_jobs)
    test, gene_mask = MarkerTest(method), np.ones(len(var), bool)
    if record is not None and record.scores.size:
        test, gene_mask = _infer_options(record, genes, var)
    return test, genes if gene_mask.all() else genes[:, gene_mask], make_gene_names(var)[gene_mask]


def _read_records(
    adata: AnnData, labels: Labels, columns: Collection[str | None]
) -> Iterator[MarkerRecord]:
    for key, entry in adata.uns.items():
        params = get_recorded_params(adata, key)
        # A record with "obsm" ranks the columns of a representation, not genes.
        if not {"groupby", "method"} <= params.keys() or "obsm" in params or "names" not in entry:
            continue
        groupby = read_setting(params, "groupby")
        if not isinstance(groupby, str) or groupby not in adata.obs.columns:
            continue
        groups = encode_labels(read_column(adata, groupby))
        if groupby in columns or np.array_equal(groups.codes, labels.codes):
            yield MarkerRecord(
                key,
                str(read_setting(params, "method")).removesuffix("_illico"),
                str(read_setting(params, "reference") or "rest"),
                ExpressionSource(
                    read_setting(params, "layer") or None, bool(read_setting(params, "use_raw"))
                ),
                groups,
                _read_table(entry, "names", object),
                _read_table(entry, "scores", float),
            )


def _read_table(entry: Mapping[str, Any], name: str, dtype: type) -> np.ndarray:
    """Return one of scanpy's record arrays as groups × genes."""
    table = np.asarray(load_into_memory(entry.get(name, ())))
    return np.array([table[group] for group in table.dtype.names or ()], dtype)


def _infer_options(
    record: MarkerRecord, genes: sparse.csc_matrix, var: pd.DataFrame
) -> tuple[MarkerTest, np.ndarray]:
    """Return the ``tie_correct`` and the mask that reproduce ``record``, or else the defaults."""
    method, (codes, names, _) = record.method, record.labels
    # scanpy counts cells without a label among the rest.
    groups = MatchedPartition(
        np.where(codes < 0, len(names), codes), [*names, ""], np.arange(len(names))
    )
    for tie_correct in (False, True) if method == "wilcoxon" else (False,):
        test = MarkerTest(method, tie_correct)
        by_cluster = compute_cluster_scores(genes, [groups], test)[0]
        cluster_scores = np.reshape(list(by_cluster.values()), (-1, len(var)))
        rows = [
            _find_cluster(cluster_scores, var.index, listed_genes, listed_scores)
            for listed_genes, listed_scores in zip(record.genes, record.scores, strict=True)
        ]
        if -1 not in rows:
            return test, _infer_gene_mask(record, cluster_scores[rows], var)
    emit_warning(
        f"The settings in uns[{record.key!r}] do not reproduce its scores: {record.source}, the "
        "cells or the clusters have changed since. These markers may differ from that table. Run "
        "sc.tl.rank_genes_groups again to compare."
    )
    return MarkerTest(method), np.ones(len(var), bool)


def _find_cluster(
    cluster_scores: np.ndarray, var_names: pd.Index, genes: np.ndarray, scores: np.ndarray
) -> int:
    """Return the row of ``cluster_scores`` with one group's top ``scores``, or -1.

    The group's name is not used, because the clusters may have been renamed. If the genes were
    renamed too, the highest scores are compared.
    """
    genes, scores = genes[:_COMPARED_GENE_COUNT], scores[:_COMPARED_GENE_COUNT]
    unambiguous = np.flatnonzero(~var_names.duplicated(keep=False))
    positions = var_names[unambiguous].get_indexer(genes)
    if (is_known := positions >= 0).any():
        computed, scores = cluster_scores[:, unambiguous[positions[is_known]]], scores[is_known]
    else:
        computed = -np.sort(-cluster_scores)[:, : len(scores)]
        scores = scores[: computed.shape[1]]
    is_equal = np.isclose(computed, scores, _TOLERANCE, _TOLERANCE).all(axis=1)
    return int(is_equal.argmax()) if is_equal.any() else -1


def _infer_gene_mask(
    record: MarkerRecord, group_scores: np.ndarray, var: pd.DataFrame
) -> np.ndarray:
    """Return the genes that the user's ``mask`` admitted, as far as the table shows.

    A complete table lists exactly those. A truncated one excludes each gene that it omits despite
    a higher score; a boolean ``.var`` column that agrees with this is taken to be the mask.
    """
    is_listed = np.array([var.index.isin(genes) for genes in record.genes])
    if not np.all(is_listed.sum(axis=1) >= record.genes.shape[1]):
        # Genes were renamed, removed or filtered from the table, so an omission proves nothing.
        return np.ones(len(var), bool)
    if len(is_listed) > 1 and (is_listed == is_listed[0]).all():
        return is_listed[0]
    lowest = record.scores[:, -1:]
    is_higher = (group_scores > lowest) & ~np.isclose(group_scores, lowest, _TOLERANCE, _TOLERANCE)
    is_included = is_listed.any(axis=0)
    is_excluded = is_higher.any(axis=0) & ~is_included
    if is_excluded.any():
        for _, column in var.select_dtypes(bool).items():
            if column[is_included].all() and not column[is_excluded].any():
                return column.to_numpy(bool, na_value=False)
    return ~is_excluded
