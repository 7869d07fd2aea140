"""Models, optimizers and trees of arrays as JSON values, with the arrays left in place.

docs/checkpoints.md describes the format. A class has its name there from `psd._kinds.storable`.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from array_api_compat import is_array_api_obj

from .. import _tree, models
from .._backend import to_numpy
from .._kinds import KINDS

_SCALARS = type(None), bool, int, float, str


class UnknownError(ValueError):
    """A description holds something that only a later release could have written."""


@dataclasses.dataclass(frozen=True)
class UsersCode:
    """Stands in a loaded optimizer for a function or an object that no file can hold."""

    name: str
    rates: Any = dataclasses.field(default=None, repr=False, compare=False)

    def __call__(self, *args: Any) -> NoReturn:
        """Refuse to act for it."""
        raise TypeError(
            f"this optimizer was loaded without your own {self.name}, since a checkpoint holds no "
            "code; build the optimizer again, and use it with the loaded params and state"
        )

    init = step = update = wrap = direction = __call__


@functools.cache
def _kind_of(cls: type) -> str | None:
    """Our own subclasses, such as `psd.models.MLP`, only choose their parents' fields."""
    ours = cls.__mro__ if cls.__module__ == models.MLP.__module__ else [cls]
    return next((kind for kind, known in KINDS.items() if known in ours), None)


def _defaults(cls: Any) -> dict[str, Any]:
    """Each field of a dataclass or a named tuple, with its default or `dataclasses.MISSING`."""
    if dataclasses.is_dataclass(cls):
        return {field.name: field.default for field in dataclasses.fields(cls) if field.init}
    return dict.fromkeys(cls._fields, dataclasses.MISSING) | cls._field_defaults


def encode_data(name: str, tree: Any) -> Any:
    """The description of parameters or a state, which must come back whole."""
    for path, leaf in _tree.leaves_of(tree):
        if not (type(leaf) in _SCALARS or is_array_api_obj(leaf)):
            raise TypeError(
                f"a checkpoint cannot hold the {type(leaf).__name__} at {path!r} of {name}: it "
                "takes arrays, numbers and strings, in dicts, lists, tuples and dataclasses"
            )
    return encode(tree, is_data=True)


def encode(
    value: Any, steps: Sequence[int] = (), is_rate: bool = False, is_data: bool = False
) -> Any:
    """A value's description. That of a user's schedule has its values at ``steps``."""
    cls: type = type(value)
    if cls is float and not math.isfinite(value):
        return {"kind": "float", "text": str(value)}
    if cls in _SCALARS:
        return value
    if kind := _kind_of(cls):
        return {"kind": kind} | {
            name: encode(getattr(value, name), steps, name == "learning_rate", is_data)
            for name in _defaults(cls)
        }
    if is_data and not (isinstance(value, Mapping | list | tuple | str) or is_array_api_obj(value)):
        fields = encode(dict(_tree.children(value)), is_data=True)
        is_record = all(key.isidentifier() for key in fields["keys"])
        return (
            {"kind": "dataclass", "name": cls.__name__, "fields": fields} if is_record else fields
        )
    if callable(value):
        return _encode_code(value, steps if is_rate else ())
    if isinstance(value, Mapping):
        values = [encode(child, steps, is_rate, is_data) for child in value.values()]
        return {"kind": "dict", "keys": [_encode_key(key) for key in value], "values": values}
    if isinstance(value, list | tuple) and (is_data or not hasattr(value, "init")):
        return _encode_sequence(value, [encode(x, steps, is_data=is_data) for x in value])
    if isinstance(value, str):
        return str(value)
    # JSON would take a NumPy scalar for a float, and lose its dtype.
    value = np.asarray(value) if isinstance(value, np.generic) else value
    return value if is_array_api_obj(value) else _encode_code(value, ())


def _encode_sequence(value: Any, items: list[Any]) -> Any:
    if hasattr(value, "_fields"):
        name, fields = type(value).__name__, list(value._fields)
        return {"kind": "named_tuple", "name": name, "fields": fields, "items": items}
    return {"kind": "tuple", "items": items} if isinstance(value, tuple) else items


def _is_plain(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain, key))
    return math.isfinite(key) if type(key) is float else type(key) in _SCALARS


def _encode_key(key: Any) -> Any:
    """Any other key becomes its text, which gives its parameter the same name."""
    key = int(key) if isinstance(key, np.integer) else key
    return encode(key) if _is_plain(key) else str(key)


