import io
import struct
import zipfile

import numpy as np
import pytest

from psd.datasets._npy import npz_names, read_npy, read_npz
from tests.datasets.formats import little_memory

ARRAY = np.arange(12).reshape(3, 4)


def npy(shape, entries=bytes(16), descr="<f8"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue() + entries


def write_npz(path, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", content)
    return path


@pytest.mark.parametrize(
    "array", [ARRAY, ARRAY.T, ARRAY.astype(">f4"), ARRAY > 3, ARRAY.astype(str), np.ones(5000)]
)
def test_what_numpy_saves_is_read(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read_npy(tmp_path / "a.npy"), array, strict=True)
    for save in np.savez, np.savez_compressed:
        save(tmp_path / "a.npz", x=array, y=[1])
        assert npz_names(tmp_path / "a.npz") == ["x", "y"]
        np.testing.assert_array_equal(read_npz(tmp_path / "a.npz", "x"), array, strict=True)


DAMAGE = {
    "promises 8,000,000,000 bytes, and it holds 16": npy((10**9,)),
    "holds more than the 8 bytes": npy((1,)),
    "is empty": npy((0, 10**18)),
    r"shape \(-1, -2\)": npy((-1, -2)),
    "holds complex128": npy((1,), descr="<c16"),
    "pickles are never opened": npy((2,), descr="|O"),
    "not a plain array": b"\x93NUMPY\x02\x00" + struct.pack("<I", 2**32 - 1),
    "truncated or not": b"a,b\n1,2\n",
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_allocates_nothing(tmp_path, cause):
    (tmp_path / "a.npy").write_bytes(DAMAGE[cause])
    with little_memory(), pytest.raises(ValueError, match=rf"a\.npy .*{cause}"):
        read_npy(tmp_path / "a.npy")
    with little_memory(), pytest.raises(ValueError, match=rf"^'x' in .*a\.npz .*{cause}"):
        read_npz(write_npz(tmp_path / "a.npz", DAMAGE[cause]), "x")


def test_a_zip_directory_that_backs_a_false_header_allocates_nothing(tmp_path):
    archive = bytearray(write_npz(tmp_path / "a.npz", npy((10**8,))).read_bytes())
    struct.pack_into("<I", archive, archive.rindex(b"PK\1\2") + 24, 128 + 8 * 10**8)
    (tmp_path / "a.npz").write_bytes(archive)
    with little_memory(), pytest.raises(ValueError, match="truncated"):
        read_npz(tmp_path / "a.npz", "x")
