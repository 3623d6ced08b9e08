"""Search the representation, ``n_pcs``, metric and k for the graph with the lowest misfit."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import has_ordered_columns, sample_evenly
from .._core.recipe import Parameter, Parameters
from .._core.states import Source
from .._kernels.graph import build_umap_graph
from .._kernels.misfit import ClusterConnections, Misfit
from .._kernels.neighbors import Neighbors, search_neighbors
from ..metrics._contingency import ContingencyTable
from .context import InferenceContext
from .statistics import WEAK_Z_SCORE, Z_SCORE

IDENTIFICATION_Z_SCORE = 1.25
"""The z-score at which the labels prefer one value of a parameter to another."""
DEFAULT_PREFERENCE = 0.03
"""The advantage of defaults: in ARI between top candidates, and in misfit for a usual k."""
_N_PCS_GRID = (10, 20, 30, 40, 50, 100)
_N_NEIGHBORS_GRID = (3, 5, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100)
_USUAL_N_NEIGHBORS, _LARGE_N_NEIGHBORS = range(10, 51), 40
_METRICS = ("euclidean", "cosine")
_RESOLUTION_FACTORS = (1.05, 1.35, 1.8, 3)
"""Typical ratios of a run's resolution to the minimum resolution that its clusters allow."""
_SEARCH_CELL_COUNT = 4_000
"""The approximate number of cells on which graphs are compared."""
_MIN_SCANNED_N_PCS, _MAX_SCANNED_CELLS = 5, 200_000
"""The second limits the number of cells times the number of scanned ``n_pcs`` values."""
_MAX_TOP_CANDIDATES, _MAX_CACHED_SEARCHES = 4, 8
_NOT_COORDINATES = re.compile("^_|knn|indices|distances", re.IGNORECASE)
_COMPUTED_BEFORE_CLUSTERING = re.compile("^X$|pca|harmony|lsi|svd|scvi|spectral", re.IGNORECASE)
_MAX_MEMBERSHIP_ARI, _MEMBERSHIP_CELL_COUNT = 0.8, 2_000
"""Above this ARI between its row maxima and the labels, a matrix is derived from them."""


class RepresentationShape(NamedTuple):
    width: int
    is_ordered: bool


class GraphSettings(NamedTuple):
    """The recipe parameters that the search varies. The first three determine the distances."""

    use_rep: str
    n_pcs: int
    metric: str
    n_neighbors: int
    use_weights: bool


