"""The settings of a grid search, and its table with the best for each number of clusters.

No partition outlives its batch, so memory does not depend on the size of the grid.
``recompute_row`` clusters one setting again when its labels are needed.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, groupby, product
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.arrays import compute_digest, has_ordered_columns
from .._core.messages import emit_warning, join_words
from .._execute.runner import ProgressBar
from .._input.representations import check_n_pcs, read_coordinates
from .._results.recovery import RecoveryThresholds
from ..metrics._contingency import ContingencyTable
from .execution import Clustering, Search, Setting, add_user_value, round_resolution
from .scoring import (
    ScoredClustering,
    bracket_cluster_counts,
    compute_reproducible_share,
    count_clusters,
    score_settings,
)

GRID_RUN_COUNT = 10
RESOLUTIONS_PER_GRAPH = 3
"""How many resolutions with the requested number of clusters are scored on each graph."""

_MAX_SETTINGS = 1_000
_GRID_RESOLUTIONS = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.3, 1.6, 2.0)
_GRID_N_NEIGHBORS = (10, 15, 30)
_GRID_N_PCS, _GRID_N_PCS_COUNT = (4, 6, 8, 10, 20, 30, 50), 4
_MAX_COMPARED_CELLS = 10_000
"""Centrality and AMI are computed on a random sample of at most this many cells."""
_REFINEMENT_SIZES = (6, 12, 24)
"""The number of resolutions in each successive refinement of the search for a cluster count."""
_MAX_LISTED_COUNTS = 15


class GridArguments(NamedTuple):
    """The validated lists of ``tl.grid_search``. An empty list selects the default."""

    use_rep: list[str]
    n_pcs: list[int]
    n_neighbors: list[int]
    resolutions: list[float]
    n_top_genes: list[int]
    n_clusters: int | None


@dataclass(frozen=True)
class Grid:
    graphs: list[Setting]
    """One setting for each graph. Those with equal coordinates are consecutive."""
    resolutions: list[float]
    """Empty to search each graph for resolutions that give ``n_clusters``."""
    n_clusters: int | None

    @property
    def setting_count(self) -> int:
        """An upper bound if the resolutions are searched for."""
        return len(self.graphs) * (len(self.resolutions) or RESOLUTIONS_PER_GRAPH)


def resolve_grid(
    adata: AnnData, arguments: GridArguments, user_setting: Setting | None, fraction: float
) -> Grid:
    """Return the product of the lists or their defaults, or raise if a value exceeds the data."""
    cell_count = round(fraction * adata.n_obs)
    defaults = add_user_value(_GRID_N_NEIGHBORS, user_setting and user_setting.n_neighbors)
    n_neighbors = sorted(arguments.n_neighbors) or [k for k in defaults if k <= cell_count]
    n_neighbors = n_neighbors or defaults[:1]
    if n_neighbors[-1] > cell_count:
        raise ValueError(
            f"n_neighbors must be at most {cell_count:,}, the number of cells in a subsample "
            f"(fraction={fraction:g}), not {n_neighbors[-1]:,}."
        )
    if (arguments.n_clusters or 0) > adata.n_obs:
        raise ValueError(
            f"n_clusters must be at most {adata.n_obs:,}, the number of cells, not "
            f"{arguments.n_clusters:,}."
        )
    resolutions = sorted(arguments.resolutions)
    if not resolutions and arguments.n_clusters is None:
        user_resolution = user_setting and round_resolution(user_setting.resolution)
        resolutions = add_user_value(_GRID_RESOLUTIONS, user_resolution)
    gene_counts: list[int | None] = [*sorted(arguments.n_top_genes)] or [None]
    graphs = [
        Setting(use_rep, *values)
        for use_rep, n_pcs in _resolve_n_pcs(adata, arguments, user_setting).items()
        for values in product(gene_counts, n_pcs, n_neighbors)
    ]
    grid = Grid(graphs, resolutions, arguments.n_clusters)
    if grid.setting_count > _MAX_SETTINGS:
        raise ValueError(
            f"The grid has {grid.setting_count:,} settings, and the limit is {_MAX_SETTINGS:,}. "
            "Pass shorter lists."
        )
    return grid


def _resolve_n_pcs(
    adata: AnnData, arguments: GridArguments, user_setting: Setting | None
) -> Mapping[str, list[int]]:
    """By default the largest usual values that fit, or all columns if they have no order."""
    n_pcs = {}
    for use_rep in arguments.use_rep:
        check_n_pcs(adata, use_rep, max(arguments.n_pcs, default=0))
        coordinates = read_coordinates(adata, use_rep)
        defaults = [width := coordinates.shape[1]]
        if use_rep != "X" and has_ordered_columns(use_rep, coordinates):
            defaults = sorted({min(value, width) for value in _GRID_N_PCS})[-_GRID_N_PCS_COUNT:]
        if user_setting and user_setting.use_rep == use_rep:
            defaults = add_user_value(defaults, user_setting.n_pcs)
        n_pcs[use_rep] = sorted(arguments.n_pcs) or defaults
        if arguments.n_top_genes and min(arguments.n_top_genes) <= max(n_pcs[use_rep]):
            raise ValueError(
                f"n_top_genes must exceed the largest n_pcs, {max(n_pcs[use_rep])}, not "
                f"{min(arguments.n_top_genes)}."
            )
    return n_pcs


def run_grid_search(
    search: Search, grid: Grid, label_codes: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Return one row per setting, with a column ``{name}_ami`` for each of ``label_codes``."""
    from sklearn.metrics import adjusted_mutual_info_score

    def sample_cells(cell_mask: np.ndarray) -> np.ndarray:
        generator = np.random.default_rng(search.options.random_state)
        return np.sort(generator.permutation(np.flatnonzero(cell_mask))[:_MAX_COMPARED_CELLS])

    compared_cells = sample_cells(search.dataset.clustered_mask)
    labelled_cells = {name: sample_cells(codes >= 0) for name, codes in label_codes.items()}
    rows, sampled_partitions, is_present = [], [], []
    user_graphs = [clustering.setting.graph_key for clustering in search.user_clusterings]
    search = search if grid.resolutions else replace(search, user_clusterings=())
    reached_counts: set[int] = set()
    for score in _iterate_scores(search, grid, reached_counts):
        setting, _, partition, reference = score.clustering
        amis = {
            f"{name}_ami": adjusted_mutual_info_score(label_codes[name][cells], partition[cells])
            for name, cells in labelled_cells.items()
        }
        rows.append(_summarize_setting(score, search.options.thresholds) | amis)
        sampled_partitions.append(partition[compared_cells])
        is_present.append(bool(reference) if grid.resolutions else setting.graph_key in user_graphs)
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


