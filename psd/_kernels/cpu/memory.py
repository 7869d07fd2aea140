"""Moving vectors between registers and C-contiguous arrays, addressed by flat offset."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .compiler import CHECKS_BOUNDS, array_memory, array_over, check_bounds, stack_slot
from .simd import (
    I8,
    I32,
    I64,
    VECTOR_BYTES,
    Vector,
    as_vector,
    call,
    emit_first_lanes,
    llvm_suffix,
    shuffle,
    vector_of,
)

# The side of the square that `transpose_square` moves.
SQUARE = 8
# The lanes whose flags make one byte.
OCTET = 8
# A thread's stack may be small, so large temporaries go to its workspace, which has two slots.
_MAX_STACK_BYTES = 2**11
SLOT_BYTES = 320 * 2**10
WORKSPACE_BYTES = 2 * SLOT_BYTES


def _address(
    context: Any, builder: Any, kind: Any, array: Any, offset: Any, count: Any, target: Any
) -> Any:
    """Emit a pointer to ``count`` entries, checked when NUMBA_BOUNDSCHECK is set."""
    data, size = array_memory(context, builder, kind, array)
    if CHECKS_BOUNDS:
        with builder.if_then(builder.icmp_signed(">", count, I64(0))):
            for index in offset, builder.add(offset, builder.sub(count, I64(1))):
                check_bounds(context, builder, index, size)
    return builder.bitcast(builder.gep(data, [offset]), target.as_pointer())


def _partial_access(context: Any, builder: Any, signature: Any, args: Any, vector: Any) -> Any:
    """Emit the pointer, whether all lanes are wanted, and the mask of those that are."""
    array, offset, count = args[:3]
    whole = builder.icmp_signed(">=", count, I64(vector.lanes))
    count = builder.select(whole, I64(vector.lanes), count)
    kind = context.get_value_type(vector)
    pointer = _address(context, builder, signature.args[0], array, offset, count, kind)
    return kind, pointer, whole, emit_first_lanes(builder, vector.lanes, count)


@intrinsic
def lanes(typing: Any, array: Any) -> Any:
    """How many entries of ``array`` a vector holds: a constant to the compiler."""
    return types.int64(array), lambda *_: I64(vector_of(array.dtype).lanes)


@intrinsic
def full(typing: Any, array: Any, value: Any) -> Any:
    """A vector of the dtype of ``array`` with ``value`` in every lane."""
    vector = vector_of(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return as_vector(context, builder, args[1], value, vector)

    return vector(array, value), emit


@intrinsic
def item(typing: Any, array: Any, offset: Any) -> Any:
    """One entry, without the test for a negative index that Numba's own indexing makes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_data_type(array.dtype)
        return builder.load(_address(context, builder, array, args[0], args[1], I64(1), kind))

    return array.dtype(array, types.int64), emit


