"""The contract of every optimizer: ``init`` and ``step``, over a rule for each parameter."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np

from .. import _checks, _kernels, _tree
from .._backend import Array, is_narrow
from .._foreign import Bridge, bridge_for, largest_value
from .._tree import Leaves, Tree
from ._state import State, next_state, require_state

Slots = dict[str, Leaves]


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

    def bridged(self, bridge: Bridge) -> "Rule":
        """The rule with the user's own functions and arrays taken across a bridge."""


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
        """The rule for each of these parameters.

        :meta private:
        """
        raise NotImplementedError

    def names(self) -> Collection[str]:
        """The parameter names that this optimizer's settings mention.

        :meta private:
        """
        return ()

    def checked_rules(self, params: Leaves) -> dict[str, Rule]:
        """As `rules`, for all the parameters, so that a name that matches none is an error.

        :meta private:
        """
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
        _tree.require_one_place(leaves)
        rules = self.checked_rules(leaves)
        return State(0, {name: rules[name].start(leaf) for name, leaf in leaves.items()})

    def step(self, params: Tree, grads: Tree, state: State, **extras: Any) -> tuple[Tree, State]:
        """Take one step. No input is written to.

        Parameters
        ----------
        params, grads : arrays, or nested dicts, lists and tuples of arrays
            With the same names and shapes. A gradient of None leaves its parameter alone.
        state : State
            From `init` or the last step.
        **extras
            ``learning_rate`` replaces the optimizer's own for this step. `newton` takes
            ``hessian``, and `preconditioned` takes ``preconditioner``.

        Returns
        -------
        params, state
            In the library and on the device of ``params``.

        Raises
        ------
        ValueError
            If a gradient or a result is not finite. The message names the parameter.
        """
        given = _tree.named("params", params)
        leaves = _tree.as_floats("params", given)
        gradients = _tree.flatten_gradients(grads, leaves, allow_none=True)
        rules = self.checked_rules(leaves)
        if bridge := bridge_for(next(iter(leaves.values()))):
            moved, slots = _moved_across(bridge, given, rules, leaves, gradients, state, extras)
        else:
            moved, slots = _checked_move(rules, {}, leaves, gradients, state, extras)
            moved = given | moved
        return _tree.unflatten(params, moved), next_state(state, leaves, slots)


def _redirected(
    rules: Collection[JointRule], params: Leaves, grads: Leaves, extras: dict[str, Any]
) -> tuple[Leaves, dict[str, Any]]:
    """The gradients after the joint rules, and the extras that those leave."""
    for rule in rules:
        grads = grads | rule.directions(params, grads, extras)
    taken = {keyword for rule in rules for keyword in rule.keywords()}
    return grads, {keyword: value for keyword, value in extras.items() if keyword not in taken}


def _move(
    rules: Mapping[str, Rule], params: Leaves, grads: Leaves, state: State, extras: dict[str, Any]
) -> tuple[Leaves, Slots, Leaves]:
    """The new values, slots and peaks of the parameters that have gradients."""
    moved, slots, peaks, step = {}, {}, {}, int(state.step)
    # The peaks report any overflow, and by name.
    with np.errstate(all="ignore"):
        if joint := {rule for rule in rules.values() if isinstance(rule, JointRule)}:
            grads, extras = _redirected(joint, params, grads, extras)
        for name, gradient in grads.items():
            moved[name], slots[name], peaks[name] = rules[name].move(
                name, params[name], gradient, state.slots[name], step, **extras
            )
    return moved, slots, peaks


def _checked_move(
    rules: Mapping[str, Rule],
    limits: Mapping[str, tuple[float, Any]],
    params: Leaves,
    grads: Leaves,
    state: State,
    extras: dict[str, Any],
) -> tuple[Leaves, Slots]:
    """``limits`` has the largest value and the dtype of parameters that end in half precision."""
    require_state(rules, params, state)
    moved, slots, peaks = _move(rules, params, grads, state, extras)
    for name, peak in peaks.items():
        if not math.isfinite(peak) or (name in limits and peak > limits[name][0]):
            for argument, arrays in ("grads", grads), ("params", params):
                magnitude = _kernels.largest_magnitude(arrays[name])
                _checks.require_finite(f"{argument}[{name!r}]", magnitude)
            dtype = limits[name][1] if name in limits else params[name].dtype
            raise ValueError(f"the step for {name!r} overflows {dtype}")
    return moved, slots


def bridged_rules(rules: Mapping[str, Rule], bridge: Bridge) -> dict[str, Rule]:
    """The rules, with users' functions taken across a bridge."""
    # Parameters that shared a joint rule must still share one.
    distinct = {id(rule): rule for rule in rules.values()}
    by_identity = {identity: rule.bridged(bridge) for identity, rule in distinct.items()}
    return {name: by_identity[id(rule)] for name, rule in rules.items()}


def _moved_across(
    bridge: Bridge, given: Leaves, rules: Mapping[str, Rule], params: Leaves, *arguments: Any
) -> tuple[Leaves, Slots]:
    """`_checked_move` for PyTorch and JAX. Parameters with no gradient stay the ``given`` ones."""
    _tree.require_one_place(params)
    limits = {name: (largest_value(p), p.dtype) for name, p in given.items() if is_narrow(p)}

    def outline(params: Leaves, grads: Leaves, state: State, _: Any) -> tuple[Leaves, Slots]:
        require_state(rules, params, state)
        return grads, {name: state.slots[name] for name in grads}

    move = functools.partial(_checked_move, bridged_rules(rules, bridge), limits)
    moved, slots = bridge.call(move, outline, params, *arguments)
    return given | {name: bridge.restore(p, given[name]) for name, p in moved.items()}, slots


def advance(
    rules: Mapping[str, Rule], params: Leaves, grads: Leaves, state: State, **extras: Any
) -> tuple[Leaves, State, Leaves]:
    """The unchecked core of a step. It also returns each parameter's peak, left on its device.

    A parameter that ``grads`` lacks is left alone, and its peak is given as 0.
    """
    if bridge := bridge_for(next(iter(params.values()))):
        arguments = bridge.take((params, grads, state, extras))
        moved, slots, peaks = _move(bridged_rules(rules, bridge), *arguments)
        moved, slots = bridge.give((moved, slots))
    else:
        moved, slots, peaks = _move(rules, params, grads, state, extras)
    return params | moved, next_state(state, params, slots), dict.fromkeys(params, 0.0) | peaks
