"""`Lanes`, a numba type of eight float64 or sixteen float32 values that are computed on at once.

The solver's loops are a few dozen elements long and search for a minimum's position. The compiler vectorises
neither well by itself. These are LLVM's portable vectors, which it maps to AVX-512, AVX2, NEON or plain scalars.

`+ - * /` and `< > ==` work lane by lane, and the operand on either side may be a float of the lanes' precision.
Those, `load`, `store`, `full` and `where` take both precisions, and the rest float64 alone. Everything here can be
called from compiled code only, and nothing checks bounds: arrays are `padded` to whole blocks.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, types

from uad_lightning.compiled.jit import inlined

WIDTH = 8
SINGLE_WIDTH = 16
POSITIONS = np.arange(float(WIDTH))

Lanes = Any
"""For annotations: these values exist only inside compiled code."""

_BITS = ir.VectorType(ir.IntType(64), WIDTH)
_intrinsic: Callable[[Any], Any] = extending.intrinsic


def padded(count: int) -> int:
    """`count` rounded up to whole blocks."""
    return -(-count // WIDTH) * WIDTH


def scratch(*shape: int) -> np.ndarray:
    """An unfilled float64 array, with its last axis `padded`. torch aligns it to a cache line; numpy would not."""
    return torch.empty(*shape[:-1], padded(shape[-1]), dtype=torch.float64, device="cpu").numpy()


class _VectorType(types.Type):
    def __init__(self, element: Any, llvm: Any) -> None:
        super().__init__(f"Lanes[{element} x {llvm.count}]")
        self.element, self.llvm = element, llvm


_LANES = _VectorType(types.float64, ir.VectorType(ir.DoubleType(), WIDTH))
_SINGLES = _VectorType(types.float32, ir.VectorType(ir.FloatType(), SINGLE_WIDTH))
_LANES_OF = {kind.element: kind for kind in (_LANES, _SINGLES)}
_MASK_OF = {
    kind: _VectorType(types.boolean, ir.VectorType(ir.IntType(1), kind.llvm.count)) for kind in _LANES_OF.values()
}


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, kind.llvm)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(order))(order))


def _spread(builder: Any, value: Any) -> Any:
    """A vector as it is, or a float in every lane."""
    if isinstance(value.type, ir.VectorType):
        return value
    vector = next(kind.llvm for kind in _LANES_OF.values() if kind.llvm.element == value.type)
    return _shuffle(builder, builder.insert_element(vector(None), value, ir.IntType(32)(0)), [0] * vector.count)


def _define(operation: Any, emit: Callable[[Any, Any, Any], Any], compares: bool = False) -> None:
    """Give a binary operator its meaning for lanes."""
    results = {
        pair: mask if compares else kind
        for kind, mask in _MASK_OF.items()
        for pair in [(kind, kind), (kind, kind.element), (kind.element, kind)]
    }

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(_spread(builder, arg) for arg in args))

    extending.type_callable(operation)(lambda context: lambda left, right: results.get((left, right)))
    for pair in results:
        extending.lower_builtin(operation, *pair)(lower)


# "contract" permits fused multiply-adds and nothing else: no sum is reordered.
_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), compares=True)
_define(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), compares=True)
_define(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), compares=True)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    if kind.layout != "C":
        raise TypeError(f"Lanes need a C-contiguous array, not {kind}.")
    data = context.make_array(kind)(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _LANES_OF[kind.dtype].llvm.as_pointer())


@_intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """The block of `array.flat` from `start` on."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return _LANES_OF[array.dtype](array, types.intp), lower


@_intrinsic
def store(typing: Any, array: Any, start: Any, values: Any) -> Any:
    """Write `values` to the block of `array.flat` from `start` on."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args), align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, _LANES_OF[array.dtype]), lower


@_intrinsic
def full(typing: Any, value: Any) -> Any:
    """`value` in every lane."""
    return _LANES_OF[value](value), lambda context, builder, signature, args: _spread(builder, args[0])


@_intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """As `np.where`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], _spread(builder, args[1]), _spread(builder, args[2]))

    return next(kind for kind in _MASK_OF if _MASK_OF[kind] == mask)(mask, chosen, other), lower


@_intrinsic
def power_of_two(typing: Any, biased: Any) -> Any:
    """The floats whose exponent fields are the lowest bits of `biased`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], _BITS), _BITS([52] * WIDTH)), _LANES.llvm)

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
