"""Each CUDA kernel, through its entry point, against the portable definition."""

import array_api_strict
import numpy as np
import pytest

import psd
from psd import _kernels
from psd._kernels import Axis, Direction, History, Window
from tests.helpers import (
    Moments,
    arrays_in,
    assert_close,
    assert_identical,
    diagonal_step,
    map_arrays,
    svd_sharp,
    to_numpy,
    to_xp,
    with_spectrum,
)

HISTORY = History(0.9, 0.6, 0.3, 0.95, 0.05, 1.5, 1e-3, 0.1)
KEY = 0xFEDCBA9876543210
# Less than a pack, one ragged block, and several.
SHAPES = [(1, 1), (7, 33), (67, 131)]
WINDOWS = {
    "uneven": Window(Axis(5, 2, 2, 1, 3), Axis(7, 3, 1, 1, 7)),
    "same": Window(Axis(6, 5, 1, 2, 6), Axis(4, 5, 1, 2, 4)),
    "gaps": Window(Axis(8, 2, 3, 0, 3), Axis(7, 2, 2, 0, 3)),
}


@pytest.fixture
def normal(rng, dtype):
    return lambda *shape: rng.standard_normal(shape).astype(dtype)


@pytest.fixture
def agrees(cupy, dtype, monkeypatch):
    """Compare a function's results on both paths and, under the stand-in, in both thread orders."""

    def check(function, *args, roundings=30):
        expected = arrays_in(to_numpy(function(*to_xp(array_api_strict, args))))
        actual = arrays_in(to_numpy(function(*to_xp(cupy, args))))
        for one, other in zip(actual, expected, strict=True):
            assert one.dtype == other.dtype
            assert_close(one, other, roundings * np.finfo(dtype).eps)
        with monkeypatch.context() as patch:
            if hasattr(cupy.RawModule, "backwards"):
                patch.setattr(cupy.RawModule, "backwards", True)
            assert_identical(arrays_in(function(*to_xp(cupy, args))), actual)

    return check


@pytest.fixture(params=["whole grid", "two blocks"])
def grid(cupy, request, monkeypatch):
    """With two blocks, small arrays take the loops that large ones would."""
    if request.param == "two blocks":
        monkeypatch.setattr("psd._kernels.cuda.program.MAX_BLOCKS", 2)
        monkeypatch.setattr("psd._kernels.cuda.queues._queues.by_stream", {})


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", [None, "relu", "gelu", "silu", "logistic", "tanh"])
@pytest.mark.parametrize("vectors", [0, 3])
def test_activation(agrees, grid, normal, shape, name, vectors):
    arguments = 3 * normal(*shape), name, *normal(vectors, shape[1])
    agrees(_kernels.activation, *arguments)
    agrees(lambda *args: _kernels.activation_backward(*args)[0], normal(*shape), *arguments)


@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_cross_entropy(agrees, grid, normal, rng, shape):
    agrees(
        _kernels.cross_entropy, 30 * normal(*shape) - 1000, rng.integers(shape[1], size=shape[0])
    )


@pytest.mark.parametrize("pooling", [None, Window(Axis(6, 2, 2, 0, 3), Axis(4, 3, 3, 1, 2))])
@pytest.mark.parametrize("rectifies", [False, True])
def test_a_convolution_with_what_follows_it(agrees, normal, monkeypatch, pooling, rectifies):
    monkeypatch.setattr("psd._kernels.convolution._DEVICE_PATCHES", 4000)
    arrays = normal(5, 6, 4, 3), normal(7, 5, 5, 3), normal(7)
    agrees(_kernels.convolve, *arrays, WINDOWS["same"], pooling, rectifies)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kept", ["", "momentum", "square", "momentum square"])
def test_passes_over_the_moments(agrees, grid, normal, shape, kept):
    param, gradient = normal(*shape), normal(*shape)
    moments = Moments(
        normal(*shape) if "momentum" in kept else None,
        normal(*shape) ** 2 if "square" in kept else None,
    )
    history = HISTORY if "square" in kept else HISTORY._replace(relative_damping=0.0)
    agrees(diagonal_step, param, gradient, moments, history, 0.9, 0.3)
    agrees(_kernels.precondition, gradient, moments, history)
    if "square" in kept:
        in_unit = moments._replace(unit=3 * abs(normal(1)))
        agrees(_kernels.precondition, gradient, in_unit, history._replace(damping=0.0))


@pytest.mark.parametrize("peaks", [(0, 0), (1, 2), (1, 50), (0, 1e20)], ids=str)
def test_fading(cupy, dtype, peaks):
    arrays = np.array(0.1, dtype), np.array(peaks, dtype)
    found, expected = (_kernels.fading(*to_xp(xp, arrays), 0.9, 0.99, 10.0) for xp in (cupy, np))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(to_numpy(one), np.squeeze(other), rtol=1e-6)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("rank", [None, 3, 37])
