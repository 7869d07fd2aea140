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
from ._foreign import bridge_for
from ._tree import Leaves
from .optim._optimizer import Peaks, Request
from .optim._schedules import rate_at
from .optim._stepping import is_built_in

__all__ = ["Spectral"]

Group = dict[str, Any]

# What a table, or a gain or offset of several axes, is called when no layer's type says so.
_NOT_A_MATRIX = re.compile("embed|token|bias|(^|_)(emb|pos|positions?|positional|wpe|wte)(_|$)")
_HEAD = re.compile(r"(^|[._])(head|classifier|unembed\w*|logits)$")
_NO_STATE: dict[str, Any] = {}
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

    # The cohorts serve for as long as the parameters and the state stay where they are in memory.
    _kept: tuple[list["_Cohort"], list[Any] | None] = [], None
    _steps = 0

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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A gradient whose square is not finite raises a ValueError, with no change.

        Parameters
        ----------
        closure : function or None
            Computes the gradients, and returns the loss, which this method returns too.
        """
        loss = None if closure is None else torch.enable_grad()(closure)()
        (cohorts, memory), self._kept = self._kept, ([], None)
        if memory is None or memory != self._memory():
            cohorts, memory = self._cohorts(), None
        threads = _kernels.openmp_of(torch._C.__file__, torch.get_num_threads())
        token, checked = _kernels.borrowed.set(threads), []
        try:
            # Every gradient is checked before any parameter moves.
            for cohort in cohorts:
                checked.append((cohort, cohort.checked_gradients()))
            for cohort, grads in checked:
                has_new_state = cohort.move(grads, self.state)
                memory = None if has_new_state else memory
        finally:
            _kernels.borrowed.reset(token)
        self._steps += 1
        if memory or all(cohort.has_views for cohort in cohorts):
            self._kept = cohorts, memory or self._memory()
        return loss

    def _memory(self) -> list[Any]:
        """All that the cohorts' views depend on. It stays the same while only steps are taken."""
        marks: list[Any] = []
        for group in self.param_groups:
            marks.append(id(group))
            for param in group["params"]:
                if param.grad is not None:
                    own = self.state.get(param, _NO_STATE)
                    marks += id(param), param.data_ptr(), param.shape, param.stride(), id(own)
                    for x in own.values():
                        if type(x) is int:
                            marks.append(x - self._steps)
                        else:
                            marks += id(x), isinstance(x, torch.Tensor) and x.data_ptr()
        return marks

    def _cohorts(self) -> list["_Cohort"]:
        cohorts = []
        for group in self.param_groups:
            alike: dict[Any, dict[str, torch.Tensor]] = {}
            for name, param in _named(group):
                if param.grad is not None:
                    step = self.state.get(param, {}).get("step", 0)
                    alike.setdefault((step, param.device, param.dtype), {})[name] = param
            cohorts += [_Cohort(group, params, self.state) for params in alike.values()]
        return cohorts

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


