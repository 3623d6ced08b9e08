"""One column's labels, with the stored graphs and stated parameters that constrain its recipe."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._core.arguments import (
    validate_choice,
    validate_integer,
    validate_list,
    validate_metric,
    validate_positive,
    validate_seed,
    validate_string,
)
from .._core.labels import Labels
from .._core.messages import quote_names
from .._core.recipe import (
    NEIGHBOR_PARAMETERS,
    Parameter,
    Parameters,
    Recipe,
    Restriction,
    build_recipe,
    make_parameters,
    mark_assumed,
)
from .._core.states import Source
from .graphs import FOREIGN_GRAPH_REASON
from .inputs import ClusteringInputs, StoredGraph
from .records import Record
from .statistics import LabelledGraph

_UNASSIGNED_LABELS = ("-1", "singleton")
"""SnapATAC2, PhenoGraph and Seurat pool the cells of all tiny clusters under one such label."""
_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "resolution": validate_positive,
    "algorithm": partial(validate_choice, choices=("leiden", "louvain")),
    "flavor": partial(validate_choice, choices=("igraph", "leidenalg", "networkit")),
    "n_iterations": lambda name, value: -1 if value == -1 else validate_integer(name, value),
    "use_weights": lambda _, value: bool(value),
    "random_state": lambda _, value: validate_seed(value),
    "obsp": validate_string,
    "use_rep": validate_string,
    "n_pcs": validate_integer,
    "n_neighbors": partial(validate_integer, lowest=2),
    "metric": validate_metric,
}


class StatedRecipe(NamedTuple):
    """The arguments of ``set_reference``."""

    parameters: Parameters
    neighbors_key: str | None = None
    restrict_to: Restriction | None = None

    @property
    def names_graph(self) -> bool:
        return self.neighbors_key is not None or "obsp" in self.parameters


def validate_stated_parameters(**values: Any) -> Parameters:
    """Return the validated ``values``, omitting those that are ``None``."""
    return {
        name: Parameter(_VALIDATORS[name](name, value), Source.STATED)
        for name, value in values.items()
        if value is not None
    }


def validate_restriction(restrict_to: Any) -> Restriction | None:
    if restrict_to is None:
        return None
    if isinstance(restrict_to, str) or len(restrict_to) != 2:
        raise ValueError("restrict_to must be (column, categories), as in ('leiden', ['0', '3']).")
    return restrict_to[0], validate_list("restrict_to", restrict_to[1], lambda _, label: str(label))


class InferenceContext:
    """``statement`` is ``None`` unless the user called ``set_reference``.

    With a statement the closest recipe is accepted even if it does not reproduce the labels,
    unless ``requires_fit``. With ``allows_steps`` the labels may merge the recipe's clusters.
    """

    def __init__(
        self,
        inputs: ClusteringInputs,
        name: str,
        labels: Labels,
        statement: StatedRecipe | None = None,
        *,
        requires_fit: bool = False,
        allows_steps: bool = False,
    ) -> None:
        self.requires_fit, self.allows_steps = requires_fit or statement is None, allows_steps
        self.inputs, self.name, self.labels = inputs, name, labels
        self.is_stated, self.statement = statement is not None, statement or StatedRecipe({})
        self.stated, self.restrict_to = self.statement.parameters, self.statement.restrict_to
        _validate_n_neighbors(inputs, self.stated)
        self.graphs = _list_allowed_graphs(inputs, self.statement)
        self._labelled_graphs: dict[str | None, LabelledGraph] = {}
        # scanpy assigns every cell, so in a column with its record "-1" is a renamed cluster.
        if self.restrict_to is None and name not in inputs.clustering_records:
            clusters = [label for label in labels.order if label not in _UNASSIGNED_LABELS]
            if 0 < len(clusters) < len(labels.order) and all(map(str.isdecimal, clusters)):
                self.restrict_to = (name, clusters)
                self.labels = labels.restrict(labels.isin(clusters))

    def merge_parameters(self, record: Record) -> Parameters:
        """Return the parameters of ``record``, overridden by the stated ones."""
        algorithm = self.stated.get("algorithm", record.parameters["algorithm"]).value
        if algorithm == record.recipe.algorithm:
            return record.parameters | self.stated
        return record.parameters | record.convention.get_algorithm_defaults(algorithm) | self.stated

    def get_labelled_graph(self, recipe: Recipe) -> LabelledGraph:
        """Return the labels on ``recipe``'s stored graph. Candidates share it, and its reruns."""
        if recipe.obsp not in self._labelled_graphs:
            # Cells without a label were most likely clustered with the others.
            clustered_mask = (self.labels.codes >= 0) | (self.restrict_to is None)
            dataset = self.inputs.make_dataset(recipe, clustered_mask)
            self._labelled_graphs[recipe.obsp] = LabelledGraph(self.labels, dataset)
        return self._labelled_graphs[recipe.obsp]


