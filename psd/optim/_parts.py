"""What the built-in parts of `steepest` share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .. import _checks
from .._backend import Array, zeros_like
from .._foreign import bridge_for
from .._tree import Leaves
from ._state import Shapes, require_slots

Method = TypeVar("Method", bound=Callable[..., Any])


class Part:
    """A part whose slots start as zeros."""

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return {}

    def init(self, x: Array) -> Leaves:
        """The arrays that this part remembers for one parameter, before the first step.

        Parameters
        ----------
        x : array of shape (n,) or (m, n)
            The parameter, as a vector or an ``out x rest`` matrix.

        Returns
        -------
        dict of arrays
        """
        return {slot: zeros_like(x, shape) for slot, shape in self._slot_shapes(x.shape).items()}


def checked(method: Method) -> Method:
    """Let a part's ``method(x, slots, step, ...)`` take any library's arrays, and check them."""

    @functools.wraps(method)
    def wrapped(self: Part, x: Array, slots: Leaves, step: int, *args: Any, **kwargs: Any) -> Any:
        x = _checks.floats("x", x)
        shapes = self._slot_shapes(x.shape)
        slots = {slot: array for slot, array in slots.items() if slot in shapes}
        if bridge := bridge_for(x):
            x, slots, args, kwargs = bridge.take((x, slots, args, kwargs))
        require_slots("slots", slots, shapes, x)
        result = method(self, x, slots, _checks.count("step", step, minimum=0), *args, **kwargs)
        return bridge.give(result) if bridge else result

    return cast(Method, wrapped)
