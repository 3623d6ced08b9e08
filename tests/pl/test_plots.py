"""The values that the plots draw."""

import re
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from legibility import assert_legible, words
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import to_hex, to_rgb
from support import (
    KEY,
    add_leiden,
    add_neighbors,
    assert_rejected,
    draw_all_plots,
    make_adata,
    make_gaussian_groups,
    run_tool,
    to_plain_values,
)

import scstab
from scstab import get, pl
from scstab._summary.result import open_result
from scstab.pl._data import read_cluster_colours

ONE_PANEL = [pl.agreement, pl.clusters, pl.flow, pl.pairs, pl.between_runs]
COLOURS = ["#111111", "#aa0000", "#00aa00", "#0000aa", "#aaaa00", "#00aaaa", "#aa00aa"]


def list_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def list_texts(ax):
    return {text.get_text() for text in ax.texts}


def get_point_colours(ax):
    return np.array([to_hex(colour) for colour in ax.collections[0].get_facecolors()])


def get_heatmap(ax):
    return next(layer for layer in ax.collections if isinstance(layer, QuadMesh)).get_array()


def get_bar_ends(ax, label):
    (bars,) = (layer for layer in ax.collections if layer.get_label() == label)
    return [segment[1, 0] for segment in bars.get_segments()]


def read_boxes(ax):
    """Return the five quantiles of each box plot of the first series."""
    layers = {layer.get_label(): layer for layer in reversed(ax.collections)}
    whiskers, boxes, medians = (
        np.array([path.vertices[:2, 0] for path in layers[name].get_paths()])
        for name in ("whiskers", "boxes", "medians")
    )
    return np.sort(np.c_[whiskers, boxes, medians[:, 0]])


@pytest.fixture
def compared():
    """Clusters A to D. In the one run A splits 70 to 30, and B merges with C."""
    coordinates, truth = make_gaussian_groups((100, 80, 20, 50), 8)
    run = np.select([np.arange(250) < 70, truth == 0, truth < 3], ["w", "x", "y"], "z")
    adata = make_adata(coordinates[:, :2] + 9 * truth[:, None], "X_umap", other=pd.Categorical(run))
    adata.obs["labels"] = pd.Categorical.from_codes(truth, list("ABCD"))
    scstab.tl.compare(adata, "labels", partitions="other")
    return adata


@pytest.mark.parametrize("plot", [*ONE_PANEL, pl.scores, pl.embedding])
def test_plot_honours_ax_and_show(scored, plot, monkeypatch):
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    options = {} if plot in ONE_PANEL else {"score": "ecs"}
    figure, ax = plt.subplots(figsize=(7, 6), layout="constrained")
    assert plot(scored, ax=ax, **options) is ax
    assert ax.has_data()
    assert_legible(ax)
    assert tuple(figure.get_size_inches()) == (7, 6)
    assert isinstance(plot(scored, show=False, **options), Axes)
    assert not shown
    assert plot(scored, **options) is None
    assert shown


def test_plotting_writes_nothing_and_shows_no_stored_names(scored):
    before, settings = to_plain_values(scored), dict(plt.rcParams)
    all_text = " ".join(text.get_text() for text in draw_all_plots(scored))
    all_text += words(pl.cluster(scored, 0, show=False))
    assert not re.search(r"subsample_|n_neighbors|control_|seed_|resolution_", all_text)
    assert to_plain_values(scored) == before
    assert dict(plt.rcParams) == settings


def test_agreement_draws_each_run_and_separate_snc_panel(scored):
    ax = pl.agreement(scored, show=False)
    runs = get.runs(scored).query("perturbation != 'control'")

    def list_x_values(ax):
        layers = [layer.get_offsets()[:, 0] for layer in ax.collections if layer.get_zorder() >= 3]
        return np.sort(np.concatenate(layers))

    np.testing.assert_allclose(list_x_values(ax), np.sort(runs["ari"]))
    snc = runs[["steadiness", "cohesiveness"]].dropna().to_numpy()
    cohesiveness, steadiness = (line.get_xdata() for line in ax.figure.axes[1].lines)
    np.testing.assert_allclose(np.column_stack([steadiness, cohesiveness]), snc)


def test_agreement_groups_results_by_perturbation(scored):
    run_tool("seed", add_leiden(scored, resolution=0.3, out=A.obs["coarse"]), "coarse")
    run_tool("seed", scored, "leiden")
    ax = pl.agreement(scored, ["leiden", "coarse"], show=False)
    assert list_row_labels(ax)[-3:] == [
        "seed",
        "leiden (on fixed coordinates)",
        "coarse (on fixed coordinates)",
    ]
    assert_legible(ax)
    assert {"resolution 0.8", "seed 2", "subsampling, 80%"} <= set(
        list_row_labels(pl.agreement(scored, "leiden", by="value", show=False))
    )


