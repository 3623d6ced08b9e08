"""The layout, legibility and export of the plots."""

import warnings
from functools import partial
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from legibility import PAGE_INCHES, assert_legible, find_text_faults, words
from support import ignore_library_warnings, make_adata, make_cells, run_tool

import scstab
from scstab import get, pl
from scstab._summary.result import ResultSummary, open_result
from scstab.pl import _labels, _layout, _style
from scstab.pl._cluster import draw_cluster
from scstab.pl._runs import draw_agreement

# Machado, Oliveira and Fernandes (2009), at full severity, for linear RGB.
VISION_MATRICES = {
    "usual": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def draw_each_plot(adata, **options):
    """Yield the axes of each plot, and close it before the next is axes."""
    run = get.runs(adata).index[0]
    name = get.clusters(adata, **options).index[0][0]
    annotated_plots = [
        pl.clusters,
        pl.flow,
        pl.overview,
        partial(pl.cluster, name=name, sample="donor"),
    ]
    annotated_plots += [pl.embedding, partial(pl.embedding, run=run)]
    plots = [pl.agreement, pl.scores, pl.pairs, pl.between_runs]
    for plot in [*plots, *(partial(plot, **options) for plot in annotated_plots)]:
        yield plot(adata, show=False)
        plt.close("all")


def build_compared_adata(sizes, names, run_count=3, perturbation_count=1):
    """Return cells with external runs in which 5% are reassigned and some clusters merge."""
    generator = np.random.default_rng(0)
    truth = np.repeat(np.arange(len(sizes)), sizes)
    coordinates = generator.uniform(0, 40, (len(sizes), 2))[truth] + generator.normal(
        size=(len(truth), 2)
    )
    adata = make_adata(coordinates, "X_umap", labels=pd.Categorical.from_codes(truth, names))
    adata.obs["donor"] = pd.Categorical.from_codes(truth % 2, ["a donor with a long name" * 2, "B"])
    for number in range(perturbation_count):
        runs = {}
        for run in range(run_count):
            moved = generator.random(len(truth)) < 0.05
            merged = np.where(truth % 7 == run + 1, truth - 1, truth)
            runs[f"another tool, with its settings {run}"] = np.where(moved, truth[::-1], merged)
        table = pd.DataFrame(runs, adata.obs_names)
        scstab.tl.compare(
            adata, "labels", partitions=table, name=f"a_long_perturbation_name_{number}"
        )
    return adata


def test_find_text_faults_detects_each_kind():
    ax = plt.figure(figsize=(3, 3)).add_axes((0, 0, 1, 1), xticks=[], yticks=[])
    ax.text(0.1, 0.1, "side by side, slanted", rotation=45)
    ax.text(0.2, 0.1, "side by side, slanted", rotation=45)
    assert not find_text_faults(ax)
    ax.text(0.9, 0.9, "over the edge")
    ax.text(0.1, 0.9, "tiny", fontsize=5.9)
    ax.text(0.5, 0.7, "first")
    ax.text(0.55, 0.72, "second")
    assert find_text_faults(ax) == [
        "clipped: 'over the edge'",
        "too small: 'tiny'",
        "overlap: 'first' and 'second'",
    ]
    ax.figure.set_figwidth(20)
    assert "too small: 'first'" in find_text_faults(ax)


def build_long_names():
    names = [
        f"CD8-positive, alpha-beta $x^$ {number} effector memory T cell" for number in range(75)
    ]
    return build_compared_adata(np.arange(75) + 5, names)


CASES = {
    "75 long names": build_long_names,
    "one cluster": lambda: run_tool("seed", make_cells((60,), resolution=0.01), copy=True),
    "12 perturbations": lambda: build_compared_adata(
        [40, 30, 20, 2], list("ABCD"), run_count=1, perturbation_count=12
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_text_is_legible_and_fits_a_page(case):
    for axes in draw_each_plot(CASES[case]()):
        assert_legible(axes)
        assert np.ravel(axes)[0].figure.get_figwidth() <= PAGE_INCHES


def test_stale_result_has_legible_caveat(scored):
    assert "stale" not in words(pl.overview(scored, show=False))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The result .* is stale")
        subset = scored[scored.obs["truth"] != "4"].copy()
        for axes in draw_each_plot(subset, annotation="truth"):
            assert "stale: describes the original cells, 400 of them" in words(axes)
            assert_legible(axes)
        _, ax = plt.subplots(layout="constrained")
        assert "stale" in words(pl.agreement(subset, ax=ax))
        assert_legible(ax)


def test_unreproduced_reference_has_caveat(adata):
    adata.obs["labels"] = pd.Categorical((np.arange(adata.n_obs) % 2).astype(str))
    with ignore_library_warnings():
        scstab.tl.set_reference(adata, "labels", use_rep="X_pca")
        run_tool("seed", adata, "labels")
    assert all("not reproduced" in words(axes) for axes in draw_each_plot(adata))


def test_overview_omits_embedding_panels_without_coordinates(scored):
    axes = pl.overview(scored, show=False)
    assert len(axes) == 5
    assert axes[0].figure.get_figwidth() == pytest.approx(PAGE_INCHES)
    without_embedding = build_compared_adata([20, 10], ["A", "B"])
    del without_embedding.obsm["X_umap"]
    assert len(pl.overview(without_embedding, show=False)) == 3
    assert_legible(pl.cluster(without_embedding, "A", show=False))


def test_embedding_replaces_many_long_names_with_numbers():
    axes = pl.embedding(build_long_names(), annotation="labels", show=False)
    assert {str(number) for number in range(1, 76)} <= {text.get_text() for text in axes[1].texts}
    assert len(axes[0].figure.legends[0].get_texts()) == 75
    assert axes[0].figure.get_figheight() < 9
    assert_legible(axes)


def test_truncated_names_remain_unique():
    labels = [
        label.get_text() for label in pl.clusters(build_long_names(), show=False).get_yticklabels()
    ]
    assert len(set(labels)) == 75


@pytest.mark.parametrize("separator", [" ", "_"])
def test_truncated_partner_has_the_number_of_its_row(separator):
    """With spaces, the differing word is kept. Without, the names get a numeric suffix."""
    template = "CD8-positive alpha-beta subtype {} of the effector memory T cells"
    names = [template.format(number).replace(" ", separator) for number in range(10, 26)]
    adata = build_compared_adata(np.full(len(names), 40), names, run_count=1)
    ax, table = pl.clusters(adata, show=False), get.clusters(adata, by="cluster")
    texts = [label.get_text() for label in ax.get_yticklabels()]
    numbers = pd.Series(texts, table.index).str.extract(r"(\d+)…?$")[0]
    notes = [text.get_text().rstrip("…") for text in ax.texts if " with " in text.get_text()]
    expected = numbers[table["partner"][table["partner"] != ""]]
    assert len(expected) > 2
    assert list(pd.Series(notes).str.extract(r"(\d+)…?(?: in 1 run)?$")[0]) == list(expected)


@pytest.mark.parametrize("vision", VISION_MATRICES)
def test_colormap_luminance_increases_under_colour_blindness(vision):
    linear_rgb = _style.SCORE_COLORMAP(np.linspace(0, 1, 11))[:, :3] ** 2.2
    luminance = (linear_rgb @ np.transpose(VISION_MATRICES[vision])).clip(0, 1) @ [
        0.2126,
        0.7152,
        0.0722,
    ]
    assert (np.diff(np.cbrt(luminance)) > 0.005).all()


def test_pdf_of_160_000_cells_is_small_with_editable_text(tmp_path):
    adata = build_compared_adata([8000] * 20, [str(number) for number in range(20)], run_count=1)
    pl.overview(adata, show=False)
    plt.savefig(tmp_path / "figure.pdf")
    pdf = (tmp_path / "figure.pdf").read_bytes()
    assert len(pdf) < 1_000_000
    assert b"/CIDFontType2" in pdf
    assert b"/Type3" not in pdf


def test_export_does_not_use_pyplot(scored, tmp_path, monkeypatch):
    scored.obs["leiden"] = scored.obs["leiden"].cat.rename_categories({"0": "<b>細胞 $1$"})
    summary = ResultSummary(scored, open_result(scored, None))
    draw = partial(draw_cluster, summary, "<b>細胞 $1$")
    with monkeypatch.context() as patched:
        patched.delattr(plt, "figure")
        svg = _layout.render_svg(draw)
        with plt.style.context("dark_background"):
            assert _layout.render_svg(draw) == svg
        _layout.save_plot(partial(draw_agreement, [summary.result]), tmp_path / "runs.png", dpi=300)
    svg_text = " ".join(ElementTree.fromstring(svg).itertext())
    assert "<b>細胞 $1$ of leiden" in svg_text
    assert len(svg) < 150_000
    assert plt.imread(tmp_path / "runs.png").shape[1] > 1000


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (-10.11, "−10.11"),
        (10.5, "10.50"),
        (21.0, "21.00"),
        (-0.25, "−.25"),
        (-0.001, ".00"),
        (0.5, ".50"),
        (0.999, "1"),
        (-1, "−1"),
    ],
)
def test_format_compact_drops_only_the_leading_zero(value, expected):
    assert _labels.format_compact(value) == expected


def test_format_compact_round_trips():
    values = np.arange(-12_000, 12_000, 7) / 100
    parsed = [float(_labels.format_compact(value).replace("−", "-")) for value in values]
    np.testing.assert_array_equal(parsed, values)


@pytest.mark.parametrize(
    "text", ["0", "CD14+ Monocytes", "illicit little lilies", "WAVY To, 1,024"]
)
def test_measure_width_bounds_rendered_width(text):
    figure = plt.figure(dpi=300)
    rendered = figure.text(0, 0, text, fontsize=_style.NORMAL).get_window_extent().width / 300
    assert 0.97 * rendered <= _labels.measure_width(text) <= 1.2 * rendered


def test_colorbar_has_the_colour_of_each_tick_above_its_label():
    colorbar = _layout.Colorbar("score", minimum=0.6)
    plot = _layout.Plot([])
    _style.style_axes(plot.add_panel("", 2, 1, colorbar=colorbar))
    ax = plot.show(False)
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1] / 255
    boxes = {text.get_text(): text.get_window_extent() for text in ax.texts}
    for label, fraction, inset in (("0.6", 0, 1), ("0.8", 0.5, 0), ("1", 1, -2)):
        x, y = boxes[label].intervalx.mean() + inset, boxes[label].y1 + 0.06 * ax.figure.dpi
        np.testing.assert_allclose(
            pixels[int(y), int(x)], colorbar.colormap(float(fraction)), atol=0.04
        )


