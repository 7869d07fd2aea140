"""A replay gives what the function gives, bit for bit, and refuses what it could not repeat."""

import math
import threading
import weakref
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest

import psd
from psd import _kernels, _keys, models, optim
from psd._backend import namespace
from psd.optim._schedules import rate_at
from tests.helpers import assert_close, assert_identical, to_numpy


@pytest.fixture(autouse=True)
def _nothing_recorded(cupy, monkeypatch):
    monkeypatch.setattr("psd._kernels.cuda.queues._queues.by_stream", {})


@pytest.fixture
def normal(cupy, rng):
    return lambda *shape: cupy.asarray(rng.standard_normal(shape, np.float32))


def mixed_work(arrays, rate, key, step):
    """Kernels, products, CuPy's own operations, views, writes in place, and work on numbers."""
    x, xp = arrays["x"], namespace(arrays["x"])
    noisy = _kernels.add_noise(x, rate / 2, _keys.derive(key, step))
    basis = _kernels.orthonormalize(_kernels.matmul(noisy.T, arrays["y"][:, ::2]))
    basis *= 1 - rate
    basis[0, :] = rate
    if step % 2:
        basis = xp.concat([basis[1:], -basis[:1]], axis=0)
    x += 1
    return {"basis": basis.T, "rest": [xp.sum(rate * noisy, axis=0), None, step + 1], "x": x}


def counted(function):
    def wrapped(*args):
        wrapped.runs += 1
        return function(*args)

    wrapped.runs = 0
    return wrapped


def test_replays_follow_the_arrays_the_numbers_and_the_branches(normal):
    function, found, expected = counted(mixed_work), [], []
    for step in range(8):
        x, y, numbers = normal(9, 7), normal(9, 6), (0.1 * step + 0.05, 2**63 + step, step)
        expected.append(mixed_work({"x": x.copy(), "y": y}, *numbers))
        found.append(_kernels.replayed(function, x)({"x": x, "y": y}, *numbers))
        assert found[-1]["x"] is x
        assert found[-1]["rest"][1:] == [None, step + 1]
    # Compared at the end, so that a result which a later replay wrote over would show.
    assert_identical(found, expected)
    # Once plainly, and once for each branch.
    assert function.runs == 3


def test_a_schedule_may_be_any_code(normal):
    function, x = counted(lambda x, step: x * rate_at(math.sqrt, "", step)), normal(3)
    for step in range(20):
        assert_identical(_kernels.replayed(function, x)(x, step), x * math.sqrt(step))
    assert function.runs == 2


class Falling(NamedTuple):
    """A schedule that is a tuple, and that calls psd itself."""

    matrix: object

    def __call__(self, step):
        return 0.1 / float(psd.sharp(self.matrix)[0, 0]) / (1 + step)


@pytest.mark.parametrize("is_extra", [False, True])
def test_steps_take_the_schedules_and_states_that_the_host_does(cupy, is_extra):
    def train(xp):
        schedule, params = Falling(xp.asarray(np.eye(2))), {"w": xp.ones(3)}
        optimizer = optim.adam(1.0 if is_extra else schedule)
        extras = {"learning_rate": schedule} if is_extra else {}
        # JAX turns a state's counts into arrays.
        slots = optimizer.init(params).slots["w"] | {"skipped": xp.asarray(1)}
        state = optim.State(xp.asarray(2), defaultdict(dict, w=slots))
        for _ in range(6):
            params, state = optimizer.step(params, params, state, **extras)
        return to_numpy(params["w"])

    assert_close(train(cupy), train(np), 1e-12)


def test_arguments_that_seldom_recur_are_seldom_recorded(normal):
    def function(x, count):
        recorded.append(type(count) is not int)
        return x[:count]

    recorded = []
    for size in range(1, 101):
        for count in range(5):
            _kernels.replayed(function, x := normal(size))(x, count)
    assert sum(recorded) < 40
    # Those that do recur are still replayed in the end.
    for _ in range(110):
        _kernels.replayed(function, x)(x, 5)
    recorded.clear()
    _kernels.replayed(function, x)(x, 5)
    assert not recorded


def test_a_workspace_ends_with_its_stream(cupy, emulated, normal, monkeypatch):
    x, workspaces, current = normal(3, 3), [], {}
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: current["stream"])
    for address in range(1, 4):
        current["stream"] = emulated.Stream(address)
        for _ in range(3):
            _kernels.replayed(_kernels.gram, x)(x)
        workspaces.append(weakref.ref(_kernels.cuda.queues.current_queue().workspace))
    assert [ref() is not None for ref in workspaces] == [False, False, True]


def test_each_layout_has_its_own_replay(normal):
    def function(x, count):
        return _kernels.matmul(x[:count], x.T)

    for _ in range(3):
        for x in normal(4, 4), normal(4, 4).T, normal(5, 4), normal(4, 4).astype(float):
            # More values than are recorded.
            for count in range(1, 12):
                assert_identical(_kernels.replayed(function, x)(x, count), function(x, count))


