"""`approx_sharp`, `randomized_svd` and `spectral_norm` against a float64 SVD."""

import numpy as np
import pytest

import psd
from psd.linalg import randomized_svd, spectral_norm
from tests.helpers import (
    algorithm_5,
    assert_close,
    assert_identical,
    quality,
    relative_error,
    svd_sharp,
    to_numpy,
    to_xp,
    with_spectrum,
)

INDEX = np.arange(1.0, 201)
SPECTRA = {
    "power_0.25": INDEX**-0.25,
    "power_0.5": INDEX**-0.5,
    "power_1": 1 / INDEX,
    "power_2": INDEX**-2,
    "exponential": 0.9**INDEX,
    "steep_exponential": 0.75**INDEX,
    "flat": np.ones(200),
    "linear": np.linspace(1, 0.01, 200),
    "spike": np.r_[100, np.ones(199)],
    "cliff_before_the_rank": np.where(INDEX <= 20, 1, 0.01),
    "cliff_at_the_rank": np.where(INDEX <= 30, 1, 0.01),
    "step_at_the_rank": np.where(INDEX <= 30, 1, 0.5),
    "step_before_the_rank": np.where(INDEX <= 20, 1, 0.6),
    "deep_step_at_the_rank": np.where(INDEX <= 30, 1, 0.2),
    "signal_and_noise": np.where(INDEX <= 28, 2, np.linspace(1, 0.2, 200)),
    "cliff_after_the_rank": np.where(INDEX <= 40, 1, 0.01),
}


@pytest.fixture(autouse=True)
def _sketch_even_small_matrices(monkeypatch):
    monkeypatch.setattr(psd.linalg._randomized, "_EXACT_ENTRIES", 0)


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_approx_sharp_is_nearly_as_good_as_with_an_exact_svd(xp, spectrum):
    x = with_spectrum((200, 310), SPECTRA[spectrum])
    ideal = quality(x, algorithm_5(x, 30))
    for matrix, dtype in (x, np.float32), (x.T, np.float32), (x, np.float64):
        assert quality(matrix, psd.approx_sharp(to_xp(xp, matrix, dtype), rank=30)) >= 0.9 * ideal


@pytest.mark.parametrize("spectrum", ["power_1", "gaussian"])
def test_approx_sharp_is_good_for_every_seed(rng, spectrum):
    shape = 200, 310
    x = rng.standard_normal(shape) if spectrum == "gaussian" else with_spectrum(shape, 1 / INDEX)
    found = [quality(x, psd.approx_sharp(x.astype(np.float32), rng=seed)) for seed in range(20)]
    assert min(found) >= 0.9 * quality(x, algorithm_5(x, 30))


@pytest.mark.xfail(strict=True, reason="so low a step counts as flat, and is not refined")
def test_approx_sharp_on_a_low_step_at_the_rank():
    x = with_spectrum((200, 310), np.where(INDEX <= 30, 1, 0.75))
    assert quality(x, psd.approx_sharp(x, rank=30)) >= 0.9 * quality(x, algorithm_5(x, 30))


def test_approx_sharp_is_algorithm_5_where_the_gaps_are_wide(xp, dtype):
    x = with_spectrum((60, 45), np.r_[9, 8, 7, 2, np.full(41, 0.05)]).astype(dtype)
    assert relative_error(psd.approx_sharp(to_xp(xp, x), rank=3), algorithm_5(x, 3)) < 1e-4


@pytest.mark.parametrize(
    ("shape", "values", "rank"),
    [
        ((12, 9), np.linspace(1, 0.1, 9), 9),
        ((12, 9), np.linspace(1, 0.1, 9), 30),
        ((12, 9), np.linspace(1, 0.1, 8), 8),
        ((64, 32), [4, 3, 2, 1], 4),
        ((64, 32), [4, 3, 2, 1], 30),
        ((300, 400), [1], 30),
        ((300, 400), np.ones(30), 30),
        ((100, 150), np.geomspace(1, 1e-4, 20), 20),
        ((100, 150), np.geomspace(1, 1e-4, 20), 30),
        ((150, 100), np.repeat([1, 1e-4], 10), 30),
        ((150, 100), np.r_[1, np.full(19, 1e-4)], 20),
        ((330, 100), np.geomspace(1, 1e-4, 20), 20),
        ((330, 100), np.r_[1, np.full(19, 1e-4)], 20),
        ((330, 100), np.geomspace(1, 1e-4, 30), 30),
        ((50, 60), [0], 5),
    ],
)
def test_a_rank_that_covers_the_matrix_gives_the_exact_sharp(xp, dtype, shape, values, rank):
    x = with_spectrum(shape, values).astype(dtype)
    # Rounding the entries already moves the result by eps times the condition number.
    tolerance = 20 * np.finfo(dtype).eps * (max(values) / min(values) if min(values) else 1)
    error = relative_error(psd.approx_sharp(to_xp(xp, x), rank), svd_sharp(x, len(values)))
    assert error < max(tolerance, 1e-12) + 10 * np.finfo(dtype).eps


