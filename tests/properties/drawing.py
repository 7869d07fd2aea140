"""What the property tests draw. Hypothesis picks shapes and seeds, and NumPy fills the arrays."""

import os

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.helpers import LAYOUTS

_SEEDED = settings(
    max_examples=int(os.environ.get("PSD_EXAMPLES", 8)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


def for_all(**strategies):
    """`hypothesis.given`, with examples that repeat from run to run."""
    return lambda test: _SEEDED(given(**strategies)(test))


def _unaligned(x, folder):
    moved = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)
    moved[...] = x
    return moved


def _among_nans(x, folder):
    """Contiguous, so a kernel reads it in place, and a read past either end shows."""
    room = np.full(x.nbytes + 512, 255, np.uint8)
    inside = np.ndarray(x.shape, x.dtype, room, offset=256)
    inside[...] = x
    return inside


_IN_MEMORY = {name: LAYOUTS[name] for name in LAYOUTS if name != "memory_mapped"}
_IN_MEMORY |= {"unaligned": _unaligned, "among_nans": _among_nans}
IN_PLACE = ["among_nans", "fortran", "read_only", "unaligned"]
NATIVE = [*IN_PLACE, "strided", "row_strided", "reversed"]


def laid_out(x, layout):
    return _IN_MEMORY[layout](x, None) if x.ndim else x


dtypes = st.sampled_from([np.float32, np.float64])
rngs = st.integers(0, 2**32).map(np.random.default_rng)
keys = st.integers(0, 2**64 - 1)
layouts = st.sampled_from([*NATIVE, "byte_swapped"])


def sizes(low, high):
    """As often as not, within one of a power of two, where vectors and blocks end."""
    edges = [n for k in range(20) for n in (2**k - 1, 2**k, 2**k + 1) if low <= n <= high]
    return st.sampled_from(edges or [low]) | st.integers(low, high)


def normal(rng, dtype, *shape):
    return rng.standard_normal(shape).astype(dtype)


def eps(dtype):
    return float(np.finfo(dtype).eps)