def test_threads_replay_side_by_side(normal):
    def function(x):
        return _kernels.gram(_kernels.gram(x))

    def work(x, results):
        results += [_kernels.replayed(function, x)(x) for _ in range(30)]

    jobs = [(normal(20, 20), []) for _ in range(2)]
    threads = [threading.Thread(target=work, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x, results in jobs:
        assert_identical(results, [function(x)] * 30)


def test_a_replay_frees_large_temporaries_as_it_goes(cupy, emulated, monkeypatch):
    def function(x):
        for _ in range(5):
            x = _kernels.mix(1.0, x, 1.0, x)
        return x

    def launch(*args):
        alive.append(sum(8000 < x.size < 9000 for x in allocations.values()))
        emulated.raw.launch_kernel(*args)

    x, alive, allocations = cupy.ones(1001), [], emulated.arrays.allocations
    monkeypatch.setattr("psd._kernels.cuda.recording._LARGEST_SHARE", 0)
    monkeypatch.setattr(cupy.cuda.driver, "launchKernel", launch)
    results = [to_numpy(_kernels.replayed(function, x)(x)) for _ in range(3)]
    assert (np.array(results) == 32).all()
    assert alive == [1, 2, 2, 2, 2] * 3


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, outer: float(x[0]), "read an array"),
        (lambda x, outer: x if x[0] > 0 else -x, "read an array"),
        (lambda x, outer: x.get(), "call"),
        (lambda x, outer: namespace(x).add(x, x, out=x), "give a function its output"),
        (lambda x, outer: x + outer, "not among its arguments"),
        (lambda x, outer: _kernels.mix(1.0, outer, 1.0, outer), "not among its arguments"),
        (lambda x, outer: 2 * outer, "not among its arguments"),
        (lambda x, outer: namespace(outer).exp(x), "Unsupported type|read an array|ufunc"),
    ],
)
def test_what_cannot_be_repeated_is_refused(normal, misuse, message):
    x, outer = normal(3), normal(3)
    function = _kernels.replayed(lambda x: misuse(x, outer), x)
    function(x)
    with pytest.raises(TypeError, match=message):
        function(x)


def test_a_shape_that_depends_on_entries_is_refused(emulated, normal):
    function = _kernels.replayed(lambda x: x[x > 0], x := normal(3))
    function(x)
    with pytest.raises(TypeError, match="select by a mask"):
        function(x)


def test_a_stand_in_is_refused_after_its_recording(normal):
    kept, x = [], normal(3)
    for _ in range(2):
        _kernels.replayed(kept.append, x)(x)
    with pytest.raises(TypeError, match="must not keep"):
        kept[1] + 1


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 1), (4, 1, 3), (3, 7, 5)], ids=str)
def test_products_of_any_layout(cupy, rng, dtype, shape):
    def layouts(x):
        return cupy.asarray(x), cupy.asarray(x.T.copy()).T, cupy.asarray(x.repeat(2, 1))[:, ::2]

    a, b = (rng.standard_normal(shape[i : i + 2]).astype(dtype) for i in range(2))
    for left in layouts(a):
        for right in layouts(b):
            assert_close(_kernels.matmul(left, right), a @ b, 10 * np.finfo(dtype).eps)


LAYERS = [
    *(models.Conv(3, 3), models.BatchNorm(), models.GELU(), models.MaxPool(2)),
    models.Residual([models.Conv(3, 1), models.SiLU(), models.Dropout(0.2)]),
    *(models.AveragePool(2, 1), models.Conv(4, 1), models.ReLU(), models.GlobalMaxPool()),
    *(models.Dense(9), models.LayerNorm(), models.Tanh(), models.Dense(3)),
]
RUNS = {
    "every layer": (models.Network((6, 6, 2), LAYERS, label_smoothing=0.1), None),
    "regression": (models.MLP([72, 9, 3], loss="squared_error"), None),
    "poisson": (models.MLP([72, 3], loss="poisson", penalty=0.1), optim.muon()),
    "logistic": (models.MLP([72, 9, 9, 9, 3], loss="logistic"), optim.adamspectral(rank=2)),
    "rbm": (models.RBM(72, 9, gibbs_steps=2), None),
    "gaussian rbm": (models.RBM(72, 5, gibbs_steps=1, units="gaussian"), optim.sgd(1e-3)),
}


@pytest.mark.parametrize(("model", "optimizer"), RUNS.values(), ids=RUNS)
def test_a_replayed_run_is_the_plain_one(cupy, rng, monkeypatch, model, optimizer):
    x, y = rng.random((12, 6, 6, 2), np.float32), rng.integers(2, size=(12, 3))
    data = (x,) if isinstance(model, models.RBM) else (x, y[:, 0] if model.label_smoothing else y)
    settings = {"steps": 9, "batch_size": 6, "sample_weight": rng.random(12), "device": "cuda"}

    def fit():
        return psd.fit(model, *data, optimizer=optimizer, **settings).params

    replayed = fit()
    ways = [len(ways) for ways, _ in _kernels.cuda.queues.current_queue().replays.values()]
    # The gradient and the step, and neither anew at every call.
    assert sum(map(bool, ways)) >= 2
    assert max(ways) <= 4
    monkeypatch.setattr("psd._kernels.cuda.queues._queues.by_stream", {})
    monkeypatch.setattr("psd._kernels.cuda.queues._MAX_WAYS", 0)
    assert_identical(replayed, fit())


def test_the_users_code_runs_at_every_step(cupy):
    class Own(models.Sequential):
        forward = counted(models.Sequential.forward)

    layers = [models.Residual([Own([models.Dense(2)])])]
    geometry = counted(lambda x: x)
    settings = {"steps": 5, "optimizer": optim.steepest(0.1, geometry), "device": "cuda"}
    psd.fit(models.Network(2, layers), np.eye(2), np.arange(2), **settings)
    assert Own.forward.runs >= 5
    assert geometry.runs == 2 * 5
