"""Search the representation, ``n_pcs``, metric and k for the graph with the lowest misfit."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._core.labels import Labels
from .._core.recipe import Parameters, RepresentationShape
from .._kernels.graph import build_umap_graph
from .._kernels.misfit import ClusterConnections, Misfit
from .._kernels.neighbors import Neighbors, search_neighbors
from ..metrics._contingency import ContingencyTable
from .inputs import ClusteringInputs
from .thresholds import THRESHOLDS

_N_PCS_GRID = (10, 20, 30, 40, 50, 100)
_N_NEIGHBORS_GRID = (3, 5, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100)
_METRICS = ("euclidean", "cosine")
_RESOLUTION_FACTORS = (1.05, 1.35, 1.8, 3)
"""Typical ratios of a run's resolution to the minimum resolution that its clusters allow."""
_MIN_SCANNED_N_PCS = 5
_LARGE_N_NEIGHBORS = 40
_MAX_CACHED_SEARCHES = 8
_NOT_COORDINATES = re.compile("^_|knn|indices|distances", re.IGNORECASE)
_COMPUTED_BEFORE_CLUSTERING = re.compile("^X$|pca|harmony|lsi|svd|scvi|spectral", re.IGNORECASE)
_SAMPLED_CELL_COUNT = 2_000


class GraphSettings(NamedTuple):
    """The recipe parameters that the search varies."""

    use_rep: str
    n_pcs: int
    metric: str
    n_neighbors: int
    use_weights: bool

    @property
    def distance_key(self) -> tuple[str, int, str]:
        return self.use_rep, self.n_pcs, self.metric

    def with_value(self, name: str, value: Any) -> GraphSettings:
        return self._replace(**{name: value})


