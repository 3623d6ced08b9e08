"""The tools of the analyses: markers, differential expression and boundaries."""

from collections.abc import Iterable, Sequence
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
from .._analyses.differential_expression.analysis import DifferentialExpression, encode_settings
from .._analyses.differential_expression.pseudobulk import (
    DEFAULT_TEST,
    MAX_PRIOR_DFS,
    MIN_CELLS,
    GeneTest,
    PseudobulkTest,
    rerun_differential_expression,
)
from .._analyses.interface import AnalysisContext
from .._analyses.markers.analysis import Markers
from .._analyses.markers.options import read_marker_input, resolve_marker_options
from .._analyses.markers.ranking import MarkerSettings, rerun_markers, resolve_cutoffs
from .._analyses.storage import add_bookkeeping, save_analysis
from .._core.arguments import (
    Seed,
    validate_choice,
    validate_integer,
    validate_list,
    validate_proportion,
    validate_seed,
    validate_string,
)
from .._core.recipe import Recipe, build_recipe
from .._core.states import ResultType
from .._core.threads import resolve_thread_count
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels
from .._input.design import read_design
from .._input.expression import find_counts, make_gene_names, map_gene_symbols, read_var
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
from .._summary.result import open_result
from ._docs import with_shared_docs

_COMPONENT_COUNT, _NEIGHBOR_COUNT = 30, 15


@accept_accessors
@with_shared_docs
def markers(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    n_genes: int | None = None,
    within: int | None = None,
    method: str | None = None,
    layer: SlotKey | None = None,
    use_raw: bool | None = None,
    annotation: SlotKey | None = None,
    gene_symbols: SlotKey | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Rank the genes of each cluster's match in every stored run.

    The match is the run's cluster with the best Jaccard index. It is scored against the run's other
    cells as ``sc.tl.rank_genes_groups`` would. If you ran that on these clusters, under any key,
    its method, expression and gene mask are the defaults. Otherwise they are Wilcoxon's test, and
    ``.raw`` if there is one.

    Parameters
    ----------
    adata
        Cells with a stability result and normalised expression: sparse, dense or backed.
    key
        The result's key or its reference. It may be omitted when there is one result.
    n_genes
        How many of each cluster's top genes are its markers. By default 25, but at most an eighth
        of the genes. Only genes with a positive score count.
    within
        A marker is kept in a run if it ranks this high there, with a positive score. By default
        twice ``n_genes``, but at most a quarter of the genes.
    method
        ``"wilcoxon"``, ``"t-test"`` or ``"t-test_overestim_var"``.
    layer
        Test this layer.
    use_raw
        Whether to test ``.raw``.
    annotation
        An ``.obs`` column of cell types, to test in place of the clusters. Each cluster of a run
        takes its majority label.
    gene_symbols
        The ``.var`` column by which tables and plots name the genes.
    {n_jobs_and_copy}

    Returns
    -------
    ``None``, or the copy. It writes ``uns[key]["markers"]``, for :func:`scstab.get.markers`.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.seed(adata, n_runs=3, progress=False)
    >>> scstab.tl.markers(adata, n_genes=5)
    >>> int(scstab.get.markers(adata)["n_runs"].max())
    3
    """
    check_writable_adata(adata, copy)
    resolve_thread_count(n_jobs)
    result = open_result(adata, key, annotation=annotation)
    columns = result.reference_name, annotation
    options = resolve_marker_options(adata, result.labels, columns, method, layer, use_raw)
    if gene_symbols is not None:
        map_gene_symbols(read_var(adata, options.source), gene_symbols)
    test, genes, gene_names = read_marker_input(adata, options, n_jobs)
    cutoffs = resolve_cutoffs(n_genes, within, len(gene_names))
    settings = MarkerSettings(*test, *cutoffs, len(gene_names), str(options.source), annotation)
    entry = rerun_markers(result, genes, gene_names, settings, n_jobs)
    entry["params"] = settings._asdict() | {"gene_symbols": gene_symbols}
    return save_analysis(adata, result, Markers.name, entry, source=options.source, copy=copy)


@accept_accessors
@with_shared_docs
def differential_expression(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    sample: SlotKey,
    condition: SlotKey,
    groups: Sequence[object] | None = None,
    paired_by: SlotKey | None = None,
    covariates: SlotKey | Iterable[SlotKey] | None = None,
    annotation: SlotKey | None = None,
    layer: SlotKey | None = None,
    test: GeneTest = DEFAULT_TEST,
    alpha: float = 0.05,
    min_cells: int = MIN_CELLS,
    gene_symbols: SlotKey | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Test each cluster's genes between conditions, in the reference and in every stored run.

    A cluster's counts are summed by sample, so samples are the replicates. In a run, the cluster
    with the best Jaccard index is tested. Cells that the run omits keep their reference label.

    Parameters
    ----------
    adata
        Cells with a stability result and counts: sparse, dense or backed.
    key
        The result's key or its reference. It may be omitted when there is one result.
    sample, condition, groups, paired_by, covariates, annotation
        As in :func:`scstab.get.composition`.
    layer
        The layer of the counts. By default they are found as the pipeline finds them: in a layer,
        ``.X`` or ``.raw``, or by inverting the normalisation.
    test
        ``"voom"`` is limma-voom with TMM factors. ``"conservative_voom"`` has the same fold changes
        and statistics, and larger p-values that allow for highly variable genes. A function
        ``(counts, samples)`` receives samples × genes, after the gene filter, and the ``.obs``
        columns that are constant within each sample. It returns a table indexed by gene, with the
        columns ``log2_fold`` and ``p``.
    alpha
        A gene is significant if its ``q`` is below this.
    min_cells
        A sample with fewer of a cluster's cells is excluded from that cluster's test.
    gene_symbols
        The ``.var`` column by which tables and plots name the genes.
    {n_jobs_and_copy}

    Returns
    -------
    ``None``, or the copy. It writes ``uns[key]["differential_expression"]``, for
    :func:`scstab.get.differential_expression`.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> adata.obs["mouse"] = [f"m{cell % 6}" for cell in range(adata.n_obs)]
    >>> adata.obs["treated"] = adata.obs["mouse"] > "m2"
    >>> scstab.tl.subsample(adata, n_runs=3, progress=False)
    >>> scstab.tl.differential_expression(adata, sample="mouse", condition="treated")
    >>> scstab.get.differential_expression(adata, by="cluster")["n_runs"].tolist()
    [3, 3, 3, 3]
    """
    check_writable_adata(adata, copy)
    resolve_thread_count(n_jobs)
    alpha, min_cells = validate_proportion("alpha", alpha), validate_integer("min_cells", min_cells)
    if not callable(test):
        validate_choice("test", test, list(MAX_PRIOR_DFS))
    result = open_result(adata, key, annotation=annotation)
    design = read_design(
        adata, sample, condition, groups, paired_by, covariates, all_columns=callable(test)
    )
    source, counts = find_counts(adata, layer)
    var = read_var(adata, source)
    if gene_symbols is not None:
        map_gene_symbols(var, gene_symbols)
    tester = PseudobulkTest(counts, make_gene_names(var), design, test, min_cells)
    entry = rerun_differential_expression(result, tester, alpha, n_jobs)
    entry |= encode_settings(tester, alpha, str(source), gene_symbols)
    columns = sample, condition, *design.nuisance_names
    name = DifferentialExpression.name
    return save_analysis(adata, result, name, entry, columns=columns, source=source, copy=copy)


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
