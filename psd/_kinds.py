"""The classes that a checkpoint can hold, by the names that they have in the file."""

from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

KINDS: dict[str, Any] = {}


def storable(kind: str) -> Callable[[Class], Class]:
    """Mark a frozen dataclass or a named tuple, which loading rebuilds as ``cls(**fields)``.

    The kind and the fields' names are part of the file format, so none may change. A new field
    needs a default that does what was done without it.
    """

    def register(cls: Class) -> Class:
        KINDS[kind] = cls
        return cls

    return register
