"""Counting, for each row of class numbers, the rows that are close to it."""

import numpy as np

from .dispatch import cpu_kernels

# The pairs of words in one pass. This bounds the memory, and how long Ctrl-C has to wait.
_KERNEL_PAIRS, _PORTABLE_PAIRS = 2**30, 2**20


def count_neighbours(classes: np.ndarray, distance: int) -> np.ndarray:
    """How many rows differ from each at no more than ``distance`` sites, itself included."""
    planes, counts = _bit_planes(classes), np.empty(len(classes))
    cpu, words = cpu_kernels(counts), planes[..., 0].size
    height = max(_KERNEL_PAIRS // words, 1024) if cpu else max(_PORTABLE_PAIRS // words, 1)
    count = cpu.count_neighbours if cpu else _count
    for start in range(0, len(planes), height):
        counts[start : start + height] = count(planes[start : start + height], planes, distance)
    return counts


def _bit_planes(classes: np.ndarray) -> np.ndarray:
    """Shape (rows, words, bits). A word holds one bit of the classes of each of 32 sites."""
    (rows, sites), top = classes.shape, max(int(classes.max()), 1)
    padded = np.zeros((rows, sites + -sites % 32), np.min_scalar_type(top))
    padded[:, :sites] = classes
    bits = [np.packbits(padded & (1 << bit), axis=1) for bit in range(top.bit_length())]
    return np.stack([plane.view(np.uint32) for plane in bits], axis=-1)


def _count(some: np.ndarray, every: np.ndarray, distance: int) -> np.ndarray:
    differs = np.zeros((len(some), *every.shape[:2]), np.uint32)
    for bit in range(every.shape[2]):
        differs |= some[:, None, :, bit] ^ every[..., bit]
    return np.count_nonzero(np.bitwise_count(differs).sum(axis=2) <= distance, axis=1)
