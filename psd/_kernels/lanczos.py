"""Lanczos's method: the best estimates of a spectrum's ends that the power method's steps span."""

from collections.abc import Iterator

import numpy as np

from .._backend import Array, namespace
from .dispatch import cpu_kernels
from .factorizations import eigvalsh


def ritz_values(
    matrix: Array, start: Array, of_gram: bool, steps: int, every: int
) -> Iterator[tuple[float, float]]:
    """Inner bounds on the eigenvalues of ``matrix.T @ matrix``, or else of a Gram matrix itself.

    They come after each ``every`` steps, and the lower one is good to three digits. Lost
    orthogonality only repeats eigenvalues that have converged, so three vectors suffice.
    """
    if start.shape != matrix.shape[1:] or not (of_gram or start.shape == matrix.shape[:1]):
        raise ValueError(f"a vector of shape {start.shape} does not fit a matrix {matrix.shape}")
    if cpu := cpu_kernels(matrix):
        yield from cpu.ritz_values(cpu.contiguous(matrix), start, of_gram, steps, every)
        return
    eps = float(namespace(start).finfo(start.dtype).eps)
    diagonal: list[float] = []
    couplings: list[float] = []
    previous, residual, length = start * 0, start, float(start @ start) ** 0.5
    for _ in range(steps):
        vector = residual / length
        residual = (matrix @ vector @ matrix if of_gram else matrix @ vector) - length * previous
        diagonal.append(float(residual @ vector))
        residual, previous = residual - diagonal[-1] * vector, vector
        length = float(residual @ residual) ** 0.5
        exhausted = length <= eps * max(diagonal)
        if exhausted or len(diagonal) % every == 0:
            values = eigvalsh(np.diag(diagonal) + np.diag(couplings, -1))
            yield float(values[0]), float(values[-1])
        if exhausted:
            return
        couplings.append(length)
