"""Each error names the cause and the next step, and leaves the object unchanged."""

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from support import KEY, TOOLS, add_leiden, assert_rejected, make_adata, run_tool

import scstab
from scstab._execute import runner

REFERENCE_TOOLS = [*TOOLS, "set_reference", "compare"]


def call_tool(tool, adata, reference=None, **options):
    if tool in TOOLS:
        return run_tool(tool, adata, reference, **options)
    return getattr(scstab.tl, tool)(
        adata, reference, **({"partitions": "donor"} if tool == "compare" else {}), **options
    )


@pytest.mark.parametrize("tool", REFERENCE_TOOLS)
def test_reference_must_be_one_discrete_column(adata, tool):
    adata.obs["score"], adata.obs["n_counts"] = np.linspace(0, 1, 400), np.arange(400) * 7
    with assert_rejected(adata, "'louvain' is not a column.*'truth', 'donor', 'leiden'\\.$"):
        call_tool(tool, adata, "louvain")
    for column in ("score", "n_counts"):
        with assert_rejected(adata, f"'{column}' is continuous.*'leiden'"):
            call_tool(tool, adata, column)
    add_leiden(adata, out=A.obs["second"], resolution=3)
    expected_message = (
        r"several clusterings: 'leiden', 'second'.*\nscstab.tl.stability\(adata, 'leiden'\)$"
    )
    with assert_rejected(adata, expected_message):
        call_tool(tool, adata)
    del adata.obs["leiden"], adata.obs["second"]
    with assert_rejected(adata, r"no clustering.*sc\.tl\.leiden.*resolution_sweep"):
        call_tool(tool, adata)


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("column", ["cell_type", "leiden_annotated"])
def test_merged_labels_are_scored_through_their_clustering(adata, tool, column):
    adata.obs[column] = np.where(adata.obs["leiden"].isin(["0", "1"]), "T", adata.obs["leiden"])
    call_tool(tool, adata, column)
    assert list(scstab.get.recipe(adata).index.unique("step")) == ["leiden"]
    sizes = scstab.get.clusters(adata, by="cluster")["size"]
    assert sizes.to_dict() == adata.obs[column].value_counts().to_dict()


def test_annotation_unrelated_to_any_clustering_is_rejected(adata):
    adata.obs["cell_type"] = np.where(adata.obsm["X_pca"][:, 9] > 0, "T", "B")
    with assert_rejected(adata, "(?s)No clustering.*'cell_type', pipeline='standard'"):
        call_tool("seed", adata, "cell_type")


@pytest.mark.parametrize("tool", [*TOOLS, "set_reference", "snc", "resolution_sweep"])
def test_nan_in_representation_is_rejected(adata, tool):
    adata.obsm["X_pca"][[0, 3, 7], [1, 2, 3]] = np.nan, np.inf, np.nan
    with assert_rejected(adata, r"obsm\['X_pca'\] has NaN or infinity for 3 cells"):
        call_tool(tool, adata) if tool in REFERENCE_TOOLS else getattr(scstab.tl, tool)(adata)


@pytest.fixture
def forbid_runs(monkeypatch):
    monkeypatch.setattr(
        runner, "create_preprocessing_tasks", lambda *_: pytest.fail("runs started")
    )


