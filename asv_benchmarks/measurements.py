"""``python -m asv_benchmarks.measurements``: a Gaussian RBM's defaults against fitted mixtures.

The figures are mean log densities of a held-out quarter, in the units of standardised columns.
A mixture has the number of components that is best on those same rows.
"""

import time

import numpy as np
from sklearn import datasets, mixture

import psd

HIDDEN = 20


def _best_mixture(train, test, covariance, sizes):
    options = {"covariance_type": covariance, "reg_covar": 1e-3, "random_state": 0}
    return max(mixture.GaussianMixture(size, **options).fit(train).score(test) for size in sizes)


def compare(name):
    x = np.random.default_rng(1).permutation(getattr(datasets, f"load_{name}")().data)
    train, test = np.split(x, [3 * len(x) // 4])
    rbm, start = psd.models.RBM(x.shape[1], HIDDEN, units="gaussian"), time.process_time()
    params = psd.fit(rbm, train, progress=False).params
    seconds = time.process_time() - start
    ours = rbm.log_likelihood(params, test).value + np.log(train.std(axis=0)).sum()
    standardised = [(rows - train.mean(axis=0)) / train.std(axis=0) for rows in (train, test)]
    peers = ("diag", [1]), ("diag", [2, 4, 8, 16]), ("full", [1, 2, 3, 5])
    figures = [*(_best_mixture(*standardised, *peer) for peer in peers), ours, seconds]
    print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    print("| table | one diagonal Gaussian | diagonal mixture | full mixture | RBM | seconds |")
    for table in "iris", "wine", "breast_cancer", "diabetes":
        compare(table)
