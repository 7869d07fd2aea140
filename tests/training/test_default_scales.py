"""The default optimizer on a function whose parameters are far from unit size."""

import pickle

import numpy as np
import pytest

import psd
from tests.frameworks.conftest import torch  # noqa: F401
from tests.helpers import assert_close, assert_identical, to_xp
from tests.training.checkpoints import assert_same_run, interrupt_at

# ruff: noqa: F811


def bowl_at(target):
    def bowl(w, batch, rng):
        error = w - target
        return sum(error[i] ** 2 for i in range(2)) / 2, error

    return bowl


@pytest.mark.parametrize("size", [1e-4, 1.0, 3e3])
def test_the_minimum_is_found_at_any_size(xp, size):
    start, target = to_xp(xp, (size * np.array([1.0, -2.0]), size * np.array([2.5, -1.0])))
    assert_close(psd.fit(bowl_at(target), params=start, steps=300).params, target, 1e-4)


@pytest.mark.parametrize("start", [0.0, 1e-8, 1e-3])
@pytest.mark.parametrize("target", [0.01, 1.0])
def test_zeros_and_small_stand_ins_for_them_still_travel(start, target):
    run = psd.fit(bowl_at(target), params=np.full(2, start), steps=300)
    assert_close(run.params, np.full(2, target), 1e-3)


def test_a_small_random_start_leaves_its_saddle_despite_a_penalty(rng):
    target = rng.standard_normal((8, 2)) @ rng.standard_normal((2, 9))

    def factors(p, batch, rng):
        (u, v), error = p, p[0] @ p[1] - target
        loss = ((error**2).sum() + 0.01 * ((u**2).sum() + (v**2).sum())) / 2
        return loss, (error @ v.T + 0.01 * u, u.T @ error + 0.01 * v)

    start = 1e-5 * rng.standard_normal((8, 2)), 1e-5 * rng.standard_normal((2, 9))
    u, v = psd.fit(factors, params=start, steps=300).params
    assert_close(u @ v, target, 0.02)


def test_a_large_start_near_its_minimum_keeps_short_steps():
    run = psd.fit(bowl_at(2000.5), params=np.full(2, 2000.0), steps=100)
    assert max(run.history["loss"]) == run.history["loss"][0]


def test_a_step_out_of_the_functions_domain_is_too_long():
    def variance(s, batch, rng):
        np.linalg.cholesky(s * np.eye(1))
        return np.log(s) + 1e-4 / s, 1 / s - 1e-4 / s**2

    assert psd.fit(variance, params=2e-4, steps=300).params == pytest.approx(1e-4, rel=1e-3)


def test_the_trial_leaves_no_gradient_on_a_tensor(torch):
    def bowl(p, batch, rng):
        loss = sum(((w.requires_grad_() - 5000) ** 2).sum() for w in p)
        loss.backward()
        grads.append([w.grad.item() for w in p])
        return loss, [w.grad for w in p]

    grads, start = [], [torch.full((1,), 3000.0), torch.full((1,), 4000.0)]
    psd.fit(bowl, params=start, steps=1)
    assert grads[0] == grads[-1] == [-4000, -2000]


def test_a_run_that_goes_on_keeps_its_scales(path):
    bowl, options = bowl_at(9000.0), {"params": np.full(2, 3000.0), "steps": 20}
    whole = psd.fit(bowl, **options)
    with pytest.raises(KeyboardInterrupt):
        psd.fit(bowl, checkpoint=path, callbacks=[interrupt_at(8)], **options)
    for half in psd.load(path), pickle.loads(pickle.dumps(psd.load(path))):
        rest = psd.fit(bowl, params=half.params, state=half.state, steps=12)
        assert rest.optimizer == whole.optimizer
        assert_identical(rest.params, whole.params)
    assert_same_run(psd.fit(bowl, checkpoint=path, **options), whole)


def test_a_function_resumes_under_a_release_with_other_defaults(path, monkeypatch):
    bowl, options = bowl_at(2.0), {"params": np.ones(2), "steps": 20}
    whole = psd.fit(bowl, **options)
    with pytest.raises(KeyboardInterrupt):
        psd.fit(bowl, checkpoint=path, callbacks=[interrupt_at(8)], **options)
    monkeypatch.setattr("psd.training._defaults._NETWORK_RATE", 0.3)
    assert_same_run(psd.fit(bowl, checkpoint=path, **options), whole)
