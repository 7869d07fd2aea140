"""The machine-level pieces of the thread team: atomic words, and tasks as C functions."""

import sys
import uuid
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .compiler import array_memory, call_subroutine, stack_slot, unpack_tuple
from .simd import I32, I64, call

# failed = task(address of its arguments, task number, address of the thread's workspace)
_TASK = ir.FunctionType(I64, [I64, I64, I64])


def _word(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data, _ = array_memory(context, builder, signature.args[0], args[0])
    return builder.gep(data, [args[1]])


@intrinsic
def read(typing: Any, words: Any, index: Any) -> Any:
    """Load a word that another thread may write."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_word(context, builder, signature, args), "seq_cst", 8)

    return types.int64(words, types.int64), emit


@intrinsic
def add(typing: Any, words: Any, index: Any, amount: Any) -> Any:
    """Add to a word and return its old value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = _word(context, builder, signature, args)
        return builder.atomic_rmw("add", word, args[2], "seq_cst")

    return types.int64(words, types.int64, types.int64), emit


@intrinsic
def replace(typing: Any, words: Any, index: Any, old: Any, new: Any) -> Any:
    """Set a word to ``new`` if it holds ``old``, and say whether it did."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = _word(context, builder, signature, args)
        return builder.extract_value(builder.cmpxchg(word, args[2], args[3], "seq_cst"), 1)

    return types.boolean(words, types.int64, types.int64, types.int64), emit


@intrinsic
def yield_core(typing: Any) -> Any:
    """Let any other thread that is ready have this core."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)

    return types.void(), emit


@intrinsic
def run_task(typing: Any, function: Any, arguments: Any, number: Any, workspace: Any) -> Any:
    """Call a task through the two addresses from `binder`; the result is 1 if it raised."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], _TASK.as_pointer()), args[1:])

    return types.int64(*[types.int64] * 4), emit


@intrinsic
def run_on_openmp(typing: Any, gomp_parallel: Any, function: Any, arguments: Any) -> Any:
    """Have each of OpenMP's threads call a task that takes no leading words, and wait for all."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64, I64, I32, I32])
        # The zeros ask for the usual number of threads, and for no binding to cores.
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [*args[1:], I32(0), I32(0)])

    return types.void(*[types.int64] * 3), emit


def binder(task: Any, leading_words: int) -> Any:
    """Make ``bind(args)``, which gives the addresses of ``task`` and of a copy of ``args``.

    Before those, the task takes the first ``leading_words`` of its number and its workspace.
    The copy is on the stack of the function that calls ``bind``.
    """

    def bind(typing: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            copy = stack_slot(builder, args[0].type)
            builder.store(args[0], copy)
            # Not internal, which would make machine code of it in a helper's library too.
            wrapper = ir.Function(builder.module, _TASK, f"task_{uuid.uuid4().hex}")
            body = ir.IRBuilder(wrapper.append_basic_block())
            address, *leading = wrapper.args[: 1 + leading_words]
            values = unpack_tuple(body, body.load(body.inttoptr(address, copy.type)))
            kinds = *[types.int64] * len(leading), *arguments
            body.ret(
                body.zext(call_subroutine(context, body, task, kinds, [*leading, *values]), I64)
            )
            addresses = [builder.ptrtoint(pointer, I64) for pointer in (wrapper, copy)]
            return context.make_tuple(builder, signature.return_type, addresses)

        return types.UniTuple(types.int64, 2)(arguments), emit

    return intrinsic(bind)
