"""Reject invalid flags, paths and columns before any run."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from anndata import AnnData

from .._analyses.differential_expression.pseudobulk import PseudobulkTest
from .._analyses.markers.options import resolve_marker_options
from .._core.arguments import validate_choice, validate_list, validate_seed
from .._core.files import check_writable
from .._core.messages import ignore_duplicate_names
from .._core.threads import resolve_thread_count
from .._input.columns import read_labels, read_qc_column
from .._input.design import read_design, read_samples
from .._input.expression import (
    find_counts,
    map_gene_symbols,
    read_genes,
    read_var,
)
from .._input.representations import find_embedding_key
from ..tl._perturb import validate_name
from ..tl._stability import PERTURBATIONS
from ..tl._vary import validate_changes
from .outputs import check_replaceable, list_output_files
from .parser import DESIGN_FLAGS, format_flag, parse_changes, select_options

_PROBE_CELL_COUNT = 500


def check_values(options: Namespace) -> None:
    """Validate the options of ``stability``, which would do so only after the recipe check."""
    validate_perturbation = partial(validate_choice, choices=PERTURBATIONS)
    validate_list("--perturbations", options.perturbations, validate_perturbation)
    validate_seed(options.random_state)
    resolve_thread_count(options.n_jobs)
    if options.vary:
        validate_changes(parse_changes(options.vary))
    if options.name is not None:
        validate_name(options.name)


def check_paths(options: Namespace) -> None:
    directory = options.out
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"--out {directory} is a file. Name a directory.")
    if options.file is not None:
        _check_source(options.file, directory, list_output_files(options))
    check_replaceable(directory, list_output_files(options))
    try:
        check_writable(directory)
    except OSError as error:
        raise ValueError(
            f"Cannot write to {directory}: {error.strerror}. Choose another --out."
        ) from error


def _check_source(source: Path, directory: Path, file_names: list[str]) -> None:
    if not source.exists():
        raise ValueError(f"There is no file {source}.")
    is_output = any(
        (directory / name).exists() and (directory / name).samefile(source) for name in file_names
    )
    if is_output or directory.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"That would write over the input, {source}. Choose another --out.")


def check_columns(adata: AnnData, options: Namespace) -> None:
    for name in ("reference", "annotation"):
        if (column := getattr(options, name)) is not None:
            read_labels(adata, column, format_flag(name))
    if options.sample is not None:
        read_samples(adata, options.sample, "--sample")
    if options.basis is not None:
        find_embedding_key(adata, options.basis)
    for column in options.qc or ():
        read_qc_column(adata, column, "--qc")
    if options.condition is not None:
        read_design(adata, **select_options(options, DESIGN_FLAGS))


def check_differential_expression(adata: AnnData, reference: str, options: Namespace) -> None:
    source, counts = find_counts(adata, options.counts_layer)
    var, design = (
        read_var(adata, source),
        read_design(adata, **select_options(options, DESIGN_FLAGS)),
    )
    if options.gene_symbols is not None:
        map_gene_symbols(var, options.gene_symbols)
    tester = PseudobulkTest(counts, var.index, design)
    tester.check_testable(read_labels(adata, options.annotation or reference, "reference"))


def check_markers(adata: AnnData, reference: str, options: Namespace) -> None:
    labels = read_labels(adata, options.annotation or reference, "reference")
    columns = reference, options.annotation
    source = resolve_marker_options(
        adata, labels, columns, options.method, options.layer, options.use_raw
    ).source
    with ignore_duplicate_names():
        read_genes(adata[:_PROBE_CELL_COUNT], source)
    if options.gene_symbols is not None:
        map_gene_symbols(read_var(adata, source), options.gene_symbols)
