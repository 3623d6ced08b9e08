"""The warnings and errors of recipe recovery. Each error ends in the next call to make."""

from collections.abc import Mapping

import numpy as np

from .._core.errors import NextCallError, ToolCall
from .._core.labels import Labels
from .._core.messages import format_count, join_words, quote_names
from .._core.recipe import NEIGHBOR_PARAMETERS, Recipe
from .._core.states import Reproduction, Source
from .._runs.reference import Reference
from ..metrics._contingency import ContingencyTable
from .candidates import Candidate, diagnose_candidate
from .check import Fit, summarize_fit
from .context import InferenceContext
from .records import is_clustering_column, list_clustering_columns
from .selection import Selection
from .steps import SUBCLUSTER_NAME
from .thresholds import THRESHOLDS


def format_selection_warning(context: InferenceContext, selection: Selection) -> str:
    """Return the warning for ``selection``, which is empty if the record is confirmed."""
    candidate, recipe = selection.candidate, selection.candidate.recipe
    if selection.reproduced == Reproduction.EXACTLY:
        return ""
    fit = summarize_fit(candidate.statistics.tables[0], selection.reproduced)
    rerun = f"rerunning {_format_clusterer(recipe)} on {_format_graph(recipe)}"
    if selection.reproduced == Reproduction.NO:
        return format_fit_warning(context.name, context.labels, rerun, fit)
    sentences: list[str] = []
    if modification := diagnose_candidate(candidate).modification:
        sentences.append(modification)
    reported = ["resolution", *(NEIGHBOR_PARAMETERS if recipe.obsp is None else ())]
    for source, prefix in ((Source.FITTED, "Fitted from the labels"), (Source.ASSUMED, "Assumed")):
        if names := [name for name in reported if candidate.parameters[name].source == source]:
            sentences.append(
                f"{prefix}: {', '.join(_format_parameter(name, selection) for name in names)}."
            )
    if not sentences:
        return ""
    if selection.stored is not None and recipe.obsp is None:
        sentences.insert(0, f"It does not fit {_format_graph(selection.stored.recipe)}.")
    return (
        f"{context.name!r} is reproduced approximately by {rerun} "
        f"({_format_fit(context.labels, fit)}). {' '.join(sentences)} Every run gets a control. "
        "If you know the recipe, state it with scstab.tl.set_reference."
    )


def format_fit_warning(name: str, labels: Labels, rerun: str, fit: Fit) -> str:
    """Return the warning for a reference that is scored although ``rerun`` differs from it."""
    if fit.reproduced == Reproduction.NO:
        return (
            f"{name!r} is not reproduced by {rerun} ({_format_fit(labels, fit)}). Scores will "
            "measure how well that recovers each label, not the effect of each perturbation."
        )
    return (
        f"{name!r} is reproduced only approximately by {rerun} ({_format_fit(labels, fit)}). "
        "That is expected with another library or version, or after cells were dropped, but small "
        "edits to the labels cannot be ruled out. Every run gets a control."
    )


def _format_parameter(name: str, selection: Selection) -> str:
    original = selection.candidate.record.parameters | (
        selection.stored.graph.parameters if selection.stored else {}
    )
    previous, value = original.get(name), selection.candidate.recipe[name]
    if previous is None or previous.source == Source.ASSUMED or previous.value == value:
        return f"{name}={value!r}"
    return f"{name}={value!r} in place of {previous.value!r}"


def _format_clusterer(recipe: Recipe) -> str:
    return f"{recipe.algorithm.title()} at resolution {recipe.resolution:.4g}"


def _format_graph(recipe: Recipe) -> str:
    if recipe.obsp is not None:
        return f"the graph in obsp[{recipe.obsp!r}]"
    return f"a graph built on {format_count(recipe.n_pcs or 0, 'dimension')} of {recipe.use_rep!r}"


def _format_fit(labels: Labels, fit: Fit) -> str:
    return (
        f"ARI {fit.ari:.2f}, {format_count(fit.n_clusters, 'cluster')} against {len(labels.names)}"
    )


def reject_annotation(context: InferenceContext) -> None:
    """Raise if the labels have no record and only merge the clusters of another column."""
    inputs, name = context.inputs, context.name
    if context.is_stated or name in inputs.clustering_records:
        return
    for column in list_clustering_columns(inputs):
        clusters = inputs.read_labels(column)
        assert clusters is not None
        table = ContingencyTable(context.labels.codes, clusters.codes)
        if table.coverage == 1 and table.is_refinement and not table.is_identical:
            raise NextCallError(
                f"{name!r} is not the output of a clustering: it merges the clusters of "
                f"{column!r}. Tables, plots and the report give their scores by cell type with "
                f"annotation={name!r}. To score them:",
                ToolCall("stability", column),
            )


