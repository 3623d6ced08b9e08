"""The table of a grid search, with the best setting for each number of clusters.

No partition outlives its batch, so memory does not depend on the size of the grid.
``recompute_row`` clusters one setting again when its labels are needed.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, groupby
from typing import Any

import numpy as np
import pandas as pd

from .._core.arrays import compute_digest
from .._core.messages import emit_warning, join_words
from .._execute.runner import ProgressBar
from .._results.recovery import RecoveryThresholds
from ..metrics._contingency import ContingencyTable
from .execution import Clustering, Executor
from .scoring import (
    ScoredClustering,
    bracket_cluster_counts,
    compute_reproducible_share,
    count_clusters,
    score_settings,
)
from .settings import RESOLUTIONS_PER_GRAPH, Grid, Setting, round_resolution

_MAX_COMPARED_CELLS = 10_000
"""Centrality and AMI are computed on a random sample of at most this many cells."""
_REFINEMENT_SIZES = (6, 12, 24)
"""The number of resolutions in each successive refinement of the search for a cluster count."""
_MAX_LISTED_COUNTS = 15


def run_grid_search(
    executor: Executor,
    grid: Grid,
    user_clustering: Clustering | None,
    label_codes: Mapping[str, np.ndarray],
) -> pd.DataFrame:
    """Return one row per setting, with a column ``{name}_ami`` for each of ``label_codes``."""
    from sklearn.metrics import adjusted_mutual_info_score

    def sample_cells(cell_mask: np.ndarray) -> np.ndarray:
        generator = np.random.default_rng(executor.options.random_state)
        return np.sort(generator.permutation(np.flatnonzero(cell_mask))[:_MAX_COMPARED_CELLS])

    compared_cells = sample_cells(executor.clustered_mask)
    labelled_cells = {name: sample_cells(codes >= 0) for name, codes in label_codes.items()}
    rows, sampled_partitions, is_present = [], [], []
    user_graph = user_clustering.setting.graph_key if user_clustering else None
    user_clusterings = [user_clustering] if user_clustering and grid.resolutions else []
    reached_counts: set[int] = set()
    for score in _iterate_scores(executor, grid, user_clusterings, reached_counts):
        setting, _, partition, reference = score.clustering
        amis = {
            f"{name}_ami": adjusted_mutual_info_score(label_codes[name][cells], partition[cells])
            for name, cells in labelled_cells.items()
        }
        rows.append(_summarize_setting(score, executor.options.thresholds) | amis)
        sampled_partitions.append(partition[compared_cells])
        is_present.append(bool(reference) if grid.resolutions else setting.graph_key == user_graph)
    counts = np.array([row["n_clusters"] for row in rows], int)
    if grid.n_clusters is not None and grid.n_clusters not in counts:
        raise ValueError(_describe_missed_count(grid, reached_counts.union(counts)))
    table = pd.DataFrame(rows).assign(centrality=compute_centrality(sampled_partitions, counts))
    if table["n_top_genes"].isna().all():
        del table["n_top_genes"]
    table = table.assign(selected=select_rows(table), present=is_present)
    return table.astype({"use_rep": object, "digest": object})


def read_row_setting(table: pd.DataFrame, row: int) -> Setting:
    (values,) = table.iloc[[row]].to_dict("records")
    return Setting(*map(values.get, Setting._fields))


def recompute_row(
    executor: Executor, table: pd.DataFrame, row: int, user_clustering: Clustering | None
) -> Clustering:
    """Return the partition that was scored in ``row``."""
    setting, digest = read_row_setting(table, row), table["digest"].iloc[row]
    is_user_setting = user_clustering and setting.matches(user_clustering.setting)
    if (
        user_clustering
        and is_user_setting
        and digest_partition(user_clustering.partition) == digest
    ):
        return user_clustering
    ((clustering,),) = executor.cluster([setting], [int(table["random_state"].iloc[row])])
    if digest_partition(clustering.partition) != digest:
        emit_warning(
            f"Row {row} no longer gives the partition that was scored: your clustering, the "
            "expression values or the software have changed. Run scstab.tl.grid_search again."
        )
    return clustering


def digest_partition(partition: np.ndarray) -> str:
    return compute_digest(partition.astype(np.int32))


def _iterate_scores(
    executor: Executor, grid: Grid, user_clusterings: list[Clustering], reached_counts: set[int]
) -> Iterator[ScoredClustering]:
    """Yield every setting's score. Searches add their cluster counts to ``reached_counts``."""
    options, requested = executor.options, [grid.n_clusters] if grid.n_clusters else []
    with ProgressBar("grid search", grid.setting_count * options.n_runs, options.progress) as bar:
        for _, graphs in groupby(grid.graphs, executor.get_batch_key):
            settings = []
            for graph in graphs:
                if not (resolutions := grid.resolutions):
                    counts = search_resolutions(executor, graph, requested[0])
                    reached_counts.update(counts)
                    resolutions = _spread_evenly(counts.index[counts == requested[0]])
                    bar.update((RESOLUTIONS_PER_GRAPH - len(resolutions)) * options.n_runs)
                settings += graph.expand_resolutions(resolutions)
            yield from score_settings(executor, settings, user_clusterings, requested, bar)


