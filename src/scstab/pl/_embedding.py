"""Cell scores, partitions, and local Steadiness and Cohesiveness on an embedding."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from numpy.typing import ArrayLike

from .._core.arguments import validate_choice
from .._input.accessors import SlotKey, accept_accessors
from .._io.entries import StoredEntry
from .._io.ownership import read_column_snapshots
from .._results.result import Result
from .._results.tables import select_run
from .._summary.result import build_snc_table, open_result, open_snc
from .._text.names import format_perturbation, format_run
from ._data import (
    ClusterOrigin,
    Colours,
    PlotCoordinates,
    find_cluster_origins,
    list_links,
    read_cluster_colours,
    read_embedding,
)
from ._embedding_view import ClusterLabels, EmbeddingView, get_side
from ._labels import SCORE_LABELS, append_scope, format_reference, list_caveats, truncate_text
from ._layout import Colorbar, Panel, PlotResult, draw_figure, show_or_return
from ._scores import compute_lowest_means, select_scores
from ._style import GREY, compute_axis_minimum

_PART_TINTS = [(1, 0), (1, 0.5), (0, 0.45), (1, 0.75), (0, 0.7)]
"""For successive parts of a split: the grey level to blend with, and its weight."""
_LOW_SCORE_MEANINGS = {"steadiness": "false groups", "cohesiveness": "missing groups"}


@accept_accessors
def embedding(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    basis: SlotKey | None = None,
    score: str | None = None,
    perturbation: str | None = None,
    run: str | None = None,
    annotation: SlotKey | None = None,
    size: ArrayLike | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot the cell scores on an embedding, with the least stable cells on top.

    The axis limits fit the scored cells, so subclusters fill the panel.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    basis
        An ``.obsm`` key. By default the UMAP, or else a t-SNE, or else the first two components.
    score
        ``"rand"`` or ``"ecs"``. By default both, side by side.
    perturbation
        Plot the mean over this perturbation or control. By default, each cell's lowest mean.
    run
        Plot this run's partition beside the reference instead, in the reference's names and
        colours. ``3+7`` has most of both clusters, and ``3a`` and ``3b`` are the parts of a split.
    annotation
        An ``.obs`` column of labels. The cells are scored against these labels, which are drawn.
    size
        The marker size: one number, or one per cell.
    ax, show
        The axes for a single ``score``, and whether to show the figure.
    """
    scores = select_scores(score)
    result = open_result(adata, key, annotation=annotation, per_cell=True)
    if perturbation is not None:
        validate_choice("perturbation", perturbation, list(result.runs["perturbation"].unique()))
    coordinates = read_embedding(adata, basis, size)
    if run is None:
        axes = _draw_scores(result, coordinates, scores, perturbation, ax)
    elif ax is None:
        colours = read_cluster_colours(adata, result)
        axes = _draw_run(result, coordinates, colours, select_run(result, run))
    else:
        raise ValueError("run= draws two panels, so it cannot take ax=. Omit one of them.")
    return show_or_return(axes, show, ax)


def _draw_scores(
    result: Result,
    coordinates: PlotCoordinates,
    scores: Sequence[str],
    perturbation: str | None,
    ax: Axes | None,
) -> list[Axes]:
    view = EmbeddingView(coordinates, result.labels.codes >= 0, get_side(ax))
    names = result.labels.order if result.annotation else []
    labels = view.select_labels(result.labels.to_categorical(), names)
    panels = [
        create_cell_score_panel(result, view, score, perturbation, labels) for score in scores
    ]
    scope = "under its worst perturbation"
    if perturbation is not None:
        scope = f"mean over {truncate_text(format_perturbation(result, perturbation))}"
    return draw_figure(
        [[replace(panel, caption="") for panel in panels]],
        list_caveats(result),
        ax,
        title=append_scope(
            f"Agreement of each cell with {format_reference(result)}, {scope}", result
        ),
        legend=labels.create_legend({}),
        caption=panels[0].caption,
    )


