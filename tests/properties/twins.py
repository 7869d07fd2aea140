"""Running a compiled kernel in hostile conditions, beside its portable definition."""

import contextlib
import itertools
from unittest import mock

import array_api_strict
import numpy as np
from hypothesis import strategies as st

from psd._kernels import cpu
from psd._kernels.cpu import team
from tests.helpers import arrays_in, assert_close, assert_identical, map_arrays, to_numpy, to_xp
from tests.properties.drawing import NATIVE, laid_out

_empty = np.empty


def layout_lists(names=NATIVE):
    """Layouts for a kernel's arrays to take in turn."""
    return st.lists(st.sampled_from(names), min_size=1, max_size=3)


def _full_of_nans(*args, **options):
    array = _empty(*args, **options)
    if array.dtype.kind in "fiu":
        array.ravel("K").view(np.uint8).fill(255)
    return array


@contextlib.contextmanager
def hostile(threads):
    """Fresh memory holds NaN, and this many threads share even the smallest job."""
    try:
        with (
            mock.patch.object(np, "empty", _full_of_nans),
            mock.patch.multiple(team, allowed_threads=lambda: threads, _SMALL_WORK=-1),
        ):
            team._team.wake()
            yield
    finally:
        team._team.wake()


def compiled(kernel, function, arguments, layouts):
    """The result, once it is seen to come from ``kernel``, purely, and on any number of threads."""
    turns, results = itertools.cycle(layouts), []
    given = map_arrays(lambda x: laid_out(x.copy(), next(turns)), arguments)
    for threads in 1, 3:
        with hostile(threads), mock.patch.object(cpu, kernel, wraps=getattr(cpu, kernel)) as spy:
            results.append(function(*given))
        assert spy.called, f"{kernel} was not reached"
    assert_identical(*results)
    assert_identical(given, arguments)
    return results[0]


def portable(function, arguments):
    return to_numpy(function(*to_xp(array_api_strict, arguments)))


def assert_twins(kernel, function, arguments, layouts, tolerance):
    """Each array of the result is within ``tolerance`` of the portable definition's."""
    found, expected = compiled(kernel, function, arguments, layouts), portable(function, arguments)
    for one, other in zip(arrays_in(found), arrays_in(expected), strict=True):
        assert one.dtype == other.dtype
        assert_close(one, other, tolerance)