def test_the_seed_chooses_the_sketch(xp, rng):
    x = to_xp(xp, rng.standard_normal((40, 50)))
    first, again, other = (psd.approx_sharp(x, 5, rng=seed) for seed in (1, 1, 2))
    assert_identical(first, again)
    assert relative_error(first, other) > 1e-3
    assert_close(first, psd.approx_sharp(to_numpy(x), 5, rng=1), 1e-9)


@pytest.mark.parametrize("shape", [(70, 45), (45, 70)], ids=str)
@pytest.mark.parametrize("rank", [1, 6, 45, 99])
@pytest.mark.parametrize("values", [0.5 ** np.arange(45), [3, 2, 1], [0]], ids=len)
def test_randomized_svd(xp, dtype, shape, rank, values):
    x, tolerance = with_spectrum(shape, values).astype(dtype), 1e-5 if dtype == np.float32 else 1e-9
    left, found, right = to_numpy(randomized_svd(to_xp(xp, x), rank))
    u, s, vh = np.linalg.svd(x.astype(float), full_matrices=False)
    assert left.dtype == found.dtype == right.dtype == dtype
    assert_close(found, s[:rank], tolerance)
    assert_close(left * found @ right, u[:, :rank] * s[:rank] @ vh[:rank], tolerance)
    assert_close(left.T @ left, np.eye(len(found)), 10 * tolerance)
    assert_close(right @ right.T, np.eye(len(found)), 10 * tolerance)


@pytest.mark.parametrize("option", [{"oversampling": 30}, {"power_steps": 3}])
def test_more_work_improves_the_randomized_svd(option):
    x = with_spectrum((200, 210), SPECTRA["power_0.5"])
    least = {"oversampling": 0, "power_steps": 0}
    rough, better = (randomized_svd(x, 8, **options)[1] for options in (least, least | option))
    assert rough.sum() * 1.1 < better.sum() <= SPECTRA["power_0.5"][:8].sum()


@pytest.fixture(autouse=True)
def _sketch_even_small_matrices(monkeypatch):
    monkeypatch.setattr(psd.linalg._randomized, "_EXACT_ENTRIES", 0)


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_spectral_norm(xp, dtype, spectrum):
    x = with_spectrum((200, 401), SPECTRA[spectrum]).astype(dtype)
    norm = to_numpy(spectral_norm(to_xp(xp, x)))
    assert norm.dtype == dtype
    assert_close(norm, SPECTRA[spectrum][0], 1e-5 if dtype == np.float32 else 1e-11)


@pytest.mark.parametrize("x", [np.zeros((3, 4)), np.ones((1, 1)), np.ones((5, 1)), np.ones((9, 7))])
def test_spectral_norm_of_a_degenerate_matrix(xp, dtype, x):
    assert_close(spectral_norm(to_xp(xp, x, dtype)), np.linalg.norm(x), 1e-6)


@pytest.mark.parametrize("function", [psd.approx_sharp, randomized_svd])
@pytest.mark.parametrize(
    ("name", "value"),
    [("rank", 0), ("rank", 2.0), ("rank", True), ("rng", -1), ("rng", "0"), ("rng", 0.5)],
)
def test_bad_options_are_named(function, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        function(np.eye(4), **{"rank": 2, name: value})


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_approx_sharp_of_a_long_matrix_which_is_normalised_on_its_short_side(spectrum):
    x = with_spectrum((450, 200), SPECTRA[spectrum])
    assert quality(x, psd.approx_sharp(x.astype(np.float32))) >= 0.9 * quality(
        x, algorithm_5(x, 30)
    )
