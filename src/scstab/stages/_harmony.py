"""Batch correction of the coordinates with Harmony."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cache, partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from threadpoolctl import ThreadpoolController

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
from ._base import Stage, register
from ._cells import Cells

_DEFAULT_SEED = 900
"""It avoids the small seeds that users choose, so that no run replays theirs by chance."""
_RIDGE_PARAMETERS = {"harmony1": "ridge_lambda", "harmony2": "alpha"}
_VALIDATORS = {
    "max_iter_harmony": validate_integer,
    "max_iter_clustering": validate_integer,
    "tol_harmony": validate_non_negative,
    "ridge_lambda": validate_positive,
    "alpha": validate_positive,
    "sigma": validate_positive,
    "n_clusters": validate_integer,
    "tau": validate_non_negative,
}
"""The settings besides ``theta`` and ``flavor`` that are passed on to scanpy."""


@register
@dataclass(frozen=True)
class Harmony(Stage):
    """Correct the coordinates for batches, as :func:`scanpy.pp.harmony_integrate` does.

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
    flavor: Literal["harmony1", "harmony2"] = "harmony2"
    """The algorithm of Korsunsky et al. (2019), or that of Patikas et al. (2026)."""
    max_iter_harmony: int = 10
    """The largest number of rounds of clustering and correction."""
    max_iter_clustering: int | None = None
    """The largest number of clustering iterations in a round. The default depends on the flavor."""
    tol_harmony: float | None = None
    """The relative gain below which the rounds stop. The default depends on the flavor."""
    ridge_lambda: float = 1.0
    """The ridge penalty of ``"harmony1"``."""
    alpha: float = 0.2
    """The ridge penalty of ``"harmony2"``, as a fraction of a batch's expected cell count."""
    sigma: float = 0.1
    """The width of the soft clusters."""
    n_clusters: int | None = None
    """The number of soft clusters. By default one for 30 cells, and at most 100."""
    tau: float = 0
    """Discounts ``theta`` for batches with fewer than about ``tau`` cells per soft cluster."""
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
        validate_choice("flavor", self.flavor, _RIDGE_PARAMETERS)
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
        for flavor, name in _RIDGE_PARAMETERS.items():
            if flavor != self.flavor and name in settings:
                raise ValueError(f"{name} applies only to flavor={flavor!r}. Pass that flavor too.")
        if self.random_state is not None:
            validate_seed(self.random_state)

    def apply(self, cells: Cells) -> Cells:
        """Return the corrected cells. A column with one batch among them is omitted."""
        assert cells.coordinates is not None
        thetas = np.broadcast_to(self.theta, len(self.batch))
        codes = np.column_stack([encode_batches(cells.read_column(name)) for name in self.batch])
        is_used = codes.any(axis=0)
        if not is_used.any():
            return cells
        options = {name: getattr(self, name) for name in ("flavor", *_VALIDATORS)}
        options["theta"] = thetas[is_used].tolist()
        options["rng"] = _DEFAULT_SEED if self.random_state is None else self.random_state
        return cells.replace(coordinates=_integrate(cells.coordinates, codes[:, is_used], options))

    def describe(self) -> str:
        citation = "; Patikas et al. 2026" if self.flavor == "harmony2" else ""
        settings = ", ".join(
            f"{name} {join_words(f'{number:g}' for number in np.atleast_1d(value))}"
            for name, value in self._get_changed_settings().items()
        )
        phrase = f"Harmony (Korsunsky et al. 2019{citation}) by {join_words(self.batch)}"
        return f"{phrase} ({settings})" if settings else phrase

    def list_columns(self) -> list[str]:
        return list(self.batch)

    def reseed(self, seed: int) -> Self:
        return replace(self, random_state=seed)

    def list_recipe_rows(self) -> Parameters:
        names = {f"{self.name}.{name}" for name in self._get_changed_settings()}
        names |= {*self.recipe_names.values()}
        return {name: row for name, row in super().list_recipe_rows().items() if name in names}

    def _get_changed_settings(self) -> dict[str, Any]:
        """Return the numeric settings that are not at their default."""
        return {
            item.name: getattr(self, item.name)
            for item in fields(self)
            if item.name in {"theta", *_VALIDATORS} and getattr(self, item.name) != item.default
        }


def encode_batches(column: pd.Series) -> np.ndarray:
    """Return consecutive codes from 0, or raise if a cell has no batch."""
    codes = pd.factorize(column, sort=isinstance(column.dtype, pd.CategoricalDtype))[0]
    if missing_count := int((codes < 0).sum()):
        raise ValueError(
            f"batch={column.name!r} is missing for {format_count(missing_count, 'cell')}. Harmony "
            "needs a batch for every cell."
        )
    return codes


@cache
def _get_openmp_controller() -> ThreadpoolController:
    """Return the controller of scikit-learn's OpenMP, which takes a scan of every library."""
    import sklearn  # noqa: F401

    return ThreadpoolController().select(user_api="openmp")


def _integrate(coordinates: np.ndarray, codes: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    import scanpy as sc
    from anndata import AnnData
    from anndata.acc import A

    obs = pd.DataFrame(codes).rename(index=str, columns=str).astype("category")
    # Outside the main thread scanpy runs its serial kernels, which need no lock and leave the
    # parallelism to n_jobs. None of these arguments depends on the process-wide preset.
    # OpenMP's limit, which its k-means obeys, applies to that thread alone.
    with ThreadPoolExecutor(
        1, initializer=partial(_get_openmp_controller().limit, limits=1)
    ) as pool:
        future = pool.submit(
            sc.pp.harmony_integrate,
            AnnData(obs=obs, obsm={"pca": coordinates}),
            [A.obs[name] for name in obs],
            use=A.obsm["pca"],
            out=True,
            **options,
        )
    return np.ascontiguousarray(future.result(), np.float32)