def test_scores_draws_box_of_quantiles(compared):
    """ECS is 0.7 and 0.3 for the parts of A, 0.8 for B, 0.2 for C and 1 for D."""
    ax = pl.scores(compared, score="ecs", show=False)
    np.testing.assert_allclose(read_boxes(ax), [[0.2, 0.7, 0.8, 0.8, 1]], rtol=1e-6)


def test_scores_boxes_and_points_equal_the_cell_table(scored):
    ax = pl.scores(scored, score="ecs", show=False)
    cells = get.cells(scored)[[f"ecs_{name}" for name in get.summary(scored).index]]
    expected = cells.quantile([0.05, 0.25, 0.5, 0.75, 0.95]).T
    np.testing.assert_allclose(read_boxes(ax), expected, rtol=1e-5)
    x, y = ax.lines[0].get_data()
    points = pd.Series(x).groupby(np.rint(y))
    np.testing.assert_allclose(points.min(), cells.min(), atol=0.002)
    assert (points.max().to_numpy() < expected[0.05]).all()


def test_overview_starts_with_the_verdict_at_its_thresholds(scored):
    counts = []
    for thresholds in ({}, {"min_jaccard": 0.95}, {"min_jaccard": 0.95, "min_recovery": 0.2}):
        table = get.clusters(scored, by="cluster", **thresholds)
        chart, *other_panels = pl.overview(scored, **thresholds, show=False)
        assert list_row_labels(chart) == list(table.index)
        np.testing.assert_allclose(get_heatmap(chart)[:, 0], table["recovery_rate"])
        assert all(ax.bbox.y1 < chart.bbox.y0 for ax in other_panels)
        counts.append((~table["reproducible"]).sum())
        title = chart.figure.texts[0].get_text()
        assert title.startswith(f"{counts[-1]} of {len(table)} clusters" if counts[-1] else "All")
    assert len(set(counts)) > 1


@pytest.mark.parametrize("plot", [pl.overview, pl.clusters, partial(pl.cluster, name=0)])
def test_verdict_on_fixed_coordinates_says_so(scored, plot):
    assert "reproducible on fixed coordinates" in words(plot(scored, show=False))


@pytest.mark.parametrize("plot", [pl.agreement, pl.scores, pl.embedding, pl.pairs, pl.between_runs])
def test_title_on_fixed_coordinates_says_so(scored, plot):
    assert "(on fixed coordinates)" in words(plot(scored, show=False))


def test_title_has_no_qualifier_if_the_preprocessing_was_rerun(counts):
    scstab.tl.subsample(counts, n_runs=2, progress=False)
    assert "fixed coordinates" not in words(pl.clusters(counts, show=False))


def test_scores_has_one_row_per_category(scored):
    n_runs = len(get.runs(scored))
    for options, row_count in [({}, 4), ({"by": "run"}, n_runs), ({"groupby": "donor"}, 3)]:
        axes = pl.scores(scored, show=False, **options)
        assert len(axes[0].get_yticks()) == row_count
        assert_legible(axes)


def test_embedding_draws_lowest_scores_last(scored):
    for ax, column in zip(pl.embedding(scored, show=False), (KEY, f"{KEY}_ecs"), strict=True):
        (scatter,) = ax.collections
        np.testing.assert_array_equal(scatter.get_array(), np.sort(scored.obs[column])[::-1])
        np.testing.assert_allclose(
            scatter.get_offsets()[-1], scored.obsm["X_umap"][scored.obs[column].argmin()]
        )
        assert scatter.get_rasterized()


@pytest.mark.parametrize("stored", [COLOURS, dict(zip("DCBA", COLOURS[3::-1], strict=True))])
def test_run_uses_reference_names_and_colours(compared, stored):
    compared.uns["labels_colors"] = stored
    left, right = pl.embedding(compared, run="custom_other", show=False)
    assert list(get_point_colours(left)) == [
        COLOURS[code] for code in compared.obs["labels"].cat.codes
    ]
    assert list_texts(right) == {"A (a)", "A (b)", "B+C", "D"}
    colours = get_point_colours(right)
    assert list(colours[[0, 100, 190, 249]]) == [COLOURS[code] for code in (0, 1, 1, 3)]
    assert sum(to_rgb(colours[99])) > sum(to_rgb(colours[0]))
    assert {"A (a) (70)", "B+C (100)", "C (20)"} <= list_texts(pl.flow(compared, show=False))


