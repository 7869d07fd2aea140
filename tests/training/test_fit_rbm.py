"""Training an RBM: it learns, resumes exactly, and takes data in any form."""

import gzip
import pickle

import numpy as np
import pytest

import psd
from psd import optim
from psd.models import RBM
from tests.helpers import LAYOUTS, assert_close, assert_identical, to_numpy, to_xp

OPTIMIZERS = {
    "nesterov": optim.sgd(optim.LinearDecay(0.05, 300), 0.9, True),
    "adagrad": optim.adagrad(0.2),
    "rmsprop": optim.rmsprop(0.02),
    "ssd": optim.ssd(0.04),
    "adaspectral": optim.adaspectral(0.02, rank=3),
    "rmsspectral": optim.rmsspectral(0.003, rank=3),
}


def patterns(rows=200):
    """Noisy copies of three patterns. The first pixel is always 0, and the second always 1."""
    rng = np.random.default_rng(0)
    x = (rng.random((3, 16)) < 0.5)[rng.integers(3, size=rows)] ^ (rng.random((rows, 16)) < 0.03)
    x[:, :2] = False, True
    return x.astype(np.float32)


@pytest.mark.parametrize(
    ("name", "units"), [*((name, "binary") for name in OPTIMIZERS), ("ssd", "spin"), (None, "spin")]
)
def test_training_beats_independent_pixels(name, units):
    rbm, x = RBM(16, 8, units=units), patterns() if units == "binary" else 2 * patterns() - 1
    run = psd.fit(rbm, x, optimizer=OPTIMIZERS.get(name), steps=300, batch_size=100)
    independent = rbm.log_likelihood(rbm.init(0, x), x).value
    assert rbm.log_likelihood(run.params, x).value > independent + 2


@pytest.mark.parametrize(
    ("name", "sampling", "persistent"),
    [("rmsspectral", "shuffle", True), ("nesterov", "replacement", False)],
)
def test_a_resumed_run_is_the_same_bit_for_bit(xp, name, sampling, persistent):
    rbm, x = RBM(16, 12, 2, persistent), to_xp(xp, patterns(33))
    options = {"optimizer": OPTIMIZERS[name], "batch_size": 10, "sampling": sampling}
    whole, half = (psd.fit(rbm, x, steps=steps, rng=7, **options) for steps in (10, 5))
    for _ in range(2):
        rest = psd.fit(rbm, x, steps=5, params=half.params, state=half.state, **options)
        assert_identical((rest.params, rest.state), (whole.params, whole.state))
        assert rest.history["step"][-1] == 10


def test_a_pickled_run_resumes_with_its_default_optimizer():
    rbm, x, reports = RBM(16, 12), patterns(), []
    whole = psd.fit(rbm, x, steps=10, report_every=5, callbacks=[reports.append])
    half = pickle.loads(pickle.dumps(reports[0]))
    for optimizer in half.optimizer, None:
        rest = psd.fit(rbm, x, steps=5, params=half.params, state=half.state, optimizer=optimizer)
        assert_identical(rest.params, whole.params)


def test_back_ends_train_alike(xp):
    rbm, x = RBM(16, 12, n_chains=7), patterns(13)
    start = to_xp(np, rbm.init(0, x), float)
    # With a sketch they would differ a little: each SVD chooses its own signs.
    options = {"optimizer": optim.rmsspectral(0.003, rank=None), "epochs": 3, "batch_size": 10}
    expected = psd.fit(rbm, x, params=start, **options)
    run = psd.fit(rbm, to_xp(xp, x), params=to_xp(xp, start), **options)
    assert run.state.chains.shape == (7, 12)
    assert_identical(run.state.chains, expected.state.chains)
    for name, param in expected.params.items():
        assert_close(run.params[name], param, 1e-7)


def test_one_seed_gives_every_optimizer_the_same_start():
    runs = [(optim.sgd(0), 1), (optim.rmsspectral(0), 1), (optim.sgd(0), 2)]
    first, same, other = (
        psd.fit(RBM(16, 4), patterns(), optimizer=optimizer, steps=1, rng=seed).params
        for optimizer, seed in runs
    )
    assert_identical(first, same)
    assert not np.array_equal(first["weight"], other["weight"])


