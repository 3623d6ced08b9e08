"""Test every boundary, store the tests, and derive the evidence from the stored values."""

from collections.abc import Container, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.sparse.csgraph import laplacian

from ..._core.arrays import compute_digest, load_dense, load_into_memory
from ..._core.errors import UnsupportedError
from ..._core.labels import Labels, encode_labels
from ..._core.messages import quote_names
from ..._core.staleness import Staleness
from ..._core.states import ResultType, Separation
from ..._core.threads import map_in_threads
from ..._input.expression import (
    make_gene_names,
    map_gene_symbols,
    read_var,
    restore_zeros,
)
from ..._input.preprocessing import SAMPLED_CELL_COUNT, are_counts
from ..._io.entries import open_entry, read_entry
from ..._io.fingerprints import check_staleness
from ..._io.layout import list_result_keys
from ..._io.slots import ExpressionSource, list_matrices, read_column, read_setting
from ..._results.result import Result
from ..runs import adjust_p_values
from .artefacts import Covariate
from .density import MAX_DENSITY_RATIO, find_density_groups, judge_separation
from .split_test import (
    MAX_CELLS_PER_CLUSTER,
    ClusterExpression,
    estimate_depths,
    rank_differing_genes,
    run_split_test,
)

ALPHA = 0.05

_MIN_CELLS_FOR_POWER, _MIN_P_WITHOUT_POWER = 30, 0.5
"""A smaller cluster's split may fail for lack of cells. It needs this p and no density minimum."""
_LISTED_GENE_COUNT = 5
_AXIS_COUNT = 3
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
        return pairs.assign(**_UNTESTED, p_halves=np.nan)
    pairs = pairs.join(run_pair_tests(pairs, labels, expression, covariates, seed, n_jobs))
    return pairs.assign(p_halves=_test_halves(pairs, labels, expression, covariates, seed))


