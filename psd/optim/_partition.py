"""Different optimizers for different parameters."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from .._tree import Leaves
from ._optimizer import Optimizer, Rule


def _require_optimizer(name: str, value: object) -> None:
    if not isinstance(value, Optimizer):
        raise TypeError(f"{name} must be an optimizer, not {value!r}")


@dataclass(frozen=True)
class Partition(Optimizer):
    """The optimizer that `partition` builds."""

    groups: tuple[tuple[str, Optimizer], ...]
    default: Optimizer | None

    def names(self) -> Collection[str]:
        """Those of all the parts."""
        parts = [optimizer for _, optimizer in self.groups] + [self.default]
        return [name for part in parts if part for name in part.names()]

    def rules(self, params: Leaves) -> dict[str, Rule]:
        """Each parameter's rule from the first group that matches it."""
        rules: dict[str, Rule] = {}
        rest = dict(params)
        for pattern, optimizer in self.groups:
            names = [name for name in rest if name == pattern or fnmatchcase(name, pattern)]
            if not names:
                raise ValueError(f"partition's {pattern!r} matches none of {list(rest)}")
            rules |= optimizer.rules({name: rest.pop(name) for name in names})
        if rest and self.default is None:
            raise ValueError(f"partition has no optimizer for {list(rest)}, and no default")
        return rules | (self.default.rules(rest) if rest and self.default else {})


@dataclass(frozen=True)
class ByShape(Optimizer):
    """One optimizer for parameters of two or more axes, and another for the rest."""

    matrices: Optimizer
    vectors: Optimizer

    def names(self) -> Collection[str]:
        """Those of both parts."""
        return {*self.matrices.names(), *self.vectors.names()}

    def rules(self, params: Leaves) -> dict[str, Rule]:
        """Each parameter's rule from the part that suits its shape."""
        matrices = {name: param for name, param in params.items() if param.ndim > 1}
        vectors = {name: param for name, param in params.items() if name not in matrices}
        return self.matrices.rules(matrices) | self.vectors.rules(vectors)


def partition(groups: Mapping[str, Optimizer], default: Optimizer | None = None) -> Optimizer:
    """Give named parameters their own optimizers.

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
    for pattern, optimizer in groups.items():
        _require_optimizer(f"groups[{pattern!r}]", optimizer)
    if default is not None:
        _require_optimizer("default", default)
    return Partition(tuple((str(pattern), part) for pattern, part in groups.items()), default)
