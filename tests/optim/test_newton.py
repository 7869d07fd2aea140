"""Newton's method, a user's own preconditioner, and the extras that bring them through `fit`."""

import pickle

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der, rosen_hess

import psd
from psd.optim import newton, partition, preconditioned, sgd
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp


def as_tree(vector):
    return {"w": vector[:6].reshape(2, 3), "b": [vector[6:8], vector[8:].reshape(())]}


def as_vector(tree):
    return np.concatenate([np.ravel(x) for x in to_numpy([tree["w"], *tree["b"]])])


def one_step(opt, gradient, **extras):
    x = np.zeros(len(gradient))
    return opt.step(x, np.array(gradient, float), opt.init(x), **extras)[0]


@pytest.mark.parametrize("how", ["newton", "matrix", "function", "extra"])
def test_one_step_solves_a_quadratic_over_a_tree(xp, rng, dtype, how):
    root, (x, goal) = rng.standard_normal((20, 9)), rng.standard_normal((2, 9))
    a = root.T @ root
    params, grads, hessian, inverse = to_xp(
        xp, (as_tree(x), as_tree(a @ (x - goal)), a, np.linalg.inv(a)), dtype
    )
    opt, extras = {
        "newton": (newton(), {"hessian": hessian}),
        "matrix": (preconditioned(1, inverse), {}),
        "function": (preconditioned(0.5, lambda x: 2 * inverse), {}),
        "extra": (preconditioned(9, hessian), {"preconditioner": inverse, "learning_rate": 1}),
    }[how]
    moved, _ = opt.step(params, grads, opt.init(params), **extras)
    assert moved["w"].dtype == params["w"].dtype
    assert_close(as_vector(moved), goal, 1000 * np.finfo(dtype).eps)


def test_damping_and_absolute_curvature():
    hessian = np.diag([2.0, -4, 0])
    assert_close(one_step(newton(damping=6), [8, 2, 3], hessian=hessian), [-1, -1, -0.5], 1e-12)
    moved = one_step(newton(indefinite="absolute"), [8, 2, 3], hessian=hessian)
    assert_close(moved, [-4, -0.5, 0], 1e-12)


def test_in_a_partition_the_hessian_is_the_groups():
    opt = partition({"b*": newton()}, default=sgd(0.5))
    params = {"a": np.zeros(2), "b1": np.zeros(1), "b2": np.zeros(1)}
    grads = {"a": np.ones(2), "b1": np.array([4.0]), "b2": np.array([5.0])}
    moved, _ = opt.step(params, grads, opt.init(params), hessian=[[2, 1], [1, 2]])
    assert_close(np.concatenate([*moved.values()]), [-0.5, -0.5, -1, -2], 1e-12)


def test_newton_in_fit_solves_rosenbrock_and_resumes():
    def run(optimizer, **keywords):
        return psd.fit(
            lambda x, batch, rng: (rosen(x), rosen_der(x)),
            optimizer=optimizer,
            extras=lambda x, batch: {"hessian": rosen_hess(x)},
            **keywords,
        )

    whole, part = (run(newton(), params=np.array([-1.2, 1]), steps=steps) for steps in (7, 3))
    assert_close(whole.params, [1, 1], 1e-9)
    copy = pickle.loads(pickle.dumps(part.optimizer))
    assert copy == newton()
    assert_identical(run(copy, params=part.params, state=part.state, steps=4).params, whole.params)


def test_a_preconditioner_in_fit_sees_the_current_point():
    # With Q = 1 / (3 x²), a step on x⁴ / 4 takes away a third.
    opt, start = preconditioned(1, lambda x: 1 / (3 * x**2)), np.array([1.0, -50])
    run = psd.fit(lambda x, *_: ((x**4).sum() / 4, x**3), params=start, optimizer=opt, steps=5)
    assert_close(run.params, start * (2 / 3) ** 5, 1e-12)


def test_extras_see_the_steps_own_parameters_and_batch():
    seen = {"gradient": [], "extras": []}

    def function(params, batch, rng):
        seen["gradient"].append((params[0], batch))
        return 0.0, [batch[0]]

    def extras(params, batch):
        seen["extras"].append((params[0], batch))
        return {"learning_rate": 2}

    settings = {"params": [np.zeros(1)], "optimizer": sgd(0), "batch_size": 1, "epochs": 1}
    assert psd.fit(function, np.arange(4.0), extras=extras, **settings).params[0] == -12
    assert_identical(seen["extras"], seen["gradient"])
    with pytest.raises(TypeError, match="extras must be a function"):
        psd.fit(function, np.arange(4.0), extras={}, **settings)
    with pytest.raises(TypeError, match="extras must return a dict"):
        psd.fit(function, np.arange(4.0), extras=lambda *_: 2, **settings)
    with pytest.raises(TypeError, match="extras= needs optimizer="):
        psd.fit(function, np.arange(4.0), extras=extras, params=[np.zeros(1)])


@pytest.mark.parametrize(
    ("opt", "extras", "message"),
    [
        (newton(), {}, "needs hessian="),
        (newton(), {"hessian": np.eye(2), "hesian": 1}, r"takes no \['hesian'\]"),
        (newton(), {"hessian": np.eye(3)}, r"hessian must have shape \(2, 2\)"),
        (newton(), {"hessian": np.outer([0.1, 0.3], [0.1, 0.3])}, "hessian is singular"),
        (newton(), {"hessian": np.diag([1, -1])}, "not positive definite"),
        (newton(), {"hessian": [[1, 1], [0, 1]]}, "hessian must be symmetric"),
        (newton(), {"hessian": np.diag([1, np.inf])}, "hessian must be finite"),
        (preconditioned(1), {}, "needs preconditioner="),
        (preconditioned(1, [1]), {}, r"must have shape \(2,\) or \(2, 2\)"),
        (preconditioned(1, [1, np.nan]), {}, "preconditioner must be finite"),
        (preconditioned(1, [1, -1]), {}, "uphill"),
        (preconditioned(1, -np.eye(2)), {}, "uphill"),
    ],
)
def test_errors_name_the_cause(opt, extras, message):
    with pytest.raises((TypeError, ValueError), match=message):
        one_step(opt, [1, 2], **extras)


def test_a_faulty_gradient_is_blamed_on_its_own_parameter():
    params, grads = [np.ones(1), np.ones(1)], [np.ones(1), np.array([np.nan])]
    with pytest.raises(ValueError, match=r"grads\['1'\] must be finite"):
        newton().step(params, grads, newton().init(params), hessian=[[2, 1], [1, 2]])


def test_a_hopeless_size_is_refused_before_any_hessian():
    with pytest.raises(ValueError, match="at most 4,096 parameters in all, not 238,510"):
        newton().init(psd.models.MLP([784, 300, 10]).init())
