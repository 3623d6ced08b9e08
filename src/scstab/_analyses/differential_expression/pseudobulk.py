"""Sum each cluster's counts by sample, and test them in the reference and in every run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ..._core.labels import Labels
from ..._core.messages import format_count
from ..._core.threads import map_in_threads
from ..._input.design import MIN_SAMPLES_PER_GROUP, Design, ModelMatrices
from ..._results.recovery import Recovery
from ..._results.result import Result
from ...metrics._contingency import map_to_majority
from ..runs import (
    MatchedPartition,
    RunSets,
    adjust_p_values,
    build_run_sets,
    find_unrecovered,
    match_run,
    select_contrasts,
)
from ..storage import add_cluster_codes
from .voom import MIN_TOTAL_COUNT, fit_voom, select_genes

type VoomVariant = Literal["conservative_voom", "voom"]

DEFAULT_TEST: VoomVariant = "conservative_voom"
MAX_PRIOR_DFS: dict[VoomVariant, float] = {"conservative_voom": 3, "voom": np.inf}
"""A few genes vary far more between donors than limma's prior allows, and give false discoveries.

Fewer degrees of freedom give the null distribution the heavier tails that those genes need.
"""
MIN_CELLS, MIN_GENES = 10, 10
GENE_ARRAYS = (
    *("log2_fold", "log_p", "log2_fold_min", "log2_fold_max"),
    *("n_significant", "n_control_significant", "contrast"),
)
"""The stored arrays of clusters × genes. ``contrast`` needs more than two conditions."""
RUN_ARRAYS = ("tested", "n_retained", "not_recovered")
"""The stored arrays of runs × clusters."""

type GeneTest = VoomVariant | Callable[[pd.DataFrame, pd.DataFrame], pd.DataFrame]


class UntestableError(ValueError):
    """The cells have too few samples or counts. The message is the ``reason`` of the table."""


class GeneResults(NamedTuple):
    """One test of one set of cells."""

    genes: np.ndarray
    """The indices of the tested genes, in ascending order."""
    effects: np.ndarray
    """Genes × conditions: the log2 fold changes over the first."""
    p: np.ndarray


@dataclass(frozen=True, eq=False)
class PseudobulkTest:
    counts: sparse.csr_matrix
    gene_names: pd.Index
    design: Design
    test: GeneTest = DEFAULT_TEST
    min_cells: int = MIN_CELLS
    _models: dict[bytes, Any] = field(default_factory=dict, init=False)

    def sum_counts(self, signs: np.ndarray) -> np.ndarray:
        """Return samples × genes: the sum of each cell's counts times its entry of ``signs``."""
        cells = np.flatnonzero(signs)
        cells = cells[np.argsort(self.design.codes[cells], kind="stable")]
        rows, shape = self.counts[cells], (len(self.design.samples), self.counts.shape[1])
        values = rows.data * np.repeat(signs[cells].astype(float), np.diff(rows.indptr))
        # Each sample's cells form one row with duplicate entries, which toarray() sums.
        starts = rows.indptr[np.searchsorted(self.design.codes[cells], np.arange(shape[0] + 1))]
        return sparse.csr_matrix((values, rows.indices, starts), shape).toarray()

    def count_cells(self, cell_mask: np.ndarray) -> np.ndarray:
        return np.bincount(self.design.codes[cell_mask], minlength=len(self.design.samples))

    def select_model(self, has_data: np.ndarray) -> tuple[np.ndarray, ModelMatrices | None]:
        """Return the usable samples among ``has_data``, and their design matrix."""
        if (key := has_data.tobytes()) not in self._models:
            samples = self.design.select_samples(has_data)
            self._models[key] = samples, self.design.build_matrices(samples)
        return self._models[key]

    def test_sums(
        self, sums: np.ndarray, cell_counts: np.ndarray, genes: np.ndarray | None = None
    ) -> GeneResults:
        """Test the samples that have ``min_cells``, or raise ``UntestableError``.

        A run passes the reference's ``genes``, as the columns of ``sums``. Filtering those again
        would drop strongly changed genes whenever the number of usable samples changes.
        """
        has_data = (cell_counts >= self.min_cells) & (sums.sum(axis=1) > 0)
        samples, matrices = self.select_model(has_data)
        if matrices is None:
            raise UntestableError(self._describe_missing_samples(has_data))
        sums = sums[samples]
        if genes is None:
            genes = columns = select_genes(sums, matrices)
        else:
            genes = genes[columns := np.flatnonzero(sums.sum(axis=0) >= MIN_TOTAL_COUNT)]
        counts = sums[:, columns]
        if len(genes) < MIN_GENES or not counts.any(axis=1).all():
            raise UntestableError(f"too few counts: {format_count(len(genes), 'gene')} expressed")
        if callable(self.test):
            effects, p = self._call_user_test(self.test, counts, samples, genes)
        else:
            effects, _, p = fit_voom(counts, matrices, MAX_PRIOR_DFS[self.test])
        is_tested = ~np.isnan(p) & ~np.isnan(effects).any(axis=1)
        if not is_tested.any():
            raise UntestableError("no p-value from the test")
        effects = np.column_stack([np.zeros(len(genes)), effects])
        return GeneResults(genes[is_tested], effects[is_tested], p[is_tested])

    def check_testable(self, labels: Labels) -> None:
        """Raise unless some cluster can be tested. The largest is tried first."""
        codes, problems = np.where(self.design.codes < 0, -1, labels.codes), []
        sizes = np.bincount(codes + 1, minlength=len(labels.names) + 1)[1:]
        for code in np.argsort(-sizes, stable=True):
            try:
                self.test_sums(self.sum_counts(codes == code), self.count_cells(codes == code))
            except UntestableError as reason:
                problems.append(f"{labels.names[code]!r}, has {reason}")
            else:
                return
        raise ValueError(
            f"No cluster can be tested for differential expression. The largest, {problems[0]}. "
            "Pass coarser labels as annotation=."
        )

    def _describe_missing_samples(self, has_data: np.ndarray) -> str:
        design, cells = self.design, f"with at least {format_count(self.min_cells, 'cell')}"
        sizes = design.samples[design.condition][has_data].value_counts(sort=False)
        if not design.is_trend and sizes.min() < MIN_SAMPLES_PER_GROUP:
            group = design.format_group(str(sizes.idxmin()))
            return f"{format_count(sizes.min(), 'sample')} of {group} {cells}"
        problem = "too few pairs" if design.paired_by else "too few for the model"
        return f"{format_count(has_data.sum(), 'sample')} {cells}: {problem}"

    def _call_user_test(
        self, test: Callable[..., Any], counts: np.ndarray, samples: np.ndarray, genes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        table, names = self.design.samples.iloc[samples], self.gene_names[genes]
        returned = test(pd.DataFrame(counts.astype(np.int64), table.index, names), table.copy())
        is_valid = (
            isinstance(returned, pd.DataFrame)
            and {"log2_fold", "p"} <= set(returned.columns)
            and returned.index.is_unique
            and returned.index.isin(names).all()
            and all(returned[name].dtype.kind in "fiu" for name in ("log2_fold", "p"))
            and returned["p"].dropna().between(0, 1).all()
        )
        if not is_valid:
            raise ValueError(
                f"test returned {returned!r:.80}. Return a DataFrame indexed by the columns of its "
                "counts, with the columns 'log2_fold' and 'p', and each p between 0 and 1 or NaN."
            )
        values = returned.reindex(names)[["log2_fold", "p"]].to_numpy(float, na_value=np.nan)
        return values[:, :1], values[:, 1]


class ClusterOutcome(NamedTuple):
    row: dict[str, Any]
    """Its row of the stored table of clusters."""
    genes: np.ndarray
    arrays: dict[str, np.ndarray]
    """Its values of ``GENE_ARRAYS`` for ``genes``, and those of ``RUN_ARRAYS``."""


def rerun_differential_expression(
    result: Result, tester: PseudobulkTest, alpha: float, n_jobs: int | None
) -> dict[str, Any]:
    """Return the tables and arrays of ``DifferentialExpression``, as they are stored."""
    labels, run_sets = result.labels, build_run_sets(result)
    tester.check_testable(labels)
    partitions = [_match_clusters(result, run) for run in result.runs.index]
    test_cluster = partial(_test_cluster, tester, labels.codes, partitions, run_sets, alpha)
    order = labels.get_ordered_codes()
    # A user's function may not be thread-safe.
    outcomes = list(map_in_threads(test_cluster, order, 1 if callable(tester.test) else n_jobs))
    clusters = pd.DataFrame([outcome.row for outcome in outcomes]).assign(cluster=labels.order)
    genes = np.unique(np.concatenate([outcome.genes for outcome in outcomes]))
    count_type = np.min_scalar_type(len(partitions))
    arrays = {name: np.full((len(order), len(genes)), np.nan, "f4") for name in GENE_ARRAYS[:4]}
    arrays |= {name: np.zeros((len(order), len(genes)), count_type) for name in GENE_ARRAYS[4:6]}
    if (group_count := max(outcome.arrays["contrast"].max(initial=0) for outcome in outcomes)) > 1:
        arrays["contrast"] = np.zeros((len(order), len(genes), 2), np.min_scalar_type(group_count))
    for row, outcome in enumerate(outcomes):
        for name, values in arrays.items():
            values[row, np.searchsorted(genes, outcome.genes)] = outcome.arrays[name]
    return {
        **arrays,
        **{name: np.column_stack([o.arrays[name] for o in outcomes]) for name in RUN_ARRAYS[:2]},
        "not_recovered": find_unrecovered(Recovery(result))[:, order],
        "clusters": add_cluster_codes(clusters, labels),
        "genes": tester.gene_names.to_numpy(object)[genes],
    }


def _match_clusters(result: Result, run: str) -> MatchedPartition:
    """Match as ``match_run`` does. A named label is absent unless it names its own match."""
    partition = match_run(result, run)
    if result.noun == "label":
        majorities = map_to_majority(result.labels.codes, partition.codes)
        owners = np.full(len(partition.names) + 1, -1)
        owners[partition.codes] = majorities
        partition.matches[owners[partition.matches] != np.arange(len(partition.matches))] = -1
    return partition


def _test_cluster(
    tester: PseudobulkTest,
    reference_codes: np.ndarray,
    partitions: list[MatchedPartition],
    run_sets: RunSets,
    alpha: float,
    code: int,
) -> ClusterOutcome:
    cell_mask = (reference_codes == code) & (tester.design.codes >= 0)
    sums, cell_counts = tester.sum_counts(cell_mask), tester.count_cells(cell_mask)
    samples, _ = tester.select_model((cell_counts >= tester.min_cells) & sums.any(axis=1))
    row = {"n_cells": cell_counts.sum(), "n_samples": len(samples), "reason": ""}
    try:
        reference = tester.test_sums(sums, cell_counts)
    except UntestableError as reason:
        row["reason"] = str(reason)
        reference = GeneResults(np.empty(0, int), np.empty((0, 2)), np.empty(0))
    gene_count, sums = len(reference.genes), sums[:, reference.genes]
    contrast = select_contrasts(reference.effects)
    reference_folds = np.diff(np.take_along_axis(reference.effects, contrast, axis=1))[:, 0]

    tested = np.zeros(len(partitions), bool)
    folds = np.full((len(partitions), gene_count), np.nan, np.float32)
    significant = np.zeros(folds.shape, bool)
    matched_sets = _group_runs(tester, cell_mask, code, partitions) if gene_count else ()
    for runs, run_mask in matched_sets:
        # Most of a match's cells are the reference's, so only the others are summed again.
        signs = run_mask.astype(np.int8) - cell_mask
        try:
            run = reference
            if signs.any():
                run_sums = sums + tester.sum_counts(signs)[:, reference.genes]
                run = tester.test_sums(run_sums, tester.count_cells(run_mask), reference.genes)
        except UntestableError:
            continue
        columns = np.searchsorted(reference.genes, run.genes)
        run_folds = np.diff(np.take_along_axis(run.effects, contrast[columns], axis=1))[:, 0]
        has_same_sign = np.sign(run_folds) == np.sign(reference_folds[columns])
        tested[runs], folds[np.ix_(runs, columns)] = True, run_folds
        significant[np.ix_(runs, columns)] = has_same_sign & (adjust_p_values(run.p) < alpha)

    counted_runs, control_runs = run_sets.get_pooled_masks()
    arrays = {
        "log2_fold": reference_folds,
        # A float32 cannot represent a p-value below 1e-38, but it can its logarithm.
        "log_p": np.log(np.maximum(reference.p, np.finfo(float).tiny)),
        "log2_fold_min": np.fmin.reduce(folds[counted_runs], initial=np.nan),
        "log2_fold_max": np.fmax.reduce(folds[counted_runs], initial=np.nan),
        "n_significant": significant[counted_runs].sum(axis=0),
        "n_control_significant": significant[control_runs].sum(axis=0),
        "contrast": contrast,
        "tested": tested,
        "n_retained": significant[:, adjust_p_values(reference.p) < alpha].sum(axis=1),
    }
    return ClusterOutcome(row, reference.genes, arrays)


def _group_runs(
    tester: PseudobulkTest, cell_mask: np.ndarray, code: int, partitions: list[MatchedPartition]
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield each distinct set of matched cells as a mask, after the runs that share it.

    Cells that a run omits keep their reference label, so that no run loses power.
    """
    runs_by_cells: dict[bytes, list[int]] = {}
    has_sample = tester.design.codes >= 0
    for run, (codes, _, matches) in enumerate(partitions):
        if matches[code] >= 0:
            run_mask = np.where(codes < 0, cell_mask, codes == matches[code]) & has_sample
            runs_by_cells.setdefault(np.packbits(run_mask).tobytes(), []).append(run)
    for bits, runs in runs_by_cells.items():
        yield runs, np.unpackbits(np.frombuffer(bits, np.uint8), count=len(cell_mask)).view(bool)
