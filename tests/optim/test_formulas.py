"""Every optimizer against a plain float64 transcription of its formula."""

import numpy as np
import pytest

from psd import optim
from psd._backend import on_host
from tests.helpers import (
    algorithm_5,
    assert_close,
    quality,
    relative_error,
    svd_sharp,
    to_numpy,
    to_xp,
    with_spectrum,
)

RATE, DECAY, DAMPING, MOMENTUM = 0.01, 0.8, 0.05, 0.7
SHAPES = [(), (5,), (1, 4), (4, 1), (6, 9), (9, 6), (64, 3, 3, 1), (50, 60), (130, 65)]


def sharp(g):
    if g.ndim < 2:
        return np.abs(g).sum() * np.sign(g)
    return svd_sharp(g.reshape(len(g), -1)).reshape(g.shape)


def ada(gs):
    return sum(g * g for g in gs)


def rms(gs):
    return (1 - DECAY) * sum(DECAY**age * g * g for age, g in enumerate(gs[::-1]))


def ball(gs):
    return sum(MOMENTUM**age * g for age, g in enumerate(gs[::-1]))


def preconditioned(geometry, g, v):
    p = np.sqrt(DAMPING + np.sqrt(v))
    return geometry(g / p) / p


def adam(gs, decay=DECAY, momentum=MOMENTUM):
    m = v = 0
    for g in gs:
        m, v = momentum * m + (1 - momentum) * g, decay * v + (1 - decay) * g * g
    return m / (1 - momentum ** len(gs)) / (np.sqrt(v / (1 - decay ** len(gs))) + 1e-8)


def muon(gs):
    if gs[-1].ndim < 2:
        return adam(gs, 0.999, 0.9)
    x = (gs[-1] + MOMENTUM * ball(gs)).reshape(len(gs[-1]), -1)
    x = x / np.linalg.norm(x)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return 0.2 * max(x.shape) ** 0.5 * x


def adamspectral(gs):
    if gs[-1].ndim < 2:
        return adam(gs)
    p = (rms(gs) / (1 - DECAY ** len(gs))) ** 0.25
    p = p + 0.1 * p.mean()
    d = sharp((gs[-1] + MOMENTUM * ball(gs)) / p) / p
    return 0.2 * d / np.sqrt(np.mean(d * d))


# Each optimizer, and its direction given all the gradients so far.
TABLE = {
    "sgd": (optim.sgd(RATE), lambda gs: gs[-1]),
    "heavy_ball": (optim.sgd(RATE, MOMENTUM), ball),
    "nesterov": (optim.sgd(RATE, MOMENTUM, True), lambda gs: gs[-1] + MOMENTUM * ball(gs)),
    "adagrad": (optim.adagrad(RATE, DAMPING), lambda gs: gs[-1] / (DAMPING + ada(gs) ** 0.5)),
    "rmsprop": (
        optim.rmsprop(RATE, DECAY, DAMPING),
        lambda gs: gs[-1] / (DAMPING + rms(gs) ** 0.5),
    ),
    "ssd": (optim.ssd(RATE), lambda gs: sharp(gs[-1])),
    "adaspectral": (
        optim.adaspectral(RATE, DAMPING, rank=None),
        lambda gs: preconditioned(sharp, gs[-1], ada(gs)),
    ),
    "rmsspectral": (
        optim.rmsspectral(RATE, DECAY, DAMPING, rank=65),
        lambda gs: preconditioned(sharp, gs[-1], rms(gs)),
    ),
    "max_norm": (optim.steepest(RATE, optim.MaxNorm()), lambda gs: sharp(gs[-1].ravel())),
    "own_geometry": (
        optim.steepest(
            RATE,
            lambda g: g**3,
            momentum=MOMENTUM,
            preconditioner=optim.Preconditioner(DECAY, DAMPING),
        ),
        lambda gs: preconditioned(lambda g: g**3, ball(gs), rms(gs)),
    ),
    "adam": (optim.adam(RATE, MOMENTUM, DECAY), adam),
    "muon": (optim.muon(RATE, MOMENTUM), muon),
    "adamspectral": (optim.adamspectral(RATE, MOMENTUM, DECAY, 0.1, rank=None), adamspectral),
}


def directions(xp, optimizer, gradients):
    """The direction of each step, measured from zero so that rounding does not hide it."""
    zero = to_xp(xp, np.zeros_like(gradients[0]))
    state = optimizer.init(zero)
    for gradient in gradients:
        moved, state = optimizer.step(zero, to_xp(xp, gradient), state)
        yield to_numpy(moved) / -RATE


@pytest.mark.parametrize("name", TABLE)
def test_several_steps(xp, dtype, rng, name):
    (optimizer, direction), seen = TABLE[name], [[] for _ in SHAPES]
    expected = [RATE * rng.standard_normal(shape) for shape in SHAPES]
    params = to_xp(xp, [np.asarray(w) for w in expected], dtype)
    state = optimizer.init(params)
    for _ in range(5):
        grads = [rng.standard_normal(shape).astype(dtype) for shape in SHAPES]
        params, state = optimizer.step(params, to_xp(xp, grads), state)
        for i, shape in enumerate(SHAPES):
            seen[i].append(grads[i].astype(float))
            expected[i] = expected[i] - RATE * direction(seen[i]).reshape(shape)
            assert to_numpy(params[i]).dtype == dtype
            assert relative_error(params[i], expected[i]) < (2e-5 if dtype == np.float32 else 1e-10)


