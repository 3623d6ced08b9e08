"""Infer the stages that produced a representation, and check stated ones against it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.states import Source
from .._core.threads import SERIAL_BLAS
from ..stages import (
    PCA,
    Cells,
    Evidence,
    Harmony,
    Input,
    Normalize,
    Scale,
    SelectGenes,
    Stage,
)
from ..stages._base import STAGE_TYPES
from ..stages._gene_selection import ALL_GENES
from ..stages._pipeline import Pipeline
from .components import ROUNDING_ERROR, ConfirmedPCA, StoredComponents, has_uncorrelated_columns
from .gene_rules import GeneRule, infer_gene_rule
from .harmony import check_harmony, infer_harmony
from .search import Stages, StageSearch, mark_fitted
from .stored import PCARecord, StoredData, iterate_inputs, load_cells

_MAX_APPROXIMATION_ERROR = 0.2
"""The error of the components after a randomized solver, or after cells were removed."""
_MAX_DENSE_ENTRIES = 500_000_000
_PROJECTION_COUNT = 4


class Inference(NamedTuple):
    pipeline: Pipeline
    """It is empty if no stage can be rerun."""
    fixed_reason: str
    """Why earlier steps or the genes are fixed, to follow "because"."""
    is_exact: bool
    """Whether a replay reproduces the stored coordinates to rounding."""


class _Candidate(NamedTuple):
    source: Input
    search: StageSearch
    stages: Stages

    @property
    def error(self) -> float:
        return self.search.compute_error(self.stages)


@contextmanager
def _try_candidates() -> Iterator[None]:
    """A wrong candidate may overflow or divide by zero, which only makes its error infinite."""
    with SERIAL_BLAS, np.errstate(all="ignore"):
        yield


@_try_candidates()
def infer_preprocessing(
    stored: StoredData,
    use_rep: str,
    n_pcs: int | None = None,
    *,
    batch: Sequence[str] = (),
    n_jobs: int | None = None,
) -> Inference:
    """Return the longest pipeline that reproduces the first ``n_pcs`` columns of ``use_rep``.

    ``batch`` states the columns of Harmony.
    """
    if use_rep not in stored.widths:
        return Inference(Pipeline(), "the graph was built directly on .X", False)
    key, components = _find_uncorrected(stored, use_rep)
    if components is not None:
        corrected = stored.read_coordinates(use_rep)
        correction = _infer_correction(stored, components, corrected, batch, n_jobs)
        if isinstance(correction, Harmony) and key != use_rep:
            sources = {**correction.sources, "uncorrected": Source.INFERRED}
            correction = replace(correction, uncorrected=key, sources=sources)
        if correction is not None:
            pipeline, reason, is_exact = _infer_pca(stored, key, components)
            if pipeline or key != use_rep:
                pipeline = pipeline or Pipeline(input=Input(f"obsm.{key}"))
                pipeline |= Pipeline(**{correction.name: correction})
                return Inference(pipeline, reason, is_exact and not correction.is_random)
        if key == use_rep:
            reason = f"{key!r} was overwritten, and not by a Harmony that scstab can reproduce"
            return Inference(Pipeline(), reason, False)
    elif batch:
        raise ValueError(
            f"batch= names the batches of Harmony, but {use_rep!r} is not a correction of stored "
            "principal components. Omit batch=, or store the uncorrected coordinates too."
        )
    return _infer_pca(stored, use_rep, _read_components(stored, use_rep, n_pcs))


def _read_components(stored: StoredData, key: str, count: int | None) -> StoredComponents:
    coordinates = stored.read_coordinates(key)[:, :count]
    return StoredComponents(coordinates, stored.widths[key], stored.read_pca_record(key))


def _find_uncorrected(stored: StoredData, use_rep: str) -> tuple[str, StoredComponents | None]:
    """Return the components that ``use_rep`` may have corrected, after the key of their record."""
    corrected, distances = stored.read_coordinates(use_rep), {}
    if has_uncorrelated_columns(corrected):
        return use_rep, None
    for name, width in stored.widths.items():
        if name != use_rep and width >= corrected.shape[1]:
            candidate = stored.read_coordinates(name)[:, : corrected.shape[1]]
            distance = float(np.linalg.norm(corrected - candidate))
            if 0 < distance < np.linalg.norm(candidate - candidate.mean(axis=0)):
                # Principal components take precedence over another correction of them.
                distances[name] = (not has_uncorrelated_columns(candidate), distance)
    own = _read_components(stored, use_rep, None)
    key = min(distances, key=distances.__getitem__, default=None)
    if key is not None and (own.record.loadings is None or not distances[key][0]):
        return key, _read_components(stored, key, corrected.shape[1])
    if own.record.loadings is None or own.record.variances is None:
        return use_rep, None
    return use_rep, _recover_components(stored, own)


def _recover_components(stored: StoredData, own: StoredComponents) -> StoredComponents | None:
    """Return the components that the loadings give, if others have been written over them."""
    # A matrix with negative values may be the input of PCA, which needs no search.
    inputs = sorted(
        iterate_inputs(stored), key=lambda x: stored.matrices[x.slot].sample is not None
    )
    candidates = []
    for candidate in _iterate_candidates(stored, replace(own, is_overwritten=True), inputs):
        candidates.append(candidate)
        is_near = candidate.source.counts and candidate.error <= _MAX_APPROXIMATION_ERROR
        if candidate.error <= ROUNDING_ERROR or is_near:
            break
    best = min(candidates, key=lambda candidate: candidate.error, default=None)
    if best is None or best.error > _MAX_APPROXIMATION_ERROR:
        return None
    is_estimated = best.error > ROUNDING_ERROR
    cells = best.search.apply(
        best.search.list_equivalents(best.stages)[0] if is_estimated else best.stages
    )
    max_error = _MAX_APPROXIMATION_ERROR if is_estimated else ROUNDING_ERROR
    if np.linalg.norm(own.compute_residuals(cells)) <= max_error:
        return None
    projection = own.project(cells)
    projection = (projection - projection.mean(axis=0, dtype=float)).astype(np.float32)
    return replace(own, coordinates=projection, is_estimated=is_estimated)


def _infer_correction(
    stored: StoredData,
    components: StoredComponents,
    corrected: np.ndarray,
    batch: Sequence[str],
    n_jobs: int | None,
) -> Stage | None:
    """Return the stage after PCA that gives ``corrected``."""
    evidence = replace(_build_evidence(stored, components), coordinates=corrected)
    cells = Cells(np.arange(len(corrected)), evidence.obs, components.coordinates)
    for stage_type in () if batch else STAGE_TYPES.values():
        if PCA.position < getattr(stage_type, "position", 0) <= Harmony.position:
            for stage in stage_type.infer(evidence, cells):
                error = np.linalg.norm(stage.apply(cells).coordinates - corrected)
                if error <= ROUNDING_ERROR * np.linalg.norm(corrected):
                    sources = dict.fromkeys(stage.parameters, Source.INFERRED)
                    return replace(stage, sources=sources | dict(stage.sources))
    obs = evidence.obs if batch else evidence.obs[list(evidence.batch_columns)]
    return infer_harmony(components.coordinates, corrected, obs, batch, n_jobs)


def _build_evidence(stored: StoredData, components: StoredComponents) -> Evidence:
    obs = stored.read_obs()
    is_usable = ~obs.columns.duplicated() & np.array([isinstance(x, str) for x in obs], bool)
    return Evidence(
        obs.iloc[stored.rows, is_usable],
        stored.uns,
        components.coordinates,
        components.project,
        log_base=stored.log_base,
        hvg_flavor=stored.hvg_flavor,
        hvg_batch_count=stored.hvg_batch_count,
    )


def _load_reference_cells(stored: StoredData, pipeline: Pipeline) -> Cells:
    """Return the cells of the stored coordinates, with every column of ``.obs``."""
    cell_mask = np.isin(np.arange(stored.cell_count), stored.rows)
    return load_cells(stored, pipeline).replace(obs=stored.read_obs()).select(cell_mask)


def _iterate_candidates(
    stored: StoredData, components: StoredComponents, inputs: Sequence[Input]
) -> Iterator[_Candidate]:
    """Yield the best stages after each input that has the genes of the PCA."""
    evidence, record = _build_evidence(stored, components), components.record
    lists = stored.read_gene_lists()
    names = [record.gene_list]
    if record.loadings is None:
        names = list(dict.fromkeys([*names, ALL_GENES, *lists]))
    elif (genes := lists.get(record.gene_list)) is not None:  # a column prints more clearly
        names = [next(name for name in lists if np.array_equal(lists[name], genes))]
    for source in inputs:
        try:
            cells = _load_reference_cells(stored, Pipeline(input=source))
        except ValueError:  # only the leading cells could be inverted
            continue
        assert cells.var is not None
        if gene_lists := tuple(x for x in names if x in cells.var and cells.var[x].sum() > 1):
            inverted = (source.invert, source.base)
            known = replace(evidence, gene_lists=gene_lists, inverted=inverted)
            search = StageSearch(cells, components, known)
            yield _Candidate(source, search, search.find_stages())


def _infer_pca(stored: StoredData, key: str, components: StoredComponents) -> Inference:
    """Return the stages from the earliest stored values to ``components``."""
    is_modified, record = components.is_modified, components.record
    reason = f"no stored expression matrix reproduces {key!r}"
    if is_modified:
        reason = f"{key!r} has been subset or modified since its PCA"
    if not stored.matrices:
        return Inference(Pipeline(), "the object stores no expression values", False)
    if record.loadings is None and is_modified:
        if record.zero_center is None:
            reason = (
                f"{key!r} is neither a PCA of these cells nor a Harmony correction that scstab "
                "can reproduce"
            )
        return Inference(Pipeline(), reason, False)
    nearest = None
    for candidate in _iterate_candidates(stored, components, list(iterate_inputs(stored))):
        is_near = ROUNDING_ERROR < candidate.error <= _MAX_APPROXIMATION_ERROR
        if is_near and not is_modified and record.loadings is not None:
            candidate = _retry_as_randomized(candidate)
        source, search, stages = candidate
        if candidate.error <= ROUNDING_ERROR:
            stages = search.assign_sources(stages)
            if (pca := components.confirm(search.apply(stages))) is None:
                reason = f"{key!r} does not have the leading components of its input, in order"
                break
            if nearest is None or search.cells.has_counts:
                return _complete_pipeline(stored, candidate._replace(stages=stages), pca)
            break
        if components.has_removed_cells and candidate.error <= _MAX_APPROXIMATION_ERROR:
            nearest = nearest or candidate._replace(stages=search.list_equivalents(stages)[0])
            if source.counts:  # the stored normalisation is the one that was used
                break
    if nearest and (
        pca := components.confirm(nearest.search.apply(nearest.stages), is_approximate=True)
    ):
        return _complete_pipeline(stored, nearest, pca)
    return Inference(Pipeline(), reason, False)


def _retry_as_randomized(candidate: _Candidate) -> _Candidate:
    """Return a near candidate that matches within a randomized solver's tolerance, if any does."""
    source, search, stages = candidate
    components = replace(search.components, is_randomized=True)
    tolerant = StageSearch(search.cells, components, search.evidence)
    match = next(filter(tolerant.is_match, search.list_equivalents(stages)), None)
    return candidate if match is None else _Candidate(source, tolerant, match)


