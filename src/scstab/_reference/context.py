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
)
from .._core.states import Source
from .._execute.dataset import Dataset
from .graphs import make_foreign_graph
from .inputs import ClusteringInputs, StoredGraph
from .records import UNASSIGNED_LABELS, Record, mark_assumed
from .statistics import LabelledGraph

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
        self.allows_steps = allows_steps
        self.requires_fit = requires_fit or statement is None
        self.inputs, self.name, self.labels = inputs, name, labels
        self.is_stated, self.statement = statement is not None, statement or StatedRecipe({})
        self.stated, self.restrict_to = self.statement.parameters, self.statement.restrict_to
        _validate_n_neighbors(inputs, self.stated)
        self.graphs = _list_allowed_graphs(inputs, self.statement)
        self._datasets: dict[str | None, Dataset] = {}
        self._labelled_graphs: dict[tuple[str | None, bool, bool], LabelledGraph] = {}
        # scanpy assigns every cell, so in a column with its record "-1" is a renamed cluster.
        if self.restrict_to is None and name not in inputs.clustering_records:
            self._exclude_unassigned_cells()

    def _exclude_unassigned_cells(self) -> None:
        clusters = [label for label in self.labels.order if label not in UNASSIGNED_LABELS]
        if 0 < len(clusters) < len(self.labels.order) and all(map(str.isdecimal, clusters)):
            self.restrict_to = (self.name, clusters)
            self.labels = self.labels.restrict(self.labels.to_categorical().isin(clusters))

    def merge_parameters(self, record: Record) -> Parameters:
        """Return the parameters of ``record``, overridden by the stated ones."""
        algorithm = self.stated.get("algorithm", record.parameters["algorithm"]).value
        if algorithm == record.parameters["algorithm"].value:
            return record.parameters | self.stated
        return record.parameters | record.convention.get_algorithm_defaults(algorithm) | self.stated

    def get_labelled_graph(self, recipe: Recipe) -> LabelledGraph:
        """Return the labels on ``recipe``'s stored graph. Candidates share it, and its reruns."""
        if recipe.obsp not in self._datasets:
            # Cells without a label were most likely clustered with the others.
            clustered_mask = (self.labels.codes >= 0) | (self.restrict_to is None)
            self._datasets[recipe.obsp] = self.inputs.make_dataset(recipe, clustered_mask)
        return self._labelled_graphs.setdefault(
            (recipe.obsp, recipe.use_weights, recipe.self_loops),
            LabelledGraph(self.labels, recipe, self._datasets[recipe.obsp]),
        )


def _list_allowed_graphs(inputs: ClusteringInputs, statement: StatedRecipe) -> list[StoredGraph]:
    """Return the stored graphs that agree with ``statement``."""
    stated = {
        name: parameter
        for name, parameter in statement.parameters.items()
        if name in NEIGHBOR_PARAMETERS
    }

    def matches_statement(graph: StoredGraph) -> bool:
        return not graph.fixed_reason and all(
            graph.parameters[name].value == stated[name].value for name in stated
        )

    if not statement.names_graph:
        return [graph for graph in inputs.stored_graphs if not stated or matches_statement(graph)]
    if statement.neighbors_key is None:
        argument, key = "obsp", statement.parameters["obsp"].value
        choices = {obsp: make_foreign_graph(obsp) for obsp in inputs.graphs}
        choices |= {graph.parameters["obsp"].value: graph for graph in inputs.stored_graphs}
    else:
        argument, key = "neighbors_key", statement.neighbors_key
        choices = {
            graph.neighbors_key: graph for graph in inputs.stored_graphs if graph.neighbors_key
        }
    if key not in choices:
        raise ValueError(
            f"{argument}={key!r} is not a stored graph. Choose from {quote_names(choices)}."
        )
    graph = choices[key]
    parameters = graph.parameters | {
        "obsp": Parameter(graph.parameters["obsp"].value, Source.STATED)
    }
    if graph.fixed_reason and stated:
        parameters |= complete_neighbor_parameters(inputs, stated)
    elif stated and not matches_statement(graph):
        actual = ", ".join(
            f"{name}={graph.parameters[name].value!r}" for name in NEIGHBOR_PARAMETERS
        )
        raise ValueError(
            f"That graph was built with {actual}. Omit {argument}= to have one built as stated."
        )
    return [graph._replace(parameters=parameters)]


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
    _validate_n_neighbors(inputs, stated)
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
    values = {"n_pcs": width, "metric": "euclidean", "n_neighbors": min(15, inputs.n_cells)}
    defaults = {name: Parameter(value, Source.ASSUMED) for name, value in values.items()}
    return defaults | {name: parameters[name] for name in NEIGHBOR_PARAMETERS if name in parameters}


def _validate_n_neighbors(inputs: ClusteringInputs, stated: Parameters) -> None:
    if "n_neighbors" in stated and stated["n_neighbors"].value > inputs.n_cells:
        raise ValueError(
            f"n_neighbors must be between 2 and the number of cells, {inputs.n_cells}."
        )
