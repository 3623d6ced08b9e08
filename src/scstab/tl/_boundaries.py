"""Test the boundaries between any labels."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from anndata import AnnData

from .._analyses.boundaries.analysis import BoundaryAnalysis
from .._analyses.boundaries.artefacts import read_covariates
from .._analyses.boundaries.density import check_cluster_count, count_pairs
from .._analyses.boundaries.evidence import (
    SampledExpression,
    SplitSettings,
    add_split_tests,
    build_entry,
    digest_recipe,
    encode_clusters,
    read_sampled_expression,
)
from .._analyses.interface import AnalysisContext
from .._analyses.storage import add_bookkeeping
from .._core.arguments import Seed, validate_list, validate_seed, validate_string
from .._core.recipe import Recipe, build_recipe
from .._core.states import ResultType
from .._core.threads import resolve_thread_count
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels
from .._input.geometry import ClusteredGeometry, read_recipe_geometry
from .._input.representations import list_clustering_representations, list_representations
from .._io.commit import check_slots_free, check_writable_adata, commit_result, validate_key
from .._io.fingerprints import compute_fingerprints
from .._io.layout import list_result_keys
from .._io.results import read_result
from .._io.schema import escape_key, format_default_key
from .._io.slots import list_matrices
from .._reference.context import complete_neighbor_parameters
from .._results.result import Result
from .._runs.reference import Reference

_COMPONENT_COUNT, _NEIGHBOR_COUNT = 30, 15


@accept_accessors
def boundaries(
    adata: AnnData,
    labels: SlotKey,
    *,
    sample: SlotKey | None = None,
    qc: SlotKey | Iterable[SlotKey] | None = None,
    layer: SlotKey | None = None,
    use_rep: SlotKey | None = None,
    gene_symbols: SlotKey | None = None,
    key_added: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Test whether the split between each two adjacent labels replicates in independent genes.

    The labels may have any origin, and need no run, graph or recipe. :func:`stability` runs the
    same test on its reference. Read the result with :func:`scstab.get.boundaries`.

    Parameters
    ----------
    adata
        The cells.
    labels
        An ``.obs`` column of clusters or cell types.
    sample
        The ``.obs`` column of samples to adjust for. By default the pipeline's batch columns, and
        any with a usual name such as ``donor``.
    qc
        Further ``.obs`` columns that may explain a split: numeric, boolean or categorical. Those
        with scanpy's and Seurat's usual names are always used.
    layer
        The counts or log-normalised values. By default ``.X`` or ``.raw``, whichever has more
        genes and is not scaled, and else a layer.
    use_rep
        The coordinates in which adjacency and density are measured. By default those that were
        clustered, or else the stored PCs, or else PCs of the expression.
    gene_symbols
        The ``.var`` column that names the genes.
    key_added
        The key of the result. By default ``f"{labels}_boundaries"``.
    random_state
        It selects up to 200 cells of each label, and the halves of the genes.
    n_jobs
        By default every usable core.
    copy
        Return a copy, and leave ``adata`` as it is.

    Returns
    -------
    ``None``, or the copy. It writes ``uns[key_added]``, which a stability result of the same labels
    then uses too.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> adata.obs["halves"] = adata.obsm["X_pca"][:, -1] > 0
    >>> scstab.tl.boundaries(adata, "halves")
    >>> scstab.get.boundaries(adata)["evidence"].tolist()
    ['unsupported']
    """
    check_writable_adata(adata, copy)
    resolve_thread_count(n_jobs)
    qc = validate_list("qc", qc, validate_string)
    settings = SplitSettings(sample, qc, layer, gene_symbols, validate_seed(random_state))
    tested = read_labels(adata, labels, "labels")
    check_cluster_count(tested)
    key = f"{escape_key(labels)}_boundaries" if key_added is None else key_added
    validate_key("key_added", key)
    check_slots_free(adata, key, ResultType.BOUNDARIES)
    scored = _find_scored_reference(adata, labels)
    recipe, batches = (
        _find_recipe(adata, scored, use_rep),
        scored.list_batch_columns() if scored else [],
    )
    covariates = read_covariates(adata, tested, sample, qc, batches, labels)
    expression = read_sampled_expression(adata, tested, *settings[2:])

    if recipe.use_rep is None:
        sampled = tested._replace(codes=tested.codes[expression.cells])
        pairs = count_pairs(sampled, _embed_expression(expression, n_jobs))
    else:
        pairs = count_pairs(tested, read_recipe_geometry(adata, recipe))
    table = add_split_tests(pairs, tested, expression, covariates, settings.random_state, n_jobs)
    entry = build_entry(table, settings, covariates) | encode_clusters(tested)
    entry["params"]["reference"] = labels
    fingerprints = compute_fingerprints(
        adata,
        labels=[labels],
        graphs=[recipe.obsp],
        representations=[recipe.use_rep],
        scored=tested.codes,
    )
    return commit_result(adata, key, ResultType.BOUNDARIES, entry, fingerprints, {}, copy=copy)