class GraphSearch:
    """A coordinate descent from ``start``, in which the parameters in ``fixed`` never change."""

    def __init__(
        self,
        context: InferenceContext,
        representations: Mapping[str, RepresentationShape],
        start: GraphSettings,
        fixed: Collection[str],
    ) -> None:
        self.representations, self._n_jobs = representations, context.inputs.n_jobs
        self._start, self._best, self._fixed = start, start, set(fixed).intersection(start._fields)
        cells = _select_search_cells(context, start)
        self._codes = context.labels.codes[cells]
        self._read_rows = cache(lambda name: context.inputs.read_coordinates(name, None)[cells])
        self._neighbors: dict[tuple[str, int, str], Neighbors] = {}
        self._misfits: dict[GraphSettings, Misfit] = {}
        self._get_misfit(start)

    def search_locally(self) -> None:
        """Try each other representation and metric once, and descend from the best."""
        self._scan_representations(())
        self._vary(self._best, metric=_METRICS)
        self._run_coordinate_descent()

    def search_globally(self) -> None:
        """Scan every representation on a grid of ``n_pcs``, and descend from the best."""
        self._scan_representations(_N_PCS_GRID)
        self._vary(previous := self._best, metric=_METRICS)
        if self._best != previous:
            self._scan_representations(_N_PCS_GRID)
        self._run_coordinate_descent()
        self._scan_n_pcs()
        # Varying k together with the metric or n_pcs may help where neither does alone.
        for best in self._iterate_until_converged():
            steps = () if self._is_sharp_minimum() else (-2, -1, 1, 2)
            k_values = [*_list_adjacent_n_neighbors(best.n_neighbors), best.n_neighbors]
            self._vary(best, metric=_METRICS, n_neighbors=k_values)
            self._vary(best, n_pcs=[best.n_pcs + step for step in steps], n_neighbors=k_values)
            self._run_coordinate_descent()

    def list_top_parameters(self) -> list[Parameters]:
        """Return the best settings, with initial values where those tie, then the other ties."""
        preferred = best = self._best
        for name, value in reversed(self._start._asdict().items()):
            initial = preferred._replace(**{name: value})
            if self._is_valid(initial) and not self._is_better(best, initial, WEAK_Z_SCORE):
                preferred = initial
        top = [preferred]
        for settings in sorted(self._misfits, key=self._compute_cost):
            is_new = (
                all(settings[:3] != other[:3] for other in top) or settings == best != preferred
            )
            if is_new and not self._is_better(best, settings, Z_SCORE):
                top.append(settings)
        return [
            {name: self._get_parameter(settings, name) for name in settings._fields}
            for settings in top[:_MAX_TOP_CANDIDATES]
        ]

    def has_tied_alternative(self, settings: GraphSettings, name: str) -> bool:
        """Return whether a graph with another value of ``name`` fits the labels about as well."""
        return any(
            not self._is_better(settings, other, IDENTIFICATION_Z_SCORE)
            for other in list(self._misfits)
            if getattr(other, name) != getattr(settings, name)
        )

    def _get_parameter(self, settings: GraphSettings, name: str) -> Parameter:
        """Return the value of ``name``, as fitted if the labels, not the start, determined it."""
        value = getattr(settings, name)
        was_varied = any(getattr(other, name) != value for other in self._misfits)
        is_identified = was_varied and not self.has_tied_alternative(settings, name)
        is_fitted = is_identified or value != getattr(self._start, name)
        return Parameter(value, Source.FITTED if is_fitted else Source.ASSUMED)

    def _scan_representations(self, n_pcs_grid: Collection[int]) -> None:
        best, start = self._best, self._start
        for use_rep, (width, is_ordered) in self.representations.items():
            widths = {start.n_pcs, *n_pcs_grid}
            if n_pcs_grid or not is_ordered or width < start.n_pcs:
                widths.add(width)
            self._vary(best, use_rep=[use_rep], n_pcs=sorted(widths), use_weights=(True, False))

    def _run_coordinate_descent(self) -> None:
        for _ in self._iterate_until_converged():
            self._bisect_n_pcs()
            for best in self._iterate_until_converged():
                self._vary(best, n_neighbors=_list_adjacent_n_neighbors(best.n_neighbors))
            self._vary(self._best, use_weights=(True, False))

    def _bisect_n_pcs(self) -> None:
        """Bisect the intervals to the nearest evaluated ``n_pcs``, or else step by 1."""
        evaluated_count = 0
        while evaluated_count < len(self._misfits):
            best, evaluated_count = self._best, len(self._misfits)
            offsets = [
                other.n_pcs - best.n_pcs
                for other in self._misfits
                if other == best._replace(n_pcs=other.n_pcs)
            ]
            below = min((-offset for offset in offsets if offset < 0), default=2)
            above = min((offset for offset in offsets if offset > 0), default=2)
            self._vary(best, n_pcs=(best.n_pcs - below // 2, best.n_pcs + above // 2))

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
        for n_pcs in nearest_first[: _MAX_SCANNED_CELLS // len(self._codes)]:
            if self._is_sharp_minimum():
                return
            self._vary(best, n_pcs=[n_pcs], n_neighbors=k_values)

    def _is_sharp_minimum(self) -> bool:
        best = self._best
        adjacent = (best._replace(n_pcs=best.n_pcs + step) for step in (-1, 1))
        return all(
            self._is_better(best, other, Z_SCORE) for other in filter(self._is_valid, adjacent)
        )

    def _iterate_until_converged(self) -> Iterator[GraphSettings]:
        """Yield the best settings until an iteration of the caller's loop does not improve them."""
        previous = None
        while self._best != previous:
            previous = self._best
            yield previous

    def _vary(self, base: GraphSettings, **values: Iterable[Any]) -> None:
        """Evaluate ``base`` with each valid combination of ``values``, and keep the best."""
        for combination in product(*values.values()):
            settings = base._replace(**dict(zip(values, combination, strict=True)))
            if self._is_valid(settings):
                self._best = min(self._best, settings, key=self._compute_cost)

    def _is_valid(self, settings: GraphSettings) -> bool:
        if settings == self._start:
            return True
        if any(getattr(settings, name) != getattr(self._start, name) for name in self._fixed):
            return False
        width, is_ordered = self.representations[settings.use_rep]
        may_truncate = "n_pcs" in self._fixed or (is_ordered and settings.n_pcs >= 2)
        has_columns = settings.n_pcs == width or (may_truncate and settings.n_pcs < width)
        return has_columns and settings.n_neighbors <= len(self._codes)

    def _compute_cost(self, settings: GraphSettings) -> float:
        # With few boundary cells a large k explains any labels, so an unusual k is penalised.
        penalty = 0 if settings.n_neighbors in _USUAL_N_NEIGHBORS else DEFAULT_PREFERENCE
        return self._get_misfit(settings).smoothed_fraction + penalty

    def _is_better(self, first: GraphSettings, second: GraphSettings, z_score: float) -> bool:
        return self._get_misfit(second).exceeds(self._get_misfit(first), z_score)

    def _get_misfit(self, settings: GraphSettings) -> Misfit:
        if settings not in self._misfits:
            graph = build_umap_graph(self._get_neighbors(settings))
            graph = graph if settings.use_weights else graph.drop_weights()
            connections = ClusterConnections(graph, self._codes)
            resolutions = [factor * connections.min_resolution for factor in _RESOLUTION_FACTORS]
            misfits = map(connections.compute_misfit, resolutions)
            self._misfits[settings] = min(misfits, key=lambda misfit: misfit.smoothed_fraction)
        return self._misfits[settings]

    def _get_neighbors(self, settings: GraphSettings) -> Neighbors:
        use_rep, n_pcs, metric = key = settings[:3]
        k = min(settings.n_neighbors, len(self._codes)) - 1
        if key not in self._neighbors or self._neighbors[key].indices.shape[1] < k:
            if len(self._neighbors) >= _MAX_CACHED_SEARCHES:
                del self._neighbors[next(iter(self._neighbors))]
            rows = np.ascontiguousarray(self._read_rows(use_rep)[:, :n_pcs])
            self._neighbors[key] = search_neighbors(rows, k, metric=metric, n_jobs=self._n_jobs)
        return Neighbors(*(np.ascontiguousarray(array[:, :k]) for array in self._neighbors[key]))


def _list_adjacent_n_neighbors(n_neighbors: int) -> list[int]:
    """Return two grid values on either side, largest first so that one search serves all."""
    below = [k for k in _N_NEIGHBORS_GRID if k < n_neighbors]
    above = [k for k in _N_NEIGHBORS_GRID if k > n_neighbors]
    return [*above[1::-1], *below[-2:]]


def _select_search_cells(context: InferenceContext, start: GraphSettings) -> np.ndarray:
    """Return all labelled cells or, if there are many, those of a few adjacent clusters.

    Few edges leave a cluster, so whole clusters have nearly the same graph by themselves. A random
    sample would have a different graph.
    """
    inputs, codes = context.inputs, context.labels.codes
    if len(cells := np.flatnonzero(codes >= 0)) <= 1.5 * _SEARCH_CELL_COUNT:
        return cells
    sample = np.sort(np.random.default_rng(0).choice(cells, _SEARCH_CELL_COUNT, replace=False))
    clusters, sample_codes = np.unique(codes[sample], return_inverse=True)
    if len(clusters) > _SEARCH_CELL_COUNT / 4:  # The labels are nearly unique to each cell.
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
    while sizes[selected].sum() < _SEARCH_CELL_COUNT and not selected.all():
        selected[np.where(selected, -1, selected @ weights / sizes).argmax()] = True
    return np.flatnonzero(np.isin(codes, clusters[selected]))


def list_searchable_representations(context: InferenceContext) -> dict[str, RepresentationShape]:
    """Return the stated representation, or all that may have been clustered, with PCA first."""
    inputs, stated = context.inputs, context.stated
    if "use_rep" in stated:
        names = [stated["use_rep"].value]
    else:
        names = list(
            filter(partial(_may_be_clustered, context), inputs.clusterable_representations)
        )
    shapes, errors = {}, []
    for name in sorted(names, key=lambda name: name not in ("X_pca", "pca")):
        try:
            if "n_pcs" in stated:
                inputs.read_coordinates(name, stated["n_pcs"].value)
            coordinates = inputs.read_coordinates(name, None)
        except ValueError as error:  # It has too few columns, or values that are not finite.
            errors.append(error)
        else:
            is_ordered = name != "X" and has_ordered_columns(name, coordinates)
            shapes[name] = RepresentationShape(coordinates.shape[1], is_ordered)
    if errors and not shapes:
        raise errors[0]
    return shapes


def _may_be_clustered(context: InferenceContext, name: str) -> bool:
    """Exclude 2D embeddings, and matrices derived from the labels such as soft memberships."""
    if _NOT_COORDINATES.search(name):
        return False
    if _COMPUTED_BEFORE_CLUSTERING.search(name):
        return True
    if context.inputs.widths[name] <= 2:
        return False
    cells = sample_evenly(np.flatnonzero(context.labels.codes >= 0), _MEMBERSHIP_CELL_COUNT)
    rows, codes = context.inputs.read_rows(name, cells), context.labels.codes[cells]
    if rows.shape[1] != codes.max() + 1 and rows.min() < 0:
        return True
    extremes = (rows.argmax(axis=1), rows.argmin(axis=1))
    return all(
        ContingencyTable(codes, columns).ari() <= _MAX_MEMBERSHIP_ARI for columns in extremes
    )