def _complete_pipeline(stored: StoredData, candidate: _Candidate, pca: ConfirmedPCA) -> Inference:
    source, search, _ = candidate
    stages, reason = _replace_gene_list(stored, candidate, has_removed_cells=pca.has_removed_cells)
    if not search.cells.has_counts:
        reason = "no stored counts reproduce the input of PCA"
    if isinstance(source.counts, str) and Normalize(size_factors=True) not in stages:
        source = Input(source.counts)
    source = replace(source, sources=dict.fromkeys(source.parameters, Source.INFERRED))
    stages = (source, *stages, pca.stage)
    if pca.has_removed_cells:  # the user's stages had other cells, so no replay confirms them
        stages = (source, *map(mark_fitted, stages[1:-1]), pca.stage)
    return Inference(Pipeline(**{stage.name: stage for stage in stages}), reason, pca.is_exact)


def _replace_gene_list(
    stored: StoredData, candidate: _Candidate, *, has_removed_cells: bool
) -> tuple[Stages, str]:
    """Return the stages with a rule for their genes, or with the reason why the list is fixed."""
    _, search, stages = candidate
    index = next(index for index, x in enumerate(stages) if isinstance(x, SelectGenes))
    fixed, others = stages[index], stages[:index] + stages[index + 1 :]
    assert isinstance(fixed, SelectGenes)
    expected, values = fixed.compute_mask(search.cells), search.cells.get_expression()
    is_constant = values.compute_moments()[1] == 0  # their loadings are zero
    if (expected | is_constant).all():
        variable = stored.read_gene_lists().get("var.highly_variable")
        is_subset = variable is not None and variable.all()
        return others, "the object stores only the selected genes" if is_subset else ""
    rules: dict[int, GeneRule] = {}
    for other_index in _list_selection_indices(others, index, values.shape):
        cells = search.apply(others[:other_index])
        if len(cells.var_names) == len(expected):
            rule = infer_gene_rule(
                search.evidence, cells, expected, is_constant, has_removed_cells=has_removed_cells
            )
            rules |= {other_index: rule} if rule else {}
            if rule and (rule.edit_count == 0 or has_removed_cells):
                break
    for other_index in sorted(rules, key=lambda key: rules[key].cost):
        for subset in (True, False):
            before, after = others[:other_index], others[other_index:]
            moved = (*before, replace(fixed, subset=subset), *after)
            if search.compute_error(moved) <= candidate.error + ROUNDING_ERROR:
                return (*before, replace(rules[other_index].stage, subset=subset), *after), ""
    return stages, "no rule of sc.pp.highly_variable_genes gives the genes of the PCA"