class _Cohort:
    """Parameters of a group that have had as many gradients, as arrays that the kernels serve."""

    def __init__(self, group: Group, params: dict[str, torch.Tensor], state: Any) -> None:
        self.group, self.params, like = group, params, next(iter(params.values()))
        self.dtype, values, slots = torch.promote_types(like.dtype, torch.float32), {}, {}
        self.has_views = like.itemsize >= 4 and (like.is_cpu or like.is_cuda)
        for name, param in params.items():
            _require_whole(name, param)
            own, value = dict(state.get(param, {})), param.detach().to(self.dtype)
            self.step, remainder = int(own.pop("step", 0)), own.pop("remainder", None)
            values[name] = value if remainder is None else value + remainder
            self.has_views &= remainder is None
            # The model may have been converted since the last step.
            slots[name] = {slot: _as_dtype(x, self.dtype) for slot, x in own.items()}
        self.optimizer, _ = _pure_optimizer(group)
        self.tensors = slots if self.step else self.optimizer.init(values).slots
        bridge: Any = bridge_for(like, stays=True)
        # Gradients are new at every step, and `numpy` is four times faster than DLPack.
        self.bridge, self.view = bridge, torch.Tensor.numpy if like.is_cpu else bridge.view
        self.values, self.slots = bridge.take(values), bridge.take(self.tensors)
        self.known = {name: dict(own) for name, own in self.slots.items()}  # behind the tensors
        self.ids: list[int] = []  # of all the arrays whose memory PyTorch sees
        # A square that overflowed would show only once the state had been written over.
        self.limit = torch.finfo(self.dtype).max ** 0.5
        self._plan()

    def _plan(self) -> None:
        plan, state = self.optimizer._plan(self.values), optim.State(self.step, self.slots)
        plan.require_state(self.values, state)
        self.request = Request({}, self.bridge, in_place=True)
        self.moves = []
        for group in plan.groups:
            shares_rate = type(group.rule.learning_rate) is not dict
            for names in [group.names] if shares_rate else [[name] for name in group.names]:
                values, slots = ([own[k] for k in names] for own in (self.values, self.slots))
                self.moves.append((group, names, values, slots))

    def checked_gradients(self) -> Leaves:
        """The gradients' views. It also takes up the settings, which a scheduler may change."""
        optimizer, self.rate = _pure_optimizer(self.group)
        if optimizer is not self.optimizer:
            self.optimizer = optimizer
            self._plan()
        grads = {}
        for name, param in self.params.items():
            gradient = param.grad if param.grad.dtype is self.dtype else param.grad.to(self.dtype)
            try:
                grads[name] = self.view(gradient)
            except (RuntimeError, TypeError):
                # It is sparse, or in a graph.
                grads[name] = self.bridge.view(gradient)
        peaks = _kernels.largest_magnitudes([*grads.values()])
        _require_below(
            self.limit, grads, peaks, "grads[{!r}] must be finite, and small enough to square"
        )
        return grads

    def move(self, grads: Leaves, state: Any) -> bool:
        """Step, and say whether ``state`` has got any new tensor."""
        moved: Leaves = {}
        peaks = Peaks()
        for group, names, values, slots in self.moves:
            rate = self.rate
            if rate is None:
                rate = rate_at(group.rule.learning_rate, names[0], self.step)
            cohort = values, [*map(grads.get, names)], slots, self.step, rate
            new, own = group.move(cohort, self.request)
            moved.update(zip(names, new, strict=True))
            peaks.append((names, own))
        self.step += 1
        arrays = itertools.chain(moved.values(), *map(dict.values, self.slots.values()))
        is_new = [*map(id, arrays)] != self.ids
        if is_new:
            self._hand_over(moved, state)
        for own in self.tensors.values():
            own["step"] = self.step
        # Autograd must know of the writes, to refuse a graph that holds the old values.
        torch.autograd.graph.increment_version(self.params.values())
        found = peaks.read()
        _require_below(math.inf, found, found.values(), "the step for {!r} has overflowed")
        return is_new

    def _hand_over(self, moved: Leaves, state: Any) -> None:
        """Give PyTorch the results that were not written into its own memory."""
        for name, param in self.params.items():
            state[param] = own = self.tensors[name]
            for slot, x in self.slots[name].items():
                if x is not self.known[name].get(slot):
                    own[slot] = self.bridge.give(x)
                self.has_views &= isinstance(own[slot], torch.Tensor)
            self.known[name] = dict(self.slots[name])
            if moved[name] is not self.values[name] or not self.has_views:
                param.detach().copy_(value := self.bridge.give(moved[name]))
                if param.itemsize < 4:
                    # Half precision would round a small step away, so the rest waits for the next.
                    own["remainder"] = value - param.detach()
        values = map(self.values.get, moved)
        self.ids = [*map(id, itertools.chain(values, *map(dict.values, self.slots.values())))]


def _pure_optimizer(group: Group) -> tuple[Any, float | None]:
    """The group's rule at its present settings, and the step size unless the rule holds that."""
    rule, rate, momentum = group["rule"], _checks.number("lr", group["lr"]), group["momentum"]
    decay = _checks.number("weight_decay", group["weight_decay"])
    # A schedule may pass through 0, at which a rule would keep no slot for its momentum.
    momentum = None if momentum is None else _checks.number("momentum", momentum) or 1e-30
    if getattr(getattr(rule, "func", rule), "__module__", None) == optim.adam.__module__:
        return _built_once(rule, 1.0, decay, momentum), rate
    # The user's own function may do anything with its step size.
    return _built(rule, rate, decay, momentum), None


def _built(rule: Any, rate: float, decay: float, momentum: float | None) -> Any:
    if not callable(rule):
        raise TypeError(f"rule must be a function, such as psd.optim.muon, not {rule!r}")
    options = {"weight_decay": decay} if decay else {}
    if momentum is not None and "momentum" in inspect.signature(rule).parameters:
        options["momentum"] = momentum
    if not is_built_in(optimizer := rule(rate, **options)):
        raise TypeError("rule must return an optimizer that is built from psd.optim")
    return optimizer


# One of psd's own keeps its plan from step to step.
_built_once = functools.lru_cache(maxsize=16)(_built)


def _name_of(rule: Any) -> str:
    return getattr(getattr(rule, "func", rule), "__name__", type(rule).__name__)


def _named(group: Group) -> Iterator[tuple[str, torch.Tensor]]:
    names = group.get("names") or group.get("param_names") or ()
    # Numbers serve where there are no names, or two modules have given the same ones.
    is_named = len(set(names)) == len(group["params"])
    return zip(names if is_named else map(str, itertools.count()), group["params"], strict=False)


def _as_dtype(x: Any, dtype: torch.dtype) -> Any:
    return cast(x, dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def _require_below(limit: float, names: Iterable[str], peaks: Any, message: str) -> None:
    """A device is waited for once, for the sum."""
    if not sum(peaks) < limit:
        for name, peak in zip(names, peaks, strict=True):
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
