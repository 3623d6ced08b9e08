"""What an object stores about its preprocessing, and the cells that an ``Input`` makes of it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._core.messages import quote_names
from .._kernels.principal_components import Matrix
from ..stages import Cells, Input, SelectGenes
from ..stages._expression import Expression
from ..stages._normalization import invert_values, is_close
from ..stages._pipeline import Pipeline

VAR_NUMBER = "var_number"
"""The column of ``Cells.var`` with each gene's position in ``.var`` from 1, or else 0."""


class StoredMatrix(NamedTuple):
    """``.X``, ``.raw.X`` or a layer."""

    var_names: pd.Index
    var_indices: np.ndarray
    """The column of each gene of ``.var``, or -1 if the matrix lacks it."""
    is_counts: bool
    sample: sparse.csr_matrix | None
    """The leading cells, unless they have negative values."""
    read: Callable[[], Matrix]
    """Return canonical float32 CSR, or the array if it is dense and has negative values."""


class PCARecord(NamedTuple):
    """What ``sc.pp.pca`` recorded for a representation. All of it may be missing."""

    gene_list: str
    """The name of the loadings, or else of the mask that the PCA most probably used."""
    loadings: np.ndarray | None
    """One row per gene of ``.var``."""
    variances: np.ndarray | None
    zero_center: bool | None


class StoredData(NamedTuple):
    cell_count: int
    """The number of rows of the matrices and of ``.obs``."""
    rows: np.ndarray
    """The ascending indices of the cells on which the stored coordinates were computed."""
    widths: Mapping[str, int]
    """The column count of each representation in ``.obsm``."""
    read_coordinates: Callable[[str], np.ndarray]
    """Return one row for each entry of ``rows``."""
    read_pca_record: Callable[[str], PCARecord]
    matrices: Mapping[str, StoredMatrix]
    """By their ``Input.slot``."""
    read_gene_lists: Callable[[], Mapping[str, np.ndarray]]
    """Return the masks of ``.var``, by the names that ``SelectGenes`` takes."""
    read_obs: Callable[[], pd.DataFrame]
    uns: Mapping[str, Any]
    log_base: float | None
    hvg_flavor: str | None
    hvg_batch_count: int
    last_input: dict[Input, Cells]
    """The most recently loaded input, which the runs need again after its inference."""


def load_cells(stored: StoredData, pipeline: Pipeline) -> Cells:
    """Return all cells as the pipeline's ``Input`` gives them, with the columns that it reads."""
    obs, columns = stored.read_obs(), pipeline.list_columns()
    if missing := [name for name in columns if name not in obs]:
        raise ValueError(
            f"The pipeline reads {quote_names(missing)}, which .obs lacks. Choose from "
            f"{quote_names(obs, 30)}."
        )
    cells = Cells(np.arange(stored.cell_count), obs[columns].reset_index(drop=True))
    source = next(iter(pipeline.values()), None)
    if not isinstance(source, Input):
        raise ValueError("The pipeline has no input. Begin it with one, such as input=Input('X').")
    slots = [*stored.matrices, *(f"obsm.{key}" for key in stored.widths)]
    if missing := [slot for slot in source.list_slots() if slot not in slots]:
        raise ValueError(
            f"The stage 'input' reads {missing[0]!r}, which is missing or not finite. Choose from "
            f"{quote_names(slots, 30)}."
        )
    if source.obsm_key is not None:
        coordinates = np.zeros((stored.cell_count, stored.widths[source.obsm_key]), np.float32)
        coordinates[stored.rows] = stored.read_coordinates(source.obsm_key)
        return cells.replace(coordinates=coordinates)
    if source not in stored.last_input:
        stored.last_input.clear()
        stored.last_input[source] = _add_expression(stored, source, cells)
    cells = stored.last_input[source].replace(obs=cells.obs)
    for name, stage in pipeline.items():
        if isinstance(stage, SelectGenes):
            _check_gene_lists(name, stage, cells)
    return cells


def _add_expression(stored: StoredData, source: Input, cells: Cells) -> Cells:
    entry = stored.matrices[source.slot]
    matrix, factors = entry.read(), None
    if source.invert or source.counts:
        matrix, factors = _invert_input(stored, source, sparse.csr_matrix(matrix))
    expression = Expression.from_matrix(matrix)
    if has_counts := bool(source.counts) or (entry.is_counts and not source.invert):
        expression = replace(expression, totals=expression.sum_rows())
    numbers, is_present = np.zeros(len(entry.var_names), int), entry.var_indices >= 0
    numbers[entry.var_indices[is_present]] = np.flatnonzero(is_present) + 1
    lists = {
        name: np.append(False, mask)[numbers]
        for name, mask in stored.read_gene_lists().items()
        if is_present[mask].all()
    }
    return cells.replace(
        expression=expression,
        counts=expression if has_counts else None,
        var=pd.DataFrame(lists | {VAR_NUMBER: numbers}, entry.var_names),
        size_factors=factors,
        log_base=None if source.invert else source.base,
    )


