"""One column's labels, with the stored graphs and stated parameters that constrain its recipe."""

from .._core.labels import Labels
from .._core.messages import quote_names
from .._core.recipe import NEIGHBOR_PARAMETERS, Parameter, Parameters, Recipe
from .._core.states import Source
from .._execute.dataset import Dataset
from .conventions import UNASSIGNED_LABELS
from .graphs import make_foreign_graph
from .inputs import ClusteringInputs, StoredGraph
from .neighbor_parameters import complete_neighbor_parameters
from .records import Record
from .statement import StatedRecipe
from .statistics import LabelledGraph


class RecipeProblem:
    """``statement`` is ``None`` unless the user called ``set_reference``.

    With a statement the closest recipe is accepted even if it does not reproduce the labels,
    unless ``requires_fit``.
    """

    def __init__(
        self,
        inputs: ClusteringInputs,
        name: str,
        labels: Labels,
        statement: StatedRecipe | None,
        *,
        requires_fit: bool = False,
    ) -> None:
        self.requires_fit = requires_fit or statement is None
        self.inputs, self.name, self.labels = inputs, name, labels
        self.is_stated, self.statement = statement is not None, statement or StatedRecipe({})
        self.stated, self.restrict_to = self.statement.parameters, self.statement.restrict_to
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