def test_descent(agrees, grid, normal, shape, rank):
    factors = (normal(side, rank) for side in shape) if rank else ()
    direction = Direction(normal(*shape), normal(), *factors, rank=rank or 0)
    agrees(_kernels.form, direction._replace(weight=0.7))

    def descend(param, direction, scale):
        # The result takes the place of the scale, which a step makes for itself.
        return _kernels.descend(param, direction, scale * 1, 0.9, 0.3)

    agrees(descend, normal(*shape), direction, normal(*shape))
    agrees(_kernels.descend, normal(*shape), direction, None, 0.9, 0.3, 0.2)


def test_concatenation(agrees, grid, normal):
    # More than one launch takes, with starts that are not aligned.
    shapes = [(67, 131), (), (0, 3), *((size % 7,) for size in range(250)), (5, 9)]
    agrees(_kernels.concatenate, [normal(*shape) for shape in shapes], True, roundings=0)
    agrees(_kernels.concatenate, [normal(3, 5), normal(2, 5)], roundings=0)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_a_step_of_fixed_length_at_any_scale(cupy, dtype, scale):
    param, dense = to_xp(cupy, (np.zeros(50), np.full(50, scale)), dtype)
    moved, _ = _kernels.descend(param, Direction(dense), None, 1.0, 1.0, rms=0.2)
    assert_close(moved, np.full(50, -0.2 * bool(scale)), 1e-6)


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [(0, 0), (40, 77), (-1, -1)], ids=str)
def test_every_peak_carries_a_fault(cupy, normal, fault, place):
    faulty, sound, left, right = normal(67, 131), normal(67, 131), normal(67, 3), normal(131, 3)
    faulty[place] = fault
    faulty, sound, left, right = to_xp(cupy, (faulty, sound, left, right))
    moments = Moments(sound, sound * sound)
    peaks = [
        _kernels.largest_magnitude(faulty),
        diagonal_step(sound, faulty, moments, HISTORY, 1.0, 0.1)[-1],
        _kernels.precondition(faulty, moments, HISTORY)[-1],
        _kernels.descend(sound, Direction(faulty), None, 1.0, 0.1, 0.2)[-1],
        _kernels.descend(faulty, Direction(sound, 1.0, left, right, left.shape[1]), None, 1.0, 0.1)[
            -1
        ],
    ]
    assert not np.isfinite(to_numpy(peaks)).any()


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[1:], lambda x: x[:, ::2], lambda x: x[::-1, ::-1]],
    ids=["transposed", "unaligned", "strided", "reversed"],
)
def test_views_give_the_result_of_a_copy(cupy, normal, view):
    def results(x):
        moved = _kernels.descend(x, Direction(x, 2.0, x[:, :3], x.T[:, 1:4], 3), x.copy(), 0.9, 0.1)
        units = _kernels.activate(x, x[0, :], 1.0, 0.0, KEY)
        return moved, units, _kernels.activation(x, "relu"), _kernels.orthonormalize(x[:, :4])

    for columns in 9, 10:
        x = view(cupy.asarray(normal(11, columns)))
        assert_identical(results(x), results(x.copy(order="C")))


@pytest.mark.parametrize("shape", [*SHAPES, (50, 1)], ids=str)
def test_units(agrees, grid, normal, shape):
    field, bias = 3 * normal(*shape), normal(shape[1])
    field[1:2, 0], field[2:3, -1] = 200, -1000
    agrees(_kernels.activate, field, bias, 2.0, -1.0)
    agrees(_kernels.activate, field, bias, 0.5, -1.0, KEY, 12345, roundings=0)
    agrees(_kernels.softplus_sums, field, bias, 0.5)
    agrees(_kernels.add_noise, normal(*shape), 0.3, KEY, 12345)
    agrees(_kernels.add_normal, field, bias, 0.5, KEY, 12345)
    agrees(_kernels.draw_classes, np.tile(field, 3), normal(3 * shape[1]), 3, 0.5, KEY, 12345)


@pytest.mark.parametrize("channels", [1, 13])
@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_windows(agrees, grid, normal, rng, window, channels):
    like = np.empty((3, channels))
    shape = window.output_shape(like)
    # Negative, so that padding could win, and with many ties.
    images = -1 - np.abs(normal(*window.input_shape(like))).round()
    agrees(_kernels.im2col, images, window, roundings=0)
    agrees(_kernels.col2im, normal(*shape[:3], window.taps, channels), window)
    for takes_max in True, False:
        agrees(_kernels.pool, images, window, takes_max)
        winners = to_numpy(_kernels.pool(array_api_strict.asarray(images), window, takes_max))[1]
        agrees(_kernels.unpool, normal(*shape), window, winners)