def test_colour_mapping_may_have_missing_and_extra_names(scored):
    scored.uns["leiden_colors"] = {1: "#aa0000", "gone": "#00aa00"}
    left, _ = pl.embedding(scored, run="subsample_01", show=False)
    np.testing.assert_array_equal(get_point_colours(left) == "#aa0000", scored.obs["leiden"] == "1")
    assert pl.overview(scored, show=False)


def test_cluster_colours_are_hex_with_default_for_invalid_entry(compared):
    result = open_result(compared, None)
    defaults = read_cluster_colours(compared, result)
    compared.uns["labels_colors"] = {"A": "red", "B": "not a colour", "C": (0, 0, 1)}
    assert read_cluster_colours(compared, result) == defaults | {"A": "#ff0000", "C": "#0000ff"}


def test_embedding_applies_size_per_cell(scored):
    sizes = pd.Series(np.arange(scored.n_obs) / 10, scored.obs_names)
    for ax in [
        *pl.embedding(scored, size=sizes, show=False),
        *pl.embedding(scored, size=list(sizes), run="subsample_01", show=False),
    ]:
        for scatter in ax.collections:
            cells = np.rint(10 * scatter.get_sizes()).astype(int)
            np.testing.assert_allclose(scatter.get_offsets(), scored.obsm["X_umap"][cells])


def test_label_does_not_cover_small_cluster(compared):
    compared.obsm["X_umap"][180:200] = np.random.default_rng(0).normal(18, 0.05, (20, 2))
    ax, _ = pl.embedding(compared, run="custom_other", show=False)
    ax.figure.canvas.draw()
    small = ax.transData.transform(compared.obsm["X_umap"][180:200])
    assert "C" in list_texts(ax)
    assert not any(text.get_window_extent().count_contains(small) for text in ax.texts)


def test_embedding_limits_fit_subclusters(compared):
    compared.obs["part"] = compared.obs["other"].where(compared.obs["labels"] == "A")
    scstab.tl.compare(compared, "part", partitions="labels")
    ax = pl.embedding(compared, "part", score="ecs", show=False)
    assert np.ptp(ax.get_xlim()) < 1.2 * np.ptp(compared.obsm["X_umap"][:100, 0])
    assert "(not drawn): 150 cells" in words(ax)
    assert words(pl.embedding(compared, "part", show=False)).count("(not drawn)") == 1


def test_annotation_rescores_cells_in_embedding_and_overview(compared):
    """The run only splits one label and merges within another, so every score is 1."""
    compared.obs["type"] = compared.obs["labels"].map(
        {"A": "T", "B": "Mono", "C": "Mono", "D": "DC"}
    )
    ax = pl.embedding(compared, annotation="type", score="ecs", show=False)
    assert {"T", "Mono", "DC"} <= list_texts(ax)
    np.testing.assert_allclose(ax.collections[0].get_array(), np.ones(250))
    chart, clusters, runs, cells, boxes = pl.overview(compared, annotation="type", show=False)
    assert {"T", "Mono", "DC"} <= list_texts(clusters)
    assert runs.collections[-1].get_offsets()[:, 0].tolist() == [1]
    np.testing.assert_allclose(cells.collections[0].get_array(), np.ones(250))
    np.testing.assert_array_equal(read_boxes(boxes), np.ones((1, 5)))
    assert sorted(list_row_labels(chart)) == ["DC", "Mono", "T"]
    np.testing.assert_array_equal(get_heatmap(chart), 1)


def test_annotation_keeps_label_that_no_cluster_matches(compared):
    compared.obs["type"] = np.where(np.arange(250) < 10, "rare", compared.obs["labels"])
    ax = pl.clusters(compared, annotation="type", show=False)
    rates = dict(zip(list_row_labels(ax), get_heatmap(ax)[:, 0], strict=True))
    assert rates == {"rare": 0, "C": 0, "A": 1, "B": 1, "D": 1}
    assert {"10", "90"} <= list_texts(ax)


def test_clusters_heatmap_equals_recovery_tables(scored):
    thresholds = {"min_jaccard": 0.9, "min_recovery": 0.7}
    ax = pl.clusters(scored, **thresholds, show=False)
    names, rates = list_row_labels(ax), get_heatmap(ax)
    table, pooled = (
        get.clusters(scored, **thresholds),
        get.clusters(scored, by="cluster", **thresholds),
    )
    expected = table["recovery_rate"].unstack()[table.index.unique("perturbation")].loc[names]
    assert names == list(pooled.index)
    np.testing.assert_allclose(rates[:, 0], pooled["recovery_rate"])
    np.testing.assert_allclose(rates[:, 1:5], expected)
    np.testing.assert_allclose(rates[:, 5], pooled["control_recovery_rate"])
    is_bold = [label.get_fontweight() == "bold" for label in ax.get_yticklabels()]
    assert is_bold == list(~pooled["reproducible"])
    assert any(is_bold)
    star_count = sum(text.get_text().endswith("*") for text in ax.texts)
    assert star_count == (table["cause"] == "perturbation").sum()


