"""`sharp`, `polar` and `flat` against known values and a float64 SVD."""

import numpy as np
import pytest

import psd
from psd.linalg import _polar
from tests.helpers import assert_close, relative_error, svd_sharp, to_numpy, to_xp, with_spectrum

TOLERANCE = {np.float32: 1e-4, np.float64: 1e-9}
CONDITIONS = {np.float32: [1, 3, 11, 30, 99, 990, 1e4], np.float64: [1, 3, 11, 30, 990, 1e5]}
# Each gives n values from 1 down to `low`.
SPECTRA = {
    "geometric": lambda n, low: np.geomspace(1, low, n),
    "linear": lambda n, low: np.linspace(1, low, n),
    "halves": lambda n, low: np.where(np.arange(n) < n // 2, 1, low),
    "one_small": lambda n, low: np.r_[np.linspace(1, max(low, 0.5), n - 1), low],
    "one_large": lambda n, low: np.r_[1, np.full(n - 1, low)],
}


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (psd.sharp, np.zeros((3, 2)), np.zeros((3, 2))),
        (psd.sharp, np.zeros((20, 30)), np.zeros((20, 30))),
        (psd.sharp, np.zeros((70, 64)), np.zeros((70, 64))),
        (psd.sharp, np.zeros((0, 3)), np.zeros((0, 3))),
        (psd.sharp, np.ones((2, 2)), np.ones((2, 2))),
        (psd.sharp, np.ones((70, 90)), np.ones((70, 90))),
        (psd.sharp, np.eye(64), 64 * np.eye(64)),
        (psd.sharp, np.diag([3, -4]), np.diag([7, -7])),
        (psd.sharp, [[3, 4]], [[3, 4]]),
        (psd.polar, np.diag([3, 0, -4]), np.diag([1, 0, -1])),
        (psd.polar, np.zeros((0, 3)), np.zeros((0, 3))),
        (psd.flat, [3, 0, -4], [7, 0, -7]),
        (psd.flat, [[1, -1], [0, 0]], [[2, -2], [0, 0]]),
    ],
)
def test_known_values(xp, dtype, function, x, expected):
    result = to_numpy(function(to_xp(xp, np.array(x), dtype)))
    assert result.dtype == dtype
    assert_close(result, expected, 20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(9, 7), (33, 50), (131, 70)], ids=str)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_sharp_matches_a_float64_svd(xp, dtype, shape, spectrum):
    for condition in CONDITIONS[dtype]:
        x = with_spectrum(shape, SPECTRA[spectrum](min(shape), 1 / condition)).astype(dtype)
        error = relative_error(psd.sharp(to_xp(xp, x)), svd_sharp(x))
        assert error < TOLERANCE[dtype], condition


@pytest.mark.parametrize("shape", [(200, 130), (67, 300)], ids=str)
@pytest.mark.parametrize(
    ("method", "condition"), [*(("_by_gram", c) for c in (1.1, 8, 50, 900)), ("by_svd", 1e4)]
)
def test_each_method_serves_its_range(xp, dtype, shape, method, condition):
    x = with_spectrum(shape, np.geomspace(1, 1 / condition, min(shape))).astype(dtype)
    factor, norm = getattr(_polar, method)(to_xp(xp, x))
    assert relative_error(float(norm) * to_numpy(factor), svd_sharp(x)) < TOLERANCE[dtype]


def by_inverse_root(x):
    return _polar._by_inverse_root(x, _polar._float64_gram(x.T if len(x) < x.shape[1] else x))


@pytest.mark.parametrize("shape", [(96, 96), (67, 400), (99, 61), (43, 80)], ids=str)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_inverse_root_serves_its_range(dtype, shape, spectrum):
    for condition in 1, 13, 99, 300, 1e3, 1e4, 1e5:
        x = with_spectrum(shape, SPECTRA[spectrum](min(shape), 1 / condition)).astype(dtype)
        factor, norm = by_inverse_root(x)
        assert relative_error(float(norm) * factor, svd_sharp(x)) < TOLERANCE[dtype] / 2, condition


