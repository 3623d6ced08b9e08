"""The partitions themselves."""

import pandas as pd
from anndata import AnnData

from .._core.states import ResultType
from .._input.accessors import SlotKey, accept_accessors
from .._io.entries import find_result_key, open_entry
from .._io.layout import list_result_keys
from .._results.scoring import relabel_by_majority
from .._search.storage import read_sweep_partitions
from .._summary.result import open_result
from ._metadata import add_stale_flag, attach_metadata


@accept_accessors
def partitions(
    adata: AnnData,
    key: SlotKey | None = None,
    *,
    matched: bool = False,
    annotation: SlotKey | None = None,
    controls: bool = False,
) -> pd.DataFrame:
    """Each cell's cluster in each run, wherever it is stored. NaN where the cell was in none.

    Parameters
    ----------
    adata, key
        The scored cells, and a result's key or its reference. It may be a sweep's key too.
    matched
        Give each run's clusters the name of the reference cluster that most of their cells came
        from. The parts of a split cluster then share a name.
    annotation
        An ``.obs`` column of cell types. Each run's clusters take their cells' majority label.
    controls
        Include the controls.

    Examples
    --------
    >>> import scstab
    >>> adata = scstab.datasets.blobs()
    >>> scstab.tl.resolution(adata, resolutions=[0.4, 3], store="obsm", progress=False)
    >>> scstab.get.partitions(adata, matched=True).nunique().to_dict()
    {'resolution_0.4': 4, 'resolution_3': 4}
    """
    key = find_result_key(adata, key, [ResultType.STABILITY, ResultType.SWEEP])
    if key in list_result_keys(adata, ResultType.SWEEP):
        if matched or controls or annotation is not None:
            raise ValueError("A sweep has no reference: omit matched=, annotation= and controls=.")
        staleness = open_entry(adata, key, ResultType.SWEEP).staleness
        table = read_sweep_partitions(adata, key)
        return add_stale_flag(table, staleness, {"key": key}, in_header=True)
    result = open_result(adata, key, annotation=annotation, per_cell=True)
    runs = result.runs.index if controls else result.list_runs(*result.perturbations)
    columns = {run: result.get_partition(run) for run in runs}
    if matched and annotation is None:
        columns = {
            run: relabel_by_majority(result.labels, partition.codes)
            for run, partition in columns.items()
        }
    return attach_metadata(
        pd.DataFrame(columns, adata.obs_names, copy=True), result, in_header=True
    )
