"""From a call of `psd.fit` to its data, its settings and the run from which it starts."""

from typing import Any

import numpy as np

from .. import _checks, _keys, _tree
from .._backend import Array, asarray_like, foreign_library, is_numpy, namespace, require_same_place
from .._tree import Leaves, Tree
from ..models import Model
from ..optim._stepping import has_stopped
from ._batches import AugmentedBatches, Batches, hold_out
from ._call import Call
from ._encoding import encode
from ._fingerprints import fingerprint, in_order
from ._function import as_model, takes_all_rows
from ._run import Origin, Run, RunState
from ._validation import Validation, checked_validation

# Independent streams of a run's random numbers.
_PARAMS, _BATCHES, NOISE, _AUGMENT, _HELD_OUT = range(5)


def starting_params(model: Model, params: Tree, data: tuple[Array, ...], key: int) -> Tree:
    """The given parameters, or else the model's own for this run's key, beside the data."""
    if params is not None:
        return params
    params = model.initial_params(data, _keys.derive(key, _PARAMS))
    return _tree.map_arrays(lambda x: asarray_like(x, data[0]), params) if data else params


class Setup:
    """A checked call, with the model's choices for what it left open.

    Where a ``saved`` run left the same things open, its choices stand: another release may have
    made them.
    """

    def __init__(self, call: Call, key: int, saved: Run | None, ranks: int) -> None:
        self.call, self.key, self.model = call, key, as_model(call.model)
        self._saved = saved.origin if saved else None
        data = self.model.check_data(call.data)
        validation, pool = checked_validation(self.model, call.validation), None
        if call.patience is not None and validation is None:
            pool, validation = hold_out(data, _keys.derive(key, _HELD_OUT))
        self.batches = self._batches(data, pool)
        self._sample = self.batches.sample if self.model is call.model else data
        self.user_tree = starting_params(self.model, call.params, self._sample, key)
        self.model_tree = self.model.check_params(self.user_tree)
        self.params = _tree.flatten("params", self.model_tree)
        arrays = {f"data[{i}]": x for i, x in enumerate(data)}
        require_same_place({"params": next(iter(self.params.values()))} | arrays)
        tree = self.user_tree if callable(validation) else self.model_tree
        self.validation = Validation(self.model, validation, tree)
        # With patience, the validation rows decide the result as much as the others do.
        self._data = data + validation if call.patience and isinstance(validation, tuple) else data
        self.origin = self._origin(ranks, is_thorough=call.checkpoint is not None or ranks > 1)

    def start(self, params: Leaves) -> Run:
        """The run before this call's first step."""
        call, origin, tree = self.call, self.origin, _tree.unflatten(self.user_tree, params)
        optimizer, state = call.optimizer, call.state
        steps = origin.last_step - origin.first_step
        if state is None:
            optimizer = self._default_optimizer(params, steps) if optimizer is None else optimizer
            return Run(tree, RunState(call.init(optimizer, tree), self.key), optimizer, {}, origin)
        state = _beside(next(iter(params.values())), state)
        # The optimizer's own count drives its schedule, and is lower if it joined the run late.
        taken = int(getattr(state.optimizer, "step", state.step))
        if optimizer is None:
            optimizer = self._default_optimizer(params, taken + steps)
        elif not origin.has_extras and has_stopped(optimizer, tree, taken, taken + steps - 1):
            raise ValueError(
                f"the optimizer's step size has fallen to 0 by step {taken}, so nothing would "
                "move; give one with a longer schedule, or none"
            )
        fresh = call.init(optimizer, tree)
        if call.optimizer is None and not _fits(state.optimizer, fresh):
            # Another optimizer, or another release's default, made that state.
            optimizer = self._default_optimizer(params, steps)
            own = call.init(optimizer, tree)
        else:
            own = _tree.retyped(state.optimizer, fresh)
        return Run(tree, state._replace(optimizer=own), optimizer, {}, origin)

    def _batches(self, data: tuple[Array, ...], pool: np.ndarray | None) -> Batches:
        size: Any = self.call.batch_size
        if "batch_size" in self.call.defaults:
            saved = self._saved_choice("batch_size")
            size = saved.batch_size if saved else self.model.default_batch_size(data)
            if not saved and takes_all_rows(self.call, data):
                size = None
        batches = Batches(data, size, self.call.sampling, _keys.derive(self.key, _BATCHES), pool)
        if (augment := self.call.augmentation()) is None:
            return batches
        key = _keys.derive(self.key, _AUGMENT)
        return AugmentedBatches(batches, augment, key, self.model.check_data)

    def _saved_choice(self, name: str) -> Origin | None:
        first_step = self.call.state.step if self.call.state else 0
        saved = self._saved
        return (
            saved if saved and name in saved.defaults and saved.first_step == first_step else None
        )

    def _length(self) -> int:
        call, batches = self.call, self.batches
        if call.steps is not None:
            return _checks.count("steps", call.steps)
        if call.epochs is not None:
            return batches.per_epoch * _checks.count("epochs", call.epochs)
        if saved := self._saved_choice("steps"):
            return saved.last_step - saved.first_step
        steps = self.model.default_steps(batches.data, batches.usual_rows)
        return _checks.count("default_steps", steps)

    def _default_optimizer(self, params: Leaves, steps: int) -> Any:
        tree = _tree.unflatten(self.model_tree, params)
        return self.model.default_optimizer(tree, self._sample, steps, self.batches.usual_rows)

    def _origin(self, ranks: int, is_thorough: bool) -> Origin:
        call, batches, params = self.call, self.batches, in_order(self.params)
        first_step = call.state.step if call.state else 0
        report_every = batches.per_epoch if call.report_every is None else call.report_every
        return Origin(
            model=encode(call.model),
            data=fingerprint(self._data, is_thorough),
            start=None if call.params is None else fingerprint(params, is_thorough),
            first_step=first_step,
            last_step=first_step + self._length(),
            batch_size=None if batches.is_full else batches.size,
            sampling=call.sampling,
            report_every=_checks.count("report_every", report_every),
            defaults=call.defaults,
            has_extras=call.extras is not None,
            library=namespace(params[0]).__name__.rpartition(".")[2],
            ranks=ranks,
            augment=encode(call.augment),
        )


def _beside(param: Array, state: RunState) -> RunState:
    """A state of NumPy's arrays, as `psd.load` gives, serves PyTorch's and JAX's parameters."""
    if not foreign_library(param):
        return state
    return _tree.map_arrays(lambda x: asarray_like(x, param) if is_numpy(x) else x, state)


def _fits(state: Tree, fresh: Tree) -> bool:
    """Whether a state has all the entries of a fresh one, and of the same shapes."""
    shapes = {name: getattr(x, "shape", ()) for name, x in _tree.leaves_of(state)}
    wanted = [(name, x) for name, x in _tree.leaves_of(fresh) if x is not None]
    return all(shapes.get(name) == getattr(x, "shape", ()) for name, x in wanted)
