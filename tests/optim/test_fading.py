"""A normalised step fades with its gradient, and no step depends on subnormal numbers."""

import numpy as np
import pytest

import psd
from psd import optim
from tests.helpers import arrays_in, relative_error, svd_sharp, to_numpy, to_xp, with_spectrum

NORMALISED = {
    "adamspectral": optim.adamspectral(1.0, rank=4),
    "exact": optim.adamspectral(1.0, rank=None),
    "no_preconditioner": optim.steepest(1.0, optim.Spectral(4), momentum=0.9, rms=0.2),
    "euclidean": optim.steepest(1.0, optim.Euclidean(), momentum=0.9, rms=0.2),
    "max_norm": optim.steepest(1.0, optim.MaxNorm(), momentum=0.9, rms=0.2),
    "function": optim.steepest(1.0, np.sign, momentum=0.9, rms=0.2),
    "kronspectral": optim.kronspectral(1.0),
    "muon": optim.muon(1.0),
}
SCALE_FREE = {
    "adamspectral": optim.adamspectral(1.0, rank=4),
    "exact": optim.adamspectral(1.0, rank=None),
    "kronspectral": optim.kronspectral(1.0),
    "kronspectral_without_sharp": optim.kronspectral(1.0, rank=0),
    "muon": optim.muon(1.0),
    "undamped_adam": optim.adam(1.0, damping=0),
    "undamped_adaspectral": optim.adaspectral(1.0, damping=0, rank=4),
}


def steps_of(optimizer, gradients, xp=np):
    """Each step, taken from zero so that rounding does not hide it, and the last state."""
    zero = to_xp(xp, np.zeros_like(gradients[0]))
    state, steps = optimizer.init(zero), []
    for gradient in gradients:
        moved, state = optimizer.step(zero, to_xp(xp, gradient), state)
        steps.append(to_numpy(moved))
    return np.array(steps, float), state


def lengths_of(optimizer, gradients, xp=np):
    return np.sqrt(np.mean(steps_of(optimizer, gradients, xp)[0] ** 2, axis=(1, 2)))


def noisy(rng, count, shape, noise):
    return (rng.standard_normal(shape) + noise * rng.standard_normal((count, *shape))).astype("f")


@pytest.mark.parametrize("name", NORMALISED)
@pytest.mark.parametrize(
    ("shape", "before", "noise", "shrink"),
    [((12, 20), 200, 0.0, 0.0), ((12, 20), 200, 9.0, 1e-6), ((2, 2), 5, 1.0, 0.0)],
)
def test_a_vanished_gradient_leaves_a_drift_of_at_most_30_steps(
    rng, name, shape, before, noise, shrink
):
    gradients = noisy(rng, before + 300, shape, noise)
    gradients[before:] *= shrink
    lengths = lengths_of(NORMALISED[name], gradients)
    usual = lengths[:before].mean()
    assert 5 * usual < lengths[before:].sum() < 30 * usual


def test_the_step_fades_alike_on_every_back_end(xp, rng):
    gradients = noisy(rng, 60, (12, 20), 1.0)
    gradients[20:] = 0
    for optimizer in NORMALISED["exact"], NORMALISED["muon"]:
        lengths = lengths_of(optimizer, gradients, xp)
        assert lengths[-1] < 0.3 * lengths[0]
        np.testing.assert_allclose(lengths, lengths_of(optimizer, gradients), rtol=1e-3)


@pytest.mark.parametrize(
    "sizes",
    [np.geomspace(1, 1e-9, 200), np.repeat([1, 0.02], 100), np.tile([1, 0, 0, 0], 50)],
    ids=["converging", "dropping", "intermittent"],
)
def test_ordinary_steps_keep_their_length(rng, sizes):
    gradients = noisy(rng, 200, (12, 20), 3.0) * sizes.astype("f")[:, None, None]
    np.testing.assert_allclose(lengths_of(NORMALISED["adamspectral"], gradients), 0.2, rtol=1e-5)


def test_the_step_is_whole_again_when_the_gradient_returns(rng):
    gradients = noisy(rng, 202, (12, 20), 1.0)
    gradients[50:200] = 0
    lengths = lengths_of(NORMALISED["adamspectral"], gradients)
    assert lengths[199] < 1e-5
    np.testing.assert_allclose(lengths[200:], 0.2, rtol=1e-5)


