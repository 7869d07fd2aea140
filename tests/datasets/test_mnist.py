import gzip

import numpy as np
import pytest

from psd.datasets import load_fashion_mnist, load_mnist
from tests.datasets.formats import IMAGES, LABELS, PIXELS, idx, little_memory
from tests.datasets.formats import write_mnist as write


@pytest.mark.parametrize("joint", "-.")
@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_reads_every_spelling(tmp_path, joint, suffix, pack):
    data = load_mnist(write(tmp_path, joint, suffix, pack))
    expected = (PIXELS[..., None] / 255).astype(np.float32)
    np.testing.assert_array_equal(data.x_train, expected[:3], strict=True)
    np.testing.assert_array_equal(data.x_test, expected[3:], strict=True)
    np.testing.assert_array_equal(data.y_train, np.int64([3, 0, 9]), strict=True)
    assert data.y_test.tolist() == [1, 2]


def test_path_is_the_folder_a_file_or_the_folder_above(tmp_path):
    folder = write(tmp_path / "mnist")
    for path in (folder, folder / LABELS, str(tmp_path)):
        assert load_mnist(path).y_test.tolist() == [1, 2]


def test_fashion_is_not_taken_for_mnist(tmp_path):
    write(tmp_path / "mnist")
    with pytest.raises(FileNotFoundError, match=f"{IMAGES} is not in .*fashion-mnist"):
        load_fashion_mnist(tmp_path)
    write(tmp_path)
    write(tmp_path / "fashion-mnist", labels=(7,) * 5)
    assert load_fashion_mnist(tmp_path).y_test.tolist() == [7, 7]


def test_bad_paths(tmp_path):
    (write(tmp_path) / LABELS).rename(tmp_path / "other")
    with pytest.raises(FileNotFoundError, match=f"{LABELS} is missing"):
        load_mnist(tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        load_mnist(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="other is not one of"):
        load_mnist(tmp_path / "other")
    with pytest.raises(TypeError, match="path must be"):
        load_mnist(3)


GOOD = idx(PIXELS[:3])
PACKED = gzip.compress(GOOD)
DAMAGE = {
    "it has only 0 bytes": (IMAGES, b""),
    "promises 2,352 bytes, and it holds 2,351": (IMAGES, GOOD[:-1]),
    "and it holds 2,353": (IMAGES, GOOD + b"\0"),
    "a gzip file: Compressed file ended": (IMAGES, PACKED[:-20]),
    "a gzip file: CRC check failed": (IMAGES, PACKED[:-8] + bytes(4) + PACKED[-4:]),
    "not an IDX file of 3": (IMAGES, b"<html>Not found</html>"),
    "not an IDX file of 1": (LABELS, GOOD),
    "is empty": (IMAGES, idx(PIXELS[:0])),
    "28 x 27": (IMAGES, idx(PIXELS[:3, :, 1:])),
    "holds 2 labels": (LABELS, idx([1, 2])),
    "the label 10": (LABELS, idx([1, 10, 2])),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(tmp_path, cause):
    name, content = DAMAGE[cause]
    (write(tmp_path) / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} .*{cause}"):
        load_mnist(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shape", [(10**6, 28, 28), (2**32 - 1,) * 3])
def test_a_header_allocates_nothing(tmp_path, pack, shape):
    (write(tmp_path) / IMAGES).write_bytes(pack(idx(PIXELS, shape)))
    with little_memory(), pytest.raises(ValueError, match="its header promises"):
        load_mnist(tmp_path)


def test_a_gzip_file_of_several_members_is_read(tmp_path):
    (write(tmp_path) / IMAGES).write_bytes(gzip.compress(GOOD[:99]) + gzip.compress(GOOD[99:]))
    np.testing.assert_array_equal(np.rint(255 * load_mnist(tmp_path).x_train[..., 0]), PIXELS[:3])
