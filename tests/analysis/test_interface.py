"""An analysis defined in this module reaches every output once it is registered."""

import anndata
import pandas as pd
import pytest
from report_page import read_rows, write_page
from support import KEY, NO_PROGRESS, write_and_read

import scstab
from scstab._analyses import ANALYSES
from scstab._analyses.interface import ReportSection, TableView, draw_analysis
from scstab._analyses.runs import match_run
from scstab._analyses.storage import StoredAnalysis, add_cluster_codes, save_analysis
from scstab._cli import main
from scstab._summary.result import open_analysis, open_result
from scstab._text.tables import Column
from scstab.pl._layout import Plot


class MatchSizes(StoredAnalysis):
    """The size of each cluster's largest match."""

    name = "match_sizes"

    @staticmethod
    def run(adata):
        result = open_result(adata, None)
        partitions = [match_run(result, run) for run in result.runs.index]
        sizes = [
            max((run.codes == run.matches[code]).sum() for run in partitions)
            for code in range(len(result.labels.names))
        ]
        table = pd.DataFrame({"cluster": result.labels.names, "largest": sizes})
        entry = {"sizes": add_cluster_codes(table, result.labels)}
        save_analysis(adata, result, MatchSizes.name, entry, columns=["batch"])

    def __init__(self, context):
        super().__init__(context)
        self.table, _ = self.read_cluster_table("sizes")

    def build_table(self):
        return self.table.set_index("cluster")

    def format_findings(self, format_name):
        return [f"The largest match is that of {format_name(self.build_table().idxmax().item())}."]

    def format_methods(self):
        return "We counted the cells of each match."

    def build_section(self, format_name):
        columns = [Column("Cluster", "cluster", format_name), Column("Largest", "largest")]
        view = TableView("Every match", self.build_table(), columns)
        return ReportSection("How large are the matches?", [view], cluster_table=view)


@draw_analysis.register(MatchSizes)
def draw_match_sizes(analysis, result):
    plot = Plot([])
    plot.add_panel("Sizes", 2, 2).plot(analysis.table["largest"])
    return plot


@pytest.fixture
def analysed(adata):
    adata.obs["batch"] = pd.Categorical(["a", "b"] * (adata.n_obs // 2))
    scstab.tl.stability(adata, perturbations="resolution", **NO_PROGRESS)
    MatchSizes.run(adata)
    ANALYSES.append(MatchSizes)
    yield adata
    ANALYSES.remove(MatchSizes)


def read_table(adata):
    return open_analysis(adata, None, MatchSizes)[1].build_table()


def test_analysis_reaches_the_file_the_sentences_and_the_report(analysed, tmp_path):
    table = read_table(analysed)
    adata = write_and_read(analysed, tmp_path / "cells.h5ad")
    assert list(adata.uns[KEY]["match_sizes"]["sizes"]["largest"].sort_values()) == sorted(
        table["largest"]
    )
    adata.obs["leiden"] = adata.obs["leiden"].cat.rename_categories("type {}".format)
    finding = f"The largest match is that of type {table['largest'].idxmax()}."
    assert finding in scstab.get.findings(adata)
    assert "We counted the cells of each match." in scstab.get.methods(adata)

    page = write_page(adata, tmp_path)
    assert page.select_one("nav a[href='#match_sizes']").text == "Match sizes"
    assert page.select_one("#match_sizes > p").text == finding
    assert page.select_one("#match_sizes > p a[href^='#cluster-']")
    assert page.select_one("#match_sizes img")
    assert len(read_rows(page.select_one("#match_sizes .table"))) == len(table)
    assert len(page.select(".cluster [data-table$=match_sizes]")) == len(table)


def test_analysis_reaches_the_command(analysed, tmp_path, capsys):
    analysed.write_h5ad(tmp_path / "cells.h5ad")
    flags = ["--out", str(tmp_path), "--perturbations", "resolution", "--write-h5ad"]
    assert main([str(tmp_path / "cells.h5ad"), *flags]) == 0
    output = capsys.readouterr().out
    assert "The largest match" in output
    assert "match_sizes.csv" in output
    written = pd.read_csv(tmp_path / "match_sizes.csv")
    assert list(written["largest"]) == list(read_table(analysed)["largest"])
    assert "match_sizes" in anndata.read_h5ad(tmp_path / "scored.h5ad").uns[KEY]


@pytest.mark.parametrize("change", ["the runs", "obs['batch']"])
def test_analysis_is_kept_and_flagged_after_its_input_changes(analysed, change):
    table = read_table(analysed)
    if change == "the runs":
        scstab.tl.subsample(analysed, n_runs=2, **NO_PROGRESS)
    else:
        analysed.obs["batch"] = analysed.obs["leiden"]
    flag = f"(This is stale: {change} changed.)"
    assert f"each match. {flag}" in scstab.get.methods(analysed)
    assert flag in " ".join(scstab.get.findings(analysed))
    with pytest.warns(UserWarning, match="Run scstab.tl.match_sizes again"):
        pd.testing.assert_frame_equal(read_table(analysed), table)
