"""The warnings and errors of recipe recovery. Each error ends in the next call to make."""

import numpy as np

from .._core.errors import NextCallError, ToolCall
from .._core.labels import Labels
from .._core.messages import emit_warning, format_count, quote_names
from .._core.recipe import NEIGHBOR_PARAMETERS, Recipe
from .._core.states import Reproduction, Source
from .._runs.reference import Reference
from ..metrics._contingency import ContingencyTable
from .candidates import Candidate, diagnose_candidate
from .context import InferenceContext
from .records import is_clustering_column
from .selection import Selection
from .statistics import Fit, summarize_fit
from .steps import SUBCLUSTER_NAME, find_closest_chain, format_edit_limit, make_standard_error
from .thresholds import THRESHOLDS

_ORIGIN_SENTENCES = {
    "standard": "The runs used a standard pipeline, which is not the pipeline that made {name}.",
    "replayed": (
        "{name} merges or edits the clusters of its recorded clustering ({clusterer}), which a "
        "replay restored."
    ),
    "rerun": (
        "{name} has fewer labels than its recorded clustering ({clusterer}) gives, so they were "
        "assumed to name merged clusters."
    ),
}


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
    subject = repr(context.name)
    if context.restrict_to:
        subject += f", as a clustering of {int((context.labels.codes >= 0).sum()):,} of the cells,"
    return (
        f"{subject} is reproduced approximately by {rerun} "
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


def describe_origin(reference: Reference) -> list[str]:
    """Return a sentence for each qualification in ``reference.origin``."""
    origin, name = reference.origin, f"'{reference.name}'"
    clusterer, sentences = _format_clusterer(reference.recipe), []
    if reference.parameters and origin.clustering != "stored":
        sentences.append(
            _ORIGIN_SENTENCES[origin.clustering].format(name=name, clusterer=clusterer)
        )
    if reference.parameters and origin.alternatives:
        source = f"'{reference.root.name}'" if reference.steps else clusterer
        sentences.append(
            f"The source of {name} was assumed to be {source}, although "
            f"{quote_names(origin.alternatives, 5)} would explain it equally well."
        )
    if count := origin.edited_cell_count:
        sentence = (
            f"{format_count(count, 'cell')} whose label does not follow the clusters, as after "
            f"manual edits, {'was' if count == 1 else 'were'} left out of the scores"
        )
        if origin.edited_labels:
            sentence += f", so there is no verdict on {quote_names(origin.edited_labels, 5)}"
        sentences.append(f"{sentence}.")
    return sentences


def warn_about_origin(reference: Reference) -> None:
    if not (sentences := describe_origin(reference)):
        return
    if reference.origin.clustering != "stored" or not reference.steps:
        condition, argument = "another clustering made the labels", "resolution=..."
    elif reference.origin.alternatives:
        condition, argument = "you know the source", "steps=[...]"
    else:
        condition, argument = "the labels have another origin", "pipeline='standard'"
    emit_warning(
        f"{' '.join(sentences)} If {condition}, call "
        f"scstab.tl.set_reference(adata, {reference.name!r}, {argument})."
    )


def reject_annotation(context: InferenceContext) -> None:
    """Raise if a tool needs one clustering, and the labels merge the clusters of another column."""
    inputs, name, labels = context.inputs, context.name, context.labels
    if context.is_stated or name in inputs.clustering_records:
        return
    for column, clusters in find_closest_chain(inputs, name, labels)[:1]:
        table = ContingencyTable(labels.codes, clusters.codes)
        if table.coverage == 1 and table.is_refinement and not table.is_identical:
            raise NextCallError(
                f"{name!r} is not the output of a clustering: it merges the clusters of "
                f"{column!r}. To score those:",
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


def make_not_reproduced_error(context: InferenceContext, closest: Candidate | None) -> ValueError:
    """Return the error for labels that no recipe fits. ``closest`` is ``None`` without any data."""
    inputs, name, labels = context.inputs, context.name, context.labels
    can_cluster = closest is not None or "X" in inputs.widths
    if can_cluster and not (labels.is_numbered() or is_clustering_column(inputs, name)):
        cause = f"No clustering in this object explains {name!r}"
        if chain := find_closest_chain(inputs, name, labels):
            cause += (
                f": {format_edit_limit(labels, chain)} (a subclustering in another object counts "
                "only if stated with steps=)"
            )
        return make_standard_error(name, cause)
    if closest is None:
        return _make_missing_data_error(context)
    recipe, statistics = closest.recipe, closest.statistics
    algorithm = recipe.algorithm.title()
    if statistics.passes_misfit_test(is_fitted=True):
        fit = summarize_fit(statistics.tables[0], Reproduction.NO)
        evidence = f"returns other clusters ({_format_fit(labels, fit)})"
    else:
        evidence = (
            f"would move {statistics.misfit.fraction:.0%} of its boundary cells, against "
            f"{statistics.rerun_misfit.fraction:.0%} in reruns"
        )
    options = {"use_rep": recipe.use_rep} if recipe.obsp is None else {"obsp": recipe.obsp}
    return NextCallError(
        f"{name!r} is not a {algorithm} clustering of anything in this object: the closest "
        f"recipe, on {_format_graph(recipe)}, {evidence}. {_format_likely_cause(context)} To "
        f"see how far {algorithm} recovers these labels:",
        ToolCall("set_reference", name, options),
    )


def _make_missing_data_error(context: InferenceContext) -> ValueError:
    widths = context.inputs.widths
    cause = f"Cannot determine how {context.name!r} was made: the object has no graph"
    if "X" in widths:
        return make_standard_error(context.name, f"{cause}, and no representation to cluster")
    if not widths:
        return ValueError(f"{cause} and no coordinates. Store what was clustered in .obsm.")
    return NextCallError(
        f"{cause}, and only {quote_names(widths)}, which is unlikely to have been clustered. "
        "To cluster it nevertheless:",
        ToolCall("set_reference", context.name, {"use_rep": next(iter(widths))}),
    )


def _format_likely_cause(context: InferenceContext) -> str:
    lost_fraction = max((graph.lost_share for graph in context.graphs), default=0)
    if lost_fraction > THRESHOLDS.severe_neighbor_loss:
        return f"The cells have lost {lost_fraction:.0%} of their neighbours to subsetting."
    if context.name in context.inputs.clustering_records:
        return (
            "The labels may have been edited, or made on an adjacency= that is not in .obsp, or "
            "with another quality function such as CPM."
        )
    if is_clustering_column(context.inputs, context.name):
        return "The object may lack some of the clustered cells, or the graph that was clustered."
    return "Another clusterer, such as k-means, may have made them."


def make_function_error(reference: Reference, rerun: str, fit: Fit) -> ValueError:
    return ValueError(
        f"{rerun} does not reproduce {reference.name!r} without any perturbation "
        f"({_format_fit(reference.labels, fit)}), so every score would measure the difference "
        "between two clusterers. To accept that, call "
        f"scstab.tl.set_reference(adata, {reference.name!r}, engine=...)."
    )
