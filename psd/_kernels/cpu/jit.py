"""How kernels are compiled and cached on disk."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, config
from numba.extending import register_jitable

from .. import formulas
from ..compiling import compiling

# Kernels never allocate, so they go without reference counts, which threads would fight over.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

# For functions that kernels call. An `inline` one stays a plain function to Python.
inline = register_jitable(forceinline=True, **_OPTIONS)
subroutine = numba.njit(no_cpython_wrapper=True, **_OPTIONS)

for _, _formula in inspect.getmembers(formulas, inspect.isfunction):
    if _formula.__module__ == formulas.__name__:
        inline(_formula)


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _Cache(caching.FunctionCache):
    """Numba's cache, keyed on all kernel sources.

    Numba's own key misses an edit to a helper in another file, and never matches a closure.
    """

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple(), config.BOUNDSCHECK, _source_digest()


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first call, release the GIL, and cache where a folder is writable."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher.compile = compiling()(dispatcher.compile)
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _Cache(function)
    return dispatcher
