"""Labels of another origin, scored against the standard pipeline."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib.text import Text
from scipy import sparse
from scipy.spatial.distance import pdist
from support import (
    NO_PROGRESS,
    assert_rejected,
    ignore_library_warnings,
    make_adata,
    make_gaussian_groups,
    to_plain_values,
    write_and_read,
)

import scstab
from scstab import get
from scstab._cli import main

OPTIONS = {"pipeline": "standard", "n_runs": 4, "n_jobs": 1, **NO_PROGRESS}
DISCLAIMER = "not the pipeline that made"


@pytest.fixture
def atlas():
    """CELLxGENE's layout. Expression separates three types, but not the two kinds of T cell."""
    generator = np.random.default_rng(0)
    types = np.repeat(range(4), [80, 80, 100, 40])
    means = np.exp(generator.normal(0, 1, (3, 120)))[[0, 1, 2, 2]]
    counts = sparse.csr_matrix(generator.poisson(means[types]), dtype=np.float32)
    labels = pd.Categorical.from_codes(types, ["B", "mono", "T", "T rare"])
    adata = anndata.AnnData(counts, pd.DataFrame({"cell_type": labels}, list(map(str, range(300)))))
    adata.raw = adata.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.uns.clear()
    adata.obsm["X_umap"] = generator.normal(size=(300, 2))
    return adata


def test_refusal_has_two_sentences_and_a_call_that_runs(atlas):
    with pytest.raises(ValueError, match="No clustering in this object explains") as error:
        scstab.tl.stability(atlas, "cell_type")
    cause, call = str(error.value).splitlines()
    assert cause.count(". ") == 1
    assert call == "scstab.tl.stability(adata, 'cell_type', pipeline='standard')"
    scstab.tl.stability(atlas, "cell_type", pipeline="standard", snc=False, **NO_PROGRESS)
    verdicts = get.clusters(atlas, by="cluster")["reproducible"]
    assert verdicts[["B", "mono", "T rare"]].tolist() == [True, True, False]


def test_standard_coordinates_equal_scanpy(atlas):
    scstab.tl.set_reference(atlas, "cell_type", pipeline="standard")
    expected = atlas.raw.to_adata()
    with ignore_library_warnings():
        sc.pp.normalize_total(expected, target_sum=1e4)
        sc.pp.log1p(expected)
        sc.pp.scale(expected, max_value=10)
        sc.pp.pca(expected, 30)
    actual = pdist(atlas.obsm["X_pca_standard"])
    np.testing.assert_allclose(actual, pdist(expected.obsm["X_pca"]), rtol=0.01)


def test_every_output_disclaims_the_pipeline(atlas, tmp_path):
    scstab.tl.subsample(atlas, "cell_type", **OPTIONS)
    adata = write_and_read(atlas, tmp_path / "atlas.h5ad")
    scstab.tl.seed(adata, "cell_type", n_runs=2, **NO_PROGRESS)
    assert set(get.summary(adata).index) == {"subsample", "seed"}
    assert "reran normalisation" in get.findings(adata)[0]
    scstab.report(adata, tmp_path / "report.html")
    figure = scstab.pl.agreement(adata, show=False).figure
    texts = [
        get.findings(adata)[0],
        get.methods(adata),
        get.methods(adata, results=True),
        (tmp_path / "report.html").read_text(),
        " ".join(text.get_text() for text in figure.findobj(Text)).replace("\n", " "),
    ]
    assert [DISCLAIMER in text for text in texts] == [True] * 5
    recipe = get.recipe(adata).loc["standard"]
    assert "not the one that made the labels" in recipe.loc["pipeline", "value"]
    assert not {"recorded", "inferred"} & set(recipe["source"])


def test_resolution_is_fine_enough_for_a_rare_label():
    coordinates, truth = make_gaussian_groups([150] * 12 + [8], 5, n_dimensions=15)
    adata = make_adata(coordinates, "X_scVI", cell_type=[f"type {code}" for code in truth])
    adata.obsm["X_pca"] = np.random.default_rng(0).normal(size=coordinates.shape)
    scstab.tl.set_reference(adata, "cell_type", pipeline="standard")
    scstab.tl.seed(adata, "cell_type", n_runs=2, **NO_PROGRESS)
    recipe = get.recipe(adata).loc["standard"]
    assert tuple(recipe.loc["use_rep"]) == ("X_scVI", "fitted")
    assert recipe.loc["resolution", "value"] > 0.5
    assert get.clusters(adata, by="cluster")["reproducible"].all()
    assert "X_pca_standard" not in adata.obsm


def test_stated_resolution_is_kept(atlas):
    scstab.tl.set_reference(atlas, "cell_type", pipeline="standard", resolution=0.7)
    scstab.tl.subsample(atlas, "cell_type", **OPTIONS)
    assert tuple(get.recipe(atlas).loc["standard", "resolution"]) == (0.7, "stated")


def test_copy_and_errors_leave_the_object_unchanged(atlas):
    before = to_plain_values(atlas)
    assert "X_pca_standard" in scstab.tl.subsample(atlas, "cell_type", copy=True, **OPTIONS).obsm
    assert to_plain_values(atlas) == before
    with assert_rejected(atlas, "slash"):
        scstab.tl.subsample(atlas, "cell_type", key_added="a/b", **OPTIONS)
    with assert_rejected(atlas, "Omit steps="):
        scstab.tl.set_reference(atlas, "cell_type", pipeline="standard", steps=["cell_type"])
    with assert_rejected(bare := anndata.AnnData(obs=atlas.obs), "nothing to cluster"):
        scstab.tl.subsample(bare, "cell_type", **OPTIONS)


def test_command_suggests_the_flag_and_prints_the_disclaimer(atlas, tmp_path, capsys):
    atlas.write_h5ad(path := tmp_path / "atlas.h5ad")
    arguments = [str(path), "--reference", "cell_type", "--out", str(tmp_path / "results")]
    assert main(arguments) != 0
    assert "--pipeline standard" in capsys.readouterr().err.splitlines()[-1]
    assert main([*arguments, "--pipeline", "standard", "--perturbations", "seed"]) == 0
    assert DISCLAIMER in " ".join(capsys.readouterr().out.split())
