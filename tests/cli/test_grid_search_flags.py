"""The command's grid search."""

import pandas as pd
import pytest
from support import make_adata

from scstab._cli import main, outputs
from scstab._cli.parser import parse_options


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Run without the page and the figure, and return the output directory."""
    monkeypatch.setattr(outputs, "render_page", lambda *_: "")
    monkeypatch.setattr(outputs, "save_plot", lambda *_, **__: None)

    def run(adata, *flags):
        adata.write_h5ad(path := tmp_path / "cells.h5ad")
        main([str(path), "--out", str(tmp_path / "out"), "--perturbations", "seed", *flags])
        return tmp_path / "out"

    return run


def test_n_clusters_scores_a_file_without_a_clustering(adata, run_command, capsys):
    directory = run_command(make_adata(adata.obsm["X_pca"]), "--n-clusters", "7", "--n-pcs", "8")
    table = pd.read_csv(directory / "grid_search.csv")
    assert set(zip(table["n_pcs"], table["n_clusters"], strict=True)) == {(8, 7)}
    assert pd.read_csv(directory / "cells.csv")["cluster"].nunique() == 7
    assert f"from row {table['selected'].idxmax()} " in capsys.readouterr().out


def test_grid_search_marks_the_setting_of_the_reference(adata, run_command):
    table = pd.read_csv(run_command(adata, "--grid-search") / "grid_search.csv")
    present = table.loc[table["present"], ["n_pcs", "n_neighbors", "resolution"]]
    assert present.to_numpy().tolist() == [[10, 15, 1]]


@pytest.mark.parametrize("flags", [["--reference", "leiden"], ["--resolution", "1"]])
def test_n_clusters_excludes_another_reference(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_options(["cells.h5ad", "--n-clusters", "5", *flags])
    assert f"omit {flags[0]}" in capsys.readouterr().err
