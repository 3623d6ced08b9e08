"""Read the expression or the counts, and the gene names, for a test of each gene."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._core.arguments import validate_string
from .._core.arrays import load_into_memory
from .._core.messages import join_words, quote_names
from .._core.threads import split_range
from .._inference.stored import StoredData, iterate_inputs, load_cells
from ..stages import Input
from ..stages._pipeline import Pipeline
from .counts import are_counts, format_source_name, list_expression_sources, looks_like_counts
from .preprocessing import read_stored_data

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


def find_counts(adata: AnnData, layer: str | None) -> tuple[ExpressionSource, sparse.csr_matrix]:
    """Return ``layer``, or else the counts that a pipeline would start from, with their slot.

    They may be recovered from normalised values. A dense matrix is read in blocks.
    """
    stored = read_stored_data(adata)
    if layer is None:
        source = _select_count_input(stored)
    else:
        if f"layers.{validate_string('layer', layer)}" not in stored.matrices:
            raise ValueError(
                f"layer={layer!r} is missing or not finite. Omit layer= to search for the counts."
            )
        source = Input(f"layers.{layer}")
    if source.counts is True:
        recovered = load_cells(stored, Pipeline(input=source)).counts
        assert recovered is not None
        counts = recovered.matrix
    else:
        counts = stored.matrices[source.slot].read()
    blocks = split_range(counts.size, _BLOCK_ENTRIES)
    if not sparse.issparse(counts) or not all(are_counts(counts.data[a:b]) for a, b in blocks):
        raise ValueError(
            f"{_parse_slot(source.slot)} has negative or fractional values. Pass the raw counts as "
            "layer=."
        )
    return _parse_slot(source.slot), counts


def _select_count_input(stored: StoredData) -> Input:
    """Of unrelated count matrices, prefer the usual slots to a layer such as ``spliced``."""
    for source in iterate_inputs(stored):
        if source.counts:
            return source if source.counts is True else Input(source.counts)
        if (matrix := stored.matrices[source.slot]).is_counts:
            slots = [
                slot
                for slot, other in stored.matrices.items()
                if other.is_counts and len(other.var_names) == len(matrix.var_names)
            ]
            if usual := [slot for slot in ("layers.counts", "X", "raw.X") if slot in slots]:
                return Input(usual[0])
            if len(slots) > 1:
                names = join_words(str(_parse_slot(slot)) for slot in slots)
                raise ValueError(f"{names} contain counts. Pass the total counts as layer=.")
            return source
    examined = join_words(str(_parse_slot(slot)) for slot in stored.matrices) or "no finite matrix"
    raise ValueError(
        f"No raw counts were found or recovered. Examined: {examined}. Store them in "
        "layers['counts']."
    )


def _parse_slot(slot: str) -> ExpressionSource:
    is_layer = slot.startswith("layers.")
    return ExpressionSource(slot.removeprefix("layers.") if is_layer else None, slot == "raw.X")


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
