"""Different optimizers for different parameters."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from .. import _tree
from .._kinds import storable
from .._tree import Leaves, Tree
from ._optimizer import Group, Optimizer
from ._stepping import is_built_in, is_optimizer, named_keywords, takes_any_keyword


def _require_optimizer(name: str, value: object) -> None:
    if not is_optimizer(value):
        raise TypeError(f"{name} must be an optimizer, with init and step, not {value!r}")


@storable("partition")
@dataclass(frozen=True)
class Partition(Optimizer):
    """The optimizer that `partition` builds from psd's own, which share one `State`."""

    groups: tuple[tuple[str, Any], ...]
    default: Any = None

    def __post_init__(self) -> None:
        for pattern, optimizer in self.groups:
            _require_optimizer(f"groups[{pattern!r}]", optimizer)
        if self.default is not None:
            _require_optimizer("default", self.default)

    def _members(self, params: Leaves) -> list[tuple[Any, Leaves]]:
        """Each optimizer with the parameters that it is the first to match."""
        members, rest = [], dict(params)
        for pattern, optimizer in self.groups:
            names = [name for name in rest if name == pattern or fnmatchcase(name, pattern)]
            if not names:
                raise ValueError(f"partition's {pattern!r} matches none of {list(rest)}")
            members.append((optimizer, {name: rest.pop(name) for name in names}))
        if rest and self.default is None:
            raise ValueError(f"partition has no optimizer for {list(rest)}, and no default")
        return members if self.default is None else [*members, (self.default, rest)]

    def _groups(self, params: Leaves) -> list[Group]:
        return [group for member, own in self._members(params) for group in member._groups(own)]


@storable("mixed_partition")
@dataclass(frozen=True)
class MixedPartition(Partition):
    """A partition with a user's own optimizer in it. It calls each one's public methods."""

    def _in_use(self, params: Leaves) -> list[tuple[Any, Leaves]]:
        return [(member, own) for member, own in self._members(params) if own]

    def _named_keywords(self, params: Leaves) -> set[str]:
        return set().union(*(named_keywords(*pair) for pair in self._in_use(params)))

    def init(self, params: Tree) -> Any:
        return [member.init(own) for member, own in self._in_use(_tree.flatten("params", params))]

    def step(self, params: Tree, grads: Tree, state: Any, **extras: Any) -> tuple[Tree, Any]:
        leaves = _tree.flatten("params", params)
        grads = dict.fromkeys(leaves) | _tree.flatten_gradients(grads, leaves, params)
        members, states, unused = self._in_use(leaves), [], set(extras)
        if not isinstance(state, list) or len(state) != len(members):
            raise TypeError("state must come from this partition's init or step")
        shared = (extras.keys() - self._named_keywords(leaves)) | {"learning_rate"}
        for (member, own), own_state in zip(members, state, strict=True):
            wanted = named_keywords(member, own) | (shared if takes_any_keyword(member) else set())
            keywords = {name: x for name, x in extras.items() if name in wanted}
            if "objective" in keywords:
                keywords["objective"] = functools.partial(_restricted, extras["objective"], params)
            new, own_state = member.step(own, {k: grads[k] for k in own}, own_state, **keywords)
            _tree.require_names(f"the result of {type(member).__name__}.step", new, own)
            leaves = leaves | new
            states.append(own_state)
            unused -= keywords.keys()
        if unused:
            raise TypeError(f"this optimizer's step takes no {sorted(unused)}")
        return _tree.unflatten(params, leaves), states


def _restricted(objective: Callable[[Tree], Any], params: Tree, some: Leaves) -> tuple[Any, Leaves]:
    """The loss and gradients as a function of some parameters, with the others held."""
    leaves = _tree.flatten("params", params) | some
    loss, grads = objective(_tree.unflatten(params, leaves))
    grads = _tree.flatten_gradients(grads, leaves, params)
    return loss, {name: grads.get(name) for name in some}


@storable("by_shape")
@dataclass(frozen=True)
class ByShape(Optimizer):
    """One optimizer for parameters of two or more axes, and another for the rest."""

    matrices: Optimizer
    vectors: Optimizer

    def __post_init__(self) -> None:
        _require_optimizer("matrices", self.matrices)
        _require_optimizer("vectors", self.vectors)

    def _groups(self, params: Leaves) -> list[Group]:
        matrices = {name: param for name, param in params.items() if param.ndim > 1}
        vectors = {name: param for name, param in params.items() if name not in matrices}
        return self.matrices._groups(matrices) + self.vectors._groups(vectors)


def partition(groups: Mapping[str, Any], default: Any = None) -> Optimizer:
    """Give named parameters their own optimizers.

    An optimizer of your own gets its parameters as one dict by name, and those of a step's extras
    that its ``step`` names. With ``**extras`` it also gets ``learning_rate``, and any that no other
    optimizer names. The state is then a list with each optimizer's own.

    Parameters
    ----------
    groups : dict from name or pattern to optimizer
        A parameter's name is its keys and indices joined by dots. Patterns take ``*`` and ``?``,
        as in a shell. The first match wins, and every entry must win some parameter.
    default : optimizer or None
        For the other parameters.

    Examples
    --------
    >>> opt = psd.optim.partition({"*bias": psd.optim.sgd(0.5)}, default=psd.optim.ssd(0.1))
    >>> params = {"weight": np.zeros((2, 2)), "bias": np.zeros(2)}
    >>> grads = {"weight": np.diag([3.0, 4.0]), "bias": np.array([1.0, 2.0])}
    >>> params, state = opt.step(params, grads, opt.init(params))
    >>> params["weight"].diagonal(), params["bias"]
    (array([-0.7, -0.7]), array([-0.5, -1. ]))
    """
    if not isinstance(groups, Mapping):
        raise TypeError(f"groups must be a dict from names to optimizers, not {groups!r}")
    is_mixed = not all(is_built_in(x) for x in (*groups.values(), default) if x is not None)
    pairs = tuple((str(pattern), optimizer) for pattern, optimizer in groups.items())
    return MixedPartition(pairs, default) if is_mixed else Partition(pairs, default)
