"""The page's layout, events and downloads in Firefox.

Playwright sends commands that Firefox ESR does not know, so these tests use Marionette.
"""

import gc
import warnings
from xml.etree import ElementTree

import pandas as pd
import pytest
from PIL import Image
from report_page import CHART, LOCATE_LABELS, find_browser

import scstab
from scstab import get

THRESHOLDS = {"min_jaccard": 0.9}
RECORD_ERRORS = "window.errors = []; addEventListener('error', (e) => errors.push(e.message))"


class Page:
    """The report in one session of Firefox, which saves files in ``directory``."""

    def __init__(self, client, directory):
        self.client, self.directory = client, directory

    def open_report(self, width):
        self.client.set_window_rect(width=width, height=1000)
        self.client.navigate("about:blank")
        self.client.navigate((self.directory / "report.html").as_uri())
        self.evaluate(RECORD_ERRORS)

    def evaluate(self, expression):
        return self.client.execute_script(f"return {expression}", sandbox=None)

    def find_element(self, selector):
        return self.client.find_element("css selector", selector)

    def wait_until(self, condition):
        from marionette_driver import Wait

        Wait(self.client, timeout=20).until(lambda _: condition())

    def click_position(self, x, y):
        pointer = self.client.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        pointer.pointer_move(round(x), round(y)).click().perform()

    def expect_selection(self, name):
        heading = "document.querySelector('.cluster:target h2')?.textContent"
        self.wait_until(lambda: self.evaluate(heading) == f"Cluster {name}")

    def download_file(self, selector, file_name):
        path = self.directory / file_name
        self.find_element(selector).click()
        self.wait_until(lambda: path.exists() and path.stat().st_size > 0)
        return path


@pytest.fixture(scope="module")
def session(_scored, tmp_path_factory):
    executable = find_browser("SCSTAB_FIREFOX", ("firefox-esr", "firefox"))
    directory = tmp_path_factory.mktemp("firefox")
    scstab.report(_scored, directory / "report.html", **THRESHOLDS)
    preferences = {"browser.download.folderList": 2, "browser.download.dir": str(directory)}
    # The client has a SyntaxWarning, and leaves a socket open for each attempt to connect.
    with warnings.catch_warnings(action="ignore"):
        from marionette_driver.marionette import Marionette

        paths = {"bin": executable, "workspace": str(directory), "gecko_log": str(directory)}
        client = Marionette(app="fxdesktop", headless=True, port=0, prefs=preferences, **paths)
        client.start_session()
        gc.collect()
    yield Page(client, directory)
    with warnings.catch_warnings(action="ignore"):
        client.quit(in_app=False)
        client.cleanup()
        client.instance.profile.cleanup()
        gc.collect()


@pytest.fixture
def page(session):
    session.open_report(1440)
    yield session
    assert session.evaluate("errors") == []


@pytest.fixture(scope="module")
def clusters(_scored):
    return get.clusters(_scored, by="cluster", **THRESHOLDS)


def test_names_select_a_cluster_and_reset_the_view(page, clusters):
    name, x, y = next(
        label for label in page.evaluate(LOCATE_LABELS) if label[0] == clusters.index[0]
    )
    page.click_position(x, y)
    page.expect_selection(name)
    page.find_element(".cluster:target [data-moves]").click()
    page.find_element("[data-zoom='0.5']").click()
    assert page.evaluate(f"{CHART}.getOption().dataZoom[0].start") == 25
    box = page.evaluate(
        "document.querySelector(':target nav > :last-child').getBoundingClientRect().toJSON()"
    )
    for name in clusters.index[1:3]:
        page.click_position(box["x"] + 5, box["y"] + 5)
        page.expect_selection(name)
    page.wait_until(lambda: page.find_element("#legend").text == name)
    assert page.evaluate(f"{CHART}.getOption().dataZoom[0].start") == 0
    assert page.find_element("#colour-by").get_property("value") == "label"


def test_wheel_over_the_embedding_scrolls_the_page(page):
    wheel = page.client.actions.sequence("wheel", "wheel")
    wheel.scroll(0, 0, 0, 200, origin=page.find_element("#chart")).perform()
    page.wait_until(lambda: page.evaluate("scrollY") > 50)
    assert page.evaluate(f"{CHART}.getOption().dataZoom[0].start") == 0


def test_narrow_page_has_the_embedding_between_summary_and_tables(page):
    page.open_report(500)  # Firefox has no narrower window.
    page.find_element("#clusters td a").click()
    summary, figure, tables = (
        page.find_element(selector).rect
        for selector in (":target .cluster-summary", "#embedding", ":target .cluster-tables")
    )
    assert 0 <= figure["y"] - summary["y"] - summary["height"] < 20
    assert figure["y"] + figure["height"] <= tables["y"] + 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 500


def test_sorted_table_and_figures_are_saved(page, clusters):
    page.find_element("#clusters th:last-child").click()
    saved = pd.read_csv(page.download_file("#clusters .save-table", "leiden_clusters.csv"))
    assert list(saved["size"]) == sorted(clusters["size"])
    stem = "leiden_UMAP_coloured_by_cluster"
    svg = ElementTree.parse(page.download_file("#embedding [data-export=svg]", f"{stem}.svg"))
    assert page.client.title in {text.text for text in svg.iterfind(".//{*}text")}
    for figure, name in (("#embedding", stem), ("#perturbations", "leiden_agreement")):
        with Image.open(page.download_file(f"{figure} [data-export=png]", f"{name}.png")) as image:
            assert len(image.getcolors(image.width * image.height)) > 50
