"""Helpers that the tests of recipe recovery share."""

import random

import igraph
import numpy as np
import pytest
from scipy import sparse
from support import (
    assert_rejected,
    run_tool,
)

import scstab


def get_saved_recipe(adata, name="leiden"):
    entry = adata.uns["scstab_references"][name]
    return entry["reproduced"], entry["recipe"], entry["recipe_source"]


def run_suggested_call(adata, reference, match):
    """Execute the last line of the error."""
    with assert_rejected(adata, match):
        run_tool("seed", adata, reference)
    with pytest.raises(ValueError, match=match) as error:
        run_tool("seed", adata, reference)
    exec(str(error.value).splitlines()[-1], {"scstab": scstab, "adata": adata})


def run_igraph(adjacency, algorithm, resolution=1.0, *, weighted=True, seed=0):
    edges = sparse.triu(adjacency.maximum(adjacency.T), 1).tocoo()
    graph = igraph.Graph(adjacency.shape[0], np.column_stack([edges.row, edges.col]))
    options = {"weights": edges.data.tolist() if weighted else None, "resolution": resolution}
    igraph.set_random_number_generator(random.Random(seed))
    try:
        if algorithm == "louvain":
            return np.array(graph.community_multilevel(**options).membership)
        return np.array(graph.community_leiden("modularity", n_iterations=-1, **options).membership)
    finally:
        igraph.set_random_number_generator(random)


def remove_clustering(adata):
    del adata.obs["leiden"], adata.uns["leiden"]
    return adata


def recover_entry(adata, reference="leiden"):
    scstab.tl.set_reference(adata, reference)
    return adata.uns["scstab_references"][reference]
