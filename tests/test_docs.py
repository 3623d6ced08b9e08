"""Run the manual's examples, page by page, on the example data."""

import re
import shlex
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from anndata import AnnData
from anndata.acc import A
from sklearn.decomposition import PCA
from support import add_leiden, add_neighbors, ignore_library_warnings, read_dataset

import scstab
from scstab._cli import main
from scstab._core.states import PerturbationKind, ResultType
from scstab._io.layout import list_result_keys

ROOT = Path(__file__).parent.parent
STABILITY_CALL = re.compile(rf"\btl\.({'|'.join(['stability', *PerturbationKind])})\(")


def read_examples(page):
    """Return the Python blocks of ``page``, except those under a comment naming a requirement."""
    blocks = re.findall(
        r"(?<!-->\n)^```python\n(.*?)^```",
        page.read_text(encoding="utf-8"),
        re.DOTALL | re.MULTILINE,
    )
    return "\n".join(blocks)


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if read_examples(page)
]
# The standard pipeline did not make the labels that it scores.
INEXACT_RESULTS = {"pipeline.md": {"population_stability": "no"}}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_without_warnings_and_reproduce_labels(page, counts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: None)
    counts.obs["sample"], counts.obs["condition"] = np.arange(600) % 6, np.arange(600) % 2
    source, namespace = read_examples(page), {"adata": counts, "scstab": scstab, "sc": sc}
    exec(source, namespace)

    adata = namespace["adata"]
    assert list_result_keys(adata)
    reproductions = {
        key: adata.uns[key]["params"]["reproduced"]
        for key in list_result_keys(adata, ResultType.STABILITY)
    }
    assert bool(reproductions) == bool(STABILITY_CALL.search(source))
    inexact = {key: value for key, value in reproductions.items() if value != "exactly"}
    assert inexact == INEXACT_RESULTS.get(page.name, {})


def prepare_harmony(adata, _request):
    adata.obs["sample"], adata.obs["cell_type"] = adata.obs["donor"], adata.obs["population"]
    with ignore_library_warnings():
        sc.pp.harmony_integrate(adata, A.obs["sample"], out=A.obsm["X_pca_harmony"], rng=0)
    return {"adata": adata}


def prepare_harmony_clustering(adata, _request):
    with ignore_library_warnings():
        sc.pp.harmony_integrate(adata, A.obs["donor"], theta=4, out=A.obsm["X_pca_harmony"], rng=0)
    return {"adata": add_leiden(add_neighbors(adata, use=A.obsm["X_pca_harmony"]), resolution=0.5)}


def prepare_scvi(adata, request):
    """Install a stand-in for scvi-tools, whose model is a nonlinear function of a PCA."""
    trained_cell_counts = []

    class SCVI:
        @staticmethod
        def setup_anndata(cells, *, batch_key):
            assert batch_key in cells.obs.columns
            assert (cells.X.data % 1 == 0).all()

        def __init__(self, cells, *, n_latent):
            self.values, self.pca = np.log1p(cells.X.toarray()), PCA(n_latent, svd_solver="full")

        def train(self):
            trained_cell_counts.append(len(self.values))
            self.pca.fit(self.values)

        def get_latent_representation(self):
            return np.arcsinh(self.pca.transform(self.values))

    def check_documented_training_count():
        assert sorted(trained_cell_counts) == [480] * 5 + [600]

    module = SimpleNamespace(model=SimpleNamespace(SCVI=SCVI))
    request.getfixturevalue("monkeypatch").setitem(sys.modules, "scvi", module)
    request.addfinalizer(check_documented_training_count)
    model = SCVI(AnnData(adata.layers["counts"]), n_latent=10)
    model.train()
    adata.obsm["X_scVI"] = model.get_latent_representation()
    trained_cell_counts.clear()
    return {"adata": add_leiden(add_neighbors(adata, use=A.obsm["X_scVI"]), resolution=0.5)}


