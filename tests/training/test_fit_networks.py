"""`fit` on networks: learning, validation, dropout, resuming and divergence."""

import pickle

import numpy as np
import pytest
from scipy import sparse

import psd
from psd import optim
from psd.models import CNN, MLP
from tests.helpers import assert_close, assert_identical, to_xp
from tests.models.networks import NETWORKS, problem

OPTIMIZERS = [optim.sgd, optim.adam, optim.muon, optim.adamspectral]


def bars(rng, rows):
    """Noisy images of a bar, and whether it is upright."""
    x, y = 0.2 * rng.standard_normal((rows, 6, 6)), np.arange(rows) % 2
    x[np.arange(rows), rng.integers(6, size=rows)] += 1
    return np.where(y[:, None, None], x.swapaxes(1, 2), x), y


@pytest.mark.parametrize(
    "net",
    [CNN((6, 6, 1), [8], [2], 3), MLP([36, 64, 2], dropout=0.1), MLP([36, 64, 1], loss="logistic")],
    ids=["cnn", "dropout", "logistic"],
)
def test_the_defaults_learn_and_validation_scores_each_epoch(rng, net):
    held_out, seen = bars(rng, 100), []
    run = psd.fit(net, *bars(rng, 600), epochs=8, validation=held_out, callbacks=[seen.append])
    assert (net.predict(run.params, held_out[0]) == held_out[1]).mean() > 0.95
    for name in "loss", "accuracy":
        expected = [net.evaluate(early.params, *held_out)[name] for early in seen]
        assert run.history[f"validation_{name}"] == expected
    assert len(seen) == 8


def test_a_linear_model_with_a_penalty_reaches_the_ridge_solution(xp, rng):
    x, y = rng.standard_normal((40, 3)), rng.standard_normal(40)
    x -= x.mean(axis=0)
    net = MLP([3, 1], loss="squared_error", penalty=0.5)
    run = psd.fit(net, *to_xp(xp, [x, y]), optimizer=optim.sgd(0.5), steps=40, batch_size=None)
    ridge = np.linalg.solve(x.T @ x / 40 + 0.5 * np.eye(3), x.T @ y / 40)
    assert_close(run.params["0.weight"], ridge[None], 1e-5)
    assert_close(run.params["0.bias"], [y.mean()], 1e-5)


def test_dropout_draws_anew_at_each_step():
    net = NETWORKS["dropout"]
    run = psd.fit(net, *problem(net)[1:], optimizer=optim.sgd(0.0), steps=5, batch_size=None)
    assert len(set(run.history["loss"])) == 5


@pytest.mark.parametrize("optimizer", [optim.muon(), optim.adamspectral(rank=2), None])
def test_resuming_gives_the_same_bits(xp, optimizer):
    net = CNN((6, 6, 2), [12], [16, 3], 3, dropout=0.3)
    data, early = to_xp(xp, problem(net, rows=13)[1:]), []
    options = {"batch_size": 4, "report_every": 5}
    whole = psd.fit(net, *data, optimizer=optimizer, steps=10, callbacks=[early.append], **options)
    half = pickle.loads(pickle.dumps(early[0])) if xp is np else early[0]
    rest = psd.fit(
        net,
        *data,
        optimizer=half.optimizer,
        params=half.params,
        state=half.state,
        steps=5,
        **options,
    )
    assert_identical([rest.params, rest.state], [whole.params, whole.state])
    assert rest.history["loss"] == whole.history["loss"][1:]


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("name", ["linear", "relu", "cnn", "one_logit", "regression"])
def test_a_huge_step_is_divergence(xp, name, make):
    net = NETWORKS[name]
    _, x, y = to_xp(xp, problem(net, rows=40))
    with pytest.raises(psd.DivergenceError, match="smaller step size") as caught:
        psd.fit(net, x, y, optimizer=make(1e6), steps=20, batch_size=10, validation=(x, y))
    assert caught.value.parameter in net.param_shapes()
    assert np.isfinite(net.evaluate(caught.value.run.params, x, y)["loss"])


@pytest.mark.parametrize("hidden", [[], [32]], ids=["linear", "hidden"])
@pytest.mark.parametrize(
    ("x_unit", "y_unit", "y_offset"), [(1, 1e6, 0), (1, 1, 1e5), (1e4, 1e9, 3e9), (1e-4, 1e-5, 0)]
)
def test_regression_in_any_units_is_learnt_and_is_not_divergence(
    rng, hidden, x_unit, y_unit, y_offset
):
    x = rng.standard_normal((400, 4))
    x, y = x_unit * x, y_offset + y_unit * (x @ [1, -2, 0.5, 1])
    net = MLP([4, *hidden, 1], loss="squared_error")
    run = psd.fit(net, x, y, epochs=15)
    assert np.mean((net.predict(run.params, x) - y) ** 2) < 0.02 * y.var()


