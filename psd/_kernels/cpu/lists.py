"""Kernels that read their arrays from a Python list, of which they are given only the ``id``.

Numba takes longer to accept an array than a kernel takes to step a small one. An ``id`` is an
address, and the C APIs of CPython and NumPy fix where an object keeps each of its fields.

A list starts with a NumPy array, and holds None in place of an absent one. The caller keeps it
alive and unchanged during the call.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from ..._backend import Array
from .compiler import array_over, compiled, inline, unpack_tuple
from .simd import I64

_HEADER = object.__basicsize__
# Offsets in bytes: of any object's class, in a list, in an array and in a dtype.
_CLASS = _HEADER - 8
_LENGTH, _ITEMS = _HEADER, _HEADER + 8
_DATA, _NDIM, _SHAPE, _DTYPE, _FLAGS = (_HEADER + 8 * field for field in (0, 1, 2, 5, 6))
_KIND_AND_BYTE_ORDER = _HEADER + 8
_C_CONTIGUOUS = 1


@intrinsic
def _word(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], I64.as_pointer()))

    return types.int64(types.int64), emit


@inline
def _item(arrays: int, index: int) -> int:
    return _word(_word(arrays + _ITEMS) + 8 * index)


@inline
def size_of(arrays: int, index: int) -> int:
    """The number of entries in one of the arrays; 0 for None."""
    array, size = _item(arrays, index), 1
    if _word(array + _CLASS) != _word(_item(arrays, 0) + _CLASS):
        return 0
    for axis in range(_word(array + _NDIM) & 0xFF):
        size *= _word(_word(array + _SHAPE) + 8 * axis)
    return size


@inline
def _location(arrays: int, index: int) -> tuple[int, int]:
    size = size_of(arrays, index)
    return _word(_item(arrays, index) + _DATA) if size else 0, size


# A compiled function cannot return an array that it was not given.
@intrinsic
def listed(typing: Any, arrays: Any, index: Any, like: Any) -> Any:
    """One of the arrays, flat, which must be contiguous and of the dtype of ``like``."""
    kind, locate = types.Array(like.dtype, 1, "C"), typing.resolve_value_type(_location)
    call = locate.get_call_type(typing, (types.int64, types.int64), {})

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, size = unpack_tuple(builder, context.get_function(locate, call)(builder, args[:2]))
        data = builder.inttoptr(address, context.get_data_type(like.dtype).as_pointer())
        return array_over(context, builder, kind, data, size)

    return kind(types.int64, types.int64, like), emit


@inline
def is_same(arrays: int, index: int, other: int) -> bool:
    """Whether two places hold one object."""
    return _item(arrays, index) == _item(arrays, other)


@compiled
def all_plain(arrays: int, count: int, none: int) -> bool:
    """`are_plain` for kernels, which skips the object whose ``id`` is ``none``."""
    first = _item(arrays, 0)
    kind = _word(_word(first + _DTYPE) + _KIND_AND_BYTE_ORDER)
    for index in range(_word(arrays + _LENGTH)):
        array = _item(arrays, index)
        if array != none and not (
            _word(array + _CLASS) == _word(first + _CLASS)
            and _word(array + _FLAGS) & _C_CONTIGUOUS != 0
            and _word(_word(array + _DTYPE) + _KIND_AND_BYTE_ORDER) == kind
            and size_of(arrays, index) == size_of(arrays, index % count)
        ):
            return False
    return True


def are_plain(arrays: list[Array | None], count: int) -> bool:
    """Whether the arrays are contiguous, of one dtype, and of sizes that repeat every ``count``."""
    return all_plain(id(arrays), count, id(None))
