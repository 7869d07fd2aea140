"""A table whose rows seldom have a gradient learns at least as fast as with Adam."""

from functools import partial

import numpy as np
import pytest
from scipy import special

from psd import optim
from tests.helpers import relative_error, svd_sharp
from tests.optim.test_fading import steps_of

RATE = 3e-3


def trained(optimizer, rows, width, classes, is_transposed):
    """The loss on new draws after 60 steps of 128 rows, and the longest move of any entry."""
    rng, odds = np.random.default_rng(0), 1 / np.arange(1, rows + 1)
    labels, batches = (
        rng.integers(classes, size=rows),
        rng.choice(rows, (80, 128), p=odds / odds.sum()),
    )
    head = rng.normal(0, width**-0.5, (width, classes))
    table = rng.normal(0, 0.02, (rows, width)).astype(np.float32)
    turned = np.transpose if is_transposed else np.asarray
    state, longest = optimizer.init(turned(table)), 0
    for batch in batches[:60]:
        errors = special.softmax(table[batch] @ head, axis=1) - np.eye(classes)[labels[batch]]
        gradient = np.zeros_like(table)
        np.add.at(gradient, batch, errors @ head.T / len(batch))
        moved, state = optimizer.step(turned(table), turned(gradient), state)
        table, longest = turned(moved), max(longest, abs(turned(moved) - table).max())
    new = batches[60:].ravel()
    log_p = special.log_softmax(table[new] @ head, axis=1)
    return -log_p[np.arange(len(new)), labels[new]].mean(), longest


@pytest.mark.parametrize("case", [(30_000, 32, 10, False), (3000, 64, 50, True)], ids=str)
def test_rare_rows_learn_as_fast_as_with_adam(case):
    adams_loss, _ = trained(optim.adam(RATE), *case)
    for make in optim.adamspectral, optim.kronspectral, partial(optim.kronspectral, rank=0):
        loss, longest = trained(make(RATE), *case)
        assert loss < adams_loss
        assert longest < 30 * RATE


@pytest.mark.parametrize("used", [3, 30, 300])
def test_adamspectrals_damping_grows_with_the_share_of_idle_entries(xp, dtype, rng, used):
    gradient = 50 * rng.standard_normal((301, 3)) * (np.arange(301) < used)[:, None]
    (step,), _ = steps_of(optim.adamspectral(1.0), [gradient.astype(dtype)], xp)
    root = np.sqrt(abs(gradient))
    p = root + 0.1 * (root.mean() + 2 * root.max() * (1 - used / 301) ** 10)
    direction = svd_sharp(gradient / p) / p
    assert relative_error(-step, 0.2 * direction / np.sqrt(np.mean(direction**2))) < 1e-4