def test_panels_keep_their_size_whatever_their_labels():
    plot = _layout.Plot(["a caveat"], title="Title", caption="Caption", column_count=1)
    for height in (1, 2):
        ax = plot.add_panel("Title " * 20, 3, height, caption="word " * 60)
        _style.set_rows(ax, ["short", "a much longer label"], "first line\nsecond line")
    axes = plot.show(False)
    np.testing.assert_allclose(
        [_layout.get_axes_size(ax) for ax in axes], [[3, 1], [3, 2]], atol=0.001
    )
    assert_legible(axes)


@pytest.mark.parametrize("cluster_count", [3, 8, 30])
def test_long_labels_cover_no_cells(cluster_count):
    names = [f"CD4 memory T cells,{number}" for number in range(cluster_count)]
    adata = build_compared_adata(np.full(cluster_count, 150), names, run_count=1)
    axes = [
        *pl.embedding(adata, run=get.runs(adata).index[0], show=False),
        pl.embedding(adata, annotation="labels", score="ecs", show=False),
        pl.overview(adata, show=False)[1],
        pl.cluster(adata, names[0], show=False)[0],
    ]
    label_count = 0
    for figure in {ax.figure for ax in axes}:
        figure.draw_without_rendering()
    for ax in axes:
        cells = ax.transData.transform(adata.obsm["X_umap"])
        for text in ax.texts:
            if text.get_bbox_patch() and len(text.get_text()) > 5:
                label_count += 1
                assert text.get_window_extent().count_contains(cells) == 0
    assert label_count
