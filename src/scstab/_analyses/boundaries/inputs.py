"""Read what the split test and the artefact screen need: expression, samples and QC columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..._core.arrays import load_dense, load_into_memory
from ..._core.errors import UnsupportedError
from ..._core.labels import Labels, encode_labels
from ..._core.messages import quote_names
from ..._input.columns import list_user_columns, read_qc_column
from ..._input.counts import (
    SAMPLED_CELL_COUNT,
    are_counts,
    format_source_name,
    list_expression_sources,
)
from ..._input.design import read_samples
from ..._input.expression import (
    ExpressionSource,
    make_gene_names,
    map_gene_symbols,
    read_var,
    restore_zeros,
)
from ..._io.slots import read_column
from .artefacts import Covariate, Direction
from .split_test import MAX_CELLS_PER_CLUSTER, estimate_depths

SAMPLE_COLUMNS = ("sample", "sample_id", "donor", "donor_id", "patient", "batch", "orig.ident")
QC_COLUMNS: dict[Direction, tuple[str, ...]] = {
    "low": (
        *("total_counts", "n_counts", "ncount_rna", "numi"),
        *("n_genes_by_counts", "n_genes", "nfeature_rna", "ngene", "ngenes"),
    ),
    "high": (
        *("pct_counts_mt", "pct_counts_mito", "percent_mito", "percent.mt", "percent.mito"),
        *("doublet_score", "predicted_doublet", "scdblfinder.score", "s_score", "g2m_score"),
        *("s.score", "g2m.score"),
    ),
    "either": ("scdblfinder.class", "phase"),
}
"""scanpy's and Seurat's usual names in lower case, by the values that suggest an artefact."""

_DIRECTIONS = {name: direction for direction, names in QC_COLUMNS.items() for name in names}
_MAX_LOG_VALUE = 50


class SampledExpression(NamedTuple):
    """The log-normalised expression of up to ``MAX_CELLS_PER_CLUSTER`` cells of each cluster."""

    cells: np.ndarray
    values: sparse.csr_matrix
    depths: np.ndarray
    gene_names: np.ndarray


def read_sampled_expression(
    adata: AnnData, labels: Labels, layer: str | None, gene_symbols: str | None, seed: int
) -> SampledExpression:
    source, matrix = _select_source(adata, layer)
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(labels.codes >= 0))
    ranks = pd.Series(shuffled).groupby(labels.codes[shuffled]).cumcount()
    cells = np.sort(shuffled[ranks < MAX_CELLS_PER_CLUSTER])
    loaded = load_into_memory(matrix[cells]).astype(np.float32, copy=False)
    values = sparse.csr_matrix(loaded if sparse.issparse(loaded) else restore_zeros(loaded))
    if not np.isfinite(values.data).all():
        raise UnsupportedError(f"{source} has NaN or infinity. Replace those values.")
    values.eliminate_zeros()
    is_scaled = loaded.min() < 0
    if are_counts(values):
        totals = np.asarray(values.sum(axis=1)).ravel().clip(1)
        values.data *= np.repeat(np.median(totals) / totals, np.diff(values.indptr))
        values = values.log1p()
    elif not is_scaled and values.max() > _MAX_LOG_VALUE:
        values = values.log1p()
    var = read_var(adata, source)
    names = make_gene_names(var) if gene_symbols is None else map_gene_symbols(var, gene_symbols)
    return SampledExpression(
        cells, values, estimate_depths(values, is_scaled=is_scaled), np.asarray(names, object)
    )


def _select_source(adata: AnnData, layer: str | None) -> tuple[ExpressionSource, Any]:
    """Prefer values that are not centred, then ``.X`` and ``.raw`` to a layer, then more genes."""
    matrices = list_expression_sources(adata)
    layers = [ExpressionSource(name, False) for name in adata.layers if name]
    if layer is not None and (layer, False) not in layers:
        raise ValueError(
            f"layer={layer!r} does not exist. Choose from "
            f"{quote_names([source.layer for source in layers])}."
        )
    sources = [ExpressionSource(layer, False)]
    if layer is None:
        sources += [ExpressionSource(None, True), *layers]
    names = {source: format_source_name(*source) for source in sources}
    stored = {source: matrices[name] for source, name in names.items() if name in matrices}
    if not stored:
        raise UnsupportedError("There is no expression. Put counts or log values into .X.")

    def rank_source(source: ExpressionSource) -> tuple[bool, bool, int]:
        is_centred = load_dense(stored[source][:SAMPLED_CELL_COUNT]).min() < 0
        return is_centred, source.layer is not None, -stored[source].shape[1]

    best = min(stored, key=rank_source)
    return best, stored[best]


def read_covariates(
    adata: AnnData,
    labels: Labels,
    sample: str | None,
    qc: Sequence[str],
    batch_columns: Sequence[str] = (),
    labels_name: str | None = None,
) -> list[Covariate]:
    """Return ``sample`` or else the usual sample columns, the batches, ``qc``, and the usual QC."""
    columns = list_user_columns(adata)
    known_names = {*SAMPLE_COLUMNS, *_DIRECTIONS, *map(str.lower, batch_columns)}
    found = [name for name in columns if name.lower() in known_names and name != labels_name]
    usual = [name for key in SAMPLE_COLUMNS for name in found if name.lower() == key]
    batches = [name for name in batch_columns if name in found]
    samples = dict.fromkeys([*batches, *usual] if sample is None else [sample, *batches])
    covariates = []
    for name in samples:
        is_stated = name == sample
        levels = read_samples(adata, name) if is_stated else encode_labels(read_column(adata, name))
        if is_stated or len(levels.names) > 1:
            covariates.append(Covariate(name, "sample", levels.codes, levels.names, labels))
    qc_names = dict.fromkeys([*qc, *(name for name in found if name.lower() in _DIRECTIONS)])
    return [*covariates, *(_read_qc_covariate(adata, name, labels) for name in qc_names)]


def _read_qc_covariate(adata: AnnData, name: str, labels: Labels) -> Covariate:
    column = read_qc_column(adata, name)
    if isinstance(column, np.ndarray):
        return Covariate(
            name, "number", column, (), labels, _DIRECTIONS.get(name.lower(), "either")
        )
    is_flag = set(column.names) <= {"True", "False"}
    return Covariate(name, "flag" if is_flag else "category", column.codes, column.names, labels)
