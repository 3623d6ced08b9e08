"""The page as a document. ``text/test_numbers.py`` checks its numbers."""

import hashlib
import re
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from report_page import (
    HOSTILE_LABELS,
    read_csv,
    read_embedding_data,
    read_rows,
    rename_clusters,
    write_page,
)
from support import NO_PROGRESS, add_leiden, add_neighbors, make_adata, make_cells, run_tool

import scstab
from scstab import get
from scstab._report import clusters, embedding
from scstab._report import page as page_module
from scstab._text.tables import format_csv_line


def list_section_ids(page):
    return [section["id"] for section in page.select("main > section")]


def compare_noisy_partitions(cell_count, sizes, run_count=3):
    """Return random coordinates, with partitions in which a third of the cells are reassigned."""
    generator = np.random.default_rng(0)
    codes = np.repeat(np.arange(len(sizes)), sizes)
    adata = make_adata(generator.normal(size=(cell_count, 2)), reference=pd.Categorical(codes))
    for run in range(run_count):
        is_reassigned = generator.random(cell_count) < 1 / 3
        adata.obs["rerun"] = np.where(is_reassigned, generator.permutation(codes), codes)
        scstab.tl.compare(adata, "reference", partitions="rerun", name=f"set{run}")
    return adata


def test_page_has_a_section_for_each_result_and_only_internal_links(counts, tmp_path):
    counts.obs["sample"] = np.arange(600) % 6
    counts.obs["condition"] = np.where(counts.obs["sample"] % 2, "ill", "well")
    run_tool("seed", counts)
    scstab.tl.markers(counts)
    scstab.tl.snc(counts, local=True, n_draws=5)
    scstab.tl.resolution_sweep(counts, resolutions=[0.5, 2], n_runs=3, **NO_PROGRESS)
    page = write_page(counts, tmp_path, sample="sample", condition="condition")
    assert list_section_ids(page) == [
        *("perturbations", "boundaries", "composition", "markers"),
        *("sweep-1", "snc-1", "methods"),
    ]
    for paragraph in page.select("#boundaries > p:not(.note), #markers > p:not(.note)"):
        assert page.main.text.count(paragraph.text) == 1
    targets = {f"#{element['id']}" for element in page.select("[id]")}
    urls = [element.get("href") or element["src"] for element in page.select("[href], [src]")]
    assert all(url in targets or url.startswith("data:") for url in urls)
    sweep = read_csv(page.select_one("#sweep-1 .table"))
    assert sweep["n_clusters"].tolist() == get.sweep(counts)["n_clusters"].tolist()


def test_grid_search_has_a_section_alone_and_a_methods_sentence_with_a_result(adata, tmp_path):
    scstab.tl.grid_search(
        adata, n_pcs=[5, 10], n_neighbors=15, n_clusters=5, n_runs=2, **NO_PROGRESS
    )
    page, expected = write_page(adata, tmp_path), get.grid_search(adata)
    assert list_section_ids(page) == ["grid-search-1"]
    selected, table = page.select(".table")
    assert read_csv(table)["subsample_ari"].tolist() == pytest.approx([*expected["subsample_ari"]])
    assert {int(row["Row"]) for row in read_rows(selected)} == set(expected.query("selected").index)
    scstab.tl.compare(adata, "leiden", partitions="truth")
    assert page.select_one("#grid-search-1 > .note").text in get.methods(adata)


def test_every_mention_of_a_cluster_links_to_its_section(scored, tmp_path):
    names = [f"type_{letter}" for letter in "abcdefghijklmnop"]
    page = write_page(rename_clusters(scored, names), tmp_path, min_jaccard=0.95)
    mentions = [text for text in page.main.find_all(string=True) if "type_" in text]
    mentions = [text for text in mentions if text.parent.name not in ("h2", "script")]
    assert len(mentions) > 30
    for text in mentions:
        assert page.find(id=text.parent["href"][1:]).h2.text == f"Cluster {text}"


