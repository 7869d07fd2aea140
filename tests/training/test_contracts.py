"""Users' own optimizers and models, in `fit` and in checkpoints."""

import dataclasses
import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from scipy import sparse

import psd
from psd import models, optim
from tests.helpers import assert_close, assert_identical
from tests.training.checkpoints import MLP, RBM, X, Y, assert_refused, interrupt_at, least_squares


class Memory(NamedTuple):
    velocity: dict
    count: int
    best: float = math.inf

    def advanced(self, velocity):
        return Memory(velocity, self.count + 1)


@dataclasses.dataclass(frozen=True)
class Record:
    velocity: dict
    notes: tuple = (None, "text", True)

    def advanced(self, velocity):
        return dataclasses.replace(self, velocity=velocity)


class HeavyBall:
    """With no base class, and a state of its own type."""

    def __init__(self, rate=0.1, state=lambda velocity: Memory(velocity, 0)):
        self.rate, self.state = rate, state

    def init(self, params):
        return self.state({name: 0 * x for name, x in params.items()})

    def step(self, params, grads, state):
        velocity = {name: 0.5 * state.velocity[name] + grads[name] for name in params}
        moved = {name: params[name] - self.rate * velocity[name] for name in params}
        return moved, state.advanced(velocity)


@dataclasses.dataclass(frozen=True)
class RunningMean(models.Model):
    """Follows a running mean of its batches, which it carries."""

    memory: float = 0.5

    def initial_params(self, data, key):
        return [np.random.default_rng(key).random(12)]

    def batch_gradient(self, params, batch, carry, key):
        mean, count = (0.0, 0) if carry is None else (carry["mean"], carry["count"])
        mean = self.memory * mean + (1 - self.memory) * batch[0].mean(axis=0)
        error = params[0] - mean
        return error @ error / 2, [error], {"mean": mean, "count": count + 1}


def resumed(path, *arguments, **options):
    options |= {"steps": 10, "batch_size": 7}
    with pytest.raises(KeyboardInterrupt):
        psd.fit(*arguments, checkpoint=path, callbacks=[interrupt_at(4)], **options)
    return psd.fit(*arguments, checkpoint=path, **options), psd.fit(*arguments, **options)


@pytest.mark.parametrize("call", [(MLP, X, Y), (RBM, X)])
def test_an_own_optimizer_takes_the_steps_of_its_twin(call):
    own, twin = (psd.fit(*call, optimizer=x, steps=6) for x in (HeavyBall(), optim.sgd(0.1, 0.5)))
    assert (own.state.step, own.state.optimizer.count) == (6, 6)
    for name, param in twin.params.items():
        assert_close(own.params[name], param, 1e-5)


@pytest.mark.parametrize("optimizer", [HeavyBall(), HeavyBall(state=Record)])
def test_an_own_state_is_saved_and_comes_back_in_its_own_type(path, optimizer):
    run, whole = resumed(path, MLP, X, Y, optimizer=optimizer)
    assert_identical(run.params, whole.params)
    assert repr(run.state.optimizer) == repr(whole.state.optimizer)
    loaded = pickle.loads(pickle.dumps(psd.load(path)))
    assert repr(loaded.state.optimizer) == repr(whole.state.optimizer)
    more = [
        psd.fit(MLP, X, Y, optimizer=optimizer, params=x.params, state=x.state, steps=2)
        for x in (loaded, whole)
    ]
    assert_identical(more[0].params, more[1].params)


def test_saving_does_not_disturb_an_optimizer_that_works_in_place(path):
    class InPlace(HeavyBall):
        def step(self, params, grads, state):
            moved, new = super().step(params, grads, state)
            for name, velocity in state.velocity.items():
                velocity[...] = new.velocity[name]
            return moved, state

    run, whole = resumed(path, MLP, X, Y, optimizer=InPlace())
    assert_identical(run.params, whole.params)


def test_an_optimizer_that_remembers_on_itself_is_not_disturbed_and_cannot_resume(path):
    class Slowing(HeavyBall):
        def step(self, *arguments):
            self.rate /= 2
            return super().step(*arguments)

    def train(steps, **options):
        return psd.fit(MLP, X, Y, optimizer=Slowing(), steps=steps, **options).params

    assert_identical(train(4, checkpoint=path, checkpoint_every=1), train(4))
    assert_refused(path, lambda: train(6, checkpoint=path), "outside its state")


@pytest.mark.parametrize("change", [{"sign": -1}, {"blend": 0.99}, {"decay": 0.5}])
def test_a_change_that_keeps_the_size_of_a_move_is_refused(path, change):
    @dataclasses.dataclass
    class Lion:
        sign: int = 1
        blend: float = 0.9
        decay: float = 0.99

        def init(self, w):
            return 0 * w

        def step(self, w, g, m):
            move = np.sign(self.blend * m + (1 - self.blend) * g)
            return w - 0.05 * self.sign * move, self.decay * m + (1 - self.decay) * g

    options = {"params": np.zeros((3, 12)), "steps": 20, "batch_size": 7, "checkpoint": path}
    psd.fit(least_squares, X, optimizer=Lion(), **options)
    assert_refused(
        path, lambda: psd.fit(least_squares, X, optimizer=Lion(**change), **options), "own code"
    )


