"""Compiling the optimizer's kernels on a second core, while this process compiles the model's.

Numba compiles one function at a time, so that takes a process. The two meet in the disk cache.
"""

import contextlib
import gc
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from .. import _kernels, _tree, optim
from .._tree import Tree

_started: set[str] = set()


def take_a_step(dtype: str) -> None:
    """The other process's work: every kernel of the default optimizers.

    It begins with those that a step needs last, so that the two processes meet in the middle.
    """
    gc.disable()
    matrix = np.random.default_rng(0).random((80, 64)).astype(dtype)
    left, values, right = _kernels.thin_svd(matrix)
    _kernels.residual_norm(left, right, values, 1, 1)
    _kernels.form(_kernels.Direction(left, 1.0, left, right, 1))
    params, optimizer = [matrix, values], optim.adamspectral()
    optimizer.step(params, params, optimizer.init(params))


def _can_start() -> bool:
    # In a frozen or embedded program, the executable is not Python.
    is_python = Path(sys.executable or "").name.startswith("python")
    return is_python and any(pool["num_threads"] > 1 for pool in threadpool_info())


def _dtype_of(params: Tree) -> str:
    leaves = () if params is None else _tree.named("params", params).values()
    is_double = any(str(getattr(leaf, "dtype", "")).endswith("float64") for leaf in leaves)
    return "float64" if is_double else "float32"


def _start(dtype: str) -> subprocess.Popen[bytes]:
    _started.add(dtype)
    # It must import the very same package. One thread spares it the team's own kernel.
    settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import take_a_step; take_a_step({dtype!r})"],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


@contextlib.contextmanager
def head_start(params: Tree) -> Iterator[None]:
    """Start the process if the block has to compile, and end it with the block."""
    with contextlib.ExitStack() as stack:

        def start() -> None:
            # Without it, this process compiles the same kernels a little later.
            with contextlib.suppress(OSError, ValueError):
                if (dtype := _dtype_of(params)) not in _started and _can_start():
                    stack.callback(stack.enter_context(_start(dtype)).kill)

        stack.enter_context(_kernels.at_first_miss(start))
        yield
