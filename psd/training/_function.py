"""A user's gradient function, as a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from .._backend import Array
from .._tree import Tree
from ..models import Model


@dataclass(frozen=True)
class FunctionModel(Model):
    """``function(params, batch, rng) -> (loss, grads)``."""

    function: Callable[..., tuple[Any, Tree]]

    def initial_params(self, data: tuple[Array, ...], key: int) -> NoReturn:
        """A function has none."""
        raise TypeError("a function needs params= to start from")

    def batch_gradient(
        self, params: Tree, batch: tuple[Array, ...], carry: None, key: int
    ) -> tuple[Array, Tree, None]:
        """What the function returns."""
        result = self.function(params, batch, np.random.default_rng(key))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"the function must return (loss, grads), not {type(result).__name__}")
        return result[0], result[1], None


def as_model(model: Any) -> Model:
    """A model as it is, or a function wrapped as one."""
    if isinstance(model, Model):
        return model
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            f"model must be a function or an instance of psd.models.Model, not {model!r}"
        )
    return FunctionModel(model)
