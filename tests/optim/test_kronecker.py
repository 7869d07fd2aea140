"""`Kronecker` against its equations, what it does to correlated gradients, and its size."""

import numpy as np
import pytest

import psd
from psd import optim
from tests.helpers import arrays_in, assert_identical, relative_error, svd_sharp, with_spectrum
from tests.optim.test_fading import steps_of


def inverse_root(covariance):
    values, vectors = np.linalg.eigh(covariance)
    return vectors / np.sqrt(values / values.mean() + 1e-4) @ vectors.T


def low_rank_root(covariance, squares, rank):
    values, vectors = (x[..., -rank:] for x in np.linalg.eigh(covariance))
    crowding, side = 1 / np.mean(squares / (squares + 1e-3 * squares.mean())), len(squares)
    other = crowding * abs(side - values.sum()) / (side - rank) + 1e-4
    return np.eye(side) + vectors * (np.sqrt(other / np.maximum(values, other)) - 1) @ vectors.T


def by_the_equations(gradients, geometry):
    """`kronspectral`'s directions, for a matrix that is at least 3 times as tall as it is wide."""
    (m, n), momentum, r, right, left, vectors = gradients[0].shape, 0, 0, 0, 0, None
    left_root = np.eye(m)

    def averaged(old, term):
        gain = (1 - 0.9 ** (1 if step < 8 else 3)) / (1 - 0.9 ** (step + 1))
        return (1 - gain) * old + gain * term / term.diagonal().mean()

    for step, g in enumerate(gradients / np.linalg.norm(gradients, axis=(1, 2), keepdims=True)):
        momentum, r = 0.9 * momentum + g, 0.9 * r + (g * g).sum(1)
        sizes = np.sqrt(r / r.max())[:, None]
        h = g / (sizes + 0.03)
        if step < 8 or step % 3 == 0:
            right = averaged(right, h.T @ left_root @ left_root @ h)
            if step in (0, 1, 3, 7, 12):
                right_root = inverse_root(right)
            left = averaged(left, h @ right_root @ right_root @ h.T)
            vectors = np.linalg.qr(h)[0] if vectors is None else vectors
            vectors, values, _ = np.linalg.svd(left @ vectors, full_matrices=False)
            left = vectors * values @ vectors.T
            left_root = low_rank_root(left, ((h @ right_root) ** 2).sum(1), n)
        p = np.sqrt(sizes + 0.03)
        d = geometry(left_root @ ((0.9 * momentum + g) / p) @ right_root) / p
        yield -0.2 * d / np.sqrt(np.mean(d * d))


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize(("rank", "geometry"), [(0, np.asarray), (None, svd_sharp)])
def test_the_steps_follow_the_equations(xp, dtype, rng, is_wide, rank, geometry):
    gradients = rng.standard_normal((14, 24, 5)) @ rng.standard_normal((5, 5))
    gradients = (gradients + rng.standard_normal((24, 5))) * rng.lognormal(size=(24, 1))
    turned = (lambda x: x.swapaxes(1, 2)) if is_wide else np.asarray
    found, _ = steps_of(optim.kronspectral(1.0, rank=rank), turned(gradients).astype(dtype), xp)
    assert max(map(relative_error, turned(found), by_the_equations(gradients, geometry))) < 5e-3


@pytest.mark.parametrize("max_side", [4096, 8])
@pytest.mark.parametrize("start", ["ordinary", "zero", "one row"])
def test_correlated_gradients_come_out_nearly_uncorrelated(rng, max_side, start):
    rows = np.eye(80) + with_spectrum((80, 80), np.full(3, 10.0))
    columns = np.eye(24) + with_spectrum((24, 24), np.full(2, 10.0), seed=1)
    gradients = rows @ rng.standard_normal((260, 80, 24)) @ columns
    gradients[:20] *= {"ordinary": 1, "zero": 0, "one row": np.eye(80, 1)}[start]
    part = optim.Kronecker(0.97, max_side=max_side)
    steps, _ = steps_of(optim.steepest(1.0, optim.Euclidean(), preconditioner=part), gradients)
    for axis in 1, 2:
        before, after = (
            np.linalg.svdvals(np.moveaxis(x[160:], axis, 0).reshape(x.shape[axis], -1))
            for x in (gradients, steps)
        )
        assert before[0] > 9 * np.median(before)
        assert after[0] < 3 * np.median(after)