@pytest.mark.usefixtures("forbid_runs")
@pytest.mark.parametrize(
    ("tool", "options", "cause"),
    [
        ("subsample", {"fraction": 80}, "between 0 and 1.*0.8"),
        ("subsample", {"fraction": []}, "fraction is empty"),
        ("subsample", {"n_runs": 0}, "1 or more"),
        ("subsample", {"n_runs": 1001}, "limit under one key is 1,000"),
        ("subsample", {"stratify": "batch"}, "stratify='batch' is not a column"),
        ("subsample", {"embed": len, "rebuild_graph": False}, "need a new graph"),
        ("representation", {"n_pcs": [5, 11]}, "between 1 and 10"),
        ("representation", {"use_rep": "X_scVI"}, "no representation 'X_scVI'.*'X_pca'"),
        ("representation", {"metric": "euclid"}, "one of.*'euclidean'"),
        ("resolution", {"resolutions": [1, -1]}, "positive"),
        ("resolution", {"resolutions": np.nan}, "positive"),
        ("resolution", {"resolutions": []}, "resolutions is empty"),
        ("n_neighbors", {"n_neighbors": 1}, "2 or more"),
        ("n_neighbors", {"n_neighbors": 400}, "between 2 and 399"),
        ("stability", {"perturbations": ["depth"]}, "one of 'resolution'"),
        ("stability", {"perturbations": []}, "perturbations is empty"),
        ("stability", {"engine": "gpu"}, "one of 'auto'"),
        ("seed", {"random_state": -1}, "0 or more"),
        ("seed", {"n_jobs": 0}, "non-zero"),
        ("seed", {"key_added": "a/b"}, "without a slash"),
        ("set_reference", {"use_rep": "X_pca", "n_pcs": 11}, "between 1 and 10"),
        ("set_reference", {"obsp": "snn"}, "not a stored graph.*'connectivities'"),
        ("set_reference", {"restrict_to": ("leiden", ["99"])}, "names '99'"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(adata, tool, options, cause):
    with assert_rejected(adata, cause):
        call_tool(tool, adata, **options)


@pytest.mark.usefixtures("forbid_runs")
def test_leave_out_rejects_too_many_groups_before_any_run():
    adata = make_adata(np.zeros((1001, 2)), barcode=[f"b{number}" for number in range(1001)])
    with assert_rejected(adata, "1,001 runs.*limit.*1,000.*not cells"):
        run_tool("leave_out", adata, groupby="barcode")


def test_run_limit_includes_stored_runs(scored):
    with assert_rejected(scored, "1,018 runs.*key_added="):
        run_tool("seed", scored, n_runs=990, name="more")


def test_compare_rejects_unalignable_partitions(adata):
    with assert_rejected(adata, "share no cell names.*'0', '1', '2'.*'cell0', 'cell1', 'cell2'"):
        scstab.tl.compare(adata, partitions=pd.Series([0, 1, 1]))
    with assert_rejected(adata, "duplicates, such as 'cell5'.*'cell0', 'cell1'"):
        scstab.tl.compare(adata, partitions=pd.Series([0, 1], ["cell5", "cell5"]))
    with assert_rejected(adata, "pd.Series", TypeError):
        scstab.tl.compare(adata, partitions=np.zeros(400))


@pytest.mark.parametrize("tool", ["seed", "compare"])
@pytest.mark.parametrize(
    ("slot", "name"),
    [
        ("obs", KEY),
        ("obs", f"{KEY}_ecs"),
        ("obs", f"{KEY}_mine"),
        ("obs", f"{KEY}_reference"),
        ("obsm", f"{KEY}_ecs"),
        ("uns", KEY),
    ],
)
def test_user_owned_slot_is_not_overwritten(adata, tool, slot, name):
    getattr(adata, slot)[name] = np.full(400 if slot == "obs" else (400, 2), 0.5)
    with assert_rejected(adata, f"'{name}' in .{slot} was not written.*key_added= or name="):
        call_tool(tool, adata, name="mine")


def test_slot_of_another_result_is_not_overwritten(scored):
    with assert_rejected(scored, "was not written by this result"):
        run_tool("seed", scored, key_added=f"{KEY}_subsample")
    scored.obs["snc_umap_steadiness"] = 0.5
    with assert_rejected(scored, "was not written by this result"):
        scstab.tl.snc(scored, local=True)


@pytest.mark.parametrize("tool", [*TOOLS, "compare"])
@pytest.mark.parametrize(
    "name", ["ecs", "reference", "confidence", "control", "control_2", "run_seed_1"]
)
def test_reserved_name_is_rejected(adata, tool, name):
    with assert_rejected(adata, "collides.*name="):
        call_tool(tool, adata, name=name)
