"""Find the expression matrices of an AnnData, and read its raw counts."""

from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._core.arrays import load_into_memory
from .._core.messages import ignore_duplicate_names
from .._io.slots import has_matrix
from .columns import read_user_obs

SAMPLED_CELL_COUNT = 200
"""The number of leading cells by which the values of a matrix are classified."""
_NO_COUNTS = "No matrix looks like counts: store them in a layer, and pass its name as layer=."


def list_expression_sources(adata: AnnData) -> dict[str, Any]:
    """Return each matrix of cells × genes, not yet loaded, by the argument that selects it."""
    sources = {
        format_source_name(name, use_raw=False): adata.layers[name] for name in adata.layers if name
    }
    if adata.raw is not None:
        sources[format_source_name(None, use_raw=True)] = adata.raw.X
    if has_matrix(adata):
        sources[format_source_name(None, use_raw=False)] = adata.X
    return sources


def format_source_name(layer: str | None, use_raw: bool) -> str:
    if use_raw and layer is not None:
        raise ValueError("Pass layer= or use_raw=True, not both.")
    if use_raw:
        return "use_raw=True"
    return ".X" if layer is None else f"layer={layer!r}"


def read_counts(adata: AnnData, layer: str | None, use_raw: bool) -> AnnData:
    """Return the counts with ``.obs`` and ``.var``, and no slot that was computed from them."""
    sources, source_name = list_expression_sources(adata), format_source_name(layer, use_raw)
    values = load_into_memory(sources.pop(source_name, None))
    if values is None or not are_counts(values):
        problem = "does not exist" if values is None else "holds values that are not counts"
        alternatives = [name for name, matrix in sources.items() if looks_like_counts(matrix)]
        advice = (
            f"These look like counts: {', '.join(alternatives)}." if alternatives else _NO_COUNTS
        )
        raise ValueError(f"Thinning needs raw counts, and {source_name} {problem}. {advice}")
    values = sparse.csr_matrix(values) if sparse.issparse(values) else np.asarray(values)
    var = load_into_memory(adata.raw.var if use_raw and adata.raw else adata.var).copy()
    with ignore_duplicate_names():
        return AnnData(values, read_user_obs(adata), var, layers={layer: values} if layer else None)


def looks_like_counts(values: Any) -> bool:
    """Return whether the leading cells of ``values`` are counts."""
    return are_counts(values[:SAMPLED_CELL_COUNT])


def are_counts(values: Any) -> bool:
    values = load_into_memory(values)
    entries = values.data if sparse.issparse(values) else np.asarray(values)
    return bool(
        np.isfinite(entries).all() and (entries >= 0).all() and (entries == np.rint(entries)).all()
    )