def search_resolutions(executor: Executor, graph: Setting, n_clusters: int) -> pd.Series:
    """Return the cluster count at each resolution that the search for ``n_clusters`` tried.

    The count is not monotonic in the resolution, so bisection could miss. Each refinement instead
    covers the whole interval in which the counts reach or cross ``n_clusters``.
    """
    counts = bracket_cluster_counts(executor, graph, n_clusters, n_clusters)
    for size in _REFINEMENT_SIZES:
        at_least, at_most = (
            np.flatnonzero(counts >= n_clusters),
            np.flatnonzero(counts <= n_clusters),
        )
        is_unreachable = not (at_least.size and at_most.size)
        if is_unreachable or (counts == n_clusters).sum() >= RESOLUTIONS_PER_GRAPH:
            break
        low, high = counts.index[np.clip([at_least[0] - 1, at_most[-1] + 1], 0, len(counts) - 1)]
        resolutions = {round_resolution(value, 3) for value in np.geomspace(low, high, size + 2)}
        if untried := sorted(resolutions.difference(counts.index)):
            counts = pd.concat([counts, pd.Series(count_clusters(executor, graph, untried))])
            counts = counts.sort_index()
    return counts


def _spread_evenly(resolutions: pd.Index) -> list[float]:
    """Return the middle of each third of ``resolutions``."""
    parts = np.array_split(resolutions.to_numpy(), RESOLUTIONS_PER_GRAPH)
    return [float(part[len(part) // 2]) for part in parts if len(part)]


def _summarize_setting(score: ScoredClustering, thresholds: RecoveryThresholds) -> dict[str, Any]:
    return score.clustering.setting._asdict() | {
        "random_state": score.clustering.seed,
        "digest": digest_partition(score.clustering.partition),
        "n_clusters": score.clustering.n_clusters,
        "subsample_ari": score.aris.mean(),
        "centrality": np.nan,
        "share_reproducible": compute_reproducible_share(score.summarize_clusters(thresholds)),
    }


def compute_centrality(partitions: Sequence[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """Return each partition's mean ARI with the others whose cluster count is within one of its."""
    totals, sizes = np.zeros((2, len(partitions)))
    for first, second in combinations(range(len(partitions)), 2):
        if abs(counts[first] - counts[second]) <= 1:
            totals[[first, second]] += ContingencyTable(partitions[first], partitions[second]).ari()
            sizes[[first, second]] += 1
    with np.errstate(invalid="ignore"):
        return totals / sizes


def select_rows(table: pd.DataFrame) -> np.ndarray:
    """Return a mask of the best row at each cluster count of two or more.

    Clusters that follow the batches are stable too, so without the last term an uncorrected
    representation would beat its integration.
    """
    scores = table["subsample_ari"] + table["centrality"].fillna(0) - table.get("batch_ami", 0)
    best_rows = scores.groupby(table["n_clusters"]).idxmax()
    return table.index.isin(best_rows[best_rows.index > 1])


def _describe_missed_count(grid: Grid, reached_counts: set[int]) -> str:
    requested = grid.n_clusters or 0
    nearest = sorted(reached_counts, key=lambda count: abs(count - requested))[:_MAX_LISTED_COUNTS]
    alternative = "omit resolutions=" if grid.resolutions else "try other values of n_neighbors="
    return (
        f"No setting gives n_clusters={requested}. The nearest numbers reached are "
        f"{join_words(map(str, sorted(nearest)))}. Ask for one of them, or {alternative}."
    )
