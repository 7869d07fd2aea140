"""A race is fair only if the peers compute what we do, and its table must not hide a loss."""

import json

import numpy as np
import pytest

import psd

torch = pytest.importorskip("torch")

from asv_benchmarks import __main__ as command  # noqa: E402
from asv_benchmarks import floors, measuring, peers, running, speedrun, transformer  # noqa: E402
from asv_benchmarks.survey import matrices, matrix_peers, models, units  # noqa: E402
from asv_benchmarks.survey.cases import Case  # noqa: E402


def contestants(kind, function, case):
    survey = kind()
    survey.setup(function, case)
    survey.teardown(function, case)
    return survey


def assert_agree(survey, tolerance=1e-4):
    ours = np.asarray(survey.ours())
    for peer in survey.peers:
        np.testing.assert_allclose(np.asarray(peer()), ours, atol=tolerance * abs(ours).max())


@pytest.mark.parametrize("function", ["sharp", "polar", "flat", "spectral_norm"])
@pytest.mark.parametrize("shape", [(13, 7), (5, 4, 6)])
def test_operators_agree_with_their_peers(function, shape):
    assert_agree(contestants(matrices.Operators, function, Case(shape)))


def test_the_iterative_norm_is_as_accurate_as_ours():
    assert_agree(contestants(matrices.Operators, "spectral_norm", Case((333, 777))), 1e-5)


