"""The presets, against the published tables."""

import functools

import numpy as np
import pytest

import psd
from psd import optim, presets

RBM, MLP = psd.models.RBM(16, 4), psd.models.MLP([64, 16, 10])
CNN = psd.models.CNN((8, 8, 1), [2, 2], [10], kernel_size=3)
RBM_STEPS = {"weight": 1 / 8, "visible_bias": 1 / 16, "hidden_bias": 1 / 4}
ADAGRAD, RMSPROP = optim.adagrad(0.03, 0.1), optim.rmsprop(0.02, 0.9, 0.1)


def with_filters(plain, rest):
    return optim.partition({"0.*": plain, "1.*": plain}, rest)


@pytest.mark.parametrize(
    ("model", "name", "rows", "expected"),
    [
        (RBM, "sgd", 1000, optim.sgd(0.1)),
        (RBM, "adagrad", 1000, optim.adagrad(0.1, 0.001)),
        (RBM, "rmsprop", 1000, optim.rmsprop(0.001, 0.95, 0.001)),
        (RBM, "ssd", 1000, optim.ssd(RBM_STEPS)),
        (RBM, "ssd-f", 1000, optim.ssd(RBM_STEPS, 30)),
        (RBM, "adaspectral", 1000, optim.adaspectral(0.0005, 0.001, 30)),
        (RBM, "rmsspectral", 1000, optim.rmsspectral(0.0005, 0.95, 0.001, 30)),
        (MLP, "sgd", 100, optim.sgd(0.05)),
        (MLP, "adagrad", 100, ADAGRAD),
        (MLP, "ssd", 500, optim.ssd(0.02, 30)),
        (MLP, "adaspectral", 500, optim.adaspectral(0.01, 0.05, 30)),
        (MLP, "rmsspectral", 500, optim.rmsspectral(0.001, 0.9, 0.05, 30)),
        (CNN, "rmsprop", 100, RMSPROP),
        (CNN, "ssd", 1500, with_filters(RMSPROP, optim.ssd(0.005, 30))),
        (CNN, "adaspectral", 1500, with_filters(ADAGRAD, optim.adaspectral(0.01, 0.05, 30))),
        (CNN, "rmsspectral", 1500, with_filters(RMSPROP, optim.rmsspectral(0.01, 0.9, 0.05, 30))),
    ],
)
def test_the_tables(model, name, rows, expected):
    assert (presets.optimizer(name, model), presets.batch_size(name, model)) == (expected, rows)


@pytest.mark.parametrize("model", [RBM, CNN], ids=["rbm", "cnn"])
def test_the_scale_and_the_schedule_reach_every_parameter(rng, model):
    params = {name: np.zeros(shape) for name, shape in model.param_shapes().items()}
    grads = {name: rng.standard_normal(p.shape) for name, p in params.items()}
    schedule = functools.partial(optim.LinearDecay, steps=10, warmup=1)
    plain, changed = (
        opt.step(params, grads, opt.init(params))[0]
        for opt in (
            presets.optimizer("ssd", model),
            presets.optimizer("ssd", model, scale=6, schedule=schedule),
        )
    )
    for name in params:
        np.testing.assert_allclose(changed[name], 3 * plain[name])


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="name must be one of 'sgd'"):
        presets.optimizer("adam", MLP)
    with pytest.raises(TypeError, match="model must be an RBM or a network"):
        presets.batch_size("sgd", "mlp")


@pytest.mark.parametrize("name", ["ssd", "rmsspectral"])
@pytest.mark.parametrize("units", [psd.models.Potts(3), "gaussian"], ids=str)
def test_presets_train_every_kind_of_rbm(rng, name, units):
    rbm, x = psd.models.RBM(4, 2, units=units), rng.integers(3, size=(30, 4))
    optimizer = presets.optimizer(name, rbm)
    first, second = (psd.fit(rbm, x, optimizer=optimizer, steps=n).params for n in (1, 2))
    assert not np.array_equal(first["weight"], second["weight"])
    if name == "rmsspectral":
        assert optimizer == psd.optim.rmsspectral()
