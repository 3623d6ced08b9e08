"""The findings and the methods in particular situations. ``test_numbers.py`` checks each number."""

import re

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from claims import make_planted_cells
from report_page import rename_clusters, write_page
from support import (
    KEY,
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    make_adata,
    make_cells,
    make_gaussian_groups,
    run_tool,
    with_expression,
)

import scstab
from scstab import get
from scstab._analyses.interface import AnalysisContext
from scstab._analyses.markers.analysis import Markers
from scstab._results.recovery import RecoveryThresholds
from scstab._summary.result import open_result
from scstab._text.names import abbreviate_names, format_share
from scstab._text.tables import format_field

LONG_NAMES = {
    "middle": "CD4-positive, alpha-beta memory T cell, subtype {}, from inflamed synovial tissue",
    "end": "CD4 Naive T-CD4 Memory T-CD8 T-T activated-NK,{}",
    "short_words": "a b c d e f g h i j k l m n o p q r s t u v w x y z {}",
    "one_word": 60 * "x" + "{}" + 60 * "y",
}


def compare_partitions(**partitions):
    """Return 300 cells in clusters A (100), B (160) and C (40), compared with ``partitions``."""
    labels = np.repeat(["A", "B", "C"], [100, 160, 40])
    adata = make_adata(np.zeros((300, 2)), reference=pd.Categorical(labels), **partitions)
    scstab.tl.compare(adata, "reference", partitions=list(partitions))
    return adata


def make_donor_cells(sizes, donors, resolution):
    coordinates, _ = make_gaussian_groups(sizes, 9)
    adata = add_neighbors(make_adata(coordinates, donor=donors), use=A.obsm["X_pca"])
    return add_leiden(adata, resolution=resolution)


@pytest.mark.parametrize("template", LONG_NAMES.values(), ids=LONG_NAMES)
def test_findings_keep_their_limits_with_100_long_names(template):
    names = [template.format(number) for number in range(100)]
    column = " ".join(300 * "z")
    generator = np.random.default_rng(0)
    adata = make_adata(np.zeros((1000, 2)), shuffled=generator.integers(30, size=1000))
    adata.obs[column] = pd.Categorical(np.repeat(names, 10))
    scstab.tl.compare(adata, column, partitions="shuffled", key_added="scores")
    findings = get.findings(adata)
    assert len(findings) <= 8
    assert len(" ".join(findings).split()) <= 250
    short_names = abbreviate_names(get.clusters(adata).index.unique("cluster"))
    assert len(set(short_names.values())) == 100
    assert max(map(len, short_names.values())) <= 41
    assert (
        f"{short_names[get.clusters(adata, by='cluster').index[0]]} (recovered in 0 of 1 run)"
        in findings[0]
    )


@pytest.mark.parametrize("kind", ["middle", "end", "short_words"])
def test_abbreviations_keep_the_part_that_differs(kind):
    names = [LONG_NAMES[kind].format(number) for number in range(100, 120)]
    short_names = abbreviate_names(names)
    assert all(str(number) in short_names[name] for number, name in enumerate(names, start=100))


def test_results_paragraph_has_the_full_names(scored):
    names = [LONG_NAMES["middle"].format(number) for number in range(20)]
    options = {"min_jaccard": 1, "min_recovery": 1}
    text = get.methods(rename_clusters(scored, names), results=True, **options)
    table = get.clusters(scored, by="cluster", **options)
    assert not table["reproducible"].any()
    assert all(
        re.search(rf"{row.Index} \((recovered in )?{row.n_recovered} of {row.n_runs}\b", text)
        for row in table.itertuples()
    )


def test_first_finding_states_the_rerun_steps(counts):
    fixed = counts.copy()
    run_tool("subsample", counts)
    run_tool("subsample", fixed, embed="fixed")
    assert re.search("reran .*PCA", get.findings(counts)[0])
    assert "held the coordinates fixed" in get.findings(fixed)[0]
    assert "reproducible on fixed coordinates:" in get.findings(fixed)[0]
    assert "fixed coordinates" not in get.findings(counts)[0]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([100, 200, 0], "merges with B"), ([100, 135, 65], "exchanges cells with B")],
)
def test_findings_distinguish_a_merge_from_a_shifted_boundary(sizes, expected):
    adata = compare_partitions(rerun=np.repeat(["0", "1", "2"], sizes))
    assert f"Cluster C {expected} in 1 of its 1 failed run" in get.findings(adata)[1]


