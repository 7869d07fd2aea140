"""scikit-learn's three neural estimators, trained by `psd.fit`."""

from .._extras import import_extra

import_extra("sklearn", "psd.estimators")

from ._mlp import MLPClassifier, MLPRegressor  # noqa: E402
from ._rbm import BernoulliRBM  # noqa: E402

__all__ = ["BernoulliRBM", "MLPClassifier", "MLPRegressor"]
