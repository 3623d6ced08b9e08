"""Find the rule, and the edits, that give the genes of the stored PCA."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from .._core.errors import UnsupportedError
from .._core.states import Source
from ..stages import Cells, Evidence, SelectGenes
from ..stages._evidence import iterate_roundings
from ..stages._gene_scores import (
    COUNT_FLAVORS,
    DISPERSION_FLAVORS,
    GeneStatistics,
    average_batches,
)
from ..stages._gene_selection import CUTOFF_NAMES
from .search import mark_fitted

_MAX_EDITED_SHARE, _MAX_EXCHANGED_SHARE = 0.3, 0.03
"""A wrong rule misses as many genes as it adds, so only a few may differ in both directions."""
_MAX_SHARE_AFTER_REMOVAL = 0.7
"""The share that may differ, in both directions together, if cells have since been removed."""
_GENES_PER_DIGIT = 3
"""The number of edited genes that is as plausible as one more digit in a parameter."""
_USUAL_GENE_COUNTS = (500, 1000, 1500, 2000, 2500, 3000, 4000, 5000)


class GeneRule(NamedTuple):
    stage: SelectGenes
    edit_count: int
    cost: int


def infer_gene_rule(
    evidence: Evidence,
    cells: Cells,
    expected: np.ndarray,
    is_constant: np.ndarray,
    *,
    has_removed_cells: bool,
) -> GeneRule | None:
    """Return the most plausible selection of ``expected`` from ``cells``, if it follows a rule.

    The loadings do not show whether the genes in ``is_constant`` were selected.
    """
    best = None
    for scoring in _iterate_scorings(evidence, cells):
        with suppress(UnsupportedError):
            statistics = scoring.compute_statistics(cells)
            mismatches = {
                stage: stage.find_mismatches(cells, expected, statistics) & ~is_constant
                for stage in _iterate_criteria(scoring, statistics, expected)
            }
            if has_removed_cells:
                rule = _fit_rule(cells, statistics, expected, mismatches)
            else:
                rule = _select_rule(cells, expected, mismatches)
            if rule is not None and (best is None or rule.cost < best.cost):
                best = rule
        if best is not None and best.edit_count == 0:
            break
    return best and best._replace(stage=_assign_sources(best, evidence))


def _iterate_scorings(evidence: Evidence, cells: Cells) -> Iterator[SelectGenes]:
    """Yield each flavor and batch column. The recorded batch count may be stale."""
    flavors = (
        [evidence.hvg_flavor]
        if evidence.hvg_flavor
        else ["seurat", *COUNT_FLAVORS[:2], "cell_ranger"]
    )
    batch_keys = [
        name
        for name, codes in evidence.batch_columns.items()
        if 0 < evidence.hvg_batch_count <= codes.max() + 1
    ]
    for batch_key in (*batch_keys, None):
        for flavor in flavors:
            options: list[dict] = []
            if flavor in DISPERSION_FLAVORS:
                options = [{}] if batch_key else [{}, {"filter_unexpressed_genes": True}]
            elif flavor == "pearson_residuals" or (flavor in COUNT_FLAVORS and find_spec("skmisc")):
                options = [{}] * cells.has_counts + [{"use_counts": False}] * bool(
                    evidence.hvg_flavor
                )
            yield from (SelectGenes(1, flavor, batch_key, **x) for x in options)  # type: ignore[arg-type]


def _iterate_criteria(
    scoring: SelectGenes, statistics: GeneStatistics, expected: np.ndarray
) -> Iterator[SelectGenes]:
    """Yield the numbers and the cutoffs that the ``expected`` genes suggest."""
    gene_count = int(expected.sum())
    counts = {int(x) for x in iterate_roundings(gene_count)}
    for limit in (gene_count, int(gene_count * (1 + _MAX_EDITED_SHARE))):  # ranks depend on it
        order = np.argsort(replace(scoring, n_top_genes=limit).rank_genes(statistics))
        best_count = int(np.cumsum(np.where(expected[order], 1, -1)).argmax()) + 1
        counts |= {int(x) for x in iterate_roundings(best_count)}
    criteria = [replace(scoring, n_top_genes=count) for count in sorted(counts)]
    per_batch = [replace(scoring, n_top_genes=count) for count in _USUAL_GENE_COUNTS]
    if scoring.flavor in DISPERSION_FLAVORS:
        defaults = replace(scoring, n_top_genes=None)
        criteria = [defaults, *criteria, _bound_genes(defaults, statistics, expected)]
        per_batch.append(defaults)
    yield from criteria
    for stage in per_batch if scoring.batch_key else ():
        if min_batches := int(np.quantile(stage.count_batches(statistics)[expected], 0.05)):
            # After a subset by batch count, PCA still applies the flags of highly_variable.
            yield from (replace(stage, min_batches=min_batches, overall=x) for x in (False, True))


def _bound_genes(
    stage: SelectGenes, statistics: GeneStatistics, expected: np.ndarray
) -> SelectGenes:
    """Return the cutoffs at the extremes of ``expected``, or equivalent default or round ones."""
    bounds = []
    for values in (
        statistics.means.mean(axis=0),
        np.nan_to_num(average_batches(statistics.scores)),
    ):
        bounds += [float(values[expected].min()) - 1e-6, float(values[expected].max()) + 1e-6]
    if not np.isfinite(bounds).all():
        return stage
    bounded = replace(stage, **dict(zip(CUTOFF_NAMES, bounds, strict=True)))  # type: ignore[arg-type]
    selected = bounded.apply_rule(statistics)
    for name, bound, sign in zip(CUTOFF_NAMES, bounds, (-1, 1, -1, 1), strict=True):
        outward = (sign * float(np.ceil(sign * bound * 10**x)) / 10**x for x in range(7))
        candidates = (replace(bounded, **{name: x}) for x in (getattr(stage, name), *outward))
        bounded = next(
            (x for x in candidates if (x.apply_rule(statistics) == selected).all()), bounded
        )
    return bounded


def _select_rule(
    cells: Cells, expected: np.ndarray, mismatches: dict[SelectGenes, np.ndarray]
) -> GeneRule | None:
    """Return an exact number or the default cutoffs, or else the rule with the fewest edits."""
    exact = [x for x in mismatches if not mismatches[x].any() and not _has_custom_cutoffs(x)]
    if exact := [x for x in exact if not x.overall] or exact:
        stage = min(exact, key=_count_digits)
        names = ("n_top_genes", "min_batches", *CUTOFF_NAMES) if len(exact) > 1 else ()
        return GeneRule(mark_fitted(stage, names), 0, 0)
    costs = {}
    for stage, mask in mismatches.items():
        shares = np.bincount(expected[mask], minlength=2) / expected.sum()
        if shares.sum() <= _MAX_EDITED_SHARE and shares.min() <= _MAX_EXCHANGED_SHARE:
            costs[stage] = int(mask.sum()) + _GENES_PER_DIGIT * _count_digits(stage)
    if not costs:
        return None
    stage = min(costs, key=costs.__getitem__)
    exclude, include = (
        tuple(cells.var_names[mismatches[stage] & x]) for x in (~expected, expected)
    )
    edited = mark_fitted(replace(stage, exclude=exclude, include=include))
    return GeneRule(edited, len(exclude) + len(include), costs[stage])


def _fit_rule(
    cells: Cells,
    statistics: GeneStatistics,
    expected: np.ndarray,
    mismatches: dict[SelectGenes, np.ndarray],
) -> GeneRule | None:
    """Return the nearest rule on the remaining cells, without the top genes that the list lacks."""
    gene_count = int(expected.sum())
    costs = {
        stage: int(mask.sum()) + _GENES_PER_DIGIT * _count_digits(stage)
        for stage, mask in mismatches.items()
        if not _has_custom_cutoffs(stage)
        and (stage.n_top_genes is None or stage.min_batches or stage.n_top_genes >= gene_count)
    }
    stage = min(costs, key=costs.__getitem__)
    if costs[stage] > _MAX_SHARE_AFTER_REMOVAL * gene_count:
        return None
    ranks = replace(stage, n_top_genes=gene_count).rank_genes(statistics)
    exclude = cells.var_names[mismatches[stage] & ~expected & (ranks < gene_count / 2)]
    return GeneRule(mark_fitted(replace(stage, exclude=tuple(exclude))), 1, costs[stage])


def _assign_sources(rule: GeneRule, evidence: Evidence) -> SelectGenes:
    stage, columns = rule.stage, evidence.batch_columns
    sources = dict(stage.sources)
    if evidence.hvg_flavor:
        sources["flavor"] = Source.RECORDED
    elif stage.flavor in COUNT_FLAVORS and stage.min_batches:
        sources["flavor"] = Source.ASSUMED  # the two flavors differ only in the joint ranking
    if stage.batch_key and sum((x == columns[stage.batch_key]).all() for x in columns.values()) > 1:
        sources["batch_key"] = Source.ASSUMED
    return replace(stage, sources=sources)


def _has_custom_cutoffs(stage: SelectGenes) -> bool:
    return any(getattr(stage, name) != getattr(SelectGenes, name) for name in CUTOFF_NAMES)


def _count_digits(stage: SelectGenes) -> int:
    """Return the number of significant digits in the parameters that are not at their default."""
    values = [
        getattr(stage, name)
        for name in ("n_top_genes", "min_batches", *CUTOFF_NAMES)
        if getattr(stage, name) != getattr(SelectGenes, name)
    ]
    return sum(len(f"{abs(x):f}".replace(".", "").strip("0")) or 1 for x in values)
