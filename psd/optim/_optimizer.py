"""The contract of every optimizer: ``init`` and ``step``, over a rule for each parameter."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import _checks, _kernels, _tree
from .._backend import Array, require_same_place
from .._tree import Leaves, Tree


class State(NamedTuple):
    """What an optimizer carries from step to step."""

    step: int
    slots: dict[str, Leaves]  # by parameter name, then "momentum", "square" or "sketch"


class Rule(Protocol):
    """How one parameter moves."""

    def start(self, param: Array) -> Leaves:
        """The parameter's slots before the first step."""

    def slot_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shapes that `start` gives."""

    def move(
        self, name: str, param: Array, gradient: Array, slots: Leaves, step: int, **extras: Any
    ) -> tuple[Array, Leaves, Array]:
        """The new parameter, its new slots, and its largest magnitude, NaN if anything was."""


class JointRule:
    """The base of a rule that several parameters share, because it mixes their gradients."""

    def keywords(self) -> Collection[str]:
        """The extras that `directions` takes, and `Rule.move` does not see."""
        raise NotImplementedError

    def directions(self, params: Leaves, grads: Leaves, extras: Mapping[str, Any]) -> Leaves:
        """What its own parameters follow in place of their gradients."""
        raise NotImplementedError


class Optimizer:
    """A frozen description of an update. It holds no state, so it can be shared and pickled."""

    def rules(self, params: Leaves) -> dict[str, Rule]:
        """The rule for each of these parameters."""
        raise NotImplementedError

    def names(self) -> Collection[str]:
        """The parameter names that this optimizer's settings mention."""
        return ()

    def checked_rules(self, params: Leaves) -> dict[str, Rule]:
        """As `rules`, for all the parameters, so that a name that matches none is an error."""
        if unknown := [name for name in self.names() if name not in params]:
            raise ValueError(f"learning_rate names {unknown}, but params has only {list(params)}")
        return self.rules(params)

    def init(self, params: Tree) -> State:
        """The state before the first step.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays
        """
        leaves = _tree.flatten("params", params)
        require_same_place({f"params[{name!r}]": leaf for name, leaf in leaves.items()})
        rules = self.checked_rules(leaves)
        return State(0, {name: rules[name].start(leaf) for name, leaf in leaves.items()})

    def step(self, params: Tree, grads: Tree, state: State, **extras: Any) -> tuple[Tree, State]:
        """Take one step. No input is written to.

        Parameters
        ----------
        params, grads : arrays, or nested dicts, lists and tuples of arrays
            With the same names and shapes.
        state : State
            From `init` or the last step.
        **extras
            ``learning_rate`` replaces the optimizer's own for this step. `newton` takes
            ``hessian``, and `preconditioned` takes ``preconditioner``.

        Returns
        -------
        params, state

        Raises
        ------
        ValueError
            If a gradient or a result is not finite. The message names the parameter.
        """
        leaves = _tree.flatten("params", params)
        gradients = _tree.flatten_gradients(grads, leaves)
        rules = self.checked_rules(leaves)
        require_state(rules, leaves, state)
        moved, state, peaks = advance(rules, leaves, gradients, state, **extras)
        for name, peak in peaks.items():
            if not math.isfinite(peak):
                for argument, arrays in ("grads", gradients), ("params", leaves):
                    magnitude = _kernels.largest_magnitude(arrays[name])
                    _checks.require_finite(f"{argument}[{name!r}]", magnitude)
                raise ValueError(f"the step for {name!r} overflows {leaves[name].dtype}")
        return _tree.unflatten(params, moved), state


def require_state(rules: Mapping[str, Rule], params: Leaves, state: State) -> None:
    """Refuse a state that belongs to other parameters or another optimizer."""
    if not isinstance(state, State):
        raise TypeError(f"state must come from the optimizer's init or step, not {type(state)}")
    _tree.require_names("state", state.slots, params)
    for name, param in params.items():
        slots = state.slots[name]
        _tree.require_shapes(f"state[{name!r}]", slots, rules[name].slot_shapes(param.shape))
        require_same_place({f"params[{name!r}]": param, **slots})
        if any(slot.dtype != param.dtype for slot in slots.values()):
            raise TypeError(f"state[{name!r}] was made for another dtype than {param.dtype}")


def _redirected(
    rules: Collection[JointRule], params: Leaves, grads: Leaves, extras: dict[str, Any]
) -> tuple[Leaves, dict[str, Any]]:
    """The gradients after the joint rules, and the extras that those leave."""
    for rule in rules:
        grads = grads | rule.directions(params, grads, extras)
    taken = {keyword for rule in rules for keyword in rule.keywords()}
    return grads, {keyword: value for keyword, value in extras.items() if keyword not in taken}


def advance(
    rules: Mapping[str, Rule], params: Leaves, grads: Leaves, state: State, **extras: Any
) -> tuple[Leaves, State, Leaves]:
    """The unchecked core of a step. It also returns each parameter's peak, left on its device."""
    moved, slots, peaks = {}, {}, {}
    # The peaks report any overflow, and by name.
    with np.errstate(all="ignore"):
        if joint := {rule for rule in rules.values() if isinstance(rule, JointRule)}:
            grads, extras = _redirected(joint, params, grads, extras)
        for name, param in params.items():
            moved[name], slots[name], peaks[name] = rules[name].move(
                name, param, grads[name], state.slots[name], state.step, **extras
            )
    return moved, State(state.step + 1, slots), peaks