def _list_allowed_graphs(inputs: ClusteringInputs, statement: StatedRecipe) -> list[StoredGraph]:
    """Return the stored graphs that agree with ``statement``."""
    parameters, graphs = statement.parameters, inputs.stored_graphs
    stated = {name: parameters[name] for name in NEIGHBOR_PARAMETERS if name in parameters}

    def matches_statement(graph: StoredGraph) -> bool:
        return all(
            not graph.fixed_reason and graph.parameters[name].value == value
            for name, (value, _) in stated.items()
        )

    if not statement.names_graph:
        return list(filter(matches_statement, graphs))
    if statement.neighbors_key is None:
        argument, key = "obsp", parameters["obsp"].value
        unidentified = StoredGraph({"obsp": parameters["obsp"]}, fixed_reason=FOREIGN_GRAPH_REASON)
        choices = dict.fromkeys(inputs.graphs, unidentified)
        choices |= {graph.parameters["obsp"].value: graph for graph in graphs}
    else:
        argument, key = "neighbors_key", statement.neighbors_key
        choices = {graph.neighbors_key: graph for graph in graphs if graph.neighbors_key}
    if (graph := choices.get(key)) is None:
        raise ValueError(
            f"{argument}={key!r} is not a stored graph. Choose from {quote_names(choices)}."
        )
    recipe = build_recipe(graph.parameters)
    parameters = graph.parameters | make_parameters(Source.STATED, obsp=recipe.obsp)
    if graph.fixed_reason and stated:
        parameters |= complete_neighbor_parameters(inputs, stated)
    elif not matches_statement(graph):
        actual = ", ".join(f"{name}={recipe[name]!r}" for name in NEIGHBOR_PARAMETERS)
        raise ValueError(
            f"That graph was built with {actual}. Omit {argument}= to have one built as stated."
        )
    return [graph._replace(parameters=parameters)]


def get_default_neighbor_parameters(inputs: ClusteringInputs) -> Parameters:
    """Return those of the default graph, or else defaults on the only representation, if any."""
    if inputs.stored_graphs and not inputs.stored_graphs[0].fixed_reason:
        return inputs.stored_graphs[0].build_parameters
    names = inputs.clusterable_representations
    names = [name for name in names if name != "X"] or names
    if len(names) != 1:
        return {}
    return _fill_defaults(inputs, make_parameters(Source.ASSUMED, use_rep=names[0]))


def complete_neighbor_parameters(inputs: ClusteringInputs, stated: Parameters) -> Parameters:
    """Return ``stated``, completed from the default graph."""
    _validate_n_neighbors(inputs, stated)
    defaults = mark_assumed(get_default_neighbor_parameters(inputs))
    if not defaults and "use_rep" not in stated:
        raise ValueError(
            "No stored graph identifies the representation that was clustered. Pass use_rep=, "
            f"one of {quote_names(inputs.widths)}."
        )
    if defaults and (defaults | stated)["use_rep"].value != defaults["use_rep"].value:
        del defaults["n_pcs"]
    return _fill_defaults(inputs, defaults | stated)


def _fill_defaults(inputs: ClusteringInputs, parameters: Parameters) -> Parameters:
    recipe = build_recipe(parameters)
    width = inputs.read_coordinates(str(recipe.use_rep), recipe.n_pcs).shape[1]
    values = {"n_pcs": width, "metric": "euclidean", "n_neighbors": min(15, inputs.n_cells)}
    known = {name: parameters[name] for name in NEIGHBOR_PARAMETERS if name in parameters}
    return make_parameters(Source.ASSUMED, **values) | known


def _validate_n_neighbors(inputs: ClusteringInputs, stated: Parameters) -> None:
    if "n_neighbors" in stated and stated["n_neighbors"].value > inputs.n_cells:
        raise ValueError(
            f"n_neighbors must be between 2 and the number of cells, {inputs.n_cells}."
        )
