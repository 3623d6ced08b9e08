"""Assemble the sections, the style sheet and the scripts into one HTML document."""

import base64
import hashlib
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
from anndata import AnnData

from .._search.opening import open_grid_searches, open_sweeps
from .._summary.result import ResultSummary
from .sections import (
    Section,
    build_grid_search_section,
    build_snc_sections,
    build_stability_section,
    build_sweep_section,
)
from .tables import ClusterLinks, render_links

MAX_PAGE_BYTES = 5_000_000
_MIN_SECTIONS = 10
_EMBEDDING_SCRIPTS = ("echarts/echarts.common.min.js", "embedding.js")
_LICENCE_FILES = ("NOTICE", "LICENSE", "LICENSE-d3", "LICENSE-zrender")


def render_page(
    adata: AnnData, summary: ResultSummary | None, annotation: str | None, basis: str | None
) -> str:
    """Return the page. Without ``summary``, it has only the sections of the other tools."""
    links = ClusterLinks(() if summary is None else summary.recovery.clusters)
    stability = None if summary is None else build_stability_section(summary, links, basis)
    sweeps = open_sweeps(adata) if summary is None else summary.sweeps
    searches = open_grid_searches(adata) if summary is None else summary.grid_searches
    has_embedding = bool(stability and stability["embedding"])
    script_names = ("page.js", *_EMBEDDING_SCRIPTS) if has_embedding else ("page.js",)
    scripts = list(map(_read_asset, script_names))
    return _render_within_limit(
        links,
        stability,
        sweeps=[build_sweep_section(adata, sweep, annotation) for sweep in sweeps],
        grid_searches=list(map(build_grid_search_section, searches)),
        snc_results=build_snc_sections(adata),
        scripts=scripts,
        script_hashes=list(map(_hash_script, scripts)),
        licences=[_read_asset(f"echarts/{name}") for name in _LICENCE_FILES],
    )


def _render_within_limit(links: ClusterLinks, stability: Section | None, **values: Any) -> str:
    """Halve the number of cluster sections until the page fits ``MAX_PAGE_BYTES``."""
    sections = stability["clusters"] if stability else []
    while True:
        names_by_index = {section["index"]: section["name"] for section in sections}
        page = _render_template(
            partial(render_links, names_by_index=names_by_index),
            values | {"stability": stability, "cluster_sections": sections},
        )
        if len(page.encode()) <= MAX_PAGE_BYTES or len(sections) <= _MIN_SECTIONS:
            return page
        sections = sections[: max(_MIN_SECTIONS, len(sections) // 2)]


def _render_template(link_clusters: Callable[[str], str], values: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["link_clusters"] = link_clusters
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(values)


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash_script(script: str) -> str:
    """Return the expression by which the content security policy allows ``script``."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
