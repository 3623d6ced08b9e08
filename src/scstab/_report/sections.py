"""The values that the template receives for each section of the page."""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any

from anndata import AnnData

from .._analyses.interface import Analysis, TableView, draw_analysis, has_figure
from .._core.states import ResultType
from .._io.layout import list_result_keys
from .._results.tables import Destinations, build_recipe_table
from .._search.opening import find_majority_labels
from .._search.summary import GridSearchSummary, SweepSummary
from .._summary.findings import LIMITATION, build_findings, list_analysis_findings
from .._summary.methods import format_methods
from .._summary.result import ResultSummary, build_snc_table, open_snc
from ..pl._agreement import draw_agreement
from ..pl._data import find_embedding, read_cluster_colours
from ..pl._embedding import draw_snc
from ..pl._grid_search import draw_grid_search
from ..pl._layout import render_svg
from ..pl._sweep import draw_sweep
from .clusters import build_cluster_sections
from .columns import ColumnSets
from .embedding import build_embedding_data, sample_cells
from .tables import ClusterLinks, build_full_table, build_table, list_records

type Section = dict[str, Any]


def build_stability_section(
    summary: ResultSummary, links: ClusterLinks, basis: str | None
) -> Section:
    result, columns = summary.result, ColumnSets(summary, links)
    embedding = find_embedding(summary.adata, basis)
    drawn_cells = sample_cells(summary, embedding)
    destinations = {
        name: Destinations(result, result.list_runs(name), drawn_cells)
        for name in result.perturbations
    }
    colours = read_cluster_colours(summary.adata, result)
    analyses = [_build_analysis_section(summary, links, analysis) for analysis in summary.analyses]
    findings = build_findings(summary, links.format_name)
    details = [*findings.details, *findings.omitted_details, LIMITATION]
    analysis_findings = list_analysis_findings(summary, links.format_name)
    return {
        "summary": summary,
        "findings": findings,
        # The findings of an analysis open its own section.
        "details": [detail for detail in details if detail not in analysis_findings],
        "cluster_table": build_table(
            "clusters", list_records(summary.cluster_table), columns.list_cluster_columns()
        ),
        "clusters": build_cluster_sections(summary, links, columns, destinations, analyses),
        "embedding": embedding
        and build_embedding_data(summary, embedding, drawn_cells, destinations, links, colours),
        "perturbation_names": list(map(columns.format_change, result.perturbations)),
        "analyses": analyses,
        "agreement_figure": _render_figure(draw_agreement, [result]),
        "perturbation_table": build_table(
            "perturbations", list_records(summary.run_summary), columns.list_perturbation_columns()
        ),
        "run_table": build_table("runs", list_records(result.runs), columns.list_run_columns()),
        "recipe_table": build_full_table("recipe", build_recipe_table(result).map(str)),
        "methods": format_methods(summary),
    }


def _build_analysis_section(
    summary: ResultSummary, links: ClusterLinks, analysis: Analysis
) -> Section:
    format_name = analysis.select_formatter(links.format_name)
    section = analysis.build_section(format_name)
    title = analysis.name.replace("_", " ").capitalize()
    stale_flag = analysis.staleness.short_message

    def build_view(index: int, view: TableView) -> Section:
        stem = f"{analysis.name}_{view.title}" if index else analysis.name
        return {"view": view, "table": build_table(stem, list_records(view.rows), view.columns)}

    return {
        "name": analysis.name,
        "title": title,
        "heading": section.heading,
        "warnings": [f"{title}: {stale_flag}."] if stale_flag else [],
        "findings": analysis.format_findings(format_name),
        "note": section.note,
        "figure": has_figure(analysis) and _render_figure(draw_analysis, analysis, summary.result),
        "tables": [build_view(index, view) for index, view in enumerate(section.tables)],
        "cluster_table": section.cluster_table if analysis.matches_labels else None,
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
    svg = render_svg(partial(draw, *arguments))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
