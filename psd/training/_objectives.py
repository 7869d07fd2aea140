"""A model, or a user's gradient function, as the loop sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks, _tree
from .._backend import Array, asarray_like
from .._keys import Rng
from .._tree import Leaves, Tree
from ..models import Model
from ..models._model import finite_leaves


@dataclass(frozen=True)
class FunctionModel(Model):
    """``function(params, batch, rng) -> (loss, grads)``, on parameters shaped like ``template``."""

    function: Callable[..., tuple[Any, Tree]]
    template: Tree

    def _initial_params(self, rng: Rng, *data: Array) -> Leaves:
        raise TypeError("a function needs params= to start from")

    def _checked_params(self, params: Any) -> Leaves:
        return finite_leaves(params)

    def _checked_data(self, *data: Any) -> tuple[Array, ...]:
        # What the arrays may hold is the function's affair: NaN might mark a missing value.
        return tuple(_checks.array(f"data[{i}]", array) for i, array in enumerate(data))

    def _call(self, params: Leaves, batch: tuple[Array, ...], key: int) -> tuple[Any, Tree]:
        tree = _tree.unflatten(self.template, params)
        result = self.function(tree, batch, np.random.default_rng(key))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"the function must return (loss, grads), not {type(result).__name__}")
        loss = _checks.floats("the function's loss", result[0])
        if loss.shape != ():
            raise ValueError(f"the function's loss must be one number, not of shape {loss.shape}")
        return loss, result[1]

    def _gradient(
        self, params: Leaves, batch: tuple[Array, ...], key: int, chains: None
    ) -> tuple[Array, Leaves, None]:
        loss, grads = self._call(params, batch, key)
        return loss, _tree.flatten_gradients(grads, params, allow_none=True), None

    def _scores(self, params: Leaves, *data: Array) -> dict[str, float]:
        return {"loss": float(self._call(params, data, 0)[0])}


def as_model(model: Any, params: Tree) -> Model:
    """A model as it is, or a function wrapped as one."""
    if isinstance(model, Model):
        return model
    if isinstance(model, type) or not callable(model):
        raise TypeError(f"model must be a model instance or a function, not {model!r}")
    return FunctionModel(model, params)


def starting_params(model: Model, params: Tree, key: int, data: tuple[Array, ...]) -> Tree:
    """The given parameters, or else the model's own, beside the data."""
    if params is not None:
        return params
    return {name: asarray_like(p, data[0]) for name, p in model._initial_params(key, *data).items()}


def validator(
    model: Model, validation: Any, template: Tree
) -> Callable[[Leaves], dict[str, float]]:
    """A function from parameters to the entries that validation adds to the history."""
    if validation is None:
        return lambda params: {}
    if callable(validation):

        def scores(params: Leaves) -> Mapping[str, Any]:
            result = validation(_tree.unflatten(template, params))
            return result if isinstance(result, Mapping) else {"score": result}
    else:
        arrays = validation if isinstance(validation, tuple) else (validation,)
        try:
            data = model._checked_data(*arrays)
        except (TypeError, ValueError) as error:
            raise type(error)(f"validation: {error}") from None

        def scores(params: Leaves) -> Mapping[str, Any]:
            return model._scores(params, *data)

    return lambda params: {f"validation_{name}": float(x) for name, x in scores(params).items()}
