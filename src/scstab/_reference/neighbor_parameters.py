"""Complete stated neighbour parameters, and list the representations that a fit may search."""

import re

import numpy as np

from .._core.labels import Labels
from .._core.messages import quote_names
from .._core.recipe import NEIGHBOR_PARAMETERS, Parameter, Parameters, RepresentationShape
from .._core.states import Source
from ..metrics._contingency import ContingencyTable
from .inputs import ClusteringInputs
from .thresholds import THRESHOLDS

_NOT_COORDINATES = re.compile("^_|knn|indices|distances", re.IGNORECASE)
_COMPUTED_BEFORE_CLUSTERING = re.compile("^X$|pca|harmony|lsi|svd|scvi|spectral", re.IGNORECASE)
_SAMPLED_CELL_COUNT = 2_000


def mark_assumed(parameters: Parameters) -> Parameters:
    """Return ``parameters`` with every source but ``stated`` changed to ``assumed``."""
    return {
        name: Parameter(value, source if source == Source.STATED else Source.ASSUMED)
        for name, (value, source) in parameters.items()
    }


def get_default_neighbor_parameters(inputs: ClusteringInputs) -> Parameters:
    """Return those of the default graph, or else defaults on the only representation, if any."""
    if inputs.stored_graphs and not (graph := inputs.stored_graphs[0]).fixed_reason:
        return {name: parameter for name, parameter in graph.parameters.items() if name != "obsp"}
    names = [
        name for name in inputs.clusterable_representations if name != "X"
    ] or inputs.clusterable_representations
    if len(names) != 1:
        return {}
    return _fill_defaults(inputs, {"use_rep": Parameter(names[0], Source.ASSUMED)})


def complete_neighbor_parameters(inputs: ClusteringInputs, stated: Parameters) -> Parameters:
    """Return ``stated``, completed from the default graph."""
    defaults = mark_assumed(get_default_neighbor_parameters(inputs))
    parameters = defaults | stated
    if "use_rep" not in parameters:
        raise ValueError(
            "No stored graph identifies the representation that was clustered. Pass use_rep=, "
            f"one of {quote_names(inputs.widths)}."
        )
    if (
        defaults
        and parameters["use_rep"].value != defaults["use_rep"].value
        and "n_pcs" not in stated
    ):
        del parameters["n_pcs"]
    return _fill_defaults(inputs, parameters)


def _fill_defaults(inputs: ClusteringInputs, parameters: Parameters) -> Parameters:
    n_pcs = parameters["n_pcs"].value if "n_pcs" in parameters else None
    width = inputs.read_coordinates(parameters["use_rep"].value, n_pcs).shape[1]
    _validate_n_neighbors(inputs, parameters)
    values = {"n_pcs": width, "metric": "euclidean", "n_neighbors": min(15, inputs.n_cells)}
    defaults = {name: Parameter(value, Source.ASSUMED) for name, value in values.items()}
    return defaults | {name: parameters[name] for name in NEIGHBOR_PARAMETERS if name in parameters}


def _validate_n_neighbors(inputs: ClusteringInputs, parameters: Parameters) -> None:
    if "n_neighbors" in parameters and parameters["n_neighbors"].value > inputs.n_cells:
        raise ValueError(
            f"n_neighbors must be between 2 and the number of cells, {inputs.n_cells}."
        )


def list_searchable_representations(
    inputs: ClusteringInputs, labels: Labels, stated: Parameters
) -> dict[str, RepresentationShape]:
    """Return the stated representation, or all that may have been clustered, with PCA first."""
    _validate_n_neighbors(inputs, stated)
    if "use_rep" in stated:
        names = [stated["use_rep"].value]
    else:
        names = [
            name
            for name in inputs.clusterable_representations
            if _may_be_clustered(inputs, name, labels)
        ]
    shapes, errors = {}, []
    for name in sorted(names, key=lambda name: name not in ("X_pca", "pca")):
        try:
            if "n_pcs" in stated:
                inputs.read_coordinates(name, stated["n_pcs"].value)
            coordinates = inputs.read_coordinates(name, None)
        except ValueError as error:  # It has too few columns, or values that are not finite.
            errors.append(error)
        else:
            is_ordered = name != "X" and inputs.has_ordered_columns(name, coordinates)
            shapes[name] = RepresentationShape(coordinates.shape[1], is_ordered)
    if errors and not shapes:
        raise errors[0]
    return shapes


def _may_be_clustered(inputs: ClusteringInputs, name: str, labels: Labels) -> bool:
    """Exclude 2D embeddings, and matrices derived from the labels such as soft memberships."""
    if _NOT_COORDINATES.search(name):
        return False
    if _COMPUTED_BEFORE_CLUSTERING.search(name):
        return True
    if inputs.widths[name] <= 2:
        return False
    cells = np.flatnonzero(labels.codes >= 0)
    cells = cells[:: max(1, len(cells) // _SAMPLED_CELL_COUNT)]
    rows, codes = inputs.read_rows(name, cells), labels.codes[cells]
    if rows.shape[1] != codes.max() + 1 and rows.min() < 0:
        return True
    return not any(
        ContingencyTable(codes, columns).ari() > THRESHOLDS.max_membership_ari
        for columns in (rows.argmax(axis=1), rows.argmin(axis=1))
    )
