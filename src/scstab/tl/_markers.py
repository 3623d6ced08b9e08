"""Rerun the marker test in every run."""

from anndata import AnnData

from .._analyses.markers.analysis import Markers
from .._analyses.markers.options import read_marker_input, resolve_marker_options
from .._analyses.markers.ranking import MarkerSettings, rerun_markers, resolve_cutoffs
from .._analyses.storage import save_analysis
from .._core.threads import resolve_thread_count
from .._input.accessors import SlotKey, accept_accessors
from .._input.expression import map_gene_symbols, read_var
from .._io.commit import check_writable_adata
from .._summary.result import open_result


@accept_accessors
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
    n_jobs
        By default every usable core. Results do not depend on it.
    copy
        Return a copy, and leave ``adata`` unchanged.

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
