"""How kernels are compiled. No other module uses a private name of Numba's.

Importing it raises if one of those names is gone, and the portable definitions then serve.
"""

import functools
import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import caching, cgutils, codegen, compiler, config, serialize
from numba.extending import register_jitable
from numba.np import arrayobj

from .. import formulas
from ..dispatch import JitDisabledError, compiling
from . import cache

if config.DISABLE_JIT:
    raise JitDisabledError

# What this module calls or overrides. Attributes of instances are tried by the first kernel.
PRIVATE_NAMES = {
    "core.caching.FunctionCache": "cache_path",
    "core.caching.NullCache": "load_overload save_overload",
    "core.cgutils": "alloca_once do_boundscheck get_or_insert_function unpack_tuple",
    "core.codegen": "get_host_cpu_features",
    "core.codegen.JITCPUCodegen": "_module_pass_manager magic_tuple",
    "core.codegen.JITCodeLibrary": "_optimize_final_module _optimize_functions",
    "core.compiler.CompileResult": "_rebuild _reduce",
    "core.compiler.Compiler": "define_pipelines",
    "core.config": "BOUNDSCHECK CPU_FEATURES",
    "core.cpu.CPUContext": "add_linking_libs call_internal_no_propagate codegen make_array",
    "core.dispatcher.Dispatcher": "_insert compile get_compile_result",
    "core.serialize": "dumps",
    "np.arrayobj": "populate_array",
}
for _owner, _names in PRIVATE_NAMES.items():
    for _name in _names.split():
        pkgutil.resolve_name(f"numba.{_owner}.{_name}")

CHECKS_BOUNDS = bool(config.BOUNDSCHECK)
# An empty setting means a processor with no extensions, not this one.
CPU_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")

stack_slot = cgutils.alloca_once
check_bounds = cgutils.do_boundscheck
declare_function = cgutils.get_or_insert_function
unpack_tuple = cgutils.unpack_tuple


def array_memory(context: Any, builder: Any, kind: Any, array: Any) -> tuple[Any, Any]:
    """Emit the pointer to an array's first entry, and its number of entries."""
    fields = context.make_array(kind)(context, builder, array)
    return fields.data, fields.nitems


def array_over(context: Any, builder: Any, kind: Any, pointer: Any, size: Any) -> Any:
    """Emit a flat array over memory that it does not own."""
    array, itemsize = context.make_array(kind)(context, builder), kind.dtype.bitwidth // 8
    shape, strides = [size], [context.get_constant(types.intp, itemsize)]
    arrayobj.populate_array(array, pointer, shape, strides, itemsize, meminfo=None)
    return array._getvalue()


def call_subroutine(context: Any, builder: Any, function: Any, kinds: Any, args: Any) -> Any:
    """Emit a call of a `subroutine` that returns nothing. The result is whether it raised."""
    result = function.get_compile_result(types.void(*kinds))
    context.add_linking_libs([result.library])
    status, _ = context.call_internal_no_propagate(builder, result.fndesc, result.signature, args)
    return status.is_error


# Leaving out the work that these kernels have no use for halves the time to compile them.
# These passes serve closures, `with`, literals and array expressions.
_UNNEEDED_PASSES = {
    "DeadBranchPrune",
    "FindLiterallyCalls",
    "InlineClosureLikes",
    "InlineInlinables",
    "InlineOverloads",
    "LiteralPropagationSubPipelinePass",
    "LiteralUnroll",
    "MakeFunctionToJitFunction",
    "NopythonRewrites",
    "RewriteDynamicRaises",
    "RewriteSemanticConstants",
    "WithLifting",
}
# The kernels spell out their own vectors.
_NO_VECTORISING = {"opt": 2, "loop_vectorize": False, "slp_vectorize": False}


