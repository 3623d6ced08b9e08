"""The command's steps: check, read, score, write and print."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from anndata import AnnData

from .. import tl
from .._analyses.composition.analysis import Composition, CompositionOptions
from .._core.scanpy_calls import use_scanpy
from .._search.opening import open_grid_search
from .._summary.result import ResultSummary, open_result
from ..tl._labels import resolve_reference_name
from ..tl._perturb import resolve_key
from .checks import (
    check_columns,
    check_differential_expression,
    check_markers,
    check_paths,
    check_values,
)
from .console import print_summary
from .h5ad import open_adata
from .outputs import GRID_SEARCH_KEY, write_outputs
from .parser import (
    DESIGN_FLAGS,
    GRID_RECIPE_FLAGS,
    MARKER_FLAGS,
    RECIPE_FLAGS,
    parse_changes,
    select_options,
)

_RUN_FLAGS = ("perturbations", "pipeline", "embed", "snc", "name", "store", "random_state")


def run_job(options: Namespace) -> None:
    check_values(options)
    check_paths(options)
    with _open_demo() if options.demo else open_adata(options.file) as adata:
        check_columns(adata, options)
        if options.n_clusters is None:
            reference = resolve_reference_name(
                adata, options.reference or ("leiden" if options.demo else None)
            )
        else:
            _run_grid_search(adata, options, ["n_clusters", *GRID_RECIPE_FLAGS])
            reference = open_grid_search(adata, GRID_SEARCH_KEY).settings["column"]
        if options.markers:
            check_markers(adata, reference, options)
        if options.differential_expression:
            check_differential_expression(adata, reference, options)
        key = resolve_key(adata, reference, options.key_added)
        _run_tools(adata, reference, key, options)
        summary = _summarize_result(adata, key, options)
        print_summary(summary, options.out, write_outputs(summary, options))


def _summarize_result(adata: AnnData, key: str, options: Namespace) -> ResultSummary:
    design = select_options(options, DESIGN_FLAGS)
    return ResultSummary(
        adata,
        open_result(adata, key, annotation=options.annotation),
        sample=design.pop("sample"),
        qc=options.qc,
        options={Composition.name: CompositionOptions(**design)},
    )


@contextmanager
def _open_demo() -> Iterator[AnnData]:
    with use_scanpy() as sc:
        adata = sc.datasets.pbmc68k_reduced()
        sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    yield adata


def _run_tools(adata: AnnData, reference: str, key: str, options: Namespace) -> None:
    common_options = {"engine": options.engine, "n_jobs": options.n_jobs}
    recipe_options = select_options(options, RECIPE_FLAGS)
    recipe_options["random_state"] = options.reference_seed
    if options.restrict_to:
        recipe_options["restrict_to"] = (options.restrict_to[0], options.restrict_to[1:])
    is_stated = options.set_reference or any(value is not None for value in recipe_options.values())
    if is_stated and options.n_clusters is None:
        tl.set_reference(
            adata, reference, pipeline=options.pipeline, **recipe_options, **common_options
        )
    if options.vary:  # first, so that an unknown stage fails before any run
        tl.vary(
            adata,
            parse_changes(options.vary),
            reference,
            key_added=key,
            progress=_shows_progress(options),
            **select_options(options, ["name", "store", "random_state"]),
            **common_options,
        )
    tl.stability(
        adata,
        reference,
        key_added=key,
        progress=_shows_progress(options),
        **select_options(options, _RUN_FLAGS),
        **common_options,
    )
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
    flags = [*flags, "annotation", "engine", "random_state", "n_jobs"]
    tl.grid_search(
        adata,
        key_added=GRID_SEARCH_KEY,
        progress=_shows_progress(options),
        **select_options(options, flags),
    )


def _shows_progress(options: Namespace) -> bool:
    return sys.stderr.isatty() if options.progress is None else options.progress
