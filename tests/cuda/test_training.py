"""Whole operators, steps and runs through the real dispatch: what they give, and what they cost."""

import array_api_strict
import numpy as np
import pytest

import psd
from psd import models, optim
from tests.helpers import arrays_in, assert_close, assert_identical, to_numpy, to_xp, with_spectrum

OPTIMIZERS = {
    "sgd": optim.sgd(0.1, 0.9),
    "adam": optim.adam(1e-2),
    "ssd": optim.ssd(1e-3),
    "rmsspectral": optim.rmsspectral(rank=5),
    "adamspectral": optim.adamspectral(rank=5),
    "muon": optim.muon(),
}
LAYERS = [
    models.Conv(4, 3),
    models.MaxPool(2),
    models.ReLU(),
    models.Conv(5, 2, stride=2),
    models.AveragePool(2, 1),
    models.Dropout(0.2),
    models.Dense(3),
]
MODELS = {
    "network": models.Network((8, 8, 2), LAYERS, penalty=1e-3),
    "pcd": models.RBM(128, 9, gibbs_steps=2),
    "cd": models.RBM(128, 9, gibbs_steps=1, persistent=False, n_chains=7),
}


def portable(tree):
    return to_xp(array_api_strict, tree)


def assert_all_close(actual, expected, tolerance):
    pairs = list(zip(arrays_in(actual), arrays_in(to_numpy(expected)), strict=True))
    assert pairs
    for one, other in pairs:
        assert type(one).__module__ == "cupy"
        assert one.dtype == other.dtype
        assert_close(one, other, tolerance)


def tolerance_for(dtype):
    return 3e-4 if dtype == np.float32 else 1e-9


def random_tree(rng, dtype):
    shapes = {"weight": (23, 37), "filters": (11, 2, 2, 3), "bias": (23,), "gain": ()}
    return {name: np.asarray(rng.standard_normal(shape), dtype) for name, shape in shapes.items()}


def data_for(model, rng):
    x = rng.random((26, 8, 8, 2), np.float32)
    return (x,) if isinstance(model, models.RBM) else (x, rng.integers(3, size=26))


@pytest.mark.parametrize(
    "operator",
    [
        psd.sharp,
        psd.flat,
        psd.newton_schulz,
        psd.linalg.spectral_norm,
        lambda x: psd.sharp(x, p=3),
        lambda x: psd.approx_sharp(x, rank=14),
        lambda x: psd.linalg.randomized_svd(x, 5)[1],
    ],
    ids=["sharp", "flat", "newton_schulz", "norm", "schatten", "approx_sharp", "randomized_svd"],
)
@pytest.mark.parametrize("condition", [5, 500])
def test_operators_agree_with_the_portable_path(cupy, dtype, operator, condition):
    x = with_spectrum((67, 90), np.geomspace(condition, 1, 67)).astype(dtype)
    expected = operator(portable(x))
    assert_all_close(operator(psd.to_device(x, "cuda")), expected, tolerance_for(dtype))


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_steps_agree_with_the_portable_path(cupy, rng, dtype, optimizer):
    params = portable(random_tree(rng, dtype))
    state = optimizer.init(params)
    for _ in range(3):
        grads = portable(random_tree(rng, dtype))
        moved, _ = optimizer.step(*psd.to_device((params, grads, state), "cuda"))
        params, state = optimizer.step(params, grads, state)
        assert_all_close(moved, params, tolerance_for(dtype))


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_core_of_a_step_neither_waits_nor_uploads(emulated, rng, dtype, optimizer):
    params, grads = psd.to_device([random_tree(rng, dtype) for _ in range(2)], "cuda")
    step = optim._stepping.stepper(optimizer, params, state := optimizer.init(params))
    emulated.arrays.counts.clear()
    for _ in range(2):
        params, state, _ = step(params, grads, state, {})
    assert +emulated.arrays.counts == {"launches": emulated.arrays.counts["launches"]}


def test_a_warm_spectral_step_takes_few_launches(emulated, rng):
    weight, optimizer = psd.to_device(rng.random((40, 50), np.float32), "cuda"), optim.rmsspectral()
    _, state = optimizer.step(weight, weight, optimizer.init(weight))
    emulated.arrays.counts.clear()
    optimizer.step(weight, weight, state)
    assert emulated.arrays.counts == {"launches": 24, "reads": 1}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_matrices_of_one_shape_share_their_launches(emulated, rng, dtype, optimizer):
    def second_step(count):
        # Each is of another scale, so a number that went to the wrong member would show.
        grads = portable(
            [(10.0**i * rng.standard_normal((9, 14))).astype(dtype) for i in range(count)]
        )
        params, state = optimizer.step(grads, grads, optimizer.init(grads))
        grads = [x * x for x in grads]
        inputs = psd.to_device((params, grads, state), "cuda")
        emulated.arrays.counts.clear()
        moved, _ = optimizer.step(*inputs)
        counts = emulated.arrays.counts.copy()
        assert_all_close(moved, optimizer.step(params, grads, state)[0], tolerance_for(dtype))
        return counts

    # The first makes the scratch space of the reductions.
    _, few, many = map(second_step, (1, 2, 4))
    assert few == many
    assert many["reads"] == 1