@pytest.mark.parametrize("shape", [(330, 330), (200, 500)], ids=str)
@pytest.mark.parametrize("large", [1, 30])
def test_large_values_do_not_swamp_the_small_ones_in_any_direction(shape, large):
    for least in 4e-3, 1e-3:
        values = np.r_[1 / np.arange(1, large + 1) ** 0.2, np.full(min(shape) - large, least)]
        factor = psd.polar(with_spectrum(shape, values).astype(np.float32))
        assert_close(np.linalg.svdvals(factor.astype(float)), np.ones(min(shape)), 1e-4)


@pytest.mark.parametrize("least", [0, 1e-9, 2e-7])
@pytest.mark.parametrize("spectrum", ["one_small", "halves"])
def test_the_inverse_root_declines_what_may_be_noise(dtype, spectrum, least):
    x = with_spectrum((100, 70), SPECTRA[spectrum](70, least)).astype(dtype)
    assert by_inverse_root(x) is None


def test_the_scale_of_a_very_wide_matrix(rng):
    x = (rng.random((12, 400_000)) < 0.5).astype(np.float32)
    factor, norm = _polar.polar_and_nuclear_norm(x)
    expected = np.sqrt(np.linalg.eigvalsh(x @ x.T.astype(float))).sum()
    assert float(norm) == pytest.approx(expected, rel=1e-6)
    assert_close(factor.astype(float) @ factor.T, np.eye(12), 1e-5)


