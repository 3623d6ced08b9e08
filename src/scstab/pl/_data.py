"""Plot inputs other than scores: coordinates, colours and sets of runs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.colors import is_color_like, to_hex
from numpy.typing import ArrayLike

from .._core.arrays import load_dense, load_into_memory
from .._core.labels import encode_labels
from .._core.states import Outcome
from .._input.representations import (
    find_embedding_key,
    get_representation,
    list_obsm_representations,
)
from .._io.slots import read_column
from .._results.recovery import Recovery
from .._results.result import Result
from .._text.names import format_perturbation

type Colours = Mapping[str, Any]
"""A matplotlib colour for each cluster name."""

_AXIS_NAMES = {"umap": "UMAP", "tsne": "t-SNE", "pca": "PC"}


class PlotCoordinates(NamedTuple):
    """Two coordinates per cell, with the marker sizes if the user passed any."""

    coordinates: np.ndarray
    name: str
    sizes: np.ndarray | None = None


def _find_default_basis(adata: AnnData) -> str | None:
    """Return the key of the UMAP, or else of a t-SNE, of the PCA or of any other coordinates."""
    keys = [
        key
        for key in list_obsm_representations(adata)
        if get_representation(adata, key).shape[1] > 1
    ]
    candidates: list[str] = [key for key in ("X_umap", "umap") if key in keys]
    candidates += [key for word in (*_AXIS_NAMES, "") for key in keys if word in key.lower()]
    return candidates[0] if candidates else None


def find_embedding(adata: AnnData, basis: str | None) -> PlotCoordinates | None:
    """Like ``read_embedding``, but return ``None`` without ``basis`` and without coordinates."""
    return read_embedding(adata, basis) if basis or _find_default_basis(adata) else None


def read_embedding(
    adata: AnnData, basis: str | None, size: ArrayLike | None = None
) -> PlotCoordinates:
    key = find_embedding_key(adata, basis or _find_default_basis(adata) or "umap")
    coordinates = load_dense(adata.obsm[key])[:, :2].astype(float)
    if coordinates.shape[1] < 2:
        raise ValueError(
            f"obsm[{key!r}] has one column, and a plot needs two. Pass another basis=."
        )
    if not np.isfinite(coordinates).all(axis=1).any():
        raise ValueError(f"obsm[{key!r}] has no finite coordinates. Pass another basis=.")
    name = key.removeprefix("X_")
    sizes = None if size is None else _validate_sizes(np.asarray(size), adata.n_obs)
    return PlotCoordinates(coordinates, _AXIS_NAMES.get(name, name), sizes)


def _validate_sizes(sizes: np.ndarray, cell_count: int) -> np.ndarray:
    is_numeric = sizes.dtype.kind in "fiu" and sizes.shape in ((), (cell_count,))
    if not is_numeric or not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise ValueError(
            f"size must be one number of 0 or more, or one for each of the {cell_count:,} cells."
        )
    return np.broadcast_to(sizes.astype(float), cell_count)


def read_cluster_colours(adata: AnnData, result: Result) -> Colours:
    """Return ``#rrggbb`` by cluster: its valid entry in ``uns``, or else scanpy's default."""
    from scanpy.plotting.legacy.palettes import default_20, default_28, default_102

    column = result.annotation or result.reference_name
    names = list(
        dict.fromkeys([*_list_categories(adata, column), *result.labels.order, *result.sizes])
    )
    stored = load_into_memory(adata.uns.get(f"{column}_colors", []))
    pairs = stored.items() if isinstance(stored, Mapping) else zip(names, stored, strict=False)
    palette = default_20 if len(names) <= 20 else default_28 if len(names) <= 28 else default_102
    defaults = {name: palette[index % len(palette)] for index, name in enumerate(names)}
    valid = {str(name): colour for name, colour in pairs if is_color_like(colour)}
    return {name: to_hex(colour) for name, colour in (defaults | valid).items()}


def _list_categories(adata: AnnData, column: str) -> Sequence[str]:
    """Return the categories in the order of scanpy's colour lists, including unused ones."""
    if column not in adata.obs.columns:
        return []
    values = read_column(adata, column)
    if isinstance(values.dtype, pd.CategoricalDtype):
        return encode_labels(values.cat.categories).names
    return encode_labels(values).order


class RunSet(NamedTuple):
    label: str
    runs: list[str]
    perturbation: str | None = None
    """``None`` for a control."""

    def count_recovered(self, recovery: Recovery) -> np.ndarray:
        """Return two rows: the runs that recover each cluster, and those that include it."""
        recovered = recovery.count_outcomes(self.runs, Outcome.RECOVERED)
        return np.array([recovered, recovery.count_runs(self.runs)])


def list_run_sets(result: Result) -> list[RunSet]:
    """Return the runs of each perturbation, then those of each distinct control."""
    run_sets, controls = [], {}
    for name in result.perturbations:
        run_sets.append(RunSet(format_perturbation(result, name), result.list_runs(name), name))
        if runs := result.list_control_runs(name):
            controls[format_perturbation(result, result.runs["perturbation"][runs[0]])] = runs
    return run_sets + [RunSet(label, runs) for label, runs in controls.items()]
