"""Fingerprint the data that a result depends on, and detect when the result is stale."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._core.arrays import compute_digest, load_dense, load_into_memory
from .._core.labels import encode_labels, is_continuous
from .._core.staleness import Staleness
from .._runs.reference import Preprocessing
from ..stages import Input
from .layout import list_managed_slots
from .slots import find_representation, list_matrices, read_adjacency, read_column, read_setting

type Fingerprints = Mapping[str, Any]

_SAMPLED_CELL_COUNT = 32


def compute_fingerprints(
    adata: AnnData,
    *,
    labels: Iterable[str | None] = (),
    values: Iterable[str | None] = (),
    graphs: Iterable[str | None] = (),
    representations: Iterable[str | None] = (),
    scored: np.ndarray | None = None,
    runs: str | None = None,
) -> dict[str, Any]:
    """Return the digests of the named ``.obs``, ``.obsp`` and ``.obsm`` entries that exist.

    Of the columns ``labels`` only the partition counts, and of the columns ``values`` each value.
    ``scored`` has label codes that are stored per cell, so their digest detects reordered cells.
    ``runs`` is the fingerprint of the runs that an analysis used.
    """
    fingerprints: dict[str, Any] = {"n_obs": adata.n_obs}
    parts = zip(_DIGEST_FUNCTIONS.items(), (labels, values, graphs, representations), strict=True)
    for (part, digest_entry), names in parts:
        digests = {name: digest_entry(adata, name) for name in sorted(filter(None, set(names)))}
        if existing := {name: digest for name, digest in digests.items() if digest}:
            # Two lists, because a name may contain a slash, and a stored key may not.
            fingerprints[part] = {"names": list(existing), "digests": list(existing.values())}
    if scored is not None:
        fingerprints["scored"] = compute_digest(scored)
    if runs is not None:
        fingerprints["runs"] = runs
    return fingerprints


def check_staleness(
    adata: AnnData, stored: Fingerprints, *, scored: np.ndarray | None = None, runs: str = ""
) -> Staleness:
    """Compare ``stored`` with ``adata`` and with the current values of ``scored`` and ``runs``.

    A deleted entry is no change: what was measured on it remains true.
    """
    cell_count = int(stored["n_obs"])
    runs_changed = (read_setting(stored, "runs") or runs) != runs
    is_reordered = scored is not None and compute_digest(scored) != stored.get("scored")
    if cell_count != adata.n_obs or is_reordered:
        return Staleness(original_cell_count=cell_count, runs=runs_changed)

    def list_changed(part: str) -> tuple[str, ...]:
        record = stored.get(part, {})
        pairs = zip(map(str, record.get("names", ())), record.get("digests", ()), strict=False)
        compute = _DIGEST_FUNCTIONS[part]
        return tuple(name for name, digest in pairs if compute(adata, name) not in ("", digest))

    return Staleness(
        labels=tuple(dict.fromkeys(list_changed("labels") + list_changed("values"))),
        graphs=list_changed("graphs"),
        representations=list_changed("representations"),
        runs=runs_changed,
    )


def digest_preprocessing_inputs(adata: AnnData, preprocessing: Preprocessing) -> str:
    """Return a digest that changes when the stages must be inferred or checked again.

    Each matrix contributes a sample of its cells. While a stage is held fixed, so do the names of
    the columns and representations, since a new one may allow its inference.
    """
    rows = np.unique(np.linspace(0, adata.n_obs - 1, _SAMPLED_CELL_COUNT).astype(int))
    parts: list[Any] = []
    for source, matrix in sorted(list_matrices(adata).items(), key=lambda item: item[0].slot):
        if (sample := load_dense(matrix[rows, :])).dtype.kind in "fiu":
            parts += [source.slot, sample.astype(np.float32, copy=False)]
    var = load_into_memory(adata.var)
    parts += [str(var.index.tolist()), var.select_dtypes(bool).to_numpy(bool, na_value=False)]
    loadings = (load_dense(adata.varm[key]) for key in sorted(adata.varm))
    parts += [values.astype(np.float32) for values in loadings if values.dtype.kind == "f"]
    for name in preprocessing.stages.list_columns():
        if name in adata.obs.columns and (values := read_column(adata, name)).dtype.kind == "f":
            parts.append(values.to_numpy(np.float64, na_value=np.nan))
        parts.append(_digest_labels(adata, name))
    if isinstance(stage := preprocessing.stages.get("input"), Input) and stage.obsm_key:
        parts.append(_digest_representation(adata, stage.obsm_key))
    if preprocessing.fixed_reason:
        managed = list_managed_slots(adata)
        for slot, names in (("obs", adata.obs.columns), ("obsm", adata.obsm)):
            parts.append(str(sorted(map(str, set(names) - managed[slot]))))
    return compute_digest(*parts)


def _digest_labels(adata: AnnData, name: str) -> str:
    """Digest the partition, or the values of a measurement, whose partition is of single cells."""
    if name not in adata.obs.columns:
        return ""
    if is_continuous(values := read_column(adata, name)):
        return compute_digest(values.to_numpy(np.float64, na_value=np.nan))
    return compute_digest(encode_labels(values).codes)


def _digest_values(adata: AnnData, name: str) -> str:
    if name not in adata.obs.columns:
        return ""
    codes, values = read_column(adata, name).factorize()
    return compute_digest(codes.astype(np.int64), repr(list(map(str, values))))


def _digest_graph(adata: AnnData, name: str) -> str:
    """Digest integer sums over each row, since scipy may reorder a row's entries in place."""
    if name not in adata.obsp:
        return ""
    graph = read_adjacency(adata, name)
    bits = np.asarray(graph.data, np.float32).view(np.uint32)
    multipliers = np.arange(1, 2 * adata.n_obs, 2, dtype=np.uint32) ** 3  # odd, so no bit is lost
    bit_matrix = sparse.csr_matrix((bits, graph.indices, graph.indptr), graph.shape)
    return compute_digest(bit_matrix @ multipliers)


def _digest_representation(adata: AnnData, name: str) -> str:
    values = find_representation(adata, name)
    return "" if values is None else compute_digest(np.asarray(load_dense(values), np.float32))


_DIGEST_FUNCTIONS = {
    "labels": _digest_labels,
    "values": _digest_values,
    "graphs": _digest_graph,
    "representations": _digest_representation,
}
