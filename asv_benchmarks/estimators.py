"""The estimators against scikit-learn's, with default settings on both sides.

The races are on MNIST. ``python -m asv_benchmarks.estimators`` prints the scores on small tables.
"""

import math
import statistics
import sys
import time
import warnings

import numpy as np
from sklearn import datasets, neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import ShuffleSplit, cross_val_score

from psd import estimators

from .racing import Race, Result, load

SEEDS = range(3)
TABLES = ["iris", "wine", "breast_cancer", "digits", "diabetes"]


class _ToScikitLearnsScore(Race):
    """The time of ``fit``, which counts only if our median test score is at least the peer's.

    The peer takes minutes, so it runs once, between our runs.
    """

    params = (["float32", "float64"],)
    param_names = ("dtype",)
    time_psd = track_peak_memory = None
    against = "scikit-learn"
    timeout = 900

    def score(self, model, x, y):
        return model.score(x, y)

    def contestants(self, dtype):
        x, y, x_test, y_test = load("mnist")
        x, x_test = (images.reshape(-1, 784).astype(dtype) for images in (x, x_test))

        def train(module, seed, rows=None):
            model, start = getattr(module, self.estimator)(random_state=seed), time.perf_counter()
            model.fit(x[:rows], y[:rows])
            return time.perf_counter() - start, self.score(model, x_test, y_test)

        def ours(seed=0, rows=1000):
            return train(estimators, seed, rows)

        return ours, lambda: train(neural_network, seed=0)

    def result(self):
        first, (peer, target) = self.ours(SEEDS[0], rows=None), self.peers[0]()
        runs = [first, *(self.ours(seed, rows=None) for seed in SEEDS[1:])]
        seconds, score = map(statistics.median, zip(*runs, strict=True))
        print(f"psd: {score:.4g} in {seconds:.3g} s; peer: {target:.4g}", file=sys.stderr)
        ours = seconds if score >= target else math.nan
        return Result(ours, peer, peer / ours)


class ClassifierFit(_ToScikitLearnsScore):
    estimator, headline = "MLPClassifier", "MLPClassifier on MNIST"


class RegressorFit(_ToScikitLearnsScore):
    """The target is the digit's value, and the score R²."""

    estimator = "MLPRegressor"


class RbmFit(_ToScikitLearnsScore):
    """The score is the mean pseudo-likelihood."""

    estimator = "BernoulliRBM"

    def score(self, model, x, y):
        # One seed flips the same pixels for every model.
        return float(np.mean(model.set_params(random_state=0).score_samples(x)))


def table_scores(name):
    """Ours and the peer's on one of scikit-learn's tables, unscaled: the mean of five splits."""
    estimator = "MLPRegressor" if name == "diabetes" else "MLPClassifier"
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    splits = ShuffleSplit(5, test_size=0.25, random_state=1)
    models = [getattr(module, estimator)(random_state=0) for module in (estimators, neural_network)]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return [cross_val_score(model, x, y, cv=splits).mean() for model in models]


if __name__ == "__main__":
    print("| table | psd | scikit-learn |\n|---|---|---|")
    for table in TABLES:
        print("| {} | {:.3f} | {:.3f} |".format(table, *table_scores(table)), flush=True)
