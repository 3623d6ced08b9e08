"""Complete the arguments of a grid search from an AnnData, and check them against it."""

from collections.abc import Iterable
from typing import NamedTuple

from anndata import AnnData

from .._analysis.sweep.grid import (
    DEFAULT_GRID_RESOLUTIONS,
    DEFAULT_N_NEIGHBORS,
    Grid,
    Setting,
    add_current_value,
    list_default_n_pcs,
)
from .._core.recipe import RepresentationShape, build_recipe
from .._io.references import load_current_reference
from .._io.sweeps import find_current_resolution
from .._preprocessing.inference import infer_pipeline
from .._preprocessing.pipeline import PCASteps, Pipeline
from .clustering import read_clustering_inputs
from .columns import read_labels
from .preprocessing import read_preprocessing_inputs
from .representations import check_n_pcs, has_ordered_columns, read_coordinates


class GridArguments(NamedTuple):
    """The validated arguments of ``tl.grid_search``. An empty list selects the default."""

    use_rep: list[str]
    n_pcs: list[int]
    n_neighbors: list[int]
    resolutions: list[float]
    n_top_genes: list[int]
    n_clusters: int | None


def find_current_setting(adata: AnnData, metric: str) -> Setting | None:
    """Return the setting of the user's clustering, if it is known and has this ``metric``."""
    if (current := find_current_resolution(adata)) is None:
        return None
    labels = read_labels(adata, current.column, "reference")
    if saved := load_current_reference(adata, current.column, labels):
        recipe = saved.recipe
    elif (
        len(graphs := read_clustering_inputs(adata).stored_graphs) == 1
        and not graphs[0].fixed_reason
    ):
        recipe = build_recipe(graphs[0].parameters)
    else:
        return None
    if recipe.use_rep is None or recipe.n_pcs is None or recipe.metric != metric:
        return None
    return Setting(recipe.use_rep, None, recipe.n_pcs, recipe.n_neighbors, current.resolution)


def resolve_grid(
    adata: AnnData,
    arguments: GridArguments,
    default_use_rep: str,
    current: Setting | None,
    fraction: float,
) -> Grid:
    """Return the grid with its defaults filled in, or raise if a value exceeds the data."""
    n_pcs = {}
    for use_rep in arguments.use_rep or [default_use_rep]:
        check_n_pcs(adata, use_rep, max(arguments.n_pcs, default=0))
        coordinates = read_coordinates(adata, use_rep)
        is_ordered = use_rep != "X" and has_ordered_columns(use_rep, coordinates)
        defaults = list_default_n_pcs(RepresentationShape(coordinates.shape[1], is_ordered))
        current_n_pcs = current.n_pcs if current and current.use_rep == use_rep else None
        n_pcs[use_rep] = sorted(arguments.n_pcs) or add_current_value(defaults, current_n_pcs)
        if arguments.n_top_genes and min(arguments.n_top_genes) <= max(n_pcs[use_rep]):
            raise ValueError(
                f"n_top_genes must exceed the largest n_pcs, {max(n_pcs[use_rep])}, not "
                f"{min(arguments.n_top_genes)}."
            )

    cell_count = round(fraction * adata.n_obs)
    n_neighbors = sorted(arguments.n_neighbors)
    if not n_neighbors:
        defaults = add_current_value(DEFAULT_N_NEIGHBORS, current and current.n_neighbors)
        n_neighbors = [k for k in defaults if k <= cell_count] or defaults[:1]
    if n_neighbors[-1] > cell_count:
        raise ValueError(
            f"n_neighbors must be at most {cell_count:,}, the number of cells in a subsample "
            f"(fraction={fraction:g}), not {n_neighbors[-1]:,}."
        )
    if (arguments.n_clusters or 0) > adata.n_obs:
        raise ValueError(
            f"n_clusters must be at most {adata.n_obs:,}, the number of cells, not "
            f"{arguments.n_clusters:,}."
        )
    resolutions = sorted(arguments.resolutions)
    if not resolutions and arguments.n_clusters is None:
        resolutions = add_current_value(DEFAULT_GRID_RESOLUTIONS, current and current.resolution)
    return Grid(
        n_pcs, sorted(arguments.n_top_genes), n_neighbors, resolutions, arguments.n_clusters
    )


def infer_gene_pipelines(
    adata: AnnData, representations: Iterable[str], n_top_genes: list[int], n_jobs: int | None
) -> dict[str, Pipeline]:
    """Return, by representation, a pipeline that can select each of ``n_top_genes``."""
    if not n_top_genes:
        return {}
    inputs, pipelines = read_preprocessing_inputs(adata), {}
    for use_rep in representations:
        pipeline, record = infer_pipeline(inputs, use_rep, n_jobs=n_jobs)
        if not (
            pipeline and isinstance(steps := pipeline.pca, PCASteps) and steps.can_select_genes
        ):
            raise ValueError(
                f"n_top_genes cannot be varied for {use_rep!r}, because "
                f"{record.fixed_reason or 'it did not start from expression values'}. Compute a "
                "representation for each number of genes, and pass their names as use_rep=."
            )
        if max(n_top_genes) > len(steps.gene_mask):
            raise ValueError(
                f"n_top_genes must be at most {len(steps.gene_mask):,}, the number of stored "
                f"genes, not {max(n_top_genes):,}."
            )
        pipelines[use_rep] = pipeline
    return pipelines
