"""Remove results."""

import re

from anndata import AnnData

from .._core.messages import logger, quote_names
from .._core.states import ResultType
from .._input.accessors import SlotKey, accept_accessors
from .._io.commit import check_writable_adata, remove_results
from .._io.entries import find_result_key
from .._io.layout import get_result_types, list_managed_slots
from .._io.ownership import list_user_owned_columns
from .._io.schema import RESOLUTION_SUFFIX

_SWEEP_COLUMN = re.compile(f"resolution_sweep{RESOLUTION_SUFFIX}")


@accept_accessors
def clear(
    adata: AnnData, key: SlotKey | None = None, *, everything: bool = False, copy: bool = False
) -> AnnData | None:
    """Remove one result, with every slot that it wrote and no other.

    A column that you have renamed, edited or scored is kept, and listed. The checked recipe in
    ``uns["scstab_references"]`` is kept too, so it need not be stated again.

    Parameters
    ----------
    adata
        The scored cells.
    key
        A result's key, such as ``"leiden_stability"``, ``"snc_umap"`` or ``"resolution_sweep"``, or
        the name of its reference. It may be left out when there is one stability result.
    everything
        Remove every result and every checked recipe, also the columns that ``anndata.concat`` left
        without their ``.uns`` entry. Of those, a sweep's are kept, since you may have chosen one.
    copy
        Return a copy, and leave ``adata`` as it is.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.seed(adata, progress=False)
    >>> scstab.tl.clear(adata)
    >>> list(adata.obs.columns)
    ['population', 'donor', 'leiden']
    """
    check_writable_adata(adata, copy)
    if everything and key is not None:
        raise ValueError("Pass key= or everything=True, not both.")
    keys = (
        list(get_result_types(adata))
        if everything
        else [find_result_key(adata, key, list(ResultType))]
    )
    kept_columns = {
        name for result_key in keys for name in list_user_owned_columns(adata, result_key)
    }
    if everything:
        unmanaged = set(map(str, adata.obs.columns)) - list_managed_slots(adata)["obs"]
        kept_columns.update(filter(_SWEEP_COLUMN.fullmatch, unmanaged))
    cleared = remove_results(adata, keys, recipes=everything, copy=copy)
    if kept_columns:
        logger.warning(
            "Kept %s in .obs: you may have edited or chosen them.",
            quote_names(sorted(kept_columns), 50),
        )
    return cleared