def _list_selection_indices(others: Stages, index: int, shape: tuple[int, int]) -> list[int]:
    """Return the indices at which genes may have been scored, nearest to ``index`` first."""
    last = next((i for i, stage in enumerate(others) if isinstance(stage, Scale)), len(others))
    usual = sum(stage.position < SelectGenes.position for stage in others)
    if shape[0] * shape[1] > _MAX_DENSE_ENTRIES:  # scoring after a correction is dense
        last = usual
    return sorted({min(index, last), *range(min(1, usual), last + 1)}, key=lambda x: abs(x - index))


@_try_candidates()
def check_preprocessing(
    stored: StoredData,
    pipeline: Pipeline,
    use_rep: str,
    n_pcs: int | None = None,
    n_jobs: int | None = None,
) -> Inference:
    """Replay a stated pipeline, and raise if a stage contradicts the stored values.

    A stage that computes coordinates in another way than PCA or Harmony is left to the control.
    """
    if not pipeline:
        return Inference(pipeline, "the stated pipeline starts from the stored coordinates", False)
    cells = _load_reference_cells(stored, pipeline)
    names = list(pipeline)
    pca_name = next((name for name in names if isinstance(pipeline[name], PCA)), None)
    later = names[1 if pca_name is None else names.index(pca_name) + 1 :]
    harmony = pipeline[later[0]] if len(later) == 1 else None
    if use_rep not in stored.widths or (
        later and not isinstance(harmony, Harmony) and not pca_name
    ):
        return Inference(pipeline, "", False)
    key = use_rep
    components: StoredComponents | None = _read_components(stored, use_rep, n_pcs)
    if later:
        key, components = _find_uncorrected(stored, use_rep)
        if isinstance(harmony, Harmony) and has_uncorrelated_columns(
            stored.read_coordinates(use_rep)
        ):
            raise ValueError(
                f"The stage {later[0]!r} contradicts {use_rep!r}, whose columns are uncorrected "
                f"principal components. Pass pipeline.replace({later[0]}=None)."
            )
    is_exact = False
    if pca_name and components is not None:
        prefix = pipeline.select(names[: names.index(pca_name) + 1])
        is_exact = _check_pca(stored, prefix, key, components)
    if isinstance(harmony, Harmony):
        if pca_name and components is not None:
            coordinates = components.coordinates
        else:
            coordinates = np.asarray(pipeline.select(names[:-1]).apply(cells).coordinates)
        corrected = stored.read_coordinates(use_rep)[:, : coordinates.shape[1]]
        coordinates = coordinates[:, : corrected.shape[1]]
        coordinates = coordinates * np.where((coordinates * corrected).sum(axis=0) < 0, -1, 1)
        obs = _build_evidence(stored, _read_components(stored, use_rep, None)).obs
        check_harmony(harmony, coordinates.astype(np.float32), corrected, obs, n_jobs)
    return Inference(pipeline, "", is_exact and not later)