def test_findings_name_a_label_that_no_cluster_matches():
    adata = compare_partitions(identical=np.repeat(["0", "1", "2"], [100, 160, 40]))
    adata.obs["subtype"] = np.repeat(["A", "B_resting", "B_activated", "C"], [100, 100, 60, 40])
    assert "B_activated (recovered in 0 of 1 run)" in get.findings(adata, annotation="subtype")[0]


def test_findings_report_the_worst_run_rather_than_the_median():
    indices = np.arange(600)
    donors = np.where((indices < 450) & (indices % 30 > 0), "Z", np.where(indices % 2, "A", "B"))
    adata = make_donor_cells([150] * 4, donors, resolution=0.9)
    run_tool("leave_out", adata)
    lowest_ari = get.runs(adata)["ari"].min()
    assert lowest_ari < 0.6
    assert re.search(f"all but donor Z[^.]* {lowest_ari:.2f}", " ".join(get.findings(adata)))


def test_findings_name_a_cluster_that_one_donor_contains():
    indices = np.arange(510)
    adata = make_donor_cells([150, 150, 150, 60], np.where(indices < 450, indices % 4, 0), 0.3)
    run_tool("leave_out", adata)
    cluster = adata.obs["leiden"].iloc[-1]
    assert f"cluster {cluster} without donor 0 (100% of its cells)" in get.findings(adata)[1]


def test_cluster_that_a_function_calls_noise_is_attributed_to_no_donor():
    def drop_small_clusters(cells, _):
        labels = cells.obs["truth"].astype(object)
        return labels.where(labels.map(labels.value_counts()) >= 35)

    adata = make_cells(distance=9)
    run_tool("leave_out", adata, "truth", engine=drop_small_clusters)
    findings = get.findings(adata)
    assert "cluster 4 (in no run)" in findings[0]
    assert "without donor" not in " ".join(findings)


def test_unreproduced_recipe_is_stated_first_and_suggests_no_merge():
    adata = make_cells(distance=9, resolution=0.3)
    with pytest.warns(UserWarning, match="reproduce"):
        scstab.tl.set_reference(adata, resolution=8)
    run_tool("subsample", adata)
    findings = get.findings(adata)
    assert findings[0].index("does not reproduce") < findings[0].index("not reproducible")
    adata = with_expression(adata)
    assert not re.search("[Mm]erge ", " ".join(get.findings(adata)))
    assert set(get.clusters(adata, by="cluster")["action"]) == {"keep"}


def test_runs_whose_control_loses_the_labels_are_not_counted(adata):
    run_tool("seed", adata)
    with pytest.warns(UserWarning, match="embed"):
        run_tool("subsample", adata, embed=lambda cells: cells.obsm["X_pca"][:, 5:])
    assert set(get.clusters(adata, by="cluster")["n_runs"]) == {2}
    assert re.search("subsampling .* not counted", get.findings(adata)[0])


def test_skip_reason_appears_once_in_the_findings_and_on_the_page(adata, tmp_path):
    coordinates = adata.obsm.pop("X_pca")
    adata.obsm["X_pca"] = np.random.default_rng(0).permutation(coordinates)
    with pytest.warns(UserWarning, match="Skipped"):
        run_tool("stability", adata, snc=False)
    reasons = list(open_result(adata, None).skipped.values())
    assert len(reasons) > len(set(reasons))
    findings, page = " ".join(get.findings(adata)), write_page(adata, tmp_path).main.text
    for reason in reasons:
        cause = reason.split(". ")[0]
        assert (findings.count(cause), page.count(cause)) == (1, 1)


def test_methods_cite_their_sources_and_contain_no_score(scored):
    text = get.methods(scored)
    assert len(text.split()) < 200
    assert all(name in text for name in ("Traag", "Hubert", "Hennig"))
    assert not re.search("control_|subsample_|n_pcs|n_neighbors", text)
    scored.uns[KEY]["runs"]["ari"] = 0.123
    assert get.methods(scored) == text


def test_methods_count_the_clusters_behind_an_annotation():
    adata = compare_partitions(identical=np.repeat(["0", "1", "2"], [100, 160, 40]))
    adata.obs["lineage"] = np.repeat(["myeloid", "lymphoid"], [100, 200])
    text = get.methods(adata, annotation="lineage")
    assert re.findall(r"(\d+) (cluster|label)s", text) == [("3", "cluster"), ("2", "label")]


