"""psd's optimizers as a ``torch.optim.Optimizer``. Importing this module imports PyTorch."""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from . import _checks, _kernels, optim
from ._backend import cast
from ._foreign import bridge_for_steps
from ._tree import Leaves
from .optim._stepping import stepper

__all__ = ["Spectral"]

Group = dict[str, Any]

# What a table, or a gain or offset of several axes, is called when no layer's type says so.
_NOT_A_MATRIX = re.compile("embed|token|bias|(^|_)(emb|pos|positions?|positional|wpe|wte)(_|$)")
_HEAD = re.compile(r"(^|[._])(head|classifier|unembed\w*|logits)$")
# On a transformer's noisy gradients the sharp saves no steps, and makes each a fifth slower.
_DEFAULT_RULE = functools.partial(optim.kronspectral, rank=0)


class Spectral(torch.optim.Optimizer):
    """Spectral descent for a PyTorch model. It updates the parameters in place.

    Given a module, it steps hidden matrices and filters by ``rule``, and embeddings, the output
    head, norms and biases by AdamW. ``print(optimizer)`` shows which is which.

    Parameters
    ----------
    params : torch.nn.Module, or an iterable of tensors or of parameter groups
        Tensors and groups are all stepped by their ``rule``. A group is a dict with ``"params"``
        and any of ``"lr"``, ``"weight_decay"``, ``"momentum"`` and ``"rule"``.
    lr : float
        The step size, in the units of AdamW's.
    weight_decay : float
        Each step multiplies the weights by ``1 - lr * weight_decay``, as AdamW's does.
    rule : function
        From a step size to one of psd's optimizers, such as `psd.optim.muon`. To set its other
        arguments, use ``functools.partial``. The default is `psd.optim.kronspectral` with
        ``rank=0``, which leaves out its sharp.
    momentum : float or None
        By default that of each rule.
    adamw_lr : float or None
        The step size of a module's AdamW parameters; by default ``lr``.
    head : torch.nn.Module or None
        The module's output layer. By default it is found by its name, such as ``lm_head`` or
        ``classifier``, and otherwise it is the last matrix that the module defines.

    Examples
    --------
    >>> import torch, psd.torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> print(psd.torch.Spectral(model, lr=0.01))
    Spectral(
      kronspectral, lr=0.01, weight_decay=0: 32 numbers
        0.weight
      adam, lr=0.01, weight_decay=0: 26 numbers
        0.bias, 2.weight, 2.bias
    )
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float = 3e-3,
        weight_decay: float = 0.0,
        *,
        rule: Callable[..., optim.Optimizer] = _DEFAULT_RULE,
        momentum: float | None = None,
        adamw_lr: float | None = None,
        head: nn.Module | None = None,
    ) -> None:
        if isinstance(params, nn.Module):
            params = _groups_of(params, head, lr if adamw_lr is None else adamw_lr)
        elif adamw_lr is not None or head is not None:
            raise TypeError("adamw_lr and head need a module; give each group its own lr and rule")
        # Schedulers that cycle the momentum look for this key.
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "rule": rule}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters to those that are trained.

        Parameters
        ----------
        param_group : dict
            With ``"params"``, and any settings that differ from the optimizer's.
        """
        if unknown := sorted(param_group.keys() & {"betas", "eps", "maximize"}):
            raise TypeError(f"Spectral takes no {unknown}; set a rule's own with functools.partial")
        _pure_optimizer(self.defaults | param_group)
        super().add_param_group(param_group)
        for name, param in _named(self.param_groups[-1]):
            _require_whole(name, param)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A gradient whose square is not finite raises a ValueError, with no change.

        Parameters
        ----------
        closure : function or None
            Computes the gradients, and returns the loss, which this method returns too.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with _kernels.openmp_of(torch._C.__file__, torch.get_num_threads()):
            # Every gradient is checked before any parameter moves.
            for move in [move for group in self.param_groups for move in self._moves(group)]:
                move()
        return loss

    def _moves(self, group: Group) -> list[Callable[[], None]]:
        """Parameters that have had as many gradients share a step count, and so one call."""
        cohorts: dict[tuple[int, Any], dict[str, torch.Tensor]] = {}
        for name, param in _named(group):
            if param.grad is not None:
                step = self.state.get(param, {}).get("step", 0)
                cohorts.setdefault((step, param.device), {})[name] = param
        return [self._prepared(group, step, params) for (step, _), params in cohorts.items()]

    def _prepared(
        self, group: Group, step: int, params: dict[str, torch.Tensor]
    ) -> Callable[[], None]:
        """Check a step, and return the function that takes it, on views of the tensors."""
        (optimizer, extras), values, slots = _pure_optimizer(group), {}, {}
        for name, param in params.items():
            if not step:
                _require_whole(name, param)
            own, value = dict(self.state.get(param, {})), param.detach()
            _, remainder = own.pop("step", None), own.pop("remainder", None)
            values[name] = value.float() if param.itemsize < 4 else value
            if remainder is not None:
                values[name] = values[name] + remainder
            # The model may have been converted since the last step.
            slots[name] = {slot: _as_dtype(x, values[name].dtype) for slot, x in own.items()}
        state = optim.State(step, slots) if step else optimizer.init(values)
        if not isinstance(state, optim.State):
            raise TypeError("rule must return an optimizer that is built from psd.optim")
        bridge: Any = bridge_for_steps(values[name])
        grads = {name: cast(param.grad, values[name].dtype) for name, param in params.items()}
        views, grads, tensors = bridge.take_each(values), bridge.take_each(grads), state.slots
        state = optim.State(step, {name: bridge.take_each(own) for name, own in tensors.items()})
        peaks = {name: _kernels.largest_magnitude(x) for name, x in grads.items()}
        # A square that overflowed would show only once the state had been written over.
        shares = {k: x / torch.finfo(values[k].dtype).max ** 0.5 for k, x in peaks.items()}
        _require_below(1, shares, "grads[{!r}] must be finite, and small enough to square")
        take_step = stepper(optimizer, views, state, bridge, in_place=True)

        def move() -> None:
            moved, new, peaks = take_step(views, grads, state, extras)
            for name, param in params.items():
                old, own = state.slots[name], {"step": new.step}
                for slot, x in new.slots[name].items():
                    own[slot] = tensors[name][slot] if x is old.get(slot) else bridge.give(x)
                if moved[name] is not views[name] or param.itemsize < 4:
                    param.copy_(value := bridge.give(moved[name]))
                if param.itemsize < 4:
                    # Half precision would round a small step away, so the rest waits for the next.
                    own["remainder"] = value - param
                self.state[param] = own
            # Autograd must know of the writes, to refuse a graph that holds the old values.
            torch.autograd.graph.increment_version(params.values())
            _require_below(math.inf, peaks.read(), "the step for {!r} has overflowed")

        return move

    def state_dict(self) -> dict[str, Any]:
        """The state and the settings, as plain types that ``torch.load`` admits."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group["rule"] = _name_of(group["rule"])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state, exactly.

        Parameters
        ----------
        state_dict : dict
            From `state_dict` of an optimizer with the same groups and rules.
        """
        rules, groups = [group["rule"] for group in self.param_groups], state_dict["param_groups"]
        if (names := [*map(_name_of, rules)]) != (saved := [x.get("rule") for x in groups]):
            raise ValueError(f"the state is from groups with the rules {saved}, not {names}")
        super().load_state_dict(state_dict)
        for group, saved_group, rule in zip(self.param_groups, groups, rules, strict=True):
            group["rule"] = rule
            # PyTorch has cast the state to the parameter's dtype, which may be half precision.
            for param, number in zip(group["params"], saved_group["params"], strict=True):
                for slot, x in state_dict["state"].get(number, {}).items():
                    if isinstance(x, torch.Tensor):
                        dtype = torch.promote_types(param.dtype, torch.float32)
                        dtype = dtype if x.is_floating_point() else x.dtype
                        self.state[param][slot] = x.to(param.device, dtype, copy=True)

    def __repr__(self) -> str:
        lines = []
        for group in self.param_groups:
            settings = f"lr={float(group['lr']):g}, weight_decay={group['weight_decay']:g}"
            size = sum(param.numel() for param in group["params"])
            lines.append(f"  {_name_of(group['rule'])}, {settings}: {size:,} numbers")
            lines.append("    " + ", ".join(name for name, _ in _named(group)))
        return "\n".join([f"{type(self).__name__}(", *lines, ")"])