def _check_pca(
    stored: StoredData, pipeline: Pipeline, key: str, components: StoredComponents
) -> bool:
    """Return whether the replay is exact. The error names the first stage that differs."""
    if pipeline.is_random:
        return False
    if (is_exact := _replay_pca(stored, pipeline, components)) is not None:
        return is_exact
    inferred, reason, _ = _infer_pca(stored, key, components)
    # The first stage that differs is the first that the inferred pipeline cannot take over.
    stages = dict(inferred) | dict(pipeline)
    is_comparable = "input" in inferred and load_cells(stored, inferred).has_counts
    for name in sorted(stages, key=lambda x: getattr(stages[x], "position", PCA.position - 1)):
        if not is_comparable or pipeline.get(name) == inferred.get(name):
            continue
        with suppress(ValueError):
            changed = inferred.replace(**{name: pipeline.get(name)})
            if _replay_pca(stored, changed, components) is not None:
                continue
        raise _create_contradiction(name, key, inferred.get(name), pipeline.get(name))
    cause = (
        f"They follow from {inferred!r}" if is_comparable else f"No stage is identified: {reason}"
    )
    raise ValueError(
        f"The stage {list(pipeline)[-1]!r} contradicts {key!r}, or an earlier stage or their order "
        f"does. {cause}. Correct the stages, or omit pipeline=."
    )