@pytest.mark.parametrize("shape", [(13, 7), (5, 4, 6)])
def test_approximations_agree_with_their_peers(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    iterated = matrix_peers.newton_schulz(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(iterated, psd.newton_schulz(x, polynomial="muon"), atol=1e-3)
    np.testing.assert_allclose(matrix_peers.levelled(x, 2), psd.approx_sharp(x, 2), atol=1e-3)


@pytest.mark.parametrize("function", ["ssd", "muon", "adaspectral", "rmsspectral"])
def test_steps_agree_with_their_peers(function):
    gradient = np.random.default_rng(0).standard_normal((6, 2, 4), np.float32)
    optimizer = psd.optim.ssd(1e-3) if function == "ssd" else getattr(psd.optim, function)()
    ours, _ = optimizer.step(0 * gradient, gradient, optimizer.init(gradient))
    (step,) = matrix_peers.STEPS[function](weight := torch.zeros(6, 2, 4), torch.tensor(gradient))
    step()
    np.testing.assert_allclose(weight.numpy(), ours, atol=1e-3 * abs(ours).max())


def test_the_kronecker_step_points_where_its_peers_does(rng):
    torch.manual_seed(0)
    rows, mixing = np.geomspace(1, 0.1, 90)[:, None], rng.standard_normal((12, 12))
    weight, gradient = torch.zeros(2, 90, 12)
    optimizer, (step,) = psd.optim.kronspectral(), matrix_peers.kronspectral(weight, gradient)
    state = optimizer.init(zeros := np.zeros((90, 12), np.float32))
    for _ in range(40):
        gradient.copy_(torch.from_numpy(rows * rng.standard_normal((90, 12)) @ mixing))
        ours, state = optimizer.step(zeros, gradient.numpy(), state)
        weight.zero_()
        step()
    assert np.vdot(weight.numpy(), ours) / np.vdot(ours, ours) > 0.85


@pytest.mark.parametrize("function", ["apply", "input_gradient"])
@pytest.mark.parametrize(
    "name",
    ["MLP 77-131-7, logistic", "tiny CNN", "3x3 filters, odd, tanh", "tiny ResNet",
     "batch norm, SiLU, width 10", "layer norm, GELU, width 10"],
)  # fmt: skip
def test_networks_agree_with_their_peers(function, name):
    assert_agree(contestants(models.Networks, function, Case(name)))


@pytest.mark.parametrize("kind", ["potts", "gaussian", "exact", "given"])
def test_samplers_agree_with_their_peers_on_average(kind, monkeypatch):
    survey, function, size = {
        "potts": (units.PottsUnits, "gibbs", (4, 3, 5)),
        "gaussian": (units.GaussianUnits, "gibbs", (4, 5)),
        "exact": (units.ExactSamples, "", (4, 5)),
        "given": (units.ConditionalSamples, "", (4, 5)),
    }[kind]
    # The weights that a model starts with are too small to tell a right peer from a wrong one.
    start = psd.models.RBM.init
    monkeypatch.setattr(
        psd.models.RBM,
        "init",
        lambda rbm, rng: (p := start(rbm, rng)) | {"weight": 60 * p["weight"]},
    )
    torch.manual_seed(0)
    survey = contestants(survey, function, Case(size, rows=20_000))
    for peer in survey.peers:
        found = np.asarray(peer()).mean(axis=0)
        np.testing.assert_allclose(found, survey.ours().mean(axis=0), atol=0.05)


@pytest.mark.parametrize("function", ["hidden_means", "free_energy", "reconstruction_error"])
def test_rbms_agree_with_their_peers(function):
    assert_agree(contestants(models.Rbms, function, Case((13, 7), rows=5)))


def test_the_exact_partition_function_agrees_with_its_peer():
    survey = contestants(models.ExactPartition, "RBM.log_partition", Case((13, 7)))
    assert survey.ours().value == pytest.approx(survey.peers[0](), rel=1e-9)


def test_a_floor_is_the_longer_of_products_and_traffic(monkeypatch):
    monkeypatch.setattr(floors, "_gemm_rate", lambda *_: 100)
    monkeypatch.setattr(floors, "_copy_rate", lambda *_: 8)
    assert floors.Work(flops=500, entries=2).floor("cpu") == 5
    assert floors.Work(flops=500, entries=20, dtype="float64").floor("cpu") == 20


def test_peak_memory_counts_what_was_freed(monkeypatch):
    monkeypatch.setattr(measuring, "_RECYCLING_SECONDS", 0)
    assert measuring.peak_bytes(lambda: np.ones(10**6).sum()) == pytest.approx(8e6, rel=0.05)


def test_the_summary_lists_losses_and_missed_targets(tmp_path, capsys):
    common = {"peer": 1.0, "floor": 2e-6, "against": "PyTorch", "headline": "a headline"}
    rows = [
        {"work": "sharp", "case": "wide", "psd": 0.125, "ratio": 8.0, **common},
        {"work": "sharp", "case": "tall", "psd": 2.0, "ratio": 0.5, **common},
        {"work": "Training", "case": "", "psd": None, "ratio": None, **common},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    command.main(["--load", str(tmp_path / "rows.json"), "--plot", str(tmp_path / "plot.svg")])
    summary, losses = capsys.readouterr().out.split("psd loses 2 of 3 cases:")
    assert "| sharp | PyTorch | 2 | 2.00 (0.50 to 8.00) | tall | 2 s | 1 s | 2 µs |" in summary
    assert losses.splitlines()[-2:] == [
        "| sharp | tall | 2 s | 1 s | 2 µs | 0.50 |",
        "| Training |  |  | 1 s | 2 µs | missed |",
    ]
    assert "2.0x PyTorch" in (tmp_path / "plot.svg").read_text()


def test_names_and_cases_select():
    chosen = running.selected(["sharp", "Operators"], case="1000 x 3 x 3")
    assert [function for _, (function, _) in chosen] == list(matrices.OPERATORS)
    with pytest.raises(ValueError, match="unknown: sharq"):
        running.selected(["sharq"])


def test_the_float32_muon_agrees_with_ours():
    gradients = np.random.default_rng(0).standard_normal((3, 9, 5), np.float32)
    optimizer, ours, weight = psd.optim.muon(0.1, 0.9), 0 * gradients[0], torch.zeros(9, 5)
    state, peer = optimizer.init(ours), peers.Muon([weight], 0.1)
    for gradient in gradients:
        ours, state = optimizer.step(ours, gradient, state)
        weight.grad = torch.tensor(gradient)
        peer.step()
    np.testing.assert_allclose(weight.numpy(), ours, atol=1e-4)


def test_the_transformer_cannot_see_the_byte_that_it_predicts():
    module, x = transformer.Block(32), torch.arange(4096.0).sin().reshape(2, 64, 32)
    changed = torch.cat([x[:, :40], -x[:, 40:]], dim=1)
    torch.testing.assert_close(module(changed)[:, :40], module(x)[:, :40])


def test_both_sides_of_the_speedrun_have_the_same_network():
    x, y = np.random.default_rng(0).standard_normal((6, 32, 32, 3), np.float32), np.arange(6)
    net, module = speedrun.recipe_network((8, 8, 8)), speedrun._Recipe(torch.tensor(x), (8, 8, 8))
    params = net.init()
    names = sorted((k for k in params if k.endswith("weight")), key=lambda k: float(k[:-7]))
    for name, weight in zip(names, (p for p in module.parameters() if p.ndim > 1), strict=True):
        params[name] = (
            (weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight / 9).detach().numpy()
        )
    module.backpropagate(torch.tensor(x), torch.tensor(y))
    expected = module.head.weight.grad.numpy() * 9
    np.testing.assert_allclose(net.loss_and_grad(params, x, y)[1][names[-1]], expected, atol=1e-4)