def run_pair_tests(
    pairs: pd.DataFrame,
    labels: Labels,
    expression: SampledExpression,
    covariates: Sequence[Covariate],
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Return the split test of the clusters ``first`` and ``second`` of each row."""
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
    return pd.DataFrame(tests, pairs.index, list(_UNTESTED))


def _test_halves(
    pairs: pd.DataFrame,
    labels: Labels,
    expression: SampledExpression,
    covariates: Sequence[Covariate],
    seed: int,
) -> pd.Series:
    """Return, per pair, the p-value of splitting its whole density group in two.

    The ends of a finely clustered gradient differ even if no adjacent clusters do. The value is NaN
    for a pair between two groups, and in a group in which some adjacent clusters differ.
    """
    sizes = np.array(list(labels.count_cells().values()))
    groups = find_density_groups(labels, judge_separation(pairs, sizes, MAX_DENSITY_RATIO))
    samples = [item.values[expression.cells] for item in covariates if item.kind == "sample"]
    order = np.random.default_rng(seed).permutation(len(expression.cells))
    codes = labels.codes[expression.cells[order]]

    def test_split(*sides: np.ndarray) -> float:
        rows = [order[np.isin(codes, side)][:MAX_CELLS_PER_CLUSTER] for side in sides]
        first, second = (
            ClusterExpression.from_matrix(expression.values[x], expression.depths[x]) for x in rows
        )
        return run_split_test(first, second, [x[np.concatenate(rows)] for x in samples], seed).p

    p_values = pd.Series(np.nan, pairs.index)
    inside = pairs.assign(q=adjust_p_values(pairs["p"].to_numpy(float)))
    inside = inside[groups[pairs["first"]] == groups[pairs["second"]]]
    for _, members in inside.groupby(groups[inside["first"]]):
        if not (members["q"] < ALPHA).any():
            splits = [test_split(*sides) for sides in _bisect_clusters(members)]
            p_values[members.index] = np.minimum(1, len(splits) * np.min(splits))
    return p_values


def _bisect_clusters(pairs: pd.DataFrame) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the codes in each half of connected clusters, along each of their longest axes."""
    codes, ends = np.unique(pairs[["first", "second"]].to_numpy().T, return_inverse=True)
    weights = np.zeros((len(codes),) * 2)
    weights[*ends] = pairs["connectivity"]
    vectors = np.linalg.eigh(laplacian(weights + weights.T, normed=True))[1]
    orders = codes[np.argsort(vectors[:, 1 : 1 + _AXIS_COUNT].T)]
    return [(order[: len(codes) // 2], order[len(codes) // 2 :]) for order in orders]


def classify_evidence(
    stored: pd.DataFrame, names: Sequence[str], sizes: np.ndarray, max_density_ratio: float
) -> pd.DataFrame:
    """Return codes, ``p_halves`` and ``TABLE_COLUMNS``. ``names`` and ``sizes`` are by code."""
    table = judge_separation(stored.reset_index(drop=True), sizes, max_density_ratio)
    q_values, unadjusted_q_values = map(
        adjust_p_values, table[["p", "p_unadjusted"]].to_numpy(float).T
    )
    replicates, verdicts = q_values < ALPHA, table["verdict"].to_numpy()
    smaller = np.minimum(sizes[table["first"]], sizes[table["second"]])
    is_testable = (smaller >= _MIN_CELLS_FOR_POWER) | (
        (table["p"].to_numpy() > _MIN_P_WITHOUT_POWER) & (verdicts == Separation.NOT_SEPARATED)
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
    return table[["first", "second", "p_halves", *TABLE_COLUMNS]]


_MAX_LOG_VALUE = 50


class SampledExpression(NamedTuple):
    """The log-normalised expression of up to ``MAX_CELLS_PER_CLUSTER`` cells of each cluster."""

    cells: np.ndarray
    values: sparse.csr_matrix
    depths: np.ndarray
    gene_names: np.ndarray


def read_sampled_expression(
    adata: AnnData, labels: Labels, layer: str | None, gene_symbols: str | None, seed: int
) -> SampledExpression:
    source, matrix = _select_source(adata, layer)
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(labels.codes >= 0))
    ranks = pd.Series(shuffled).groupby(labels.codes[shuffled]).cumcount()
    cells = np.sort(shuffled[ranks < MAX_CELLS_PER_CLUSTER])
    loaded = load_into_memory(matrix[cells]).astype(np.float32, copy=False)
    values = sparse.csr_matrix(loaded if sparse.issparse(loaded) else restore_zeros(loaded))
    if not np.isfinite(values.data).all():
        raise UnsupportedError(f"{source} has NaN or infinity. Replace those values.")
    values.eliminate_zeros()
    is_scaled = loaded.min() < 0
    if are_counts(values):
        totals = np.asarray(values.sum(axis=1)).ravel().clip(1)
        values.data *= np.repeat(np.median(totals) / totals, np.diff(values.indptr))
        values = values.log1p()
    elif not is_scaled and values.max() > _MAX_LOG_VALUE:
        values = values.log1p()
    var = read_var(adata, source)
    names = make_gene_names(var) if gene_symbols is None else map_gene_symbols(var, gene_symbols)
    return SampledExpression(
        cells, values, estimate_depths(values, is_scaled=is_scaled), np.asarray(names, object)
    )


def _select_source(adata: AnnData, layer: str | None) -> tuple[ExpressionSource, Any]:
    """Prefer values that are not centred, then ``.X`` and ``.raw`` to a layer, then more genes."""
    matrices = list_matrices(adata)
    layers = [ExpressionSource(name, False) for name in adata.layers if name]
    if layer is not None and (layer, False) not in layers:
        raise ValueError(
            f"layer={layer!r} does not exist. Choose from "
            f"{quote_names([source.layer for source in layers])}."
        )
    sources = [ExpressionSource(layer, False)]
    if layer is None:
        sources += [ExpressionSource(None, True), *layers]
    stored = {source: matrices[source] for source in sources if source in matrices}
    if not stored:
        raise UnsupportedError("There is no expression. Put counts or log values into .X.")

    def rank_source(source: ExpressionSource) -> tuple[bool, bool, int]:
        is_centred = load_dense(stored[source][:SAMPLED_CELL_COUNT]).min() < 0
        return is_centred, source.layer is not None, -stored[source].shape[1]

    best = min(stored, key=rank_source)
    return best, stored[best]


type Entry = Mapping[str, Any]


class SplitSettings(NamedTuple):
    """The arguments of ``tl.boundaries``."""

    sample: str | None = None
    qc: Sequence[str] = ()
    layer: str | None = None
    gene_symbols: str | None = None
    random_state: int = 0

    @classmethod
    def from_params(cls, params: Entry, adata: AnnData) -> SplitSettings:
        """Return the stored settings, less the columns and the layer that no longer exist."""

        def read_key(name: str, keys: Container[str]) -> str | None:
            return key if (key := read_setting(params, name)) and key in keys else None

        return cls(
            read_key("sample", adata.obs.columns),
            [name for name in map(str, params.get("qc", ())) if name in adata.obs.columns],
            read_key("layer", list(filter(None, adata.layers))),
            read_key("gene_symbols", adata.var.columns),
            read_setting(params, "random_state") or 0,
        )


def digest_covariates(covariates: Sequence[Covariate]) -> str:
    ordered = sorted(covariates, key=lambda covariate: covariate.name)
    return compute_digest(*(part for item in ordered for part in (item.name, item.values)))


def build_entry(
    table: pd.DataFrame, settings: SplitSettings, covariates: Sequence[Covariate]
) -> dict[str, Any]:
    params = {
        name: value for name, value in settings._asdict().items() if value not in (None, [], ())
    }
    params["covariates"] = digest_covariates(covariates)
    texts = table.select_dtypes(exclude="number").columns
    return {"params": params, "table": table.astype(dict.fromkeys(texts, object)).rename(index=str)}


def find_entry(adata: AnnData, result: Result) -> Entry | None:
    """Return the current tests of the result's labels. Those of ``tl.boundaries`` come first."""
    keys = list_result_keys(adata, ResultType.BOUNDARIES)
    entries: list[Entry] = [read_entry(adata, key) for key in keys]
    candidates = [(entry, entry["params"]["fingerprints"]) for entry in entries]
    own = result.analyses.get(ResultType.BOUNDARIES)
    if own is not None and read_setting(own, "recipe") == digest_recipe(result):
        candidates.append((own, own["fingerprints"]))
    for entry, fingerprints in candidates:
        if not check_staleness(adata, fingerprints, scored=result.labels.codes):
            return entry
    return None


def digest_recipe(result: Result) -> str:
    """Digest the settings of the geometry, since a stored analysis outlives a change of recipe."""
    recipe = result.reference.recipe
    settings = recipe.use_rep, recipe.n_pcs, recipe.metric, recipe.n_neighbors, recipe.obsp
    return compute_digest(*map(str, settings))


def encode_clusters(labels: Labels) -> dict[str, Any]:
    return {"names": labels.names, "sizes": np.array(list(labels.count_cells().values()))}


def open_table(
    adata: AnnData, key: str, max_density_ratio: float
) -> tuple[pd.DataFrame, Staleness]:
    """Return the table of a result of ``tl.boundaries``, and what has changed since."""
    _, entry, staleness = open_entry(adata, key, ResultType.BOUNDARIES)
    column, names = read_setting(entry["params"], "reference"), list(map(str, entry["names"]))
    if not staleness and column in adata.obs.columns:  # the labels may have been renamed
        names = encode_labels(read_column(adata, column)).names
    table = classify_evidence(entry["table"], names, np.asarray(entry["sizes"]), max_density_ratio)
    return table, staleness
