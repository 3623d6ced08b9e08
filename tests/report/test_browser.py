"""The page in a real browser. Every test also fails on a console error or a network request."""

import os
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from report_page import HOSTILE_LABELS, rename_clusters

import scstab
from scstab import get

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
CHART = "echarts.getInstanceByDom(document.getElementById('chart'))"
THRESHOLDS = {"min_jaccard": 0.9}


@pytest.fixture(scope="module")
def browser():
    if required_name := os.environ.get("SCSTAB_BROWSER"):
        executable = shutil.which(required_name)
        assert executable, f"SCSTAB_BROWSER={required_name!r} is not an executable."
    elif not (executable := next(filter(None, map(shutil.which, BROWSER_NAMES)), None)):
        pytest.skip("needs Chromium or Chrome on PATH, or its path in SCSTAB_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)


def write_report(adata, directory):
    scstab.report(adata, directory / "report.html", **THRESHOLDS)
    return (directory / "report.html").as_uri()


@pytest.fixture(scope="module")
def report_url(browser, _scored, tmp_path_factory):
    return write_report(_scored, tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def clusters(_scored):
    return get.clusters(_scored, by="cluster", **THRESHOLDS)


@pytest.fixture
def blank_page(browser):
    context = browser.new_context(viewport={"width": 1440, "height": 900}, offline=True)
    page, errors, urls = context.new_page(), [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    context.on("request", lambda request: urls.append(request.url))
    yield page
    context.close()
    assert errors == []
    requested_files = {
        url.partition("#")[0] for url in urls if not url.startswith(("blob:", "data:"))
    }
    assert requested_files == {page.url.partition("#")[0]}


@pytest.fixture
def page(blank_page, report_url):
    blank_page.goto(report_url)
    return blank_page


def count_coloured_cells(page):
    """Return the number of cells in each colour, without the background."""
    series = page.evaluate(
        f"{CHART}.getOption().series.filter((series) => series?.large)"
        ".map(({itemStyle, data}) => ({colour: itemStyle.color, count: data.length}))"
    )
    return pd.DataFrame(series).groupby("colour")["count"].sum().drop("#ebebeb", errors="ignore")


def get_zoom_ranges(page):
    return page.evaluate(f"{CHART}.getOption().dataZoom.map(({{start, end}}) => [start, end])")


def locate_cell(page, cell):
    """Return the position of a cell in the viewport."""
    x, y = page.evaluate(f"{CHART}.convertToPixel('grid', [data.x[{cell}], data.y[{cell}]])")
    box = page.locator("#chart").bounding_box()
    return box["x"] + x, box["y"] + y


def download_file(page, selector):
    with page.expect_download() as download:
        page.locator(selector).first.click()
    return download.value.path()


def expect_selection(page, name):
    expect(page.locator(".cluster:visible h2")).to_have_text(f"Cluster {name}")
    expect(page.locator("#clusters")).to_be_hidden()


def test_first_screen_has_the_answer_every_row_and_the_embedding(page, clusters):
    expect(page.locator("#clusters td:first-child")).to_have_text(list(clusters.index))
    for selector in ("#answer", "#clusters table", "#chart"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    assert sorted(count_coloured_cells(page)) == sorted(clusters["size"])


def test_links_select_clusters_and_the_back_button_restores_each_view(page, clusters):
    first, second = clusters.index[:2]
    page.locator("#answer a").first.click()
    expect_selection(page, first)
    expect(page.locator("#legend li")).to_have_text([first])
    assert list(count_coloured_cells(page)) == [clusters["size"][first]]
    page.get_by_role("link", name="Next").click()
    expect_selection(page, second)
    page.go_back()
    expect_selection(page, first)
    page.go_back()
    expect(page.locator("#clusters")).to_be_visible()
    expect(page.locator("#legend li")).to_have_count(len(clusters))
    page.locator("#clusters td:first-child a").nth(1).click()
    page.reload()
    expect_selection(page, second)
    expect(page.locator("#legend li")).to_have_text([second])


def test_hovering_describes_a_cell_and_clicking_selects_its_cluster(page, scored):
    cell = int(scored.obsm["X_umap"][:, 0].argmax())
    row = get.cells(scored).iloc[cell]
    page.mouse.move(*locate_cell(page, cell))
    expect(page.locator("#tooltip")).to_contain_text(f"cluster {row['cluster']}")
    confidence = float(page.locator("#tooltip").inner_text().split()[-1])
    assert confidence == pytest.approx(row["confidence"], abs=0.01)
    page.mouse.click(*locate_cell(page, cell))
    expect_selection(page, row["cluster"])


@pytest.mark.parametrize(("mode", "column"), [("score", "ecs"), ("confidence", "confidence")])
def test_cells_are_coloured_by_their_scores(page, scored, mode, column):
    page.get_by_label("Colour by").select_option(mode)
    steps = (get.cells(scored)[column] * 10 + 1e-5).astype(int).clip(upper=9).value_counts()
    colours = page.evaluate("data.scoreColours")
    assert count_coloured_cells(page).to_dict() == steps.rename(colours.__getitem__).to_dict()


def test_selecting_a_perturbation_shows_the_cells_that_leave_or_join(page):
    page.locator("#clusters td a").first.click()
    page.get_by_role("button", name="subsampling").click()
    expect(page.locator("#colour-by option:checked")).to_contain_text("subsampling")
    moves = pd.DataFrame(page.evaluate("data.moves[document.getElementById('colour-by').value]"))
    selected, labels = int(page.url.rpartition("-")[2]), pd.Series(page.evaluate("data.cluster"))
    destinations = moves.set_index("cell")["destination"].reindex(labels.index)
    shown = destinations[(labels == selected) | (destinations == selected)]
    assert shown.nunique() > 1
    assert sorted(count_coloured_cells(page)) == sorted(shown.value_counts(dropna=False))


def test_wheel_buttons_and_arrow_keys_move_the_view(page):
    page.get_by_label("Zoom in").click()
    assert get_zoom_ranges(page) == [[25, 75], [25, 75]]
    page.locator("#chart").press("ArrowRight")
    assert get_zoom_ranges(page) == [[35, 85], [25, 75]]
    page.get_by_text("Reset zoom").click()
    assert get_zoom_ranges(page) == [[0, 100], [0, 100]]
    page.locator("#chart").hover()
    page.mouse.wheel(0, -500)
    page.evaluate("new Promise((resolve) => setTimeout(resolve, 300))")
    assert all(end - start < 100 for start, end in get_zoom_ranges(page))


def test_keyboard_sorts_the_table_and_selects_a_cluster(page, clusters):
    page.locator("#clusters th button", has_text="Runs recovered").press("Enter")
    page.keyboard.press("Enter")
    ratios = page.locator("#clusters td:nth-child(4)").all_inner_texts()
    assert [int(ratio.split("/")[0]) for ratio in ratios] == list(clusters["n_recovered"])[::-1]
    page.locator("#clusters th button").last.focus()
    page.keyboard.press("Tab")
    name = page.locator(":focus").inner_text()
    page.keyboard.press("Enter")
    expect_selection(page, name)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#clusters")).to_be_visible()


def test_table_saves_as_csv_and_methods_copy(page, clusters, scored):
    saved = pd.read_csv(download_file(page, "#clusters [download]"), dtype={"cluster": str})
    assert list(saved["cluster"]) == list(clusters.index)
    assert list(saved["recovery_rate"]) == pytest.approx(list(clusters["recovery_rate"]))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_text("Copy the paragraph").click()
    expect(page.get_by_role("status")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == get.methods(scored, **THRESHOLDS)


@pytest.mark.parametrize("figure", ["#embedding", "#perturbations"])
def test_figure_saves_as_svg_and_png(page, figure):
    svg = ElementTree.parse(download_file(page, f"{figure} [data-export=svg]")).getroot()
    assert len(svg.findall(".//{*}path")) > 5
    with Image.open(download_file(page, f"{figure} [data-export=png]")) as image:
        assert (image.format, image.width > 1000) == ("PNG", True)
        assert len(image.getcolors(image.width * image.height)) > 50


@pytest.mark.parametrize("width", [360, 1440])
def test_page_fits_the_viewport(page, clusters, width):
    page.set_viewport_size({"width": width, "height": 740})
    expect(page.locator("#answer")).to_be_in_viewport(ratio=0.99)
    page.locator("#clusters td a").first.click()
    expect(page.locator(".cluster:visible h2")).to_be_in_viewport()
    page.locator("details").evaluate_all("(elements) => elements.forEach((e) => (e.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert 300 < page.locator("#chart canvas").first.bounding_box()["width"] < width


def test_print_shows_the_table_and_each_failing_cluster_without_clipping(page, clusters):
    page.set_viewport_size({"width": 720, "height": 1000})
    page.emulate_media(media="print")
    failing = clusters.index[~clusters["reproducible"]]
    assert len(failing) > 0
    expect(page.locator(".cluster:visible h2")).to_have_text(
        [f"Cluster {name}" for name in failing]
    )
    expect(page.locator("#clusters")).to_be_visible()
    expect(page.locator(".button:visible")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 720


def test_hostile_labels_stay_text(blank_page, scored, tmp_path):
    page, cell = blank_page, int(scored.obsm["X_umap"][:, 0].argmax())
    page.goto(write_report(rename_clusters(scored, HOSTILE_LABELS), tmp_path))
    for index, label in enumerate(HOSTILE_LABELS):
        page.locator("#legend a").nth(index).click()
        expect_selection(page, label)
        page.go_back()
        expect(page.locator("#legend a")).to_have_count(scored.obs["leiden"].nunique())
    page.mouse.move(*locate_cell(page, cell))
    expect(page.locator("#tooltip")).to_contain_text(scored.obs["leiden"].iloc[cell][:20])
    svg = ElementTree.parse(download_file(page, "#embedding [data-export=svg]")).getroot()
    assert set(HOSTILE_LABELS[1:]) <= {text.text for text in svg.iterfind(".//{*}text")}
    expect(page.locator("img:not(.static img)")).to_have_count(0)
    expect(page).to_have_title("Stability of leiden")


def test_selection_works_without_an_embedding(blank_page, adata, tmp_path):
    adata.obsm.clear()
    scstab.tl.compare(adata, "leiden", partitions="truth")
    blank_page.goto(write_report(adata, tmp_path))
    blank_page.locator("#clusters td a").first.click()
    expect_selection(blank_page, get.clusters(adata, by="cluster", **THRESHOLDS).index[0])
