"""An RBM's deterministic quantities against enumeration, and its checks."""

import numpy as np
import pytest
from scipy.special import logsumexp

import psd
from psd.models import RBM
from tests.helpers import LAYOUTS, assert_close, assert_identical, map_arrays, to_numpy, to_xp
from tests.models.enumeration import Enumeration, random_params

both_units = pytest.mark.parametrize("units", ["binary", "spin"])
# Every method that takes parameters and visible rows.
METHODS = {
    "free_energy": RBM.free_energy,
    "hidden_means": RBM.hidden_means,
    "reconstruction_error": lambda *args: np.array(RBM.reconstruction_error(*args)),
    "log_likelihood": lambda *args: np.array(RBM.log_likelihood(*args).value),
    "gibbs": lambda *args: RBM.gibbs(*args, steps=2, rng=0),
    "gradient": lambda *args: RBM.gradient(*args, rng=0)[0]["weight"],
}
every_method = pytest.mark.parametrize("name", METHODS)
BITS = np.random.default_rng(0).integers(2, size=(9, 6))


@both_units
def test_energies_and_conditionals(xp, dtype, units):
    rbm, exact = RBM(5, 3, units=units), Enumeration(random_params(5, 3), units)
    (params, v, h), logits = (
        to_xp(xp, (exact.params, exact.v, exact.h), dtype),
        exact.logits(exact.v),
    )
    means = exact.h_given_v @ exact.h
    back = np.exp(exact.v @ (means @ exact.params["weight"] + exact.params["visible_bias"]).T)
    errors = (back / back.sum(axis=0)).T @ exact.v - exact.v
    tolerance = 30 * np.finfo(dtype).eps
    for result, expected in [
        (rbm.energy(params, v[:8, :], h), -logits.diagonal()),
        (rbm.free_energy(params, v), -logsumexp(logits, axis=1)),
        (rbm.hidden_means(params, v), means),
        (rbm.visible_means(params, h), exact.v_given_h.T @ exact.v),
    ]:
        assert to_numpy(result).dtype == dtype
        assert_close(result, expected, tolerance)
    assert_close(rbm.reconstruction_error(params, v), np.sum(errors**2) / 32, tolerance)


@both_units
@pytest.mark.parametrize("sizes", [(1, 1), (7, 3), (3, 7), (6, 6)], ids=str)
def test_log_partition_and_likelihood(xp, units, sizes):
    rbm, exact = RBM(*sizes, units=units), Enumeration(random_params(*sizes), units)
    params, rows = to_xp(xp, exact.params), exact.v[::3]
    assert_close(rbm.log_partition(params)[:3], [exact.log_z] * 3, 1e-13)
    found = rbm.log_likelihood(params, to_xp(xp, rows))
    assert_close(found[:3], [exact.log_likelihood(rows)] * 3, 1e-13)


def test_a_known_log_partition(xp):
    params = {"weight": [[1, 0.5], [-1, 2]], "visible_bias": [0.1, -0.2], "hidden_bias": [0.3, 0]}
    params = {name: xp.asarray(values) for name, values in params.items()}
    assert RBM(2, 2).log_partition(params).value == pytest.approx(4.054057798678561, rel=1e-14)


@both_units
def test_log_partition_of_more_states_than_one_table_holds(xp, units):
    # Independent copies of a small machine multiply their partition functions.
    small = random_params(5, 2)
    params = {name: np.tile(values, 8) for name, values in small.items()}
    params["weight"] = np.kron(np.eye(8), small["weight"])
    found = RBM(40, 16, units=units).log_partition(to_xp(xp, params))
    assert found.value == pytest.approx(8 * Enumeration(small, units).log_z, rel=1e-13)


@pytest.mark.parametrize(("weight", "expected"), [(1000, -1000), (-1000, 0)])
def test_huge_weights(xp, weight, expected):
    params = RBM(1, 1).init() | {"weight": np.array([[weight]])}
    params, v = to_xp(xp, (params, np.ones((1, 1))), np.float32)
    assert to_numpy(RBM(1, 1).free_energy(params, v)).tolist() == [expected]
    assert to_numpy(RBM(1, 1).hidden_means(params, v)).tolist() == [[weight > 0]]
    assert RBM(1, 1).log_partition(params).value == pytest.approx(max(weight, np.log(3)))


def test_a_data_set_of_several_chunks(xp, rng):
    params, v = random_params(3, 1100), rng.random((2001, 3))
    fields = v @ params["weight"].T + params["hidden_bias"]
    expected = -np.logaddexp(0, fields).sum(axis=1) - v @ params["visible_bias"]
    assert_close(RBM(3, 1100).free_energy(*to_xp(xp, (params, v))), expected, 1e-13)


