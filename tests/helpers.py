"""Moving trees of arrays between back ends, comparing them, and plain float64 references."""

import collections

import numpy as np

from psd import _kernels


def map_arrays(function, tree):
    """Apply a function to the arrays in nested dicts, lists and tuples."""
    if isinstance(tree, dict):
        return {key: map_arrays(function, child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([map_arrays(function, child) for child in tree])
    return function(tree) if hasattr(tree, "shape") else tree


def arrays_in(tree):
    found = []
    map_arrays(found.append, tree)
    return found


def _on_host(array):
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    return array.get() if hasattr(array, "get") else np.from_dlpack(array)


def to_numpy(tree):
    return map_arrays(_on_host, tree)


def to_xp(xp, tree, dtype=None):
    """Copies of a tree's NumPy arrays in the given back end. ``dtype`` is NumPy's."""
    return map_arrays(lambda array: xp.asarray(np.array(array, dtype)), tree)


def relative_error(actual, expected):
    """In the Frobenius norm; absolute where ``expected`` is zero."""
    actual, expected = np.asarray(to_numpy(actual)), np.asarray(to_numpy(expected))
    assert actual.shape == expected.shape
    expected = expected.astype(np.result_type(expected, np.float64))
    unit = np.abs(expected).max(initial=0) or 1.0
    return np.linalg.norm((actual - expected) / unit) / (np.linalg.norm(expected / unit) or 1.0)


def assert_close(actual, expected, tolerance):
    """Every entry is within ``tolerance`` times the largest expected magnitude."""
    actual, expected = np.asarray(to_numpy(actual)), np.asarray(to_numpy(expected))
    assert actual.shape == expected.shape
    bound = tolerance * float(np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False)


def assert_identical(actual, expected):
    """Two trees hold the same arrays, bit for bit."""
    pairs = list(zip(arrays_in(to_numpy(actual)), arrays_in(to_numpy(expected)), strict=True))
    assert pairs
    for one, other in pairs:
        np.testing.assert_array_equal(one, other, strict=True)


def with_spectrum(shape, values, seed=0):
    """A float64 matrix with the given singular values and random singular vectors."""
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.standard_normal((side, len(values))))[0] for side in shape)
    return left * values @ right.T


def svd_sharp(x, rank=None):
    """Algorithm 3 by a float64 SVD, over the first ``rank`` singular values."""
    left, values, right = np.linalg.svd(x.astype(np.result_type(x, float)), full_matrices=False)
    return values[:rank].sum() * left[:, :rank] @ right[:rank]


def algorithm_5(x, rank):
    """The approximate sharp operator, with an exact truncated SVD."""
    left, values, right = np.linalg.svd(x.astype(float), full_matrices=False)
    return values[:rank].sum() * (left * np.minimum(values / values[rank], 1)) @ right


def quality(x, direction):
    """The decrease along a direction of unit spectral norm."""
    direction = to_numpy(direction).astype(float)
    return np.sum(x * direction) / np.linalg.norm(direction, 2)


def _read_only(x, folder):
    x = x.copy()
    x.flags.writeable = False
    return x


def _memory_mapped(x, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, x)
    return np.load(path, mmap_mode="r")


# Each takes a NumPy array and a temporary folder, and returns the same values laid out otherwise.
LAYOUTS = {
    "transposed": lambda x, folder: x.T.copy().T,
    "fortran": lambda x, folder: np.array(x, order="F"),
    "strided": lambda x, folder: np.repeat(x, 2, axis=-1)[..., ::2],
    "row_strided": lambda x, folder: np.repeat(x, 2, axis=0)[::2],
    "reversed": lambda x, folder: np.flip(np.flip(x).copy()),
    "byte_swapped": lambda x, folder: x.astype(x.dtype.newbyteorder()),
    "read_only": _read_only,
    "memory_mapped": _memory_mapped,
}


Moments = collections.namedtuple("Moments", "momentum square unit", defaults=[None] * 3)


def diagonal_step(param, gradient, moments, *coefficients):
    """That kernel for one parameter: its new value, its new moments and its peak."""
    kept = tuple(x is not None for x in moments[:2])
    old = [param, *(x for x in moments if x is not None)]
    (moved, *new), peaks = _kernels.diagonal_step([gradient], old, kept, *coefficients)
    moments = Moments(*(new.pop(0) if is_kept else None for is_kept in kept))
    return moved, moments, param.dtype.type(peaks[0]) if type(peaks[0]) is float else peaks[0]
