"""One page on one cluster."""

from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .._analyses.markers.analysis import Markers
from .._analysis.flow import build_destination_table
from .._analysis.outcomes import MIN_JACCARD
from .._analysis.recovery import MIN_RECOVERY, RecoveryThresholds
from .._core.messages import format_count, quote_names
from .._core.states import Separation
from .._input.accessors import SlotKey, accept_accessors
from .._summary.opening import open_result
from .._summary.result import ResultSummary
from .._text.names import format_list, format_outcome, format_perturbation, format_run
from ._cluster_panels import (
    create_exchange_panel,
    create_jaccard_panel,
    create_qc_panel,
    create_sample_panel,
    summarize_qc,
)
from ._data import find_embedding, list_run_sets
from ._embedding_view import BACKGROUND_COLOUR, ClusterLabels, EmbeddingView
from ._labels import format_reference, list_caveats, truncate_names, truncate_text
from ._layout import Panel, PlotResult, draw_figure, show_or_return
from ._markers import MarkerChart
from ._style import BLUE, create_handle

_SIDE, _PARTNER_COLOUR, _GENE_COUNT = 2.05, "#e8a33d", 8
_BOUNDARY_SENTENCES = {
    Separation.NOT_SEPARATED: "Not separated from {}.",
    Separation.SEPARATED: "Separated from {} by a density minimum.",
    Separation.TOO_FEW_CELLS: "Too few cells to test the boundary with {}.",
}


@accept_accessors
def cluster(
    adata: AnnData,
    name: str | int,
    *,
    key: SlotKey | None = None,
    sample: SlotKey | None = None,
    qc: SlotKey | Iterable[SlotKey] | None = None,
    annotation: SlotKey | None = None,
    basis: SlotKey | None = None,
    min_jaccard: float = MIN_JACCARD,
    min_recovery: float = MIN_RECOVERY,
    show: bool | None = None,
) -> PlotResult:
    """Plot one page on one cluster, 180 mm wide.

    The text describes the cluster's row of ``get.clusters(by="cluster")``. The panels show its
    position, its Jaccard index in every run, the cells that it exchanges with other clusters and,
    after :func:`scstab.tl.markers`, the ranks of its markers.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference.
    name
        A cluster or, with ``annotation``, a label.
    sample
        An ``.obs`` column of samples or donors, for a panel on the origin of the cells.
    qc
        Numeric ``.obs`` columns, for a panel that compares the cluster with all cells.
    annotation, min_jaccard, min_recovery
        As in :func:`scstab.get.clusters`.
    basis
        The embedding. If the object has no coordinates, its panel is omitted.
    show
        Whether to show the figure.
    """
    thresholds = RecoveryThresholds(min_jaccard, min_recovery)
    result = open_result(adata, key, annotation=annotation)
    if str(name) not in result.sizes:
        hint = "" if annotation else " For a cell type, pass its column as annotation=."
        raise ValueError(
            f"{str(name)!r} is not a cluster of {format_reference(result)}. Pass one of "
            f"{quote_names(result.sizes)}.{hint}"
        )
    summary = ResultSummary(adata, result, thresholds, sample, qc)
    return show_or_return(_ClusterPage(summary, basis).draw(str(name)), show)


