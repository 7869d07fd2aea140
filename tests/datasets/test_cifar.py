import gzip
import tarfile

import numpy as np
import pytest

from psd.datasets import load_cifar10
from tests.datasets.formats import BATCHES, batches, little_memory, tar, tar_header

ARCHIVE = "cifar-10-binary.tar.gz"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    for name, content in batches().items():
        (folder / name).write_bytes(content)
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
        (bytes(3073), "same number of records"),
        (b"a" * 6146, "the label 97"),
    ],
    ids=["empty", "cut", "cut between records", "foreign"],
)
def test_damage_is_named(folder, content, cause):
    (folder / BATCHES[2]).write_bytes(content)
    with pytest.raises(ValueError, match=f"{BATCHES[2]} .*{cause}"):
        load_cifar10(folder)


def test_a_missing_batch_is_named(folder):
    (folder / BATCHES[3]).unlink()
    with pytest.raises(FileNotFoundError, match=f"{BATCHES[3]} is missing"):
        load_cifar10(folder)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("inside", ["cifar-10-batches-bin/", "", "../../"])
def test_an_archive_gives_what_its_folder_does(folder, pack, inside):
    files = dict(reversed(batches().items())) | {"readme.html": b"<p>", "._test_batch.bin": b"?"}
    (elsewhere := folder / "elsewhere").mkdir()
    (elsewhere / ARCHIVE).write_bytes(pack(tar(files, inside)))
    before = set(folder.parent.rglob("*"))
    for path in elsewhere, elsewhere / ARCHIVE:
        for ours, expected in zip(load_cifar10(path), load_cifar10(folder), strict=True):
            np.testing.assert_array_equal(ours, expected, strict=True)
    assert set(folder.parent.rglob("*")) == before


WHOLE = tar(batches())
PACKED = gzip.compress(WHOLE)
DAMAGE = {
    "a tar archive: truncated header": b"<html>Not found</html>",
    "a tar archive: unexpected end": WHOLE[:9000],
    "a gzip file: Compressed file ended": PACKED[:-5],
    "a gzip file: CRC check failed": PACKED[:-8] + bytes(4) + PACKED[-4:],
    "lacks test_batch.bin": tar({name: bytes(3073) for name in BATCHES[:5]}),
    "same number of records": tar(batches() | {BATCHES[1]: bytes(3073)}),
    "Python version": tar({"data_batch_1": b"."}, "cifar-10-batches-py/"),
    "end of data": tar_header(BATCHES[0], 10**15) + bytes(1000),
    "lacks data_batch_1.bin": tar_header(BATCHES[0], 0, tarfile.SYMTYPE) + bytes(1024),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_to_an_archive_is_named_and_allocates_nothing(tmp_path, cause):
    (tmp_path / ARCHIVE).write_bytes(DAMAGE[cause])
    with little_memory(), pytest.raises(ValueError, match=f"{ARCHIVE} .*{cause}"):
        load_cifar10(tmp_path)


def test_the_python_version_is_named(tmp_path):
    (tmp_path / "cifar-10-batches-py").mkdir()
    with pytest.raises(FileNotFoundError, match=r"use the binary version.*Python version"):
        load_cifar10(tmp_path)
