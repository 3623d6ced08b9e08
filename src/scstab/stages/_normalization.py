"""The stages that act on each cell alone: the input, its normalisation and its transform."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy as np

from .._core.arguments import validate_choice, validate_positive, validate_string
from .._core.recipe import Parameter, Parameters
from .._core.states import Source
from ._base import Stage, register
from ._cells import Cells
from ._evidence import Evidence, iterate_roundings
from ._expression import Expression

EntryFunction = Literal["log1p", "sqrt", "arcsinh"]
RELATIVE_TOLERANCE = 1e-4
"""The error of a float32 value after a transform and its inverse."""
_USUAL_TARGET_SUM = 1e4
_ENTRIES_IN_CACHE = 2**15


@register
@dataclass(frozen=True)
class Input(Stage):
    """The stored values from which a pipeline starts.

    Parameters
    ----------
    slot
        ``"X"``, ``"raw.X"``, ``"layers.NAME"``, or ``"obsm.NAME"`` for stored coordinates.
    invert
        The transform that was applied to ``slot``, which is inverted.
    base
        The base of the logarithm in ``slot``, if it is not e.
    counts
        How a normalisation of ``slot`` is inverted: ``True`` takes each cell's smallest value as
        one molecule, and a slot supplies the counts. The ratios are the stored size factors.
    """

    name, title, position = "input", "input", 0

    slot: str
    invert: EntryFunction | None = None
    base: float | None = None
    counts: bool | str = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for slot in self.list_slots():
            is_named = isinstance(slot, str) and slot.startswith(("layers.", "obsm."))
            if not is_named and slot not in ("X", "raw.X"):
                raise ValueError(
                    f"A slot must be 'X', 'raw.X', 'layers.NAME' or 'obsm.NAME', not {slot!r}."
                )
        if self.invert is not None:
            validate_choice("invert", self.invert, get_args(EntryFunction))
        _validate_base(self.base)

    @property
    def obsm_key(self) -> str | None:
        """The key of the stored coordinates, if the pipeline starts from those."""
        return self.slot.removeprefix("obsm.") if self.slot.startswith("obsm.") else None

    def list_slots(self) -> list[str]:
        """Return the slots that are read."""
        return [self.slot] if isinstance(self.counts, bool) else [self.slot, self.counts]

    def apply(self, cells: Cells) -> Cells:
        return cells

    def describe(self) -> str:
        origin = "counts recovered from" if self.counts is True else "values of"
        return f"the {origin} {self.counts if isinstance(self.counts, str) else self.slot}"

    def list_recipe_rows(self) -> Parameters:
        return {}


@register
@dataclass(frozen=True)
class Normalize(Stage):
    """Scale each cell, as :func:`scanpy.pp.normalize_total` does.

    Parameters
    ----------
    target_sum
        Each cell's total. ``None`` is the median total of the run's cells.
    size_factors
        Divide by this ``.obs`` column instead. ``True`` takes the factors that the :class:`Input`
        recovered. After thinning, the factors shrink with each cell's total.
    """

    name, title, position = "normalize", "normalisation", 10

    target_sum: float | None = None
    size_factors: bool | str = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.size_factors, bool):
            validate_string("size_factors", self.size_factors)
        if self.target_sum is not None:
            object.__setattr__(self, "target_sum", validate_positive("target_sum", self.target_sum))
            if self.size_factors:
                raise ValueError("Normalize takes target_sum= or size_factors=, not both.")

    def apply(self, cells: Cells) -> Cells:
        expression = cells.get_expression()
        if self.size_factors:
            factors = self._read_size_factors(cells) * (1 if cells.depths is None else cells.depths)
        else:
            totals = expression.sum_rows()
            factors = np.where(totals > 0, totals, 1) / (self.target_sum or _find_median(totals))
        return cells.replace(expression=expression.scale_rows(1 / factors))

    def _read_size_factors(self, cells: Cells) -> np.ndarray:
        if self.size_factors is True:
            if cells.size_factors is None:
                raise ValueError(
                    "Normalize(size_factors=True) needs an Input that inverts a normalisation. "
                    "Pass the name of an .obs column as size_factors=."
                )
            return cells.size_factors
        values = cells.read_column(str(self.size_factors))
        if values.dtype.kind not in "fiu" or not (values > 0).fillna(False).all():
            raise ValueError(
                f"size_factors={self.size_factors!r} must be positive for every cell. Pass "
                "another column."
            )
        return values.to_numpy(float)

    @classmethod
    def infer(cls, evidence: Evidence, cells: Cells) -> Iterator[Normalize]:
        columns = {name: x for name, x in evidence.numeric_columns.items() if x.min() > 0}
        totals = cells.get_expression().sum_rows()
        if cells.size_factors is None:
            if cells.has_counts:
                yield cls()
                yield cls(_USUAL_TARGET_SUM, sources={"target_sum": Source.FITTED})
                # Size factors are of the order of 1, and rise with the totals.
                for name, values in columns.items():
                    if 0.5 < values.mean() < 2 and np.cov(values, totals)[0, 1] > 0:
                        yield cls(size_factors=name)
            return
        factors, has_counts = cells.size_factors, totals > 0
        target_sum = _find_median(totals / factors)
        if is_close(factors, 1):
            return
        if not is_close((totals / factors)[has_counts], target_sum):
            names = (
                name for name, x in columns.items() if is_close(x[has_counts], factors[has_counts])
            )
            yield cls(size_factors=next(names, True))
        elif math.isclose(target_sum, _find_median(totals), rel_tol=1e-5):
            yield cls()
        else:
            roundings = iterate_roundings(target_sum)
            yield cls(next(x for x in roundings if math.isclose(x, target_sum, rel_tol=2e-6)))

    def describe(self) -> str:
        if self.size_factors:
            column = "" if self.size_factors is True else f" in '{self.size_factors}'"
            return f"normalisation by the stored size factors{column}"
        total = f"{self.target_sum:,.10g} counts" if self.target_sum else "the median total"
        return f"normalisation to {total}"

    def list_columns(self) -> list[str]:
        return [] if isinstance(self.size_factors, bool) else [self.size_factors]

    def list_recipe_rows(self) -> Parameters:
        if self.size_factors:
            return {"target_sum": Parameter("size factors", self.get_source("size_factors"))}
        return {"target_sum": Parameter(self.target_sum or "median", self.get_source("target_sum"))}


@register
@dataclass(frozen=True)
class Transform(Stage):
    """Stabilise the variance of the values.

    Parameters
    ----------
    function
        ``"log1p"``, ``"sqrt"``, ``"arcsinh"``, or ``"pearson_residuals"`` as in
        :func:`scanpy.experimental.pp.normalize_pearson_residuals`.
    base
        The base of ``log1p``, if it is not e.
    theta
        The overdispersion of the Pearson residuals.
    clip
        The bound on the Pearson residuals. ``None`` is the square root of the number of cells.
    """

    name, title, position = "transform", "transformation", 20

    function: EntryFunction | Literal["pearson_residuals"] = "log1p"
    base: float | None = None
    theta: float = 100.0
    clip: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("function", self.function, (*get_args(EntryFunction), "pearson_residuals"))
        _validate_base(self.base)
        for name in ("theta", "clip"):
            if getattr(self, name) not in (None, math.inf):
                validate_positive(name, getattr(self, name))

    def apply(self, cells: Cells) -> Cells:
        expression = cells.get_expression()
        if self.function == "pearson_residuals":
            residuals = partial(
                compute_pearson_residuals, expression.sum_rows(), self.theta, self.clip
            )
            return cells.replace(expression=expression.map_columns(residuals))
        function = partial(transform_values, self.function, self.base)
        return cells.replace(expression=expression.map_entries(function), log_base=self.base)

    @classmethod
    def infer(cls, evidence: Evidence, cells: Cells) -> Iterator[Transform]:
        function, base = evidence.inverted
        if function is not None:
            yield cls(function, base)  # type: ignore[arg-type]
            return
        if evidence.log_base:
            base = None if evidence.log_base == math.e else evidence.log_base
            yield cls(base=base, sources={"base": Source.RECORDED})
        else:
            yield from (cls(base=base) for base in (None, 2.0))
        yield from (cls("sqrt"), cls("arcsinh"))
        if cells.has_counts and cells.get_expression().factors is None:
            yield cls("pearson_residuals", sources={"theta": Source.FITTED})

    def describe(self) -> str:
        return {
            "log1p": f"log1p to base {self.base:g}" if self.base else "log1p",
            "sqrt": "a square root",
            "arcsinh": "arcsinh",
            "pearson_residuals": f"Pearson residuals (Lause et al. 2021; theta = {self.theta:g})",
        }[self.function]

    def list_recipe_rows(self) -> Parameters:
        if self.function == "log1p":
            return {"log_base": Parameter(self.base or math.e, self.get_source("base"))}
        rows = super().list_recipe_rows()
        if self.function != "pearson_residuals":
            del rows["transform.theta"]
        return rows


def transform_values(function: str, base: float | None, values: np.ndarray) -> np.ndarray:
    """Apply ``function`` to ``values`` in place."""
    if function != "log1p":
        return getattr(np, function)(values, out=values)
    # NumPy's log1p is vectorised only with AVX-512. The quotient undoes the rounding of the sum.
    for block in _split_blocks(values):
        shifted = block + 1
        block[:] = np.log(shifted) - (shifted - 1 - block) / shifted
    if base is not None:
        values /= math.log(base)
    return values


def invert_values(function: str | None, base: float | None, values: np.ndarray) -> np.ndarray:
    """Return the inverse of :func:`transform_values`, which is a new array if it differs."""
    if function == "log1p":
        scaled = values * math.log(base or math.e)
        for block in _split_blocks(scaled):  # expm1, vectorised like log1p
            powers = np.exp(block)
            block[:] = powers - 1 + (block - np.log(powers)) * powers
        return scaled
    return values if function is None else {"sqrt": np.square, "arcsinh": np.sinh}[function](values)


def _split_blocks(values: np.ndarray) -> list[np.ndarray]:
    return np.array_split(values, values.size // _ENTRIES_IN_CACHE + 1)


def compute_pearson_residuals(
    totals: np.ndarray, theta: float, clip: float | None, counts: Expression
) -> np.ndarray:
    """Return the clipped residuals. ``totals`` are the cells' sums over all genes."""
    residuals = counts.copy_dense()
    shares = residuals.sum(axis=0, dtype=float) / max(totals.sum(), 1)
    expected = np.outer(totals.astype(np.float32), shares.astype(np.float32))
    residuals -= expected
    expected += np.square(expected) / np.float32(theta)
    np.divide(residuals, np.sqrt(expected, out=expected), out=residuals, where=expected > 0)
    clip = clip or math.sqrt(len(totals))
    return np.clip(residuals, -clip, clip, out=residuals)


def is_close(actual: np.ndarray | float, expected: np.ndarray | float) -> bool:
    return np.allclose(actual, expected, rtol=RELATIVE_TOLERANCE, atol=0)


def _find_median(totals: np.ndarray) -> float:
    return float(np.median(totals[totals > 0])) if (totals > 0).any() else 1.0


def _validate_base(base: float | None) -> None:
    if base is not None and validate_positive("base", base) <= 1:
        raise ValueError(f"base must be greater than 1, not {base!r}.")
