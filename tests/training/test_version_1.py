"""Files of format version 1 open whole and go on, by every way that its manual gave."""

from pathlib import Path

import numpy as np
import pytest

import psd
from psd import models, optim
from tests.helpers import arrays_in, assert_close, assert_identical
from tests.training.checkpoints import assert_refused
from tests.training.version_1.calls import CALLS, X, Y, fit, least_squares

FOLDER = Path(__file__).with_name("version_1")


def copied(name, path):
    path.write_bytes((FOLDER / f"{name}.npz").read_bytes())
    return psd.load(path)


@pytest.mark.parametrize("name", CALLS)
def test_every_array_and_the_history_come_back(name):
    run = psd.load(FOLDER / f"{name}.npz")
    arrays = arrays_in((run.params, run.state))
    with np.load(FOLDER / f"{name}.npz") as file:
        members = [file[str(number)] for number in range(len(file) - 1)]
    columns = [np.array(column) for column in run.history.values()]
    # The last member holds the losses since the last report.
    assert_identical(arrays + columns, members[:-1])
    assert (run.state.step, run.history["step"]) == (6, [3, 6])
    assert run.history["seconds"][-1] == run.state.seconds


def test_the_model_and_the_optimizer_come_back():
    run = psd.load(FOLDER / "run.npz")
    assert list(run.state.optimizer.slots["weight"]) == ["momentum", "square", "sketch"]
    assert (run.model, run.state.chains.shape) == (models.RBM(12, 9, 2), (7, 9))
    assert run.optimizer == optim.adamspectral(optim.LinearDecay(0.05, 12), 0.9, 0.99, 0.1, rank=2)


@pytest.mark.parametrize("name", CALLS)
def test_the_same_call_goes_on_to_its_old_length(path, name):
    half = copied(name, path)
    run = fit(name, checkpoint=path)
    optimizer = CALLS[name][1].get("optimizer", half.optimizer)
    by_hand = fit(name, params=half.params, state=half.state, optimizer=optimizer, steps=4)
    assert_identical((run.params, run.state), (by_hand.params, by_hand.state))
    assert run.history["loss"] == half.history["loss"] + by_hand.history["loss"]
    assert_identical(psd.load(path).params, run.params)


def test_it_ends_where_the_release_that_wrote_it_did(path):
    copied("own_geometry", path)
    assert fit("own_geometry", checkpoint=path).history["loss"][-1] == pytest.approx(1177.267852)


@pytest.mark.parametrize("name", ["default_rbm", "default_network", "default_function"])
def test_it_trains_for_longer_with_todays_default(path, name):
    half = copied(name, path)
    run = fit(name, params=half.params, state=half.state, steps=200, checkpoint=path)
    assert run.state.step == 206
    assert run.history["loss"][-1] < 0.9 * half.history["loss"][-1]
    first = fit(name, params=half.params, state=half.state, steps=1)
    for moved, before in zip(arrays_in(first.params), arrays_in(half.params), strict=True):
        # A function's first step is a line search, which may go far.
        assert_close(1 + moved, 1 + before, 2 if name == "default_function" else 0.5)


def test_changed_code_is_still_refused(path):
    def doubled(params, batch, rng):
        loss, grads = least_squares(params, batch, rng)
        return 2 * loss, grads

    copied("own_geometry", path)
    assert_refused(path, lambda: fit("own_geometry", doubled, X, Y, checkpoint=path), "own code")
