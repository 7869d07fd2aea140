import numpy as np
import pytest

from psd.datasets import load_cifar10

NAMES = [*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"]


@pytest.fixture
def folder(tmp_path):
    """Two records a file, black but for a green pixel in row 2, column 5."""
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    for label, name in enumerate(NAMES):
        record = bytearray(3073)
        record[0], record[1 + 1024 + 2 * 32 + 5] = label, 255
        (folder / name).write_bytes(2 * record)
    return folder


def test_planes_become_channels(folder):
    data, expected = load_cifar10(folder.parent), np.zeros((10, 32, 32, 3), np.float32)
    expected[:, 2, 5, 1] = 1
    np.testing.assert_array_equal(data.x_train, expected, strict=True)
    assert data.x_train.flags.c_contiguous
    assert data.y_train.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert data.y_test.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has 0 bytes"),
        (bytes(6145), "has 6,145 bytes"),
        (bytes(3073), "fewer records"),
        (b"a" * 6146, "the label 97"),
    ],
    ids=["empty", "cut", "cut between records", "foreign"],
)
def test_damage_is_named(folder, content, cause):
    (folder / NAMES[2]).write_bytes(content)
    with pytest.raises(ValueError, match=f"{NAMES[2]} .*{cause}"):
        load_cifar10(folder)


def test_a_missing_batch_is_named(folder):
    (folder / NAMES[3]).unlink()
    with pytest.raises(FileNotFoundError, match=f"{NAMES[3]} is missing"):
        load_cifar10(folder)
