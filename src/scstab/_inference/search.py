"""Search the registered stage types for the stages between one input and the stored PCA.

The genes are held at the stored list, so a candidate costs one projection on the loadings. Each
combination of the stages up to the gene selection is a start. From there the search takes any
change that lowers the error: another candidate of a later type, another order, or a fit of the
free parameters.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import permutations, takewhile

import numpy as np

from .._core.errors import UnsupportedError
from .._core.states import Source
from ..stages import PCA, Cells, Evidence, SelectGenes, Stage
from ..stages._base import STAGE_TYPES
from ..stages._evidence import iterate_roundings
from .components import ROUNDING_ERROR, StoredComponents

type Stages = tuple[Stage, ...]

_MIN_GAIN = 0.98
"""A change is kept if it multiplies the error by less than this."""
_MAX_FIT_STEPS, _FIT_INCREMENT = 12, 1e-2
_FITTED_CANDIDATE_COUNT = 3
_APPROXIMATION_MARGIN = 1.3
_RESOLUTION = 1.005
"""A fitted value is identified if this factor on it breaks the match."""
_REFINED_START_COUNT, _MAX_REFINED_ERROR = 2, 0.7


class StageSearch:
    def __init__(self, cells: Cells, components: StoredComponents, evidence: Evidence) -> None:
        self.cells, self.components, self.evidence = cells, components, evidence
        self._errors: dict[Stages, float] = {}
        self._outputs: list[tuple[Stage, Cells]] = []
        types = (x for x in STAGE_TYPES.values() if 0 < getattr(x, "position", 0) < PCA.position)
        self._types = sorted(types, key=lambda stage_type: stage_type.position)

    def find_stages(self) -> Stages:
        """Return the stages with the lowest error that the search reaches."""
        early_types = [x for x in self._types if x.position <= SelectGenes.position]
        starts = self._iterate_starts((), early_types)
        results: list[Stages] = []
        for _, start in sorted(starts, key=lambda item: item[0][::-1]):
            best = min(results, key=self.compute_error, default=start)
            if len(results) >= _REFINED_START_COUNT:  # an unusual start must fit the later stages
                start += tuple(x for x in best if x.position > SelectGenes.position)
                if self.compute_error(start) > _APPROXIMATION_MARGIN * self.compute_error(best):
                    continue
            results.append(self._descend(start))
            if self.is_match(results[-1]):
                return results[-1]
        # Before a fit, the error of the usual stages may exceed that of wrong ones.
        nearest = sorted(results, key=self.compute_error)[:_REFINED_START_COUNT]
        refined = map(self._refine, dict.fromkeys(results[:_REFINED_START_COUNT] + nearest))
        return self._select_best(nearest[0], refined)

    def _iterate_starts(
        self, stages: Stages, types: list[type[Stage]]
    ) -> Iterator[tuple[tuple[int, ...], Stages]]:
        """Yield each combination of candidates for ``types``, after the rank of each choice."""
        if not types:
            yield (), stages
            return
        choices: list[Stages] = [(x,) for x in types[0].infer(self.evidence, self.apply(stages))]
        if types[0] is not SelectGenes:  # values that are not counts are first taken as they are
            choices.insert(len(choices) if self.cells.has_counts else 0, ())
        for rank, choice in enumerate(choices):
            for ranks, start in self._iterate_starts(stages + choice, types[1:]):
                yield (rank, *ranks), start

    def _descend(self, stages: Stages) -> Stages:
        later_types = [x for x in self._types if x.position > SelectGenes.position]
        previous = None
        while stages != previous and math.isfinite(self.compute_error(stages)):
            previous = stages
            for stage_type in reversed(later_types):
                stages = self._select_best(stages, self._iterate_alternatives(stages, stage_type))
        return stages

    def _refine(self, stages: Stages) -> Stages:
        previous = None
        while stages != previous and self.compute_error(stages) < _MAX_REFINED_ERROR:
            previous = stages
            reordered = self._select_best(stages, _iterate_orders(stages))
            fits = (
                fit for x in dict.fromkeys((stages, reordered)) for fit in self._iterate_fits(x)
            )
            stages = self._descend(self._select_best(reordered, fits))
        return stages

    def list_equivalents(self, stages: Stages) -> list[Stages]:
        """Return the candidates whose error is near that of ``stages``, the simplest first."""
        limit = _APPROXIMATION_MARGIN * self.compute_error(stages)
        return sorted((x for x, error in self._errors.items() if error <= limit), key=len)

    def is_match(self, stages: Stages) -> bool:
        return self.compute_error(stages) <= ROUNDING_ERROR

    def compute_error(self, stages: Stages) -> float:
        if stages not in self._errors:
            error = float(np.linalg.norm(self._compute_residuals(stages)))
            self._errors[stages] = error if math.isfinite(error) else math.inf
        return self._errors[stages]

    def apply(self, stages: Stages) -> Cells:
        """Return the output of ``stages``. A prefix that the previous call shared is reused."""
        pairs = zip(stages, self._outputs, strict=False)
        shared_count = len(list(takewhile(lambda pair: pair[0] == pair[1][0], pairs)))
        cells = self._outputs[shared_count - 1][1] if shared_count else self.cells
        for index, stage in enumerate(stages[shared_count:], shared_count):
            del self._outputs[index:]
            cells = stage.apply(cells)
            if isinstance(stage, SelectGenes):
                cells = cells.replace(expression=cells.get_expression().evaluate())
            self._outputs.append((stage, cells))
        return cells

    def assign_sources(self, stages: Stages) -> Stages:
        """Return the simplest equivalent of a match, with what the data say of each parameter."""
        rivals: dict[type[Stage], list[Stage]] = {}
        for stage_type in reversed(list(map(type, stages))):
            matches = list(filter(self.is_match, self._iterate_alternatives(stages, stage_type)))
            stages = min([*matches, stages], key=len)
            rivals[stage_type] = [x for match in matches for x in match if type(x) is stage_type]
        described = []
        for index, stage in enumerate(stages):
            sources = dict.fromkeys(stage.parameters, Source.INFERRED) | dict(stage.sources)
            for name, value in stage.parameters.items():
                if any(getattr(rival, name) != value for rival in rivals[type(stage)]):
                    sources[name] = Source.ASSUMED
                elif (index, name) in _list_free_parameters(stages):
                    changed = _set_values(stages, {(index, name): value * _RESOLUTION})
                    sources[name] = Source.FITTED if self.is_match(changed) else Source.INFERRED
            described.append(replace(stage, sources=sources))
        return tuple(described)

    def _compute_residuals(self, stages: Stages) -> np.ndarray:
        try:
            return self.components.compute_residuals(self.apply(stages))
        except UnsupportedError:
            return np.array([np.inf])

    def _select_best(self, stages: Stages, candidates: Iterator[Stages]) -> Stages:
        """``candidates`` is not advanced after a match."""
        while not self.is_match(stages) and (candidate := next(candidates, None)) is not None:
            if self.compute_error(candidate) < _MIN_GAIN * self.compute_error(stages):
                stages = candidate
        return stages

    def _iterate_alternatives(self, stages: Stages, stage_type: type[Stage]) -> Iterator[Stages]:
        """Yield ``stages`` without the stage of this type, and with each of its candidates."""
        others = tuple(stage for stage in stages if type(stage) is not stage_type)
        if len(others) < len(stages):
            index = list(map(type, stages)).index(stage_type)
        else:
            index = sum(stage.position <= stage_type.position for stage in stages)
        if stage_type is not SelectGenes:
            yield others
        for candidate in stage_type.infer(self.evidence, self.apply(stages[:index])):
            changed = (*others[:index], candidate, *others[index:])
            yield changed
            if len(others) < len(stages):  # a variant may keep the values that were fitted
                keys = set(_list_free_parameters(stages)) & set(_list_free_parameters(changed))
                yield _set_values(changed, {key: getattr(stages[key[0]], key[1]) for key in keys})

    def _iterate_fits(self, stages: Stages) -> Iterator[Stages]:
        """Yield fits of ``stages`` and of its nearest alternatives."""
        candidates = [stages]
        for stage_type in self._types:
            if stage_type.position > SelectGenes.position:
                candidates += self._iterate_alternatives(stages, stage_type)
        initial: dict[str, Stages] = {}  # candidates with the same error are equivalent
        for candidate in sorted(filter(_list_free_parameters, candidates), key=self.compute_error):
            initial.setdefault(f"{self.compute_error(candidate):.4g}", candidate)
        return map(self._fit_parameters, list(initial.values())[:_FITTED_CANDIDATE_COUNT])

    def _fit_parameters(self, stages: Stages) -> Stages:
        """Fit the logarithms of the free parameters by Gauss-Newton, and round them."""
        keys = _list_free_parameters(stages)

        def build_stages(logarithms: np.ndarray) -> Stages:
            return _set_values(stages, dict(zip(keys, np.exp(logarithms).tolist(), strict=True)))

        logarithms = np.log([getattr(stages[index], name) for index, name in keys])
        best, lowest_error = stages, math.inf
        for _ in range(_MAX_FIT_STEPS):
            residuals = self._compute_residuals(build_stages(logarithms))
            error = float(np.linalg.norm(residuals))
            if not error < _MIN_GAIN * lowest_error:
                break
            best, lowest_error = build_stages(logarithms), error
            shifted = logarithms + _FIT_INCREMENT * np.eye(len(keys))
            columns = [self._compute_residuals(build_stages(row)) for row in shifted]
            if error < ROUNDING_ERROR / 10 or any(x.shape != residuals.shape for x in columns):
                break
            jacobian = np.nan_to_num(np.column_stack(columns) - residuals[:, None])
            jacobian[:, np.linalg.norm(jacobian, axis=0) < 1e-6] = 0  # only rounding errors
            update = np.linalg.lstsq(jacobian / _FIT_INCREMENT, -residuals)[0]
            logarithms = logarithms + np.clip(update, -2, 2)
        for index, name in keys:
            values = iterate_roundings(getattr(best[index], name))
            roundings = [_set_values(best, {(index, name): value}) for value in values]
            limit = max(ROUNDING_ERROR, lowest_error / _MIN_GAIN)
            best = next((x for x in roundings if self.compute_error(x) <= limit), best)
        return best


def mark_fitted[StageType: Stage](
    stage: StageType, names: Iterable[str] | None = None
) -> StageType:
    """Mark ``names``, or every parameter, as fitted if it is set or reported, else as inferred."""
    inferred = replace(
        stage, sources=dict.fromkeys(stage.parameters, Source.INFERRED) | dict(stage.sources)
    )
    sources = dict(inferred.sources)
    for name in stage.parameters if names is None else names:
        marked = replace(inferred, sources={**inferred.sources, name: Source.FITTED})
        is_set = getattr(stage, name) != getattr(type(stage), name, None)
        if sources[name] == Source.INFERRED and (
            is_set or marked.list_recipe_rows() != inferred.list_recipe_rows()
        ):
            sources[name] = Source.FITTED
    return replace(stage, sources=sources)


def _iterate_orders(stages: Stages) -> Iterator[Stages]:
    """Yield ``stages`` with one stage at another index."""
    for source, target in permutations(range(len(stages)), 2):
        # A normalisation and a transform keep their order, and precede the corrections.
        passed = stages[min(source, target) : max(source, target) + 1]
        is_early = any(stage.position < SelectGenes.position for stage in passed)
        if isinstance(stages[source], SelectGenes) or not is_early:
            others = stages[:source] + stages[source + 1 :]
            yield (*others[:target], stages[source], *others[target:])


def _list_free_parameters(stages: Stages) -> list[tuple[int, str]]:
    return [
        (index, name)
        for index, stage in enumerate(stages)
        for name, value in stage.parameters.items()
        if stage.get_source(name) == Source.FITTED and isinstance(value, float) and value > 0
    ]


def _set_values(stages: Stages, values: dict[tuple[int, str], float]) -> Stages:
    changed = list(stages)
    for (index, name), value in values.items():
        changed[index] = replace(changed[index], **{name: value})  # type: ignore[arg-type]
    return tuple(changed)