def _pure_optimizer(group: Group) -> tuple[optim.Optimizer, dict[str, float]]:
    """The group's rule and its step's extras, at the settings that a scheduler may have changed."""
    rule, rate, options = group["rule"], _checks.number("lr", group["lr"]), {}
    if not callable(rule):
        raise TypeError(f"rule must be a function, such as psd.optim.muon, not {rule!r}")
    if decay := _checks.number("weight_decay", group["weight_decay"]):
        options["weight_decay"] = decay
    if group["momentum"] is not None and "momentum" in inspect.signature(rule).parameters:
        options["momentum"] = _checks.number("momentum", group["momentum"])
    if getattr(getattr(rule, "func", rule), "__module__", None) == optim.adam.__module__:
        return _kept(rule, **options), {"learning_rate": rate}
    # The user's own function may do anything with its step size.
    return rule(rate, **options), {}


@functools.lru_cache(maxsize=16)
def _kept(rule: Callable[..., optim.Optimizer], **options: float) -> optim.Optimizer:
    """One of psd's own, which keeps its plan from step to step."""
    return rule(1.0, **options)


def _name_of(rule: Any) -> str:
    return getattr(getattr(rule, "func", rule), "__name__", type(rule).__name__)


def _named(group: Group) -> Iterator[tuple[str, torch.Tensor]]:
    names = group.get("names") or group.get("param_names") or ()
    # Numbers serve where there are no names, or two modules have given the same ones.
    is_named = len(set(names)) == len(group["params"])
    return zip(names if is_named else map(str, itertools.count()), group["params"], strict=False)