def test_plots_report_dependence_on_one_donor():
    coordinates, truth = make_gaussian_groups((90, 90, 40), 9)
    donor = np.where(truth == 2, "P7", np.array(["P1", "P2"])[np.arange(220) % 2])
    adata = add_leiden(
        add_neighbors(make_adata(coordinates, donor=donor), use=A.obsm["X_pca"]), resolution=0.2
    )
    run_tool("leave_out", adata)
    name = adata.obs["leiden"].iloc[-1]
    ax = pl.clusters(adata, show=False)
    assert list_row_labels(ax)[0] == name
    assert words(ax).count("depends on donor P7") == 1
    page = pl.cluster(adata, name, sample="donor", show=False)
    assert "lost without donor P7, which has 100% of its cells" in words(page)
    assert "Cells by donor: in 1 of 3" in words(page)


def test_between_runs_uses_fixed_colour_limits(scored):
    (mesh,) = pl.between_runs(scored, show=False).collections
    np.testing.assert_array_equal(mesh.get_array(), get.between_runs(scored))
    assert mesh.get_clim() == (0, 1)
    assert min(mesh.to_rgba(0.95)[:3]) > 0.8


def test_pairs_draws_median_below_and_minimum_above(scored):
    ax = pl.pairs(scored, show=False)
    values = get_heatmap(ax)
    assert ax.yaxis_inverted()
    np.testing.assert_array_equal(np.tril(values), np.tril(get.pairs(scored)))
    np.testing.assert_array_equal(
        np.triu(values, 1), np.triu(get.pairs(scored, statistic="min"), 1)
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("A", {"split off": 0.3}), ("B", {"gained from C": 1}), ("C", {"lost to B": 1})],
)
def test_cluster_page_shows_exchanged_cells(compared, name, expected):
    ax = pl.cluster(compared, name, show=False)[2]
    assert dict(zip(list_row_labels(ax), get_bar_ends(ax, "mean"), strict=True)) == pytest.approx(
        expected
    )


def test_cluster_page_omits_exchange_panel_without_exchanges(compared):
    assert len(pl.cluster(compared, "D", show=False)) == 2


@pytest.mark.parametrize(("min_jaccard", "expected"), [(0.75, "0/1"), (0.6, "1/1")])
def test_cluster_page_applies_min_jaccard(compared, min_jaccard, expected):
    assert expected in list_texts(pl.cluster(compared, "A", min_jaccard=min_jaccard, show=False)[1])


def test_cluster_page_agrees_with_tables(counts):
    run_tool("subsample", counts)
    counts.obs["depth"] = np.arange(counts.n_obs) + 1000.0 * (counts.obs["leiden"] == "1")
    assert "markers" not in words(pl.cluster(counts, 1, show=False))
    scstab.tl.markers(counts)
    axes = pl.cluster(counts, 1, sample="donor", qc="depth", show=False)
    assert_legible(axes)
    *_, markers, samples, qc = axes
    cells = counts.obs[counts.obs["leiden"] == "1"]
    assert f"Cluster 1 of leiden ({len(cells)} cells) is" in words(axes)
    assert list_row_labels(markers)[:8] == list(get.markers(counts).loc["1"].index[:8])
    shares = cells["donor"].value_counts(normalize=True)
    assert get_bar_ends(samples, "this cluster") == pytest.approx(list(shares))
    expected_quartile = 100 - 25 * len(cells) / counts.n_obs
    assert read_boxes(qc)[:, 3] == pytest.approx([expected_quartile], abs=0.2)
    annotated = pl.cluster(counts, "north", annotation="population", show=False)
    assert "rank" not in [ax.get_xlabel() for ax in annotated]


def test_cluster_page_omits_markers_of_previous_clustering(counts):
    counts.var_names = [f"gene{index}" for index in range(counts.n_vars)]
    run_tool("seed", add_leiden(counts, resolution=1.6))
    scstab.tl.markers(counts)
    assert "gene" in words(pl.cluster(counts, 0, show=False))
    run_tool("seed", add_leiden(counts, resolution=0.5))
    assert "gene" not in words(pl.cluster(counts, 0, show=False))


