"""Labels from ``sc.tl.leiden(flavor="networkit")``, made by the real library."""

import pytest
from support import add_leiden, is_same_partition, run_tool

import scstab

pytest.importorskip("networkit")


@pytest.mark.parametrize(
    "options",
    [
        {"resolution": 1.0, "n_iterations": 1},
        {"resolution": 2.0, "n_iterations": -1},
        {"resolution": 2.5, "use_weights": False, "random_state": 3},
    ],
    ids=str,
)
def test_networkit_flavor_is_identified_without_warning(adata, options):
    run_tool("seed", add_leiden(adata, flavor="networkit", **options))
    recipe = scstab.get.recipe(adata)
    assert tuple(recipe.loc["flavor"]) == ("networkit", "inferred")
    assert recipe.loc[list(options), "value"].to_dict() == options
    assert "igraph" not in scstab.get.methods(adata)


def test_flavor_is_omitted_without_replay(adata):
    run_tool("seed", add_leiden(adata, flavor="networkit", resolution=2), engine="fast")
    assert "flavor" not in scstab.get.recipe(adata).index


def test_networkit_on_foreign_graph_emits_no_warning(adata):
    adata.obsp = {"custom": adata.obsp["connectivities"]}
    del adata.uns["neighbors"]
    run_tool("seed", add_leiden(adata, flavor="networkit", obsp="custom", resolution=2))
    assert scstab.get.recipe(adata).loc["flavor", "value"] == "networkit"


def test_scanpy_engine_reruns_stated_networkit_flavor(adata):
    add_leiden(adata, flavor="networkit", resolution=2)
    scstab.tl.set_reference(adata, flavor="networkit")
    run_tool("seed", adata, engine="scanpy")
    rerun = scstab.get.partitions(adata)["seed_1"]
    expected = add_leiden(adata.copy(), flavor="networkit", resolution=2, random_state=1)
    assert is_same_partition(rerun, expected.obs["leiden"])
