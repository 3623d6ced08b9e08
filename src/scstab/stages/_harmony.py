"""Batch correction of the coordinates with Harmony."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import repeat
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd

from .._core.arguments import (
    validate_choice,
    validate_integer,
    validate_list,
    validate_non_negative,
    validate_positive,
    validate_seed,
    validate_string,
)
from .._core.messages import format_count, join_words
from .._core.recipe import Parameters
from .._core.threads import SERIAL_BLAS
from .._kernels.harmony import Variant, find_centroids, iterate_rounds
from ._base import Stage, register
from ._cells import Cells

_VARIANTS = {
    "harmony1": Variant(200, 1e-5, 1e-4, ridge_lambda=1, is_stabilized=False),
    "harmony2": Variant(4, 1e-3, 1e-2, lloyd_steps=0),
    "harmonypy2": Variant(4, 1e-3, 1e-2, has_fixed_centroids=True),
}
_VALIDATORS = {
    "max_iter_harmony": validate_integer,
    "max_iter_clustering": validate_integer,
    "tol_harmony": lambda name, value: value == -math.inf or validate_non_negative(name, value),
    "ridge_lambda": validate_positive,
    "alpha": validate_positive,
    "sigma": validate_positive,
    "n_clusters": validate_integer,
}
"""The numeric settings besides ``theta``."""


@register
@dataclass(frozen=True)
class Harmony(Stage):
    """Correct the coordinates for batches with Harmony.

    The parameters are those of :func:`scanpy.pp.harmony_integrate`. The implementation is scstab's
    own, and its result differs from scanpy's as that of another seed does.

    Examples
    --------
    >>> from scstab.stages import Harmony
    >>> Harmony(["donor", "condition"], theta=4)
    Harmony(batch=['donor', 'condition'], theta=4)
    """

    name = "harmony"
    title = "Harmony"
    position = 80
    recipe_names: ClassVar[Mapping[str, str]] = {
        "uncorrected": "harmony_input",
        "flavor": "harmony_flavor",
        "batch": "batch",
    }

    batch: Sequence[str]
    """The ``.obs`` column of the batches, or several columns, each a separate covariate."""
    _: KW_ONLY
    theta: float | Sequence[float] = 2.0
    """The diversity penalty, or one for each column. Higher values mix the batches more."""
    flavor: Literal["harmony1", "harmony2", "harmonypy2"] = "harmony2"
    """scanpy's algorithm after Korsunsky et al. (2019) or after Patikas et al. (2026), or the
    latter as in harmonypy 2, whose soft clusters move only between rounds."""
    max_iter_harmony: int = 10
    """The largest number of rounds of clustering and correction."""
    max_iter_clustering: int | None = None
    """The largest number of clustering iterations in a round. The default depends on the flavor."""
    tol_harmony: float | None = None
    """The relative gain below which the rounds stop, or ``-inf`` to make them all. The default
    depends on the flavor."""
    ridge_lambda: float | None = None
    """A constant ridge penalty. It is 1 for ``"harmony1"`` by default. Otherwise it
    replaces ``alpha``, as ``lambda`` does in R's harmony 1.2 and ``lamb`` in harmonypy 2."""
    alpha: float = 0.2
    """The ridge penalty of ``"harmony2"``, as a fraction of a batch's expected cell count."""
    sigma: float = 0.1
    """The width of the soft clusters."""
    n_clusters: int | None = None
    """The number of soft clusters. By default one for 30 cells, and at most 100."""
    uncorrected: str | None = None
    """The ``.obsm`` key of the uncorrected coordinates, if they are stored."""
    random_state: int | None = None
    """The seed, or ``None`` if it is unknown."""

    def __post_init__(self) -> None:
        batch = validate_list(
            "batch", [None] if self.batch is None else self.batch, validate_string
        )
        object.__setattr__(self, "batch", batch)
        super().__post_init__()
        validate_choice("flavor", self.flavor, _VARIANTS)
        for theta in self.theta if isinstance(self.theta, tuple) else [self.theta]:
            validate_non_negative("theta", theta)
        if isinstance(self.theta, tuple) and len(self.theta) != len(self.batch):
            raise ValueError(
                f"theta has {format_count(len(self.theta), 'value')}, but batch has "
                f"{format_count(len(self.batch), 'column')}. Pass one value for each column."
            )
        settings = self._get_changed_settings()
        for name in settings.keys() & _VALIDATORS:
            _VALIDATORS[name](name, settings[name])
        if "alpha" in settings and self._get_variant().ridge_lambda:
            raise ValueError(
                f"alpha={self.alpha} has no effect with flavor='harmony1' or a ridge_lambda. "
                "Omit alpha."
            )
        if self.random_state is not None:
            validate_seed(self.random_state)

    @SERIAL_BLAS
    def apply(self, cells: Cells) -> Cells:
        return cells.replace(
            coordinates=next(values for values, is_last in self._iterate_rounds(cells) if is_last)
        )

    def _iterate_rounds(self, cells: Cells) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield each round's coordinates, and whether the stage would stop there.

        A column with one batch among ``cells`` is omitted. Without another, nothing is corrected.
        """
        assert cells.coordinates is not None
        codes = np.column_stack([encode_batches(cells.read_column(name)) for name in self.batch])
        if not (is_used := codes.any(axis=0)).any():
            yield from repeat((cells.coordinates, True))
        variant, generator = self._get_variant(), np.random.default_rng(self.random_state or 0)
        coordinates = np.asarray(cells.coordinates, np.float32)
        count = self.n_clusters or count_soft_clusters(len(codes))
        centroids = find_centroids(coordinates, count, variant.lloyd_steps, generator)
        thetas = np.broadcast_to(self.theta, len(self.batch))[is_used]
        rounds = iterate_rounds(
            *(coordinates, codes[:, is_used], centroids, variant),
            *(thetas, self.sigma, self.alpha, generator),
        )
        for round_count, (corrected, has_converged) in enumerate(rounds, 1):
            yield corrected, has_converged or round_count >= self.max_iter_harmony

    def describe(self) -> str:
        citation = "; Patikas et al. 2026" if self.flavor != "harmony1" else ""
        settings = ", ".join(
            f"{name} {join_words(f'{number:g}' for number in np.atleast_1d(value))}"
            for name, value in self._get_changed_settings().items()
        )
        variant = " as in harmonypy 2" if self.flavor == "harmonypy2" else ""
        phrase = f"Harmony (Korsunsky et al. 2019{citation}){variant} by {join_words(self.batch)}"
        return f"{phrase} ({settings})" if settings else phrase

    def list_columns(self) -> list[str]:
        return list(self.batch)

    def list_effective_parameters(self) -> list[str]:
        return [name for name in self.parameters if name != "uncorrected"]

    def reseed(self, seed: int) -> Self:
        return replace(self, random_state=seed)

    def list_recipe_rows(self) -> Parameters:
        names = {f"{self.name}.{name}" for name in self._get_changed_settings()}
        names |= {*self.recipe_names.values()}
        return {name: row for name, row in super().list_recipe_rows().items() if name in names}

    def _get_variant(self) -> Variant:
        changes = self._get_changed_settings()
        return _VARIANTS[self.flavor]._replace(
            **{name: changes[name] for name in changes.keys() & Variant._fields}
        )

    def _get_changed_settings(self) -> dict[str, Any]:
        """Return the numeric settings that are not at their default."""
        return {
            item.name: getattr(self, item.name)
            for item in fields(self)
            if item.name in {"theta", *_VALIDATORS} and getattr(self, item.name) != item.default
        }


def count_soft_clusters(cell_count: int) -> int:
    return min(max(cell_count // 30, 2), 100)


def encode_batches(column: pd.Series) -> np.ndarray:
    """Return consecutive codes from 0, or raise if a cell has no batch."""
    codes = pd.factorize(column)[0]
    if missing_count := int((codes < 0).sum()):
        raise ValueError(
            f"batch={column.name!r} is missing for {format_count(missing_count, 'cell')}. Harmony "
            "needs a batch for every cell."
        )
    return codes
