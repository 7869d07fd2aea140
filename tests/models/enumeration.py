"""A tiny RBM, solved by listing every joint state."""

import itertools

import numpy as np
from scipy.special import logsumexp, softmax


def random_params(n_visible, n_hidden, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "weight": 0.6 * rng.standard_normal((n_hidden, n_visible)),
        "visible_bias": 0.4 * rng.standard_normal(n_visible),
        "hidden_bias": 0.4 * rng.standard_normal(n_hidden),
    }


class Enumeration:
    """Tables have a row for each visible state and a column for each hidden one."""

    def __init__(self, params, units, beta=1.0):
        values = (0.0, 1.0) if units == "binary" else (-1.0, 1.0)
        self.params, self.beta = params, beta
        self.h, self.v = (
            np.array([*itertools.product(values, repeat=n)]) for n in params["weight"].shape
        )
        logits = self.logits(self.v)
        self.log_z, self.joint = logsumexp(logits), softmax(logits)
        self.p_v = self.joint.sum(axis=1)
        self.h_given_v, self.v_given_h = softmax(logits, axis=1), softmax(logits, axis=0)
        self.transition = self.h_given_v @ self.v_given_h.T

    def logits(self, v):
        w, a, b = (self.params[name] for name in ("weight", "visible_bias", "hidden_bias"))
        return self.beta * (v @ w.T @ self.h.T + (v @ a)[:, None] + self.h @ b)

    def log_likelihood(self, v):
        return logsumexp(self.logits(v), axis=1).mean() - self.log_z

    def statistics(self, p_v):
        """The expected derivatives of minus the energy, with ``v`` drawn from ``p_v``."""
        joint = p_v[:, None] * self.h_given_v
        return {
            "weight": self.h.T @ joint.T @ self.v,
            "visible_bias": p_v @ self.v,
            "hidden_bias": joint.sum(axis=0) @ self.h,
        }

    def counts(self, samples):
        return (samples[:, None, :] == self.v).all(axis=2).sum(axis=0)