def prepare_second_object(adata, _request):
    t_cells = adata[adata.obs["leiden"] == "0"].copy()
    with ignore_library_warnings():
        sc.pp.pca(t_cells, n_comps=5)
    add_leiden(add_neighbors(t_cells))
    cell_types = adata.obs["leiden"].astype(str)
    cell_types.update("T " + t_cells.obs["leiden"].astype(str))
    adata.obs["cell_type"] = cell_types
    return {"adata": adata, "t_cells": t_cells}


def prepare_cluster(adata, request):
    distributed = pytest.importorskip("distributed")
    addresses = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    cluster = distributed.LocalCluster(
        1, processes=False, protocol="tcp://", host="127.0.0.1", **addresses
    )
    request.addfinalizer(cluster.close)
    return {"adata": adata, "scheduler_address": cluster.scheduler_address}


REQUIREMENTS = {
    "a Harmony correction": prepare_harmony,
    "a clustering after Harmony": prepare_harmony_clustering,
    "scvi-tools": prepare_scvi,
    "the subclustered object": prepare_second_object,
    "a cluster": prepare_cluster,
    "a Seurat export": lambda *_: {"adata": read_dataset("foreign/scconvert_pbmc_demo")},
}
EXAMPLES_WITH_REQUIREMENTS = [
    pytest.param(requirement, source, id=requirement)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for requirement, source in re.findall(
        r"<!-- (?:needs )?([^\n]*) -->\n```python\n(.*?)^```",
        page.read_text(encoding="utf-8"),
        re.DOTALL | re.MULTILINE,
    )
]


@pytest.mark.parametrize(("requirement", "source"), EXAMPLES_WITH_REQUIREMENTS)
def test_examples_with_requirements_store_a_result(requirement, source, counts, request):
    namespace = REQUIREMENTS[requirement](counts, request) | {"scstab": scstab}
    keys_before = set(namespace["adata"].uns)
    with warnings.catch_warnings():
        if "Seurat" in requirement:
            # An export may be a sample of the clustered cells, which is reported as expected.
            warnings.filterwarnings("ignore", ".*(not reproduce|reproduced approximately)")
        exec(source, namespace)
    assert set(namespace["adata"].uns) > keys_before


@pytest.mark.parametrize(
    "command",
    re.findall(r"^scstab .*", (ROOT / "docs/command.md").read_text(encoding="utf-8"), re.MULTILINE),
)
@pytest.mark.filterwarnings(
    "ignore:'author_cluster' is reproduced approximately"
)  # it has no graph
def test_documented_commands_write_a_report(command, counts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients = np.arange(600) % 6
    counts.obs = counts.obs.assign(
        patient=patients.astype(str),
        response=np.where(patients < 3, "yes", "no"),
        pct_counts_mt=np.linspace(0, 5, 600),
        cell_type=counts.obs["population"],
    )
    if "--restrict-to" in command:
        add_leiden(counts, resolution=3)
        add_leiden(counts, restrict_to=("leiden", ["3", "5"]), out=A.obs["leiden_R"])
    counts.write_h5ad("cells.h5ad")
    counts.obs = counts.obs.rename(columns={"leiden": "author_cluster"})
    counts.obsm, counts.obsp, counts.uns = {"X_scVI": counts.obsm["X_pca"]}, {}, {}
    counts.write_h5ad("atlas.h5ad")
    assert main(shlex.split(command)[1:]) == 0
    assert len(list(tmp_path.glob("*/report.html"))) == 1


def test_documented_pipeline_is_the_printed_one(counts):
    page = (ROOT / "docs/pipeline.md").read_text(encoding="utf-8")
    assert f"```text\n{scstab.get.pipeline(counts)}\n```" in page


def test_api_page_lists_every_public_name():
    listed = set(
        re.findall(r"scstab\.([\w.]+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    )
    modules = ("tl", "get", "pl", "metrics", "stages", "datasets")
    public = {f"{module}.{name}" for module in modules for name in getattr(scstab, module).__all__}
    assert listed == public | set(scstab.__all__).difference(modules)