def _encode_code(code: Any, steps: Sequence[int]) -> dict[str, Any]:
    if isinstance(code, UsersCode):
        return {"kind": "code", "name": code.name, "rates": code.rates}
    name = str(getattr(code, "__name__", type(code).__name__))
    return {"kind": "code", "name": name, "rates": [float(code(step)) for step in steps] or None}


def _record(kind: str, name: str, fields: dict[str, Any]) -> Any:
    """A named tuple or a dataclass of a new class. Pickle cannot import that, so builds another."""
    name = name if name.isidentifier() else "Params"
    base: Any = (
        dataclasses.make_dataclass(name, fields)
        if kind == "dataclass"
        else collections.namedtuple(name, fields, rename=True)
    )

    def reduce(self: Any) -> Any:
        values = [child for _, child in _tree.children(self)]
        return _record, (kind, name, dict(zip(fields, values, strict=True)))

    return type(name, (base,), {"__reduce__": reduce, "__slots__": ()})(*fields.values())


def decode(value: Any) -> Any:
    """What a description describes. Nothing is built but the registered kinds."""
    match value:
        case list():
            return [decode(child) for child in value]
        case {"kind": "tuple"}:
            return tuple(decode(value["items"]))
        case {"kind": "named_tuple"}:
            fields = dict(zip(value["fields"], decode(value["items"]), strict=True))
            return _record("named_tuple", value["name"], fields)
        case {"kind": "dataclass"}:
            return _record("dataclass", value["name"], decode(value["fields"]))
        case {"kind": "float"}:
            return float(value["text"])
        case {"kind": "dict"}:
            return dict(zip(decode(value["keys"]), decode(value["values"]), strict=True))
        case {"kind": "code"}:
            return UsersCode(value["name"], value["rates"])
        case dict():
            fields = {name: decode(child) for name, child in _fields(value).items()}
            return KINDS[value["kind"]](**fields)
    return value


def _fields(description: dict[str, Any]) -> dict[str, Any]:
    """The fields of a model, an optimizer or a part of one. Absent ones take their defaults."""
    if (kind := description["kind"]) not in KINDS:
        raise UnknownError(f"it holds a {kind!r}, which this one does not know")
    known = _defaults(KINDS[kind])
    given = {name: child for name, child in description.items() if name != "kind"}
    if unknown := sorted(given.keys() - known.keys()):
        raise UnknownError(f"its {kind!r} has {unknown}, which this one does not know")
    defaults = {name: encode(x) for name, x in known.items() if x is not dataclasses.MISSING}
    return {name: (defaults | given)[name] for name in known}


def _children(description: Any, by_name: bool) -> dict[str, Any]:
    """The parts of a description, each under the text that selects it."""
    match description:
        case list(items) | {"kind": "tuple" | "named_tuple", "items": items}:
            return {f"[{i}]": child for i, child in enumerate(items)}
        case {"kind": "dict"}:
            pairs = zip(description["keys"], description["values"], strict=True)
            return {f"[{decode(key)!r}]": child for key, child in pairs}
        case {"kind": "float"}:
            return {"": description["text"]}
        case {"kind": "code"}:
            return {f".{field}": description[field] for field in ["name" if by_name else "rates"]}
        case dict():
            return {f".{name}": child for name, child in _fields(description).items()}
    return {}


def has_code(description: Any) -> bool:
    """Whether any part of it is a user's own."""
    parts = [has_code(child) for child in _children(description, by_name=True).values()]
    return any(parts) or (isinstance(description, dict) and description["kind"] == "code")


def _summary(description: Any) -> str:
    match description:
        case list(items) | {"kind": "tuple" | "named_tuple", "items": items}:
            return f"{len(items)} long"
        case {"kind": "dict"}:
            return f"a dict of {sorted(map(str, description['keys']))}"
        case {"kind": kind}:
            return "your own code" if kind == "code" else kind
    if is_array_api_obj(description):
        return f"an array of shape {tuple(description.shape)}"
    return repr(description)


def differences(where: str, saved: Any, given: Any, by_name: bool) -> Iterator[str]:
    """Each way in which two descriptions differ. Code is told apart by name, or else by rates."""
    # A user's schedule may round differently on another machine.
    if type(saved) is type(given) is float and math.isclose(saved, given, rel_tol=1e-12):
        return
    if (there := _summary(saved)) != (here := _summary(given)):
        yield f"{where} is {there} in the file, but {here} here"
    elif is_array_api_obj(saved) and not np.array_equal(to_numpy(saved), to_numpy(given)):
        yield f"{where} has other values in the file"
    else:
        parts = _children(given, by_name)
        for selector, child in _children(saved, by_name).items():
            yield from differences(where + selector, child, parts[selector], by_name)