def add_boundaries(adata: AnnData, result: Result, random_state: int, n_jobs: int | None) -> Result:
    """Return ``result`` with the split tests of its labels, if there is expression."""
    analysis = BoundaryAnalysis.load(AnalysisContext(adata, replace(result, analyses={})))
    if not list_matrices(adata) or analysis.unavailable:
        return result
    settings = analysis.settings._replace(random_state=random_state)
    entry = build_entry(analysis.run_tests(settings, n_jobs), settings, analysis.covariates)
    recipe = result.reference.recipe
    # Unlike other analyses, these tests depend on the geometry and not on the runs.
    fingerprints = compute_fingerprints(
        adata, graphs=[recipe.obsp], representations=[recipe.use_rep], scored=result.labels.codes
    )
    entry = add_bookkeeping(adata, result, entry)
    entry |= {"fingerprints": fingerprints, "recipe": digest_recipe(result)}
    return replace(result, analyses={**result.analyses, analysis.name: entry})


def _find_scored_reference(adata: AnnData, labels: str) -> Reference | None:
    """Return the reference of the labels' runs, unless those are stale."""
    if (key := format_default_key(labels)) not in list_result_keys(adata, ResultType.STABILITY):
        return None
    result = read_result(adata, key)
    return result.reference if result.recipe and not result.staleness else None


def _find_recipe(adata: AnnData, scored: Reference | None, use_rep: str | None) -> Recipe:
    """Return the recipe of the labels' runs, or else of the default graph, or else of the PCs."""
    if use_rep is None and scored and scored.recipe.use_rep in list_representations(adata):
        return scored.recipe
    if use_rep is None and "connectivities" in adata.obsp:
        with suppress(ValueError):  # the graph has no known coordinates
            recipe = build_recipe(complete_neighbor_parameters(read_clustering_inputs(adata), {}))
            return replace(recipe, obsp="connectivities")
    stored = [name for name in ("X_pca_harmony", "X_pca") if name in adata.obsm]
    use_rep = use_rep or next(iter([*stored, *list_clustering_representations(adata)]), None)
    return Recipe(use_rep=use_rep, n_neighbors=min(_NEIGHBOR_COUNT, adata.n_obs))


def _embed_expression(expression: SampledExpression, n_jobs: int | None) -> ClusteredGeometry:
    from .._kernels.principal_components import compute_pca
    from ..stages._graphs import build_graph

    count = min(_COMPONENT_COUNT, *expression.values.shape)
    coordinates = compute_pca(expression.values, count)
    recipe = Recipe(n_neighbors=min(_NEIGHBOR_COUNT, len(coordinates)))
    return ClusteredGeometry(
        coordinates, build_graph(coordinates, recipe, None, n_jobs).to_sparse()
    )
