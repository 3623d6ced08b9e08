"""The decorators that compile kernels, and their disk cache."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.extending import intrinsic

INTERPRETED = bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    # Not "reassoc": a distance must not depend on where its point sits in a vector register.
    "fastmath": {"contract", "nnan", "nsz"},
}
_SUBKERNEL_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_STEP_OPTIONS: dict[str, Any] = _SUBKERNEL_OPTIONS | {
    "forceinline": True,
    # Otherwise each call updates its arrays' reference counts atomically, and threads contend.
    "_nrt": False,
}
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
_DIGEST = hashlib.sha256(b"".join([numba.__version__.encode(), *_SOURCES])).hexdigest()[:12]


class _NamedByDigest(CompileResultCacheImpl):
    """Name cache files by a digest of all kernel sources. numba checks only the kernel's file."""

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return str(super().get_filename_base(f"{fullname}-{_DIGEST}", abiflags))


class _Cache(FunctionCache):
    """A cache that ignores ``OSError``, so that a full or unreadable disk stops no call."""

    _impl_class = _NamedByDigest

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        name = self._impl.filename_base.partition(_DIGEST)[0]
        with suppress(OSError):
            for path in Path(self.cache_path).glob(f"{name}*"):
                if _DIGEST not in path.name:
                    path.unlink()
            super().save_overload(sig, data)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use, and keep the machine code on disk."""
    if INTERPRETED:
        return np.errstate(all="ignore")(function)  # machine code overflows silently
    compiled = numba.njit(**_OPTIONS)(function)
    # Raised when no cache directory is writable; every process then compiles for itself.
    with suppress(RuntimeError):
        compiled._cache = _Cache(function)
    return cast(Function, compiled)


def subkernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call, without the slowly compiled entry for Python."""
    return cast(Function, numba.njit(**_SUBKERNEL_OPTIONS)(function))


def step[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a subkernel that allocates no array, to be inlined."""
    return cast(Function, numba.njit(**_STEP_OPTIONS)(function))


def _prefetch(_typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        offset = context.cast(builder, arguments[1], signature.args[1], numba.intp)
        address = builder.bitcast(builder.gep(data, [offset]), ir.IntType(8).as_pointer())
        flag = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        read, high_locality, is_data = flag(0), flag(3), flag(1)
        builder.call(function, [address, read, high_locality, is_data])

    return numba.void(array, index), generate


prefetch: Callable[..., None] = (lambda *_: None) if INTERPRETED else intrinsic(_prefetch)
"""``prefetch(array, index)`` starts loading that entry into the cache. It may lie past the end."""
