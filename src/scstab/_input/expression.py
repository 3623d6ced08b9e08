"""Read the expression or the counts, and the gene names."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._core.arguments import validate_string
from .._core.arrays import load_into_memory
from .._core.messages import ignore_duplicate_names, join_words, quote_names
from .._core.threads import split_range
from .._inference.stored import StoredData, iterate_inputs, load_cells
from .._io.slots import ExpressionSource, list_matrices
from ..stages import Input
from ..stages._pipeline import Pipeline
from .columns import read_user_obs
from .preprocessing import ENTRIES_PER_BLOCK, SAMPLED_CELL_COUNT, are_counts, read_stored_data


def read_var(adata: AnnData, source: ExpressionSource) -> pd.DataFrame:
    return load_into_memory(adata.raw.var if adata.raw and source.use_raw else adata.var)


def format_source_name(layer: str | None, use_raw: bool) -> str:
    if use_raw and layer is not None:
        raise ValueError("Pass layer= or use_raw=True, not both.")
    return "use_raw=True" if use_raw else ".X" if layer is None else f"layer={layer!r}"


def _list_alternatives(adata: AnnData, source: ExpressionSource, *, counts: bool) -> list[str]:
    """Return the names of the other matrices whose leading cells are, or are not, counts."""
    return [
        format_source_name(*other)
        for other, values in list_matrices(adata).items()
        if other != source and are_counts(values[:SAMPLED_CELL_COUNT]) == counts
    ]


def read_counts(adata: AnnData, layer: str | None, use_raw: bool) -> AnnData:
    """Return the counts with ``.obs`` and ``.var``, and no slot that was computed from them."""
    source, name = ExpressionSource(layer, use_raw), format_source_name(layer, use_raw)
    values = load_into_memory(list_matrices(adata).get(source))
    if values is None or not are_counts(values):
        problem = "does not exist" if values is None else "holds values that are not counts"
        advice = "No matrix looks like counts: store them in a layer, and pass its name as layer=."
        if alternatives := _list_alternatives(adata, source, counts=True):
            advice = f"These look like counts: {', '.join(alternatives)}."
        raise ValueError(f"Thinning needs raw counts, and {name} {problem}. {advice}")
    values = sparse.csr_matrix(values) if sparse.issparse(values) else np.asarray(values)
    obs, var = read_user_obs(adata), read_var(adata, source).copy()
    with ignore_duplicate_names():
        return AnnData(values, obs, var, layers={layer: values} if layer else None)


def read_genes(adata: AnnData, source: ExpressionSource) -> sparse.csc_matrix:
    """Return a CSC copy without explicit zeros. A sparse matrix is never densified."""
    format_source_name(*source)  # raises for a layer together with use_raw
    if (stored := list_matrices(adata).get(source)) is None:
        problem = f"A marker test needs expression, and this object has no {source}."
        advice = "Put log-normalised expression into .X or a layer."
    else:
        genes = _convert_to_csc(stored)
        parts = [genes.data[a:b] for a, b in split_range(genes.nnz, ENTRIES_PER_BLOCK)]
        if not all(np.isfinite(part).all() for part in parts):
            raise ValueError(
                f"{source} has NaN or infinity. Replace those, or pass another layer=."
            )
        if not all(map(are_counts, parts)):
            return genes
        problem = (
            f"{source} contains raw counts, in which a marker test would mostly find sequencing "
            "depth."
        )
        advice = "Run sc.pp.normalize_total and sc.pp.log1p first."
    if alternatives := _list_alternatives(adata, source, counts=False):
        options = ["use_raw=False" if name == ".X" else name for name in alternatives]
        advice = f"For values that are not counts, pass {' or '.join(options)}."
    raise ValueError(f"{problem} {advice}")


def _convert_to_csc(stored: Any) -> sparse.csc_matrix:
    values = load_into_memory(stored)
    dtype = np.float64 if values.dtype == np.float64 else np.float32
    if sparse.issparse(values):
        genes = sparse.csc_matrix(values, dtype=dtype, copy=values.format == "csc")
        genes.sum_duplicates()
        genes.eliminate_zeros()
        return genes
    # Convert in blocks, because scipy's conversion allocates several times the size of its input.
    blocks = split_range(values.shape[1], max(1, ENTRIES_PER_BLOCK // values.shape[0]))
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
    if layer is not None and f"layers.{validate_string('layer', layer)}" not in stored.matrices:
        raise ValueError(
            f"layer={layer!r} is missing or not finite. Omit layer= to search for the counts."
        )
    source = _select_count_input(stored) if layer is None else Input(f"layers.{layer}")
    if source.counts is True:
        recovered = load_cells(stored, Pipeline(input=source)).counts
        assert recovered is not None
        counts = recovered.matrix
    else:
        counts = stored.matrices[source.slot].read()
    blocks = split_range(counts.size, ENTRIES_PER_BLOCK)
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
