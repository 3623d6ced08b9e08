"""Set up the standard pipeline, for labels that no clustering in the object explains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from anndata import AnnData

from .._core.errors import NextCallError, ToolCall
from .._core.states import Reproduction, Source
from .._execute.copies import copy_adata
from .._inference.stored import iterate_inputs, load_cells
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels
from .._input.preprocessing import read_stored_data
from .._io.commit import restore_on_error, save_coordinates, save_references
from .._io.references import encode_saved_reference, load_current_reference
from .._reference.context import InferenceContext, StatedRecipe
from .._reference.standard import fit_standard_recipe, list_standard_graphs
from .._runs.reference import Preprocessing
from ..stages import PCA, Normalize, Scale, SelectGenes, Stage, Transform
from ..stages._pipeline import Pipeline
from ._preprocessing import add_fingerprint

STANDARD_COORDINATES = "X_pca_standard"
_GENE_COUNT, _COMPONENT_COUNT = 2_000, 30


@contextmanager
def use_standard_pipeline(
    adata: AnnData, name: str, statement: StatedRecipe | None, n_jobs: int | None, *, copy: bool
) -> Iterator[AnnData]:
    """Yield ``adata``, or its copy, with the standard pipeline saved as that of ``name``.

    Without a ``statement``, one that is already saved is kept. An error undoes every change.
    """
    labels = read_labels(adata, name, "reference")
    saved = load_current_reference(adata, name, labels)
    if (
        statement is None
        and saved
        and not saved.is_standard
        and saved.reproduced != Reproduction.NO
    ):
        raise NextCallError(
            f"{name!r} has a saved pipeline of its own, and later calls would use the standard "
            "one in its place. To replace it:",
            ToolCall("set_reference", name, {"pipeline": "standard"}),
        )
    adata = copy_adata(adata, None) if copy else adata
    with restore_on_error(adata):
        if statement is not None or saved is None or not saved.is_standard:
            context = InferenceContext(
                read_clustering_inputs(adata, n_jobs), name, labels, statement
            )
            _save_standard_reference(adata, context)
        yield adata


def _save_standard_reference(adata: AnnData, context: InferenceContext) -> None:
    preprocessing = Preprocessing()
    if all(
        graph["use_rep"].value == STANDARD_COORDINATES for graph in list_standard_graphs(context)
    ):
        stages, coordinates = _run_standard_preprocessing(adata, context.name)
        save_coordinates(adata, STANDARD_COORDINATES, coordinates)
        preprocessing = add_fingerprint(adata, Preprocessing(stages))
        inputs = read_clustering_inputs(adata, context.inputs.n_jobs)
        context = InferenceContext(inputs, context.name, context.labels, context.statement)
    reference = replace(fit_standard_recipe(context).reference, preprocessing=preprocessing)
    save_references(adata, {context.name: encode_saved_reference(adata, reference)}, copy=False)


def _run_standard_preprocessing(adata: AnnData, name: str) -> tuple[Pipeline, np.ndarray]:
    """Return the stages that the least processed matrix still needs, and their coordinates."""
    stored = read_stored_data(adata)
    if (source := next(iterate_inputs(stored), None)) is None:
        raise ValueError(
            f"pipeline='standard' has nothing to cluster for {name!r}: the object has neither "
            "expression nor a representation. Store one in .obsm."
        )
    matrix = stored.matrices[source.slot]
    gene_count = len(matrix.var_names)
    stages: list[Stage] = []
    if source.counts or matrix.is_counts:
        stages += [Normalize(1e4), Transform()]
    if matrix.sample is not None:  # Values with a negative entry are scaled already.
        stages += [SelectGenes(_GENE_COUNT)] if gene_count > _GENE_COUNT else []
        stages.append(Scale(10))
    stages.append(PCA(min(_COMPONENT_COUNT, gene_count - 1, adata.n_obs - 1)))
    pipeline = Pipeline(input=source, **{stage.name: _mark_assumed(stage) for stage in stages})
    return pipeline, np.asarray(pipeline.apply(load_cells(stored, pipeline)).coordinates)


def _mark_assumed(stage: Stage) -> Stage:
    names = [name for name, value in stage.parameters.items() if value not in (None, ())]
    return replace(stage, sources=dict.fromkeys(names, Source.ASSUMED))