def recompute_row(search: Search, table: pd.DataFrame, row: int) -> Clustering:
    """Return the partition that was scored in ``row``."""
    setting, digest = read_row_setting(table, row), table["digest"].iloc[row]
    if (own := search.get_user_clustering(setting)) and digest_partition(own.partition) == digest:
        return own
    ((clustering,),) = search.cluster([setting], [int(table["random_state"].iloc[row])])
    if digest_partition(clustering.partition) != digest:
        emit_warning(
            f"Row {row} no longer gives the partition that was scored: your clustering, the "
            "expression values or the software have changed. Run scstab.tl.grid_search again."
        )
    return clustering


def digest_partition(partition: np.ndarray) -> str:
    return compute_digest(partition.astype(np.int32))


def _iterate_scores(
    search: Search, grid: Grid, reached_counts: set[int]
) -> Iterator[ScoredClustering]:
    """Yield every setting's score. Searches add their cluster counts to ``reached_counts``."""
    options, requested = search.options, [grid.n_clusters] if grid.n_clusters else []
    # Settings share work if they are scored together: a refit, or else a neighbour search.
    get_key = attrgetter(
        *(["use_rep", "n_top_genes"] if search.is_refitted else ["coordinates_key"])
    )
    with ProgressBar("grid search", grid.setting_count * options.n_runs, options.progress) as bar:
        for _, graphs in groupby(grid.graphs, get_key):
            settings = []
            for graph in graphs:
                if not (resolutions := grid.resolutions):
                    counts = search_resolutions(search, graph, requested[0])
                    reached_counts.update(counts)
                    resolutions = _spread_evenly(counts.index[counts == requested[0]])
                    bar.update((RESOLUTIONS_PER_GRAPH - len(resolutions)) * options.n_runs)
                settings += graph.expand_resolutions(resolutions)
            yield from score_settings(search, settings, requested, bar)


def search_resolutions(search: Search, graph: Setting, n_clusters: int) -> pd.Series:
    """Return the cluster count at each resolution that the search for ``n_clusters`` tried.

    The count is not monotonic in the resolution, so bisection could miss. Each refinement instead
    covers the whole interval in which the counts reach or cross ``n_clusters``.
    """
    counts = bracket_cluster_counts(search, graph, n_clusters, n_clusters)
    for size in _REFINEMENT_SIZES:
        at_least = np.flatnonzero(counts >= n_clusters)
        at_most = np.flatnonzero(counts <= n_clusters)
        is_unreachable = not (at_least.size and at_most.size)
        if is_unreachable or (counts == n_clusters).sum() >= RESOLUTIONS_PER_GRAPH:
            break
        low, high = counts.index[np.clip([at_least[0] - 1, at_most[-1] + 1], 0, len(counts) - 1)]
        resolutions = {round_resolution(value, 3) for value in np.geomspace(low, high, size + 2)}
        if untried := sorted(resolutions.difference(counts.index)):
            counts = pd.Series(
                counts.to_dict() | count_clusters(search, graph, untried)
            ).sort_index()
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