class _ClusterPage:
    """The tables from which the page on a cluster is drawn."""

    def __init__(self, summary: ResultSummary, basis: str | None = None) -> None:
        self.summary, self.result = summary, summary.result
        self.texts = truncate_names(summary.recovery.clusters, 1.3)
        self.cells, embedding = (
            self.result.labels.to_categorical(),
            find_embedding(summary.adata, basis),
        )
        self.view = EmbeddingView(embedding, self.cells.codes >= 0, _SIDE) if embedding else None
        self.qc = {
            name: summarize_qc(values, self.cells) for name, values in summary.qc_values.items()
        }
        self.sample_counts = pd.DataFrame()
        if summary.samples is not None:
            samples = summary.samples.to_categorical()
            self.sample_counts = pd.crosstab(self.cells, samples, colnames=[summary.sample])
        self.destinations = build_destination_table(self.result, self.result.counted_runs)
        self.stored_markers = stored = summary.load_analysis(Markers)
        self.markers = (
            MarkerChart(stored, _GENE_COUNT) if stored and stored.matches_labels else None
        )

    def draw(self, name: str) -> list[Axes]:
        summary, result = self.summary, self.result
        row = summary.cluster_table.loc[name]
        first_row = [create_jaccard_panel(summary.recovery, list_run_sets(result), name)]
        if self.view:
            first_row.insert(0, self._create_position_panel(self.view, name, row))
        panels = [create_exchange_panel(self.destinations, name, self.texts)]
        if self.markers and name in self.markers.clusters:
            panels.append(
                self.markers.create_panel(name, "Rank of the top markers in each run", width=1.8)
            )
        panels += [create_sample_panel(self.sample_counts, name), create_qc_panel(self.qc, name)]
        prefix = "Cluster " if len(name) < 4 and not result.annotation else ""
        size = format_count(int(row["size"]), "cell")
        return draw_figure(
            [first_row, *batched(filter(None, panels), 2, strict=False)],
            list_caveats(result, self.markers.stored.staleness if self.markers else None),
            page=True,
            title=f"{prefix}{truncate_text(name, 70)} of {format_reference(result)}: {size}",
            description=" ".join(
                [*self._describe_recovery(name, row), *self._describe_context(name, row)]
            ),
        )

    def _create_position_panel(self, view: EmbeddingView, name: str, row: pd.Series) -> Panel:
        colours, legend = {name: BLUE}, [create_handle(self.texts[name], color=BLUE)]
        if other := row["partner"] or row["nearest"]:
            colours = {other: _PARTNER_COLOUR} | colours
            role = "partner" if row["partner"] else "nearest"
            legend.append(create_handle(f"{self.texts[other]} ({role})", color=_PARTNER_COLOUR))

        def draw(ax: Axes) -> None:
            background = view.downsample_cells(np.arange(len(self.cells)))
            view.draw_cells(ax, background, color=BACKGROUND_COLOUR, s=max(view.marker_size, 2))
            for cluster_name, colour in colours.items():
                cells = np.flatnonzero(self.cells.isin([cluster_name]))
                size = max(view.marker_size, 3 if len(cells) < 300 else 1)
                view.draw_cells(ax, view.downsample_cells(cells), color=colour, s=size)
            view.draw_frame(
                ax, ClusterLabels(self.cells, {key: self.texts[key] for key in colours})
            )

        return Panel("Position in the embedding", _SIDE, _SIDE, draw, legend, square=True)

    def _describe_recovery(self, name: str, row: pd.Series) -> Iterator[str]:
        if not row["n_runs"]:
            yield "No run includes any of its cells."
            return
        thresholds, control = self.summary.thresholds, ""
        if control_count := row["n_controls"]:
            recovered_count = round(row["control_recovery_rate"] * control_count)
            control = f", seed control {recovered_count}/{control_count}"
        yield (
            f"{'Reproducible' if row['reproducible'] else 'Not reproducible'}: recovered in "
            f"{row['n_recovered']}/{row['n_runs']} runs{control} (min_jaccard "
            f"{thresholds.min_jaccard:g}, min_recovery {thresholds.min_recovery:g})."
        )
        if pd.notna(row["worst_perturbation"]):
            perturbation = truncate_text(
                format_perturbation(self.result, row["worst_perturbation"])
            )
            count = f"{row['worst_n_recovered']}/{row['worst_n_runs']}"
            yield f"Worst perturbation: {perturbation} ({count})."
            outcome = format_outcome(
                row["failure_mode"], row["partner"] and self._format_names([row["partner"]])
            )
            yield f"In {format_count(row['n_like_this'], 'run')} it {outcome}."
        if row["jaccard_min"] < 0.995:
            run = truncate_text(format_run(self.result, row["worst_run"]), 40)
            yield f"Lowest Jaccard index: {row['jaccard_min']:.2f}, with {run}."
        for dependent, groupby, group, share in self.summary.recovery.group_dependences:
            if dependent == name:
                amount = "all" if share == 1 else f"{min(share, 0.99):.0%}"
                sample = truncate_text(f"{groupby} {group}")
                yield f"It depends on {sample}, which has {amount} of its cells."

    def _describe_context(self, name: str, row: pd.Series) -> Iterator[str]:
        """Describe the boundaries, the merged group and the notes."""
        boundaries, merging = self.summary.boundaries, self.summary.merging
        table = boundaries.table.sort_values("connectivity", ascending=False)
        table = table[(table["cluster"] == name) | (table["other"] == name)]
        adjacent = table["other"].where(table["cluster"] == name, table["cluster"])
        if boundaries.unavailable:
            yield "Its boundaries could not be measured."
        elif table.empty:
            yield "No other cluster is adjacent."
        for verdict, sentence in _BOUNDARY_SENTENCES.items():
            if names := list(adjacent[table["verdict"] == verdict]):
                yield sentence.format(self._format_names(names))
        if merging is not None and row["group"] and len(merging.groups) > 1:
            group = merging.groups.loc[row["group"]]
            if others := [member for member in group["clusters"] if member != name]:
                count = f"{group['n_recovered']}/{group['n_runs']} runs"
                yield f"Merged with {self._format_names(others)}, it is recovered in {count}."
        if row["note"]:
            yield f"Note: {row['note']}."
        if self.stored_markers and self.markers is None:
            yield "The stored markers were computed for other labels, and are not shown."

    def _format_names(self, names: list[str]) -> str:
        noun = "cluster" if all(name.isdigit() for name in names) else ""
        return format_list([self.texts[name] for name in names], noun, max_count=5)
