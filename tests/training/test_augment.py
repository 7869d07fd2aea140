import numpy as np
import pytest

import psd
from psd.datasets import FlipAndShift
from tests.helpers import assert_identical
from tests.training.checkpoints import MLP, X, Y, assert_refused, assert_same_run, fit, interrupted

IMAGES = np.random.default_rng(0).random((400, 5, 7, 3), np.float32)


def noisy(batch, rng):
    return batch[0] * rng.uniform(0.5, 1, batch[0].shape), *batch[1:]


@pytest.mark.parametrize(("shift", "flip"), [(0, True), (1, False), (2, True)])
def test_flip_and_shift_gives_every_crop_of_the_padded_image_and_no_other(xp, shift, flip):
    labels = xp.arange(400)
    moved, same = FlipAndShift(shift, flip)((xp.asarray(IMAGES), labels), np.random.default_rng(1))
    assert same is labels
    offsets = range(2 * shift + 1)
    kinds = [(y, x, way) for y in offsets for x in offsets for way in (1, -1)[: 1 + flip]]
    padded = np.pad(IMAGES, [(0, 0), (shift, shift), (shift, shift), (0, 0)], "reflect")
    crops = np.array([padded[:, y : y + 5, x : x + 7][:, :, ::way] for y, x, way in kinds])
    matches = (crops == psd.to_device(moved, "cpu")).all(axis=(2, 3, 4))
    assert matches.any(axis=0).all()
    assert matches.any(axis=1).all()


def test_flip_and_shift_takes_grey_and_tiny_images_and_refuses_flat_rows():
    rng, grey = np.random.default_rng(0), np.arange(6, dtype=np.uint8).reshape(6, 1, 1)
    assert_identical(FlipAndShift(3)((grey,), rng), (grey,))
    with pytest.raises(ValueError, match=r"height, width.*not \(7, 12\)"):
        fit("mlp", augment=FlipAndShift())


def test_training_is_on_the_changed_batch_and_validation_is_not():
    def relabelled(batch, rng):
        return batch[0], (batch[1] + 1) % 3

    actual, expected = fit("mlp", augment=relabelled), fit("mlp", MLP, X, (Y + 1) % 3)
    assert_same_run(actual, expected)


@pytest.mark.parametrize("batch_size", [7, None])
def test_each_step_has_new_noise_and_a_copy_to_write_to(batch_size):
    x, draws = X.copy(), []

    def in_place(batch, rng):
        draws.append(rng.random())
        batch[0][:] = 0
        return batch

    fit("mlp", MLP, x, Y, augment=in_place, batch_size=batch_size)
    assert len(set(draws)) == len(draws) == 10
    assert_identical(x, X)


@pytest.mark.parametrize(
    ("augment", "error", "message"),
    [
        (lambda batch, rng: batch[0], TypeError, "tuple of 2"),
        (lambda batch, rng: (batch[0][:, :5], batch[1]), ValueError, "augment: x must have shape"),
        (lambda batch, rng: (batch[0], batch[1] - 1), ValueError, "augment: "),
        (lambda batch, rng: (batch[0][:1], batch[1]), ValueError, "as many each"),
        (FlipAndShift, TypeError, r"FlipAndShift\(\)"),
        (True, TypeError, "must be a function"),
    ],
)
def test_a_wrong_augment_is_named(augment, error, message):
    with pytest.raises(error, match=message):
        fit("mlp", augment=augment)


def test_a_later_batch_is_checked_too():
    def late(batch, rng):
        return batch[0], batch[1] + (rng.random() < 0.1)

    with pytest.raises(ValueError, match="augment: "):
        fit("mlp", augment=late, steps=100)


def test_the_start_and_the_statistics_suit_rows_that_augment_has_rescaled():
    x, y, x_test, y_test = psd.datasets.load_digits()
    net = psd.models.ResNet((8, 8, 1), channels=[16, 32], classes=10)
    run = psd.fit(net, 255 * x, y, steps=60, augment=lambda batch, rng: (batch[0] / 255, batch[1]))
    assert net.evaluate(run.params, x_test, y_test)["accuracy"] > 0.8


def test_a_first_batch_without_weight_is_not_blamed_on_augment():
    weights = 1.0 * (np.arange(23) > 6)
    run = fit("mlp", augment=noisy, sample_weight=weights, sampling="sequential")
    assert run.state.step == 10


@pytest.mark.parametrize("name", ["mlp", "rbm", "function"])
def test_a_run_resumes_exactly_and_only_with_the_same_augment(tmp_path, name):
    interrupted(name, path := tmp_path / "run.npz", augment=noisy)
    for other in None, lambda batch, rng: (batch[0] / 2, *batch[1:]):
        assert_refused(path, lambda: fit(name, checkpoint=path, augment=other), "augment|own code")  # noqa: B023
    assert_same_run(fit(name, checkpoint=path, augment=noisy), fit(name, augment=noisy))


def test_a_checkpoint_knows_the_settings_of_flip_and_shift(tmp_path):
    def train(shift):
        fit("mlp", MLP, X.reshape(23, 3, 4), Y, checkpoint=path, augment=FlipAndShift(shift))

    path = tmp_path / "run.npz"
    train(1)
    assert_refused(path, lambda: train(2), "augment.shift is 1 in the file, but 2 here")
