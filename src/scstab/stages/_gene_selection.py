"""The selection of genes: a rule with edits, or a fixed list."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from .._core.arguments import validate_boolean, validate_choice, validate_integer, validate_string
from .._core.errors import UnsupportedError
from .._core.messages import format_count, quote_names
from .._core.recipe import Parameter, Parameters
from ._base import Stage, register
from ._cells import SELECTED, Cells
from ._evidence import Evidence
from ._gene_scores import (
    COUNT_FLAVORS,
    DISPERSION_FLAVORS,
    GeneStatistics,
    average_batches,
    compute_statistics,
    order_by_rank,
    select_highest,
)

type GeneList = tuple[str, ...] | str

ALL_GENES = "var_names"
"""The stored list of all genes of ``.var``, which may be fewer than those of ``.raw``."""
CUTOFF_NAMES = ("min_mean", "max_mean", "min_disp", "max_disp")
_TIE_TOLERANCE = 1e-5


@register
@dataclass(frozen=True)
class SelectGenes(Stage):
    """Select genes as :func:`scanpy.pp.highly_variable_genes` does, or by a fixed list.

    A list is a sequence of gene names, or names a stored one: ``"var.COLUMN"`` for a Boolean
    column, ``"varm.KEY"`` for the genes with non-zero loadings, or ``"var_names"``.

    Parameters
    ----------
    n_top_genes
        The number of genes before ``exclude`` and ``include``. With ``None`` the cutoffs apply.
    flavor
        scanpy's flavor. Seurat's ``vst`` is ``"seurat_v3"``.
    batch_key
        The ``.obs`` column within whose groups the genes are scored.
    min_batches
        Select the genes that meet the criterion in at least this many batches.
    overall
        With ``min_batches``, whether a gene must meet the criterion over all batches too.
    min_mean, max_mean, min_disp, max_disp
        The cutoffs on the mean and the normalised dispersion.
    filter_unexpressed_genes
        Whether genes without counts are omitted from the bins.
    use_counts
        Whether a flavor for counts reads the raw counts, or else the current values.
    exclude, include
        The genes that are removed from the selection, and added to it.
    genes
        A fixed list, which replaces the rule unless ``n_top_genes`` is set.
    subset
        Whether the other genes are removed at once, or only for PCA.
    """

    name, title, position = "select_genes", "gene selection", 30

    n_top_genes: int | None = None
    flavor: Literal[
        "seurat", "cell_ranger", "seurat_v3", "seurat_v3_paper", "pearson_residuals"
    ] = "seurat"
    batch_key: str | None = None
    min_batches: int | None = None
    overall: bool = False
    min_mean: float = 0.0125
    max_mean: float = 3.0
    min_disp: float = 0.5
    max_disp: float = math.inf
    filter_unexpressed_genes: bool = False
    use_counts: bool = True
    exclude: GeneList = ()
    include: GeneList = ()
    genes: GeneList = ()
    subset: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("flavor", self.flavor, (*DISPERSION_FLAVORS, *COUNT_FLAVORS))
        for name in ("n_top_genes", "min_batches"):
            if getattr(self, name) is not None:
                validate_integer(name, getattr(self, name))
        if self.batch_key is not None or self.min_batches is not None:
            validate_string("batch_key", self.batch_key)
        for name in ("overall", "filter_unexpressed_genes", "use_counts", "subset"):
            validate_boolean(name, getattr(self, name))
        for name in CUTOFF_NAMES:
            if not isinstance(getattr(self, name), int | float):
                raise ValueError(f"{name} must be a number, not {getattr(self, name)!r}.")
        if self.flavor in COUNT_FLAVORS and self.n_top_genes is None and not self.genes:
            raise ValueError(f"flavor={self.flavor!r} has no cutoffs. Pass n_top_genes=.")
        for name in ("exclude", "include", "genes"):
            _validate_gene_list(name, getattr(self, name))

    @property
    def is_fixed(self) -> bool:
        """Whether every run has the same genes."""
        return bool(self.genes) and self.n_top_genes is None

    def apply(self, cells: Cells) -> Cells:
        gene_mask = self.compute_mask(cells)
        if not gene_mask.any():
            raise UnsupportedError(
                f"The gene selection finds no variable gene in a run of {len(cells.rows):,} cells. "
                "Pass a larger fraction, or embed='fixed' to keep the stored coordinates."
            )
        if self.subset or cells.var is None:
            return cells.select_genes(gene_mask)
        return cells.replace(var=cells.var.assign(**{SELECTED: gene_mask}))

    def compute_mask(self, cells: Cells, statistics: GeneStatistics | None = None) -> np.ndarray:
        """Return which of the current genes are selected."""
        if self.is_fixed:
            gene_mask = _read_gene_list(cells, self.genes)
        else:
            gene_mask = self.apply_rule(statistics or self.compute_statistics(cells))
        is_excluded = _read_gene_list(cells, self.exclude)
        return gene_mask & ~is_excluded | _read_gene_list(cells, self.include)

    def compute_statistics(self, cells: Cells) -> GeneStatistics:
        """Return the means and the scores to which the rule applies."""
        values = cells.get_expression()
        if self.flavor in COUNT_FLAVORS and self.use_counts:
            if cells.counts is None:
                raise ValueError(
                    f"flavor={self.flavor!r} needs raw counts, which the input lacks. Pass "
                    "use_counts=False to score the current values."
                )
            values = cells.counts
        codes = None
        if self.batch_key is not None:
            codes = pd.factorize(cells.read_column(self.batch_key), sort=True)[0]
        return compute_statistics(
            values,
            self.flavor,
            codes,
            cells.log_base,
            filter_unexpressed_genes=self.filter_unexpressed_genes,
        )

    def apply_rule(self, statistics: GeneStatistics) -> np.ndarray:
        """Return the mask of the genes that the rule selects, before the edits."""
        means, scores = statistics
        if self.min_batches is not None:
            gene_mask = self.count_batches(statistics) >= min(self.min_batches, len(scores))
            if self.overall:
                gene_mask &= replace(self, min_batches=None).apply_rule(statistics)
            return gene_mask
        if self.n_top_genes is None:
            return self._is_within_cutoffs(means.mean(axis=0), average_batches(scores))
        if self.flavor in DISPERSION_FLAVORS and self.batch_key is None:
            return select_highest(scores[0], self.n_top_genes)
        return self.rank_genes(statistics) < self.n_top_genes

    def rank_genes(self, statistics: GeneStatistics) -> np.ndarray:
        """Return each gene's rank under ``n_top_genes``, from 0."""
        if self.flavor in COUNT_FLAVORS:
            return np.argsort(order_by_rank(statistics.scores, self.n_top_genes or 0, self.flavor))
        keys = (-average_batches(statistics.scores), -self.count_batches(statistics))
        return np.argsort(np.lexsort(keys))

    def count_batches(self, statistics: GeneStatistics) -> np.ndarray:
        """Return the number of batches in which each gene meets the criterion."""
        if self.n_top_genes is None:
            return self._is_within_cutoffs(*statistics).sum(axis=0)
        return np.sum([select_highest(row, self.n_top_genes) for row in statistics.scores], axis=0)

    def find_mismatches(
        self, cells: Cells, expected: np.ndarray, statistics: GeneStatistics | None = None
    ) -> np.ndarray:
        """Return the mask of the genes whose selection differs from ``expected``, except ties."""
        if self.is_fixed:
            return self.compute_mask(cells) != expected
        statistics = statistics or self.compute_statistics(cells)
        mismatches = self.compute_mask(cells, statistics) != expected
        if self.n_top_genes is not None and self.batch_key is None:
            scores = statistics.scores[0]
            threshold = scores[select_highest(scores, self.n_top_genes)].min(initial=np.inf)
            is_tied = np.isclose(scores, threshold, rtol=_TIE_TOLERANCE, atol=0)
            # scanpy's flavors for counts break ties, and the others take all tied genes.
            surplus = (
                (expected & is_tied).sum() + (scores[~is_tied] > threshold).sum() - self.n_top_genes
            )
            if surplus == 0 or (surplus > 0 and self.flavor in DISPERSION_FLAVORS):
                mismatches &= ~is_tied
        return mismatches

    def _is_within_cutoffs(self, means: np.ndarray, scores: np.ndarray) -> np.ndarray:
        scores = np.nan_to_num(scores)
        has_mean = (self.min_mean < means) & (means < self.max_mean)
        return has_mean & (self.min_disp < scores) & (scores < self.max_disp)

    @classmethod
    def infer(cls, evidence: Evidence, cells: Cells) -> Iterator[SelectGenes]:
        """Yield the stored lists. Their rule is sought once the other stages are confirmed."""
        return (cls(genes=name) for name in evidence.gene_lists)

    def describe(self) -> str:
        if self.is_fixed:
            phrase = f"a fixed list of {_describe_gene_list(self.genes)}"
        else:
            count = "" if self.n_top_genes is None else f"{self.n_top_genes:,} "
            cutoffs = "" if count else f" ({self._format_cutoffs()})"
            phrase = f"{count}variable genes by flavor {self.flavor}{cutoffs}"
            phrase += f" within each {self.batch_key}" if self.batch_key else ""
            if self.min_batches:
                overall = "overall and " if self.overall else ""
                phrase += f", kept if variable {overall}in at least {self.min_batches}"
        phrase += f", without {_describe_gene_list(self.exclude)}" if self.exclude else ""
        return phrase + (f", plus {_describe_gene_list(self.include)}" if self.include else "")

    def list_columns(self) -> list[str]:
        return [self.batch_key] if self.batch_key else []

    def list_effective_parameters(self) -> list[str]:
        if self.is_fixed:
            return ["n_top_genes", "exclude", "include", "genes", "subset"]
        is_effective = {
            "overall": self.min_batches is not None,
            "use_counts": self.flavor in COUNT_FLAVORS,
            "filter_unexpressed_genes": self.flavor in DISPERSION_FLAVORS and not self.batch_key,
            **dict.fromkeys(CUTOFF_NAMES, self.n_top_genes is None),
            "genes": self.n_top_genes is None,
        }
        return [name for name in self.parameters if is_effective.get(name, True)]

    def list_recipe_rows(self) -> Parameters:
        rows = {
            name: row
            for name, row in super().list_recipe_rows().items()
            if name.endswith(("n_top_genes", "min_batches", "exclude", "include"))
        }
        if not self.is_fixed:
            rows["hvg_flavor"] = Parameter(self.flavor, self.get_source("flavor"))
            if self.n_top_genes is None:
                rows["hvg_cutoffs"] = Parameter(self._format_cutoffs(), self.get_source("min_disp"))
            if self.overall:
                rows["select_genes.overall"] = Parameter(True, self.get_source("overall"))
            if self.batch_key is not None:
                rows["hvg_batch"] = Parameter(self.batch_key, self.get_source("batch_key"))
        return rows

    def _format_cutoffs(self) -> str:
        bounds = {name: getattr(self, name) for name in CUTOFF_NAMES}
        return ", ".join(f"{name}={x:.4g}" for name, x in bounds.items() if math.isfinite(x))


def _validate_gene_list(name: str, genes: object) -> None:
    is_stored = isinstance(genes, str) and (
        genes == ALL_GENES or genes.startswith(("var.", "varm."))
    )
    if not (is_stored or (isinstance(genes, tuple) and all(isinstance(x, str) for x in genes))):
        raise ValueError(
            f"{name} must be a list of gene names, 'var.COLUMN', 'varm.KEY' or 'var_names', not "
            f"{genes!r:.60}."
        )


def _read_gene_list(cells: Cells, genes: GeneList) -> np.ndarray:
    if not isinstance(genes, str):
        return cells.var_names.isin(genes) if genes else np.zeros(len(cells.var_names), bool)
    if cells.var is None or genes not in cells.var:
        stored = quote_names([] if cells.var is None else cells.var.select_dtypes(bool))
        raise ValueError(f"{genes!r} is not a stored gene list. Choose from {stored}.")
    return cells.var[genes].to_numpy(bool)


def _describe_gene_list(genes: GeneList) -> str:
    return f"the genes of {genes}" if isinstance(genes, str) else format_count(len(genes), "gene")