def create_cell_score_panel(
    result: Result,
    view: EmbeddingView,
    score: str,
    perturbation: str | None = None,
    labels: ClusterLabels | None = None,
) -> Panel:
    perturbations = [perturbation] if perturbation else result.perturbations
    values = compute_lowest_means(result, score, perturbations)
    minimum = compute_axis_minimum(values, 0.8 if score == "rand" else 0)
    return view.create_score_panel("", values, Colorbar(SCORE_LABELS[score], minimum), labels)


def _draw_run(
    result: Result, coordinates: PlotCoordinates, colours: Colours, run: str
) -> list[Axes]:
    view = EmbeddingView(coordinates, result.labels.codes >= 0, get_side(None))
    labels = view.select_labels(result.labels.to_categorical(), result.labels.order)
    origins = find_cluster_origins(list_links(result, run))
    run_texts = {name: origin.format_name(labels.texts) for name, origin in origins.items()}
    panels = [
        view.create_cluster_panel(f"Reference: {format_reference(result)}", labels, colours),
        view.create_cluster_panel(
            f"Run: {truncate_text(format_run(result, run), 40)}, ARI {result.runs['ari'][run]:.2f}",
            ClusterLabels(result.get_partition(run), run_texts if labels.texts else {}),
            {name: _compute_colour(origin, colours) for name, origin in origins.items()},
        ),
    ]
    return draw_figure([panels], list_caveats(result), legend=labels.create_legend(colours))


def _compute_colour(origin: ClusterOrigin, colours: Colours) -> tuple[float, ...]:
    grey_level, weight = _PART_TINTS[(origin.part or 0) % len(_PART_TINTS)]
    colour = np.array(to_rgb(colours.get(origin.sources[0], GREY)))
    return tuple(colour + weight * (grey_level - colour))


@accept_accessors
def snc(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: str | None = None,
    size: ArrayLike | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot local Steadiness and Cohesiveness on their embedding, with the lowest on top.

    Parameters
    ----------
    adata, key
        The cells after ``tl.snc(local=True)``, and a key or basis if there are several.
    score
        ``"steadiness"`` or ``"cohesiveness"``. By default both, side by side, on one scale.
    size
        The marker size: one number, or one per cell.
    ax, show
        The axes for a single ``score``, and whether to show the figure.
    """
    return show_or_return(draw_snc(adata, open_snc(adata, key), score, size, ax), show, ax)


def draw_snc(
    adata: AnnData,
    stored: StoredEntry,
    score: str | None = None,
    size: ArrayLike | None = None,
    ax: Axes | None = None,
) -> list[Axes]:
    params, scores = stored.entry["params"], _read_local_scores(adata, stored)
    if score is not None:
        scores = {score: scores[validate_choice("score", score, _LOW_SCORE_MEANINGS)]}
    embedding, table = read_embedding(adata, str(params["basis"]), size), build_snc_table(stored)
    view = EmbeddingView(embedding, np.ones(adata.n_obs, bool), get_side(ax))
    minimum = compute_axis_minimum(list(scores.values()), 0.5)
    sample = f"; {table['n_cells'].iloc[0]:,} sampled cells" if stored.entry["sampled"] else ""
    panels = []
    for name, values in scores.items():
        overall, pca, shuffled = table[name]
        title = (
            f"{name.capitalize()} {overall:.2f} against {truncate_text(params['use_rep'], 24)}\n"
            f"(first two PCs {pca:.2f}, shuffled {shuffled:.2f}{sample})"
        )
        colorbar = Colorbar(f"local {name}\nlow: {_LOW_SCORE_MEANINGS[name]}", minimum)
        panels.append(view.create_score_panel(title, values, colorbar))
    return draw_figure([panels], [stored.staleness.short_message], ax)


def _read_local_scores(adata: AnnData, stored: StoredEntry) -> dict[str, np.ndarray]:
    if not stored.entry["params"]["local"]:
        raise ValueError("There are no local scores to draw. Run scstab.tl.snc with local=True.")
    snapshots = read_column_snapshots(adata, stored.key)
    columns = {name: f"{stored.key}_{name}" for name in _LOW_SCORE_MEANINGS}
    if not set(columns.values()) <= set(snapshots):
        raise ValueError(
            f"The local scores have been removed from {stored.key!r}. Run scstab.tl.snc again."
        )
    return {name: snapshots[column].to_numpy(float) for name, column in columns.items()}
