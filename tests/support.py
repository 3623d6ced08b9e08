"""Shared test data and comparisons. The comparisons are independent of scstab's scoring."""

import importlib
import inspect
import os
import warnings
from collections.abc import Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import anndata
import numba
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from scipy import sparse
from sklearn.cluster import KMeans

import scstab

KEY = "leiden_stability"
NO_PROGRESS = {"progress": False}


def ignore_library_warnings():
    """Wrap set-up calls of other libraries only, so that any warning from scstab fails the test."""
    return warnings.catch_warnings(action="ignore")


def import_umap_without_compiling():
    """Import umap, but compile its layouts and pynndescent only if they are called.

    numba compiles a function with a declared signature at import. In a new environment that takes
    each process over a minute, for functions that no test calls.
    """
    njit = numba.njit

    def compile_on_first_call(*arguments, **options):
        if not arguments or inspect.isfunction(arguments[0]):
            return njit(*arguments, **options)

        def decorate(function):
            is_unused = function.__module__.startswith(("pynndescent", "umap.label_prop"))
            if is_unused or options.get("parallel"):
                # Without its signature the function must not enter the library's disk cache.
                return njit(**options | {"cache": False})(function)
            return njit(*arguments, **options)(function)

        return decorate

    with ignore_library_warnings(), patch.object(numba, "njit", compile_on_first_call):
        importlib.import_module("umap")


import_umap_without_compiling()


def get_data_path(name):
    if "SCSTAB_DATA" not in os.environ:
        pytest.skip("needs real data: set SCSTAB_DATA to its directory")
    return Path(os.environ["SCSTAB_DATA"]) / name


def read_dataset(name):
    path = get_data_path(f"{name}.h5ad")
    with ignore_library_warnings():
        return anndata.read_h5ad(path)


def add_neighbors(adata, **options):
    with ignore_library_warnings():
        sc.pp.neighbors(adata, **options)
    return adata


def add_leiden(adata, **options):
    with ignore_library_warnings():
        sc.tl.leiden(adata, **{"flavor": "igraph", "n_iterations": 2} | options)
    return adata


def preprocess(adata):
    """Run scanpy's standard preprocessing, and store the counts in ``layers["counts"]``."""
    with ignore_library_warnings():
        adata.layers["counts"] = adata.X.copy()
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        sc.pp.highly_variable_genes(adata, n_top_genes=min(2000, adata.n_vars))
        sc.pp.scale(adata, max_value=10)
        sc.pp.pca(adata)
    return adata


@cache
def _load_clustered_dataset(name):
    adata = read_dataset(name)
    if name == "mixology_5cl":
        adata = adata[adata.obs["demuxlet_cls"] == "SNG"].copy()
    representations = {
        "synovium_harmony": A.obsm["X_pca_harmony"],
        "melanoma_16k": A.obsm["X_pca"],
    }
    if name not in representations:
        preprocess(adata)
    # From 8,192 cells scanpy's default is pynndescent, which takes minutes to compile.
    return add_leiden(add_neighbors(adata, use=representations.get(name), transformer="sklearn"))


def load_clustered_dataset(name):
    """Return a real dataset, clustered as in scanpy's tutorials."""
    return _load_clustered_dataset(name).copy()


def make_adata(coordinates, obsm_key="X_pca", **obs):
    index = [f"cell{number}" for number in range(len(coordinates))]
    adata = anndata.AnnData(obs=pd.DataFrame(obs, index=index))
    adata.obsm[obsm_key] = np.asarray(coordinates, np.float32)
    return adata


def make_gaussian_groups(sizes, distance, n_dimensions=10, seed=0):
    """Return coordinates and group indices. Group i is a unit Gaussian offset along axis i."""
    truth = np.repeat(np.arange(len(sizes)), sizes)
    coordinates = np.random.default_rng(seed).normal(size=(len(truth), n_dimensions))
    coordinates[np.arange(len(truth)), truth] += distance
    return coordinates, truth


def make_cells(sizes=(120, 100, 80, 60, 40), distance=3.2, **options):
    coordinates, truth = make_gaussian_groups(sizes, distance)
    order = np.random.default_rng(1).permutation(len(truth))
    donor = pd.Categorical(np.array(["A", "B", "C"])[order % 3])
    adata = make_adata(
        coordinates[order], truth=pd.Categorical(truth[order].astype(str)), donor=donor
    )
    adata.obsm["X_umap"] = adata.obsm["X_pca"][:, :2].copy()
    return add_leiden(add_neighbors(adata, use=A.obsm["X_pca"]), **options)