def test_markers_draws_rank_in_each_run(counts):
    run_tool("subsample", counts)
    scstab.tl.markers(counts, n_genes=10, within=10)
    _, ax = plt.subplots(figsize=(3.4, 3), layout="constrained")
    assert_legible(pl.markers(counts, clusters=1, n_genes=10, ax=ax))
    runs = get.markers(counts, by="run").loc["1"].query("perturbation == 'subsample'")
    for line, kept in zip(ax.lines[:2], (True, False), strict=True):
        expected = runs["rank"][runs["kept"] == kept]
        np.testing.assert_allclose(np.sort(10 ** line.get_xdata()), np.sort(expected), rtol=1e-5)
    table = get.markers(counts).loc["1"].reset_index().query("n_kept < n_runs")
    notes = {
        text.get_position()[1]: text.get_text()
        for text in ax.texts
        if text.get_position()[1] >= 0 and text.get_position()[0] == 1
    }
    assert notes == {row.Index: f"{row.n_kept}/{row.n_runs}" for row in table.itertuples()}
    assert notes
    with pytest.raises(ValueError, match="clusters= with one name"):
        pl.markers(counts, ax=ax)


def test_markers_counts_absorbed_label_as_not_recovered(counts):
    labels = counts.obs["population"]
    largest, *_, smallest = labels.value_counts().index
    partitions = pd.DataFrame(
        {"same": labels, "absorbed": labels.where(labels != smallest, largest)}
    )
    scstab.tl.compare(counts, "population", partitions=partitions)
    counts.obs["type"] = labels
    scstab.tl.markers(counts, annotation="type")
    assert "1/2" in list_texts(pl.markers(counts, clusters=[smallest], show=False))


def test_sweep_encodes_annotation_by_letter_only(adata):
    scstab.tl.resolution_sweep(adata, resolutions=[0.5, 3], n_runs=3, progress=False)
    plain, annotated = (pl.sweep(adata, annotation=name, show=False)[1] for name in (None, "truth"))
    for first, second in zip(plain.collections[1:], annotated.collections[1:], strict=True):
        np.testing.assert_array_equal(first.get_facecolors(), second.get_facecolors())
    entries = [text.get_text() for text in annotated.figure.legends[0].get_texts()]
    nodes = [text for text in annotated.texts if text.get_transform() is annotated.transData]
    letters = {entry.partition(":")[0] for entry in entries}
    assert letters >= {node.get_text() for node in nodes} > {"a"}


def test_snc_draws_stored_local_scores(adata):
    scstab.tl.snc(adata)
    with assert_rejected(adata, "local=True"):
        pl.snc(adata)
    scstab.tl.snc(adata, local=True)
    lowest = adata.obs.pop("snc_umap_steadiness").min()
    axes = pl.snc(adata, "umap", size=np.ones(adata.n_obs), show=False)
    assert axes[0].collections[0].get_array()[-1] == lowest
    assert_legible(axes)
    adata.obsm["X_umap"] = adata.obsm["X_umap"][::-1]
    with pytest.warns(UserWarning, match="stale"):
        assert "stale" in words(pl.snc(adata, show=False))


@pytest.mark.parametrize(
    ("plot", "options", "cause"),
    [
        (pl.embedding, {"basis": "tsne"}, "no embedding 'tsne'.*X_umap"),
        (pl.embedding, {"perturbation": "depth"}, "one of 'resolution'"),
        (pl.embedding, {"size": [1, 2]}, "one for each of the 400 cells"),
        (pl.embedding, {"size": "large"}, "size must be"),
        (pl.embedding, {"size": -1}, "size must be"),
        (pl.flow, {"run": "seed_0"}, "run must be one of"),
        (pl.scores, {"score": "ari"}, "'rand', 'ecs'"),
        (pl.clusters, {"min_recovery": 2}, "min_recovery"),
        (pl.merged, {"max_density_ratio": -1}, "max_density_ratio"),
        (pl.cluster, {"name": "DC"}, "Pass one of '0'.*annotation="),
        (pl.cluster, {"name": "0", "qc": "absent"}, "not a column of .obs"),
    ],
)
def test_invalid_arguments_create_no_figure(scored, plot, options, cause):
    with assert_rejected(scored, cause):
        plot(scored, **options)
    assert not plt.get_fignums()


@pytest.mark.parametrize("plot", [pl.scores, pl.embedding])
def test_several_panels_reject_ax_before_drawing(scored, plot):
    _, ax = plt.subplots()
    with pytest.raises(ValueError, match="Pass score="):
        plot(scored, ax=ax)
    assert not ax.has_data()