def reject_subclusters(context: InferenceContext) -> None:
    """Raise if the labels were made with ``restrict_to``, which names them like ``3,0``."""
    inputs, name, labels = context.inputs, context.name, context.labels
    subclusters = [label for label in labels.order if SUBCLUSTER_NAME.fullmatch(label)]
    if context.is_stated or not subclusters or not is_clustering_column(inputs, name):
        return
    # If subclusters were split again, the last call made the labels with the most commas.
    depth = max(label.count(",") for label in subclusters)
    subclusters = [label for label in subclusters if label.count(",") == depth]
    cell_mask = labels.to_categorical().isin(subclusters)
    prefix = sorted(subclusters[0].rpartition(",")[0].split("-"))
    restrict_to = (name, subclusters)
    for column, parent in inputs.read_label_columns().items():
        codes = np.unique(parent.codes[cell_mask])
        if (
            column != name
            and codes[0] >= 0
            and np.array_equal(np.isin(parent.codes, codes), cell_mask)
        ):
            categories = sorted(parent.names[code] for code in codes)
            if sorted("-".join(categories).split("-")) == prefix:
                restrict_to = (column, categories)
    raise NextCallError(
        f"{name!r} contains subclusters made with restrict_to=, which scanpy does not record. To "
        "state it:",
        ToolCall("set_reference", name, {"restrict_to": restrict_to}),
    )


def reject_ambiguous_records(
    context: InferenceContext | None, references: Mapping[str, Reference]
) -> None:
    """Raise if identical columns have different confirmed records.

    ``context`` is ``None`` if the user named no column.
    """
    recipes = {column: reference.recipe for column, reference in references.items()}
    if len({(recipe.algorithm, recipe.resolution) for recipe in recipes.values()}) < 2:
        return
    columns = join_words(
        f"{column!r} ({_format_clusterer(recipe)})" for column, recipe in recipes.items()
    )
    column, recipe = next(iter(recipes.items()))
    call = ToolCall("stability", column)
    if context is not None:
        stated = {name: parameter.value for name, parameter in context.stated.items()}
        stated |= {"resolution": recipe.resolution, "algorithm": recipe.algorithm}
        call = ToolCall("set_reference", context.name, stated)
    raise NextCallError(
        f"The columns {columns} have the same clusters, and each of these records fits them. "
        "Choose one, as in:",
        call,
    )


def make_missing_data_error(context: InferenceContext) -> ValueError:
    widths = context.inputs.widths
    cause = f"Cannot determine how {context.name!r} was made: the object has no graph"
    if "X" in widths:
        return ValueError(
            f"{cause}, and no representation to cluster. Compute the one that was clustered, and "
            "call again. On normalised values that is usually:\nsc.pp.pca(adata)"
        )
    if not widths:
        return ValueError(
            f"{cause} and no coordinates. Store what was clustered in .obsp or .obsm. Until then "
            "scstab.tl.compare can score other partitions against it."
        )
    return NextCallError(
        f"{cause}, and only {quote_names(widths)}, which is unlikely to have been clustered. "
        "Store the clustered representation in .obsm. To cluster the existing one instead:",
        ToolCall("set_reference", context.name, {"use_rep": next(iter(widths))}),
    )


def make_not_reproduced_error(context: InferenceContext, closest: Candidate) -> NextCallError:
    recipe, statistics = closest.recipe, closest.statistics
    algorithm = recipe.algorithm.title()
    if statistics.passes_misfit_test(is_fitted=True):
        fit = summarize_fit(statistics.tables[0], Reproduction.NO)
        evidence = f"returns other clusters ({_format_fit(context.labels, fit)})"
    else:
        evidence = (
            f"would move {statistics.misfit.fraction:.0%} of its boundary cells, against "
            f"{statistics.rerun_misfit.fraction:.0%} in reruns"
        )
    options = {"use_rep": recipe.use_rep} if recipe.obsp is None else {"obsp": recipe.obsp}
    return NextCallError(
        f"{context.name!r} is not a {algorithm} clustering of anything in this object: the closest "
        f"recipe, on {_format_graph(recipe)}, {evidence}. {_format_likely_cause(context)} To "
        f"see how far {algorithm} recovers these labels:",
        ToolCall("set_reference", context.name, options),
    )


def _format_likely_cause(context: InferenceContext) -> str:
    lost_fraction = max((graph.lost_share for graph in context.graphs), default=0)
    if lost_fraction > THRESHOLDS.severe_neighbor_loss:
        return (
            f"The cells have lost {lost_fraction:.0%} of their neighbours to subsetting: score the "
            "whole object, or cluster these cells again."
        )
    if context.name in context.inputs.clustering_records:
        return (
            "Were the labels edited? If a graph was passed as adjacency=, store it in .obsp. For "
            "another quality function, such as CPM, pass the clusterer as engine=."
        )
    if is_clustering_column(context.inputs, context.name):
        return (
            "The object may lack some of the clustered cells, or the graph or representation that "
            "was clustered: export all cells, with that graph in .obsp."
        )
    return (
        "If some cells were subclustered in an object of their own, state that with "
        f"scstab.tl.set_reference(adata, {context.name!r}, steps=['leiden', (subset_adata, "
        "'leiden')]). For labels of another origin, score a clustering and read the result with "
        f"annotation={context.name!r}. If another clusterer, such as k-means, made these labels, "
        "pass it as engine=."
    )


def make_function_error(reference: Reference, rerun: str, fit: Fit) -> ValueError:
    return ValueError(
        f"{rerun} does not reproduce {reference.name!r} without any perturbation "
        f"({_format_fit(reference.labels, fit)}), so every score would measure the difference "
        "between two clusterers. Pass the function that made these labels, or accept the "
        f"difference with scstab.tl.set_reference(adata, {reference.name!r}, engine=...)."
    )
