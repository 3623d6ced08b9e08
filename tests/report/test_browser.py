"""The page in Chromium. Every test also fails on a console error or a network request."""

import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from report_page import CHART, HOSTILE_LABELS, LOCATE_LABELS, find_browser, rename_clusters

import scstab
from scstab import get

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
THRESHOLDS = {"min_jaccard": 0.9}


@pytest.fixture(scope="module")
def browser():
    executable = find_browser("SCSTAB_BROWSER", BROWSER_NAMES)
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


def start_download(page, selector):
    with page.expect_download() as download:
        page.locator(selector).first.click()
    return download.value


def download_file(page, selector):
    return start_download(page, selector).path()


def read_svg_texts(path):
    return {text.text for text in ElementTree.parse(path).iterfind(".//{*}text")}


def open_all_details(page):
    page.locator("main details").evaluate_all("(all) => all.forEach((e) => (e.open = true))")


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
    page.keyboard.down("Control")
    page.mouse.wheel(0, -500)
    page.wait_for_function(f"() => {CHART}.getOption().dataZoom.every(({{end}}) => end < 100)")


def test_wheel_and_swipe_over_the_embedding_scroll_the_page(page):
    page.locator("#chart").hover()
    page.mouse.wheel(0, 120)
    page.wait_for_function("() => scrollY > 50")
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    page.reload()
    page.evaluate("scrollTo(0, 0)")
    box = page.locator("#chart").bounding_box()
    for step, event in enumerate(["touchStart", *["touchMove"] * 5]):
        point = {"x": box["x"] + 50, "y": box["y"] + 300 - 40 * step}
        session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": [point]})
    page.wait_for_function("() => scrollY > 50")
    assert get_zoom_ranges(page) == [[0, 100], [0, 100]]


def test_new_selection_resets_the_zoom_and_the_colouring(page):
    page.locator("#clusters td a").first.click()
    page.get_by_role("button", name="subsampling").click()
    page.get_by_label("Zoom in").click()
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_label("Colour by")).to_have_value("label")
    assert get_zoom_ranges(page) == [[0, 100], [0, 100]]


