"""The cells' scores, as distributions and on an embedding."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from typing import Literal

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from .._core.arguments import validate_choice
from .._core.labels import Labels
from .._core.states import CELL_SCORES
from .._input.accessors import SlotKey, accept_accessors
from .._input.columns import read_labels
from .._io.entries import StoredEntry
from .._io.ownership import read_column_snapshots
from .._results.result import Result
from .._results.tables import select_run
from .._summary.result import build_snc_table, open_result, open_snc
from .._text.names import format_perturbation, format_run
from . import _style
from ._data import read_cluster_colours, read_embedding
from ._embedding_view import EmbeddingView, get_side
from ._labels import SCORE_LABELS, format_reference, list_caveats, truncate_names, truncate_text
from ._layout import Colorbar, Plot, PlotResult
from ._partitions import draw_run_embedding
from ._style import BLUE, LIGHT_BLUE, LIGHT_GREY, compute_axis_minimum

_MAX_ROWS, _OUTLIER_STEPS = 200, 500
_MAX_AXIS_MINIMA = {"rand": 0.8, "ecs": 0}
_LOW_SCORE_MEANINGS = {"steadiness": "false groups", "cohesiveness": "missing groups"}


def _select_scores(score: str | None, choices: Collection[str], ax: Axes | None) -> list[str]:
    if score is not None:
        return [validate_choice("score", score, choices)]
    if ax is not None:
        raise ValueError("ax= takes one panel, but this plot has several. Pass score=.")
    return list(choices)


def _compute_lowest_means(result: Result, score: str, perturbations: Sequence[str]) -> np.ndarray:
    """Return each cell's minimum, over ``perturbations``, of its mean ``score``."""
    means = [result.compute_cell_means(score, name) for name in perturbations]
    return np.fmin.reduce(means) if means else np.full(len(result.labels.codes), np.nan)


