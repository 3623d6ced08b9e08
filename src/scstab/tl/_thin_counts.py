"""Perturb the sequencing depth."""

from collections.abc import Iterable

from anndata import AnnData

from .._core.arguments import Seed, validate_fractions, validate_integer, validate_seed
from .._execute.engines import EngineChoice
from .._input.accessors import SlotKey, accept_accessors
from .._input.counts import format_source_name, read_counts
from .._io.slots import check_anndata
from .._perturbations.thin_counts import plan_thin_counts
from .._runs.reference import Reference
from .._runs.runs import Plan, check_run_count
from ._docs import with_shared_docs
from ._options import Options
from ._perturb import run_tool
from ._pipeline import Embed, resolve_embedding, resolve_thinning_embedding, validate_embed


@accept_accessors
@with_shared_docs
def thin_counts(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    fraction: float | Iterable[float] = 0.8,
    n_runs: int = 10,
    layer: SlotKey | None = None,
    use_raw: bool = False,
    embed: Embed = "auto",
    name: str | None = None,
    engine: EngineChoice = "auto",
    key_added: str | None = None,
    store: str | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Keep each molecule with some probability, preprocess and cluster again, and score that.

    By default each run repeats the inferred preprocessing, from normalisation to Harmony. If that
    cannot be reproduced from the counts, the call raises an error that asks for ``embed``.

    Parameters
    ----------
    {reference}
    fraction
        The share of the sequencing depth that is kept, or several.
    n_runs
        Runs per fraction.
    layer
        The layer that holds the raw counts. By default they are in ``.X``.
    use_raw
        Take the counts from ``.raw``.
    embed
        Your own preprocessing: a function from a private AnnData to a cells × dimensions array.
        The thinned counts are in ``.X``, and in ``layer`` if that is given.
    {options}

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.thin_counts(adata, layer="counts", fraction=0.5, n_runs=2, progress=False)
    >>> scstab.get.summary(adata).loc["thin_counts", "changed"]
    'the sequencing depth, to 50% by binomial thinning'
    """
    random_state = validate_seed(random_state)
    options = Options(name, engine, key_added, store, random_state, n_jobs, progress, copy)
    check_anndata(adata)
    fractions = validate_fractions(fraction)
    check_run_count(len(fractions) * validate_integer("n_runs", n_runs))
    validate_embed(embed)
    if embed == "fixed":
        raise ValueError("Thinned counts need new coordinates: omit embed='fixed'.")
    counts = read_counts(adata, layer, use_raw)

    def create_plans(resolved: Reference) -> list[Plan]:
        recipe = resolved.get_rebuildable_recipe()
        if callable(embed):
            embedding = resolve_embedding(adata, embed, resolved, options)
        else:
            source_name = format_source_name(layer, use_raw)
            embedding = resolve_thinning_embedding(adata, counts, source_name, resolved, options)
        return [plan_thin_counts(recipe, fractions, n_runs, random_state, embedding)]

    return run_tool(adata, reference, create_plans, options, counts=counts)