def with_expression(adata, gradient=0.0):
    """Return a new object with 60 genes that depend on `truth`, and by `gradient` on three PCs."""
    generator, groups = np.random.default_rng(0), pd.factorize(adata.obs["truth"], sort=True)[0]
    log_means = generator.normal(1, 0.6, (groups.max() + 1, 60))[groups]
    log_means += gradient * adata.obsm["X_pca"][:, -3:] @ generator.normal(size=(3, 60))
    expression = np.log1p(generator.poisson(np.exp(log_means))).astype(np.float32)
    var = pd.DataFrame(index=[f"g{first}{second}" for first in "abcdef" for second in "abcdefghij"])
    return anndata.AnnData(
        expression, adata.obs, var, uns=adata.uns, obsm=adata.obsm, obsp=adata.obsp
    )


def run_kmeans(adata, recipe):
    coordinates = adata.obsm[recipe.use_rep][:, : recipe.n_pcs]
    return KMeans(5, n_init=5, random_state=recipe.random_state).fit_predict(coordinates)


def to_sparse(graph):
    csr_arrays = (graph.weights, graph.targets.astype(int), graph.starts.astype(int))
    return sparse.csr_matrix(csr_arrays, shape=(graph.n_nodes, graph.n_nodes))


def is_same_partition(first, second):
    return np.array_equal(pd.factorize(pd.Series(first))[0], pd.factorize(pd.Series(second))[0])


def get_partition(adata, run, key=KEY):
    column = f"{key}_run_{run}"
    return adata.obs[column] if column in adata.obs else adata.obsm[f"{key}_partitions"][run]


def get_params(adata, key=KEY):
    return adata.uns[key]["params"]


def write_and_read(adata, target):
    """Save ``adata`` to ``target``, a path or a zarr store, and return the reloaded object."""
    with ignore_library_warnings():
        if isinstance(target, Path) and target.suffix != ".zarr":
            adata.write_h5ad(target)
            return anndata.read_h5ad(target)
        adata.write_zarr(target)
        return anndata.read_zarr(target)


def to_plain_values(value):
    """Convert ``value`` to built-in types, which compare equal before and after serialisation."""
    if isinstance(value, anndata.AnnData):
        return {
            slot: to_plain_values(getattr(value, slot)) for slot in ("obs", "obsm", "obsp", "uns")
        }
    if isinstance(value, pd.DataFrame):
        columns = [(name, to_plain_values(values)) for name, values in value.items()]
        return list(value.index), columns
    if isinstance(value, Mapping):
        return {key: to_plain_values(item) for key, item in value.items()}
    if sparse.issparse(value):
        return to_plain_values(value.data), to_plain_values(value.indices)
    if isinstance(value, pd.Series | np.ndarray | list):
        items = np.asarray(value).ravel().astype(object)
        return np.where(pd.isna(items), None, items).tolist()
    return None if pd.isna(value) else value


@contextmanager
def assert_rejected(adata, match, error=ValueError):
    """Assert that the block raises ``error`` and leaves ``adata`` unchanged."""
    before = to_plain_values(adata)
    with pytest.raises(error, match=match):
        yield
    assert to_plain_values(adata) == before


TOOLS = {
    "stability": {},
    "resolution": {},
    "representation": {},
    "subsample": {"n_runs": 3},
    "n_neighbors": {},
    "seed": {"n_runs": 2},
    "leave_out": {"groupby": "donor"},
}


def run_tool(tool, adata, reference=None, **options):
    """Run one of ``TOOLS``, the perturbation tools that need no counts, with few runs."""
    return getattr(scstab.tl, tool)(adata, reference, **NO_PROGRESS | TOOLS[tool] | options)


def draw_all_plots(adata, **options):
    """Render the plots of a stability result, and return their ``Text`` artists."""
    import matplotlib.pyplot as plt
    from matplotlib.text import Text

    texts = []
    for name in [
        "agreement",
        "scores",
        "embedding",
        "clusters",
        "flow",
        "pairs",
        "between_runs",
        "overview",
    ]:
        axes = getattr(scstab.pl, name)(adata, show=False, **options)
        figure = np.ravel(axes)[0].get_figure(root=True)
        figure.canvas.draw()
        texts += figure.findobj(Text)
        plt.close(figure)
    return texts


def read_all_tables(adata, **options):
    names = "summary runs cells clusters pairs disagreement between_runs flow recipe partitions"
    names += " methods findings"
    return {name: getattr(scstab.get, name)(adata, **options) for name in names.split()}