def test_hostile_labels_stay_text_in_the_page_and_in_csv(scored, tmp_path):
    ordinary_tags = [tag.name for tag in write_page(scored, tmp_path).find_all()]
    page = write_page(rename_clusters(scored, HOSTILE_LABELS), tmp_path)
    assert [tag.name for tag in page.find_all()] == ordinary_tags
    headings = {section.h2.text for section in page.select(".cluster")}
    assert headings >= {f"Cluster {label}" for label in HOSTILE_LABELS}
    saved_labels = set(read_csv(page.select_one("[data-table=clusters]"))["cluster"])
    assert saved_labels >= {f"'{label}" if label[0] in "=@" else label for label in HOSTILE_LABELS}


def test_saved_tables_join_lists_and_shares_with_semicolons(scored, tmp_path):
    page = write_page(scored, tmp_path, min_jaccard=0.95)
    fields = pd.concat(
        read_csv(table, dtype=str).stack() for table in page.select(".table")
    ).dropna()
    assert not fields.str.contains(r"^(?:\['|\{|\[\]|None$)").any()
    assert fields.str.fullmatch(r"\d: 0\.\d+; \d: 0\.\d+").any()
    assert format_csv_line([["8", "9"], ["=A1", "x,y"], None]) == """8; 9,"'=A1; x,y","""


@pytest.mark.parametrize(
    ("n_pcs", "change"), [([2, 3], "fewer PCs"), ([2, 10], "fewer or more PCs"), ([10], "more PCs")]
)
def test_counts_say_what_they_count(adata, tmp_path, n_pcs, change):
    add_leiden(add_neighbors(adata, use=A.obsm["X_pca"], n_pcs=6))
    scstab.tl.representation(adata, n_pcs=n_pcs, snc=False, **NO_PROGRESS)
    page = write_page(adata, tmp_path, min_jaccard=1)
    cells = read_rows(page.select_one("#clusters .table"))[0]
    runs = f"{len(n_pcs)} run{'s' * (len(n_pcs) > 1)}"
    assert f"recovered in 0 of {runs} with {change}." in page.select_one(".recovery").text
    assert re.search(rf" in \d of {len(n_pcs)} failed runs?$", cells["Most frequent failure"])
    assert page.select_one(".status b").text == "Not reproducible on fixed coordinates"
    assert page.h1.text == "Stability of leiden on fixed coordinates"


def test_annotation_and_qc_apply_to_the_page(scored, tmp_path):
    scored.obs["depth"] = np.arange(scored.n_obs) + 0.5
    options = {"annotation": "truth", "qc": "depth", "sample": "donor", "min_recovery": 0.99}
    page = write_page(scored, tmp_path, basis="pca", **options)
    expected = get.clusters(scored, by="cluster", **options)
    rows = read_rows(page.select_one("[data-table=clusters]"))
    assert [row["Label"] for row in rows] == list(expected.index)
    assert [row["Reproducible"] == "yes" for row in rows] == list(expected["reproducible"])
    assert (
        f"Median depth: {expected['median_depth'].iloc[0]:g}." in page.select_one(".cluster").text
    )
    assert read_embedding_data(page)["name"] == "PC"


def test_markers_of_other_labels_are_not_attributed_to_a_label(counts, tmp_path):
    run_tool("seed", counts)
    scstab.tl.markers(counts)
    counts.obs["reversed"] = counts.obs["leiden"].cat.rename_categories(list("3210"))
    page = write_page(counts, tmp_path, annotation="reversed")
    assert len(read_rows(page.select_one("#markers .table"))) == len(get.markers(counts))
    assert not page.select(".cluster [data-table$=markers], #markers td a")


def test_page_without_coordinates_omits_only_the_embedding(adata, tmp_path):
    adata.obsm.clear()
    scstab.tl.compare(adata, "leiden", partitions="truth")
    page = write_page(adata, tmp_path)
    assert page.find(id="embedding") is None
    assert len(page.select(".cluster")) == adata.obs["leiden"].nunique()
    assert (tmp_path / "report.html").stat().st_size < 200_000
    with pytest.raises(ValueError, match="elsewhere") as reason:
        get.boundaries(adata)
    assert page.main.text.count(str(reason.value)) == 1


