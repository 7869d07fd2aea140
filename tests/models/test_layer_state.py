"""Layers with their own start and their own state, written as a user would write them."""

import numpy as np
import pytest

import psd
from psd.models import MLP, Conv, Dense, Dropout, Layer, Network, ReLU, Residual, Sequential, Tanh
from tests.helpers import assert_close, assert_identical
from tests.models.test_gradients import differences


class BatchNorm(Layer):
    """Over all axes but the last, with PyTorch's constants."""

    def param_shapes(self, shape):
        return {"scale": shape[-1:], "shift": shape[-1:]}

    def initial_params(self, shape, rng):
        return {"scale": np.ones(shape[-1]), "shift": np.zeros(shape[-1])}

    def initial_state(self, shape):
        return {"mean": np.zeros(shape[-1]), "variance": np.ones(shape[-1])}

    def forward(self, params, x, key):
        axes = tuple(range(x.ndim - 1))
        running = params["mean"], params["variance"]
        mean, variance = running if key is None else (x.mean(axes), x.var(axes))
        z = (x - mean) / np.sqrt(variance + 1e-5)
        return z * params["scale"] + params["shift"], (z, mean, variance)

    def backward(self, params, saved, gradient, wants_input):
        (z, _, variance), axes = saved, tuple(range(gradient.ndim - 1))
        centred = gradient - gradient.mean(axes) - z * (gradient * z).mean(axes)
        grads = {"scale": (gradient * z).sum(axes), "shift": gradient.sum(axes)}
        return centred * params["scale"] / np.sqrt(variance + 1e-5), grads

    def next_state(self, params, saved):
        z, mean, variance = saved
        count = z.size // mean.size
        return {
            "mean": 0.9 * params["mean"] + 0.1 * mean,
            "variance": 0.9 * params["variance"] + 0.1 * variance * count / (count - 1),
        }


class FixedMix(Layer):
    """A matrix that is used in training too, but is never to change."""

    def initial_state(self, shape):
        return {"matrix": np.tri(shape[0])}

    def forward(self, params, x, key):
        return x @ params["matrix"], None

    def backward(self, params, saved, gradient, wants_input):
        return gradient @ params["matrix"].T, {}


BLOCK = Residual([BatchNorm(), Tanh(), Conv(3)])
RESNET = Network((4, 4, 2), [Conv(3), ReLU(), BLOCK, BatchNorm(), Dense(3)])
X, Y = 3 + np.random.default_rng(0).normal(size=(12, 4, 4, 2)), np.arange(12) % 3


def float64_start(net):
    return {name: array.astype(float) for name, array in net.init().items()}


def test_gradients_match_finite_differences():
    params = float64_start(RESNET)
    _, grads = RESNET.loss_and_grad(params, X, Y)
    assert RESNET.state_names == ("1.0.mean", "1.0.variance", "2.mean", "2.variance")
    for name, gradient in grads.items():
        np.testing.assert_allclose(gradient, differences(RESNET, params, X, Y, name), atol=1e-7)


def test_check_grad_leaves_the_state_out():
    net = Network(32, [Dense(4), FixedMix(), Dense(3)])
    assert max(psd.check_grad(net, X, Y).values()) < 1e-5


def test_training_and_then_predicting_match_pytorch():
    torch = pytest.importorskip("torch")
    nn, start = torch.nn, float64_start(RESNET)
    first, inner = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1)
    block, norm, head = (
        nn.Sequential(nn.BatchNorm2d(3), nn.Tanh(), inner),
        nn.BatchNorm2d(3),
        nn.Linear(48, 3),
    )
    module = nn.ModuleList([first, block, norm, head]).double()
    for layer, prefix in (first, "0."), (inner, "1.1."), (head, "3."):
        weight = torch.tensor(start[prefix + "weight"])
        layer.weight.data = weight.permute(0, 3, 1, 2) if weight.ndim == 4 else weight
        layer.bias.data = torch.tensor(start[prefix + "bias"])

    def logits():
        hidden = first(torch.tensor(X).permute(0, 3, 1, 2)).relu()
        return head(norm(hidden + block(hidden)).permute(0, 2, 3, 1).flatten(1))

    sgd = torch.optim.SGD(module.parameters(), 0.05)
    for _ in range(5):
        sgd.zero_grad()
        nn.functional.cross_entropy(logits(), torch.tensor(Y)).backward()
        sgd.step()
    module.eval()
    run = psd.fit(
        RESNET, X, Y, params=start, optimizer=psd.optim.sgd(0.05), steps=5, batch_size=None
    )
    assert_close(run.params["2.variance"], norm.running_var.numpy(), 1e-12)
    assert_close(RESNET.apply(run.params, X), logits().detach().numpy(), 1e-11)
    assert_close(RESNET.apply(run.params, X[:1]), logits().detach().numpy()[:1], 1e-11)


