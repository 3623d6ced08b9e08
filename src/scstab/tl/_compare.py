"""Score partitions that were made elsewhere."""

from collections.abc import Iterable

import pandas as pd
from anndata import AnnData

from .._core.states import Reproduction
from .._input.accessors import SlotKey, accept_accessors
from .._input.clustering import read_clustering_inputs
from .._input.columns import read_labels
from .._input.partitions import read_partitions
from .._io.commit import check_writable_adata
from .._io.references import load_reference, load_stated_steps
from .._io.results import read_previous_result
from .._io.saving import save_result
from .._reference.steps import infer_steps
from .._results.result import Result
from .._results.resume import select_reusable_runs
from .._results.scoring import add_external_partitions
from .._runs.reference import Reference, make_step
from ._docs import with_shared_docs
from ._options import resolve_key, validate_name, validate_store
from ._recipe import resolve_reference_name


@accept_accessors
@with_shared_docs
def compare(
    adata: AnnData,
    reference: SlotKey | None = None,
    *,
    partitions: SlotKey | Iterable[SlotKey] | pd.Series | pd.DataFrame,
    name: str = "custom",
    key_added: str | None = None,
    store: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Score partitions that were made elsewhere. This needs no graph and no recipe.

    Such a partition may differ from the reference in any number of ways. It is marked so, has no
    control, and nothing attributes its disagreement to one cause. If the reference is made of
    merged clusters or subclusters, each cluster of a partition first takes its majority label.

    Parameters
    ----------
    {reference}
    partitions
        Names of ``.obs`` columns, or a Series or DataFrame indexed by cell name. Cells that it
        lacks, or has no label for, score NaN.
    name
        What to call these runs. A call replaces the earlier runs of the same name only.
    key_added
        The key of the result. By default ``f"{reference}_stability"``.
    {store}
    copy
        Return a copy, and leave ``adata`` as it is.

    {returns}

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.compare(adata, "leiden", partitions=["population"])
    >>> list(scstab.get.runs(adata).index)
    ['custom_population']
    """
    check_writable_adata(adata, copy)
    validate_name(name)
    validate_store(store)
    reference = resolve_reference_name(adata, reference)
    key = resolve_key(adata, reference, key_added)
    previous_result = read_previous_result(adata, key)
    scored = _read_reference_labels(adata, reference, previous_result)
    others = read_partitions(adata, partitions)
    for title, other in others:
        if not ((other.codes >= 0) & (scored.labels.codes >= 0)).any():
            raise ValueError(f"No cell has a label in both {reference!r} and {title!r}.")
    result = add_external_partitions(
        select_reusable_runs(previous_result, key, scored, [name]), name, others
    )
    return save_result(adata, result, [name], store, None, copy=copy)


def _read_reference_labels(adata: AnnData, name: str, previous_result: Result | None) -> Reference:
    """Return the labels without a recipe, restricted as they were for earlier runs."""
    labels = read_labels(adata, name, "reference")
    saved = load_reference(adata, name, labels)
    is_same_result = previous_result is not None and previous_result.reference_name == name
    if (
        saved is None
        and previous_result
        and is_same_result
        and not previous_result.staleness.labels
    ):
        saved = previous_result.reference
    if saved is None:
        steps = load_stated_steps(adata, name, labels) or tuple(
            make_step(Reference(step.name, step.labels, {}, Reproduction.NOT_CHECKED))
            for step in infer_steps(read_clustering_inputs(adata), name, labels, is_exact=True)
        )
        return Reference(name, labels, {}, Reproduction.NOT_CHECKED, steps=steps)
    return Reference(
        name,
        saved.labels,
        {},
        Reproduction.NOT_CHECKED,
        restrict_to=saved.restrict_to,
        origin=saved.origin,
        steps=saved.steps,
    )
