"""Thin factorisations against LAPACK."""

import array_api_strict
import numpy as np
import pytest

from psd import _kernels
from tests.helpers import assert_close, to_numpy, to_xp, with_spectrum

SHAPES = [(1, 1), (5, 2), (7, 7), (119, 9), (121, 17), (961, 32), (250, 49), (8003, 3)]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
SPECTRA = {
    "equal": np.ones,
    "steep": lambda n: np.geomspace(1, 1e-4, n),
    "repeated": lambda n: np.where(np.arange(n) < n / 2, 1, 1e-2),
    "deficient": lambda n: np.where(np.arange(n) < n / 2, 1.0, 0),
    "zero": np.zeros,
}


def tolerance(dtype):
    return 1e-5 if dtype == np.float32 else 1e-12


@every_shape
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_orthonormalize(xp, dtype, shape, spectrum):
    values = SPECTRA[spectrum](shape[1])
    x = with_spectrum(shape, values).astype(dtype)
    basis = to_numpy(_kernels.orthonormalize(to_xp(xp, x))).astype(float)
    assert_close(basis @ (basis.T @ x), x, tolerance(dtype))
    assert np.linalg.norm(basis, 2) < 1.01
    if values.all():
        assert_close(basis.T @ basis, np.eye(shape[1]), tolerance(dtype))


@every_shape
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_thin_svd(xp, dtype, shape, spectrum):
    expected = SPECTRA[spectrum](shape[1])
    x, rank = with_spectrum(shape, expected).astype(dtype), np.count_nonzero(expected)
    left, values, right = to_numpy(_kernels.thin_svd(to_xp(xp, x)))
    assert left.dtype == values.dtype == right.dtype == dtype
    assert_close(values, expected, tolerance(dtype))
    assert_close(left * values @ right.T, x, tolerance(dtype))
    assert_close(right.T @ right, np.eye(shape[1]), tolerance(dtype))
    assert_close(left[:, :rank].T @ left[:, :rank], np.eye(rank), tolerance(dtype))


@pytest.mark.parametrize(
    "x",
    [np.eye(20), np.ones((30, 20)), np.tri(20), np.diag(10.0 ** -np.arange(20)),
     np.diag(10.0 ** -np.arange(20))[:, ::-1], np.kron(np.eye(5), np.ones((4, 4))),
     np.eye(21) + np.eye(21, k=1), np.tri(20) * (np.arange(20) % 2)],
)  # fmt: skip
def test_thin_svd_of_structured_matrices(xp, dtype, x):
    left, values, right = to_numpy(_kernels.thin_svd(to_xp(xp, x, dtype)))
    assert_close(values, np.linalg.svdvals(x), tolerance(dtype))
    assert_close(left * values @ right.T, x, tolerance(dtype))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_thin_svd_passes_on_what_is_not_finite(xp, dtype, rng, bad):
    x = rng.standard_normal((40, 9)).astype(dtype)
    x[3, 4] = bad
    with np.errstate(all="ignore"):
        values = to_numpy(_kernels.thin_svd(to_xp(xp, x))[1])
    assert not np.isfinite(values).all()


@pytest.mark.parametrize("shape", [(9, 12), (257, 33), (70, 531), (2051, 40)], ids=str)
@pytest.mark.parametrize("steps", [1, 2, 4])
def test_residual_norm(xp, dtype, rng, shape, steps):
    x = with_spectrum(shape, 3 * 0.8 ** np.arange(min(shape)))
    _, values, vh = np.linalg.svd(x, full_matrices=False)
    # A poor start: the fourth vector mixed with the next two.
    right = np.c_[vh[:3].T, vh[3:6].sum(axis=0) / 3**0.5]
    found, portable = (
        float(_kernels.residual_norm(*to_xp(space, (x, right, 0.9 * values[:4]), dtype), 3, steps))
        for space in (xp, array_api_strict)
    )
    assert found == pytest.approx(portable, rel=10 * tolerance(dtype))
    assert {1: 0.8, 2: 0.97, 4: 0.999}[steps] < found / values[3] < 1.001