def explained(net, params, x, y):
    return 1 - np.mean((net.predict(params, x) - y) ** 2, axis=0) / y.var(axis=0)


def test_columns_of_any_offset_and_scale_give_the_same_function(xp, rng):
    x = np.c_[rng.normal(size=(300, 3)), rng.random(300) < 0.02, np.zeros(300)]
    y, net = np.abs(x[:, 0]) + x[:, 1:].sum(axis=1), MLP([5, 16, 1], loss="squared_error")

    def predictions(x, y):
        x, y = to_xp(xp, [x, y])
        start = {k: xp.asarray(v, dtype=xp.float64) for k, v in net.init(0, (x, y)).items()}
        return net.predict(psd.fit(net, x, y, params=start, steps=30).params, x)

    other = predictions(x * [300, 1e-9, 1e12, 7, 1] + [1.7e9, 0, 0, -3, 1e6], 1e-3 * y + 1e4)
    assert_close((other - 1e4) * 1e3, predictions(x, y), 1e-3)


@pytest.mark.parametrize("stamps_are", ["input", "target"])
def test_time_stamps_are_learnt_at_the_default_length(rng, stamps_are):
    t, net = rng.random(100), MLP([1, 32, 1], loss="squared_error")
    x, y = (1.7e9 + 300 * t, np.sin(6 * t)) if stamps_are == "input" else (t, 1.7e9 + 300 * t)
    assert explained(net, psd.fit(net, x[:, None], y).params, x[:, None], y) > 0.99


def test_images_far_from_zero_get_double_precision(rng):
    net, (x, y) = CNN((6, 6, 1), [2], [2], 3), bars(rng, 20)
    assert net.init(0, (x, y))["0.weight"].dtype == np.float32
    assert net.init(0, (x + 1e9, y))["0.weight"].dtype == np.float64


def test_the_default_length_does_not_learn_the_noise_of_a_small_table(rng):
    x, net = rng.normal(size=(1300, 20)), MLP([20, 64, 1], loss="squared_error")
    y = x[:, :3].sum(axis=1) + 2 * rng.normal(size=1300)
    # The true function explains 0.43, and least squares 0.39.
    assert explained(net, psd.fit(net, x[:300], y[:300]).params, x[300:], y[300:]) > 0.3


def test_the_default_adds_no_penalty_to_a_linear_model(rng):
    x = rng.normal([0, 2000, -5], [1e-3, 10, 1], (200, 3))
    y = x @ [5e4, -20, 5] + 50 * rng.normal(size=200)
    run = psd.fit(MLP([3, 1], loss="squared_error"), x, y, batch_size=None, steps=300)
    exact = np.linalg.lstsq(np.c_[x, np.ones(200)], y)[0]
    np.testing.assert_allclose(run.params["0.weight"][0], exact[:3], rtol=0.01)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_rare_one_hot_columns_are_learnt_as_well_as_by_tuned_adam(rng, container):
    odds = 1 / np.arange(1, 101)
    levels, x = rng.choice(100, 2000, p=odds / odds.sum()), rng.normal(size=(2000, 2))
    y = rng.normal(size=100)[levels] + x.prod(axis=1) + 0.3 * rng.normal(size=2000)
    x, net = container(np.c_[x, np.eye(100)[levels]]), MLP([102, 32, 1], loss="squared_error")
    adams = [optim.adam(optim.LinearDecay(rate, 300)) for rate in (0.01, 0.03, 0.1)]
    options = {"steps": 300, "batch_size": 100}
    runs = [psd.fit(net, x[:1500], y[:1500], optimizer=o, **options) for o in (None, *adams)]
    default, *tuned = (explained(net, run.params, x[1500:], y[1500:]) for run in runs)
    assert default > max(tuned) - 0.005


def test_counts_start_at_their_mean(rng):
    x, net = rng.normal(size=(200, 1)), MLP([1, 16, 1], loss="poisson")
    rates = 1e5 * np.exp(np.abs(x[:, 0]))
    assert explained(net, psd.fit(net, x, rng.poisson(rates), steps=300).params, x, rates) > 0.99


def test_a_row_with_a_wild_entry_is_no_divergence(rng):
    x, net = rng.normal(size=(400, 3)), MLP([3, 16, 1], loss="squared_error")
    y, x[7, 2] = x[:, 0] - x[:, 1], 1e12
    assert explained(net, psd.fit(net, x, y, steps=500).params, x[8:], y[8:]) > 0.9


def test_the_penalty_spares_a_faint_signal_in_collinear_columns(rng):
    # Spectra: a baseline that all the columns share, and a weak band whose height is the target.
    baseline, y = rng.normal(size=(2, 300))
    x = baseline[:, None] + 0.1 * np.outer(y, np.sin(np.arange(100) / 10))
    net = MLP([100, 32, 1], loss="squared_error")
    assert explained(net, psd.fit(net, x[:100], y[:100], steps=400).params, x[100:], y[100:]) > 0.97