class GraphSearch:
    """A coordinate descent from ``start``, in which the parameters in ``fixed`` never change."""

    def __init__(
        self,
        inputs: ClusteringInputs,
        codes: np.ndarray,
        representations: Mapping[str, RepresentationShape],
        start: GraphSettings,
        fixed: Collection[str],
    ) -> None:
        self.representations = representations
        self._inputs, self._start, self._best, self._fixed = inputs, start, start, fixed
        self._cells = _select_search_cells(inputs, codes, start)
        self._codes = codes[self._cells]
        self._coordinates: dict[str, np.ndarray] = {}
        self._neighbors: dict[tuple[str, int, str], Neighbors] = {}
        self._misfits: dict[GraphSettings, Misfit] = {}
        self._evaluate([start])

    def search_locally(self) -> None:
        """Try each other representation and metric once, and descend from the best."""
        self._scan_representations(())
        self._vary_parameter("metric", _METRICS)
        self._run_coordinate_descent()

    def search_globally(self) -> None:
        """Scan every representation on a grid of ``n_pcs``, and descend from the best."""
        self._scan_representations(_N_PCS_GRID)
        metric = self._best.metric
        self._vary_parameter("metric", _METRICS)
        if self._best.metric != metric:
            self._scan_representations(_N_PCS_GRID)
        self._run_coordinate_descent()
        self._scan_n_pcs()
        for _ in self._iterate_until_converged():
            self._vary_pairs()
            self._run_coordinate_descent()

    def list_top_candidates(self) -> list[GraphSettings]:
        """Return the best settings, with initial values where those tie, then the other ties."""
        preferred = best = self._best
        for name in reversed(best._fields):
            initial = preferred.with_value(name, getattr(self._start, name))
            if self._is_valid(initial) and not self._is_better(
                best, initial, THRESHOLDS.weak_z_score
            ):
                preferred = initial
        top_candidates, seen = [preferred], {preferred.distance_key}
        for settings in sorted(self._misfits, key=self._compute_cost):
            is_new = settings.distance_key not in seen or settings == best != preferred
            if is_new and not self._is_better(best, settings, THRESHOLDS.z_score):
                top_candidates.append(settings)
                seen.add(settings.distance_key)
        return top_candidates[: THRESHOLDS.max_top_candidates]

    def has_tied_alternative(self, settings: GraphSettings, name: str) -> bool:
        """Return whether a graph with another value of ``name`` fits the labels about as well."""
        return any(
            not self._is_better(settings, other, THRESHOLDS.identification_z_score)
            for other in list(self._misfits)
            if getattr(other, name) != getattr(settings, name)
        )

    def is_fitted(self, settings: GraphSettings, name: str) -> bool:
        """Return whether the labels determined the value of ``name``, as opposed to the start."""
        if getattr(settings, name) != getattr(self._start, name):
            return True
        was_varied = len({getattr(other, name) for other in self._misfits}) > 1
        return was_varied and not self.has_tied_alternative(settings, name)

    def _scan_representations(self, n_pcs_grid: Collection[int]) -> None:
        best, start = self._best, self._start
        for use_rep, (width, is_ordered) in self.representations.items():
            widths = {start.n_pcs, *n_pcs_grid}
            if n_pcs_grid or not is_ordered or width < start.n_pcs:
                widths.add(width)
            self._evaluate(
                best._replace(use_rep=use_rep, n_pcs=n_pcs, use_weights=use_weights)
                for n_pcs, use_weights in product(sorted(widths), (True, False))
            )

    def _run_coordinate_descent(self) -> None:
        for _ in self._iterate_until_converged():
            self._bisect_n_pcs()
            for best in self._iterate_until_converged():
                self._vary_parameter("n_neighbors", _list_adjacent_n_neighbors(best.n_neighbors))
            self._vary_parameter("use_weights", (True, False))

    def _bisect_n_pcs(self) -> None:
        """Bisect the intervals to the nearest evaluated ``n_pcs``, or else step by 1."""
        while True:
            best = self._best
            evaluated = [
                other.n_pcs for other in self._misfits if other == best._replace(n_pcs=other.n_pcs)
            ]
            below = max(
                (n_pcs for n_pcs in evaluated if n_pcs < best.n_pcs), default=best.n_pcs - 2
            )
            above = min(
                (n_pcs for n_pcs in evaluated if n_pcs > best.n_pcs), default=best.n_pcs + 2
            )
            evaluated_count = len(self._misfits)
            self._vary_parameter(
                "n_pcs", (best.n_pcs - (best.n_pcs - below) // 2, (best.n_pcs + above) // 2)
            )
            if len(self._misfits) == evaluated_count:
                return

    def _scan_n_pcs(self) -> None:
        """Try every ``n_pcs``, nearest first, until one is a sharp minimum as the true one is.

        The minimum is shallow if k is far from the true one, so a large k is tried as well.
        """
        best = self._best
        if not any(misfit.n_boundary for misfit in self._misfits.values()):
            return
        widths = range(_MIN_SCANNED_N_PCS, self.representations[best.use_rep].width + 1)
        nearest_first = sorted(widths, key=lambda n_pcs: abs(n_pcs - best.n_pcs))
        k_values = sorted({best.n_neighbors, _LARGE_N_NEIGHBORS}, reverse=True)
        for n_pcs in nearest_first[: THRESHOLDS.max_scanned_cells // len(self._cells)]:
            if self._is_sharp_minimum():
                return
            self._evaluate(best._replace(n_pcs=n_pcs, n_neighbors=k) for k in k_values)

    def _is_sharp_minimum(self) -> bool:
        best = self._best
        adjacent = filter(
            self._is_valid, (best._replace(n_pcs=best.n_pcs + step) for step in (-1, 1))
        )
        return all(self._is_better(best, other, THRESHOLDS.z_score) for other in adjacent)

    def _vary_pairs(self) -> None:
        """Vary k together with the metric or ``n_pcs``, which may help where neither does alone."""
        best = self._best
        variants = [best._replace(metric=metric) for metric in _METRICS]
        if not self._is_sharp_minimum():
            variants += [best._replace(n_pcs=best.n_pcs + step) for step in (-2, -1, 1, 2)]
        k_values = [*_list_adjacent_n_neighbors(best.n_neighbors), best.n_neighbors]
        self._evaluate(
            variant._replace(n_neighbors=k) for variant, k in product(variants, k_values)
        )

    def _iterate_until_converged(self) -> Iterator[GraphSettings]:
        """Yield the best settings until an iteration of the caller's loop does not improve them."""
        previous = None
        while self._best != previous:
            previous = self._best
            yield previous

    def _vary_parameter(self, name: str, values: Iterable[Any]) -> None:
        self._evaluate([self._best.with_value(name, value) for value in values])

    def _evaluate(self, options: Iterable[GraphSettings]) -> None:
        for settings in filter(self._is_valid, options):
            if self._compute_cost(settings) < self._compute_cost(self._best):
                self._best = settings

    def _is_valid(self, settings: GraphSettings) -> bool:
        if settings == self._start:
            return True
        if any(
            getattr(settings, name, None) != getattr(self._start, name, None)
            for name in self._fixed
        ):
            return False
        width, is_ordered = self.representations[settings.use_rep]
        may_truncate = "n_pcs" in self._fixed or (is_ordered and settings.n_pcs >= 2)
        has_columns = settings.n_pcs == width or (may_truncate and settings.n_pcs < width)
        return has_columns and settings.n_neighbors <= len(self._cells)

    def _compute_cost(self, settings: GraphSettings) -> float:
        # With few boundary cells a large k explains any labels, so an unusual k is penalised.
        low, high = THRESHOLDS.usual_n_neighbors
        penalty = 0 if low <= settings.n_neighbors <= high else THRESHOLDS.default_preference
        return self._get_misfit(settings).smoothed_fraction + penalty

    def _is_better(self, first: GraphSettings, second: GraphSettings, z_score: float) -> bool:
        return self._get_misfit(second).exceeds(self._get_misfit(first), z_score)

    def _get_misfit(self, settings: GraphSettings) -> Misfit:
        if settings not in self._misfits:
            graph = build_umap_graph(self._get_neighbors(settings))
            connections = ClusterConnections(
                graph if settings.use_weights else graph.drop_weights(), self._codes
            )
            resolutions = [factor * connections.min_resolution for factor in _RESOLUTION_FACTORS]
            self._misfits[settings] = min(
                map(connections.compute_misfit, resolutions),
                key=lambda misfit: misfit.smoothed_fraction,
            )
        return self._misfits[settings]

    def _get_neighbors(self, settings: GraphSettings) -> Neighbors:
        use_rep, n_pcs, metric = key = settings.distance_key
        k = min(settings.n_neighbors, len(self._cells)) - 1
        if key not in self._neighbors or self._neighbors[key].indices.shape[1] < k:
            if use_rep not in self._coordinates:
                self._coordinates[use_rep] = self._inputs.read_coordinates(use_rep, None)[
                    self._cells
                ]
            coordinates = np.ascontiguousarray(self._coordinates[use_rep][:, :n_pcs])
            if len(self._neighbors) >= _MAX_CACHED_SEARCHES:
                del self._neighbors[next(iter(self._neighbors))]
            self._neighbors[key] = search_neighbors(
                coordinates, k, metric=metric, n_jobs=self._inputs.n_jobs
            )
        return Neighbors(*(np.ascontiguousarray(array[:, :k]) for array in self._neighbors[key]))


def _list_adjacent_n_neighbors(n_neighbors: int) -> list[int]:
    """Return two grid values on either side, largest first so that one search serves all."""
    below = [k for k in _N_NEIGHBORS_GRID if k < n_neighbors]
    above = [k for k in _N_NEIGHBORS_GRID if k > n_neighbors]
    return [*above[1::-1], *below[-2:]]


def _select_search_cells(
    inputs: ClusteringInputs, codes: np.ndarray, start: GraphSettings
) -> np.ndarray:
    """Return all labelled cells or, if there are many, those of a few adjacent clusters.

    Few edges leave a cluster, so whole clusters have nearly the same graph by themselves. A random
    sample would have a different graph.
    """
    cells, target_count = np.flatnonzero(codes >= 0), THRESHOLDS.search_cell_count
    if len(cells) <= 1.5 * target_count:
        return cells
    sample = np.sort(np.random.default_rng(0).choice(cells, target_count, replace=False))
    clusters, sample_codes = np.unique(codes[sample], return_inverse=True)
    if len(clusters) > target_count / 4:  # The labels are nearly unique to each cell.
        return sample
    coordinates = inputs.read_coordinates(start.use_rep, start.n_pcs)[sample]
    graph = build_umap_graph(search_neighbors(coordinates, 14, n_jobs=inputs.n_jobs))
    weights = ClusterConnections(graph, sample_codes).sum_between_clusters().toarray()
    sizes, outgoing = np.bincount(codes[cells])[clusters], weights.sum(axis=0)
    # Begin with the pair that has the most boundary for its size, and the least with others.
    exclusivity = weights / (outgoing + outgoing[:, None] - weights + 1)
    pair_scores = exclusivity * weights / (sizes + sizes[:, None])
    selected = np.zeros(len(sizes), bool)
    selected[list(np.unravel_index(pair_scores.argmax(), pair_scores.shape))] = True
    while sizes[selected].sum() < target_count and not selected.all():
        selected[np.where(selected, -1, selected @ weights / sizes).argmax()] = True
    return np.flatnonzero(np.isin(codes, clusters[selected]))


def list_searchable_representations(
    inputs: ClusteringInputs, labels: Labels, stated: Parameters
) -> dict[str, RepresentationShape]:
    """Return the stated representation, or all that may have been clustered, with PCA first."""
    if "use_rep" in stated:
        names = [stated["use_rep"].value]
    else:
        names = [
            name
            for name in inputs.clusterable_representations
            if _may_be_clustered(inputs, name, labels)
        ]
    shapes, errors = {}, []
    for name in sorted(names, key=lambda name: name not in ("X_pca", "pca")):
        try:
            if "n_pcs" in stated:
                inputs.read_coordinates(name, stated["n_pcs"].value)
            coordinates = inputs.read_coordinates(name, None)
        except ValueError as error:  # It has too few columns, or values that are not finite.
            errors.append(error)
        else:
            is_ordered = name != "X" and inputs.has_ordered_columns(name, coordinates)
            shapes[name] = RepresentationShape(coordinates.shape[1], is_ordered)
    if errors and not shapes:
        raise errors[0]
    return shapes


def _may_be_clustered(inputs: ClusteringInputs, name: str, labels: Labels) -> bool:
    """Exclude 2D embeddings, and matrices derived from the labels such as soft memberships."""
    if _NOT_COORDINATES.search(name):
        return False
    if _COMPUTED_BEFORE_CLUSTERING.search(name):
        return True
    if inputs.widths[name] <= 2:
        return False
    cells = np.flatnonzero(labels.codes >= 0)
    cells = cells[:: max(1, len(cells) // _SAMPLED_CELL_COUNT)]
    rows, codes = inputs.read_rows(name, cells), labels.codes[cells]
    if rows.shape[1] != codes.max() + 1 and rows.min() < 0:
        return True
    return not any(
        ContingencyTable(codes, columns).ari() > THRESHOLDS.max_membership_ari
        for columns in (rows.argmax(axis=1), rows.argmin(axis=1))
    )