@both_units
def test_initial_biases_match_the_data_and_stay_finite(xp, units):
    on = np.c_[np.zeros(1000), np.ones(1000), np.arange(1000) < 300]
    rbm, x = RBM(3, 2, units=units), on if units == "binary" else 2 * on - 1
    params = to_numpy(rbm.init(0, to_xp(xp, x)))
    assert all(p.dtype == np.float32 and np.isfinite(p).all() for p in params.values())
    assert_close(rbm.visible_means(params, np.zeros((1, 2)))[0], x.mean(axis=0), 0.003)


@every_method
@pytest.mark.parametrize("given", [bool, np.uint8, int, float])
def test_data_of_any_dtype_or_as_images(xp, name, given):
    rbm, params = RBM(6, 4), to_xp(xp, random_params(6, 4), np.float32)
    expected = METHODS[name](rbm, params, to_xp(xp, BITS, np.float32))
    assert_identical(METHODS[name](rbm, params, to_xp(xp, BITS.reshape(9, 2, 3), given)), expected)


@every_method
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_matter(name, layout, tmp_path):
    rbm, v = RBM(300, 8), np.random.default_rng(0).random((130, 300))
    plain = to_xp(np, (random_params(300, 8), v), np.float32)
    given = map_arrays(lambda x: LAYOUTS[layout](x.copy(), tmp_path), plain)
    assert_close(METHODS[name](rbm, *given), METHODS[name](rbm, *plain), 1e-5)
    np.testing.assert_equal(given, plain)


@every_method
@pytest.mark.parametrize(
    ("v", "message"),
    [
        ((255 * BITS).astype(np.uint8), "scale"),
        (2 * BITS - 1, 'units="spin"'),
        (np.where(BITS, np.nan, 0), "finite"),
        (BITS[:, :5], "shape"),
        (BITS[:0], "no rows"),
        (1j * BITS, "real numbers"),
    ],
)
def test_bad_data(xp, name, v, message):
    with pytest.raises((TypeError, ValueError), match=message):
        METHODS[name](RBM(6, 4), *to_xp(xp, (random_params(6, 4), v)))


@pytest.mark.parametrize(
    "method", [*METHODS.values(), lambda rbm, params, v: rbm.sample(params, 3)]
)
@pytest.mark.parametrize("weight", [np.full((4, 6), np.nan), np.ones((6, 4))])
def test_bad_weights(xp, method, weight):
    with pytest.raises(ValueError, match=r"params\['weight'\]"):
        method(RBM(6, 4), *to_xp(xp, (random_params(6, 4) | {"weight": weight}, BITS)))


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_hidden", 0), ("gibbs_steps", 0), ("persistent", "no"), ("units", "x"), ("n_chains", 1.5)],
)
def test_bad_options(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        RBM(**{"n_visible": 3, "n_hidden": 2, name: value})


@pytest.mark.parametrize(("units", "off"), [("binary", 0), ("spin", -1)])
def test_grey_rows_are_scored_as_draws_of_states(xp, rng, units, off):
    rbm, chances = psd.models.RBM(2, 3, units=units), np.array([0.2, 0.7])
    params = {name: rng.normal(0, 2, shape) for name, shape in rbm.param_shapes().items()}
    exact, expected = Enumeration(params, units), 0
    for on in map(np.array, np.ndindex(2, 2)):
        state = np.where(on, 1.0, off)[None]
        expected += np.where(on, chances, 1 - chances).prod() * exact.log_likelihood(state)
    grey = np.tile(off + (1 - off) * chances, (100_000, 1))
    found = rbm.log_likelihood(*to_xp(xp, (params, grey))).value
    assert found == pytest.approx(expected, abs=0.05)


def test_the_exact_sum_is_not_the_default_where_it_would_take_too_long(monkeypatch):
    annealed = psd.models.Estimate(2.0, 1.9, 2.1)
    monkeypatch.setattr(psd.models._rbm, "annealed_log_partition", lambda *args: annealed)
    rbm = psd.models.RBM(20_000, 25)
    assert rbm.log_partition(rbm.init()) is annealed


@pytest.mark.parametrize("units", ["binary", "spin"])
def test_log_prob_is_each_states_own(xp, units):
    exact = Enumeration(params := random_params(4, 3), units)
    found = RBM(4, 3, units=units).log_prob(*to_xp(xp, (params, exact.v)))
    np.testing.assert_allclose(to_numpy(found), np.log(exact.p_v), rtol=1e-10)


def test_units_may_be_objects():
    assert RBM(4, 3, units=psd.models.Spin()) == RBM(4, 3, units="spin") != RBM(4, 3)
    assert RBM(4, 3).visible_units == RBM(4, 3).hidden_units == psd.models.Binary()
    with pytest.raises(ValueError, match="units"):
        RBM(4, 3, units="potts")


def test_bits_are_not_taken_for_spins():
    with pytest.raises(ValueError, match='units="binary"'):
        psd.fit(RBM(4, 3, units="spin"), np.eye(4))