def _reader(vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, pointer, whole, mask = _partial_access(context, builder, signature, args, vector)
        result = stack_slot(builder, kind)
        with builder.if_else(whole, likely=True) as (plain, masked):
            with plain:
                builder.store(builder.load(pointer, align=1), result)
            with masked:
                name = f"llvm.masked.load.{llvm_suffix(kind)}.p0"
                builder.store(call(builder, name, kind, pointer, I32(1), mask, kind(None)), result)
        return builder.load(result)

    return emit


@intrinsic
def load(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Read a vector. Lanes from ``count`` on are zero, and their memory is not touched."""
    vector = vector_of(array.dtype)
    return vector(array, types.int64, types.int64), _reader(vector)


@intrinsic
def load_like(typing: Any, array: Any, offset: Any, count: Any, like: Any) -> Any:
    """As `load`, with as many lanes as the vector ``like``."""
    vector = Vector(array.dtype, like.lanes)
    return vector(array, types.int64, types.int64, like), _reader(vector)


def _writer(vector: Any, write_whole: Callable[..., None]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind, pointer, whole, mask = _partial_access(context, builder, signature, args, vector)
        with builder.if_else(whole, likely=True) as (plain, masked):
            with plain:
                write_whole(builder, pointer, *args[3:])
            with masked:
                name = f"llvm.masked.store.{llvm_suffix(kind)}.p0"
                call(builder, name, ir.VoidType(), args[3], pointer, I32(1), mask)

    return emit


def _emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, pointer, align=1)


def _emit_stream(builder: Any, pointer: Any, vector: Any, bypasses: Any) -> None:
    line, nothing = min(VECTOR_BYTES, 64), ir.FunctionType(ir.VoidType(), [])
    excess = builder.and_(builder.ptrtoint(pointer, I64), I64(line - 1))
    is_aligned = builder.icmp_signed("==", excess, I64(0))
    with builder.if_else(builder.and_(bypasses, is_aligned)) as (past, through):
        with past:
            # Empty assembly on both sides keeps LLVM from merging the two stores, hint and all.
            builder.asm(nothing, "", "", [], side_effect=True)
            hint = builder.module.add_metadata([I32(1)])
            builder.store(vector, pointer, align=line).set_metadata("nontemporal", hint)
            builder.asm(nothing, "", "", [], side_effect=True)
        with through:
            _emit_store(builder, pointer, vector)


@intrinsic
def store(typing: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Write the first ``count`` lanes of a vector."""
    signature = types.void(array, types.int64, types.int64, vector)
    return (signature, _writer(vector, _emit_store)) if vector.dtype == array.dtype else None


@intrinsic
def stream(typing: Any, array: Any, offset: Any, count: Any, vector: Any, bypasses: Any) -> Any:
    """As `store`. If it ``bypasses`` the caches, the line is not fetched first."""
    signature = types.void(array, types.int64, types.int64, vector, types.boolean)
    return (signature, _writer(vector, _emit_stream)) if vector.dtype == array.dtype else None


@intrinsic
def load_octet(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """As `load`, with ``OCTET`` lanes."""
    vector = Vector(array.dtype, OCTET)
    return vector(array, types.int64, types.int64), _reader(vector)


@intrinsic
def append_nonzeros(typing: Any, indices: Any, values: Any, at: Any, x: Any, first: Any) -> Any:
    """List an octet's nonzero lanes from ``at`` on, as bytes numbered from ``first`` and as values.

    Returns the new end of the lists. A table spares it all branches; it writes ``OCTET`` entries.
    """
    orders = [sorted(range(OCTET), key=lambda i: not byte >> i & 1) for byte in range(2**OCTET)]
    table = ir.ArrayType(I8, OCTET * len(orders))(bytearray(b"".join(map(bytes, orders))))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        end, entries, octet = args[2], args[3], ir.VectorType(I8, OCTET)
        flags = builder.fcmp_unordered("!=", entries, entries.type(0.0))
        byte = builder.zext(builder.bitcast(flags, octet.element), I64)
        rows = context.insert_unique_const(builder.module, "nonzeros_first", table)
        order = builder.load(
            builder.gep(builder.bitcast(rows, octet.as_pointer()), [byte]), align=1
        )
        wide, moved = builder.zext(order, ir.VectorType(I32, OCTET)), entries
        for lane in map(I32, range(OCTET)):
            # LLVM makes one permutation of these.
            entry = builder.extract_element(entries, builder.extract_element(wide, lane))
            moved = builder.insert_element(moved, entry, lane)
        start = as_vector(context, builder, args[4], types.int64, Vector(types.uint8, OCTET))
        for kind, array, vector in zip(
            signature.args, args, (builder.add(order, start), moved), strict=False
        ):
            target = _address(context, builder, kind, array, end, I64(OCTET), vector.type)
            builder.store(vector, target, align=1)
        return builder.add(end, builder.ctpop(byte))

    return types.int64(indices, values, types.int64, x, types.int64), emit


def _prefetcher(writes: bool, level: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data, _ = array_memory(context, builder, signature.args[0], args[0])
        start = builder.bitcast(builder.gep(data, [args[1]]), I8.as_pointer())
        for line in range(0, VECTOR_BYTES, 64):
            address, hints = builder.gep(start, [I64(line)]), map(I32, (int(writes), 4 - level, 1))
            call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)

    return emit


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start to fetch the vector at ``offset`` into the second-level cache. It may lie outside."""
    return types.void(array, types.int64), _prefetcher(writes=False, level=2)


@intrinsic
def prefetch_to_write(typing: Any, array: Any, offset: Any) -> Any:
    """As `prefetch`, into the first-level cache, so that a store will not wait for its line."""
    return types.void(array, types.int64), _prefetcher(writes=True, level=1)


@intrinsic
def never_inline(typing: Any) -> Any:
    """Keep the calling function from being inlined, so that its loops have every register."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.add("noinline")

    return types.void(), emit


@intrinsic
def transpose_square(
    typing: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, to_stride: Any
) -> Any:
    """Copy a ``SQUARE`` x ``SQUARE`` block, transposed in registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row = ir.VectorType(context.get_data_type(source.dtype), SQUARE)

        def pointers(kind: Any, array: Any, first: Any, step: Any) -> list[Any]:
            offsets = [builder.add(first, builder.mul(step, I64(i))) for i in range(SQUARE)]
            return [_address(context, builder, kind, array, at, I64(SQUARE), row) for at in offsets]

        rows = [builder.load(pointer, align=1) for pointer in pointers(source, *args[:3])]
        # Swap the off-diagonal blocks of side 4, then 2, then 1.
        for side in 4, 2, 1:
            upper = [j - side + SQUARE if j & side else j for j in range(SQUARE)]
            for i in (i for i in range(SQUARE) if not i & side):
                pair = rows[i], rows[i + side]
                rows[i] = shuffle(builder, *pair, upper)
                rows[i + side] = shuffle(builder, *pair, [j + side for j in upper])
        for value, pointer in zip(rows, pointers(target, *args[3:]), strict=True):
            builder.store(value, pointer, align=1)

    offset = types.int64
    return types.void(source, offset, offset, target, offset, offset), emit


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, like: Any, size: Any) -> Any:
    """A small uninitialised array with the dtype of ``like``. ``size`` is a constant."""
    kind = types.Array(like.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = stack_slot(builder, context.get_data_type(like.dtype), size=size.literal_value)
        data.align = VECTOR_BYTES
        return array_over(context, builder, kind, data, I64(size.literal_value))

    return (kind(like, size), emit) if _fits(like, size, _MAX_STACK_BYTES) else None


@intrinsic(prefer_literal=True)
def in_workspace(typing: Any, workspace: Any, slot: Any, like: Any, size: Any) -> Any:
    """As `on_stack`, in slot 0 or 1 of the workspace that `parallel` gives a task."""
    kind = types.Array(like.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.add(args[0], I64(slot.literal_value * SLOT_BYTES))
        data = builder.inttoptr(address, context.get_data_type(like.dtype).as_pointer())
        return array_over(context, builder, kind, data, I64(size.literal_value))

    is_inside = slot.literal_value in (0, 1) and _fits(like, size, SLOT_BYTES)
    return (kind(types.int64, slot, like, size), emit) if is_inside else None


def _fits(like: Any, size: Any, room: int) -> bool:
    return size.literal_value * like.dtype.bitwidth // 8 <= room
