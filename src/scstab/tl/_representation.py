"""Perturb the representation in which neighbours are searched."""

from collections.abc import Iterable
from functools import partial

from anndata import AnnData

from .._core.arguments import (
    Seed,
    validate_integer,
    validate_list,
    validate_metric,
    validate_seed,
    validate_string,
)
from .._core.recipe import RepresentationShape
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._input.representations import (
    check_n_pcs,
    get_representation,
    has_ordered_columns,
    read_coordinates,
)
from .._io.slots import check_anndata
from .._perturbations.embedding import STORED_COORDINATES
from .._perturbations.representation import RepresentationValues, plan_representation
from .._runs.reference import Reference
from .._runs.runs import Plan, check_run_count
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool
from ._pipeline import resolve_gene_count_embedding
from ._recipe import list_candidate_representations


@accept_accessors
@with_shared_docs
def representation(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    n_pcs: int | Iterable[int] | None = None,
    use_rep: SlotKey | Iterable[SlotKey] | None = None,
    metric: str | Iterable[str] | None = None,
    n_top_genes: int | Iterable[int] | None = None,
    snc: bool = True,
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Search for neighbours in other representations, and score each clustering.

    Each value of ``n_pcs``, ``use_rep``, ``metric`` and ``n_top_genes`` is one run. With none of
    them, the runs use half and three quarters of the reference's dimensions, and all stored ones if
    there are more.

    Parameters
    ----------
    {reference}
    n_pcs
        Numbers of leading columns. Columns with no order, such as scVI's, are first rotated to
        their own principal components. After Harmony these are columns of the corrected
        coordinates, as in ``sc.pp.neighbors(n_pcs=...)``, so Harmony is not rerun.
    use_rep
        Other ``.obsm`` entries, or ``"X"``. If the reference used only its leading columns, as
        many are taken from other principal components. Otherwise all columns are.
    metric
        Other distances, by scikit-learn's names.
    n_top_genes
        Other numbers of variable genes. The inferred preprocessing is rerun with each, from counts
        or log-normalised values, including Harmony.
    snc
        Also measure Steadiness and Cohesiveness between the reference's coordinates and each run's,
        on one seeded sample of at most 5,000 cells.
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.representation(adata, n_pcs=[5], metric=["cosine"], progress=False)
    >>> list(scstab.get.runs(adata).index[:2])
    ['n_pcs_5', 'metric_cosine']
    """
    random_state = validate_seed(random_state)
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    check_anndata(adata)
    values = RepresentationValues(
        validate_list("n_pcs", n_pcs, validate_integer),
        validate_list("use_rep", use_rep, validate_string),
        validate_list("metric", metric, validate_metric),
        validate_list("n_top_genes", n_top_genes, partial(validate_integer, lowest=2)),
    )
    for key in values.use_rep:
        get_representation(adata, key)
    if values.n_pcs and (candidates := list_candidate_representations(adata)):
        # Checked now, because determining the reference's representation may take minutes.
        widest = max(candidates, key=lambda key: get_representation(adata, key).shape[1])
        check_n_pcs(adata, widest, max(values.n_pcs))
    check_run_count(sum(map(len, values)))

    def create_plans(resolved: Reference) -> list[Plan]:
        recipe, embedding = resolved.get_rebuildable_recipe(), STORED_COORDINATES
        if values.n_top_genes:
            max_gene_count = max(values.n_top_genes)
            embedding = resolve_gene_count_embedding(adata, max_gene_count, resolved, options)
        read_shape = partial(read_representation_shape, adata)
        return [plan_representation(recipe, read_shape, values, embedding)]

    return run_tool(adata, reference, create_plans, options, snc=snc)


def read_representation_shape(adata: AnnData, use_rep: str) -> RepresentationShape:
    coordinates = read_coordinates(adata, use_rep)
    return RepresentationShape(coordinates.shape[1], has_ordered_columns(use_rep, coordinates))