def test_max_pooling_keeps_a_nan(cupy, dtype):
    images = cupy.asarray(np.array([1, np.nan, 3, 2], dtype).reshape(1, 2, 2, 1))
    out, winners = to_numpy(_kernels.pool(images, Window(*[Axis(2, 2, 2, 0, 1)] * 2), True))
    assert np.isnan(out).all()
    assert winners.item() == 1


# 55 columns no longer fit in shared memory.
@pytest.mark.parametrize("shape", [(1, 1), (9, 2), (301, 13), (70, 33), (131, 55)], ids=str)
def test_factorisations(agrees, dtype, shape):
    tall = with_spectrum(shape, np.geomspace(1, 1e-2, shape[1])).astype(dtype)

    def projector(tall):
        basis = _kernels.orthonormalize(tall)
        return basis @ basis.T

    def without_signs(tall):
        left, values, right = _kernels.thin_svd(tall)
        return values, left @ right.T, left * values @ right.T

    agrees(projector, tall, roundings=1000)
    agrees(without_signs, tall, roundings=1000)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("rank", [0, 3])
def test_svd_of_deficient_rank_at_any_scale(cupy, dtype, scale, rank):
    tall = np.zeros((40, 9), dtype)
    tall[:rank] = scale * with_spectrum((3, 9), [3, 2, 1])[:rank]
    left, values, right = to_numpy(_kernels.thin_svd(cupy.asarray(tall)))
    np.testing.assert_allclose(values / scale, [3, 2, 1][:rank] + [0] * (9 - rank), atol=1e-6)
    assert_close(right.T @ right, np.eye(9), 1e-6)
    assert_close(left * values @ right.T, tall, 1e-6)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_svd_of_a_faulty_matrix_is_nan(cupy, normal, fault):
    tall = normal(40, 9)
    tall[3, 4] = fault
    assert np.isnan(to_numpy(_kernels.thin_svd(cupy.asarray(tall))[1])).all()


@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize(("rank", "scale"), [(3, 1e-25), (37, 1e25), (3, 0)])
def test_residual_norm(agrees, grid, dtype, rng, rank, scale, steps):
    matrix = with_spectrum((45, 531), 1 / np.arange(1, 46))
    # As from a sketch: near the singular vectors, but not at them.
    _, values, right = np.linalg.svd(matrix + 1e-3 * rng.standard_normal(matrix.shape))
    parts = scale * matrix, right[:40].T, scale * values[:40]
    agrees(_kernels.residual_norm, *map_arrays(dtype, parts), rank, steps, roundings=300)


@pytest.mark.parametrize("last", [0.0, 0.5])
def test_arithmetic_on_singular_values(agrees, grid, normal, dtype, last):
    eps = np.finfo(dtype).eps
    values = np.array([4, 3, 1000 * eps, 5 * eps, 0], dtype)
    agrees(_kernels.drop_noise, values, normal(131, 5), normal(9, 131), roundings=0)
    values, norm = np.array([4, 3, 2, last], dtype), np.array(100 * eps, dtype)
    agrees(_kernels.low_rank_term, normal(231, 4), normal(231, 4), values, norm, 3)


def test_the_host_takes_over_from_a_failed_solver(emulated, monkeypatch, rng):
    monkeypatch.setattr(emulated, "failing_solvers", {"eigh", "svd"})
    for side in 4, 20:
        x = rng.standard_normal((side, side))
        result = psd.sharp(psd.to_device(x, "cuda"))
        assert isinstance(result, emulated.arrays.ndarray)
        assert_close(result, svd_sharp(x), 1e-9)


@pytest.mark.parametrize(("rows", "earlier"), [(1, 1), (7, 9), (67, 40)])
def test_shortenings(agrees, grid, normal, rows, earlier):
    step, shifts = [normal(33, 70), normal(70), 1e-3 * normal(33)], [normal(70), normal(33)]
    chains = [[normal(count, 70), normal(count, 33)] for count in (rows, earlier)]
    agrees(_kernels.shortenings, step, shifts, *chains, 0.01, 0.2)


@pytest.mark.parametrize("rows", [1, 7, 67])
def test_the_parts_of_a_jump(agrees, grid, normal, rows):
    means, guides = normal(rows, 3), _kernels.Guides(rows + 1, 4, rows + 3)
    agrees(_kernels.neighbour_weights, means @ means.T, 4.0, roundings=1000)
    arrays = normal(rows, 33), normal(33), normal(rows + 3, 33)
    agrees(_kernels.proposal_inputs, *arrays, guides, (0.5, 0.9), 1.2, KEY)
    log_p, log_sums = (normal(size).astype(float) for size in (2 * rows, 45))
    arrays = normal(2 * rows, 33), log_p, 3 * normal(2 * rows, 45) - 200, log_sums
    agrees(_kernels.accepted, *arrays, guides, KEY, 2)
