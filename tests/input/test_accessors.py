"""Accessors and generators as arguments."""

import inspect

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from support import NO_PROGRESS, add_leiden, assert_rejected, get_params, to_plain_values

import scstab


def test_accessors_give_same_result_as_keys(counts):
    def run_analysis(obs, obsm, obsp, layers):
        adata = counts.copy()
        scstab.tl.set_reference(adata, obs["leiden"], obsp=obsp["connectivities"])
        scstab.tl.leave_out(adata, obs["leiden"], groupby=obs["donor"], **NO_PROGRESS)
        scstab.tl.representation(adata, use_rep=[obsm["X_umap"]], snc=False, **NO_PROGRESS)
        scstab.tl.thin_counts(adata, layer=layers["counts"], n_runs=1, **NO_PROGRESS)
        scstab.tl.compare(adata, partitions=[obs["population"]])
        scstab.tl.snc(adata, use_rep=obsm["X_pca"], basis=obsm["X_umap"], n_draws=5)
        table = scstab.get.clusters(adata, obs["leiden"], annotation=obs["population"])
        return to_plain_values(adata), to_plain_values(table)

    names = ["leiden", "donor", "population", "X_umap", "X_pca", "connectivities", "counts"]
    keys = dict(zip(names, names, strict=True))
    assert run_analysis(A.obs, A.obsm, A.obsp, A.layers) == run_analysis(keys, keys, keys, keys)


def test_accessor_of_x_selects_x_instead_of_raw(counts):
    counts.raw = counts
    scstab.tl.seed(counts, n_runs=1, **NO_PROGRESS)
    scstab.tl.markers(counts, layer=A.X)
    assert scstab.get.markers(counts).attrs["expression"] == ".X"


@pytest.mark.parametrize("accessor", [A.var["leiden"], A.obsm["X_pca"][:, 0], A.obs.index])
def test_accessor_of_another_slot_is_rejected(adata, accessor):
    with assert_rejected(adata, r"reference must name a whole entry of \.obs"):
        scstab.tl.seed(adata, accessor)


@pytest.mark.parametrize("module", [scstab.tl, scstab.get, scstab.pl])
def test_every_public_function_converts_accessors(adata, module):
    for function in (getattr(module, name) for name in module.__all__):
        parameters = inspect.signature(function).parameters
        named = next(name for name in ("key", "reference", "use_rep") if name in parameters)
        required = [name for name, value in parameters.items() if value.default is value.empty]
        with pytest.raises(ValueError, match=f"{named} must name a whole entry"):
            function(**dict.fromkeys(required) | {"adata": adata, named: A.var["gene"]})


@pytest.mark.parametrize("tool", ["subsample", "seed", "resolution_sweep", "snc"])
def test_generator_seeds_tool_reproducibly(adata, tool):
    options = {
        "subsample": {"n_runs": 2, **NO_PROGRESS},
        "seed": {"n_runs": 2, **NO_PROGRESS},
        "resolution_sweep": {"n_runs": 2, "resolutions": [2], "null": False, **NO_PROGRESS},
        "snc": {"n_draws": 5},
    }[tool]
    first, second, third = (
        to_plain_values(
            getattr(scstab.tl, tool)(adata, random_state=generator, copy=True, **options)
        )
        for generator in map(np.random.default_rng, (1, 1, 2))
    )
    assert first == second != third


def test_generator_seeds_array_metric():
    coordinates = np.random.default_rng(0).normal(size=(100, 5))
    first, second, third = (
        scstab.metrics.snc(coordinates, coordinates[:, :2], n_draws=5, random_state=generator)
        for generator in map(np.random.default_rng, (1, 1, 2))
    )
    assert first == second != third


def test_set_reference_replays_consumed_generator(adata):
    generator = np.random.default_rng(42)
    add_leiden(adata, resolution=3, rng=generator)
    scstab.tl.set_reference(adata, random_state=generator, engine="exact")
    scstab.tl.seed(adata, n_runs=1, **NO_PROGRESS)
    assert get_params(adata)["reproduced"] == "exactly"


def test_partition_categories_have_scanpy_dtype(scored):
    for _, partition in scstab.get.partitions(scored, controls=True).items():
        assert partition.cat.categories.dtype == scored.obs["leiden"].cat.categories.dtype
    pd.api.types.union_categoricals([scored.obs["leiden"], scstab.get.merged(scored, by="runs")])