def test_methods_name_the_pairing_column_and_the_denominator_of_subclusters(adata):
    restriction = ("leiden", ["0", "1"])
    add_leiden(adata, restrict_to=restriction, out=A.obs["subclusters"])
    scstab.tl.set_reference(adata, "subclusters", restrict_to=restriction)
    run_tool("seed", adata, "subclusters")
    adata.obs["sample"], adata.obs["patient"] = np.arange(400) % 8, np.arange(400) % 4
    adata.obs["condition"] = np.where(adata.obs["sample"] < 4, "before", "after")
    text = get.methods(adata, sample="sample", condition="condition", paired_by="patient")
    assert "paired by 'patient'" in text
    assert "cells in the parent clusters 0 and 1 of 'leiden'" in text


def test_methods_cover_the_sweep_and_the_markers_once_they_are_run(counts):
    run_tool("seed", counts)
    before = get.methods(counts)
    scstab.tl.markers(counts)
    scstab.tl.resolution_sweep(counts, resolutions=[0.3, 1], null=False, n_runs=3, **NO_PROGRESS)
    after = get.methods(counts)
    for phrase in ("Wilcoxon", "2 resolutions"):
        assert (phrase in before, phrase in after) == (False, True)


def test_shares_are_never_rounded_to_none_or_all():
    assert list(map(format_share, [0, 0.001, 0.5, 0.999, 1])) == ["0%", "1%", "50%", "99%", "100%"]


def test_formulas_are_escaped_and_numbers_are_not():
    formulas, others = ["=1", "@1", "+A1", "-1+1", "\tx", "\rx"], ["-1", -1.5, "CD4+", "", None]
    assert list(map(format_field, formulas)) == [f"'{formula}" for formula in formulas]
    assert list(map(format_field, others)) == others


def make_marked_cells(annotation):
    """Return cells with markers, in which the annotation ``section`` is not always recovered."""
    adata = make_planted_cells()
    adata.obs["section"] = "section " + adata.obs["leiden"].astype(str)
    scstab.tl.markers(adata, annotation=annotation, n_jobs=1)
    rename_clusters(adata, ["z", "y"])
    adata.obs["leiden"] = adata.obs["leiden"].cat.reorder_categories(
        adata.obs["leiden"].cat.categories[::-1]
    )
    return adata


@pytest.mark.parametrize("annotation", [None, "section"])
@pytest.mark.parametrize("min_jaccard", [0.3, 0.97])
def test_marker_outcomes_follow_min_jaccard(annotation, min_jaccard):
    adata = make_marked_cells(annotation)
    context = AnalysisContext(adata, open_result(adata, None), RecoveryThresholds(min_jaccard))
    table = Markers.load(context).build_table()
    clusters = get.clusters(adata, by="cluster", annotation=annotation, min_jaccard=min_jaccard)
    expected = (clusters["n_runs"] - clusters["n_recovered"])[table.index.get_level_values(0)]
    assert list(table["n_not_recovered"]) == list(expected)
    assert list(get.markers(adata)["n_not_recovered"]) != list(expected)


@pytest.mark.parametrize(("annotation", "noun"), [(None, "cluster"), ("section", "label")])
def test_marker_sentence_follows_min_jaccard(annotation, noun, tmp_path):
    adata = make_marked_cells(annotation)
    kept = get.markers(adata).query("n_kept == n_runs").index.get_level_values("cluster")
    rates = get.clusters(adata, by="cluster", annotation=annotation, min_jaccard=1)["recovery_rate"]
    expected = f"({(rates[kept] < 1).sum()} in {noun}s not always recovered)"
    assert expected in get.methods(adata, results=True, min_jaccard=1)
    assert expected in write_page(adata, tmp_path, min_jaccard=1).select_one("#markers > p").text
    assert "not always recovered" not in get.methods(adata, results=True, min_jaccard=0.1)


def test_sentence_of_stale_markers_omits_the_recovery_count():
    adata = make_marked_cells(None)
    assert "not always recovered" in get.methods(adata, results=True)
    run_tool("seed", adata, n_jobs=1)
    text = get.methods(adata, results=True, min_jaccard=0.3)
    assert "(This is stale: the runs changed.)" in text
    assert "not always recovered" not in text
