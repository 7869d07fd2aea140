import numpy as np
import pytest
from scipy.special import logsumexp

import psd
from psd.models import RBM
from tests.helpers import to_xp
from tests.models.enumeration import Enumeration, random_params

SHORT = {"method": "anneal", "max_temperatures": 100}
open_gaps = pytest.mark.filterwarnings("ignore:the bounds on log Z")
BRIEF = {"max_temperatures": 600, "n_chains": 20}


def strongly_coupled(seed, units):
    """Weights of deviation 2 to 6 between binary units, with biases that make modes compete."""
    rng = np.random.default_rng(seed)
    weight = rng.uniform(2, 6) * rng.standard_normal((6, 8))
    biases = [rng.standard_normal(size) for size in (8, 6)]
    if units == "spin":
        return {"weight": weight / 4, "visible_bias": biases[0] / 2, "hidden_bias": biases[1] / 2}
    visible, hidden = (bias - weight.sum(axis=axis) / 2 for axis, bias in enumerate(biases))
    return {"weight": weight, "visible_bias": visible, "hidden_bias": hidden}


@open_gaps
@pytest.mark.parametrize("units", ["binary", "spin"])
def test_the_bounds_cover_enumeration(units):
    rbm, covered, widths = RBM(8, 6, units=units), [], []
    for seed in range(25):
        params = strongly_coupled(seed, units)
        exact = Enumeration(params, units)
        rows = np.random.default_rng(seed).choice(len(exact.v), 50, p=exact.p_v)
        found = rbm.log_partition(params, exact.v[rows] if seed % 2 else None, seed, **SHORT)
        assert found.lower <= found.value <= found.upper
        covered.append(found.lower <= exact.log_z <= found.upper)
        widths.append(found.upper - found.lower)
    assert np.mean(covered) >= 0.96
    assert np.median(widths) < 1.2


def test_every_back_end_anneals(xp):
    params = random_params(5, 4)
    options = SHORT | {"n_chains": 20}
    found = RBM(5, 4).log_partition(to_xp(xp, params), **options)
    assert found.lower <= Enumeration(params, "binary").log_z <= found.upper < found.lower + 0.8


def hidden_mode(size=60):
    """All units on outweighs all off by 12 nats, but annealing from all off hardly finds it."""
    coupling = 0.4
    bias = -coupling * size * 0.7
    params = {
        "weight": np.full((size, size), coupling),
        "visible_bias": np.full(size, bias),
        "hidden_bias": np.full(size, -coupling * size * 0.3 + 0.2),
    }
    on = np.arange(size + 1)
    log_ways = np.r_[0, np.cumsum(np.log(size + 1 - on[1:]) - np.log(on[1:]))]
    hidden = size * np.logaddexp(0, coupling * on + params["hidden_bias"][0])
    return params, logsumexp(log_ways + bias * on + hidden)


def test_a_mode_far_from_the_data_is_found_and_weighed():
    (params, log_z), x = hidden_mode(), np.zeros((20, 60))
    found = RBM(60, 60).log_partition(params, x, max_temperatures=300)
    assert found.lower <= log_z <= found.upper < found.lower + 1
    assert (
        RBM(60, 60).log_partition(params, x, max_temperatures=300, far_modes=False).upper
        < log_z - 5
    )


@open_gaps
def test_a_heavy_mode_with_few_rows_gets_its_weight():
    (params, log_z), x = hidden_mode(), np.outer(np.arange(200) % 10 == 0, np.ones(60))
    found = RBM(60, 60).log_partition(params, x, max_temperatures=600, far_modes=False)
    assert found.lower <= log_z <= found.upper < found.lower + 2


def test_an_open_gap_gives_a_warning_and_the_worse_likelihood():
    rbm, params = RBM(200, 100), random_params(200, 100)
    x = rbm.gibbs(params, np.zeros((20, 200)), 20, rng=0)
    with pytest.warns(RuntimeWarning, match="further apart than tolerance=1"):
        found = rbm.log_partition(params, x, max_temperatures=100)
    with pytest.warns(RuntimeWarning, match="bounds"):
        likelihood = rbm.log_likelihood(params, x, max_temperatures=100)
    assert found.value > (found.lower + found.upper) / 2
    unnormalised = -rbm.free_energy(params, x).mean()
    expected = unnormalised - np.array([found.value, found.upper, found.lower])
    np.testing.assert_allclose(likelihood, expected)


def test_annealing_goes_on_until_the_bounds_meet():
    rbm, params = RBM(8, 6), strongly_coupled(1, "binary")
    loose, tight = (
        rbm.log_partition(params, method="anneal", tolerance=t, far_modes=False) for t in (10, 0.2)
    )
    assert tight.upper - tight.lower <= 0.2 < loose.upper - loose.lower


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "exact"}, "at most 25 units"),
        ({"method": "ais"}, "method"),
        ({"tolerance": 0}, "tolerance"),
        ({"n_chains": 1}, "n_chains"),
        ({"max_temperatures": 1}, "max_temperatures"),
        ({"data": np.full((3, 60), 255)}, "scale"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        RBM(60, 60).log_partition(RBM(60, 60).init(), **options)


def mnist_case(data_dir, name):
    with np.load(data_dir / "cases" / f"rbm_{name}_to_anneal.npz") as file:
        params = {name: file[name] for name in RBM(784, 500).param_shapes()}
    return params, psd.datasets.binarize(psd.datasets.load_mnist(data_dir).x_test)


def test_a_model_that_anneals_well_from_its_data(data_dir):
    found = RBM(784, 500).log_partition(*mnist_case(data_dir, "easy"), far_modes=False, tolerance=2)
    assert found.lower <= 398.03 <= found.upper <= found.lower + 2
    assert found.value == pytest.approx(398.03, abs=0.4)


@open_gaps
def test_that_model_has_a_far_mode_that_outweighs_its_data(data_dir):
    params, x = mnist_case(data_dir, "easy")
    # The states with every hidden unit off are part of Z, and they sum in closed form.
    all_hidden_off = np.logaddexp(0, params["visible_bias"].astype(float)).sum()
    found = RBM(784, 500).log_partition(params, x, **BRIEF)
    assert 417 < all_hidden_off < found.lower <= found.upper < found.lower + 2


@open_gaps
def test_a_model_that_flatters_forward_annealing(data_dir):
    found = RBM(784, 500).log_partition(*mnist_case(data_dir, "hard"), **BRIEF)
    assert found.lower < 355.5 < found.value
