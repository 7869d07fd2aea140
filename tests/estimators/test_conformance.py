"""scikit-learn's own checks."""

import pytest
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import check_estimator

from psd.estimators import BernoulliRBM, MLPClassifier, MLPRegressor

# `score_samples` picks a feature for each row by the row's position, in scikit-learn too.
FAIL_IN_SCIKIT_LEARN = {"check_methods_sample_order_invariance", "check_methods_subset_invariance"}
FEED_DATA_ABOVE_ONE = {
    "check_dict_unchanged",
    "check_dont_overwrite_parameters",
    "check_estimators_dtypes",
    "check_estimators_fit_returns_self",
    "check_estimators_overwrite_params",
    "check_estimators_pickle",
    "check_f_contiguous_array_estimator",
    "check_fit2d_1feature",
    "check_fit2d_1sample",
    "check_fit2d_predict1d",
    "check_fit_check_is_fitted",
    "check_fit_idempotent",
    "check_n_features_in",
    "check_n_features_in_after_fitting",
    "check_pipeline_consistency",
    "check_readonly_memmap_input",
    "check_transformer_data_not_an_array",
    "check_transformer_general",
    "check_transformer_preserve_dtypes",
}


def failures(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 40
    return {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_the_perceptrons_pass_every_check(kind):
    assert failures(kind(hidden_layer_sizes=16, max_iter=15)) == {}


def test_the_rbm_fails_only_on_data_outside_its_range():
    failed = failures(BernoulliRBM(4, n_iter=2))
    assert failed.keys() <= FEED_DATA_ABOVE_ONE | FAIL_IN_SCIKIT_LEARN
    assert all("must lie in [0, 1]" in str(error) for error in failed.values())


def test_the_rbm_passes_those_checks_once_their_data_is_scaled(monkeypatch):
    suit = estimator_checks._enforce_estimator_tags_X

    def scaled(estimator, X, *args, **options):
        X = suit(estimator, X, *args, **options)
        return X / X.max() if not args and X.dtype.kind == "f" and X.max() > 1 else X

    monkeypatch.setattr(estimator_checks, "_enforce_estimator_tags_X", scaled)
    assert failures(BernoulliRBM(4, n_iter=2)).keys() <= FAIL_IN_SCIKIT_LEARN