@pytest.mark.parametrize("blocks", [1, 5, 50])
def test_a_gram_matrix_that_falls_into_blocks(dtype, rng, blocks):
    x = np.kron(np.eye(blocks), rng.standard_normal((50 // blocks,) * 2)).astype(dtype)
    assert relative_error(psd.sharp(x), svd_sharp(x)) < TOLERANCE[dtype]


@pytest.mark.parametrize("rank", [0, 1, 170, 340, 341])
@pytest.mark.parametrize("least", [2e-3, 7e-4])
def test_large_matrices_of_any_rank(dtype, rank, least):
    x = with_spectrum((341, 350), np.geomspace(1, least, rank)).astype(dtype)
    assert_close(psd.sharp(x), svd_sharp(x, rank), TOLERANCE[dtype])


@pytest.mark.parametrize("outlier", [0, 1e-4, 1e-2, 0.2, 0.45, 1.1, 1.5, 3, 30, 1e3])
def test_one_value_apart_in_a_long_matrix_that_looks_flat(xp, dtype, outlier):
    x = with_spectrum((400, 80), np.r_[np.linspace(1, 0.5, 79), outlier]).astype(dtype)
    expected = svd_sharp(x, 80 if outlier else 79)
    assert relative_error(psd.sharp(to_xp(xp, x)), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(("shape", "rank"), [((64, 32), 4), ((8, 9), 2), ((90, 128), 89)])
def test_rounding_noise_is_not_scaled_up(xp, dtype, rng, shape, rank):
    x = with_spectrum(shape, np.linspace(2, 1, rank)).astype(dtype)
    moved = np.nextafter(x, rng.choice([-9, 9], shape).astype(dtype))
    for matrix in x, moved:
        error = relative_error(psd.sharp(to_xp(xp, matrix)), svd_sharp(x, rank))
        assert error < (1e-6 if dtype == np.float32 else 1e-13)


@pytest.mark.parametrize("shape", [(8, 6), (64, 32), (256, 300)], ids=str)
@pytest.mark.parametrize("spectrum", ["geometric", "one_small"])
def test_every_singular_value_is_kept(xp, dtype, shape, spectrum):
    values = SPECTRA[spectrum](min(shape), 1e-4 if dtype == np.float32 else 1e-10)
    factor = to_numpy(psd.polar(to_xp(xp, with_spectrum(shape, values), dtype)))
    assert_close(np.linalg.svdvals(factor), np.ones(min(shape)), 1e-4)


@pytest.mark.parametrize("shape", [(2, 2), (30, 40)])
def test_complex_matrices(xp, rng, shape):
    x = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    assert_close(psd.sharp(to_xp(xp, x)), svd_sharp(x), 1e-12)
    single = to_numpy(psd.sharp(to_xp(xp, x, np.complex64)))
    assert single.dtype == np.complex64
    assert_close(single, svd_sharp(x), 1e-5)


def test_complex_known_values(xp):
    assert_close(psd.sharp(to_xp(xp, np.diag([3j, 4]))), np.diag([7j, 7]), 1e-14)
    assert_close(psd.flat(to_xp(xp, np.array([3j, 0, 4]))), [7j, 0, 7], 1e-14)


@pytest.mark.parametrize("p", [1, 1.001, 1.5, 2, 3, 1e6, np.inf])
def test_other_norms_meet_the_duality_conditions(xp, rng, p):
    # D maximises <X, D> - |D|^2 / 2 exactly when <X, D> = |D|_p^2 = |X|_q^2.
    def norm(values, order):
        return np.abs(values).max() * np.linalg.norm(values / np.abs(values).max(), order)

    q = np.inf if p == 1 else 1 if p == np.inf else p / (p - 1)
    matrix, vector = rng.standard_normal((6, 9)), rng.standard_normal(7)
    for function, x, values in (psd.sharp, matrix, np.linalg.svdvals), (psd.flat, vector, np.abs):
        direction, dual = to_numpy(function(to_xp(xp, x), p)), norm(values(x), q)
        assert np.sum(x * direction) == pytest.approx(dual**2, rel=1e-9)
        assert norm(values(direction), p) == pytest.approx(dual, rel=1e-9)


@pytest.mark.parametrize("p", [0.5, np.nan, -np.inf, "2", True, np.ones(2)])
def test_a_bad_norm_is_refused(p):
    with pytest.raises((TypeError, ValueError), match=r"^p must"):
        psd.sharp(np.eye(2), p)


@pytest.mark.parametrize("side", [2, 30])
def test_a_result_that_overflows_is_an_error(xp, side):
    with pytest.raises(ValueError, match="too large"):
        psd.sharp(to_xp(xp, 3e38 * np.eye(side), np.float32))


@pytest.mark.parametrize("shape", [(300, 256), (90, 400)], ids=str)
@pytest.mark.parametrize("batch", [1, 20, 44, 45, 89])
def test_the_gradient_of_a_small_batch(rng, shape, batch):
    errors, inputs = (rng.standard_normal((batch, side), np.float32) for side in shape)
    x = errors.T @ np.maximum(inputs, 0)
    assert relative_error(psd.sharp(x), svd_sharp(x, batch)) < 1e-5


@pytest.mark.parametrize("count", [40, 100, 200])
def test_a_spectrum_that_sinks_into_the_noise(count):
    values = np.geomspace(1, 1e-10, count)
    x = with_spectrum((250, 200), values).astype(np.float32)
    found, noise = np.linalg.svdvals(psd.polar(x).astype(float)), 2.4e-7 * np.linalg.norm(x)
    assert np.minimum(found, abs(found - 1)).max() < 0.01
    assert sum(values > 3 * noise) <= sum(found > 0.5) <= sum(values > noise / 2)


@pytest.mark.parametrize("rows", [100, 400])
@pytest.mark.parametrize("condition", [2, 1e5])
def test_dead_units_leave_the_inverse_root_in_use(dtype, rows, condition):
    x, is_alive = np.zeros((rows, 70), dtype), np.arange(70) % 5 > 0
    x[:, is_alive] = with_spectrum((rows, 56), np.geomspace(1, 1 / condition, 56))
    factor, norm = by_inverse_root(x)
    assert relative_error(float(norm) * factor, svd_sharp(x, 56)) < TOLERANCE[dtype]
    assert not factor[:, ~is_alive].any()
