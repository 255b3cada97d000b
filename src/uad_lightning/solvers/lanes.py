"""`Lanes`, a numba type of eight float64 values that are computed on at once.

The solver's loops are a few dozen elements long and search for a minimum's position. The compiler vectorises
neither well by itself. These are LLVM's portable vectors, which it maps to AVX-512, AVX2, NEON or plain scalars.

`+ - * /` and `< > ==` work lane by lane, and the operand on either side may be a float. Everything here can be
called from compiled code only, and nothing checks bounds: arrays are `padded` to whole blocks.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, types

from uad_lightning.solvers.jit import inlined

WIDTH = 8
POSITIONS = np.arange(float(WIDTH))

Lanes = Any
"""For annotations: these values exist only inside compiled code."""

_FLOATS = ir.VectorType(ir.DoubleType(), WIDTH)
_INDICES = ir.VectorType(ir.IntType(32), WIDTH)
_BITS = ir.VectorType(ir.IntType(64), WIDTH)
_intrinsic: Callable[[Any], Any] = extending.intrinsic


def padded(count: int) -> int:
    """`count` rounded up to whole blocks."""
    return -(-count // WIDTH) * WIDTH


def scratch(*shape: int) -> np.ndarray:
    """An unfilled float64 array, with its last axis `padded`. torch aligns it to a cache line; numpy would not."""
    return torch.empty(*shape[:-1], padded(shape[-1]), dtype=torch.float64, device="cpu").numpy()


class _VectorType(types.Type):
    def __init__(self, element: str) -> None:
        super().__init__(f"Lanes[{element}]")


_LANES, _MASK = _VectorType("float64"), _VectorType("bool")


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, _FLOATS if kind == _LANES else ir.VectorType(ir.IntType(1), WIDTH))


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, _INDICES(order))


def _spread(builder: Any, value: Any) -> Any:
    """A vector as it is, or a float in every lane."""
    if value.type == _FLOATS:
        return value
    return _shuffle(builder, builder.insert_element(_FLOATS(None), value, ir.IntType(32)(0)), [0] * WIDTH)


def _define(operation: Any, result: _VectorType, emit: Callable[[Any, Any, Any], Any]) -> None:
    """Give a binary operator its meaning for lanes."""
    operands = [(_LANES, _LANES), (_LANES, types.float64), (types.float64, _LANES)]

    def typer(left: Any, right: Any) -> _VectorType | None:
        return result if (left, right) in operands else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(_spread(builder, arg) for arg in args))

    extending.type_callable(operation)(lambda context: typer)
    for pair in operands:
        extending.lower_builtin(operation, *pair)(lower)


# "contract" permits fused multiply-adds and nothing else: no sum is reordered.
_define(operator.add, _LANES, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define(operator.sub, _LANES, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define(operator.mul, _LANES, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define(operator.truediv, _LANES, lambda builder, a, b: builder.fdiv(a, b))
_define(operator.lt, _MASK, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define(operator.gt, _MASK, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_define(operator.eq, _MASK, lambda builder, a, b: builder.fcmp_ordered("==", a, b))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    if kind.dtype != types.float64 or kind.layout != "C":
        raise TypeError(f"Lanes need a C-contiguous float64 array, not {kind}.")
    data = context.make_array(kind)(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _FLOATS.as_pointer())


@_intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """`array.flat[start : start + WIDTH]`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=8)

    return _LANES(array, types.intp), lower


@_intrinsic
def store(typing: Any, array: Any, start: Any, values: Any) -> Any:
    """`array.flat[start : start + WIDTH] = values`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args), align=8)
        return context.get_dummy_value()

    return types.none(array, types.intp, _LANES), lower


@_intrinsic
def full(typing: Any, value: Any) -> Any:
    """`value` in every lane."""
    return _LANES(types.float64), lambda context, builder, signature, args: _spread(builder, args[0])


@_intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """As `np.where`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], _spread(builder, args[1]), _spread(builder, args[2]))

    return _LANES(_MASK, chosen, other), lower


@_intrinsic
def power_of_two(typing: Any, biased: Any) -> Any:
    """The floats whose exponent fields are the lowest bits of `biased`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], _BITS), _BITS([52] * WIDTH)), _FLOATS)

    return _LANES(_LANES), lower


def _fold(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """A function from lanes to a float, which combines them in pairs, always in the same order."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, step = args[0], WIDTH
        while step := step // 2:
            vector = combine(builder, vector, _shuffle(builder, vector, [lane ^ step for lane in range(WIDTH)]))
        return builder.extract_element(vector, ir.IntType(32)(0))

    def fold(typing: Any, values: Any) -> Any:
        return types.float64(_LANES), lower

    return _intrinsic(fold)


total = _fold(lambda builder, a, b: builder.fadd(a, b))
largest = _fold(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@inlined
def maximum(a: Lanes, b: Lanes) -> Lanes:
    return where(a > b, a, b)


@inlined
def keep_larger(best: Lanes, starts: Lanes, values: Lanes, start: int) -> tuple[Lanes, Lanes]:
    """One step of an argmax: each lane's largest value so far, and the start of the block that it came from."""
    return maximum(values, best), where(values > best, float(start), starts)


@inlined
def argmax(best: Lanes, starts: Lanes) -> tuple[int, float]:
    """The position and the value of the maximum that `keep_larger` has followed."""
    value = largest(best)
    return int(largest(where(best == value, starts + load(POSITIONS, 0), 0.0))), value
