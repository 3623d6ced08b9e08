"""Rerun the test of expression between conditions in every run."""

from collections.abc import Iterable, Sequence

from anndata import AnnData

from .._analyses.differential_expression.analysis import DifferentialExpression, encode_settings
from .._analyses.differential_expression.pseudobulk import (
    DEFAULT_TEST,
    MAX_PRIOR_DFS,
    MIN_CELLS,
    GeneTest,
    PseudobulkTest,
    rerun_differential_expression,
)
from .._analyses.storage import save_analysis
from .._core.arguments import validate_choice, validate_integer, validate_proportion
from .._core.threads import resolve_thread_count
from .._input.accessors import SlotKey, accept_accessors
from .._input.design import read_design
from .._input.expression import (
    find_counts,
    make_gene_names,
    map_gene_symbols,
    read_var,
)
from .._io.commit import check_writable_adata
from .._summary.result import open_result


@accept_accessors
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
    n_jobs
        By default every usable core. Results do not depend on it.
    copy
        Return a copy, and leave ``adata`` unchanged.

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
