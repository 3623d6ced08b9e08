"""Connect the tools to ``_reference``, which does not read the AnnData itself.

A tool that makes several of these calls passes the same ``inputs`` to each, so that the object is
read, and its graphs are identified, only once.
"""

from anndata import AnnData

from .._core.errors import UnsupportedError
from .._core.recipe import GRAPH_PARAMETERS, Parameters, Restriction
from .._execute.engines import EngineChoice
from .._input.clustering import list_saved_representations, read_clustering_inputs
from .._input.columns import read_labels, restrict_labels
from .._io.references import load_current_reference
from .._reference.context import InferenceContext, StatedRecipe, complete_neighbor_parameters
from .._reference.inputs import ClusteringInputs
from .._reference.recover import (
    ResolvedRecipe,
    find_default_reference,
    recover_recipe,
    resolve_recipe,
)
from .._runs.reference import Reference


def resolve_reference_name(
    adata: AnnData, reference: str | None, inputs: ClusteringInputs | None = None
) -> str:
    if reference is not None:
        return reference
    return find_default_reference(inputs or read_clustering_inputs(adata))


def resolve_reference(
    adata: AnnData,
    name: str,
    engine: EngineChoice,
    n_jobs: int | None,
    *,
    restrict_to: Restriction | None = None,
    inputs: ClusteringInputs | None = None,
) -> ResolvedRecipe:
    """Return the checked recipe of ``name``. ``restrict_to`` is as in ``set_reference``."""
    labels = read_labels(adata, name, "reference")
    inputs = inputs or read_clustering_inputs(adata, n_jobs)
    saved = load_current_reference(adata, name, labels)
    reject_steps(name, saved)
    if restrict_to is not None and (saved is None or saved.restrict_to != restrict_to):
        labels = restrict_labels(adata, labels, restrict_to)
        statement = StatedRecipe({}, restrict_to=restrict_to)
        return recover_recipe(InferenceContext(inputs, name, labels, statement), engine)
    return resolve_recipe(inputs, name, labels, saved, engine)


def reject_steps(name: str, saved: Reference | None) -> None:
    if saved is not None and saved.steps:
        raise ValueError(
            f"{name!r} is not one clustering: each label stands for one or several clusters or "
            f"subclusters. Pass the column of a single step, such as {saved.root.name!r}."
        )


def list_candidate_representations(
    adata: AnnData, inputs: ClusteringInputs | None = None
) -> set[str]:
    """Return the representations of the stored graphs and of the saved recipes."""
    inputs = inputs or read_clustering_inputs(adata)
    names = {
        graph.parameters["use_rep"].value
        for graph in inputs.stored_graphs
        if not graph.fixed_reason
    }
    return (names | list_saved_representations(adata)).intersection(inputs.widths)


def resolve_neighbor_parameters(adata: AnnData, stated: Parameters) -> Parameters:
    """Return the stated representation, metric and k, completed from the default graph."""
    return complete_neighbor_parameters(read_clustering_inputs(adata), stated)


def resolve_knn_parameters(adata: AnnData, stated: Parameters) -> Parameters:
    """Return all parameters that are needed to build a graph of the default graph's kind."""
    inputs = read_clustering_inputs(adata)
    parameters = {}
    if inputs.stored_graphs:
        graph = inputs.stored_graphs[0]
        if graph.fixed_reason and "use_rep" not in stated:
            key = graph.parameters["obsp"].value
            raise UnsupportedError(
                f"obsp[{key!r}] is not a plain kNN graph: {graph.fixed_reason}. "
                "Pass use_rep= to sweep a plain kNN graph instead."
            )
        parameters = {
            name: graph.parameters[name] for name in GRAPH_PARAMETERS if name in graph.parameters
        }
    return complete_neighbor_parameters(inputs, stated) | parameters