class _KernelLibrary(codegen.JITCodeLibrary):
    """Optimised once. Numba's earlier rounds are there to remove reference counts."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager(**_NO_VECTORISING)
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    """Neither optimised nor made machine code, since every caller does both again."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        _set_linkage(self._shared_module, "linkonce_odr")
        _set_linkage(self._final_module, "available_externally")


def _set_linkage(module: Any, linkage: str) -> None:
    for function in module.functions:
        if not function.is_declaration and function.linkage.name != "internal":
            function.linkage = linkage


class _KernelCompiler(compiler.Compiler):
    """For a function that Python calls."""

    library_type: Any = _KernelLibrary

    def define_pipelines(self) -> list[Any]:
        """Called by Numba."""
        state, pipelines = self.state, super().define_pipelines()
        state.library = self.library_type(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        for pipeline in pipelines:
            pipeline.passes = [p for p in pipeline.passes if p[0].__name__ not in _UNNEEDED_PASSES]
        return pipelines


class _HelperCompiler(_KernelCompiler):
    """For a function that only kernels call."""

    library_type = _HelperLibrary


@functools.cache
def _cache_folder() -> Path | None:
    """Where Numba would cache a function of this package; None if no such folder is writable."""
    if not cache.SOURCE_FILES:
        # In a frozen program nothing would tell one version's kernels from the next's.
        return None
    try:
        return Path(caching.FunctionCache(compiled).cache_path)
    except RuntimeError:
        return None


class _DiskCache(caching.NullCache):
    """Connects a kernel's dispatcher to `cache`."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name

    def _path(self, signature: Any, context: Any) -> Path:
        target = context.codegen().magic_tuple(), numba.__version__, sys.version, CHECKS_BOUNDS
        return cache.path_of(self.folder, self.name, (signature, target))

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Unlike Numba's own, this does not first import all that Numba can compile.
        contents = cache.read(self._path(signature, context))
        return contents and compiler.CompileResult._rebuild(context, *pickle.loads(contents))

    def save_overload(self, signature: Any, result: Any) -> None:
        # Addresses within this process would be wrong in the next.
        if not result.library.has_dynamic_globals:
            path = self._path(signature, result.target_context)
            cache.write(path, serialize.dumps(result._reduce()))


def _writable(kind: Any) -> Any:
    if isinstance(kind, types.Array):
        return kind.copy(readonly=False)
    if isinstance(kind, types.BaseTuple):
        named = getattr(kind, "instance_class", None)
        return types.BaseTuple.from_types([*map(_writable, kind)], named)
    return kind


# Kernels never allocate, so they go without reference counts, which threads would fight over.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first call, release the GIL, and cache where a folder is writable."""
    dispatcher = numba.njit(nogil=True, pipeline_class=_KernelCompiler, **_OPTIONS)(function)
    compile_exactly = dispatcher.compile

    @compiling()
    def compile_once(signature: tuple[Any, ...]) -> Any:
        # No kernel writes to its inputs, so one version serves read-only arrays too.
        shared = tuple(map(_writable, signature))
        entry_point = compile_exactly(shared)
        if shared != signature:
            dispatcher._insert([kind._code for kind in signature], entry_point, False)
        return entry_point

    dispatcher.compile = compile_once
    if not isinstance(dispatcher._cache, caching.NullCache):
        raise TypeError("a dispatcher's _cache is no longer its cache")
    if folder := _cache_folder():
        module = function.__module__.rpartition(".")[2]
        dispatcher._cache = _DiskCache(folder, f"{module}.{function.__qualname__}")
    return dispatcher


# For functions that kernels call. An `inline` one stays a plain function to Python.
inline = register_jitable(forceinline=True, pipeline_class=_HelperCompiler, **_OPTIONS)
subroutine = numba.njit(
    no_cpython_wrapper=True, forceinline=False, pipeline_class=_HelperCompiler, **_OPTIONS
)

for _, _formula in inspect.getmembers(formulas, inspect.isfunction):
    if _formula.__module__ == formulas.__name__:
        inline(_formula)
