"""The artefact screen: clusters that come from a few samples, or that a QC column separates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import binom
from scipy.stats import hypergeom

from ..._core.labels import Labels, encode_labels
from ..._input.columns import list_user_columns, read_qc_column
from ..._input.design import read_samples
from ..._io.slots import read_column
from ..._text.names import format_list, format_share, truncate_text
from .density import build_indicator_matrix

type CovariateKind = Literal["sample", "category", "flag", "number"]
type Direction = Literal["high", "low", "either"]

SAMPLE_COLUMNS = ("sample", "sample_id", "donor", "donor_id", "patient", "batch", "orig.ident")
QC_COLUMNS: dict[Direction, tuple[str, ...]] = {
    "low": (
        *("total_counts", "n_counts", "ncount_rna", "numi"),
        *("n_genes_by_counts", "n_genes", "nfeature_rna", "ngene", "ngenes"),
    ),
    "high": (
        *("pct_counts_mt", "pct_counts_mito", "percent_mito", "percent.mt", "percent.mito"),
        *("doublet_score", "predicted_doublet", "scdblfinder.score", "s_score", "g2m_score"),
        *("s.score", "g2m.score"),
    ),
    "either": ("scdblfinder.class", "phase"),
}
"""scanpy's and Seurat's usual names in lower case, by the values that suggest an artefact."""

_DIRECTIONS = {name: direction for direction, names in QC_COLUMNS.items() for name in names}
_MIN_DIFFERENCE: dict[CovariateKind, float] = {
    "sample": 0.5,
    "category": 0.5,
    "flag": 0.5,
    "number": 0.75,
}
"""Cell types differ in depth and mitochondrial share too, so a number must separate more."""
_MAX_P_VALUE = 1e-3
_BIN_COUNT = 100
_MAX_NAMED_LEVELS = 3


class Contrast(NamedTuple):
    """The values of a covariate that are most enriched in some cells, relative to others."""

    bins: np.ndarray
    """A mask of the covariate's bins."""
    share: float
    other_share: float

    @property
    def difference(self) -> float:
        return self.share - self.other_share


