"""Products against NumPy's in float64, on shapes that cross every tile and block edge."""

import numpy as np
import pytest

from psd import _kernels
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp

# Rows, inner size and columns.
SHAPES = [
    (3, 5, 7), (1, 700, 401), (701, 400, 1), (611, 1, 500), (67, 65, 63), (121, 257, 33),
    (119, 255, 257), (241, 513, 31), (7, 300, 521), (130, 100, 32), (50, 256, 128), (49, 64, 384),
    (531, 1100, 19), (40, 1300, 64), (300, 130, 100),
]  # fmt: skip


def tolerance(dtype):
    return 50 * np.finfo(dtype).eps


def stored(xp, matrix, transposed):
    return to_xp(xp, matrix.T.copy()).T if transposed else to_xp(xp, matrix)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("sparse", [None, "left", "right"])
def test_matmul(xp, dtype, rng, shape, sparse):
    left, right = (rng.standard_normal(sides).astype(dtype) for sides in (shape[:2], shape[1:]))
    if sparse:
        # Rows from empty to full, and few enough entries in all for the sparse kernel.
        thinned = left if sparse == "left" else right.T
        thinned *= (
            rng.random(thinned.shape) < np.linspace(0.02, 1, len(thinned))[:, None] ** 8 + 0.02
        )
    expected = left.astype(float) @ right
    for flips in np.ndindex(2, 2):
        a, b = stored(xp, left, flips[0]), stored(xp, right, flips[1])
        for factor in b, _kernels.factor(b):
            result = to_numpy(_kernels.matmul(a, factor, sparse))
            assert result.dtype == dtype
            assert_close(result, expected, tolerance(dtype))


@pytest.mark.parametrize("shape", [*SHAPES[4:], (1030, 61, 40), (21, 121, 433)], ids=str)
@pytest.mark.parametrize("low", [0, -1])
def test_a_factor_of_two_values(dtype, rng, shape, low):
    states = np.where(rng.random(shape[:2]) < 0.45, 1, low).astype(dtype)
    # Whole numbers add up exactly, in any order.
    weight = rng.integers(-99, 99, shape[1:]).astype(dtype)
    expected = states @ weight
    for flips in np.ndindex(2, 2):
        a, b = stored(np, states, flips[0]), stored(np, weight, flips[1])
        assert_identical(_kernels.matmul(a, b, "left"), expected)
        assert_identical(_kernels.matmul(a, _kernels.factor(b), "left"), expected)
        assert_identical(_kernels.matmul(b.T, a.T, "right"), expected.T)


@pytest.mark.parametrize("stranger", [0.5, -1, 2, np.nan])
@pytest.mark.parametrize("place", [(0, 1), (50, 59), (99, 120)], ids=str)
def test_one_other_value_among_zeros_and_ones(dtype, rng, stranger, place):
    states, weight = (rng.random((100, 121)) < 0.5).astype(dtype), np.ones((121, 100), dtype)
    states[place] = stranger
    assert_identical(_kernels.matmul(states, weight, "left"), np.einsum("ik,kj", states, weight))


@pytest.mark.parametrize("sparse", ["left", "right"])
def test_a_sparse_factor_of_zeros_or_with_a_nan(xp, dtype, sparse):
    zeros, ones = np.zeros((128, 128), dtype), np.ones((128, 128), dtype)
    zeros[7, 7] = np.nan
    left, right = (zeros, ones) if sparse == "left" else (ones, zeros)
    result = _kernels.matmul(*to_xp(xp, (left, right)), sparse)
    assert_identical(result, np.einsum("ik,kj->ij", left, right))


def test_matmul_refuses_shapes_that_do_not_fit(xp):
    with pytest.raises(ValueError, match=r"(?i)mismatch|shape|dimension"):
        _kernels.matmul(xp.ones((100, 100)), xp.ones((99, 100)))


@pytest.mark.parametrize("shape", [(5, 3), (300, 47), (70, 65), (33, 301), (9001, 9)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_gram(xp, dtype, rng, shape, transposed):
    x = rng.standard_normal(shape).astype(dtype)
    result = _kernels.gram(stored(xp, x, transposed))
    assert_close(result, x.astype(float).T @ x, tolerance(dtype))


@pytest.mark.parametrize("shape", [(3, 5), (257, 257), (1, 70001), (70001, 1), (2051, 33)], ids=str)
def test_lanczos_finds_the_norm_of_a_positive_matrix(xp, dtype, rng, shape):
    matrix, start = rng.random(shape).astype(dtype), rng.random(shape[1]).astype(dtype)
    *_, greatest = _kernels.ritz_values(*to_xp(xp, (matrix, start)), 8, 4)
    assert_close(greatest, np.linalg.norm(matrix.astype(float), 2) ** 2, 4 * tolerance(dtype))


@pytest.mark.parametrize("shape", [(1, 9), (7, 9), (8, 8), (63, 65), (129, 257)], ids=str)
def test_contiguous(dtype, rng, shape):
    x = rng.standard_normal(shape).astype(dtype)
    for view in x, x.T, x[::-1, ::2]:
        result = _kernels.contiguous(view)
        assert result.flags.c_contiguous
        assert_identical(result, view)


@pytest.mark.parametrize("side", [1, 7, 33, 139])
def test_combine(xp, dtype, rng, side):
    first, second = rng.standard_normal((2, side, side)).astype(dtype)
    result = _kernels.combine(1.5, -2.0, to_xp(xp, first), 0.25, stored(xp, second, True))
    assert_close(result, 1.5 * np.eye(side) - 2 * first + second / 4, tolerance(dtype))
