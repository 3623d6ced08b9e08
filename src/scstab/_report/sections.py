"""The values that the template receives for each section of the page."""

from collections.abc import Callable
from functools import partial
from typing import Any

from anndata import AnnData

from .._analysis.run_tables import build_recipe_table
from .._core.messages import format_count, join_words
from .._core.states import ResultType
from .._io.layout import list_result_keys
from .._summary.grid_search import GridSearchSummary
from .._summary.result import ResultSummary
from .._summary.snc import build_snc_table, open_snc
from .._summary.sweep import SweepSummary, find_majority_labels
from .._text.claims import format_composition_findings, format_marker_findings
from .._text.findings import LIMITATION, build_findings, has_matching_markers
from .._text.methods import format_methods
from .._text.names import truncate_text
from ..pl._agreement import draw_agreement
from ..pl._composition import draw_composition
from ..pl._data import find_embedding, read_cluster_colours
from ..pl._export import render_svg
from ..pl._grid_search import draw_grid_search
from ..pl._snc import draw_snc
from ..pl._sweep import draw_sweep
from .clusters import build_cluster_sections
from .columns import ColumnSets
from .destinations import find_destinations
from .embedding import build_embedding_data, sample_cells
from .links import ClusterLinks
from .tables import Record, build_full_table, build_table, encode_data_url, list_records

type Section = dict[str, Any]


def build_stability_section(
    summary: ResultSummary, links: ClusterLinks, basis: str | None
) -> Section:
    result, columns = summary.result, ColumnSets(summary, links)
    embedding = find_embedding(summary.adata, basis)
    drawn_cells = sample_cells(summary, embedding)
    destinations = {
        name: find_destinations(result, result.list_runs(name), drawn_cells)
        for name in result.perturbations
    }
    colours = read_cluster_colours(summary.adata, result)
    markers = list_records(summary.markers.build_table()) if summary.markers else []
    tests = list_records(summary.composition.build_table()) if summary.composition else []
    return {
        "summary": summary,
        "findings": build_findings(summary, links.format_name),
        "limitation": LIMITATION,
        "cluster_table": build_table(
            "clusters", list_records(summary.cluster_table), columns.list_cluster_columns()
        ),
        "clusters": build_cluster_sections(summary, links, columns, destinations, markers, tests),
        "embedding": embedding
        and build_embedding_data(summary, embedding, drawn_cells, destinations, links, colours),
        "perturbation_names": list(map(columns.format_perturbation, result.perturbations)),
        "merging": _build_merging_section(summary, columns),
        "markers": _build_marker_section(summary, links, columns, markers),
        "composition": _build_composition_section(summary, links, columns, tests),
        "agreement_figure": _render_figure(draw_agreement, [result]),
        "perturbation_table": build_table(
            "perturbations", list_records(summary.run_summary), columns.list_perturbation_columns()
        ),
        "run_table": build_table("runs", list_records(result.runs), columns.list_run_columns()),
        "recipe_table": build_full_table("recipe", build_recipe_table(result).map(str)),
        "methods": format_methods(summary),
    }


def _build_merging_section(summary: ResultSummary, columns: ColumnSets) -> Section:
    groups = [] if summary.merging is None else list_records(summary.merging.groups)
    pairs = summary.boundaries.table
    verdicts = [
        f"{count:,} {verdict}" for verdict, count in pairs["verdict"].value_counts().items()
    ]
    return {
        "group_table": build_table(
            "merged_groups",
            [group for group in groups if len(group["clusters"]) > 1],
            columns.list_group_columns(),
        ),
        "pair_counts": verdicts
        and f"{format_count(len(pairs), 'adjacent pair')}: {join_words(verdicts)}.",
        "boundary_table": build_table(
            "boundaries", list_records(pairs), columns.list_boundary_columns()
        ),
    }


def _build_marker_section(
    summary: ResultSummary, links: ClusterLinks, columns: ColumnSets, markers: list[Record]
) -> Section | None:
    if summary.markers is None:
        return None
    is_linked = has_matching_markers(summary)
    worst_first = sorted(markers, key=lambda marker: marker["n_kept"] / (marker["n_runs"] or 1))
    return {
        "sentences": format_marker_findings(
            summary.markers, links.format_name if is_linked else truncate_text
        ),
        "settings": summary.markers.settings,
        "warning": summary.markers.staleness.short_message,
        "is_linked": is_linked,
        "table": build_table(
            "markers", worst_first, columns.list_marker_columns(is_linked=is_linked)
        ),
    }


def _build_composition_section(
    summary: ResultSummary, links: ClusterLinks, columns: ColumnSets, tests: list[Record]
) -> Section | None:
    if (composition := summary.composition) is None:
        return None
    return {
        "sentences": format_composition_findings(composition, summary.noun, links.format_name),
        "figure": _render_figure(draw_composition, summary.result, composition),
        "table": build_table(
            "composition", tests, columns.list_composition_columns(composition.alpha)
        ),
    }


def build_sweep_section(adata: AnnData, sweep: SweepSummary, annotation: str | None) -> Section:
    labels = None if annotation is None else find_majority_labels(adata, sweep, annotation)
    return {
        "summary": sweep,
        "warnings": sweep.staleness.format_warnings(sweep.key),
        "figure": _render_figure(draw_sweep, sweep, labels),
        "table": build_full_table(sweep.key, sweep.table),
    }


def build_grid_search_section(search: GridSearchSummary) -> Section:
    selected = search.selected.drop(columns=["selected", "random_state"])
    return {
        "summary": search,
        "warnings": search.staleness.format_warnings(search.key),
        "figure": _render_figure(draw_grid_search, search),
        "selected_table": build_full_table(f"{search.key}_selected", selected),
        "table": build_full_table(search.key, search.table),
    }


def build_snc_sections(adata: AnnData) -> list[Section]:
    sections = []
    for key in list_result_keys(adata, ResultType.SNC):
        stored = open_snc(adata, key)
        settings = stored.entry["params"]
        sections.append(
            {
                "settings": settings,
                "is_sampled": bool(stored.entry["sampled"]),
                "warnings": stored.staleness.format_warnings(key),
                "figure": settings["local"] and _render_figure(draw_snc, adata, stored),
                "table": build_full_table(key, build_snc_table(stored)),
            }
        )
    return sections


def _render_figure(draw: Callable[..., Any], *arguments: Any) -> str:
    return encode_data_url("image/svg+xml", render_svg(partial(draw, *arguments)).encode())