def test_page_of_16_000_cells_in_100_long_named_clusters_is_under_5_mb(tmp_path):
    adata = compare_noisy_partitions(16_000, [160] * 100, run_count=6)
    adata.obs["reference"] = adata.obs["reference"].cat.rename_categories(
        "CD4-positive, alpha-beta memory T cell, subtype {}, from inflamed tissue".format
    )
    scstab.report(adata, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_bytes().count(b'<section class="cluster') == 100
    assert (tmp_path / "report.html").stat().st_size < 5_000_000


def test_sample_of_drawn_cells_is_bounded_and_keeps_small_clusters(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "MAX_DRAWN_CELLS", 500)
    adata = compare_noisy_partitions(10_000, [7_000, 2_990, 10], run_count=1)
    adata.obsm["X_pca"][:50] = np.nan
    drawn_counts = np.bincount(read_embedding_data(write_page(adata, tmp_path))["cluster"])
    assert (drawn_counts.sum(), drawn_counts[2]) == (500, 10)
    assert drawn_counts[0] > drawn_counts[1]


def test_clusters_beyond_the_limit_have_a_row_but_no_link(tmp_path):
    cluster_count = clusters.MAX_SECTIONS + 5
    adata = compare_noisy_partitions(10 * cluster_count, [10] * cluster_count, run_count=1)
    page = write_page(adata, tmp_path)
    has_link = [row.td.a is not None for row in page.select("#clusters tbody tr")]
    assert has_link == [True] * clusters.MAX_SECTIONS + [False] * 5


def test_oversized_page_drops_the_sections_of_the_best_clusters(tmp_path, monkeypatch):
    adata = compare_noisy_partitions(400, [10] * 40, run_count=1)
    assert len(write_page(adata, tmp_path).select(".cluster")) == 40
    max_bytes = (tmp_path / "report.html").stat().st_size - 1_000
    monkeypatch.setattr(page_module, "MAX_PAGE_BYTES", max_bytes)
    page = write_page(adata, tmp_path)
    assert (tmp_path / "report.html").stat().st_size <= max_bytes
    names = [f"Cluster {link.text}" for link in page.select("#clusters td:first-child a")]
    assert names == [heading.text for heading in page.select(".cluster h2")]
    assert names == [f"Cluster {name}" for name in get.clusters(adata, by="cluster").index[:20]]


@pytest.mark.parametrize("section_id", ["snc-1", "sweep-1"])
def test_stale_sweep_or_snc_result_is_reported_without_a_stability_result(section_id, tmp_path):
    adata = make_cells(sizes=(60, 60))
    if section_id == "snc-1":
        scstab.tl.snc(adata, n_draws=5)
        adata.obsm["X_umap"] = adata.obsm["X_umap"][::-1]
    else:
        scstab.tl.resolution_sweep(adata, resolutions=[5], null=False, n_runs=3, **NO_PROGRESS)
        adata = adata[:80].copy()
    with pytest.warns(UserWarning, match="stale"):
        page = write_page(adata, tmp_path, annotation="truth", basis="umap", min_recovery=0.9)
    assert list_section_ids(page) == [section_id]
    assert "stale" in page.select_one(f"#{section_id} .warning").text


def test_stale_result_keeps_its_counts_under_a_warning(scored, tmp_path):
    expected = get.clusters(scored, by="cluster")["n_recovered"]
    subset = scored[scored.obs["leiden"] != "0"].copy()
    with pytest.warns(UserWarning, match="stale"):
        page = write_page(subset, tmp_path)
    assert "stale" in page.select_one(".warning").text
    assert read_csv(page.select_one("[data-table=clusters]"))["n_recovered"].tolist() == [*expected]
    assert len(read_embedding_data(page)["x"]) == subset.n_obs


def test_failed_report_leaves_the_previous_file(scored, tmp_path):
    (tmp_path / "report.html").write_text("previous")
    with pytest.raises(ValueError, match="annotation='nothing'"):
        scstab.report(scored, tmp_path / "report.html", annotation="nothing")
    with pytest.raises(ValueError, match="both sample= and condition="):
        scstab.report(scored, tmp_path / "report.html", condition="donor")
    with pytest.raises(ValueError, match=r"ends in \.html"):
        scstab.report(scored, tmp_path / "cells.h5ad")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_vendored_library_has_the_recorded_hash():
    directory = files("scstab._report") / "echarts"
    source = (directory / "echarts.common.min.js").read_text(encoding="utf-8")
    assert hashlib.sha256(source.encode()).hexdigest() in (directory / "README.md").read_text()
