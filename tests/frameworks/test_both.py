"""What holds for PyTorch's and JAX's arrays alike. NumPy's results are the reference."""

import pickle

import numpy as np
import pytest

import psd
from psd import _kernels, optim
from tests.frameworks.cases import OPERATORS, OPTIMIZERS, matrix, run, tree
from tests.helpers import arrays_in, assert_close, assert_identical


def assert_same(library, actual, expected):
    assert all(isinstance(x, library.kind) for x in arrays_in(actual))
    assert_identical(library.get(actual), expected)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("shape", [(20, 33), (2, 7, 5)], ids=str)
def test_operators(library, name, shape):
    x = library.put(matrix(shape))
    assert_same(library, OPERATORS[name](x), OPERATORS[name](matrix(shape)))
    assert_same(library, x, matrix(shape))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(library, name):
    inputs = [tree(seed) for seed in range(4)]
    given = library.put(inputs)
    assert_same(library, run(OPTIMIZERS[name], *given), run(OPTIMIZERS[name], *inputs))
    assert_same(library, given, inputs)


def test_the_kernels_read_and_write_the_librarys_own_memory(library, monkeypatch):
    seen, diagonal_step = {}, _kernels.diagonal_step

    def spy(gradients, old, *rest):
        new, peaks = diagonal_step(gradients, old, *rest)
        seen.update(arrays=[old[0], *gradients, *old[1:], *new])
        return new, peaks

    monkeypatch.setattr(_kernels, "diagonal_step", spy)
    param, gradient = library.put([matrix((256, 256), seed) for seed in range(2)])
    state = optim.adam().init(param)
    arrays = arrays_in([param, gradient, state, optim.adam().step(param, gradient, state)])
    for theirs, ours in zip(arrays, seen["arrays"], strict=True):
        assert type(ours) is np.ndarray
        assert np.shares_memory(np.from_dlpack(theirs), ours)


def test_a_state_survives_pickling_and_a_visit_to_numpy(library):
    optimizer, grads = OPTIMIZERS["adamspectral"], library.put(tree(2))
    params, state = run(optimizer, library.put(tree(0)), grads | {"filters": None}, grads)
    expected = library.get(optimizer.step(params, grads, state))
    for copy in pickle.loads(pickle.dumps(state)), psd.to_device(state, "cpu"):
        assert_same(library, optimizer.step(params, grads, copy), expected)


def test_a_parameter_with_no_gradient_is_returned_itself(library):
    params, grads = library.put([tree(0), tree(1)])
    moved, _ = run(OPTIMIZERS["adam"], params, grads | {"dense": None})
    assert moved["dense"]["kernel"] is params["dense"]["kernel"]
    assert_same(library, moved["filters"], run(OPTIMIZERS["adam"], tree(0), tree(1))[0]["filters"])


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_half_precision_is_computed_in_float32_and_comes_back(library, half):
    dtype, single = getattr(library.xp, half), library.xp.float32
    x = library.cast(library.put(matrix()), dtype)
    wide, optimizer = library.cast(x, single), OPTIMIZERS["adamspectral"]
    assert psd.to_device(x, "cpu").astype(np.float32).tolist() == wide.tolist()
    (moved, state), (wide_moved, wide_state) = (run(optimizer, y, y) for y in (x, wide))
    assert_same(library, state, library.get(wide_state))
    for result, expected in (moved, wide_moved), (psd.sharp(x), psd.sharp(wide)):
        assert result.dtype == dtype
        assert (result == library.cast(expected, dtype)).all()


def test_a_result_too_large_for_float16_is_refused(library):
    x = library.cast(library.put(np.diag([4e4, 4e4])), library.xp.float16)
    with pytest.raises(ValueError, match=r"too large for .*float16"):
        psd.sharp(x)
    with pytest.raises(ValueError, match=r"'params' overflows .*float16"):
        run(optim.sgd(1.0), x, -x)


def test_integers_become_the_librarys_widest_floats(library):
    x = library.put(np.diag([3, -4]))
    widest = library.put(np.zeros(1)).dtype
    for result, size in (psd.sharp(x), 7), (run(optim.sgd(0.5, 0.5), x, x, x)[0], -0.75):
        assert result.dtype == widest
        assert result[0, 0] == size


def test_complex_numbers(library):
    x = library.put(np.diag([3j, 4]).astype(np.complex64))
    assert_close(library.get(psd.sharp(x.conj())), np.diag([-7j, 7]), 1e-6)
    with pytest.raises(TypeError, match="real numbers"):
        psd.newton_schulz(x)
    with pytest.raises(TypeError, match="real numbers"):
        optim.sgd().init(x)


def test_empty_arrays(library):
    x = library.put(matrix((0, 3)))
    assert psd.sharp(x).shape == run(OPTIMIZERS["adamspectral"], x, x)[0].shape == (0, 3)


def test_bad_input_is_named(library):
    params, grads = library.put([tree(0), tree(1)])
    with pytest.raises(ValueError, match=r"grads\['gain'\] must be finite"):
        run(optim.adam(), params, grads | {"gain": grads["gain"] * np.inf})
    with pytest.raises(TypeError, match=r"is a (torch|jax) array.* its gradient is a numpy array"):
        run(optim.adam(), params, tree(1))
    with pytest.raises(ValueError, match="state"):
        optim.adam().step(params, grads, optim.rmsprop().init(params))
    with pytest.raises(ValueError, match="x must be finite"):
        psd.polar(params["filters"] * np.nan)


def test_a_users_functions_get_their_own_librarys_arrays(library):
    def signs(x):
        assert isinstance(x, library.kind)
        return library.xp.sign(x)

    x = library.put(np.array([[2.0, 3.0], [4.0, 5.0]], np.float32))
    for optimizer, expected in [
        (optim.partition({"*": optim.steepest(1.0, signs, out_axis=-1)}), x - 1),
        (optim.preconditioned(0.5, signs), x / 2),
        (optim.preconditioned(0.5, library.xp.ones(4)), x / 2),
    ]:
        assert_same(library, run(optimizer, x, x)[0], library.get(expected))
    optimizer = optim.preconditioned(0.5)
    moved, _ = optimizer.step(x, x, optimizer.init(x), preconditioner=signs)
    assert_same(library, moved, library.get(x / 2))


def test_extras_may_be_the_librarys_arrays(library):
    hessian, rate, *params = library.put(
        [np.array(x, np.float32) for x in ([[2, 1], [1, 3]], 0.5, [0], [0])]
    )
    grads, optimizer = [params[0] - 4, params[1] - 7], optim.newton()
    moved, _ = optimizer.step(
        params, grads, optimizer.init(params), hessian=hessian, learning_rate=rate
    )
    assert_close(np.concatenate(library.get(moved)), [0.5, 1.0], 1e-6)


def test_fit_takes_the_same_steps_as_for_numpy(library):
    def pull(params, batch, rng):
        offset = params["w"] - batch[0][0]
        return (offset * offset).sum() / 2, {"w": offset}

    inputs, optimizer = ({"w": matrix()}, matrix((6, 20, 33), 1)), OPTIMIZERS["adamspectral"]
    ours, theirs = (
        psd.fit(pull, x, params=params, optimizer=optimizer, batch_size=2, steps=4)
        for params, x in (inputs, library.put(inputs))
    )
    assert_same(library, (theirs.params, theirs.state), (ours.params, ours.state))
