"""The pipeline as a value: how it prints, is stored, is stated and is varied."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from scanpy_pipeline import make_clustered, make_counts, make_preprocessed, preprocess
from scipy.spatial.distance import pdist
from support import (
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    assert_rejected,
    get_partition,
    is_same_partition,
    run_kmeans,
    run_tool,
    write_and_read,
)
from zarr.storage import MemoryStore

import scstab
from scstab import Pipeline
from scstab.stages import (
    PCA,
    Cluster,
    Function,
    Harmony,
    Neighbors,
    Normalize,
    RegressOut,
    Scale,
    SelectGenes,
    Stage,
    Transform,
)
from scstab.stages._base import STAGE_TYPES

STEPS = {"genes": {"n_top_genes": 100}, "scale": {"max_value": 4}}


def evaluate(pipeline, **names):
    return eval(repr(pipeline), vars(scstab.stages) | {"Pipeline": Pipeline} | names)


def integrate(adata, column, **options):
    sc.pp.harmony_integrate(adata, A.obs[column], rng=0, **options)
    return add_leiden(add_neighbors(adata, use=A.obsm["pca_harmony"]), resolution=0.3)


def collect_distances(adata, changes):
    """Return the distances among the cells of each varied run, as its clusterer receives them."""
    distances = []

    def engine(cells, recipe):
        distances.append(pdist(cells.obsm[recipe.use_rep][::5]))
        return cells.obs["leiden"]

    scstab.tl.vary(adata.copy(), changes, engine=engine, **NO_PROGRESS)
    return distances[-sum(map(len, changes.values())) :]


def test_pipeline_is_inferred_before_any_run_and_writes_nothing():
    adata = make_clustered(**STEPS)
    keys = set(adata.uns)
    pipeline = scstab.get.pipeline(adata)
    assert list(pipeline) == [
        *("input", "normalize", "transform", "select_genes", "scale", "pca"),
        *("neighbors", "cluster"),
    ]
    assert (pipeline["scale"].max_value, pipeline["cluster"].resolution) == (4, 1.5)
    assert set(adata.uns) == keys


def test_pipeline_with_every_kind_of_stage_equals_its_code_after_saving(tmp_path):
    adata = make_preprocessed(**STEPS)
    adata.obs["donor, lane"] = adata.obs.pop("donor")
    integrate(adata, "donor, lane")
    add_leiden(adata, restrict_to=("leiden", ["0"]), out=A.obs["fine"])
    adata.obs["cell_type"] = adata.obs["fine"].map("type {}".format)
    inferred = scstab.get.pipeline(adata, "cell_type")
    assert list(inferred)[-5:] == ["harmony", "neighbors", "cluster", "subcluster", "naming"]
    run_tool("subsample", adata, "cell_type", pipeline=evaluate(inferred))
    for target in (tmp_path / "scored.h5ad", MemoryStore()):
        stored = scstab.get.pipeline(write_and_read(adata, target))
        assert evaluate(stored) == stored == inferred, target


def test_harmony_column_with_a_comma_makes_the_result_stale():
    adata = make_preprocessed(**STEPS)
    adata.obs["donor, lane"] = adata.obs.pop("donor")
    run_tool("subsample", integrate(adata, "donor, lane"))
    adata.obs["donor, lane"] = adata.obs["lane"]
    with pytest.warns(UserWarning, match="stale.*donor, lane"):
        scstab.get.summary(adata)


def test_pipeline_is_inferred_once_until_its_input_changes(monkeypatch):
    adata, calls = make_clustered(**STEPS), []
    infer = scstab.tl._preprocessing.infer_preprocessing

    def count_calls(*arguments, **options):
        calls.append(arguments)
        return infer(*arguments, **options)

    monkeypatch.setattr("scstab.tl._preprocessing.infer_preprocessing", count_calls)
    for tool in ("subsample", "seed", "leave_out"):
        run_tool(tool, adata)
    assert len(calls) == 1
    adata.layers["counts"] = adata.layers["counts"][::-1]
    run_tool("subsample", adata)
    assert len(calls) == 2
    assert "normalize" not in scstab.get.pipeline(adata)


@pytest.mark.parametrize(
    ("changes", "first_stage"),
    [
        ({"scale": Scale(max_value=2)}, "scale"),
        ({"neighbors": Neighbors(n_neighbors=30), "cluster": Cluster(3)}, "neighbors"),
        ({"cluster": Cluster(0.2)}, "cluster"),
        ({"scale": Scale(max_value=2), "cluster": Cluster(0.2)}, "scale"),
    ],
)
def test_contradicting_pipeline_is_refused_at_its_first_wrong_stage(changes, first_stage):
    adata = make_clustered(**STEPS)
    pipeline = scstab.get.pipeline(adata).replace(**changes)
    for tool in (scstab.tl.set_reference, scstab.tl.stability):
        with assert_rejected(adata, f"'{first_stage}'"):
            tool(adata, pipeline=pipeline)


def test_wrong_normalization_is_refused_where_its_output_is_stored():
    adata = make_clustered(genes={"n_top_genes": 100})
    pipeline = scstab.get.pipeline(adata).replace(normalize=Normalize(target_sum=100))
    with assert_rejected(adata, "'normalize'"):
        scstab.tl.set_reference(adata, pipeline=pipeline)


def test_stated_harmony_is_used_by_later_calls():
    adata = integrate(make_preprocessed(**STEPS), "donor", theta=4)
    pipeline = scstab.get.pipeline(adata).replace(harmony=Harmony("donor", theta=4))
    scstab.tl.set_reference(adata, pipeline=pipeline)
    run_tool("subsample", adata)
    recipe = scstab.get.recipe(adata)
    assert tuple(recipe.loc["harmony.theta"]) == (4, "stated")
    assert "unknown" not in scstab.get.methods(adata)


def test_default_methods_with_harmony_have_under_200_words():
    adata = integrate(make_preprocessed(**STEPS), "donor")
    run_tool("stability", adata)
    assert len(scstab.get.methods(adata).split()) < 200


def test_fitted_harmony_is_not_called_the_users():
    adata = run_tool("subsample", integrate(make_preprocessed(**STEPS), "donor"), copy=True)
    assert "original settings of Harmony are unknown" in scstab.get.methods(adata)
    assert "your own settings of Harmony are unknown" in scstab.get.findings(adata)[0]


@pytest.fixture
def misfitted(monkeypatch):
    """Harmony is inferred, but its reruns discard the axis between two of the populations."""
    adata = integrate(make_preprocessed(**STEPS), "donor")
    pipeline, integrate_cells = scstab.get.pipeline(adata), Harmony.apply

    def apply(stage, cells):
        coordinates = integrate_cells(stage, cells).coordinates
        return cells.replace(coordinates=np.ascontiguousarray(coordinates * (np.arange(8) > 2)))

    inference = scstab._inference.preprocessing.Inference(pipeline.preprocessing, "", False)
    for name in ("infer_preprocessing", "check_preprocessing"):
        monkeypatch.setattr(f"scstab.tl._preprocessing.{name}", lambda *_, **__: inference)
    monkeypatch.setattr(Harmony, "apply", apply)
    return adata, pipeline


def test_inferred_pipeline_that_loses_clusters_on_all_cells_is_held_fixed(misfitted):
    adata, _ = misfitted
    run_tool("subsample", adata)
    assert scstab.get.clusters(adata, by="cluster")["reproducible"].all()
    finding = scstab.get.findings(adata)[0]
    assert "on fixed coordinates" in finding
    assert "is not yours" in finding


def test_stated_pipeline_that_loses_clusters_on_all_cells_is_the_cause(misfitted):
    adata, pipeline = misfitted
    with pytest.warns(UserWarning, match="stated pipeline does not reproduce"):
        run_tool("stability", adata, pipeline=pipeline, snc=False)
    assert scstab.get.summary(adata).loc["subsample", "reproduced"] == "no"
    causes = scstab.get.clusters(adata).xs("subsample", level="perturbation")["cause"]
    assert set(causes.dropna()) - {""} == {"recipe"}
    findings = scstab.get.findings(adata)
    assert "not reproduce" in findings[0]
    assert "merge it" not in " ".join(findings).lower()


def test_name_of_an_engine_function_determines_no_sentence(adata):
    def cluster_counts_kmeans(cells, recipe):
        return run_kmeans(cells, recipe)

    adata.obs["kmeans"] = run_kmeans(adata, scstab.Recipe(use_rep="X_pca"))
    run_tool("subsample", adata, "kmeans", engine=cluster_counts_kmeans)
    finding = scstab.get.findings(adata)[0]
    assert "held the coordinates fixed" in finding
    assert repr(scstab.get.pipeline(adata)["cluster"]) == "Function(cluster_counts_kmeans)"


def cube_values(adata):
    adata.X = adata.X.power(3)
    return adata


def make_cubed():
    adata = make_counts()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.pca(cube_values(adata), n_comps=8)
    return add_leiden(add_neighbors(adata))


def test_function_between_stages_runs_and_must_be_passed_again(tmp_path):
    adata = make_cubed()
    known = scstab.get.pipeline(make_clustered())
    pipeline = known.preprocessing.insert("cube", Function(cube_values), after="transform")
    run_tool("subsample", adata, pipeline=pipeline)
    assert scstab.get.summary(adata).loc["subsample", "reproduced"] == "exactly"
    assert "the function cube_values" in scstab.get.methods(adata)

    loaded = write_and_read(adata, tmp_path / "scored.h5ad")
    stored = scstab.get.pipeline(loaded)
    assert evaluate(stored, cube_values=cube_values) == stored
    with assert_rejected(loaded, r"Function\(cube_values\).*pipeline="):
        run_tool("leave_out", loaded)


def compress_components(cells):
    return np.arcsinh(cells.obsm["X_pca"])


def compute_components(cells):
    return sc.pp.pca(cells.X, n_comps=8, svd_solver="arpack")


@pytest.fixture(scope="module")
def function_pipelines():
    """Objects with their true pipelines, whose function follows the scaling or the PCA."""
    adata = make_counts()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    adata.raw = adata
    sc.pp.highly_variable_genes(adata, n_top_genes=100)
    adata = adata[:, adata.var["highly_variable"]].copy()
    with warnings.catch_warnings(action="ignore"):
        sc.pp.scale(adata, max_value=4)
    stages = {"input": scstab.stages.Input("raw.X", "log1p", counts=True)}
    stages |= {"normalize": Normalize(1e4), "transform": Transform()}
    stages |= {"select_genes": SelectGenes(100), "scale": Scale(4)}
    early, late = adata.copy(), adata
    early.obsm["latent"] = compute_components(early)
    sc.pp.pca(late, n_comps=8)
    late.obsm["latent"] = compress_components(late)
    for cells in (early, late):
        add_leiden(add_neighbors(cells, use=A.obsm["latent"]))
    return {
        "scale": (early, Pipeline(**stages, own=Function(compute_components))),
        "pca": (late, Pipeline(**stages, pca=PCA(8), own=Function(compress_components))),
    }


@pytest.mark.parametrize("last_stage", ["scale", "pca"])
def test_true_stages_before_a_function_are_confirmed_without_calling_it(
    function_pipelines, last_stage
):
    adata, pipeline = function_pipelines[last_stage]
    pipeline = pipeline.replace(own=Function(lambda cells: pytest.fail("called")))
    saved = scstab.tl.set_reference(adata, pipeline=pipeline, copy=True)
    assert saved.uns["scstab_references"]["leiden"]["stated_preprocessing"]


@pytest.mark.parametrize("last_stage", ["scale", "pca"])
@pytest.mark.parametrize(
    ("changes", "first_stage"),
    [
        ({"normalize": Normalize(100), "scale": Scale(2)}, "normalize"),
        ({"normalize": None}, "normalize"),
        ({"transform": Transform("sqrt")}, "transform"),
        ({"select_genes": SelectGenes(50), "scale": Scale(2)}, "select_genes"),
        ({"scale": Scale(2)}, "scale"),
    ],
)
def test_stages_before_a_function_are_refused_at_the_first_wrong_one(
    function_pipelines, last_stage, changes, first_stage
):
    adata, pipeline = function_pipelines[last_stage]
    with assert_rejected(adata, f"The stage '{first_stage}' contradicts"):
        scstab.tl.set_reference(adata, pipeline=pipeline.replace(**changes))


def test_harmony_before_a_function_is_checked_against_its_stored_output():
    adata = integrate(make_preprocessed(**STEPS), "donor")
    pipeline = scstab.get.pipeline(adata).preprocessing
    pipeline = pipeline.insert("own", Function(compress_components), after="harmony")
    adata.obsm["latent"] = np.arcsinh(adata.obsm["pca_harmony"])
    add_leiden(add_neighbors(adata, use=A.obsm["latent"]))
    with assert_rejected(adata, "'lane'"):
        scstab.tl.set_reference(adata, pipeline=pipeline.replace(harmony=Harmony("lane")))
    scstab.tl.set_reference(adata, pipeline=pipeline)


def test_replay_overrules_a_matrix_that_was_stored_for_another_purpose():
    adata = make_preprocessed()
    roots = sc.AnnData(adata.layers["counts"].sqrt())
    adata.obsm["latent"] = compute_components(roots)
    add_leiden(add_neighbors(adata, use=A.obsm["latent"]))
    pipeline = Pipeline(
        input=scstab.stages.Input("layers.counts"),
        transform=Transform("sqrt"),
        own=Function(compute_components),
    )
    run_tool("subsample", adata, pipeline=pipeline)
    assert scstab.get.summary(adata).loc["subsample", "reproduced"] == "exactly"


@pytest.mark.parametrize(
    "options", [{"n_iterations": -1}, {"random_state": 7}, {"use_weights": False}]
)
def test_stated_default_is_checked_against_the_record(adata, options):
    pipeline = scstab.get.pipeline(add_leiden(adata, **options))
    (name,) = options
    with assert_rejected(adata, f"'cluster' contradicts.*{name}="):
        scstab.tl.set_reference(adata, pipeline=pipeline.replace(cluster=Cluster()))
    scstab.tl.set_reference(adata, pipeline=pipeline.replace(cluster=Cluster(**options)))


@pytest.mark.parametrize(
    ("name", "stage", "column"),
    [("harmony", Harmony("lane"), "lane"), ("regress_out", RegressOut(["score"]), "score")],
)
def test_column_that_only_varied_runs_read_makes_them_stale(name, stage, column, tmp_path):
    adata = make_clustered()
    adata.obs["score"] = np.random.default_rng(0).random(adata.n_obs)
    scstab.tl.vary(adata, {name: [stage], "cluster.resolution": [1]}, **NO_PROGRESS)
    adata = write_and_read(adata, tmp_path / "scored.h5ad")
    run_tool("seed", adata)
    assert name in scstab.get.summary(adata).index
    adata.obs[column] = adata.obs[column].array[::-1]
    with pytest.warns(UserWarning, match=f"stale.*{column}"):
        scstab.get.summary(adata)
    run_tool("seed", adata)
    assert set(scstab.get.summary(adata).index) == {"seed", "cluster.resolution"}


def test_representation_that_only_a_varied_stage_reads_makes_it_stale(tmp_path):
    adata = make_clustered()
    adata.obsm["X_other"] = adata.obsm["X_pca"][:, :5] * np.arange(1, 6)
    changes = {"neighbors": [Neighbors(use_rep="X_other", n_pcs=5)], "cluster.resolution": [1]}
    scstab.tl.vary(adata, changes, **NO_PROGRESS)
    adata = write_and_read(adata, tmp_path / "scored.h5ad")
    adata.obsm["X_other"] = adata.obsm["X_other"][::-1].copy()
    with pytest.warns(UserWarning, match="stale.*X_other"):
        scstab.get.summary(adata)
    run_tool("seed", adata)
    assert set(scstab.get.summary(adata).index) == {"seed", "cluster.resolution"}


@pytest.mark.parametrize(
    ("parameter", "value"), [("overall", True), ("min_disp", 1.0), ("use_counts", False)]
)
def test_parameter_that_the_gene_rule_ignores_cannot_be_varied(parameter, value):
    adata = make_clustered(genes={"n_top_genes": 100})
    with pytest.raises(ValueError, match="No run would depend"):
        scstab.tl.vary(adata, {f"select_genes.{parameter}": [value]}, **NO_PROGRESS)


def test_functions_build_the_graph_and_edit_the_labels(adata):
    def build_graph(cells, recipe):
        return add_neighbors(cells, use=A.obsm["X_pca"]).obsp["connectivities"]

    def keep_labels(cells, recipe):
        seeds.append(recipe.random_state)
        return cells.obs["cluster"]

    seeds = []
    pipeline = scstab.get.pipeline(adata).replace(neighbors=Function(build_graph))
    pipeline = pipeline.insert("edit", Function(keep_labels), after="cluster")
    with pytest.warns(UserWarning, match="approximately"):
        run_tool("stability", adata, pipeline=pipeline, perturbations=["seed"])
    assert scstab.get.runs(adata)["ari"].min() > 0.7
    assert set(seeds) >= {1, 2, 3, 4, 5}


@pytest.mark.parametrize("is_registered", [True, False])
def test_new_stage_reaches_every_output(is_registered, monkeypatch, tmp_path):
    @dataclass(frozen=True)
    class Power(Stage):
        name, title, position = "power", "the power transform", 25
        exponent: int = 2

        def apply(self, cells):
            return cells.replace_matrix(cells.read_matrix().power(self.exponent))

        def describe(self):
            return f"values to the power {self.exponent} (Box and Cox 1964)"

    if is_registered:
        monkeypatch.setitem(STAGE_TYPES, "Power", Power)
    adata = make_cubed()
    pipeline = scstab.get.pipeline(make_clustered()).preprocessing.replace(power=Power(3))
    run_tool("subsample", adata, pipeline=pipeline)
    loaded = write_and_read(adata, tmp_path / "scored.h5ad")
    assert tuple(scstab.get.recipe(loaded).loc["power.exponent"]) == (3, "stated")
    assert scstab.get.pipeline(loaded).preprocessing == pipeline
    assert "the power transform" in scstab.get.findings(loaded)[0]
    assert "to the power 3 (Box and Cox 1964)" in scstab.get.methods(loaded)
    scstab.report(loaded, tmp_path / "report.html")
    assert "to the power 3" in (tmp_path / "report.html").read_text(encoding="utf-8")
    if is_registered:
        run_tool("leave_out", loaded)
        assert scstab.get.summary(loaded).loc["leave_out_donor", "control_ari_median"] > 0.7


def test_varied_runs_receive_the_coordinates_of_scanpy():
    adata = make_clustered(**STEPS)
    changes = {"scale": [None], "scale.max_value": [2], "pca": [PCA(8, zero_center=True)]}
    actual = collect_distances(adata, changes)
    for distances, scale in zip(actual, (None, {"max_value": 2}, STEPS["scale"]), strict=True):
        expected = preprocess(make_counts(), genes=STEPS["genes"], scale=scale)
        np.testing.assert_allclose(distances, pdist(expected[::5]), rtol=5e-3)


def test_varied_gene_list_omits_those_genes():
    adata = make_clustered(genes={"n_top_genes": 100})
    excluded = list(adata.var_names[adata.var["highly_variable"]][:20])
    (actual,) = collect_distances(adata, {"select_genes.exclude": [excluded]})
    adata.var.loc[excluded, "highly_variable"] = False
    sc.pp.pca(adata, n_comps=8)
    np.testing.assert_allclose(actual, pdist(adata.obsm["X_pca"][::5]), rtol=5e-3)


def test_varied_clustering_equals_the_dedicated_tools(adata):
    changes = {"cluster.resolution": [0.4], "neighbors.n_neighbors": [30]}
    scstab.tl.vary(adata, changes, **NO_PROGRESS)
    assert set(scstab.get.summary(adata)["reproduced"]) == {"exactly"}
    run_tool("resolution", adata, resolutions=[0.4], engine="fast")
    run_tool("n_neighbors", adata, n_neighbors=[30])
    for varied, dedicated in [
        ("cluster.resolution_0.4", "resolution_0.4"),
        ("neighbors.n_neighbors_30", "n_neighbors_30"),
    ]:
        assert is_same_partition(get_partition(adata, varied), get_partition(adata, dedicated))


def test_omitting_harmony_splits_the_clusters_by_donor(tmp_path):
    adata = make_preprocessed(**STEPS)
    adata.obsm["X_pca"][:, 7] += 12 * adata.obs["donor"].cat.codes
    adata.X, adata.layers = None, {}
    scstab.tl.vary(
        integrate(adata, "donor"), {"harmony": [None], "harmony.theta": [4]}, **NO_PROGRESS
    )
    summary = scstab.get.summary(adata)
    assert summary.loc["harmony", "ari_max"] < 0.6 < summary.loc["harmony.theta", "ari_min"]
    assert summary.loc["harmony", "changed"].endswith("to omitted")
    assert isinstance(scstab.get.clusters(adata), pd.DataFrame)
    scstab.report(adata, tmp_path / "report.html")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "must map stages"),
        ({"pca.n_comps": 5}, "a list with a value for each run"),
        ({"pca.components": [5]}, "no parameter 'components'"),
        ({"pca.n_comps": [0]}, "n_comps must be"),
        ({"regress_out": [None]}, "no stage 'regress_out'"),
        ({"harmony": [Harmony("plate")]}, "'plate' is not a column"),
        ({"cluster.flavor": ["leidenalg"]}, "cannot be varied"),
        ({"cluster": [None]}, "must be a Cluster"),
        ({"pca": [None]}, "compute no coordinates"),
    ],
)
def test_invalid_changes_are_rejected(changes, message):
    adata = make_clustered()
    with assert_rejected(adata, message):
        scstab.tl.vary(adata, changes, **NO_PROGRESS)


@pytest.mark.parametrize(
    "changes",
    [
        {"pca.n_genes": [5]},
        {"neighbors.prune": [0.1]},
        {"cluster.algorithm": ["custom"]},
        {"naming": [None]},
        {"subcluster": [None]},
    ],
)
def test_changes_without_effect_are_rejected(subclustered, changes):
    with assert_rejected(subclustered, "cannot be varied"):
        scstab.tl.vary(subclustered, changes, "cell_type", **NO_PROGRESS)


@pytest.fixture
def subclustered():
    adata = add_leiden(make_clustered(), restrict_to=("leiden", ["0"]), out=A.obs["fine"])
    adata.obs["cell_type"] = adata.obs["fine"].map("type {}".format)
    return adata


def test_varied_stage_is_not_called_rerun(subclustered):
    changes = {"transform": iter([None]), "pca.n_comps": [20]}
    scstab.tl.vary(subclustered, changes, "cell_type", **NO_PROGRESS)
    assert "changed one stage, and otherwise reran" in scstab.get.findings(subclustered)[0]


def test_stages_that_would_not_run_as_stated_are_refused(subclustered):
    pipeline = scstab.get.pipeline(subclustered, "cell_type")
    misplaced = pipeline.insert("harmony", Harmony("donor"), after="neighbors")
    for stated, name in ((misplaced, "harmony"), (pipeline.replace(subcluster=None), "subcluster")):
        with assert_rejected(subclustered, f"The stage '{name}'"):
            scstab.tl.set_reference(subclustered, "cell_type", pipeline=stated)


def test_pipeline_stated_on_the_parent_replaces_the_inferred_one(subclustered):
    run_tool("subsample", subclustered, "cell_type")
    fixed = scstab.get.pipeline(subclustered, "leiden").clustering
    scstab.tl.set_reference(subclustered, "leiden", pipeline=fixed)
    run_tool("subsample", subclustered, "cell_type")
    assert "on fixed coordinates" in scstab.get.findings(subclustered)[0]
    assert not scstab.get.pipeline(subclustered).preprocessing


def test_embed_function_follows_a_default_call():
    adata = run_tool("subsample", make_clustered(), copy=True)
    with warnings.catch_warnings(action="ignore"):  # whether it reproduces the labels
        run_tool("leave_out", adata, embed=lambda cells: cells.obsm["X_pca"][:, :7])
    assert list(scstab.get.summary(adata).index) == ["subsample", "leave_out_donor"]


def test_runs_of_another_pipeline_with_a_function_are_dropped():
    adata = make_clustered()
    pipeline = scstab.get.pipeline(adata).insert("own", Function(lambda x: x), after="transform")
    with warnings.catch_warnings(action="ignore"):
        run_tool("subsample", adata, pipeline=pipeline.replace(pca=PCA(9)))
    run_tool("leave_out", adata, pipeline=pipeline)
    assert list(scstab.get.summary(adata).index) == ["leave_out_donor"]


def test_standard_pipeline_replaces_a_saved_one_only_when_stated():
    adata = run_tool("subsample", make_clustered(), copy=True)
    own = scstab.get.pipeline(adata)
    with assert_rejected(adata, "saved pipeline of its own"):
        run_tool("subsample", adata, pipeline="standard", key_added="standard")
    scstab.tl.set_reference(adata, "leiden", pipeline="standard")
    scstab.tl.set_reference(adata, "leiden", pipeline=own)
    assert scstab.get.pipeline(adata, "leiden") == own