def test_the_default_optimizer_steps_by_itself_as_it_does_in_fit(rng):
    x, y = rng.normal(50, 3, (20, 8)), rng.normal(-7, 100, 20)
    net = MLP([8, 4, 1], loss="squared_error")
    params = net.init(0, (x, y))
    run = psd.fit(net, x, y, params=params, steps=12)
    assert run.optimizer.noise_penalty > 0
    state = run.optimizer.init(params)
    for _ in range(12):
        loss, grads = net.loss_and_grad(params, x, y)
        params, state = run.optimizer.step(params, grads, state, loss=loss)
    assert_identical(params, run.params)


def test_a_default_run_on_a_table_goes_on_from_its_checkpoint(rng, tmp_path):
    data = rng.normal(1e9, 3, (20, 8)), rng.normal(-7, 100, 20)
    net = MLP([8, 4, 1], loss="squared_error")
    options = {"steps": 12, "checkpoint": tmp_path / "run.npz"}
    psd.fit(net, *data, callbacks=[lambda run: run.state.step == 5], **options)
    resumed, whole = psd.fit(net, *data, **options), psd.fit(net, *data, steps=12)
    assert_identical(resumed.params, whole.params)
    assert psd.load(options["checkpoint"]).optimizer == whole.optimizer


def test_weights_that_grow_to_meet_large_targets_are_not_divergence(rng):
    net, x = MLP([2, 1], loss="squared_error"), rng.standard_normal((50, 2))
    run = psd.fit(net, x, x @ [1e7, -3e7], params=net.init(), optimizer=optim.sgd(0.3), steps=60)
    assert_close(run.params["0.weight"], [[1e7, -3e7]], 1e-4)


@pytest.mark.parametrize(
    ("data", "validation", "message"),
    [
        ([np.eye(2)], None, "x and y"),
        ([np.eye(2), [0, 2]], None, "^y must"),
        ([np.eye(2), [0, 1]], np.eye(2), "^validation.*x and y"),
        ([np.eye(2), [0, 1]], (np.eye(3), [0, 1, 1]), "^validation: x must"),
    ],
)
def test_bad_data_is_named(data, validation, message):
    with pytest.raises((TypeError, ValueError), match=message):
        psd.fit(MLP([2, 2]), *data, validation=validation)


@pytest.mark.parametrize(
    ("offsets", "scales"),
    [([280], [10]), ([1e9], [1]), ([0, 1e5, 7], [1e-3, 0, 0]), ([0, 0], [1, 1e4])],
)
def test_the_channels_of_images_may_have_any_units(offsets, scales, path):
    x, y, x_test, y_test = psd.datasets.load_digits()
    noise = np.random.default_rng(0)

    def images(x):
        """The first channel has the digit."""
        x = x.reshape(-1, 8, 8, 1).astype(float)
        others = 0.3 * noise.random((*x.shape[:3], len(offsets) - 1))
        return np.concatenate([x, others], axis=3) * scales + offsets

    net, x = psd.models.CNN((8, 8, len(offsets)), [8], [10], 3), images(x)
    psd.fit(net, x, y, steps=300, checkpoint=path)
    assert net.evaluate(psd.load(path).params, images(x_test), y_test)["accuracy"] > 0.92
    assert set(psd.check_grad(net, x[:3], y[:3], tolerance=np.inf)) == set(net.param_shapes())


def test_an_own_first_layer_may_change_the_unit():
    class FromBytes(psd.models.Layer):
        def forward(self, params, x, key):
            return x / 255, None

    x, y, x_test, y_test = psd.datasets.load_digits()
    net = psd.models.Network(64, [FromBytes(), *psd.models.MLP([64, 30, 10]).layers])
    params = psd.fit(net, 255 * x, y, steps=200).params
    assert net.evaluate(params, 255 * x_test, y_test)["accuracy"] > 0.94


def test_many_flat_rows_of_pixels_train_as_images_do():
    x, y = np.random.default_rng(0).random((6000, 16, 16), np.float32), np.arange(6000) % 3
    runs = [
        psd.fit(psd.models.MLP([256, 8, 3]), rows, y, steps=3) for rows in (x, x.reshape(-1, 256))
    ]
    assert_identical(runs[0].params, runs[1].params)


@pytest.mark.parametrize("labels", ["classes", "one-hot", "logistic"])
def test_steps_after_every_row_is_learned_do_no_harm(labels):
    x, y, x_test, y_test = psd.datasets.load_digits()
    net = psd.models.MLP([64, 32, 10], loss="logistic" if labels == "logistic" else "cross_entropy")
    targets = y[:100] if labels == "classes" else np.eye(10)[y[:100]]
    params = psd.fit(net, x[:100], targets, steps=1500).params
    assert np.mean(net.apply(params, x_test).argmax(axis=1) == y_test) > 0.7
