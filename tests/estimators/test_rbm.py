import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets, neural_network
from sklearn.preprocessing import MinMaxScaler

import psd
from psd.estimators import BernoulliRBM

X = (datasets.load_digits().data[:500] > 8).astype(float)
NAMES = "components_", "intercept_hidden_", "intercept_visible_"


def quick(**options):
    return BernoulliRBM(**{"n_components": 8, "n_iter": 1, "random_state": 0} | options)


def log_likelihood(model):
    names = "weight", "hidden_bias", "visible_bias"
    params = {name: getattr(model, own) for name, own in zip(names, NAMES, strict=True)}
    return psd.models.RBM(64, 8).log_likelihood(params, X).value


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_scikit_learn_reads_our_weights_as_we_do(form):
    ours, theirs = quick().fit(X), neural_network.BernoulliRBM(random_state=0)
    vars(theirs).update({name: getattr(ours, name) for name in NAMES})
    np.testing.assert_allclose(ours.transform(form(X)), theirs.transform(X))
    np.testing.assert_allclose(ours.score_samples(form(X)), theirs.score_samples(X), atol=1e-9)


def test_it_learns_as_much_as_scikit_learn():
    theirs = neural_network.BernoulliRBM(8, random_state=0).fit(X)
    assert log_likelihood(quick(n_iter=10).fit(X)) > log_likelihood(theirs) - 0.2


def test_a_wide_one_beats_the_pseudo_likelihood_of_scikit_learn():
    ours, theirs = (
        kind(n_iter=3, random_state=0).fit(X).score_samples(X).mean()
        for kind in (BernoulliRBM, neural_network.BernoulliRBM)
    )
    assert ours > theirs


@pytest.mark.parametrize("names", [NAMES[:1], NAMES])
def test_partial_fit_goes_on_from_weights_set_by_hand(names):
    source, model = quick(n_iter=10).fit(X), quick()
    vars(model).update({name: getattr(source, name) for name in names})
    model.partial_fit(X[:20])
    change = np.linalg.norm(model.components_ - source.components_)
    assert 0 < change < 0.2 * np.linalg.norm(source.components_)


def test_a_stream_learns_and_survives_pickling(rng):
    model = quick()
    for rows in rng.integers(len(X), size=(300, 20)):
        model.partial_fit(X[rows])
    assert log_likelihood(model) > log_likelihood(quick(n_iter=0).fit(X)) + 1
    twin = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(*(m.partial_fit(X[:7]).components_ for m in (model, twin)))
    assert model.h_samples_.shape == (20, 8)


def test_a_stream_can_change_to_a_plain_step():
    start = quick().partial_fit(X).components_
    small, large = (
        quick().partial_fit(X).set_params(learning_rate=rate).partial_fit(X).components_
        for rate in (0.1, 0.3)
    )
    np.testing.assert_allclose(large - start, 3 * (small - start), atol=1e-12)
    assert np.abs(small - start).max() > 1e-3


@pytest.mark.parametrize("x", [sparse.csc_array(X), X.astype(bool), pd.DataFrame(X.astype("u1"))])
def test_every_form_of_the_data_gives_one_result(x):
    np.testing.assert_allclose(quick().fit(x).components_, quick().fit(X).components_, atol=1e-10)


def test_a_large_sparse_matrix_is_dense_a_batch_at_a_time(rng):
    x = sparse.random_array((4000, 2000), density=1e-3, format="csr", random_state=rng)
    model = quick(n_components=2).fit(x[:100])
    tracemalloc.start()
    model.fit_transform(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4000 * 2000 / 8


def test_gibbs_takes_one_row_and_draws_anew_each_time():
    model = quick().fit(X)
    first, second = model.gibbs(X[0]), model.gibbs(X[0])
    assert (first.shape, first.dtype) == ((64,), bool)
    assert (first != second).any()


def test_its_outputs_have_names(dtype):
    model = quick(n_components=2).set_output(transform="pandas")
    frame = model.fit_transform(X.astype(dtype))
    assert frame.dtypes.to_dict() == {"bernoullirbm0": dtype, "bernoullirbm1": dtype}


def test_verbose_reports_each_epoch_and_changes_nothing(capsys):
    model = quick(n_iter=2, verbose=1).fit(X)
    lines = capsys.readouterr().out.splitlines()
    assert f"Iteration 2, pseudo-likelihood = {model.score_samples(X).mean():.2f}" in lines[1]
    np.testing.assert_array_equal(model.components_, quick(n_iter=2).fit(X).components_)


def test_unscaled_pixels_are_refused_and_nothing_is_lost():
    model = quick().fit(X)
    before = model.transform(X)
    for method in model.fit, model.partial_fit, model.transform, model.score_samples, model.gibbs:
        with pytest.raises(ValueError, match="divide by 255"):
            method(255 * X)
    np.testing.assert_array_equal(model.transform(X), before)


def test_new_rows_may_stray_from_a_scalers_range():
    pixels = datasets.load_digits().data
    scaler = MinMaxScaler().fit(pixels[:100])
    model, new = quick().fit(scaler.transform(pixels[:100]) + 1e-15), scaler.transform(pixels)
    assert new.max() > 2
    assert model.transform(new).shape == (len(new), 8)


@pytest.mark.parametrize(
    "option", [{"n_components": 0}, {"learning_rate": 0}, {"batch_size": "all"}, {"n_iter": -1}]
)
def test_a_wrong_parameter_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        quick(**option).fit(X)
