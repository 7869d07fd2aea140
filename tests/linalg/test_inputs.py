"""What every operator does with scales, layouts, stacks, dtypes and bad input."""

import numpy as np
import pytest

import psd
from tests.helpers import LAYOUTS, assert_close, to_numpy, to_xp, with_spectrum


def truncated(x):
    left, values, right = psd.linalg.randomized_svd(x, 3)
    return left * values[..., None, :] @ right


OPERATORS = {
    "sharp": psd.sharp,
    "sharp_3": lambda x: psd.sharp(x, p=3),
    "polar": psd.polar,
    "newton_schulz": psd.newton_schulz,
    "flat": psd.flat,
    "approx_sharp": lambda x: psd.approx_sharp(x, rank=3),
    "randomized_svd": truncated,
    "spectral_norm": psd.linalg.spectral_norm,
}
every_operator = pytest.mark.parametrize("name", OPERATORS)
# One for each exact method.
SHAPES = [(7, 5), (20, 33), (70, 130)]


def example(shape, dtype=np.float32, seed=0):
    values = np.r_[5, 4, 3, np.linspace(2, 1, min(shape) - 3)]
    return with_spectrum(shape, values, seed).astype(dtype)


@pytest.mark.parametrize("function", [psd.sharp, psd.approx_sharp])
def test_a_scaled_diagonal(xp, function):
    for scale in 10.0 ** np.arange(-30, 31, 5):
        result = function(to_xp(xp, scale * np.diag([3, 4]), np.float32))
        assert_close(result, 7 * scale * np.eye(2), 1e-6)


@every_operator
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_scale_passes_through(xp, dtype, name, shape):
    x, extreme = example(shape, float), 1e30 if dtype == np.float32 else 1e300
    plain = to_numpy(OPERATORS[name](to_xp(xp, x, dtype))).astype(float)
    for scale in 1 / extreme, 1e-12, 1e-4, 1e4, 1e12, extreme:
        result = OPERATORS[name](to_xp(xp, scale * x, dtype))
        assert_close(result, plain * (1 if name in ("polar", "newton_schulz") else scale), 1e-4)


@every_operator
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_matter(name, layout, tmp_path):
    for shape in SHAPES:
        x = example(shape)
        given = LAYOUTS[layout](x.copy(), tmp_path)
        result = OPERATORS[name](given)
        assert result.dtype == np.float32
        assert_close(result, OPERATORS[name](x), 1e-5)
        assert np.array_equal(given, example(shape))
        assert not np.shares_memory(result, given)


@every_operator
@pytest.mark.parametrize("shape", [(7, 5), (25, 30)], ids=str)
def test_leading_axes_are_a_stack(xp, name, shape):
    matrices = [scale * example(shape, float, seed) for seed, scale in enumerate([1, 0, 1e-9, 1e9])]
    results = to_numpy(OPERATORS[name](to_xp(xp, np.reshape(matrices, (2, 2, *shape)))))
    for index, matrix in zip(np.ndindex(2, 2), matrices, strict=True):
        assert_close(results[index], OPERATORS[name](matrix), 1e-9)


@every_operator
@pytest.mark.parametrize(
    ("given", "expected"), [(bool, float), (np.uint8, float), (int, float), ("e", np.float32)]
)
def test_other_dtypes_become_floats(name, given, expected):
    x = np.tri(6, 5)
    result = OPERATORS[name](x.astype(given))
    assert result.dtype == expected
    assert_close(result, OPERATORS[name](x), 1e-5)


@every_operator
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_entry_that_is_not_finite_is_refused(xp, dtype, name, bad):
    for shape in SHAPES:
        x = example(shape, dtype)
        x[-1, -1] = bad
        with pytest.raises(ValueError, match="x must be finite"):
            OPERATORS[name](to_xp(xp, x))


@pytest.mark.parametrize(
    "name", ["approx_sharp", "randomized_svd", "spectral_norm", "newton_schulz"]
)
def test_an_imaginary_part_is_never_dropped(xp, name):
    with pytest.raises(TypeError, match="x must hold real numbers"):
        OPERATORS[name](to_xp(xp, 1j * np.eye(5)))


@every_operator
@pytest.mark.parametrize(
    "x",
    [None, "text", [[1, 2], [3]], np.array([["a"]]), np.ma.masked_equal(np.eye(2), 0), {"a": 1}],
    ids=["none", "text", "ragged", "strings", "masked", "dict"],
)
def test_what_is_no_array_of_numbers_is_refused(name, x):
    with pytest.raises((TypeError, ValueError), match=r"^x "):
        OPERATORS[name](x)


@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "flat"])
def test_a_vector_is_not_a_matrix(name):
    with pytest.raises(ValueError, match="x must be a matrix"):
        OPERATORS[name](np.ones(3))
