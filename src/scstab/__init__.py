"""How far the clustering that you already have survives defined changes to the analysis."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._core.recipe import Recipe

if TYPE_CHECKING:
    from . import datasets, get, metrics, pl, stages, tl
    from ._report import report
    from .stages._pipeline import Pipeline

__version__ = "0.4.0"
__all__ = ["Pipeline", "Recipe", "datasets", "get", "metrics", "pl", "report", "stages", "tl"]


def __getattr__(name: str) -> Any:
    # On first use, so that `import scstab` loads neither numba nor matplotlib.
    if name == "report":
        return import_module("._report", __name__).report
    if name == "Pipeline":
        return import_module(".stages._pipeline", __name__).Pipeline
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