def test_a_changed_setting_of_an_own_optimizer_is_refused(path):
    def train(rate):
        return psd.fit(MLP, X, Y, optimizer=HeavyBall(rate), steps=4, checkpoint=path)

    train(0.1)
    assert_refused(path, lambda: train(0.101), "your own code")


def test_a_state_that_no_file_can_hold_is_refused_before_the_first_step(path):
    optimizer = HeavyBall(state=lambda velocity: Record(velocity, np.random.default_rng()))
    with pytest.raises(TypeError, match="Generator at 'notes' of the optimizer's state"):
        psd.fit(
            lambda *_: pytest.fail("it trained"),
            params={"w": X},
            optimizer=optimizer,
            checkpoint=path,
        )
    assert not list(path.parent.iterdir())


def test_a_subclass_that_overrides_step_is_called():
    class Halved(type(optim.sgd())):
        def step(self, params, grads, state):
            return super().step(params, grads / 2, state)

    sgd = optim.sgd(0.2)
    halved = Halved(**{field.name: getattr(sgd, field.name) for field in dataclasses.fields(sgd)})
    options = {"params": np.zeros((3, 12)), "steps": 5}
    runs = [psd.fit(least_squares, X, optimizer=x, **options) for x in (halved, optim.sgd(0.1))]
    assert_close(runs[0].params, runs[1].params, 1e-12)
    with pytest.raises(psd.DivergenceError, match="step 1"):
        psd.fit(lambda w, *_: (1.0, w * np.nan), optimizer=halved, **options)


def test_a_step_gets_the_keywords_that_it_names():
    class Spy:
        def init(self, params):
            return None

        def step(self, params, grads, state, *, loss, carry, objective):
            again, gradient = objective(params)
            assert_identical((again, gradient), (loss, grads))
            assert objective([params[0] - grads[0]])[0] == pytest.approx(0)
            return params, carry["count"]

    assert psd.fit(RunningMean(), X, optimizer=Spy(), steps=3).state.optimizer == 3


def test_an_own_model_has_defaults_and_scores():
    run = psd.fit(RunningMean(), X, validation=X)
    assert_close(run.params[0], X.mean(axis=0), 1e-2)
    assert run.state.carry["count"] == run.state.step
    assert len(run.history["validation_loss"]) == len(run.history["step"])
    assert psd.check_grad(RunningMean(), X.astype(float))["0"] < 1e-8


@pytest.mark.parametrize("optimizer", [None, optim.adam(0.1)])
def test_a_carry_resumes_bit_for_bit(path, optimizer):
    run, whole = resumed(path, RunningMean(), X, optimizer=optimizer)
    assert_identical((run.params, run.state), (whole.params, whole.state))
    assert psd.load(path).state.carry["count"] == 10
    options = {"steps": 10, "batch_size": 7, "optimizer": optimizer, "checkpoint": path}
    assert_refused(path, lambda: psd.fit(RunningMean(0.6), X, **options), "your own code")


def test_after_step_constrains_every_step():
    class Clipped(RunningMean):
        def after_step(self, params, carry):
            params[0] = np.minimum(params[0], 0.25)
            return params

    assert_identical(
        psd.fit(Clipped(), X, optimizer=optim.sgd(1), steps=9).params, np.full(12, 0.25)
    )


def test_slow_scores_get_a_third_of_the_time_and_all_that_they_need_at_the_end(monkeypatch):
    now = [0.0]

    class Slow(RunningMean):
        def batch_gradient(self, *arguments):
            now[0] += 1
            return super().batch_gradient(*arguments)

        def scores(self, params, data, seconds):
            now[0] += 2 * (seconds >= 2)
            return {"loss": 1.0} if seconds >= 2 else {}

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    scores = psd.fit(Slow(), X, optimizer=optim.sgd(), steps=9, validation=X).history
    assert np.flatnonzero(np.isfinite(scores["validation_loss"])).tolist() == [3, 7, 8]


def test_resuming_costs_one_call_of_the_function(path):
    def counted(*arguments):
        calls.append(None)
        return least_squares(*arguments)

    for _ in range(2):
        calls = []
        psd.fit(
            counted, X, params=np.zeros((3, 12)), optimizer=optim.sgd(), steps=6, checkpoint=path
        )
    assert len(calls) == 1


@pytest.mark.parametrize("kind", [sparse.coo_array, sparse.csr_matrix])
def test_a_function_gets_sparse_rows_and_their_weights(path, kind):
    def mean(w, batch, rng):
        x, weights = batch
        assert sparse.issparse(x)
        return 0.0, w - weights @ x

    options = {"params": np.zeros(12), "optimizer": optim.sgd(1), "steps": 4, "checkpoint": path}
    weights = np.arange(23.0)
    run = psd.fit(mean, kind(X), sample_weight=weights, batch_size=23, **options)
    assert_close(run.params, weights @ X, 1e-6)
    other = {"sample_weight": weights, "batch_size": 23} | options
    assert_refused(path, lambda: psd.fit(mean, kind(X[::-1]), **other), "other data")
