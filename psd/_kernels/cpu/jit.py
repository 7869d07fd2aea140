"""How kernels are compiled and cached on disk."""

import contextlib
import functools
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, config, types
from numba.core.types.containers import BaseTuple
from numba.extending import register_jitable

from .. import formulas
from ..compiling import compiling, note_miss
from .pipeline import HelperCompiler, KernelCompiler

# Kernels never allocate, so they go without reference counts, which threads would fight over.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

# For functions that kernels call. An `inline` one stays a plain function to Python.
inline = register_jitable(forceinline=True, pipeline_class=HelperCompiler, **_OPTIONS)
subroutine = numba.njit(
    no_cpython_wrapper=True, forceinline=False, pipeline_class=HelperCompiler, **_OPTIONS
)

for _, _formula in inspect.getmembers(formulas, inspect.isfunction):
    if _formula.__module__ == formulas.__name__:
        inline(_formula)


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _Files(caching.IndexDataCacheFile):
    """One file for each signature, processor and state of the kernels' sources.

    Numba's own index misses an edit to a helper in another file, never matches a closure, and
    mixes up signatures that two processes save at once.
    """

    def _name(self, key: Any) -> str:
        identity = key, numba.__version__, config.BOUNDSCHECK, _source_digest()
        return self._data_name(0) + "." + hashlib.sha256(repr(identity).encode()).hexdigest()[:20]

    def save(self, key: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            self._save_data(self._name(key), data)

    def load(self, key: Any) -> Any:
        try:
            return self._load_data(self._name(key))
        except (OSError, EOFError, pickle.UnpicklingError):
            note_miss()
            return None


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, function.__qualname__, source_stamp=None)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import all that it can compile, which takes half a second.
        return self._load_overload(signature, context)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple(), sys.version


def _writable(kind: Any) -> Any:
    if isinstance(kind, types.Array):
        return kind.copy(readonly=False)
    if isinstance(kind, BaseTuple):
        named = getattr(kind, "instance_class", None)
        return BaseTuple.from_types([*map(_writable, kind)], named)
    return kind


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first call, release the GIL, and cache where a folder is writable."""
    dispatcher = numba.njit(nogil=True, pipeline_class=KernelCompiler, **_OPTIONS)(function)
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
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _Cache(function)
    return dispatcher
