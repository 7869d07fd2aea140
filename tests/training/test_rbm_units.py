"""Training with Potts and Gaussian units, weights of rows, and an L1 penalty."""

import dataclasses

import numpy as np
import pytest
from sklearn import datasets, mixture

import psd
from psd import optim
from psd.models import RBM, Potts
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp

from .checkpoints import assert_same_run, interrupt_at

_RNG = np.random.default_rng(0)
CLASSES = _RNG.integers(4, size=(2000, 6))
# Only the first three sites depend on each other.
CLASSES[:, :3] = np.where(_RNG.random((2000, 3)) < 0.9, CLASSES[:, :1] // 2, CLASSES[:, :3])
DATA = {
    "binary": CLASSES > 0,
    "gaussian": (CLASSES > 0) + 0.3 * _RNG.standard_normal(CLASSES.shape),
    Potts(5): CLASSES,
}
each_kind = pytest.mark.parametrize("units", DATA, ids=str)


@each_kind
@pytest.mark.parametrize("optimizer", [None, optim.sgd(0.1)], ids=["default", "sgd"])
def test_a_weight_of_two_is_a_repeated_row(units, optimizer):
    # Chains start from the first rows, and the default's step reads the size of a batch.
    x, counts = DATA[units][:300], np.r_[[1] * 10, np.arange(290) % 4]
    rbm = RBM(6, 3, units=units, n_chains=10, balance_modes=False)
    options = {"optimizer": optimizer, "batch_size": None, "steps": 3}
    weighted = psd.fit(rbm, x, sample_weight=counts, validation=(x, counts), **options)
    repeated = psd.fit(rbm, x.repeat(counts, 0), validation=x.repeat(counts, 0), **options)
    for name, param in repeated.params.items():
        np.testing.assert_allclose(weighted.params[name], param, atol=2e-3)
    loss = repeated.history["validation_loss"][-1]
    assert weighted.history["validation_loss"][-1] == pytest.approx(loss, abs=1e-3)
    found = rbm.log_likelihood(weighted.params, x, sample_weight=counts)
    assert found.value == pytest.approx(-loss, abs=1e-3)


@pytest.mark.parametrize("persistent", [True, False])
def test_weights_choose_the_shares_of_clusters(rng, persistent):
    is_second = np.arange(1000) % 2 == 1
    x, rbm = is_second[:, None] ^ (rng.random((1000, 6)) < 0.15), RBM(6, 3, persistent=persistent)
    run = psd.fit(rbm, x, sample_weight=np.where(is_second, 4e-3, 1e-3), steps=300)
    assert rbm.sample(run.params, 5000, 0).mean() == pytest.approx(0.71, abs=0.03)


@each_kind
@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        optim.adam(optim.CosineDecay(0.05, 500)),
        optim.rmsspectral(optim.CosineDecay(0.02, 500)),
    ],
    ids=["default", "adam", "rmsspectral"],
)
def test_l1_leaves_exact_zeros_where_nothing_depends_on_anything(units, optimizer):
    rbm = RBM(6, 3, 1, units=units, l1=0.04 if units == "gaussian" else 0.02)
    weight = psd.fit(rbm, DATA[units], optimizer=optimizer, steps=500).params["weight"]
    assert np.mean(weight[:, 3:] == 0) > 0.85
    assert (np.abs(weight[:, :3]).swapaxes(0, 1).reshape(3, -1).max(axis=1) > 0.5).all()


def test_l1_ends_where_the_penalised_likelihood_is_level():
    rbm, x = RBM(6, 1, 3, l1=0.02), DATA["binary"]
    # Small weights leave the saddle at 0 only after a time that varies widely with the seed.
    params = rbm.init() | {"weight": np.float32([[-2, -2, -2, 1, 1, -1]])}
    optimizer = optim.sgd(optim.LinearDecay(1, 1500))
    params = psd.fit(rbm, x, params=params, optimizer=optimizer, steps=1500).params
    exact = dataclasses.replace(rbm, gibbs_steps=30, n_chains=100_000)
    gradient, signs = exact.gradient(params, x, rng=0)[0]["weight"], np.sign(params["weight"])
    assert 0 < np.count_nonzero(signs) < signs.size
    np.testing.assert_allclose(gradient[signs != 0], -0.02 * signs[signs != 0], atol=0.005)
    assert np.abs(gradient[signs == 0]).max() < 0.027


@each_kind
def test_a_run_resumes_exactly(xp, units, tmp_path):
    rbm, (x, weights) = (
        RBM(6, 3, 2, units=units, l1=0.1),
        to_xp(xp, (DATA[units], 1.0 + CLASSES[:, 0])),
    )
    options = {"sample_weight": weights, "steps": 6, "report_every": 3, "batch_size": 20}
    with pytest.raises(KeyboardInterrupt):
        psd.fit(rbm, x, checkpoint=tmp_path / "run.npz", callbacks=[interrupt_at(3)], **options)
    run = psd.fit(rbm, x, checkpoint=tmp_path / "run.npz", **options)
    assert_same_run(run, psd.fit(rbm, x, **options))
    on_host = psd.fit(rbm, to_numpy(x), **options | {"sample_weight": to_numpy(weights)})
    assert_close(to_numpy(run.params["weight"]), on_host.params["weight"], 1e-3)