@pytest.mark.parametrize("scale", [1.0, 1e-3])
def test_muon_stops_as_soon_as_torchs(rng, scale):
    torch = pytest.importorskip("torch")
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this PyTorch has no Muon")
    gradients = scale * noisy(rng, 800, (8, 12), 1.0)
    gradients[100:] = 0
    weight, theirs = torch.zeros(8, 12), []
    peer = torch.optim.Muon([weight], 1.0, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        weight.zero_().grad = torch.tensor(gradient)
        peer.step()
        theirs.append(weight.square().mean().sqrt().item())
    ours = lengths_of(optim.muon(1.0), gradients)
    np.testing.assert_allclose(ours[:100], theirs[:100], rtol=0.1)
    for length in 1e-2, 1e-4, 1e-6:
        assert (ours > length).sum() <= (np.array(theirs) > length).sum() < len(ours)


@pytest.mark.parametrize(
    "name", ["adamspectral", "exact", "kronspectral", "no_preconditioner", "muon"]
)
def test_stale_moments_end_as_zeros_and_are_never_subnormal(rng, name):
    optimizer, zero = NORMALISED[name], np.zeros((12, 20), np.float32)
    _, state = steps_of(optimizer, 1e-29 * noisy(rng, 3, zero.shape, 1.0))
    for _ in range(450):
        moved, state = optimizer.step(zero, zero, state)
        for moment in arrays_in(state.slots["params"] | {"peaks": None}):
            assert not ((moment != 0) & (np.abs(moment) < np.finfo("f").smallest_normal)).any()
    assert not moved.any()
    assert not state.slots["params"]["momentum"].any()


@pytest.mark.parametrize("name", SCALE_FREE)
def test_the_steps_are_the_same_for_gradients_of_any_scale(xp, rng, name):
    gradients = noisy(rng, 4, (12, 20), 1.0) * np.float32([1, 100, 1, 0.01])[:, None, None]
    expected, _ = steps_of(SCALE_FREE[name], gradients, xp)
    for scale in 1e-30, 1e-22, 1e-17, 1e20, 1e30:
        found, _ = steps_of(SCALE_FREE[name], np.float32(scale) * gradients, xp)
        assert relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("rank", [30, None])
@pytest.mark.parametrize("scale", [1e-28, 1e-30, 1e-32, 1e-36, 1e-39, 1e-43])
def test_a_tiny_gradient_gives_the_scaled_step_or_none(xp, rank, scale):
    gradient = with_spectrum((60, 80), np.array([30.0, 20.0, 10.0]))
    steps, _ = steps_of(optim.ssd(1.0, rank), [(scale * gradient).astype("f")] * 2, xp)
    for step in steps:
        is_right = relative_error(-step / scale, svd_sharp(gradient, 3)) < 1e-4
        assert is_right or (scale < 1e-30 and not step.any())


def test_a_state_from_version_1_goes_on(rng):
    """It has neither a unit nor a peak, and its squares are the gradients' own."""
    optimizer, gradients = NORMALISED["exact"], 50 * noisy(rng, 6, (12, 20), 1.0)
    expected, _ = steps_of(optimizer, gradients)
    ages = np.arange(4, -1, -1)[:, None, None]
    slots = {
        "momentum": (0.9**ages * gradients[:5]).sum(0).astype("f"),
        "square": (0.01 * 0.99**ages * gradients[:5] ** 2).sum(0).astype("f"),
    }
    moved, _ = optimizer.step(0 * gradients[5], gradients[5], optim.State(5, {"params": slots}))
    assert relative_error(moved, expected[5]) < 1e-4


def test_training_goes_on_after_the_loss_has_reached_zero():
    """The momentum has decayed to subnormal numbers by about step 850 of these 960."""
    x, y = pytest.importorskip("sklearn.datasets").load_digits(n_class=2, return_X_y=True)
    # As images, since a table would get a penalty that keeps the loss above 0.
    x = (x / 16).astype(np.float32).reshape(-1, 8, 8)
    net = psd.models.MLP([64, 100, 2])
    run = psd.fit(net, x, y, epochs=80, rng=0)
    assert net.evaluate(run.params, x, y)["loss"] < 1e-6


@pytest.mark.parametrize("shape", [(10, 300), (50, 10), (80, 90)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("steadiness", [0, 3])
@pytest.mark.parametrize(
    "optimizer", [optim.adamspectral(1.0), optim.kronspectral(1.0), optim.kronspectral(1.0, rank=0)]
)
def test_idle_rows_and_columns_stop(optimizer, shape, axis, steadiness):
    rng, w = np.random.default_rng(0), np.zeros(shape)
    is_idle, mean = np.indices(shape)[axis] < 5, steadiness * rng.standard_normal(shape)
    state, lengths = optimizer.init(w), []
    for step in range(260):
        gradient = (mean + rng.standard_normal(shape)) * ~(is_idle & (step >= 100))
        moved, state = optimizer.step(w, gradient, state)
        lengths.append(np.sqrt(np.mean(moved[is_idle] ** 2)))
    assert sum(lengths[100:]) < 30 * lengths[99]
