"""Lanczos's method: the best estimate of a norm that the power method's steps span."""

from collections.abc import Iterator

import numpy as np

from .._backend import Array, namespace
from .dispatch import cpu_kernels
from .factorizations import eigh


def ritz_values(matrix: Array, start: Array, steps: int, every: int) -> Iterator[float]:
    """Lower bounds on the greatest eigenvalue of ``matrix.T @ matrix``, after each ``every`` steps.

    Lost orthogonality only repeats eigenvalues that have converged, so three vectors suffice.
    """
    if start.shape != matrix.shape[1:]:
        raise ValueError(f"a vector of shape {start.shape} does not fit a matrix {matrix.shape}")
    if cpu := cpu_kernels(matrix):
        yield from cpu.ritz_values(cpu.contiguous(matrix), start, steps, every)
        return
    eps = float(namespace(start).finfo(start.dtype).eps)
    diagonal: list[float] = []
    couplings: list[float] = []
    previous, residual, length = start * 0, start, float(start @ start) ** 0.5
    for _ in range(steps):
        vector = residual / length
        residual = matrix @ vector @ matrix - length * previous
        diagonal.append(float(residual @ vector))
        residual, previous = residual - diagonal[-1] * vector, vector
        length = float(residual @ residual) ** 0.5
        exhausted = length <= eps * max(diagonal)
        if exhausted or len(diagonal) % every == 0:
            yield float(eigh(np.diag(diagonal) + np.diag(couplings, -1))[0][-1])
        if exhausted:
            return
        couplings.append(length)