def _as_dtype(x: Any, dtype: torch.dtype) -> Any:
    return cast(x, dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def _require_below(limit: float, peaks: Leaves, message: str) -> None:
    """A device is waited for once, for the sum."""
    if not sum(peaks.values()) < limit:
        for name, peak in peaks.items():
            if not peak < limit:
                raise ValueError(message.format(name))


def _require_whole(name: str, param: torch.Tensor) -> None:
    """A spectral step needs the whole matrix, and a flattened one would pass for a vector."""
    is_flattened = hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")
    if is_flattened or hasattr(param, "device_mesh"):
        raise TypeError(
            f"the parameter {name!r} is sharded, but Spectral needs whole matrices. Use "
            "DistributedDataParallel, with ZeroRedundancyOptimizer to divide the optimizer's state"
        )


def _hidden_matrices(model: nn.Module, head: nn.Module | None) -> set[torch.Tensor]:
    """Tied weights are one tensor, which is hidden only if it is so in every place."""
    matrices, others = {}, set()
    for module in model.modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for name, param in module.named_parameters(recurse=False):
            is_matrix = param.ndim > 1 and min(param.shape[0], math.prod(param.shape[1:])) > 1
            if is_table or "Norm" in type(module).__name__ or _NOT_A_MATRIX.search(name.lower()):
                others.add(param)
            elif is_matrix or isinstance(module, nn.Linear):
                matrices[param] = is_matrix
    if head is not None:
        others |= set(head.parameters())
    elif not others & matrices.keys():
        heads = [module for name, module in model.named_modules() if _HEAD.search(name)]
        for module in heads or [model]:
            # A recurrent layer is never the last.
            layers = [x for x in module.modules() if not isinstance(x, nn.RNNBase | nn.RNNCellBase)]
            own = [x for layer in layers for x in layer.parameters(recurse=False) if x in matrices]
            others |= set(own[-1:])
    return {param for param, is_matrix in matrices.items() if is_matrix} - others


def _groups_of(model: nn.Module, head: nn.Module | None, adamw_lr: float) -> list[Group]:
    if head is not None and head not in model.modules():
        raise ValueError("head must be one of the module's own layers, such as model.decoder")
    hidden = _hidden_matrices(model, head)
    spectral: Group = {"params": [], "names": []}
    adamw: Group = {"params": [], "names": [], "rule": optim.adam, "lr": adamw_lr}
    for name, param in model.named_parameters():
        group = spectral if param in hidden else adamw
        group["params"].append(param)
        group["names"].append(name)
    return [group for group in (spectral, adamw) if group["params"]]
