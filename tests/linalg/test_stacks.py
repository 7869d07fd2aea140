"""Small matrices and stacks of them, which kernels take whole, against a float64 SVD."""

from bisect import bisect

import numpy as np
import pytest

import psd
from psd import _kernels
from tests.helpers import algorithm_5, assert_close, svd_sharp, to_numpy, to_xp, with_spectrum

SHAPES = [(1, 1), (1, 7), (9, 1), (10, 10), (5, 3, 3), (2, 3, 17, 8), (11, 33, 70), (2, 130, 101)]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def with_values(x, function):
    left, values, right = np.linalg.svd(x.astype(float), full_matrices=False)
    return (left * function(values)[..., None, :]) @ right


def tolerance(dtype):
    return 1e-5 if dtype == np.float32 else 1e-9


@every_shape
def test_exact_operators(dtype, rng, shape):
    x = rng.standard_normal(shape).astype(dtype)
    assert_close(psd.polar(x), with_values(x, np.sign), tolerance(dtype))
    expected = with_values(x, lambda s: np.sign(s) * s.sum(axis=-1, keepdims=True))
    assert_close(psd.sharp(x), expected, tolerance(dtype))
    norms = psd.linalg.spectral_norm(x)
    assert (norms.shape, norms.dtype) == (shape[:-2], dtype)
    assert_close(norms, np.linalg.norm(x.astype(float), 2, axis=(-2, -1)), tolerance(dtype))


@pytest.mark.parametrize("shape", [(4, 9, 12), (2, 2, 20, 6)], ids=str)
def test_randomized_operators_are_exact_here(xp, dtype, rng, shape):
    x = rng.standard_normal(shape).astype(dtype)
    expected = with_values(
        x, lambda s: np.minimum(s / s[..., 3:4], 1) * s[..., :3].sum(axis=-1, keepdims=True)
    )
    assert_close(psd.approx_sharp(to_xp(xp, x), rank=3), expected, tolerance(dtype))
    left, values, right = to_numpy(psd.linalg.randomized_svd(to_xp(xp, x), 3))
    leading = with_values(x, lambda s: s * (np.arange(s.shape[-1]) < 3))
    assert_close((left * values[..., None, :]) @ right, leading, tolerance(dtype))


@pytest.mark.parametrize("shape", [(20, 3000), (3000, 20)], ids=str)
@pytest.mark.parametrize("count", [4, 20])
def test_approx_sharp_of_a_long_thin_matrix_is_exact(xp, dtype, shape, count):
    x = with_spectrum(shape, np.geomspace(1, 0.01, count)).astype(dtype)
    expected = algorithm_5(x, 10) if count > 10 else svd_sharp(x, count)
    assert_close(psd.approx_sharp(to_xp(xp, x), 10), expected, tolerance(dtype))


@pytest.mark.parametrize("side", [1, 17, 100])
def test_the_longest_matrix_that_a_kernel_takes_whole(dtype, rng, side):
    x = rng.standard_normal((2, 6000, side)).astype(dtype)
    x = x[:, : bisect(range(1, 6000), False, key=lambda n: not _kernels.has_small_kernel(x[:, :n]))]
    assert _kernels.has_small_kernel(x)
    for found in psd.polar(x), psd.newton_schulz(x, steps=9):
        assert_close(found, with_values(x, np.sign), 20 * tolerance(dtype))


@pytest.mark.parametrize("shape", [(9, 12), (12, 9)], ids=str)
def test_singular_vectors_are_orthonormal_at_any_rank(shape):
    spectra = [0], [1, 1], *(np.geomspace(1, least, 9) for least in (1, 1e-3, 2e-4, 1e-6))
    stack = np.float32([with_spectrum(shape, values) for values in spectra]).reshape(2, 3, *shape)
    for x in stack, *stack[0], *stack[1]:
        left, values, right = psd.linalg.randomized_svd(x, 9)
        assert_close(left * values[..., None, :] @ right, x, 1e-6)
        for vectors in left.mT, right:
            assert abs(vectors @ vectors.mT - np.eye(9)).max() < 1e-6


@pytest.mark.parametrize("shape", [(40, 3), (2, 5, 8), (3, 70_000), (9000, 7)], ids=str)
def test_flat_of_short_and_long_rows(dtype, rng, shape):
    x = rng.integers(-3, 4, shape).astype(dtype)
    assert_close(psd.flat(x), np.sign(x) * abs(x).sum(axis=-1, keepdims=True), 0)
    for value, message in (np.nan, "must be finite"), (np.finfo(dtype).max, "too large"):
        x[-1, ..., -2:] = value
        with pytest.raises(ValueError, match=message):
            psd.flat(x)


@every_shape
def test_newton_schulz_is_muons_polynomial(dtype, rng, shape):
    def five_steps(s):
        s = s / np.linalg.norm(s, axis=-1, keepdims=True)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        return s

    x = rng.standard_normal(shape).astype(dtype)
    found = psd.newton_schulz(x, polynomial="muon")
    assert_close(found, with_values(x, five_steps), 20 * tolerance(dtype))


@pytest.mark.parametrize(
    "operator", [psd.sharp, psd.polar, psd.newton_schulz, psd.linalg.spectral_norm]
)
def test_no_matrix_of_a_stack_affects_another(dtype, rng, operator):
    x, huge = rng.standard_normal((6, 7, 9)).astype(dtype), np.finfo(dtype).max ** 0.9
    x[0], x[1], x[2], x[3, 2:] = 0, x[1] * huge, x[2] / huge, 0
    x[4] *= np.geomspace(1, 1e-5, 9)
    for found, matrix in zip(operator(x), x, strict=True):
        unit = np.abs(matrix).max() or 1
        gain = unit if operator in (psd.sharp, psd.linalg.spectral_norm) else 1
        assert_close(found / gain, operator(matrix / unit), 100 * tolerance(dtype))
    assert not operator(x)[0].any()