def _create_contradiction(
    name: str, slot: str, inferred: Stage | None, stated: Stage | None
) -> ValueError:
    return ValueError(
        f"The stage {name!r} contradicts the stored values: {slot!r} follows from {inferred!r}, "
        f"not from {stated!r}. Pass pipeline.replace({name}={inferred!r})."
    )


def _replay_pca(
    stored: StoredData, pipeline: Pipeline, components: StoredComponents
) -> bool | None:
    """Return whether the stages give ``components`` exactly, or ``None`` if they differ."""
    *stages, pca = pipeline.values()
    assert isinstance(pca, PCA)
    cells, record = _load_reference_cells(stored, pipeline), components.record
    is_approximate = components.has_removed_cells
    for stage in stages:
        has_genes = cells.var is not None and record.gene_list in cells.var
        if isinstance(stage, SelectGenes) and has_genes and record.loadings is not None:
            fixed = SelectGenes(genes=record.gene_list, subset=stage.subset)
            is_varying = cells.get_expression().compute_moments()[1] > 0
            if (
                is_approximate
                or not (stage.find_mismatches(cells, fixed.compute_mask(cells)) & is_varying).any()
            ):
                stage = fixed  # it may differ by tied genes
            elif sum(isinstance(x, SelectGenes) for x in stages) == 1:
                return None
        cells = stage.apply(cells)
    max_error = _MAX_APPROXIMATION_ERROR if is_approximate else ROUNDING_ERROR
    variants = (components, replace(components, is_randomized=record.loadings is not None))
    if not any(np.linalg.norm(x.compute_residuals(cells)) <= max_error for x in variants):
        return None
    if (found := components.confirm(cells, is_approximate=is_approximate)) is None:
        return None
    count = components.coordinates.shape[1]
    is_same = pca.list_kept_indices()[:count] == found.stage.list_kept_indices()[:count]
    is_known = found.stage.get_source("zero_center") != Source.ASSUMED
    is_same &= pca.zero_center == found.stage.zero_center or not is_known
    return found.is_exact if is_same else None


@_try_candidates()
def check_leading_stages(
    stored: StoredData, pipeline: Pipeline, use_rep: str | None, n_jobs: int | None = None
) -> None:
    """Raise at the first of the stages before a function that an intermediate value contradicts.

    The function may have written any stored value. So one counts against a stage only if other
    stages reproduce it, and if no other stored value confirms the stage.
    """
    _load_reference_cells(stored, pipeline)
    names = list(pipeline)
    for stage_type in (Harmony, PCA):
        if name := next((x for x in names if isinstance(pipeline[x], stage_type)), None):
            prefix, errors = pipeline.select(names[: names.index(name) + 1]), []
            for key in _list_possible_outputs(stored, pipeline[name], use_rep):
                try:
                    check_preprocessing(stored, prefix, key, n_jobs=n_jobs)
                    return
                except ValueError as error:
                    errors.append(error)
            if errors:
                raise errors[0]
    comparisons = [
        comparison
        for slot in stored.matrices
        for comparison in _compare_matrix(stored, pipeline, slot)
    ]
    confirmed = {comparison.name for comparison in comparisons if comparison.is_match}
    contradictions = [item for item in comparisons if item.name not in confirmed]
    contradictions += _find_gene_contradictions(stored, pipeline)
    if contradictions:
        name, slot, inferred, stated, _ = min(contradictions, key=lambda item: item.position)
        raise _create_contradiction(name, slot, inferred, stated)


