"""Small files in the data sets' formats."""

import contextlib
import io
import struct
import tarfile
import tracemalloc

import numpy as np

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PIXELS = np.random.default_rng(0).integers(256, size=(5, 28, 28), dtype=np.uint8)
BATCHES = [*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"]


def idx(array, shape=None):
    array = np.asarray(array, np.uint8)
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *(shape or array.shape))
    return header + array.tobytes()


def write_mnist(folder, joint="-", suffix="", pack=bytes, labels=(3, 0, 9, 1, 2)):
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in (("train", slice(3)), ("t10k", slice(3, 5))):
        (folder / f"{part}-images{joint}idx3-ubyte{suffix}").write_bytes(pack(idx(PIXELS[rows])))
        (folder / f"{part}-labels{joint}idx1-ubyte{suffix}").write_bytes(pack(idx(labels[rows])))
    return folder


def batches():
    """Two records a file, black but for a green pixel in row 2, column 5."""
    pixels = bytearray(3072)
    pixels[1024 + 2 * 32 + 5] = 255
    return {name: 2 * (bytes([label]) + pixels) for label, name in enumerate(BATCHES)}


def tar_header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def tar(files, folder="cifar-10-batches-bin/"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(folder + name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()
