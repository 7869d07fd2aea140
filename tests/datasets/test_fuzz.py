"""Damaged files are read or refused by name: no other error, warning, hang or large allocation."""

import gzip
import io
import os
import random

import numpy as np
import pytest

from psd._cli._files import read_npy, read_npz
from psd.datasets import load_cifar10, load_mnist
from tests.datasets import formats

ROUNDS = int(os.environ.get("PSD_FUZZ_ROUNDS", 60))


def damaged(content, generator):
    """With a few changes, most of them in the headers at the ends."""
    content = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        at = int(len(content) * generator.random() ** generator.choice([1, 4, 0.1]))
        noise = generator.choice([generator.randbytes(4), b"\xff" * 4, bytes(4), b"7777"])
        lost, gained = generator.choice([(1, 1), (1, 1), (4, 4), (1, 0), (0, 1), (len(content), 0)])
        content[at : at + lost] = noise[:gained]
    return bytes(content)


def saved(save):
    save(buffer := io.BytesIO(), np.arange(12.0).reshape(3, 4))
    return buffer.getvalue()


def from_npz(file):
    return [read_npz(file, None).x]


def from_npy(file):
    return [read_npy(file, None).x]


IDX, TAR = formats.idx(formats.PIXELS[:3]), formats.tar(formats.batches())
# The file's name and contents, its reader, its damage, and whether it has a checksum.
CASES = {
    "idx": (formats.IMAGES, IDX, load_mnist, damaged, False),
    "idx labels": (formats.LABELS, formats.idx([3, 0, 9]), load_mnist, damaged, False),
    "gzipped idx": (formats.IMAGES, gzip.compress(IDX, mtime=0), load_mnist, damaged, True),
    "idx, then gzip": (
        formats.IMAGES,
        IDX,
        load_mnist,
        lambda *a: gzip.compress(damaged(*a)),
        False,
    ),
    "batch": (formats.BATCHES[0], bytes(6146), load_cifar10, damaged, False),
    "tar": ("a.tar", TAR, load_cifar10, damaged, False),
    "gzipped tar": ("a.tar.gz", gzip.compress(TAR, mtime=0), load_cifar10, damaged, True),
    "npy": ("a.npy", saved(np.save), from_npy, damaged, False),
    "npz": ("a.npz", saved(np.savez_compressed), from_npz, damaged, True),
}


@pytest.mark.parametrize("case", CASES)
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, case):
    name, content, read, damage, has_checksum = CASES[case]
    for batch, records in formats.batches().items():
        (tmp_path / batch).write_bytes(records)
    (file := formats.write_mnist(tmp_path) / name).write_bytes(content)
    expected, generator, refusals = read(file), random.Random(0), []
    for _ in range(ROUNDS):
        file.write_bytes(damage(content, generator))
        with formats.little_memory():
            try:
                result = read(file)
            except ValueError as error:
                refusals.append(str(error))
            else:
                assert not has_checksum or all(map(np.array_equal, result, expected))
    assert len(refusals) > ROUNDS / 4
    assert [message for message in refusals if name not in message] == []