@accept_accessors
def scores(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: Literal["rand", "ecs"] | None = None,
    by: Literal["perturbation", "run"] = "perturbation",
    groupby: SlotKey | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Plot the cell scores as box plots, each above that of its seed control.

    The whiskers end at the 5% and 95% quantiles, and the cells below the 5% quantile are points.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    score
        ``"rand"`` or ``"ecs"``. By default both, side by side.
    by
        One row per ``"perturbation"``, with each cell's mean over its runs, or per ``"run"``.
    groupby
        One row per category of this ``.obs`` column instead, with each cell's lowest mean.
    ax, show
        The axes for a single ``score``, and whether to show the figure.
    """
    validate_choice("by", by, ("perturbation", "run"))
    result = open_result(adata, key, per_cell=True)
    groups = None if groupby is None else read_labels(adata, groupby, "groupby")
    if groups is not None and len(groups.names) > _MAX_ROWS:
        raise ValueError(
            f"groupby={groupby!r} has {len(groups.names):,} groups, and the limit is {_MAX_ROWS}."
        )
    plot = Plot(list_caveats(result), ax, scope=result.scope)
    add_box_panels(plot, result, _select_scores(score, CELL_SCORES, ax), groups or by)
    return plot.show(show)


def add_box_panels(plot: Plot, result: Result, scores: list[str], by: str | Labels) -> None:
    """Add a panel for each of ``scores``. Several share their text and their row labels."""
    for index, score in enumerate(scores):
        names, samples, controls = zip(*_iterate_box_rows(result, score, by), strict=True)
        has_control, texts = (
            not all(np.isnan(values).all() for values in controls),
            truncate_names(names, 1.6),
        )
        ax = plot.add_panel("", 2.5, len(names) * float(np.clip(4 / len(names), 0.15, 0.32)))
        y = np.arange(len(names)) - (0.17 if has_control else 0)
        _style.draw_boxes(ax, samples, y, 0.4)
        _style.draw_boxes(ax, controls, y + 0.42, 0.24, muted=True)
        outliers = list(map(_find_low_outliers, samples))
        x, y = np.concatenate(outliers), y.repeat(list(map(len, outliers)))
        ax.plot(x, y, "o", color=BLUE, ms=1.5, mew=0, rasterized=len(x) > 1000)
        labels = ["" if index else texts[name] for name in names]
        _style.set_rows(ax, labels, SCORE_LABELS[score], grid=False)
        for row in range(1, len(names), 2):
            _style.shade_rows(ax, row, row)
        minima = [np.fmin.reduce(values, initial=1) for values in (*samples, *controls)]
        _style.set_score_axis(ax, compute_axis_minimum(minima, _MAX_AXIS_MINIMA[score]))
    scope = "under its worst perturbation"
    if not isinstance(by, Labels):
        scope = "mean over runs" if by == "perturbation" else "in each run"
    parent = plot if len(scores) > 1 else plot.panels[-1]
    parent.title = f"Agreement of each cell with {format_reference(result)}, {scope}"
    parent.caption = _style.BOX_CAPTION
    parent.legend = [
        Patch(color=LIGHT_BLUE, label="runs"),
        _style.create_handle("lowest 5% of cells", color=BLUE, ms=1.5),
        *([Patch(color=LIGHT_GREY, label="seed control")] if has_control else []),
    ]


def _iterate_box_rows(
    result: Result, score: str, by: str | Labels
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each row's label, with the cells' scores in its runs and in its control."""
    if isinstance(by, Labels):
        values = _compute_lowest_means(result, score, result.perturbations)
        control = _compute_lowest_means(result, score, [*{*result.controls.values()} - {""}])
        for name, code in zip(by.order, by.get_ordered_codes(), strict=True):
            yield name, values[by.codes == code], control[by.codes == code]
    elif by == "run":
        for run in result.runs.index:
            yield format_run(result, run), result.get_cell_scores(score, run), np.empty(0)
    else:
        compute_means = cache(partial(result.compute_cell_means, score))
        for name, control_name in result.controls.items():
            yield (
                format_perturbation(result, name),
                compute_means(name),
                compute_means(control_name),
            )


def _find_low_outliers(values: np.ndarray) -> np.ndarray:
    """Return the values below the 5% quantile, without those that would be drawn as one point."""
    values = values[~np.isnan(values)]
    outliers = values[values < np.quantile(values, 0.05)] if len(values) else values
    return outliers[np.unique((_OUTLIER_STEPS * outliers).round(), return_index=True)[1]]


@accept_accessors
def embedding(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    basis: SlotKey | None = None,
    score: Literal["rand", "ecs"] | None = None,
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
    if run is not None and ax is not None:
        raise ValueError("run= draws two panels, so it cannot take ax=. Omit one of them.")
    scores = _select_scores(score, CELL_SCORES, ax)
    result = open_result(adata, key, annotation=annotation, per_cell=True)
    scope = "under its worst perturbation"
    if perturbation is not None:
        validate_choice("perturbation", perturbation, list(result.runs["perturbation"].unique()))
        scope = f"mean over {truncate_text(format_perturbation(result, perturbation))}"
    view = EmbeddingView(read_embedding(adata, basis, size), result.labels.codes >= 0, get_side(ax))
    if run is not None:
        colours = read_cluster_colours(adata, result)
        return draw_run_embedding(result, view, colours, select_run(result, run)).show(show)
    labels = view.select_labels(result.labels, result.labels.order if annotation else [])
    title = f"Agreement of each cell with {format_reference(result)}, {scope}"
    legend = labels.create_legend({})
    plot = Plot(list_caveats(result), ax, title=title, scope=result.scope, legend=legend)
    for name in scores:
        values, colorbar = compute_cell_colouring(result, name, perturbation)
        view.add_score_panel(plot, "", values, colorbar, labels)
        plot.caption, plot.panels[-1].caption = plot.panels[-1].caption, ""  # They are all equal.
    return plot.show(show)


def compute_cell_colouring(
    result: Result, score: str, perturbation: str | None = None
) -> tuple[np.ndarray, Colorbar]:
    """Return the cells' means under ``perturbation``, by default the lowest, with their scale."""
    perturbations = [perturbation] if perturbation else result.perturbations
    values = _compute_lowest_means(result, score, perturbations)
    minimum = compute_axis_minimum(values, _MAX_AXIS_MINIMA[score])
    return values, Colorbar(SCORE_LABELS[score], minimum)


@accept_accessors
def snc(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    score: Literal["steadiness", "cohesiveness"] | None = None,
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
    return draw_snc(adata, open_snc(adata, key), score, size, ax).show(show)


def draw_snc(
    adata: AnnData,
    stored: StoredEntry,
    score: str | None = None,
    size: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    params, snapshots = stored.entry["params"], read_column_snapshots(adata, stored.key)
    if not params["local"]:
        raise ValueError("There are no local scores to draw. Run scstab.tl.snc with local=True.")
    if not all(f"{stored.key}_{name}" in snapshots for name in _LOW_SCORE_MEANINGS):
        raise ValueError(
            f"The local scores have been removed from {stored.key!r}. Run scstab.tl.snc again."
        )
    names = _select_scores(score, _LOW_SCORE_MEANINGS, ax)
    scores = [snapshots[f"{stored.key}_{name}"].to_numpy(float) for name in names]
    embedding, table = read_embedding(adata, str(params["basis"]), size), build_snc_table(stored)
    view = EmbeddingView(embedding, np.ones(adata.n_obs, bool), get_side(ax))
    plot, minimum = Plot([stored.staleness.short_message], ax), compute_axis_minimum(scores, 0.5)
    sample = f"; {table['n_cells'].iloc[0]:,} sampled cells" if stored.entry["sampled"] else ""
    for name, values in zip(names, scores, strict=True):
        overall, pca, shuffled = table[name]
        title = (
            f"{name.capitalize()} {overall:.2f} against {truncate_text(params['use_rep'], 24)}\n"
            f"(first two PCs {pca:.2f}, shuffled {shuffled:.2f}{sample})"
        )
        colorbar = Colorbar(f"local {name}\nlow: {_LOW_SCORE_MEANINGS[name]}", minimum)
        view.add_score_panel(plot, title, values, colorbar)
    return plot
