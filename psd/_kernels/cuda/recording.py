"""Recording what a function asks of the GPU, as straight-line code that asks for it again.

The function runs on stand-ins for its arrays and numbers, which note every call. No call can be
missed, because CuPy refuses a stand-in, and a recording refuses an array that it was not given.
"""

import enum
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import cupy
import numpy as np

from ... import _cupy
from ..._backend import Array

_ALIGNMENT = 512  # that of CuPy's own arrays
# A temporary may take this share of the workspace. Larger ones keep the GPU busy for longer than
# it takes to allocate them.
_LARGEST_SHARE = 1 / 16
_LAYOUT = "shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "flags", "device"
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
_BINARY = *_ARITHMETIC, "and", "or", "xor", "lshift", "rshift"
_OTHER_OPERATORS = "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"


class _Active(threading.local):
    recording: "Recording | None" = None


active = _Active()


class _Kind(enum.Enum):
    PURE = enum.auto()  # a view or a host value, which is the same for the same inputs
    CONTAINER = enum.auto()  # a list or dict, which a caller may change
    ALLOCATION = enum.auto()
    WORK = enum.auto()
    RELEASE = enum.auto()


class _Call(NamedTuple):
    kind: _Kind
    output: str
    function: str = ""
    inputs: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.kind is _Kind.RELEASE:
            return f"del {self.output}"
        return f"{self.output} = {self.function}({', '.join(self.inputs)})"


def is_container(x: Any) -> bool:
    """Whether to look inside. A schedule is taken whole, even if it is a named tuple."""
    return isinstance(x, (dict, tuple, list, slice)) and not callable(x)


def split(container: Any) -> tuple[Callable[..., Any], Iterable[Any]]:
    """The function that makes such a container from its items, and this one's items."""
    kind = type(container)
    if kind is slice:
        return slice, (container.start, container.stop, container.step)
    if isinstance(container, dict):
        names = tuple(container)
        return lambda *items: dict(zip(names, items, strict=True)), container.values()
    return kind if hasattr(kind, "_fields") else lambda *items: kind(items), container


def _refuse(action: str) -> NoReturn:
    raise TypeError(f"a function that is replayed must not {action}")


class Value:
    """What one variable of a recording holds this time."""

    def __init__(self, recording: "Recording", value: Any) -> None:
        self.recording, self.value, self.name = recording, value, next(recording.names)

    def __del__(self) -> None:
        # So a replay frees its memory just where the function did.
        self.recording.calls.append(_Call(_Kind.RELEASE, self.name))


class Number(Value):
    """A number that may change. What the function learns of it becomes a condition for a replay."""

    __array_ufunc__ = None

    def _apply(self, function: Callable[..., Any], *args: Any) -> Any:
        if any(isinstance(x, DeviceArray) for x in args):
            return NotImplemented
        return self.recording.compute(function, *args)

    def _pinned(self, function: Callable[[Any], Any]) -> Any:
        return self.recording.require(self.recording.compute(function, self))

    __bool__ = functools.partialmethod(_pinned, bool)
    __int__ = functools.partialmethod(_pinned, int)
    __index__ = functools.partialmethod(_pinned, operator.index)
    __float__ = functools.partialmethod(_pinned, float)
    __hash__ = functools.partialmethod(_pinned, hash)


