"""Steadiness and Cohesiveness of an embedding."""

import numpy as np
from anndata import AnnData

from .._core.arguments import Seed, validate_integer, validate_seed
from .._core.messages import logger
from .._core.recipe import build_recipe
from .._core.states import ResultType
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import read_clustering_inputs
from .._input.representations import find_embedding_key, read_coordinates
from .._io.commit import check_slots_free, check_writable_adata, commit_result, validate_key
from .._io.fingerprints import compute_fingerprints
from .._io.schema import format_column, format_snc_key
from .._reference.context import complete_neighbor_parameters, validate_stated_parameters
from .._results.snc import SNC_MEASURES, SncSettings, sample_cells, score_embedding
from ..metrics._snc import MIN_SNC_POINTS, WALK_RATIO, validate_snc_settings


@accept_accessors
def snc(
    adata: AnnData,
    *,
    use_rep: SlotKey | None = None,
    n_pcs: int | None = None,
    metric: str | None = None,
    basis: SlotKey = "umap",
    n_draws: int | None = None,
    walk_ratio: float = WALK_RATIO,
    local: bool = False,
    max_cells: int = 100_000,
    key_added: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Measure whether the groups of an embedding are those of the representation.

    Low steadiness: the embedding shows groups that are not groups in the representation. Low
    cohesiveness: it tears groups of the representation apart. See :func:`scstab.metrics.snc`.

    Parameters
    ----------
    adata
        The cells.
    use_rep, n_pcs, metric
        The original representation. By default that of the stored neighbour graph.
    basis
        The ``.obsm`` entry to judge, with or without its ``X_`` prefix.
    n_draws
        Draws per measure. By default 150, or 1,000 with ``local=True``.
    walk_ratio
        The length of a walk, as a share of the number of cells.
    local
        Also score each cell.
    max_cells
        Above this many cells, a seeded sample of this size is used.
    key_added
        The key of the result. By default ``f"snc_{basis}"``.
    random_state
        One seed gives one result, whatever ``n_jobs`` is.
    n_jobs
        By default every usable core.
    copy
        Return a copy, and leave ``adata`` as it is.

    Returns
    -------
    ``None``, or the copy. It writes:

    ``uns["snc_umap"]``
        ``steadiness``, ``cohesiveness``, ``n_cells``, ``sampled``, the settings in ``params``, and
        ``baselines``: both scores for the first two principal components (``pca``) and for the
        embedding with its cells ``shuffled``. With ``local=True``, also each measure's ``coverage``
        and ``split_half`` correlation.
    ``obs["snc_umap_steadiness"]``, ``obs["snc_umap_cohesiveness"]``
        With ``local=True``. NaN for a cell that was never drawn.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.snc(adata)
    >>> list(scstab.get.snc(adata).index)
    ['umap', 'first two PCs', 'shuffled']
    """
    check_writable_adata(adata, copy)
    random_state = validate_seed(random_state)
    n_draws = validate_snc_settings(n_draws, walk_ratio, local)
    validate_integer("max_cells", max_cells, MIN_SNC_POINTS)
    embedding_key = find_embedding_key(adata, basis)
    key = format_snc_key(embedding_key) if key_added is None else key_added
    validate_key("key_added", key)
    columns = [format_column(key, measure) for measure in SNC_MEASURES] if local else []
    check_slots_free(adata, key, ResultType.SNC, columns)
    stated = validate_stated_parameters(use_rep=use_rep, n_pcs=n_pcs, metric=metric)
    recipe = build_recipe(complete_neighbor_parameters(read_clustering_inputs(adata), stated))

    cells = sample_cells(adata.n_obs, max_cells, random_state)
    if is_sampled := len(cells) < adata.n_obs:
        logger.info("Measuring SNC on a sample of %d of the %d cells.", len(cells), adata.n_obs)
    settings = SncSettings(n_draws, float(walk_ratio), bool(local), random_state)
    entry, local_scores = score_embedding(
        read_coordinates(adata, str(recipe.use_rep), recipe.n_pcs)[cells],
        recipe.metric,
        read_coordinates(adata, embedding_key)[cells],
        settings,
        n_jobs,
    )

    params = {name: recipe[name] for name in ("use_rep", "n_pcs", "metric")}
    params |= settings._asdict() | {"basis": embedding_key, "n_obs": adata.n_obs}
    entry |= {"n_cells": len(cells), "sampled": is_sampled, "params": params}
    obs = {column: np.full(adata.n_obs, np.nan, np.float32) for column in columns}
    for measure, scores in local_scores.items():
        obs[format_column(key, measure)][cells] = scores
    fingerprints = compute_fingerprints(adata, representations=[embedding_key, recipe.use_rep])
    return commit_result(adata, key, ResultType.SNC, entry, fingerprints, obs, copy=copy)
