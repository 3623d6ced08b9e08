"""Accept ``anndata.acc`` accessors wherever a public function takes the key of a slot."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from anndata.acc import AdRef, GraphAcc, LayerAcc, MetaAcc, MultiAcc, RefAcc

type SlotKey = str | Any
"""A key such as ``"leiden"``, or its accessor ``A.obs["leiden"]``. Functions receive the key."""

_OBS_PARAMETERS = (
    *("key", "labels", "reference", "annotation", "groupby", "stratify", "partitions", "steps"),
    *("restrict_to", "sample", "condition", "paired_by", "covariates", "qc", "batch"),
)
_SLOTS_BY_PARAMETER = {
    **dict.fromkeys(_OBS_PARAMETERS, ("obs",)),
    "use_rep": ("obsm", "X"),
    "basis": ("obsm",),
    "obsp": ("obsp",),
    "layer": ("layers", "X"),
    "gene_symbols": ("var",),
}


def accept_accessors[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate ``function`` so that it receives each accessor argument as a string key."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_with_keys(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        arguments = bound.arguments
        if _locate_slot(arguments.get("layer"))[0] == "X":
            # layer=None alone would let .raw take precedence over .X.
            arguments |= {"layer": None, "use_raw": False}
        for parameter in arguments.keys() & _SLOTS_BY_PARAMETER.keys():
            arguments[parameter] = _convert_to_keys(parameter, arguments[parameter])
        return function(*bound.args, **bound.kwargs)

    return call_with_keys


def _convert_to_keys(parameter: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_convert_to_keys(parameter, item) for item in value)
    if not isinstance(value, AdRef | RefAcc):
        return value
    slot, key = _locate_slot(value)
    if slot not in (slots := _SLOTS_BY_PARAMETER[parameter]):
        raise ValueError(
            f"{parameter} must name a whole entry of .{' or .'.join(slots)}, such as "
            f"A.{slots[0]}['name'], not {value!r}."
        )
    return key


def _locate_slot(accessor: object) -> tuple[str | None, str | None]:
    """Return the slot and key of ``accessor``, or two ``None`` unless it names a whole entry."""
    match accessor:
        case AdRef(acc=MetaAcc(dim=slot), idx=str(key)):
            return slot, key
        case AdRef(acc=parent, idx=index) if index == (slice(None), slice(None)):
            return _locate_slot(parent)
        case LayerAcc(k=None):
            return "X", "X"
        case LayerAcc(k=key):
            return "layers", key
        case MultiAcc(dim=axis, k=key):
            return f"{axis}m", key
        case GraphAcc(dim=axis, k=key):
            return f"{axis}p", key
    return None, None
