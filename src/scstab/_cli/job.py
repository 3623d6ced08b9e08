"""The command's steps: reject invalid flags, paths and columns, then score, write and print."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from anndata import AnnData

from .. import tl
from .._analyses.composition.analysis import Composition, CompositionOptions
from .._analyses.differential_expression.pseudobulk import PseudobulkTest
from .._analyses.markers.options import resolve_marker_options
from .._core.arguments import validate_choice, validate_list, validate_seed
from .._core.files import check_writable
from .._core.libraries import use_scanpy
from .._core.messages import ignore_duplicate_names
from .._core.threads import resolve_thread_count
from .._input.columns import read_labels, read_qc_column
from .._input.design import read_design, read_samples
from .._input.expression import find_counts, map_gene_symbols, read_genes, read_var
from .._input.representations import find_embedding_key
from .._search.opening import open_grid_search
from .._summary.result import ResultSummary, open_result
from ..tl._labels import resolve_reference_name
from ..tl._perturb import resolve_key, validate_name
from ..tl._stability import PERTURBATIONS
from ..tl._vary import validate_changes
from .h5ad import open_adata
from .outputs import (
    GRID_SEARCH_KEY,
    check_replaceable,
    list_output_files,
    print_summary,
    write_outputs,
)
from .parser import (
    DESIGN_FLAGS,
    GRID_RECIPE_FLAGS,
    MARKER_FLAGS,
    RECIPE_FLAGS,
    format_flag,
    parse_changes,
    select_options,
)

_PROBE_CELL_COUNT = 500
_RUN_FLAGS = ("name", "store", "random_state", "engine", "n_jobs")


def run_job(options: Namespace) -> None:
    _check_values(options)
    _check_paths(options)
    with _open_demo() if options.demo else open_adata(options.file) as adata:
        _check_columns(adata, options)
        if options.n_clusters is None:
            name = options.reference or ("leiden" if options.demo else None)
            reference = resolve_reference_name(adata, name)
        else:
            _run_grid_search(adata, options, ["n_clusters", *GRID_RECIPE_FLAGS])
            reference = open_grid_search(adata, GRID_SEARCH_KEY).settings["column"]
        if options.markers:
            _check_markers(adata, reference, options)
        if options.differential_expression:
            _check_differential_expression(adata, reference, options)
        key = resolve_key(adata, reference, options.key_added)
        _run_tools(adata, reference, key, options)
        design = select_options(options, DESIGN_FLAGS)
        sample = design.pop("sample")
        result = open_result(adata, key, annotation=options.annotation)
        composition = {Composition.name: CompositionOptions(**design)}
        summary = ResultSummary(adata, result, sample=sample, qc=options.qc, options=composition)
        print_summary(summary, options.out, write_outputs(summary, options))


@contextmanager
def _open_demo() -> Iterator[AnnData]:
    with use_scanpy() as sc:
        adata = sc.datasets.pbmc68k_reduced()
        sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    yield adata


def _run_tools(adata: AnnData, reference: str, key: str, options: Namespace) -> None:
    recipe_options = select_options(options, RECIPE_FLAGS)
    recipe_options["random_state"] = options.reference_seed
    if options.restrict_to:
        recipe_options["restrict_to"] = (options.restrict_to[0], options.restrict_to[1:])
    is_stated = options.set_reference or any(value is not None for value in recipe_options.values())
    if is_stated and options.n_clusters is None:
        recipe_options |= select_options(options, ["pipeline", "engine", "n_jobs"])
        tl.set_reference(adata, reference, **recipe_options)
    run_options = select_options(options, _RUN_FLAGS)
    run_options |= {"key_added": key, "progress": _shows_progress(options)}
    if options.vary:  # first, so that an unknown stage fails before any run
        tl.vary(adata, parse_changes(options.vary), reference, **run_options)
    run_options |= select_options(options, ["perturbations", "pipeline", "embed", "snc"])
    tl.stability(adata, reference, **run_options)
    if options.markers:
        tl.markers(adata, key, **select_options(options, [*MARKER_FLAGS, "annotation", "n_jobs"]))
    if options.differential_expression:
        flags = [*DESIGN_FLAGS, "annotation", "gene_symbols", "n_jobs"]
        tl.differential_expression(
            adata, key, layer=options.counts_layer, **select_options(options, flags)
        )
    if options.grid_search and options.n_clusters is None:
        _run_grid_search(adata, options, ["use_rep", "metric"])


def _run_grid_search(adata: AnnData, options: Namespace, flags: list[str]) -> None:
    settings = select_options(options, [*flags, "annotation", "engine", "random_state", "n_jobs"])
    tl.grid_search(adata, key_added=GRID_SEARCH_KEY, progress=_shows_progress(options), **settings)


def _shows_progress(options: Namespace) -> bool:
    return sys.stderr.isatty() if options.progress is None else options.progress


def _check_values(options: Namespace) -> None:
    """Validate the options of ``stability``, which would do so only after the recipe check."""
    validate_perturbation = partial(validate_choice, choices=PERTURBATIONS)
    validate_list("--perturbations", options.perturbations, validate_perturbation)
    validate_seed(options.random_state)
    resolve_thread_count(options.n_jobs)
    if options.vary:
        validate_changes(parse_changes(options.vary))
    if options.name is not None:
        validate_name(options.name)


def _check_paths(options: Namespace) -> None:
    source, directory, file_names = options.file, options.out, list_output_files(options)
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"--out {directory} is a file. Name a directory.")
    if source is not None:
        if not source.exists():
            raise ValueError(f"There is no file {source}.")
        paths = (directory / name for name in file_names)
        is_output = any(path.exists() and path.samefile(source) for path in paths)
        if is_output or directory.resolve().is_relative_to(source.resolve()):
            raise ValueError(f"That would write over the input, {source}. Choose another --out.")
    check_replaceable(directory, file_names)
    try:
        check_writable(directory)
    except OSError as error:
        raise ValueError(
            f"Cannot write to {directory}: {error.strerror}. Choose another --out."
        ) from error


def _check_columns(adata: AnnData, options: Namespace) -> None:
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


def _check_differential_expression(adata: AnnData, reference: str, options: Namespace) -> None:
    source, counts = find_counts(adata, options.counts_layer)
    var = read_var(adata, source)
    design = read_design(adata, **select_options(options, DESIGN_FLAGS))
    if options.gene_symbols is not None:
        map_gene_symbols(var, options.gene_symbols)
    tester = PseudobulkTest(counts, var.index, design)
    tester.check_testable(read_labels(adata, options.annotation or reference, "reference"))


def _check_markers(adata: AnnData, reference: str, options: Namespace) -> None:
    labels = read_labels(adata, options.annotation or reference, "reference")
    columns = reference, options.annotation
    source = resolve_marker_options(
        adata, labels, columns, options.method, options.layer, options.use_raw
    ).source
    with ignore_duplicate_names():
        read_genes(adata[:_PROBE_CELL_COUNT], source)
    if options.gene_symbols is not None:
        map_gene_symbols(read_var(adata, source), options.gene_symbols)
