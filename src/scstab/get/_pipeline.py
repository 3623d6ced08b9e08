"""How the labels were made: the pipeline, and its flat view."""

from dataclasses import replace

import pandas as pd
from anndata import AnnData

from .._core.states import ResultType
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import read_clustering_inputs
from .._io.entries import find_result_key, list_matching_keys
from .._io.references import load_reference
from .._io.results import read_result
from .._io.slots import check_anndata
from .._results.tables import build_recipe_table
from .._summary.result import open_result
from ..stages._pipeline import Pipeline
from ..tl._preprocessing import resolve_preprocessing
from ..tl._recipe import resolve_reference_name
from ..tl._steps import prepare_subclusterers, resolve_published_reference
from ._metadata import attach_metadata


@accept_accessors
def pipeline(adata: AnnData, key: SlotKey | None = None, *, n_jobs: int | None = None) -> Pipeline:
    """The stages that made the labels, as a value that prints as code.

    This is the pipeline that you stated, or else that of a current result. Otherwise it is
    inferred, and nothing is written. Correct it with :meth:`~scstab.Pipeline.replace`, and
    pass it to a tool as ``pipeline=``.

    Parameters
    ----------
    adata
        The clustered cells.
    key
        A result's key, or the column of the labels. It may be left out when there is only one.
    n_jobs
        For the inference. By default every usable core.

    Examples
    --------
    >>> import scstab
    >>> scstab.get.pipeline(scstab.datasets.blobs())
    Pipeline(
        input=Input(slot='layers.counts'),
        normalize=Normalize(target_sum=10000.0),
        transform=Transform(),
        pca=PCA(n_comps=10, n_genes=100),
        neighbors=Neighbors(n_pcs=10, use_rep='X_pca', obsp='connectivities'),
        cluster=Cluster(resolution=0.5),
    )
    """
    check_anndata(adata)
    name = key
    if list_matching_keys(adata, key, ResultType.STABILITY):
        result = read_result(adata, find_result_key(adata, key))
        stored, name = result.reference, result.reference.name
        saved = load_reference(adata, name, result.labels)
        is_current = not (result.staleness or (saved and saved.preprocessing.is_stated))
        if stored.custom_clustering or (is_current and "input" in stored.preprocessing.stages):
            return stored.pipeline
    inputs = read_clustering_inputs(adata, n_jobs)
    name = resolve_reference_name(adata, name, inputs)
    reference, dataset, _ = resolve_published_reference(adata, name, "auto", inputs)
    if not (reference.fixed_graph_reason or reference.preprocessing.is_stated):
        preprocessing = resolve_preprocessing(adata, reference, dataset)
        reference = replace(reference, preprocessing=preprocessing)
    return prepare_subclusterers(adata, reference, dataset)[0].pipeline


@accept_accessors
def recipe(adata: AnnData, key: SlotKey | None = None) -> pd.DataFrame:
    """The flat view of the :func:`pipeline`: each parameter's ``value`` and ``source``.

    The source is ``recorded`` by scanpy, ``inferred`` from stored values, ``fitted`` to the labels
    or the coordinates, ``stated`` by you, or ``assumed``. The preprocessing has rows if runs
    repeated it. A row ``induced_subgraph`` appears if the stored graph is that of a larger set of
    cells, ``alternatives`` names other columns that explain the labels equally well, ``n_edited``
    counts the cells that were edited by hand, and ``pipeline`` marks the standard pipeline.
    For labels that were made in steps, the index has a first level ``step``. The table is
    empty if no run used a recipe.
    """
    result = open_result(adata, key)
    return attach_metadata(build_recipe_table(result), result)
