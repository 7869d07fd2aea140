import pytest

from tests.conftest import why_no_gpu
from tests.cuda import emulator


@pytest.fixture(scope="module")
def cupy():
    """CuPy if there is a GPU, and otherwise the stand-in that runs the kernels on the host."""
    if not why_no_gpu():
        yield pytest.importorskip("cupy")
    elif emulator.raw.COMPILER is None:
        pytest.skip("there is no GPU, and no C++ compiler to stand in for one")
    else:
        with emulator.installed() as stand_in:
            yield stand_in


@pytest.fixture
def emulated(cupy):
    """The stand-in's controls and counters, for what a real GPU does not show."""
    if cupy.ndarray is not emulator.arrays.ndarray:
        pytest.skip("looks inside the stand-in for CuPy")
    emulator.arrays.counts.clear()
    return emulator
