"""An array that lives on the host, but is as strict as CuPy's and counts what a GPU would pay."""

import collections
import functools
import operator
import weakref
from types import SimpleNamespace

import numpy as np

# "reads" make the host wait; "uploads" are copies to the device; "launches" are kernels.
counts = collections.Counter()
allocations = weakref.WeakValueDictionary()  # by address
_GUARD_BYTES = 256


class Device:
    def __init__(self, device=None):
        self.id = 0 if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


def unwrap(value):
    if isinstance(value, ndarray):
        return value.host
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(unwrap, value)) if type(value) in (list, tuple) else value


def wrap(value):
    """Where NumPy gives a scalar, CuPy gives an array of no axes."""
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    return tuple(map(wrap, value)) if isinstance(value, tuple | list) else value


def on_device(function, launches=1):
    """NumPy's function, on these arrays alone and with no warnings."""

    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        if "device" in kwargs:
            raise TypeError("CuPy's functions take no device")
        counts["launches"] += launches
        with np.errstate(all="ignore"):
            return wrap(function(*unwrap(args), **{k: unwrap(v) for k, v in kwargs.items()}))

    return wrapped


def _reading(function):
    def read(self, *args):
        counts["reads"] += 1
        return function(self.host, *args)

    return read


def _in_place(function):
    def change(self, other):
        function(self, other)
        return self

    return change


def _index(key):
    keys = key if isinstance(key, tuple) else (key,)
    keys = tuple(part.host if isinstance(part, ndarray) else part for part in keys)
    # The size of what a mask selects must be known on the host.
    counts["reads"] += any(getattr(part, "dtype", None) == np.bool_ for part in keys)
    return keys


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None
    __hash__ = None
    device = Device()

    def __init__(self, host, dtype=None):
        """From NumPy's array or, as in CuPy, from a shape and a dtype."""
        self.host = host if dtype is None else _guarded(host, dtype)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    @property
    def data(self):
        memory = self.host
        while isinstance(memory.base, np.ndarray):
            memory = memory.base
        return SimpleNamespace(ptr=self.host.ctypes.data, device_id=self.device.id, mem=memory)

    @property
    def flags(self):
        flags = self.host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def __len__(self):
        return len(self.host)

    def __getitem__(self, key):
        return wrap(self.host[_index(key)])

    def __setitem__(self, key, value):
        counts["launches"] += 1
        self.host[_index(key)] = unwrap(value)

    def ravel(self):
        """Unlike NumPy's, it may be a view with a stride."""
        return self.reshape(-1)

    __bool__, __int__, __float__ = _reading(bool), _reading(int), _reading(float)
    get, item = _reading(np.ndarray.copy), _reading(np.ndarray.item)
    __repr__, __format__ = _reading(repr), _reading(format)
    tolist = _reading(np.ndarray.tolist)
    reshape = on_device(np.ndarray.reshape, launches=0)
    view = on_device(np.ndarray.view, launches=0)
    T = property(on_device(np.transpose, launches=0))
    mT = property(on_device(np.matrix_transpose, launches=0))


for name in "shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides":
    setattr(ndarray, name, property(operator.attrgetter(f"host.{name}")))
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_OPERATORS = "lt le gt ge eq ne neg abs invert"
_METHODS = "all any astype conj copy max mean min sum take"
for name in (
    *(f"__{side}{binary}__" for binary in _BINARY.split() for side in ("", "r")),
    *(f"__{other}__" for other in _OTHER_OPERATORS.split()),
    *_METHODS.split(),
):
    setattr(ndarray, name, on_device(getattr(np.ndarray, name)))
for name in (f"__i{binary}__" for binary in _BINARY.split()):
    setattr(ndarray, name, _in_place(on_device(getattr(np.ndarray, name))))


def _guarded(shape, dtype):
    """NaN, between guards, so that stray reads, stray writes and missing writes all show."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.full(size + 2 * _GUARD_BYTES, 0xFF, np.uint8)
    allocations[memory.ctypes.data + _GUARD_BYTES] = memory
    return memory[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).reshape(shape)


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def guards_are_intact(address):
    memory = allocations.get(address)
    return memory is None or min(memory[:_GUARD_BYTES].min(), memory[-_GUARD_BYTES:].min()) == 0xFF


def array(value, dtype=None, copy=True):
    if isinstance(value, ndarray):
        if not copy and dtype in (None, value.dtype):
            return value
        return value.astype(dtype or value.dtype)
    host = np.array(value, dtype)
    # CuPy makes a single number by a fill.
    counts["uploads" if host.ndim else "launches"] += 1
    return ndarray(host.astype(host.dtype.newbyteorder("=")))