class DeviceArray(Value, _cupy.StandIn):
    """An array of a fixed layout, whose entries cannot be read."""

    __array_ufunc__ = None
    base: "DeviceArray | None" = None  # of a view

    def _apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.recording.call(function, *args)

    @functools.cached_property
    def data(self) -> Any:
        """A view's address comes from its base's, so a replay need not make the view."""
        memory, call = self.value.data, self.recording.call
        if self.base is None:
            address = call(operator.attrgetter("data.ptr"), self)
        elif offset := memory.ptr - self.base.value.data.ptr:
            address = call(operator.add, self.base.data.ptr, offset)
        else:
            address = self.base.data.ptr
        return SimpleNamespace(ptr=address, device_id=memory.device_id)

    def __getattr__(self, name: str) -> Any:
        if name in _LAYOUT:
            return getattr(self.value, name)
        if name in ("T", "mT"):
            return self.recording.call(operator.attrgetter(name), self)
        if name.startswith("_") or not callable(method := getattr(type(self.value), name)):
            raise AttributeError(f"a recorded array has no {name}")
        return functools.partial(_array_function, method, self)

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        if any(getattr(part, "dtype", None) == np.bool_ for part in parts):
            _refuse("select by a mask")
        return _array_function(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.recording.perform(operator.setitem, self, _with_fixed_integers(index), value)

    def __bool__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("read an array")

    __float__ = __int__ = __array__ = __bool__

    def __array_namespace__(self, api_version: Any = None) -> "_Namespace":
        return _NAMESPACE


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    if is_reflected:
        return lambda self, other: self._apply(function, other, self)
    return lambda self, *other: self._apply(function, self, *other)


def _in_place(name: str) -> Callable[..., Any]:
    function = getattr(operator, f"__i{name}__")
    return lambda self, other: self.recording.perform(function, self, other) or self


for _class in Number, DeviceArray:
    for _name in _BINARY + _OTHER_OPERATORS:
        setattr(_class, f"__{_name}__", _operator(_name))
    for _name in _BINARY:
        setattr(_class, f"__r{_name}__", _operator(_name, is_reflected=True))
for _name in _BINARY:
    setattr(DeviceArray, f"__i{_name}__", _in_place(_name))


def _with_fixed_integers(tree: Any) -> Any:
    if is_container(tree):
        join, items = split(tree)
        return join(*map(_with_fixed_integers, items))
    return int(tree) if type(tree) is Number and isinstance(tree.value, int | np.integer) else tree


def _with_keywords(function: Callable[..., Any], keywords: dict[str, Any], *args: Any) -> Any:
    return function(*args, **keywords)


def _array_function(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Record one of CuPy's functions or methods. An integer may decide the shape of its result."""
    recording = active.recording or _refuse("keep an array")
    if "out" in keywords or len(args) > getattr(function, "nin", len(args)):
        _refuse("give a function its output")
    args = _with_fixed_integers((function, keywords, *args) if keywords else args)
    result = recording.call(_with_keywords if keywords else function, *args)
    return result if type(result) is DeviceArray else _refuse(f"call {function.__name__}")


class _Namespace:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._module, name)
        if isinstance(member, ModuleType):
            return _Namespace(member)
        if isinstance(member, type) or not callable(member) or name in ("finfo", "isdtype"):
            return member
        return functools.partial(_array_function, member)


_NAMESPACE = _Namespace(_cupy.namespace())


class Recording:
    """The calls of one run of a function."""

    def __init__(self) -> None:
        self.names = (f"v{number}" for number in itertools.count())
        self.constants: dict[str, Any] = {}
        self.parameters: list[str] = []
        # The work on numbers alone comes first, so a condition fails before the GPU gets any work.
        self.preamble: list[str] = []
        self.calls: list[_Call] = []

    def parameter(self, value: Any) -> Value:
        """The stand-in for the next array or number among the function's arguments."""
        stand_in = (DeviceArray if isinstance(value, cupy.ndarray) else Number)(self, value)
        self.parameters.append(stand_in.name)
        return stand_in

    def variable(self, x: Any) -> Value:
        """The variable that holds a stand-in, a constant, or a container of those."""
        if isinstance(x, Value):
            return x if x.recording is active.recording else _refuse("keep an array or a number")
        if is_container(x):
            join, items = split(x)
            kind = _Kind.CONTAINER if isinstance(x, list | dict) else _Kind.PURE
            return self._noted(*self._run(join, items), kind)
        if isinstance(x, cupy.ndarray):
            _refuse("use an array that is not among its arguments")
        return self.constant(x)

    def constant(self, value: Any) -> Value:
        """The variable for something that every replay shares."""
        constant = self._holding(value)
        self.constants[constant.name] = value
        return constant

    def _holding(self, value: Any) -> Value:
        return (DeviceArray if isinstance(value, cupy.ndarray) else Value)(self, value)

    def _run(self, function: Callable[..., Any], args: Iterable[Any]) -> tuple[Any, list[Value]]:
        variables = [*map(self.variable, (function, *args))]
        # It gets real values, and may be a user's schedule that calls psd.
        active.recording = None
        try:
            return function(*[x.value for x in variables[1:]]), variables
        finally:
            active.recording = self

    def _noted(self, result: Any, variables: list[Value], kind: _Kind) -> Any:
        output = self._holding(result)
        function, *inputs = (x.name for x in variables)
        self.calls.append(_Call(kind, output.name, function, tuple(inputs)))
        return output

    def compute(self, function: Callable[..., Any], *numbers: Any) -> Number:
        """Record arithmetic on the host."""
        result, (first, *inputs) = self._run(function, numbers)
        output = Number(self, result)
        self.preamble.append(f"{output.name} = {first.name}({', '.join(x.name for x in inputs)})")
        return output

    def require(self, number: Number) -> Any:
        """The number's value, which it must have again for a replay."""
        expected = self.variable(number.value)
        self.preamble.append(f"if {number.name} != {expected.name}: return NotImplemented")
        return number.value

    def allocate(self, shape: Any, dtype: Any) -> Array:
        """Record the making of an empty array."""
        args = self.constant(_with_fixed_integers(shape)), np.dtype(dtype)
        return self._noted(*self._run(cupy.ndarray, args), _Kind.ALLOCATION)

    def perform(self, function: Callable[..., Any], *args: Any) -> None:
        """Record a call that writes to its arguments."""
        self._noted(*self._run(function, args), _Kind.WORK)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Record a call that writes to none of its arguments, and return its result."""
        result, variables = self._run(function, args)
        if not isinstance(result, cupy.ndarray):
            return self._noted(result, variables, _Kind.PURE)
        arrays = (x for x in variables if type(x) is DeviceArray)
        base = next((x for x in arrays if x.value.data.mem is result.data.mem), None)
        output = self._noted(result, variables, _Kind.WORK if base is None else _Kind.PURE)
        output.base = base
        return output

    def compiled(self, output: Value, workspace: Array) -> Callable[..., Any]:
        """A function of the parameters that gives the output again, or else NotImplemented.

        Small temporaries get fixed places in the workspace, so their addresses are constants.
        """
        needed, returned, known, used = {output.name}, {output.name}, self.constants, 0
        for call in reversed(calls := self.calls.copy()):
            if call.kind is _Kind.WORK or call.output in needed:
                needed.update(call.inputs)
            if call.kind is not _Kind.WORK and call.output in returned:
                returned.update(call.inputs)
        calls = [call for call in calls if call.kind is _Kind.WORK or call.output in needed]
        for call in calls:
            if call.kind is _Kind.PURE and all(name in known for name in call.inputs):
                known[call.output] = known[call.function](*map(known.get, call.inputs))
            elif call.kind is _Kind.ALLOCATION and call.output not in returned:
                (shape, dtype), free = (known[name] for name in call.inputs), workspace[used:]
                size = int(np.prod(shape)) * dtype.itemsize
                if 0 < size <= min(free.size, _LARGEST_SHARE * workspace.size):
                    known[call.output] = free[:size].view(dtype).reshape(shape)
                    used += -(-size // _ALIGNMENT) * _ALIGNMENT
        lines = *self.preamble, *(str(call) for call in calls if call.output not in known)
        head = f"def replay({', '.join(self.parameters)}):"
        exec("\n    ".join([head, *lines, f"return {output.name}"]), known)
        # Among its own globals it would hold the workspace until the next garbage collection.
        return known.pop("replay")
