"""Infer the pipeline that produced a representation, from the values that an object stores."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.errors import UnsupportedError
from .._core.messages import emit_warning
from .._core.states import Source
from .._core.threads import SERIAL_BLAS
from .._runs.reference import PreprocessingRecord
from .expression import MEDIAN, Expression, invert_log_normalization
from .fitting import CHECKED_COMPONENT_COUNT, MAX_ERROR, StoredComponents
from .gene_selection import BatchColumn, infer_gene_selection
from .harmony import Harmony, StoredCorrection
from .inputs import PCARecord, PreprocessingInputs, StoredMatrix, ValueKind
from .parameters import list_harmony_parameters, list_pca_parameters
from .pipeline import PCASteps, Pipeline

_MAX_COMPONENT_CORRELATION = 0.01


class InferredPipeline(NamedTuple):
    pipeline: Pipeline | None
    """``None`` if no step can be rerun."""
    record: PreprocessingRecord


class _InferredSteps(NamedTuple):
    steps: PCASteps
    has_fitted_target_sum: bool
    fixed_reason: str

    @property
    def starts_from_counts(self) -> bool:
        return isinstance(self.steps.expression, Expression) and self.steps.expression.is_counts

    def count_steps(self) -> int:
        return (
            self.starts_from_counts
            + (self.steps.selection is not None)
            + (self.steps.scaling is not None)
        )


@SERIAL_BLAS
def infer_pipeline(
    inputs: PreprocessingInputs,
    use_rep: str,
    n_pcs: int | None = None,
    stated_batches: tuple[BatchColumn, ...] = (),
    n_jobs: int | None = None,
) -> InferredPipeline:
    """Return the steps that reproduce ``use_rep``, and the reason why any earlier ones are fixed.

    ``n_pcs`` is the number of leading columns that the runs need.
    """
    if use_rep not in inputs.widths:
        return _keep_stored_coordinates("the graph was built directly on .X")
    pca_key, harmony = infer_harmony(inputs, use_rep, stated_batches, n_jobs)
    width = inputs.widths[use_rep]
    coordinates = np.ascontiguousarray(inputs.read_coordinates(pca_key)[:, :width])
    parameters = list_harmony_parameters(harmony, pca_key, is_stated=bool(stated_batches))
    record = inputs.read_pca_record(pca_key)
    try:
        steps, has_fitted_target_sum, reason = _infer_pca_steps(
            inputs, pca_key, coordinates, record
        )
    except UnsupportedError as error:
        if harmony is None:
            return _keep_stored_coordinates(str(error))
        padded = np.zeros((inputs.cell_count, width), np.float32)
        padded[inputs.rows] = coordinates
        pipeline = Pipeline(inputs.cell_count, padded, harmony)
        return InferredPipeline(pipeline, PreprocessingRecord(parameters, str(error)))
    sources = {"target_sum": Source.FITTED} if has_fitted_target_sum else {}
    sources |= {"hvg_flavor": Source.RECORDED} if inputs.hvg_flavor else {}
    sources |= {"pca_zero_center": Source.RECORDED} if record.zero_center is not None else {}
    parameters = list_pca_parameters(steps, sources) | parameters
    if harmony is None:  # only Harmony depends on the components that the graph does not use
        steps = replace(steps, n_comps=n_pcs or width)
    pipeline = Pipeline(inputs.cell_count, steps, harmony)
    return InferredPipeline(pipeline, PreprocessingRecord(parameters, reason))


def _keep_stored_coordinates(reason: str) -> InferredPipeline:
    return InferredPipeline(None, PreprocessingRecord({}, reason))


def infer_harmony(
    inputs: PreprocessingInputs,
    use_rep: str,
    stated_batches: tuple[BatchColumn, ...],
    n_jobs: int | None,
) -> tuple[str, Harmony | None]:
    """Return the key that Harmony corrected and its settings, or ``use_rep`` and ``None``."""
    source = _find_uncorrected_representation(inputs, use_rep)
    if source is None:
        if stated_batches:
            raise ValueError(
                f"batch= names the batches of Harmony, but {use_rep!r} is not a correction of "
                "another entry of .obsm. Omit batch=, or store the uncorrected coordinates too."
            )
        return use_rep, None
    corrected = inputs.read_coordinates(use_rep)
    uncorrected = inputs.read_coordinates(source)[:, : corrected.shape[1]]
    correction = StoredCorrection(inputs.rows, uncorrected, corrected, n_jobs)
    if stated_batches:
        return source, _check_stated_batches(inputs, use_rep, correction, stated_batches)
    trial = correction.find_harmony(inputs.read_batch_columns())
    return (use_rep, None) if trial is None else (source, trial.harmony)


def _check_stated_batches(
    inputs: PreprocessingInputs,
    use_rep: str,
    correction: StoredCorrection,
    batches: tuple[BatchColumn, ...],
) -> Harmony:
    stated = correction.run_trials([Harmony(batches)])
    if correction.is_reproduced_by(stated):
        return stated.harmony
    stated = correction.run_trials([Harmony(batches), Harmony(batches, "harmony1")])
    if correction.is_reproduced_by(stated):
        return stated.harmony
    problem = (
        f"Harmony on batch={stated.harmony.batch_names!r} misses the correction stored in "
        f"{use_rep!r} by {stated.error:.2f} of its norm"
    )
    if (trial := correction.find_harmony(inputs.read_batch_columns())) is not None:
        raise ValueError(
            f"{problem}, and on {trial.harmony.batch_names!r} by {trial.error:.2f}, as another "
            "seed does. Pass that as batch=, or omit batch=."
        )
    if not stated.explains_correction:
        raise ValueError(f"{problem}. Check batch=, or pass your own integration as embed=.")
    emit_warning(
        f"{problem}, which is more than another seed does. The runs use Harmony's default "
        "settings, and their control includes that difference. To use other settings, pass your "
        "own integration as embed=."
    )
    return stated.harmony


def _find_uncorrected_representation(inputs: PreprocessingInputs, use_rep: str) -> str | None:
    """Return the representation from which ``use_rep`` differs by less than its own spread."""
    if use_rep not in inputs.widths:
        return None
    corrected = inputs.read_coordinates(use_rep)
    if _has_uncorrelated_columns(corrected):
        return None
    distances = {}
    for name, width in inputs.widths.items():
        if name == use_rep or width < corrected.shape[1]:
            continue
        candidate = inputs.read_coordinates(name)[:, : corrected.shape[1]]
        distance = float(np.linalg.norm(corrected - candidate))
        if 0 < distance < np.linalg.norm(candidate - candidate.mean(axis=0)):
            # Principal components take precedence over another correction of them.
            distances[name] = (not _has_uncorrelated_columns(candidate), distance)
    return min(distances, key=distances.__getitem__, default=None)


def _has_uncorrelated_columns(coordinates: np.ndarray) -> bool:
    """Return whether the columns are orthogonal, as those of a PCA of the same cells are."""
    products = coordinates.T @ coordinates
    norms = np.sqrt(products.diagonal())
    limits = _MAX_COMPONENT_CORRELATION * np.outer(norms, norms)
    return bool((np.abs(np.triu(products, 1)) <= limits).all())


def _infer_pca_steps(
    inputs: PreprocessingInputs, pca_key: str, coordinates: np.ndarray, record: PCARecord
) -> _InferredSteps:
    """Return the longest sequence of steps that reproduces ``coordinates``."""
    if not inputs.matrices:
        raise UnsupportedError("the object stores no expression values")
    leading = coordinates[:, :CHECKED_COMPONENT_COUNT]
    is_centered = np.linalg.norm(leading.mean(axis=0)) <= MAX_ERROR * leading.std() * len(leading.T)
    is_orthogonal = _has_uncorrelated_columns(leading)
    if record.zero_center is None and not is_orthogonal:
        raise UnsupportedError(
            f"{pca_key!r} is neither a PCA of these cells nor a Harmony correction that scstab "
            "can reproduce"
        )
    if not is_orthogonal or (record.zero_center and not is_centered):
        raise UnsupportedError(f"{pca_key!r} has been subset or modified since its PCA")
    zero_center = bool(is_centered) if record.zero_center is None else record.zero_center
    matches = []
    for match in _iterate_matches(inputs, coordinates, record, zero_center):
        matches.append(match)
        if match.starts_from_counts and not match.fixed_reason:
            break
    if not matches:
        raise UnsupportedError(f"no stored expression matrix reproduces {pca_key!r}")
    return max(matches, key=_InferredSteps.count_steps)


def _iterate_matches(
    inputs: PreprocessingInputs, coordinates: np.ndarray, record: PCARecord, zero_center: bool
) -> Iterator[_InferredSteps]:
    leading = np.ascontiguousarray(coordinates[:, :CHECKED_COMPONENT_COUNT])
    for matrix, expression in _iterate_expressions(inputs):
        for var_mask in record.gene_masks:
            columns = matrix.var_indices[var_mask]
            if (columns < 0).any():
                continue
            gene_mask = np.isin(np.arange(matrix.gene_count), columns)
            loadings = record.loadings
            if loadings is not None:
                loadings = loadings[var_mask][np.argsort(columns), : leading.shape[1]]
            values = matrix.read_dense_columns(gene_mask) if expression is None else expression
            steps = PCASteps(values, gene_mask, coordinates.shape[1], zero_center)
            fit_target_sum = matrix.kind == ValueKind.COUNTS and _has_logarithm(expression)
            fit = StoredComponents(inputs.rows, leading, loadings).fit_steps(
                steps, fit_target_sum=fit_target_sum
            )
            if fit.error <= MAX_ERROR:
                steps, reason = _add_gene_selection(inputs, fit.steps)
                yield _InferredSteps(steps, fit_target_sum, reason)
                break


def _iterate_expressions(
    inputs: PreprocessingInputs,
) -> Iterator[tuple[StoredMatrix, Expression | None]]:
    """Yield each matrix as the start of a pipeline. ``None`` takes its dense values as they are.

    Matrices with more genes come first, since only they allow the gene selection to be rerun.
    """
    matrices = sorted(inputs.matrices, key=lambda matrix: (-matrix.gene_count, matrix.kind.value))
    count_matrices = [matrix for matrix in matrices if matrix.kind == ValueKind.COUNTS]
    for matrix in matrices:
        if matrix.kind == ValueKind.LOGARITHMIC:
            counts = (
                other.read_sparse()
                for other in count_matrices
                if other.gene_count == matrix.gene_count
            )
            yield (
                matrix,
                invert_log_normalization(
                    matrix.read_sparse(), inputs.log_base, counts, inputs.rows
                ),
            )
        elif matrix.kind == ValueKind.COUNTS:
            yield matrix, Expression(matrix.read_sparse(), True, MEDIAN, log_base=inputs.log_base)
    for matrix in matrices:
        if matrix.kind == ValueKind.OTHER and not matrix.is_sparse:
            yield matrix, None
        elif matrix.kind != ValueKind.LOGARITHMIC:
            yield matrix, Expression(matrix.read_sparse(), matrix.kind == ValueKind.COUNTS)


def _has_logarithm(expression: Expression | None) -> bool:
    return expression is not None and expression.log_base is not None


def _add_gene_selection(inputs: PreprocessingInputs, steps: PCASteps) -> tuple[PCASteps, str]:
    """Return ``steps`` with their gene selection, and the reason why any earlier step is fixed."""
    expression = steps.expression
    if not isinstance(expression, Expression) or not (expression.is_counts or expression.log_base):
        return steps, "no stored counts or log-normalised values reproduce the input of PCA"
    variances = expression.normalize(inputs.rows).compute_moments()[1]
    if steps.gene_mask[variances > 0].all():  # constant genes have loadings of zero
        reason = (
            "the object stores only the selected genes" if inputs.has_only_variable_genes else ""
        )
        return replace(steps, gene_mask=np.ones_like(steps.gene_mask)), reason
    flavor = inputs.hvg_flavor or "seurat"
    selection = infer_gene_selection(
        expression, inputs.rows, steps.gene_mask, flavor, _iterate_hvg_batches(inputs)
    )
    if selection is None:
        return steps, "sc.pp.highly_variable_genes does not reproduce the genes of the PCA"
    return replace(steps, selection=selection), ""


def _iterate_hvg_batches(inputs: PreprocessingInputs) -> Iterator[BatchColumn | None]:
    """Yield the columns with enough batches, and then ``None``: the batch count may be stale."""
    if inputs.hvg_batch_count:
        columns = sorted(
            inputs.read_batch_columns(), key=lambda column: column.count_batches(inputs.rows)
        )
        for column in columns:
            if column.count_batches(inputs.rows) >= inputs.hvg_batch_count:
                yield column
    yield None