@dataclass(frozen=True, eq=False)
class Covariate:
    """A sample or QC column, with the labels of the cells."""

    name: str
    kind: CovariateKind
    values: np.ndarray
    """Floats with NaN for a number, and otherwise codes of ``levels`` with -1."""
    levels: Sequence[str]
    labels: Labels
    direction: Direction = "either"
    """Which values of a number suggest an artefact."""

    @cached_property
    def _bin_edges(self) -> np.ndarray:
        """The inclusive upper edge of each bin of a number."""
        known = self.values[~np.isnan(self.values)]
        shares = np.linspace(0, 1, _BIN_COUNT + 1)
        return np.unique(np.quantile(known, shares, method="lower")) if len(known) else known

    @cached_property
    def counts(self) -> np.ndarray:
        """The cells of each cluster, by code, in each level or bin."""
        bins, bin_count = self.values, len(self.levels)
        if self.kind == "number":
            bins = np.where(np.isnan(bins), -1, np.searchsorted(self._bin_edges, bins))
            bin_count = len(self._bin_edges)
        clusters = build_indicator_matrix(self.labels.codes, len(self.labels.names))
        return (clusters.T @ build_indicator_matrix(bins, bin_count)).toarray().astype(int)

    def find_contrast(self, code: int, other_codes: np.ndarray) -> Contrast | None:
        """Return the values that separate one cluster from others, or ``None`` if none do."""
        counts, other_counts = self.counts[code], self.counts[other_codes].sum(axis=0)
        size, other_size = counts.sum(), other_counts.sum()
        if not size or not other_size:
            return None
        excess = counts / size - other_counts / other_size
        bins, choice_count = self._select_bins(excess)
        count, other_count = counts[bins].sum(), other_counts[bins].sum()
        contrast = Contrast(bins, count / size, other_count / other_size)
        if contrast.difference < _MIN_DIFFERENCE[self.kind]:
            return None
        # A few cells always come from few of many samples, so Bonferroni covers every choice.
        p_value = hypergeom.sf(count - 1, size + other_size, count + other_count, size)
        return contrast if p_value <= _MAX_P_VALUE / choice_count else None

    def _select_bins(self, excess: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the bins with the largest total ``excess``, and the number of such choices."""
        indices = np.arange(len(excess))
        if self.kind == "flag":
            return np.array(self.levels) == "True", 1
        if self.kind != "number":
            return excess > 0, binom(len(excess), (excess > 0).sum())
        cumulative = np.cumsum(excess)
        low_is_larger = self.direction == "either" and cumulative.max() >= -cumulative.min()
        if self.direction == "low" or low_is_larger:
            return indices <= cumulative.argmax(), len(excess)
        return indices > cumulative.argmin(), len(excess)

    def separates(self, first: int, second: int) -> float:
        """Return the larger difference of two clusters' contrasts, or 0 if neither has one."""
        orders = (first, second), (second, first)
        contrasts = (self.find_contrast(code, np.array([other])) for code, other in orders)
        return max((contrast.difference for contrast in contrasts if contrast), default=0)

    def describe_contrast(self, contrast: Contrast) -> str:
        name, verb = truncate_text(self.name), "are from" if self.kind == "sample" else "have"
        if self.kind != "number":
            levels = sorted(map(truncate_text, np.array(self.levels)[contrast.bins]))
            values = f"{name} {format_list(levels).replace(' and ', ' or ')}"
            if len(levels) > _MAX_NAMED_LEVELS:
                values = f"{len(levels)} of the {len(self.levels)} values of {name}"
        elif contrast.bins[0]:
            values = f"{name} ≤ {_format_number(self._bin_edges[contrast.bins][-1])}"
        else:
            values = f"{name} > {_format_number(self._bin_edges[~contrast.bins][-1])}"
        return (
            f"{format_share(contrast.share)} of its cells {verb} {values}, against "
            f"{format_share(contrast.other_share)} of the others"
        )

    def summarize_clusters(self, stem: str) -> dict[str, np.ndarray]:
        """Return a median, a share, or the most frequent level with its share, by code."""
        codes, cluster_count = self.labels.codes, len(self.labels.names)
        if self.kind == "number":
            medians = pd.Series(self.values).groupby(codes).median()
            return {f"median_{stem}": medians.reindex(range(cluster_count)).to_numpy()}
        with np.errstate(invalid="ignore"):
            if self.kind == "flag":
                flagged = self.counts[:, np.array(self.levels) == "True"].sum(axis=1)
                return {f"share_{stem}": flagged / self.counts.sum(axis=1)}
        top_counts, sizes = self.counts.max(axis=1), list(self.labels.count_cells().values())
        top_levels = np.array(self.levels)[self.counts.argmax(axis=1)]
        return {
            f"top_{stem}": np.where(top_counts > 0, top_levels, ""),
            f"top_{stem}_share": np.where(top_counts > 0, top_counts / sizes, np.nan),
        }


class Artefact(NamedTuple):
    column: str
    description: str


def screen_clusters(covariates: Sequence[Covariate], adjacency: np.ndarray) -> dict[int, Artefact]:
    """Return the covariate that best separates each flagged cluster, by code.

    It must separate the cluster from all other cells. A QC column must also separate it from the
    adjacent clusters, since distant cell types differ in QC values anyway.
    """
    artefacts = {}
    for code, is_adjacent in enumerate(adjacency):
        others, adjacent = np.delete(np.arange(len(adjacency)), code), np.flatnonzero(is_adjacent)
        contrasts = {
            covariate: contrast
            for covariate in covariates
            if (contrast := covariate.find_contrast(code, others))
            if covariate.kind == "sample"
            or not len(adjacent)
            or covariate.find_contrast(code, adjacent)
        }
        if contrasts:
            best = max(contrasts, key=lambda covariate: contrasts[covariate].difference)
            artefacts[code] = Artefact(best.name, best.describe_contrast(contrasts[best]))
    return artefacts


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def read_covariates(
    adata: AnnData,
    labels: Labels,
    sample: str | None,
    qc: Sequence[str],
    batch_columns: Sequence[str] = (),
    labels_name: str | None = None,
) -> list[Covariate]:
    """Return ``sample`` or else the usual sample columns, the batches, ``qc``, and the usual QC."""
    columns = list_user_columns(adata)
    known_names = {*SAMPLE_COLUMNS, *_DIRECTIONS, *map(str.lower, batch_columns)}
    found = [name for name in columns if name.lower() in known_names and name != labels_name]
    usual = [name for key in SAMPLE_COLUMNS for name in found if name.lower() == key]
    batches = [name for name in batch_columns if name in found]
    samples = dict.fromkeys([*batches, *usual] if sample is None else [sample, *batches])
    covariates = []
    for name in samples:
        is_stated = name == sample
        levels = read_samples(adata, name) if is_stated else encode_labels(read_column(adata, name))
        if is_stated or len(levels.names) > 1:
            covariates.append(Covariate(name, "sample", levels.codes, levels.names, labels))
    qc_names = dict.fromkeys([*qc, *(name for name in found if name.lower() in _DIRECTIONS)])
    return [*covariates, *(_read_qc_covariate(adata, name, labels) for name in qc_names)]


def _read_qc_covariate(adata: AnnData, name: str, labels: Labels) -> Covariate:
    column = read_qc_column(adata, name)
    if isinstance(column, np.ndarray):
        return Covariate(
            name, "number", column, (), labels, _DIRECTIONS.get(name.lower(), "either")
        )
    is_flag = set(column.names) <= {"True", "False"}
    return Covariate(name, "flag" if is_flag else "category", column.codes, column.names, labels)