def _list_possible_outputs(stored: StoredData, stage: Stage, use_rep: str | None) -> list[str]:
    """Return the representations that may be the unchanged output of a PCA or of Harmony."""
    if isinstance(stage, Harmony):
        others = (key for key in stored.widths if key != use_rep)
        return [key for key in others if _find_uncorrected(stored, key)[0] != key]
    return [
        key
        for key in stored.widths
        if stored.read_pca_record(key).zero_center is not None
        and (key != use_rep or has_uncorrelated_columns(stored.read_coordinates(key)))
    ]


class _Comparison(NamedTuple):
    """A stated stage, and the one that reproduces a stored value. Either may be omitted."""

    name: str
    slot: str
    inferred: Stage | None
    stated: Stage | None
    is_match: bool = False

    @property
    def position(self) -> float:
        return next(stage.position for stage in (self.inferred, self.stated) if stage)


def _compare_matrix(stored: StoredData, pipeline: Pipeline, slot: str) -> Iterator[_Comparison]:
    """Compare the stages up to the last of a type that also produced the matrix ``slot``."""
    source, entry = next(iter(pipeline.values())), stored.matrices[slot]
    assert isinstance(source, Input)
    names = {x.name: name for name, x in pipeline.items() if not isinstance(x, Input | SelectGenes)}
    if not names or source.obsm_key or entry.is_counts or (entry.var_indices < 0).any():
        return
    # The search for the input of a PCA finds any matrix from its projection on random loadings.
    vectors = np.zeros((len(entry.var_names), _PROJECTION_COUNT), np.float32)
    loadings = np.random.default_rng(0).normal(size=(len(entry.var_indices), _PROJECTION_COUNT))
    vectors[entry.var_indices] = loadings
    record = PCARecord(ALL_GENES, loadings, None, None)
    components = StoredComponents((entry.read() @ vectors)[stored.rows], _PROJECTION_COUNT, record)
    for _, search, stages in _iterate_candidates(stored, components, [source]):
        if not search.is_match(stages):
            continue
        inferred = Pipeline(**{stage.name: stage for stage in search.assign_sources(stages)})
        last = max(
            (stage.position for stage in inferred.values() if stage.name in names), default=0
        )
        for type_name in dict.fromkeys([*inferred, *names]):
            name = names.get(type_name, type_name)
            comparison = _Comparison(name, slot, inferred.get(type_name), pipeline.get(name))
            if type_name != SelectGenes.name and comparison.position <= last:
                changed = inferred.replace(**{type_name: comparison.stated})
                yield comparison._replace(is_match=search.is_match(tuple(changed.values())))


def _find_gene_contradictions(stored: StoredData, pipeline: Pipeline) -> Iterator[_Comparison]:
    """Yield the first selection if it gives no stored list, and another rule gives scanpy's."""
    names, slot = list(pipeline), "var.highly_variable"
    name = next((x for x in names if isinstance(pipeline[x], SelectGenes)), "")
    if not isinstance(stage := pipeline.get(name), SelectGenes) or stage.is_fixed:
        return
    cells = pipeline.select(names[: names.index(name)]).apply(
        _load_reference_cells(stored, pipeline)
    )
    if cells.var is None or slot not in cells.var or cells.var[slot].all():
        return
    statistics = stage.compute_statistics(cells)
    for variant in (
        stage,
        replace(stage, exclude=(), include=()),
    ):  # edits may not be stored
        for _, genes in cells.var.select_dtypes(bool).items():
            if not variant.find_mismatches(cells, genes.to_numpy(), statistics).any():
                return
    unknown = StoredComponents(
        np.empty((len(stored.rows), 0)), 0, PCARecord(slot, None, None, None)
    )
    evidence, expected = _build_evidence(stored, unknown), cells.var[slot].to_numpy()
    is_unknown = np.zeros_like(expected)  # unlike loadings, the column shows constant genes too
    rule = infer_gene_rule(evidence, cells, expected, is_unknown, has_removed_cells=False)
    # A removal of cells after the selection exchanges genes in both directions.
    if rule and not (rule.stage.exclude and rule.stage.include):
        yield _Comparison(name, slot, replace(rule.stage, subset=stage.subset), stage)
