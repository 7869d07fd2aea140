"""One step of the dynamically weighted Halley iteration (Nakatsukasa, Bai and Gygi 2010).

It maps each singular value ``s`` to ``s (a + b s²) / (1 + c s²)``. That keeps the polar factor,
and takes the condition number to less than its cube root.
"""

from .. import _kernels
from .._backend import Array
from ._lanczos import eigenvalue_range

# One step brings this down to 11.
_MAX_CONDITION = 2e4
_LANCZOS_STEPS = 8


def _weights(least: float) -> tuple[float, float, float]:
    """The best ``a, b, c`` for squared singular values from ``least`` to 1."""
    gamma = (4 * (1 - least) / least**2) ** (1 / 3)
    root = (1 + gamma) ** 0.5
    a = root + (2 - gamma + 2 * (2 - least) / (least * root)) ** 0.5
    b = (a - 1) ** 2 / 4
    return a, b, a + b - 1


def _affine(constant: float, slope: float, square: Array) -> Array:
    return _kernels.combine(constant, slope, square, 0.0, square)


def halley_multiplier(gram: Array) -> Array | None:
    """``M`` such that ``X @ M`` is the step, given a float64 ``X.T @ X`` on the CPU.

    None if the condition of ``X`` is past the limit.
    """
    # Both estimates lie inside the spectrum, so leave a margin.
    top = 1.05 * eigenvalue_range(gram, _LANCZOS_STEPS)[1]
    floor = top / _MAX_CONDITION**2
    if floor == 0 or (root := _kernels.inverse_cholesky(gram, floor)) is None:
        return None
    least = 0.9 / eigenvalue_range(root, _LANCZOS_STEPS, of_gram=True)[1]
    if least < floor:
        return None
    a, b, c = _weights(least / top)
    # This matrix has no eigenvalue below 1.
    root = _kernels.inverse_cholesky(_affine(1.0, c / top, gram), 0.5)
    return _affine(b / c / top**0.5, (a - b / c) / top**0.5, _kernels.gram(root))