def _invert_input(
    stored: StoredData, source: Input, matrix: sparse.csr_matrix
) -> tuple[sparse.csr_matrix, np.ndarray | None]:
    """Return the values before the transform, or the counts and the size factors."""
    if not source.counts:
        return _invert_matrix(source, matrix), None
    if source.counts is True:
        counts = _recover_counts(_invert_matrix(source, matrix))
    else:
        counts = sparse.csr_matrix(stored.matrices[source.counts].read())
    if counts is None or not np.array_equal(counts.indptr, matrix.indptr):
        raise ValueError(
            f"The stage 'input' cannot derive counts from {source.slot!r} with invert="
            f"{source.invert!r} and counts={source.counts!r}. Pass the slot of the raw counts."
        )
    # Each cell's values are one multiple of its counts, which its largest entries determine.
    largest = invert_values(source.invert, source.base, _reduce_rows(np.maximum, matrix))
    return counts, _reduce_rows(np.maximum, counts) / largest


def _check_gene_lists(name: str, stage: SelectGenes, cells: Cells) -> None:
    for parameter in ("genes", "include", "exclude"):
        if isinstance(genes := getattr(stage, parameter), str):
            missing = [] if cells.var is not None and genes in cells.var else [genes]
        else:
            missing = list(pd.Index(genes).difference(cells.var_names))
        # A published list of genes to exclude usually has some that were filtered out.
        if missing and (parameter != "exclude" or isinstance(genes, str) or {*missing} == {*genes}):
            raise ValueError(
                f"{parameter}= of the stage {name!r} names {quote_names(missing)}, which the input "
                "lacks. Use names of var_names, or 'var.COLUMN' for a Boolean column."
            )


def iterate_inputs(stored: StoredData) -> Iterator[Input]:
    """Yield the possible inputs, first those from which the most stages can be rerun.

    Only a matrix with all genes allows the gene selection to be rerun. A normalised matrix
    precedes its counts, since it determines the normalisation.
    """
    matrices = stored.matrices
    slots = sorted(matrices, key=lambda slot: -len(matrices[slot].var_names))
    for gene_count in dict.fromkeys(len(matrices[slot].var_names) for slot in slots):
        group = [slot for slot in slots if len(matrices[slot].var_names) == gene_count]
        count_slots = [slot for slot in group if matrices[slot].is_counts]
        for slot in group:
            if slot not in count_slots and (source := _infer_inversion(stored, slot, count_slots)):
                yield source
        yield from map(Input, count_slots)
    base = None if stored.log_base in (None, math.e) else stored.log_base
    yield from (Input(slot, base=base) for slot in slots if not matrices[slot].is_counts)


def _infer_inversion(stored: StoredData, slot: str, count_slots: list[str]) -> Input | None:
    """Return the input that makes the leading cells of ``slot`` proportional to counts."""
    if (sample := stored.matrices[slot].sample) is None:
        return None
    bases = dict.fromkeys(
        None if base == math.e else base for base in (stored.log_base, None, 2.0, 10.0)
    )
    sources = [Input(slot, "log1p", base) for base in bases]
    sources += [Input(slot), Input(slot, "sqrt"), Input(slot, "arcsinh")]
    with np.errstate(over="ignore", invalid="ignore"):
        inverted = {source: _invert_matrix(source, sample) for source in sources}
        for count_slot in count_slots:
            counts = stored.matrices[count_slot].sample
            for source, values in inverted.items():
                if counts is not None and _is_proportional(counts, values):
                    return source.replace(counts=count_slot)
        matches = (source for source in sources if _recover_counts(inverted[source]) is not None)
        return next((source.replace(counts=True) for source in matches), None)


def _invert_matrix(source: Input, matrix: sparse.csr_matrix) -> sparse.csr_matrix:
    return _replace_entries(matrix, invert_values(source.invert, source.base, matrix.data))


def _is_proportional(counts: sparse.csr_matrix, normalized: sparse.csr_matrix) -> bool:
    if not np.array_equal(counts.indptr, normalized.indptr):
        return False
    factors = _reduce_rows(np.maximum, normalized) / _reduce_rows(np.maximum, counts)
    expected = counts.data * np.repeat(factors, np.diff(counts.indptr))
    return bool(np.isfinite(factors).all()) and is_close(expected, normalized.data)


def _recover_counts(normalized: sparse.csr_matrix) -> sparse.csr_matrix | None:
    """Return the values as multiples of each cell's smallest, if those are whole numbers."""
    multiples = np.repeat(_reduce_rows(np.minimum, normalized), np.diff(normalized.indptr))
    np.divide(normalized.data, multiples, out=multiples)
    counts = np.rint(multiples)
    multiples /= counts
    is_integral = is_close(np.array([multiples.min(initial=1), multiples.max(initial=1)]), 1)
    return _replace_entries(normalized, counts) if is_integral else None


def _replace_entries(matrix: sparse.csr_matrix, values: np.ndarray) -> sparse.csr_matrix:
    return sparse.csr_matrix((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _reduce_rows(operation: np.ufunc, matrix: sparse.csr_matrix) -> np.ndarray:
    """Reduce each row's stored entries, or return 1. scipy would sort the indices in place."""
    values, is_filled = np.ones(matrix.shape[0], matrix.dtype), np.diff(matrix.indptr) > 0
    values[is_filled] = operation.reduceat(matrix.data, matrix.indptr[:-1][is_filled])
    return values
