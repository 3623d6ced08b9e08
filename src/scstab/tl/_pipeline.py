"""Resolve the ``embed`` argument of the tools to what computes each run's coordinates."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from .._core.arguments import validate_list, validate_string
from .._core.arrays import load_into_memory
from .._core.errors import UnsupportedError
from .._core.recipe import Parameter
from .._core.states import Source
from .._input.preprocessing import read_preprocessing_inputs, read_stated_batches
from .._input.representations import read_coordinates
from .._perturbations.embedding import STORED_COORDINATES, Embedding
from .._preprocessing.inference import infer_harmony, infer_pipeline
from .._preprocessing.inputs import PreprocessingInputs, ValueKind
from .._preprocessing.pipeline import PCASteps, Pipeline
from .._runs.reference import PreprocessingRecord, Reference
from ._options import Options

type Embed = Callable[[AnnData], Any] | Literal["auto", "standard", "fixed"] | None

_EMBED_NAMES = ("auto", "standard", "fixed")
_EMBED_ADVICE = """Pass your own preprocessing as embed=, for example:

    def embed(adata):
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        return sc.pp.pca(adata.X)"""
_GENE_COUNT_ADVICE = (
    "Compute a representation for each number of genes, and pass their names as use_rep=."
)


def validate_embed(embed: object) -> None:
    if not (embed is None or callable(embed) or (isinstance(embed, str) and embed in _EMBED_NAMES)):
        raise TypeError(
            "embed must be a function of an AnnData, 'auto', 'fixed' or 'standard', not "
            f"{embed!r:.60}."
        )


def resolve_embedding(
    adata: AnnData, embed: Embed, reference: Reference, options: Options
) -> Embedding:
    """Return the embedding of the runs that perturb the cells."""
    if callable(embed):
        return Embedding(partial(embed))  # hashable by identity, even if embed is not
    if embed in (None, "fixed"):
        return STORED_COORDINATES
    if embed == "auto" and callable(options.engine):
        reason = "an engine function may read any slot (embed='standard' reruns the preprocessing)"
        return Embedding(None, PreprocessingRecord({}, reason))
    embedding = _infer_embedding(adata, reference, options)
    if embed == "standard" and embedding.embed is None:
        raise _create_error(reference, embedding, "be rerun", _EMBED_ADVICE)
    return embedding


def resolve_thinning_embedding(
    adata: AnnData, counts: AnnData, source_name: str, reference: Reference, options: Options
) -> Embedding:
    """Return the pipeline that starts from ``counts``, the matrix named ``source_name``."""
    inputs = read_preprocessing_inputs(adata)
    matrices = [
        matrix
        for matrix in inputs.matrices
        if matrix.kind != ValueKind.COUNTS or matrix.name == source_name
    ]
    embedding = _infer_embedding(adata, reference, options, inputs._replace(matrices=matrices))
    expression = embedding.embed.expression if isinstance(embedding.embed, Pipeline) else None
    goal = f"be rerun from the counts in {source_name}"
    if expression is None or not expression.is_counts:
        raise _create_error(reference, embedding, goal, _EMBED_ADVICE)
    # With more genes, the pipeline's counts were recovered from the log-normalised .raw.
    if expression.matrix.shape == counts.shape:
        totals = load_into_memory(counts.X) @ np.ones(counts.n_vars, np.float32)
        if not np.allclose(expression.totals, totals, rtol=1e-4):
            raise _create_error(reference, STORED_COORDINATES, goal, _EMBED_ADVICE)
    return embedding


def resolve_gene_count_embedding(
    adata: AnnData, max_gene_count: int, reference: Reference, options: Options
) -> Embedding:
    """Return the pipeline that can select up to ``max_gene_count`` genes."""
    embedding = _infer_embedding(adata, reference, options)
    steps = embedding.embed.pca if isinstance(embedding.embed, Pipeline) else None
    if not isinstance(steps, PCASteps) or not steps.can_select_genes:
        raise _create_error(reference, embedding, "select other genes", _GENE_COUNT_ADVICE)
    if max_gene_count > len(steps.gene_mask):
        raise ValueError(
            f"n_top_genes must be between 2 and {len(steps.gene_mask):,}, the number of genes from "
            f"which the reference's were selected, not {max_gene_count:,}."
        )
    return embedding


def select_harmony_step(adata: AnnData, embedding: Embedding) -> Embedding | None:
    """Return the embedding that reruns only Harmony, if ``embedding`` includes that step."""
    pipeline, record = embedding
    if not isinstance(pipeline, Pipeline) or pipeline.harmony is None or record is None:
        return None
    key = record.parameters["harmony_input"].value
    coordinates = read_coordinates(adata, key, pipeline.width)
    return Embedding(Pipeline(adata.n_obs, coordinates, pipeline.harmony), record)


def resolve_harmony_embedding(adata: AnnData, reference: Reference, options: Options) -> Embedding:
    embedding = select_harmony_step(adata, _infer_embedding(adata, reference, options))
    if embedding is None:
        raise UnsupportedError(
            f"integration_seed reruns Harmony, but {reference.recipe.use_rep!r} is not a Harmony "
            "correction of another .obsm entry that scstab can reproduce. If it is one, state its "
            "batch column with scstab.tl.set_reference(adata, reference, batch=...)."
        )
    return embedding


def add_stated_batch(
    adata: AnnData, reference: Reference, batch: str | Iterable[str] | None, n_jobs: int | None
) -> Reference:
    """Return ``reference`` with ``batch`` as a stated parameter, after a trial run of Harmony."""
    if not (names := validate_list("batch", batch, validate_string)):
        return reference
    columns, use_rep = read_stated_batches(adata, names), str(reference.recipe.use_rep)
    _, harmony = infer_harmony(read_preprocessing_inputs(adata), use_rep, columns, n_jobs)
    assert harmony is not None
    stated = {"batch": Parameter(harmony.batch_names, Source.STATED)}
    return replace(reference, parameters=reference.parameters | stated)


def _infer_embedding(
    adata: AnnData,
    reference: Reference,
    options: Options,
    inputs: PreprocessingInputs | None = None,
) -> Embedding:
    recipe, batch_names = reference.recipe, []
    if recipe.use_rep is None:
        return Embedding(None, PreprocessingRecord({}, "the clustered representation is unknown"))
    if recipe.batch is not None and reference.parameters["batch"].source == Source.STATED:
        is_column = recipe.batch in adata.obs.columns
        batch_names = [recipe.batch] if is_column else recipe.batch.split(", ")
    inferred = infer_pipeline(
        inputs or read_preprocessing_inputs(adata),
        recipe.use_rep,
        recipe.n_pcs,
        read_stated_batches(adata, batch_names),
        options.n_jobs,
    )
    return Embedding(inferred.pipeline, inferred.record)


def _create_error(reference: Reference, embedding: Embedding, goal: str, advice: str) -> ValueError:
    reason = embedding.record.fixed_reason if embedding.record else ""
    return ValueError(
        f"The preprocessing of {reference.name!r} cannot {goal}, because "
        f"{reason or 'it started from other values'}. {advice}"
    )
