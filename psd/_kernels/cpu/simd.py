"""A short-vector type for Numba, with the few array functions that the formulas need.

Numba's own vectoriser gives up on reductions and on ``exp``, and one Python float widens its
float32 loops to float64. Here a scalar takes the vector's type, as it does beside an array, so
this module can stand in for an array namespace. LLVM maps the vectors to any processor.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .compiler import CPU_FEATURES, declare_function

# Two registers to a vector: that hides latency, and is the width of a matrix product's tile.
VECTOR_BYTES = 128 if "+avx512f" in CPU_FEATURES else 64 if "+avx" in CPU_FEATURES else 32

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    """The Numba type of ``lanes`` numbers held in registers."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def vector_of(dtype: Any) -> Vector:
    """The full-width vector of a Numba scalar type."""
    return Vector(dtype, 8 * VECTOR_BYTES // dtype.bitwidth)


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    """Emit a choice of lanes from two vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    """Emit ``value`` itself if it is a vector, else a copy of it in every lane."""
    if isinstance(given, Vector):
        return value
    blank = context.get_value_type(wanted)(ir.Undefined)
    one = builder.insert_element(blank, context.cast(builder, value, given, wanted.dtype), I32(0))
    return shuffle(builder, one, blank, [0] * wanted.lanes)


def emit_first_lanes(builder: Any, lanes: int, count: Any) -> Any:
    """Emit the mask of the lanes below ``count``."""
    indices = ir.VectorType(I32, lanes)
    count = builder.trunc(call(builder, "llvm.smin.i64", I64, count, I64(lanes)), I32)
    limit = builder.insert_element(indices(ir.Undefined), count, I32(0))
    limits = shuffle(builder, limit, limit, [0] * lanes)
    return builder.icmp_signed("<", indices([*range(lanes)]), limits)


def llvm_suffix(kind: Any) -> str:
    """How LLVM spells a vector type in the name of a built-in."""
    return f"v{kind.count}{kind.element.intrinsic_name}"


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call of an LLVM built-in or a C function."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(declare_function(builder.module, kind, name), args)


def _lanewise(name: str) -> Callable[..., Any]:
    return lambda builder, x, *rest: call(
        builder, f"llvm.{name}.{llvm_suffix(x.type)}", x.type, x, *rest
    )


def _operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    wanted = next(kind for kind in kinds if isinstance(kind, Vector))
    return [as_vector(context, builder, *pair, wanted) for pair in zip(values, kinds, strict=True)]


def _define_operator(operations: Any, on_floats: Any, on_integers: Any, compares: bool) -> None:
    def typer(left: Any, right: Any) -> Vector | None:
        vector = next((side for side in (left, right) if isinstance(side, Vector)), None)
        return Vector(types.boolean, vector.lanes) if vector and compares else vector

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = _operands(context, builder, signature.args, args)
        emit = on_integers if isinstance(left.type.element, ir.IntType) else on_floats
        return emit(builder, left, right)

    for operation in operations:
        type_callable(operation)(lambda context: typer)
        for sides in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(operation, *sides)(lower)


def _instruction(name: str, **options: Any) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, name)(left, right, **options)


def _comparison(name: str, symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, name)(symbol, left, right)


# "contract" lets a product and a sum fuse. Unlike fastmath, it keeps NaN and infinity.
_add, _subtract, _multiply, _divide = (
    _instruction(name, flags=["contract"]) for name in ("fadd", "fsub", "fmul", "fdiv")
)
for _names, _on_floats, _on_integers in [
    ("add iadd", _add, "add"),
    ("sub isub", _subtract, "sub"),
    ("mul imul", _multiply, "mul"),
    ("truediv itruediv", _divide, "udiv"),
    ("xor", None, "xor"),
    ("or_", None, "or_"),
    ("rshift", None, "lshr"),
]:
    _operations = [getattr(operator, name) for name in _names.split()]
    _define_operator(_operations, _on_floats, _instruction(_on_integers), compares=False)
for _operation, _symbol in (operator.gt, ">"), (operator.le, "<="), (operator.eq, "=="):
    _emitters = _comparison("fcmp_ordered", _symbol), _comparison("icmp_unsigned", _symbol)
    _define_operator([_operation], *_emitters, compares=True)


def _unary(emit: Callable[..., Any]) -> Any:
    def function(typing: Any, x: Any) -> Any:
        return x(x), lambda context, builder, signature, args: emit(builder, *args)

    return intrinsic(function)


def _integers_like(x: Any) -> Any:
    return ir.VectorType(I32 if x.type.element == ir.FloatType() else I64, x.type.count)


def _emit_exp(builder: Any, x: Any) -> Any:
    """``2^n * exp(r)`` with a Taylor series for ``|r| <= log(2) / 2``; good to a few ulps."""
    kind, integers = x.type, _integers_like(x)
    info = np.finfo(np.float32 if integers.element == I32 else np.float64)
    bias, degree = info.maxexp - 1, 7 if info.bits == 32 else 13
    # At these limits the exponent field is all zeros or all ones: the result is 0 or infinity.
    for symbol, limit in ("<", kind(-bias * math.log(2))), (">", kind((bias + 1) * math.log(2))):
        x = builder.select(builder.fcmp_ordered(symbol, x, limit), limit, x)
    # Adding this number rounds to an integer and leaves n + bias in the low bits.
    rounder = kind(1.5 * 2.0**info.nmant + bias)
    shifted = _add(builder, _multiply(builder, x, kind(1 / math.log(2))), rounder)
    n = builder.fsub(shifted, rounder)
    for part in 355 / 512, -2.1219444005469058e-4:  # log(2), split so that n * part is exact
        x = _subtract(builder, x, _multiply(builder, n, kind(part)))
    series = kind(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = _add(builder, _multiply(builder, series, x), kind(1 / math.factorial(power)))
    exponent = builder.shl(builder.bitcast(shifted, integers), integers(info.nmant))
    return builder.fmul(series, builder.bitcast(exponent, kind))


sqrt = _unary(_lanewise("sqrt"))
abs = _unary(_lanewise("fabs"))
bitwise_count = _unary(_lanewise("ctpop"))
exp = _unary(_emit_exp)
log = _unary(_lanewise("log"))


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Choose lane by lane; one of the two choices may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_operands(context, builder, signature.args[1:], args[1:]))

    result = chosen if isinstance(chosen, Vector) else otherwise
    return result(condition, chosen, otherwise), emit


@intrinsic
def larger_magnitude(typing: Any, peak: Any, x: Any) -> Any:
    """``max(peak, |x|)``. Comparing the bits as integers lets NaN win."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pair = args[0], _lanewise("fabs")(builder, args[1])
        bits = [builder.bitcast(value, _integers_like(value)) for value in pair]
        return builder.bitcast(_lanewise("smax")(builder, *bits), args[0].type)

    return peak(peak, x), emit


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (x,) = args
        while half := x.type.count // 2:
            low, high = (shuffle(builder, x, x, [*range(at, at + half)]) for at in (0, half))
            x = combine(builder, low, high)
        return builder.extract_element(x, I32(0))

    def function(typing: Any, x: Any) -> Any:
        return x.dtype(x), emit

    return intrinsic(function)


sum = _reduction(_add)
prod = _reduction(_multiply)
max = _reduction(_lanewise("maximum"))


@intrinsic
def lane_numbers(typing: Any, like: Any) -> Any:
    """0, 1, 2, ... as uint32, with as many lanes as ``like``."""
    numbers = ir.VectorType(I32, like.lanes)([*range(like.lanes)])
    return Vector(types.uint32, like.lanes)(like), lambda *_: numbers


@intrinsic
def as_floats(typing: Any, integers: Any, like: Any) -> Any:
    """Convert integers below 2^31 to the type of ``like``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(args[0], args[1].type)

    return like(integers, like), emit


@intrinsic
def nonzero_lanes(typing: Any, x: Any) -> Any:
    """An integer with one bit set for each lane that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_unordered("!=", args[0], args[0].type(0.0))
        return builder.zext(builder.bitcast(flags, ir.IntType(x.lanes)), I64)

    return types.int64(x), emit


@intrinsic
def first_lanes(typing: Any, like: Any, count: Any) -> Any:
    """A mask for `where` that holds in the first ``count`` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_first_lanes(builder, like.lanes, args[1])

    return Vector(types.boolean, like.lanes)(like, types.int64), emit


@intrinsic
def convert(typing: Any, x: Any, like: Any) -> Any:
    """The same lanes in the float type of the array ``like``."""
    result = Vector(like.dtype, x.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        resize = builder.fpext if like.dtype.bitwidth > x.dtype.bitwidth else builder.fptrunc
        return resize(args[0], context.get_value_type(result))

    return result(x, like), emit
