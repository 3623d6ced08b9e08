"""Sixteen float32 numbers as one value, which a kernel keeps in vector registers.

numba vectorises only an innermost loop, through memory, which is too slow for distances. These
values support ``+``, ``-`` and ``*``. LLVM fits them to whatever registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .compile import INTERPRETED, subkernel

LANES = 16

_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Lanes(types.Type):
    pass


_lanes = _Lanes("Lanes")
register_model(_Lanes)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR)
)


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: _lanes if a == b == _lanes else None)
    lower_builtin(operation, _Lanes, _Lanes)(
        lambda _, builder, __, values: getattr(builder, instruction)(*values, flags=["contract"])
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def _define_intrinsic(result: Any, generate: Callable[..., Any]) -> Callable[..., Any]:
    """Compile calls of the decorated function with ``generate``. Its body is the fallback."""

    def replace(function: Callable[..., Any]) -> Any:
        def resolve_signature(_: Any, *argument_types: Any) -> Any:
            def call(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                return generate(
                    context, builder, argument_types, *cgutils.unpack_tuple(builder, packed[0])
                )

            return result(types.StarArgTuple.from_types(argument_types)), call

        return function if INTERPRETED else intrinsic(resolve_signature)

    return replace


def _generate_address(context: Any, builder: Any, argument_types: Any, rows: Any, row: Any) -> Any:
    if (argument_types[0].dtype, argument_types[0].layout) != (types.float32, "C"):
        raise TypeError(f"Lanes need a contiguous float32 array, not {argument_types[0]}.")
    data = context.make_array(argument_types[0])(context, builder, rows).data
    offset = context.cast(builder, row, argument_types[1], types.intp)
    start = builder.gep(data, [builder.mul(offset, offset.type(LANES))])
    return builder.bitcast(start, _VECTOR.as_pointer())


def _generate_load(context: Any, builder: Any, argument_types: Any, rows: Any, row: Any) -> Any:
    return builder.load(_generate_address(context, builder, argument_types, rows, row), align=4)


def _generate_store(
    context: Any, builder: Any, argument_types: Any, rows: Any, row: Any, lanes: Any
) -> None:
    builder.store(lanes, _generate_address(context, builder, argument_types, rows, row), align=4)


def _generate_broadcast(context: Any, builder: Any, argument_types: Any, value: Any) -> Any:
    value, index = context.cast(builder, value, argument_types[0], types.float32), ir.IntType(32)
    first = builder.insert_element(_VECTOR(None), value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, LANES)(None))


def _generate_less_equal(
    _context: Any, builder: Any, _argument_types: Any, lanes: Any, limits: Any
) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered("<=", lanes, limits), ir.IntType(LANES))
    return builder.zext(bits, ir.IntType(64))


def _generate_lowest_bit(_context: Any, builder: Any, _argument_types: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


@_define_intrinsic(_lanes, _generate_load)
def load(array: np.ndarray, index: int) -> np.ndarray:
    """Return the ``index``-th sixteen values of the flattened ``array``."""
    return array.reshape(-1, LANES)[index].copy()


@_define_intrinsic(types.void, _generate_store)
def store(array: np.ndarray, index: int, lanes: np.ndarray) -> None:
    array.reshape(-1, LANES)[index] = lanes


@_define_intrinsic(_lanes, _generate_broadcast)
def broadcast(value: float) -> np.ndarray:
    return np.full(LANES, value, np.float32)


@_define_intrinsic(types.int64, _generate_less_equal)
def compare_less_equal(lanes: np.ndarray, limits: np.ndarray) -> int:
    """Return a bit mask of the lanes that are at most their limit."""
    return int((lanes <= limits) @ (1 << np.arange(LANES)))


@_define_intrinsic(types.int64, _generate_lowest_bit)
def find_lowest_bit(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


@subkernel
def allocate_aligned_rows(n_rows: int) -> np.ndarray:
    """Return rows of sixteen zeros, each aligned to a cache line."""
    buffer = np.zeros((n_rows + 1) * LANES, np.float32)
    start = -np.int64(buffer.ctypes.data) // buffer.itemsize % LANES
    return buffer[start : start + n_rows * LANES].reshape(n_rows, LANES)