@pytest.mark.parametrize("width", [390, 1440])
def test_next_stays_under_the_pointer(page, clusters, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.locator("#clusters td a").first.click()
    box = page.get_by_role("link", name="Next").bounding_box()
    for name in [*clusters.index[1:], clusters.index[-1]]:
        page.mouse.click(box["x"] + 5, box["y"] + 5)
        expect_selection(page, name)


def test_every_name_on_the_embedding_selects_its_cluster(blank_page, scored, tmp_path):
    """Each cluster is a ring, so no cell lies under its name."""
    codes, angles = scored.obs["leiden"].cat.codes.to_numpy(), np.arange(scored.n_obs)
    scored.obsm["X_umap"] = np.c_[3 * codes + np.cos(angles), np.sin(angles)]
    blank_page.goto(write_report(scored, tmp_path))
    labels = blank_page.evaluate(LOCATE_LABELS)
    assert len(labels) == scored.obs["leiden"].nunique()
    for name, x, y in labels:
        blank_page.mouse.click(x, y + 3)
        expect_selection(blank_page, name)


def test_keyboard_sorts_the_table_and_selects_a_cluster(page, clusters):
    expect(page.locator("#clusters [aria-sort=ascending]")).to_have_text("Recovered in")
    page.locator("#clusters [aria-sort] button").press("Enter")
    ratios = page.locator("#clusters td:nth-child(3)").all_inner_texts()
    assert [int(ratio.split()[0]) for ratio in ratios] == list(clusters["n_recovered"])[::-1]
    expect(page.locator("#clusters")).not_to_contain_text(re.compile("worst first", re.IGNORECASE))
    page.locator("#clusters th button").last.focus()
    page.keyboard.press("Tab")
    name = page.locator(":focus").inner_text()
    page.keyboard.press("Enter")
    expect_selection(page, name)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#clusters")).to_be_visible()


def test_table_saves_as_csv_in_the_order_on_screen(page, clusters):
    page.locator("#clusters th", has_text=re.compile("^Cells$")).click()
    download = start_download(page, "#clusters .save-table")
    saved = pd.read_csv(download.path(), dtype={"cluster": str})
    assert download.suggested_filename == "leiden_clusters.csv"
    assert list(saved["cluster"]) == page.locator("#clusters td:first-child").all_inner_texts()
    assert list(saved["size"]) == sorted(clusters["size"]) != list(clusters["size"])
    assert list(saved["recovery_rate"]) == pytest.approx(
        [*clusters["recovery_rate"][saved["cluster"]]]
    )


def test_saved_figures_have_a_title_and_their_own_file_name(page, clusters):
    downloads = [start_download(page, "#embedding [data-export=svg]")]
    downloads.append(start_download(page, "#perturbations [data-export=svg]"))
    page.locator("#clusters td a").first.click()
    expect_selection(page, name := clusters.index[0])
    page.get_by_label("Colour by").select_option("score")
    downloads.append(start_download(page, "#embedding [data-export=svg]"))
    assert [download.suggested_filename for download in downloads] == [
        "leiden_UMAP_coloured_by_cluster.svg",
        "leiden_agreement.svg",
        f"leiden_UMAP_cluster_{name}_coloured_by_cell_score.svg",
    ]
    assert "Agreement of each run with leiden" in " ".join(read_svg_texts(downloads[1].path()))
    title = {page.title(), f"UMAP, cluster {name}, coloured by cell score"}
    assert title <= read_svg_texts(downloads[2].path())


def test_methods_copy(page, scored):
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


@pytest.mark.parametrize("width", [360, 1024, 1440])
def test_page_fits_the_viewport(page, clusters, width):
    page.set_viewport_size({"width": width, "height": 740})
    expect(page.locator("#answer")).to_be_in_viewport(ratio=0.99)
    page.locator("#clusters td a").first.click()
    expect(page.locator(".cluster:visible h2")).to_be_in_viewport()
    open_all_details(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert 300 < page.locator("#chart canvas").first.bounding_box()["width"] < width


@pytest.mark.parametrize("width", [390, 1024])
def test_narrow_page_shows_the_failure_and_then_the_embedding(page, width):
    page.set_viewport_size({"width": width, "height": 844})
    row = page.locator("#clusters tbody tr").first
    row.scroll_into_view_if_needed()
    expect(row.locator("td", has_text="failed run")).to_be_in_viewport(ratio=0.99)
    page.locator("#clusters .scroll").evaluate("(element) => element.scrollTo(9999, 0)")
    for cell in (row.locator("td").first, row.locator("td").last):
        expect(cell).to_be_in_viewport(ratio=0.9)
    row.locator("a").first.click()
    summary, figure, tables = (
        page.locator(f"{selector}:visible").bounding_box()
        for selector in (".cluster-summary", "#embedding", ".cluster-tables")
    )
    assert 0 <= figure["y"] - summary["y"] - summary["height"] < 20
    assert figure["y"] + figure["height"] <= tables["y"] + 1
    expect(page.locator("#chart")).to_be_in_viewport(ratio=0.5)


def test_open_wide_table_does_not_widen_the_printout(blank_page, scored, tmp_path):
    scstab.tl.resolution_sweep(scored, resolutions=[0.5, 2], n_runs=3, progress=False)
    blank_page.goto(write_report(scored, tmp_path))
    blank_page.set_viewport_size({"width": 700, "height": 1000})
    open_all_details(blank_page)
    wide_table = blank_page.locator("#sweep-1 table")
    assert wide_table.bounding_box()["width"] > 900
    blank_page.emulate_media(media="print")
    assert wide_table.bounding_box()["width"] <= 700
    blank_page.wait_for_function("() => document.documentElement.scrollWidth <= 700")


def test_print_shows_the_table_and_each_failing_cluster_without_clipping(page, clusters):
    page.set_viewport_size({"width": 720, "height": 1000})
    page.get_by_label("Colour by").select_option("confidence")
    page.emulate_media(media="print")
    caption = page.locator("#embedding").inner_text()
    assert "coloured by confidence" in caption
    assert "zoom" not in caption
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
    assert set(HOSTILE_LABELS[1:]) <= read_svg_texts(
        download_file(page, "#embedding [data-export=svg]")
    )
    saved_labels = set(pd.read_csv(download_file(page, "#clusters .save-table"))["cluster"])
    assert saved_labels >= {f"'{label}" if label[0] in "=@" else label for label in HOSTILE_LABELS}
    expect(page.locator("img:not(.static img)")).to_have_count(0)
    expect(page).to_have_title("Stability of leiden on fixed coordinates")


def test_selection_works_without_an_embedding(blank_page, adata, tmp_path):
    adata.obsm.clear()
    scstab.tl.compare(adata, "leiden", partitions="truth")
    blank_page.goto(write_report(adata, tmp_path))
    blank_page.locator("#clusters td a").first.click()
    expect_selection(blank_page, get.clusters(adata, by="cluster", **THRESHOLDS).index[0])
