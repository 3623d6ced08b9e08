"""Read the expression or the counts, and the gene names, for a test of each gene."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._core.arguments import validate_string
from .._core.arrays import load_dense, load_into_memory
from .._core.messages import join_words, quote_names
from .._core.threads import split_range
from .counts import are_counts, format_source_name, list_expression_sources, looks_like_counts

_BLOCK_ENTRIES = 4_000_000
_NORMALISATION_ADVICE = "Run sc.pp.normalize_total and sc.pp.log1p first."


class ExpressionSource(NamedTuple):
    layer: str | None
    use_raw: bool

    def __str__(self) -> str:
        return ".raw" if self.use_raw else ".X" if self.layer is None else f"layers[{self.layer!r}]"


def read_var(adata: AnnData, source: ExpressionSource) -> pd.DataFrame:
    return load_into_memory(
        adata.raw.var if source.use_raw and adata.raw is not None else adata.var
    )


def read_genes(adata: AnnData, source: ExpressionSource) -> sparse.csc_matrix:
    """Return a CSC copy without explicit zeros. A sparse matrix is never densified."""
    sources, source_name = list_expression_sources(adata), format_source_name(*source)
    if source_name not in sources:
        raise ValueError(
            f"A marker test needs expression, and this object has no {source}. "
            + _suggest_source(sources, "Put log-normalised expression into .X or a layer.")
        )
    genes = _convert_to_csc(sources[source_name])
    parts = [genes.data[start:stop] for start, stop in split_range(genes.nnz, _BLOCK_ENTRIES)]
    if not all(np.isfinite(part).all() for part in parts):
        raise ValueError(f"{source} has NaN or infinity. Replace those, or pass another layer=.")
    if all(map(are_counts, parts)):
        del sources[source_name]
        raise ValueError(
            f"{source} contains raw counts, in which a marker test would mostly find sequencing "
            f"depth. {_suggest_source(sources, _NORMALISATION_ADVICE)}"
        )
    return genes


def _suggest_source(sources: Mapping[str, Any], fallback: str) -> str:
    usable = [name for name, values in sources.items() if not looks_like_counts(values)]
    options = ["use_raw=False" if name == ".X" else name for name in usable]
    return f"For values that are not counts, pass {' or '.join(options)}." if usable else fallback


def _convert_to_csc(stored: Any) -> sparse.csc_matrix:
    values = load_into_memory(stored)
    dtype = np.float64 if values.dtype == np.float64 else np.float32
    if sparse.issparse(values):
        genes = sparse.csc_matrix(values, dtype=dtype, copy=values.format == "csc")
        genes.sum_duplicates()
        genes.eliminate_zeros()
        return genes
    # Convert in blocks, because scipy's conversion allocates several times the size of its input.
    blocks = split_range(values.shape[1], max(1, _BLOCK_ENTRIES // values.shape[0]))
    parts = [restore_zeros(np.asarray(values[:, start:stop], dtype)) for start, stop in blocks]
    return sparse.hstack(parts, format="csc")


def restore_zeros(block: np.ndarray) -> sparse.csc_matrix:
    """Undo the shift of each gene's zeros by scaling. No score depends on a constant shift."""
    lowest = block.min(axis=0)
    were_zeros = np.isfinite(lowest) & (lowest < 0) & ((block == lowest).mean(axis=0) > 0.25)
    return sparse.csc_matrix(block - np.where(were_zeros, lowest, 0))


def find_counts_source(adata: AnnData, layer: str | None) -> ExpressionSource:
    """Return ``layer``, or else the matrix whose leading cells are counts."""
    matrices = list_expression_sources(adata)
    layers = [ExpressionSource(name, False) for name in adata.layers if name]
    defaults = [
        ExpressionSource(*slot) for slot in (("counts", False), (None, False), (None, True))
    ]
    examined = [
        source
        for source in dict.fromkeys([*defaults, *layers])
        if format_source_name(*source) in matrices
    ]
    if layer is not None:
        if (source := ExpressionSource(validate_string("layer", layer), False)) not in layers:
            raise ValueError(f"This object has no {source}. Omit layer= to search for the counts.")
        return source
    found = [s for s in examined if looks_like_counts(matrices[format_source_name(*s)])]
    if not found:
        slots = join_words(map(str, examined)) or "no matrix, since the object has none"
        raise ValueError(
            f"No raw counts were found. Examined: {slots}. Store them in layers['counts']."
        )
    if len(found) > 1 and found[0] not in defaults:
        raise ValueError(
            f"{join_words(map(str, found))} all contain counts. Pass the total counts as layer=."
        )
    return found[0]


def read_count_matrix(adata: AnnData, source: ExpressionSource) -> sparse.csr_matrix:
    """Return the counts as CSR, without a copy if they are. A dense matrix is read in blocks."""
    stored = list_expression_sources(adata)[format_source_name(*source)]
    if sparse.issparse(load_into_memory(stored[:1])):
        counts = sparse.csr_matrix(load_into_memory(stored))
    else:
        blocks = split_range(adata.n_obs, max(1, _BLOCK_ENTRIES // stored.shape[1]))
        dtype = np.promote_types(stored.dtype, np.float32)
        parts = [sparse.csr_matrix(load_dense(stored[a:b]).astype(dtype)) for a, b in blocks]
        counts = sparse.vstack(parts, format="csr")
    spans = split_range(counts.nnz, _BLOCK_ENTRIES)
    if not all(are_counts(counts.data[start:stop]) for start, stop in spans):
        raise ValueError(
            f"{source} has negative or fractional values. Pass the raw counts as layer=."
        )
    return counts


def make_gene_names(var: pd.DataFrame) -> pd.Index:
    """Return ``var_names``, with a number appended to each duplicate."""
    names = pd.Series(var.index.astype(str), dtype=object)
    repeat = names.groupby(names).cumcount()
    return pd.Index(names.where(repeat == 0, names + " (" + (repeat + 1).astype(str) + ")"))


def map_gene_symbols(var: pd.DataFrame, column: str) -> pd.Series:
    """Return each gene's symbol, or else its name. A duplicate symbol gets the name appended."""
    if column not in var.columns:
        raise ValueError(
            f"gene_symbols={column!r} is not a column of .var. Choose from "
            f"{quote_names(var.columns)}."
        )
    names = make_gene_names(var).to_series()
    symbols = pd.Series(var[column].to_numpy(object), names.index, object)
    symbols = symbols.where(symbols.notna() & (symbols != ""), names).map(str)
    return symbols.where(~symbols.duplicated(keep=False), symbols + " (" + names + ")")


def apply_gene_symbols(
    genes: pd.Series, var: pd.DataFrame, column: str | None, default_column: str | None
) -> pd.Series:
    """Name ``genes`` by ``column`` of ``var``, or else by ``default_column`` if it still exists."""
    if column := column or (default_column if default_column in var.columns else None):
        return genes.map(map_gene_symbols(var, column)).fillna(genes)
    return genes