@pytest.mark.parametrize("optimizer", [None, psd.optim.adamspectral(0.1, weight_decay=0.5)])
def test_no_optimizer_decay_penalty_or_scaling_touches_the_state(optimizer):
    layers = [BatchNorm(), FixedMix(), Dense(4), psd.models.Logistic(), Dense(3)]
    net, x = Network(32, layers, penalty=0.1), X.reshape(12, 32)
    params = psd.fit(net, x, Y, optimizer=optimizer, steps=4, batch_size=None).params
    assert_identical(params["1.matrix"], np.tri(32, dtype=np.float32))
    assert_close(params["0.mean"], (1 - 0.9**4) * x.mean(axis=0), 1e-6)
    squares = (params["2.weight"] ** 2).sum() + (params["3.weight"] ** 2).sum()
    losses = [n.loss_and_grad(params, x, Y)[0] for n in (net, Network(32, layers))]
    assert losses[0] - losses[1] == pytest.approx(0.05 * squares, 1e-4)


def test_a_run_with_state_resumes_exactly(tmp_path):
    net = Network((4, 4, 2), [Conv(3), Residual([BatchNorm(), Dropout(), Conv(3)]), Dense(3)])
    settings = {"steps": 10, "batch_size": 5, "report_every": 1}
    whole, settings["checkpoint"] = psd.fit(net, X, Y, **settings), tmp_path / "run.npz"
    half = psd.fit(net, X, Y, callbacks=[lambda run: run.state.step == 5], **settings)
    assert half.state.step == 5
    assert_identical(psd.fit(net, X, Y, **settings).params, whole.params)


def test_a_checkpoint_holds_nested_sequences(tmp_path):
    net = Network(32, [Sequential([Dense(4), Sequential([Tanh()])]), Dense(3)])
    psd.fit(net, X, Y, steps=1, checkpoint=tmp_path / "run.npz")
    assert psd.load(tmp_path / "run.npz").model == net


def test_nesting_changes_only_the_names():
    flat = MLP([32, 8, 8, 3], "tanh")
    nested = Network(32, [Sequential(flat.layers[:3]), Sequential(flat.layers[3:])])
    one, other = (psd.fit(net, 100 * X, Y, steps=5).params for net in (flat, nested))
    assert list(other)[::2] == ["0.0.weight", "0.1.weight", "1.0.weight"]
    assert_identical(one, other)


def test_dropout_draws_apart_in_two_sequences():
    net = Network(1, [Dense(4000), *[Sequential([Dropout()])] * 2], "squared_error")
    _, grads = net.loss_and_grad(net.init(), np.zeros((1, 1)), np.ones((1, 4000)), rng=0)
    assert (grads["0.bias"] != 0).mean() == pytest.approx(0.25, abs=0.03)


def test_a_layer_chooses_its_own_start():
    class Uniform(Dense):
        def initial_params(self, shape, rng):
            return {"weight": rng.uniform(1, 2, (self.units, *shape)), "bias": np.ones(self.units)}

    net = Network(5, [Uniform(4), Dense(2)])
    params = net.init(rng=1)
    assert params["0.weight"].dtype == np.float32
    assert 1 <= params["0.weight"].min() < params["0.weight"].max() <= 2
    assert_identical(params["0.bias"], np.ones(4, np.float32))
    assert_identical(net.init(rng=1), params)


def test_the_default_start_is_that_of_the_last_release():
    params = MLP([2, 1, 2]).init(rng=7)
    assert [*params["0.weight"].ravel(), *params["1.weight"].ravel()] == [
        *np.float32([-0.7169374, 1.8558952, -1.6261355, -1.3291228])
    ]


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("initial_params", {"scale": np.ones(32)}, r"Wrong.initial_params.*lacks 'shift'"),
        ("initial_params", None, r"Wrong.initial_params.*dict"),
        ("initial_state", None, r"Wrong.initial_state.*dict"),
        ("initial_state", {"scale": np.ones(32)}, r"Wrong.*'scale'.*both"),
        ("next_state", {"mean": np.ones(1)}, r"Wrong.next_state.*'mean'.*\(1,\)"),
        ("next_state", {"scale": np.ones(32)}, r"Wrong.next_state.*unknown entry 'scale'"),
    ],
)
def test_a_mistake_is_named(method, result, message):
    wrong = type("Wrong", (BatchNorm,), {method: lambda *arguments: result})
    with pytest.raises((TypeError, ValueError), match=message):
        psd.fit(Network(32, [wrong(), Dense(3)]), X, Y, steps=1)