def test_more_parameters_than_one_launch_takes(emulated, rng):
    params = [rng.standard_normal(size) for size in [3000, *range(1, 50)]]
    optimizer, there = optim.adam(0.1), psd.to_device(params, "cuda")
    state = optimizer.init(there)
    optimizer.step(there, there, state)
    emulated.arrays.counts.clear()
    results = optimizer.step(there, there, state)
    assert emulated.arrays.counts == {"launches": 2, "reads": 1}
    assert_all_close(results, optimizer.step(params, params, optimizer.init(params)), 1e-12)


def test_a_missing_gradient_adds_no_wait(emulated):
    optimizer, params = optim.adam(), psd.to_device([np.ones(3), np.ones(3)], "cuda")
    _, state = optimizer.step(params, [None, params[1]], optimizer.init(params))
    state = psd.to_device(state, "cuda")
    emulated.arrays.counts.clear()
    optimizer.step(params, params, state)
    assert emulated.arrays.counts["reads"] == 1


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_fit_agrees_with_the_portable_path(cupy, rng, model):
    data = portable(data_for(model, rng))
    params = to_xp(array_api_strict, model.init(rng=1), np.float64)
    settings = {"params": params, "steps": 5, "batch_size": 10, "validation": data}
    ours, theirs = (
        psd.fit(model, *data, optimizer=optim.rmsspectral(), device=device, **settings)
        for device in ("cuda", None)
    )
    assert_all_close(ours.params, theirs.params, 1e-6)
    for name in theirs.history.keys() - {"seconds"}:
        assert ours.history[name] == pytest.approx(theirs.history[name], rel=1e-6)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_fit_waits_for_reports_and_not_for_steps(emulated, rng, model):
    def costs(steps):
        emulated.arrays.counts.clear()
        settings = {"batch_size": 5, "report_every": 6, "device": "cuda"}
        psd.fit(model, *data_for(model, rng), steps=steps, **settings)
        return np.array([emulated.arrays.counts[kind] for kind in ("reads", "uploads")])

    one_step, one_epoch, two_epochs = map(costs, (1, 6, 12))
    assert (one_epoch == one_step).all()
    # An RBM's steps have no loss, so its report computes one. Each epoch has its order of rows.
    assert (two_epochs - one_epoch).tolist() == [1 + isinstance(model, models.RBM), 1]


def test_a_run_resumes_exactly_after_a_trip_to_the_host(cupy, rng):
    (x,), optimizer = data_for(MODELS["pcd"], rng), OPTIMIZERS["rmsspectral"]

    def fit(**settings):
        return psd.fit(MODELS["pcd"], x, optimizer=optimizer, batch_size=10, **settings)

    half = psd.to_device(fit(steps=2, device="cuda"), "cpu")
    assert half.optimizer is optimizer
    assert {type(array) for array in arrays_in((half.params, half.state))} == {np.ndarray}
    rest = fit(steps=2, params=half.params, state=half.state, device="cuda")
    whole = fit(steps=4, device="cuda")
    assert_identical((rest.params, rest.state), (whole.params, whole.state))


@pytest.mark.parametrize("report_every", [2, 1000])
@pytest.mark.parametrize("loss_of", [lambda w: w.sum(), lambda w: 1.0], ids=["device", "host"])
def test_divergence_is_named_although_it_is_read_late(cupy, monkeypatch, report_every, loss_of):
    monkeypatch.setattr("psd.training._divergence._MAX_UNREAD_ON_DEVICE", 6)
    calls = []

    def function(params, batch, rng):
        calls.append(None)
        factor = np.nan if len(calls) == 3 else 1.0
        return loss_of(params["a"]), {"a": params["a"], "b": params["b"] * factor}

    params = {"a": np.ones(3), "b": np.eye(9, dtype=np.float32)}
    settings = {"optimizer": optim.rmsspectral(rank=2), "report_every": report_every}
    with pytest.raises(psd.DivergenceError) as caught:
        psd.fit(function, params=params, steps=1000, device="cuda", **settings)
    assert (caught.value.step, caught.value.parameter) == (3, "b")
    assert (len(calls), caught.value.run.state.step) == ((4, 2) if report_every == 2 else (6, 0))


def test_mixed_devices_are_an_error(cupy):
    optimizer, weight = optim.sgd(0.1), psd.to_device(np.ones(3), "cuda")
    with pytest.raises(TypeError, match=r"cupy array.*numpy array"):
        optimizer.step(weight, np.ones(3), optimizer.init(weight))


def test_to_device_copies_only_what_must_move(cupy):
    there = psd.to_device({"a": [np.ones(2), 3], "b": None}, "cuda")
    assert isinstance(there["a"][0], cupy.ndarray)
    assert (there["a"][1], there["b"]) == (3, None)
    assert psd.to_device(there, "cuda")["a"][0] is there["a"][0]
    with pytest.raises(TypeError, match="must hold numbers"):
        psd.to_device(np.array(["a"]), "cuda")