@pytest.mark.parametrize(
    "shape",
    [(50_000, 32), (32, 50_000), (16, 16), (33, 33), (128, 128), (64, 65), (20, 80)],
    ids=str,
)
def test_the_state_is_at_most_four_times_the_matrix(rng, shape):
    (step, _), state = steps_of(optim.kronspectral(1.0), rng.standard_normal((2, *shape), "f"))
    assert np.sqrt(np.mean(step**2)) == pytest.approx(0.2, rel=1e-4)
    assert sum(x.size for x in arrays_in(state)) <= 4 * step.size


@pytest.mark.parametrize("shape", [(2, 50), (40, 40), (300, 64), (64, 300)], ids=str)
@pytest.mark.parametrize("rank", [0, 6, None])
def test_rounding_noise_does_not_raise_a_steps_rank(xp, dtype, rng, shape, rank):
    sizes = rng.lognormal(size=(5, 1, 1))
    gradients = sizes * np.outer(*map(rng.standard_normal, shape))
    steps, _ = steps_of(optim.kronspectral(1.0, rank=rank), gradients.astype(dtype), xp)
    values = np.linalg.svdvals(steps)
    assert (values[:, 1] < 1e-3 * values[:, 0]).all()


def test_no_full_factor_is_larger_than_the_stated_side():
    slots = optim.kronspectral(max_side=199).init(np.zeros((200, 300))).slots["params"]
    assert max(min(x.shape) for name, x in slots.items() if name != "momentum" and x.ndim > 1) == 64


@pytest.mark.parametrize("shape", [(), (1,), (7,), (1, 1), (2, 1), (3, 9), (12, 2, 5)], ids=str)
@pytest.mark.parametrize(("geometry", "rms"), [(optim.Euclidean(), None), (optim.Spectral(2), 0.2)])
def test_the_public_method_gives_the_same_steps(xp, rng, shape, geometry, rms):
    class Own(optim.Kronecker):
        """A subclass is called through its public methods."""

    gradients = rng.standard_normal((30, *shape))
    gradients[10:] = 0
    momentum = optim.Momentum(0.9, normalize=True)
    fused, by_parts = (
        steps_of(
            optim.steepest(1.0, geometry, momentum=momentum, preconditioner=part, rms=rms),
            gradients,
            xp,
        )[0]
        for part in (optim.Kronecker(), Own())
    )
    assert relative_error(fused, by_parts) < 1e-6


def test_a_normalising_momentum_gives_each_gradient_the_same_weight(xp, rng):
    gradients = rng.standard_normal((3, 4, 5))
    gradients /= np.linalg.norm(gradients, axis=(1, 2), keepdims=True)
    optimizer = optim.steepest(1.0, optim.Euclidean(), momentum=optim.Momentum(0.5, normalize=True))
    steps, _ = steps_of(optimizer, gradients * np.array([1e-200, 1e200, 1e200])[:, None, None], xp)
    assert relative_error(-steps[2], gradients.T.dot([0.25, 0.5, 1]).T) < 1e-12


def test_a_run_resumes_exactly(tmp_path):
    x, y, *_ = psd.datasets.load_digits()
    net, optimizer = psd.models.MLP([64, 40, 10]), optim.kronspectral(0.04)

    def fit(steps, **options):
        return psd.fit(net, x.reshape(-1, 64), y, optimizer=optimizer, steps=steps, **options)

    fit(10, checkpoint=tmp_path / "run.npz")
    assert psd.load(tmp_path / "run.npz").optimizer == optimizer
    resumed = fit(40, checkpoint=tmp_path / "run.npz")
    assert_identical(resumed.params, fit(40).params)
    assert net.evaluate(resumed.params, x.reshape(-1, 64), y)["accuracy"] > 0.9


@pytest.mark.parametrize("option", [{"decay": 1}, {"rank": 0}, {"max_side": 0.5}], ids=str)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        optim.Kronecker(**option)