SKETCHED = {
    "ssd": (optim.ssd(RATE, rank=4), None),
    "adaspectral": (optim.adaspectral(RATE, DAMPING, rank=4), ada),
    "rmsspectral": (optim.rmsspectral(RATE, DECAY, DAMPING, rank=4), rms),
}


def gradient_behind(target, earlier, history):
    """The gradient that the preconditioner turns into ``target``, and that preconditioner."""
    p = np.ones_like(target)
    for _ in range(60 if history else 0):
        p = np.sqrt(DAMPING + np.sqrt(history([*earlier, target * p])))
    return target * p, p


@pytest.mark.parametrize("name", SKETCHED)
@pytest.mark.parametrize("shape", [(40, 70), (70, 40)], ids=str)
def test_several_steps_with_a_sketch(xp, dtype, name, shape):
    # The sketch has 8 columns. With a wide gap after those, any sketch finds the exact SVD.
    (optimizer, history), gradients, expected = SKETCHED[name], [], []
    values = np.r_[30, 25, 20, 15, 10, 5, 2, 1, np.full(32, 1e-7)]
    for step in range(5):
        target = with_spectrum(shape, values, step)
        gradient, p = gradient_behind(target, gradients, history)
        gradients.append(gradient)
        expected.append(algorithm_5(target, 4) / p)
    found = directions(xp, optimizer, [g.astype(dtype) for g in gradients])
    assert max(map(relative_error, found, expected)) < 1e-4


@pytest.mark.parametrize("shape", [(9, 14), (48, 49), (49, 50), (200, 70), (16, 3, 3, 2)], ids=str)
def test_an_exact_update_has_equal_singular_values(xp, dtype, rng, shape):
    gradient = rng.standard_normal(shape).astype(dtype)
    (direction,) = directions(xp, optim.ssd(RATE), [gradient])
    values, given = (np.linalg.svdvals(x.reshape(shape[0], -1)) for x in (direction, gradient))
    assert_close(values, np.full(len(values), given.sum()), 1e-4)


def test_a_warm_sketch_flattens_the_leading_values_and_scales_the_rest(xp, dtype):
    values = 1 / np.arange(1.0, 81)
    gradient = with_spectrum((80, 120), values).astype(dtype)
    *_, last = directions(xp, optim.ssd(RATE, rank=10), [gradient] * 10)
    expected = values[:10].sum() * np.minimum(values / values[10], 1)
    assert_close(np.linalg.svdvals(last), expected, 0.01)


@pytest.mark.parametrize("first_rank", [0, 3])
@pytest.mark.parametrize("power", [0.5, 2])
def test_the_sketch_recovers_from_a_gradient_of_low_rank(xp, first_rank, power):
    dtype = np.float32
    ordinary = with_spectrum((100, 130), np.arange(1.0, 101) ** -power).astype(dtype)
    poor = with_spectrum((100, 130), np.ones(first_rank), seed=1).astype(dtype)
    optimizers = [optim.steepest(RATE, optim.Spectral(30, seed)) for seed in range(12)]

    def mean_quality(first):
        runs = [[*directions(xp, opt, [*first, ordinary, ordinary])] for opt in optimizers]
        return np.mean([[quality(ordinary, d) for d in run[-2:]] for run in runs], axis=0)

    # A device is not asked whether the sketch has gaps, so there one ordinary step refills it.
    before = [poor] if on_host(to_xp(xp, poor)) else [poor, ordinary]
    assert (mean_quality(before) > 0.97 * mean_quality([])).all()


@pytest.mark.parametrize("rank", [1, 3, 30])
def test_a_sketched_step_of_low_rank_is_exact(xp, dtype, rank):
    gradients = [with_spectrum((90, 70), np.linspace(1, 0.1, rank), seed) for seed in range(4)]
    found = directions(xp, optim.ssd(RATE, rank=30), [g.astype(dtype) for g in gradients])
    for direction, gradient in zip(found, gradients, strict=True):
        assert relative_error(direction, svd_sharp(gradient, rank)) < 1e-4


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize("shape", [(20,), (20, 30), (70, 64)], ids=str)
def test_scale_passes_through_a_spectral_step(xp, dtype, rng, rank, shape):
    gradients, optimizer = rng.standard_normal((3, *shape)), optim.ssd(RATE, rank)
    plain = np.array([*directions(xp, optimizer, gradients.astype(dtype))])
    for scale in 1e-30, 1e-15, 1e15, 1e30:
        scaled = np.array([*directions(xp, optimizer, (scale * gradients).astype(dtype))])
        assert relative_error(scaled, scale * plain) < 1e-4


@pytest.mark.parametrize("scale", [1e-30, 1e-22, 1e-12, 1e12, 1e20, 1e30])
def test_a_step_of_given_length_ignores_the_scale(xp, rng, scale):
    gradient = (scale * rng.standard_normal((20, 30))).astype(np.float32)
    (direction,) = directions(xp, optim.steepest(RATE, optim.Spectral(), rms=0.2), [gradient])
    assert np.sqrt(np.mean(direction**2)) == pytest.approx(0.2, rel=1e-5)
