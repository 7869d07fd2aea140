"""The fused passes of a step against their formulas in float64."""

import pickle

import numpy as np
import pytest

from psd import _kernels
from psd._kernels import Direction, History, cpu
from tests.helpers import Moments, assert_close, assert_identical, diagonal_step, to_numpy, to_xp
from tests.kernels.teams import team_of

SIZES = [1, 31, 33, 16383, 16385, 50001]
HISTORY = History(0.9, 0.6, 0.3, 0.8, 0.2, 1.5, 0.01)
every_kind_of_moments = pytest.mark.parametrize("kept", ["", "m", "v", "mv"])


def tolerance(dtype):
    return 30 * np.finfo(dtype).eps


def example(rng, size, dtype, kept):
    """A gradient and moments; then in float64 the blend, the divisor and the new moments."""
    gradient, momentum, square = rng.standard_normal((3, size)).astype(dtype)
    old = Moments(momentum if "m" in kept else None, square**2 if "v" in kept else None)
    g = gradient.astype(float)
    m = 0.9 * momentum.astype(float) + g if "m" in kept else None
    v = 0.8 * old.square.astype(float) + 0.2 * g * g if "v" in kept else None
    blend = g if m is None else 0.6 * m + 0.3 * g
    return gradient, old, blend, 1.0 if v is None else 0.01 + np.sqrt(1.5 * v), Moments(m, v)


def assert_moments(actual, expected, dtype):
    for one, other in zip(actual, expected, strict=True):
        assert (one is None) == (other is None)
        if other is not None:
            assert_close(one, other, 4 * tolerance(dtype))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("peak", [-7.0, np.inf, -np.inf, np.nan])
def test_largest_magnitude_sees_every_entry(xp, dtype, rng, size, peak):
    for place in {0, size // 2, size - 1}:
        x = rng.random(size).astype(dtype)
        x[place] = peak
        np.testing.assert_equal(float(_kernels.largest_magnitude(to_xp(xp, x))), abs(peak))


@pytest.mark.parametrize("size", SIZES)
@every_kind_of_moments
def test_diagonal_step(xp, dtype, rng, size, kept):
    gradient, old, blend, divisor, new = example(rng, size, dtype, kept)
    param = rng.standard_normal(size).astype(dtype)
    inputs = to_xp(xp, (param, gradient, old))
    moved, moments, peak = diagonal_step(*inputs, HISTORY, 0.95, 0.1)
    assert_close(moved, 0.95 * param.astype(float) - 0.1 * blend / divisor, tolerance(dtype))
    assert_moments(moments, new, dtype)
    assert float(peak) == np.abs(to_numpy(moved)).max()
    assert_identical(inputs, (param, gradient, old))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("kept", "relative"), [("", 0), ("m", 0), ("v", 0), ("mv", 0.1)])
def test_precondition(xp, dtype, rng, size, kept, relative):
    gradient, old, blend, divisor, new = example(rng, size, dtype, kept)
    history = HISTORY._replace(relative_damping=float(relative))
    scaled, scale, moments, peak = _kernels.precondition(*to_xp(xp, (gradient, old)), history)
    root = np.sqrt(divisor) + relative * np.mean(np.sqrt(divisor))
    assert_close(scaled, blend / root, tolerance(dtype))
    assert_moments((scale, *moments), (1 / root if "v" in kept else None, *new), dtype)
    assert float(peak) == np.abs(to_numpy(scaled)).max()


def test_results_that_bypass_the_caches(dtype, rng):
    size = 2**23 // np.dtype(dtype).itemsize + 3
    gradient, old, blend, divisor, new = example(rng, size, dtype, "mv")
    moved, moments, _ = diagonal_step(0 * gradient, gradient, old, HISTORY, 1.0, -1.0)
    assert_moments((moved, *moments), (blend / divisor, *new), dtype)
    _, scale, moments, _ = _kernels.precondition(gradient, old, HISTORY)
    assert_moments((scale, *moments), (divisor**-0.5, *new), dtype)


@every_kind_of_moments
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_peak_reports_a_gradient_that_is_not_finite(xp, dtype, rng, kept, bad):
    gradient, old, *_ = example(rng, 16385, dtype, kept)
    gradient[-1] = bad
    gradient, old = to_xp(xp, (gradient, old))
    with np.errstate(all="ignore"):
        stepped = diagonal_step(xp.zeros_like(gradient), gradient, old, HISTORY, 1.0, 0.0)
        preconditioned = _kernels.precondition(gradient, old, HISTORY)
    assert not np.isfinite([float(stepped[-1]), float(preconditioned[-1])]).any()


@pytest.mark.parametrize(
    ("shape", "rank"),
    [((1, 1), 0), ((37, 1025), 0), ((1, 9), 1), ((7, 33), 5), ((131, 257), 30), ((13, 3001), 33),
     ((3001, 7), 7)],
)  # fmt: skip
@pytest.mark.parametrize("is_scaled", [False, True])
def test_descend_and_form(xp, dtype, rng, shape, rank, is_scaled):
    param, dense, scale = rng.standard_normal((3, *shape)).astype(dtype)
    left, right = (rng.standard_normal((side, rank + 1)).astype(dtype) for side in shape)
    direction = to_xp(xp, Direction(dense, 0.5, *((left, right, rank) if rank else ())))
    expected = 0.5 * dense + left[:, :rank].astype(float) @ right[:, :rank].T
    assert_close(_kernels.form(direction), expected, tolerance(dtype))
    expected = expected * scale if is_scaled else expected
    for rms, length in (None, 1), (0.2, 0.2 / np.sqrt(np.mean(expected**2))):
        own = to_xp(xp, scale.copy()) if is_scaled else None
        moved, peak = _kernels.descend(to_xp(xp, param), direction, own, 0.9, 0.1, rms)
        assert_close(moved, 0.9 * param.astype(float) - 0.1 * length * expected, tolerance(dtype))
        assert float(peak) == np.abs(to_numpy(moved)).max()


@pytest.mark.parametrize("gradient", [np.ones(3), np.ones(4, np.float32)])
def test_a_kernel_never_reads_an_array_of_another_size_or_dtype(gradient):
    with pytest.raises(ValueError, match="expected shape"):
        diagonal_step(np.ones(4), gradient, Moments(), History(), 1.0, 0.1)


def test_a_list_is_plain_only_if_a_kernel_may_read_it():
    x, y = np.ones((4, 6)), np.ones(())
    unpickled = pickle.loads(pickle.dumps(x))
    assert cpu.are_plain([x, y, unpickled.ravel(), None, x.copy(), y.copy()], 2)
    swapped = x.astype(x.dtype.newbyteorder())
    for other in x.T, x[:3], x.astype("f"), x.view(np.int64), swapped, x.tolist(), np.ma.array(x):
        assert not cpu.are_plain([x, other], 1)
    assert not cpu.are_plain([y, y[()]], 1)


def test_tasks_share_many_arrays_without_a_gap_or_an_overlap(dtype, rng):
    sizes = [1, 16383, 31, 40000, 33, 16384, 7, 20001]
    params, gradients = ([rng.standard_normal(n).astype(dtype) for n in sizes] for _ in range(2))
    expected = [param - gradient for param, gradient in zip(params, gradients, strict=True)]
    # In place, an entry that two tasks took would move twice.
    with team_of(3):
        _, peaks = _kernels.diagonal_step(
            gradients, params, (False, False), History(), 1.0, 1.0, True
        )
    assert_identical(params, expected)
    assert peaks == [np.abs(x).max() for x in expected] == _kernels.largest_magnitudes(params)
