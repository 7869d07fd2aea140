"""The CUDA source as one program, and the signatures of its kernels."""

import functools
import re
from importlib import resources
from typing import NamedTuple

THREADS = 256
WIDE_THREADS = 512  # of a kernel that runs as one block
# Several times what a large GPU holds at once. Fixed, so that no sum depends on the GPU.
MAX_BLOCKS = 4096
# The parameters that one launch of `diagonal_step` moves. A kernel's arguments may take 4 KiB.
TABLE_ROWS = 48
# The arrays that one launch of `concatenate` joins.
PARTS = 240
TILE_ROWS, TILE_COLUMNS = 64, 128
# Every GPU gives a block 48 KiB; the rest is for reductions.
SHARED_DOUBLES = 6000

# The kernels know all those too.
_CONSTANTS = {name: value for name, value in globals().items() if name.isupper()}
# Each may use what the earlier ones define.
_FILES = (
    "common",
    "formulas",
    "steps",
    "units",
    "chains",
    "small",
    "thin",
    "lanczos",
    "spectrum",
    "windows",
    "layers",
)
_KERNEL = re.compile(r"__global__ void __launch_bounds__\((\w+)(?:, 1)?\)\s+(\w+)\(([^)]*)\)")

OPTIONS = ("--std=c++17",)
C_TYPES = {"f": "float", "d": "double"}


class Signature(NamedTuple):
    """What a kernel's declaration says."""

    threads: int
    parameters: tuple[tuple[str, str], ...]  # the C++ type and the name of each


@functools.cache
def source() -> str:
    """All the files, after the constants that they share with Python."""
    lines = [f"constexpr int {name} = {value};" for name, value in _CONSTANTS.items()]
    for name in _FILES:
        text = resources.files(__package__).joinpath(f"{name}.cu").read_text(encoding="utf-8")
        lines += [f'#line 1 "{name}.cu"', text]
    return "\n".join(lines)


@functools.cache
def signatures() -> dict[str, Signature]:
    """Read from the source, so that no second list can disagree with it."""
    return {
        name: Signature(
            _CONSTANTS[threads], tuple(re.findall(r"\s*([^,]+?)\s+(\w+)\s*(?:,|$)", parameters))
        )
        for threads, name, parameters in _KERNEL.findall(source())
    }


def instances(dtype_char: str) -> dict[str, str]:
    """Each kernel's name in C++, for float32 (``"f"``) or float64 (``"d"``)."""
    return {name: f"{name}<{C_TYPES[dtype_char]}>" for name in signatures()}