def test_global_random_state_is_untouched():
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    psd.fit(RBM(16, 4), patterns(), steps=2, rng=None)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch_size", [50, None])
def test_layout_does_not_matter(layout, batch_size, tmp_path):
    given = LAYOUTS[layout](patterns(), tmp_path)
    runs = [psd.fit(RBM(16, 4), x, steps=3, batch_size=batch_size) for x in (given, patterns())]
    assert_close(runs[0].params["weight"], runs[1].params["weight"], 1e-5)
    assert np.array_equal(given, patterns())


@pytest.mark.parametrize("given", [bool, np.uint8])
def test_bits_train_like_floats(xp, given):
    runs = [psd.fit(RBM(16, 4), to_xp(xp, patterns(), d), steps=3) for d in (given, np.float32)]
    assert_identical(runs[0].params, runs[1].params)


def test_validation_scores_held_out_rows_and_changes_nothing(xp):
    rbm, x, held_out = RBM(16, 4), *to_xp(xp, np.split(patterns(), 2))
    run = psd.fit(rbm, x, epochs=2, validation=held_out)
    last = {name: column[-1] for name, column in run.history.items()}
    assert last["validation_loss"] == pytest.approx(-rbm.log_likelihood(run.params, held_out).value)
    assert last["validation_reconstruction_error"] == rbm.reconstruction_error(run.params, held_out)
    assert last["loss"] == pytest.approx(rbm.reconstruction_error(run.params, x))
    assert_identical(run.params, psd.fit(rbm, x, epochs=2).params)


@pytest.mark.parametrize("make", [optim.sgd, optim.rmsprop, optim.ssd, optim.rmsspectral])
def test_a_huge_step_size_diverges(xp, make):
    with pytest.raises(psd.DivergenceError, match="step size") as caught:
        psd.fit(RBM(16, 4), to_xp(xp, patterns()), optimizer=make(1e6), steps=20)
    error = caught.value
    assert error.parameter in error.run.params
    assert np.abs(to_numpy(error.run.params["weight"])).max() < 1e4
    if xp is np:
        assert pickle.loads(pickle.dumps(error)).step == error.step


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((255 * patterns(),), {}, "scale"),
        ((2 * patterns() - 1,), {}, 'units="spin"'),
        ((patterns(), np.zeros(200)), {}, "no labels"),
        ((patterns(),), {"validation": patterns()[:, 1:]}, "validation"),
        ((patterns(),), {"params": RBM(16, 5).init()}, "params"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        psd.fit(RBM(16, 4), *data, **options)


def test_rmsspectral_beats_sgd_on_mnist(data_dir):
    with gzip.open(data_dir / "mnist" / "t10k-images-idx3-ubyte.gz") as file:
        x = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 784) > 127
    rbm, scores = RBM(784, 12), []
    for optimizer in optim.sgd(0.05), optim.rmsspectral():
        run = psd.fit(rbm, x[:8000], optimizer=optimizer, steps=300)
        scores.append(rbm.log_likelihood(run.params, x[8000:]).value)
    assert scores[1] > max(scores[0], rbm.log_likelihood(rbm.init(0, x), x[8000:]).value + 20)


def test_a_spent_schedule_is_refused():
    rbm, x = RBM(16, 4), patterns()
    run = psd.fit(rbm, x, steps=3)
    with pytest.raises(ValueError, match="fallen to 0 by step 3"):
        psd.fit(rbm, x, steps=3, params=run.params, state=run.state, optimizer=run.optimizer)
    longer = psd.fit(rbm, x, steps=3, params=run.params, state=run.state)
    assert (longer.params["weight"] != run.params["weight"]).all()


def test_a_subclass_of_the_default_optimizer_has_its_own_step_called():
    rbm, steps = psd.models.RBM(4, 2), []
    default = psd.fit(rbm, np.eye(4), steps=3).optimizer

    class Counting(type(default)):
        def step(self, params, grads, state, carry):
            steps.append(state.step)
            return super().step(params, grads, state, carry)

    psd.fit(rbm, np.eye(4), steps=3, optimizer=Counting(**vars(default)))
    assert steps == [0, 1, 2]
