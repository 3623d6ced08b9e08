"""Test every boundary, and derive its evidence from the stored values."""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from ..._analysis.boundaries import judge_separation
from ..._core.labels import Labels
from ..._core.states import Separation
from ..._core.threads import map_in_threads
from .artefacts import Covariate
from .inputs import SampledExpression
from .split_test import ClusterExpression, rank_differing_genes, run_split_test

ALPHA = 0.05

_MIN_CELLS, _MIN_CELLS_FOR_POWER, _MIN_P_WITHOUT_POWER = 10, 30, 0.5
"""A small cluster's split may fail for lack of cells, so it is unsupported only with a large p."""
_LISTED_GENE_COUNT = 5
_UNTESTED = {
    **dict.fromkeys(("replication", "p", "p_unadjusted"), np.nan),
    **dict.fromkeys(("explained_by", "genes", "other_genes"), ""),
}
TABLE_COLUMNS = [
    *("cluster", "other", "evidence", "replication", "p", "q", "explained_by", "genes"),
    *("other_genes", "connectivity", "mixed", "density_ratio", "density_ratio_upper"),
    *("density_z", "verdict"),
]


class Evidence(StrEnum):
    """What the genes and the density show of one boundary, weakest first."""

    UNSUPPORTED = "unsupported"
    """The split does not replicate in disjoint halves of the genes."""
    TECHNICAL = "technical"
    """It replicates, but not once a sample or QC column is adjusted for."""
    CONTINUOUS = "continuous"
    """It replicates, with no density minimum."""
    UNDETERMINED = "undetermined"
    """There are too few cells to tell, or there is no expression."""
    DISTINCT = "distinct"
    """It replicates, and a density minimum separates the pair."""


def add_split_tests(
    pairs: pd.DataFrame,
    labels: Labels,
    expression: SampledExpression | None,
    covariates: Sequence[Covariate],
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Add the stored columns of the split test to the table of ``count_pairs``."""
    if expression is None or pairs.empty:
        return pairs.assign(**_UNTESTED)
    codes = labels.codes[expression.cells]
    rows = {code: np.flatnonzero(codes == code) for code in np.unique(pairs[["first", "second"]])}
    clusters = {
        code: ClusterExpression.from_matrix(
            expression.values[rows[code]], expression.depths[rows[code]]
        )
        for code in rows
    }

    def test_pair(pair: np.ndarray) -> tuple:
        first, second = clusters[pair[0]], clusters[pair[1]]
        cells = expression.cells[np.r_[rows[pair[0]], rows[pair[1]]]]
        differences = {covariate: covariate.separates(*pair) for covariate in covariates}
        separating = [covariate for covariate in covariates if differences[covariate]]
        # Samples that mix in both clusters are adjusted for in any case, like sequencing depth.
        mixing = [item for item in covariates if item.kind == "sample" and item not in separating]
        unadjusted, *adjusted = (
            run_split_test(first, second, [item.values[cells] for item in items], seed)
            for items in ([mixing, mixing + separating] if separating else [mixing])
        )
        test = adjusted[0] if adjusted else unadjusted
        column = max(separating, key=differences.__getitem__).name if separating else ""
        genes = rank_differing_genes(first, second, _LISTED_GENE_COUNT)
        names = (", ".join(expression.gene_names[side]) for side in genes)
        return test.replication, np.maximum(test.p, unadjusted.p), unadjusted.p, column, *names

    tests = map_in_threads(test_pair, pairs[["first", "second"]].to_numpy(), n_jobs)
    return pairs.join(pd.DataFrame(tests, pairs.index, list(_UNTESTED)))


def classify_evidence(
    stored: pd.DataFrame, names: Sequence[str], sizes: np.ndarray, max_density_ratio: float
) -> pd.DataFrame:
    """Return the codes and the ``TABLE_COLUMNS``. ``names`` and ``sizes`` are by code."""
    table = judge_separation(stored.reset_index(drop=True), sizes, max_density_ratio)
    q_values, unadjusted_q_values = (_control_fdr(table[name]) for name in ("p", "p_unadjusted"))
    replicates, verdicts = q_values < ALPHA, table["verdict"].to_numpy()
    smaller = np.minimum(sizes[table["first"]], sizes[table["second"]])
    is_testable = (smaller >= _MIN_CELLS_FOR_POWER) | (
        (smaller >= _MIN_CELLS) & (table["p"].to_numpy() > _MIN_P_WITHOUT_POWER)
    )
    has_column = (table["explained_by"] != "").to_numpy(bool)
    conditions = {
        Evidence.DISTINCT: replicates & (verdicts == Separation.SEPARATED),
        Evidence.CONTINUOUS: replicates & (verdicts == Separation.NOT_SEPARATED),
        Evidence.TECHNICAL: (q_values >= ALPHA) & (unadjusted_q_values < ALPHA) & has_column,
        Evidence.UNSUPPORTED: (q_values >= ALPHA) & is_testable,
    }
    evidence = np.select(list(conditions.values()), list(conditions), Evidence.UNDETERMINED)
    texts = {
        "cluster": np.array(names)[table["first"]],
        "other": np.array(names)[table["second"]],
        "evidence": evidence,
        "explained_by": np.where(evidence == Evidence.TECHNICAL, table["explained_by"], ""),
        # The genes that differ most across an unsupported split are noise.
        **{
            side: np.where(evidence == Evidence.UNSUPPORTED, "", table[side])
            for side in ("genes", "other_genes")
        },
    }
    table = table.assign(q=q_values, mixed=np.nan, **texts).astype(dict.fromkeys(texts, "str"))
    return table[["first", "second", *TABLE_COLUMNS]]


def _control_fdr(p_values: pd.Series) -> np.ndarray:
    """Return Benjamini and Hochberg's adjusted p-values, with NaN for each pair without a test."""
    q_values = p_values.to_numpy(float, copy=True)
    if (is_tested := ~np.isnan(q_values)).any():
        q_values[is_tested] = false_discovery_control(q_values[is_tested])
    return q_values
