"""The warnings and errors of recipe recovery. Each error ends in the next call to make."""

import numpy as np

from .._core.errors import NextCallError, ToolCall
from .._core.labels import Labels
from .._core.messages import emit_warning, format_count, quote_names
from .._core.recipe import NEIGHBOR_PARAMETERS, Parameter, Recipe
from .._core.states import Reproduction, Source
from .._runs.reference import Reference
from ..metrics._contingency import ContingencyTable
from .candidates import Candidate
from .context import InferenceContext
from .selection import Selection
from .steps import SUBCLUSTER_NAME, find_closest_chain, format_edit_limit, make_standard_error

_SEVERE_NEIGHBOR_LOSS = 0.25
"""The share of removed neighbours above which an error names subsetting as the cause."""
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
    (candidate, reproduced, stored), recipe = selection, selection.candidate.recipe
    if reproduced == Reproduction.EXACTLY:
        return ""
    agreement = format_agreement(context.labels, candidate.tables[0])
    rerun = f"rerunning {_format_clusterer(recipe)} on {_format_graph(recipe)} ({agreement})"
    if reproduced == Reproduction.NO:
        return format_fit_warning(context.name, rerun, reproduced)
    sentences: list[str] = [candidate.modification] if candidate.modification else []
    original = candidate.record.parameters | (stored.source.parameters if stored else {})
    reported = ["resolution", *(NEIGHBOR_PARAMETERS if recipe.obsp is None else ())]
    for source, prefix in ((Source.FITTED, "Fitted from the labels"), (Source.ASSUMED, "Assumed")):
        if names := [name for name in reported if candidate.parameters[name].source == source]:
            values = (_format_parameter(name, recipe[name], original.get(name)) for name in names)
            sentences.append(f"{prefix}: {', '.join(values)}.")
    if not sentences:
        return ""
    if stored is not None and recipe.obsp is None:
        sentences.insert(0, f"It does not fit {_format_graph(stored.recipe)}.")
    subject = repr(context.name)
    if context.restrict_to:
        subject += f", as a clustering of {int((context.labels.codes >= 0).sum()):,} of the cells,"
    return (
        f"{subject} is reproduced approximately by {rerun}. {' '.join(sentences)} Every run gets a "
        "control. If you know the recipe, state it with scstab.tl.set_reference."
    )


def format_fit_warning(name: str, rerun: str, reproduced: Reproduction) -> str:
    """Return the warning for a reference that is scored although ``rerun`` differs from it."""
    if reproduced == Reproduction.NO:
        return (
            f"{name!r} is not reproduced by {rerun}. Scores will measure how well that recovers "
            "each label, not the effect of each perturbation."
        )
    return (
        f"{name!r} is reproduced only approximately by {rerun}. That is expected with another "
        "library or version, or after cells were dropped, but small edits to the labels cannot be "
        "ruled out. Every run gets a control."
    )


def format_agreement(labels: Labels, table: ContingencyTable) -> str:
    cluster_count = format_count(table.n_clusters, "cluster")
    return f"ARI {table.ari():.2f}, {cluster_count} against {len(labels.names)}"


def _format_parameter(name: str, value: object, previous: Parameter | None) -> str:
    if previous is None or previous.source == Source.ASSUMED or previous.value == value:
        return f"{name}={value!r}"
    return f"{name}={value!r} in place of {previous.value!r}"


def _format_clusterer(recipe: Recipe) -> str:
    return f"{recipe.algorithm.title()} at resolution {recipe.resolution:.4g}"


def _format_graph(recipe: Recipe) -> str:
    if recipe.obsp is not None:
        return f"the graph in obsp[{recipe.obsp!r}]"
    return f"a graph built on {format_count(recipe.n_pcs or 0, 'dimension')} of {recipe.use_rep!r}"


def describe_origin(reference: Reference) -> list[str]:
    """Return a sentence for each qualification in ``reference.origin``."""
    origin, name = reference.origin, f"'{reference.name}'"
    clusterer, sentences = _format_clusterer(reference.recipe), []
    if reference.parameters and origin.clustering != "stored":
        template = _ORIGIN_SENTENCES[origin.clustering]
        sentences.append(template.format(name=name, clusterer=clusterer))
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
    if context.is_stated or not subclusters or not inputs.is_clustering(name):
        return
    # If subclusters were split again, the last call made the labels with the most commas.
    depth = max(label.count(",") for label in subclusters)
    subclusters = [label for label in subclusters if label.count(",") == depth]
    cell_mask, restrict_to = labels.isin(subclusters), (name, subclusters)
    prefix = sorted(subclusters[0].rpartition(",")[0].split("-"))
    for column, parent in inputs.read_label_columns(inputs.columns).items():
        categories = sorted(parent.restrict(cell_mask).names)
        is_parent = column != name and np.array_equal(parent.isin(categories), cell_mask)
        if is_parent and sorted("-".join(categories).split("-")) == prefix:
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
    if can_cluster and not (labels.is_numbered() or inputs.is_clustering(name)):
        cause = f"No clustering in this object explains {name!r}"
        if chain := find_closest_chain(inputs, name, labels):
            cause += (
                f": {format_edit_limit(labels, chain)} (a subclustering in another object counts "
                "only if stated with steps=)"
            )
        return make_standard_error(name, cause)
    if closest is None:
        return _make_missing_data_error(context)
    recipe, algorithm = closest.recipe, closest.recipe.algorithm.title()
    if closest.passes_misfit_test(is_fitted=True):
        evidence = f"returns other clusters ({format_agreement(labels, closest.tables[0])})"
    else:
        evidence = (
            f"would move {closest.misfit.fraction:.0%} of its boundary cells, against "
            f"{closest.rerun_misfit.fraction:.0%} in reruns"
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
    if lost_fraction > _SEVERE_NEIGHBOR_LOSS:
        return f"The cells have lost {lost_fraction:.0%} of their neighbours to subsetting."
    if context.name in context.inputs.clustering_records:
        return (
            "The labels may have been edited, or made on an adjacency= that is not in .obsp, or "
            "with another quality function such as CPM."
        )
    if context.inputs.is_clustering(context.name):
        return "The object may lack some of the clustered cells, or the graph that was clustered."
    return "Another clusterer, such as k-means, may have made them."
