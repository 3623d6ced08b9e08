"""Build and seed igraph's input as each release and preset of scanpy does.

This is private to scanpy. If it changes, no replay is exact, and runs go to the kernels until the
new variant is added here.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import igraph
import numpy as np
from scipy import sparse

from .._core.recipe import Recipe

_DIRECTED: dict[str, Any] = {"directed": True}
_UNDIRECTED: dict[str, Any] = {"directed": False}
_EDGES_ONCE: dict[str, Any] = {"directed": False, "edges_twice": False}


def list_leiden_variants(flavor: str, seed_recorded: bool | None) -> list[dict[str, Any]]:
    """Return the recipe parameters of each ``sc.tl.leiden`` variant, most common first."""
    if flavor == "leidenalg":
        graphs, legacy_seeding = [_DIRECTED, _UNDIRECTED, _EDGES_ONCE], []
    else:
        graphs, legacy_seeding = [{}, _EDGES_ONCE, _DIRECTED], [{"seeding": "before 1.11.4"}]
    by_random_state = [graphs[0], *legacy_seeding, *graphs[1:]]
    by_rng = [graph | {"seeding": "rng"} for graph in graphs]  # rng= records no seed
    variants = {True: by_random_state, False: by_rng, None: by_random_state + by_rng}
    return [{"flavor": flavor} | variant for variant in variants[seed_recorded]]


def matches_scanpy_defaults(recipe: Recipe) -> bool:
    """Return whether ``sc.tl.leiden`` under ``use_scanpy`` builds and seeds ``recipe``'s graph."""
    directed_igraph = recipe.flavor == "igraph" and recipe.directed
    return recipe.seeding == "random_state" and recipe.edges_twice and not directed_igraph


def to_igraph(
    adjacency: sparse.csr_matrix, recipe: Recipe
) -> tuple[igraph.Graph, list[float] | None]:
    """Return the graph and its weights, in scanpy's edge order, on which the result depends."""
    directed = recipe.flavor == "leidenalg" if recipe.directed is None else recipe.directed
    edges = adjacency.tocoo()
    if directed or recipe.edges_twice:
        present = edges.data != 0
        pairs = zip(edges.row[present].tolist(), edges.col[present].tolist(), strict=True)
        graph = igraph.Graph(n=adjacency.shape[0], edges=pairs, directed=directed)
        weights = edges.data[present]
    else:
        graph = igraph.Graph.Weighted_Adjacency(edges, mode=igraph.ADJ_UNDIRECTED)
        weights = graph.es["weight"]
    return graph, np.asarray(weights, np.float64).tolist() if recipe.use_weights else None


def create_igraph_generator(recipe: Recipe) -> SimpleNamespace:
    """Return the argument for ``igraph.set_random_number_generator``."""
    draw_bits: Callable[..., Any]
    draw_integer: Callable[..., Any]
    if recipe.seeding == "rng":
        generator = np.random.default_rng(recipe.random_state)
        draw_bits, draw_integer = generator.bit_generator.random_raw, generator.integers
        float_samplers = {"random": generator.random, "gauss": generator.normal}
    else:
        state = np.random.RandomState(recipe.random_state)
        draw_bits, draw_integer = state.tomaxint, state.randint
        if np.iinfo("long").bits == 32:  # On Windows tomaxint has 31 bits, and scanpy draws 63.
            draw_bits = partial(_draw_63_bits, state)
        float_samplers = {"random": state.random_sample, "gauss": state.normal}
    if recipe.seeding == "before 1.11.4":
        # The same numbers as with scanpy's default dtype, whose range on Windows makes igraph hang.
        return SimpleNamespace(
            randint=lambda low, high: int(draw_integer(low, high, dtype=np.int64)), **float_samplers
        )
    return SimpleNamespace(
        getrandbits=lambda n_bits: draw_bits() % (1 << n_bits),
        randint=lambda low, high: draw_integer(low, high + 1),
        **float_samplers,
    )


def _draw_63_bits(state: np.random.RandomState) -> int:
    return int(state.randint(1 << 64, dtype=np.uint64)) >> 1


def derive_leidenalg_seed(recipe: Recipe) -> int:
    if recipe.seeding != "rng":
        return recipe.random_state
    limits = np.iinfo(np.int32)
    generator = np.random.default_rng(recipe.random_state)
    return int(generator.integers(limits.min, limits.max, dtype=np.int32))
