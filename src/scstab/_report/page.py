"""The values of each section, and the HTML document with its style sheet and scripts."""

import base64
import hashlib
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

import jinja2
from anndata import AnnData

from .._analyses.interface import Analysis, TableView, draw_analysis, has_figure
from .._core.states import ResultType
from .._io.layout import list_result_keys
from .._results.tables import Destinations, build_recipe_table
from .._search.opening import find_majority_labels, open_grid_searches, open_sweeps
from .._search.summary import GridSearchSummary, SweepSummary
from .._summary.findings import LIMITATION, build_findings, list_analysis_findings
from .._summary.methods import format_methods
from .._summary.result import ResultSummary, build_snc_table, open_snc
from .._text.names import format_change, format_perturbation, format_run, truncate_text
from .._text.tables import Column
from ..pl._cells import draw_snc
from ..pl._data import find_embedding, read_cluster_colours
from ..pl._layout import render_svg
from ..pl._runs import draw_agreement
from ..pl._search import draw_grid_search, draw_sweep
from .clusters import ClusterTables
from .embedding import build_embedding_data, sample_cells
from .tables import ClusterLinks, build_full_table, build_table, list_records, render_links

type Section = dict[str, Any]

MAX_PAGE_BYTES = 5_000_000
_MIN_SECTIONS = 10
_EMBEDDING_SCRIPTS = ("echarts/echarts.common.min.js", "embedding.js")
_LICENCE_FILES = ("NOTICE", "LICENSE", "LICENSE-d3", "LICENSE-zrender")


def render_page(
    adata: AnnData, summary: ResultSummary | None, annotation: str | None, basis: str | None
) -> str:
    """Return the page. Without ``summary``, it has only the sections of the other tools."""
    stability = summary and _build_stability_section(summary, basis)
    sweeps = summary.sweeps if summary else open_sweeps(adata)
    searches = summary.grid_searches if summary else open_grid_searches(adata)
    script_names = [
        "page.js",
        *(_EMBEDDING_SCRIPTS if stability and stability["embedding"] else ()),
    ]
    scripts = list(map(_read_asset, script_names))
    values = {
        "stability": stability,
        "sweeps": [_build_sweep_section(adata, sweep, annotation) for sweep in sweeps],
        "grid_searches": list(map(_build_grid_search_section, searches)),
        "snc_results": [
            _build_snc_section(adata, key) for key in list_result_keys(adata, ResultType.SNC)
        ],
        "scripts": scripts,
        "script_hashes": list(map(_hash_script, scripts)),
        "licences": [_read_asset(f"echarts/{name}") for name in _LICENCE_FILES],
    }
    # Halve the number of cluster sections until the page fits MAX_PAGE_BYTES.
    sections = stability["clusters"] if stability else []
    while True:
        page = _render_template(values, sections)
        if len(page.encode()) <= MAX_PAGE_BYTES or len(sections) <= _MIN_SECTIONS:
            return page
        sections = sections[: max(_MIN_SECTIONS, len(sections) // 2)]


def _render_template(values: dict[str, Any], cluster_sections: list[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    names_by_index = {section["index"]: section["name"] for section in cluster_sections}
    environment.filters["link_clusters"] = partial(render_links, names_by_index=names_by_index)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(values, cluster_sections=cluster_sections)


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash_script(script: str) -> str:
    """Return the expression by which the content security policy allows ``script``."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _build_stability_section(summary: ResultSummary, basis: str | None) -> Section:
    result, links = summary.result, ClusterLinks(summary.recovery.clusters)
    embedding = find_embedding(summary.adata, basis)
    drawn_cells = sample_cells(summary, embedding)
    destinations = {
        name: Destinations(result, result.list_runs(name), drawn_cells)
        for name in result.perturbations
    }
    colours = read_cluster_colours(summary.adata, result)
    analyses = [_build_analysis_section(summary, links, analysis) for analysis in summary.analyses]
    tables, findings = ClusterTables(summary, links), build_findings(summary, links.format_name)
    details = [*findings.details, *findings.omitted_details, LIMITATION]
    analysis_findings = list_analysis_findings(summary, links.format_name)
    return {
        "summary": summary,
        "findings": findings,
        # The findings of an analysis open its own section.
        "details": [detail for detail in details if detail not in analysis_findings],
        "cluster_table": tables.build_main_table(),
        "clusters": tables.build_sections(destinations, analyses),
        "embedding": embedding
        and build_embedding_data(summary, embedding, drawn_cells, destinations, links, colours),
        "perturbation_names": [format_change(result, name) for name in result.perturbations],
        "analyses": analyses,
        "agreement_figure": _render_figure(draw_agreement, [result]),
        **_build_run_tables(summary),
        "recipe_table": build_full_table("recipe", build_recipe_table(result).map(str)),
        "methods": format_methods(summary),
    }


def _build_run_tables(summary: ResultSummary) -> Section:
    result = summary.result
    perturbation = Column(
        "Perturbation", "perturbation", cache(partial(format_perturbation, result))
    )
    perturbation_columns = [
        perturbation,
        Column("Runs", "n_runs"),
        Column("Median ARI", "ari_median"),
        Column("Lowest ARI", "ari_min"),
        Column("Median ARI of its control", "control_ari_median"),
        Column("Changed", "changed"),
        Column("Held fixed", "held_fixed"),
    ]
    run_columns = [
        Column("Run", "run", lambda run: truncate_text(format_run(result, run), 60)),
        perturbation,
        Column("Cells", "n_cells"),
        Column("Clusters", "n_clusters"),
        Column("ARI", "ari"),
        Column("Mean cell score", "ecs"),
        Column("Steadiness", "steadiness"),
        Column("Cohesiveness", "cohesiveness"),
    ]
    perturbations = list_records(summary.run_summary)
    return {
        "perturbation_table": build_table("perturbations", perturbations, perturbation_columns),
        "run_table": build_table("runs", list_records(result.runs), run_columns),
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


def _build_sweep_section(adata: AnnData, sweep: SweepSummary, annotation: str | None) -> Section:
    labels = None if annotation is None else find_majority_labels(adata, sweep, annotation)
    return {
        "summary": sweep,
        "warnings": sweep.staleness.format_warnings(sweep.key),
        "figure": _render_figure(draw_sweep, sweep, labels),
        "table": build_full_table(sweep.key, sweep.table),
    }


def _build_grid_search_section(search: GridSearchSummary) -> Section:
    selected = search.selected.drop(columns=["selected", "random_state"])
    return {
        "summary": search,
        "warnings": search.staleness.format_warnings(search.key),
        "figure": _render_figure(draw_grid_search, search),
        "selected_table": build_full_table(f"{search.key}_selected", selected),
        "table": build_full_table(search.key, search.table),
    }


def _build_snc_section(adata: AnnData, key: str) -> Section:
    stored = open_snc(adata, key)
    return {
        "settings": stored.entry["params"],
        "is_sampled": bool(stored.entry["sampled"]),
        "warnings": stored.staleness.format_warnings(key),
        "figure": stored.entry["params"]["local"] and _render_figure(draw_snc, adata, stored),
        "table": build_full_table(key, build_snc_table(stored)),
    }


def _render_figure(draw: Callable[..., Any], *arguments: Any) -> str:
    svg = render_svg(partial(draw, *arguments))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
