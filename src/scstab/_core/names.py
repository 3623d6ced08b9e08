"""Names that every store accepts."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any


def slugify(text: str) -> str:
    """Return ``text`` as a name that HDF5, zarr and any file system accept."""
    return re.sub(r"[^\w.+-]+", "_", text)[:40].strip("_.") or "unnamed"


def get_function_name(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, partial) else function
    return slugify(getattr(inner, "__name__", type(inner).__name__))


def reserve_unique_name(name: str, used_names: set[str]) -> str:
    """Return a variant of ``name`` and add it to ``used_names``, which is case-folded for zarr."""
    unique_name, suffix = name, 1
    while unique_name.casefold() in used_names:
        suffix += 1
        unique_name = f"{name}_{suffix}"
    used_names.add(unique_name.casefold())
    return unique_name