def test_potts_weights_sum_to_zero_and_an_unseen_class_stays_possible():
    rbm = RBM(6, 3, units=Potts(5))
    run = psd.fit(rbm, CLASSES, steps=100)
    np.testing.assert_allclose(run.params["weight"].sum(axis=2), 0, atol=1e-5)
    seen, unseen = rbm.log_prob(run.params, [[0, 0, 0, 1, 2, 3], [0, 0, 0, 1, 2, 4]])
    assert 4 < seen - unseen < 12


def test_the_gauge_leaves_the_distribution_as_it_is(rng):
    rbm = RBM(6, 3, units=Potts(5))
    params = {name: rng.standard_normal(shape) for name, shape in rbm.param_shapes().items()}
    kept = rbm.after_step(params, None)
    np.testing.assert_allclose(rbm.log_prob(kept, CLASSES), rbm.log_prob(params, CLASSES))


@pytest.mark.parametrize("dtype", ["i1", "u8", ">i2", "f4"])
def test_class_numbers_of_any_dtype(dtype):
    rbm, x = RBM(6, 3, units=Potts(200)), 40 * CLASSES[:50]
    assert_identical(psd.fit(rbm, x.astype(dtype), steps=2).params, psd.fit(rbm, x, steps=2).params)


@pytest.mark.parametrize("optimizer", [None, optim.adam(weight_decay=0.1)], ids=["default", "adam"])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 2.0**40), (np.float32, 2.0**12)])
def test_measurements_in_other_units_give_the_same_density(optimizer, dtype, offset):
    # These changes of unit round nothing.
    x, factors = np.round(DATA["gaussian"][:256] * 64), 2.0 ** np.array([-20, 20, -80, 80, 0, 0])
    rbm, found = RBM(6, 3, units="gaussian"), []
    for data in x.astype(dtype), (x * factors + [0, 0, 0, 0, 0, offset]).astype(dtype):
        params = psd.fit(rbm, data, optimizer=optimizer, steps=3).params
        assert rbm.sample(params, 1).dtype == dtype
        found.append(rbm.log_prob(params, data))
    np.testing.assert_allclose(found[1], found[0] - np.log(factors).sum(), atol=0.05)


def test_a_constant_column_and_a_masked_outlier():
    x = np.c_[DATA["gaussian"][:300, :2], np.full(300, 0.1), np.zeros(300)].astype(np.float32)
    rbm, x[0] = RBM(4, 3, units="gaussian"), -1e25
    run = psd.fit(rbm, x, sample_weight=np.arange(300) > 0, steps=300)
    samples = rbm.sample(run.params, 2000, 0)
    np.testing.assert_allclose(samples[:, 2:], x[1:2, 2:].repeat(2000, 0), atol=1e-4)
    np.testing.assert_allclose(samples[:, :2].std(axis=0), x[1:, :2].std(axis=0), rtol=0.1)
    assert np.isfinite(rbm.log_prob(run.params, x[1:])).all()


@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine])
def test_real_tables_get_near_a_fitted_mixture(rng, load):
    train, test = np.split(rng.permutation(load().data), [120])
    one, three = (
        mixture.GaussianMixture(k, covariance_type="diag", random_state=0).fit(train).score(test)
        for k in (1, 3)
    )
    rbm = RBM(train.shape[1], 8, units="gaussian")
    assert (
        rbm.log_likelihood(psd.fit(rbm, train, steps=600).params, test).value
        > (one + 2 * three) / 3
    )


@pytest.mark.parametrize(
    ("units", "x", "advice"),
    [
        ("binary", CLASSES, r"Potts\(4\)"),
        ("binary", DATA["gaussian"], 'units="gaussian"$'),
        ("spin", 10 * DATA["gaussian"], 'units="gaussian"$'),
        ("gaussian", DATA["binary"], 'units="binary"'),
        ("gaussian", 2 * DATA["binary"] - 1, 'units="spin"'),
        (Potts(3), CLASSES, r"Potts\(4\)"),
        (Potts(4), CLASSES / 1.5, 'units="gaussian"'),
        (Potts(4), 2 * DATA["binary"] - 1, 'units="spin"'),
        (Potts(4), np.eye(4)[CLASSES], "not one-hot"),
    ],
)
def test_the_wrong_kind_of_unit_names_the_right_one(units, x, advice):
    with pytest.raises(ValueError, match=advice):
        psd.fit(RBM(6, 3, units=units), x)


def test_a_small_family_is_not_learned_by_heart(rng):
    frequencies = rng.dirichlet([0.2] * 21, 30)
    train, test = np.split(np.stack([rng.choice(21, 600, p=p) for p in frequencies], 1), [100])
    rbm = RBM(30, 8, 1, units=Potts(21))
    independent = rbm.log_likelihood(rbm.init(data=train), test).value
    assert rbm.log_likelihood(psd.fit(rbm, train, steps=300).params, test).value > independent - 0.7


def test_an_outlier_among_the_rows_leaves_log_z_alone():
    rbm, x = RBM(6, 5, units="gaussian"), DATA["gaussian"][:200].copy()
    params = psd.fit(rbm, x, steps=100).params
    x[-1, 0] = -9999
    found = rbm.log_partition(params, x, method="anneal", max_temperatures=1000)
    assert found.value == pytest.approx(rbm.log_partition(params).value, abs=0.3)


def test_parameters_for_other_units_are_refused():
    rbm = RBM(6, 3, units="gaussian")
    with pytest.raises(ValueError, match=r"init\(data=x\)"):
        psd.fit(rbm, 1e4 * DATA["gaussian"], params=rbm.init())
